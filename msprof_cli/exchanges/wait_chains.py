"""The rank that its peers' own waits point to. It is the only way to name one that was not captured."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from msprof_cli.arrays import Array, take
from msprof_cli.catalogue import Phrase, phrase
from msprof_cli.exchanges.findings import MOST_NAMED, describe_call, finding_at
from msprof_cli.exchanges.job import Group, Job
from msprof_cli.exchanges.timing import JobTimeline, Timing
from msprof_cli.findings import Finding
from msprof_cli.replay.stragglers import HABIT, LARGE_SHARE
from msprof_cli.trace.calls import NONE

# Where there are too few steps to see a habit, only a delay of this share of a step is told.
_ONE_OFF_SHARE = 0.25
# Waits below this share of a step are too many to follow, and too short to add up to a finding.
_NEGLIGIBLE_SHARE = 0.001
# A ring has two neighbours, so a call that awaits more at once is a mesh, where each peer answers for itself.
_MESH_PEERS = 3
# Waits can go round in a circle, so a chain of them is followed only so far.
_LONGEST_CHAIN = 64


class _Chain(NamedTuple):
    first_row: int
    last_row: int
    """The call that waited for the rank at the end of the chain."""
    is_sure: bool


class WaitChains:
    """Follows HCCL's own waits to the rank that waited for nobody. That rank need not have been captured."""

    def __init__(self, timing: Timing, timeline: JobTimeline) -> None:
        self.exchanges, self.job, self.timeline = timing.exchanges, timing.job, timeline
        job = self.job
        self.peer = np.full(len(job), NONE)
        """The rank that each call waited for most. `NONE` if its index within the group cannot be made a rank."""
        for number, group in enumerate(job.groups):
            rows = np.flatnonzero((job["group"] == number) & (job["awaited"] >= 0))
            if len(rows):
                self.peer[rows] = _guess_ranks(job, group, job["awaited"][rows])
        common_wait = np.where(job["awaited_at_once"] >= _MESH_PEERS, job["others_ns"], 0)
        self.delay: Array = np.maximum(job["awaited_ns"] - common_wait, 0)
        self.step_length = timeline.step_lengths()
        all_rows = pd.Series(np.arange(len(job)))
        previous = all_rows.groupby([job["rank"], job["group"]]).shift(fill_value=NONE).to_numpy()
        first_in_step = all_rows.groupby([job["rank"], job["step"]]).transform("min").to_numpy()
        self.since: Array = np.maximum(previous + 1, first_in_step)
        """For each call, the first of its rank's calls since it last met this group, in this step."""
        spent = np.append(0, np.cumsum(job["waited"]))
        self.waited_since: Array = spent[:-1] - spent[self.since]

    def findings(self, earlier: list[Finding]) -> list[Finding]:
        """Late ranks that the earlier findings do not name."""
        job = self.job
        # Stages wait for each other by design.
        is_telling = (self.delay > _NEGLIGIBLE_SHARE * self.step_length) & ~job["p2p"] & ~self.timeline.crosses_stages()
        by_culprit: dict[int, list[_Chain]] = defaultdict(list)
        for row in np.flatnonzero(is_telling & (job["awaited"] >= 0)).tolist():
            chain = self._follow(row)
            by_culprit[int(self.peer[chain.last_row])].append(chain)
        findings = [finding for rank, chains in by_culprit.items() for finding in self._judge(rank, chains)]
        findings.sort(key=lambda finding: -(finding.cost_ns or 0))
        named = {rank for finding in earlier for rank in finding.ranks}
        if named or any(finding.certain for finding in findings):
            # A rank that may only pass a delay on is no news once the source of one is known.
            return [finding for finding in findings if finding.certain and named.isdisjoint(finding.ranks)][:MOST_NAMED]
        if len(findings) > 1:
            others = sorted(rank for finding in findings[1:] for rank in finding.ranks)
            findings[0].ranks = sorted(findings[0].ranks + others)
            findings[0].evidence.append(phrase("late_rank.evidence.likewise", ranks=others))
        return findings[:1]

    def _follow(self, first_row: int) -> _Chain:
        """A peer that itself waited for half as long, in this call or just before it, only passed the delay on."""
        job, row = self.job, first_row
        for _ in range(_LONGEST_CHAIN):
            peer, half = self.peer[row], job["awaited_ns"][row] / 2
            members = self.exchanges.with_row(row).tolist()
            peer_row = next((member for member in members if job["rank"][member] == peer), None)
            if peer_row is None:
                return _Chain(first_row, row, self._is_direct(row) and peer not in job.dumps)
            if job["awaited_ns"][peer_row] >= half and self.peer[peer_row] != job["rank"][row]:
                row = peer_row
            elif self.waited_since[peer_row] - self.waited_since[row] >= half:
                row = int(self.since[peer_row] + job["awaited_ns"][self.since[peer_row] : peer_row].argmax())
            else:
                return _Chain(first_row, row, job["awaited_ns"][peer_row] < half)
        return _Chain(first_row, row, is_sure=False)

    def _is_direct(self, row: int) -> bool:
        """Whether the peer cannot have passed on another's delay, in this call or in one with another group."""
        job, group = self.job, self.job.group_of(row)
        peers = min(len(group.members) - 1, _MESH_PEERS) if group.stated else _MESH_PEERS
        is_mesh = job["awaited_at_once"][row] >= peers and not job["p2p"][row]
        is_first_stage = self.timeline.stages.get(job.rank_of(row), 0) == 0
        return bool(is_mesh and self.since[row] == row and is_first_stage)

    def _judge(self, rank: int, chains: list[_Chain]) -> Iterator[Finding]:
        """A finding, if the chains that end at this rank cost enough in enough steps."""
        job, rows = self.job, [chain.first_row for chain in chains]
        calls = pd.DataFrame({"rank": job["rank"][rows], "step": job["step"][rows], "delay": self.delay[rows]})
        calls["share"] = calls["delay"] / self.step_length[rows]
        worst_by_step = calls.groupby(["step", "rank"]).sum().groupby("step").max()
        steps = len(np.unique(job["step"]))
        late = worst_by_step[worst_by_step["share"] >= (_ONE_OFF_SHARE if steps < HABIT else LARGE_SHARE)]
        if len(late) < min(steps, HABIT) or len(late) <= steps / 2:
            return
        row = max((chain.last_row for chain in chains), key=lambda row: job["awaited_ns"][row])
        if rank == NONE:
            who = phrase("late_rank.who.member", index=int(job["awaited"][row]), group=job.group_of(row).name)
            ranks, certain = [], False
        else:
            who = phrase("late_rank.who.rank", rank=rank)
            sure_delay = sum(self.delay[chain.first_row] for chain in chains if chain.is_sure)
            ranks, certain = [rank], bool(sure_delay > calls["delay"].sum() / 2)
        when = phrase(f"late_rank.when.{'only_step' if steps == 1 else 'some_steps'}", times=len(late), periods=steps)
        delay_ns, share = float(late["delay"].median()), float(late["share"].median())
        name = "late_rank.awaited" if rank in job.dumps else "late_rank.not_captured"
        finding = finding_at(job, row, name, ranks, certain=certain, who=who, when=when, delay_ns=delay_ns, share=share)
        evidence = [self._describe_waits(rank, who, row)]
        if steps < HABIT:
            evidence.append(phrase("late_rank.evidence.few_steps"))
        if rank not in job.dumps:
            evidence.append(phrase("late_rank.evidence.capture", who=who))
        yield replace(finding, cost_ns=delay_ns, evidence=evidence, doubt=phrase("doubts.passed_on"))

    def _describe_waits(self, rank: int, who: Phrase, row: int) -> Phrase:
        """How long the members of the call's group waited for this rank, and for any other."""
        job = self.job
        for_rank = (self.peer == rank) & (job["awaited"] >= 0)
        calls = pd.DataFrame({"rank": job["rank"], "for_rank": np.where(for_rank, job["awaited_ns"], 0)})
        calls["for_others"] = np.where(for_rank, job["others_ns"], job["awaited_ns"])
        waits = calls[job["group"] == job["group"][row]].groupby("rank").sum()
        waits = waits[waits["for_rank"] > 0].nlargest(MOST_NAMED, "for_rank").sort_index()
        call = describe_call(job, row, with_place=False) if job.group_of(row).stated else job.text("op", row)
        figures = {"call": call, "who": who, "waiters": waits.index.tolist(), "waits_ns": waits["for_rank"].tolist()}
        if waits["for_others"].any():
            return phrase("late_rank.evidence.waited_most", others_ns=int(waits["for_others"].max()), **figures)
        return phrase("late_rank.evidence.waited", **figures)


def _guess_ranks(job: Job, group: Group, indexes: Array) -> Array:
    """Where a group's members are not recorded, they are evenly spaced, so two captured ones place the rest."""
    if group.stated:
        return take(group.members, np.where(indexes < len(group.members), indexes, NONE))
    seen = job.seen_indexes(group)
    known = sorted(seen.keys() - {NONE})
    if len(known) > 1:
        first, last = known[0], known[-1]
        stride = (seen[last] - seen[first]) // (last - first)
        if stride > 0 and all(seen[index] == seen[first] + stride * (index - first) for index in known):
            return np.asarray(seen[first] + stride * (indexes - first)).clip(NONE)
    elif len(job.groups) == 1 and all(seen[index] == index for index in known):
        return indexes
    return np.array([seen.get(index, NONE) for index in indexes.tolist()])
