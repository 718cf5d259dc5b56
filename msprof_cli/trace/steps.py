"""Dividing a capture into steps, and checking which of those lost work."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from msprof_cli.arrays import Ints, Mask, blocks, counts, find, group, maxima, minima, rows_where, sums, take
from msprof_cli.trace.marks import RangeRoles, Role
from msprof_cli.trace.model import NO_TIME, Kind, Trace, Work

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


_STEADY = 0.02
_FAR = 0.1
_NOTABLE_LOSS = 0.01
# In a file of whole microseconds, a kernel this short can be stamped with no duration.
_SHORT_NS = 3000


@dataclass(frozen=True)
class Completeness:
    """The arrays have an item for each step."""

    lost: Ints
    """How many of its kernels are known, or seem, to be missing."""
    lost_ns: Ints
    """The most that those can have taken."""
    is_incomplete: Mask
    size_class: Ints
    """1 or -1 where a step has far more or fewer kernels than most, and that is no loss."""


def check_steps(trace: Trace, steps: Steps, step: Ints, named_kinds: Ints) -> Completeness:
    """`named_kinds` is the same for steps that no label tells apart."""
    work, count = trace.work, len(steps)
    duration = work.end - work.start
    kernel_step = np.where(work.kind != Kind.COPY, step, -1)
    kernels, time = counts(kernel_step, count), sums(kernel_step, duration, count + 1)[:-1]
    lost = counts(steps.of_work(trace.lost), count) + counts(step[_without_duration(work, duration)], count)

    size_class = np.zeros(count, np.int64)
    for kind in np.unique(named_kinds):
        alike = rows_where((named_kinds == kind) & (kernels > 0))
        size_class[alike], usual = _size_classes(kernels[alike] + lost[alike])
        # A size that comes again is by design, as when every fourth step updates the weights.
        sizes, repeats = np.unique(kernels[alike], return_counts=True)
        short = alike[(size_class[alike] < 0) & np.isin(kernels[alike], sizes[repeats == 1])]
        if len(short):
            is_whole = np.append(np.isin(np.arange(count), alike[size_class[alike] == 0]), False)
            short = short[_have_no_work_of_their_own(work, duration, kernel_step, is_whole, time)[short]]
            lost[short], size_class[short] = usual - kernels[short], 0

    unplaced = (trace.lost.start == NO_TIME) & (trace.lost.launch == NO_TIME) & (trace.lost.step < 0)
    has_work = kernels > 0
    lost_ns = _longest(duration[work.kind == Kind.COMPUTE], lost, has_work.sum())
    is_incomplete = (lost > 0) & (lost_ns > _NOTABLE_LOSS * time)
    if unplaced.any() or trace.unlisted_ns:
        anywhere = _longest(duration, np.array([unplaced.sum()]), 1)[0] + trace.unlisted_ns
        lost_ns += has_work * -(-anywhere // max(has_work.sum(), 1))
    return Completeness(lost, lost_ns, is_incomplete, size_class)


def _without_duration(work: Work, duration: Ints) -> Ints:
    rows = rows_where((duration == 0) & (work.kind == Kind.COMPUTE))
    if not len(rows) or (duration % 1000).any():
        return rows
    name = work.name.codes
    shortest = minima(name[duration > 0], duration[duration > 0], int(name.max()) + 1, -NO_TIME)[name[rows]]
    kept: Ints = rows[(shortest > _SHORT_NS) & (shortest < -NO_TIME)]
    return kept


def _size_classes(kernels: Ints) -> tuple[Ints, int]:
    """Sizes tell something only where at least two steps, and half of all, have one size. In a tie, the larger."""
    sizes, repeats = np.unique(kernels, return_counts=True)
    usual = int(sizes[::-1][repeats[::-1].argmax()]) if len(sizes) else 0
    if (np.abs(kernels - usual) <= _STEADY * usual).sum() < max(len(kernels) / 2, 2):
        return np.zeros(len(kernels), np.int64), usual
    return (kernels > (1 + _FAR) * usual).astype(np.int64) - (kernels < (1 - _FAR) * usual), usual


def _have_no_work_of_their_own(work: Work, duration: Ints, step: Ints, is_whole: Mask, time: Ints) -> Mask:
    """A step that lost records is shorter than the whole ones, and runs nothing that they do not."""
    name = work.name.codes
    is_own = ~np.isin(name, np.unique(name[is_whole[step]]))
    own_ns = sums(step, duration, len(time) + 1, is_own)[:-1]
    found: Mask = (own_ns <= _FAR * time) & (time < np.median(time[is_whole[:-1]]))
    return found


def _longest(durations: Ints, lost: Ints, steps: int) -> Ints:
    """For each count, the time of that many of a step's longest kernels. Nothing says which ones were lost."""
    if not lost.any() or not len(durations):
        return np.zeros(len(lost), np.int64)
    through = np.append(0, np.cumsum(np.sort(durations)[::-1]))
    wanted = lost * max(steps, 1)
    whole, rest = np.divmod(wanted, len(durations))
    longest: Ints = (whole * through[-1] + through[rest]) // max(steps, 1)
    return longest


def overlaps(work: Work) -> tuple[Ints, Ints]:
    """The compute kernels that began before the one ahead of them on their stream had ended, and by how much."""
    start, end, stream, device = work.start, work.end, work.stream, work.device
    # The nodes of a graph run on streams of their own, whatever stream the file states.
    rows = rows_where((work.kind == Kind.COMPUTE) & (stream >= 0) & ~work.graph)
    queue, first = group(device[rows], stream[rows])
    order = np.argsort(start[rows], kind="stable")
    if len(first) > 1:
        order = order[np.argsort(queue[order].astype(np.int16), kind="stable")]
    rows, queue = rows[order], queue[order]
    shared = np.minimum(end[rows[:-1]], end[rows[1:]]) - start[rows[1:]]
    is_overlap = (shared > 0) & (queue[1:] == queue[:-1])
    return rows[1:][is_overlap], shared[is_overlap]
