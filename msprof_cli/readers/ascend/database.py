"""Ascend profile databases: torch_npu's, or the bare one that msprof writes. Columns are probed, not versions."""

from dataclasses import replace
from functools import partial

import numpy as np

from msprof_cli.arrays import Ints, find, group, rows_where, take
from msprof_cli.columns import Names, id_column, number_column
from msprof_cli.notices import Notice, counted_notices
from msprof_cli.readers.ascend import waits
from msprof_cli.readers.ascend import work as ascend_work
from msprof_cli.readers.ascend.calls import database_calls
from msprof_cli.readers.ascend.database_host import HostTables
from msprof_cli.readers.ascend.folders import ASCEND, METADATA_PATHS, REMEDIES, job_metadata, settings_in, stage_in
from msprof_cli.readers.ascend.memory import database_memory
from msprof_cli.readers.events import NO_MODEL
from msprof_cli.readers.formats import Format, Probe, ReadOptions, Source
from msprof_cli.readers.launches import LinkedWork
from msprof_cli.readers.sqlite import Database, Strings, integer, key, open_database, time, typed
from msprof_cli.readers.values import INT32_MAX
from msprof_cli.trace.cleaning import UNNAMED
from msprof_cli.trace.model import NEVER, NO_TIME, ClockChanges, HostCalls, Kind, Need, PeerWaits, Ranges, Trace, Work

_COPY, _FILL, _IN_GRAPH, _EXECUTE, _KERNEL = 1, 2, 4, 8, 16
_KERNEL_TYPES = ("AI_CORE", "AI_VECTOR_CORE", "AI_CPU", "MIX_AI*", "KERNEL_*")
_INFOS = "COMPUTE_TASK_INFO"
_SCHEDULERS = "COMMUNICATION_SCHEDULE_TASK_INFO"
_COUNTERS = "TASK_PMU_INFO"
_DETAILS = {"op_type": "opType", "core": "taskType", "input_dtypes": "inputDataTypes"}
_SHAPES = {"input_shapes": "inputShapes", "output_shapes": "outputShapes", "output_dtypes": "outputDataTypes"}
_CUBE_CORE_COUNTS = (20, 24)  # Every part of the 910 family has one of these.
_KERNELS_FOR_CUBE = 20_000  # So many hold a large matmul if the run has any, and are quick to read.


class _TaskTable(waits.DeviceTasks):
    device: Ints = number_column(np.int16, 0)
    stream: Ints = number_column(np.int32, -1)
    graph_id: Ints = id_column()
    flags: Ints = number_column(np.int8, 0)  # _COPY, _FILL and the other bits.

    def as_work(self, rows: Ints, **columns: object) -> LinkedWork:
        chosen = self[rows]
        return LinkedWork.of(chosen, graph=chosen.flags & _IN_GRAPH, **columns)


def _read(source: Source, options: ReadOptions) -> list[Trace]:
    needs = options.needs
    with open_database(source.path) as database:
        strings = Strings(database, "STRING_IDS")
        trace = _read_events(source, database, strings, needs)
        metadata = database.metadata("META_DATA")
        job = job_metadata(source, metadata)
        trace = replace(
            trace,
            work=ascend_work.finish_work(trace.work, needs),
            clock=_read_clock(database),
            memory=database_memory(database, strings) if Need.MEMORY in needs else None,
            settings=settings_in(job),
            stage=stage_in(job),
            dump=database_calls(database, strings, job) if Need.CALLS in needs else None,
            device_name=_device_name(database),
            cube=_cube(database, strings),
            version=metadata.get("SCHEMA_VERSION"),
            simulated="SIMULATED" in metadata,
        )
    return [trace]


