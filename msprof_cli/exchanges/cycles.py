"""Ranks that wait for each other: which of them strayed from the program, or fell behind."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from msprof_cli.exchanges.absences import Absences
from msprof_cli.exchanges.blind_spots import has_unknown_partners
from msprof_cli.exchanges.disagreements import other_group
from msprof_cli.exchanges.findings import MOST_CANDIDATES, finding_at
from msprof_cli.exchanges.precedent import Precedents
from msprof_cli.exchanges.recorders import is_hccl
from msprof_cli.exchanges.waits import Waits
from msprof_cli.exchanges.wording import call_text, ranks_text
from msprof_cli.findings import Finding
from msprof_cli.readers.flight.dump import FLIGHT_RECORDER


class Cycles:
    def __init__(self, absences: Absences, precedents: Precedents, waits: Waits, waited_at: dict[int, int]) -> None:
        self.absences, self.precedents, self.waits, self.waited_at = absences, precedents, waits, waited_at
        self.exchanges, self.job = absences.exchanges, absences.job

    def strayed(self, rows: Sequence[int], case: str, /, **words: object) -> Finding:
        """Ranks that made a call which nobody expected. Where the group explains it, that is told instead."""
        ranks = sorted(set(self.job["rank"][list(rows)].tolist()))
        if elsewhere := other_group(self.exchanges, rows[0]):
            case, words = "other_group", {"wrong": ranks_text(ranks), "elsewhere": elsewhere}
        finding = finding_at(self.job, rows[0], case, ranks, certain=True, **words)
        return replace(finding, rows=[rows[0], *self.exchanges.first_row[list(self.waits.awaited)].tolist()])

    def finding(self, ranks: list[int]) -> Finding:
        job, heads = self.job, [self.waits.rows[rank][0] for rank in ranks]
        places = np.unique(self.exchanges.of_row[heads])
        all_inside = len(places) == 1 and not self.exchanges.incomplete[places[0]]
        if not all_inside and (unknown := [row for row in heads if has_unknown_partners(job, row)]):
            return finding_at(job, unknown[0], "all_waiting", ranks, certain=False)
        if not all_inside and job.whole_logs and (odd := self._odd_ones(heads)):
            return self._detour(odd)
        if lagging := self.lagging(ranks):
            return lagging
        if all_inside:
            is_one_op = len({job["op"][row] for row in heads}) == 1
            return finding_at(job, heads[0], "all_inside" if is_one_op else "all_waiting", ranks, certain=False)
        why = self.absences.disagreement(heads[0])
        finding = finding_at(job, heads[0], "cycle", ranks, certain=False, why=f", and {why}" if why else "")
        return replace(finding, rows=heads)

    def _odd_ones(self, heads: list[int]) -> list[int] | None:
        """By precedent, else the one rank that is somewhere else while all the others wait together for it."""
        nodes = self.exchanges.of_row[heads].tolist()
        one_each = list(dict(zip(nodes, heads, strict=True)).values())[:MOST_CANDIDATES]
        crowds = Counter(nodes)
        lone = [row for row in one_each if self.exchanges.size[self.exchanges.of_row[row]] == 1]
        if len(crowds) == 2 and len(lone) == 1 and len(heads) > 2:
            return lone
        odd = self.precedents.strays(heads if len(heads) <= MOST_CANDIDATES else one_each)
        if odd and (len(odd) == 1 or len(heads) > 2 * len(odd)):
            return odd
        # Last, a call with no precedent at all, whose line other ranks are waiting in on another group.
        unheard_of = [row for row, score in zip(lone, self.precedents.scores(lone)[-1], strict=True) if not score]
        odd = [row for row in unheard_of if other_group(self.exchanges, row)]
        return odd if len(odd) == 1 else None

    def _detour(self, rows: Sequence[int]) -> Finding:
        job, rank = self.job, int(self.job["rank"][rows[0]])
        due = self.waited_at[rank]
        if self.absences.counterpart(due) == rows[0] and job["p2p"][due]:
            case = "answered_other_peer" if job["group"][due] == job["group"][rows[0]] else "answered_on_other_group"
            return self.strayed(rows, case, due=call_text(job, due), caller=job["rank"][due])
        waiting = ranks_text(job["rank"][self.exchanges.with_row(due)])
        return self.strayed(rows, "went_elsewhere", due=call_text(job, due), waiting=waiting)

    def lagging(self, ranks: Iterable[int]) -> Finding | None:
        """Those of the ranks that never enqueued a collective that a peer has."""
        job = self.job
        if job.family != FLIGHT_RECORDER:
            return None
        wanted, missed = set(ranks), dict[int, int]()
        for exchange in self.absences.among(job["unfinished"] & ~job["p2p"]):
            row = self.exchanges.first_row[exchange]
            lacking = wanted.intersection(self.absences.not_joined(exchange))
            alike = [rank for rank in lacking if self._stuck_alike(rank, job["rank"][row])]
            if len(alike) <= self.exchanges.size[exchange]:  # Otherwise it is the few that ran ahead.
                missed = dict.fromkeys(alike, row) | missed
        return finding_at(job, missed[min(missed)], "stopped_issuing", sorted(missed)) if missed else None

    def _stuck_alike(self, rank: int, other: int) -> bool:
        """Hosts that are held up by the same thing run ahead of it equally far."""
        ours, theirs = self.waits.rows[rank][0], self.waits.rows[other][0]
        if self.job["p2p"][ours] and is_hccl(self.job):  # Its name does not tell one stage's message from another's.
            return False
        if self.job["group"][ours] != self.job["group"][theirs] and rank in self.job.group_of(theirs).members:
            return False  # Two groups of one rank whose counts happen to agree.
        return all(self.job[column][ours] == self.job[column][theirs] for column in ("name", "sequence"))
