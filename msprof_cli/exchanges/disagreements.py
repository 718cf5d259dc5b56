"""Exchanges whose members did not make the same call."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from msprof_cli.exchanges.findings import MOST_CANDIDATES, finding_at
from msprof_cli.exchanges.job import Array, first_rows, number_rows
from msprof_cli.exchanges.pairing import EXACT, Exchanges
from msprof_cli.exchanges.precedent import Precedents, site_codes
from msprof_cli.exchanges.wording import api_text, call_text, ranks_text
from msprof_cli.findings import Finding
from msprof_cli.readers.flight.entries import UNKNOWN_OP
from msprof_cli.trace.calls import NONE

_ARGUMENTS = ("root", "reduce_op", "dtype", "shape")
_LOOK_AHEAD = 8


class Disagreements:
    def __init__(self, exchanges: Exchanges, precedents: Precedents) -> None:
        self.exchanges, self.job, self.precedents = exchanges, exchanges.job, precedents
        job = self.job
        ops = np.where(job["p2p"] | job.is_op(UNKNOWN_OP), NONE, job["op"])
        self.codes = {"op": ops, **{name: job[name] for name in _ARGUMENTS}}
        self.differs = {name: exchanges.varies(codes) for name, codes in self.codes.items()}
        self.sites = [] if job.family.timed else [site_codes(job, depth) for depth in (1, 2, None)]
        self.sites = [np.where(job["p2p"], NONE, sites) for sites in self.sites]
        self.misplaced = [self._misplaced(sites) for sites in self.sites]
        self.differs["site"] = np.any([np.zeros(len(exchanges.size), bool), *self.misplaced], axis=0)
        sure = exchanges.reduce(np.maximum, exchanges.certainty) == EXACT
        self.disputed: Array = np.logical_or.reduce(list(self.differs.values())) & sure

    @cached_property
    def _next(self) -> Array:
        """The same rank's next call in the same stream."""
        lanes = number_rows(self.exchanges.stream, self.job["rank"])
        order = np.argsort(lanes, kind="stable")
        following = np.full(len(lanes), NONE)
        following[order[:-1]] = np.where(lanes[order[1:]] == lanes[order[:-1]], order[1:], NONE)
        return following

    def _misplaced(self, sites: Array) -> Array:
        """Exchanges made from different lines, where that is not just how the program is written.

        `if rank == 0: ... else: ...` is common. So the lines must be ones from which whole groups call elsewhere,
        or one rank's line must be the one from which another makes its next call.
        """
        exchanges, job = self.exchanges, self.job
        varies = exchanges.varies(sites)
        if not varies.any():
            return varies
        shared = np.zeros(sites.max() + 2, bool)
        shared[sites[~varies[exchanges.of_row] & exchanges.matched]] = True
        all_shared = exchanges.varies(np.where(shared[sites], sites, NONE))
        following = np.where(self._next >= 0, sites[self._next], NONE)
        # The root and the rest often call from two lines, and trade them when the root moves on.
        moves = job["rooted"] & ((job["root"] == NONE) | (job["root"] != job["root"][self._next]))
        rows = np.flatnonzero(varies[exchanges.of_row] & (sites >= 0))
        here = exchanges.of_row[rows] * len(shared)
        shifts = (following[rows] >= 0) & (following[rows] != sites[rows]) & ~moves[rows]
        shifts &= np.isin(here + following[rows], here + sites[rows])
        misplaced: Array = all_shared | (np.bincount(exchanges.of_row[rows[shifts]], minlength=len(varies)) > 0)
        return misplaced

    def findings(self) -> list[Finding]:
        """The first dispute of each sort in each stream. Later ones of that sort mostly repeat it."""
        exchanges = self.exchanges
        disputed = np.flatnonzero(self.disputed)
        streams = exchanges.stream[exchanges.first_row[disputed]]
        kinds = number_rows(streams, *(differs[disputed] for differs in self.differs.values()))
        return [self._diagnose(exchange) for exchange in np.sort(disputed[first_rows(kinds)])[:MOST_CANDIDATES]]

    def _diagnose(self, exchange: int) -> Finding:
        job, rows = self.job, self.exchanges.rows(exchange)
        fields = [name for name in self.codes if self.differs[name][exchange]]
        sites = [sites for sites, found in zip(self.sites, self.misplaced, strict=True) if found[exchange]][:1]
        telling = self.codes["op"] if "op" in fields else sites[0] if sites else self.codes[fields[0]]
        camps: dict[int, list[int]] = defaultdict(list)
        for row in rows[telling[rows] >= 0].tolist():
            camps[telling[row]].append(row)
        right, certain = self._right_camp(list(camps.values()))
        wrong = [row for camp in camps.values() if camp is not right for row in camp]
        elsewhere = other_group(self.exchanges, wrong[0])
        case = "other_group" if elsewhere else self._slip(wrong[0], right[0], fields, sites)
        words = {} if case else self._argument_words(wrong[0], right[0], fields[0])
        others = ranks_text(job["rank"][right])
        words.update(wrong=ranks_text(job["rank"][wrong]), right=others)
        words.update(due=call_text(job, right[0]), elsewhere=elsewhere)
        culprits = sorted(set(job["rank"][wrong if certain else wrong + right].tolist()))
        finding = finding_at(job, wrong[0], case or f"other_{fields[0]}", culprits, certain=certain, **words)
        if certain and len(right) <= len(wrong):
            finding.evidence.append(f"No vote can decide, but other steps or groups agree with {others}.")
        return finding

    def _right_camp(self, camps: list[list[int]]) -> tuple[list[int], bool]:
        most = max(map(len, camps))
        largest = [camp for camp in camps if len(camp) == most][:_LOOK_AHEAD]
        if len(largest) == 1:
            return largest[0], True
        rows, ignored = [camp[0] for camp in largest], self.disputed[self.exchanges.of_row]
        odd = self.precedents.strays(rows, ignored)
        if odd and len(odd) == len(rows) - 1:
            return next(camp for camp in largest if camp[0] not in odd), True
        # A ring buffer may have dropped the other line's earlier calls.
        comparable = self.job.whole_logs or len(set(self.job["site"][rows].tolist())) == 1
        usual = [self._usual_arguments(row, ignored) * comparable for row in rows]
        return largest[usual.index(max(usual))], usual.count(max(usual)) == 1 and sorted(usual)[-2] == 0

    def _usual_arguments(self, row: int, ignored: Array) -> int:
        """How often the call's line is called with its arguments without dispute; 0 where lines are not known."""
        job = self.job
        alike = ~ignored & (job["site"] >= 0)
        for name in ("site", "op", "shape", "dtype", "reduce_op"):
            alike &= job[name] == job[name][row]
        return int(alike.sum())

    def _ahead(self, row: int) -> list[int]:
        rows = [row]
        while len(rows) <= _LOOK_AHEAD and self._next[rows[-1]] >= 0:
            rows.append(int(self._next[rows[-1]]))
        return rows

    def _slip(self, wrong: int, right: int, fields: Sequence[str], sites: list[Array]) -> str | None:
        """The case of a skipped, added or moved call, from what each side went on to do. None if it is no such slip."""
        columns = [self.codes[name] for name in fields] + sites
        ours, theirs = ([tuple(codes[row] for codes in columns) for row in self._ahead(at)] for at in (wrong, right))
        in_place = len(ours) == len(theirs) and ours[1:] == theirs[1:]
        same_call = "op" not in fields and not sites
        if in_place and same_call:
            return None
        early, late = ours[0] in theirs[1:], theirs[0] in ours[1:]
        if early and late and sorted(ours[: len(theirs)]) == sorted(theirs[: len(ours)]):
            return "swapped"
        if early and not in_place and (len(ours) > 1 or not same_call):
            return "skipped"
        if same_call:
            return None
        if late and not in_place:
            return "added"
        if any(self.precedents.same_call(wrong, row) for row in self.precedents.usual_next(right)):
            return "too_early"
        return "other_op" if "op" in fields else "other_site"

    def _argument_words(self, wrong: int, right: int, name: str) -> dict[str, object]:
        job = self.job
        ours, theirs = (job["root"][row] if name == "root" else job.text(name, row) for row in (wrong, right))
        used = " used" if api_text(job, wrong) == api_text(job, right) else f"'s {api_text(job, right)} has"
        return {"ours": ours, "theirs": theirs, "used": used}


def other_group(exchanges: Exchanges, row: int) -> str | None:
    """The words for it, if other ranks make this call from the same line on another group, and wait in it."""
    job = exchanges.job
    if job["site"][row] < 0 or job["p2p"][row]:
        return None
    alike = (job["site"] == job["site"][row]) & (job["op"] == job["op"][row]) & (job.scope == job.scope[row])
    alike &= (job["group"] != job["group"][row]) & exchanges.incomplete[exchanges.of_row]
    for exchange in np.unique(exchanges.of_row[alike])[:MOST_CANDIDATES]:
        if job["rank"][row] in exchanges.lacking(exchange):
            rows = exchanges.rows(exchange)
            return f"{ranks_text(job['rank'][rows])} made that call on {job.group_of(rows[0]).label}"
    return None
