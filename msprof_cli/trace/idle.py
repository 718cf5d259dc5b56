"""One cause for each nanosecond in which the device is idle, from what the launching threads were doing."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from msprof_cli.arrays import Ints, group, rows_where, take
from msprof_cli.trace.host import ANY_THREAD, LONG_PAUSE_NS, Cause, stall_cause
from msprof_cli.trace.model import NO_TIME, HostCalls, Trace, Work
from msprof_cli.trace.timeline import Busy, Timeline

# A task usually passes Ascend's queue in a tenth of this.
_SLOW_QUEUE_NS = 200_000


class Piece(NamedTuple):
    """Parts of some gaps that have one cause, with the thread and time at which the host showed it."""

    cause: Cause
    gap: Ints
    ns: Ints
    thread: Ints
    time: Ints
    call: npt.NDArray[np.object_] | None = None
    is_queued: bool = False
    """The framework had moved on, so the thread and time are those of the launch."""


class Idle(NamedTuple):
    pieces: list[Piece]
    cause: Ints
    """For each gap, the cause of what no piece holds."""
    ns: Ints
    """For each gap, how much that is."""

    def without_held(self, gap_ns: Ints) -> Ints:
        """Each gap, less the time for which the device held up work that had been issued late."""
        for piece in self.pieces:
            if piece.cause == Cause.BETWEEN_KERNELS and len(piece.gap):
                gap_ns = gap_ns.copy()
                gap_ns[piece.gap] -= piece.ns
        return gap_ns


def idle_causes(trace: Trace, timeline: Timeline, stalls: HostCalls) -> Idle:
    work, syncs, after = trace.work, trace.syncs, timeline.gap_work
    issued = work.issued[after]
    opened = work.start[after] - timeline.gap_ns
    cause = np.where(issued > opened, np.int8(Cause.LAUNCH_BOUND), np.int8(Cause.BETWEEN_KERNELS))
    cause[issued == NO_TIME] = Cause.UNKNOWN
    if trace.format.startswith("ascend"):
        # With no runtime call, a task that was asked for in time may still have sat in the host's queue.
        is_unissued = (work.issuer[after] < 0) & ~work.graph[after]
        cause[is_unissued & (issued <= opened)] = Cause.UNKNOWN
    rest = timeline.gap_ns.copy()

    late = rows_where(issued > opened)
    pieces = []
    if len(late):
        until = np.minimum(issued[late], opened[late] + rest[late])
        pieces = list(_LateGaps(work, late, after[late], opened[late], until).pieces(stalls, syncs))
        # Work that starts long after it was issued was held up by the device, not by its launch.
        held = opened[late] + rest[late] - until
        is_held = held >= LONG_PAUSE_NS
        thread, launch = work.thread[after[late[is_held]]], work.launch[after[late[is_held]]]
        pieces.append(Piece(Cause.BETWEEN_KERNELS, late[is_held], held[is_held], thread, launch, is_queued=True))
    for piece in pieces:
        rest[piece.gap] -= piece.ns
    return Idle(pieces, cause, rest)


class _Stalls(NamedTuple):
    start: Ints
    end: Ints
    thread: Ints
    cause: Ints
    name: npt.NDArray[np.object_]

    def at(self, rows: npt.NDArray[Any]) -> "_Stalls":
        return _Stalls(self.start[rows], self.end[rows], self.thread[rows], self.cause[rows], self.name[rows])


class _LateGaps:
    """Gaps whose work had not been issued when they began, each up to the moment when it was."""

    def __init__(self, work: Work, gap: Ints, after: Ints, start: Ints, end: Ints) -> None:
        self.gap, self.start, self.end = gap, start, end
        self.thread, self.issuer, self.launch = work.thread[after], work.issuer[after], work.launch[after]
        launches = work.launch
        order = np.argsort(launches, kind="stable")
        # Backward runs on a thread of its own, which waits for the one that launched before it.
        self.before = take(work.thread[order], np.searchsorted(launches[order], self.launch) - 1)

    def pieces(self, stalls: HostCalls, syncs: HostCalls) -> Iterator[Piece]:
        """A gap is spent first in the framework, then in Ascend's task queue. Stalls take their part of both."""
        spans = _Stalls._make(map(np.concatenate, zip(_with_causes(stalls), self._with_lost_lead(syncs), strict=True)))
        spans = spans.at(np.argsort(spans.start, kind="stable"))
        is_queued = (self.issuer != self.thread) & (self.issuer >= 0) & (self.end - self.launch >= _SLOW_QUEUE_NS)
        queued_from = np.where(is_queued, np.clip(self.launch, self.start, self.end), self.end)
        in_framework, in_queue = queued_from - self.start, self.end - queued_from
        # Gaps that the same stalling threads can hold up are painted together.
        threads = [self.thread, self.before, self.issuer]
        threads = [np.where(np.isin(own, spans.thread), own, ANY_THREAD) for own in threads]
        alike, first = group(*threads)
        for number, row in enumerate(first.tolist()):
            own = spans.at(np.isin(spans.thread, [ANY_THREAD, *(thread[row] for thread in threads)]))
            rows = rows_where(alike == number)
            # Once a task is in the queue, only the queue's thread or the whole process can hold it up.
            of_queue = own.at(np.isin(own.thread, [ANY_THREAD, threads[-1][row]]))
            yield from self._painted(own, rows, self.start[rows], queued_from[rows], in_framework)
            for piece in self._painted(of_queue, rows, queued_from[rows], self.end[rows], in_queue):
                late = np.searchsorted(self.gap, piece.gap)
                yield piece._replace(thread=self.thread[late], time=self.launch[late], is_queued=True)
        rows = rows_where(in_queue > 0)
        yield Piece(Cause.TASK_QUEUE, self.gap[rows], in_queue[rows], self.thread[rows], self.launch[rows], None, True)
        rows = rows_where(in_framework >= LONG_PAUSE_NS)
        middle = self.start[rows] + (queued_from[rows] - self.start[rows]) // 2
        yield Piece(Cause.HOST_WORK, self.gap[rows], in_framework[rows], self.thread[rows], middle)

    def _with_lost_lead(self, syncs: HostCalls) -> _Stalls:
        """A blocked host loses its lead over the device. That costs the gap that follows, up to the time blocked."""
        start, end = syncs.start, syncs.end
        gap = np.searchsorted(self.start, end, side="right") - 1
        reach = np.clip(take(self.end, gap, NO_TIME), end, 2 * end - start)
        cause = np.full(len(start), Cause.BLOCKING_CALL)
        return _Stalls(start, reach, syncs.thread, cause, syncs.name.values())

    def _painted(self, spans: _Stalls, rows: Ints, start: Ints, end: Ints, left: Ints) -> Iterator[Piece]:
        """Each cause gets what the earlier ones leave. It is taken from `left`."""
        begins, ends, thread, causes, calls = spans
        if not len(begins) or not (end > start).any():
            return
        touched = Busy(begins, ends, np.arange(len(begins))).between(start, end) > 0
        rows, start, end = rows[touched], start[touched], end[touched]
        covered = np.zeros(len(rows), np.int64)
        for cause in np.unique(causes).tolist():
            ns = Busy(begins, ends, rows_where(causes <= cause)).between(start, end) - covered
            covered += ns
            own, has = rows_where(causes == cause), ns > 0
            span = own[np.searchsorted(begins[own], end[has]) - 1]
            shown_by = np.where(thread[span] == ANY_THREAD, self.thread[rows[has]], thread[span])
            yield Piece(Cause(cause), self.gap[rows[has]], ns[has], shown_by, begins[span], calls[span])
        left[rows] -= covered


def _with_causes(stalls: HostCalls) -> _Stalls:
    causes = [stall_cause(name) for name in stalls.name.texts]
    numbers = np.array([Cause.UNKNOWN if own is None else own for own in causes], np.int64)
    cause = take(numbers, stalls.name.codes)
    # A collection holds the interpreter's lock, whichever thread runs it.
    thread = np.where(cause == Cause.GARBAGE_COLLECTION, ANY_THREAD, stalls.thread)
    return _Stalls(stalls.start, stalls.end, thread, cause, stalls.name.values())
