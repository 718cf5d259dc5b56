"""One side's times as the gate takes them: a sample for each step."""

from collections.abc import Collection
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from msprof_cli.arrays import Floats
from msprof_cli.compare.alignment import WHOLE_CAPTURE
from msprof_cli.compare.comparison import Comparison
from msprof_cli.compare.noise import KindTimes, StepSample, weighted_measure
from msprof_cli.compare.sides import Side
from msprof_cli.compare.work import missing_ns
from msprof_cli.profile.model import KIND_TIMES
from msprof_cli.profile.steady import held_at_start
from msprof_cli.trace.host import Cause
from msprof_cli.trace.tree import OUTSIDE_ID, rolled_up

Time = Literal["device", "wall"]
ANY_KIND = ""
"""The kind of every step where the steps are compared as they come."""
_STEP = ["rank", "step"]
# Kernels that overlap for a smaller share of the time are rounding in the timestamps.
_NOTABLE_OVERLAP = 0.02


class Sampler:
    """Ranks run in lockstep, so they are averaged, not counted as samples."""

    def __init__(self, comparison: Comparison, side: Side) -> None:
        self._comparison, self._side = comparison, side
        steps = side.weights.steps[side.weights.steps["factor"] > 0]
        if not comparison.paired_kinds:
            steps = steps.assign(kind=ANY_KIND, batch=0)
        captured_steps = side.profile.timeline.groupby("rank").size()
        steps = steps.assign(scale=steps["rank"].map(captured_steps / side.weights.counts))
        # A baseline rank counts once for each candidate rank that it stands for.
        steps = steps.assign(uses=steps["rank"].map(side.ranks.value_counts())).dropna(subset="uses")
        # The ranks' first steps of a kind make one sample, and so on.
        self._steps = steps.assign(turn=steps.groupby(["rank", "kind", "batch"]).cumcount())

    @cached_property
    def _times(self) -> pd.DataFrame:
        """`_steps` with their times. A rank's time `alone` is without its waiting for peers."""
        cells = self._side.profile.module_steps.groupby(_STEP)[[*KIND_TIMES, "peer_wait_ns"]].sum()
        timeline = self._side.profile.timeline.set_index(_STEP)
        device_ns = cells[KIND_TIMES].sum(axis=1)
        wall_ns = timeline["wall_ns"] - self._held_ns(timeline)
        times = {
            "device": device_ns,
            "device alone": device_ns - cells["peer_wait_ns"],
            "wall": wall_ns,
            "wall alone": wall_ns - timeline["peer_wait_ns"],
            "lost": timeline["lost_ns"],
            "overlap": timeline["overlap_ns"],
        }
        return self._steps.join(pd.DataFrame(times), on=_STEP)

    def _held_ns(self, timeline: pd.DataFrame) -> "pd.Series[float] | float":
        """For each step, its wait behind unrecorded work. If only the candidate waits, that may be the regression."""
        baseline, candidate = (held_at_start(side.profile) for side in self._comparison.sides)
        if baseline.empty:
            return 0
        first_steps = self._side.captured.timeline.drop_duplicates("rank").set_index(_STEP, drop=False)
        held_ns = first_steps["rank"].map(held_at_start(self._side.profile)).reindex(timeline.index)
        # With no marks, a step begins at its first work, and so may hold none of the wait.
        held_ns = held_ns.where(held_ns <= timeline["idle_ns"], 0)
        if candidate.empty:  # Where its work waits like that in every step, the baseline's wait was real too.
            held_ns -= self._comparison.candidate.mean_step.idle.get(Cause.BETWEEN_KERNELS.label, 0)
        return held_ns.clip(lower=0)

    def _of_kinds(self, kinds: Collection[str]) -> pd.DataFrame:
        return self._times[self._times["kind"].isin(kinds)]

    def step(self, time: Time, kinds: Collection[str]) -> StepSample:
        rows = self._of_kinds(kinds)
        samples = self._by_kind(rows, rows[time])
        # Wall time counts overlapping kernels once.
        overlap_ns = self._mean(rows, "overlap") if time == "device" else 0
        is_notable = overlap_ns > _NOTABLE_OVERLAP * weighted_measure(samples).mean
        return StepSample(samples, self._mean(rows, "lost"), overlap_ns if is_notable else 0, self._missing_ns)

    def sizes(self, time: Time, kind: str) -> dict[int, StepSample]:
        """For each size at which the sides compare, if several steps stand for it."""
        rows = self._of_kinds([kind])
        lost_ns, overlap_ns = self.step(time, [kind])[1:3]
        by_size = self._by_size(rows, rows[time], rows, by_module=False)
        return {
            size: StepSample([KindTimes(1, times)], lost_ns, overlap_ns)
            for (_, size), (_, times) in by_size.items()
            if len(times) > 1
        }

    def ranks(self, time: Time, kinds: Collection[str]) -> dict[int, StepSample]:
        """For each rank of the candidate, the rank that stands for it here, without its waiting for peers."""
        rows = self._of_kinds(kinds)
        times, lost, overlap = (
            (rows[name] * rows["scale"]).to_numpy() for name in (f"{time} alone", "lost", "overlap")
        )
        factor, kind = rows["factor"].to_numpy(), rows.groupby(["kind", "batch"]).ngroup().to_numpy()
        samples = {}
        for rank, places in rows.groupby("rank").indices.items():
            weight = factor[places] / factor[places].sum()
            of_kinds = [kind[places] == name for name in sorted(set(kind[places]))]
            by_kind = [KindTimes(weight[is_of].sum(), self._as_samples(times[places][is_of])) for is_of in of_kinds]
            overlap_ns = weight @ overlap[places] if time == "device" else 0
            samples[rank] = StepSample(by_kind, weight @ lost[places], overlap_ns)
        return {rank: samples[partner] for rank, partner in self._side.ranks.items() if partner in samples}  # type: ignore[misc]

    def module(self, node: int) -> StepSample:
        return StepSample([KindTimes(share, times[node]) for share, times in self._nodes], self._lost_ns)

    def category(self, name: str) -> StepSample:
        rows = self._side.profile.category_steps
        rows = rows[rows["category"] == name].merge(self._steps, on=_STEP)
        return StepSample(self._by_kind(rows, rows["total_ns"], self._steps), self._lost_ns)

    @cached_property
    def _nodes(self) -> list[KindTimes]:
        """The times have a row for each node, with its descendants. A module is not to blame for a late rank."""
        rows, tree = self._side.profile.module_steps, self._side.profile.tree
        rows = rows[rows["module"] != OUTSIDE_ID].merge(self._steps, on=_STEP)
        busy_ns = rows[KIND_TIMES].sum(axis=1) - rows["peer_wait_ns"]
        kinds = []
        for share, times in self._by_kind(rows, busy_ns, self._steps, by_module=True):
            by_node = np.zeros((len(self._comparison.nodes), times.shape[1]))
            by_node[self._side.node_of] = rolled_up(tree.parents, times)
            kinds.append(KindTimes(share, by_node))
        return kinds

    @cached_property
    def _lost_ns(self) -> float:
        return self._mean(self._times, "lost")

    @cached_property
    def _missing_ns(self) -> float:
        return missing_ns(*self._comparison.sides) if self._side is self._comparison.candidate else 0

    def _mean(self, rows: pd.DataFrame, time: str) -> float:
        return weighted_measure(self._by_kind(rows, rows[time])).mean

    def _as_samples(self, times: Floats) -> Floats:
        return times.mean(axis=-1, keepdims=True) if self._comparison.basis == WHOLE_CAPTURE else times

    def _by_kind(
        self,
        rows: pd.DataFrame,
        values: "pd.Series[Any]",
        steps: pd.DataFrame | None = None,
        *,
        by_module: bool = False,
    ) -> list[KindTimes]:
        """Sum the values for each sample. `rows` have the columns of `_steps`, and by default are the `steps`."""
        return list(self._by_size(rows, values, rows if steps is None else steps, by_module=by_module).values())

    def _by_size(
        self, rows: pd.DataFrame, values: "pd.Series[Any]", steps: pd.DataFrame, *, by_module: bool
    ) -> dict[tuple[str, int], KindTimes]:
        weighted = (values * rows["scale"] * rows["uses"]).to_numpy(float)
        module = rows["module"].to_numpy() if by_module else np.zeros(len(rows), np.int64)
        places, turn = rows.groupby(["kind", "batch"]).indices, rows["turn"].to_numpy()
        measured: dict[Any, KindTimes] = {}
        for key, alike in steps.groupby(["kind", "batch"]):
            own = places.get(key, np.zeros(0, np.int64))
            sums = np.zeros((len(self._side.profile.tree) if by_module else 1, alike["turn"].max() + 1))
            np.add.at(sums, (module[own], turn[own]), weighted[own])
            times = self._as_samples(sums / np.bincount(alike["turn"], alike["uses"]))
            share = float(alike["factor"].sum() / steps["factor"].sum())
            measured[key] = KindTimes(share, times if by_module else times[0])
        mix = self._side.weights.mix
        return measured if mix is None or not mix["size"].any() else _at_shared_sizes(measured, mix)


def _at_shared_sizes(measured: dict[Any, KindTimes], mix: pd.DataFrame) -> dict[tuple[str, int], KindTimes]:
    """A size between two that were measured has the steps of the nearer, moved to the line between the two means."""
    parts: dict[tuple[str, int], list[tuple[float, float, KindTimes]]] = {}
    for kind, size, steps, batch, part in mix.itertuples(index=False):
        if (kind, batch) in measured:
            parts.setdefault((kind, size), []).append((part, steps, measured[kind, batch]))
    all_steps = sum(own[0][1] for own in parts.values())
    shared = {}
    for key, own in parts.items():
        _, steps, nearer = max(own, key=lambda item: item[0])
        mean = sum(part * sample.times.mean(axis=-1, keepdims=True) for part, _, sample in own)
        shift = mean / sum(part for part, _, _ in own) - nearer.times.mean(axis=-1, keepdims=True)
        shared[key] = KindTimes(steps / all_steps, nearer.times + shift)
    return shared
