"""Corrections to Flight Recorder logs that take all ranks' logs to make."""

import numpy as np

from msprof_cli.exchanges.job import Array, Job
from msprof_cli.readers.flight.dump import FLIGHT_RECORDER
from msprof_cli.readers.flight.entries import HCCL_BATCH
from msprof_cli.readers.legacy import arrays
from msprof_cli.trace.calls import NONE, State


def is_hccl(job: Job) -> bool:
    return job.family == FLIGHT_RECORDER and any(dump.backend == "hccl" for dump in job.dumps.values())


def blind_messages(job: Job) -> Array:
    """HCCL's messages that cannot be paired: it logs no peer, and a batch hides how many messages it holds."""
    if not is_hccl(job):
        return np.zeros(len(job), bool)
    in_twos = job.by_group((len(group.members) == 2 and group.stated for group in job.groups), False)
    beside_batches = np.isin(job["group"], job["group"][job.is_op("send_recv")])
    blind: Array = job["p2p"] & (beside_batches | ((job["peer"] == NONE) & ~in_twos))
    return blind


def drop_shifted_numbers(job: Job) -> None:
    """HCCL counts batches among a group's collectives. Once logs have dropped some, the numbers cannot be mended."""
    if is_hccl(job) and not job.whole_logs:
        batches = arrays.where_text(job.calls["api"], HCCL_BATCH.__eq__)
        job["sequence"] = np.where(np.isin(job["group"], job["group"][batches]), NONE, job["sequence"])


def undo_aborts(job: Job, exchange_of: Array) -> None:
    """A rank that is aborted before its own timeout reads `completed` too.

    That shows where another member never finished the call, and a third never got as far as it.
    """
    joint = ~job["p2p"] & ~job["rooted"] & (job["sequence"] >= 0)
    finished = joint & (job["state"] == State.FINISHED)
    disputed = np.flatnonzero(finished & np.isin(exchange_of, exchange_of[job["unfinished"]]))
    if job.family != FLIGHT_RECORDER or not len(disputed):
        return
    state = job["state"].copy()
    for code in np.unique(job["group"][disputed]):
        own = job["group"] == code
        reached = np.full(job.world_size, NONE)
        np.maximum.at(reached, job["rank"][own], job["sequence"][own])
        for rank in job.dumps.keys() & job.groups[code].members.tolist():
            enqueued, _ = job.dumps[rank].progress.get(job.groups[code].name, (NONE, NONE))
            reached[rank] = max(reached[rank], enqueued, 0 if job.dumps[rank].from_start else NONE)
        everyone_reached = reached[reached != NONE].min()
        state[disputed[own[disputed] & (job["sequence"][disputed] > everyone_reached)]] = State.UNFINISHED
    job["state"], job["unfinished"] = state, state == State.UNFINISHED
