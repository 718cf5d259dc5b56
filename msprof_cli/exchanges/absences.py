"""Why a rank is not in an exchange."""

from enum import Enum
from functools import cache, cached_property

import numpy as np

from msprof_cli.exchanges.job import Array, first_rows, number_rows
from msprof_cli.exchanges.pairing import Exchanges
from msprof_cli.exchanges.wording import ranks_text
from msprof_cli.readers.msprobe.folders import MSPROBE
from msprof_cli.trace.calls import ANY_SOURCE, NONE, RECEIVE, SEND, State, opposite


class Absence(Enum):
    NO_DATA = "no data for {ranks}"
    EMPTY = "the dump of {ranks} is empty in this step"
    UNRECORDED = "outside what was recorded of {ranks}"
    DONE = "{ranks} had finished it, and no longer listed it"
    NOT_JOINED = "{ranks} made no such call"


class Absences:
    def __init__(self, exchanges: Exchanges) -> None:
        self.exchanges, self.job = exchanges, exchanges.job
        dumped = list(self.job.dumps)
        captured = self.job.by_group((np.isin(group.members, dumped).sum() for group in self.job.groups), 0)
        rows = exchanges.first_row
        peers = self.job["peer"][rows]
        has_dump = np.where(peers >= 0, np.isin(peers, dumped), exchanges.size < captured[rows])
        self.lacks_captured: Array = exchanges.incomplete & has_dump
        """Exchanges that lack a rank of which there is a dump."""
        self.of = cache(self._of)

    @cached_property
    def _first_sequence(self) -> dict[tuple[int, int], int]:
        job = self.job
        rows = np.flatnonzero(job["sequence"] >= 0)
        rows = rows[first_rows(number_rows(job["rank"][rows], job["group"][rows]))]
        return {(job["rank"][row], job["group"][row]): job["sequence"][row] for row in rows}

    @cached_property
    def _last_sequence(self) -> Array:
        last = np.full(len(self.job.groups) + 1, NONE)
        np.maximum.at(last, self.job["group"], self.job["sequence"])
        return last

    def _of(self, exchange: int) -> dict[Absence, list[int]]:
        found: dict[Absence, list[int]] = {}
        rows = self.exchanges.rows(exchange)
        finished = bool((self.job["state"][rows] == State.FINISHED).any()) and not self.job["rooted"][rows[0]]
        for rank in self.exchanges.lacking(exchange):
            found.setdefault(self._absence(rank, rows[0], finished=finished), []).append(rank)
        return found

    def not_joined(self, exchange: int) -> list[int]:
        return self.of(exchange).get(Absence.NOT_JOINED, [])

    def among(self, chosen: Array) -> list[int]:
        """The exchanges of the chosen rows that lack a rank of which there is a dump."""
        nodes = self.exchanges.of_row
        return list(np.unique(nodes[chosen & self.lacks_captured[nodes]]).tolist())

    def _absence(self, rank: int, row: int, *, finished: bool) -> Absence:
        job, dump = self.job, self.job.dumps.get(rank)
        if dump is None:
            return Absence.NO_DATA
        if job.family.timed:
            return Absence.UNRECORDED
        if job.family == MSPROBE:
            records = dump.records.get(job["step"][row])
            return Absence.NO_DATA if records is None else Absence.NOT_JOINED if records else Absence.EMPTY
        group, sequence = job["group"][row], job["sequence"][row]
        enqueued, completed = dump.progress.get(job.groups[group].name, (NONE, NONE))
        # Where the group also carries messages, the counters may be counting those.
        counts_collectives = sequence >= 0 and 0 <= enqueued <= self._last_sequence[group]
        if finished:  # It could not have finished without that rank.
            return Absence.UNRECORDED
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
        without_data: dict[tuple[int, int], str] = {}
        for exchange in np.flatnonzero(exchanges.incomplete | (exchanges.size == 1)).tolist():
            row = exchanges.first_row[exchange]
            if not exchanges.incomplete[exchange]:
                reasons[exchange] = self._lone(row)
            elif self.lacks_captured[exchange]:
                reasons[exchange] = self.disagreement(row) or self._text(exchange)
            else:  # The same for every exchange of the group, however many ranks it lacks.
                key = job["group"][row], job["peer"][row]
                reasons[exchange] = without_data.get(key) or without_data.setdefault(key, self._text(exchange))
        return reasons

    def _text(self, exchange: int) -> str:
        return "; ".join(why.value.format(ranks=ranks_text(ranks)) for why, ranks in self.of(exchange).items())

    def _lone(self, row: int) -> str:
        job = self.job
        if job["group"][row] < 0:
            return "its group is not known"
        if job["peer"][row] == ANY_SOURCE:
            return "no rank in the capture sent anything for it"
        if self.exchanges.stream[row] == NONE:
            return "its peer is not known"
        return "it is alone in its group" if job.group_of(row).stated else "no other rank in the capture uses its group"

    @cached_property
    def _unanswered(self) -> dict[tuple[int, int, str], list[int]]:
        """Calls that lack a captured partner, by rank, scope and what they do."""
        found: dict[tuple[int, int, str], list[int]] = {}
        if not self.job.family.timed and self.job.whole_logs:
            alone = (self.exchanges.incomplete & (self.exchanges.size == 1))[self.exchanges.of_row]
            for row in np.flatnonzero(alone).tolist():
                found.setdefault((self.job["rank"][row], self.job.scope[row], self._role(row)), []).append(row)
        return found

    def _role(self, row: int) -> str:
        op = self.job.text("op", row) or ""
        return {"send": SEND, "recv": RECEIVE}.get(op, op)

    def counterpart(self, row: int) -> int | None:
        """The call that the partner of an unmatched call made instead, and that is unmatched too."""
        job = self.job
        for rank in self.exchanges.lacking(self.exchanges.of_row[row])[:1]:
            rows = self._unanswered.get((rank, job.scope[row], opposite(self._role(row))), [])[:16]
            rows = [other for other in rows if job["p2p"][row] or job["site"][other] == job["site"][row]]
            if rows:
                return next((other for other in rows if job["peer"][other] == job["rank"][row]), rows[0])
        return None

    def disagreement(self, row: int) -> str | None:
        job, other = self.job, self.counterpart(row)
        if other is None:
            return None
        rank = job["rank"][other]
        if job["p2p"][row] and job["peer"][other] != job["rank"][row]:
            return f"the ranks disagree: rank {rank} names rank {job['peer'][other]}"
        if job["group"][other] != job["group"][row]:
            return f"the groups disagree: rank {rank} uses {job.group_of(other).name} {job.group_of(other).label}"
        return f"the tags disagree: rank {rank} uses {job['tag'][other]}"
