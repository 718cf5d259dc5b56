"""What each vendor's profiler would record about the simulated work, whatever the format of the file."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from msprof_cli.arrays import Ints
from msprof_cli.simulator.comm.fabric import Exchange, Route
from msprof_cli.simulator.comm.link import SubTask
from msprof_cli.simulator.cost.demand import demand_of, is_vector
from msprof_cli.simulator.data import load
from msprof_cli.simulator.kernel import DTYPES, Kernel
from msprof_cli.simulator.workload.layout import Communicator
from msprof_cli.simulator.workload.program import COLLECTIVE_NAMES, MAIN_THREAD, QUEUE_THREAD, Program, Work
from msprof_cli.simulator.workload.timeline import Stretch, Times
from msprof_cli.simulator.writers.bulk import join_text

# 2026-01-01 00:00:00 UTC. A fixed date keeps the same seed giving the same content.
EPOCH_NS = 1_767_225_600 * 10**9
_FIRST_PID, _THREAD_SPACING = 4000, 100_000
# These times are made up. They only keep each event inside or after the one that it belongs to.
_CAPTURE_CALL_NS, _INSIDE_DEQUEUE_NS, _EXECUTE_NS = 200, 200, 500
REPLAY_CALL = "aclmdlRIExecuteAsync"
UNKNOWN = 0xFFFFFFFF  # Ascend's value for an id that does not apply.
GRAPH_ID = 48  # Any number would do.
NAMES = load("vendor_names")
ENUMS: dict[str, dict[str, int]] = {
    name: table["ids"] for name, table in load("ascend_tables").items() if "ids" in table
}
RANK_FOLDER = "simulated_{}_20260101000000000_ascend_pt"


def process_id(rank: int) -> int:
    return _FIRST_PID + rank


def thread_ids(rank: int, threads: npt.ArrayLike) -> Ints:
    """As on Linux, the main thread's id is the process's."""
    return process_id(rank) + np.asarray(threads, np.int64) * _THREAD_SPACING


def core_of(kernel: Kernel) -> str:
    if kernel.on_ai_cpu:
        return "AI_CPU"
    if is_vector(kernel):
        return "AI_VECTOR_CORE"
    return "AI_CORE" if kernel.op_type.startswith(("MatMul", "BatchMatMul")) else "MIX_AIC"


def _cuda_name(work: Work) -> str:
    if isinstance(work, Exchange):
        return f"ncclDevKernel_{COLLECTIVE_NAMES[work.op]['nccl_kernel']}"
    name = str(NAMES["cuda_kernels"].get(work.op_type, "vectorized_elementwise_kernel"))
    return f"{name}<{DTYPES[work.inputs[0].dtype].kineto}>" if work.inputs and "<" not in name else name


def cuda_names(program: Program) -> list[str]:
    return [_cuda_name(work) for work in program.launched]


def cuda_calls(stretch: Stretch) -> tuple[list[str], Ints, Times, Ints]:
    """The name, thread, times and correlation id of each call to the CUDA runtime."""
    calls, ids = stretch.host.api_calls, 1 + stretch.call_ids
    launch = "cudaGraphLaunch" if stretch.is_replay else "cudaLaunchKernel"
    names = [launch] * (len(calls) - 1) + ["cudaDeviceSynchronize"]
    threads, start, end = (calls[column].to_numpy(np.int64) for column in ("thread", "start", "end"))
    if stretch.is_capture:
        names += ["cudaStreamBeginCapture", "cudaStreamEndCapture"]
        edges = np.array([0, start[-1] - _CAPTURE_CALL_NS])
        threads, ids = np.append(threads, [MAIN_THREAD] * 2), np.hstack([ids, ids[:, -1:] + [1, 2]])
        start, end = np.append(start, edges), np.append(end, edges + _CAPTURE_CALL_NS // 2)
    return names, threads, (stretch.host_times(start), stretch.host_times(end)), ids


def cuda_correlations(stretch: Stretch) -> Ints:
    """For each kernel. Those of a replay share the id of its launch."""
    return np.broadcast_to(1 + stretch.call_ids[:, :-1], stretch.start.shape)


def ascend_connections(stretch: Stretch) -> Ints:
    """For each kernel or collective. In every replay it keeps the id of the launch that was captured."""
    launched = stretch.capture if stretch.is_replay else stretch
    return np.broadcast_to(launched.call_ids[:, :-1], stretch.start.shape)


def ascend_name(work: Work, leaf: str = "") -> str:
    """A collective's full name also has its group and number."""
    if isinstance(work, Exchange):
        return f"hcom_{COLLECTIVE_NAMES[work.op]['hcom']}_"
    return f"{leaf}_{work.op_type}{'AiCpu' if work.on_ai_cpu else ''}_{work.op_type}"


def ascend_names(program: Program) -> npt.NDArray[np.object_]:
    return np.array(list(map(ascend_name, program.launched, program.leaves)), object)


def group_name(communicator: Communicator) -> str:
    return f"group_name_{communicator.number}"


def input_dims(program: Program) -> dict[int, list[list[int]]]:
    """By span, the shapes that PyTorch would record for each op that launches one kernel."""
    launches = program.launches.drop_duplicates("span", keep=False)
    dims = {}
    for span, work in zip(launches["span"].tolist(), launches["work"].tolist(), strict=True):
        kernel, op = program.works[work], program.spans["name"][span]
        if isinstance(kernel, Kernel):
            dims[span] = [list(tensor.shape) for tensor in kernel.inputs]
            demand = demand_of(kernel) if op in ("aten::mm", "aten::matmul", "aten::linear") else None
            if demand:
                m, n, k = demand.sizes
                dims[span] = [[m, k], [n, k] if op == "aten::linear" else [k, n]]
    return dims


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


