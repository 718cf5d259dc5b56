"""Faults in what was sent: a payload that changed on the way, NaN or Inf, and parting from a baseline run."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice

import numpy as np

from msprof_cli.arrays import Array
from msprof_cli.catalogue import Phrase, phrase
from msprof_cli.exchanges.findings import (
    MOST_CANDIDATES,
    describe_call,
    describe_place,
    finding_at,
    innermost,
    new_finding,
)
from msprof_cli.exchanges.job import Job, first_rows, same_summaries
from msprof_cli.exchanges.pairing import Exchanges
from msprof_cli.findings import Finding
from msprof_cli.trace.calls import NONE, STATISTICS, Onset

# The first hops show the way that NaN spread, and a job of many ranks has as many more.
_MOST_HOPS = 8


def find_changed_payloads(exchanges: Exchanges, disputed: Array) -> Iterator[Finding]:
    job, all_rows = exchanges.job, np.arange(len(exchanges.job))
    sound = (~disputed & exchanges.is_exact)[exchanges.of_row]
    checked = sound & ~np.isnan(job["received_max"])

    # What was received must be what was sent.
    sends = job.is_op("send") | (job.is_op("broadcast") & (job["root"] == job["rank"]))
    senders = exchanges.highest(np.where(sends, all_rows, NONE))
    rows = np.flatnonzero(checked & (senders >= 0))
    changed = rows[~same_summaries(job.summaries("sent", senders[rows]), job.summaries("received", rows))]
    for row in _first_in_streams(exchanges, changed):
        yield _blame_for_change(exchanges, row, senders[row], changed)

    # Every member must be left with the same result.
    rows = np.flatnonzero(checked & job.is_op("all_reduce", "all_gather"))
    witnesses = exchanges.highest(np.where(checked, all_rows, NONE))[rows]
    unlike = rows[~same_summaries(job.summaries("received", witnesses), job.summaries("received", rows))]
    for row in _first_in_streams(exchanges, unlike):
        yield _blame_for_result(exchanges, row)

    # The root of a scatter or gather must hold each member's piece.
    roots = np.flatnonzero(job.calls["pieces"].notna().to_numpy() & sound).tolist()
    findings = (_find_changed_piece(exchanges, root) for root in roots)
    yield from islice(filter(None, findings), MOST_CANDIDATES)


def _first_in_streams(exchanges: Exchanges, rows: Array) -> list[int]:
    rows = rows[np.argsort(exchanges.of_row[rows], kind="stable")]
    return list(rows[np.sort(first_rows(exchanges.stream[rows]))][:MOST_CANDIDATES].tolist())


def _payload_finding(job: Job, send: int, receive: int, sent: Array, received: Array, *, certain: bool) -> Finding:
    sender, receiver = job.rank_of(send), job.rank_of(receive)
    ranks = [receiver] if certain else sorted({sender, receiver})
    finding = finding_at(job, receive, "payload_mismatch", ranks, certain=certain, sender=sender, receiver=receiver)
    for side, summary in (("sent", sent), ("received", received)):
        statistics = dict(zip(STATISTICS, summary.tolist(), strict=True))
        finding.evidence.append(phrase(f"payload_mismatch.evidence.{side}", **statistics))
    return finding


def _blame_for_change(exchanges: Exchanges, receive: int, send: int, changed: Array) -> Finding:
    """The receiver is to blame if another member got the payload whole, and the sender if none of several did."""
    job = exchanges.job
    others = np.setdiff1d(exchanges.with_row(receive), [receive, send])
    sent, received = job.summaries("sent", [send])[0], job.summaries("received", [receive])[0]
    finding = _payload_finding(job, send, receive, sent, received, certain=len(others) > 0)
    if len(others) and np.isin(others, changed).all():
        finding.ranks = [job.rank_of(send)]
        finding.evidence.append(phrase("payload_mismatch.evidence.none_received"))
    return finding


def _blame_for_result(exchanges: Exchanges, row: int) -> Finding:
    """Those members are to blame whose result is not the median, if they are a minority."""
    job, rows = exchanges.job, exchanges.with_row(row)
    rows = rows[~np.isnan(job["received_max"][rows])]
    results = job.summaries("received", rows)
    usual = np.broadcast_to(np.sort(results, axis=0)[len(rows) // 2], results.shape)
    odd, call = rows[~same_summaries(usual, results)], describe_call(job, row)
    if 0 < len(odd) < len(rows) / 2:
        return finding_at(job, odd[0], "payload_mismatch.odd_result", job.ranks_of(odd), call=call)
    return finding_at(job, rows[0], "payload_mismatch.different_results", job.ranks_of(rows), certain=False, call=call)


def _find_changed_piece(exchanges: Exchanges, root: int) -> Finding | None:
    job, rows = exchanges.job, exchanges.with_row(root)
    pieces, members = np.reshape(job["pieces"][root], (-1, len(STATISTICS))), job.group_of(root).members
    if len(pieces) != len(members) or not np.isin(job["rank"][rows], members).all():
        return None
    order = np.argsort(members)
    at_root = pieces[order[np.searchsorted(members[order], job["rank"][rows])]]
    scatters = job.text("op", root) == "scatter"
    at_members = job.summaries("received" if scatters else "sent", rows)
    changed = np.flatnonzero(~same_summaries(at_root, at_members))
    if not len(changed):
        return None
    row, piece, held = rows[changed[0]], at_root[changed[0]], at_members[changed[0]]
    if scatters:
        return _payload_finding(job, root, row, piece, held, certain=row == root)
    return _payload_finding(job, row, root, held, piece, certain=row == root)


def _first_onsets(job: Job, by_rank: Mapping[int, Onset]) -> list[tuple[list[int], Onset]]:
    """The earliest step's onsets, with the ranks at each. Those that only arrived count if there are no others."""
    step = min((onset.step for onset in by_rank.values()), default=NONE)
    earliest = [rank for rank, onset in by_rank.items() if onset.step == step]
    made_there = [rank for rank in earliest if by_rank[rank].arose_here]
    not_received = [rank for rank in earliest if not _was_received(job, rank, by_rank[rank])]
    by_record = defaultdict(list)
    for rank in made_there or not_received or earliest:
        by_record[by_rank[rank].name].append(rank)
    return [(ranks, by_rank[ranks[0]]) for ranks in by_record.values()][:MOST_CANDIDATES]


