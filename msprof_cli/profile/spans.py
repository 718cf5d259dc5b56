"""A few steps as spans on the device's clock, for the timeline and the page: work, modules and gaps.

Which step is typical shows only once every rank has been read. So each worker keeps the steps that may be wanted, and
the driver chooses among them.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

import numpy as np
import pandas as pd

from msprof_cli.arrays import Arrays, Ints, Mask, counts, expand_spans, find, group, maxima, minima, rows_where, take
from msprof_cli.profile.details import Launches
from msprof_cli.profile.model import KeptModules, KeptSteps, Profile, phase_names
from msprof_cli.trace.host import CAUSES, Cause
from msprof_cli.trace.model import NEVER, NO_TIME
from msprof_cli.trace.module_calls import program_sites
from msprof_cli.trace.modules import Structure
from msprof_cli.trace.rank import Rank
from msprof_cli.trace.timeline import StepSplit
from msprof_cli.trace.tree import FIRST_MODULE_ID, ROOT, Tree, paths_of

# Between one step and the next on a timeline, as a share of the first.
_SPACE = 0.05
_DESCRIPTIONS = ("kernel", "kind", "category", "op", "shape")


def _kept_work(rank: Rank, is_kept: Mask) -> Ints:
    rows = rows_where(take(is_kept, rank.step, False))
    return rows[np.argsort(rank.work.start[rows], kind="stable")]


def host_of_kept_work(rank: Rank, most_work: float) -> Arrays:
    """The op of each piece of work that is kept, or else its launch. The ranges must not be released yet."""
    rows, ranges = _kept_work(rank, likely_typical(rank, most_work)), rank.trace.ranges
    thread, launch = (column[rows] for column in program_sites(rank.work))
    op, is_linked = rank.attribution.ops.outer[rows], launch != NO_TIME
    start = np.where(op >= 0, take(ranges.start, op), np.where(is_linked, launch, 0))
    return {
        "thread": np.where(is_linked, thread, -1),
        "host_lead_ns": rank.work.start[rows] - start,
        "host_ns": np.where(op >= 0, take(ranges.end, op) - start, 0).clip(1),
    }


def keep_steps(
    rank: Rank, launches: Launches, structures: Sequence[Structure], most_work: float, host: Arrays
) -> KeptSteps:
    """Every counted step if their work is no more than `most_work` pieces, and else those likeliest to be typical."""
    work, steps, numbers, epoch = rank.work, rank.timeline.steps, rank.steps.numbers, rank.trace.epoch_ns
    is_kept = likely_typical(rank, most_work)
    rows = _kept_work(rank, is_kept)
    description, first = group(launches.group[rows])
    modules: dict[str, KeptModules] = {}
    for structure in structures:
        of_all = rank.all_modules(structure, instances=True)
        modules[structure] = KeptModules(of_all.tree, of_all.module[rows], of_all.backward[rows])
    steps = steps[is_kept[steps.place]]
    if most_work < math.inf:
        steps = _on_their_own(rank, steps)
    return KeptSteps(
        steps={"step": numbers[steps.place], "start": steps.start + epoch, "end": steps.end + epoch},
        work={
            "step": numbers[rank.step[rows]],
            "start": work.start[rows] + epoch,
            "end": work.end[rows] + epoch,
            "device": work.device[rows],
            "stream": work.stream[rows],
            "description": description,
            **host,
        },
        descriptions={name: launches.described[name][launches.group[rows[first]]] for name in _DESCRIPTIONS},
        gaps=_kept_gaps(rank, steps),
        modules=modules,
    )


def likely_typical(rank: Rank, most_work: float) -> Mask:
    """Of each kind: this rank's median and idlest steps, and the middle steps that fit, which all ranks keep alike."""
    steps = rank.timeline.steps
    sizes = counts(rank.step, len(rank.steps))
    if sizes.sum() <= most_work:
        return sizes > 0
    is_kept = np.zeros(len(rank.steps), np.bool_)
    kinds = rank.kinds[steps.place]
    for kind in set(kinds[rank.is_steady[steps.place]]):
        alike = steps[(kinds == kind) & rank.is_steady[steps.place]]
        middle = (len(alike) - 1) // 2
        is_kept[alike.place[np.argsort(alike.wall_ns.astype(float))[middle]]] = True
        is_kept[alike.place[alike.idle_ns.argmax()]] = True
        from_middle = alike.place[np.argsort(np.abs(np.arange(len(alike)) - middle), kind="stable")]
        fitting = np.searchsorted(np.cumsum(sizes[from_middle]), most_work / len(set(kinds)))
        is_kept[from_middle[: max(int(fitting), 1)]] = True
    return is_kept


