"""How long a collective waited for its peers, and for which, from HCCL's sub-tasks.

This needs no other rank's capture, so it sees a late rank that was not profiled.
"""

from enum import IntEnum

import numpy as np
import pandas as pd

from msprof_cli.arrays import Arrays, Ints, group, rows_where, sums, take
from msprof_cli.trace.calls import MOST_RANKS
from msprof_cli.trace.model import PeerWaits
from msprof_cli.trace.timeline import Busy

# A shorter wait is a handshake.
_LEAST_WAIT_NS = 50_000
# An RDMASend only queues its data, so the wait after it holds the transfer. That is given this many bytes in a
# nanosecond, a fifth of what the links do.
_SLOW_RDMA = 5
_SAME_TIME_NS = 50_000


class SubTaskKind(IntEnum):
    OTHER = 0
    WAIT = 1
    COPY = 2
    RDMA = 3


TASK_NAMES = {
    "Notify_Wait": SubTaskKind.WAIT,
    "Memcpy": SubTaskKind.COPY,
    "Reduce_Inline": SubTaskKind.COPY,
    "RDMASend": SubTaskKind.RDMA,
}
TASK_NAMES |= {"Notify Wait": SubTaskKind.WAIT, "Reduce Inline": SubTaskKind.COPY, "Reduce_TBE": SubTaskKind.COPY}


def peer_waits(start: Ints, end: Ints, tasks: Arrays) -> tuple[Ints, PeerWaits]:
    """For calls with these times: how long each waited while no data moved, and for whom.

    `tasks` has call (a position among the calls), start, end, task, plane, size, own, and peer (-1 for none).
    """
    is_remote = (tasks["peer"] != tasks["own"]) & (tasks["peer"] >= 0) & (tasks["peer"] < MOST_RANKS)
    is_long = is_remote & (tasks["task"] == SubTaskKind.WAIT) & (tasks["end"] - tasks["start"] >= _LEAST_WAIT_NS)
    is_sound = (tasks["call"] >= 0) & (tasks["task"] != SubTaskKind.OTHER) & (tasks["start"] > 0) & (tasks["end"] > 0)
    rows = rows_where(is_sound & np.isin(tasks["call"], tasks["call"][is_long]))
    if not len(rows):
        return np.zeros(len(start), np.int64), PeerWaits()
    rows = rows[np.lexsort([tasks[name][rows] for name in ("start", "plane", "call")])]
    tasks = {name: column[rows] for name, column in (tasks | {"peer": np.where(is_remote, tasks["peer"], -1)}).items()}
    call, task, peer = (tasks[name] for name in ("call", "task", "peer"))
    length = (end - start).clip(0, 2**40)
    # The calls are laid end to end, so that one union of intervals serves them all.
    offset = np.cumsum(length) - length
    begins, ends = ((tasks[edge] - start[call]).clip(0, length[call]) + offset[call] for edge in ("start", "end"))

    is_wait = task == SubTaskKind.WAIT
    stretch = group(call, tasks["plane"], np.cumsum(is_wait) - is_wait)[0]
    sent = sums(stretch, tasks["size"].clip(0, 2**40), len(stretch), task == SubTaskKind.RDMA)[stretch]
    begins = np.where(is_wait, begins + sent // _SLOW_RDMA, begins)
    is_waiting = is_wait & (peer >= 0) & (ends - begins >= _LEAST_WAIT_NS)
    is_moving = ~is_wait & (ends >= begins)

    def covered(rows: Ints) -> Ints:
        return Busy(begins, ends, rows[np.argsort(begins[rows], kind="stable")]).between(offset, offset + length)

    waited = covered(rows_where(is_waiting | is_moving)) - covered(rows_where(is_moving))
    remote = pd.DataFrame(tasks).assign(begins=begins, ns=(ends - begins) * is_waiting)[
        (peer >= 0) & (waited[call] > 0)
    ]
    awaited = _awaited(remote) if len(remote) else pd.DataFrame(columns=["awaited_ns"], dtype=np.int64)
    calls = awaited.index.to_numpy(np.int64)
    awaited["awaited_ns"] = np.minimum(awaited["awaited_ns"], waited[calls])
    return waited, PeerWaits(
        start=start[calls], end=end[calls], **{str(name): awaited[name].to_numpy() for name in awaited}
    )


def _awaited(tasks: pd.DataFrame) -> pd.DataFrame:
    """By call, from its tasks that have a peer."""
    first_data = tasks["begins"].where(tasks["task"] != SubTaskKind.WAIT).groupby(tasks["call"]).transform("min")
    is_greeting = (tasks["task"] == SubTaskKind.WAIT) & ~(tasks["begins"] > first_data)
    figures = {
        "greeting_ns": tasks["ns"] * is_greeting,
        "greeted": is_greeting,
        "is_far": tasks["task"] == SubTaskKind.RDMA,
    }
    sums = dict.fromkeys(("ns", "greeting_ns"), "sum") | dict.fromkeys(("own", "greeted", "is_far"), "max")
    peers = (
        tasks.assign(**figures).groupby(["call", "peer"], as_index=False).agg(sums).sort_values("ns", ascending=False)
    )
    is_longest = ~peers["call"].duplicated()
    longest = peers[is_longest].set_index("call")
    greeted = peers.groupby("call")["greeted"].sum().loc[longest.index]
    # A peer on another server answers only once its own server has met.
    is_greeting = (2 * longest["greeting_ns"] > longest["ns"]) & (~longest["is_far"] | (greeted == 1))
    columns = {"own_index": longest["own"], "awaited": longest["peer"], "awaited_ns": longest["ns"]}
    others = peers[~is_longest].groupby("call")["ns"].max().reindex(longest.index, fill_value=0)
    return pd.DataFrame(columns | {"others_ns": others, "awaited_at_once": greeted * is_greeting})


def nearest_calls(start: Ints, end: Ints, wanted_start: Ints, wanted_end: Ints) -> Ints:
    """For each wanted call, the one with about its times, or -1. The exports round those in different ways."""
    middle = start + (end - start) // 2
    order = np.argsort(middle, kind="stable")
    place = np.searchsorted(middle[order], wanted_start + (wanted_end - wanted_start) // 2)
    choices = np.stack([take(order, place - 1), take(order, place.clip(max=len(order) - 1))])
    starts, ends = (np.stack([take(own, choice, -(2**60)) for choice in choices]) for own in (start, end))
    apart = np.maximum(np.abs(starts - wanted_start), np.abs(ends - wanted_end))
    return np.where(apart.min(axis=0) < _SAME_TIME_NS, np.choose(apart.argmin(axis=0), choices), -1)


def waited_by_transit(duration: Ints, transit: Ints) -> Ints:
    """Copies within the device are no part of the profiler's transit, so only a call well over that has waited."""
    return np.where((transit > 0) & (duration > 2 * (transit + _LEAST_WAIT_NS)), duration - transit, 0)
