"""Each rank's steps and pipeline stage, and a stage that holds up the others."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pandas as pd

from msprof_cli.exchanges.job import Array, Job
from msprof_cli.exchanges.timing import Timing
from msprof_cli.exchanges.wording import ranks_text
from msprof_cli.findings import Finding
from msprof_cli.profile.stages import STAGE_TIMES, stage_rows
from msprof_cli.schema import declared
from msprof_cli.trace.calls import NONE, StepTimes
from msprof_cli.trace.pipeline import stages_of
from msprof_cli.words import counted, duration

_LATE_SHARE = 0.1
_FEWEST_STEPS = 2


class JobTimeline:
    def __init__(self, job: Job, timing: Timing | None) -> None:
        self._job, self._timing = job, timing
        stated, signs = (
            {rank: getattr(dump, name) for rank, dump in job.dumps.items()} for name in ("stage", "stage_sign")
        )
        self.stages = stages_of(stated, signs)

    def crosses_stages(self, job: Job) -> Array:
        """For each call: whether its group has ranks of several stages, as far as can be told."""

        def crosses(members: list[int], name: str) -> bool:
            roles = (job.dumps[rank].roles.get(name) for rank in members if rank in job.dumps)
            is_whole = len(members) == job.world_size and any(role is not None for role in roles)
            is_shared = any(
                job.dumps[rank].roles.get(name) in ("pp", "mp", "embd") for rank in members if rank in job.dumps
            )
            return len({self.stages[rank] for rank in members if rank in self.stages}) > 1 or is_whole or is_shared

        return job.by_group(
            (bool(self.stages) and crosses(own.members.tolist(), own.name) for own in job.groups), False
        )

    @cached_property
    def steps(self) -> pd.DataFrame:
        """A row for each rank and step that has calls. Its other times are null where the capture has no kernels."""
        job, timing, keys = self._job, self._timing, ["rank", "step"]
        if timing is None or not len(job):
            return declared("match", "steps").frame()
        in_bubble = np.where(job["p2p"], timing.duration, timing.wait * self.crosses_stages(job)) * bool(self.stages)
        times = {"wait_ns": timing.wait, "transfer_ns": timing.transfer, "bubble_ns": in_bubble}
        calls = pd.DataFrame({name: job[name] for name in (*keys, "start", "end")} | times).groupby(keys)
        rows = calls[list(times)].sum().assign(span_ns=calls["end"].max() - calls["start"].min())
        listed = [(rank, *own) for rank, dump in job.dumps.items() for own in dump.steps]
        device = pd.DataFrame(listed, columns=["rank", *StepTimes._fields], dtype=np.int64)
        rows = rows.join(device.groupby(keys).sum()).reset_index()
        # Calls that compute hides are no bubble.
        return rows.assign(bubble_ns=rows["bubble_ns"].clip(upper=rows["exposed_ns"]))

    def step_lengths(self, ranks: Array, steps: Array) -> Array:
        rows = self.steps.set_index(["rank", "step"])
        length = rows["wall_ns"].fillna(rows["span_ns"]).clip(lower=1)
        return length.reindex(pd.MultiIndex.from_arrays([ranks, steps])).to_numpy(float)

    def step_table(self) -> pd.DataFrame:
        rows = self.steps.assign(step=self.steps["step"].mask(self.steps["step"] == NONE))
        fields = declared("match", "steps").fields
        return rows[list(fields)].astype({name: field.dtype for name, field in fields.items()})

    def stage_table(self) -> pd.DataFrame:
        if not self.stages or self.steps.empty:
            return declared("match", "stages").frame()
        by_rank = self.steps.groupby("rank")[STAGE_TIMES].mean().astype(float).reset_index()
        return stage_rows(by_rank.assign(stage=by_rank["rank"].map(self.stages)))

    def _awaited_ns(self, steps: pd.DataFrame) -> "pd.Series[float]":
        """By step: how long a neighbour had been waiting in these ranks' first message when they began to work."""
        job, timing = self._job, self._timing
        assert timing is not None
        longest = timing.exchanges.highest(timing.wait)
        columns = {name: job[name] for name in ("rank", "step", "start")} | {"awaited": longest - timing.wait}
        first = pd.DataFrame(columns)[job["p2p"]].drop_duplicates(["rank", "step"])
        first = first.merge(steps.loc[steps["first_work"] > 0, ["rank", "step", "first_work"]])
        return (first["awaited"] - (first["start"] - first["first_work"])).groupby(first["step"]).min()

    def late_stages(self) -> Iterator[Finding]:
        """A stage that is idle while its neighbour waits for it. One that has merely finished early is idle too."""
        rows = self.steps.assign(stage=self.steps["rank"].map(self.stages)).dropna(subset=["stage", "idle_ns"])
        if rows["stage"].nunique() < 2:
            return
        idle = rows.groupby(["step", "stage"])["idle_ns"].min().unstack().dropna().astype(float)
        wall = rows.groupby("step")["wall_ns"].median().loc[idle.index]
        for stage in idle.columns:
            extra = idle[stage] - idle.drop(columns=stage).max(axis=1)
            awaited = self._awaited_ns(rows[rows["stage"] == stage]).reindex(extra.index)
            late = extra[(extra >= _LATE_SHARE * wall) & (awaited >= extra / 2)]
            if len(late) >= max(_FEWEST_STEPS, 0.6 * len(idle)):
                number = int(stage)
                ranks = sorted(rank for rank, own in self.stages.items() if own == number)
                when = f"in {len(late)} of {counted(len(idle), 'step')}"
                message = f"Stage {number} ({ranks_text(ranks)}) is late: {when} it is idle for about "
                message += f"{duration(late.median())} longer than any other, neither computing nor waiting for a peer."
                yield Finding("late_rank", ranks, message, cost_ns=float(late.median()))
