"""What slows a job that runs: late ranks, uneven work and slow links, each with what mending it would win."""

from collections.abc import Iterator
from functools import partial, reduce
from operator import or_

import numpy as np
import pandas as pd

from msprof_cli.arrays import Array, Ints, maxima, rows_where
from msprof_cli.catalogue import Phrase, phrase
from msprof_cli.exchanges.findings import describe_call, finding_at
from msprof_cli.exchanges.links import find_slow_groups, find_slow_links
from msprof_cli.exchanges.reasons import compare_activity, profile_of
from msprof_cli.exchanges.timing import JobTimeline, Timing
from msprof_cli.exchanges.wait_chains import WaitChains
from msprof_cli.findings import Finding
from msprof_cli.profile.graphs import fitting_steps, replay_graphs
from msprof_cli.replay.job import Change, Replay
from msprof_cli.replay.rank_graph import RankGraph, Spent, Window, build_graph
from msprof_cli.replay.stragglers import Stragglers
from msprof_cli.rules.gains import TOGETHER, by_gain
from msprof_cli.rules.stragglers import find_stragglers, why_late
from msprof_cli.trace.calls import NONE
from msprof_cli.trace.host import Cause
from msprof_cli.trace.model import NO_TIME, HostCalls, Kind, Work
from msprof_cli.trace.modules import MARKS
from msprof_cli.trace.tree import Tree


