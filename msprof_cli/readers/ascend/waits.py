"""The sub-tasks of collectives in each Ascend export, and the profiler's summary where there are none."""

from pathlib import Path

import numpy as np

from msprof_cli.arrays import Ints, Mask, factorize, find, rows_where, take
from msprof_cli.columns import id_column
from msprof_cli.errors import InputError
from msprof_cli.readers.ascend.calls import SUB_TASKS, timed_entries
from msprof_cli.readers.events import EventSpans
from msprof_cli.readers.launches import LinkedWork
from msprof_cli.readers.sqlite import Database, Strings, integer, key, open_database
from msprof_cli.readers.values import read_json
from msprof_cli.trace.model import NEVER, HostIntervals, Intervals, Kind, PeerWaits, Work
from msprof_cli.trace.nesting import Nest
from msprof_cli.trace.waits import SubTasks, nearest_calls, peer_waits, sub_task_kinds, waited_by_transit

SUMMARY_FILE = "communication.json"
ANALYSIS_FILE = "analysis.db"


class DeviceTasks(Intervals):
    """The TASK table of a database, which has the times of kernels and of sub-tasks alike."""

    task_id: Ints = id_column()
    link: Ints = id_column()


class SubTaskInfos(SubTasks):
    """What a database says of sub-tasks. Their times, calls and kinds follow from these ids."""

    task_id: Ints = id_column()
    op_id: Ints = id_column()
    type_id: Ints = id_column()


def has_sub_tasks(database: Database) -> bool:
    return database.has(SUB_TASKS, "size") and bool(database.rows(f"SELECT 1 FROM {SUB_TASKS} WHERE size > 0 LIMIT 1"))


def read_sub_tasks(database: Database) -> SubTaskInfos:
    database.require(SUB_TASKS, "globalTaskId")
    optional = database.keys(
        SUB_TASKS, op_id="opId", type_id="taskType", plane="planeId", size="size", own_index="srcRank", peer="dstRank"
    )
    return SubTaskInfos(**database.scan(SUB_TASKS, task_id=key("globalTaskId"), **optional))


def database_waits(
    calls: LinkedWork, op_ids: Ints, infos: SubTaskInfos, tasks: DeviceTasks, strings: Strings
) -> tuple[Ints, PeerWaits]:
    """A replayed call has its sub-tasks' ids in every replay, so each goes to the call of its id that holds it."""
    info = find(infos.task_id, tasks.task_id)
    rows = rows_where(info >= 0)
    infos, start = infos[info[rows]], tasks.start[rows]
    call = find(op_ids, infos.op_id)
    is_elsewhere = (start < take(calls.start, call)) | (start > take(calls.end, call))
    if is_elsewhere.any():
        lanes, connections = factorize(calls.link)
        lane = find(connections, tasks.link[rows[is_elsewhere]])
        call[is_elsewhere] = _calls_around(HostIntervals.of(calls, thread=lanes), lane, start[is_elsewhere])
    kind = sub_task_kinds(strings.names(infos.type_id))
    return peer_waits(calls, SubTasks.of(infos, call=call, start=start, end=tasks.end[rows], kind=kind))


def _calls_around(calls: HostIntervals, lane: Ints, time: Ints) -> Ints:
    nest = Nest(calls, np.ones(len(calls), np.bool_))
    return take(nest.rows, nest.innermost(lane, time))


def with_timeline_waits(work: Work, spans: EventSpans, is_call: Mask, summary: Path | None) -> tuple[Work, PeerWaits]:
    """`spans` are those of the collectives' track. Their `thread` is their lane, in the order of the lanes' numbers.

    The lanes of a group's planes follow the lane of its calls.
    """
    calls, tasks = spans[is_call], spans[~is_call]
    if not len(calls) or not (tasks.peer >= 0).any():
        return with_summary_waits(work, summary), PeerWaits()
    lanes = np.unique(calls.thread)
    lane = take(lanes, np.searchsorted(lanes, tasks.thread, side="right") - 1)
    call = _calls_around(calls, lane, tasks.start)
    waited, by_peer = peer_waits(
        calls, SubTasks.of(tasks, call=call, kind=sub_task_kinds(tasks.name), plane=tasks.thread)
    )
    return _with_waits(work, calls.start, calls.end, waited), by_peer


def with_summary_waits(work: Work, path: Path | None) -> Work:
    """From communication.json or analysis.db. Their `Wait Time` misses most waiting, so only the transit is used."""
    if path is None:
        return work
    try:
        times = _summary_times(path)
    except InputError:
        return work
    # The transit is often 0 for no reason.
    times = [(start, end, transit) for start, end, transit in times if 0 < start < start + transit < end < NEVER]
    if not times:
        return work
    start, end, transit = np.array(times, np.int64).T
    return _with_waits(work, start, end, waited_by_transit(end - start, transit))


def _summary_times(path: Path) -> list[tuple[int, int, int]]:
    """Each call's start, end and time in transit."""
    if path.name != ANALYSIS_FILE:
        return [(entry.start, entry.end, entry.transit_ns) for entry in timed_entries(read_json(path))]
    columns = "start_timestamp * 1e3", "start_timestamp * 1e3 + elapse_time * 1e6", "transit_time * 1e6"
    with open_database(path) as database:
        return database.rows(f"SELECT {', '.join(map(integer, columns))} FROM CommAnalyzerTime")


def _with_waits(work: Work, start: Ints, end: Ints, waited: Ints) -> Work:
    """Give each collective the wait of the call that has its times."""
    rows = rows_where(work.kind == Kind.COMM)
    column = np.zeros(len(work), np.int64)
    column[rows] = take(waited, nearest_calls(start, end, work.start[rows], work.end[rows]), 0)
    return work.replace(waited=column)
