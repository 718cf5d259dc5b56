"""Everything that one kind of dump tells."""

from collections.abc import Iterator

import numpy as np

from msprof_cli.exchanges.absences import Absences
from msprof_cli.exchanges.awaited import awaited_ranks
from msprof_cli.exchanges.disagreements import Disagreements
from msprof_cli.exchanges.findings import root_causes
from msprof_cli.exchanges.hangs import Hangs
from msprof_cli.exchanges.job import Job
from msprof_cli.exchanges.links import link_table, slow_groups, slow_links
from msprof_cli.exchanges.pairing import AMBIGUOUS, pair
from msprof_cli.exchanges.precedent import Precedents
from msprof_cli.exchanges.reasons import Rereader
from msprof_cli.exchanges.timeline import JobTimeline
from msprof_cli.exchanges.timing import Timing, late_ranks
from msprof_cli.exchanges.values import changed_payloads, divergences, index_unseen_receives, overflows
from msprof_cli.findings import Finding, Rules
from msprof_cli.notices import Notice, counted_notices, notice
from msprof_cli.readers.ascend.folders import ASCEND
from msprof_cli.readers.msprobe.folders import MSPROBE
from msprof_cli.trace.calls import NONE


class Analysis:
    """The evidence that the rules look at, and what they found in it."""

    def __init__(self, job: Job, tolerance: float, rereader: Rereader) -> None:
        self.job, self.tolerance, self.rereader = job, tolerance, rereader
        self.exchanges, self.precedents = pair(job), Precedents(job)
        if job.family == MSPROBE:
            index_unseen_receives(self.exchanges)
        self.absences = Absences(self.exchanges)
        self.disagreements = Disagreements(self.exchanges, self.precedents)
        self.timing = Timing(self.exchanges) if job.family.timed else None
        self.timeline = JobTimeline(job, self.timing)
        self.links = link_table(job) if job.family.timed else None
        self.faults: list[Finding] = root_causes(self.exchanges, fault_rule.apply(self))
        self.slowness: list[Finding] = slowness_rule.apply(self)
        if self.links is not None:  # Links can tell of ranks that no group lists.
            job.world_size = int(self.links["target"].to_numpy().max(initial=job.world_size - 1)) + 1
        job.world_size = max([job.world_size, *(rank + 1 for one in self.slowness for rank in one.ranks)])
        job.notices += _unknowns(self)


fault_rule: Rules[Analysis] = Rules()
slowness_rule: Rules[Analysis] = Rules()


@fault_rule
def _other_calls(analysis: Analysis) -> list[Finding]:
    return analysis.disagreements.findings()


@fault_rule
def _hangs(analysis: Analysis) -> list[Finding]:
    return [] if analysis.timing else Hangs(analysis.absences, analysis.precedents).findings()


@fault_rule
def _wrong_values(analysis: Analysis) -> Iterator[Finding]:
    if analysis.job.family == MSPROBE:
        yield from overflows(analysis.exchanges)
        yield from divergences(analysis.job, analysis.tolerance)
        yield from changed_payloads(analysis.exchanges, analysis.disagreements.disputed)


@slowness_rule
def _slow_links(analysis: Analysis) -> list[Finding]:
    if analysis.links is not None and len(analysis.links):
        return slow_links(analysis.links)
    return list(slow_groups(analysis.timing)) if analysis.timing else []


@slowness_rule
def _late_ranks(analysis: Analysis) -> list[Finding]:
    """By the calls' durations; then by their own waits, which also tell of other ranks; then by a stage's idle time."""
    if analysis.timing is None:
        return []
    named = late_ranks(analysis.timing, analysis.rereader.why_late)
    others = awaited_ranks(analysis.exchanges, analysis.timeline, named)
    others = others if named or others else list(analysis.timeline.late_stages())
    for one in others:
        rank = one.ranks[0] if one.certain else NONE
        like = next((own for own in analysis.job.dumps if own not in one.ranks), NONE)
        if rank in analysis.job.dumps and like != NONE:
            one.evidence += filter(None, [analysis.rereader.why_late(rank, like, one.cost_ns or 0)])
    return named + others


def _unknowns(analysis: Analysis) -> Iterator[Notice]:
    job, exchanges = analysis.job, analysis.exchanges
    if absent := set(job.absent) - job.left_out - job.unreadable:
        yield notice("ranks_without_dumps", dumps=job.family.label, ranks=sorted(absent))
    knows_world = any(dump.world_size or dump.members or dump.simulated for dump in job.dumps.values())
    has_sub_tasks = analysis.links is not None and len(analysis.links)
    if job.family == ASCEND and len(job) and not (knows_world or has_sub_tasks):
        remedy = "Capture every rank, or at Level1, which records whom each call waited for."
        yield notice("world_unknown", count=job.world_size, remedy=remedy)
    steps = {step for dump in job.dumps.values() for step in dump.records}
    if partial := [rank for rank, dump in job.dumps.items() if steps - dump.records.keys()]:
        lacking = {step for rank in partial for step in steps - job.dumps[rank].records.keys()}
        yield notice("dumps_lack_steps", ranks=partial, steps=sorted(lacking))
    yield from counted_notices(
        calls_outside_recording=job.family.timed and exchanges.size[analysis.absences.lacks_captured].sum(),
        ambiguous_senders=np.count_nonzero(exchanges.certainty == AMBIGUOUS),
    )
