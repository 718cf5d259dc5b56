"""Faults in what was sent: a payload that changed on the way, NaN or Inf, and parting from a baseline run."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from msprof_cli.exchanges.findings import MOST_CANDIDATES, finding_at, finding_of
from msprof_cli.exchanges.job import Array, Job, first_rows
from msprof_cli.exchanges.pairing import EXACT, Exchanges
from msprof_cli.exchanges.summaries import is_flawed, same_summaries, summaries
from msprof_cli.exchanges.wording import call_text, innermost, place_text, ranks_text
from msprof_cli.findings import Finding
from msprof_cli.trace.calls import NONE, STATISTICS, Dump, Onset

_MOST_HOPS = 8


def changed_payloads(exchanges: Exchanges, disputed: Array) -> list[Finding]:
    job, nodes = exchanges.job, exchanges.of_row
    sound = ~disputed & (exchanges.reduce(np.maximum, exchanges.certainty) == EXACT)
    checked = sound[nodes] & ~np.isnan(job["received_max"])
    everything = np.arange(len(job))
    sends = job.is_op("send") | (job.is_op("broadcast") & (job["root"] == job["rank"]))
    sender = exchanges.highest(np.where(sends, everything, NONE))
    rows = np.flatnonzero(checked & (sender >= 0))
    changed = rows[~same_summaries(summaries(job, "sent", sender[rows]), summaries(job, "received", rows))]
    found = [_changed(exchanges, row, sender[row], changed) for row in _first_in_streams(exchanges, changed)]

    # Every member must be left with the same result.
    rows = np.flatnonzero(checked & job.is_op("all_reduce", "all_gather"))
    witness = exchanges.highest(np.where(checked, everything, NONE))[rows]
    unlike = rows[~same_summaries(summaries(job, "received", witness), summaries(job, "received", rows))]
    found += [_unlike(exchanges, row) for row in _first_in_streams(exchanges, unlike)]

    roots = np.flatnonzero(job.calls["pieces"].notna().to_numpy() & sound[nodes]).tolist()
    pieces = (finding for root in roots if (finding := _changed_piece(exchanges, root)))
    return found + list(islice(pieces, MOST_CANDIDATES))


def _first_in_streams(exchanges: Exchanges, rows: Array) -> list[int]:
    rows = rows[np.argsort(exchanges.of_row[rows], kind="stable")]
    firsts: list[int] = rows[np.sort(first_rows(exchanges.stream[rows]))][:MOST_CANDIDATES].tolist()
    return firsts


def _figures(summary: Array) -> str:
    return ", ".join(f"{name.title()} {number:.6g}" for name, number in zip(STATISTICS, summary, strict=True))


def _between(job: Job, sender: int, receiver: int, sent: Array, received: Array, *, certain: bool) -> Finding:
    source, target = job["rank"][[sender, receiver]].tolist()
    ranks = [target] if certain else sorted({source, target})
    words = {"sender": source, "receiver": target, "sent": _figures(sent), "received": _figures(received)}
    return finding_at(job, receiver, "changed_payload", ranks, certain=certain, **words)


def _changed(exchanges: Exchanges, row: int, sender: int, changed: Array) -> Finding:
    """The receiver is to blame if another member got the payload whole, and the sender if none of several did."""
    job = exchanges.job
    others = np.setdiff1d(exchanges.with_row(row), [row, sender])
    spoiled = np.isin(others, changed)
    sent, received = summaries(job, "sent", [sender])[0], summaries(job, "received", [row])[0]
    finding = _between(job, sender, row, sent, received, certain=len(others) > 0)
    if len(others) and spoiled.all():
        finding.ranks = [int(job["rank"][sender])]
        finding.evidence.append("No member received what was sent.")
    return finding


def _unlike(exchanges: Exchanges, row: int) -> Finding:
    job, rows = exchanges.job, exchanges.with_row(row)
    rows = rows[~np.isnan(job["received_max"][rows])]
    results = summaries(job, "received", rows)
    usual = np.broadcast_to(np.sort(results, axis=0)[len(rows) // 2], results.shape)
    odd = rows[~same_summaries(usual, results)]
    certain = 0 < 2 * len(odd) < len(rows)
    case, named = ("odd_result", odd) if certain else ("different_results", rows)
    return finding_at(job, named[0], case, job["rank"][named].tolist(), certain=certain, call=call_text(job, row))


def _changed_piece(exchanges: Exchanges, root: int) -> Finding | None:
    job, rows = exchanges.job, exchanges.with_row(root)
    pieces, members = np.reshape(job["pieces"][root], (-1, len(STATISTICS))), job.group_of(root).members
    if len(pieces) != len(members) or not np.isin(job["rank"][rows], members).all():
        return None
    order = np.argsort(members)
    pieces = pieces[order[np.searchsorted(members[order], job["rank"][rows])]]
    scatters = job.text("op", root) == "scatter"
    own = summaries(job, "received" if scatters else "sent", rows)
    for n in np.flatnonzero(~same_summaries(pieces, own)):
        ends = (root, rows[n], pieces[n], own[n]) if scatters else (rows[n], root, own[n], pieces[n])
        return _between(job, *ends, certain=rows[n] == root)
    return None


def _onsets(job: Job, of: Callable[[Dump], Onset | None]) -> list[tuple[list[int], Onset]]:
    """The earliest step's onsets, with the ranks at each. Those that only arrived count if there are no others."""
    onsets = {rank: onset for rank, dump in job.dumps.items() if (onset := of(dump))}
    step = min((onset.step for onset in onsets.values()), default=NONE)
    onsets = {rank: onset for rank, onset in onsets.items() if onset.step == step}
    own = {rank: onset for rank, onset in onsets.items() if onset.own}
    local = {rank: onset for rank, onset in onsets.items() if not _arrived(job, rank, onset)}
    places = defaultdict(list)
    for rank, onset in (own or local or onsets).items():
        places[onset.name].append(rank)
    return [(ranks, onsets[ranks[0]]) for ranks in places.values()][:MOST_CANDIDATES]


