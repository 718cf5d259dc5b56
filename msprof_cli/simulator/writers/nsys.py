"""An Nsight Systems SQLite export with a process for each rank, recorded with NVTX module ranges and `emit_nvtx`."""

from pathlib import Path

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from msprof_cli.simulator.workload.job import SimulatedJob
from msprof_cli.simulator.workload.program import AUTOGRAD_THREAD, MAIN_THREAD, SpanKind
from msprof_cli.simulator.workload.timeline import Stretch
from msprof_cli.simulator.writers.database import SIMULATED, StringPool, Tables, appending, define
from msprof_cli.simulator.writers.names import cuda_names, process_id, thread_ids
from msprof_cli.simulator.writers.text import joined
from msprof_cli.trace.model import Ints, Mask

NSYS_FILE = "gpu.sqlite"
_PUSH_POP = 59
_MACHINE_BIT = 1 << 48
_CUDA_STREAM_OFFSET = 5

_STRINGS = define("StringIds", "id:KEY value:TEXT")
_EXPORT = define("META_DATA_EXPORT", "name:TEXT value:TEXT")
_THREADS = define("ThreadNames", "nameId priority globalTid")
_GPUS = define("TARGET_INFO_GPU", "vmId id name:TEXT smCount cuDevice")
_RANGES = define(
    "NVTX_EVENTS",
    "start end eventType rangeId category color text:TEXT globalTid endGlobalTid textId domainId uint64Value "
    "int64Value doubleValue:REAL uint32Value int32Value floatValue:REAL jsonTextId jsonText:TEXT binaryData:TEXT",
)
_CALLS = define(
    "CUPTI_ACTIVITY_KIND_RUNTIME", "start end eventClass globalTid correlationId nameId returnValue callchainId"
)
_KERNELS = define(
    "CUPTI_ACTIVITY_KIND_KERNEL",
    "start end deviceId contextId greenContextId streamId correlationId globalPid demangledName shortName mangledName "
    "launchType cacheConfig registersPerThread gridX gridY gridZ blockX blockY blockZ staticSharedMemory "
    "dynamicSharedMemory localMemoryPerThread localMemoryTotal gridId sharedMemoryExecuted graphNodeId "
    "sharedMemoryLimitConfig",
)
# Launch geometry is not simulated. These fill the columns that real exports never leave empty.
_GEOMETRY = {"contextId": 1, "launchType": 1, "cacheConfig": 1, "registersPerThread": 64, "blockX": 256}
_GEOMETRY |= dict.fromkeys(("gridY", "gridZ", "blockY", "blockZ"), 1)
_GEOMETRY |= dict.fromkeys(("staticSharedMemory", "dynamicSharedMemory", "localMemoryPerThread", "localMemoryTotal"), 0)


def _global_pid(rank: int) -> int:
    return _MACHINE_BIT + (process_id(rank) << 24)


def _global_tid(rank: int, threads: npt.ArrayLike) -> Ints:
    return _global_pid(rank) + thread_ids(rank, threads)


class NsysWriter:
    def __init__(self, job: SimulatedJob, folder: Path) -> None:
        self._job, self._path = job, folder / NSYS_FILE
        self._strings = StringPool()
        self._cores = int(job.chip["hardware.matrix_cores"])
        self._kernel_names = {stage: self._strings.of(cuda_names(stage.program)) for stage in job.stages}
        self._launch, self._synchronize = self._strings.of(["cudaLaunchKernel_v7000", "cudaDeviceSynchronize_v3020"])
        with appending(self._path) as tables:
            self._write_description(tables)

    def _write_description(self, tables: Tables) -> None:
        job, ranks = self._job, list(range(self._job.layout.ranks))
        threads = {MAIN_THREAD: "python"}
        if job.programs[0].sequences:
            threads[AUTOGRAD_THREAD] = "pt_autograd_0"
        ids = np.array([_global_tid(rank, list(threads)) for rank in ranks])
        tables.insert(_THREADS, nameId=self._strings.of(threads.values()), priority=20, globalTid=ids)
        tables.insert(_EXPORT, name=["EXPORT_SCHEMA_VERSION", *SIMULATED], value=["3.20.2", *SIMULATED.values()])
        # An export covers one machine and states no ranks, so each rank gets the device of its own number.
        names = [f"NVIDIA {job.chip.name}"] * len(ranks)
        tables.insert(_GPUS, vmId=0, id=ranks, name=names, smCount=self._cores, cuDevice=ranks)
        self._strings.write(tables, _STRINGS)

    def write(self, stretch: Stretch) -> None:
        with appending(self._path) as tables:
            self._write_ranges(tables, stretch)
            self._write_launches(tables, stretch)

    def _write_ranges(self, tables: Tables, stretch: Stretch) -> None:
        program = stretch.stage.program
        spans = program.spans[program.spans["kind"] != SpanKind.SYNC]
        kind, sequence = spans["kind"].to_numpy(), spans["sequence"].to_numpy()
        start, end = stretch.span_times(spans)

        def suffix(applies: Mask, label: str, numbers: Ints) -> pa.Array:
            return pc.if_else(np.tile(applies, len(start)), joined(start.shape, label, numbers), "")

        text = joined(
            start.shape,
            spans["name"].tolist(),
            suffix(kind == SpanKind.STEP, "", stretch.steps),
            suffix(sequence >= 0, ", seq = ", stretch.numbered(sequence, program.sequences)),
            suffix(np.isin(kind, [SpanKind.OP, SpanKind.NODE]), ", op_id = ", stretch.all_numbered(len(spans))),
        )
        tids = _global_tid(stretch.rank, spans["thread"])
        tables.insert(_RANGES, start=start, end=end, eventType=_PUSH_POP, text=text, globalTid=tids, domainId=0)

    def _write_launches(self, tables: Tables, stretch: Stretch) -> None:
        stage, rank = stretch.stage, stretch.rank
        calls = stage.program.api_calls
        ids = 1 + stretch.call_ids
        tables.insert(
            _CALLS,
            start=stretch.host_times(calls["start"]),
            end=stretch.host_times(calls["end"]),
            eventClass=0,
            globalTid=_global_tid(rank, calls["thread"]),
            correlationId=ids,
            nameId=np.append(np.full(len(stage.work), self._launch), self._synchronize),
            returnValue=0,
        )
        tables.insert(
            _KERNELS,
            start=stretch.start,
            end=stretch.end,
            deviceId=rank,
            streamId=stage.stream + _CUDA_STREAM_OFFSET,
            correlationId=ids[:, :-1],
            globalPid=_global_pid(rank),
            demangledName=self._kernel_names[stage],
            shortName=self._kernel_names[stage],
            gridX=self._cores,
            gridId=ids[:, :-1],
            **_GEOMETRY,
        )
