"""Which range lies in which, and which is open at an instant: by sorting, with no loop over events."""

from collections.abc import Iterator

import numpy as np

from msprof_cli.arrays import Ints, Mask, blocks, code_type, rows_where
from msprof_cli.trace.model import HostIntervals


class Nest:
    """Some of a trace's ranges, ordered by thread, then start, then longest first.

    A range holds the instants from its start up to, but not including, its end. Its parent is the latest-starting
    range of its thread that wholly holds it, so ranges that only partly overlap still form a tree.
    """

    def __init__(self, ranges: HostIntervals, chosen: Mask) -> None:
        unordered = rows_where(chosen)
        self.rows: Ints = np.empty_like(unordered)
        """Each range's row in `ranges`."""
        self._spans: dict[int, slice] = {}
        first = 0
        for thread, members in _by_thread(ranges.thread[unordered]):
            span = slice(first, first + len(unordered[members]))
            self.rows[span] = _in_time_order(unordered[members], ranges.start, ranges.end)
            self._spans[thread] = span
            first = span.stop
        del unordered
        self.end: Ints = ranges.end[self.rows]
        self.parent: Ints = np.empty(len(self), np.int32)
        for span in self._spans.values():
            self.parent[span] = _parents(self.end[span], span.start)
        self.start: Ints = ranges.start[self.rows]
        stored = self.rows[:1] if len(self._spans) == 1 else self.rows  # A lone thread's number is stored once.
        self.thread: Ints = np.broadcast_to(ranges.thread[stored], len(self))

    def __len__(self) -> int:
        return len(self.rows)

    def innermost(self, thread: Ints, time: Ints, until: Ints | None = None) -> Ints:
        """The latest-starting range that is open on each thread at each time, and still is at `until`, or -1."""
        until = time if until is None else until
        innermost = np.full(len(time), -1, np.int32)
        if not len(self):
            return innermost
        for block in blocks(len(time)):
            for number, members in _by_thread(thread[block]):
                if span := self._spans.get(number):
                    begun = np.searchsorted(self.start[span], time[block][members], side="right")
                    innermost[block][members] = np.where(begun > 0, begun + (span.start - 1), -1)
            self._climb(innermost[block], until[block])
        return innermost

    def next_to_begin(self, thread: Ints, time: Ints) -> Ints:
        """The first range that begins on each thread at or after each time, or -1."""
        following = np.full(len(time), -1, np.int32)
        for number, members in _by_thread(thread):
            if span := self._spans.get(number):
                place = np.searchsorted(self.start[span], time[members]) + span.start
                following[members] = np.where(place < span.stop, place, -1)
        return following

    def _climb(self, places: Ints, time: Ints) -> None:
        """Replace each range that had closed by its time with its nearest ancestor that had not, or -1."""
        closed = rows_where((places >= 0) & (self.end[places] <= time))
        while len(closed):
            outer = self.parent[places[closed]]
            places[closed] = outer
            closed = closed[(outer >= 0) & (self.end[outer] <= time[closed])]

    def depths(self) -> Ints:
        """A range with no parent has depth 0. Pointer doubling keeps this quick however deep the tree is."""
        depth, above = (self.parent >= 0).astype(np.int32), self.parent.copy()
        for block in blocks(len(self)):
            while len(pending := rows_where(above[block] >= 0) + block.start):
                depth[pending] += depth[above[pending]]
                above[pending] = above[above[pending]]
        return depth

    def count_crossing(self) -> int:
        """How many ranges begin inside another but end after it."""
        previous = np.arange(-1, len(self) - 1, dtype=np.int32)
        previous[[span.start for span in self._spans.values()]] = -1
        count = 0
        for block in blocks(len(self)):
            around = previous[block]
            self._climb(around, self.start[block])
            count += int(((around >= 0) & (self.end[around] < self.end[block])).sum())
        return count


def _by_thread(thread: Ints) -> Iterator[tuple[int, Ints | slice]]:
    if len(thread) and thread.min() == thread.max():
        yield int(thread[0]), slice(None)
    elif len(thread):
        order = np.argsort(thread.astype(code_type(thread.max())), kind="stable").astype(np.int32)
        for members in np.split(order, np.flatnonzero(np.diff(thread[order])) + 1):
            yield int(thread[members[0]]), members


def _in_time_order(rows: Ints, start: Ints, end: Ints) -> Ints:
    rows = rows[np.argsort(start[rows], kind="stable")]
    is_tie = np.diff(start[rows]) == 0
    if is_tie.any():  # Sorting by two keys is slow, so it is done only for the ranges that start together.
        places = np.flatnonzero(np.append(is_tie, False) | np.append(False, is_tie))
        tied = rows[places]
        rows[places] = tied[np.lexsort((-end[tied], start[tied]))]
    return rows


def _parents(end: Ints, first: int) -> Ints:
    """For one thread's ranges, numbered from `first`: the nearest earlier one that ends no sooner, or -1."""
    parent = np.arange(-1, len(end) - 1, dtype=np.int32)
    parent[1:][np.maximum.accumulate(end)[:-1] < end[1:]] = -1
    for block in blocks(len(end)):
        pending = rows_where((parent[block] >= 0) & (end[parent[block]] < end[block])) + block.start
        while len(pending):  # Each round jumps over the ranges that a neighbour has already ruled out.
            parent[pending] = parent[parent[pending]]
            pending = pending[end[parent[pending]] < end[pending]]
    return np.where(parent < 0, -1, parent + first)
