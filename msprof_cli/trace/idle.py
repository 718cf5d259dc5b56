"""One cause for each nanosecond in which the device is idle, from what the launching threads were doing."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from msprof_cli.arrays import Array, Ints, Texts, group, rows_where, sums, take
from msprof_cli.trace.host import ANY_THREAD, LONG_PAUSE_NS, Cause, stall_cause
from msprof_cli.trace.model import NO_TIME, HostCalls, Trace, Work
from msprof_cli.trace.timeline import Busy, Timeline

_SLOW_QUEUE_NS = 200_000  # A task usually passes Ascend's queue in a tenth of this.
_MOST_STALLS_IN_A_GAP = 16  # An allocator that retries frees a dozen blocks before it allocates one.
# Before the first work of a busy stream, a server runs a few tiny kernels on another stream.
_BARELY_ANY = 0.01
# A place is blamed for a whole pause, so it must last through all but this share at each end.
_EDGE_OF_A_PAUSE = 0.15


class Piece(NamedTuple):
    """Parts of some gaps that have one cause, with the thread and time at which the host showed it."""

    cause: Cause
    gap: Ints
    ns: Ints
    thread: Ints
    time: Ints
    call: Texts | None = None
    is_queued: bool = False
    """Whether the framework had moved on. If so, the thread and time are those of the launch."""
    until: Ints | None = None
    """If given, only a place that the thread was in from `time` until then can be blamed."""


class Idle(NamedTuple):
    """`cause` and `ns` have an item for each gap, and describe the part of it that no piece holds."""

    pieces: list[Piece]
    cause: Ints
    ns: Ints

    def without_held(self, gap_ns: Ints) -> Ints:
        """Each gap, less the time for which the device held up work that had been issued late."""
        for piece in self.pieces:
            if piece.cause == Cause.BETWEEN_KERNELS and len(piece.gap):
                gap_ns = gap_ns.copy()
                gap_ns[piece.gap] -= piece.ns
        return gap_ns


def idle_causes(trace: Trace, timeline: Timeline, stalls: HostCalls) -> Idle:
    work, awaited = trace.work, timeline.gap_work
    is_late = timeline.gap_issued > timeline.gap_start
    cause = np.where(is_late, np.int8(Cause.LAUNCH_BOUND), np.int8(Cause.BETWEEN_KERNELS))
    cause[timeline.gap_issued == NO_TIME] = Cause.UNKNOWN
    if trace.has_task_queue:
        # With no runtime call, a task that was asked for in time may still have sat in the host's queue.
        cause[(work.issuer[awaited] < 0) & ~work.graph[awaited] & ~is_late] = Cause.UNKNOWN

    pieces = []
    if is_late.any():
        pieces = list(_LateGaps(work, timeline, rows_where(is_late)).pieces(stalls, trace.syncs))
    rest_ns = timeline.gap_ns.copy()
    for piece in pieces:
        rest_ns[piece.gap] -= piece.ns
    return Idle(pieces, cause, rest_ns)


def held_at_start_ns(work: Work, timeline: Timeline) -> int:
    """For how long the first work stood in its queue, behind work that was launched before recording began.

    If later steps are held up too, the cause is another, and this is 0.
    """
    gaps = rows_where(timeline.gap_ns >= LONG_PAUSE_NS)
    start, issued = timeline.gap_start[gaps], timeline.gap_issued[gaps]
    end = start + timeline.gap_ns[gaps]
    held_ns = np.where(issued == NO_TIME, 0, end - np.clip(issued, start, end))
    held = rows_where(held_ns >= LONG_PAUSE_NS)
    if not len(held) or timeline.gap_step[gaps[held[-1]]] != timeline.steps.place[0]:
        return 0
    earlier_ns = work.duration[work.start < start[held[0]]].sum()
    return 0 if earlier_ns > _BARELY_ANY * held_ns[held[0]] else int(held_ns[held[0]])


class _Stalls(NamedTuple):
    start: Ints
    end: Ints
    thread: Ints
    cause: Ints
    name: Texts

    def at(self, rows: Array) -> "_Stalls":
        return _Stalls(self.start[rows], self.end[rows], self.thread[rows], self.cause[rows], self.name[rows])


def _stalls_of_calls(calls: HostCalls) -> _Stalls:
    cause = take(np.array([stall_cause(name) for name in calls.name.texts], np.int64), calls.name.codes)
    # A collection holds the interpreter's lock, whichever thread runs it.
    thread = np.where(cause == Cause.GARBAGE_COLLECTION, ANY_THREAD, calls.thread)
    return _Stalls(calls.start, calls.end, thread, cause, calls.name.values())


def _longest_within(stalls: _Stalls, start: Ints, end: Ints) -> Ints:
    """For each span, which has a stall in it, the one of its last few that holds most of it."""
    last = np.searchsorted(stalls.start, end) - 1
    recent = (last[:, None] - np.arange(_MOST_STALLS_IN_A_GAP)).clip(0)
    inside_ns = np.minimum(stalls.end[recent], end[:, None]) - np.maximum(stalls.start[recent], start[:, None])
    return np.asarray(recent[np.arange(len(last)), inside_ns.argmax(axis=1)])


class _LateGaps:
    """Gaps whose work had not been issued when they began, each up to the moment when it was."""

    def __init__(self, work: Work, timeline: Timeline, gap: Ints) -> None:
        awaited = timeline.gap_work[gap]
        self.gap = gap
        self.start, self.issued = timeline.gap_start[gap], timeline.gap_issued[gap]
        self.end = np.minimum(self.issued, self.start + timeline.gap_ns[gap])
        self.held_ns = self.start + timeline.gap_ns[gap] - self.end
        self.is_after_work = work.start[awaited] <= self.start
        self.thread, self.issuer, self.launch = work.thread[awaited], work.issuer[awaited], work.launch[awaited]
        # Backward runs on a thread of its own, which waits for the one that launched before it.
        order = np.argsort(work.launch, kind="stable")
        self.previous_thread = take(work.thread[order], np.searchsorted(work.launch[order], self.launch) - 1)

    def pieces(self, stalling_calls: HostCalls, syncs: HostCalls) -> Iterator[Piece]:
        """A gap is spent first in the framework, then in Ascend's task queue. Stalls take their part of both."""
        columns = zip(_stalls_of_calls(stalling_calls), self._stalls_of_syncs(syncs), strict=True)
        stalls = _Stalls._make(map(np.concatenate, columns))
        stalls = stalls.at(np.argsort(stalls.start, kind="stable"))
        is_queued = (self.issuer != self.thread) & (self.issuer >= 0) & (self.issued - self.launch >= _SLOW_QUEUE_NS)
        is_queued &= ~self.is_after_work
        queued_from = np.where(is_queued, np.clip(self.launch, self.start, self.end), self.end)
        framework_ns, queue_ns = queued_from - self.start, self.end - queued_from

        # Gaps that the same stalling threads can hold up are dealt with together.
        threads = self.thread, self.previous_thread, self.issuer
        alike, first = group(*(np.where(np.isin(thread, stalls.thread), thread, ANY_THREAD) for thread in threads))
        for number, row in enumerate(first.tolist()):
            rows = rows_where(alike == number)
            # Once a task is in the queue, only the queue's thread or the whole process can hold it up.
            stops_queue = (stalls.thread == ANY_THREAD) | (stalls.thread == self.issuer[row])
            stops_any = stops_queue | (stalls.thread == self.thread[row]) | (stalls.thread == self.previous_thread[row])
            yield from self._blame(stalls.at(stops_any), rows, self.start[rows], queued_from[rows], framework_ns)
            for piece in self._blame(stalls.at(stops_queue), rows, queued_from[rows], self.end[rows], queue_ns):
                late = np.searchsorted(self.gap, piece.gap)
                yield piece._replace(thread=self.thread[late], time=self.launch[late], is_queued=True)

        yield self._at_launch(Cause.TASK_QUEUE, rows_where(queue_ns > 0), queue_ns)
        # A pause that the edge of a step cuts in two is still one pause.
        pause = np.cumsum(np.diff(self.issued, prepend=self.issued[0]) != 0)
        rows = rows_where((sums(pause, framework_ns, len(pause))[pause] >= LONG_PAUSE_NS) & (framework_ns > 0))
        margin = ((queued_from[rows] - self.start[rows]) * _EDGE_OF_A_PAUSE).astype(np.int64)
        since, until = self.start[rows] + margin, queued_from[rows] - margin
        yield Piece(Cause.HOST_WORK, self.gap[rows], framework_ns[rows], self.thread[rows], since, until=until)
        # Work that starts long after it was issued was held up by the device, not by its launch.
        yield self._at_launch(Cause.BETWEEN_KERNELS, rows_where(self.held_ns >= LONG_PAUSE_NS), self.held_ns)

    def _at_launch(self, cause: Cause, rows: Ints, ns: Ints) -> Piece:
        return Piece(cause, self.gap[rows], ns[rows], self.thread[rows], self.launch[rows], is_queued=True)

    def _stalls_of_syncs(self, syncs: HostCalls) -> _Stalls:
        """A blocked host loses its lead over the device. That costs the gap that follows, up to the time blocked."""
        gap = np.searchsorted(self.start, syncs.end, side="right") - 1
        end = np.clip(take(self.issued, gap, NO_TIME), syncs.end, syncs.end + (syncs.end - syncs.start))
        return _Stalls(syncs.start, end, syncs.thread, np.full(len(syncs), Cause.BLOCKING_CALL), syncs.name.values())

    def _blame(self, stalls: _Stalls, rows: Ints, start: Ints, end: Ints, unexplained_ns: Ints) -> Iterator[Piece]:
        """Each cause gets the part of these spans that the earlier ones leave. It is taken off `unexplained_ns`."""
        if not len(stalls.start) or not (end > start).any():
            return
        is_stalled = Busy(stalls.start, stalls.end, np.arange(len(stalls.start))).between(start, end) > 0
        rows, start, end = rows[is_stalled], start[is_stalled], end[is_stalled]
        explained_ns = np.zeros(len(rows), np.int64)
        for cause in np.unique(stalls.cause).tolist():
            ns = Busy(stalls.start, stalls.end, rows_where(stalls.cause <= cause)).between(start, end) - explained_ns
            explained_ns += ns
            of_cause, has_part = rows_where(stalls.cause == cause), ns > 0
            longest = stalls.at(of_cause[_longest_within(stalls.at(of_cause), start[has_part], end[has_part])])
            thread = np.where(longest.thread == ANY_THREAD, self.thread[rows[has_part]], longest.thread)
            yield Piece(Cause(cause), self.gap[rows[has_part]], ns[has_part], thread, longest.start, longest.name)
        unexplained_ns[rows] -= explained_ns
