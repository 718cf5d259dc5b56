"""Each step's wall time, split into compute, exposed communication, exposed copies and idle."""

from dataclasses import dataclass

import numpy as np

from msprof_cli.arrays import Ints, Mask, blocks, maxima, minima, rows_where, take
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

    @property
    def wall_ns(self) -> Ints:
        return self.end - self.start


@dataclass(frozen=True)
class Timeline:
    """The three `gap_` arrays have an item for each idle gap within a step."""

    steps: StepSplit
    gap_work: Ints
    """The work that ends the gap."""
    gap_step: Ints
    gap_ns: Ints
    exposed_comm_ns: Ints
    """For each communication operation, in the order of the work: the part that no compute hides."""


def split_steps(work: Work, step: Ints, step_count: int) -> Timeline:
    start, end, kind = work.start, work.end, work.kind
    order = np.argsort(start, kind="stable").astype(np.int32)
    places, opening, closing, has_lead = _step_windows(work, step, step_count, order)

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
    steps = StepSplit(
        place=places,
        start=opening,
        end=closing,
        compute_ns=busy_ns[Kind.COMPUTE],
        exposed_comm_ns=busy_ns[Kind.COMM] - busy_ns[Kind.COMPUTE],
        exposed_copy_ns=busy_ns[Kind.COPY] - busy_ns[Kind.COMM],
        idle_ns=closing - opening - busy_ns[Kind.COPY],
        has_lead=has_lead,
    )
    # Windows begin and end on work, so each gap lies wholly in one window or in none.
    gap_work, gap_start, gap_end = busy.openers[1:], busy.end[:-1], busy.start[1:]
    del busy, order
    gap_step = np.empty(len(gap_work), np.int32)
    for block in blocks(len(gap_work)):
        window = np.searchsorted(opening, gap_start[block], side="right") - 1
        gap_step[block] = np.where(gap_end[block] <= take(closing, window, NO_TIME), take(places, window), -1)
    gap_ns = gap_end - gap_start
    del gap_start, gap_end
    inside = gap_step >= 0
    return Timeline(steps, gap_work[inside], gap_step[inside], gap_ns[inside], exposed_ns)


def _step_windows(work: Work, step: Ints, step_count: int, order: Ints) -> tuple[Ints, Ints, Ints, Mask]:
    """A step's wall time runs from the end of the previous device work to the end of its own last work."""
    # Place -1, the work outside steps, lands in a spare last slot.
    first = minima(step, work.start, step_count + 1, NEVER)[:-1]
    last = maxima(step, work.end, step_count + 1, NO_TIME)[:-1]
    places = rows_where(last > NO_TIME)
    first, closing = first[places], np.maximum.accumulate(last[places])

    outside = order[step[order] < 0]
    earlier = np.searchsorted(work.start[outside], first) - 1
    outside_end = take(np.maximum.accumulate(work.end[outside]), earlier, NO_TIME)
    previous = np.maximum(np.append(NO_TIME, closing)[:-1], outside_end)
    has_lead = previous > NO_TIME
    return places, np.where(has_lead, np.minimum(previous, closing), first), closing, has_lead
