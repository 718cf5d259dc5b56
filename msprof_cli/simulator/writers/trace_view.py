"""A Chrome trace for each Ascend rank, laid out as torch_npu's trace_view.json."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from msprof_cli.arrays import Ints
from msprof_cli.simulator.comm.fabric import Route
from msprof_cli.simulator.comm.link import SubTask
from msprof_cli.simulator.kernel import Kernel
from msprof_cli.simulator.workload.job import STREAMS
from msprof_cli.simulator.workload.program import QUEUE_THREAD, SpanKind
from msprof_cli.simulator.workload.timeline import Stretch
from msprof_cli.simulator.writers.ascend_calls import HcclCalls, element_count, hccl_type
from msprof_cli.simulator.writers.ascend_host import REPLAY_CALL, cann_launch_times, queue_ends, replay_tasks
from msprof_cli.simulator.writers.events import ChromeWriter, json_members, track_names
from msprof_cli.simulator.writers.names import (
    EPOCH_NS,
    GRAPH_ID,
    UNKNOWN,
    ascend_connections,
    ascend_names,
    core_of,
    thread_ids,
)
from msprof_cli.simulator.writers.rank_folder import output_folder

# The file is a bare list of events, with no header, so a track of its own marks it as simulated.
_TRACKS = {"CANN": 7, "Ascend Hardware": 13, "HCCL": 15, "Simulated by msprof-cli": 31}
# On the HCCL track, a group's first lane has its calls, and the next have the planes of their sub-tasks.
_LANES_A_GROUP = 100


class TraceViewWriter(ChromeWriter):
    epoch_ns = EPOCH_NS

    def __init__(self, stretch: Stretch) -> None:
        super().__init__(stretch)
        self._pids = {name: self.pid * 1024 + track * 32 + stretch.device % 32 for name, track in _TRACKS.items()}
        self._ids = 1 + stretch.call_ids
        self._calls = HcclCalls(stretch)
        self._call_lanes = _LANES_A_GROUP * self._calls.group
        planes = np.array([task.plane for task in self._calls.tasks], int)
        self._task_lanes = self._call_lanes[self._calls.owners] + 1 + planes

    def write(self, folder: Path) -> None:
        path = output_folder(folder, self.stretch, "text") / "trace_view.json"
        hosts = (TraceViewWriter(part) if part.is_capture else self for part in self.stretch.on_host)
        events = chain(*(host.host_events() for host in hosts), self._kernels(), self._collectives())
        self.append(path, "[\n", events, self._footer())

    def _footer(self) -> str:
        hccl = self._pids["HCCL"]
        processes = {self.pid: "Python"} | {pid: name for name, pid in self._pids.items()}
        threads = {(self._pids["Ascend Hardware"], STREAMS["compute"]): f"Stream {STREAMS['compute']}"}
        threads |= {(hccl, at * _LANES_A_GROUP): f"Group {at} Communication" for at in range(len(self.stage.groups))}
        threads |= {(hccl, lane): f"Plane {lane % _LANES_A_GROUP - 1}" for lane in set(self._task_lanes.tolist())}
        return track_names(processes, threads) + "\n]\n"

    def host_events(self) -> Iterator[pa.Array]:
        stretch = self.stretch
        yield from self.framework("cpu_op")
        yield from self._replays() if stretch.is_replay else self._launches()
        start, end = stretch.span_times(stretch.host.spans_of(SpanKind.SYNC))
        arguments, cann = ('"connection_id":', self._ids[:, -1:]), self._pids["CANN"]
        yield self.spans(("AscendCL@aclrtSynchronizeDevice",), self.pid, (start, end), *arguments, pid=cann)
        if stretch.is_first and not stretch.is_capture:
            first_step = stretch.begin[:1], end[:1]
            yield self.spans(("Simulated",), 0, first_step, pid=self._pids["Simulated by msprof-cli"])

    def _replays(self) -> Iterator[pa.Array]:
        link, called = ('"connection_id":', self._ids[:, :1]), cann_launch_times(self.stretch)
        yield self.spans((f"AscendCL@{REPLAY_CALL}",), self.pid, called, *link, pid=self._pids["CANN"])
        for name, times in replay_tasks(self.stretch).items():
            task = f'"Model Id":{UNKNOWN},"Task Type":"{name}",'
            yield self.spans((name,), STREAMS["launch"], times, task, *link, pid=self._pids["Ascend Hardware"])

    def _launches(self) -> Iterator[pa.Array]:
        """The way of each launch: into the task queue, out of it on the queue's thread, and through CANN."""
        stretch, ids = self.stretch, self._ids[:, :-1]
        for phase, (action, threads, times) in zip(("s", "f"), queue_ends(stretch), strict=True):
            name, tids = (f"{action}@", self.program.leaves), thread_ids(stretch.rank, threads)
            yield self.spans(name, tids, times, '"correlation_id":', ids, cat=action.lower(), pid=self.pid)
            yield self.flow("async_task_queue", "enqueue_to_dequeue", phase, ids, times[0], self.pid, tids)

        cann = self._pids["CANN"]
        tid, times = thread_ids(stretch.rank, QUEUE_THREAD), cann_launch_times(stretch)
        yield self.spans(("Node@launch",), tid, times, '"level":"node","connection_id":', ids, pid=cann)

    def _device_work(self, at: Ints, names: object, track: str, lanes: Ints, *arguments: object) -> Iterator[pa.Array]:
        """The work of the launches `at`, and an arrow to each from its innermost op."""
        stretch, pid = self.stretch, self._pids[track]
        start, end = stretch.work_times(at)
        link = ',"connection_id":', 1 + ascend_connections(stretch)[:, at]
        yield self.spans((names,), lanes, (start, end), *arguments, *link, pid=pid)
        if stretch.is_replay:
            return
        ops = self.program.spans.iloc[self.program.launches["span"].iloc[at]]
        called, tids = stretch.host_times(ops["start"]), thread_ids(stretch.rank, ops["thread"])
        ids = EPOCH_NS + start  # As in real files.
        yield self.flow("async_npu", "torch_to_npu", "s", ids, called, self.pid, tids)
        yield self.flow("async_npu", "torch_to_npu", "f", ids, start, pid, lanes)

    def _kernels(self) -> Iterator[pa.Array]:
        at = np.flatnonzero(~self.stage.is_exchange)
        names, streams = ascend_names(self.program)[at].tolist(), self.stage.stream[at]
        cores = np.array([core_of(work) if isinstance(work, Kernel) else "" for work in self.program.works])
        task_types = cores[self.program.launches["work"].iloc[at]].tolist()
        model = GRAPH_ID if self.stretch.is_replay else UNKNOWN
        arguments = f'"Model Id":{model},"Task Type":"', task_types, '","Physic Stream Id":', streams
        return self._device_work(at, names, "Ascend Hardware", streams, *arguments)

    def _collectives(self) -> Iterator[pa.Array]:
        calls = self._calls
        if not calls.works:
            return
        of_call = {work: _call_arguments(route) for work, route in calls.routes.items()}
        arguments = [of_call[work] for work in calls.works]
        yield from self._device_work(calls.launches, calls.names(), "HCCL", self._call_lanes, arguments)
        of_task = {task: _task_arguments(task) for task in set(calls.tasks)}
        arguments = [of_task[task] for task in calls.tasks]
        names = [task.name for task in calls.tasks]
        yield self.spans((names,), self._task_lanes, calls.task_times(), arguments, pid=self._pids["HCCL"])


def _call_arguments(route: Route) -> str:
    return json_members(data_type=hccl_type(route.exchange), alg_type=route.algorithm, count=element_count(route))


def _task_arguments(task: SubTask) -> str:
    facts = {
        "dst rank": UNKNOWN if task.peer is None else task.peer,
        "transport type": task.transport,
        "size(Byte)": task.size_bytes,
        "link type": task.link or "INVALID_TYPE",
    }
    return json_members(**facts)
