"""Each side's times as a sample for each step, and how sure a ratio of two means is, given their spread."""

from functools import cached_property
from math import inf, log, sqrt
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from msprof_cli.arrays import Floats
from msprof_cli.compare.alignment import WHOLE_CAPTURE
from msprof_cli.compare.comparison import Comparison
from msprof_cli.compare.kinds import shared_mix
from msprof_cli.compare.settings import Metric
from msprof_cli.compare.sides import Side
from msprof_cli.profile.model import KIND_TIMES
from msprof_cli.trace.tree import OUTSIDE_ID, rolled_up

CONFIDENCE = 0.95
# Steps are unlike if their times lie this far apart, and this many times further than neighbours usually do.
_LEAST_GAP = log(1.15)
_GAPS_APART = 10
# With fewer steps there is no usual gap to go by.
_FEWEST_GROUPED = 3
# A rarer group of steps is a spike or a warm-up, not a kind of work.
_RARE_SHARE = 0.1
# A step with under this share of the kernels of its like has lost records.
_FAR_FEWER_KERNELS = 0.8
# Kernels that overlap for a smaller share of the time are rounding in the timestamps.
_NOTABLE_OVERLAP = 0.02


class KindTimes(NamedTuple):
    """One side's times for one kind of step."""

    share: float
    """The kind's weight in the mean."""
    times: Floats


class StepSample(NamedTuple):
    """One side's times for what is limited, and how far the truth may lie above and below their mean."""

    kinds: list[KindTimes]
    lost_ns: float = 0
    overlap_ns: float = 0


class Sampler:
    """It gives one side's samples. Ranks run in lockstep, so they are averaged, not counted as samples."""

    def __init__(self, comparison: Comparison, side: Side) -> None:
        self._comparison, self._side = comparison, side
        steps = side.weights.steps[side.weights.steps["factor"] > 0]
        if not comparison.is_by_step or shared_mix(comparison.profiles) is None:
            steps = steps.assign(kind="")
        captured_steps = side.profile.timeline.groupby("rank").size()
        steps = steps.assign(scale=steps["rank"].map(captured_steps / side.weights.counts))
        # A baseline rank counts once for each candidate rank that it stands for.
        self._steps = steps.assign(uses=steps["rank"].map(side.ranks.value_counts())).dropna(subset="uses")

    def step(self, metric: Metric, rank: int | None = None) -> StepSample:
        """With a `rank` of the candidate's, that rank alone, and without its waiting for peers."""
        profile, steps = self._side.profile, self._steps
        rows = profile.module_steps if metric == "device" else profile.timeline
        if rank is not None:
            rows, steps = (table[table["rank"] == self._side.ranks[rank]] for table in (rows, steps))
        times = rows[KIND_TIMES].sum(axis=1) if metric == "device" else rows["wall_ns"]
        if rank is not None:
            times = times - rows["peer_wait_ns"]
        kinds = self._by_kind(rows, times, steps, only_timed=metric == "wall")
        # Wall time counts overlapping kernels once.
        if metric == "device" and self._overlap_ns > _NOTABLE_OVERLAP * weighted_measure(kinds).mean:
            return StepSample(kinds, self._lost_ns, self._overlap_ns)
        return StepSample(kinds, self._lost_ns)

    def module(self, node: int) -> StepSample:
        return StepSample([KindTimes(share, times[node]) for share, times in self._nodes], self._lost_ns)

    def category(self, name: str) -> StepSample:
        rows = self._side.profile.category_steps
        times = rows["total_ns"].where(rows["category"] == name, 0)
        return StepSample(self._by_kind(rows, times, self._steps), self._lost_ns)

    @cached_property
    def _nodes(self) -> list[KindTimes]:
        """The times have a row for each node, with its descendants. A module is not to blame for a late rank."""
        rows, tree = self._side.profile.module_steps, self._side.profile.tree
        rows = rows[rows["module"] != OUTSIDE_ID]
        busy_ns = rows[KIND_TIMES].sum(axis=1) - rows["peer_wait_ns"]
        kinds = []
        for share, times in self._by_kind(rows, busy_ns, self._steps, by_module=True):
            by_node = np.zeros((len(self._comparison.nodes), times.shape[1]))
            by_node[self._side.node_of] = rolled_up(tree.parents, times)
            kinds.append(KindTimes(share, by_node))
        return kinds

    @cached_property
    def _lost_ns(self) -> float:
        """What the capture shows of its losses and, where only the baseline's steps are even, what short ones lack."""
        stated, baseline = self._mean("lost_ns"), self._comparison.baseline
        if self._side is baseline or _shortfall_ns(baseline):
            return stated
        return max(stated, _shortfall_ns(self._side))

    @cached_property
    def _overlap_ns(self) -> float:
        return self._mean("overlap_ns")

    def _mean(self, figure: str) -> float:
        rows = self._side.profile.timeline
        return weighted_measure(self._by_kind(rows, rows[figure], self._steps)).mean

    def _by_kind(
        self,
        rows: pd.DataFrame,
        values: "pd.Series[Any]",
        steps: pd.DataFrame,
        *,
        only_timed: bool = False,
        by_module: bool = False,
    ) -> list[KindTimes]:
        """Sum the rows' values in each of `steps`. The ranks' first steps of a kind make one time, and so on."""
        shares = steps.groupby("kind")["factor"].sum() / steps["factor"].sum()
        if only_timed:
            steps = steps.merge(self._side.weights.timed[["rank", "step"]])
        values_by_step = rows[["rank", "step"]].assign(value=values, module=rows["module"] if by_module else 0)
        kinds = []
        for kind, alike in steps.groupby("kind"):
            alike = alike.assign(turn=alike.groupby("rank").cumcount())
            cells = values_by_step.merge(alike, on=["rank", "step"])
            sums = np.zeros((len(self._side.profile.tree) if by_module else 1, alike["turn"].max() + 1))
            weighted = (cells["value"] * cells["scale"] * cells["uses"]).to_numpy()
            np.add.at(sums, (cells["module"].to_numpy(), cells["turn"].to_numpy()), weighted)
            times = sums / np.bincount(alike["turn"], alike["uses"])
            if self._comparison.basis == WHOLE_CAPTURE:
                times = times.mean(axis=1, keepdims=True)
            kinds.append(KindTimes(float(shares[str(kind)]), times if by_module else times[0]))
        return kinds


