"""Lining up timed traces, whose ranks may have begun recording at different calls and whose clocks differ."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from msprof_cli.exchanges.job import Array, Job

_FARTHEST_SHIFT = 64
_SAMPLE = 256
# Another alignment must fit the ends this many times better than the plain one to replace it.
_CLEARLY = 4
_FEWEST_TO_JUDGE = 4


class _Series(NamedTuple):
    kinds: Array
    ends: Array
    steps: Array


class _Fit(NamedTuple):
    unlike: float
    """The share of calls that differ in op or size."""
    scatter: float
    """How much the difference between the two ranks' ends varies. It does not depend on their clocks' offset."""
    clock: float
    overlap: int


def numbered_counts(job: Job, rows: Array, lanes: Array, counts: Array) -> Array:
    """`counts`, but HCCL's own sequence numbers from 0 in the lanes where those are sound: they show lost records."""
    sequence = pd.Series(job["sequence"][rows]).groupby(lanes)
    counted = job["sequence"][rows] - sequence.transform("min").to_numpy()
    mixed = np.isin(job["group"][rows], job["group"][job["p2p"]])
    unsound = mixed | (job["sequence"][rows] < 0) | (sequence.diff() <= 0).to_numpy() | (counted > 2 * counts + 1)
    return np.where((np.bincount(lanes, unsound) > 0)[lanes], counts, counted)


def align(job: Job, rows: Array, streams: Array, sides: Array, kinds: Array, counts: Array) -> Array:
    """`counts`, shifted on each side of each stream so that equal counts are one exchange."""
    shifted = counts.copy()
    order = np.lexsort((sides, streams))
    if not len(order):
        return shifted
    by_stream: dict[int, list[Array]] = {}
    for part in np.split(order, np.flatnonzero(np.diff(streams[order]) | np.diff(sides[order])) + 1):
        by_stream.setdefault(streams[part[0]], []).append(part)
    for parts in by_stream.values():
        # Where a trace lacks a call, its neighbour stands in for it, so that the calls after it keep their places.
        dense = [part[np.searchsorted(counts[part], np.arange(counts[part[-1]] + 1))] for part in parts]
        series = [_Series(kinds[part], job["end"][rows[part]], job["step"][rows[part]]) for part in dense]
        longest = max(series, key=lambda one: len(one.ends))
        for part, one in zip(parts, series, strict=True):
            if one is not longest:
                shifted[part] += _best_shift(one, longest)
    return shifted


def _fit(ours: _Series, theirs: _Series, shift: int) -> _Fit:
    first, end = max(0, -shift), min(len(ours.ends), len(theirs.ends) - shift)
    if end <= first:
        return _Fit(1, np.inf, np.inf, 0)
    mine = slice(first, min(end, first + _SAMPLE))
    other = slice(mine.start + shift, mine.stop + shift)
    gaps = np.sort(ours.ends[mine] - theirs.ends[other])
    clock = gaps[len(gaps) // 2]
    scatter = np.sort(np.abs(gaps - clock))[len(gaps) * 3 // 4]
    return _Fit(float((ours.kinds[mine] != theirs.kinds[other]).mean()), scatter, abs(clock), end - first)


def _plain_shift(ours: _Series, theirs: _Series) -> int:
    """Line up a step that both have. Without one, equally long series are not shifted, and others go by the clocks."""
    for step in np.intersect1d(ours.steps[ours.steps >= 0], theirs.steps)[:1]:
        # The end of the first common step: its start may have been missed.
        return int(np.flatnonzero(theirs.steps == step)[-1] - np.flatnonzero(ours.steps == step)[-1])
    return 0 if len(ours.ends) == len(theirs.ends) else _clock_shift(ours, theirs)


def _clock_shift(ours: _Series, theirs: _Series) -> int:
    if ours.ends[0] >= theirs.ends[0]:
        return int(np.abs(theirs.ends - ours.ends[0]).argmin())
    return -int(np.abs(ours.ends - theirs.ends[0]).argmin())


def _best_shift(ours: _Series, theirs: _Series) -> int:
    shift = _plain_shift(ours, theirs)
    plain = _fit(ours, theirs, shift)
    spacing = (theirs.ends[-1] - theirs.ends[0]) / len(theirs.ends)
    if not plain.unlike and plain.clock + plain.scatter <= spacing / 2:
        return shift
    reach = min(_FARTHEST_SHIFT, len(theirs.ends))
    nearby = range(shift - reach, shift + reach + 1)
    shifts = {0, len(theirs.ends) - len(ours.ends), _clock_shift(ours, theirs), *nearby}
    fits = {other: _fit(ours, theirs, other) for other in shifts}
    enough = max(1, len(ours.ends) // 3)
    fits = {other: fit for other, fit in fits.items() if fit.overlap >= enough and fit.unlike <= plain.unlike}
    if not fits:
        return shift
    least = min(fit.unlike for fit in fits.values())
    if least < plain.unlike - 0.1:
        fits = {other: fit for other, fit in fits.items() if fit.unlike == least}
    else:
        fits = {other: fit for other, fit in fits.items() if fit.overlap >= _FEWEST_TO_JUDGE}
        fits = {other: fit for other, fit in fits.items() if fit.scatter * _CLEARLY < plain.scatter}
    tight = min((fit.scatter for fit in fits.values() if fit.overlap >= _FEWEST_TO_JUDGE), default=np.inf)
    close = [other for other, fit in fits.items() if fit.scatter <= tight * _CLEARLY]
    return min(close, key=lambda other: fits[other].clock, default=shift)
