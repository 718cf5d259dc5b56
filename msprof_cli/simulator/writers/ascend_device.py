"""The device's rows of an Ascend database: kernels, collectives and their sub-tasks."""

from typing import Any

import numpy as np

from msprof_cli.simulator.comm.fabric import Exchange
from msprof_cli.simulator.comm.link import Moment, SubTask
from msprof_cli.simulator.kernel import Kernel, dtypes_text, shapes_text
from msprof_cli.simulator.workload.job import Job, Stage
from msprof_cli.simulator.workload.timeline import Stretch
from msprof_cli.simulator.writers import ascend_schema as schema
from msprof_cli.simulator.writers.ascend_host import launch_ids
from msprof_cli.simulator.writers.database import Strings, Tables
from msprof_cli.simulator.writers.names import EPOCH_NS, group_digits, launch_names, process_id, unit_of
from msprof_cli.simulator.writers.text import joined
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


def _hccl_type(dtype: str) -> int:
    return schema.DATA_TYPES[{"bf16": "BFP16"}.get(dtype, dtype.upper())]


def _count(exchange: Exchange, ranks: int) -> int:
    """HCCL counts one rank's share where the ranks hold different parts."""
    return (
        exchange.elements // ranks
        if exchange.op in ("all_gather", "reduce_scatter", "all_to_all")
        else exchange.elements * exchange.entries
    )


class DeviceRows:
    def __init__(self, job: Job, stage: Stage, strings: Strings) -> None:
        self._job, self._stage, self._strings = job, stage, strings
        works, names = stage.program.works, np.array(launch_names(stage.program, ascend=True), object)
        self._kernels, self._calls = np.flatnonzero(~stage.is_exchange), np.flatnonzero(stage.is_exchange)
        self._names = strings.of(names)
        self._call_prefixes = names[self._calls].tolist()
        info = [
            self._kernel_info(work) if isinstance(work, Kernel) else [0] * (len(_KERNEL_INFO) + 1) for work in works
        ]
        self._task_types, *columns = (
            np.array(info, np.int64).reshape(-1, len(_KERNEL_INFO) + 1)[stage.work[self._kernels]].T
        )
        self._info = dict(zip(_KERNEL_INFO, columns, strict=True))
        self._mixed = self._info["mixBlockDim"] > 0
        self._call_works = stage.work[self._calls]
        groups = np.array([stage.exchanges[at].group for at in self._call_works], str)
        self._group = np.searchsorted(np.array(stage.groups, str), groups)
        # A call's number in its name counts the calls of its group.
        self._calls_a_step = np.bincount(self._group)[self._group]
        self._call_numbers = np.zeros(len(self._calls), np.int64)
        for group in range(len(stage.groups)):
            self._call_numbers[self._group == group] = np.arange((self._group == group).sum())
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
        owners, sub_tasks = self._sub_tasks(stretch.rank)
        launches = len(self._stage.work)
        # Each launch has a task id, then each wrapper of a mixed-core kernel, then each sub-task.
        ids = stretch.numbered(np.arange(2 * launches + len(owners)), 2 * launches + len(owners))
        self._write_kernels(tables, stretch, ids[:, self._kernels], ids[:, launches + self._kernels[self._mixed]])
        if not len(self._calls):
            return
        op_ids = stretch.numbered(np.arange(len(self._calls)), len(self._calls))
        names, groups = first_call_name + op_ids, group_names[self._group]
        self._write_calls(tables, stretch, op_ids, names, groups)
        self._write_wrappers(tables, stretch, self._calls, ids[:, self._calls], self._wrapper_type)

        at, (since, start, end, task_type, context, *info) = self._calls[owners], sub_tasks.T
        start, end = (stretch.ready[:, at] + (offset * stretch.pace).astype(np.int64) for offset in (start, end))
        start = np.where(since == Moment.START, stretch.start[:, at], start)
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
        stage, rank = self._stage, stretch.rank
        digits = [group_digits(self._job.layout.communicator(group, rank)) for group in stage.groups]
        numbers = stretch.steps * self._calls_a_step + self._call_numbers
        texts = joined(names.shape, self._call_prefixes, "_", [digits[at] for at in self._group], "_", numbers, "_1")
        tables.insert(schema.STRING_IDS, id=names, value=texts)
        details = np.zeros((len(stage.program.works), 3), np.int64)
        for at, exchange in stage.exchanges.items():
            route = stage.route(at, rank)
            details[at] = (
                _hccl_type(exchange.dtype),
                self._strings[route.algorithm],
                _count(exchange, len(route.members)),
            )
        data_type, algorithm, count = details[self._call_works].T
        tables.insert(
            schema.COMMUNICATION_OP,
            opName=names,
            startNs=EPOCH_NS + stretch.start[:, self._calls],
            endNs=EPOCH_NS + stretch.end[:, self._calls],
            connectionId=launch_ids(stretch, self._calls),
            groupName=groups,
            opId=op_ids + 1,
            relay=0,
            retry=0,
            dataType=data_type,
            algType=algorithm,
            count=count,
            opType=self._names[self._calls],
        )

    def _sub_tasks(self, rank: int) -> tuple[Ints, Ints]:
        """The sub-tasks of one step: the position of each one's call, and its row of numbers."""
        blocks = {}
        for at, exchange in self._stage.exchanges.items():
            route = self._stage.route(at, rank)
            own = route.members.index(rank)
            rows = [self._sub_task(task, context, own, exchange) for context, task in enumerate(route.tasks(rank))]
            blocks[at] = np.array(rows, np.int64)
        ordered = [blocks[at] for at in self._call_works.tolist()]
        owners = np.repeat(np.arange(len(ordered)), [len(block) for block in ordered])
        return owners, np.concatenate(ordered) if ordered else owners

    def _sub_task(self, task: SubTask, context: int, own: int, exchange: Exchange) -> list[int]:
        transport = "RDMA" if task.rdma_type else "LOCAL" if task.name == "Notify_Wait" else "SDMA"
        return [
            *(task.since, task.start_ns, task.end_ns, self._strings[_SUB_TASK_TYPES[task.name]], context),
            self._strings[task.name],
            task.plane,
            schema.RDMA_TYPES[task.rdma_type or "INVALID_TYPE"],
            own,
            schema.UNKNOWN if task.peer is None else task.peer,
            schema.TRANSPORT_TYPES[transport],
            task.size_bytes,
            _hccl_type(exchange.dtype) if task.name == "Reduce_Inline" else schema.INVALID_TYPE,
            schema.LINK_TYPES[task.link or "INVALID_TYPE"],
        ]
