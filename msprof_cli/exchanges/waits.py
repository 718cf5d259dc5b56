"""Why a rank is not in an exchange, and from that, who waits for whom."""

from collections import defaultdict
from dataclasses import dataclass, field
from enum import StrEnum, auto
from functools import cache, cached_property

import numpy as np

from msprof_cli.arrays import Array
from msprof_cli.catalogue import Phrase, phrase, read_chapter
from msprof_cli.exchanges.findings import describe_call
from msprof_cli.exchanges.job import Job, first_rows, number_rows
from msprof_cli.exchanges.pairing import Exchanges
from msprof_cli.readers.msprobe.folders import MSPROBE
from msprof_cli.trace.calls import ANY_SOURCE, NONE, State

# A hang holds up every rank, and a list of where each one waits would bury the cause.
MOST_WAITS_TOLD = 6
# A call's counterpart is sought among this many, or a rank with many unmatched calls would cost their square.
_MOST_COUNTERPARTS = 16
_ANSWERING_OP = {"send": "recv", "recv": "send"}


class Absence(StrEnum):
    """Each is worded in the catalogue, under `unmatched`."""

    NO_DATA = auto()
    EMPTY = auto()
    UNRECORDED = auto()
    DONE = auto()
    NOT_JOINED = auto()


class Absences:
    def __init__(self, exchanges: Exchanges) -> None:
        self.exchanges, self.job = exchanges, exchanges.job
        dumped, rows = list(self.job.dumps), exchanges.first_row
        captured = self.job.by_group((np.isin(group.members, dumped).sum() for group in self.job.groups), 0)
        peers = self.job["peer"][rows]
        has_dump = np.where(peers >= 0, np.isin(peers, dumped), exchanges.size < captured[rows])
        self.lacks_captured: Array = exchanges.incomplete & has_dump
        """Exchanges that lack a rank of which there is a dump."""
        self.of = cache(self._sort_lacking)

    @cached_property
    def _first_sequence(self) -> dict[tuple[int, int], int]:
        """By rank and group."""
        job = self.job
        rows = np.flatnonzero(job["sequence"] >= 0)
        rows = rows[first_rows(number_rows(job["rank"][rows], job["group"][rows]))]
        return {(job["rank"][row], job["group"][row]): job["sequence"][row] for row in rows}

    @cached_property
    def _last_sequence(self) -> Array:
        """By group."""
        last = np.full(len(self.job.groups) + 1, NONE)
        np.maximum.at(last, self.job["group"], self.job["sequence"])
        return last

    def _sort_lacking(self, exchange: int) -> dict[Absence, list[int]]:
        """The ranks that an exchange lacks, by why."""
        rows = self.exchanges.rows(exchange)
        finished = bool((self.job["state"][rows] == State.FINISHED).any()) and not self.job["rooted"][rows[0]]
        ranks: dict[Absence, list[int]] = {}
        for rank in self.exchanges.lacking(exchange):
            ranks.setdefault(self._absence(rank, rows[0], finished=finished), []).append(rank)
        return ranks

    def not_joined(self, exchange: int) -> list[int]:
        return self.of(exchange).get(Absence.NOT_JOINED, [])

    def among(self, chosen: Array) -> list[int]:
        """The exchanges of the chosen rows that lack a rank of which there is a dump."""
        of_row = self.exchanges.of_row
        return list(np.unique(of_row[chosen & self.lacks_captured[of_row]]).tolist())

    def _absence(self, rank: int, row: int, *, finished: bool) -> Absence:
        job, dump = self.job, self.job.dumps.get(rank)
        if dump is None:
            return Absence.NO_DATA
        if job.family == MSPROBE:
            if job["step"][row] not in dump.records:
                return Absence.NO_DATA
            return Absence.NOT_JOINED if dump.records[job["step"][row]] else Absence.EMPTY
        if job.family.timed or finished:  # The call could not have finished without that rank.
            return Absence.UNRECORDED
        group, sequence = job["group"][row], job["sequence"][row]
        enqueued, completed = dump.progress.get(job.groups[group].name, (NONE, NONE))
        # Where the group also carries messages, the counters may be counting those.
        counts_collectives = sequence >= 0 and 0 <= enqueued <= self._last_sequence[group]
        if counts_collectives:
            return Absence.DONE if sequence <= completed else Absence.NOT_JOINED
        if dump.from_start:
            return Absence.NOT_JOINED
        first = self._first_sequence.get((rank, group))
        dropped = first is not None and 0 <= sequence < first
        if job["state"][row] == State.UNFINISHED:
            return Absence.DONE if dropped else Absence.NOT_JOINED
        return Absence.UNRECORDED if dropped or first is None else Absence.NOT_JOINED

    def reasons(self) -> list[str | None]:
        """For each exchange, why it is not whole."""
        exchanges, job = self.exchanges, self.job
        reasons: list[str | None] = [None] * len(exchanges.size)
        uncaptured: dict[tuple[int, int], str] = {}
        for exchange in np.flatnonzero(exchanges.incomplete | (exchanges.size == 1)).tolist():
            row = exchanges.first_row[exchange]
            if not exchanges.incomplete[exchange]:
                reasons[exchange] = read_chapter("exchanges")["unmatched"][self._why_alone(row)]
            elif self.lacks_captured[exchange]:
                reasons[exchange] = str(self.disagreement(row) or self._word_absences(exchange))
            else:  # The same for every exchange of the group, however many ranks it lacks.
                partners = job["group"][row], job["peer"][row]
                if partners not in uncaptured:
                    uncaptured[partners] = self._word_absences(exchange)
                reasons[exchange] = uncaptured[partners]
        return reasons

    def _word_absences(self, exchange: int) -> str:
        return "; ".join(str(phrase(f"unmatched.{why}", ranks=ranks)) for why, ranks in self.of(exchange).items())

    def _why_alone(self, row: int) -> str:
        if self.job["group"][row] < 0:
            return "unknown_group"
        if self.job["peer"][row] == ANY_SOURCE:
            return "no_sender"
        if self.exchanges.stream[row] == NONE:
            return "unknown_peer"
        return "alone" if self.job.group_of(row).stated else "only_user"

    @cached_property
    def _unanswered(self) -> dict[tuple[int, int, str | None], list[int]]:
        """Calls that have none of their partners, by rank, scope and op."""
        job, rows = self.job, defaultdict(list)
        if not job.family.timed and job.whole_logs:
            alone = (self.exchanges.incomplete & (self.exchanges.size == 1))[self.exchanges.of_row]
            for row in np.flatnonzero(alone).tolist():
                rows[job["rank"][row], job.scope[row], job.text("op", row)].append(row)
        return rows

    def counterpart(self, row: int) -> int | None:
        """The call that the partner of an unmatched call made instead, and that is unmatched too."""
        job, op = self.job, self.job.text("op", row) or ""
        lacking = self.exchanges.lacking(self.exchanges.of_row[row])
        if not lacking:
            return None
        rows = self._unanswered.get((lacking[0], job.scope[row], _ANSWERING_OP.get(op, op)), [])[:_MOST_COUNTERPARTS]
        rows = [other for other in rows if job["p2p"][row] or job["site"][other] == job["site"][row]]
        addressed_here = [other for other in rows if job["peer"][other] == job["rank"][row]]
        return next(iter(addressed_here or rows), None)

    def disagreement(self, row: int) -> Phrase | None:
        """How an unmatched call differs from its counterpart, if it has one."""
        job, other = self.job, self.counterpart(row)
        if other is None:
            return None
        rank, group = job.rank_of(other), job.group_of(other)
        if job["p2p"][row] and job["peer"][other] != job["rank"][row]:
            return phrase("unmatched.other_peer", rank=rank, peer=int(job["peer"][other]))
        if job["group"][other] != job["group"][row]:
            return phrase("unmatched.other_group", rank=rank, name=group.name, group=group.label)
        return phrase("unmatched.other_tag", rank=rank, tag=int(job["tag"][other]))