def _read_events(source: Source, database: Database, strings: Strings, needs: Need) -> Trace:
    """The work joined to the host's events. Each large table is let go as soon as it has served."""
    host = HostTables(database, strings)
    (ops, list_id), (work, task_links, peer_waits, notices), lists, calls, marks = database.together(
        partial(host.read_ops, needs),
        partial(_read_work, database, strings, needs),
        host.read_connections,
        host.read_calls,
        host.read_marks,
    )
    graph = ascend_work.replayed(work.graph, work.kind, work.link)
    is_launch = ~calls.name.where(lambda name: name.startswith("acl"))
    lost = ascend_work.launches_without_tasks(calls[is_launch], task_links, graph)
    calls = host.with_calls_for(calls, work.link)
    call = find(calls.link, work.link)
    issuer, issued = take(calls.thread, call), take(calls.end, call, NO_TIME)
    call_start = take(calls.start, call, NO_TIME)
    syncs = HostCalls.of(calls[calls.name.where(ascend_work.WAITING_CALL.fullmatch)])
    stalls = host.read_stalls(calls)
    del calls, call, is_launch, task_links

    owner, links = host.follow_connections(ops, list_id, lists, work.link)
    del lists, list_id
    thread, launch = host.launch_sites(ops, owner, issuer, call_start)
    issued = np.where(issued == NO_TIME, launch, issued)
    work = Work.of(work, graph=graph, thread=thread, launch=launch, issuer=issuer, issued=issued)
    marks = ascend_work.marks_on_calling_threads(marks, work, call_start)
    del owner, call_start

    ranges = Ranges.concat([ops, marks, host.read_steps(ops)])
    del ops, marks
    if not waits.has_sub_tasks(database):
        work = waits.with_summary_waits(work, source.companion(waits.ANALYSIS_FILE))
    frames = host.read_frames() if Need.FRAMES in needs else Ranges()
    trace = Trace(source.path, source.format.name, _stated_rank(database), work, ranges, links, syncs, stalls)
    return replace(trace, peer_waits=peer_waits, frames=frames, lost=lost, notices=notices)


def _read_work(database: Database, strings: Strings, needs: Need) -> tuple[LinkedWork, Ints, PeerWaits, list[Notice]]:
    """The work, the connection ids of all tasks, and the waits for peers.

    A kernel is a task that has an info row. Wrappers and the sub-tasks of collectives have none.
    """
    database.require("TASK", "startNs", "endNs", "connectionId", "globalTaskId")
    database.require(_INFOS, "name", "globalTaskId")
    tasks = _read_tasks(database, strings, needs)
    kernels, info, untimed_count = _read_kernels(database, strings, tasks, needs)
    collectives, op_ids = _read_collectives(database, strings, int(tasks.device[0]) if len(tasks) else 0)

    others = rows_where((info < 0) & (tasks.flags & (_COPY | _KERNEL) > 0))
    peer_waits = PeerWaits()
    if len(collectives):
        sub_tasks = waits.read_sub_tasks(database)
        waited, peer_waits = waits.database_waits(collectives, op_ids, sub_tasks, tasks, strings)
        collectives = collectives.replace(waited=waited)
        others = others[find(sub_tasks.task_id, tasks.task_id[others]) < 0]
        others = others[find(collectives.link, tasks.link[others]) < 0]
    is_copy = tasks.flags[others] & _COPY > 0
    copy_names = Names.of(["MEMCPY_ASYNC", "MEMSET"], np.where(tasks.flags[others[is_copy]] & _FILL, 1, 0))
    copies = tasks.as_work(others[is_copy], kind=Kind.COPY, name=copy_names)
    orphans = tasks.as_work(_orphans(database, tasks, others[~is_copy], kernels), name=UNNAMED)
    executes = tasks.as_work(rows_where((info < 0) & (tasks.flags == _EXECUTE)), kind=ascend_work.EXECUTES)

    task_links = np.concatenate([tasks.link, collectives.link])
    notices = counted_notices(untimed_kernels=untimed_count, tasks_without_info=len(orphans))
    return LinkedWork.concat([kernels, collectives, copies, orphans, executes]), task_links, peer_waits, notices


