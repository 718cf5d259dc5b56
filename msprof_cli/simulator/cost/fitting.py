"""Fitting a chip to measured times: first its efficiencies, then a correction for what they leave."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

from msprof_cli.simulator.chip import BOUNDS, KERNEL_FAMILIES, SECTIONS, Chip
from msprof_cli.simulator.cost.demand import Demands, precision_of
from msprof_cli.simulator.cost.estimates import roofline_ns
from msprof_cli.simulator.cost.residuals import Correction, Floats, Spread, likeness
from msprof_cli.simulator.data import load

# The expected spread of a log time about the roofline, and of a log figure about its starting value.
# The second holds the figures near the chip's own when there are only a few shapes.
_TIME_SPREAD, _FIGURE_SPREAD = 0.1, 0.5
_INSIDE_BOUNDS = 1e-3  # The solver must start strictly inside its bounds.
_DECIMALS = 4  # The solver stops just short of a bound, which would leave a figure of 0 as 1e-14.
_TOLERANCE = 1e-5  # A smaller gain than this is far below the noise of any time.
# Fewer errors than this cannot tell how wide a range must be.
_FEWEST_FOR_A_SPREAD = 10
# How far a measured shape tells about others, in doublings of M, N and K: a row for each scale of variation.
_REACHES = np.array(
    [
        *([3, 3, 3], [1.5, 1.5, 1.5], [0.6, 0.6, 0.6]),  # Trends, from broad to local.
        *([0.5, 3, 3], [3, 0.5, 3], [3, 3, 0.5]),  # Quirks of one size.
        *([2, 0.3, 0.3], [0.3, 2, 0.3], [0.3, 0.3, 2]),  # Quirks of one matrix, such as how it is tiled.
        [0.02, 0.02, 0.02],  # Quirks of one shape, such as what the kernel before it leaves in L2.
    ]
)
# Before the data is seen, each scale is expected to explain about 4%, and may explain from 0.3% to a factor of 7.
_USUAL_LOG_VARIANCE, _LOG_VARIANCE_SPREAD = np.log(0.04**2), 2
_LOG_VARIANCE_BOUNDS = np.log(0.003**2), np.log(4)
# The work grows with the cube of the shapes.
_MOST_POINTS, _MOST_POINTS_FOR_VARIANCES = 1500, 600


class Sample(NamedTuple):
    """Distinct shapes of one kind, each with its median time and how often it ran."""

    work: Demands
    measured_ns: Floats
    calls: Floats


def _log_errors(chip: Chip, samples: Sequence[Sample]) -> Floats:
    return np.concatenate([np.log(roofline_ns(chip, work) / measured) for work, measured, _ in samples])


def telling_figures(chip: Chip, samples: Sequence[Sample]) -> list[str]:
    """The family's figures, less those of the vector groups that have no sample."""
    family, groups = samples[0].work.family, {sample.work.group for sample in samples}
    idle = {f"{group}_{unit}" for group in load("vector_kernels").keys() - groups for unit in ("us", "factor")}
    if "hardware.vector_cores" not in chip.figures and family == "vector":
        idle.add("wake_us")
    if "hardware.l2_mib" not in chip.figures:
        idle.add("cache_share")
    return [f"{family}.{key}" for key in SECTIONS[family] if key not in idle]


def fit_figures(chip: Chip, samples: Sequence[Sample], source: str) -> Chip:
    """The samples are of one family."""
    return adjust_figures(chip, telling_figures(chip, samples), lambda trial: _log_errors(trial, samples), source)


def adjust_figures(chip: Chip, names: Sequence[str], errors_of: Callable[[Chip], Floats], source: str) -> Chip:
    """The loss grows only linearly with large errors, so that odd shapes do not rule."""
    least, most, _, step = np.array([BOUNDS[name] for name in names], float).T
    start, lowest, highest = (
        np.log(values + step) for values in (np.array([chip[name] for name in names]), least, most)
    )

    def with_logs(logs: Floats) -> Chip:
        values = np.clip(np.exp(logs) - step, least, most)
        return chip.with_figures(dict(zip(names, values.tolist(), strict=True)), source)

    def misfit(logs: Floats) -> Floats:
        return np.append(errors_of(with_logs(logs)) / _TIME_SPREAD, (logs - start) / _FIGURE_SPREAD)

    inside = np.clip(start, lowest + _INSIDE_BOUNDS, highest - _INSIDE_BOUNDS)
    best = with_logs(
        optimize.least_squares(misfit, inside, bounds=(lowest, highest), loss="soft_l1", ftol=_TOLERANCE).x
    )
    return best.with_figures({name: round(best[name], _DECIMALS) for name in names}, source)


