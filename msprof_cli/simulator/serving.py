"""A server's run on one GPU, as a Kineto trace: batches that change, graphs that miss, and a draft model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.comm.fabric import Fabric
from msprof_cli.simulator.workload.job import STREAMS, SimulatedJob
from msprof_cli.simulator.workload.settings import Workload
from msprof_cli.simulator.workload.transformer import record_stages
from msprof_cli.simulator.writers.records import cuda_names

Event = dict[str, Any]
# Assumed: the scheduler's time between steps, a graph's launch, and the pause between queued kernels.
_SCHEDULING_NS, _GRAPH_LAUNCH_NS, _PAUSE_NS = 200_000, 30_000, 1000
DRAFTED_TOKENS = 3


@dataclass(frozen=True)
class Server:
    chip: Chip
    workload: Workload
    """Its `sequence` is a prompt's length."""
    batches: list[int]
    steps: int
    """The decodes at each batch. They follow one prefill."""
    largest_graph: int
    draft_layers: int
    noise: float
    seed: int


class ServedStep(NamedTuple):
    kind: str
    requests: int
    graph: bool
    wall_ns: int
    device_ns: int


class _LabelledPass(NamedTuple):
    label: str
    workload: Workload


class ServingRun:
    def __init__(self, server: Server) -> None:
        self.events: list[Event] = []
        self.steps: list[ServedStep] = []
        self._server, self._chance = server, np.random.default_rng(server.seed)
        self._host_ns = self._device_ns = 0
        self._kernels = cache(self._launches)
        for batch in server.batches:
            prefill = replace(server.workload, mode="inference", batch=1)
            self._step("prefill", 1, [_LabelledPass(f"step[EXTEND bs=1 toks={prefill.tokens}]", prefill)], graph=False)
            for _ in range(server.steps):
                self._step("decode", batch, list(self._decode(batch)), graph=batch <= server.largest_graph)

    def _decode(self, batch: int) -> Iterator[_LabelledPass]:
        target = replace(self._server.workload, mode="decode", batch=batch)
        if not self._server.draft_layers:
            yield _LabelledPass(f"step[DECODE bs={batch}]", target)
            return
        draft = replace(target, architecture=target.architecture._replace(layers=self._server.draft_layers))
        yield from [_LabelledPass("draft", draft)] * (DRAFTED_TOKENS - 1)
        yield _LabelledPass(f"step[TARGET_VERIFY bs={batch}]", replace(target, batch=batch * (DRAFTED_TOKENS + 1)))
        yield _LabelledPass("draft_extend", draft)

    def _launches(self, workload: Workload) -> list[tuple[str, float, int]]:
        """Each kernel's name and time, and the host's time up to its launch."""
        chip = self._server.chip
        (stage,) = SimulatedJob(Fabric(chip), record_stages(chip, workload)).stages
        host_ns = np.diff(stage.program.launches["end"], prepend=0).tolist()
        return list(zip(cuda_names(stage.program), stage.costs.kernel_ns[0].tolist(), host_ns, strict=True))

    def _step(self, kind: str, requests: int, passes: list[_LabelledPass], *, graph: bool) -> None:
        opening = self._host_ns
        device_ns = sum(self._pass(one, graph=graph) for one in passes)
        done = max(self._host_ns, self._device_ns) + _PAUSE_NS
        self._add("cuda_runtime", "cudaStreamSynchronize", self._host_ns, done)
        self._host_ns = done + _SCHEDULING_NS
        self.steps.append(ServedStep(kind, requests, graph, self._host_ns - opening, device_ns))

    def _pass(self, one: _LabelledPass, *, graph: bool) -> int:
        opening, device_ns, correlation = self._host_ns, 0, len(self.events) + 1
        if graph:
            self._launch("cudaGraphLaunch", _GRAPH_LAUNCH_NS, correlation)
        for node, (name, kernel_ns, host_ns) in enumerate(self._kernels(one.workload)):
            if not graph:
                correlation = len(self.events) + 1
                self._launch("cudaLaunchKernel", host_ns, correlation)
            start = max(self._device_ns, self._host_ns) + _PAUSE_NS
            self._device_ns = start + max(round(kernel_ns * self._chance.lognormal(0, self._server.noise)), 1)
            device_ns += self._device_ns - start
            in_graph = {"graph id": 1, "graph node id": node} if graph else {}
            where = {"device": 0, "stream": STREAMS["compute"], "correlation": correlation}
            self._add("kernel", name, start, self._device_ns, where | in_graph)
        self._add("user_annotation", one.label, opening, self._host_ns + _PAUSE_NS // 2)
        self._host_ns += _PAUSE_NS
        return device_ns

    def _launch(self, call: str, host_ns: int, correlation: int) -> None:
        self._host_ns += host_ns
        start = self._host_ns - min(self._server.chip.ns("host.launch_us"), host_ns // 2)
        self._add("cuda_runtime", call, start, self._host_ns, {"correlation": correlation})

    def _add(self, category: str, name: str, start: int, end: int, arguments: Event | None = None) -> None:
        place = {"pid": 0, "tid": STREAMS["compute"]} if category == "kernel" else {"pid": 1, "tid": 1}
        times = {"ts": start / 1000, "dur": (end - start) / 1000}
        self.events.append({"ph": "X", "cat": category, "name": name, **place, **times, "args": arguments or {}})

    def trace(self) -> Event:
        device = {"id": 0, "name": f"NVIDIA {self._server.chip.name}"}
        return {"schemaVersion": 1, "simulated": True, "deviceProperties": [device], "traceEvents": self.events}
