"""The device's rows of an Ascend database: kernels, collectives and their sub-tasks."""

from typing import Any

import numpy as np

from msprof_cli.simulator.comm.fabric import Exchange
from msprof_cli.simulator.comm.link import SubTask
from msprof_cli.simulator.kernel import Kernel, dtypes_text, shapes_text
from msprof_cli.simulator.workload.job import Job, Stage
from msprof_cli.simulator.workload.timeline import Stretch
from msprof_cli.simulator.writers import ascend_schema as schema
from msprof_cli.simulator.writers.ascend_calls import Calls, element_count, hccl_type
from msprof_cli.simulator.writers.ascend_host import launch_ids
from msprof_cli.simulator.writers.database import Strings, Tables
from msprof_cli.simulator.writers.names import EPOCH_NS, launch_names, process_id, unit_of
from msprof_cli.trace.model import Ints

_WRAPPER_MARGIN_NS = 200
_TASK_IDS = 1 << 16
_SUB_TASK_TYPES = {
    "Notify_Wait": "Notify Wait",
    "Notify_Record": "Write Value",
    "RDMASend": "Write Value",
    "Memcpy": "SDMA",
    "Reduce_Inline": "SDMA",
}
_KERNEL_INFO = (
    *("blockDim", "mixBlockDim", "taskType", "opType", "inputFormats", "inputDataTypes", "inputShapes"),
    *("outputFormats", "outputDataTypes", "outputShapes", "attrInfo"),
)
_SUB_TASK_INFO = (
    "taskType",
    "planeId",
    "rdmaType",
    "srcRank",
    "dstRank",
    "transportType",
    "size",
    "dataType",
    "linkType",
)


