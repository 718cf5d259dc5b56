"""Calls that were never answered: who is at the end of the chain of waits, and what that rank did instead."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from msprof_cli.catalogue import Phrase, phrase
from msprof_cli.exchanges import blind_spots
from msprof_cli.exchanges.disagreements import find_on_other_group
from msprof_cli.exchanges.findings import MOST_CANDIDATES, describe_call, finding_at, new_finding
from msprof_cli.exchanges.job import Job
from msprof_cli.exchanges.precedent import Precedents
from msprof_cli.exchanges.waits import MOST_WAITS_TOLD, Absences, find_waits
from msprof_cli.findings import Finding
from msprof_cli.readers.flight.dump import FLIGHT_RECORDER
from msprof_cli.readers.msprobe.folders import MSPROBE
from msprof_cli.trace.calls import State

# Few ranks fail at once. More laggards than this, and than the culprits, were only held up by those.
_FEW_LAGGARDS = 2


class Hangs:
    def __init__(self, absences: Absences, precedents: Precedents) -> None:
        self.absences, self.precedents = absences, precedents
        self.exchanges, self.job = absences.exchanges, absences.job
        self.waits = find_waits(absences)
        self._awaited_in: dict[int, int] = {}
        """For each rank that is waited for, the call that shows it best."""
        for exchange in sorted(self.waits.awaited, key=self._how_telling):
            self._awaited_in |= dict.fromkeys(self.waits.awaited[exchange], int(self.exchanges.first_row[exchange]))
        self._seemingly_idle: list[int] = []
        """Ranks that wait for nobody as far as gloo's log shows, which lacks sends and receives."""

    def _how_telling(self, exchange: int) -> tuple[bool, bool, int, int]:
        """Best is one that hangs, that names its partners, that has most ranks in it if logs are cut, and is early."""
        rows = self.exchanges.rows(exchange)
        hangs = bool((self.job["state"][rows] != State.FINISHED).any())
        return hangs, not self.job["blind"][rows[0]], 0 if self.job.whole_logs else len(rows), -exchange

    def findings(self) -> list[Finding]:
        if not self.waits.rows:
            return _find_quiet_deaths(self.job) or blind_spots.find_cut_short(self.job, self.precedents)
        ends, cycles = self.waits.ends_and_cycles()
        if hidden := blind_spots.find_hidden_cycles(self.waits, set(ends)):
            ends, cycles = [], hidden
        findings = [*self._explain_ends(ends), *map(self._explain_cycle, cycles[:MOST_CANDIDATES])]
        if not findings and self.job.family == MSPROBE:
            findings = list(self._explain_ends(list(self.waits.stalled)))

        # A second culprit can be waiting for the first, and so not be at the end of any chain.
        culprits = {rank for finding in findings if finding.certain for rank in finding.ranks}
        lagging = self._find_lagging(self.waits.rows.keys() - culprits)
        if lagging and len(lagging.ranks) <= max(len(culprits), _FEW_LAGGARDS):
            findings.append(lagging)
            culprits.update(lagging.ranks)
        held_up = self._held_up_by(culprits) if culprits else set()
        findings = [finding for finding in findings if finding.certain or held_up.isdisjoint(finding.ranks)]

        blind_spots.add_hccl_doubts(self.job, findings)
        findings = _merge_doubtful(findings)
        for finding in findings:
            if finding.kind == "never_joined" and finding.ranks == self._seemingly_idle:
                finding.certain = False
        if findings:
            findings[0].consequences += self.waits.describe()
        return findings

    def _held_up_by(self, culprits: set[int]) -> set[int]:
        """Ranks with an unfinished call that lacks a culprit. Early receives can make them look like a cycle."""
        pending = self.absences.among(self.job["unfinished"])
        held_up = [exchange for exchange in pending if culprits.intersection(self.absences.not_joined(exchange))]
        return set(self.job.ranks_of(np.isin(self.exchanges.of_row, held_up)))

    def _explain_ends(self, ranks: list[int]) -> Iterator[Finding]:
        """Ranks that are waited for, and wait for nobody."""
        job, step = self.job, self.waits.step
        absent, dead, stalled, idle = [], [], [], []
        for rank in ranks:
            if rank not in job.dumps or (step is not None and step not in job.dumps[rank].records):
                absent.append(rank)
            elif step is not None and not job.dumps[rank].records[step]:
                dead.append(rank)
            elif rank in self.waits.stalled:
                stalled.append(rank)
            else:
                idle.append(rank)
        needed = blind_spots.find_needed_ranks(job, idle) if idle and not absent else []
        if needed:
            yield finding_at(job, job.rows_of(idle[0])[-1], "missing_rank.needed", needed, idle=idle)
            return
        if dead:
            yield finding_at(job, self._awaited_in[dead[0]], "dead_rank", dead, due=self._describe_due(dead[0]))
        if stalled:
            yield self._explain_stalled(stalled)
        unexplained = set(idle)
        for rows in blind_spots.find_common_ends(self.exchanges, idle):
            together = job.ranks_of(rows)
            unexplained -= set(together)
            finding = finding_at(job, rows[0], "hang.ended_together", together, certain=False, together=together)
            finding.evidence.append(phrase("hang.evidence.gloo"))
            if blind_spots.is_untried(job, rows[0]):
                finding.ranks = sorted({*ranks, *self.waits.rows})
                finding.evidence.append(phrase("hang.evidence.first_on_group"))
            yield finding
        if unexplained:
            yield self._explain_idle(sorted(unexplained))
        if absent:
            yield self._explain_absent(absent)

    def _describe_due(self, rank: int) -> Phrase:
        """The call in which the rank is waited for."""
        job, row = self.job, self._awaited_in[rank]
        call = describe_call(job, row)
        return phrase("described_call.of_rank", rank=job.rank_of(row), call=call) if job["p2p"][row] else call

    def _explain_stalled(self, ranks: list[int]) -> Finding:
        job, rows = self.job, [self.waits.stalled[rank] for rank in ranks[:MOST_WAITS_TOLD]]
        likewise = [
            phrase("stalled.evidence.likewise", call=describe_call(job, row), rank=job.rank_of(row)) for row in rows[1:]
        ]
        finding = finding_at(job, rows[0], "stalled", ranks, first=ranks[0])
        return replace(finding, rows=rows, evidence=[*likewise, phrase("stalled.evidence.look")])

    def _explain_absent(self, ranks: list[int]) -> Finding:
        """If half of the ranks or more have no dump, the capture is taken to be partial, and none is blamed."""
        job, row = self.job, self._awaited_in[ranks[0]]
        is_partial = len(job.absent) >= len(job.dumps) and job.world_size != 2
        if is_partial or job.left_out.intersection(ranks):
            return finding_at(job, row, "hang.outside_capture", [], certain=False, absent=ranks)
        name = "missing_rank.unreadable" if job.unreadable.intersection(ranks) else "missing_rank"
        finding = finding_at(job, row, name, ranks, due=self._describe_due(ranks[0]))
        return replace(finding, evidence=[phrase("missing_rank.evidence.may_have_died")])

    def _calls_in_scope(self, rank: int) -> list[int]:
        rows = np.array(self.job.rows_of(rank), int)
        return list(rows[self.job.scope[rows] == (self.waits.step or 0)].tolist())

    def _explain_idle(self, ranks: list[int]) -> Finding:
        """The ranks stopped, or went on without the call in which they are awaited, or that call was one too many."""
        job, due = self.job, self._awaited_in[ranks[0]]
        if not job.whole_logs or blind_spots.has_unknown_partners(job, due):
            return self._explain_stopped(ranks)
        callers = job.ranks_of(self.exchanges.with_row(due))
        is_usual = self.precedents.is_usual(due)
        if not is_usual:
            refusers = set(ranks).intersection(self.exchanges.lacking(self.exchanges.of_row[due]))
            is_outvoted = len(callers) == 1 and len(refusers) > 1
            if is_outvoted or self._ended_as_usual(ranks[0]):
                return self._blame_strays([due], "extra_call.unjoined", idle=ranks)
        if self._went_on(ranks[0], due, is_usual=is_usual) or self.absences.counterpart(due) is not None:
            certain = is_usual or len(callers) > 1
            suspects = ranks if certain else sorted({*ranks, *callers})
            return finding_at(job, due, "skipped_call.went_on", suspects, certain=certain, idle=ranks, callers=callers)
        return self._explain_stopped(ranks)

    def _ended_as_usual(self, rank: int) -> bool:
        """Whether the rank's step ended where its like do, after as many calls as the step before had."""
        rows = self._calls_in_scope(rank)
        calls_by_step = Counter(self.job["step"][self.job.rows_of(rank)].tolist())
        earlier = [step for step in calls_by_step if step < (self.waits.step or 0)]
        if not (rows and earlier and self.precedents.ended_here_before(rows[-1])):
            return False
        return calls_by_step[max(earlier)] == calls_by_step[self.waits.step]

    def _went_on(self, rank: int, due: int, *, is_usual: bool) -> bool:
        """Whether the rank got past a call that it did not make."""
        job, rows, caller = self.job, self._calls_in_scope(rank), self.job.rank_of(due)
        if any(step > (self.waits.step or 0) for step in job.dumps[rank].records):
            return True
        if rows and is_usual and not self.precedents.is_usual(rows[-1]):
            return True
        later = self.exchanges.of_row[due + 1 : job.rows_of(caller).stop]
        met_again = bool(np.isin(later, self.exchanges.of_row[rows]).any())
        return met_again and len(rows) >= len(self._calls_in_scope(caller)) > 1

    def _explain_stopped(self, ranks: list[int]) -> Finding:
        job, row = self.job, self._awaited_in[ranks[0]]
        evidence = [] if job["blind"][row] else self._describe_several_due(ranks)
        due = phrase("described_call.several") if evidence else self._describe_due(ranks[0])
        if rows := self._calls_in_scope(ranks[0]):
            evidence.append(phrase("never_joined.evidence.last_call", rank=ranks[0], call=describe_call(job, rows[-1])))
        finding = finding_at(job, row, "never_joined", ranks, due=due)
        if job.dumps[ranks[0]].backend == "gloo":
            if either := blind_spots.find_stray_or_idle(self.waits, self.precedents, ranks):
                return either
            self._seemingly_idle = ranks
            finding.case, finding.doubt = "seemingly", phrase("doubts.unlogged_message")
            hint = "gloo"
        elif job.is_hccl:
            finding.case = "among_messages" if job["blind"][row] else "says"
            hint = "hccl"
        else:
            hint = "msprobe" if job.family == MSPROBE else "host"
        return replace(finding, evidence=[*evidence, phrase(f"never_joined.evidence.{hint}")])

    def _describe_several_due(self, ranks: list[int]) -> list[Phrase]:
        """The calls in which the ranks are waited for, unless those all read the same."""
        by_wording: dict[str, list[int]] = defaultdict(list)
        for rank in ranks[:MOST_CANDIDATES]:
            by_wording[str(self._describe_due(rank))].append(rank)
        phrases = [
            phrase("never_joined.evidence.awaited_in", ranks=alike, call=self._describe_due(alike[0]))
            for alike in by_wording.values()
        ]
        return phrases[:MOST_WAITS_TOLD] if len(phrases) > 1 else []

    def _explain_cycle(self, ranks: list[int]) -> Finding:
        """Ranks that wait for each other: some may have strayed from the program, or fallen behind."""
        job, stuck = self.job, [self.waits.rows[rank][0] for rank in ranks]
        places = np.unique(self.exchanges.of_row[stuck])
        all_inside = len(places) == 1 and not self.exchanges.incomplete[places[0]]
        if not all_inside:
            if unknown := [row for row in stuck if blind_spots.has_unknown_partners(job, row)]:
                return finding_at(job, unknown[0], "hang", ranks, certain=False)
            if strays := self._find_strays(stuck):
                return self._explain_detour(strays)
        if lagging := self._find_lagging(ranks):
            return lagging
        if not all_inside:
            why = self.absences.disagreement(stuck[0])
            name = "deadlock.explained" if why else "deadlock"
            return replace(finding_at(job, stuck[0], name, ranks, certain=False, why=why), rows=stuck)
        if len(np.unique(job["op"][stuck])) > 1:
            return finding_at(job, stuck[0], "hang", ranks, certain=False)
        finding = finding_at(job, stuck[0], "hang.all_inside", ranks, certain=False)
        return replace(finding, evidence=[phrase("hang.evidence.look")])

    def _find_strays(self, stuck: list[int]) -> list[int]:
        """Of the calls that a cycle is stuck in, those that should not have been made, if that can be told."""
        if not self.job.whole_logs:
            return []
        by_exchange = dict(zip(self.exchanges.of_row[stuck].tolist(), stuck, strict=True))
        one_of_each = list(by_exchange.values())[:MOST_CANDIDATES]
        lone = [row for row in one_of_each if not self.exchanges.matched[row]]
        # One rank is somewhere else, while all the others wait together for it.
        if len(by_exchange) == 2 and len(lone) == 1 and len(stuck) > 2:
            return lone
        # One call, or a minority of them, has no precedent.
        strays = self.precedents.strays(stuck if len(stuck) <= MOST_CANDIDATES else one_of_each)
        if len(strays) == 1 or 0 < len(strays) < len(stuck) / 2:
            return strays
        # One call is like no other, and other ranks wait in its line on another group.
        unheard_of = filter(self.precedents.is_unheard_of, lone)
        strays = [row for row in unheard_of if find_on_other_group(self.exchanges, row)]
        return strays if len(strays) == 1 else []

    def _explain_detour(self, strays: list[int]) -> Finding:
        job, due = self.job, self._awaited_in[self.job.rank_of(strays[0])]
        if self.absences.counterpart(due) == strays[0] and job["p2p"][due]:
            name = "peer_mismatch" if job["group"][due] == job["group"][strays[0]] else "group_mismatch.unanswered"
            return self._blame_strays(strays, name, due=describe_call(job, due), caller=job.rank_of(due))
        waiting = job.ranks_of(self.exchanges.with_row(due))
        return self._blame_strays(strays, "call_order.went_elsewhere", due=describe_call(job, due), waiting=waiting)

    def _blame_strays(self, strays: list[int], name: str, **figures: Any) -> Finding:
        """Blame the ranks that made calls which nobody expected. Where the group explains it, that is told instead."""
        ranks = self.job.ranks_of(strays)
        if elsewhere := find_on_other_group(self.exchanges, strays[0]):
            name, figures = "group_mismatch", elsewhere | {"wrong": ranks}
        finding = finding_at(self.job, strays[0], name, ranks, **figures)
        return replace(finding, rows=[strays[0], *self.exchanges.first_row[list(self.waits.awaited)].tolist()])

    def _find_lagging(self, ranks: Iterable[int]) -> Finding | None:
        """Those of the ranks that never enqueued a collective that a peer has."""
        job, suspects = self.job, set(ranks)
        if job.family != FLIGHT_RECORDER:
            return None
        first_missed: dict[int, int] = {}
        for exchange in self.absences.among(job["unfinished"] & ~job["p2p"]):
            row = self.exchanges.first_row[exchange]
            lacking = suspects.intersection(self.absences.not_joined(exchange))
            lagging = [rank for rank in lacking if self._are_stuck_alike(rank, job.rank_of(row))]
            if len(lagging) <= self.exchanges.size[exchange]:  # Otherwise it is the few that ran ahead.
                first_missed = dict.fromkeys(lagging, row) | first_missed
        if not first_missed:
            return None
        return finding_at(job, first_missed[min(first_missed)], "never_joined.stopped_issuing", sorted(first_missed))

    def _are_stuck_alike(self, rank: int, peer: int) -> bool:
        """Hosts that are held up by the same thing run ahead of it equally far."""
        job, row, peer_row = self.job, self.waits.rows[rank][0], self.waits.rows[peer][0]
        if job["p2p"][row] and job.is_hccl:
            return False  # Its name does not tell one stage's message from another's.
        if job["group"][row] != job["group"][peer_row] and rank in job.group_of(peer_row).members:
            return False  # These are two groups of one rank, whose counts happen to agree.
        return all(job[column][row] == job[column][peer_row] for column in ("name", "sequence"))


def _find_quiet_deaths(job: Job) -> list[Finding]:
    """Ranks that no call waits for, but whose last msprobe dump is empty, in a step that others wrote out."""
    if job.family != MSPROBE:
        return []
    written = {step for dump in job.dumps.values() for step, count in dump.records.items() if count}
    deaths = defaultdict(list)
    for rank, dump in job.dumps.items():
        last = max(dump.records, default=None)
        if last in written and not dump.records[last] and any(dump.records.values()):
            deaths[last].append(rank)
    if not deaths:
        return []
    step = min(deaths)
    return [replace(new_finding("dead_rank.quietly", deaths[step]), step=step)]


def _merge_doubtful(findings: list[Finding]) -> list[Finding]:
    """One hang, however many cycles of doubtful ranks it has, is told once."""
    kept, first = [], None
    for finding in findings:
        if finding.certain or not finding.ranks:
            kept.append(finding)
        elif first is None:
            first = finding
            kept.append(first)
        else:
            first.figures.setdefault("ranks", first.ranks)  # Its message still tells of its own ranks only.
            first.ranks = sorted({*first.ranks, *finding.ranks})
            if len(first.evidence) < MOST_WAITS_TOLD:
                first.evidence.append(finding.statement)
    return kept
