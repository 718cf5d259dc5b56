"""Comparing tensor summaries."""

from collections.abc import Sequence

import numpy as np

from msprof_cli.exchanges.job import Array, Job
from msprof_cli.trace.calls import STATISTICS

# Max and Min are exact. Mean and Norm are sums, whose last bits depend on the tensor's layout and the threads.
_SLACK = np.array([0, 0, 1e-5, 1e-5])


def summaries(job: Job, side: str, rows: Array | Sequence[int]) -> Array:
    """One row of Max, Min, Mean and Norm for each call; `side` is `sent` or `received`."""
    return np.stack([job[f"{side}_{statistic}"][rows] for statistic in STATISTICS], axis=1)


def same_summaries(ours: Array, theirs: Array) -> Array:
    """A figure that either side lacks cannot differ."""
    with np.errstate(invalid="ignore", over="ignore"):
        largest = np.fmax(np.abs(ours[:, :1]), np.abs(ours[:, 1:2]))
        close = np.abs(ours - theirs) <= np.nan_to_num(np.fmax(largest, np.abs(ours)), posinf=0) * _SLACK
    same: Array = (close | (ours == theirs) | np.isnan(ours) | np.isnan(theirs)).all(axis=1)
    return same


def is_flawed(job: Job, side: str) -> Array:
    """Whether the tensors hold NaN or Inf."""
    flawed: Array = np.isinf(job[f"{side}_max"]) | np.isinf(job[f"{side}_min"])
    return flawed
