"""A stored run's figures for each kind of step, from the tables of whichever release wrote it."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from math import isclose
from typing import Any

import numpy as np
import sqlalchemy as sa

from msprof_cli.compare import alignment
from msprof_cli.compare.why import MOSTLY_KNOWN
from msprof_cli.profile.model import KIND_TIMES, NO_STEP
from msprof_cli.profile.roofline import MATRIX_CATEGORIES
from msprof_cli.report.database import stored_table
from msprof_cli.trace.host import Cause
from msprof_cli.trace.marks import LABELLED_KINDS
from msprof_cli.trace.modules import MARKS
from msprof_cli.trace.step_kinds import ONLY_KIND
from msprof_cli.trace.tree import NO_MODULE, OUTSIDE_STEPS
from msprof_cli.trace.warm_up import find_warm_up

from .changes import WHOLE_CAPTURE, Module, PerStep, RunOutline, shares

Place = tuple[str, str]
"""A module's path and phase."""
StepKey = tuple[int, int | None]
"""A rank and a step's number, which a whole capture lacks."""

# Means that are this close are the same one, rounded or weighed a little differently.
_SAME_MEAN = 0.005
# The first release stored no kinds. Steps whose device times differ by this factor are not of one.
_OTHER_KIND_FACTOR = 2
# An autotuning step runs the kernels that hold this much of a usual step.
_NEARLY_ALL = 0.95
_BUSY_TIMES = ("compute_ns", "comm_ns", "exposed_copy_ns")
_FLOP_CATEGORIES = (["matmul", "convolution"], MATRIX_CATEGORIES)


