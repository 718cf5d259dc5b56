"""A Chrome trace for each rank, laid out as PyTorch's profiler lays it out. Perfetto opens it, and so do we."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from msprof_cli.simulator.workload.job import STREAMS, Job
from msprof_cli.simulator.workload.program import MAIN_THREAD, Span
from msprof_cli.simulator.workload.timeline import Stretch
from msprof_cli.simulator.writers.names import EPOCH_NS, launch_names, process_id, thread_ids
from msprof_cli.simulator.writers.text import concatenated, joined, microseconds
from msprof_cli.trace.model import Ints

CHROME_FILE = "rank{}.pt.trace.json"
_TORCH_DTYPES = {"bf16": "BFloat16", "fp16": "Half", "fp32": "Float", "int8": "Char", "int32": "Int"}
_COLLECTIVES = {"all_reduce": "allreduce", "all_gather": "_allgather_base", "reduce_scatter": "_reduce_scatter_base"}


def _opening(**fields: Any) -> str:
    """The start of a JSON object, to which more members are added."""
    return json.dumps(fields, separators=(",", ":"))[:-1]


def _complete(openings: Any, start: Ints, end: Ints, *arguments: Any) -> pa.Array:
    times = ',"ts":', microseconds(start), ',"dur":', microseconds(end - start)
    return joined(start.shape, *openings, ',"ph":"X"', *times, ',"args":{', *arguments, "}},\n")


def _flow(category: str, phase: str, ids: Ints, time: Ints, pid: int, tids: Ints | int) -> pa.Array:
    opening = _opening(ph=phase, cat=category, name=category, pid=pid, **({"bp": "e"} if phase == "f" else {}))
    return joined(time.shape, opening, ',"tid":', tids, ',"id":', ids, ',"ts":', microseconds(time), "},\n")


class ChromeWriter:
    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._folder = job, folder

    def write(self, stretch: Stretch) -> None:
        with (self._folder / CHROME_FILE.format(stretch.rank)).open("ab") as file:
            if stretch.steps[0, 0] == 0:
                file.write(self._header(stretch).encode())
            for source in (self._ranges, self._launches):
                for events in source(stretch):
                    file.write(concatenated(events))
            if stretch.steps[-1, 0] == self._job.steps - 1:
                file.write(self._footer(stretch).encode())

    def _header(self, stretch: Stretch) -> str:
        job = self._job
        communicators = (job.layout.communicator(group, stretch.rank) for group in stretch.stage.groups)
        groups = [
            {"pg_name": str(number), "pg_desc": role, "pg_size": len(members), "ranks": members}
            for number, role, members in communicators
        ]
        backend = "hccl" if job.chip.is_ascend else "nccl"
        opening = _opening(
            schemaVersion=1,
            simulated=True,
            deviceProperties=[{"id": job.device(stretch.rank), "name": job.chip.name}],
            distributedInfo={
                "backend": backend,
                "rank": stretch.rank,
                "world_size": job.layout.ranks,
                "pg_config": groups,
            },
            baseTimeNanoseconds=EPOCH_NS,
        )
        return opening + ',"traceEvents":[\n'

    def _footer(self, stretch: Stretch) -> str:
        host, device = process_id(stretch.rank), self._job.device(stretch.rank)
        names = [("process_name", host, 0, "python"), ("process_name", device, 0, f"{self._job.chip.name} (simulated)")]
        names += [("thread_name", device, STREAMS[stream], stream) for stream in ("compute", *stretch.stage.groups)]
        events = (
            {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}} for what, pid, tid, name in names
        )
        return ",\n".join(map(json.dumps, events)) + "\n]}\n"

    def _ranges(self, stretch: Stretch) -> Iterator[pa.Array]:
        program, pid = stretch.stage.program, process_id(stretch.rank)
        spans, kind = program.spans, program.spans["kind"]

        def events(rows: pd.DataFrame, category: str, name: tuple[Any, ...], *arguments: Any) -> pa.Array:
            tids = thread_ids(stretch.rank, rows["thread"].to_numpy())
            opening = _opening(cat=category, pid=pid), ',"name":"', *name, '","tid":', tids
            return _complete(opening, stretch.host_times(rows["start"]), stretch.host_times(rows["end"]), *arguments)

        yield events(spans[kind == Span.STEP], "user_annotation", ("ProfilerStep#", stretch.steps))
        modules = spans[kind == Span.MODULE]
        yield events(
            modules, "python_function", ("nn.Module: ", modules["name"].tolist(), "_", modules["instance"].to_numpy())
        )
        plain = spans[kind.isin([Span.OP, Span.NODE]) & (spans["sequence"] < 0)]
        yield events(plain, "cpu_op", (plain["name"].tolist(),))
        for phase, side in (("s", Span.OP), ("f", Span.NODE)):
            ops = spans[(kind == side) & (spans["sequence"] >= 0)]
            numbers = stretch.numbered(ops["sequence"], program.sequences)
            arguments = '"Sequence number":', numbers, f',"Fwd thread id":{int(side == Span.NODE)}'
            yield events(ops, "cpu_op", (ops["name"].tolist(),), *arguments)
            tids = thread_ids(stretch.rank, ops["thread"].to_numpy())
            yield _flow("fwdbwd", phase, numbers + 1, stretch.host_times(ops["start"]), pid, tids)

    def _launches(self, stretch: Stretch) -> Iterator[pa.Array]:
        stage, ascend = stretch.stage, self._job.chip.is_ascend
        launches, sync, count = stage.program.launches, stage.program.spans.iloc[-1], len(stage.work)
        pid, device = process_id(stretch.rank), self._job.device(stretch.rank)
        ids = 1 + stretch.numbered(np.arange(count + 1), count + 1)
        launch, synchronize = (
            ("Enqueue", "aclrtSynchronizeDevice") if ascend else ("cudaLaunchKernel", "cudaDeviceSynchronize")
        )
        start, end = (stretch.host_times([*launches[edge], sync[edge]]) for edge in ("start", "end"))
        tids = np.asarray(thread_ids(stretch.rank, np.append(launches["thread"].to_numpy(int), MAIN_THREAD)))
        opening = _opening(cat="cuda_runtime", pid=pid), ',"name":"', [*[launch] * count, synchronize], '","tid":', tids
        yield _complete(opening, start, end, '"correlation":', ids)

        ids, details = ids[:, :-1], {at: self._collective(stretch, at) for at in stage.exchanges}
        names = launch_names(stage.program, ascend=ascend)
        opening = _opening(cat="kernel", pid=device), ',"name":"', names, '","tid":', stage.stream
        arguments = f'"device":{device},"stream":', stage.stream, ',"correlation":', ids
        yield _complete(
            opening, stretch.start, stretch.end, *arguments, [details.get(at, "") for at in stage.work.tolist()]
        )
        yield _flow("ac2g", "s", ids, start[:, :-1], pid, tids[:-1])
        yield _flow("ac2g", "f", ids, stretch.start, device, stage.stream)

    def _collective(self, stretch: Stretch, position: int) -> str:
        exchange = stretch.stage.exchanges[position]
        number, role, members = self._job.layout.communicator(exchange.group, stretch.rank)
        elements, share = exchange.elements * exchange.entries, exchange.elements // len(members)
        details = {
            "Collective name": _COLLECTIVES.get(exchange.op, exchange.op),
            "dtype": _TORCH_DTYPES[exchange.dtype],
            "In msg nelems": share if exchange.op == "all_gather" else elements,
            "Out msg nelems": share if exchange.op == "reduce_scatter" else elements,
            "Group size": len(members),
            "Process Group Name": str(number),
            "Process Group Description": role,
            "Process Group Ranks": str(list(members)),
        }
        if exchange.is_point_to_point:
            details["Dst Rank" if exchange.op == "send" else "Src Rank"] = 1 - members.index(stretch.rank)
        return "," + _opening(**details)[1:]
