"""Cross-checking what a capture says about itself: which steps lost work, and how much time that could hide."""

from dataclasses import dataclass

import numpy as np

from msprof_cli.arrays import Ints, Mask, counts, group, minima, rows_where, sums
from msprof_cli.trace.model import NO_TIME, Kind, Trace, Work
from msprof_cli.trace.steps import Steps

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