class ResultTables:
    """A database's tables. A table or a column that no run has filled yet reads as empty."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection
        self._table = cache(partial(stored_table, connection))

    def rows(self, recipe: str, name: str, run_id: str, columns: Sequence[str], sums: Sequence[str]) -> list[Any]:
        """With `sums`, a row for each distinct value of the `columns`. The database does the summing."""
        table = self._table(recipe, name)
        if table is None:
            return []
        keys = [table.c.get(column, sa.null()).label(column) for column in columns]
        totals = [sa.func.sum(table.c[column]) if column in table.c else sa.null() for column in sums]
        query = sa.select(*keys, *totals).where(table.c.run_id == run_id)
        if not sums:
            return list(self._connection.execute(query.order_by(table.c.row_index)))
        found = self._connection.execute(query.group_by(*(table.c[name] for name in columns if name in table.c)))
        return [(*row[: len(keys)], *(float(total or 0) for total in row[len(keys) :])) for row in found]


@dataclass(frozen=True)
class Step:
    rank: int
    number: int | None
    kind: str
    wall_ns: float
    device_ns: float
    has_lead: bool
    is_steady: bool
    weight: float = 0
    """What it counts for in a mean over the steady steps and the ranks."""


class StoredRun:
    """What runs of both recipes share. For `calibrate`, the figures are the candidate's."""

    recipe: str
    prefix: str
    """What the recipe puts before the name of a figure."""

    def __init__(self, tables: ResultTables, run_id: str, summary: Mapping[str, Any]) -> None:
        self._tables, self._run_id, self.summary = tables, run_id, summary
        rows = self._rows("timeline", "side", "kind", "steady", "rank", "step", "wall_ns", "has_lead", *_BUSY_TIMES)
        self._baseline_kinds = [row.kind for row in rows if row.side == "baseline" and row.steady in (None, True)]
        rows = [row for row in rows if row.side != "baseline"]
        self.is_divided = self._is_divided(rows)
        steps = [
            Step(
                rank=row.rank,
                number=row.step,
                kind=(row.kind or ONLY_KIND) if self.is_divided else WHOLE_CAPTURE,
                wall_ns=row.wall_ns,
                device_ns=self._device_ns(row),
                has_lead=bool(row.has_lead),
                is_steady=row.steady is None or bool(row.steady),
            )
            for row in rows
        ]
        self._step_counts = Counter(step.kind for step in steps)
        self.all_steps = steps
        is_older = any(row.steady is None for row in rows)
        if is_older and self.is_divided:
            steps = self._with_warm_up_marked(steps)
        self.steps = _weighted([step for step in steps if step.is_steady])
        self.holds_warm_up = is_older and len(self.steps) < len(steps)
        """Its stored means hold a warm-up, as those of release 0.1.0 can."""
        times = [step.device_ns for step in self.steps]
        has_kinds = all(row.kind for row in rows)
        self._hides_kinds = not has_kinds and self.is_divided and max(times) > _OTHER_KIND_FACTOR * min(times)

    def _rows(self, table: str, *columns: str, sums: Sequence[str] = ()) -> list[Any]:
        return self._tables.rows(self.recipe, table, self._run_id, columns, sums)

    def _with_warm_up_marked(self, steps: list[Step]) -> list[Step]:
        compile_ns = {
            (rank, number): idle_ns
            for rank, number, cause, idle_ns in self._rows("gaps", "rank", "step", "cause", "idle_ns")
            if cause == Cause.COMPILATION.label
        }
        by_rank = defaultdict(list)
        for step in steps:
            by_rank[step.rank].append(step)
        marked = []
        for in_order in by_rank.values():
            is_warm_up = find_warm_up(
                np.array([step.wall_ns for step in in_order]),
                np.array([step.device_ns for step in in_order]),
                np.array(self._with_tuning_steps_alike([step.kind for step in in_order]), object),
                np.array([compile_ns.get((step.rank, step.number), 0) for step in in_order]),
            )
            marked += [replace(step, is_steady=not flag) for step, flag in zip(in_order, is_warm_up, strict=True)]
        return marked

    def _with_tuning_steps_alike(self, kinds: list[str]) -> list[str]:
        """Autotuning makes a leading step a kind of its own, which then has no later step to be set against."""
        usual = Counter(kinds[::-1]).most_common(1)[0][0]
        first_usual = kinds.index(usual)
        only_leading = set(kinds[:first_usual]) - set(kinds[first_usual:]) - set(LABELLED_KINDS)
        tuning = {kind for kind in only_leading if usual not in LABELLED_KINDS and self._may_include(kind, usual)}
        return [usual if kind in tuning else kind for kind in kinds]

    @cached_property
    def mix(self) -> dict[str, float]:
        return _sum_by_kind((step.kind, step.weight) for step in self.steps)

    def _per_step(self, times: Iterable[tuple[Step, float]]) -> PerStep:
        sums = _sum_by_kind((step.kind, step.weight * ns) for step, ns in times)
        return PerStep.of_kinds({kind: ns / self.mix[kind] for kind, ns in sums.items()}, self.mix)

    @property
    def wall_ns(self) -> float | None:
        if not self.holds_warm_up:
            return self.summary.get(f"{self.prefix}wall_ns")
        wall_ns = 0.0
        for kind, share in self.mix.items():
            alike = [step for step in self.steps if step.kind == kind]
            timed = [step for step in alike if step.has_lead] or alike
            wall_ns += share * sum(step.wall_ns for step in timed) / len(timed)
        return wall_ns

    @cached_property
    def _module_sums(self) -> list[Any]:
        """A row for each path and phase: those two, then calls, self and total time, and kernels."""
        sums = [f"{self.prefix}{name}" for name in ("calls", "self_ns", "total_ns", "kernels")]
        rows = self._rows("modules", f"{self.prefix}path", "phase", sums=sums)
        return [row for row in rows if row[0] not in (None, OUTSIDE_STEPS)]

    @property
    def places(self) -> list[Place]:
        return [(path, phase) for path, phase, *_ in self._module_sums]

    def _work(
        self, kernels: Mapping[str, float], flops: list[PerStep], mix: Mapping[str, float], count: int
    ) -> RunOutline:
        """The table `modules` holds sums over `count` steps, in the proportions of `mix`."""
        forward = [row for row in self._module_sums if row[1] == "forward"]
        forward_ns = sum(self_ns for _, _, _, self_ns, _, _ in forward) or 1
        modules = {
            path: Module(total_ns / forward_ns, total_ns > self_ns, PerStep(calls / count, mix))
            for path, _, calls, self_ns, total_ns, _ in forward
            if path != NO_MODULE
        }
        has_backward = any(phase == "backward" and self_ns for _, phase, _, self_ns, _, _ in self._module_sums)
        structure = self.summary.get("structure", MARKS)
        if self._hides_kinds:
            return RunOutline({}, structure, modules, has_backward)
        return RunOutline(self.device.mix, structure, modules, has_backward, kernels, flops)

    @cached_property
    def device(self) -> PerStep:
        raise NotImplementedError

    @cached_property
    def work(self) -> RunOutline:
        raise NotImplementedError

    def module_times(self, places: Collection[Place]) -> dict[Place, PerStep]:
        """With their descendants. A place has none if the run lacks it, or its steady time cannot be told."""
        raise NotImplementedError

    def _is_divided(self, timeline: Sequence[Any]) -> bool:
        raise NotImplementedError

    def _device_ns(self, timeline_row: Any) -> float:
        raise NotImplementedError

    def _may_include(self, kind: str, other: str) -> bool:
        """Whether a step of one kind may do all the work of a step of the other."""
        raise NotImplementedError


