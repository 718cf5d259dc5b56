"""Boiling one rank's memory down to its peak, who holds it, and a short curve."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.arrays import Ints, take
from msprof_cli.notices import Notice, notice
from msprof_cli.profile.model import PHASES, Selection
from msprof_cli.profile.sums import chosen_steps
from msprof_cli.trace.attribution import INFERRED, MARKS, Attribution, attribute
from msprof_cli.trace.marks import Role
from msprof_cli.trace.model import Allocations, Memory, Trace
from msprof_cli.trace.nesting import Nest
from msprof_cli.trace.ops import find_ops, op_names
from msprof_cli.trace.tree import NO_MODULE_ID, Tree

BEFORE = -1
"""As a module: what was allocated before the capture."""
_CURVE_STRETCHES = 200
_UNRECORDED_SHARE = 0.01


@dataclass(frozen=True)
class Holders:
    tree: Tree
    rows: pd.DataFrame
    """module, phase, op, blocks and size_bytes."""


@dataclass(frozen=True)
class RankMemory:
    facts: dict[str, Any]
    holders: dict[str, Holders]
    """By structure."""
    components: dict[str, int]
    steps: pd.DataFrame
    curve: pd.DataFrame
    notices: list[Notice]


def rank_memory(trace: Trace, options: Selection) -> RankMemory | None:
    memory = trace.memory
    if memory is None:
        return None
    found = attribute(trace, options.marks, instances=options.instances)
    curve = pd.DataFrame(memory.curve.columns()).assign(step=_steps_at(found, memory.curve.time))
    start = memory.start_bytes
    if options.steps is not None or options.kind:
        curve = curve[take(chosen_steps(trace, found, options), curve["step"].to_numpy(), False)]
        if curve.empty:
            return None
        start = int(pd.Series(memory.curve.allocated).get(curve.index[0] - 1, start))
    top = curve.iloc[int(curve["allocated"].argmax())]
    peak, reserved = max(int(top["allocated"]), start), int(curve["reserved"].max())
    steps = curve[curve["step"] >= 0].groupby("step")["allocated"].agg(peak_bytes="max", end_bytes="last").reset_index()
    numbers = found.steps.numbers[:0] if found.steps.source == "capture" else found.steps.numbers
    growth = np.diff(steps["end_bytes"])
    facts = {
        "start_bytes": None if memory.is_relative else start,
        "peak_allocated_bytes": None if memory.is_relative else peak,
        "rise_bytes": peak - start,
        "peak_reserved_bytes": reserved if reserved >= 0 else None,
        "process_bytes": memory.process_bytes,
        "outside_bytes": max(memory.process_bytes - reserved, 0) if memory.process_bytes and reserved >= 0 else None,
        "growth_bytes": int(np.median(growth)) if len(growth) else None,
        "peak_step": int(numbers[top["step"]]) if len(numbers) and top["step"] >= 0 else None,
    }
    # Where freeing is all that happens, the peak is the start.
    instant = int(top["time"]) if top["allocated"] >= start else int(curve["time"].iloc[0]) - 1
    holders = _holders(trace, memory, found, instant, peak, options)
    notices = [notice("relative_memory")] * memory.is_relative
    notices += [notice("memory_without_host")] * (not len(trace.ranges) and not memory.is_relative)
    held = holders[MARKS].rows
    if held["size_bytes"][held["module"] == BEFORE].sum() > memory.start_bytes + peak * _UNRECORDED_SHARE:
        notices.append(notice("allocations_missing"))
    numbered = pd.Series(take(numbers, steps["step"].to_numpy()), dtype="Int64")
    steps = steps.assign(step=numbered.mask(numbered < 0))
    return RankMemory(facts, holders, memory.components, steps, _thinned(curve), notices)


def _steps_at(found: Attribution, time: Ints) -> Ints:
    """Steps that come from kernels alone are spans of device time, which the host runs ahead of."""
    return np.zeros(len(time), np.int32) if len(found.steps) == 1 else found.steps.at(time)


def _holders(
    trace: Trace, memory: Memory, found: Attribution, instant: int, peak: int, options: Selection
) -> dict[str, Holders]:
    blocks = memory.blocks[(memory.blocks.start <= instant) & (memory.blocks.end > instant)]
    # Events can share the peak's time stamp, and those after it are not held yet.
    blocks = blocks[np.argsort(blocks.start, kind="stable")]
    blocks = blocks[blocks.size.cumsum() <= peak]
    time = blocks.start
    thread = _threads(trace, found, blocks)
    owners = found.calls.owners(thread, time)
    ops = find_ops(trace, found.marks, found.calls.nest, owners.call, (thread, time))
    op = op_names(found.marks, ops.outer).filled(blocks.name).values()
    inferred = found.inferred(instances=options.instances)
    modules = {
        MARKS: (found.tree, owners.module),
        INFERRED: (inferred.tree, inferred.module_at(thread, time, ahead=True)),
    }
    holders = {}
    for structure, (whole_tree, module) in modules.items():
        tree = Tree()
        module = tree.absorb(whole_tree, options.depth)[module.clip(NO_MODULE_ID)]
        columns = {"module": module, "phase": PHASES[owners.backward.astype(np.int8)], "op": op}
        rows = pd.DataFrame(columns | {"blocks": 1, "size_bytes": blocks.size})
        rows = rows.groupby(list(columns), as_index=False, dropna=False, sort=False).sum().astype({"blocks": "Int64"})
        before = pd.DataFrame({"module": [BEFORE], "size_bytes": peak - int(blocks.size.sum())})
        rows = pd.concat([rows, before], ignore_index=True).sort_values("size_bytes", ascending=False, kind="stable")
        holders[str(structure)] = Holders(tree, rows[: 0 if memory.is_relative else None])
    return holders


def _threads(trace: Trace, found: Attribution, blocks: Allocations) -> Ints:
    """Ascend names a block's op, but not its thread. That is the one in this op, or else the last to begin any."""
    thread, time = blocks.thread, blocks.start
    if (thread >= 0).all():
        return thread
    nest = Nest(trace.ranges, found.marks.having(Role.OP, Role.FRAMEWORK_OP, Role.NODE, Role.ENGINE))
    threads = np.unique(nest.thread)
    if not len(threads):
        return thread
    label, stated = trace.ranges.label[nest.rows].values(), blocks.name.values()
    ops = np.stack([nest.innermost(np.full(len(time), own), time) for own in threads])
    is_named = (label[ops] == stated) & (blocks.name.codes >= 0)
    score = np.where(ops < 0, -1, np.where(is_named, np.iinfo(np.int64).max, nest.start[ops]))
    return np.asarray(threads[score.argmax(axis=0)])


def _thinned(curve: pd.DataFrame) -> pd.DataFrame:
    time = curve["time"] - curve["time"].iloc[0]
    stretches = curve["allocated"].groupby(time // (time.iloc[-1] // _CURVE_STRETCHES + 1))
    kept = curve.loc[sorted({*stretches.idxmax(), *stretches.idxmin(), curve.index[-1]})]
    reserved = kept["reserved"].astype("Int64").mask(kept["reserved"] < 0)
    return pd.DataFrame({"time_ns": time[kept.index], "allocated_bytes": kept["allocated"], "reserved_bytes": reserved})
