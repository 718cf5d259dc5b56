"""A Chrome trace for each GPU rank, laid out as PyTorch's profiler lays it out."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from msprof_cli.simulator.workload.job import STREAMS, Job
from msprof_cli.simulator.workload.program import MAIN_THREAD
from msprof_cli.simulator.workload.timeline import Stretch
from msprof_cli.simulator.writers.events import Events, append, opening, track_names
from msprof_cli.simulator.writers.names import EPOCH_NS, launch_names, process_id, thread_ids

KINETO_FILE = "rank{}.pt.trace.json"
_TORCH_DTYPES = {"bf16": "BFloat16", "fp16": "Half", "fp32": "Float", "int8": "Char", "int32": "Int"}
_COLLECTIVES = {"all_reduce": "allreduce", "all_gather": "_allgather_base", "reduce_scatter": "_reduce_scatter_base"}


class KinetoWriter:
    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._folder = job, folder

    def write(self, stretch: Stretch) -> None:
        events = Events(stretch)
        append(
            self._folder / KINETO_FILE.format(stretch.rank),
            chain(events.framework("user_annotation"), self._launches(events)),
            before=self._header(stretch) if stretch.is_first else "",
            after=self._footer(stretch) if stretch.is_last else "",
        )

    def _header(self, stretch: Stretch) -> str:
        job = self._job
        communicators = (job.layout.communicator(group, stretch.rank) for group in stretch.stage.groups)
        groups = [
            {"pg_name": str(number), "pg_desc": role, "pg_size": len(members), "ranks": members}
            for number, role, members in communicators
        ]
        head = opening(
            schemaVersion=1,
            simulated=True,
            deviceProperties=[{"id": job.device(stretch.rank), "name": f"NVIDIA {job.chip.name}"}],
            distributedInfo={
                "backend": "nccl",
                "rank": stretch.rank,
                "world_size": job.layout.ranks,
                "pg_config": groups,
            },
            baseTimeNanoseconds=EPOCH_NS,
        )
        return head + ',"traceEvents":[\n'

    def _footer(self, stretch: Stretch) -> str:
        device = self._job.device(stretch.rank)
        processes = {process_id(stretch.rank): "python", device: f"{self._job.chip.name} (simulated)"}
        threads = {(device, STREAMS[stream]): stream for stream in ("compute", *stretch.stage.groups)}
        return track_names(processes, threads) + "\n]}\n"

    def _launches(self, events: Events) -> Iterator[pa.Array]:
        stretch, stage = events.stretch, events.stretch.stage
        launches, sync, count = stage.program.launches, stage.program.spans.iloc[-1], len(stage.work)
        pid, device = process_id(stretch.rank), self._job.device(stretch.rank)
        ids = 1 + stretch.numbered(np.arange(count + 1), count + 1)
        start, end = (stretch.host_times([*launches[edge], sync[edge]]) for edge in ("start", "end"))
        tids = np.asarray(thread_ids(stretch.rank, np.append(launches["thread"].to_numpy(int), MAIN_THREAD)))
        calls = [*["cudaLaunchKernel"] * count, "cudaDeviceSynchronize"]
        yield events.spans(opening(cat="cuda_runtime", pid=pid), (calls,), tids, start, end, '"correlation":', ids)

        ids, details = ids[:, :-1], {at: self._collective(stretch, at) for at in stage.exchanges}
        head, names = opening(cat="kernel", pid=device), launch_names(stage.program, ascend=False)
        arguments = f'"device":{device},"stream":', stage.stream, ',"correlation":', ids
        extras = [details.get(at, "") for at in stage.work.tolist()]
        yield events.spans(head, (names,), stage.stream, stretch.start, stretch.end, *arguments, extras)
        yield events.flow("ac2g", "ac2g", "s", ids, start[:, :-1], pid, tids[:-1])
        yield events.flow("ac2g", "ac2g", "f", ids, stretch.start, device, stage.stream)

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
        return "," + opening(**details)[1:]