def _on_their_own(rank: Rank, steps: StepSplit) -> StepSplit:
    """A step that is shown without the one before must span all its work, even what overlaps that one."""
    work, count = rank.work, len(rank.steps) + 1
    first = minima(rank.step, work.start, count, NEVER)[steps.place]
    last = maxima(rank.step, work.end, count, NO_TIME)[steps.place]
    order = np.argsort(work.start, kind="stable")
    busy_until = take(np.maximum.accumulate(work.end[order]), np.searchsorted(work.start[order], first) - 1, NO_TIME)
    start = np.where(busy_until > NO_TIME, np.minimum(busy_until, last), first)
    if rank.step_marks is None:
        return steps.replace(start=start, end=last)
    # Idle time that a mark gives to the step stays with it.
    end = np.maximum(last, np.minimum(rank.step_marks.end[steps.place], steps.end))
    return steps.replace(start=np.where(steps.start <= first, steps.start, start), end=end)


def _kept_gaps(rank: Rank, steps: StepSplit) -> Arrays:
    """The gaps that end within each step, with a part for each cause."""
    timeline, idle = rank.timeline, rank.idle
    gap_end = timeline.gap_start + timeline.gap_ns
    step, wanted = expand_spans(
        np.searchsorted(gap_end, steps.start, "right"), np.searchsorted(gap_end, steps.end, "right")
    )
    by_cause = np.zeros((len(wanted), len(Cause)), np.int64)
    by_cause[np.arange(len(wanted)), idle.cause[wanted]] = idle.ns[wanted]
    for piece in idle.pieces:
        by_cause[:, piece.cause] += take(piece.ns, find(piece.gap, wanted), 0)
    row, cause = np.nonzero(by_cause > 0)
    # The parts of a gap follow one another in the order of their causes.
    opened = timeline.gap_start[wanted] + rank.trace.epoch_ns
    end = opened[row] + by_cause.cumsum(axis=1)[row, cause]
    numbers = rank.steps.numbers[steps.place[step[row]]]
    return {"step": numbers, "start": end - by_cause[row, cause], "end": end, "cause": cause.astype(np.int8)}


@dataclass(frozen=True)
class Spans:
    """The steps of one rank that are shown. Every table has step, start and end."""

    steps: pd.DataFrame
    work: pd.DataFrame
    """Also name, kind, category, op, shape, path, phase, device and stream; and for a timeline, `host_of_kept_work`."""
    modules: pd.DataFrame
    """Also name, path, phase and depth. Those of one depth do not overlap, and lie inside their parents."""
    gaps: pd.DataFrame
    """Also cause."""
    path: pd.DataFrame | None = None
    """The critical path, if it is to be shown. Also rank, path, phase and cause."""

    def shifted(self, shift_by_step: Mapping[int, int]) -> "Spans":
        def move(rows: pd.DataFrame) -> pd.DataFrame:
            shift = rows["step"].map(shift_by_step).to_numpy(np.int64)
            return rows.assign(start=rows["start"] + shift, end=rows["end"] + shift)

        path = None if self.path is None else move(self.path)
        return Spans(move(self.steps), move(self.work), move(self.modules), move(self.gaps), path)


RankSpans = dict[int, Spans]
StepPair = tuple[int | None, ...]
"""The step that each side shows at one place of a timeline, or None."""


def spans_of(profile: Profile, rank: int, steps: Collection[int | None]) -> Spans:
    """Under the profile's structure and depth."""

    def of_steps(table: Arrays) -> pd.DataFrame:
        rows = pd.DataFrame(table)
        return rows[rows["step"].isin(steps)].reset_index(drop=True)

    kept = profile.kept_steps[rank]
    modules = kept.modules[profile.structure]
    work = of_steps(kept.work | {"module": modules.module, "backward": modules.backward})
    described = {name: texts[work["description"]] for name, texts in kept.descriptions.items()}
    described["name"] = described.pop("kernel")
    work = work.assign(
        **described, path=paths_of(modules.tree, work["module"]), phase=phase_names(work["backward"].to_numpy())
    )
    gaps = of_steps(kept.gaps)
    gaps["cause"] = np.array(CAUSES, object)[gaps["cause"]]
    return Spans(of_steps(kept.steps), work, _module_spans(modules.tree, work, profile.depth), gaps)