def _next_row(job: Job, rank: int, onset: Onset) -> int | None:
    rows = job.rows_of(rank)
    return rows[onset.next_call] if onset.next_call < len(rows) else None


def _arrived(job: Job, rank: int, onset: Onset) -> bool:
    row = _next_row(job, rank, onset)
    return row is not None and job.text("name", row) == onset.name and bool(np.isfinite(job["sent_max"][row]))


def _at_onset(job: Job, case: str, ranks: list[int], onset: Onset) -> Finding:
    rows = [row for rank in ranks if (row := _next_row(job, rank, onset)) is not None]
    finding = finding_of(case, ranks, detail=onset.detail, record=onset.name + place_text(onset.module, onset.site))
    return replace(finding, step=onset.step, call=onset.name, path=onset.module, site=innermost(onset.site), rows=rows)


def overflows(exchanges: Exchanges) -> Iterator[Finding]:
    job = exchanges.job
    for ranks, onset in _onsets(job, lambda dump: dump.overflow):
        finding = _at_onset(job, "overflow_began" if onset.own else "overflow_seen", ranks, onset)
        yield replace(finding, consequences=_spread(exchanges, set(ranks), onset))


def _spread(exchanges: Exchanges, infected: set[int], onset: Onset) -> list[str]:
    """The exchanges by which it reached each further rank."""
    job, hops = exchanges.job, list[str]()
    sends, receives = is_flawed(job, "sent"), is_flawed(job, "received")
    pending = np.unique(exchanges.of_row[sends & (job["step"] >= onset.step)]).tolist()
    # Exchanges are numbered by position, which along a pipeline need not be the order in time.
    for _ in range(_MOST_HOPS):
        before = len(infected)
        for exchange in pending:
            rows = exchanges.rows(exchange)
            carriers = [row for row in rows[sends[rows]].tolist() if job["rank"][row] in infected]
            new = set(job["rank"][rows[receives[rows] & ~sends[rows]]].tolist()) - infected
            if carriers and new:
                infected |= new
                source, call = job["rank"][carriers[0]], call_text(job, carriers[0])
                hops.append(f"It reached {ranks_text(new)} from rank {source} by {call}.")
            if len(infected) >= len(job.dumps):
                break
        if len(infected) in (before, len(job.dumps)):
            break
    return hops if len(hops) <= _MOST_HOPS else [*hops[:_MOST_HOPS], f"In all it reached {len(infected)} ranks."]


def index_unseen_receives(exchanges: Exchanges) -> None:
    """msprobe often misses what a non-blocking receive got. That is what was sent, so it takes the sender's index."""
    job = exchanges.job
    sent = np.where(job.is_op("send"), job["precision_index"], np.nan)
    unseen = job.is_op("recv") & np.isnan(job["precision_index"])
    job["precision_index"] = np.where(unseen, exchanges.reduce(np.fmax, sent)[exchanges.of_row], job["precision_index"])


def divergences(job: Job, tolerance: float) -> Iterator[Finding]:
    beyond = job["precision_index"] > tolerance
    for ranks, onset in _onsets(job, lambda dump: dump.divergence):
        finding = _at_onset(job, "divergence", ranks, onset)
        shown = np.flatnonzero(beyond & (job["rank"] == ranks[0]))
        if len(shown) and (name := job.text("name", shown[0])) != onset.name:
            finding.evidence.append(f"The first call that shows it is {name}: {call_text(job, shown[0])}.")
        if others := set(job["rank"][beyond].tolist()) - set(ranks):
            finding.consequences.append(f"Later calls are beyond the tolerance on {ranks_text(others)} too.")
        yield finding
