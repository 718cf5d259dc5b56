"""How long a collective waited for its peers, and for which, from HCCL's sub-tasks.

This needs no other rank's capture, so it sees a late rank that was not profiled.
"""

from enum import IntEnum

import numpy as np

from msprof_cli.arrays import Ints, Mask, group, maxima, minima, rows_where, sums, take
from msprof_cli.columns import Names, id_column, number_column
from msprof_cli.trace.calls import MOST_RANKS
from msprof_cli.trace.model import NEVER, Intervals, PeerWaits
from msprof_cli.trace.timeline import Busy

_LEAST_WAIT_NS = 50_000  # A shorter wait is a handshake.
# An RDMASend only queues its data, so the wait after it holds the transfer. The transfer is allowed for at this speed,
# which is a fifth of what the links do.
_SLOW_RDMA_BYTES_PER_NS = 5
_SAME_TIME_NS = 50_000  # The exports round the times of one call in different ways, but by less than this.
_LARGEST = 2**40  # No real call has more nanoseconds or bytes, and sums of these fit in 64 bits.
_FAR_AWAY_NS = -(2**60)  # No real time is near it, and the distance to it fits in 64 bits.


class SubTaskKind(IntEnum):
    OTHER = 0
    WAIT = 1
    COPY = 2
    RDMA = 3


_KIND_OF_NAME = {
    **dict.fromkeys(("Notify_Wait", "Notify Wait"), SubTaskKind.WAIT),
    **dict.fromkeys(("Memcpy", "Reduce_Inline", "Reduce Inline", "Reduce_TBE"), SubTaskKind.COPY),
    "RDMASend": SubTaskKind.RDMA,
}


class SubTasks(Intervals):
    """The steps in which HCCL carries out its calls. Ranks are indexes into the call's group."""

    call: Ints = id_column()  # A position among the calls.
    kind: Ints = number_column(np.int8, SubTaskKind.OTHER)
    plane: Ints = id_column()
    size: Ints = id_column()
    own_index: Ints = id_column()
    peer: Ints = id_column()


def sub_task_kinds(names: Names) -> Ints:
    kinds = [_KIND_OF_NAME.get(name, SubTaskKind.OTHER) for name in names.texts]
    return take(np.array(kinds, np.int8), names.codes, SubTaskKind.OTHER)


def _have_peers(tasks: SubTasks) -> Mask:
    has_peer: Mask = (tasks.peer != tasks.own_index) & (tasks.peer >= 0) & (tasks.peer < MOST_RANKS)
    return has_peer