class Slowness:
    def __init__(self, timing: Timing, timeline: JobTimeline, links: pd.DataFrame) -> None:
        self._timing, self._timeline, self._job = timing, timeline, timing.job
        self.findings = find_slow_links(links) if len(links) else list(find_slow_groups(timing))
        self.step_ns: float | None = None
        self.together_ns: float | None = None
        if not len(self._job):
            return
        replay, stragglers = self._replayed()
        cures = {id(finding): self._quicker_link(replay, finding) for finding in self.findings}
        for finding, cure in find_stragglers(replay, stragglers, timeline.stages, partial(profile_of, self._job)):
            self.findings.append(self._at_its_call(finding) if finding.ranks else finding)
            cures[id(self.findings[-1])] = cure
        for finding in self._awaited_ranks():
            self.findings.append(finding)
            # What a rank did that was not captured is a fixed delay, which is all that can be taken away.
            cures[id(finding)] = replay.without_time(Spent.PEER_WAIT)
        for finding in self.findings:
            cure = cures[id(finding)]
            finding.gain_ns = max(replay.gain_ns(cure), 0) if cure.saving_ns.any() else None
        self.step_ns, self.findings = replay.wall_ns, by_gain(self.findings, replay.wall_ns)
        first = [finding for finding in self.findings if finding.gain_ns is not None][:TOGETHER]
        if first:
            together = reduce(or_, (cures[id(finding)] for finding in first))
            self.together_ns = max(replay.gain_ns(together) if len(first) > 1 else 0, first[0].gain_ns or 0)

    def _replayed(self) -> tuple[Replay, Stragglers]:
        """From the kernels where the calls are among them, and else from the calls alone."""
        job, stages = self._job, self._timeline.stages
        if job.graphs.keys() == job.dumps.keys() and any(len(kept.calls["series"]) for kept in job.graphs.values()):
            replayed = replay_graphs(job.graphs, MARKS, Tree())
            return replayed.replay, Stragglers(replayed.replay, stages, replayed.kernel)
        rows_by_rank = dict(self._replayed_calls())
        firsts = [rows[0] for rows in rows_by_rank.values()]
        # Only where all wait for all does the first call show when each rank began. Otherwise its step only leads in.
        leads_in = bool((job["rooted"] | job["p2p"])[firsts].any())
        openings = {}
        for rank, rows in rows_by_rank.items():
            rows_by_rank[rank], openings[rank] = self._from_a_known_start(rows, leads_in=leads_in)
        graphs = {rank: self._graph_of_calls(rows, openings[rank]) for rank, rows in rows_by_rank.items()}
        rows = np.concatenate([rows_by_rank[rank][graph.calls["work"]] for rank, graph in graphs.items()])
        replay = Replay(graphs, self._timing.exchanges.of_row[rows])
        likeness = stages or {rank: self._order_of_messages(rows) for rank, rows in rows_by_rank.items()}
        return replay, Stragglers(replay, likeness, noise_ns=self._timing.noise_limit)

    def _replayed_calls(self) -> Iterator[tuple[int, Ints]]:
        step = self._job["step"]
        steps, sizes = np.unique(step[step != NONE] if (step != NONE).any() else step, return_counts=True)
        is_kept = np.isin(step, steps[: fitting_steps(sizes)])
        for rank in self._job.dumps:
            rows = np.array(self._job.rows_of(rank), np.int64)
            if is_kept[rows].any():
                yield rank, rows[is_kept[rows]]

    def _from_a_known_start(self, rows: Ints, *, leads_in: bool) -> tuple[Ints, int]:
        """Those of a rank's calls that can be replayed, and when the step of the first of them began."""
        job, timing, first = self._job, self._timing, rows[self._job["start"][rows].argmin()]
        is_later = job["step"][rows] > job["step"][first]
        if leads_in and len(np.unique(job["step"][rows[is_later]])) > 1:
            return rows[is_later], int(min(job["end"][rows[~is_later]].max(), job["start"][rows[is_later]].min()))
        lateness_ns = timing.wait[timing.exchanges.with_row(first)].max() - timing.wait[first]
        return rows, int(job["start"][first] - (0 if leads_in else lateness_ns))

    def _graph_of_calls(self, rows: Ints, opening: int) -> RankGraph:
        """The time between the calls is the rank's own."""
        job = self._job
        work = Work(start=job["start"][rows], end=job["end"][rows], kind=Kind.COMM, waited=job["waited"][rows])
        numbers, step = np.unique(job["step"][rows], return_inverse=True)
        closing = np.maximum.accumulate(maxima(step, work.end, len(numbers), NO_TIME))
        window = Window(np.arange(len(rows)), step, numbers, opening, closing, np.full(len(numbers), NO_TIME))
        return build_graph(work, [window], HostCalls(), HostCalls())

    def _order_of_messages(self, rows: Ints) -> int:
        """Where stages are not known, this tells them apart."""
        job = self._job
        messages = rows[job["p2p"][rows] & (job["step"][rows] == job["step"][rows[0]])]
        return hash(tuple(job["op"][messages].tolist()))

    def _quicker_link(self, replay: Replay, finding: Finding) -> Change:
        """The exchanges in which the link's ends meet, each as quick as its like among the others."""
        calls, pieces = replay.calls, replay.pieces
        members = np.bincount(calls["exchange"], np.isin(calls["rank"], finding.ranks))
        crosses = members[calls["exchange"]] >= min(len(finding.ranks), 2)
        figures = finding.figures
        # Where every exchange crosses the link, the part of each that it holds up is unknown.
        ratio = figures.get("slowdown_ratio") or figures.get("typical_ns", 1) / figures.get("usual_ns", 1)
        finding.is_bound = True
        is_slowed = (pieces["cause"] == Spent.TRANSFER) & np.isin(pieces["node"], calls["node"][crosses])
        return Change(pieces["ns"] * is_slowed * (1 - 1 / ratio))

    def _awaited_ranks(self) -> list[Finding]:
        """HCCL records whom each call waited for."""
        job = self._job
        if not job["waited"].any():
            return []
        late = [finding for finding in self.findings if finding.kind == "late_rank"]
        findings = WaitChains(self._timing, self._timeline).findings(late)
        for finding in findings:
            punctual = [rank for rank in job.dumps if rank not in finding.ranks]
            if finding.certain and finding.ranks[0] in job.dumps and punctual:
                pair = finding.ranks[0], punctual[0]
                finding.evidence += filter(None, [why_late(profile_of(job, pair), *pair, finding.cost_ns or 0)])
        return findings

    def _at_its_call(self, late: Finding) -> Finding:
        """With the call at which the lateness shows, who waits there, and what the rank did before it."""
        job, timing, rank = self._job, self._timing, late.ranks[0]
        rows = rows_where((job["rank"] == rank) & (timing.lateness > timing.noise_limit))
        if not len(rows):
            return late
        row = rows[timing.lateness[rows] >= np.median(timing.lateness[rows])][0]
        finding = finding_at(job, row, f"late_rank.{late.case}", late.ranks, **late.figures)
        finding.cost_ns, finding.evidence, finding.consequences = late.cost_ns, late.evidence, late.consequences
        partners = self._partners_of(rows)
        share = float(timing.wait[partners].sum() / max(timing.duration[partners].sum(), 1))
        ranks, call = job.ranks_of(partners), describe_call(job, row)
        waiting = phrase("late_rank.consequences.partners_wait", ranks=ranks, call=call, share=share)
        finding.consequences.insert(0, waiting)
        is_explained = any(reason.name.startswith("why_late") for reason in late.evidence)
        # What the host did meanwhile says nothing of work that it had launched already.
        if not is_explained and late.figures["cause"] != Cause.BETWEEN_KERNELS.label:
            activity = self._compare_activity(rows)
            if activity and not (late.evidence and activity.name.endswith(("nothing_recorded", "launching"))):
                finding.evidence = [activity]
        return finding

    def _partners_of(self, rows: Array) -> Array:
        """The other ranks' calls in the exchanges of one rank's calls."""
        of_row, ranks = self._timing.exchanges.of_row, self._job["rank"]
        return np.flatnonzero(np.isin(of_row, of_row[rows]) & ~np.isin(ranks, ranks[rows[:1]]))

    def _compare_activity(self, rows: Array) -> Phrase | None:
        """What a rank spent more time on, before these calls that it was late for, than the rank that waited most."""
        job, of_row = self._job, self._timing.exchanges.of_row
        has_previous = np.append(False, job["rank"][1:] == job["rank"][:-1])
        rows = rows[has_previous[rows]]
        partners = self._partners_of(rows)
        partners = partners[has_previous[partners]]
        if not len(partners):
            return None
        waiter = int(np.bincount(job["rank"][partners], self._timing.wait[partners]).argmax())
        partners = partners[job["rank"][partners] == waiter]
        rows = rows[np.isin(of_row[rows], of_row[partners])]
        return compare_activity(job, rows, partners, self._timing.lateness[rows].sum()) if len(rows) else None
