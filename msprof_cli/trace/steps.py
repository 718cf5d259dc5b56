"""Dividing a capture into steps."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from msprof_cli.arrays import Ints, blocks, find, group, maxima, minima, rows_where, take
from msprof_cli.trace.marks import RangeRoles, Role
from msprof_cli.trace.model import NO_TIME, Trace, Work

StepSource = Literal["markers", "root calls", "period", "capture"]
_NEVER = 2**62


@dataclass(frozen=True)
class Steps:
    """Spans of host time, in order. A step is known by its place here; `numbers` are the capture's own."""

    source: StepSource
    numbers: Ints
    start: Ints
    end: Ints
    marked_end: int = _NEVER
    """Where the last marker closed."""

    def __len__(self) -> int:
        return len(self.numbers)

    def at(self, time: Ints) -> Ints:
        """The step that is open at each time, on any thread, or -1."""
        step = np.empty(len(time), np.int32)
        for block in blocks(len(time)):
            latest = self._begun_by(time[block])
            step[block] = np.where(take(self.end, latest, NO_TIME) > time[block], latest, -1)
        return step

    def _begun_by(self, time: Ints) -> Ints:
        return np.searchsorted(self.start, time, side="right").astype(np.int32) - 1

    def of_work(self, work: Work) -> Ints:
        """By launch; with no launch record, by the file's step number, else by device time."""
        launch, start = work.launch, work.start
        step = self.at(launch)
        unlinked = rows_where(launch == NO_TIME)
        if len(unlinked) and len(self):
            # The device lags the host, so a step's unlinked work may run on until its linked work ends.
            linked = rows_where(step >= 0)
            reach = np.maximum(self.end, maxima(step[linked], work.end[linked], len(self), NO_TIME))
            by_time = self._begun_by(start[unlinked])
            if len(linked) or self.source == "period":
                by_time[reach[by_time] <= start[unlinked]] = -1
            stated = find(self.numbers, work.step[unlinked])
            step[unlinked] = np.where(stated >= 0, stated, by_time)
        step[work.early] = -1
        return step


def marked_steps(trace: Trace, marks: RangeRoles) -> Steps:
    """From step markers, else a server's labels, else the step numbers of the work itself. There may be none.

    A step lasts until the next begins: a server samples its tokens after its label has closed.
    """
    marked, labelled = (_outermost(trace, marks, role) for role in (Role.STEP, Role.STEP_LABEL))
    # A profiler that is never told of the steps puts one marker around them all.
    steps = labelled if len(marked) < min(len(labelled), 2) else marked
    if not len(steps):
        return _from_step_numbers(trace.work)
    return replace(steps, end=np.append(steps.start[1:], _NEVER), marked_end=int(steps.end[-1]))


def _outermost(trace: Trace, marks: RangeRoles, role: Role) -> Steps:
    rows = rows_where(marks.role == role)
    rows = rows[~np.isin(trace.ranges.thread[rows], trace.capture_threads)]
    start, end, origin = trace.ranges.start[rows], trace.ranges.end[rows], trace.ranges.origin[rows]
    if not len(rows):
        return Steps("markers", rows, start, end)
    texts = [marks.meanings[meaning].text for meaning in marks.meaning[rows].tolist()]
    stated = np.array([int(text) if text.isdecimal() and len(text) < 10 else -1 for text in texts])
    order = np.lexsort((-end, start))
    # torch_npu marks a step as an op, and again with MSTX once its task queue has caught up.
    same, first = group(stated[order])
    order = order[(origin[order] == origin[order[first]][same]) | (stated[order] < 0)]
    stated, start, end = stated[order], start[order], end[order]
    # A marker that was never closed ends where the next step begins.
    next_start = take(start, find(stated, stated + 1), NO_TIME)
    end = np.where((end == trace.unclosed_end) & (next_start > start), next_start, end)
    # Markers inside another, as when two tools mark the same step, add nothing.
    is_outer = np.append(True, end[1:] > np.maximum.accumulate(end)[:-1])
    numbers = stated[is_outer]
    if numbers.min() < 0 or len(set(numbers.tolist())) < len(numbers):
        numbers = np.arange(len(numbers))
    return Steps("markers", numbers, start[is_outer], end[is_outer])


def _from_step_numbers(work: Work) -> Steps:
    rows = rows_where(work.step >= 0)
    numbers, step = np.unique(work.step[rows], return_inverse=True)
    start = minima(step, work.start[rows], len(numbers), _NEVER)
    end = maxima(step, work.end[rows], len(numbers), NO_TIME)
    order = np.argsort(start, kind="stable")
    return Steps("markers", numbers[order], start[order], end[order])


def steps_from_calls(starts: Ints) -> Steps:
    """Each call of the root module begins a step. With fewer than two calls, the capture is one step."""
    edges = np.concatenate([[NO_TIME + 1], np.sort(starts)[1:], [_NEVER]])
    return steps_between(edges, "root calls" if len(starts) > 1 else "capture")


def steps_between(edges: Ints, source: StepSource) -> Steps:
    return Steps(source, np.arange(len(edges) - 1), edges[:-1], edges[1:])