def _module_spans(tree: Tree, work: pd.DataFrame, levels: int | None) -> pd.DataFrame:
    """A span is a run of work in one module. Work on another stream ends the run that it overlaps."""
    start, step, backward = work["start"].to_numpy(), work["step"].to_numpy(), work["backward"].to_numpy()
    end = np.minimum(work["end"].to_numpy(), np.append(start[1:], NEVER)[: len(work)])
    depths, parents = np.array(tree.depths), np.array(tree.parents)
    module = np.where(work["module"] >= FIRST_MODULE_ID, work["module"], ROOT)
    deepest_first = []
    for depth in range(int(depths.max()), -1, -1):
        is_here = take(depths, module) == depth
        keys = np.stack([np.where(is_here, module, ROOT), step, backward])
        first = np.flatnonzero(np.diff(keys, prepend=ROOT - 1).any(axis=0))
        last = np.append(first[1:], len(work))[: len(first)] - 1
        first, last = first[is_here[first]], last[is_here[first]]
        runs = {"module": module[first], "step": step[first], "start": start[first], "end": end[last]}
        deepest_first.append(pd.DataFrame(runs).assign(depth=depth, phase=phase_names(backward[first])))
        module = np.where(is_here, take(parents, module), module)
    spans = pd.concat(deepest_first[::-1][:levels], ignore_index=True)
    return spans.assign(name=np.array(tree.names, object)[spans["module"]], path=paths_of(tree, spans["module"]))


def _typical_steps(profile: Profile) -> dict[str, int]:
    """For each kind, the steady step of median wall time, or the nearest among those that the most ranks kept."""
    steady = profile.timeline[profile.timeline["steady"]]
    steps = steady.groupby(["kind", "step"], as_index=False).agg(wall_ns=("wall_ns", "mean"), ranks=("rank", "size"))
    keepers = Counter(step for kept in profile.kept_steps.values() for step in kept.steps["step"].tolist())
    typical = {}
    for kind, rows in steps.groupby("kind"):
        rows = rows[rows["ranks"] == rows["ranks"].max()]
        by_time = rows.sort_values("wall_ns")["step"].tolist()
        middle = (len(by_time) - 1) // 2
        best = min(range(len(by_time)), key=lambda place: (-keepers[by_time[place]], abs(place - middle)))
        typical[str(kind)] = by_time[best]
    return typical


def typical_pairs(profiles: Sequence[Profile]) -> list[StepPair]:
    """Each side's typical step of each kind. The kinds that all sides have come first."""
    sides = list(map(_typical_steps, profiles))
    shared = [kind for kind in sides[0] if all(kind in side for side in sides)]
    others = [[step for kind, step in side.items() if kind not in shared] for side in sides]
    return [*(tuple(side[kind] for side in sides) for kind in shared), *zip_longest(*others)]


def align(sides: Sequence[RankSpans], pairs: Sequence[StepPair]) -> tuple[list[RankSpans], set[int]]:
    """From 0, with each pair's steps starting together. Also the ranks whose clocks were too far off to be shared."""
    shifts: list[dict[int, dict[int, int]]] = [{rank: {} for rank in side} for side in sides]
    adrift: set[int] = set()
    place = 0
    for pair in pairs:
        longest = 0
        for side, step, side_shifts in zip(sides, pair, shifts, strict=True):
            windows = _windows(side, step)
            first_start, first_end = next(iter(windows.values()), (0, 0))
            together = {
                rank: start for rank, (start, end) in windows.items() if start <= first_end and end >= first_start
            }
            adrift |= windows.keys() - together.keys()
            for rank, (start, end) in windows.items():
                zero = min(together.values()) if rank in together else start
                side_shifts[rank][step or 0] = place - zero
                longest = max(longest, end - zero)
        place += round(longest * (1 + _SPACE))
    moved = [
        {rank: spans.shifted(side_shifts[rank]) for rank, spans in side.items()}
        for side, side_shifts in zip(sides, shifts, strict=True)
    ]
    return moved, adrift


def _windows(side: RankSpans, step: int | None) -> dict[int, tuple[int, int]]:
    """The step's start and end on each rank that has it."""
    return {
        rank: (start, end)
        for rank, spans in side.items()
        for number, start, end in spans.steps[["step", "start", "end"]].to_numpy().tolist()
        if number == step
    }
