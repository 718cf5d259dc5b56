"""Dividing a capture into steps, and checking which of those lost work."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from msprof_cli.arrays import Ints, Mask, blocks, counts, find, group, maxima, minima, rows_where, sums, take
from msprof_cli.trace.marks import BEFORE_VERIFYING, RangeRoles, Role
from msprof_cli.trace.model import NEVER, NO_TIME, Intervals, Kind, Trace, Work

StepSource = Literal["markers", "root calls", "period", "capture"]
_MOST_DIGITS = 9  # A longer number in a marker is no count of steps, and may not fit in an integer column.
_SAME_SIZE_SHARE = 0.02  # Steps that do the same work still differ by a few kernels, as when one logs its loss.
_OTHER_SIZE_SHARE = 0.1  # A count of kernels this far from the usual one is more than such jitter.
_UNIQUE_WORK_SHARE = 0.1  # A short step with more of its time in kernels that whole steps never run does other work.
_NOTABLE_LOSS_SHARE = 0.01  # A smaller loss is within the noise of a step's time, so the step still counts as whole.
_SHORT_KERNEL_NS = 3000  # In a file of whole microseconds, a kernel this short can be stamped with no duration.
_NS_PER_US = 1000


@dataclass(frozen=True)
class Steps:
    """Spans of host time, in order. A step is known by its place here; `numbers` are the capture's own."""

    source: StepSource
    numbers: Ints
    start: Ints
    end: Ints
    marked_end: int = NEVER
    """Where the last marker closed."""
    marks: Intervals | None = None
    """Where each step's own marker opened and closed, if the host marked it. An unclosed one ends at `NO_TIME`."""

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
        """Work is in the step of its launch, else in the step that the file states, else where it ran."""
        step = self.at(work.launch)
        unlinked = rows_where(work.launch == NO_TIME)
        if len(unlinked) and len(self):
            # The device lags the host, so a step's unlinked work may run on until its linked work ends.
            linked = rows_where(step >= 0)
            reach = np.maximum(self.end, maxima(step[linked], work.end[linked], len(self), NO_TIME))
            by_time = self._begun_by(work.start[unlinked])
            if len(linked) or self.source == "period":
                by_time[reach[by_time] <= work.start[unlinked]] = -1
            stated = find(self.numbers, work.step[unlinked])
            step[unlinked] = np.where(stated >= 0, stated, by_time)
        step[work.early] = -1
        return step


def marked_steps(trace: Trace, marks: RangeRoles) -> Steps:
    """From step markers, else a server's labels, else the step numbers of the work itself. There may be none.

    A step lasts until the next begins: a server samples its tokens after its label has closed.
    """
    steps = _outermost(trace, marks, Role.STEP)
    if len(steps) <= 1:  # A profiler that is never told of the steps puts one marker around them all.
        steps = max(steps, _as_rounds(_outermost(trace, marks, Role.STEP_LABEL), trace, marks), key=len)
    if not len(steps):
        return _from_step_numbers(trace.work)
    own_marks = Intervals(start=steps.start, end=np.where(steps.end == trace.unclosed_end, NO_TIME, steps.end))
    return replace(steps, end=np.append(steps.start[1:], NEVER), marked_end=int(steps.end[-1]), marks=own_marks)


def _outermost(trace: Trace, marks: RangeRoles, role: Role) -> Steps:
    rows = rows_where(marks.role == role)
    rows = rows[~np.isin(trace.ranges.thread[rows], trace.capture_threads)]
    start, end, origin = trace.ranges.start[rows], trace.ranges.end[rows], trace.ranges.origin[rows]
    if not len(rows):
        return Steps("markers", rows, start, end)
    texts = [marks.meanings[meaning].text for meaning in marks.meaning[rows].tolist()]
    stated = np.array([int(text) if text.isdecimal() and len(text) <= _MOST_DIGITS else -1 for text in texts])
    order = np.lexsort((-end, start))
    # torch_npu marks a step as an op, and again with MSTX once its task queue has caught up.
    same_number, first = group(stated[order])
    first_origin = origin[order[first]][same_number]
    order = order[(origin[order] == first_origin) | (stated[order] < 0)]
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