def peer_waits(calls: Intervals, tasks: SubTasks) -> tuple[Ints, PeerWaits]:
    """How long each call waited while no data moved, and for whom."""
    is_long_wait = _have_peers(tasks) & (tasks.kind == SubTaskKind.WAIT) & (tasks.end - tasks.start >= _LEAST_WAIT_NS)
    is_sound = (tasks.call >= 0) & (tasks.kind != SubTaskKind.OTHER) & (tasks.start > 0) & (tasks.end > 0)
    rows = rows_where(is_sound & np.isin(tasks.call, tasks.call[is_long_wait]))
    if not len(rows):
        return np.zeros(len(calls), np.int64), PeerWaits()
    tasks = tasks[rows[np.lexsort((tasks.start[rows], tasks.plane[rows], tasks.call[rows]))]]

    # The calls are laid end to end, so that one union of intervals serves them all.
    call, length = tasks.call, (calls.end - calls.start).clip(0, _LARGEST)
    offset = np.cumsum(length) - length
    start = (tasks.start - calls.start[call]).clip(0, length[call]) + offset[call]
    end = (tasks.end - calls.start[call]).clip(0, length[call]) + offset[call]

    is_wait, has_peer = tasks.kind == SubTaskKind.WAIT, _have_peers(tasks)
    stretch, _ = group(call, tasks.plane, np.cumsum(is_wait) - is_wait)  # Each wait ends a stretch of its plane.
    size = tasks.size.astype(np.int64).clip(0, _LARGEST)  # NumPy 2.0 refuses a bound that the type cannot hold.
    sent = sums(stretch, size, len(stretch), tasks.kind == SubTaskKind.RDMA)[stretch]
    start = np.where(is_wait, start + sent // _SLOW_RDMA_BYTES_PER_NS, start)
    is_waiting = is_wait & has_peer & (end - start >= _LEAST_WAIT_NS)
    is_moving = ~is_wait & (end >= start)

    def time_covered_by(chosen: Mask) -> Ints:
        in_order = rows_where(chosen)[np.argsort(start[chosen], kind="stable")]
        return Busy(start, end, in_order).between(offset, offset + length)

    waited = time_covered_by(is_waiting | is_moving) - time_covered_by(is_moving)
    with_peers = tasks.replace(start=start, end=np.where(is_waiting, end, start))[has_peer & (waited[call] > 0)]
    return waited, _waits_by_peer(calls, waited, with_peers)


def _waits_by_peer(calls: Intervals, waited: Ints, tasks: SubTasks) -> PeerWaits:
    """Each of these tasks has a peer, and lasts for as long as it waited."""
    is_wait, wait_ns = tasks.kind == SubTaskKind.WAIT, tasks.end - tasks.start
    first_data = minima(tasks.call[~is_wait], tasks.start[~is_wait], len(calls), NEVER)
    is_greeting = is_wait & (tasks.start <= first_data[tasks.call])

    # A pair is one peer in one call.
    keys, pair = np.unique(tasks.call.astype(np.int64) * MOST_RANKS + tasks.peer, return_inverse=True)
    call, peer = np.divmod(keys, MOST_RANKS)
    pair_ns, greeting_ns = sums(pair, wait_ns, len(keys)), sums(pair, wait_ns, len(keys), is_greeting)
    is_far = sums(pair, tasks.kind == SubTaskKind.RDMA, len(keys)) > 0
    greeted_peers = sums(call, sums(pair, is_greeting, len(keys)) > 0, len(calls))[call]
    # A peer on another server answers only once its whole server has met.
    waited_to_greet = (2 * greeting_ns > pair_ns) & (~is_far | (greeted_peers == 1))

    longest_first = len(keys) - 1 - np.argsort(pair_ns[::-1])[::-1]
    _, first_of_call = group(call[longest_first])
    longest, others = longest_first[first_of_call], np.delete(longest_first, first_of_call)
    waiting = call[longest]
    return PeerWaits(
        start=calls.start[waiting],
        end=calls.end[waiting],
        own_index=maxima(pair, tasks.own_index, len(keys), -NEVER)[longest],
        awaited=peer[longest],
        awaited_ns=np.minimum(pair_ns[longest], waited[waiting]),
        others_ns=maxima(call[others], pair_ns[others], len(calls), 0)[waiting],
        awaited_at_once=np.where(waited_to_greet, greeted_peers, 0)[longest],
    )


def nearest_calls(start: Ints, end: Ints, wanted_start: Ints, wanted_end: Ints) -> Ints:
    """For each wanted call, the call with about its times, or -1."""
    middle = start + (end - start) // 2
    order = np.argsort(middle, kind="stable")
    place = np.searchsorted(middle[order], wanted_start + (wanted_end - wanted_start) // 2)
    before, after = take(order, place - 1), take(order, place.clip(max=len(order) - 1))

    def distance(call: Ints) -> Ints:
        starts_apart = np.abs(take(start, call, _FAR_AWAY_NS) - wanted_start)
        return np.asarray(np.maximum(starts_apart, np.abs(take(end, call, _FAR_AWAY_NS) - wanted_end)))

    nearest = np.where(distance(before) <= distance(after), before, after)
    return np.where(distance(nearest) < _SAME_TIME_NS, nearest, -1)


def waited_by_transit(duration: Ints, transit: Ints) -> Ints:
    """Copies within the device are no part of the profiler's transit, so only a call of twice that has waited."""
    return np.where((transit > 0) & (duration > 2 * (transit + _LEAST_WAIT_NS)), duration - transit, 0)
