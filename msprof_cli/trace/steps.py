"""Dividing a capture into steps."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from msprof_cli.trace.arrays import blocks, find, maxima, minima, rows_where, take
from msprof_cli.trace.marks import RangeRoles, Role
from msprof_cli.trace.model import NO_TIME, Ints, Trace
from msprof_cli.trace.nesting import Nest

Source = Literal["markers", "root calls", "capture"]
_NEVER = 2**62


@dataclass(frozen=True)
class Steps:
    """Spans of host time, in order. A step is known by its place here; `numbers` are the capture's own."""

    source: Source
    numbers: Ints
    start: Ints
    end: Ints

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

    def of_work(self, work: pd.DataFrame) -> Ints:
        """By launch; with no launch record, by the file's step number, else by device time."""
        launch, start = work["launch"].to_numpy(), work["start"].to_numpy()
        # A replayed kernel's `launch` may be that of the capture of its graph, long before.
        asked = np.where(work["graph"].to_numpy(), work["issued"].to_numpy(), launch) if work["graph"].any() else launch
        step = self.at(asked)
        unlinked = rows_where(asked == NO_TIME)
        if len(unlinked) and len(self):
            # The device lags the host, so a step's unlinked work may run on until its linked work ends.
            linked = rows_where(step >= 0)
            reach = np.maximum(self.end, maxima(step[linked], work["end"].to_numpy()[linked], len(self), NO_TIME))
            by_time = self._begun_by(start[unlinked])
            if len(linked):
                by_time[reach[by_time] <= start[unlinked]] = -1
            stated = find(self.numbers, work["step"].to_numpy()[unlinked])
            step[unlinked] = np.where(stated >= 0, stated, by_time)
        step[work["early"].to_numpy()] = -1
        return step


def marked_steps(trace: Trace, marks: RangeRoles) -> Steps:
    """From step markers or, failing those, from the step numbers of the work itself. There may be none."""
    nest = Nest(trace.ranges, marks.role == Role.STEP)
    if not len(nest):
        return _from_step_numbers(trace.work)
    texts = [marks.meanings[meaning].text for meaning in marks.meaning[nest.rows].tolist()]
    stated = np.array([int(text) if text.isdecimal() and len(text) < 10 else -1 for text in texts])
    # A marker that was never closed ends where the next step begins.
    next_start = take(nest.start, find(stated, stated + 1), NO_TIME)
    end = np.where((nest.end == trace.unclosed_end) & (next_start > nest.start), next_start, nest.end)
    order = np.lexsort((-end, nest.start))
    # Markers inside another, as when two tools mark the same step, add nothing.
    order = order[np.append(True, end[order][1:] > np.maximum.accumulate(end[order])[:-1])]
    numbers = stated[order]
    if numbers.min() < 0 or len(set(numbers.tolist())) < len(numbers):
        numbers = np.arange(len(order))
    return Steps("markers", numbers, nest.start[order], end[order])


def _from_step_numbers(work: pd.DataFrame) -> Steps:
    rows = rows_where(work["step"].to_numpy() >= 0)
    numbers, step = np.unique(work["step"].to_numpy()[rows], return_inverse=True)
    start = minima(step, work["start"].to_numpy()[rows], len(numbers), _NEVER)
    end = maxima(step, work["end"].to_numpy()[rows], len(numbers), NO_TIME)
    order = np.argsort(start, kind="stable")
    return Steps("markers", numbers[order], start[order], end[order])


def steps_from_calls(starts: Ints) -> Steps:
    """Each call of the root module begins a step. With fewer than two calls, the capture is one step."""
    edges = np.concatenate([[NO_TIME + 1], np.sort(starts)[1:], [_NEVER]])
    return Steps("root calls" if len(starts) > 1 else "capture", np.arange(len(edges) - 1), edges[:-1], edges[1:])