def _shortfall_ns(side: Side) -> float:
    """The time per step by which steps with far fewer kernels fall short of the fullest of their kind."""
    cells = side.profile.module_steps
    steps = cells.assign(ns=cells[KIND_TIMES].sum(axis=1)).groupby(["rank", "step"])[["kernels", "ns"]].sum()
    steps = side.weights.steps.join(steps, on=["rank", "step"])
    kernels = steps.groupby(["rank", "kind"])["kernels"]
    fullest_ns = steps.loc[kernels.transform("idxmax"), "ns"].to_numpy()
    is_short = steps["kernels"] < _FAR_FEWER_KERNELS * kernels.transform("max")
    return float((fullest_ns - steps["ns"]).clip(lower=0).where(is_short, 0).sum() / side.weights.counts.sum())


class Measure(NamedTuple):
    mean: float
    variance: float
    """The variance of the mean, not of a step."""
    steps: int

    def moved(self, change: float) -> "Measure":
        return self._replace(mean=max(self.mean + change, 0))


def measure(times: Floats) -> Measure:
    steps = len(times)
    return Measure(float(times.mean()), float(times.var(ddof=1)) / steps if steps > 1 else 0.0, steps)


def weighted_measure(kinds: list[KindTimes]) -> Measure:
    """The difference between kinds of step is not noise."""
    parts = [(share, measure(times)) for share, times in kinds]
    mean = sum(share * part.mean for share, part in parts)
    variance = sum(share**2 * part.variance for share, part in parts)
    return Measure(mean, variance, sum(part.steps for _, part in parts))


def drop_odd_steps(baseline: list[KindTimes], candidate: list[KindTimes]) -> tuple[list[KindTimes], list[KindTimes]]:
    """Both sides without steps such as a spike or a warm-up, and with steps of like length paired."""
    if len(baseline) != len(candidate):  # One rank can lack a kind that its partner has.
        return baseline, candidate
    usual_baseline, usual_candidate = [], []
    for before, after in zip(baseline, candidate, strict=True):
        pairs = _pair_groups(_group_by_length(before.times), _group_by_length(after.times))
        for old, new in pairs:
            share = before.share * len(old) / sum(len(times) for times, _ in pairs)
            usual_baseline.append(KindTimes(share, old))
            usual_candidate.append(KindTimes(share, new))
    return usual_baseline, usual_candidate


def _group_by_length(times: Floats) -> list[Floats]:
    """Groups of steps of like length, the shortest first, without those that are too rare to be a kind of work."""
    times = np.sort(times)
    if len(times) < _FEWEST_GROUPED or times[0] <= 0:
        return [times]
    gaps = np.diff(np.log(times))
    usual_gap = float(np.quantile(gaps, 0.5, method="lower"))
    groups = np.split(times, np.flatnonzero(gaps > max(_LEAST_GAP, _GAPS_APART * usual_gap)) + 1)
    return [group for group in groups if len(group) > max(1, _RARE_SHARE * len(times))] or [times]


def _pair_groups(baseline: list[Floats], candidate: list[Floats]) -> list[tuple[Floats, Floats]]:
    """Where one side has fewer groups, only its largest is paired, with the nearest of the other's."""
    if len(baseline) == len(candidate):
        return list(zip(baseline, candidate, strict=True))
    fewer, more = sorted((baseline, candidate), key=len)
    main = max(fewer, key=len)
    nearest = min(more, key=lambda group: max(group.mean(), main.mean()) / (min(group.mean(), main.mean()) or 1))
    return [(main, nearest) if fewer is baseline else (nearest, main)]


def ratio_of(baseline: Measure, candidate: Measure) -> float:
    if baseline.mean:
        return candidate.mean / baseline.mean
    return inf if candidate.mean else 1.0


def ratio_bounds(baseline: Measure, candidate: Measure, confidence: float = CONFIDENCE) -> tuple[float, float]:
    """Fieller's bounds with Welch's degrees of freedom. Each holds alone with that confidence."""
    from scipy.special import stdtrit

    ratio = ratio_of(baseline, candidate)
    if not baseline.mean:
        return ratio, ratio
    parts = [(baseline.variance * ratio**2, baseline.steps), (candidate.variance, candidate.steps)]
    spread = sum(variance for variance, _ in parts)
    if not spread:
        return ratio, ratio
    freedom = 1 / sum((variance / spread) ** 2 / (steps - 1) for variance, steps in parts if variance)
    t_squared = float(stdtrit(freedom, confidence)) ** 2
    below, above = (side.mean**2 - t_squared * side.variance for side in (baseline, candidate))
    product = baseline.mean * candidate.mean
    reach = product + sqrt(max(product**2 - below * above, 0))
    return above / reach if above > 0 else 0.0, reach / below if below > 0 else inf
