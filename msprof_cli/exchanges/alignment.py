"""Lining up timed traces, whose ranks may have begun recording at different calls and whose clocks differ."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd

from msprof_cli.arrays import Array
from msprof_cli.exchanges.job import Job

# Each shift that is tried costs a sort, so only the nearest are tried, and on a sample of the calls.
_FARTHEST_SHIFT, _SAMPLE = 64, 256
# Any shift fits a few calls by chance, so it must overlap this many, and at least one in so many of the series.
_FEWEST_TO_JUDGE, _LEAST_OVERLAP_ONE_IN = 4, 3
# The plain shift is usually right. Another must pair this share more of the calls alike, or be this many times tighter.
_CLEARLY_MORE_ALIKE, _CLEARLY_TIGHTER = 0.1, 4
# Scatter is the upper quartile of the deviations, so that a few slow calls do not count.
_SCATTER_QUANTILE = 0.75
# Records are seldom lost, so sequence numbers that run this many times as fast as the calls count something else.
_FASTEST_SEQUENCE = 2


class _Series(NamedTuple):
    """One side's calls in one stream."""

    kinds: Array
    ends: Array
    steps: Array


class _ShiftFit(NamedTuple):
    unlike: float
    """The share of calls that differ in op or size."""
    scatter: float
    """How much the difference between the two ranks' ends varies. It does not depend on their clocks' offset."""
    clock_offset: float
    overlap: int


def count_by_sequence(job: Job, rows: Array, lanes: Array, counts: Array) -> Array:
    """`counts`, but HCCL's own sequence numbers from 0 in the lanes where those are sound: they show lost records."""
    sequence = pd.Series(job["sequence"][rows]).groupby(lanes)
    from_zero = job["sequence"][rows] - sequence.transform("min").to_numpy()
    beside_messages = np.isin(job["group"][rows], job["group"][job["p2p"]])
    unsound = beside_messages | (job["sequence"][rows] < 0) | (sequence.diff() <= 0).to_numpy()
    unsound |= from_zero > _FASTEST_SEQUENCE * counts + 1
    return np.where((np.bincount(lanes, unsound) > 0)[lanes], counts, from_zero)


def align(job: Job, rows: Array, streams: Array, sides: Array, kinds: Array, counts: Array) -> Array:
    """`counts`, shifted on each side of each stream so that equal counts are one exchange."""
    shifted = counts.copy()
    order = np.lexsort((sides, streams))
    if not len(order):
        return shifted
    by_stream: dict[int, list[Array]] = defaultdict(list)
    for lane in np.split(order, np.flatnonzero(np.diff(streams[order]) | np.diff(sides[order])) + 1):
        by_stream[streams[lane[0]]].append(lane)
    for lanes in by_stream.values():
        # Where a trace lacks a call, its neighbour stands in for it, so that the calls after it keep their places.
        dense = [lane[np.searchsorted(counts[lane], np.arange(counts[lane[-1]] + 1))] for lane in lanes]
        all_series = [_Series(kinds[lane], job["end"][rows[lane]], job["step"][rows[lane]]) for lane in dense]
        longest = max(all_series, key=lambda series: len(series.ends))
        for lane, series in zip(lanes, all_series, strict=True):
            if series is not longest:
                shifted[lane] += _best_shift(series, longest)
    return shifted


def _fit(series: _Series, reference: _Series, shift: int) -> _ShiftFit:
    first, end = max(0, -shift), min(len(series.ends), len(reference.ends) - shift)
    if end <= first:
        return _ShiftFit(1, np.inf, np.inf, 0)
    sample = slice(first, min(end, first + _SAMPLE))
    partners = slice(sample.start + shift, sample.stop + shift)
    gaps = np.sort(series.ends[sample] - reference.ends[partners])
    offset = gaps[len(gaps) // 2]
    scatter = np.sort(np.abs(gaps - offset))[int(len(gaps) * _SCATTER_QUANTILE)]
    unlike = (series.kinds[sample] != reference.kinds[partners]).mean()
    return _ShiftFit(float(unlike), scatter, abs(offset), end - first)


def _plain_shift(series: _Series, reference: _Series) -> int:
    """Line up a step that both have. Without one, equally long series are not shifted, and others go by the clocks."""
    common = np.intersect1d(series.steps[series.steps >= 0], reference.steps)
    if len(common):  # The step's end is taken, since its start may have been missed.
        return int(np.flatnonzero(reference.steps == common[0])[-1] - np.flatnonzero(series.steps == common[0])[-1])
    return 0 if len(series.ends) == len(reference.ends) else _clock_shift(series, reference)


def _clock_shift(series: _Series, reference: _Series) -> int:
    if series.ends[0] >= reference.ends[0]:
        return int(np.abs(reference.ends - series.ends[0]).argmin())
    return -int(np.abs(series.ends - reference.ends[0]).argmin())


def _best_shift(series: _Series, reference: _Series) -> int:
    plain_shift = _plain_shift(series, reference)
    plain = _fit(series, reference, plain_shift)
    spacing = (reference.ends[-1] - reference.ends[0]) / len(reference.ends)
    if not plain.unlike and plain.clock_offset + plain.scatter <= spacing / 2:
        return plain_shift  # Each call is nearer to its partner than to the partner's neighbours.
    reach = min(_FARTHEST_SHIFT, len(reference.ends))
    nearby = range(plain_shift - reach, plain_shift + reach + 1)
    shifts = {0, len(reference.ends) - len(series.ends), _clock_shift(series, reference), *nearby}
    fits = {shift: _fit(series, reference, shift) for shift in shifts}
    enough = max(1, len(series.ends) // _LEAST_OVERLAP_ONE_IN)
    fits = {shift: fit for shift, fit in fits.items() if fit.overlap >= enough and fit.unlike <= plain.unlike}
    least_unlike = min((fit.unlike for fit in fits.values()), default=plain.unlike)
    if least_unlike < plain.unlike - _CLEARLY_MORE_ALIKE:
        fits = {shift: fit for shift, fit in fits.items() if fit.unlike == least_unlike}
    else:
        fits = {shift: fit for shift, fit in fits.items() if fit.overlap >= _FEWEST_TO_JUDGE}
        fits = {shift: fit for shift, fit in fits.items() if fit.scatter * _CLEARLY_TIGHTER < plain.scatter}
    # A program repeats itself, so several shifts can fit about as tightly. The clocks choose among those.
    tightest = min((fit.scatter for fit in fits.values() if fit.overlap >= _FEWEST_TO_JUDGE), default=np.inf)
    tight = [shift for shift, fit in fits.items() if fit.scatter <= tightest * _CLEARLY_TIGHTER]
    return min(tight, key=lambda shift: fits[shift].clock_offset, default=plain_shift)