class DeviceRows:
    def __init__(self, job: Job, stage: Stage, strings: Strings) -> None:
        self._job, self._stage, self._strings = job, stage, strings
        works, names = stage.program.works, np.array(launch_names(stage.program, ascend=True), object)
        self._kernels, self._calls = np.flatnonzero(~stage.is_exchange), Calls(job, stage)
        self._names = strings.of(names)
        info = [
            self._kernel_info(work) if isinstance(work, Kernel) else [0] * (len(_KERNEL_INFO) + 1) for work in works
        ]
        self._task_types, *columns = (
            np.array(info, np.int64).reshape(-1, len(_KERNEL_INFO) + 1)[stage.work[self._kernels]].T
        )
        self._info = dict(zip(_KERNEL_INFO, columns, strict=True))
        self._mixed = self._info["mixBlockDim"] > 0
        self._wrapper_type = strings["AI_CORE"]
        strings.of([*_SUB_TASK_TYPES, *_SUB_TASK_TYPES.values(), *(route.algorithm for route in stage.routes.values())])

    def _kernel_info(self, kernel: Kernel) -> list[int]:
        core, task_type = unit_of(kernel)
        cores = "hardware.vector_cores" if core == "AI_VECTOR_CORE" else "hardware.matrix_cores"
        blocks = 0 if kernel.on_ai_cpu else kernel.cores or int(self._job.chip[cores])
        texts = [core, kernel.op_type]
        for tensors in (kernel.inputs, kernel.outputs):
            texts += [";".join(["ND"] * len(tensors)), dtypes_text(tensors), f'"{shapes_text(tensors)}"']
        return [self._strings[task_type], blocks, 2 * blocks * (core == "MIX_AIC"), *self._strings.of([*texts, "N/A"])]

    def write(self, tables: Tables, stretch: Stretch, group_names: Ints, first_call_name: int) -> None:
        """`group_names` has the string id of each of the stage's groups, and each call's name gets an id of its own."""
        calls, (owners, tasks) = self._calls.launches, self._calls.sub_tasks(stretch.rank)
        launches = len(self._stage.work)
        # Each launch has a task id, then each wrapper of a mixed-core kernel, then each sub-task.
        ids = stretch.numbered(np.arange(2 * launches + len(owners)), 2 * launches + len(owners))
        self._write_kernels(tables, stretch, ids[:, self._kernels], ids[:, launches + self._kernels[self._mixed]])
        if not len(calls):
            return
        op_ids = stretch.numbered(np.arange(len(calls)), len(calls))
        names, groups = first_call_name + op_ids, group_names[self._calls.group]
        self._write_calls(tables, stretch, op_ids, names, groups)
        self._write_wrappers(tables, stretch, calls, ids[:, calls], self._wrapper_type)

        at, context = calls[owners], np.arange(len(owners)) - np.searchsorted(owners, owners)
        start, end = self._calls.sub_task_times(stretch, owners, tasks)
        task_type, *info = self._sub_task_columns(stretch.rank, owners, tasks)
        ids = ids[:, 2 * launches :]
        self._write_tasks(tables, stretch, at, start, end, globalTaskId=ids, taskType=task_type, contextId=context)
        tables.insert(
            schema.COMMUNICATION_TASK_INFO,
            name=names[:, owners],
            globalTaskId=ids,
            groupName=groups[owners],
            notifyId=0,
            opId=op_ids[:, owners] + 1,
            **dict(zip(_SUB_TASK_INFO, info, strict=True)),
        )

    def _write_tasks(self, tables: Tables, stretch: Stretch, at: Ints, start: Ints, end: Ints, **columns: Any) -> None:
        connections = launch_ids(stretch, at)
        tables.insert(
            schema.TASK,
            startNs=EPOCH_NS + start,
            endNs=EPOCH_NS + end,
            deviceId=self._job.device(stretch.rank),
            connectionId=connections,
            globalPid=process_id(stretch.rank),
            streamId=self._stage.stream[at],
            taskId=connections % _TASK_IDS,
            modelId=schema.UNKNOWN,
            **columns,
        )

    def _write_wrappers(self, tables: Tables, stretch: Stretch, at: Ints, ids: Ints, task_type: Ints | int) -> None:
        """Real files hold these second, slightly longer rows, which a reader must not count."""
        start, end = stretch.start[:, at] - _WRAPPER_MARGIN_NS, stretch.end[:, at] + _WRAPPER_MARGIN_NS
        self._write_tasks(
            tables, stretch, at, start, end, globalTaskId=ids, taskType=task_type, contextId=schema.UNKNOWN
        )

    def _write_kernels(self, tables: Tables, stretch: Stretch, ids: Ints, wrapper_ids: Ints) -> None:
        at, context = self._kernels, np.where(self._mixed, 0, schema.UNKNOWN)
        start, end = stretch.start[:, at], stretch.end[:, at]
        self._write_tasks(
            tables, stretch, at, start, end, globalTaskId=ids, taskType=self._task_types, contextId=context
        )
        self._write_wrappers(tables, stretch, at[self._mixed], wrapper_ids, self._task_types[self._mixed])
        tables.insert(schema.COMPUTE_TASK_INFO, name=self._names[at], globalTaskId=ids, **self._info)

    def _write_calls(self, tables: Tables, stretch: Stretch, op_ids: Ints, names: Ints, groups: Ints) -> None:
        stage, rank, calls = self._stage, stretch.rank, self._calls.launches
        tables.insert(schema.STRING_IDS, id=names, value=self._calls.names(stretch))
        details = np.zeros((len(stage.program.works), 3), np.int64)
        for at, exchange in stage.exchanges.items():
            route = stage.route(at, rank)
            details[at] = (schema.DATA_TYPES[hccl_type(exchange)], self._strings[route.algorithm], element_count(route))
        data_type, algorithm, count = details[self._calls.works].T
        tables.insert(
            schema.COMMUNICATION_OP,
            opName=names,
            startNs=EPOCH_NS + stretch.start[:, calls],
            endNs=EPOCH_NS + stretch.end[:, calls],
            connectionId=launch_ids(stretch, calls),
            groupName=groups,
            opId=op_ids + 1,
            relay=0,
            retry=0,
            dataType=data_type,
            algType=algorithm,
            count=count,
            opType=self._names[calls],
        )

    def _sub_task_columns(self, rank: int, owners: Ints, tasks: list[SubTask]) -> Ints:
        """TASK's taskType, then the columns of `_SUB_TASK_INFO`."""
        works = np.array(self._calls.works)[owners].tolist()
        distinct: dict[tuple[int, SubTask], int] = {}
        rows = [distinct.setdefault(key, len(distinct)) for key in zip(works, tasks, strict=True)]
        own = {at: self._stage.route(at, rank).members.index(rank) for at in self._stage.exchanges}
        numbers = [self._sub_task(task, own[at], self._stage.exchanges[at]) for at, task in distinct]
        return np.array(numbers, np.int64)[rows].T

    def _sub_task(self, task: SubTask, own: int, exchange: Exchange) -> list[int]:
        return [
            self._strings[_SUB_TASK_TYPES[task.name]],
            self._strings[task.name],
            task.plane,
            schema.RDMA_TYPES[task.rdma_type or "INVALID_TYPE"],
            own,
            schema.UNKNOWN if task.peer is None else task.peer,
            schema.TRANSPORT_TYPES[task.transport],
            task.size_bytes,
            schema.DATA_TYPES[hccl_type(exchange) if task.name == "Reduce_Inline" else "INVALID_TYPE"],
            schema.LINK_TYPES[task.link or "INVALID_TYPE"],
        ]