def _read_tasks(database: Database, strings: Strings, needs: Need) -> _TaskTable:
    task_type, model = database.optional("TASK", "taskType"), database.optional("TASK", "modelId")
    in_graph = f"{_IN_GRAPH} * ({model} NOT IN (-1, {NO_MODEL}))"
    flags = f"""CASE WHEN {task_type} IN {strings.ids_like(*_KERNEL_TYPES)} THEN {_KERNEL} + {in_graph}
        WHEN {task_type} IN {strings.ids_like("MEMCPY*")} THEN {_COPY} + {in_graph}
        WHEN {task_type} IN {strings.ids_like("MEMSET*")} THEN {_COPY + _FILL} + {in_graph}
        WHEN {task_type} IN {strings.ids_like(ascend_work.EXECUTE_TASK)} THEN {_EXECUTE} ELSE {in_graph} END"""
    columns = {
        "start": time("startNs"),
        "end": time("endNs"),
        "link": key("connectionId"),
        "task_id": key("globalTaskId"),
        "device": typed(database.optional("TASK", "deviceId", 0), np.int16),
        "stream": typed(database.optional("TASK", "streamId"), np.int32),
        "flags": typed(flags, np.int8),
    }
    if Need.GRAPH_IDS in needs:
        columns["graph_id"] = key(f"nullif({model}, {NO_MODEL})")
    return _TaskTable(**database.scan("TASK", **columns))


def _read_kernels(database: Database, strings: Strings, tasks: _TaskTable, needs: Need) -> tuple[LinkedWork, Ints, int]:
    """The kernels, each task's info row, and how many info rows have no task."""
    columns = database.keys(_INFOS, **_DETAILS)
    if Need.WORK in needs:
        columns |= database.keys(_INFOS, **_SHAPES)
    if Need.COUNTERS in needs:
        columns["blocks"] = key(database.optional(_INFOS, _block_column(database), 0))
    infos = database.scan(_INFOS, task_id=key("globalTaskId"), name=key("name"), **columns)
    untimed_count = int((find(tasks.task_id, infos["task_id"]) < 0).sum())
    info = find(infos.pop("task_id"), tasks.task_id)
    rows = rows_where(info >= 0)
    blocks = infos.pop("blocks")[info[rows]].clip(0, INT32_MAX) if Need.COUNTERS in needs else 0
    texts = {name: strings.names(infos.pop(name)[info[rows]]).renamed(_unquote) for name in list(infos)}
    if Need.COUNTERS in needs and database.has(_COUNTERS, "globalTaskId", "name", "value"):
        texts["pipe"] = _busiest_pipes(database, strings, tasks.task_id[rows])
    kernels = tasks.as_work(rows, **texts, blocks=blocks)
    # Each replay of a graph adds a task for the same info row.
    runs = np.bincount(info[rows])
    if runs.max(initial=0) > 1:
        kernels = kernels.replace(graph=kernels.graph | (runs[info[rows]] > 1))
    return kernels, info, untimed_count


def _unquote(text: str) -> str:
    return text.strip('"')


def _read_collectives(database: Database, strings: Strings, device: int) -> tuple[LinkedWork, Ints]:
    """The collectives, and the ids by which their sub-tasks know them."""
    table = "COMMUNICATION_OP"
    database.require(table, "opName", "startNs", "endNs", "connectionId")
    rows = database.scan(
        table,
        start=time("startNs"),
        end=time("endNs"),
        link=key("connectionId"),
        name=key("opName"),
        device=typed(database.optional(table, "deviceId", device), np.int16),
        **database.keys(table, op_id="opId", group="groupName"),
    )
    op_ids = rows.pop("op_id")
    name, _ = ascend_work.collective_names(strings.names(rows.pop("name")))
    return LinkedWork(**strings.with_names(rows, "group"), name=name, kind=Kind.COMM), op_ids


