"""A Chrome trace for each rank: as PyTorch's profiler lays it out on a GPU, and as torch_npu's trace_view.json."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from msprof_cli.arrays import Ints
from msprof_cli.simulator.comm.fabric import Exchange, Route
from msprof_cli.simulator.comm.link import SubTask
from msprof_cli.simulator.kernel import DTYPES, Kernel
from msprof_cli.simulator.workload.job import STREAMS
from msprof_cli.simulator.workload.program import COLLECTIVE_NAMES, QUEUE_THREAD, SpanKind
from msprof_cli.simulator.workload.timeline import Stretch, Times
from msprof_cli.simulator.writers import records
from msprof_cli.simulator.writers.bulk import concatenate, join_text, microseconds
from msprof_cli.simulator.writers.records import EPOCH_NS, GRAPH_ID, UNKNOWN, thread_ids

_Parts = tuple[Any, ...]
"""The pieces of a text, as `join_text` takes them."""
KINETO_FILE = "rank{}.pt.trace.json"
# The file is a bare list of events, with no header, so a track of its own marks it as simulated.
_TRACKS = {"CANN": 7, "Ascend Hardware": 13, "HCCL": 15, "Simulated by msprof-cli": 31}
# On the HCCL track, a group's first lane has its calls, and the next have the planes of their sub-tasks.
_LANES_A_GROUP = 100


def _json_members(**fields: Any) -> str:
    """A JSON object without its braces, so that more members can follow."""
    return json.dumps(fields, separators=(",", ":"))[1:-1]


def _track_names(processes: dict[int, str], threads: dict[tuple[int, int], str]) -> str:
    """The last events of a file, with no comma after them."""
    names = [("process_name", pid, 0, name) for pid, name in processes.items()]
    names += [("thread_name", pid, tid, name) for (pid, tid), name in threads.items()]
    return ",\n".join(
        json.dumps({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}})
        for what, pid, tid, name in names
    )


class _ChromeWriter:
    """Adds one stretch to its rank's trace. This is the part that both vendors' layouts share."""

    epoch_ns = 0
    """If set, times count from 1970 and are strings, since a double would lose their decimals."""

    def __init__(self, stretch: Stretch) -> None:
        self.stretch, self.stage, self.program = stretch, stretch.stage, stretch.program
        self.pid = records.process_id(stretch.rank)

    def append(self, path: Path, header: str, batches: Iterable[pa.Array], footer: str) -> None:
        with path.open("ab") as file:
            if self.stretch.is_first:
                file.write(header.encode())
            file.writelines(map(concatenate, batches))
            if self.stretch.is_last:
                file.write(footer.encode())

    def _timestamp(self, time: Ints) -> _Parts:
        quote = '"' if self.epoch_ns else ""
        return f',"ts":{quote}', microseconds(self.epoch_ns + time), quote

    def spans(self, name: _Parts, tids: Ints | int, times: Times, *arguments: Any, **fields: Any) -> pa.Array:
        """Complete events. `arguments` are the pieces of their `args`, and `fields` are the same for all."""
        start, end = times
        head = "{", _json_members(**fields), ',"ph":"X","name":"', *name, '","tid":', tids
        timing = *self._timestamp(start), ',"dur":', microseconds(end - start)
        return join_text(start.shape, *head, *timing, ',"args":{', *arguments, "}},\n")

    def flow(self, category: str, name: str, phase: str, ids: Ints, time: Ints, pid: int, tids: Ints | int) -> pa.Array:
        """One end of some arrows: their start if `phase` is "s", and their finish if it is "f"."""
        binding = {"bp": "e"} if phase == "f" else {}
        head = _json_members(ph=phase, cat=category, name=name, pid=pid, **binding)
        return join_text(time.shape, "{", head, ',"tid":', tids, ',"id":', ids, *self._timestamp(time), "},\n")

    def host_spans(self, rows: pd.DataFrame, category: str, name: _Parts, *arguments: Any) -> pa.Array:
        tids = thread_ids(self.stretch.rank, rows["thread"])
        return self.spans(name, tids, self.stretch.span_times(rows), *arguments, cat=category, pid=self.pid)

    def framework(self, step_category: str, dims: Mapping[int, object] | None = None) -> Iterator[pa.Array]:
        """PyTorch's own events: steps, modules, ops and autograd's links."""
        stretch, spans_of = self.stretch, self.stretch.host.spans_of
        if not stretch.is_capture:
            yield self.host_spans(spans_of(SpanKind.STEP), step_category, ("ProfilerStep#", stretch.steps))
        modules = spans_of(SpanKind.MODULE)
        name = "nn.Module: ", modules["name"].tolist(), "_", modules["instance"].to_numpy()
        yield self.host_spans(modules, "python_function", name)
        ops = spans_of(SpanKind.OP, SpanKind.NODE)

        def dims_text(spans: pd.DataFrame, before: str) -> list[str]:
            return [f'{before}"Input Dims":{dims[span]}' if dims and span in dims else "" for span in spans.index]

        unlinked = ops[ops["sequence"] < 0]
        yield self.host_spans(unlinked, "cpu_op", (unlinked["name"].tolist(),), dims_text(unlinked, ""))
        for phase, kind in (("s", SpanKind.OP), ("f", SpanKind.NODE)):
            linked = ops[(ops["kind"] == kind) & (ops["sequence"] >= 0)]
            numbers = stretch.numbered(linked["sequence"], self.program.sequences)
            arguments = '"Sequence number":', numbers, f',"Fwd thread id":{int(kind == SpanKind.NODE)}'
            yield self.host_spans(linked, "cpu_op", (linked["name"].tolist(),), *arguments, dims_text(linked, ","))
            tids = thread_ids(stretch.rank, linked["thread"])
            yield self.flow("fwdbwd", "fwdbwd", phase, numbers + 1, stretch.host_times(linked["start"]), self.pid, tids)


class KinetoWriter(_ChromeWriter):
    def write(self, folder: Path) -> None:
        events = chain(*(KinetoWriter(part).host_events() for part in self.stretch.on_host), self._kernels())
        self.append(folder / KINETO_FILE.format(self.stretch.rank), self._header(), events, self._footer())

    def _header(self) -> str:
        job, rank = self.stage.job, self.stretch.rank
        groups = [
            {"pg_name": str(number), "pg_desc": role, "pg_size": len(members), "ranks": members}
            for number, role, members in self.stretch.communicators
        ]
        head = _json_members(
            schemaVersion=1,
            simulated=True,
            deviceProperties=[{"id": self.stretch.device, "name": f"NVIDIA {job.chip.name}"}],
            distributedInfo={"backend": "nccl", "rank": rank, "world_size": job.layout.ranks, "pg_config": groups},
            baseTimeNanoseconds=EPOCH_NS,
        )
        return "{" + head + ',"traceEvents":[\n'

    def _footer(self) -> str:
        device = self.stretch.device
        processes = {self.pid: "python", device: f"{self.stage.job.chip.name} (simulated)"}
        threads = {(device, STREAMS[stream]): stream for stream in ("compute", *self.stage.groups)}
        return _track_names(processes, threads) + "\n]}\n"

    def host_events(self) -> Iterator[pa.Array]:
        stretch = self.stretch
        yield from self.framework("user_annotation", None if stretch.is_replay else records.input_dims(self.program))
        names, threads, times, ids = records.cuda_calls(stretch)
        tids = thread_ids(stretch.rank, threads)
        yield self.spans((names,), tids, times, '"correlation":', ids, cat="cuda_runtime", pid=self.pid)

    def _kernels(self) -> Iterator[pa.Array]:
        stretch, stage = self.stretch, self.stage
        launches, device, ids = stretch.host.launches, stretch.device, records.cuda_correlations(stretch)
        node = (f',"graph id":{GRAPH_ID},"graph node id":', np.arange(len(stage.work))) if stretch.is_replay else ()
        details = {at: self._collective(exchange) for at, exchange in stage.exchanges.items()}
        extras = [details.get(at, "") for at in stage.work.tolist()]
        arguments = f'"device":{device},"stream":', stage.stream, ',"correlation":', ids, *node, extras
        times = stretch.start, stretch.end
        yield self.spans((records.cuda_names(self.program),), stage.stream, times, *arguments, cat="kernel", pid=device)
        tids, called = thread_ids(stretch.rank, launches["thread"]), stretch.host_times(launches["start"])
        yield self.flow("ac2g", "ac2g", "s", 1 + stretch.call_ids[:, :-1], called, self.pid, tids)
        yield self.flow("ac2g", "ac2g", "f", ids, stretch.start, device, stage.stream)

    def _collective(self, exchange: Exchange) -> str:
        """The further arguments of a communication kernel."""
        number, role, members = self.stage.job.layout.communicator(exchange.group, self.stretch.rank)
        elements, share = exchange.elements * exchange.entries, exchange.elements // len(members)
        details = {
            "Collective name": COLLECTIVE_NAMES[exchange.op]["kineto"],
            "dtype": DTYPES[exchange.dtype].kineto,
            "In msg nelems": share if exchange.op == "all_gather" else elements,
            "Out msg nelems": share if exchange.op == "reduce_scatter" else elements,
            "Group size": len(members),
            "Process Group Name": str(number),
            "Process Group Description": role,
            "Process Group Ranks": str(list(members)),
        }
        if exchange.is_point_to_point:
            details["Dst Rank" if exchange.op == "send" else "Src Rank"] = 1 - members.index(self.stretch.rank)
        return "," + _json_members(**details)


class TraceViewWriter(_ChromeWriter):
    epoch_ns = EPOCH_NS

    def __init__(self, stretch: Stretch) -> None:
        super().__init__(stretch)
        # torch_npu packs the process, the track and the device into the id of a track.
        self._pids = {name: self.pid * 1024 + track * 32 + stretch.device % 32 for name, track in _TRACKS.items()}
        self._ids = 1 + stretch.call_ids
        self._calls = records.HcclCalls(stretch)
        self._call_lanes = _LANES_A_GROUP * self._calls.group
        planes = np.array([task.plane for task in self._calls.tasks], int)
        self._task_lanes = self._call_lanes[self._calls.owners] + 1 + planes

    def write(self, folder: Path) -> None:
        path = records.output_folder(folder, self.stretch, "text") / "trace_view.json"
        hosts = (TraceViewWriter(part) if part.is_capture else self for part in self.stretch.on_host)
        events = chain(*(host.host_events() for host in hosts), self._kernels(), self._collectives())
        self.append(path, "[\n", events, self._footer())

    def _footer(self) -> str:
        hccl = self._pids["HCCL"]
        processes = {self.pid: "Python"} | {pid: name for name, pid in self._pids.items()}
        threads = {(self._pids["Ascend Hardware"], STREAMS["compute"]): f"Stream {STREAMS['compute']}"}
        threads |= {(hccl, at * _LANES_A_GROUP): f"Group {at} Communication" for at in range(len(self.stage.groups))}
        threads |= {(hccl, lane): f"Plane {lane % _LANES_A_GROUP - 1}" for lane in set(self._task_lanes.tolist())}
        return _track_names(processes, threads) + "\n]\n"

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
        link, called = ('"connection_id":', self._ids[:, :1]), records.cann_launch_times(self.stretch)
        yield self.spans((f"AscendCL@{records.REPLAY_CALL}",), self.pid, called, *link, pid=self._pids["CANN"])
        for name, times in records.replay_tasks(self.stretch).items():
            task = f'"Model Id":{UNKNOWN},"Task Type":"{name}",'
            yield self.spans((name,), STREAMS["launch"], times, task, *link, pid=self._pids["Ascend Hardware"])

    def _launches(self) -> Iterator[pa.Array]:
        """The way of each launch: into the task queue, out of it on the queue's thread, and through CANN."""
        stretch, ids = self.stretch, self._ids[:, :-1]
        for phase, (action, threads, times) in zip(("s", "f"), records.queue_ends(stretch), strict=True):
            name, tids = (f"{action}@", self.program.leaves), thread_ids(stretch.rank, threads)
            yield self.spans(name, tids, times, '"correlation_id":', ids, cat=action.lower(), pid=self.pid)
            yield self.flow("async_task_queue", "enqueue_to_dequeue", phase, ids, times[0], self.pid, tids)

        cann = self._pids["CANN"]
        tid, times = thread_ids(stretch.rank, QUEUE_THREAD), records.cann_launch_times(stretch)
        yield self.spans(("Node@launch",), tid, times, '"level":"node","connection_id":', ids, pid=cann)

    def _device_work(self, at: Ints, names: object, track: str, lanes: Ints, *arguments: object) -> Iterator[pa.Array]:
        """The work of the launches `at`, and an arrow to each from its innermost op."""
        stretch, pid = self.stretch, self._pids[track]
        start, end = stretch.work_times(at)
        link = ',"connection_id":', 1 + records.ascend_connections(stretch)[:, at]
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
        names, streams = records.ascend_names(self.program)[at].tolist(), self.stage.stream[at]
        cores = np.array([records.core_of(work) if isinstance(work, Kernel) else "" for work in self.program.works])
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
    return _json_members(
        data_type=records.hccl_type(route.exchange), alg_type=route.algorithm, count=records.element_count(route)
    )


def _task_arguments(task: SubTask) -> str:
    facts = {
        "dst rank": UNKNOWN if task.peer is None else task.peer,
        "transport type": task.transport,
        "size(Byte)": task.size_bytes,
        "link type": task.link or "INVALID_TYPE",
    }
    return _json_members(**facts)
