"""A Chrome trace for each GPU rank, laid out as PyTorch's profiler lays it out."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa

from msprof_cli.simulator.comm.fabric import Exchange
from msprof_cli.simulator.kernel import DTYPES
from msprof_cli.simulator.workload.job import STREAMS
from msprof_cli.simulator.workload.program import COLLECTIVE_NAMES
from msprof_cli.simulator.writers.events import ChromeWriter, json_members, track_names
from msprof_cli.simulator.writers.names import (
    EPOCH_NS,
    GRAPH_ID,
    cuda_calls,
    cuda_correlations,
    cuda_names,
    input_dims,
    thread_ids,
)

KINETO_FILE = "rank{}.pt.trace.json"


class KinetoWriter(ChromeWriter):
    def write(self, folder: Path) -> None:
        events = chain(*(KinetoWriter(part).host_events() for part in self.stretch.on_host), self._kernels())
        self.append(folder / KINETO_FILE.format(self.stretch.rank), self._header(), events, self._footer())

    def _header(self) -> str:
        job, rank = self.stage.job, self.stretch.rank
        groups = [
            {"pg_name": str(number), "pg_desc": role, "pg_size": len(members), "ranks": members}
            for number, role, members in self.stretch.communicators
        ]
        head = json_members(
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
        return track_names(processes, threads) + "\n]}\n"

    def host_events(self) -> Iterator[pa.Array]:
        stretch = self.stretch
        yield from self.framework("user_annotation", None if stretch.is_replay else input_dims(self.program))
        names, threads, times, ids = cuda_calls(stretch)
        tids = thread_ids(stretch.rank, threads)
        yield self.spans((names,), tids, times, '"correlation":', ids, cat="cuda_runtime", pid=self.pid)

    def _kernels(self) -> Iterator[pa.Array]:
        stretch, stage = self.stretch, self.stage
        launches, device, ids = stretch.host.launches, stretch.device, cuda_correlations(stretch)
        node = (f',"graph id":{GRAPH_ID},"graph node id":', np.arange(len(stage.work))) if stretch.is_replay else ()
        details = {at: self._collective(exchange) for at, exchange in stage.exchanges.items()}
        extras = [details.get(at, "") for at in stage.work.tolist()]
        arguments = f'"device":{device},"stream":', stage.stream, ',"correlation":', ids, *node, extras
        times = stretch.start, stretch.end
        yield self.spans((cuda_names(self.program),), stage.stream, times, *arguments, cat="kernel", pid=device)
        tids = thread_ids(stretch.rank, launches["thread"])
        yield self.flow(
            "ac2g", "ac2g", "s", 1 + stretch.call_ids[:, :-1], stretch.host_times(launches["start"]), self.pid, tids
        )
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
        return "," + json_members(**details)
