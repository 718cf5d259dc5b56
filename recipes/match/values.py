"""Faults in what was sent: a payload that changed on the way, NaN or Inf, and parting from a baseline run."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from msprof_cli.findings import Finding
from msprof_cli.trace.calls import NONE, STATISTICS, Dump, Onset

from .findings import MOST_CANDIDATES, UNDECIDED, located
from .job import Array, Job, first_rows
from .pairing import EXACT, Exchanges
from .summaries import is_flawed, same_summaries, summaries
from .wording import call_text, innermost, place_text, ranks_text, sentence

_MOST_HOPS = 8


def changed_payloads(exchanges: Exchanges, disputed: Array) -> list[Finding]:
    job, nodes = exchanges.job, exchanges.of_row
    sound = ~disputed & (exchanges.reduce(np.maximum, exchanges.certainty) == EXACT)
    checked = sound[nodes] & ~np.isnan(job["received_max"])
    everything = np.arange(len(job))
    sends = job.is_op("send") | (job.is_op("broadcast") & (job["root"] == job["rank"]))
    sender = exchanges.reduce(np.maximum, np.where(sends, everything, NONE))[nodes]
    rows = np.flatnonzero(checked & (sender >= 0))
    changed = rows[~same_summaries(summaries(job, "sent", sender[rows]), summaries(job, "received", rows))]
    found = [_changed(exchanges, row, sender[row], changed) for row in _first_in_streams(exchanges, changed)]

    # Every member must be left with the same result.
    rows = np.flatnonzero(checked & job.is_op("all_reduce", "all_gather"))
    witness = exchanges.reduce(np.maximum, np.where(checked, everything, NONE))[nodes[rows]]
    unlike = rows[~same_summaries(summaries(job, "received", witness), summaries(job, "received", rows))]
    found += [_unlike(exchanges, row) for row in _first_in_streams(exchanges, unlike)]

    roots = np.flatnonzero(job.calls["pieces"].notna().to_numpy() & sound[nodes]).tolist()
    pieces = (finding for root in roots if (finding := _changed_piece(exchanges, root)))
    return found + [finding for finding, _ in zip(pieces, range(MOST_CANDIDATES), strict=False)]


def _first_in_streams(exchanges: Exchanges, rows: Array) -> list[int]:
    rows = rows[np.argsort(exchanges.of_row[rows], kind="stable")]
    firsts: list[int] = rows[np.sort(first_rows(exchanges.stream[rows]))][:MOST_CANDIDATES].tolist()
    return firsts


def _figures(summary: Array) -> str:
    return ", ".join(f"{name.title()} {number:.6g}" for name, number in zip(STATISTICS, summary, strict=True))


def _between(job: Job, sender: int, receiver: int, sent: Array, received: Array, *, certain: bool) -> Finding:
    ends = int(job["rank"][sender]), int(job["rank"][receiver])
    message = f"What rank {ends[1]} received in {call_text(job, receiver)} is not what rank {ends[0]} sent."
    ranks = [ends[1]] if certain else sorted(set(ends))
    finding = Finding("payload_mismatch", ranks, message, certain=certain, doubt=UNDECIDED)
    finding.evidence = [f"Sent: {_figures(sent)}.", f"Received: {_figures(received)}."]
    return located(finding, job, receiver)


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
    named = odd if certain else rows
    ranks = job["rank"][named].tolist()
    what = "got another result than the other members" if certain else "got different results"
    message = f"{ranks_text(ranks)} {what} from {call_text(job, row)}."
    return located(
        Finding("payload_mismatch", ranks, sentence(message), certain=certain, doubt=UNDECIDED), job, named[0]
    )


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


def _at_onset(job: Job, kind: str, ranks: list[int], onset: Onset, message: str) -> Finding:
    rows = [row for rank in ranks if (row := _next_row(job, rank, onset)) is not None]
    return Finding(
        kind, ranks, message, step=onset.step, call=onset.name, path=onset.module, site=innermost(onset.site), rows=rows
    )


def overflows(exchanges: Exchanges) -> list[Finding]:
    job, found = exchanges.job, []
    for ranks, onset in _onsets(job, lambda dump: dump.overflow):
        where = f"{ranks_text(ranks)} in {onset.name}{place_text(onset.module, onset.site)}"
        message = f"{onset.detail} began on {where}." if onset.own else f"{onset.detail} was first seen on {where}."
        finding = _at_onset(job, "overflow", ranks, onset, message)
        if not onset.own:
            finding.evidence.append("No recorded op on that rank made it.")
        finding.consequences = _spread(exchanges, set(ranks), onset)
        found.append(finding)
    return found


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
                carrier = carriers[0]
                hops.append(
                    f"It reached {ranks_text(new)} from rank {job['rank'][carrier]} by {call_text(job, carrier)}."
                )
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


def divergences(exchanges: Exchanges, tolerance: float) -> list[Finding]:
    job, found = exchanges.job, []
    beyond = job["precision_index"] > tolerance
    for ranks, onset in _onsets(job, lambda dump: dump.divergence):
        message = f"The run first parts from the baseline on {ranks_text(ranks)}, at the {onset.detail} of "
        finding = _at_onset(
            job, "divergence", ranks, onset, f"{message}{onset.name}{place_text(onset.module, onset.site)}."
        )
        rows = job.rows_of(ranks[0])
        for row in rows.start + np.flatnonzero(beyond[rows.start : rows.stop])[:1]:
            if job.text("name", row) != onset.name:
                finding.evidence.append(
                    f"The first call that shows it is {job.text('name', row)}: {call_text(job, row)}."
                )
        if others := set(job["rank"][beyond].tolist()) - set(ranks):
            finding.consequences.append(f"Later calls are beyond the tolerance on {ranks_text(others)} too.")
        found.append(finding)
    return found
