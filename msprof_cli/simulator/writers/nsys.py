"""An Nsight Systems SQLite export with a process for each rank, recorded with NVTX module ranges and `emit_nvtx`."""

from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import sqlalchemy as sa

from msprof_cli.simulator.workload.job import Job, Stage
from msprof_cli.simulator.workload.program import AUTOGRAD_THREAD, MAIN_THREAD, Span
from msprof_cli.simulator.workload.timeline import Stretch
from msprof_cli.simulator.writers.database import SIMULATED, Strings, Tables, appending, define
from msprof_cli.simulator.writers.names import launch_names, process_id, thread_ids
from msprof_cli.simulator.writers.text import joined
from msprof_cli.trace.model import Ints

NSYS_FILE = "gpu.sqlite"
_PUSH_POP = 59
_MACHINE_BIT = 1 << 48
_CUDA_STREAM_OFFSET = 5

METADATA = sa.MetaData()
_STRINGS = define(METADATA, "StringIds", "id:KEY value:TEXT")
_EXPORT = define(METADATA, "META_DATA_EXPORT", "name:TEXT value:TEXT")
_THREADS = define(METADATA, "ThreadNames", "nameId priority globalTid")
_GPUS = define(METADATA, "TARGET_INFO_GPU", "vmId id name:TEXT smCount cuDevice")
_RANGES = define(
    METADATA,
    "NVTX_EVENTS",
    "start end eventType rangeId category color text:TEXT globalTid endGlobalTid textId domainId uint64Value "
    "int64Value doubleValue:REAL uint32Value int32Value floatValue:REAL jsonTextId jsonText:TEXT binaryData:TEXT",
)
_CALLS = define(
    METADATA,
    "CUPTI_ACTIVITY_KIND_RUNTIME",
    "start end eventClass globalTid correlationId nameId returnValue callchainId",
)
_KERNELS = define(
    METADATA,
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


def _global_tid(rank: int, threads: Ints | int) -> Ints | int:
    return _global_pid(rank) + thread_ids(rank, threads)


class NsysWriter:
    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._path, self._strings = job, folder / NSYS_FILE, Strings()
        self._cores = int(job.chip["hardware.matrix_cores"])
        self._kernel_names: dict[Stage, Ints] = {
            stage: self._strings.of(launch_names(stage.program, ascend=False)) for stage in job.stages
        }
        self._launch, self._synchronize = self._strings.of(["cudaLaunchKernel_v7000", "cudaDeviceSynchronize_v3020"])
        with appending(self._path) as tables:
            self._write_description(tables)

    def _write_description(self, tables: Tables) -> None:
        job, ranks = self._job, range(self._job.layout.ranks)
        threads = {MAIN_THREAD: "python"} | ({AUTOGRAD_THREAD: "pt_autograd_0"} if job.programs[0].sequences else {})
        ids = np.array([[_global_tid(rank, thread) for thread in threads] for rank in ranks])
        tables.insert(_THREADS, nameId=self._strings.of(threads.values()), priority=20, globalTid=ids)
        tables.insert(_EXPORT, name=["EXPORT_SCHEMA_VERSION", SIMULATED[0]], value=["3.20.2", SIMULATED[1]])
        # An export covers one machine and states no ranks, so each rank gets the device of its own number.
        devices = list(ranks)
        names = [f"NVIDIA {job.chip.name}"] * len(devices)
        tables.insert(_GPUS, vmId=0, id=devices, name=names, smCount=self._cores, cuDevice=devices)
        tables.insert(_STRINGS, id=list(self._strings.ids.values()), value=list(self._strings.ids))

    def write(self, stretch: Stretch) -> None:
        with appending(self._path) as tables:
            self._write_ranges(tables, stretch)
            self._write_launches(tables, stretch)

    def _write_ranges(self, tables: Tables, stretch: Stretch) -> None:
        program = stretch.stage.program
        spans = program.spans[program.spans["kind"] != Span.SYNC]
        kind, sequence, shape = spans["kind"].to_numpy(), spans["sequence"].to_numpy(), (len(stretch.steps), len(spans))
        suffixes = (
            (kind == Span.STEP, "", stretch.steps),
            (sequence >= 0, ", seq = ", stretch.numbered(sequence, program.sequences)),
            (np.isin(kind, [Span.OP, Span.NODE]), ", op_id = ", stretch.numbered(spans.index, len(spans))),
        )
        parts = (
            pc.if_else(np.tile(has, shape[0]), joined(shape, label, numbers), "") for has, label, numbers in suffixes
        )
        tables.insert(
            _RANGES,
            start=stretch.host_times(spans["start"]),
            end=stretch.host_times(spans["end"]),
            eventType=_PUSH_POP,
            text=joined(shape, spans["name"].tolist(), *parts),
            globalTid=_global_tid(stretch.rank, spans["thread"].to_numpy()),
            domainId=0,
        )

    def _write_launches(self, tables: Tables, stretch: Stretch) -> None:
        stage, rank = stretch.stage, stretch.rank
        launches, sync, count = stage.program.launches, stage.program.spans.iloc[-1], len(stage.work)
        ids = 1 + stretch.numbered(np.arange(count + 1), count + 1)
        tables.insert(
            _CALLS,
            start=stretch.host_times([*launches["start"], sync["start"]]),
            end=stretch.host_times([*launches["end"], sync["end"]]),
            eventClass=0,
            globalTid=_global_tid(rank, np.append(launches["thread"], MAIN_THREAD)),
            correlationId=ids,
            nameId=np.append(np.full(count, self._launch), self._synchronize),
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
