"""Everything that one kind of dump tells, and what the several kinds under one path tell together."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from msprof_cli.catalogue import phrase
from msprof_cli.errors import InputError
from msprof_cli.exchanges import values
from msprof_cli.exchanges.disagreements import Disagreements
from msprof_cli.exchanges.findings import root_causes
from msprof_cli.exchanges.hangs import Hangs
from msprof_cli.exchanges.job import Job
from msprof_cli.exchanges.links import link_table
from msprof_cli.exchanges.pairing import AMBIGUOUS, pair
from msprof_cli.exchanges.precedent import Precedents
from msprof_cli.exchanges.roles import group_roles
from msprof_cli.exchanges.slowness import Slowness
from msprof_cli.exchanges.timing import JobTimeline, Timing
from msprof_cli.exchanges.waits import Absences
from msprof_cli.findings import Finding
from msprof_cli.notices import Notice, counted_notices, notice
from msprof_cli.readers.ascend.folders import ASCEND
from msprof_cli.readers.msprobe.folders import MSPROBE


class Analysis:
    """One job's exchanges, and the faults and the slowness that they show."""

    def __init__(self, job: Job, tolerance: float) -> None:
        self.job, self.exchanges, precedents = job, pair(job), Precedents(job)
        self.absences = Absences(self.exchanges)
        self.disagreements = Disagreements(self.exchanges, precedents)
        self.timing = Timing(self.exchanges) if job.family.timed else None
        self.timeline = JobTimeline(job, self.timing)
        job.roles = group_roles(job, self.timeline.stages)
        self.links = link_table(job)

        candidates = self.disagreements.findings()
        if not self.timing:
            candidates += Hangs(self.absences, precedents).findings()
        if job.family == MSPROBE:
            values.index_unseen_receives(self.exchanges)
            candidates += values.find_overflows(self.exchanges)
            candidates += values.find_divergences(job, tolerance)
            candidates += values.find_changed_payloads(self.exchanges, self.disagreements.disputed)
        self.faults = root_causes(self.exchanges, candidates)

        self.slowness: list[Finding] = []
        self.step_ns: float | None = None
        self.together_ns: float | None = None
        if self.timing:
            replayed = Slowness(self.timing, self.timeline, self.links)
            self.slowness, self.step_ns, self.together_ns = replayed.findings, replayed.step_ns, replayed.together_ns

        # Links and waits can tell of ranks that no group lists.
        ranks = self.links["target"].tolist() + [rank for finding in self.slowness for rank in finding.ranks]
        job.world_size = max(job.world_size, max(ranks, default=0) + 1)
        job.notices += self._notice_unknowns()

    def _notice_unknowns(self) -> Iterator[Notice]:
        job, exchanges = self.job, self.exchanges
        if absent := set(job.absent) - job.left_out - job.unreadable:
            yield notice("ranks_without_dumps", dumps=job.family.label, ranks=sorted(absent))
        knows_world = any(dump.world_size or dump.members or dump.simulated for dump in job.dumps.values())
        if job.family == ASCEND and len(job) and not knows_world and self.links.empty:
            remedy = "Capture every rank, or at Level1, which records whom each call waited for."
            yield notice("world_unknown", count=job.world_size, remedy=remedy)
        steps = {step for dump in job.dumps.values() for step in dump.records}
        if partial := [rank for rank, dump in job.dumps.items() if steps - dump.records.keys()]:
            lacking = {step for rank in partial for step in steps - job.dumps[rank].records.keys()}
            yield notice("dumps_lack_steps", ranks=partial, steps=sorted(lacking))
        if self.timing:
            yield from counted_notices(calls_outside_recording=exchanges.size[self.absences.lacks_captured].sum())
        yield from counted_notices(ambiguous_senders=np.count_nonzero(exchanges.certainty == AMBIGUOUS))


class JobDiagnosis:
    """The analyses of several kinds of dump, the most telling first. Each result comes from the first that has one."""

    def __init__(self, analyses: list[Analysis]) -> None:
        self.analyses = analyses
        faulty = [analysis for analysis in analyses if analysis.faults]
        slow = [analysis for analysis in analyses if analysis.slowness]
        with_calls = [analysis for analysis in analyses if len(analysis.job)]
        self.main = (faulty or slow or with_calls or analyses)[0]
        """The analysis whose calls are shown."""
        self.findings = self.main.faults + (slow[0].slowness if slow else [])
        self.replayed = (slow or analyses)[0]
        self.links = next((analysis for analysis in analyses if len(analysis.links)), self.main).links
        self.timed = next((analysis for analysis in analyses if analysis.timing), self.main)
        self.is_simulated = any(dump.simulated for analysis in analyses for dump in analysis.job.dumps.values())
        for other in faulty[1:]:
            if other.faults[0].ranks == self.findings[0].ranks:
                self.findings[0].evidence.append(phrase("corroboration.other_dumps", dumps=other.job.family.label))

    def notices(self) -> Iterator[Notice]:
        for analysis in self.analyses:
            if analysis is self.main or analysis.slowness:
                yield from analysis.job.notices
        job = self.main.job
        if not len(job):
            hint = "msprobe records none at level L0, nor DDP's own." if job.family == MSPROBE else None
            yield notice("no_calls", dumps=job.family.label, remedy=hint)


def check_baseline_overlap(job: Job, baseline: Path) -> list[Notice]:
    """Refuse a baseline that has no record in common with the job, and tell of the calls that it lacks."""
    if not any(dump.compared for dump in job.dumps.values()):
        remedy = "Dump the same steps and ranks of the same job in both runs."
        raise InputError(baseline, "it has no record in common with the run", remedy)
    has_values = ~(np.isnan(job["sent_max"]) & np.isnan(job["received_max"]))
    return counted_notices(baseline_lacks_calls=(has_values & np.isnan(job["precision_index"])).sum())
