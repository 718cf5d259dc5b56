"""A capture's device memory: each rank's peak, who holds it, and a short curve."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd

from msprof_cli.arrays import Arrays, Ints, Mask, Texts, aggregated, maxima, rows_where, take
from msprof_cli.errors import InputError
from msprof_cli.notices import Notice, folded, forbids_verdict, notice
from msprof_cli.profile.load import Loading, read_ranks
from msprof_cli.profile.model import Selection, phase_names, stack_ranks
from msprof_cli.profile.snapshots import UNKNOWN, failure_of, holders_of
from msprof_cli.profile.stored import MEMORY_REPORT, is_stored, open_report, require_any_rank
from msprof_cli.readers.discover import find_runs
from msprof_cli.readers.files import COPY_AGAIN
from msprof_cli.readers.formats import ReadOptions, Source
from msprof_cli.readers.ranks import Process, RankPlan
from msprof_cli.readers.snapshot import DAMAGE, FAILURE, ONLY_FOR_MEMORY, SNAPSHOTS, DeviceSnapshot, read_snapshot
from msprof_cli.schema import declared
from msprof_cli.trace.marks import Role
from msprof_cli.trace.model import NEVER, Allocations, MemoryCurve, Need
from msprof_cli.trace.modules import STRUCTURES, Structure
from msprof_cli.trace.nesting import Nest
from msprof_cli.trace.ops import find_ops, op_names
from msprof_cli.trace.rank import Rank
from msprof_cli.trace.tree import FIRST_MODULE_ID, NO_MODULE, NO_MODULE_ID, Tree, paths_of

_MORE_TABLES = ("purposes", "peaks", "failures", "components", "steps", "curve")
BEFORE_CAPTURE = "(before the capture)"
# A page is about this many points wide for the highs, and as many for the lows.
_CURVE_STRETCHES = 200
# Allocators round their blocks, so the recorded sizes leave a little of any peak unexplained.
_UNRECORDED_SHARE = 0.01


@dataclass(frozen=True)
class RankMemory:
    facts: dict[str, int | None]
    """Its row of `ranks`."""
    at_peak: dict[Structure, Arrays]
    tables: dict[str, Arrays]
    """The rest of its tables. A number that is not known is -1."""
    notices: list[Notice]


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
    steps = _by_step(curve, step, rank.shown_step_numbers)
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
    held = _held_at(memory.blocks, instant, peak)
    at_peak, tables = _holders(rank, held, peak, depth)

    notices = []
    if memory.is_relative:
        notices.append(notice("relative_memory"))
        tables["purposes"] = _by_purpose([], [], 0)
        at_peak = {
            structure: {name: column[:0] for name, column in rows.items()} for structure, rows in at_peak.items()
        }
    else:
        if not len(rank.trace.ranges):
            notices.append(notice("memory_without_host"))
        if peak - held.size.sum() > memory.start_bytes + peak * _UNRECORDED_SHARE:
            notices.append(notice("allocations_missing"))
    largest = dict(sorted(memory.components.items(), key=lambda item: -item[1]))
    components = {"component": np.array([*largest], object), "size_bytes": np.array([*largest.values()], np.int64)}
    tables |= {"components": components, "steps": steps, "curve": _thin(curve)}
    return RankMemory(facts, at_peak, tables, notices)


def digest_snapshot(path: Path, depth: int | None) -> RankMemory:
    """Of the device that ran out of memory, or else of the one with the highest peak."""
    try:
        devices = read_snapshot(path)
        if not devices:
            raise InputError(path, "the snapshot is empty", "Take it while the model is on the device.")
        return _of_device(max(devices, key=lambda one: ((one.action == FAILURE).any(), one.allocated.max())), depth)
    except DAMAGE as error:
        raise InputError(path, f"the snapshot is damaged ({error!r})", COPY_AGAIN) from error


def _of_device(snapshot: DeviceSnapshot, depth: int | None) -> RankMemory:
    allocated, top = snapshot.allocated, int(snapshot.allocated.argmax())
    start, peak = int(allocated[0]), int(allocated[top])
    facts: dict[str, int | None] = dict.fromkeys(("process_bytes", "outside_bytes", "growth_bytes", "peak_step"))
    facts |= {"start_bytes": start, "peak_allocated_bytes": peak, "rise_bytes": peak - start}
    facts["peak_reserved_bytes"] = int(snapshot.reserved.max())

    blocks = [block for block in snapshot.live_after(top).values() if block.frames is not None]
    holders = holders_of(snapshot, top, blocks)
    sizes = np.array([block.size for block in blocks], np.int64)
    paths = ["/".join(holder.path.split("/")[:depth]) for holder in holders]
    places = {"path": paths, "phase": [holder.phase for holder in holders], "op": [holder.op for holder in holders]}
    held: Arrays = {name: np.array(column, object) for name, column in places.items()}
    at_peak = _with_older(held | {"blocks": np.ones(len(blocks), np.int64), "size_bytes": sizes}, peak)

    times = [event.get("time_us") for event in snapshot.events]
    is_timed = bool(times) and None not in times
    time = (
        1000 * np.maximum.accumulate(np.array([times[0], *times], np.int64)) if is_timed else np.arange(len(allocated))
    )
    tables = {
        "purposes": _by_purpose([holder.purpose for holder in holders], sizes.tolist(), peak),
        "peaks": {name: column[: int(top > 0)] for name, column in held.items()},
        "failures": failure_of(snapshot),
        "curve": _thin(MemoryCurve(time=time, allocated=allocated, reserved=snapshot.reserved)),
    }
    notices = [] if is_timed else [notice("untimed_snapshot" if times else "snapshot_without_history")]
    return RankMemory(facts, dict.fromkeys(STRUCTURES, at_peak), tables, notices)


def _by_purpose(purposes: Sequence[str], sizes: Sequence[int], peak: int) -> Arrays:
    totals = Counter({UNKNOWN: peak - sum(sizes)})
    for purpose, size in zip(purposes, sizes, strict=True):
        totals[purpose] += size
    rows = dict((+totals).most_common())
    return {"purpose": np.array([*rows], object), "size_bytes": np.array([*rows.values()], np.int64)}


def _with_older(blocks: Arrays, peak: int) -> Arrays:
    """By holder, the largest first. What no recorded block explains was allocated before the capture."""
    older_bytes = max(peak - blocks["size_bytes"].sum(), 0)
    older = {"path": BEFORE_CAPTURE, "phase": None, "op": None, "blocks": -1, "size_bytes": older_bytes}
    rows, _ = aggregated(blocks, ["path", "phase", "op"], {"blocks": "sum", "size_bytes": "sum"})
    rows = {name: np.append(column, np.array([older[name]], column.dtype)) for name, column in rows.items()}
    order = np.argsort(-rows["size_bytes"], kind="stable")
    return {name: column[order] for name, column in rows.items()}


def _by_step(curve: MemoryCurve, step: Ints, numbers: Ints) -> Arrays:
    events = rows_where(step >= 0)
    places, row = np.unique(step[events], return_inverse=True)
    last_event = maxima(row, events.astype(np.int64), len(places), 0)
    return {
        "step": take(numbers, places),
        "peak_bytes": maxima(row, curve.allocated[events], len(places), -NEVER),
        "end_bytes": curve.allocated[last_event],
    }


def _held_at(blocks: Allocations, instant: int, peak: int) -> Allocations:
    held = blocks[(blocks.start <= instant) & (blocks.end > instant)]
    held = held[np.argsort(held.start, kind="stable")]
    # Events can share the peak's time stamp, and those after it are not held yet.
    return held[held.size.cumsum() <= peak]


def _holders(
    rank: Rank, held: Allocations, peak: int, depth: int | None
) -> tuple[dict[Structure, Arrays], dict[str, Arrays]]:
    """By structure; and the tables of purposes and of the peak's place."""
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
        holders[structure] = _with_older(blocks | {"path": path}, peak)
        last_paths += [name for name in path[-1:] if name != NO_MODULE]
    in_module = owners.module >= FIRST_MODULE_ID
    purposes = _purposes(rank, held, owners.backward, ops.in_optimizer, in_module | (ops.outer >= 0))
    place = {"path": np.array([*last_paths, NO_MODULE][: min(len(held), 1)], object)}
    place |= {name: blocks[name][-1:] for name in ("phase", "op")}
    return holders, {"purposes": _by_purpose(purposes.tolist(), held.size.tolist(), peak), "peaks": place}


