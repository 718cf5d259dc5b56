"""When everything happens: the host runs ahead of the device, streams run in order, and ranks wait for each other.

All ranks begin a step together, once the last has ended the one before. So steps do not depend on each other, and many
are worked out at once: arrays are (step, rank of the stage, launch).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import numpy.typing as npt
import pandas as pd

from msprof_cli.arrays import Ints
from msprof_cli.errors import UsageError
from msprof_cli.simulator.cost.residuals import Floats
from msprof_cli.simulator.workload.job import Costs, PipelineStage, SimulatedJob
from msprof_cli.simulator.workload.layout import NEIGHBOURS, Communicator
from msprof_cli.simulator.workload.program import Program

Times = tuple[Ints, Ints]
"""Starts and ends."""
# These gaps are made up. They keep events from sharing an instant, as in real captures.
FIRST_STEP_NS, _BETWEEN_STEPS_NS, _BETWEEN_KERNELS_NS = 1_000_000, 5000, 1000
_START_SPREAD_NS = 100_000  # Times the noise, this is how far apart the hosts start a step.
_MOST_DEVIATIONS = 3  # Noise is cut off here, so that it never looks like a fault.
# A longer job would overflow a profile's clock, and a larger one would fill a disk.
_LONGEST_NS, _MOST_LAUNCHES = 10**17, 500_000_000
# The launches held at once, which bounds the memory.
_LAUNCHES_A_RANK, _LAUNCHES_IN_ALL = 60_000, 3_000_000


@dataclass(frozen=True)
class Stretch:
    """Some consecutive steps of one rank. Arrays have a row for each step; times count from the capture's start."""

    rank: int
    stage: PipelineStage
    steps: Ints
    begin: Ints
    pace: Floats
    """The step's noise: a factor on the host's and the device's times."""
    delay: Ints
    """How late the host starts the step."""
    stall: Ints
    """How long the host waits for the device at the end."""
    start: Ints
    end: Ints
    ready: Ints
    """For an exchange, when its last rank arrived."""
    stage_starts: Ints
    """The starts on every rank of the stage, counted from the step's beginning."""
    is_capture: bool = False
    """Whether this is the host's one run of the program in graph mode, in which the device does nothing."""

    @property
    def is_replay(self) -> bool:
        return self.stage.job.replay is not None and not self.is_capture

    @property
    def program(self) -> Program:
        """The program that has this rank's kernels."""
        return self.stage.variants[self.stage.variant_of[self.rank]]

    @property
    def host(self) -> Program:
        """The program that the host runs."""
        return self.stage.host if self.is_replay else self.program

    @cached_property
    def capture(self) -> "Stretch":
        zero = np.zeros((1, 1), np.int64)
        timing = {"steps": zero, "begin": zero + FIRST_STEP_NS, "pace": zero + 1.0, "delay": zero, "stall": zero}
        return replace(self, is_capture=True, **timing)  # type: ignore[arg-type]

    @property
    def on_host(self) -> list["Stretch"]:
        """What the host does: these steps, and before the first replay the graph's capture."""
        return [self.capture, self] if self.stage.job.records_capture and self.is_first else [self]

    @property
    def is_first(self) -> bool:
        return bool(self.steps[0, 0] == 0)

    @property
    def is_last(self) -> bool:
        return bool(self.steps[-1, 0] == self.stage.job.steps - 1)

    @property
    def device(self) -> int:
        return self.stage.job.place(self.rank)[1]

    @property
    def communicators(self) -> list[Communicator]:
        return [self.stage.job.layout.communicator(group, self.rank) for group in self.stage.groups]

    @property
    def finish(self) -> Ints:
        return self.host_times([self.host.length_ns])

    @cached_property
    def call_ids(self) -> Ints:
        """An id for each launch, and a last one for the synchronisation."""
        return self.all_numbered(len(self.host.launches) + 1)

    def driver_times(self, offsets: npt.ArrayLike) -> Ints:
        """When a thread that never waits for the device passes these points of the program."""
        points: Ints = np.asarray(offsets, np.int64)
        return self.begin + (points * self.pace).astype(np.int64) + np.where(points > 0, self.delay, 0)

    def host_times(self, offsets: npt.ArrayLike) -> Ints:
        return self.driver_times(offsets) + np.where(np.asarray(offsets) > self.host.sync_ns, self.stall, 0)

    def span_times(self, spans: pd.DataFrame) -> Times:
        return self.host_times(spans["start"]), self.host_times(spans["end"])

    def work_times(self, launches: Ints) -> Times:
        return self.start[:, launches], self.end[:, launches]

    def all_numbered(self, per_step: int) -> Ints:
        return self.numbered(np.arange(per_step), per_step)

    def numbered(self, positions: npt.ArrayLike, per_step: int) -> Ints:
        """Ids that run on from step to step. Those of replays follow all that the capture can have used."""
        first = 2 * (len(self.program.spans) + len(self.stage.work)) if self.is_replay else 0
        return first + self.steps * per_step + np.asarray(positions, np.int64)


