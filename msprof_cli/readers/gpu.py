"""What the GPU formats share: work finds its launch through a correlation id."""

import re

import numpy as np
import pandas as pd

from msprof_cli.readers.legacy.arrays import find, renamed, take, where_text
from msprof_cli.readers.legacy.model import STALL_COLUMNS, WORK_COLUMNS, Ints, columns_of, table
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.model import NO_TIME, Kind

KERNEL_LAUNCH = re.compile(r"Launch\w*Kernel")
_LAUNCHES_WORK = re.compile(rf"{KERNEL_LAUNCH.pattern}|GraphLaunch")
_CAPTURE_EDGES = re.compile("StreamBeginCapture"), re.compile("StreamEndCapture")
_WAITS = re.compile(r"Synchronize")


def join_launches(work: pd.DataFrame, calls: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The model's work, syncs and lost kernels, for one process.

    `work` has start, end, kind, name, device, graph and correlation; `calls` has start, end, thread, name and
    correlation. The join is by id alone: a kernel's stamp can be earlier than its launch's.
    """
    correlation, known = work["correlation"].to_numpy(), calls["correlation"].to_numpy()
    call = find(known, correlation)
    kind = work["kind"].to_numpy().copy()
    kind[(kind == Kind.COMPUTE) & where_text(work["name"], lambda name: look_up(name).is_communication)] = Kind.COMM
    issued = take(calls["end"].to_numpy(), call, NO_TIME)
    launch = take(calls["start"].to_numpy(), call, NO_TIME)
    # Ids count upwards, so one below every recorded call's was handed out before recording began.
    first_recorded = known[known > 0].min() if (known > 0).any() else 0
    joined = table(
        WORK_COLUMNS,
        **columns_of(work, "start", "end", "name", "group", "collective", "device", "stream", "graph_id", "node_id"),
        **columns_of(work, "blocks"),
        kind=kind,
        thread=take(calls["thread"].to_numpy(), call),
        launch=launch,
        issued=np.maximum(issued, launch),
        graph=work["graph"].to_numpy() | take(where_text(calls["name"], lambda n: "GraphLaunch" in n), call, False),
        early=(call < 0) & (correlation > 0) & (correlation < first_recorded),
    )

    # A copy call that outlasts its copy has blocked, whatever its name says.
    blocking = where_text(calls["name"], _WAITS.search)
    blocking[call[(kind == Kind.COPY) & (call >= 0) & (issued >= work["end"].to_numpy())]] = True
    blocking &= where_text(calls["name"], lambda name: "Memset" not in name and "GraphLaunch" not in name)
    waits = calls[blocking].drop_duplicates("correlation") if (known[blocking] >= 0).all() else calls[blocking]
    syncs = table(
        STALL_COLUMNS,
        **columns_of(waits, "start", "end", "thread"),
        name=renamed(waits["name"], without_version),
    )
    return joined, syncs, _launches_without_work(calls, correlation)


def without_version(call: str) -> str:
    return re.sub(r"(_pt[sd][zs])?_v\d+$", "", call)


def capture_numbers(calls: pd.DataFrame) -> Ints:
    """For each call, which capture of a graph it was made in, or -1."""
    start = calls["start"].to_numpy()
    begins, ends = (np.sort(start[where_text(calls["name"], edge.search)]) for edge in _CAPTURE_EDGES)
    if not len(begins):
        return np.broadcast_to(np.int32(-1), len(calls))
    number = np.searchsorted(begins, start, side="right") - 1
    closing = np.append(ends, -NO_TIME)[np.searchsorted(ends, begins)]
    return np.where(take(closing, number, NO_TIME) > start, number, -1)


def _launches_without_work(calls: pd.DataFrame, ran: Ints) -> pd.DataFrame:
    correlation = calls["correlation"].to_numpy()
    is_lost = where_text(calls["name"], _LAUNCHES_WORK.search) & (find(ran, correlation) < 0) & (correlation > 0)
    if is_lost.any():
        is_lost &= capture_numbers(calls) < 0
    start = calls[is_lost].drop_duplicates("correlation")["start"].to_numpy()
    return table(WORK_COLUMNS, start=start, end=start, launch=start)