def _purposes(rank: Rank, held: Allocations, backward: Mask, in_optimizer: Mask, in_op: Mask) -> Texts:
    """By phase and lifetime. A block of forward that is never freed may be a weight, a cache or a leak."""
    launches = np.sort(rank.work.launch[~rank.attribution.recorded.backward])
    next_other = take(np.append(launches, NEVER), np.searchsorted(launches, held.start))
    is_lasting = held.end == NEVER
    is_gradient = backward & (is_lasting | (held.end > next_other))
    chosen = [in_optimizer & is_lasting, in_optimizer, is_gradient, backward | (in_op & ~is_lasting)]
    return np.select(chosen, ["optimizer", "workspace", "gradients", "activations"], UNKNOWN).astype(object)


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


def _thin(curve: MemoryCurve) -> Arrays:
    """The highest and the lowest point of each stretch of time, and the last."""
    time = curve.time - curve.time[0]
    stretch = time // (time[-1] // _CURVE_STRETCHES + 1)
    kept = [np.array([len(curve) - 1])]
    for height in (curve.allocated, -curve.allocated):
        order = np.lexsort((height, stretch))
        kept.append(order[np.unique(stretch[order], return_index=True)[1]])
    rows = np.unique(np.concatenate(kept))
    return {"time_ns": time[rows], "allocated_bytes": curve.allocated[rows], "reserved_bytes": curve.reserved[rows]}