class ModulesRun(StoredRun):
    """It stores the times of each step."""

    recipe, prefix = "modules", ""

    def _is_divided(self, timeline: Sequence[Any]) -> bool:
        return all(row.step is not None for row in timeline)

    def _key(self, rank: int, number: int | None) -> StepKey:
        return rank, number if self.is_divided else None

    @cached_property
    def _device_by_step(self) -> Counter[StepKey]:
        times: Counter[StepKey] = Counter()
        for rank, numbers, totals in self._rows("category_steps", "rank", "steps", "total_ns"):
            for number, total_ns in zip(json.loads(numbers), json.loads(totals), strict=True):
                times[self._key(rank, number)] += total_ns
        return times

    def _device_ns(self, timeline_row: Any) -> float:
        return self._device_by_step[self._key(timeline_row.rank, timeline_row.step)]

    def _may_include(self, kind: str, other: str) -> bool:
        rows = self._rows("details", "step_kind", "kernel", sums=["total_ns"])
        kernels = {kernel for step_kind, kernel, _ in rows if step_kind == kind}
        times = {kernel: total_ns for step_kind, kernel, total_ns in rows if step_kind == other}
        return bool(sum(times[kernel] for kernel in kernels & times.keys()) >= _NEARLY_ALL * sum(times.values()))

    @cached_property
    def device(self) -> PerStep:
        steady = self._per_step((step, step.device_ns) for step in self.steps)
        return steady if self.holds_warm_up else replace(steady, mean=self.summary["device_ns"])

    @cached_property
    def work(self) -> RunOutline:
        keys = ["step_kind", "path", "kind", "category", "shape"]
        rows = self._rows("details", *keys, sums=["calls", "total_ns", "flops"])
        only_kind = next(iter(self._step_counts)) if len(self._step_counts) == 1 else None
        rows = [
            (only_kind or step_kind, *rest)
            for step_kind, path, kind, *rest in rows
            if path != OUTSIDE_STEPS and kind != "copy"
        ]
        rows = [row for row in rows if row[0] in self.mix]
        kernels = _sum_by_kind((kind, calls / self._step_counts[kind]) for kind, _, _, calls, _, _ in rows)
        matrix = [row for row in rows if row[1] in MATRIX_CATEGORIES]
        known_ns = sum(total_ns for _, _, shape, _, total_ns, _ in matrix if shape)
        flops = []
        if known_ns > MOSTLY_KNOWN * sum(total_ns for _, _, _, _, total_ns, _ in matrix):
            for categories in _FLOP_CATEGORIES:
                counted = ((row[0], row[-1] / self._step_counts[row[0]]) for row in matrix if row[1] in categories)
                flops.append(PerStep.of_kinds(_sum_by_kind(counted), self.mix))
        return self._work(kernels, flops, shares(self._step_counts), len(self.all_steps))

    def module_times(self, places: Collection[Place]) -> dict[Place, PerStep]:
        parents = {path: parent for path, parent, _ in self._rows("modules", "path", "parent", sums=["calls"])}
        steady = {self._key(step.rank, step.number): step for step in self.steps}
        times: dict[Place, list[tuple[Step, float]]] = {place: [] for place in self.places if place in places}
        for rank, path, phase, *lists in self._rows("module_steps", "rank", "path", "phase", "steps", *KIND_TIMES):
            holders = []
            while path is not None:
                if (path, phase) in times:
                    holders.append(times[path, phase])
                path = parents.get(path)
            if not holders:
                continue
            for number, *parts in zip(*map(json.loads, lists), strict=True):
                step = steady.get(self._key(rank, number))
                if step and number != NO_STEP:
                    for holder in holders:
                        holder.append((step, sum(parts)))
        return {place: self._per_step(by_step) for place, by_step in times.items()}


