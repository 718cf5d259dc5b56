"""Fitting a chip to measured times: first its efficiencies, then a correction for what they leave."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

from msprof_cli.simulator.chip import BOUNDS, SECTIONS, Chip
from msprof_cli.simulator.cost.correction import Correction, Floats, likeness
from msprof_cli.simulator.cost.roofline import Demands, roofline_ns

# The expected spread of a log time about the roofline, and of a log figure about its starting value.
# The second holds the figures near the chip's own when there are only a few shapes.
_TIME_SPREAD, _FIGURE_SPREAD = 0.1, 0.5
_SMALLEST_FIGURE = 1e-3
# How far a measured shape tells about others, in doublings of M, N and K: a row for each scale of variation.
_REACHES = np.array(
    [
        *([3, 3, 3], [1.5, 1.5, 1.5], [0.6, 0.6, 0.6]),  # Trends, from broad to local.
        *([0.5, 3, 3], [3, 0.5, 3], [3, 3, 0.5]),  # Quirks of one size.
        *([2, 0.3, 0.3], [0.3, 2, 0.3], [0.3, 0.3, 2]),  # Quirks of one matrix, such as how it is tiled.
    ]
)
_USUAL_LOG_VARIANCE, _LOG_VARIANCE_SPREAD = np.log(0.04**2), 2
_LOG_VARIANCE_BOUNDS = np.log(0.003**2), np.log(4)
# The work grows with the cube of the shapes.
_MOST_POINTS, _MOST_POINTS_FOR_VARIANCES = 1500, 600


class Sample(NamedTuple):
    """Distinct shapes of one kind, and the time of each."""

    work: Demands
    measured_ns: Floats


def _log_errors(chip: Chip, samples: Sequence[Sample]) -> Floats:
    return np.concatenate([np.log(roofline_ns(chip, work) / measured) for work, measured in samples])


def fit_figures(chip: Chip, samples: Sequence[Sample], source: str) -> Chip:
    """The samples are of one family. The loss grows only linearly with large errors, so that odd shapes do not rule."""
    family = samples[0].work.family
    names = [f"{family}.{key}" for key in SECTIONS[family]]
    least, most = np.log(np.maximum([BOUNDS[name][:2] for name in names], _SMALLEST_FIGURE)).T
    start = np.log(np.maximum([chip[name] for name in names], _SMALLEST_FIGURE))

    def with_logs(logs: Floats) -> Chip:
        return chip.with_figures(dict(zip(names, np.exp(logs).tolist(), strict=True)), source)

    def misfit(logs: Floats) -> Floats:
        return np.append(_log_errors(with_logs(logs), samples) / _TIME_SPREAD, (logs - start) / _FIGURE_SPREAD)

    # The solver must start strictly inside its bounds.
    inside = np.clip(start, least + 1e-3, most - 1e-3)
    return with_logs(optimize.least_squares(misfit, inside, bounds=(least, most), loss="soft_l1").x)


def _layers(sizes: Floats) -> Floats:
    """The covariance at each scale, and that of the measurement's own noise."""
    return np.array([*(likeness(sizes, sizes, reach) for reach in _REACHES), np.eye(len(sizes))])


def _variances(sizes: Floats, residuals: Floats) -> Floats:
    """How much of the residual lies at each scale: the most likely split, given the data."""
    layers = _layers(sizes)

    def unlikelihood(logs: Floats) -> tuple[float, Floats]:
        factor = linalg.cho_factor(np.tensordot(np.exp(logs), layers, 1))
        inverse = linalg.cho_solve(factor, np.eye(len(sizes)))
        weights, surprise = inverse @ residuals, (logs - _USUAL_LOG_VARIANCE) / _LOG_VARIANCE_SPREAD
        value = residuals @ weights / 2 + np.log(np.diag(factor[0])).sum() + surprise @ surprise / 2
        slopes = np.exp(logs) * np.tensordot(layers, inverse - np.outer(weights, weights), 2) / 2
        return float(value), slopes + surprise / _LOG_VARIANCE_SPREAD

    start, bounds = np.full(len(layers), _USUAL_LOG_VARIANCE), [_LOG_VARIANCE_BOUNDS] * len(layers)
    return np.exp(optimize.minimize(unlikelihood, start, jac=True, method="L-BFGS-B", bounds=bounds).x)


def fit_correction(sizes: Floats, residuals: Floats) -> tuple[Correction, Floats]:
    """`residuals` are log(measured / roofline). Also gives each point's error, had the correction not seen it."""
    kept = np.random.default_rng(0).permutation(len(sizes))[:_MOST_POINTS]
    few, kept = kept[:_MOST_POINTS_FOR_VARIANCES], np.sort(kept)
    variances = _variances(sizes[few], residuals[few])
    inverse = np.linalg.inv(np.tensordot(variances, _layers(sizes[kept]), 1))
    weights = inverse @ residuals[kept]
    correction = Correction(np.column_stack([_REACHES, variances[:-1]]), np.column_stack([sizes[kept], weights]))
    return correction, np.exp(-weights / np.diag(inverse)) - 1


def fit_chip(chip: Chip, samples: Sequence[Sample], source: str) -> tuple[Chip, dict[str, Floats]]:
    """The fitted chip, and the leave-one-out errors of each family. Families with no samples stay as they are."""
    corrections, left_out = dict(chip.corrections), {}
    for family in dict.fromkeys(sample.work.family for sample in samples):
        own = [sample for sample in samples if sample.work.family == family]
        chip = fit_figures(chip, own, source)
        errors = []
        # An earlier correction was relative to the earlier figures.
        corrections = {kind: old for kind, old in corrections.items() if not kind.startswith(f"{family} ")}
        for kind in dict.fromkeys(sample.work.kind for sample in own):
            alike = [sample for sample in own if sample.work.kind == kind]
            sizes = np.concatenate([sample.work.sizes for sample in alike])
            corrections[kind], kind_errors = fit_correction(sizes, -_log_errors(chip, alike))
            errors.append(kind_errors)
        left_out[family] = np.concatenate(errors)
    return replace(chip, corrections=corrections), left_out
