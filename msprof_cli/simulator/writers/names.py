"""What each vendor's profiler would call the simulated work, and the ids of its processes."""

import zlib

import numpy as np
import numpy.typing as npt

from msprof_cli.arrays import Ints
from msprof_cli.simulator.comm.fabric import Exchange
from msprof_cli.simulator.cost.demand import demand_of
from msprof_cli.simulator.data import load
from msprof_cli.simulator.kernel import DTYPES, Kernel
from msprof_cli.simulator.workload.layout import Communicator
from msprof_cli.simulator.workload.program import COLLECTIVE_NAMES, MAIN_THREAD, Program, Work
from msprof_cli.simulator.workload.timeline import Stretch, Times

# 2026-01-01 00:00:00 UTC. A fixed date keeps the same seed giving the same content.
EPOCH_NS = 1_767_225_600 * 10**9
_FIRST_PID, _THREAD_SPACING = 4000, 100_000
_CAPTURE_CALL_NS = 200
UNKNOWN = 0xFFFFFFFF  # Ascend's value for an id that does not apply.
GRAPH_ID = 48  # Any number would do.
NAMES = load("vendor_names")
ENUMS: dict[str, dict[str, int]] = {
    name: table["ids"] for name, table in load("ascend_tables").items() if "ids" in table
}


def process_id(rank: int) -> int:
    return _FIRST_PID + rank


def thread_ids(rank: int, threads: npt.ArrayLike) -> Ints:
    """As on Linux, the main thread's id is the process's."""
    return process_id(rank) + np.asarray(threads, np.int64) * _THREAD_SPACING


def core_of(kernel: Kernel) -> str:
    demand = demand_of(kernel)
    if kernel.on_ai_cpu:
        return "AI_CPU"
    if demand is None or demand.family == "vector":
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


def group_digits(communicator: Communicator) -> str:
    """Three digits of a hash of the group's name, which HCCL puts in the name of each call."""
    return f"{zlib.crc32(group_name(communicator).encode()) % 1000:03}"


def input_dims(program: Program) -> dict[int, list[list[int]]]:
    """By span, the shapes that PyTorch would record for each op that launches one kernel."""
    launches = program.launches.drop_duplicates("span", keep=False)
    dims = {}
    for span, work in zip(launches["span"].tolist(), launches["work"].tolist(), strict=True):
        kernel, op = program.works[work], program.spans["name"][span]
        if isinstance(kernel, Kernel):
            dims[span] = [list(tensor.shape) for tensor in kernel.inputs]
            if op in ("aten::mm", "aten::matmul", "aten::linear") and (demand := demand_of(kernel)):
                m, n, k = demand.sizes
                dims[span] = [[m, k], [n, k] if op == "aten::linear" else [k, n]]
    return dims
