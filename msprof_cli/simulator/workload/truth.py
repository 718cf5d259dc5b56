"""The right answers about a simulated job, added up as it runs."""

from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.simulator.workload.job import Job
from msprof_cli.simulator.workload.timeline import Stretch

VERSION = 1


class Truth:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._owners = {
            stage: pd.factorize(stage.program.launches["phase"] + ":" + stage.program.launches["path"])
            for stage in job.stages
        }
        self._stage_of = [stage for stage in job.stages for _ in stage.ranks]
        self._self_ns = [np.zeros(len(self._owners[stage][1]), np.int64) for stage in self._stage_of]
        self._compute_ns, self._comm_ns, self._wait_ns, self._step_ns = np.zeros((4, job.layout.ranks), np.int64)

    def add(self, stretch: Stretch) -> None:
        rank, stage = stretch.rank, stretch.stage
        durations = (stretch.end - stretch.start).sum(axis=0)
        np.add.at(self._self_ns[rank], self._owners[stage][0], durations)
        self._compute_ns[rank] += durations[~stage.is_exchange].sum()
        self._comm_ns[rank] += durations[stage.is_exchange].sum()
        self._wait_ns[rank] += (stretch.ready - stretch.start)[:, stage.is_exchange].sum()
        self._step_ns[rank] += (stretch.host_times([stage.program.spans["end"].iloc[0]]) - stretch.begin).sum()

    def ranks(self) -> pd.DataFrame:
        """Sums over the capture. `wait_ns` is the part of `comm_ns` before the last peer arrived."""
        return pd.DataFrame(
            {
                "rank": range(len(self._stage_of)),
                "kernels": [len(stage.work) * self._job.steps for stage in self._stage_of],
                "compute_ns": self._compute_ns,
                "comm_ns": self._comm_ns,
                "wait_ns": self._wait_ns,
                "host_ns": self._step_ns,
            }
        )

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
