"""Each step's wall time, split into compute, exposed communication, exposed copies and idle."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from msprof_cli.readers.legacy.arrays import blocks, maxima, minima, rows_where, take
from msprof_cli.readers.legacy.model import Ints
from msprof_cli.trace.model import NO_TIME, Kind


class Busy:
    """The union of some intervals, whose `rows` are given in order of their starts."""

    def __init__(self, start: Ints, end: Ints, rows: Ints) -> None:
        reach = end[rows]
        np.maximum.accumulate(reach, out=reach)
        opens = np.ones(len(rows), np.bool_)
        opens[1:] = start[rows[1:]] > reach[:-1]
        self.end = reach[np.roll(opens, -1)]
        del reach
        self.openers = rows[opens]
        """The interval that begins each busy stretch."""
        self.start = start[self.openers]
        self._through = self.end - self.start
        np.cumsum(self._through, out=self._through)

    def _until(self, time: Ints) -> Ints:
        stretch = np.searchsorted(self.start, time, side="right") - 1
        busy: Ints = take(self._through, stretch, 0) - np.maximum(take(self.end, stretch, NO_TIME) - time, 0)
        return busy

    def between(self, start: Ints, end: Ints) -> Ints:
        return self._until(end) - self._until(start)


@dataclass(frozen=True)
class Timeline:
    steps: pd.DataFrame
    """A row for each step that has work, indexed by its place."""
    gap_work: Ints
    """For each idle gap within a step: the work that ends it,"""
    gap_step: Ints
    gap_ns: Ints
    exposed_comm_ns: Ints
    """For each communication operation, in the order of the work: the part that no compute hides."""


def split_steps(work: pd.DataFrame, step: Ints, step_count: int) -> Timeline:
    start, end, kind = (work[name].to_numpy() for name in ("start", "end", "kind"))
    order = np.argsort(start, kind="stable").astype(np.int32)
    places, opening, closing, has_lead = _windows(start, end, step, step_count, order)

    comm = kind == Kind.COMM
    busy = Busy(start, end, order[kind[order] == Kind.COMPUTE])
    exposed = end[comm] - start[comm] - busy.between(start[comm], end[comm])
    busy_ns = [busy.between(opening, closing)]
    for last_kind in (Kind.COMM, Kind.COPY):
        if (kind == last_kind).any():
            del busy
            busy = Busy(start, end, order[kind[order] <= last_kind])
        busy_ns.append(busy.between(opening, closing))
    steps = pd.DataFrame(
        {
            "wall_ns": closing - opening,
            "compute_ns": busy_ns[Kind.COMPUTE],
            "exposed_comm_ns": busy_ns[Kind.COMM] - busy_ns[Kind.COMPUTE],
            "exposed_copy_ns": busy_ns[Kind.COPY] - busy_ns[Kind.COMM],
            "idle_ns": closing - opening - busy_ns[Kind.COPY],
            "has_lead": has_lead,
        },
        index=places,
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
    return Timeline(steps, gap_work[inside], gap_step[inside], gap_ns[inside], exposed)


def _windows(start: Ints, end: Ints, step: Ints, step_count: int, order: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """From the end of the previous device work to the end of the step's own last work."""
    # Place -1, the work outside steps, lands in a spare last slot.
    first = minima(step, start, step_count + 1, -NO_TIME)[:-1]
    last = maxima(step, end, step_count + 1, NO_TIME)[:-1]
    places = rows_where(last > NO_TIME)
    first, closing = first[places], np.maximum.accumulate(last[places])

    outside = order[step[order] < 0]
    earlier = take(np.maximum.accumulate(end[outside]), np.searchsorted(start[outside], first) - 1, NO_TIME)
    previous = np.maximum(np.append(NO_TIME, closing)[:-1], earlier)
    has_lead = previous > NO_TIME
    return places, np.where(has_lead, np.minimum(previous, closing), first), closing, has_lead