def hccl_type(exchange: Exchange) -> str:
    return "BFP16" if exchange.dtype == "bf16" else exchange.dtype.upper()


def element_count(route: Route) -> int:
    """HCCL counts one rank's share where the ranks hold different parts."""
    exchange = route.exchange
    if exchange.op in ("all_gather", "reduce_scatter", "all_to_all"):
        return exchange.elements // len(route.members)
    return exchange.elements * exchange.entries


class HcclCalls:
    """A rank's communication calls, as HCCL names and counts them."""

    def __init__(self, stretch: Stretch) -> None:
        self._stretch, stage = stretch, stretch.stage
        self.routes = {work: stage.route(work, stretch.rank) for work in stage.exchanges}
        # For each call of one step: its position among the launches, the program's works and the stage's groups.
        self.launches = np.flatnonzero(stage.is_exchange)
        self.works: list[int] = stage.work[self.launches].tolist()
        self.group = np.array([stage.groups.index(stage.exchanges[work].group) for work in self.works], np.int64)
        # The sub-tasks of one step, and the position of each one's call.
        tasks = {work: _with_greetings(route, stretch.rank) for work, route in self.routes.items()}
        self.tasks = [task for work in self.works for task in tasks[work]]
        self.owners = np.array([call for call, work in enumerate(self.works) for _ in tasks[work]], np.int64)

    def names(self) -> pa.Array:
        """Such as hcom_allReduce__503_7_1, for call 7 of the group whose name's hash ends in 503."""
        prefixes = [ascend_name(self.routes[work].exchange) for work in self.works]
        hashes = [zlib.crc32(group_name(communicator).encode()) for communicator in self._stretch.communicators]
        digits = [f"{hashes[group] % 1000:03}" for group in self.group]
        numbers = self._stretch.steps * np.bincount(self.group)[self.group]
        for group in np.unique(self.group):
            numbers[:, self.group == group] += np.arange((self.group == group).sum())
        return join_text(numbers.shape, prefixes, "_", digits, "_", numbers, "_1")

    def task_times(self) -> Times:
        stretch, at = self._stretch, self.launches[self.owners]
        from_arrival, *offsets = np.array([(task.from_arrival, task.start_ns, task.end_ns) for task in self.tasks]).T
        start, end = (stretch.ready[:, at] + (offset * stretch.pace).astype(np.int64) for offset in offsets)
        start = np.where(from_arrival, stretch.start[:, at], start)
        # A greeting ends when its own peer has come, and the wait for other servers begins once all of those have.
        greetings = np.flatnonzero([task.from_arrival and task.plane > 0 for task in self.tasks])
        if len(greetings):
            peers = [self.routes[self.works[self.owners[n]]].members[self.tasks[n].peer or 0] for n in greetings]
            answered = stretch.begin + stretch.stage_starts[:, np.array(peers) - stretch.stage.ranks[0], at[greetings]]
            end[:, greetings] = np.maximum(start[:, greetings], answered)
            calls, first = np.unique(self.owners[greetings], return_index=True)
            start[:, np.searchsorted(self.owners, calls)] = np.maximum.reduceat(end[:, greetings], first, axis=1)
        return start, end


def _with_greetings(route: Route, rank: int) -> list[SubTask]:
    """As in real captures, a mesh begins by waiting for each of its peers at once."""
    waiting, *tasks = route.tasks(rank)
    if route.legs[0].algorithm != "mesh":
        return [waiting, *tasks]
    index = route.members.index(rank)
    greetings = [waiting._replace(peer=peer, plane=plane) for plane, peer in enumerate(route.legs[0].peers(index), 1)]
    return [waiting._replace(peer=route.legs[-1].peers(index)[0]), *greetings, *tasks]


def metadata_of(stretch: Stretch) -> dict[str, Any]:
    layout, rank = stretch.stage.job.layout, stretch.rank
    arguments = {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "data_parallel_size": layout.dp,
        "context_parallel_size": 1,
        "expert_model_parallel_size": layout.ep,
        "sequence_parallel": False,
        "rank": rank,
        "world_size": layout.ranks,
    }
    groups = {}
    for group in stretch.communicators:
        members = group.members
        groups[group_name(group)] = {
            "group_name": group.role,
            "group_rank": members.index(rank),
            "global_ranks": members,
        }
    return {"distributed_args": arguments, "parallel_group_info": groups}


def output_folder(root: Path, stretch: Stretch, export_type: str) -> Path:
    """Where the rank's files go. It is made, with its notes, for the rank's first steps."""
    folder = root / RANK_FOLDER.format(process_id(stretch.rank))
    output = folder / "ASCEND_PROFILER_OUTPUT"
    if stretch.is_first:
        output.mkdir(parents=True)
        common = {
            "activities": ["ProfilerActivity.CPU", "ProfilerActivity.NPU"],
            "schedule": {"wait": 0, "active": stretch.stage.job.steps, "warmup": 0, "repeat": 1, "skip_first": 0},
            **dict.fromkeys(("record_shapes", "profile_memory", "with_stack", "with_flops"), False),
            "with_modules": export_type == "text",
        }
        mstx = dict.fromkeys(("_mstx", "_msprof_tx"), export_type == "db")
        experimental = {"_profiler_level": "Level1", **mstx, "_export_type": [export_type]}
        config = {"common_config": common, "experimental_config": experimental}
        info = {"config": config, "rank_id": stretch.rank, "simulated": True}
        (folder / f"profiler_info_{stretch.rank}.json").write_text(json.dumps(info, indent=2) + "\n")
        (folder / "profiler_metadata.json").write_text(json.dumps(metadata_of(stretch)) + "\n")
    return output
