"""Following HCCL's own waits to the rank that waited for nobody. That rank need not have been captured."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from msprof_cli.arrays import take
from msprof_cli.exchanges.job import Array, Group, Job
from msprof_cli.exchanges.pairing import Exchanges
from msprof_cli.exchanges.timeline import JobTimeline
from msprof_cli.exchanges.wording import call_text, innermost, ranks_text, sentence
from msprof_cli.findings import Finding
from msprof_cli.trace.calls import NONE
from msprof_cli.words import counted, duration, percent

# The share of a step that must be lost: a large one where there are too few steps to see a habit.
_ONE_OFF_SHARE, _HABIT_SHARE, _HABIT_STEPS = 0.25, 0.1, 3
# A ring has two neighbours, so a call that awaits more at once is a mesh, where each peer answers for itself.
_MESH_PEERS = 3
_SMALLEST_SHARE = 0.001
_MOST_HOPS = 64
_MOST_NAMED = 4


class Culprit(NamedTuple):
    rank: int
    """`NONE` if the number that the waits give it, within its group, cannot be made a rank."""
    is_sure: bool
    row: int
    """The last call that waited for it."""


class WaitChains:
    def __init__(self, exchanges: Exchanges, timeline: JobTimeline) -> None:
        self.exchanges, self.job, self.timeline = exchanges, exchanges.job, timeline
        job = self.job
        self.peer = _awaited_ranks(job)
        self.delay: Array = np.maximum(
            job["awaited_ns"] - job["others_ns"] * (job["awaited_at_once"] >= _MESH_PEERS), 0
        )
        self._spent = np.append(0, np.cumsum(job["waited"]))
        rows = pd.Series(np.arange(len(job)))
        previous = rows.groupby([job["rank"], job["group"]]).shift(fill_value=NONE).to_numpy()
        first_in_step = rows.groupby([job["rank"], job["step"]]).transform("min").to_numpy()
        self._since: Array = np.maximum(previous + 1, first_in_step)
        """For each call, the first of its rank's calls since it last met this group, in this step."""

    def culprit(self, row: int) -> Culprit:
        job = self.job
        for _ in range(_MOST_HOPS):
            peer, half = self.peer[row], job["awaited_ns"][row] / 2
            theirs = [own for own in self.exchanges.with_row(row).tolist() if job["rank"][own] == peer]
            if not theirs:
                return Culprit(int(peer), self._is_direct(row) and peer not in job.dumps, row)
            (own,) = theirs
            if job["awaited_ns"][own] >= half and self.peer[own] != job["rank"][row]:
                row = own
            elif self._waited_before(own) - self._waited_before(row) >= half:
                row = int(self._since[own] + job["awaited_ns"][self._since[own] : own].argmax())
            else:
                return Culprit(int(peer), job["awaited_ns"][own] < half, row)
        return Culprit(int(self.peer[row]), False, row)

    def _waited_before(self, row: int) -> int:
        return int(self._spent[row] - self._spent[self._since[row]])

    def _is_direct(self, row: int) -> bool:
        """Whether the peer cannot have passed on another's delay, in this call or in one with another group."""
        job, group = self.job, self.job.group_of(row)
        peers = min(len(group.members) - 1, _MESH_PEERS) if group.stated else _MESH_PEERS
        is_first_stage = self.timeline.stages.get(int(job["rank"][row]), 0) == 0
        return bool(
            job["awaited_at_once"][row] >= peers and self._since[row] == row and is_first_stage and not job["p2p"][row]
        )


def _awaited_ranks(job: Job) -> Array:
    peers = np.full(len(job), NONE)
    for number, group in enumerate(job.groups):
        rows = np.flatnonzero((job["group"] == number) & (job["awaited"] >= 0))
        peers[rows] = _as_ranks(job, group, job["awaited"][rows]) if len(rows) else NONE
    return peers


def _as_ranks(job: Job, group: Group, indexes: Array) -> Array:
    """Where the members are not recorded, they are evenly spaced, so two captured ones place the rest."""
    if group.stated:
        return take(group.members, np.where(indexes < len(group.members), indexes, NONE))
    told = {job.dumps[rank].own_index.get(group.name, NONE): rank for rank in group.members.tolist()}
    known = sorted((index, rank) for index, rank in told.items() if index != NONE)
    if len(known) > 1:
        (index, rank), (last_index, last_rank) = known[0], known[-1]
        stride = (last_rank - rank) // (last_index - index)
        if stride > 0 and all(own == rank + stride * (place - index) for place, own in known):
            return np.asarray(rank + stride * (indexes - index)).clip(NONE)
    elif len(job.groups) == 1 and all(index == rank for index, rank in known):
        return indexes
    return np.array([told.get(index, NONE) for index in indexes.tolist()])