def _orphans(database: Database, tasks: _TaskTable, rows: Ints, kernels: LinkedWork) -> Ints:
    """Of the kernel tasks with no info row, those that are neither a kernel's wrapper nor a collective's scheduler."""
    if len(rows) and database.has(_SCHEDULERS, "globalTaskId"):
        schedulers = database.scan(_SCHEDULERS, id=key("globalTaskId"))["id"]
        rows = rows[find(schedulers, tasks.task_id[rows]) < 0]
    if not len(rows):
        return rows
    # A wrapper holds its kernel, which is the first to start after it.
    order = np.argsort(kernels.start, kind="stable")
    following = np.searchsorted(kernels.start[order], tasks.start[rows])
    is_wrapper = np.append(kernels.end[order], NEVER)[following] <= tasks.end[rows]
    rows = rows[~is_wrapper & (find(kernels.link, tasks.link[rows]) < 0)]
    # Where a kernel and its wrapper both lack the row, the wrapper stands for them.
    rows = rows[np.argsort(tasks.start[rows], kind="stable")]
    is_kept = tasks.link[rows] < 0
    is_kept[group(tasks.link[rows])[1]] = True
    return rows[is_kept]


def _busiest_pipes(database: Database, strings: Strings, task_id: Ints) -> Names:
    # With max(), SQLite takes the other columns from the row that has it.
    query = f"SELECT {integer('globalTaskId')}, {integer('name')}, max(value) FROM {_COUNTERS} "
    query += f"WHERE name IN {strings.ids_like(*ascend_work.PIPES)} AND value > 0 GROUP BY 1"
    ids, counter = np.array([row[:2] for row in database.rows(query)], np.int64).reshape(-1, 2).T
    return strings.names(take(counter, find(ids, task_id))).renamed(ascend_work.PIPES.get)


def _block_column(database: Database) -> str:
    """Newer files call it blockNum, and may use the old name for something else."""
    return "blockNum" if database.has(_INFOS, "blockNum") else "blockDim"


def _read_clock(database: Database) -> ClockChanges:
    if not database.has("AICORE_FREQ", "timestampNs", "freq"):
        return ClockChanges()
    rows = database.scan("AICORE_FREQ", "CAST(freq AS INT) > 0", start=time("timestampNs"), mhz=key("freq"))
    return ClockChanges(**rows)


def _cube(database: Database, strings: Strings) -> tuple[int, int] | None:
    """Large matmuls take one block for each core."""
    column = _block_column(database)
    if not database.has("AICORE_FREQ", "freq") or not database.has(_INFOS, column, "taskType"):
        return None
    mhz = database.value(f"SELECT max({integer('freq', 0)}) FROM AICORE_FREQ")
    query = f"""SELECT blocks FROM (SELECT {column} AS blocks, taskType FROM {_INFOS} LIMIT {_KERNELS_FOR_CUBE})
        WHERE taskType IN {strings.ids_like("AI_CORE", "MIX_AIC")} AND blocks IN {_CUBE_CORE_COUNTS}
        GROUP BY 1 ORDER BY count(*) DESC LIMIT 1"""
    cores = database.value(query)
    return (int(cores), mhz) if cores and mhz and 0 < mhz < ascend_work.FASTEST_MHZ else None


def _device_name(database: Database) -> str | None:
    return database.value("SELECT CAST(name AS TEXT) FROM NPU_INFO") if database.has("NPU_INFO", "name") else None


def _stated_rank(database: Database) -> int | None:
    if not database.has("RANK_DEVICE_MAP", "rankId"):
        return None
    ranks = database.rows(f"SELECT DISTINCT {integer('rankId')} FROM RANK_DEVICE_MAP")
    return next((rank for (rank,) in ranks if 0 <= rank <= INT32_MAX), None)


def _probed_rank(probe: Probe) -> int | None:
    return _stated_rank(probe.database)


def _is_msprofs(probe: Probe) -> bool:
    return probe.has_table("STRING_IDS")


def _is_pytorchs(probe: Probe) -> bool:
    return _is_msprofs(probe) and probe.has_table("PYTORCH_API")


PYTORCH_DATABASE = Format(
    "ascend-db",
    ASCEND,
    _is_pytorchs,
    _read,
    usual_names=r"ascend_pytorch_profiler.*\.db",
    stated_rank=_probed_rank,
    companions=[*METADATA_PATHS, waits.ANALYSIS_FILE],
    remedies=REMEDIES,
    preference=5,
)
MSPROF_DATABASE = replace(PYTORCH_DATABASE, recognises=_is_msprofs, usual_names=r"msprof_\d+\.db", preference=2)
