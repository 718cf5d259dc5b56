"""What a backend's Flight Recorder leaves out: what can be inferred even so, and what a finding cannot claim.

gloo logs no sends or receives, no members of a group, and no failure. HCCL logs no peers, and no items of a batch.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from msprof_cli.arrays import Array
from msprof_cli.catalogue import phrase
from msprof_cli.exchanges.findings import MOST_CANDIDATES, finding_at
from msprof_cli.exchanges.job import Job, first_rows, number_rows
from msprof_cli.exchanges.pairing import Exchanges
from msprof_cli.exchanges.precedent import Precedents
from msprof_cli.exchanges.waits import Waits
from msprof_cli.findings import Finding
from msprof_cli.readers.flight.entries import UNNAMED_API
from msprof_cli.trace.calls import NONE, State


def _is_misnumbered(job: Job, row: int) -> bool:
    """Whether HCCL's batches, which count as collectives, may have shifted this call's number."""
    unnumbered = job["sequence"][row] == NONE and not job["p2p"][row]
    return job.text("api", row) == UNNAMED_API or bool(unnumbered and job.is_hccl)


def has_unknown_partners(job: Job, row: int) -> bool:
    return bool(job["blind"][row]) or _is_misnumbered(job, row)


def add_hccl_doubts(job: Job, findings: list[Finding]) -> None:
    """A wait for an unknown peer is put down to a rank only if there is no other that it can be for."""
    one_suspect = len(findings) == 1 and len(findings[0].ranks) == 1 and findings[0].kind == "never_joined"
    for finding in findings:
        if _is_misnumbered(job, finding.rows[0]):
            finding.certain, finding.doubt = False, phrase("doubts.misnumbered")
        elif job["blind"][finding.rows[0]] and not one_suspect:
            finding.certain, finding.doubt = False, phrase("doubts.no_peers")


def find_hidden_cycles(waits: Waits, stopped: set[int]) -> list[list[int]]:
    """Ranks that seem to have stopped may be in a gloo message, and only held up by a cycle of the others."""
    job = waits.exchanges.job
    use_gloo = all(rank in job.dumps and job.dumps[rank].backend == "gloo" for rank in stopped)
    if not (stopped and job.whole_logs and use_gloo):
        return []
    awaited = {exchange: sorted(set(ranks) - stopped) for exchange, ranks in waits.awaited.items()}
    return replace(waits, awaited=awaited).ends_and_cycles()[1]


def find_stray_or_idle(waits: Waits, precedents: Precedents, idle: list[int]) -> Finding | None:
    """A rank that broke its habit may have left the idle ones waiting in a gloo message."""
    job, of_row = waits.exchanges.job, waits.exchanges.of_row
    stuck = [rows[0] for rows in waits.rows.values()]
    crowds = Counter(of_row[stuck].tolist())
    if not job.whole_logs or len(crowds) > MOST_CANDIDATES:
        return None
    lone = [row for row in stuck if crowds[of_row[row]] == 1 and row - 1 in job.rows_of(job.rank_of(row))]
    strays = [row for row in lone if precedents.is_usual(row - 1) and not precedents.is_usual(row)]
    if len(strays) != 1:
        return None
    stray = job.rank_of(strays[0])
    ranks = sorted({stray, *idle})
    finding = finding_at(job, strays[0], "hang.stray_or_idle", ranks, certain=False, stray=stray, idle=idle)
    evidence = phrase("hang.evidence.unlogged_message", stray=stray, idle=idle)
    return replace(finding, evidence=[evidence], doubt=phrase("doubts.which_side"))


def find_common_ends(exchanges: Exchanges, idle: Sequence[int]) -> Iterator[Array]:
    """The rows of each exchange that may have timed out, since it is the last call of all its members.

    A rooted call can be over for some members, so there it is enough that several got no further.
    """
    job = exchanges.job
    last_rows = {rank: rows[-1] for rank in job.dumps if (rows := job.rows_of(rank))}
    ends = {rank: exchanges.of_row[row] for rank, row in last_rows.items() if job["state"][row] == State.UNKNOWN}
    for exchange in sorted({ends[rank] for rank in idle if rank in ends}):
        members = exchanges.rows(exchange)
        ended = members[[ends.get(rank) == exchange for rank in job["rank"][members].tolist()]]
        together = len(ended) == len(members) or (job["rooted"][members[0]] and len(ended) > 1)
        if together and (len(ended) > 1 or is_untried(job, ended[0])):
            yield ended


def is_untried(job: Job, row: int) -> bool:
    """Whether this is a rank's last call, and the first on a group that may have members who never got so far."""
    is_last = row == job.rows_of(job.rank_of(row))[-1]
    return bool(is_last and job["sequence"][row] == 1 and not job.group_of(row).stated)


def _count_unseen(job: Job, *, untried_too: bool) -> dict[int, int]:
    """How many members each of gloo's groups lacks, going by the largest group that begins with the same call."""
    firsts = first_rows(number_rows(job["rank"], job["group"]))
    positions = firsts - np.searchsorted(job["rank"], job["rank"][firsts])
    # The member that came to the group latest in its log, since another may have skipped a call on the way.
    latest = {job["group"][firsts[n]]: (positions[n], firsts[n]) for n in np.argsort(positions, kind="stable")}
    by_first_call = defaultdict(list)
    for group, (position, row) in latest.items():
        if not job.groups[group].stated and (untried_too or not is_untried(job, row)):
            by_first_call[position, job["op"][row], job["site"][row]].append(group)
    sizes = np.array([len(group.members) for group in job.groups])
    lacking = {group: sizes[alike].max() - sizes[group] for alike in by_first_call.values() for group in alike}
    return {group: count for group, count in lacking.items() if count}


def _lost_ranks(job: Job) -> list[int]:
    """gloo's ranks without a dump. If none is known but groups are one member short, it is the rank after the last."""
    # Ranks whose files were not read lived to write one, and it would have told.
    if job.unreadable or job.left_out or any(dump.backend != "gloo" for dump in job.dumps.values()):
        return []
    if job.absent:
        return job.absent if len(job.absent) < len(job.dumps) else []
    return [job.world_size] if set(_count_unseen(job, untried_too=False).values()) == {1} else []


def find_needed_ranks(job: Job, idle: Sequence[int]) -> list[int]:
    """The lost ranks, if the ranks that seem to have stopped may be waiting for them in their last call."""
    lost = _lost_ranks(job)
    if not lost or not all(job.rows_of(rank) for rank in idle):
        return []
    short_groups = _count_unseen(job, untried_too=True)
    for rank in idle:
        last = job.rows_of(rank)[-1]
        group = job.group_of(last)
        if group.stated and not np.isin(lost, group.members).any() and len(group.members) < job.world_size:
            return []
        if not group.stated and short_groups and job["group"][last] not in short_groups and len(idle) == 1:
            return []
    return lost


def find_cut_short(job: Job, precedents: Precedents) -> list[Finding]:
    """gloo does not log that a call failed. But one did if a rank left no dump and all others stop in mid-step."""
    lost = _lost_ranks(job)
    if not (lost and job.whole_logs and all(precedents.is_cut_short(rank) for rank in job.dumps)):
        return []
    finding = finding_at(job, len(job) - 1, "missing_rank.cut_short", lost)
    return [replace(finding, evidence=[phrase("missing_rank.evidence.inferred")])]