class _Streams:
    """The devices of one stage, moving through the program until they must meet another stage."""

    def __init__(self, stage: PipelineStage, costs: Costs, pace: Floats, random: np.random.Generator) -> None:
        self.stage, self._costs, self._pace = stage, costs, pace
        job = stage.job
        shape = (len(pace), len(stage.ranks), len(stage.work))
        self.delay = (np.abs(random.standard_normal(shape[:2])) * job.noise * _START_SPREAD_NS).astype(np.int64)
        late = job.faults.late_rank
        if late and late.rank in stage.ranks:
            self.delay[:, stage.ranks.index(late.rank)] += late.delay_ns
        # The one launch of a graph issues all of its work.
        issued = np.broadcast_to(stage.host.launches["issued"].to_numpy(np.int64), len(stage.work))
        self._issued = self._on_host(issued)
        durations = costs.kernel_ns[list(stage.variant_of.values())] * pace[:, None] * _jitter(random, job.noise, shape)
        self._durations = np.maximum(1, np.rint(durations)).astype(np.int64)
        self.start, self.end, self.ready = (np.zeros(shape, np.int64) for _ in range(3))
        self._free = {stream: np.zeros(shape[:2], np.int64) for stream in ("compute", *stage.groups)}
        self._exchanges = iter(np.flatnonzero(stage.is_exchange).tolist())
        self._at = 0
        self.waits_for: str | None = None

    def _on_host(self, offsets: Ints | int) -> Ints:
        """When the host passes these points of the program. A planted stall comes first, and its length is known."""
        stall = self.stage.job.faults.stall
        known = stall.delay_ns if stall else 0
        return ((known + (offsets - known) * self._costs.host_factor) * self._pace).astype(np.int64)

    def advance(self) -> None:
        """Run to the next call to a neighbouring stage, or to the end."""
        for at in self._exchanges:
            self._run_kernels(at)
            group = self.stage.exchanges[int(self.stage.work[at])].group
            free = np.maximum(self._free["compute"], self._free[group])
            issued = self._issued[:, at, None] + self.delay
            self.start[..., at] = np.maximum(free, issued) + _BETWEEN_KERNELS_NS
            if group in NEIGHBOURS:
                self.waits_for = group
                return
            # A collective is ready once the last rank of its group has arrived.
            grid = self.arrival.reshape(-1, *self.stage.job.layout.grid(group))
            last = grid.max(axis=1, keepdims=True)
            self.complete(np.broadcast_to(last, grid.shape).reshape(self.arrival.shape))
        self._run_kernels(len(self.stage.work))
        self.waits_for = None

    @property
    def arrival(self) -> Ints:
        return self.start[..., self._at]

    def complete(self, ready: Ints) -> None:
        position = int(self.stage.work[self._at])
        exchange = self.stage.exchanges[position]
        end = ready + (self._costs.exchange_ns[position] * self._pace).astype(np.int64)
        self.ready[..., self._at] = ready
        self.end[..., self._at] = self._free[exchange.group] = end
        if exchange.blocks_compute:
            self._free["compute"] = end
        self._at += 1

    def _run_kernels(self, stop: int) -> None:
        """Each kernel starts once it is issued and the one before has ended: a running maximum, with no loop."""
        if stop == self._at:
            return
        part, self._at = slice(self._at, stop), stop
        slots = self._durations[..., part] + _BETWEEN_KERNELS_NS
        busy = slots.cumsum(axis=-1)
        idle = np.maximum.accumulate(self._issued[:, None, part] + self.delay[..., None] - (busy - slots), axis=-1)
        self.end[..., part] = busy + np.maximum(idle, self._free["compute"][..., None])
        self.start[..., part] = self.end[..., part] - self._durations[..., part]
        self._free["compute"] = self.end[..., stop - 1]

    def stall(self) -> Ints:
        """How long the host waits for the device at the end of the step."""
        waiting_from = self._on_host(self.stage.host.sync_ns) + self.delay
        return np.maximum(0, self.end.max(axis=-1, initial=0) - waiting_from)  # type: ignore[no-any-return]

    def step_ns(self) -> Ints:
        host_ns = self._on_host(self.stage.host.length_ns)
        return (host_ns + self.delay + self.stall()).max(axis=1)  # type: ignore[no-any-return]


