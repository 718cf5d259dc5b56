"""What each piece of device work waits for on the device. Few captures record that, so it is inferred from the timing.

The work is given in the order in which it was launched. Each function returns pairs of places in that order.
"""

import numpy as np

from msprof_cli.arrays import Ints, Mask, group, rows_where, sums, take
from msprof_cli.trace.model import Kind, Work

# Of the pieces of work that ended last, a few may have been launched later than the one that looks for its cause.
_MOST_LOOKED_AT = 4
_CLOCK_SLACK_NS = 1000  # Times of different streams can be off by this much.

Pairs = tuple[Ints, Ints]
"""What is waited for, and what waits."""


def lanes_of(work: Work) -> Ints:
    """A table may give no stream, and collectives never run in the compute's own order then."""
    is_apart = (work.kind == Kind.COMM) & ((work.stream < 0) | work.graph)
    return group(work.device, np.where(work.graph, -1, work.stream), is_apart)[0]


def in_lane_order(work: Work, lane: Ints) -> Pairs:
    """By their ends, since a kernel can start a little before the one ahead of it is over."""
    order = np.lexsort((work.end, lane))
    follows = lane[order[1:]] == lane[order[:-1]]
    return order[:-1][follows], order[1:][follows]


def forks_and_joins(work: Work, lane: Ints) -> Pairs:
    """Side work waits for the main lane's work before it, and the main lane waits for its result."""
    main = sums(lane, work.duration + 1, int(lane.max()) + 1, work.kind == Kind.COMPUTE).argmax()
    on_main, aside = rows_where(lane == main), rows_where(lane != main)
    launched_before = np.searchsorted(on_main, aside)
    ended_before = np.searchsorted(
        np.maximum.accumulate(work.end[on_main]), work.start[aside] + _CLOCK_SLACK_NS, "right"
    )
    fork = take(on_main, np.minimum(launched_before, ended_before) - 1)

    # Work that the main lane ran beside is needed no sooner than its own lane's next work is launched.
    starts = np.maximum.accumulate(work.start[on_main])
    first_after = np.searchsorted(starts, work.end[aside] - _CLOCK_SLACK_NS)
    following = np.arange(len(lane))
    before, after = in_lane_order(work, lane)
    following[before] = np.maximum(before, after)
    is_overlapped = first_after > launched_before
    needed_from = np.where(is_overlapped, np.searchsorted(on_main, following[aside]), launched_before)
    join = take(np.append(on_main, -1), np.maximum(first_after, needed_from))

    awaited, waiting = np.concatenate([fork, aside]), np.concatenate([aside, join])
    is_pair = (awaited >= 0) & (waiting >= 0)
    return awaited[is_pair], waiting[is_pair]


def last_to_end(work: Work, time: Ints, launched_before: Ints) -> Ints:
    """For each time, the last to end by then of the work before a place in the order of launch, or -1."""
    by_end = np.argsort(work.end, kind="stable")
    place = np.searchsorted(work.end[by_end], time + _CLOCK_SLACK_NS, "right") - 1
    found = np.full(len(time), -1, np.int64)
    for back in range(_MOST_LOOKED_AT):
        candidate = take(by_end, np.maximum(place - back, -1))
        fits: Mask = (found < 0) & (candidate < launched_before)
        found[fits] = candidate[fits]
    return found
