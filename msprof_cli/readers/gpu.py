"""What the GPU formats share: work finds its launch through a correlation id."""

import re

import numpy as np
import pandas as pd

from msprof_cli.trace.arrays import find, renamed, take, where_text
from msprof_cli.trace.categories import is_communication
from msprof_cli.trace.model import NO_TIME, SYNC_COLUMNS, WORK_COLUMNS, Kind, columns_of, table

_WAITS = re.compile(r"Synchronize")


def join_launches(work: pd.DataFrame, calls: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The model's work and syncs, for one process.

    `work` has start, end, kind, name, device, graph and correlation; `calls` has start, end, thread, name and
    correlation. The join is by id alone: a kernel's stamp can be earlier than its launch's.
    """
    correlation, known = work["correlation"].to_numpy(), calls["correlation"].to_numpy()
    call = find(known, correlation)
    kind = work["kind"].to_numpy().copy()
    kind[(kind == Kind.COMPUTE) & where_text(work["name"], is_communication)] = Kind.COMM
    issued = take(calls["end"].to_numpy(), call, NO_TIME)
    launch = take(calls["start"].to_numpy(), call, NO_TIME)
    # Ids count upwards, so one below every recorded call's was handed out before recording began.
    first_recorded = known[known > 0].min() if (known > 0).any() else 0
    joined = table(
        WORK_COLUMNS,
        **columns_of(work, "start", "end", "name", "group", "device", "stream", "graph_id", "node_id"),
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
        SYNC_COLUMNS,
        **columns_of(waits, "start", "end", "thread"),
        name=renamed(waits["name"], lambda name: re.sub(r"(_pt[sd][zs])?_v\d+$", "", name)),
    )
    return joined, syncs