def _jitter(random: np.random.Generator, noise: float, shape: tuple[int, ...]) -> Floats:
    return np.exp(noise * np.clip(random.standard_normal(shape), -_MOST_DEVIATIONS, _MOST_DEVIATIONS))


def _run_together(stages: list[_Streams]) -> None:
    for stage in stages:
        stage.advance()
    while any(stage.waits_for for stage in stages):
        # Neighbouring stages that wait for each other can both go on.
        earlier, later = next(pair for pair in pairwise(stages) if [s.waits_for for s in pair] == ["next", "previous"])
        ready = np.maximum(earlier.arrival, later.arrival)
        for stage in (earlier, later):
            stage.complete(ready)
            stage.advance()


def _check_length(job: SimulatedJob) -> None:
    if job.steps * sum(len(stage.work) * len(stage.ranks) for stage in job.stages) > _MOST_LAUNCHES:
        raise UsageError(f"This job has more than the limit of {_MOST_LAUNCHES:,} kernels. Use fewer --steps.")
    serial_ns = sum(
        stage.costs.kernel_ns.max(axis=0).sum()
        + sum(float(ns.max()) * (stage.work == at).sum() for at, ns in stage.costs.exchange_ns.items())
        for stage in job.stages
    )
    if serial_ns * job.steps > _LONGEST_NS:
        raise UsageError("This job would run for years, beyond what a profile's clock holds. Make it smaller.")


def step_range(job: SimulatedJob) -> tuple[float, float]:
    """The factors that give the ends of a step's range, as if all of its costs erred the same way."""

    def step_ns(costs: list[Costs]) -> int:
        pace, random = np.ones((1, 1)), np.random.default_rng(job.seed)
        stages = [_Streams(stage, cost, pace, random) for stage, cost in zip(job.stages, costs, strict=True)]
        _run_together(stages)
        return max(int(stage.step_ns()[0]) for stage in stages)

    likely = step_ns([stage.costs for stage in job.stages])
    low, high = (step_ns([stage.extreme_costs(high=high) for stage in job.stages]) for high in (False, True))
    return low / likely, high / likely


def simulate(job: SimulatedJob) -> Iterator[Stretch]:
    """Every rank's first steps, then every rank's next steps, and so on."""
    _check_length(job)
    random, clock = np.random.default_rng(job.seed), FIRST_STEP_NS
    if job.records_capture:
        clock += max(program.length_ns for program in job.programs) + _BETWEEN_STEPS_NS
    launches = max(1, *(len(stage.work) for stage in job.stages))
    at_once = max(1, min(_LAUNCHES_A_RANK, _LAUNCHES_IN_ALL // job.layout.ranks) // launches)
    for first in range(0, job.steps, at_once):
        steps = np.arange(first, min(first + at_once, job.steps))[:, None]
        pace = _jitter(random, job.noise, steps.shape)
        stages = [_Streams(stage, stage.costs, pace, random) for stage in job.stages]
        _run_together(stages)
        lengths = np.max([stage.step_ns() for stage in stages], axis=0) + _BETWEEN_STEPS_NS
        begin = (clock + lengths.cumsum() - lengths)[:, None]
        clock += int(lengths.sum())
        for streams in stages:
            stall = streams.stall()
            for at, rank in enumerate(streams.stage.ranks):
                start, end, ready = (begin + times[:, at] for times in (streams.start, streams.end, streams.ready))
                host = begin, pace, streams.delay[:, [at]], stall[:, [at]]
                yield Stretch(rank, streams.stage, steps, *host, start, end, ready, streams.start)