@dataclass
class Waits:
    """Ranks wait at exchanges and exchanges wait for ranks, so that the graph does not grow with the ranks' square."""

    exchanges: Exchanges
    rows: dict[int, list[int]] = field(default_factory=dict)
    """The calls at which each rank waits; the first is the one that it is stuck in."""
    awaited: dict[int, list[int]] = field(default_factory=dict)
    """The ranks that each exchange waits for."""
    stalled: dict[int, int] = field(default_factory=dict)
    """Ranks with an unfinished call that a partner has finished, and that call."""
    step: int | None = None
    """In msprobe dumps, the step in which the ranks wait."""

    def ends_and_cycles(self) -> tuple[list[int], list[list[int]]]:
        """The ranks that are waited for and wait for nobody; and the sets of ranks that wait only for each other."""
        from scipy.sparse import csr_matrix
        from scipy.sparse.csgraph import connected_components

        awaited = {rank for ranks in self.awaited.values() for rank in ranks}
        ranks = sorted(awaited | self.rows.keys())
        rank_node = {rank: node for node, rank in enumerate(ranks)}
        exchange_node = {exchange: node for node, exchange in enumerate(self.awaited, len(ranks))}
        edges = [(node, rank_node[rank]) for exchange, node in exchange_node.items() for rank in self.awaited[exchange]]
        for rank, rows in self.rows.items():
            if rank not in self.stalled:
                places = self.exchanges.of_row[rows]
                edges += [(rank_node[rank], exchange_node[exchange]) for exchange in places if self.awaited[exchange]]
        if not edges:
            return [], []
        sources, targets = np.array(edges).T
        count = len(ranks) + len(exchange_node)
        graph = csr_matrix((np.ones(len(edges)), (sources, targets)), shape=(count, count))
        _, parts = connected_components(graph, connection="strong")
        waits_outside = set(parts[sources[parts[sources] != parts[targets]]].tolist())
        waiting = set(sources.tolist())
        ends, cycles = [], defaultdict(list)
        for node, rank in enumerate(ranks):
            if node in waiting and parts[node] not in waits_outside:
                cycles[parts[node]].append(rank)
            elif node not in waiting and (rank in awaited or rank in self.stalled):
                ends.append(rank)
        return ends, list(cycles.values())

    def describe(self) -> list[Phrase]:
        """Where the held-up ranks are, in collectives first. All who wait to send, or to receive, are one crowd."""
        job, of_row = self.exchanges.job, self.exchanges.of_row
        crowds: dict[tuple[bool, int], list[int]] = defaultdict(list)
        for rank, rows in self.rows.items():
            row = rows[-1]
            if rank not in self.stalled and job["state"][row] != State.FINISHED:
                crowds[job["p2p"][row], job["op"][row] if job["p2p"][row] else of_row[row]].append(row)
        largest = sorted(crowds.values(), key=lambda rows: (job["p2p"][rows[0]], -len(rows)))
        phrases = []
        for rows in largest[:MOST_WAITS_TOLD]:
            ranks, places = job.ranks_of(rows), set(of_row[rows].tolist())
            awaited = {rank for exchange in places for rank in self.awaited[exchange]}
            if len(places) == 1:
                awaited -= set(ranks)
            call = describe_call(job, rows[0]) if len(places) == 1 else job.text("op", rows[0])
            case = "for_ranks" if awaited and not job["blind"][rows].any() else "in_call"
            phrases.append(phrase(f"held_up.{case}", ranks=ranks, awaited=sorted(awaited), call=call))
        if rest := [row for rows in largest[MOST_WAITS_TOLD:] for row in rows]:
            phrases.append(phrase("held_up.elsewhere", ranks=job.ranks_of(rest)))
        return phrases


