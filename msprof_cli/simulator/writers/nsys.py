"""An Nsight Systems SQLite export with a process for each rank, recorded with NVTX module ranges and `emit_nvtx`."""

from functools import partial
from pathlib import Path

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from msprof_cli.arrays import Ints, Mask
from msprof_cli.simulator.workload.job import SimulatedJob
from msprof_cli.simulator.workload.program import AUTOGRAD_THREAD, MAIN_THREAD, SpanKind
from msprof_cli.simulator.workload.timeline import Stretch
from msprof_cli.simulator.writers import records
from msprof_cli.simulator.writers.bulk import SIMULATED, StringPool, Tables, appending, join_text
from msprof_cli.simulator.writers.records import process_id, thread_ids

NSYS_FILE = "gpu.sqlite"
_SCHEMA = "nsys_tables"
# These are as in real exports, where the compute stream is number 7.
_MACHINE_BIT, _PID_SHIFT, _CUDA_STREAM_OFFSET = 1 << 48, 24, 5
_CALL_VERSIONS = {"cudaLaunchKernel": 7000, "cudaDeviceSynchronize": 3020}
_GRAPH_CALL_VERSIONS = dict.fromkeys(("cudaGraphLaunch", "cudaStreamBeginCapture", "cudaStreamEndCapture"), 10000)
# A node's id has that of its graph in the high half. Instantiating a graph clones it.
_CAPTURED_NODES, _CLONED_NODES = 1 << 32, 2 << 32


def _global_pid(rank: int) -> int:
    return _MACHINE_BIT + (process_id(rank) << _PID_SHIFT)


def _global_tid(rank: int, threads: npt.ArrayLike) -> Ints:
    return _global_pid(rank) + thread_ids(rank, threads)


class NsysWriter:
    def __init__(self, job: SimulatedJob, folder: Path) -> None:
        self._job, self._path = job, folder / NSYS_FILE
        self._strings = StringPool()
        self._cores = int(job.chip["hardware.matrix_cores"])
        self._kernel_names = {stage: self._strings.of(records.cuda_names(stage.program)) for stage in job.stages}
        versions = _CALL_VERSIONS | (_GRAPH_CALL_VERSIONS if job.replay else {})
        self._call_names = {name: self._strings[f"{name}_v{version}"] for name, version in versions.items()}
        with appending(self._path, _SCHEMA) as tables:
            self._write_description(tables)

    def _write_description(self, tables: Tables) -> None:
        job, ranks = self._job, list(range(self._job.layout.ranks))
        threads = {MAIN_THREAD: "python"}
        if job.programs[0].sequences:
            threads[AUTOGRAD_THREAD] = "pt_autograd_0"
        ids = np.array([_global_tid(rank, list(threads)) for rank in ranks])
        tables.insert("ThreadNames", nameId=self._strings.of(threads.values()), globalTid=ids)
        facts = {"EXPORT_SCHEMA_VERSION": "3.20.2", **SIMULATED}
        tables.insert("META_DATA_EXPORT", name=list(facts), value=list(facts.values()))
        # An export covers one machine and states no ranks, so each rank gets the device of its own number.
        names = [f"NVIDIA {job.chip.name}"] * len(ranks)
        tables.insert("TARGET_INFO_GPU", id=ranks, name=names, smCount=self._cores, cuDevice=ranks)
        self._strings.write(tables, "StringIds")

    def write(self, stretch: Stretch) -> None:
        with appending(self._path, _SCHEMA) as tables:
            for part in stretch.on_host:
                self._write_ranges(tables, part)
                self._write_calls(tables, part)
                if part.is_capture:
                    self._write_nodes(tables, part)
            self._write_kernels(tables, stretch)

    def _write_ranges(self, tables: Tables, stretch: Stretch) -> None:
        program, unseen = stretch.host, [SpanKind.SYNC, SpanKind.STEP] if stretch.is_capture else [SpanKind.SYNC]
        spans = program.spans[~program.spans["kind"].isin(unseen)]
        kind, sequence = spans["kind"].to_numpy(), spans["sequence"].to_numpy()
        start, end = stretch.span_times(spans)
        dims = {} if stretch.is_replay else records.input_dims(program)

        def suffix(applies: Mask, label: str, numbers: Ints) -> pa.Array:
            return pc.if_else(np.tile(applies, len(start)), join_text(start.shape, label, numbers), "")

        text = join_text(
            start.shape,
            spans["name"].tolist(),
            suffix(kind == SpanKind.STEP, "", stretch.steps),
            suffix(sequence >= 0, ", seq = ", stretch.numbered(sequence, program.sequences)),
            suffix(np.isin(kind, [SpanKind.OP, SpanKind.NODE]), ", op_id = ", stretch.all_numbered(len(spans))),
            [f", sizes = {dims[span]}" if span in dims else "" for span in spans.index],
        )
        tids = _global_tid(stretch.rank, spans["thread"])
        tables.insert("NVTX_EVENTS", start=start, end=end, text=text, globalTid=tids)

    def _write_calls(self, tables: Tables, stretch: Stretch) -> None:
        names, threads, (start, end), ids = records.cuda_calls(stretch)
        tables.insert(
            "CUPTI_ACTIVITY_KIND_RUNTIME",
            start=start,
            end=end,
            globalTid=_global_tid(stretch.rank, threads),
            correlationId=ids,
            nameId=np.array([self._call_names[name] for name in names]),
        )

    def _write_nodes(self, tables: Tables, capture: Stretch) -> None:
        launches = capture.host.launches
        made, nodes = capture.host_times(launches["start"]), np.arange(len(launches))
        insert = partial(tables.insert, "CUDA_GRAPH_NODE_EVENTS")
        tids, cloned = _global_tid(capture.rank, launches["thread"]), capture.finish
        insert(start=made, end=made, globalTid=tids, graphNodeId=_CAPTURED_NODES + nodes)
        clones = {"graphNodeId": _CLONED_NODES + nodes, "originalGraphNodeId": _CAPTURED_NODES + nodes}
        insert(start=cloned, end=cloned, globalTid=_global_tid(capture.rank, MAIN_THREAD), **clones)

    def _write_kernels(self, tables: Tables, stretch: Stretch) -> None:
        stage, rank, ids = stretch.stage, stretch.rank, records.cuda_correlations(stretch)
        nodes = {"graphNodeId": _CLONED_NODES + np.arange(len(stage.work))} if stretch.is_replay else {}
        tables.insert(
            "CUPTI_ACTIVITY_KIND_KERNEL",
            start=stretch.start,
            end=stretch.end,
            deviceId=rank,
            streamId=stage.stream + _CUDA_STREAM_OFFSET,
            correlationId=ids,
            globalPid=_global_pid(rank),
            demangledName=self._kernel_names[stage],
            shortName=self._kernel_names[stage],
            gridX=self._cores,
            gridId=ids,
            **nodes,
        )
