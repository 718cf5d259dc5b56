"""How long a collective waited for its peers, and for which, from HCCL's sub-tasks.

This needs no other rank's capture, so it sees a late rank that was not profiled.
"""

from enum import IntEnum

import numpy as np
import pandas as pd

from msprof_cli.trace.arrays import group, rows_where, sums
from msprof_cli.trace.model import PEER_WAIT_COLUMNS, Ints, table
from msprof_cli.trace.timeline import Busy

# A shorter wait is a handshake.
_LEAST_WAIT_NS = 50_000
# An RDMASend only queues its data, so the wait after it holds the transfer. That is given this many bytes in a
# nanosecond, a fifth of what the links do.
_SLOW_RDMA = 5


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


def peer_waits(start: Ints, end: Ints, tasks: pd.DataFrame) -> tuple[Ints, pd.DataFrame]:
    """For calls with these times: how long each waited while no data moved, and its waits by peer.

    `tasks` has call (a position among the calls), start, end, task, plane, size, and peer (-1 for none or itself).
    """
    is_sound = (tasks["call"] >= 0) & (tasks["task"] != SubTaskKind.OTHER) & (tasks["start"] > 0) & (tasks["end"] > 0)
    tasks = tasks[is_sound]
    tasks = tasks.iloc[np.lexsort((tasks["start"], tasks["plane"], tasks["call"]))]
    call, task, peer = (tasks[name].to_numpy() for name in ("call", "task", "peer"))
    length = (end - start).clip(0, 2**40)
    # The calls are laid end to end, so that one union of intervals serves them all.
    offset = np.cumsum(length) - length
    begins, ends = (
        (tasks[edge].to_numpy() - start[call]).clip(0, length[call]) + offset[call] for edge in ("start", "end")
    )

    is_wait = task == SubTaskKind.WAIT
    stretch = group(call, tasks["plane"].to_numpy(), np.cumsum(is_wait) - is_wait)[0]
    sent = sums(stretch, tasks["size"].to_numpy().clip(0, 2**40), len(stretch), task == SubTaskKind.RDMA)[stretch]
    begins = np.where(is_wait, begins + sent // _SLOW_RDMA, begins)
    is_waiting = is_wait & (peer >= 0) & (ends - begins >= _LEAST_WAIT_NS)
    is_moving = ~is_wait & (ends >= begins)

    def covered(rows: Ints) -> Ints:
        return Busy(begins, ends, rows[np.argsort(begins[rows], kind="stable")]).between(offset, offset + length)

    waited = covered(rows_where(is_waiting | is_moving)) - covered(rows_where(is_moving))
    rows = rows_where(is_waiting & (waited[call] > 0))
    pair, first = group(call[rows], peer[rows])
    of_call = call[rows[first]]
    ns = np.minimum(sums(pair, ends[rows] - begins[rows], len(first)), waited[of_call])
    return waited, table(PEER_WAIT_COLUMNS, start=start[of_call], end=end[of_call], peer=peer[rows[first]], wait_ns=ns)
