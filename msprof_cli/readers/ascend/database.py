"""Ascend profile databases: torch_npu's, or the bare one that msprof writes. Columns are probed, not versions."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from msprof_cli.notices import Notice, counted_notices
from msprof_cli.readers.ascend.calls import database_calls
from msprof_cli.readers.ascend.common import (
    EXECUTE_TASK,
    EXECUTES,
    PIPES,
    collective_names,
    finished_work,
    launches_without_tasks,
    marks_on_calling_threads,
    replayed,
)
from msprof_cli.readers.ascend.database_host import Host
from msprof_cli.readers.ascend.folders import ASCEND, REMEDIES
from msprof_cli.readers.ascend.memory import database_memory
from msprof_cli.readers.ascend.settings import METADATA_PATHS, job_metadata, settings_in, stage_in
from msprof_cli.readers.ascend.waits import ANALYSIS_FILE, database_waits, has_sub_tasks, read_sub_tasks, summary_waits
from msprof_cli.readers.events import NO_MODEL
from msprof_cli.readers.formats import Format, Probe, ReadOptions, Source
from msprof_cli.readers.legacy.arrays import Names, find, names, renamed, rows_where, subset, take, where_text
from msprof_cli.readers.legacy.model import (
    CLOCK_COLUMNS,
    NO_PEER_WAITS,
    WORK_COLUMNS,
    Ints,
    Trace,
    constant_text,
    table,
)
from msprof_cli.readers.legacy.stacking import concat
from msprof_cli.readers.sqlite import Columns, Database, integer, key, open_database, time
from msprof_cli.readers.strings import Strings
from msprof_cli.trace.cleaning import UNNAMED
from msprof_cli.trace.model import NO_TIME, Kind, Need

FORMAT = "ascend-db"
_COPY, _FILL, _IN_GRAPH, _EXECUTE, _KERNEL = 1, 2, 4, 8, 16
_KERNEL_TYPES = ("AI_CORE", "AI_VECTOR_CORE", "AI_CPU", "MIX_AI*", "KERNEL_*")
_NO_TASKS = table(WORK_COLUMNS, connection=np.empty(0, np.int32))
_SCHEDULERS = "COMMUNICATION_SCHEDULE_TASK_INFO"
_COUNTERS = "TASK_PMU_INFO"
_DETAILS = {"op_type": "opType", "core": "taskType", "input_dtypes": "inputDataTypes"}
_SHAPES = {
    "input_shapes": "inputShapes",
    "output_shapes": "outputShapes",
    "output_dtypes": "outputDataTypes",
}


def stated_rank(database: Database) -> int | None:
    if "rankId" not in database.columns("RANK_DEVICE_MAP"):
        return None
    ranks = database.rows("SELECT DISTINCT CAST(rankId AS INT) FROM RANK_DEVICE_MAP")
    return next((rank for (rank,) in ranks if rank is not None and 0 <= rank < 2**31), None)


def _probed_rank(probe: Probe) -> int | None:
    with open_database(probe.path) as database:
        return stated_rank(database)


def _is_msprofs(probe: Probe) -> bool:
    return "STRING_IDS" in probe.tables


def _is_pytorchs(probe: Probe) -> bool:
    return _is_msprofs(probe) and "PYTORCH_API" in probe.tables


def _read(source: Source, options: ReadOptions) -> list[Trace]:
    with open_database(source.path) as database:
        strings = Strings(database, "STRING_IDS")
        host = Host(database, strings)
        ops, (work, in_use, waits, notices), connections, calls, marks = database.together(
            partial(host.read_ops, options.needs),
            partial(_read_work, database, strings, options.needs),
            host.read_connections,
            host.read_calls,
            host.read_marks,
        )
        connection, op_list = work.pop("connection").to_numpy(), ops.pop("list").to_numpy()
        work["graph"] = replayed(work["graph"].to_numpy(), work["kind"].to_numpy(), connection)
        launches = subset(calls, ~where_text(calls["name"], lambda name: name.startswith("acl")))
        lost = launches_without_tasks(launches, launches["connection"].to_numpy(), in_use, work["graph"].to_numpy())
        del launches, in_use
        calls = host.with_calls_for(calls, connection)
        call = find(calls["connection"].to_numpy(), connection)
        call_thread = take(calls["thread"].to_numpy(), call)
        call_start = take(calls["start"].to_numpy(), call, NO_TIME)
        work["issued"] = take(calls["end"].to_numpy(), call, NO_TIME)
        work["issuer"] = call_thread
        syncs, stalls = host.syncs(calls), host.stalls(calls)
        del calls, call
        owner, links = host.follow_connections(ops, op_list, connections, connection)
        del connections, op_list, connection
        work["thread"], work["launch"] = host.launch_sites(ops, owner, call_thread, call_start)
        work["issued"] = np.where(work["issued"] == NO_TIME, work["launch"], work["issued"])
        parts = [ops, marks_on_calling_threads(marks, work, call_thread, call_start), host.read_steps(ops)]
        del ops, marks, owner, call_thread, call_start
        ranges = concat(parts.pop(0) for _ in range(len(parts)))
        if not has_sub_tasks(database) and (analysed := summary_waits(work, source.companion(ANALYSIS_FILE))):
            work["waited"] = analysed[0]
        metadata = database.metadata("META_DATA")
        job = job_metadata(source, metadata)
        trace = Trace(
            source.path,
            FORMAT,
            stated_rank(database),
            finished_work(work, options.needs),
            ranges,
            links,
            syncs,
            stalls,
            waits,
            _clock(database),
            memory=database_memory(database, strings) if Need.MEMORY in options.needs else None,
            settings=settings_in(job),
            stage=stage_in(job),
            frames=host.read_frames(options.needs),
            dump=database_calls(source.path, database, strings, job) if Need.CALLS in options.needs else None,
            device_name=_device_name(database),
            cube=_cube(database, strings),
            version=metadata.get("SCHEMA_VERSION"),
            simulated="SIMULATED" in metadata,
            lost=lost,
            notices=notices,
        )
    return [trace]


def _read_work(
    database: Database, strings: Strings, needs: Need
) -> tuple[pd.DataFrame, Ints, pd.DataFrame, list[Notice]]:
    """The work, the connection ids of all tasks, and the waits for peers.

    A kernel is a task that has an info row. Wrappers and the sub-tasks of collectives have none.
    """
    database.require("TASK", "startNs", "endNs", "connectionId", "globalTaskId")
    database.require("COMPUTE_TASK_INFO", "name", "globalTaskId")
    task_type, model = (database.optional("TASK", column) for column in ("taskType", "modelId"))
    is_copy, is_fill = (f"{task_type} IN {strings.ids_like(*like)}" for like in (("MEMCPY*", "MEMSET*"), ("MEMSET*",)))
    flags = f"CASE WHEN {task_type} IN {strings.ids_like(*_KERNEL_TYPES)} THEN {_KERNEL} "
    flags += f"WHEN {is_copy} THEN {_COPY} + {_FILL} * ({is_fill}) ELSE 0 END"
    flags += f" + {_IN_GRAPH} * ({model} NOT IN (-1, {NO_MODEL}))"
    flags = f"CASE WHEN {task_type} IN {strings.ids_like(EXECUTE_TASK)} THEN {_EXECUTE} ELSE {flags} END"
    ids = {"graph_id": key(f"nullif({model}, {NO_MODEL})")}
    tasks = database.scan(
        "TASK",
        {
            "start": time("startNs"),
            "end": time("endNs"),
            "connection": key("connectionId"),
            "id": key("globalTaskId"),
            "device": (database.optional("TASK", "deviceId", 0), np.int16),
            "stream": (database.optional("TASK", "streamId"), np.int32),
            "flags": (flags, np.int8),
        }
        | (ids if Need.GRAPH_IDS in needs else {}),
    )
    details = _DETAILS | (_SHAPES if Need.WORK in needs else {})
    optional = {name: key(database.optional("COMPUTE_TASK_INFO", column)) for name, column in details.items()}
    if Need.COUNTERS in needs:
        optional["blocks"] = key(database.optional("COMPUTE_TASK_INFO", _block_column(database), 0))
    infos = database.scan("COMPUTE_TASK_INFO", {"id": key("globalTaskId"), "name": key("name")} | optional)
    untimed = int((find(tasks["id"], infos["id"]) < 0).sum())
    info = find(infos.pop("id"), tasks["id"])
    rows = rows_where(info >= 0)
    blocks = infos.pop("blocks")[info[rows]].clip(0, 2**31 - 1) if "blocks" in infos else 0
    texts = {name: renamed(strings.names(infos.pop(name)[info[rows]]), _unquoted) for name in list(infos)}
    if Need.COUNTERS in needs and {"globalTaskId", "name", "value"} <= database.columns(_COUNTERS):
        texts["pipe"] = _busiest_pipes(database, strings, tasks["id"][rows])
    kernels = _of_tasks(tasks, rows, **texts, blocks=blocks)
    # Each replay of a graph adds a task for the same info row.
    runs = np.bincount(info[rows])
    if runs.max(initial=0) > 1:
        kernels["graph"] = kernels["graph"] | (runs[info[rows]] > 1)

    collectives = _read_collectives(database, strings, int(tasks["device"][0]) if len(info) else 0)
    rows = rows_where((info < 0) & (tasks["flags"] & (_COPY | _KERNEL) > 0))
    waits, op_ids = NO_PEER_WAITS, collectives.pop("op").to_numpy()
    if len(collectives):
        sub_tasks = read_sub_tasks(database)
        collectives["waited"], waits = database_waits(collectives, op_ids, sub_tasks, tasks, strings)
        rows = rows[find(sub_tasks["id"], tasks["id"][rows]) < 0]
        rows = rows[find(collectives["connection"].to_numpy(), tasks["connection"][rows]) < 0]
    is_copy_row = tasks["flags"][rows] & _COPY > 0
    name = names(["MEMCPY_ASYNC", "MEMSET"], (tasks["flags"][rows[is_copy_row]] & _FILL > 0).astype(np.int8))
    copies = _of_tasks(tasks, rows[is_copy_row], kind=Kind.COPY, name=name)
    orphans = _orphans(database, tasks, rows[~is_copy_row], kernels)
    executes = _of_tasks(tasks, rows_where((info < 0) & (tasks["flags"] == _EXECUTE)), kind=EXECUTES)
    in_use = np.concatenate([tasks["connection"], collectives["connection"].to_numpy()])
    notices = counted_notices(untimed_kernels=untimed, tasks_without_info=len(orphans))
    return concat([kernels, collectives, copies, orphans, executes]), in_use, waits, notices


def _orphans(database: Database, tasks: Columns, rows: Ints, kernels: pd.DataFrame) -> pd.DataFrame:
    """Of the kernel tasks with no info row, those that are neither a kernel's wrapper nor a collective's scheduler."""
    if len(rows) and "globalTaskId" in database.columns(_SCHEDULERS):
        rows = rows[find(database.scan(_SCHEDULERS, {"id": key("globalTaskId")})["id"], tasks["id"][rows]) < 0]
    if len(rows):
        # A wrapper holds its kernel, which is the first to start after it.
        order = np.argsort(kernels["start"].to_numpy(), kind="stable")
        following = np.searchsorted(kernels["start"].to_numpy()[order], tasks["start"][rows])
        is_wrapper = np.append(kernels["end"].to_numpy()[order], -NO_TIME)[following] <= tasks["end"][rows]
        rows = rows[~is_wrapper & (find(kernels["connection"].to_numpy(), tasks["connection"][rows]) < 0)]
        # Where both lack the row, the wrapper stands for them.
        rows = rows[np.argsort(tasks["start"][rows], kind="stable")]
        rows = rows[~pd.Index(tasks["connection"][rows]).duplicated() | (tasks["connection"][rows] < 0)]
    return _of_tasks(tasks, rows, name=constant_text(UNNAMED, len(rows)))


def _busiest_pipes(database: Database, strings: Strings, task: Ints) -> Names:
    # With max(), SQLite takes the other columns from the row that has it.
    query = f"SELECT {integer('globalTaskId')}, {integer('name')}, max(value) FROM {_COUNTERS} "
    query += f"WHERE name IN {strings.ids_like(*PIPES)} AND value > 0 GROUP BY 1"
    ids, counter = np.array([row[:2] for row in database.rows(query)], np.int64).reshape(-1, 2).T
    return renamed(strings.names(take(counter, find(ids, task))), PIPES.get)


def _block_column(database: Database) -> str:
    """Newer files call it blockNum, and may use the old name for something else."""
    return "blockNum" if "blockNum" in database.columns("COMPUTE_TASK_INFO") else "blockDim"


def _clock(database: Database) -> pd.DataFrame:
    if not {"timestampNs", "freq"} <= database.columns("AICORE_FREQ"):
        return table(CLOCK_COLUMNS)
    columns = {"start": time("timestampNs"), "mhz": key("freq")}
    return table(CLOCK_COLUMNS, **database.scan("AICORE_FREQ", columns, "CAST(freq AS INT) > 0"))


def _cube(database: Database, strings: Strings) -> tuple[int, int] | None:
    """Large matmuls take one block for each core."""
    column = _block_column(database)
    if "freq" not in database.columns("AICORE_FREQ") or not {column, "taskType"} <= database.columns(
        "COMPUTE_TASK_INFO"
    ):
        return None
    ((mhz,),) = database.rows(f"SELECT max({integer('freq', 0)}) FROM AICORE_FREQ")
    blocks = f"SELECT blockDim FROM (SELECT {column} AS blockDim, taskType FROM COMPUTE_TASK_INFO LIMIT 20000)"
    blocks += f" WHERE taskType IN {strings.ids_like('AI_CORE', 'MIX_AIC')} AND blockDim IN (20, 24)"
    cores = database.rows(f"{blocks} GROUP BY 1 ORDER BY count(*) DESC LIMIT 1")
    return (int(cores[0][0]), mhz) if cores and mhz and 0 < mhz < 10_000 else None


def _unquoted(text: str) -> str:
    return text.strip('"')


def _of_tasks(tasks: Columns, rows: Ints, **more: object) -> pd.DataFrame:
    if not len(rows):
        return _NO_TASKS.copy(deep=False)
    columns = {name: tasks[name][rows] for name in tasks if name not in ("id", "flags")}
    return table(WORK_COLUMNS, **columns, graph=tasks["flags"][rows] & _IN_GRAPH > 0, **more)


def _read_collectives(database: Database, strings: Strings, device: int) -> pd.DataFrame:
    name = "COMMUNICATION_OP"
    database.require(name, "opName", "startNs", "endNs", "connectionId")
    rows = database.scan(
        name,
        {
            "start": time("startNs"),
            "end": time("endNs"),
            "connection": key("connectionId"),
            "name": key("opName"),
            "op": key(database.optional(name, "opId")),
            "group": key(database.optional(name, "groupName")),
            "device": (database.optional(name, "deviceId", device), np.int16),
        },
    )
    texts = {"name": collective_names(strings.names(rows["name"]))[0], "group": strings.names(rows["group"])}
    return table(WORK_COLUMNS, **(rows | texts), kind=Kind.COMM)


def _device_name(database: Database) -> str | None:
    rows = database.rows("SELECT CAST(name AS TEXT) FROM NPU_INFO") if "name" in database.columns("NPU_INFO") else []
    return rows[0][0] if rows else None


PYTORCH_DATABASE = Format(
    FORMAT,
    ASCEND,
    _is_pytorchs,
    _read,
    usual_names=r"ascend_pytorch_profiler.*\.db",
    stated_rank=_probed_rank,
    companions=[*METADATA_PATHS, ANALYSIS_FILE],
    remedies=REMEDIES,
    preference=5,
)
MSPROF_DATABASE = replace(PYTORCH_DATABASE, recognises=_is_msprofs, usual_names=r"msprof_\d+\.db", preference=2)
