"""A rank's idle time by cause: for each step, and for each place in the program."""

import math

import numpy as np

from msprof_cli.arrays import Arrays, Ints, Mask, aggregated, counts, rows_where, sums
from msprof_cli.profile.model import PLACE_KEYS
from msprof_cli.trace.host import CAUSES, Cause, UserCode
from msprof_cli.trace.idle import Piece
from msprof_cli.trace.modules import Modules
from msprof_cli.trace.ops import op_names
from msprof_cli.trace.rank import Rank
from msprof_cli.trace.timeline import work_extents
from msprof_cli.trace.tree import NO_MODULE_ID, OUTSIDE_ID

_CAUSE_NAMES = np.array(CAUSES, object)


def awaited_modules(rank: Rank, modules: Modules) -> tuple[Ints, Mask]:
    """For each gap, the module of the work that ends it, and whether that is backward. It need not be in a step."""
    timeline = rank.timeline
    awaited = timeline.gap_work
    is_after_work = rank.work.start[awaited] <= timeline.gap_start
    if is_after_work.any() and len(timeline.steps) > 1:
        # The gap that ends each earlier step awaits the next one's first work, and the last step is like them.
        in_last_step = rows_where(rank.step == timeline.steps.place[-1])
        awaited = np.where(is_after_work, in_last_step[rank.work.start[in_last_step].argmin()], awaited)
        is_after_work[:] = False
    module = modules.module[awaited]
    has_none = (module == OUTSIDE_ID) | is_after_work
    module[has_none] = NO_MODULE_ID
    return module, modules.backward[awaited] & ~has_none


def gap_steps(rank: Rank) -> Arrays:
    idle, gap_step = rank.idle, rank.timeline.gap_step
    size = len(rank.steps) * len(Cause)
    idle_ns = sums(gap_step * len(Cause) + idle.cause, idle.ns, size)
    for piece in idle.pieces:
        idle_ns += sums(gap_step[piece.gap] * len(Cause) + piece.cause, piece.ns, size)
    step, cause = np.divmod(np.flatnonzero(idle_ns), len(Cause))
    return {"step": rank.steps.numbers[step], "cause": _CAUSE_NAMES[cause], "idle_ns": idle_ns[idle_ns > 0]}


def gap_places(rank: Rank, modules: Modules) -> Arrays:
    """A stall is where the host was. The rest is in the module of the work that the device waited for."""
    rows = _places_of_awaited_work(rank, modules)
    stalls = [piece for piece in rank.idle.pieces if len(piece.gap)]
    if not stalls:
        return rows
    stall_rows = _places_of_stalls(rank, modules, stalls)
    both = {name: np.concatenate([rows[name], stall_rows[name]]) for name in rows}
    return aggregated(both, PLACE_KEYS, {"gaps": "sum", "idle_ns": "sum"})[0]


def _places_of_awaited_work(rank: Rank, modules: Modules) -> Arrays:
    shape = (len(modules.tree), len(Cause), 2)
    is_steady = rank.is_steady[rank.timeline.gap_step]
    cell = np.ravel_multi_index((awaited_modules(rank, modules)[0], rank.idle.cause, is_steady), shape)
    size = math.prod(shape)
    idle_ns = sums(cell, rank.idle.ns, size)
    module, cause, steady = np.unravel_index(np.flatnonzero(idle_ns), shape)
    return {
        "module": module,
        "cause": _CAUSE_NAMES[cause],
        **dict.fromkeys(("op", "call", "site"), np.full(len(module), None)),
        "steady": steady > 0,
        "gaps": counts(cell, size)[idle_ns > 0],
        "idle_ns": idle_ns[idle_ns > 0],
    }


def _places_of_stalls(rank: Rank, modules: Modules, stalls: list[Piece]) -> Arrays:
    gap = np.concatenate([piece.gap for piece in stalls])
    thread = np.concatenate([piece.thread for piece in stalls])
    time = np.concatenate([piece.time for piece in stalls])
    until = np.concatenate([piece.time if piece.until is None else piece.until for piece in stalls])
    lengths = [len(piece.gap) for piece in stalls]
    cause = np.repeat([piece.cause for piece in stalls], lengths)
    calls = [np.full(len(piece.gap), None) if piece.call is None else piece.call for piece in stalls]
    # Once a task is in the queue the framework has moved on, so its op is that of the awaited work.
    is_queued = np.repeat([piece.is_queued for piece in stalls], lengths)
    awaited_op = op_names(rank.attribution.marks, rank.attribution.ops.outer[rank.timeline.gap_work[gap]])
    module = rank.module_at(modules, thread, time)
    if modules.calls:
        module = modules.tree.common_ancestors(module, rank.module_at(modules, thread, until))
    else:  # The module that ran last has nothing to do with loading data, or with what precedes the next step.
        module[(cause == Cause.DATA_LOADER) | (_precedes_its_step(rank, gap) & ~is_queued)] = NO_MODULE_ID
    frames = rank.trace.frames
    site = UserCode(frames).innermost(thread, time, until).values() if len(frames) else np.full(len(gap), None)
    return {
        "module": module,
        "cause": _CAUSE_NAMES[cause],
        "op": np.where(is_queued, awaited_op.values(), rank.host.op_at(thread, time, until).values()),
        "call": np.concatenate(calls),
        "site": site,
        "steady": rank.is_steady[rank.timeline.gap_step[gap]],
        "gaps": np.ones(len(gap), np.int64),
        "idle_ns": np.concatenate([piece.ns for piece in stalls]),
    }


def _precedes_its_step(rank: Rank, gap: Ints) -> Mask:
    timeline = rank.timeline
    first_work = work_extents(rank.work, rank.step, len(rank.steps)).start
    precedes: Mask = timeline.gap_start[gap] < first_work[timeline.gap_step[gap]]
    return precedes