def find_waits(absences: Absences) -> Waits:
    return _msprobe_waits(absences) if absences.job.family == MSPROBE else _recorder_waits(absences)


def _first_calls(job: Job, chosen: Array) -> dict[int, int]:
    """Each rank's first chosen call."""
    rows = np.flatnonzero(chosen)
    return {job.rank_of(row): int(row) for row in rows[first_rows(job["rank"][rows])]}


def _first_unjoined(absences: Absences, chosen: Array) -> dict[int, int]:
    """Each rank's first chosen call that a captured rank, for all that its dump shows, never joined."""
    unjoined = np.zeros(len(absences.exchanges.size), bool)
    for exchange in absences.among(chosen):
        unjoined[exchange] = bool(absences.of(exchange).keys() & {Absence.NOT_JOINED, Absence.EMPTY})
    return _first_calls(absences.job, chosen & unjoined[absences.exchanges.of_row])


def _possible_peers(job: Job, row: int) -> list[int]:
    return [rank for rank in job.group_of(row).members.tolist() if rank != job["rank"][row]]


def _not_there(absences: Absences, exchange: int, behind: list[int]) -> list[int]:
    """Ranks without a dump are waited for only if no other rank is, since they may well have joined."""
    lacking = absences.of(exchange)
    captured = lacking.get(Absence.EMPTY, []) + lacking.get(Absence.NOT_JOINED, []) + behind
    return captured or lacking.get(Absence.NO_DATA, [])