def _layers(sizes: Floats, calls: Floats) -> Floats:
    """The covariance at each scale, and that of the measurement's own noise, which repeats average out."""
    return np.array([*(likeness(sizes, sizes, reach) for reach in _REACHES), np.diag(1 / calls)])


def _variances(sizes: Floats, calls: Floats, residuals: Floats) -> Floats:
    """How much of the residual lies at each scale: the most likely split, given the data."""
    layers = _layers(sizes, calls)

    def unlikelihood(logs: Floats) -> tuple[float, Floats]:
        factor = linalg.cho_factor(np.tensordot(np.exp(logs), layers, 1))
        inverse = linalg.cho_solve(factor, np.eye(len(sizes)))
        weights, surprise = inverse @ residuals, (logs - _USUAL_LOG_VARIANCE) / _LOG_VARIANCE_SPREAD
        value = residuals @ weights / 2 + np.log(np.diag(factor[0])).sum() + surprise @ surprise / 2
        slopes = np.exp(logs) * np.tensordot(layers, inverse - np.outer(weights, weights), 2) / 2
        return float(value), slopes + surprise / _LOG_VARIANCE_SPREAD

    start, bounds = np.full(len(layers), _USUAL_LOG_VARIANCE), [_LOG_VARIANCE_BOUNDS] * len(layers)
    return np.exp(optimize.minimize(unlikelihood, start, jac=True, method="L-BFGS-B", bounds=bounds).x)


def fit_correction(sizes: Floats, calls: Floats, residuals: Floats) -> tuple[Correction, Floats]:
    """`residuals` are log(measured / roofline). Also gives each point's log error, had the correction not seen it."""
    kept = np.random.default_rng(0).permutation(len(sizes))[:_MOST_POINTS]
    few, kept = kept[:_MOST_POINTS_FOR_VARIANCES], np.sort(kept)
    variances = _variances(sizes[few], calls[few], residuals[few])
    inverse = np.linalg.inv(np.tensordot(variances, _layers(sizes[kept], calls[kept]), 1))
    weights = inverse @ residuals[kept]
    correction = Correction(np.column_stack([_REACHES, variances[:-1]]), np.column_stack([sizes[kept], weights]))
    left_out = np.log(correction.factors(sizes)) - residuals
    left_out[kept] = -weights / np.diag(inverse)
    return correction, left_out


def _spread(chip: Chip, samples: Sequence[Sample], log_errors: Floats) -> Spread:
    # The figures have seen every shape, so errors on new ones are larger: by this much in least squares.
    optimism = np.sqrt(1 + 2 * len(telling_figures(chip, samples)) / len(log_errors))
    times = np.concatenate([sample.measured_ns for sample in samples]) * np.exp(log_errors)
    places = np.concatenate([sample.work.places for sample in samples])
    return Spread.of(optimism * log_errors, times, places, (precision_of(sample.work.dtype) for sample in samples))


def fit_chip(chip: Chip, samples: Sequence[Sample], source: str) -> tuple[Chip, dict[str, Floats]]:
    """The fitted chip, and the leave-one-out errors of each family. Families with no samples stay as they are."""
    # A parent section comes before those that take figures from it.
    families: dict[str, list[Sample]] = {}
    for sample in sorted(samples, key=lambda sample: KERNEL_FAMILIES.index(sample.work.family)):
        families.setdefault(sample.work.family, []).append(sample)
    for family in families.values():
        chip = fit_figures(chip, family, source)
    # An earlier correction was relative to the earlier figures. A kind's first word names its model.
    refitted = {sample.work.kind.split()[0] for sample in samples}
    corrections = {kind: old for kind, old in chip.corrections.items() if kind.partition(" ")[0] not in refitted}
    errors: dict[tuple[str, str, str], Floats] = {}
    for kind in dict.fromkeys(sample.work.kind for sample in samples):
        alike = [sample for sample in samples if sample.work.kind == kind]
        sizes = np.concatenate([sample.work.sizes for sample in alike])
        calls = np.concatenate([sample.calls for sample in alike])
        corrections[kind], kind_errors = fit_correction(sizes, calls, -_log_errors(chip, alike))
        parts = np.split(kind_errors, np.cumsum([len(sample.measured_ns) for sample in alike])[:-1])
        errors |= {sample.work.key: part for sample, part in zip(alike, parts, strict=True)}
    left_out = {name: np.concatenate([errors[sample.work.key] for sample in families[name]]) for name in families}
    enough = [name for name in families if len(left_out[name]) >= _FEWEST_FOR_A_SPREAD]
    spreads = {**chip.spreads, **{name: _spread(chip, families[name], left_out[name]) for name in enough}}
    fitted = replace(chip, corrections=corrections, spreads=spreads)
    return fitted, {name: np.expm1(logs) for name, logs in left_out.items()}
