"""How sure a ratio of two means is, given the spread between steps."""

from math import inf, log, sqrt
from typing import NamedTuple

import numpy as np

from msprof_cli.compare.outline import Floats

CONFIDENCE = 0.95
# Steps are unlike if their times lie this far apart, and much further than neighbours usually do.
_LEAST_GAP = log(1.15)
_GAPS_APART = 10
_LEAST_SHARE = 0.1


class Measure(NamedTuple):
    mean: float
    variance: float
    """Of the mean."""
    steps: int


class KindTimes(NamedTuple):
    """One side's times for one kind of step."""

    share: float
    """The kind's weight in the mean."""
    times: Floats


def measure(mean: float, by_step: Floats) -> Measure:
    steps = len(by_step)
    return Measure(mean, float(by_step.var(ddof=1)) / steps if steps > 1 else 0.0, steps)


def weighed(kinds: list[KindTimes]) -> Measure:
    """The difference between kinds of step is not noise."""
    parts = [(share, measure(float(times.mean()), times)) for share, times in kinds]
    mean = sum(share * own.mean for share, own in parts)
    variance = sum(share**2 * own.variance for share, own in parts)
    return Measure(mean, variance, sum(own.steps for _, own in parts))


def typical(baseline: list[KindTimes], candidate: list[KindTimes]) -> tuple[list[KindTimes], list[KindTimes]]:
    """Both sides without their odd steps, such as a spike or a warm-up, and with steps of like length paired."""
    if len(baseline) != len(candidate):  # One rank can lack a kind that its partner has.
        return baseline, candidate
    ours, theirs = [], []
    for before, after in zip(baseline, candidate, strict=True):
        pairs = _paired(_alike(before.times), _alike(after.times))
        for old, new in pairs:
            share = before.share * len(old) / sum(len(times) for times, _ in pairs)
            ours.append(KindTimes(share, old))
            theirs.append(KindTimes(share, new))
    return ours, theirs


def _alike(times: Floats) -> list[Floats]:
    """Groups of steps of like length, the shortest first, without those that are too rare to be a kind of work."""
    times = np.sort(times)
    if len(times) < 3 or times[0] <= 0:
        return [times]
    gaps = np.diff(np.log(times))
    apart = max(_LEAST_GAP, _GAPS_APART * float(np.quantile(gaps, 0.5, method="lower")))
    groups = np.split(times, np.flatnonzero(gaps > apart) + 1)
    return [group for group in groups if len(group) > max(1, _LEAST_SHARE * len(times))] or [times]


def _paired(baseline: list[Floats], candidate: list[Floats]) -> list[tuple[Floats, Floats]]:
    if len(baseline) == len(candidate):
        return list(zip(baseline, candidate, strict=True))
    fewer, more = sorted((baseline, candidate), key=len)
    main = max(fewer, key=len)
    nearest = min(more, key=lambda group: max(group.mean(), main.mean()) / (min(group.mean(), main.mean()) or 1))
    return [(main, nearest) if fewer is baseline else (nearest, main)]


def ratio_of(baseline: Measure, candidate: Measure) -> float:
    return candidate.mean / baseline.mean if baseline.mean else inf if candidate.mean else 1.0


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
