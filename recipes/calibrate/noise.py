"""How sure a ratio of two means is, given the spread between steps."""

from math import inf, sqrt
from typing import NamedTuple

from .outline import Floats

CONFIDENCE = 0.95


class Measure(NamedTuple):
    mean: float
    variance: float
    """Of the mean."""
    steps: int


def measure(mean: float, by_step: Floats) -> Measure:
    steps = len(by_step)
    return Measure(mean, float(by_step.var(ddof=1)) / steps if steps > 1 else 0.0, steps)


def ratio_bounds(baseline: Measure, candidate: Measure) -> tuple[float, float]:
    """Fieller's bounds with Welch's degrees of freedom. Each holds alone with `CONFIDENCE`."""
    from scipy.special import stdtrit

    ratio = candidate.mean / baseline.mean
    parts = [(baseline.variance * ratio**2, baseline.steps), (candidate.variance, candidate.steps)]
    spread = sum(variance for variance, _ in parts)
    if not spread:
        return ratio, ratio
    freedom = 1 / sum((variance / spread) ** 2 / (steps - 1) for variance, steps in parts if variance)
    t_squared = float(stdtrit(freedom, CONFIDENCE)) ** 2
    below, above = (side.mean**2 - t_squared * side.variance for side in (baseline, candidate))
    product = baseline.mean * candidate.mean
    reach = product + sqrt(max(product**2 - below * above, 0))
    return above / reach if above > 0 else 0.0, reach / below if below > 0 else inf
