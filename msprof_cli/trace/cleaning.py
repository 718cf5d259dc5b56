"""Leaving out or mending the rows of a trace that cannot be right, and saying how many there were."""

from dataclasses import replace

import numpy as np

from msprof_cli.arrays import Ints, Mask, blocks, group, rows_where
from msprof_cli.columns import Names
from msprof_cli.notices import counted_notices
from msprof_cli.trace.collectives import named_by_their_ops
from msprof_cli.trace.model import NEVER, NO_TIME, Intervals, Kind, Trace, Work

UNNAMED = "(unnamed)"
# Over three days. Bounding durations also keeps their sums within 64 bits.
LONGEST_NS = 2**48
# A GPU's stream ends its kernels in order, even where programmatic dependent launch starts them early.
# One stream id on Ascend can hold tasks that run side by side.
_FORMATS_WITH_ORDERED_STREAMS = ("kineto", "nsys")
# A kernel that outlasts a later one is mistimed if it also takes this many times as long as its other calls do.
_OVERRUN_FACTOR = 2
# Early launches may put a kernel or two beside a long one, but not so many, whatever its other calls take.
_SURELY_OVERRUN_KERNELS = 3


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
    overruns = 0
    if trace.format in _FORMATS_WITH_ORDERED_STREAMS:
        work, overruns = _without_overruns(work)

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
        overrunning_kernels=overruns,
        unclosed_ranges=is_unclosed.sum(),
        unsound_ranges=(~is_sound).sum(),
    )
    ranges = ranges[is_sound]
    return replace(
        trace,
        work=named_by_their_ops(work, ranges),
        lost=lost,
        ranges=ranges,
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


def _without_overruns(work: Work) -> tuple[Work, int]:
    """Mend the ends that were recorded far too late, as happens on ROCm. Also returns how many there were."""
    streams = _streams_out_of_order(work)
    if not streams:
        return work, 0
    is_suspect, is_sure = np.zeros(len(work), np.bool_), np.zeros(len(work), np.bool_)
    next_start = work.end.copy()
    for rows in streams:
        end = work.end[rows]
        earliest_end_from = np.minimum.accumulate(end[::-1])[::-1]
        is_suspect[rows[:-1]] = end[:-1] > earliest_end_from[1:]
        is_sure[rows[:-_SURELY_OVERRUN_KERNELS]] = (
            end[:-_SURELY_OVERRUN_KERNELS] > earliest_end_from[_SURELY_OVERRUN_KERNELS:]
        )
        next_start[rows[:-1]] = work.start[rows[1:]]
    # Of two kernels that start together, either may have been the first.
    is_suspect &= next_start > work.start

    duration, mended_end = work.end - work.start, work.end.copy()
    for name in np.unique(work.name.codes[is_suspect]):
        has_name = work.name.codes == name
        suspects, sound_ns = rows_where(has_name & is_suspect), duration[has_name & ~is_suspect]
        is_overrun, latest_end = is_sure[suspects], next_start[suspects]
        if len(sound_ns):
            is_overrun |= duration[suspects] > _OVERRUN_FACTOR * np.median(sound_ns)
            latest_end = np.minimum(latest_end, work.start[suspects] + sound_ns.max())
        mended_end[suspects[is_overrun]] = latest_end[is_overrun]
    return work.replace(end=mended_end), int((mended_end != work.end).sum())


def _streams_out_of_order(work: Work) -> list[Ints]:
    """The kernels, by their starts, of each stream on which one ends before the one ahead of it."""
    if (work.start[1:] >= work.start[:-1]).all() and (work.end[1:] >= work.end[:-1]).all():
        return []
    # The nodes of a graph run on streams of their own, whatever stream the file states.
    # Work that was launched before recording began may be such nodes too.
    rows = rows_where((work.kind != Kind.COPY) & (work.stream >= 0) & ~work.graph & ~work.early)
    rows = rows[np.lexsort((work.start[rows], work.stream[rows], work.device[rows]))]
    device, stream, end = work.device[rows], work.stream[rows], work.end[rows]
    is_same_stream = (device[1:] == device[:-1]) & (stream[1:] == stream[:-1])
    if not (is_same_stream & (end[1:] < end[:-1])).any():
        return []
    return np.split(rows, rows_where(~is_same_stream) + 1)


def _has_sound_times(rows: Intervals) -> Mask:
    is_sound = np.empty(len(rows), np.bool_)
    for block in blocks(len(rows)):
        start, end = rows.start[block], rows.end[block]
        is_sound[block] = (start > NO_TIME) & (end < NEVER) & (start <= end) & (end - start < LONGEST_NS)
    return is_sound
