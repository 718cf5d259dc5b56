"""A job: the program of each stage, on a fabric, with the cost of every launch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from msprof_cli.arrays import Ints
from msprof_cli.errors import UsageError
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.comm.fabric import Exchange, Fabric, Route
from msprof_cli.simulator.cost.estimates import Estimate, kernel_estimate, kernel_ns, route_estimate
from msprof_cli.simulator.cost.residuals import Floats
from msprof_cli.simulator.kernel import Kernel
from msprof_cli.simulator.workload.faults import Faults, launches_inside
from msprof_cli.simulator.workload.layout import Layout
from msprof_cli.simulator.workload.program import Program

# Made-up figures for the planted fault: the AI CPU has no cost model.
AI_CPU_FIXED_NS, AI_CPU_SLOWDOWN = 50_000, 10
STREAMS = {"launch": 1, "compute": 2, "tp": 4, "dp": 5, "next": 6, "previous": 7, "ep": 8, "edp": 9}
# Judgements of the range of the host's costs. Even a measured figure stands for ops that differ.
_ASSUMED_HOST_FACTOR, _STATED_HOST_FACTOR = 2, 1.25


class Costs(NamedTuple):
    """How long the work of one stage takes."""

    kernel_ns: Floats
    """The time of each launch, with a row for each variant of the program."""
    exchange_ns: dict[int, Floats]
    """The time of each distinct exchange, on each rank."""
    host_factor: float = 1


@dataclass(frozen=True)
class SimulatedJob:
    fabric: Fabric
    programs: list[Program]
    """A program for each pipeline stage."""
    layout: Layout = field(default_factory=Layout)
    steps: int = 1
    noise: float = 0
    seed: int = 0
    faults: Faults = field(default_factory=Faults)
    busy_programs: list[Program] = field(default_factory=list)
    """For the ranks that uneven routing overloads: the same launches, with other shapes."""
    replay: Program | None = None
    """In graph mode, the host's step. The programs then run on the host only once, to be captured."""
    records_capture: bool = False
    """Whether the profile begins with the run in which the graph is captured."""

    @property
    def chip(self) -> Chip:
        return self.fabric.chip

    @cached_property
    def stages(self) -> list["PipelineStage"]:
        stages = [PipelineStage(self, at) for at in range(len(self.programs))]
        link = self.fabric.slow_link
        if link and not any(route.is_slowed for stage in stages for route in stage.routes.values()):
            raise UsageError(
                f"Nothing is sent directly between ranks {link.ranks[0]} and {link.ranks[1]}, so that link cannot be "
                "slow. Choose two ranks of one group in one server, or a rank and its counterpart in the next server."
            )
        return stages

    def place(self, rank: int) -> tuple[int, int]:
        """The rank's server and its device there. A job on one device must not need the chip's [server] figures."""
        return divmod(rank, self.fabric.server_size) if rank else (0, 0)


class PipelineStage:
    """What is the same in every step for the ranks of one stage."""

    def __init__(self, job: SimulatedJob, index: int) -> None:
        program, ranks = job.programs[index], job.layout.ranks_of(index)
        self.job, self.program, self.ranks = job, program, ranks
        self.host = job.replay or program
        self.variants = [program, *job.busy_programs[index : index + 1]]
        busy = job.faults.uneven_routing.ranks if job.faults.uneven_routing else range(0)
        self.variant_of = {rank: int(rank in busy) for rank in ranks}
        # Each launch, and each exchange, is known by its position among the program's distinct works.
        self.work: Ints = program.launches["work"].to_numpy(np.int64)
        self.exchanges = {at: work for at, work in enumerate(program.works) if isinstance(work, Exchange)}
        self.is_exchange = np.isin(self.work, list(self.exchanges))
        self.groups = sorted({exchange.group for exchange in self.exchanges.values()})
        streams = [STREAMS[work.group if isinstance(work, Exchange) else "compute"] for work in program.works]
        self.stream: Ints = np.array(streams, np.int64)[self.work]
        self.routes = {
            (at, members): job.fabric.route(exchange, members)
            for at, exchange in self.exchanges.items()
            for members in {job.layout.members(exchange.group, rank) for rank in ranks}
        }
        self.costs = self._costs(lambda kernel: kernel_ns(job.chip, kernel), lambda route: route.duration_ns)

    def route(self, position: int, rank: int) -> Route:
        return self.routes[position, self.job.layout.members(self.exchanges[position].group, rank)]

    def extreme_costs(self, *, high: bool) -> Costs:
        """Every cost at one end of its range."""
        chip = self.job.chip

        def end(estimate: Estimate) -> float:
            return estimate.high_ns if high else estimate.low_ns

        costs = self._costs(
            lambda kernel: end(kernel_estimate(chip, kernel)), lambda route: end(route_estimate(chip, route))
        )
        is_assumed = any(chip.figures[name].is_assumed for name in ("host.op_us", "host.launch_us"))
        factor = _ASSUMED_HOST_FACTOR if is_assumed else _STATED_HOST_FACTOR
        return costs._replace(host_factor=factor if high else 1 / factor)

    def _costs(self, of_kernel: Callable[[Kernel], float], of_route: Callable[[Route], float]) -> Costs:
        route_ns = {key: of_route(route) for key, route in self.routes.items()}
        members = {group: [self.job.layout.members(group, rank) for rank in self.ranks] for group in self.groups}
        return Costs(
            np.array([self._kernel_costs(variant, of_kernel) for variant in self.variants]),
            {
                at: np.array([route_ns[at, group] for group in members[call.group]])
                for at, call in self.exchanges.items()
            },
        )

    def _kernel_costs(self, program: Program, of_kernel: Callable[[Kernel], float]) -> Floats:
        costs = np.zeros(len(program.works))
        for at, work in enumerate(program.works):
            if isinstance(work, Kernel):
                cost = of_kernel(work)
                costs[at] = AI_CPU_FIXED_NS + AI_CPU_SLOWDOWN * cost if work.on_ai_cpu else cost
        costs = costs[program.launches["work"].to_numpy(np.int64)]
        if slow := self.job.faults.slow_module:
            costs[launches_inside(slow.name, program)] *= slow.factor
        return costs
