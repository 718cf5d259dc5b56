"""The host's rows of an Ascend database: ops, module ranges, the task queue, launches, and the links between them."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from msprof_cli.arrays import Ints
from msprof_cli.simulator.workload.program import MAIN_THREAD, QUEUE_THREAD, Program, SpanKind
from msprof_cli.simulator.workload.timeline import Stretch, Times
from msprof_cli.simulator.writers.database import StringPool, Tables
from msprof_cli.simulator.writers.names import ENUMS, EPOCH_NS, process_id, thread_ids

REPLAY_CALL = "aclmdlRIExecuteAsync"
_INSIDE_DEQUEUE_NS, _EXECUTE_NS = 200, 500
_FIRST_LINK_ID, _FIRST_MSTX_ID = 5 * 2**28, 4_000_000_001
_API_TYPES = ENUMS["ENUM_API_TYPE"]


def time_columns(times: Times) -> dict[str, Ints]:
    return {"startNs": EPOCH_NS + times[0], "endNs": EPOCH_NS + times[1]}


def queue_ends(stretch: Stretch) -> Iterator[tuple[str, Any, Times]]:
    """The name, threads and times of the launches as they enter the task queue, and as they leave it."""
    launches = stretch.host.launches
    entering = stretch.driver_times(launches["start"]), stretch.driver_times(launches["end"])
    yield "Enqueue", launches["thread"], entering
    leaving = stretch.driver_times(launches["dispatch"]), stretch.driver_times(launches["issued"])
    yield "Dequeue", QUEUE_THREAD, leaving


def cann_launch_times(stretch: Stretch) -> Times:
    """CANN's launch lies just inside the dequeue."""
    launches = stretch.host.launches
    start, end = launches["dispatch"] + _INSIDE_DEQUEUE_NS, launches["issued"] - _INSIDE_DEQUEUE_NS
    return stretch.driver_times(start), stretch.driver_times(end)


def replay_tasks(stretch: Stretch) -> dict[str, Times]:
    """The tasks of a graph's launch: one starts the graph, and the next waits for its end."""
    issued = stretch.driver_times(stretch.host.launches["issued"])
    started = issued + _EXECUTE_NS
    return {"MODEL_EXECUTE": (issued, started), "NOTIFY_WAIT": (started, stretch.end.max(axis=1, keepdims=True))}


def _global_tids(stretch: Stretch, threads: Any) -> Ints:
    return (process_id(stretch.rank) << 32) + thread_ids(stretch.rank, threads)


class HostRows:
    def __init__(self, program: Program, strings: StringPool, framework: StringPool, *, replays: bool = False) -> None:
        self._program, self._launches = program, len(program.launches)
        self._ops, self._modules = program.spans_of(SpanKind.OP, SpanKind.NODE), program.spans_of(SpanKind.MODULE)
        self._op_names, self._module_names = framework.of(self._ops["name"]), strings.of(self._modules["name"])
        queued = [] if replays else program.leaves
        self._queue_names = [framework.of(f"{end}@{leaf}" for leaf in queued) for end in ("Enqueue", "Dequeue")]
        self._launch, self._synchronize, self._domain = strings.of(
            [REPLAY_CALL if replays else "launch", "aclrtSynchronizeDevice", "Module"]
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
        times = time_columns(stretch.span_times(self._program.spans_of(SpanKind.STEP)))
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
            **time_columns(stretch.span_times(self._ops)),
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
            **time_columns(stretch.span_times(self._modules)),
        )

    def _write_queue(self, tables: Tables, stretch: Stretch, lists: Ints, links: Ints) -> None:
        for side, (_, threads, times) in enumerate(queue_ends(stretch)):
            tables.insert(
                "PYTORCH_API",
                globalTid=_global_tids(stretch, threads),
                connectionId=lists[:, side::2],
                name=self._queue_names[side],
                type=_API_TYPES["queue"],
                **time_columns(times),
            )
            tables.insert("CONNECTION_IDS", id=lists[:, side::2], connectionId=links)

    def _write_calls(self, tables: Tables, stretch: Stretch) -> None:
        sync_times = stretch.span_times(self._program.spans_of(SpanKind.SYNC))
        start, end = np.concatenate([cann_launch_times(stretch), sync_times], axis=-1)
        is_sync = np.arange(self._launches + 1) == self._launches
        is_direct = is_sync | stretch.is_replay
        tables.insert(
            "CANN_API",
            type=np.where(is_direct, _API_TYPES["acl"], _API_TYPES["node"]),
            globalTid=_global_tids(stretch, np.where(is_direct, MAIN_THREAD, QUEUE_THREAD)),
            connectionId=stretch.call_ids,
            name=np.where(is_sync, self._synchronize, self._launch),
            **time_columns((start, end)),
        )