def _as_rounds(steps: Steps, trace: Trace, marks: RangeRoles) -> Steps:
    """In speculative decoding a step runs from its draft, through its labelled verification, to its extension."""
    rows = rows_where(marks.role == Role.DRAFT)
    if not len(rows) or not len(steps):
        return steps
    start, end = trace.ranges.start[rows], trace.ranges.end[rows]
    # A draft model's own passes can be labelled as steps too.
    order = np.argsort(start, kind="stable")
    draft_end = take(
        np.maximum.accumulate(end[order]), np.searchsorted(start[order], steps.start, "right") - 1, NO_TIME
    )
    opening, closing = steps.start[draft_end <= steps.start], steps.end[draft_end <= steps.start]
    leads = np.array([meaning.text == BEFORE_VERIFYING for meaning in marks.meanings])[marks.meaning[rows]]
    following = np.searchsorted(opening, start)
    is_between = start >= take(closing, following - 1, NO_TIME)
    leading, trailing = leads & is_between & (following < len(opening)), ~leads & (following > 0)
    np.minimum.at(opening, following[leading], start[leading])
    np.maximum.at(closing, following[trailing] - 1, end[trailing])
    return Steps("markers", np.arange(len(opening)), opening, closing)


def _from_step_numbers(work: Work) -> Steps:
    rows = rows_where(work.step >= 0)
    numbers, step = np.unique(work.step[rows], return_inverse=True)
    start = minima(step, work.start[rows], len(numbers), NEVER)
    end = maxima(step, work.end[rows], len(numbers), NO_TIME)
    order = np.argsort(start, kind="stable")
    return Steps("markers", numbers[order], start[order], end[order])


def steps_from_calls(starts: Ints) -> Steps:
    """Each call of the root module begins a step. With fewer than two calls, the capture is one step."""
    edges = np.concatenate([[NO_TIME + 1], np.sort(starts)[1:], [NEVER]])
    return steps_between(edges, "root calls" if len(starts) > 1 else "capture")


def steps_to_updates(starts: Ints, backward_launches: Ints, update_launches: Ints) -> Steps:
    """From the sorted starts of the root module's calls. One that runs backward but no update is only a microbatch."""
    has_backward, has_update = (
        counts(np.searchsorted(starts, launches, "right") - 1, len(starts)) > 0
        for launches in (backward_launches, update_launches)
    )
    is_microbatch = has_backward & ~has_update
    if not has_update.any() or not is_microbatch.any():
        return steps_from_calls(starts)
    first_calls = rows_where(np.append(True, ~is_microbatch[:-1]))
    # What follows an update, such as the next batch's upload, is the next step's.
    last_update = maxima(np.searchsorted(starts, update_launches, "right"), update_launches, len(starts) + 1, NO_TIME)
    cuts = np.where(has_update[first_calls[1:] - 1], last_update[first_calls[1:]] + 1, starts[first_calls[1:]])
    edges = np.concatenate([[NO_TIME + 1], cuts, [NEVER]])
    # The capture may begin and end in the middle of a step.
    sizes = np.diff(first_calls, append=len(starts))
    if is_microbatch[-1]:
        edges, sizes = edges[:-1], sizes[:-1]
    if len(sizes) > 1 and sizes[0] < sizes[1]:
        edges = edges[1:]
    return steps_between(edges, "root calls")


def steps_between(edges: Ints, source: StepSource) -> Steps:
    return Steps(source, np.arange(len(edges) - 1), edges[:-1], edges[1:])


@dataclass(frozen=True)
class Completeness:
    """The arrays have an item for each step."""

    lost: Ints
    """How many of its kernels are known, or seem, to be missing."""
    lost_ns: Ints
    """The most that those can have taken."""
    is_incomplete: Mask
    size_class: Ints
    """It is 1 or -1 where a step has far more or fewer kernels than most and that is no loss, and else 0."""


