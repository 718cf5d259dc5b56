"""Leaving out the rows of a trace that cannot be right, and saying how many there were."""

from dataclasses import replace

import numpy as np

from msprof_cli.arrays import Mask, blocks, group, rows_where
from msprof_cli.columns import Names
from msprof_cli.notices import counted_notices
from msprof_cli.trace.model import NEVER, NO_TIME, Intervals, Kind, Trace, Work

UNNAMED = "(unnamed)"
# Over three days. Bounding durations also keeps their sums within 64 bits.
LONGEST_NS = 2**48


def clean(trace: Trace) -> Trace:
    work, ranges = trace.work, trace.ranges
    if not len(work) and not len(ranges):
        return trace
    # Kineto stamps work that it failed to time with zeros.
    is_timed = _has_sound_times(work) & ((work.start != 0) | (work.end != 0))
    untimed = work[~is_timed & (work.kind != Kind.COPY)]
    lost = Work.concat([trace.lost, _as_lost(untimed)]) if len(untimed) else trace.lost
    work = work[is_timed]
    is_doubled = _is_doubled(work)
    work = work[~is_doubled]
    is_nameless = work.name.is_null()
    if is_nameless.any():
        work = work.replace(name=work.name.filled(Names.constant(UNNAMED, len(work))))

    is_unclosed = (ranges.end == NO_TIME) & (ranges.start != NO_TIME)
    unclosed_end = NO_TIME
    if is_unclosed.any():
        unclosed_end = int(max(work.end.max(initial=NO_TIME), ranges.start.max())) + 1
        ranges = ranges.replace(end=np.where(is_unclosed, unclosed_end, ranges.end))
    is_sound = _has_sound_times(ranges) & (ranges.thread >= 0) & ~ranges.label.is_null()

    notices = counted_notices(
        untimed_work=(~is_timed).sum(),
        doubled_work=is_doubled.sum(),
        nameless_work=is_nameless.sum(),
        unclosed_ranges=is_unclosed.sum(),
        unsound_ranges=(~is_sound).sum(),
    )
    return replace(
        trace,
        work=work,
        lost=lost,
        ranges=ranges[is_sound],
        syncs=trace.syncs[_has_sound_times(trace.syncs)],
        stalls=trace.stalls[_has_sound_times(trace.stalls)],
        frames=trace.frames[_has_sound_times(trace.frames)],
        notices=trace.notices + notices,
        unclosed_end=unclosed_end,
    )


def _as_lost(untimed: Work) -> Work:
    start = np.where(untimed.start > 0, untimed.start, NO_TIME)
    return Work(start=start, end=start, launch=untimed.launch, step=untimed.step, early=untimed.early)


def _is_doubled(work: Work) -> Mask:
    """Rows that repeat an earlier one, as when a file was exported twice into one place."""
    is_doubled = np.zeros(len(work), np.bool_)
    starts = np.sort(work.start)
    shared_starts = starts[1:][starts[1:] == starts[:-1]]
    if len(shared_starts):
        rows = rows_where(np.isin(work.start, shared_starts) & (work.end > work.start))
        suspects = work[rows]
        keys = suspects.start, suspects.end, suspects.name.codes, suspects.device, suspects.stream, suspects.launch
        _, first_of_its_like = group(*keys)
        is_doubled[np.delete(rows, first_of_its_like)] = True
    return is_doubled


def _has_sound_times(rows: Intervals) -> Mask:
    is_sound = np.empty(len(rows), np.bool_)
    for block in blocks(len(rows)):
        start, end = rows.start[block], rows.end[block]
        is_sound[block] = (start > NO_TIME) & (end < NEVER) & (start <= end) & (end - start < LONGEST_NS)
    return is_sound
