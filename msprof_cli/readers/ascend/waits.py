"""The sub-tasks of collectives in each Ascend export, and communication.json where there are none."""

from pathlib import Path

import numpy as np
import pandas as pd

from msprof_cli.errors import InputError
from msprof_cli.readers.ascend.calls import timed_entries
from msprof_cli.readers.legacy.arrays import codes_of, find, rows_where, take, texts_of
from msprof_cli.readers.legacy.model import NO_PEER_WAITS, Ints, Mask
from msprof_cli.readers.legacy.nesting import Nest
from msprof_cli.readers.legacy.waits import TASK_NAMES, SubTaskKind, nearest_calls, peer_waits, waited_by_transit
from msprof_cli.readers.sqlite import Columns, Database, integer, key, open_database
from msprof_cli.readers.strings import Strings
from msprof_cli.readers.values import read_json
from msprof_cli.trace.model import Kind

SUMMARY_FILE = "communication.json"
ANALYSIS_FILE = "analysis.db"
_TASKS = "COMMUNICATION_TASK_INFO"


def _task_kinds(names: "pd.Categorical[str] | pd.Series[str]") -> Ints:
    kinds = np.array([TASK_NAMES.get(name, SubTaskKind.OTHER) for name in texts_of(names)], np.int8)
    return take(kinds, codes_of(names), SubTaskKind.OTHER)


def has_sub_tasks(database: Database) -> bool:
    is_sized = "size" in database.columns(_TASKS)
    return is_sized and bool(database.rows(f"SELECT 1 FROM {_TASKS} WHERE size > 0 LIMIT 1"))


def read_sub_tasks(database: Database) -> Columns:
    database.require(_TASKS, "globalTaskId")
    columns = {
        "op": "opId",
        "task": "taskType",
        "own": "srcRank",
        "peer": "dstRank",
        "plane": "planeId",
        "size": "size",
    }
    optional = {name: key(database.optional(_TASKS, column)) for name, column in columns.items()}
    return database.scan(_TASKS, {"id": key("globalTaskId")} | optional)


def database_waits(
    calls: pd.DataFrame, op_ids: Ints, infos: Columns, tasks: Columns, strings: Strings
) -> tuple[Ints, pd.DataFrame]:
    """A replayed call has its sub-tasks' ids in every replay, so each goes to the call of its id that holds it."""
    info = find(infos["id"], tasks["id"])
    rows = rows_where(info >= 0)
    own = {name: column[info[rows]] for name, column in infos.items()}
    start, end = tasks["start"][rows], tasks["end"][rows]
    call = find(op_ids, own["op"])
    is_elsewhere = (start < take(calls["start"].to_numpy(), call)) | (start > take(calls["end"].to_numpy(), call))
    if is_elsewhere.any():
        lanes, distinct = pd.factorize(calls["connection"])
        nest = Nest(calls.assign(thread=lanes), np.ones(len(calls), np.bool_))
        lane = find(distinct.to_numpy(), tasks["connection"][rows[is_elsewhere]])
        call[is_elsewhere] = take(nest.rows, nest.innermost(lane, start[is_elsewhere]))
    columns = {"call": call, "start": start, "end": end, "task": _task_kinds(strings.names(own["task"]))}
    sub_tasks = own | columns
    return peer_waits(calls["start"].to_numpy(), calls["end"].to_numpy(), sub_tasks)


def timeline_waits(work: pd.DataFrame, spans: pd.DataFrame, is_call: Mask) -> tuple[Ints, pd.DataFrame] | None:
    """For each row of the work. `spans` are those of the collectives' track, whose `thread` is their lane's number.

    The lanes of a group's planes follow the lane of its calls.
    """
    calls, tasks = spans[is_call], spans[~is_call]
    if calls.empty or not (tasks["peer"] >= 0).any():
        return None
    lanes, plane = np.unique(calls["thread"]), tasks["thread"].to_numpy()
    nest = Nest(calls, np.ones(len(calls), np.bool_))
    lane = take(lanes, np.searchsorted(lanes, plane, side="right") - 1)
    call = take(nest.rows, nest.innermost(lane, tasks["start"].to_numpy()))
    sub_tasks = {name: tasks[name].to_numpy() for name in ("start", "end", "size", "peer")}
    sub_tasks |= {"call": call, "task": _task_kinds(tasks["name"]), "plane": plane, "own": tasks["own_rank"].to_numpy()}
    waited, by_peer = peer_waits(calls["start"].to_numpy(), calls["end"].to_numpy(), sub_tasks)
    return _onto(work, calls["start"].to_numpy(), calls["end"].to_numpy(), waited), by_peer


def summary_waits(work: pd.DataFrame, path: Path | None) -> tuple[Ints, pd.DataFrame] | None:
    """From communication.json or analysis.db. Their `Wait Time` misses most waiting, so only the transit is used."""
    try:
        times = [] if path is None else _analysed(path) if path.name == ANALYSIS_FILE else _listed(path)
    except InputError:
        return None
    # The transit is often 0 for no reason.
    times = [
        (start, end, transit) for start, end, transit in times if 0 < transit < end - start and 0 < start < end < 2**62
    ]
    if not times:
        return None
    start, end, transit = np.array(times, np.int64).T
    return _onto(work, start, end, waited_by_transit(end - start, transit)), NO_PEER_WAITS


def _listed(path: Path) -> list[tuple[int, int, int]]:
    return [(one.start, one.end, one.transit_ns) for one in timed_entries(read_json(path))]


def _analysed(path: Path) -> list[tuple[int, int, int]]:
    columns = "start_timestamp * 1e3", "start_timestamp * 1e3 + elapse_time * 1e6", "transit_time * 1e6"
    with open_database(path) as database:
        return database.rows(f"SELECT {', '.join(map(integer, columns))} FROM CommAnalyzerTime")


def _onto(work: pd.DataFrame, start: Ints, end: Ints, waited: Ints) -> Ints:
    rows = rows_where(work["kind"].to_numpy() == Kind.COMM)
    found = np.zeros(len(work), np.int64)
    found[rows] = take(
        waited, nearest_calls(start, end, work["start"].to_numpy()[rows], work["end"].to_numpy()[rows]), 0
    )
    return found