class CalibrateRun(StoredRun):
    """It stores the device time of each kind of step, but only one mean for a module."""

    recipe, prefix = "calibrate", "candidate_"

    def _is_divided(self, timeline: Sequence[Any]) -> bool:
        return self.summary.get("basis") != alignment.WHOLE_CAPTURE.kind

    def _device_ns(self, timeline_row: Any) -> float:
        """It leaves out the overlap between kernels, so it serves only to set the run's steps against each other."""
        return float(sum(getattr(timeline_row, name) for name in _BUSY_TIMES))

    def _may_include(self, kind: str, other: str) -> bool:
        return True

    @cached_property
    def _stored_device(self) -> PerStep:
        """The summary's mean weighs the kinds as one of the sides has them, which is found by trying each."""
        mean = self.summary["candidate_ns"]
        rows = self._rows("kinds", "kind", "candidate_ns", "baseline_steps")
        rows = [row for row in rows if row.candidate_ns is not None]
        if len(rows) < 2:
            kind = rows[0].kind if rows else max(self.mix, key=self.mix.__getitem__)
            return PerStep(mean, {kind: 1}, {kind: mean})
        by_kind = {row.kind: row.candidate_ns for row in rows}
        steady_counts = Counter(kind for kind in self._baseline_kinds if kind in by_kind)
        for mix in (shares(steady_counts), shares({row.kind: row.baseline_steps for row in rows}), self.mix):
            if isclose(PerStep.of_kinds(by_kind, mix).mean, mean, rel_tol=_SAME_MEAN):
                return PerStep(mean, mix, by_kind)
        return PerStep(mean, {}, by_kind)

    @cached_property
    def device(self) -> PerStep:
        stored = self._stored_device
        assert stored.by_kind is not None
        if not self.holds_warm_up:
            # Release 0.1.0 gave a letter the weight of the baseline's same letter, which may be another kind.
            is_labelled = stored.mix.keys() == stored.by_kind.keys() <= set(LABELLED_KINDS)
            if is_labelled or len(stored.by_kind) == 1:
                return stored
            return PerStep.of_kinds(stored.by_kind, self._mix_of(stored.by_kind))
        mix = self._mix_of(stored.by_kind)
        by_kind = {}
        for kind in mix:
            steady, every = ([s.device_ns for s in steps if s.kind == kind] for steps in (self.steps, self.all_steps))
            by_kind[kind] = stored.by_kind[kind] * float(np.mean(steady) / (np.mean(every) or 1))
        return PerStep.of_kinds(by_kind, mix)

    def _mix_of(self, kinds: Collection[str]) -> dict[str, float]:
        return shares({kind: share for kind, share in self.mix.items() if kind in kinds})

    @cached_property
    def work(self) -> RunOutline:
        mix, ranks = self._stored_device.mix, self.summary["ranks"]
        kernels = {}
        if len(self._step_counts) == 1:
            kernels = dict.fromkeys(mix, sum(count for *_, count in self._module_sums) / ranks)
        shapes = self._rows("shapes", "category", sums=["candidate_ns", "candidate_flops"])
        categories = self._rows("categories", "category", sums=["candidate_ns"])
        known_ns = sum(ns for category, ns, _ in shapes if category in MATRIX_CATEGORIES)
        flops = []
        if known_ns > MOSTLY_KNOWN * sum(ns for category, ns in categories if category in MATRIX_CATEGORIES) / ranks:
            for counted in _FLOP_CATEGORIES:
                flops.append(PerStep(sum(count for category, _, count in shapes if category in counted), mix))
        return self._work(kernels, flops, mix, ranks)

    def module_times(self, places: Collection[Place]) -> dict[Place, PerStep]:
        if self.holds_warm_up and not isclose(self.device.mean, self._stored_device.mean, rel_tol=_SAME_MEAN):
            return {}
        return {
            (path, phase): PerStep(total_ns / self.summary["ranks"], self._stored_device.mix)
            for path, phase, _, _, total_ns, _ in self._module_sums
            if (path, phase) in places
        }


RUN_CLASSES: dict[str, type[StoredRun]] = {"calibrate": CalibrateRun, "modules": ModulesRun}


def _weighted(steps: list[Step]) -> list[Step]:
    counts = Counter(step.rank for step in steps)
    return [replace(step, weight=1 / counts[step.rank] / len(counts)) for step in steps]


def _sum_by_kind(values: Iterable[tuple[str, float]]) -> dict[str, float]:
    sums: dict[str, float] = defaultdict(float)
    for kind, value in values:
        sums[kind] += value
    return dict(sums)
