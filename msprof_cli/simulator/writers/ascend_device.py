"""The device's rows of an Ascend database: kernels, collectives and their sub-tasks."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from msprof_cli.arrays import Ints
from msprof_cli.simulator.comm.fabric import Route
from msprof_cli.simulator.comm.link import SubTask
from msprof_cli.simulator.kernel import Kernel, dtypes_text, shapes_text
from msprof_cli.simulator.workload.job import STREAMS, PipelineStage
from msprof_cli.simulator.workload.program import Program
from msprof_cli.simulator.workload.timeline import Stretch, Times
from msprof_cli.simulator.writers.ascend_calls import HcclCalls, element_count, hccl_type
from msprof_cli.simulator.writers.ascend_host import replay_tasks, time_columns
from msprof_cli.simulator.writers.database import StringPool, Tables
from msprof_cli.simulator.writers.names import (
    ENUMS,
    GRAPH_ID,
    NAMES,
    UNKNOWN,
    ascend_connections,
    ascend_names,
    core_of,
    process_id,
)

_WRAPPER_MARGIN_NS = 200
_TASK_IDS = 1 << 16
_KERNEL_TYPES, _SUB_TASK_TYPES = NAMES["kernel_task_types"], NAMES["sub_task_types"]


def _hccl_id(kind: str, name: str | None) -> int:
    return ENUMS[f"ENUM_HCCL_{kind}"][name or "INVALID_TYPE"]


def _columns(rows: Mapping[Any, dict[str, int]], keys: Iterable[Any]) -> dict[str, Ints]:
    """The row of each key, as columns. Keys repeat, so there are far fewer `rows`."""
    places = {key: at for at, key in enumerate(rows)}
    picks = np.array([places[key] for key in keys], int)
    names = next(iter(rows.values()), {})
    return {name: np.array([row[name] for row in rows.values()])[picks] for name in names}


class DeviceRows:
    def __init__(self, stage: PipelineStage, program: Program, strings: StringPool) -> None:
        self._stage, self._strings = stage, strings
        self._kernels = np.flatnonzero(~stage.is_exchange)
        self._names = strings.of(ascend_names(program))
        rows = {at: self._kernel_row(work) for at, work in enumerate(program.works) if isinstance(work, Kernel)}
        self._info = _columns(rows, program.launches["work"].iloc[self._kernels])
        # The strings are written before any step, so those that collectives will need get their ids now.
        algorithms = (route.algorithm for route in stage.routes.values())
        strings.of(["AI_CORE", *_SUB_TASK_TYPES, *_SUB_TASK_TYPES.values(), *algorithms])
        strings.of(["MODEL_EXECUTE", "NOTIFY_WAIT"] if stage.job.replay else [])

    def _kernel_row(self, kernel: Kernel) -> dict[str, int]:
        """COMPUTE_TASK_INFO's columns, and as `type` the taskType of TASK."""
        core = core_of(kernel)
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
        calls, launches = HcclCalls(stretch), len(self._stage.work)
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
            connectionId=ascend_connections(stretch)[:, at],
            groupName=groups,
            opId=op_ids + 1,
            opType=self._names[at],
            **time_columns(stretch.work_times(at)),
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
        connections = ascend_connections(stretch)[:, at]
        tables.insert(
            "TASK",
            deviceId=stretch.device,
            connectionId=connections,
            globalTaskId=ids,
            globalPid=process_id(stretch.rank),
            taskType=types,
            contextId=contexts,
            streamId=self._stage.stream[at],
            taskId=connections % _TASK_IDS,
            modelId=GRAPH_ID if stretch.is_replay else UNKNOWN,
            **time_columns(times),
        )

    def _write_replays(self, tables: Tables, stretch: Stretch, first_id: int) -> None:
        """The graph's own tasks have the same ids in every replay, but those of its launch are new."""
        tasks = replay_tasks(stretch)
        start, end = np.concatenate(list(tasks.values()), axis=-1)
        ids = first_id + stretch.all_numbered(len(tasks))
        tables.insert(
            "TASK",
            deviceId=stretch.device,
            connectionId=stretch.call_ids[:, :1],
            globalTaskId=ids,
            globalPid=process_id(stretch.rank),
            taskType=self._strings.of(tasks),
            contextId=UNKNOWN,
            streamId=STREAMS["launch"],
            taskId=ids % _TASK_IDS,
            modelId=UNKNOWN,
            **time_columns((start, end)),
        )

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
        described = ids[: int(stretch.is_first)] if stretch.is_replay else ids
        tables.insert("COMPUTE_TASK_INFO", name=self._names[at], globalTaskId=described[:, at], **info)

    def _call_row(self, route: Route) -> dict[str, int]:
        data_type, algorithm = _hccl_id("DATA_TYPE", hccl_type(route.exchange)), self._strings[route.algorithm]
        return {"dataType": data_type, "algType": algorithm, "count": element_count(route)}

    def _sub_task_row(self, route: Route, task: SubTask, rank: int) -> dict[str, int]:
        """COMMUNICATION_TASK_INFO's columns, and as `type` the taskType of TASK."""
        data_type = hccl_type(route.exchange) if task.name == "Reduce_Inline" else None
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
