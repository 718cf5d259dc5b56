"""Who waits for whom."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from msprof_cli.exchanges.absences import Absence, Absences
from msprof_cli.exchanges.job import Array, Job, first_rows
from msprof_cli.exchanges.pairing import Exchanges
from msprof_cli.exchanges.wording import call_text, ranks_text, sentence
from msprof_cli.readers.msprobe.folders import MSPROBE
from msprof_cli.trace.calls import ANY_SOURCE, State

MOST_WAITS_TOLD = 6


@dataclass
class Waits:
    """Ranks wait at exchanges and exchanges wait for ranks, so that the graph does not grow with the ranks' square."""

    rows: dict[int, list[int]] = field(default_factory=dict)
    """The calls at which each rank waits; the first is the one that it is stuck in."""
    awaited: dict[int, list[int]] = field(default_factory=dict)
    """By exchange."""
    stalled: dict[int, int] = field(default_factory=dict)
    """Ranks with an unfinished call that a partner has finished, and that call."""
    step: int | None = None


def find_waits(absences: Absences) -> Waits:
    return _in_msprobe(absences) if absences.job.family == MSPROBE else _in_flight_recorder(absences)


def _firsts(ranks: Array, chosen: Array) -> dict[int, int]:
    rows = np.flatnonzero(chosen)
    return {int(ranks[row]): int(row) for row in rows[first_rows(ranks[rows])]}


def _lacking_firsts(absences: Absences, chosen: Array) -> dict[int, int]:
    """Each rank's first chosen call that a captured rank, for all that its dump shows, never joined."""
    exchanges = absences.exchanges
    blamed = np.zeros(len(exchanges.size), bool)
    for exchange in absences.among(chosen):
        blamed[exchange] = bool(absences.of(exchange).keys() & {Absence.NOT_JOINED, Absence.EMPTY})
    return _firsts(absences.job["rank"], chosen & blamed[exchanges.of_row])


def _in_msprobe(absences: Absences) -> Waits:
    """Only the first step with any trouble is looked at. After it the ranks are no longer in the same step."""
    job, exchanges = absences.job, absences.exchanges
    unfinished = job["unfinished"]
    # An asynchronous call has no output if nothing waited for it, which alone is no fault.
    last = np.append(job["rank"][1:] != job["rank"][:-1], True)[: len(job)]
    stuck = unfinished & (job["blocking"] | (last & exchanges.incomplete[exchanges.of_row]))
    troubled = [*_firsts(job["rank"], stuck).values(), *_lacking_firsts(absences, np.ones(len(job), bool)).values()]
    if not troubled:
        return Waits()
    waits = Waits(step=int(job["step"][troubled].min()))
    in_step = job["step"] == waits.step
    for firsts in (_firsts(job["rank"], stuck & in_step), _lacking_firsts(absences, in_step)):
        for rank, row in firsts.items():
            waits.rows[rank] = sorted({*waits.rows.get(rank, ()), row})
    for rank, rows in waits.rows.items():
        for row in rows:
            exchange, together = exchanges.of_row[row], exchanges.with_row(row)
            if exchange not in waits.awaited:
                waits.awaited[exchange] = _not_there(absences, exchange, []) or _any_sender(absences, row)
            if not waits.awaited[exchange] and len(rows) == 1 and not unfinished[together].all():
                waits.stalled[rank] = row
    for exchange, ranks in waits.awaited.items():
        ranks += [] if ranks else job["rank"][exchanges.rows(exchange)].tolist()
    return waits


def _any_sender(absences: Absences, row: int) -> list[int]:
    job = absences.job
    return _possible_peers(job, row) if job["peer"][row] == ANY_SOURCE and job["group"][row] >= 0 else []


def _possible_peers(job: Job, row: int) -> list[int]:
    return [rank for rank in job.group_of(row).members.tolist() if rank != job["rank"][row]]


def _not_there(absences: Absences, exchange: int, behind: list[int]) -> list[int]:
    """Ranks without a dump are waited for only if no other rank is, since they may well have joined."""
    why = absences.of(exchange)
    return [*why.get(Absence.EMPTY, ()), *why.get(Absence.NOT_JOINED, ()), *behind] or [*why.get(Absence.NO_DATA, ())]


