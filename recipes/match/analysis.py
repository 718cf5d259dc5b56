"""Everything that one kind of dump tells."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from msprof_cli.readers.calls.discover import MSPROBE
from msprof_cli.report.formatting import counted, spans

from .absences import Absences
from .disagreements import Disagreements
from .findings import Finding, root_causes
from .hangs import Hangs
from .job import Array, Job
from .links import link_table, slow_groups, slow_links
from .pairing import AMBIGUOUS, Exchanges, pair
from .precedent import Precedents
from .timing import Timing, late_ranks
from .values import changed_payloads, divergences, index_unseen_receives, overflows
from .wording import ranks_text


@dataclass
class Analysis:
    job: Job
    exchanges: Exchanges
    absences: Absences
    disputed: Array
    """By exchange: its members did not make the same call."""
    faults: list[Finding]
    slowness: list[Finding]
    timing: Timing | None = None
    links: pd.DataFrame | None = None


def analyse(job: Job, tolerance: float) -> Analysis:
    exchanges = pair(job)
    absences, precedents = Absences(exchanges), Precedents(job)
    disagreements = Disagreements(exchanges, precedents)
    analysis = Analysis(job, exchanges, absences, disagreements.disputed, [], [])
    candidates = disagreements.findings()
    if job.source.timed:
        analysis.timing, analysis.links = Timing(exchanges), link_table(job)
        links = slow_links(analysis.links) if len(analysis.links) else slow_groups(analysis.timing)
        analysis.slowness = links + late_ranks(analysis.timing)
    else:
        candidates += Hangs(absences, precedents).findings()
    if job.source == MSPROBE:
        index_unseen_receives(exchanges)
        candidates += overflows(exchanges) + divergences(exchanges, tolerance)
        candidates += changed_payloads(exchanges, disagreements.disputed)
    analysis.faults = root_causes(exchanges, candidates)
    job.warnings += _unknowns(analysis)
    return analysis


def _unknowns(analysis: Analysis) -> list[str]:
    job, exchanges, warnings = analysis.job, analysis.exchanges, []
    if analysis.links is not None:  # Links can tell of ranks that no group lists.
        job.world_size = int(analysis.links["target"].to_numpy().max(initial=job.world_size - 1)) + 1
    if absent := set(job.absent) - job.left_out - job.unreadable:
        warnings.append(f"There are no {job.source.label} of {ranks_text(absent)}: what they did is unknown.")
    if job.source == MSPROBE:
        steps = {step for dump in job.dumps.values() for step in dump.records}
        if partial := [rank for rank, dump in job.dumps.items() if steps - dump.records.keys()]:
            lacking = {step for rank in partial for step in steps - job.dumps[rank].records.keys()}
            warnings.append(f"The dumps of {ranks_text(partial)} lack step {spans(lacking)}.")
    if job.source.timed and (outside := int(exchanges.size[analysis.absences.lacks_captured].sum())):
        warnings.append(
            f"{counted(outside, 'call')} lack a partner, most likely because the ranks began or ended recording at "
            "different points. No rank is blamed for that."
        )
    if ambiguous := int(np.count_nonzero(exchanges.certainty == AMBIGUOUS)):
        warnings.append(f"More than one sender fits {counted(ambiguous, 'receive')} from any source: see `pairing`.")
    return warnings
