"""How sure a ratio of two means is, given the spread of the steps."""

from collections.abc import Iterable
from math import inf, log, sqrt
from typing import NamedTuple

import numpy as np

from msprof_cli.arrays import Floats

CONFIDENCE = 0.95
# Steps are unlike if their times lie this far apart, and this many times further than neighbours usually do.
_LEAST_GAP = log(1.15)
_GAPS_APART = 10
# With fewer steps there is no usual gap to go by.
_FEWEST_GROUPED = 3
# A rarer group of steps is a spike or a warm-up, not a kind of work.
_RARE_SHARE = 0.1
# For normal noise, the standard deviation is this many times the median distance from the median.
_DEVIATIONS_PER_DISTANCE = 1.4826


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
    missing_ns: float = 0
    """For a candidate, the time of the baseline's kernels that it lacks. They may be lost, or be saved work."""


class Noise(NamedTuple):
    """How much like steps differ. It stands in where a kind has only one."""

    variance: float = 0
    """Of a step's time over its kind's mean."""
    freedom: int = 0


def noise_of(samples: Iterable[Floats]) -> Noise:
    """From the distances to each sample's median, which a spike does not move."""
    spread = [times for times in samples if len(times) > 1 and np.median(times) > 0]
    if not spread:
        return Noise()
    distances = np.concatenate([np.abs(times / np.median(times) - 1) for times in spread])
    deviation = _DEVIATIONS_PER_DISTANCE * float(np.median(distances))
    return Noise(deviation**2, len(distances) - len(spread))


class Measure(NamedTuple):
    mean: float
    variance: float
    """The variance of the mean, not of a step."""
    steps: int
    freedom: float

    def moved(self, change: float) -> "Measure":
        return self._replace(mean=max(self.mean + change, 0))


def measure(times: Floats, noise: Noise | None = None) -> Measure:
    steps, mean = len(times), float(times.mean())
    if steps > 1:
        return Measure(mean, float(times.var(ddof=1)) / steps, steps, steps - 1)
    variance, freedom = noise or Noise()
    return Measure(mean, variance * mean**2, 1, freedom)


def weighted_measure(kinds: list[KindTimes], noise: Noise | None = None) -> Measure:
    """The difference between kinds of step is not noise."""
    parts = [(share, measure(times, noise)) for share, times in kinds]
    mean = sum(share * part.mean for share, part in parts)
    variances = [(share**2 * part.variance, part.freedom) for share, part in parts]
    steps = sum(part.steps for _, part in parts)
    return Measure(mean, sum(variance for variance, _ in variances), steps, _joint_freedom(variances))


def _joint_freedom(variances: list[tuple[float, float]]) -> float:
    """Welch's degrees of freedom for a sum of variances, each with its own."""
    whole = sum(variance for variance, _ in variances)
    return 1 / sum((variance / whole) ** 2 / freedom for variance, freedom in variances if variance) if whole else 0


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
    freedom = _joint_freedom(
        [(baseline.variance * ratio**2, baseline.freedom), (candidate.variance, candidate.freedom)]
    )
    if not freedom:
        return ratio, ratio
    t_squared = float(stdtrit(freedom, confidence)) ** 2
    below, above = (side.mean**2 - t_squared * side.variance for side in (baseline, candidate))
    product = baseline.mean * candidate.mean
    reach = product + sqrt(max(product**2 - below * above, 0))
    return above / reach if above > 0 else 0.0, reach / below if below > 0 else inf
