"""One side's figures as a sample for each step. Ranks run in lockstep, so they are averaged, not counted as samples."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.compare.budget import Metric
from msprof_cli.compare.comparison import WHOLE_CAPTURE, Comparison, Side
from msprof_cli.compare.kinds import shared_mix
from msprof_cli.compare.noise import KindTimes
from msprof_cli.compare.outline import Floats
from msprof_cli.compare.verdict import Evidence
from msprof_cli.profile.model import KIND_TIMES
from msprof_cli.trace.tree import OUTSIDE_ID, rolled_up

_FAR_FEWER = 0.8
_NOTABLE = 0.02


class StepSamples:
    def __init__(self, comparison: Comparison, side: Side) -> None:
        self._comparison, self._side = comparison, side
        steps = side.weights.steps[side.weights.steps["factor"] > 0]
        if not comparison.is_by_step or shared_mix(comparison.profiles) is None:
            steps = steps.assign(kind="")
        own_steps = side.profile.timeline.groupby("rank").size()
        steps = steps.assign(scale=steps["rank"].map(own_steps / side.weights.counts))
        # A baseline rank counts once for each candidate rank that it stands for.
        self._steps = steps.assign(uses=steps["rank"].map(side.ranks.value_counts())).dropna(subset="uses")

    def step(self, metric: Metric, rank: int | None = None) -> Evidence:
        """With a `rank` of the candidate's, that rank alone, and without its waiting for peers."""
        rows = self._side.profile.module_steps if metric == "device" else self._side.profile.timeline
        ranks = None if rank is None else [self._side.ranks[rank]]
        rows = rows if ranks is None else rows[rows["rank"].isin(ranks)]
        values = rows[KIND_TIMES].sum(axis=1) if metric == "device" else rows["wall_ns"]
        values = values if rank is None else values - rows["peer_wait_ns"]
        by_kind = self._by_step(rows, values, 0, 1, timed=metric == "wall", ranks=ranks)
        kinds = [KindTimes(share, times[0]) for share, times in by_kind]
        total = sum(share * times.mean() for share, times in kinds)
        # Wall time counts overlapping kernels once.
        overlap_ns = self._mean("overlap_ns") if metric == "device" else 0
        return Evidence(kinds, self.lost_ns, overlap_ns * (overlap_ns > _NOTABLE * total))

    def module(self, node: int) -> Evidence:
        return Evidence([KindTimes(share, times[node]) for share, times in self._modules], self.lost_ns)

    def category(self, name: str) -> Evidence:
        rows = self._side.profile.category_steps
        by_kind = self._by_step(rows, rows["total_ns"] * (rows["category"] == name), 0, 1)
        return Evidence([KindTimes(share, times[0]) for share, times in by_kind], self.lost_ns)

    @cached_property
    def _modules(self) -> list[tuple[float, Floats]]:
        """By node and step, with descendants. A module is not to blame for waiting for a late rank."""
        rows, tree = self._side.profile.module_steps, self._side.profile.tree
        rows = rows[rows["module"] != OUTSIDE_ID]
        by_kind = []
        own_ns = rows[KIND_TIMES].sum(axis=1) - rows["peer_wait_ns"]
        for share, times in self._by_step(rows, own_ns, rows["module"].to_numpy(), len(tree)):
            by_node = np.zeros((len(self._comparison.nodes), times.shape[1]))
            by_node[self._side.node_of] = rolled_up(tree.parents, times)
            by_kind.append((share, by_node))
        return by_kind

    @cached_property
    def lost_ns(self) -> float:
        """What the capture shows of its losses and, where only the baseline's steps are even, what short ones lack."""
        side, stated = self._side, self._mean("lost_ns")
        if side is self._comparison.baseline or _shortfall_ns(self._comparison.baseline):
            return stated
        return max(stated, _shortfall_ns(side))

    def _mean(self, figure: str) -> float:
        rows = self._side.profile.timeline
        return sum(share * float(times.mean()) for share, times in self._by_step(rows, rows[figure], 0, 1))

    def _by_step(
        self,
        rows: pd.DataFrame,
        values: "pd.Series[Any]",
        item: Any,
        items: int,
        *,
        timed: bool = False,
        ranks: Collection[int] | None = None,
    ) -> list[tuple[float, Floats]]:
        """For each kind of step: its share, and for each item a value in each step."""
        steps = self._steps if ranks is None else self._steps[self._steps["rank"].isin(ranks)]
        shares = steps.groupby("kind")["factor"].sum() / steps["factor"].sum()
        steps = steps.merge(self._side.weights.timed[["rank", "step"]]) if timed else steps
        cells = rows[["rank", "step"]].assign(value=values, item=item)
        by_kind = []
        for kind, own in steps.groupby("kind"):
            own = own.assign(turn=own.groupby("rank").cumcount())
            found = cells.merge(own, on=["rank", "step"])
            sums = np.zeros((items, own["turn"].max() + 1))
            weighed = (found["value"] * found["scale"] * found["uses"]).to_numpy()
            np.add.at(sums, (found["item"].to_numpy(), found["turn"].to_numpy()), weighed)
            times = sums / np.bincount(own["turn"], own["uses"])
            is_whole = self._comparison.basis == WHOLE_CAPTURE
            by_kind.append((float(shares[str(kind)]), times.mean(axis=1, keepdims=True) if is_whole else times))
        return by_kind


def _shortfall_ns(side: Side) -> float:
    """Per step: the time by which steps with far fewer kernels fall short of the fullest of their kind."""
    cells = side.profile.module_steps
    steps = cells.assign(ns=cells[KIND_TIMES].sum(axis=1)).groupby(["rank", "step"])[["kernels", "ns"]].sum()
    steps = side.weights.steps.join(steps, on=["rank", "step"])
    alike = steps.groupby(["rank", "kind"])
    fullest_ns = steps.loc[alike["kernels"].transform("idxmax"), "ns"].to_numpy()
    is_short = steps["kernels"] < _FAR_FEWER * alike["kernels"].transform("max")
    return float(((fullest_ns - steps["ns"]).clip(lower=0) * is_short).sum() / side.weights.counts.sum())