@dataclass(frozen=True)
class MemorySide:
    """The memory of all the ranks of a capture, or of a stored report."""

    ranks: pd.DataFrame
    at_peak: dict[Structure, pd.DataFrame]
    """A stored report has only the structure that it showed."""
    tables: dict[str, pd.DataFrame]
    """The rest of its tables."""
    inputs: list[Path]
    notices: list[Notice]
    missing_ranks: list[int]

    @property
    def highest(self) -> dict[str, int | None]:
        """The row of the rank with the highest peak."""
        row = self.ranks.sort_values(["peak_allocated_bytes", "rise_bytes"], ascending=False, kind="stable").iloc[0]
        return {str(name): None if pd.isna(value) else int(value) for name, value in row.items()}

    def holders(self, structure: Structure) -> pd.DataFrame:
        rows = self.at_peak[structure]
        return rows[rows["rank"] == self.highest["rank"]]

    def placed_share(self, structure: Structure) -> float:
        """Of what the capture allocated and holds at the peak, how much has a module."""
        rows = self.holders(structure)
        rows = rows[rows["path"] != BEFORE_CAPTURE]
        return float(rows["size_bytes"][rows["path"] != NO_MODULE].sum() / (rows["size_bytes"].sum() or 1))


def read_memory(path: Path, selection: Selection, loading: Loading) -> MemorySide:
    if is_stored(path):
        return _stored_side(path, selection)
    try:
        read = read_ranks(path, selection, loading, Need.MEMORY, partial(digest_memory, depth=selection.depth))
    except InputError as error:
        if error.remedy != ONLY_FOR_MEMORY:
            raise
        return _snapshots_side(path, selection, loading)
    ranks = {rank: memory for rank, memory in read.results.items() if memory}
    if not ranks:
        remedy = next(iter(read.sources.values())).format.remedies.get("memory", "Capture with profile_memory=True.")
        where = " in the chosen steps" if selection.chooses_steps else ""
        raise InputError(path, f"it has no records of device memory{where}", remedy)
    notices = folded({rank: memory.notices for rank, memory in ranks.items()}) + read.notices()
    without_memory = sorted(read.results.keys() - ranks.keys())
    if without_memory:
        notices.append(notice("ranks_without_memory", ranks=without_memory))
    return _side(ranks, read.plan.run.files(), notices, sorted({*without_memory, *read.missing()}))


