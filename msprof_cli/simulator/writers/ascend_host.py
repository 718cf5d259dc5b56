"""The host's rows of an Ascend database: ops, module ranges, the task queue, launches, and the links between them."""

import numpy as np

from msprof_cli.simulator.workload.job import Stage
from msprof_cli.simulator.workload.program import MAIN_THREAD, QUEUE_THREAD, Span
from msprof_cli.simulator.workload.timeline import Stretch
from msprof_cli.simulator.writers import ascend_schema as schema
from msprof_cli.simulator.writers.database import Strings, Tables
from msprof_cli.simulator.writers.names import EPOCH_NS, leaves, process_id, thread_ids
from msprof_cli.trace.model import Ints

INSIDE_DEQUEUE_NS = 200


def launch_ids(stretch: Stretch, positions: Ints | list[int]) -> Ints:
    """The connection ids of launches. The last id of each step is its synchronisation's."""
    return stretch.numbered(positions, len(stretch.stage.work) + 1)


def _global_tid(stretch: Stretch, threads: Ints | int) -> Ints | int:
    return (process_id(stretch.rank) << 32) + thread_ids(stretch.rank, threads)


class HostRows:
    def __init__(self, stage: Stage, strings: Strings, framework: Strings) -> None:
        program, spans = stage.program, stage.program.spans
        self._launches = {
            name: column.to_numpy(np.int64) for name, column in program.launches.drop(columns=["phase", "path"]).items()
        }
        self._ops = spans[spans["kind"].isin([Span.OP, Span.NODE])]
        self._modules = spans[spans["kind"] == Span.MODULE]
        self._step, self._sync = spans.iloc[0], spans.iloc[-1]
        self._op_names, self._module_names = framework.of(self._ops["name"]), strings.of(self._modules["name"])
        self._queue_names = [
            framework.of(f"{end}@{leaf}" for leaf in leaves(program)) for end in ("Enqueue", "Dequeue")
        ]
        self._launch, self._synchronize, self._domain = strings.of(["launch", "aclrtSynchronizeDevice", "Module"])
        self._count, self._sequences = len(stage.work), program.sequences
        # Rows of PYTORCH_API name a list in CONNECTION_IDS. Each span has a number for one, then each queue row.
        self._first_queue_list, self._lists = len(spans), len(spans) + 2 * self._count

    def write(self, tables: Tables, stretch: Stretch, step_names: Ints) -> None:
        self._write_steps(tables, stretch, step_names)
        self._write_ops(tables, stretch)
        self._write_modules(tables, stretch)
        self._write_queue(tables, stretch)
        self._write_launches(tables, stretch)

    def _write_steps(self, tables: Tables, stretch: Stretch, names: Ints) -> None:
        start, end = (EPOCH_NS + stretch.host_times([self._step[edge]]) for edge in ("start", "end"))
        tables.insert(schema.STEP_TIME, id=stretch.steps, startNs=start, endNs=end)
        tables.insert(
            schema.PYTORCH_API,
            startNs=start,
            endNs=end,
            globalTid=_global_tid(stretch, MAIN_THREAD),
            name=names,
            sequenceNumber=-1,
            fwdThreadId=0,
            type=schema.API_TYPES["op"],
        )

    def _write_ops(self, tables: Tables, stretch: Stretch) -> None:
        positions, sequence = self._ops.index.to_numpy(), self._ops["sequence"].to_numpy()
        numbered = sequence >= 0
        lists = stretch.numbered(positions, self._lists)
        unlinked = ~numbered & ~np.isin(positions, self._launches["span"])
        tables.insert(
            schema.PYTORCH_API,
            startNs=EPOCH_NS + stretch.host_times(self._ops["start"]),
            endNs=EPOCH_NS + stretch.host_times(self._ops["end"]),
            globalTid=_global_tid(stretch, self._ops["thread"].to_numpy()),
            connectionId=np.ma.masked_where(np.broadcast_to(unlinked, lists.shape), lists),
            name=self._op_names,
            sequenceNumber=np.where(numbered, stretch.numbered(sequence, self._sequences), -1),
            fwdThreadId=numbered & (self._ops["kind"].to_numpy() == Span.NODE),
            type=schema.API_TYPES["op"],
        )
        links = self._framework_links(stretch, self._count + sequence[numbered])
        tables.insert(schema.CONNECTION_IDS, id=lists[:, numbered], connectionId=links)

    def _framework_links(self, stretch: Stretch, positions: Ints) -> Ints:
        return schema.FRAMEWORK_LINKS + stretch.numbered(positions, self._count + self._sequences)

    def _write_modules(self, tables: Tables, stretch: Stretch) -> None:
        thread, count = _global_tid(stretch, MAIN_THREAD), len(self._modules)
        tables.insert(
            schema.MSTX_EVENTS,
            startNs=EPOCH_NS + stretch.host_times(self._modules["start"]),
            endNs=EPOCH_NS + stretch.host_times(self._modules["end"]),
            eventType=schema.MSTX_TYPES["start/end"],
            rangeId=schema.UNKNOWN,
            category=schema.UNKNOWN,
            message=self._module_names,
            globalTid=thread,
            endGlobalTid=thread,
            domainId=self._domain,
            connectionId=schema.FIRST_MSTX_ID + stretch.numbered(np.arange(count), count),
        )

    def _write_queue(self, tables: Tables, stretch: Stretch) -> None:
        launches, positions = self._launches, np.arange(self._count)
        ends = (("start", "end", launches["thread"]), ("dispatch", "issued", np.array(QUEUE_THREAD)))
        for side, (start, end, thread) in enumerate(ends):
            lists = stretch.numbered(self._first_queue_list + 2 * positions + side, self._lists)
            tables.insert(
                schema.PYTORCH_API,
                startNs=EPOCH_NS + stretch.driver_times(launches[start]),
                endNs=EPOCH_NS + stretch.driver_times(launches[end]),
                globalTid=_global_tid(stretch, thread),
                connectionId=lists,
                name=self._queue_names[side],
                type=schema.API_TYPES["queue"],
            )
            tables.insert(schema.CONNECTION_IDS, id=lists, connectionId=self._framework_links(stretch, positions))

    def _write_launches(self, tables: Tables, stretch: Stretch) -> None:
        launches, count = self._launches, self._count
        ids = launch_ids(stretch, np.arange(count + 1))
        tables.insert(
            schema.CONNECTION_IDS, id=stretch.numbered(launches["span"], self._lists), connectionId=ids[:, :-1]
        )
        start, end = (
            np.hstack([stretch.driver_times(launches[edge] + inset), stretch.host_times([self._sync[sync_edge]])])
            for edge, inset, sync_edge in (
                ("dispatch", INSIDE_DEQUEUE_NS, "start"),
                ("issued", -INSIDE_DEQUEUE_NS, "end"),
            )
        )
        is_sync = np.arange(count + 1) == count
        tables.insert(
            schema.CANN_API,
            startNs=EPOCH_NS + start,
            endNs=EPOCH_NS + end,
            type=np.where(is_sync, schema.API_TYPES["acl"], schema.API_TYPES["node"]),
            globalTid=_global_tid(stretch, np.where(is_sync, MAIN_THREAD, QUEUE_THREAD)),
            connectionId=ids,
            name=np.where(is_sync, self._synchronize, self._launch),
        )