def _next_row(job: Job, rank: int, onset: Onset) -> int | None:
    rows = job.rows_of(rank)
    return rows[onset.next_call] if onset.next_call < len(rows) else None


def _was_received(job: Job, rank: int, onset: Onset) -> bool:
    row = _next_row(job, rank, onset)
    return row is not None and job.text("name", row) == onset.name and bool(np.isfinite(job["sent_max"][row]))


def _finding_at_onset(job: Job, name: str, ranks: list[int], onset: Onset) -> Finding:
    next_rows = [_next_row(job, rank, onset) for rank in ranks]
    rows = [row for row in next_rows if row is not None]
    place = describe_place(onset.module, onset.site)
    finding = new_finding(name, ranks, detail=onset.detail, record=onset.name, place=place)
    return replace(finding, step=onset.step, call=onset.name, path=onset.module, site=innermost(onset.site), rows=rows)


def find_overflows(exchanges: Exchanges) -> Iterator[Finding]:
    job = exchanges.job
    for ranks, onset in _first_onsets(job, {rank: dump.overflow for rank, dump in job.dumps.items() if dump.overflow}):
        finding = _finding_at_onset(job, "overflow" if onset.arose_here else "overflow.first_seen", ranks, onset)
        if not onset.arose_here:
            finding.evidence.append(phrase("overflow.evidence.not_made_here"))
        finding.consequences = _trace_spread(exchanges, set(ranks), onset.step)
        yield finding


def _trace_spread(exchanges: Exchanges, infected: set[int], first_step: int) -> list[Phrase]:
    """The exchanges by which NaN or Inf reached each further rank."""
    job, hops = exchanges.job, []
    sends, receives = job.is_flawed("sent"), job.is_flawed("received")
    flawed = np.unique(exchanges.of_row[sends & (job["step"] >= first_step)]).tolist()
    # Exchanges are numbered by position, which along a pipeline need not be the order in time. So go round again.
    for _ in range(_MOST_HOPS):
        count_before = len(infected)
        for exchange in flawed:
            rows = exchanges.rows(exchange)
            carriers = [row for row in rows[sends[rows]].tolist() if job["rank"][row] in infected]
            reached = set(job["rank"][rows[receives[rows] & ~sends[rows]]].tolist()) - infected
            if carriers and reached:
                infected |= reached
                source, call = job.rank_of(carriers[0]), describe_call(job, carriers[0])
                hops.append(phrase("overflow.consequences.reached", ranks=sorted(reached), source=source, call=call))
            if len(infected) >= len(job.dumps):
                break
        if len(infected) in (count_before, len(job.dumps)):
            break
    if len(hops) > _MOST_HOPS:
        hops[_MOST_HOPS:] = [phrase("overflow.consequences.in_all", count=len(infected))]
    return hops


def index_unseen_receives(exchanges: Exchanges) -> None:
    """msprobe often misses what a non-blocking receive got. That is what was sent, so it takes the sender's index."""
    job = exchanges.job
    sent = np.where(job.is_op("send"), job["precision_index"], np.nan)
    unseen = job.is_op("recv") & np.isnan(job["precision_index"])
    job["precision_index"] = np.where(unseen, exchanges.reduce(np.fmax, sent)[exchanges.of_row], job["precision_index"])


def find_divergences(job: Job, tolerance: float) -> Iterator[Finding]:
    beyond = job["precision_index"] > tolerance
    onsets = {rank: dump.divergence for rank, dump in job.dumps.items() if dump.divergence}
    for ranks, onset in _first_onsets(job, onsets):
        finding = _finding_at_onset(job, "divergence", ranks, onset)
        rows = np.flatnonzero(beyond & (job["rank"] == ranks[0]))
        if len(rows) and job.text("name", rows[0]) != onset.name:
            name, call = job.text("name", rows[0]), describe_call(job, rows[0])
            finding.evidence.append(phrase("divergence.evidence.first_call", name=name, call=call))
        if others := set(job.ranks_of(beyond)) - set(ranks):
            finding.consequences.append(phrase("divergence.consequences.other_ranks", ranks=sorted(others)))
        yield finding
