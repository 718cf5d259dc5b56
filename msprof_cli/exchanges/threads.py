"""Naming the groups in traces of gloo, whose events tell only the worker thread that they ran on."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from msprof_cli.exchanges.job import Array, Job
from msprof_cli.notices import notice

Lane = tuple[int, str]
"""A rank, and the stand-in name of one of its groups."""
_MOSTLY = 0.8


def name_thread_groups(job: Job) -> None:
    """Give each group one lane from each member. They must make the same calls, at the same times if any lanes do."""
    open_lanes = {
        (rank, name): choices for rank, dump in job.dumps.items() for name, choices in dump.possible_groups.items()
    }
    if not open_lanes:
        return
    rows = job.calls.groupby(["rank", "group"], observed=True).indices
    lanes: dict[Lane, Array] = {lane: np.asarray(rows[lane]) for lane in open_lanes if lane in rows}
    groups = {name: members for dump in job.dumps.values() for name, members in dump.members.items()}
    names = {lane: choices[0] for lane, choices in open_lanes.items() if len(choices) == 1}
    for simultaneous in (True, False):
        for name, members in groups.items():
            if name not in names.values():
                free = {lane: rows for lane, rows in lanes.items() if lane not in names and name in open_lanes[lane]}
                ranks = [rank for rank in members if rank in job.dumps]
                names |= dict.fromkeys(_alike(job, ranks, free, simultaneous=simultaneous), name)
    texts = job.calls["group"].astype(object).to_numpy().copy()
    taken = {(rank, name) for (rank, _), name in names.items()}
    for lane, found in lanes.items():
        if lane not in names:
            names[lane] = next((name for name in open_lanes[lane] if (lane[0], name) not in taken), lane[1])
            taken.add((lane[0], names[lane]))
        texts[found] = names[lane]
    job.calls["group"] = pd.Categorical(texts)
    job["group"] = job.calls["group"].cat.codes.to_numpy()
    if any(len(dump.members) > 1 for dump in job.dumps.values()):
        job.notices.append(notice("groups_from_threads"))


def _alike(job: Job, ranks: list[int], free: Mapping[Lane, Array], *, simultaneous: bool) -> list[Lane]:
    by_calls: dict[bytes, dict[int, Lane]] = {}
    for lane, rows in free.items():
        by_calls.setdefault(job["op"][rows].tobytes(), {}).setdefault(lane[0], lane)
    for by_rank in by_calls.values():
        if ranks and all(rank in by_rank for rank in ranks):
            table = np.stack([free[by_rank[rank]] for rank in ranks])
            overlap = (job["start"][table].max(axis=0) <= job["end"][table].min(axis=0)) | job["rooted"][table[0]]
            if not simultaneous or overlap.mean() >= _MOSTLY:
                return [by_rank[rank] for rank in ranks]
    return []
