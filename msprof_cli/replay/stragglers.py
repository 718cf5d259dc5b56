"""Who is slow: a rank by habit, a stage with more work, or nobody in particular. Each answer is proved by a replay.

A rank is judged by its own time, which leaves out all its waiting. So one that only passes a delay on is never named.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import or_
from typing import NamedTuple

import numpy as np
import pandas as pd

from msprof_cli.arrays import Floats, Ints, Mask, factorize, find, group, maxima, minima, places_in_groups, rows_where
from msprof_cli.replay.job import Change, Replay
from msprof_cli.replay.rank_graph import Spent
from msprof_cli.trace.host import Cause

# A rank is late in a step if it takes this many times the usual scatter longer than its like: four standard deviations.
_NOISE_FACTOR, _LIKE_DELAY = 6, 0.75
# A delay as small as this share of a step counts only if it comes in nearly all of many steps, or in all and alone.
_SMALL_SHARE, _NEARLY_ALL, _MANY_STEPS = 0.02, 0.8, 5
# A delay of this share of a step is worth a finding, even if not every step has it.
LARGE_SHARE = 0.1
# Two late steps may be chance, and this many are a habit.
HABIT = 3
# Evening out the kernels' jitter wins a few percent in any job.
_UNEVEN_SHARE = 0.05
# Stages run the same kernels on the same shapes. It takes this many of those to tell a slow device from more work.
_FEWEST_SHARED_KERNELS = 5
_SLOW_PACE = 1.1
# Nobody mends more late ranks than this at once, and each costs two replays.
_MOST_NAMED = 4
# The host's time on these does not grow with a stage's work, so it can be set against other stages'.
_STALLS = (Cause.GARBAGE_COLLECTION, Cause.COMPILATION, Cause.DATA_LOADER, Cause.HOST_WORK, Cause.UNKNOWN)


@dataclass(frozen=True)
class LateRanks:
    """One rank, or all of one stage."""

    ranks: list[int]
    late_steps: int
    steps: int
    delay_ns: float
    """How much longer than its like it takes over a step in which it is late."""
    cause: int
    """What most of that is spent on: a `Cause` or a `Spent`."""
    cure: Change


class _Suspect(NamedTuple):
    ranks: list[int]
    delay: Floats
    """For each step. It is 0 where they are not late."""
    cure: Callable[[], Change]


class Lateness(NamedTuple):
    named: list[LateRanks]
    """The latest comes first."""
    others: list[int]
    """Ranks that are late by less, and too many to try one by one."""
    cure: Change
    """Of them all."""


class Stragglers:
    def __init__(self, replay: Replay, likeness: Mapping[int, int], kernel: Ints | None = None, noise_ns: float = 0):
        """Ranks of one `likeness`, or stage, do the same work. Pieces of one `kernel` should take the same time."""
        self._replay, self._kernel, self._noise_ns = replay, kernel, noise_ns
        self._ranks, pieces = np.array(replay.ranks), replay.pieces
        self._stage = factorize(np.array([likeness.get(rank, 0) for rank in replay.ranks]))[0]
        steps = np.unique(replay.steps["step"])
        self._rank, self._step = find(self._ranks, pieces["rank"]), np.searchsorted(steps[:-1], pieces["step"])
        self._shape = len(self._ranks), len(steps)
        self._ns: Floats = pieces["ns"] * (replay.share_of_mean > 0).astype(float)
        self._is_compute: Mask = pieces["cause"] == Spent.COMPUTE
        self._on_device: Mask = self._is_compute | (pieces["cause"] == Spent.COPY)
        self._on_host: Mask = pieces["cause"] < Spent.COMPUTE
        self._wall_ns: Floats = replay.steps.groupby("step")["wall_ns"].median().to_numpy()

    def lateness(self) -> Lateness:
        """The ranks that are late by habit, if the step would be shorter without that."""
        nothing = self._replay.without_time()
        if not self._replay.is_joined:
            return Lateness([], [], nothing)
        suspects = sorted([*self._late_in_their_stage(), *self._late_stages()], key=lambda one: -one.delay.mean())
        tried, rest = suspects[:_MOST_NAMED], suspects[_MOST_NAMED:]
        cures = [suspect.cure() for suspect in tried]
        rest_cure = self.cure_of([rank for suspect in rest for rank in suspect.ranks]) if rest else nothing
        # Two slow ranks hide each other, so each is tried with all the others mended.
        gain_ns, late = self._gain_ns([*cures, rest_cure]), []
        for suspect, cure in zip(tried, cures, strict=True):
            others = [other for other in cures if other is not cure]
            if gain_ns - self._gain_ns([*others, rest_cure]) >= self._least_gain_ns(suspect.delay):
                delays = suspect.delay[suspect.delay > 0]
                cause = int(np.bincount(self._replay.pieces["cause"], cure.saving_ns).argmax())
                late.append(
                    LateRanks(suspect.ranks, len(delays), self._shape[1], float(np.median(delays)), cause, cure)
                )
        if not late:
            return Lateness([], [], nothing)
        others_late = sorted(rank for suspect in rest for rank in suspect.ranks)
        return Lateness(late, others_late, reduce(or_, (party.cure for party in late), rest_cure))

    def _least_gain_ns(self, delay: Floats) -> float:
        """Half of a small delay must come out, and the small share of a step out of a large one."""
        least_ns = min(float(delay.mean()) / 2, _SMALL_SHARE * self._replay.wall_ns)
        return LARGE_SHARE * self._replay.wall_ns if len(delay) == 1 else least_ns

    def _gain_ns(self, cures: Sequence[Change]) -> float:
        return self._replay.gain_ns(reduce(or_, cures))

    def _totals(self, chosen: Mask) -> Floats:
        """By rank and step."""
        rows = rows_where(chosen & (self._ns > 0))
        cell = np.ravel_multi_index((self._rank[rows], self._step[rows]), self._shape)
        return np.bincount(cell, self._ns[rows], np.prod(self._shape)).reshape(self._shape).astype(float)

    def _stages(self) -> list[Ints]:
        return [rows_where(self._stage == stage) for stage in range(self._stage.max() + 1)]

    def _beyond_their_like(self, totals: Floats) -> Floats:
        """By rank and step, where that stands out from the scatter within the stage."""
        excess = np.zeros(self._shape)
        for members in self._stages():
            beyond = totals[members] - _lower_median(totals[members])
            scatter = float(np.median(_lower_median(np.abs(beyond))))
            if len(members) == 2:  # The quicker of two is always the usual one, so only other steps show the scatter.
                difference = totals[members[0]] - totals[members[1]]
                scatter = float(_lower_median(np.abs(difference - _lower_median(difference))))
            is_clear = beyond > _NOISE_FACTOR * scatter
            # Once a rank has clearly been late, a delay of about that size is no chance either.
            clear_ns = np.where(is_clear, beyond, np.inf).min(axis=1, keepdims=True)
            excess[members] = np.where(is_clear | (beyond > _LIKE_DELAY * clear_ns), beyond, 0)
        return excess

    @cached_property
    def _idle_ns(self) -> Floats:
        """By rank and step. Only the time in which its device has nothing to do can make a rank's host late."""
        idle_ns = (
            self._replay.steps.pivot_table("idle_ns", "rank", "step").reindex(self._ranks).fillna(0).to_numpy(float)
        )
        if self._shape[1] == 1:  # One long wait, as the ranks enter the capture, is no habit.
            longest_ns = maxima(self._rank, (self._ns * self._on_host).astype(np.int64), len(self._ranks), 0)
            idle_ns = np.maximum(idle_ns - longest_ns[:, None], 0)
        return idle_ns

    @cached_property
    def _excess(self) -> tuple[Floats, Floats]:
        """On the device, and on the host."""
        return self._beyond_their_like(self._totals(self._on_device)), self._beyond_their_like(self._idle_ns)

    def _notable(self, excess: Floats) -> Floats:
        return excess * (excess >= np.maximum(_SMALL_SHARE * self._wall_ns, max(self._noise_ns, 1)))

    @cached_property
    def _habitual_delays(self) -> Floats:
        """By rank and step. 0 for a rank that has no habit."""
        delays = self._notable(np.add(*self._excess))
        # A rank that waited as long itself, for one that was not captured, held nobody up.
        delays *= delays > self._totals(self._replay.pieces["cause"] == Spent.PEER_WAIT)
        return delays * self._have_habit(delays)[:, None]

    def _late_in_their_stage(self) -> Iterator[_Suspect]:
        for place in np.flatnonzero(self._habitual_delays.any(axis=1)):
            ranks = [int(self._ranks[place])]
            yield _Suspect(ranks, self._habitual_delays[place], partial(self.cure_of, ranks))

    def _late_stages(self) -> Iterator[_Suspect]:
        """A whole stage has no like, but other stages run the same kernels, and their hosts need not stall either."""
        stages, cause = self._stages(), self._replay.pieces["cause"]
        if len(stages) < 2 or not self._is_compute.any():
            return
        is_stall = np.isin(cause, _STALLS) & (self._ns >= _SMALL_SHARE * self._replay.wall_ns)
        stalls, idle, compute = (
            np.array([_lower_median(totals[members]) for members in stages])
            for totals in (self._totals(is_stall), self._idle_ns, self._totals(self._is_compute))
        )
        beyond = np.array([idle[stage] - np.delete(idle, stage, axis=0).max(axis=0) for stage in range(len(stages))])
        stalls *= np.minimum(beyond, stalls) >= LARGE_SHARE * self._wall_ns
        paces = np.array([_lower_median(self._paces[members]) for members in stages])
        slowness = np.where(paces > _SLOW_PACE, 1 - 1 / paces, 0)
        delays = self._notable(stalls + compute * slowness[:, None])

        def cure(stage: int) -> Change:
            own_stalls = self._totals(is_stall)
            stall_share = (stalls[stage] / own_stalls.clip(1)).clip(max=1)[self._rank, self._step]
            share = self._is_compute * slowness[stage] + is_stall * stall_share
            return Change(self._ns * share * (self._stage[self._rank] == stage))

        for stage in np.flatnonzero(self._have_habit(delays)).tolist():
            yield _Suspect(self._ranks[stages[stage]].tolist(), delays[stage], partial(cure, stage))

    @cached_property
    def _paces(self) -> Floats:
        """For each rank, how many times as long as in the quickest stage its usual kernel takes."""
        paces, rows = np.ones(len(self._ranks)), rows_where(self._is_compute)
        if self._kernel is None or not self._stage.any():
            return paces
        cell, first = group(self._rank[rows], self._kernel[rows])
        total_ns, first = np.bincount(cell, self._replay.pieces["ns"][rows]), rows[first]
        kernels = pd.DataFrame({"rank": self._rank[first], "kernel": self._kernel[first], "total_ns": total_ns})
        kernels = kernels.assign(stage=self._stage[kernels["rank"]], ns=total_ns / np.bincount(cell))
        by_stage = kernels.groupby(["kernel", "stage"])["ns"].median().groupby("kernel")
        kernels["pace"] = kernels["ns"] / kernels["kernel"].map(by_stage.min()[by_stage.size() > 1])
        by_rank = kernels.dropna().groupby("rank")["pace"].agg(["median", "size"])
        by_rank = by_rank[by_rank["size"] >= _FEWEST_SHARED_KERNELS]
        paces[by_rank.index] = by_rank["median"]
        return paces

    def _have_habit(self, delays: Floats) -> Mask:
        """For each row. `delays` has a column for each step, and is 0 where a rank is not late."""
        return np.array([own.any() and self._has_habit(row, delays) for row, own in enumerate(delays)], np.bool_)

    def _has_habit(self, rank: int, delays: Floats) -> bool:
        own, steps = delays[rank], self._shape[1]
        late_steps, large_steps = np.count_nonzero(own), np.count_nonzero(own >= LARGE_SHARE * self._wall_ns)
        rival_steps = (np.delete(delays, rank, axis=0) >= np.median(own[own > 0]) / 2).sum(axis=1).max(initial=0)
        in_most_steps = large_steps == steps or large_steps > max(1, steps / 2)
        far_more_often = large_steps >= HABIT * max(rival_steps, 1)
        always_and_alone = late_steps == steps >= HABIT and not rival_steps
        nearly_always = late_steps >= max(_MANY_STEPS, _NEARLY_ALL * steps)
        return bool(in_most_steps or far_more_often or always_and_alone or nearly_always)

    @cached_property
    def _stretch(self) -> Ints:
        """For each piece, a number for its stage, its step, its cause, and the two calls between which it comes."""
        replay = self._replay
        calls_before = np.searchsorted(np.sort(replay.calls["node"]), replay.ends[replay.pieces["work"]])
        cell, first = group(self._rank, self._step)
        place = calls_before - minima(cell, calls_before, len(first), len(calls_before))[cell]
        return group(self._stage[self._rank], self._step, replay.pieces["cause"], place)[0]

    def cure_of(self, ranks: Sequence[int]) -> Change:
        """These ranks made as quick as their like. The excess is taken from the stretches in which it arises."""
        is_mended = np.isin(self._ranks, ranks)
        is_punctual = ~is_mended & ~self._habitual_delays.any(axis=1)
        punctual = np.bincount(self._stage, is_punctual)[self._stage].clip(1)
        usual_ns = np.bincount(self._stretch, self._ns * (is_punctual / punctual)[self._rank])
        rows = rows_where(is_mended[self._rank] & (self._ns > 0))
        rank, step, stretch, ns = self._rank[rows], self._step[rows], self._stretch[rows], self._ns[rows]
        own, _ = group(rank, stretch)
        beyond_ns = ns * (1 - usual_ns[stretch] / np.bincount(own, ns)[own]).clip(0)
        saving_ns, (cell, _) = np.zeros(len(self._ns)), group(rank, step)
        on_device = self._on_device[rows]
        # The stretches' noise must not add up to more than the whole excess. A stall is mended whole, hidden or not.
        share = self._excess[0][rank, step] / np.bincount(cell, beyond_ns * on_device).clip(1)[cell]
        is_late_on_host = self._on_host[rows] & (self._excess[1][rank, step] > 0)
        saving_ns[rows] = beyond_ns * (on_device * share.clip(max=1) + is_late_on_host)
        return Change(saving_ns)

    def even_stages(self, mended: Change) -> Change | None:
        """Each stage's compute made the mean of them all, if that would pay after what is `mended` already."""
        left_ns = (self._ns - mended.saving_ns) * self._is_compute
        stage = self._stage[self._rank]
        by_stage = np.bincount(stage, left_ns) / np.bincount(self._stage)
        if len(by_stage) < 2 or not by_stage.all():
            return None
        return self._if_it_pays(Change(left_ns * (1 - by_stage.mean() / by_stage[stage])), mended)

    def even_work(self, mended: Change) -> Change | None:
        """Each kernel made as long as it is on average within its stage, if the differences between ranks cost much."""
        rows = rows_where(self._is_compute & (self._ns > 0))
        if self._kernel is None or not len(rows) or np.bincount(self._stage).max() < 2:
            return None
        left_ns, stage = (self._ns - mended.saving_ns)[rows], self._stage[self._rank[rows]]

        def evened(*keys: Ints) -> Change:
            cell, saving_ns = group(stage, *keys)[0], np.zeros(len(self._ns))
            saving_ns[rows] = left_ns - (np.bincount(cell, left_ns) / np.bincount(cell))[cell]
            return Change(saving_ns)

        # Shapes that differ are the very thing to even out, so a kernel is known by its place in the step.
        own_step, _ = group(self._rank[rows], self._step[rows])
        between_ranks = self._if_it_pays(evened(places_in_groups(own_step), np.bincount(own_step)[own_step]), mended)
        if between_ranks and self._stage.any():  # In a pipeline, one microbatch also holds up the next.
            return max(between_ranks, evened(self._kernel[rows]), key=self._replay.gain_ns)
        return between_ranks

    def _if_it_pays(self, change: Change, mended: Change) -> Change | None:
        replay = self._replay
        if not replay.is_joined:
            return None
        gain_ns = replay.gain_ns(Change(change.saving_ns + mended.saving_ns)) - replay.gain_ns(mended)
        return change if gain_ns >= _UNEVEN_SHARE * replay.wall_ns else None


def _lower_median(values: Floats) -> Floats:
    """Along the first axis. Of two, the quicker is the usual."""
    middle: Floats = np.sort(values, axis=0)[(len(values) - 1) // 2]
    return middle
