"""A database for each Ascend rank, as torch_npu's profiler leaves it."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from msprof_cli.arrays import Ints
from msprof_cli.simulator.comm.fabric import Route
from msprof_cli.simulator.comm.link import SubTask
from msprof_cli.simulator.kernel import Kernel, dtypes_text, shapes_text
from msprof_cli.simulator.workload.job import STREAMS, PipelineStage, SimulatedJob
from msprof_cli.simulator.workload.program import MAIN_THREAD, QUEUE_THREAD, Program, SpanKind
from msprof_cli.simulator.workload.timeline import Stretch, Times
from msprof_cli.simulator.writers import records
from msprof_cli.simulator.writers.bulk import SIMULATED, StringPool, Tables, appending, join_text
from msprof_cli.simulator.writers.records import ENUMS, EPOCH_NS, NAMES, UNKNOWN, process_id
from msprof_cli.trace.kernels.formulas import CUBE_FLOPS_A_CYCLE

# These values, and where each range of ids starts, are as in real files.
_VERSION = {"": "1.0.0", "_MAJOR": "1", "_MINOR": "0", "_MICRO": "0"}
_FIRST_FRAMEWORK_STRING, _FIRST_LINK_ID, _FIRST_MSTX_ID = 2**28, 5 * 2**28, 4_000_000_001
_TASK_IDS = 1 << 16
# The session and a wrapper must each enclose what they hold. Any margin would do.
_AFTER_LAST_STEP_NS, _WRAPPER_MARGIN_NS = 1000, 200
_API_TYPES = ENUMS["ENUM_API_TYPE"]
_KERNEL_TYPES, _SUB_TASK_TYPES = NAMES["kernel_task_types"], NAMES["sub_task_types"]


class AscendWriter:
    def __init__(self, job: SimulatedJob, folder: Path) -> None:
        self._job, self._folder = job, folder
        # Every rank has these strings. The ids of its own groups, calls and steps follow them.
        self._strings, self._framework = StringPool(), StringPool(_FIRST_FRAMEWORK_STRING)
        self._rows = {}
        for stage in job.stages:
            for at, program in enumerate(stage.variants):
                host = _HostRows(program, self._strings, self._framework)
                self._rows[stage, at] = host, _DeviceRows(stage, program, self._strings)
        self._replays = _HostRows(job.replay, self._strings, self._framework, replays=True) if job.replay else None

    def write(self, stretch: Stretch) -> None:
        path = records.output_folder(self._folder, stretch, "db") / f"ascend_pytorch_profiler_{stretch.rank}.db"
        groups = StringPool(self._strings.next_id)
        group_ids = groups.of(map(records.group_name, stretch.communicators))
        step_ids = self._framework.next_id + stretch.steps
        host, device = self._rows[stretch.stage, stretch.stage.variant_of[stretch.rank]]
        with appending(path, "ascend_tables") as tables:
            if stretch.is_first:
                self._write_description(tables, stretch)
                for pool in (self._strings, groups, self._framework):
                    pool.write(tables, "STRING_IDS")
            tables.insert("STRING_IDS", id=step_ids, value=join_text(step_ids.shape, "ProfilerStep#", stretch.steps))
            for part in stretch.on_host:
                (self._replays if self._replays and part.is_replay else host).write(tables, part, step_ids)
            device.write(tables, stretch, group_ids, groups.next_id)
            if stretch.is_last:
                end = stretch.finish.max() + _AFTER_LAST_STEP_NS
                tables.insert("SESSION_TIME_INFO", startTimeNs=EPOCH_NS, endTimeNs=EPOCH_NS + end)

    def _write_description(self, tables: Tables, stretch: Stretch) -> None:
        facts = {f"SCHEMA_VERSION{part}": value for part, value in _VERSION.items()} | SIMULATED
        facts |= {key: json.dumps(value) for key, value in records.metadata_of(stretch).items()}
        server, device = self._job.place(stretch.rank)
        tables.insert("META_DATA", name=list(facts), value=list(facts.values()))
        chip = self._job.chip
        tables.insert("NPU_INFO", id=device, name=[NAMES["npus"][chip.family]])
        if chip.family in ("A2", "A3"):
            mhz = chip["hardware.matrix_tflops_fp16"] * 1e6 / (chip["hardware.matrix_cores"] * CUBE_FLOPS_A_CYCLE)
            tables.insert("AICORE_FREQ", deviceId=device, timestampNs=[EPOCH_NS], freq=[round(mhz)])
        tables.insert("HOST_INFO", hostUid=[str(server + 1)], hostName=[f"simulated-{server}"])
        tables.insert("RANK_DEVICE_MAP", rankId=stretch.rank, deviceId=device)
        for table, values in ENUMS.items():
            tables.insert(table, id=list(values.values()), name=list(values))


def _time_columns(times: Times) -> dict[str, Ints]:
    return {"startNs": EPOCH_NS + times[0], "endNs": EPOCH_NS + times[1]}


def _global_tids(stretch: Stretch, threads: Any) -> Ints:
    return (process_id(stretch.rank) << 32) + records.thread_ids(stretch.rank, threads)


class _HostRows:
    """Ops, module ranges, the task queue, launches, and the links between them."""

    def __init__(self, program: Program, strings: StringPool, framework: StringPool, *, replays: bool = False) -> None:
        self._program, self._launches = program, len(program.launches)
        self._ops, self._modules = program.spans_of(SpanKind.OP, SpanKind.NODE), program.spans_of(SpanKind.MODULE)
        self._op_names, self._module_names = framework.of(self._ops["name"]), strings.of(self._modules["name"])
        queued = [] if replays else program.leaves
        self._queue_names = [framework.of(f"{end}@{leaf}" for leaf in queued) for end in ("Enqueue", "Dequeue")]
        self._launch, self._synchronize, self._domain = strings.of(
            [records.REPLAY_CALL if replays else "launch", "aclrtSynchronizeDevice", "Module"]
        )

    def write(self, tables: Tables, stretch: Stretch, step_names: Ints) -> None:
        spans, launches = len(self._program.spans), self._launches
        # A row of PYTORCH_API names a list of links in CONNECTION_IDS. Each span has one, then each end of the queue.
        span_lists, queue_lists = np.hsplit(stretch.all_numbered(spans + 2 * launches), [spans])
        # A link joins the two ends of the queue, or a forward op and its autograd node.
        links = _FIRST_LINK_ID + stretch.all_numbered(launches + self._program.sequences)
        if not stretch.is_capture:
            self._write_steps(tables, stretch, step_names)
        self._write_ops(tables, stretch, span_lists[:, self._ops.index], links[:, launches:])
        self._write_modules(tables, stretch)
        if not stretch.is_replay:
            self._write_queue(tables, stretch, queue_lists, links[:, :launches])
            owners = span_lists[:, self._program.launches["span"]]
            tables.insert("CONNECTION_IDS", id=owners, connectionId=stretch.call_ids[:, :-1])
        self._write_calls(tables, stretch)

    def _write_steps(self, tables: Tables, stretch: Stretch, names: Ints) -> None:
        times = _time_columns(stretch.span_times(self._program.spans_of(SpanKind.STEP)))
        tables.insert("STEP_TIME", id=stretch.steps, **times)
        as_op = {"sequenceNumber": -1, "fwdThreadId": 0, "type": _API_TYPES["op"]}
        tables.insert("PYTORCH_API", globalTid=_global_tids(stretch, MAIN_THREAD), name=names, **as_op, **times)

    def _write_ops(self, tables: Tables, stretch: Stretch, lists: Ints, links: Ints) -> None:
        sequence = self._ops["sequence"].to_numpy()
        numbered = sequence >= 0
        unlinked = ~numbered & ~self._ops.index.isin(self._program.launches["span"])
        tables.insert(
            "PYTORCH_API",
            globalTid=_global_tids(stretch, self._ops["thread"]),
            connectionId=np.ma.masked_where(np.broadcast_to(unlinked, lists.shape), lists),
            name=self._op_names,
            sequenceNumber=np.where(numbered, stretch.numbered(sequence, self._program.sequences), -1),
            fwdThreadId=numbered & (self._ops["kind"].to_numpy() == SpanKind.NODE),
            type=_API_TYPES["op"],
            **_time_columns(stretch.span_times(self._ops)),
        )
        tables.insert("CONNECTION_IDS", id=lists[:, numbered], connectionId=links[:, sequence[numbered]])

    def _write_modules(self, tables: Tables, stretch: Stretch) -> None:
        thread = _global_tids(stretch, self._modules["thread"])
        tables.insert(
            "MSTX_EVENTS",
            message=self._module_names,
            globalTid=thread,
            endGlobalTid=thread,
            domainId=self._domain,
            connectionId=_FIRST_MSTX_ID + stretch.all_numbered(len(self._modules)),
            **_time_columns(stretch.span_times(self._modules)),
        )

    def _write_queue(self, tables: Tables, stretch: Stretch, lists: Ints, links: Ints) -> None:
        for side, (_, threads, times) in enumerate(records.queue_ends(stretch)):
            tables.insert(
                "PYTORCH_API",
                globalTid=_global_tids(stretch, threads),
                connectionId=lists[:, side::2],
                name=self._queue_names[side],
                type=_API_TYPES["queue"],
                **_time_columns(times),
            )
            tables.insert("CONNECTION_IDS", id=lists[:, side::2], connectionId=links)

    def _write_calls(self, tables: Tables, stretch: Stretch) -> None:
        sync_times = stretch.span_times(self._program.spans_of(SpanKind.SYNC))
        start, end = np.concatenate([records.cann_launch_times(stretch), sync_times], axis=-1)
        is_sync = np.arange(self._launches + 1) == self._launches
        is_direct = is_sync | stretch.is_replay
        tables.insert(
            "CANN_API",
            type=np.where(is_direct, _API_TYPES["acl"], _API_TYPES["node"]),
            globalTid=_global_tids(stretch, np.where(is_direct, MAIN_THREAD, QUEUE_THREAD)),
            connectionId=stretch.call_ids,
            name=np.where(is_sync, self._synchronize, self._launch),
            **_time_columns((start, end)),
        )


def _hccl_id(kind: str, name: str | None) -> int:
    return ENUMS[f"ENUM_HCCL_{kind}"][name or "INVALID_TYPE"]


def _columns(rows: Mapping[Any, dict[str, int]], keys: Iterable[Any]) -> dict[str, Ints]:
    """The row of each key, as columns. Keys repeat, so there are far fewer `rows`."""
    places = {key: at for at, key in enumerate(rows)}
    picks = np.array([places[key] for key in keys], int)
    names = next(iter(rows.values()), {})
    return {name: np.array([row[name] for row in rows.values()])[picks] for name in names}


def _insert_tasks(tables: Tables, stretch: Stretch, times: Times, ids: Ints, **columns: Any) -> None:
    of_rank = {"deviceId": stretch.device, "globalPid": process_id(stretch.rank)}
    tables.insert("TASK", globalTaskId=ids, **of_rank, **columns, **_time_columns(times))


class _DeviceRows:
    """Kernels, collectives and their sub-tasks."""

    def __init__(self, stage: PipelineStage, program: Program, strings: StringPool) -> None:
        self._stage, self._strings = stage, strings
        self._kernels = np.flatnonzero(~stage.is_exchange)
        self._names = strings.of(records.ascend_names(program))
        rows = {at: self._kernel_row(work) for at, work in enumerate(program.works) if isinstance(work, Kernel)}
        self._info = _columns(rows, program.launches["work"].iloc[self._kernels])
        # The strings are written before any step, so those that collectives will need get their ids now.
        algorithms = (route.algorithm for route in stage.routes.values())
        strings.of(["AI_CORE", *_SUB_TASK_TYPES, *_SUB_TASK_TYPES.values(), *algorithms])
        if stage.job.replay:
            strings.of(["MODEL_EXECUTE", "NOTIFY_WAIT"])

    def _kernel_row(self, kernel: Kernel) -> dict[str, int]:
        """COMPUTE_TASK_INFO's columns, and as `type` the taskType of TASK."""
        core = records.core_of(kernel)
        cores = "hardware.vector_cores" if core == "AI_VECTOR_CORE" else "hardware.matrix_cores"
        blocks = 0 if kernel.on_ai_cpu else kernel.cores or int(self._stage.job.chip[cores])
        texts = {"type": _KERNEL_TYPES[core], "taskType": core, "opType": kernel.op_type}
        for side, tensors in (("input", kernel.inputs), ("output", kernel.outputs)):
            texts[f"{side}Formats"] = ";".join(["ND"] * len(tensors))
            texts[f"{side}DataTypes"] = dtypes_text(tensors)
            texts[f"{side}Shapes"] = f'"{shapes_text(tensors)}"'
        row = {name: self._strings[text] for name, text in (texts | {"attrInfo": "N/A"}).items()}
        return row | {"blockDim": blocks, "mixBlockDim": 2 * blocks if core == "MIX_AIC" else 0}

    def write(self, tables: Tables, stretch: Stretch, group_names: Ints, first_call_name: int) -> None:
        """`group_names` has the string id of each of the stage's groups, and each call's name gets an id of its own."""
        calls, launches = records.HcclCalls(stretch), len(self._stage.work)
        # In each step, task ids go to the launches, then to a wrapper for each, then to the sub-tasks.
        count = 2 * launches + len(calls.tasks)
        ids = stretch.all_numbered(count)
        if stretch.is_replay:
            ids = np.broadcast_to(np.arange(count), ids.shape)
            self._write_replays(tables, stretch, count)
        launch_ids, wrapper_ids, task_ids = np.hsplit(ids, [launches, 2 * launches])
        if len(self._kernels):
            self._write_kernels(tables, stretch, launch_ids, wrapper_ids)
        if not calls.works:
            return
        at, owners = calls.launches, calls.owners
        op_ids = stretch.all_numbered(len(at))
        names, groups = first_call_name + op_ids, group_names[calls.group]
        tables.insert("STRING_IDS", id=names, value=calls.names())
        tables.insert(
            "COMMUNICATION_OP",
            opName=names,
            connectionId=records.ascend_connections(stretch)[:, at],
            groupName=groups,
            opId=op_ids + 1,
            opType=self._names[at],
            **_time_columns(stretch.work_times(at)),
            **_columns({work: self._call_row(route) for work, route in calls.routes.items()}, calls.works),
        )
        self._write_wrappers(tables, stretch, at, launch_ids[:, at], self._strings["AI_CORE"])

        tasks = list(zip(np.array(calls.works)[owners].tolist(), calls.tasks, strict=True))
        rows = {(work, task): self._sub_task_row(calls.routes[work], task, stretch.rank) for work, task in set(tasks)}
        info = _columns(rows, tasks)
        place_in_call = np.arange(len(owners)) - np.searchsorted(owners, owners)
        self._write_tasks(tables, stretch, at[owners], calls.task_times(), task_ids, info.pop("type"), place_in_call)
        of_call = {"name": names[:, owners], "groupName": groups[owners], "opId": op_ids[:, owners] + 1}
        tables.insert("COMMUNICATION_TASK_INFO", globalTaskId=task_ids, **of_call, **info)

    def _write_tasks(
        self, tables: Tables, stretch: Stretch, at: Ints, times: Times, ids: Ints, types: Any, contexts: Any
    ) -> None:
        connections = records.ascend_connections(stretch)[:, at]
        model = records.GRAPH_ID if stretch.is_replay else UNKNOWN
        about = {"taskType": types, "contextId": contexts, "streamId": self._stage.stream[at], "modelId": model}
        _insert_tasks(tables, stretch, times, ids, connectionId=connections, taskId=connections % _TASK_IDS, **about)

    def _write_replays(self, tables: Tables, stretch: Stretch, first_id: int) -> None:
        """The graph's own tasks have the same ids in every replay, but those of its launch are new."""
        tasks = records.replay_tasks(stretch)
        start, end = np.concatenate(list(tasks.values()), axis=-1)
        ids = first_id + stretch.all_numbered(len(tasks))
        about = {"taskType": self._strings.of(tasks), "contextId": UNKNOWN, "streamId": STREAMS["launch"]}
        numbers = {"connectionId": stretch.call_ids[:, :1], "taskId": ids % _TASK_IDS, "modelId": UNKNOWN}
        _insert_tasks(tables, stretch, (start, end), ids, **numbers, **about)

    def _write_wrappers(self, tables: Tables, stretch: Stretch, at: Ints, ids: Ints, types: Ints | int) -> None:
        """Real files hold a second, slightly longer row for collectives and mixed-core kernels. Readers skip it."""
        start, end = stretch.work_times(at)
        times = start - _WRAPPER_MARGIN_NS, end + _WRAPPER_MARGIN_NS
        self._write_tasks(tables, stretch, at, times, ids, types, UNKNOWN)

    def _write_kernels(self, tables: Tables, stretch: Stretch, ids: Ints, wrapper_ids: Ints) -> None:
        at, info = self._kernels, dict(self._info)
        types, mixed = info.pop("type"), info["mixBlockDim"] > 0
        contexts = np.where(mixed, 0, UNKNOWN)
        self._write_tasks(tables, stretch, at, stretch.work_times(at), ids[:, at], types, contexts)
        self._write_wrappers(tables, stretch, at[mixed], wrapper_ids[:, at[mixed]], types[mixed])
        # One row describes a kernel in all replays.
        if stretch.is_replay:
            ids = ids[:1] if stretch.is_first else ids[:0]
        tables.insert("COMPUTE_TASK_INFO", name=self._names[at], globalTaskId=ids[:, at], **info)

    def _call_row(self, route: Route) -> dict[str, int]:
        data_type, algorithm = _hccl_id("DATA_TYPE", records.hccl_type(route.exchange)), self._strings[route.algorithm]
        return {"dataType": data_type, "algType": algorithm, "count": records.element_count(route)}

    def _sub_task_row(self, route: Route, task: SubTask, rank: int) -> dict[str, int]:
        """COMMUNICATION_TASK_INFO's columns, and as `type` the taskType of TASK."""
        data_type = records.hccl_type(route.exchange) if task.name == "Reduce_Inline" else None
        return {
            "type": self._strings[_SUB_TASK_TYPES[task.name]],
            "taskType": self._strings[task.name],
            "planeId": task.plane,
            "rdmaType": _hccl_id("RDMA_TYPE", task.rdma_type),
            "srcRank": route.members.index(rank),
            "dstRank": UNKNOWN if task.peer is None else task.peer,
            "transportType": _hccl_id("TRANSPORT_TYPE", task.transport),
            "size": task.size_bytes,
            "dataType": _hccl_id("DATA_TYPE", data_type),
            "linkType": _hccl_id("LINK_TYPE", task.link),
        }