def awaited_ranks(exchanges: Exchanges, timeline: JobTimeline, named: Sequence[Finding]) -> list[Finding]:
    """Late ranks that the durations of the captured ranks' calls did not name."""
    job = exchanges.job
    if not len(job) or not job["waited"].any():
        return []
    chains = WaitChains(exchanges, timeline)
    length = timeline.step_lengths(job["rank"], job["step"])
    # Stages wait for each other by design.
    is_telling = (chains.delay > _SMALLEST_SHARE * length) & ~job["p2p"] & ~timeline.crosses_stages(job)
    blamed: dict[int, list[tuple[int, Culprit]]] = defaultdict(list)
    for row in np.flatnonzero(is_telling & (job["awaited"] >= 0)).tolist():
        culprit = chains.culprit(row)
        blamed[culprit.rank].append((row, culprit))
    found = [one for rank, own in blamed.items() for one in _judged(chains, rank, own, length)]
    known = {rank for one in named for rank in one.ranks}
    # A rank that may only pass a delay on is no news once the source of one is known.
    has_source = bool(known) or any(one.certain for one in found)
    found = [one for one in found if known.isdisjoint(one.ranks) and (one.certain or not has_source)]
    found.sort(key=lambda one: -(one.cost_ns or 0))
    if len(found) > 1 and not has_source:
        suspects = sorted({rank for one in found for rank in one.ranks})
        others = ranks_text({*suspects} - {*found[0].ranks})
        return [replace(found[0], ranks=suspects, evidence=[*found[0].evidence, f"Others wait likewise for {others}."])]
    return found[:_MOST_NAMED]


def _judged(chains: WaitChains, rank: int, waits: Sequence[tuple[int, Culprit]], length: Array) -> Iterator[Finding]:
    job, rows = chains.job, np.array([row for row, _ in waits])
    calls = pd.DataFrame({"rank": job["rank"][rows], "step": job["step"][rows], "ns": chains.delay[rows]})
    by_waiter = calls.assign(share=calls["ns"] / length[rows]).groupby(["step", "rank"]).sum()
    lost, steps = by_waiter.groupby("step").max(), len(np.unique(job["step"]))
    if steps < _HABIT_STEPS:
        late = lost[lost["share"] >= _ONE_OFF_SHARE]
        is_late = len(late) == steps
    else:
        late = lost[lost["share"] >= _HABIT_SHARE]
        is_late = len(late) >= _HABIT_STEPS and 2 * len(late) > steps
    if not is_late:
        return
    row = max((culprit.row for _, culprit in waits), key=lambda own: job["awaited_ns"][own])
    is_sure = (
        rank != NONE and 2 * sum(chains.delay[own] for own, culprit in waits if culprit.is_sure) > calls["ns"].sum()
    )
    who = f"rank {rank}" if rank != NONE else f"member {job['awaited'][row]} of group {job.group_of(row).name}"
    when = "the one step captured" if steps == 1 else f"{len(late)} of {counted(steps, 'step')}"
    message = f"{who} is late by about {duration(late['ns'].median())} ({percent(late['share'].median())}) in {when}."
    if rank not in job.dumps:
        message += " It was not captured: this rests on its peers' waits."
    evidence = [_waiting_text(chains, rank, who, row)]
    if steps < _HABIT_STEPS:
        evidence.append("So few steps cannot show a habit: it may also have started its profiler late. Capture more.")
    if rank not in job.dumps:
        evidence.append(f"Capture {who} too, to see why it is late.")
    yield Finding(
        "late_rank",
        [rank] if rank != NONE else [],
        sentence(message),
        cost_ns=float(late["ns"].median()),
        step=None if job["step"][row] == NONE else int(job["step"][row]),
        call=job.text("name", row),
        path=job.text("module", row),
        site=innermost(job.text("site", row)),
        rows=[row],
        evidence=evidence,
        certain=bool(is_sure),
        doubt="It may only pass on the delay of a rank that it waits for itself.",
    )


def _waiting_text(chains: WaitChains, rank: int, who: str, row: int) -> str:
    job = chains.job
    in_group = job["group"] == job["group"][row]
    for_it = in_group & (chains.peer == rank) & (job["awaited"] >= 0)
    waits = pd.DataFrame(
        {"it": job["awaited_ns"] * for_it, "others": np.where(for_it, job["others_ns"], job["awaited_ns"] * in_group)}
    )
    waits = waits.groupby(job["rank"]).sum().query("it > 0").nlargest(_MOST_NAMED, "it").sort_index()
    times = " and ".join(duration(ns) for ns in waits["it"])
    call = call_text(job, row, place=False) if job.group_of(row).stated else job.text("op", row)
    others = f", and at most {duration(waits['others'].max())} for any other peer" * bool(waits["others"].any())
    return sentence(f"in {call}, {ranks_text(waits.index)} waited {times} for {who}{others}.")
