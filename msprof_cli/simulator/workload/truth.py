"""The right answers about a simulated job, added up as it runs."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.simulator.workload.job import SimulatedJob
from msprof_cli.simulator.workload.timeline import Stretch

VERSION = 1


class Truth:
    def __init__(self, job: SimulatedJob) -> None:
        self._job = job
        # For each stage: a number for the owner of each launch, and those owners' names.
        self._owners = {
            stage: pd.factorize(stage.program.launches["phase"] + ":" + stage.program.launches["path"])
            for stage in job.stages
        }
        self._stage_of = [stage for stage in job.stages for _ in stage.ranks]
        self._self_ns = [np.zeros(len(self._owners[stage][1]), np.int64) for stage in self._stage_of]
        self._totals: list[Counter[str]] = [Counter(rank=rank) for rank in range(job.layout.ranks)]

    def add(self, stretch: Stretch) -> None:
        rank, stage = stretch.rank, stretch.stage
        durations = (stretch.end - stretch.start).sum(axis=0)
        np.add.at(self._self_ns[rank], self._owners[stage][0], durations)
        self._totals[rank].update(
            kernels=stretch.start.size,
            compute_ns=durations[~stage.is_exchange].sum(),
            comm_ns=durations[stage.is_exchange].sum(),
            wait_ns=(stretch.ready - stretch.start)[:, stage.is_exchange].sum(),
            host_ns=(stretch.finish - stretch.begin).sum(),
        )

    def ranks(self) -> pd.DataFrame:
        """Sums over the capture. `wait_ns` is the part of `comm_ns` before the last peer arrived."""
        return pd.DataFrame(self._totals)

    def self_ns(self, rank: int) -> dict[str, int]:
        return dict(zip(self._owners[self._stage_of[rank]][1], self._self_ns[rank].tolist(), strict=True))

    def document(self) -> dict[str, Any]:
        job = self._job
        return {
            "version": VERSION,
            "simulated": True,
            "chip": job.chip.name,
            "steps": job.steps,
            "seed": job.seed,
            "faults": job.faults.described(job.programs),
            "ranks": [{**row, "self_ns": self.self_ns(row["rank"])} for row in self.ranks().to_dict("records")],
        }
