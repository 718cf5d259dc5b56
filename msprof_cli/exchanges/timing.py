"""Each call's time as waiting and transfer, and the sums of those for each step and pipeline stage.

The members of an exchange end at about the same moment, so the one with the shortest call came last, and its time is
the transfer. Only durations are compared: clocks differ between hosts.
"""

from functools import cached_property

import numpy as np
import pandas as pd

from msprof_cli.arrays import Array
from msprof_cli.exchanges.job import Group, Job, number_rows
from msprof_cli.exchanges.pairing import Exchanges
from msprof_cli.exchanges.roles import ACROSS_STAGES, recorded_name, role_named
from msprof_cli.profile.peers import transfer_ns
from msprof_cli.profile.stages import STAGE_TIMES, stage_rows
from msprof_cli.schema import declared
from msprof_cli.trace.calls import NONE, StepTimes
from msprof_cli.trace.pipeline import stages_of

# A time that is this many times the usual scatter between ranks is seldom chance.
_NOISE_FACTOR = 3
# The scatter is at least a few microseconds on devices, and a time slice where the calls run on host threads.
_LEAST_NOISE_NS, _LEAST_HOST_NOISE_NS = 5_000, 3_000_000


class Timing:
    """Nanoseconds for each row. A lane is one rank's calls in one stream."""

    def __init__(self, exchanges: Exchanges) -> None:
        self.exchanges, self.job = exchanges, exchanges.job
        job = self.job
        self.duration: Array = job["end"] - job["start"]
        # A receive only waits, even while its data comes, so there the sender's call tells the transfer.
        waited = pd.Series(np.where(job["p2p"] & exchanges.matched, 0, job["waited"]))
        self.transfer: Array = transfer_ns(pd.Series(self.duration), waited, exchanges.of_row).to_numpy()
        self.wait: Array = self.duration - self.transfer
        self.is_split: Array = exchanges.matched | (job["waited"] > 0)
        """Whether a partner, or the call's own sub-tasks, tell its waiting from its transfer."""
        self.lanes = number_rows(exchanges.stream, job["rank"])
        by_duration = np.lexsort((self.duration, exchanges.of_row))
        self._median_row = by_duration[exchanges.starts + exchanges.size // 2]

    @cached_property
    def lateness(self) -> Array:
        """How long after the median member each call began, less what the rank lost in other groups' calls.

        Messages are left out, since a pipeline's stages wait for each other by design.
        """
        median, elsewhere = self._median_row[self.exchanges.of_row], self._time_elsewhere()
        inherited = np.maximum(elsewhere - elsewhere[median], 0)
        return np.where(self.job["p2p"], 0, np.maximum(self.duration[median] - self.duration - inherited, 0))

    def _time_elsewhere(self) -> Array:
        """The time that the rank spent in other calls since it last left a call together with these partners."""
        ranks = self.job["rank"]
        next_rows = pd.Series(np.where(self.job["rooted"], 0, np.arange(1, len(ranks) + 1)))
        since = next_rows.groupby(self.lanes).cummax().groupby(self.lanes).shift(fill_value=0).to_numpy()
        spent = np.append(0, np.cumsum(self.duration))
        return np.asarray(spent[:-1] - spent[np.maximum(since, np.searchsorted(ranks, ranks))])

    @cached_property
    def noise_limit(self) -> float:
        """A delay up to this may be chance.

        It goes by the usual scatter of the members' ends, less their clocks' offsets, and of the earlier half's starts.
        """
        exchanges, job = self.exchanges, self.job
        on_host = any(dump.backend == "gloo" for dump in job.dumps.values())
        noise: float = _LEAST_HOST_NOISE_NS if on_host else _LEAST_NOISE_NS
        end_together = (exchanges.size > 1) & ~(job["p2p"] | job["rooted"])[exchanges.first_row]
        if end_together.any():
            skew = pd.Series(job["end"] - job["end"][exchanges.first_row][exchanges.of_row])
            skew -= skew.groupby(self.lanes).transform("median")
            ends = exchanges.reduce(np.maximum, skew.to_numpy()) - exchanges.reduce(np.minimum, skew.to_numpy())
            starts = exchanges.reduce(np.maximum, self.duration) - self.duration[self._median_row]
            noise = max(noise, float(np.median(ends[end_together])), float(np.median(starts[end_together])))
        return _NOISE_FACTOR * noise


class JobTimeline:
    """Each rank's steps and pipeline stage."""

    def __init__(self, job: Job, timing: Timing | None) -> None:
        self._job, self._timing = job, timing
        stated = {rank: dump.stage for rank, dump in job.dumps.items()}
        self.stages = stages_of(stated, {rank: dump.stage_pattern for rank, dump in job.dumps.items()})

    def crosses_stages(self) -> Array:
        """For each call: whether its group has ranks of several stages, as far as can be told."""
        if not self.stages:
            return np.zeros(len(self._job), bool)
        return self._job.by_group(map(self._joins_stages, self._job.groups), False)

    def _joins_stages(self, group: Group) -> bool:
        job, members = self._job, group.members.tolist()
        name = recorded_name(job, group)
        if name and (len(members) == job.world_size or role_named(name) in ACROSS_STAGES):
            return True
        return len({self.stages[rank] for rank in members if rank in self.stages}) > 1

    @cached_property
    def steps(self) -> pd.DataFrame:
        """A row for each rank and step that has calls. Its other times are null where the capture has no kernels."""
        job, timing, keys = self._job, self._timing, ["rank", "step"]
        if timing is None or not len(job):
            return declared("match", "steps").frame()
        bubble = np.where(self.crosses_stages(), timing.wait, 0)
        if self.stages:
            bubble = np.where(job["p2p"], timing.duration, bubble)
        times = {"wait_ns": timing.wait, "transfer_ns": timing.transfer, "bubble_ns": bubble}
        calls = pd.DataFrame({name: job[name] for name in (*keys, "start", "end")} | times).groupby(keys)
        rows = calls[list(times)].sum().assign(span_ns=calls["end"].max() - calls["start"].min())
        listed = [(rank, *step) for rank, dump in job.dumps.items() for step in dump.steps]
        device = pd.DataFrame(listed, columns=["rank", *StepTimes._fields], dtype=np.int64)
        rows = rows.join(device.groupby(keys).sum()).reset_index()
        # Calls that compute hides are no bubble.
        return rows.assign(bubble_ns=rows["bubble_ns"].clip(upper=rows["exposed_ns"]))

    def step_lengths(self) -> Array:
        """For each call, the length of its step."""
        rows = self.steps.set_index(["rank", "step"])
        length = rows["wall_ns"].fillna(rows["span_ns"]).clip(lower=1)
        return length.reindex(pd.MultiIndex.from_arrays([self._job["rank"], self._job["step"]])).to_numpy(float)

    def step_table(self) -> pd.DataFrame:
        rows = self.steps.assign(step=self.steps["step"].mask(self.steps["step"] == NONE))
        fields = declared("match", "steps").fields
        return rows[list(fields)].astype({name: field.dtype for name, field in fields.items()})

    def stage_table(self) -> pd.DataFrame:
        if not self.stages or self.steps.empty:
            return declared("match", "stages").frame()
        by_rank = self.steps.groupby("rank")[STAGE_TIMES].mean().astype(float).reset_index()
        return stage_rows(by_rank.assign(stage=by_rank["rank"].map(self.stages)))
