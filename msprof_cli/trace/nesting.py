"""Which range lies in which, and which is open at an instant: by sorting, with no loop over events."""

from collections.abc import Iterator

import numpy as np

from msprof_cli.arrays import Ints, Mask, blocks, rows_where
from msprof_cli.trace.model import HostIntervals


class Nest:
    """Some of a trace's ranges, ordered by thread, then start, then longest first.

    A range holds the instants from its start up to, but not including, its end. Its parent is the latest-starting
    range of its thread that wholly holds it, so ranges that only partly overlap still form a tree.
    """

    def __init__(self, ranges: HostIntervals, chosen: Mask) -> None:
        start, end, thread = ranges.start, ranges.end, ranges.thread
        self._spans: dict[int, slice] = {}
        self.rows: Ints = rows_where(chosen)
        """Each range's row in `ranges`."""
        ordered, first = [self.rows[:0]], 0
        for number, members in _by_thread(thread[self.rows]):
            ordered.append(_in_time_order(self.rows[members], start, end))
            self._spans[number] = slice(first, first := first + len(ordered[-1]))
        self.rows = np.concatenate(ordered)
        del ordered
        self.end: Ints = end[self.rows]
        self.parent: Ints = np.empty(len(self.rows), np.int32)
        for span in self._spans.values():
            local = _parents(self.end[span])
            self.parent[span] = np.where(local < 0, -1, local + span.start)
            del local
        self.start: Ints = start[self.rows]
        self.thread: Ints = np.broadcast_to(thread[self.rows[:1] if len(self._spans) == 1 else self.rows], len(self))

    def __len__(self) -> int:
        return len(self.rows)

    def innermost(self, thread: Ints, time: Ints) -> Ints:
        """The latest-starting range that is open on each thread at each time, or -1."""
        found = np.full(len(time), -1, np.int32)
        if not len(self):
            return found
        for block in blocks(len(time)):
            for number, members in _by_thread(thread[block]):
                if span := self._spans.get(number):
                    latest = np.searchsorted(self.start[span], time[block][members], side="right")
                    found[block][members] = np.where(latest > 0, latest + (span.start - 1), -1)
            self._climb(found[block], time[block])
        return found

    def _climb(self, found: Ints, time: Ints) -> Ints:
        """Move outwards from each range that had closed by its time."""
        closed = rows_where((found >= 0) & (self.end[found] <= time))
        while len(closed):
            found[closed] = outer = self.parent[found[closed]]
            closed = closed[(outer >= 0) & (self.end[outer] <= time[closed])]
        return found

    def depths(self) -> Ints:
        """0 for a range with no parent. Pointer doubling keeps this quick however deep the tree is."""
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
            around = self._climb(previous[block], self.start[block])
            count += int(((around >= 0) & (self.end[around] < self.end[block])).sum())
        return count


def _by_thread(thread: Ints) -> Iterator[tuple[int, Ints | slice]]:
    if len(thread) and thread.min() == thread.max():
        yield int(thread[0]), slice(None)
    elif len(thread):
        # NumPy sorts 16-bit keys by radix.
        order = np.argsort(thread.astype(np.int16) if thread.max() < 2**15 else thread, kind="stable").astype(np.int32)
        for members in np.split(order, np.flatnonzero(np.diff(thread[order])) + 1):
            yield int(thread[members[0]]), members


def _in_time_order(rows: Ints, start: Ints, end: Ints) -> Ints:
    rows = rows[np.argsort(start[rows], kind="stable")]
    tied = np.diff(start[rows]) == 0
    if tied.any():
        places = np.flatnonzero(np.append(tied, False) | np.append(False, tied))
        among = rows[places]
        rows[places] = among[np.lexsort((-end[among], start[among]))]
    return rows


def _parents(end: Ints) -> Ints:
    """The nearest earlier position whose end is no sooner. Each round jumps over what a neighbour has ruled out."""
    parent = np.arange(-1, len(end) - 1, dtype=np.int32)
    parent[1:][np.maximum.accumulate(end)[:-1] < end[1:]] = -1
    for block in blocks(len(end)):
        pending = rows_where((parent[block] >= 0) & (end[parent[block]] < end[block])) + block.start
        while len(pending):
            parent[pending] = further = parent[parent[pending]]
            pending = pending[end[further] < end[pending]]
    return parent
