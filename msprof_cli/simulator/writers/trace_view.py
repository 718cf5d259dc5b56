"""A Chrome trace for each Ascend rank, laid out as torch_npu's trace_view.json."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from msprof_cli.simulator.comm.link import SubTask
from msprof_cli.simulator.kernel import Kernel
from msprof_cli.simulator.workload.job import STREAMS, Job
from msprof_cli.simulator.workload.program import MAIN_THREAD, QUEUE_THREAD
from msprof_cli.simulator.workload.timeline import Stretch
from msprof_cli.simulator.writers import names
from msprof_cli.simulator.writers.ascend_calls import Calls, element_count, hccl_type
from msprof_cli.simulator.writers.ascend_host import INSIDE_DEQUEUE_NS, launch_ids
from msprof_cli.simulator.writers.ascend_schema import UNKNOWN
from msprof_cli.simulator.writers.events import Events, append, opening, track_names
from msprof_cli.simulator.writers.rank_folder import output_folder
from msprof_cli.trace.model import Ints

# The file is a bare list of events, so the mark is a track of its own.
_TRACKS = {"CANN": 7, "Ascend Hardware": 13, "HCCL": 15, "Simulated by msprof-cli": 31}
_LANES_A_GROUP = 100


class TraceViewWriter:
    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._folder = job, folder
        self._calls = {stage: Calls(job, stage) for stage in job.stages}

    def write(self, stretch: Stretch) -> None:
        events, rank = Events(stretch, names.EPOCH_NS), _Rank(self._job, stretch, self._calls[stretch.stage])
        append(
            output_folder(self._folder, self._job, stretch, "text") / "trace_view.json",
            chain(events.framework("cpu_op"), rank.queue(events), rank.kernels(events), rank.collectives(events)),
            before="[\n" if stretch.is_first else "",
            after=rank.footer() if stretch.is_last else "",
        )


class _Rank:
    def __init__(self, job: Job, stretch: Stretch, calls: Calls) -> None:
        self._stretch, self._stage, self._calls = stretch, stretch.stage, calls
        self._pid = names.process_id(stretch.rank)
        self._pids = {
            name: self._pid * 1024 + track * 32 + job.device(stretch.rank) % 32 for name, track in _TRACKS.items()
        }
        self._threads = np.asarray(names.thread_ids(stretch.rank, self._stage.program.launches["thread"].to_numpy(int)))
        self._ids = 1 + launch_ids(stretch, np.arange(len(self._stage.work) + 1))
        self._owners, self._tasks = calls.sub_tasks(stretch.rank)
        self._lanes = (
            np.array([1 + task.plane for task in self._tasks], int) + _LANES_A_GROUP * calls.group[self._owners]
        )

    def footer(self) -> str:
        hccl, lanes = self._pids["HCCL"], set(self._lanes.tolist())
        threads = {(self._pids["Ascend Hardware"], STREAMS["compute"]): f"Stream {STREAMS['compute']}"}
        threads |= {(hccl, at * _LANES_A_GROUP): f"Group {at} Communication" for at in range(len(self._stage.groups))}
        threads |= {(hccl, lane): f"Plane {lane % _LANES_A_GROUP - 1}" for lane in lanes}
        return track_names({self._pid: "Python"} | {pid: name for name, pid in self._pids.items()}, threads) + "\n]\n"

    def queue(self, events: Events) -> Iterator[pa.Array]:
        """The way of each launch: into the task queue, out of it on the queue's thread, and through CANN."""
        stretch, program, ids = self._stretch, self._stage.program, self._ids[:, :-1]
        launches, queue_thread = program.launches, names.thread_ids(stretch.rank, QUEUE_THREAD)
        ends = ("Enqueue", "s", "start", "end", self._threads), ("Dequeue", "f", "dispatch", "issued", queue_thread)
        for name, phase, first, last, tids in ends:
            start, end = stretch.driver_times(launches[first]), stretch.driver_times(launches[last])
            head, label = opening(cat=name.lower(), pid=self._pid), (f"{name}@", names.leaves(program))
            yield events.spans(head, label, tids, start, end, '"correlation_id":', ids)
            yield events.flow("async_task_queue", "enqueue_to_dequeue", phase, ids, start, self._pid, tids)

        head = opening(pid=self._pids["CANN"])
        start = stretch.driver_times(launches["dispatch"] + INSIDE_DEQUEUE_NS)
        end = stretch.driver_times(launches["issued"] - INSIDE_DEQUEUE_NS)
        yield events.spans(head, ("Node@launch",), queue_thread, start, end, '"level":"node","connection_id":', ids)
        start, end = (stretch.host_times([program.spans[edge].iloc[-1]]) for edge in ("start", "end"))
        main, arguments = names.thread_ids(stretch.rank, MAIN_THREAD), ('"connection_id":', self._ids[:, -1:])
        yield events.spans(head, ("AscendCL@aclrtSynchronizeDevice",), main, start, end, *arguments)
        if stretch.is_first:
            mark = opening(pid=self._pids["Simulated by msprof-cli"])
            yield events.spans(mark, ("Simulated",), 0, stretch.begin[:1], end[:1])

    def _links(self, events: Events, at: Ints, pid: int, tids: Ints) -> Iterator[pa.Array]:
        """From the innermost op to its work. As in real files, the id is the work's start."""
        program, start = self._stage.program, self._stretch.start[:, at]
        called = self._stretch.host_times(program.spans["start"].to_numpy()[program.launches["span"].to_numpy(int)[at]])
        ids = names.EPOCH_NS + start
        yield events.flow("async_npu", "torch_to_npu", "s", ids, called, self._pid, self._threads[at])
        yield events.flow("async_npu", "torch_to_npu", "f", ids, start, pid, tids)

    def kernels(self, events: Events) -> Iterator[pa.Array]:
        stretch, stage, pid = self._stretch, self._stage, self._pids["Ascend Hardware"]
        at, labels = np.flatnonzero(~stage.is_exchange), names.launch_names(stage.program, ascend=True)
        cores = [names.unit_of(work).core if isinstance(work, Kernel) else "" for work in stage.program.works]
        arguments = (
            *(f'"Model Id":{UNKNOWN},"Task Type":"', [cores[work] for work in stage.work[at]]),
            *('","Physic Stream Id":', stage.stream[at], ',"connection_id":', self._ids[:, at]),
        )
        name, times = ([labels[launch] for launch in at],), (stretch.start[:, at], stretch.end[:, at])
        yield events.spans(opening(pid=pid), name, stage.stream[at], *times, *arguments)
        yield from self._links(events, at, pid, stage.stream[at])

    def collectives(self, events: Events) -> Iterator[pa.Array]:
        stretch, calls, pid = self._stretch, self._calls, self._pids["HCCL"]
        at, lanes, details = calls.launches, _LANES_A_GROUP * calls.group, {}
        if not len(at):
            return
        for work in self._stage.exchanges:
            route = self._stage.route(work, stretch.rank)
            facts = {"data_type": hccl_type(route.exchange), "alg_type": route.algorithm, "count": element_count(route)}
            details[work] = opening(**facts)[1:]
        arguments = [details[work] for work in calls.works], ',"connection_id":', self._ids[:, at]
        times = stretch.start[:, at], stretch.end[:, at]
        yield events.spans(opening(pid=pid), (calls.names(stretch),), lanes, *times, *arguments)
        yield from self._links(events, at, pid, lanes)
        described = {task: _described(task) for task in set(self._tasks)}
        name, times = ([task.name for task in self._tasks],), calls.sub_task_times(stretch, self._owners, self._tasks)
        yield events.spans(opening(pid=pid), name, self._lanes, *times, [described[task] for task in self._tasks])


def _described(task: SubTask) -> str:
    facts = {
        "dst rank": UNKNOWN if task.peer is None else task.peer,
        "transport type": task.transport,
        "size(Byte)": task.size_bytes,
        "link type": task.link or "INVALID_TYPE",
    }
    return opening(**facts)[1:]