def check_steps(trace: Trace, steps: Steps, step: Ints, named_kinds: Ints) -> Completeness:
    """Find the steps that lost work. `named_kinds` is the same for steps that no label tells apart."""
    work, count = trace.work, len(steps)
    kernel_step = np.where(work.kind != Kind.COPY, step, -1)
    kernels, kernel_ns = counts(kernel_step, count), sums(kernel_step, work.duration, count + 1)[:-1]
    lost = counts(steps.of_work(trace.lost), count) + counts(step[_without_duration(work)], count)

    size_class = np.zeros(count, np.int64)
    for kind in np.unique(named_kinds):
        is_alike = (named_kinds == kind) & (kernels > 0)
        size_class[is_alike], usual = _size_classes(kernels[is_alike] + lost[is_alike])
        # A size that comes again is by design, as when every fourth step updates the weights.
        _, size, repeats = np.unique(kernels[is_alike], return_inverse=True, return_counts=True)
        short = rows_where(is_alike)[(size_class[is_alike] < 0) & (repeats[size] == 1)]
        if len(short):
            short = short[_look_cut_short(work, kernel_step, is_alike & (size_class == 0), kernel_ns)[short]]
            lost[short], size_class[short] = usual - kernels[short], 0

    has_work = kernels > 0
    busy_steps = max(int(has_work.sum()), 1)
    lost_ns = _time_of_longest(work.duration[work.kind == Kind.COMPUTE], lost, busy_steps)
    is_incomplete = (lost > 0) & (lost_ns > _NOTABLE_LOSS_SHARE * kernel_ns)
    # A loss that belongs to no known step is spread over them all, rounded up.
    is_unplaced = (trace.lost.start == NO_TIME) & (trace.lost.launch == NO_TIME) & (trace.lost.step < 0)
    unplaced_ns = _time_of_longest(work.duration, np.array([is_unplaced.sum()]), 1)[0] + trace.unlisted_ns
    lost_ns[has_work] += (unplaced_ns + busy_steps - 1) // busy_steps
    return Completeness(lost, lost_ns, is_incomplete, size_class)


def _without_duration(work: Work) -> Ints:
    """The kernels that took no time, except those whose time may just have been rounded away."""
    duration, name = work.duration, work.name.codes
    rows = rows_where((duration == 0) & (work.kind == Kind.COMPUTE))
    if not len(rows) or (duration % _NS_PER_US).any():
        return rows
    shortest = minima(name[duration > 0], duration[duration > 0], int(name.max()) + 1, NEVER)[name[rows]]
    return rows[(shortest > _SHORT_KERNEL_NS) & (shortest < NEVER)]


def _size_classes(kernels: Ints) -> tuple[Ints, int]:
    """Each step's size class, and the commonest count of kernels, or in a tie the larger."""
    sizes, repeats = np.unique(kernels, return_counts=True)
    usual = int(sizes[repeats == repeats.max()][-1]) if len(sizes) else 0
    classes = np.zeros(len(kernels), np.int64)
    # Sizes tell something only where several steps have the usual size, and no fewer than have another.
    is_usual = np.abs(kernels - usual) <= _SAME_SIZE_SHARE * usual
    if is_usual.sum() > 1 and is_usual.sum() >= (~is_usual).sum():
        classes[kernels > (1 + _OTHER_SIZE_SHARE) * usual] = 1
        classes[kernels < (1 - _OTHER_SIZE_SHARE) * usual] = -1
    return classes, usual


def _look_cut_short(work: Work, step: Ints, is_whole: Mask, kernel_ns: Ints) -> Mask:
    """A step that lost records is shorter than the whole ones, and runs next to nothing that they do not."""
    name = work.name.codes
    is_unique = ~np.isin(name, np.unique(name[take(is_whole, step, False)]))
    unique_ns = sums(step, work.duration, len(kernel_ns) + 1, is_unique)[:-1]
    is_shorter: Mask = kernel_ns < np.median(kernel_ns[is_whole])
    return is_shorter & (unique_ns <= _UNIQUE_WORK_SHARE * kernel_ns)


def _time_of_longest(durations: Ints, lost: Ints, steps: int) -> Ints:
    """For each count, the time of that many of a step's longest kernels. Nothing says which ones were lost."""
    if not lost.any() or not len(durations):
        return np.zeros(len(lost), np.int64)
    running_ns = np.append(0, np.cumsum(np.sort(durations)[::-1]))
    rounds, rest = np.divmod(lost * steps, len(durations))
    longest_ns: Ints = (rounds * running_ns[-1] + running_ns[rest]) // steps
    return longest_ns


def overlaps(work: Work) -> tuple[Ints, Ints]:
    """The compute kernels that began before the one ahead of them on their stream had ended, and by how much."""
    # The nodes of a graph run on streams of their own, whatever stream the file states.
    rows = rows_where((work.kind == Kind.COMPUTE) & (work.stream >= 0) & ~work.graph)
    queue, first = group(work.device[rows], work.stream[rows])
    order = np.argsort(work.start[rows], kind="stable")
    if len(first) > 1:
        order = order[np.argsort(queue[order].astype(np.int16), kind="stable")]
    rows, queue = rows[order], queue[order]
    shared_ns = np.minimum(work.end[rows[:-1]], work.end[rows[1:]]) - work.start[rows[1:]]
    is_overlap = (shared_ns > 0) & (queue[1:] == queue[:-1])
    return rows[1:][is_overlap], shared_ns[is_overlap]