def _in_flight_recorder(absences: Absences) -> Waits:
    """A rank waits at its oldest unfinished call, for the members that have not got as far as that call."""
    job, exchanges = absences.job, absences.exchanges
    unfinished = job["unfinished"]
    heads = _lacking_firsts(absences, job["state"] == State.UNKNOWN) | _firsts(job["rank"], unfinished)
    waits = Waits({rank: [row] for rank, row in heads.items()})
    is_head = np.zeros(len(job), bool)
    is_head[list(heads.values())] = True
    for exchange in np.unique(exchanges.of_row[is_head]).tolist():
        rows = exchanges.rows(exchange)
        behind = job["rank"][rows[unfinished[rows] & ~is_head[rows]]].tolist()
        everyone = job["rank"][rows].tolist() if unfinished[rows].all() and len(rows) > 1 else []
        waits.awaited[exchange] = _not_there(absences, exchange, behind) or everyone
        if job["blind"][rows[0]]:
            waits.awaited[exchange] = _possible_peers(job, rows[0])

    # A rooted call or a message can be over for one side long before the other.
    joint = unfinished & ~job["rooted"] & ~job["p2p"]
    done = exchanges.reduce(np.logical_or, job["state"] == State.FINISHED).copy()
    for exchange in absences.among(joint):
        done[exchange] |= Absence.DONE in absences.of(exchange)
        # A rank with nothing unfinished has stopped, even if its peers are still held up before the call it lacks.
        idle = [rank for rank in absences.not_joined(exchange) if rank not in heads]
        if 0 < len(idle) <= exchanges.size[exchange]:
            waits.awaited.setdefault(exchange, idle)
    waits.stalled = _firsts(job["rank"], joint & done[exchanges.of_row])
    return waits


def ends_of_chains(waits: Waits, of_row: Array) -> tuple[list[int], list[list[int]]]:
    """The ranks that are waited for and wait for nobody; and the sets of ranks that wait only for each other."""
    from scipy.sparse import csr_matrix
    from scipy.sparse.csgraph import connected_components

    awaited = {rank for ranks in waits.awaited.values() for rank in ranks}
    ranks = sorted(awaited | waits.rows.keys())
    rank_node = {rank: n for n, rank in enumerate(ranks)}
    exchange_node = {exchange: n for n, exchange in enumerate(waits.awaited, len(ranks))}
    edges = [(exchange_node[exchange], rank_node[rank]) for exchange, those in waits.awaited.items() for rank in those]
    for rank, rows in waits.rows.items():
        if rank not in waits.stalled:
            edges += [(rank_node[rank], exchange_node[node]) for node in of_row[rows] if waits.awaited[node]]
    if not edges:
        return [], []
    sources, targets = np.array(edges).T
    count = len(ranks) + len(exchange_node)
    graph = csr_matrix((np.ones(len(edges)), (sources, targets)), shape=(count, count))
    _, parts = connected_components(graph, connection="strong")
    leads_on = set(parts[sources[parts[sources] != parts[targets]]].tolist())
    waiting = set(sources.tolist())
    cycles: dict[int, list[int]] = defaultdict(list)
    for node, rank in enumerate(ranks):
        if node in waiting and parts[node] not in leads_on:
            cycles[parts[node]].append(rank)
    ends = [rank for rank in ranks if (rank in awaited or rank in waits.stalled) and rank_node[rank] not in waiting]
    return ends, list(cycles.values())


def chain_of_waits(waits: Waits, exchanges: Exchanges) -> list[str]:
    """Where the held-up ranks are, in collectives first. All who wait to send, or to receive, are one crowd."""
    job, told = exchanges.job, []
    crowds: dict[tuple[bool, int], list[int]] = defaultdict(list)
    for rank, (*_, row) in waits.rows.items():
        if rank not in waits.stalled and job["state"][row] != State.FINISHED:
            crowds[job["p2p"][row], job["op"][row] if job["p2p"][row] else exchanges.of_row[row]].append(row)
    largest = sorted(crowds.values(), key=lambda rows: (job["p2p"][rows[0]], -len(rows)))
    for rows in largest[:MOST_WAITS_TOLD]:
        waiting, places = set(job["rank"][rows].tolist()), set(exchanges.of_row[rows].tolist())
        awaited = {rank for place in places for rank in waits.awaited[place]} - (waiting if len(places) == 1 else set())
        whom = f" for {ranks_text(awaited)}" if awaited and not job["blind"][rows].any() else ""
        where = call_text(job, rows[0]) if len(places) == 1 else job.text("op", rows[0])
        told.append(sentence(f"{ranks_text(waiting)} {'waits' if len(waiting) == 1 else 'wait'}{whom} in {where}."))
    if rest := [row for rows in largest[MOST_WAITS_TOLD:] for row in rows]:
        told.append(f"Held up in other calls: {ranks_text(job['rank'][rest])}.")
    return told
