"""The sub-tasks of collectives in each Ascend export, and communication.json where there are none."""

from pathlib import Path

import numpy as np
import pandas as pd

from msprof_cli.errors import InputError
from msprof_cli.readers.ascend_calls import timed_entries
from msprof_cli.readers.sqlite import Columns, Database, key
from msprof_cli.readers.strings import Strings
from msprof_cli.readers.values import read_json
from msprof_cli.trace.arrays import codes_of, find, rows_where, take, texts_of
from msprof_cli.trace.calls import MOST_RANKS
from msprof_cli.trace.model import NO_PEER_WAITS, NO_TIME, Ints, Kind, Mask
from msprof_cli.trace.nesting import Nest
from msprof_cli.trace.waits import TASK_NAMES, SubTaskKind, peer_waits

SUMMARY_FILE = "communication.json"
_TASKS = "COMMUNICATION_TASK_INFO"
_SAME_START_NS = 50_000
_LEAST_WAIT_NS = 100_000


def _task_kinds(names: "pd.Categorical[str] | pd.Series[str]") -> Ints:
    kinds = np.array([TASK_NAMES.get(name, SubTaskKind.OTHER) for name in texts_of(names)], np.int8)
    return take(kinds, codes_of(names), SubTaskKind.OTHER)


def _remote(peer: Ints, own: Ints) -> Ints:
    return np.where((peer != own) & (peer < MOST_RANKS), peer, -1)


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
    kinds, peer = _task_kinds(strings.names(own["task"])), _remote(own["peer"], own["own"])
    columns = {"call": call, "start": start, "end": end, "task": kinds, "peer": peer}
    sub_tasks = pd.DataFrame(columns | {"plane": own["plane"], "size": own["size"]})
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
    peer = _remote(tasks["peer"].to_numpy(), tasks["own_rank"].to_numpy())
    sub_tasks = tasks[["start", "end", "size"]].assign(
        call=call, task=_task_kinds(tasks["name"]), plane=plane, peer=peer
    )
    waited, by_peer = peer_waits(calls["start"].to_numpy(), calls["end"].to_numpy(), sub_tasks)
    return _onto(work, calls["start"].to_numpy(), calls["end"].to_numpy(), waited), by_peer


def summary_waits(work: pd.DataFrame, path: Path | None) -> tuple[Ints, pd.DataFrame] | None:
    """The profiler's own `Wait Time` misses most waiting, and its `Transit Time` is often 0 for no reason."""
    try:
        entries = timed_entries(read_json(path)) if path else []
    except InputError:
        return None
    times = [(one.start, one.end, one.transit_ns) for one in entries if one.transit_ns > 0 and one.end > one.start > 0]
    if not times:
        return None
    start, end, transit = np.array(times, np.int64).T
    # Copies within the device are no part of the transit, so a call needs well over that to count as waiting.
    waited = np.where(end - start > 2 * transit + _LEAST_WAIT_NS, end - start - transit, 0)
    return _onto(work, start, end, waited), NO_PEER_WAITS


def nearest_calls(start: Ints, end: Ints, wanted_start: Ints, wanted_end: Ints) -> Ints:
    """For each wanted call, the one with about its times, or -1. The exports round those in different ways."""
    order = np.argsort(start + (end - start) // 2, kind="stable")
    place = np.searchsorted((start + (end - start) // 2)[order], wanted_start + (wanted_end - wanted_start) // 2)
    choices = np.stack([take(order, place - 1), take(order, place.clip(max=len(order) - 1))])
    starts, ends = (np.stack([take(own, choice, NO_TIME // 4) for choice in choices]) for own in (start, end))
    apart = np.abs(starts - wanted_start) + np.abs(ends - wanted_end)
    return np.where(apart.min(axis=0) < _SAME_START_NS, np.choose(apart.argmin(axis=0), choices), -1)


def _onto(work: pd.DataFrame, start: Ints, end: Ints, waited: Ints) -> Ints:
    rows = rows_where(work["kind"].to_numpy() == Kind.COMM)
    found = np.zeros(len(work), np.int64)
    found[rows] = take(
        waited, nearest_calls(start, end, work["start"].to_numpy()[rows], work["end"].to_numpy()[rows]), 0
    )
    return found
