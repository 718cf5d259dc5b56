"""Calls that were never answered: who is at the end of the chain of waits, and what that rank did instead."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from msprof_cli.exchanges.absences import Absences
from msprof_cli.exchanges.blind_spots import doubted_for_hccl, has_unknown_partners, stray_or_idle
from msprof_cli.exchanges.cycles import Cycles
from msprof_cli.exchanges.findings import MOST_CANDIDATES, NOTES, finding_at
from msprof_cli.exchanges.job import Array
from msprof_cli.exchanges.lost_ranks import cut_short, died_quietly, is_untried, unseen_ranks
from msprof_cli.exchanges.precedent import Precedents
from msprof_cli.exchanges.recorders import is_hccl
from msprof_cli.exchanges.waits import MOST_WAITS_TOLD, chain_of_waits, ends_of_chains, find_waits
from msprof_cli.exchanges.wording import call_text, ranks_text
from msprof_cli.findings import Finding
from msprof_cli.readers.msprobe.folders import MSPROBE
from msprof_cli.trace.calls import State


class Hangs:
    def __init__(self, absences: Absences, precedents: Precedents) -> None:
        self.absences, self.precedents = absences, precedents
        self.exchanges, self.job = absences.exchanges, absences.job
        self._seemingly_idle: list[int] = []
        """Ranks that wait for nobody as far as gloo's log shows, which lacks sends and receives."""
        self.waits = find_waits(absences)
        self.waited_at: dict[int, int] = {}
        """For each rank that is waited for, the call that shows it best: one that hangs, with the most ranks in it."""
        for exchange in sorted(self.waits.awaited, key=self._weight):
            self.waited_at |= dict.fromkeys(self.waits.awaited[exchange], int(self.exchanges.first_row[exchange]))
        self.cycles = Cycles(absences, precedents, self.waits, self.waited_at)

    def _weight(self, exchange: int) -> tuple[bool, bool, int, int]:
        rows = self.exchanges.rows(exchange)
        hangs, names_them = bool((self.job["state"][rows] != State.FINISHED).any()), not self.job["blind"][rows[0]]
        return hangs, names_them, 0 if self.job.whole_logs else len(rows), -exchange

    def findings(self) -> list[Finding]:
        if not self.waits.rows:
            return died_quietly(self.job) or cut_short(self.job, self.precedents)
        ends, cycles = ends_of_chains(self.waits, self.exchanges.of_row)
        if hidden := self._cycles_behind(ends):
            ends, cycles = [], hidden
        found = self._ends(ends) + [self.cycles.finding(ranks) for ranks in cycles[:MOST_CANDIDATES]]
        if not found and self.job.family == MSPROBE:
            found = self._ends(list(self.waits.stalled))
        named = {rank for finding in found if finding.certain for rank in finding.ranks}
        # A second culprit can be waiting for the first, and so not be at the end of any chain.
        if (lagging := self.cycles.lagging(self.waits.rows.keys() - named)) and len(lagging.ranks) <= max(
            len(named), 2
        ):
            found.append(lagging)
            named.update(lagging.ranks)
        held_up = self._held_up_by(named)
        found = [finding for finding in found if finding.certain or not held_up & {*finding.ranks}]
        found = _merged(doubted_for_hccl(self.job, found))
        for finding in found:
            finding.certain &= not (finding.kind == "never_joined" and finding.ranks == self._seemingly_idle)
        for finding in found[:1]:
            finding.consequences += chain_of_waits(self.waits, self.exchanges)
        return found

    def _cycles_behind(self, ends: Sequence[int]) -> list[list[int]]:
        """gloo logs no messages, so ranks that seem to have stopped may only be held up by a cycle of the others."""
        dumps = self.job.dumps
        if not (ends and self.job.whole_logs and all(rank in dumps and dumps[rank].backend == "gloo" for rank in ends)):
            return []
        stopped = set(ends)
        awaited = {exchange: sorted({*ranks} - stopped) for exchange, ranks in self.waits.awaited.items()}
        return ends_of_chains(replace(self.waits, awaited=awaited), self.exchanges.of_row)[1]

    def _ends(self, ranks: Sequence[int]) -> list[Finding]:
        kinds: dict[str, list[int]] = defaultdict(list)
        for rank in ranks:
            kinds[self._state(rank)].append(rank)
        job, found = self.job, []
        if kinds["idle"] and not kinds["absent"] and (unseen := unseen_ranks(job, kinds["idle"])):
            row = job.rows_of(kinds["idle"][0])[-1]
            return [finding_at(job, row, "needed_without_dump", unseen, idle=ranks_text(kinds["idle"]))]
        if dead := kinds["dead"]:
            found.append(finding_at(job, self.waited_at[dead[0]], "died", dead, due=self._due(dead)))
        if stalled := kinds["stalled"]:
            row, *others = (self.waits.stalled[rank] for rank in stalled[:MOST_WAITS_TOLD])
            finding = finding_at(job, row, "stalled", stalled, first=stalled[0])
            likewise = [f"Likewise {call_text(job, other)} on rank {job['rank'][other]}." for other in others]
            found.append(replace(finding, rows=[row, *others], evidence=likewise + finding.evidence))
        idle = set(kinds["idle"])
        for lasts in self._ended_together(kinds["idle"]):
            together = job["rank"][lasts].tolist()
            finding = finding_at(job, lasts[0], "ended_together", together, certain=False)
            if is_untried(job, lasts[0]):
                finding.ranks = sorted({*ranks, *self.waits.rows})
                finding.evidence.append(NOTES["first_on_group"])
            found.append(finding)
            idle -= {*together}
        if idle:
            found.append(self._idle(sorted(idle)))
        if kinds["absent"]:
            found.append(self._absent(kinds["absent"]))
        return found

    def _ended_together(self, idle: Sequence[int]) -> list[Array]:
        """Exchanges that may have timed out, since they are the last call of all their members.

        A rooted call can be over for some members, so there it is enough that several got no further.
        """
        job, exchanges = self.job, self.exchanges
        lasts = {rank: own[-1] for rank in job.dumps if (own := job.rows_of(rank))}
        ends = {rank: exchanges.of_row[row] for rank, row in lasts.items() if job["state"][row] == State.UNKNOWN}
        counts, chosen = Counter(ends.values()), sorted({ends[rank] for rank in idle if rank in ends})
        found = []
        for exchange in chosen:
            rows = exchanges.rows(exchange)
            if counts[exchange] == len(rows) or (job["rooted"][rows[0]] and counts[exchange] > 1):
                found.append(rows[[ends.get(rank) == exchange for rank in job["rank"][rows].tolist()]])
        return [rows for rows in found if len(rows) > 1 or is_untried(job, rows[0])]

    def _state(self, rank: int) -> str:
        dump = self.job.dumps.get(rank)
        if dump is None or (self.waits.step is not None and self.waits.step not in dump.records):
            return "absent"
        if self.waits.step is not None and not dump.records[self.waits.step]:
            return "dead"
        return "stalled" if rank in self.waits.stalled else "idle"

    def _due(self, ranks: Sequence[int]) -> str:
        job, row = self.job, self.waited_at[ranks[0]]
        return (f"rank {job['rank'][row]}'s " if job["p2p"][row] else "") + call_text(job, row)

    def _elsewhere(self, ranks: Sequence[int]) -> list[str]:
        """What the ranks after the first are waited for in, where that is another call."""
        by_call: dict[str, list[int]] = defaultdict(list)
        for rank in ranks[:MOST_CANDIDATES]:
            by_call[self._due([rank])].append(rank)
        told = [f"Others wait for {ranks_text(those)} in {call}." for call, those in by_call.items()]
        return told[:MOST_WAITS_TOLD] if len(told) > 1 else []

    def _absent(self, ranks: list[int]) -> Finding:
        """If half of the ranks or more have no dump, the capture is taken to be partial, and none is blamed."""
        job, row = self.job, self.waited_at[ranks[0]]
        lost = [rank for rank in ranks if rank not in job.left_out]
        if lost and len(ranks) == len(lost) and (len(job.absent) < len(job.dumps) or job.world_size == 2):
            dump = "readable dump" if job.unreadable & {*lost} else "dump"
            return finding_at(job, row, "awaited_without_dump", lost, dump=dump, due=self._due(lost))
        return finding_at(job, row, "hang_outside_capture", [], certain=False, absent=ranks_text(ranks))

    def _scope_rows(self, rank: int) -> list[int]:
        rows = np.array(self.job.rows_of(rank), int)
        kept: list[int] = rows[self.job.scope[rows] == (self.waits.step or 0)].tolist()
        return kept

    def _idle(self, ranks: list[int]) -> Finding:
        """Ranks that wait for nobody: they stopped, or went on without the call, or the call was one too many."""
        job, row = self.job, self.waited_at[ranks[0]]
        if has_unknown_partners(job, row):
            return self._stopped(ranks)
        callers = job["rank"][self.exchanges.with_row(row)].tolist()
        own = self._scope_rows(ranks[0])
        usual = self.job.whole_logs and self.precedents.is_usual(row)
        if self.job.whole_logs and not usual:
            outvoted = len(callers) == 1 and len(set(self.exchanges.lacking(self.exchanges.of_row[row])) & {*ranks}) > 1
            if outvoted or (own and self.precedents.ended_here_before(own[-1]) and self._follows_habit(ranks[0])):
                return self.cycles.strayed([row], "unjoined_extra_call", idle=ranks_text(ranks))
        later_steps = any(step > (self.waits.step or 0) for step in job.dumps[ranks[0]].records)
        went_on = self.job.whole_logs and (later_steps or bool(own and usual and not self.precedents.is_usual(own[-1])))
        went_on |= (
            self.job.whole_logs and len(own) > len(self._scope_rows(callers[0])) - 1 > 0 and self._passed(row, own)
        )
        if went_on or self.absences.counterpart(row) is not None:
            certain = usual or len(callers) > len(ranks) or len(callers) > 1
            named = ranks if certain else sorted({*ranks, *callers})
            words = {"idle": ranks_text(ranks), "callers": ranks_text(callers)}
            return finding_at(job, row, "went_on_without", named, certain=certain, **words)
        return self._stopped(ranks)

    def _stopped(self, ranks: list[int]) -> Finding:
        job, row, own = self.job, self.waited_at[ranks[0]], self._scope_rows(ranks[0])
        case, note = "never_joined", "idle_in_msprobe" if job.family == MSPROBE else "idle_host"
        if job.dumps[ranks[0]].backend == "gloo":
            if either := stray_or_idle(self.exchanges, self.precedents, self.waits, ranks):
                return either
            case, note, self._seemingly_idle = "seemingly_idle", "idle_in_gloo", ranks
        elif is_hccl(job):
            case, note = "idle_among_messages" if job["blind"][row] else case, "idle_in_hccl"
        places = [] if job["blind"][row] else self._elsewhere(ranks)
        due = "their next calls" if places else self._due(ranks)
        finding = finding_at(job, row, case, ranks, due=due, wait="waits" if len(ranks) == 1 else "wait")
        last = [f"The last call of rank {ranks[0]} was {call_text(job, own[-1])}."] if own else []
        return replace(finding, evidence=[*places, *last, NOTES[note]])

    def _follows_habit(self, rank: int) -> bool:
        """Whether the rank made as many calls in this step as in the step before."""
        steps = Counter(self.job["step"][self.job.rows_of(rank)].tolist())
        before = [step for step in steps if step < (self.waits.step or 0)]
        return bool(before) and steps[max(before)] == steps[self.waits.step]

    def _passed(self, row: int, own: Sequence[int]) -> bool:
        """Whether the rank with these calls met the caller of `row` again after it."""
        later = self.exchanges.of_row[row + 1 : self.job.rows_of(self.job["rank"][row]).stop]
        return bool(np.isin(later, self.exchanges.of_row[list(own)]).any())

    def _held_up_by(self, culprits: set[int]) -> set[int]:
        """Ranks with an unfinished call that lacks a culprit. Early receives can make them look like a cycle."""
        pending = self.absences.among(self.job["unfinished"]) if culprits else []
        held_up = [exchange for exchange in pending if culprits.intersection(self.absences.not_joined(exchange))]
        return set(self.job["rank"][np.isin(self.exchanges.of_row, held_up)].tolist())


def _merged(findings: list[Finding]) -> list[Finding]:
    """One hang, however many cycles of doubtful ranks it has, is told once."""
    doubtful = [finding for finding in findings if not finding.certain and finding.ranks]
    for finding in doubtful[1:]:
        doubtful[0].ranks = sorted({*doubtful[0].ranks, *finding.ranks})
        if len(doubtful[0].evidence) < MOST_WAITS_TOLD:
            doubtful[0].evidence.append(finding.message)
    return [finding for finding in findings if not any(finding is other for other in doubtful[1:])]
