"""The peak of one rank of a profile, and who holds it."""

import numpy as np

from msprof_cli.arrays import Arrays, Ints, rows_where, take
from msprof_cli.notices import notice
from msprof_cli.profile.memory.purposes import purposes_at_peak
from msprof_cli.profile.memory.tables import (
    RankMemory,
    by_step,
    thin_curve,
    with_older,
)
from msprof_cli.profile.model import phase_names
from msprof_cli.trace.marks import Role
from msprof_cli.trace.model import NEVER, Allocations
from msprof_cli.trace.modules import STRUCTURES, Structure
from msprof_cli.trace.nesting import Nest
from msprof_cli.trace.ops import find_ops, op_names
from msprof_cli.trace.rank import Rank
from msprof_cli.trace.tree import NO_MODULE, NO_MODULE_ID, Tree, paths_of

# Allocators round their blocks, so the recorded sizes leave a little of any peak unexplained.
_UNRECORDED_SHARE = 0.01


def digest_memory(rank: Rank, depth: int | None) -> RankMemory | None:
    memory = rank.trace.memory
    if memory is None:
        return None
    curve, start = memory.curve, memory.start_bytes
    # Steps that come from kernels alone are spans of device time, which the host runs ahead of.
    step = np.zeros(len(curve), np.int32) if len(rank.steps) == 1 else rank.steps.at(curve.time)
    if rank.options.chooses_steps:
        chosen = rows_where(take(rank.is_chosen, step, False))
        if not len(chosen):
            return None
        start = int(curve.allocated[chosen[0] - 1]) if chosen[0] else start
        curve, step = curve[chosen], step[chosen]

    top = int(curve.allocated.argmax())
    peak, reserved = max(int(curve.allocated[top]), start), int(curve.reserved.max())
    steps = by_step(curve, step, rank.shown_step_numbers)
    growth = np.diff(steps["end_bytes"])
    peak_step = int(take(rank.shown_step_numbers, step[[top]])[0])
    facts = {
        "start_bytes": None if memory.is_relative else start,
        "peak_allocated_bytes": None if memory.is_relative else peak,
        "rise_bytes": peak - start,
        "peak_reserved_bytes": reserved if reserved >= 0 else None,
        "process_bytes": memory.process_bytes,
        "outside_bytes": max(memory.process_bytes - reserved, 0) if memory.process_bytes and reserved >= 0 else None,
        "growth_bytes": int(np.median(growth)) if len(growth) else None,
        "peak_step": peak_step if peak_step >= 0 else None,
    }
    # Where freeing is all that happens, the peak is the start.
    instant = int(curve.time[top]) if curve.allocated[top] >= start else int(curve.time[0]) - 1
    held_rows = _held_at(memory.blocks, instant, peak)
    held = memory.blocks[held_rows]
    at_peak, tables = _holders(rank, held, peak, depth)

    notices = []
    if memory.is_relative:
        notices.append(notice("relative_memory"))
        at_peak = {
            structure: {name: column[:0] for name, column in rows.items()} for structure, rows in at_peak.items()
        }
    else:
        blocks = memory.blocks.replace(thread=_allocating_threads(rank, memory.blocks))
        tables["purposes"] = purposes_at_peak(rank, blocks, held_rows, peak)
        if not len(rank.trace.ranges):
            notices.append(notice("memory_without_host"))
        if peak - held.size.sum() > memory.start_bytes + peak * _UNRECORDED_SHARE:
            notices.append(notice("allocations_missing"))
    largest = dict(sorted(memory.components.items(), key=lambda item: -item[1]))
    components = {"component": np.array([*largest], object), "size_bytes": np.array([*largest.values()], np.int64)}
    tables |= {"components": components, "steps": steps, "curve": thin_curve(curve)}
    return RankMemory(facts, at_peak, tables, notices)


def _held_at(blocks: Allocations, instant: int, peak: int) -> Ints:
    """Rows of the blocks, in the order of their allocation."""
    held = rows_where((blocks.start <= instant) & (blocks.end > instant))
    held = held[np.argsort(blocks.start[held], kind="stable")]
    # Events can share the peak's time stamp, and those after it are not held yet.
    return held[blocks.size[held].cumsum() <= peak]


def _holders(
    rank: Rank, held: Allocations, peak: int, depth: int | None
) -> tuple[dict[Structure, Arrays], dict[str, Arrays]]:
    """By structure; and the table of the peak's place."""
    marks, calls = rank.attribution.marks, rank.attribution.calls
    thread = _allocating_threads(rank, held)
    owners = calls.owners(thread, held.start)
    ops = find_ops(rank.trace, marks, calls.nest, owners.call, (thread, held.start))
    blocks = {
        "phase": phase_names(owners.backward),
        "op": op_names(marks, ops.outer).filled(held.name).values(),
        "blocks": np.ones(len(held), np.int64),
        "size_bytes": held.size,
    }
    holders, last_paths = {}, []
    for structure in STRUCTURES:
        modules = rank.all_modules(structure, instances=rank.options.instances)
        module = rank.module_at(modules, thread, held.start, ahead=True).clip(NO_MODULE_ID)
        folded_tree = Tree()
        path = paths_of(folded_tree, folded_tree.absorb(modules.tree, modules.tree.is_below(depth))[module])
        holders[structure] = with_older(blocks | {"path": path}, peak)
        last_paths += [name for name in path[-1:] if name != NO_MODULE]
    place = {"path": np.array([*last_paths, NO_MODULE][: min(len(held), 1)], object)}
    phase = np.where(ops.in_optimizer, "optimizer", blocks["phase"]) if len(rank.trace.ranges) else [None] * len(held)
    place |= {"phase": np.array(phase[-1:], object), "op": blocks["op"][-1:]}
    return holders, {"peaks": place}


def _allocating_threads(rank: Rank, blocks: Allocations) -> Ints:
    """Ascend names a block's op, but not its thread. That is the thread in this op, or else the last to begin any."""
    if (blocks.thread >= 0).all():
        return blocks.thread
    ranges = rank.trace.ranges
    nest = Nest(ranges, rank.attribution.marks.having(Role.OP, Role.FRAMEWORK_OP, Role.NODE, Role.ENGINE))
    threads = np.unique(nest.thread)
    if not len(threads):
        return blocks.thread
    open_op = np.stack([nest.innermost(np.full(len(blocks), thread), blocks.start) for thread in threads])
    is_named = (ranges.label[nest.rows].values()[open_op] == blocks.name.values()) & ~blocks.name.is_null()
    score = np.where(is_named, NEVER, nest.start[open_op])
    score[open_op < 0] = -1
    return np.asarray(threads[score.argmax(axis=0)])