def _msprobe_waits(absences: Absences) -> Waits:
    """Only the first step with any trouble is looked at. After it the ranks are no longer in the same step."""
    job, exchanges = absences.job, absences.exchanges
    # An asynchronous call has no output if nothing waited for it, which alone is no fault.
    is_last = np.append(job["rank"][1:] != job["rank"][:-1], True)[: len(job)]
    stuck = job["unfinished"] & (job["blocking"] | (is_last & exchanges.incomplete[exchanges.of_row]))
    troubled = [*_first_calls(job, stuck).values(), *_first_unjoined(absences, np.ones(len(job), bool)).values()]
    if not troubled:
        return Waits(exchanges)
    waits = Waits(exchanges, step=int(job["step"][troubled].min()))
    in_step = job["step"] == waits.step
    for firsts in (_first_calls(job, stuck & in_step), _first_unjoined(absences, in_step)):
        for rank, row in firsts.items():
            waits.rows[rank] = sorted({*waits.rows.get(rank, ()), row})
    for rank, rows in waits.rows.items():
        for row in rows:
            exchange = exchanges.of_row[row]
            if exchange not in waits.awaited:
                waits.awaited[exchange] = _not_there(absences, exchange, [])
                if not waits.awaited[exchange] and job["peer"][row] == ANY_SOURCE and job["group"][row] >= 0:
                    waits.awaited[exchange] = _possible_peers(job, row)
            if not waits.awaited[exchange] and len(rows) == 1 and not job["unfinished"][exchanges.with_row(row)].all():
                waits.stalled[rank] = row
    for exchange, ranks in waits.awaited.items():
        if not ranks:  # Every member is there, so they wait for each other.
            waits.awaited[exchange] = job.ranks_of(exchanges.rows(exchange))
    return waits


def _recorder_waits(absences: Absences) -> Waits:
    """A rank waits at its oldest unfinished call, for the members that have not got as far as that call."""
    job, exchanges, unfinished = absences.job, absences.exchanges, absences.job["unfinished"]
    stuck_at = _first_unjoined(absences, job["state"] == State.UNKNOWN) | _first_calls(job, unfinished)
    waits = Waits(exchanges, {rank: [row] for rank, row in stuck_at.items()})
    is_stuck = np.zeros(len(job), bool)
    is_stuck[list(stuck_at.values())] = True
    for exchange in np.unique(exchanges.of_row[is_stuck]).tolist():
        rows = exchanges.rows(exchange)
        awaited = _not_there(absences, exchange, behind=job["rank"][rows[unfinished[rows] & ~is_stuck[rows]]].tolist())
        if job["blind"][rows[0]]:
            awaited = _possible_peers(job, rows[0])
        elif not awaited and len(rows) > 1 and unfinished[rows].all():
            awaited = job.ranks_of(rows)
        waits.awaited[exchange] = awaited

    # A rooted call or a message can be over for one side long before the other.
    pending = unfinished & ~job["rooted"] & ~job["p2p"]
    done = exchanges.reduce(np.logical_or, job["state"] == State.FINISHED).copy()
    for exchange in absences.among(pending):
        done[exchange] |= Absence.DONE in absences.of(exchange)
        # A rank with nothing unfinished has stopped, even if its peers are still held up before the call it lacks.
        idle = [rank for rank in absences.not_joined(exchange) if rank not in stuck_at]
        if 0 < len(idle) <= exchanges.size[exchange]:
            waits.awaited.setdefault(exchange, idle)
    waits.stalled = _first_calls(job, pending & done[exchanges.of_row])
    return waits