def _snapshots_side(path: Path, selection: Selection, loading: Loading) -> MemorySide:
    if selection.chooses_steps:
        raise InputError(path, "a memory snapshot has no steps", "Leave out --steps and --kind.")
    plan = RankPlan(path, find_runs(path)[SNAPSHOTS], selection.ranks)
    read = plan.readable(loading.run(loading.tasks(plan, Need.MEMORY, partial(_read_snapshot, depth=selection.depth))))
    notices = folded({rank: memory.notices for rank, memory in read.results.items()}) + read.notices()
    return _side(read.results, plan.run.files(), notices, read.missing())


def _read_snapshot(source: Source, _options: ReadOptions, depth: int | None) -> list[Process[RankMemory]]:
    return [Process(source.rank, 0, digest_snapshot(source.path, depth), None)]


def _side(ranks: Mapping[int, RankMemory], inputs: list[Path], notices: list[Notice], missing: list[int]) -> MemorySide:
    def table(name: str) -> pd.DataFrame:
        parts = {rank: memory.tables[name] for rank, memory in ranks.items() if name in memory.tables}
        return _stack(name, parts) if parts else declared("memory", name).frame()

    facts = declared("memory", "ranks").frame({"rank": rank} | memory.facts for rank, memory in ranks.items())
    at_peak = {name: _stack("at_peak", {rank: ranks[rank].at_peak[name] for rank in ranks}) for name in STRUCTURES}
    return MemorySide(facts, at_peak, {name: table(name) for name in _MORE_TABLES}, inputs, notices, missing)


def _stack(table: str, by_rank: Mapping[int, Arrays]) -> pd.DataFrame:
    rows = declared("memory", table).select(stack_ranks(by_rank))
    for name in rows.columns.intersection(["step", "blocks", "reserved_bytes"]):
        rows = rows.assign(**{name: rows[name].astype("Int64").mask(rows[name] < 0)})
    return rows


class _MemoryFacts(msgspec.Struct):
    structure: Structure
    missing_ranks: list[int]


def _stored_side(path: Path, selection: Selection) -> MemorySide:
    with open_report(path, MEMORY_REPORT) as report:
        facts = msgspec.json.decode(report.summary, type=_MemoryFacts)
        # Reports of 0.1.0 have none of these.
        report.tables = dict.fromkeys(("purposes", "peaks", "failures"), msgspec.Raw(b"[]")) | report.tables
        tables = {
            name: declared("memory", name).frame(report.rows(name)) for name in ("ranks", "at_peak", *_MORE_TABLES)
        }
        if tables["ranks"].empty:
            raise ValueError("it has no ranks")
    missing = facts.missing_ranks
    if selection.ranks is not None:
        require_any_rank(path, tables["ranks"], selection.ranks)
        tables = {name: rows[rows["rank"].isin(selection.ranks)] for name, rows in tables.items()}
        missing = [rank for rank in missing if rank in selection.ranks]
    notices = [notice("ranks_without_memory", ranks=missing)] if missing else []
    # A report of a comparison stores the candidate's memory, but the notices of both sides.
    for stored in report.notices or ():
        if forbids_verdict(stored) and stored.side != "baseline":
            notices.append(msgspec.structs.replace(stored, side=None))
    if selection.chooses_steps:
        notices.append(notice("stored_memory_has_own_steps"))
    ranks, at_peak = tables.pop("ranks"), _cut_to_depth(tables.pop("at_peak"), selection.depth)
    return MemorySide(ranks, {facts.structure: at_peak}, tables, [path], notices, missing)


def _cut_to_depth(at_peak: pd.DataFrame, depth: int | None) -> pd.DataFrame:
    if depth is None or at_peak.empty:
        return at_peak
    rows = at_peak.assign(path=["/".join(path.split("/")[:depth]) for path in at_peak["path"]])
    rows = rows.groupby(["rank", "path", "phase", "op"], as_index=False, dropna=False).sum(min_count=1)
    return rows.sort_values(["rank", "size_bytes"], ascending=[True, False], ignore_index=True)
