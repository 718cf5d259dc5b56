"""Calls that were never answered: who is at the end of the chain of waits, and what that rank did instead."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from msprof_cli.findings import Finding
from msprof_cli.readers.flight_recorder import FLIGHT_RECORDER
from msprof_cli.readers.msprobe_folders import MSPROBE
from msprof_cli.trace.calls import State

from .absences import Absence, Absences
from .disagreements import other_group
from .findings import MOST_CANDIDATES, UNDECIDED, located
from .job import Array
from .lost_ranks import cut_short, died_quietly, is_untried, unseen_ranks
from .precedent import Precedents
from .waits import MOST_WAITS_TOLD, chain_of_waits, ends_of_chains, find_waits
from .wording import call_text, ranks_text, sentence

_HOST_ADVICE = "The host stopped issuing calls: look at its log, and at its stack with `py-spy dump`."
_GLOO_HANG = "gloo logs neither roots, messages nor failures. msprobe dumps would show more."
_GLOO_BLIND = "gloo logs no sends or receives, so a rank that is stuck in one looks as if it had stopped."
_MSPROBE_BLIND = (
    "msprobe records neither barriers nor DDP's all-reduce, so a rank stuck in one looks as if it had stopped."
)


class Hangs:
    def __init__(self, absences: Absences, precedents: Precedents) -> None:
        self.absences, self.precedents = absences, precedents
        self.exchanges, self.job = absences.exchanges, absences.job
        self._seemingly_idle: list[int] = []
        """Ranks that wait for nobody as far as gloo's log shows, which lacks sends and receives."""
        self.waits = find_waits(absences)
        self.whole_logs = all(dump.from_start for dump in self.job.dumps.values())
        self.waited_at: dict[int, int] = {}
        """For each rank that is waited for, the call that shows it best: one that hangs, with the most ranks in it."""
        for exchange in sorted(self.waits.awaited, key=self._weight):
            self.waited_at |= dict.fromkeys(self.waits.awaited[exchange], int(self.exchanges.first_row[exchange]))

    def _weight(self, exchange: int) -> tuple[bool, int, int]:
        states = self.job["state"][self.exchanges.rows(exchange)]
        return bool((states != State.FINISHED).any()), 0 if self.whole_logs else len(states), -exchange

    def findings(self) -> list[Finding]:
        if not self.waits.rows:
            return died_quietly(self.job) or cut_short(self.job, self.precedents)
        ends, cycles = ends_of_chains(self.waits, self.exchanges.of_row)
        if hidden := self._cycles_behind(ends):
            ends, cycles = [], hidden
        found = self._ends(ends) + [self._cycle(ranks) for ranks in cycles[:MOST_CANDIDATES]]
        if not found and self.job.family == MSPROBE:
            found = self._ends(list(self.waits.stalled))
        named = {rank for finding in found if finding.certain for rank in finding.ranks}
        found += self._stopped_hosts(named)
        held_up = self._held_up_by({rank for finding in found if finding.certain for rank in finding.ranks})
        found = _merged([finding for finding in found if finding.certain or not held_up & {*finding.ranks}])
        for finding in found:
            finding.certain &= not (finding.kind == "never_joined" and finding.ranks == self._seemingly_idle)
        for finding in found[:1]:
            finding.consequences += chain_of_waits(self.waits, self.exchanges)
        return found

    def _cycles_behind(self, ends: Sequence[int]) -> list[list[int]]:
        """gloo logs no messages, so ranks that seem to have stopped may only be held up by a cycle of the others."""
        dumps = self.job.dumps
        if not (ends and self.whole_logs and all(rank in dumps and dumps[rank].backend == "gloo" for rank in ends)):
            return []
        stopped = set(ends)
        awaited = {exchange: sorted({*ranks} - stopped) for exchange, ranks in self.waits.awaited.items()}
        return ends_of_chains(replace(self.waits, awaited=awaited), self.exchanges.of_row)[1]

    def _ends(self, ranks: Sequence[int]) -> list[Finding]:
        kinds: dict[str, list[int]] = defaultdict(list)
        for rank in ranks:
            kinds[self._state(rank)].append(rank)
        job, found = self.job, []
        if dead := kinds["dead"]:
            message = (
                f"{ranks_text(dead)} died: its dump of this step is empty, and it never reached {self._due(dead)}."
            )
            found.append(located(Finding("dead_rank", dead, sentence(message)), job, self.waited_at[dead[0]]))
        unseen = unseen_ranks(job, kinds["idle"]) if kinds["idle"] and not kinds["absent"] else []
        if unseen:
            message = f"{ranks_text(unseen)} left no dump, and {ranks_text(kinds['idle'])} went no further than a call "
            message += "that needs it."
            return [located(Finding("missing_rank", unseen, sentence(message)), job, job.rows_of(kinds["idle"][0])[-1])]
        if stalled := kinds["stalled"]:
            row = self.waits.stalled[stalled[0]]
            message = f"{ranks_text(stalled)} stalled, waiting for nobody: {call_text(job, row)} never finished on "
            message += f"rank {stalled[0]}, though it did on a partner."
            rows = [self.waits.stalled[rank] for rank in stalled[1:MOST_WAITS_TOLD]]
            details = [f"Likewise {call_text(job, other)} on rank {job['rank'][other]}." for other in rows]
            details.append("Look for an error on the device or in that call.")
            found.append(located(Finding("stalled", stalled, sentence(message), evidence=details), job, row, *rows))
        idle = set(kinds["idle"])
        for lasts in self._ended_together(kinds["idle"]):
            together = job["rank"][lasts].tolist()
            message = f"{ranks_text(together)} went no further than {call_text(job, lasts[0])}, so it may have hung."
            finding = Finding("hang", together, sentence(message), certain=False, evidence=[_GLOO_HANG])
            if is_untried(job, lasts[0]):
                finding.ranks = sorted({*ranks, *self.waits.rows})
                finding.evidence.append("It is the first call on its group, so any rank may be a member that it lacks.")
            found.append(located(finding, job, lasts[0]))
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
        """Many absent ranks are a capture of some ranks, not many deaths."""
        job, row = self.job, self.waited_at[ranks[0]]
        lost = [rank for rank in ranks if rank not in job.left_out]
        if lost and len(ranks) == len(lost) and (len(job.absent) < len(job.dumps) or job.world_size == 2):
            what = "readable dump" if job.unreadable & {*lost} else "dump"
            message = f"{ranks_text(lost)} left no {what}, and others wait for it in {self._due(lost)}."
            finding = Finding("missing_rank", lost, sentence(message))
            finding.evidence.append("It may have died, or only its dump may be lost.")
            return located(finding, job, row)
        message = f"The job hangs in {call_text(job, row)}, on {ranks_text(ranks)}, of which the capture tells nothing."
        return located(Finding("hang", [], message, certain=False), job, row)

    def _scope_rows(self, rank: int) -> list[int]:
        rows = np.array(self.job.rows_of(rank), int)
        kept: list[int] = rows[self.job.scope[rows] == (self.waits.step or 0)].tolist()
        return kept

    def _idle(self, ranks: list[int]) -> Finding:
        """Ranks that wait for nobody: they stopped, or went on without the call, or the call was one too many."""
        job, row = self.job, self.waited_at[ranks[0]]
        callers = job["rank"][self.exchanges.with_row(row)].tolist()
        own = self._scope_rows(ranks[0])
        usual = self.whole_logs and self.precedents.is_usual(row)
        if self.whole_logs and not usual:
            outvoted = len(callers) == 1 and len(set(self.exchanges.lacking(self.exchanges.of_row[row])) & {*ranks}) > 1
            if outvoted or (own and self.precedents.ended_here_before(own[-1]) and self._follows_habit(ranks[0])):
                return self._strayed([row], f"made an extra call that {ranks_text(ranks)} did not join:", "extra_call")
        later_steps = any(step > (self.waits.step or 0) for step in job.dumps[ranks[0]].records)
        went_on = self.whole_logs and (later_steps or bool(own and usual and not self.precedents.is_usual(own[-1])))
        went_on |= self.whole_logs and len(own) > len(self._scope_rows(callers[0])) - 1 > 0 and self._passed(row, own)
        if went_on or self.absences.counterpart(row) is not None:
            certain = usual or len(callers) > len(ranks) or len(callers) > 1
            message = f"{ranks_text(ranks)} skipped {call_text(job, row)}, which {ranks_text(callers)} made."
            named = ranks if certain else sorted({*ranks, *callers})
            finding = Finding("skipped_call", named, sentence(message), certain=certain, doubt=UNDECIDED)
            return located(finding, job, row)
        places = self._elsewhere(ranks)
        due, verb = "their next calls" if places else self._due(ranks), "waits" if len(ranks) == 1 else "wait"
        message = f"{ranks_text(ranks)} never joined {due}, and {verb} for nobody."
        finding = Finding("never_joined", ranks, sentence(message), evidence=places)
        if own:
            finding.evidence.append(f"The last call of rank {ranks[0]} was {call_text(job, own[-1])}.")
        if job.family == MSPROBE:
            finding.evidence.append(_MSPROBE_BLIND)
        elif job.dumps[ranks[0]].backend == "gloo":
            finding.evidence.append(_GLOO_BLIND)
            self._seemingly_idle = ranks
        else:
            finding.evidence.append(_HOST_ADVICE)
        return located(finding, job, row)

    def _follows_habit(self, rank: int) -> bool:
        """Whether the rank made as many calls in this step as in the step before."""
        steps = Counter(self.job["step"][self.job.rows_of(rank)].tolist())
        before = [step for step in steps if step < (self.waits.step or 0)]
        return bool(before) and steps[max(before)] == steps[self.waits.step]

    def _passed(self, row: int, own: Sequence[int]) -> bool:
        """Whether the rank with these calls met the caller of `row` again after it."""
        later = self.exchanges.of_row[row + 1 : self.job.rows_of(self.job["rank"][row]).stop]
        return bool(np.isin(later, self.exchanges.of_row[list(own)]).any())

    def _strayed(self, rows: Sequence[int], words: str, kind: str) -> Finding:
        job, row = self.job, rows[0]
        ranks = sorted(set(job["rank"][list(rows)].tolist()))
        if wrong_group := other_group(self.exchanges, row):
            kind, message = "group_mismatch", f"{ranks_text(ranks)} {wrong_group}"
        else:
            message = f"{ranks_text(ranks)} {words} {call_text(job, row)}."
        return located(Finding(kind, ranks, sentence(message)), job, row, *self._waiting_rows())

    def _waiting_rows(self) -> list[int]:
        return self.exchanges.first_row[list(self.waits.awaited)].tolist()  # type: ignore[no-any-return]

    def _cycle(self, ranks: list[int]) -> Finding:
        job, heads = self.job, [self.waits.rows[rank][0] for rank in ranks]
        sites = Counter(self.exchanges.of_row[heads].tolist())
        if len(sites) == 1 and not self.absences.incomplete[next(iter(sites))]:
            if lagging := self._lagging(ranks):
                return self._lag_finding(lagging)
            message = f"Every member is in {call_text(job, heads[0])}, and it never finished."
            advice = "No member stands out. Look at the network, and for errors on their devices."
            return located(Finding("hang", ranks, message, certain=False, evidence=[advice]), job, heads[0])
        odd = self._odd_ones(heads) if self.whole_logs else None
        if odd:
            return self._detour(odd)
        if lagging := self._lagging(ranks):
            return self._lag_finding(lagging)
        why = self.absences.disagreement(heads[0])
        message = f"{ranks_text(ranks)} wait for each other in a cycle" + (f", and {why}." if why else ".")
        return located(Finding("deadlock", ranks, sentence(message), certain=False, doubt=UNDECIDED), job, *heads)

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
        # A line that is called on this kind of group nowhere else, and on another group by ranks that wait for it.
        unheard_of = [row for row, score in zip(lone, self.precedents.scores(lone)[-1], strict=True) if not score]
        odd = [row for row in unheard_of if other_group(self.exchanges, row)]
        return odd if len(odd) == 1 else None

    def _detour(self, rows: Sequence[int]) -> Finding:
        job, rank = self.job, int(self.job["rank"][rows[0]])
        due = self.waited_at[rank]
        if self.absences.counterpart(due) == rows[0] and job["p2p"][due]:
            kind = "group_mismatch" if job["group"][due] != job["group"][rows[0]] else "peer_mismatch"
            return self._strayed(
                rows, f"did not answer {call_text(job, due)} of rank {job['rank'][due]}; it called", kind
            )
        waiting = ranks_text(job["rank"][self.exchanges.with_row(due)])
        words = f"skipped or put off the call that {waiting} waited in, {call_text(job, due)}, and went on to"
        return self._strayed(rows, words, "call_order")

    def _lagging(self, ranks: Iterable[int]) -> dict[int, int]:
        """Those of the ranks that never enqueued a collective that a peer has, and that collective."""
        job, exchanges = self.job, self.exchanges
        if job.family != FLIGHT_RECORDER:
            return {}
        wanted, found = set(ranks), dict[int, int]()
        pending = (job["state"] == State.UNFINISHED) & ~job["p2p"] & self.absences.lacks_captured[exchanges.of_row]
        for exchange in np.unique(exchanges.of_row[pending]):
            rows = exchanges.rows(exchange)
            for rank in wanted.intersection(self.absences.of(exchange).get(Absence.NOT_JOINED, ())) - found.keys():
                if self._stuck_alike(rank, job["rank"][rows[0]]):
                    found[rank] = rows[0]
        return found

    def _stuck_alike(self, rank: int, other: int) -> bool:
        """Hosts that are held up by the same thing run ahead of it equally far."""
        ours, theirs = self.waits.rows[rank][0], self.waits.rows[other][0]
        return all(self.job[column][ours] == self.job[column][theirs] for column in ("name", "sequence"))

    def _lag_finding(self, lagging: dict[int, int]) -> Finding:
        ranks = sorted(lagging)
        row = lagging[ranks[0]]
        message = f"{ranks_text(ranks)} stopped issuing calls: peers held up at the same point went on to enqueue "
        return located(
            Finding("never_joined", ranks, sentence(message) + f"{call_text(self.job, row)}."), self.job, row
        )

    def _stopped_hosts(self, named: set[int]) -> list[Finding]:
        """A second culprit can be waiting for the first, and so not be at the end of any chain."""
        lagging = self._lagging(self.waits.rows.keys() - named)
        return [self._lag_finding(lagging)] if lagging and len(lagging) <= max(len(named), 2) else []

    def _held_up_by(self, culprits: set[int]) -> set[int]:
        """Ranks with an unfinished call that lacks a culprit. Early receives can make them look like a cycle."""
        job, exchanges = self.job, self.exchanges
        pending = (job["state"] == State.UNFINISHED) & self.absences.lacks_captured[exchanges.of_row]
        return {
            rank
            for exchange in np.unique(exchanges.of_row[pending & bool(culprits)]).tolist()
            if culprits.intersection(self.absences.of(exchange).get(Absence.NOT_JOINED, ()))
            for rank in job["rank"][exchanges.rows(exchange)].tolist()
        }


def _merged(findings: list[Finding]) -> list[Finding]:
    """One hang, however many cycles of doubtful ranks it has, is told once."""
    doubtful = [finding for finding in findings if not finding.certain and finding.ranks]
    for finding in doubtful[1:]:
        doubtful[0].ranks = sorted({*doubtful[0].ranks, *finding.ranks})
        if len(doubtful[0].evidence) < MOST_WAITS_TOLD:
            doubtful[0].evidence.append(finding.message)
    return [finding for finding in findings if not any(finding is other for other in doubtful[1:])]
