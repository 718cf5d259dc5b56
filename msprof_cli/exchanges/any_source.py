"""Working out who sent what a receive from any source got."""

from collections import Counter, defaultdict, deque
from itertools import islice

import numpy as np

from msprof_cli.exchanges.job import Array, Job, number_rows
from msprof_cli.exchanges.summaries import same_summaries, summaries
from msprof_cli.trace.calls import ANY_SOURCE


def settle_any_sources(job: Job) -> Array:
    """Give each such receive its peer. Returns the rows where more than one sender would fit."""
    ambiguous = np.zeros(len(job), bool)
    if not (job["peer"] == ANY_SOURCE).any():
        return ambiguous
    rows = np.flatnonzero(job.is_op("send", "recv"))
    sends = job.is_op("send")[rows]
    receivers = np.where(sends, job["peer"][rows], job["rank"][rows])
    boxes = number_rows(job.scope[rows], job["group"][rows], job["tag"][rows], receivers)
    mail: dict[int, tuple[list[int], list[int]]] = {box: ([], []) for box in boxes[job["peer"][rows] == ANY_SOURCE]}
    for row, box, is_send in zip(rows.tolist(), boxes.tolist(), sends.tolist(), strict=True):
        if box in mail:
            mail[box][0 if is_send else 1].append(row)
    peers = job["peer"].copy()
    for sent, receives in mail.values():
        for row, senders in _deliver(job, sent, receives).items():
            peers[row], ambiguous[row] = senders[0], len(senders) > 1
    job["peer"] = peers
    return ambiguous


def _deliver(job: Job, sent: list[int], receives: list[int]) -> dict[int, list[int]]:
    """Replay one rank's receives. Only the oldest message of each sender can be the next."""
    queues: dict[int, deque[int]] = defaultdict(deque)
    by_maximum: dict[float, dict[int, None]] = defaultdict(dict)
    for row in sent:
        queues[job["rank"][row]].append(row)
        by_maximum[job["sent_max"][row]][job["rank"][row]] = None
    spare = Counter(job["rank"][sent].tolist()) - Counter(job["peer"][receives].tolist())
    settled = {}
    for row in receives:
        sender = job["peer"][row]
        if sender == ANY_SOURCE:
            likely = (rank for rank in by_maximum.get(job["received_max"][row], ()) if queues[rank])
            fitting = list(islice((rank for rank in likely if _fits(job, queues[rank][0], row)), 16))
            senders = [rank for rank in fitting if rank in spare] or fitting or list(islice(spare, 2))
            if not senders:
                continue
            settled[row], sender = senders, senders[0]
            spare[sender] -= 1
            if spare[sender] <= 0:
                del spare[sender]
        if queues[sender]:
            queues[sender].popleft()
    return settled


def _fits(job: Job, send: int, receive: int) -> bool:
    alike = all(job[column][send] == job[column][receive] for column in ("shape", "dtype"))
    return alike and bool(same_summaries(summaries(job, "sent", [send]), summaries(job, "received", [receive]))[0])
