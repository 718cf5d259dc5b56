"""Each step's wall time, split into compute, exposed communication, exposed copies and idle."""

from dataclasses import dataclass

import numpy as np

from msprof_cli.arrays import Ints, Mask, expand_spans, maxima, minima, rows_where, take
from msprof_cli.columns import number_column
from msprof_cli.trace.model import NEVER, NO_TIME, Intervals, Kind, Work


class Busy:
    """The union of some intervals, whose `rows` are given in order of their starts."""

    def __init__(self, start: Ints, end: Ints, rows: Ints) -> None:
        reach = end[rows]
        np.maximum.accumulate(reach, out=reach)
        opens_stretch = np.ones(len(rows), np.bool_)
        opens_stretch[1:] = start[rows[1:]] > reach[:-1]
        self.end = reach[np.roll(opens_stretch, -1)]
        del reach
        self.openers = rows[opens_stretch]
        """The interval that begins each busy stretch."""
        self.start = start[self.openers]
        self._running_ns = self.end - self.start
        np.cumsum(self._running_ns, out=self._running_ns)

    def _until(self, time: Ints) -> Ints:
        stretch = np.searchsorted(self.start, time, side="right") - 1
        still_to_run = np.maximum(take(self.end, stretch, NO_TIME) - time, 0)
        busy_ns: Ints = take(self._running_ns, stretch, 0) - still_to_run
        return busy_ns

    def between(self, start: Ints, end: Ints) -> Ints:
        return self._until(end) - self._until(start)


class StepSplit(Intervals):
    """A row for each step that has work, with the parts that add up to its wall time."""

    place: Ints = number_column(np.int32, -1)  # The step's place in `Steps`.
    compute_ns: Ints = number_column(np.int64, 0)
    exposed_comm_ns: Ints = number_column(np.int64, 0)
    exposed_copy_ns: Ints = number_column(np.int64, 0)
    idle_ns: Ints = number_column(np.int64, 0)
    has_lead: Mask = number_column(np.bool_, False)  # Earlier work shows how long the device idled before this step.
    span_ns: Ints = number_column(np.int64, 0)  # Its wall time as it would be with no marks.

    @property
    def wall_ns(self) -> Ints:
        return self.end - self.start


@dataclass(frozen=True)
class Timeline:
    """The `gap_` arrays have an item for each idle gap within a step."""

    steps: StepSplit
    gap_work: Ints
    """The work that ends the gap. For a gap after all work, it is the last before."""
    gap_step: Ints
    gap_start: Ints
    gap_ns: Ints
    gap_issued: Ints
    """When the host gave the device more to do, if that is recorded."""
    exposed_comm_ns: Ints
    """For each communication operation, in the order of the work: the part that no compute hides."""


def split_steps(work: Work, step: Ints, step_count: int, marks: Intervals | None) -> Timeline:
    start, end, kind = work.start, work.end, work.kind
    order = np.argsort(start, kind="stable").astype(np.int32)
    steps = _step_windows(work, step, step_count, marks, order)
    opening, closing = steps.start, steps.end

    is_comm = kind == Kind.COMM
    busy = Busy(start, end, order[kind[order] == Kind.COMPUTE])
    exposed_ns = end[is_comm] - start[is_comm] - busy.between(start[is_comm], end[is_comm])
    # For each kind, this holds the time in which that kind or an earlier one was running.
    busy_ns = [busy.between(opening, closing)]
    for last_kind in (Kind.COMM, Kind.COPY):
        if (kind == last_kind).any():
            del busy
            busy = Busy(start, end, order[kind[order] <= last_kind])
        busy_ns.append(busy.between(opening, closing))
    steps = steps.replace(
        compute_ns=busy_ns[Kind.COMPUTE],
        exposed_comm_ns=busy_ns[Kind.COMM] - busy_ns[Kind.COMPUTE],
        exposed_copy_ns=busy_ns[Kind.COPY] - busy_ns[Kind.COMM],
        idle_ns=closing - opening - busy_ns[Kind.COPY],
    )
    return _with_gaps(work, steps, busy, exposed_ns)


def _with_gaps(work: Work, steps: StepSplit, busy: Busy, exposed_comm_ns: Ints) -> Timeline:
    """There is a gap before each busy stretch, and one after the last. A step has the part of it that is inside."""
    last_closing = steps.end[-1:]
    opens, closes = np.append(NO_TIME, busy.end), np.append(busy.start, last_closing)
    window, gap = expand_spans(np.searchsorted(closes, steps.start, "right"), np.searchsorted(opens, steps.end))
    gap_start = np.maximum(opens[gap], steps.start[window])
    gap_ns = np.minimum(closes[gap], steps.end[window]) - gap_start
    if not (is_inside := gap_ns > 0).all():
        window, gap, gap_start, gap_ns = window[is_inside], gap[is_inside], gap_start[is_inside], gap_ns[is_inside]
    gap_work = np.append(busy.openers, busy.openers[-1:])[gap]
    issued = work.issued[gap_work]
    # Nothing was issued after the last work, however long its step's mark went on.
    issued[(gap == len(busy.openers)) & (issued != NO_TIME)] = NEVER
    np.minimum(issued, closes[gap], out=issued)
    return Timeline(steps, gap_work, steps.place[window], gap_start, gap_ns, issued, exposed_comm_ns)


def work_extents(work: Work, step: Ints, step_count: int) -> Intervals:
    """From each step's first work to its last. A step with none ends at `NO_TIME`."""
    # Place -1, the work outside steps, lands in a spare last slot.
    first = minima(step, work.start, step_count + 1, NEVER)[:-1]
    return Intervals(start=first, end=maxima(step, work.end, step_count + 1, NO_TIME)[:-1])


def _step_windows(work: Work, step: Ints, step_count: int, marks: Intervals | None, order: Ints) -> StepSplit:
    """A step ends with its last work or its mark, whichever is later. It begins where what came before it ended."""
    extents = work_extents(work, step, step_count)
    places = rows_where(extents.end > NO_TIME)
    first, closing = extents.start[places], np.maximum.accumulate(extents.end[places])

    outside = order[step[order] < 0]
    earlier = np.searchsorted(work.start[outside], first) - 1
    outside_end = take(np.maximum.accumulate(work.end[outside]), earlier, NO_TIME)
    previous = np.maximum(np.append(NO_TIME, closing)[:-1], outside_end)
    has_lead = previous > NO_TIME
    opening = np.where(has_lead, np.minimum(previous, closing), first)
    steps = StepSplit(place=places, start=opening, end=closing, has_lead=has_lead, span_ns=closing - opening)
    if marks is None or not len(places):
        return steps

    # The device's clock may be a little ahead of the host's, so a mark reaches no further than the next step's work.
    next_work = np.minimum.accumulate(np.append(extents.start, NEVER)[::-1])[::-1]
    mark_end = np.minimum(marks.end, next_work[1:])
    mark_before = np.minimum(np.append(marks.start[0], np.maximum(mark_end, marks.start)[:-1]), next_work[:-1])[places]
    mark_before = np.where(mark_before > NO_TIME, mark_before, np.where(has_lead, NO_TIME, first))
    closing = np.maximum(closing, np.maximum.accumulate(mark_end[places]))
    opening = np.maximum.reduce([np.append(NO_TIME, closing[:-1]), outside_end, mark_before])
    return steps.replace(start=np.minimum(opening, closing), end=closing)
