"""Ranks that were lost, where no dump shows a call waiting for them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from msprof_cli.exchanges.findings import finding_at, finding_of
from msprof_cli.exchanges.job import Job, first_rows, number_rows
from msprof_cli.exchanges.precedent import Precedents
from msprof_cli.findings import Finding
from msprof_cli.readers.msprobe.folders import MSPROBE


def died_quietly(job: Job) -> list[Finding]:
    """Ranks whose last msprobe dump is empty, in a step that others wrote out."""
    if job.family != MSPROBE:
        return []
    written = {step for dump in job.dumps.values() for step, count in dump.records.items() if count}
    deaths = defaultdict(list)
    for rank, dump in job.dumps.items():
        last = max(dump.records, default=None)
        if last in written and not dump.records[last] and any(dump.records.values()):
            deaths[last].append(rank)
    if not deaths:
        return []
    step = min(deaths)
    return [replace(finding_of("died_quietly", deaths[step]), step=step)]


def is_untried(job: Job, row: int) -> bool:
    """Whether this is a rank's last call, and the first on a group that may have members who never got so far."""
    is_last = row == job.rows_of(job["rank"][row])[-1]
    return bool(is_last and job["sequence"][row] == 1 and not job.group_of(row).stated)


def _unseen(job: Job, *, untried_too: bool) -> dict[int, int]:
    """gloo names no members. So tell how many each group lacks by the largest group that begins with the same call."""
    if any(dump.backend != "gloo" for dump in job.dumps.values()):
        return {}
    firsts = first_rows(number_rows(job["rank"], job["group"]))
    positions = firsts - np.searchsorted(job["rank"], job["rank"][firsts])
    # The member that came to the group latest in its log, since another may have skipped a call on the way.
    latest = {job["group"][firsts[n]]: (positions[n], firsts[n]) for n in np.argsort(positions, kind="stable")}
    parts = defaultdict(list)
    for number, (position, row) in latest.items():
        if not job.groups[number].stated and (untried_too or not is_untried(job, row)):
            parts[position, job["op"][row], job["site"][row]].append(number)
    sizes = np.array([len(group.members) for group in job.groups])
    lacking = {number: sizes[part].max() - sizes[number] for part in parts.values() for number in part}
    return {number: count for number, count in lacking.items() if count}


def _lost(job: Job) -> list[int]:
    """The ranks without a dump. If none is known but groups are one member short, it is the rank after the last."""
    if job.unreadable:  # They lived to write a file, and it would have told.
        return []
    if job.absent or job.left_out:
        lost = job.absent if not job.left_out and len(job.absent) < len(job.dumps) else []
        return lost if all(dump.backend == "gloo" for dump in job.dumps.values()) else []
    return [job.world_size] if set(_unseen(job, untried_too=False).values()) == {1} else []


def unseen_ranks(job: Job, idle: Sequence[int]) -> list[int]:
    """The lost ranks, if the ranks that seem to have stopped may be waiting for them in their last call."""
    lost, short = _lost(job), _unseen(job, untried_too=True)
    for rank in idle:
        if not job.rows_of(rank):
            return []
        group = job.group_of(job.rows_of(rank)[-1])
        if group.stated and not np.isin(lost, group.members).any() and len(group.members) < job.world_size:
            return []
        if not group.stated and short and job["group"][job.rows_of(rank)[-1]] not in short and len(idle) == 1:
            return []
    return lost


def cut_short(job: Job, precedents: Precedents) -> list[Finding]:
    """gloo does not log that a call failed. But one did if a rank left no dump and all others stop in mid-step."""
    lost = _lost(job)
    if not lost or not all(dump.from_start and precedents.cut_short(rank) for rank, dump in job.dumps.items()):
        return []
    return [finding_at(job, len(job) - 1, "cut_short", lost)]
