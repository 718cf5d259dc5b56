"""Exchanges whose members did not make the same call."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from msprof_cli.arrays import Array
from msprof_cli.catalogue import phrase
from msprof_cli.exchanges.findings import MOST_CANDIDATES, api_name, describe_call, finding_at
from msprof_cli.exchanges.job import first_rows, number_rows
from msprof_cli.exchanges.pairing import Exchanges
from msprof_cli.exchanges.precedent import Precedents, site_codes
from msprof_cli.findings import Finding
from msprof_cli.readers.flight.entries import UNKNOWN_OP
from msprof_cli.trace.calls import NONE

_ARGUMENTS = ("root", "reduce_op", "dtype", "shape")
# Calls are often made through a helper, so sites are compared by their own line, with their caller's, and whole.
_SITE_DEPTHS = (1, 2, None)
# A call that was put off comes within so many calls. Further on, a like call is more likely that of the next layer.
_LOOK_AHEAD = 8
# Weighing a camp costs several passes over all calls, and every rank may be a camp of its own.
_MOST_TIED_CAMPS = 8


class Disagreements:
    def __init__(self, exchanges: Exchanges, precedents: Precedents) -> None:
        self.exchanges, self.job, self.precedents = exchanges, exchanges.job, precedents
        job = self.job
        self._codes = {"op": np.where(job["p2p"] | job.is_op(UNKNOWN_OP), NONE, job["op"])}
        self._codes |= {name: job[name] for name in _ARGUMENTS}
        self._differs = {name: exchanges.varies(codes) for name, codes in self._codes.items()}
        depths = () if job.family.timed else _SITE_DEPTHS
        self._sites = [np.where(job["p2p"], NONE, site_codes(job, depth)) for depth in depths]
        self._misplaced = [self._find_misplaced(sites) for sites in self._sites]
        self._differs["site"] = np.any([np.zeros(len(exchanges.size), bool), *self._misplaced], axis=0)
        self.disputed: Array = np.logical_or.reduce(list(self._differs.values())) & exchanges.is_exact

    @cached_property
    def _next(self) -> Array:
        """The same rank's next call in the same stream."""
        lanes = number_rows(self.exchanges.stream, self.job["rank"])
        order = np.argsort(lanes, kind="stable")
        following = np.full(len(lanes), NONE)
        following[order[:-1]] = np.where(lanes[order[1:]] == lanes[order[:-1]], order[1:], NONE)
        return following

    def _find_misplaced(self, sites: Array) -> Array:
        """Exchanges made from different lines, where that is not just how the program is written.

        `if rank == 0: ... else: ...` is common. So the lines must be ones from which whole groups call elsewhere,
        or one rank's line must be the one from which another makes its next call.
        """
        exchanges, job = self.exchanges, self.job
        varies = exchanges.varies(sites)
        if not varies.any():
            return varies
        is_shared = np.zeros(sites.max() + 2, bool)  # The last place is that of an unknown site.
        is_shared[sites[~varies[exchanges.of_row] & exchanges.matched]] = True
        misplaced = exchanges.varies(np.where(is_shared[sites], sites, NONE))

        next_sites = np.where(self._next >= 0, sites[self._next], NONE)
        # The root and the rest often call from two lines, and trade them when the root moves on.
        root_moves = job["rooted"] & ((job["root"] == NONE) | (job["root"] != job["root"][self._next]))
        rows = np.flatnonzero(varies[exchanges.of_row] & (sites >= 0))
        exchange_keys = exchanges.of_row[rows] * len(is_shared)
        is_behind = (next_sites[rows] >= 0) & (next_sites[rows] != sites[rows]) & ~root_moves[rows]
        is_behind &= np.isin(exchange_keys + next_sites[rows], exchange_keys + sites[rows])
        misplaced[exchanges.of_row[rows[is_behind]]] = True
        return misplaced

    def findings(self) -> list[Finding]:
        """The first dispute of each sort in each stream. Later ones of that sort mostly repeat it."""
        disputed = np.flatnonzero(self.disputed)
        streams = self.exchanges.stream[self.exchanges.first_row[disputed]]
        sorts = number_rows(streams, *(differs[disputed] for differs in self._differs.values()))
        return [self._diagnose(exchange) for exchange in np.sort(disputed[first_rows(sorts)])[:MOST_CANDIDATES]]

    def _diagnose(self, exchange: int) -> Finding:
        """The members fall into camps by what they called. One camp is right, and the others are at fault."""
        job, rows = self.job, self.exchanges.rows(exchange)
        fields = [name for name in self._codes if self._differs[name][exchange]]
        # Of the depths at which the sites differ, only the shallowest is needed.
        sites = [sites for sites, misplaced in zip(self._sites, self._misplaced, strict=True) if misplaced[exchange]][
            :1
        ]
        telling = sites[0] if sites and "op" not in fields else self._codes[fields[0]]
        camps: dict[int, list[int]] = defaultdict(list)
        for row in rows[telling[rows] >= 0].tolist():
            camps[telling[row]].append(row)
        right, certain = self._right_camp(list(camps.values()))
        wrong = [row for camp in camps.values() if camp is not right for row in camp]

        name, figures = self._explain(wrong[0], right[0], fields, sites)
        figures |= {"wrong": job.ranks_of(wrong), "right": job.ranks_of(right)}
        culprits = job.ranks_of(wrong if certain else wrong + right)
        finding = finding_at(job, wrong[0], name, culprits, certain=certain, **figures)
        if certain and len(right) <= len(wrong):
            finding.evidence.append(phrase("corroboration.precedent", ranks=job.ranks_of(right)))
        return finding

    def _right_camp(self, camps: list[list[int]]) -> tuple[list[int], bool]:
        """The camp that is right, and whether that is certain: by vote, then by precedent, then by usual arguments."""
        most = max(map(len, camps))
        largest = [camp for camp in camps if len(camp) == most][:_MOST_TIED_CAMPS]
        if len(largest) == 1:
            return largest[0], True
        rows, ignored = [camp[0] for camp in largest], self.disputed[self.exchanges.of_row]
        strays = self.precedents.strays(rows, ignored)
        if len(strays) == len(rows) - 1:
            return next(camp for camp in largest if camp[0] not in strays), True
        if not self.job.whole_logs and len(set(self.job["site"][rows].tolist())) > 1:
            return largest[0], False  # A ring buffer may have dropped the other line's earlier calls.
        uses = [self._count_uses(row, ignored) for row in rows]
        return largest[uses.index(max(uses))], sum(count > 0 for count in uses) == 1

    def _count_uses(self, row: int, ignored: Array) -> int:
        """How often the call's line is called with its arguments without dispute; 0 where lines are not known."""
        alike = ~ignored & (self.job["site"] >= 0)
        for name in ("site", "op", "shape", "dtype", "reduce_op"):
            alike &= self.job[name] == self.job[name][row]
        return int(alike.sum())

    def _explain(self, wrong: int, right: int, fields: Sequence[str], sites: list[Array]) -> tuple[str, dict[str, Any]]:
        """The name of the finding, and the figures that go with it."""
        job = self.job
        if elsewhere := find_on_other_group(self.exchanges, wrong):
            return "group_mismatch", elsewhere
        if slip := self._name_slip(wrong, right, fields, sites):
            return slip, {"due": describe_call(job, right)}
        argument = fields[0]
        figures: dict[str, Any]
        if argument == "root":
            figures = {"passed": int(job["root"][wrong]), "expected": int(job["root"][right])}
        else:
            figures = {"passed": job.text(argument, wrong), "expected": job.text(argument, right)}
        if api_name(job, wrong) == api_name(job, right):
            return f"{argument}_mismatch", figures
        return f"{argument}_mismatch.other_api", figures | {"api": api_name(job, right)}

    def _calls_from(self, row: int, columns: list[Array]) -> list[tuple[int, ...]]:
        """This call and the rank's next few in its stream, each as its codes in the columns."""
        rows = [row]
        while len(rows) <= _LOOK_AHEAD and self._next[rows[-1]] >= 0:
            rows.append(int(self._next[rows[-1]]))
        return [tuple(codes[row] for codes in columns) for row in rows]

    def _name_slip(self, wrong: int, right: int, fields: Sequence[str], sites: list[Array]) -> str | None:
        """Tell a skipped, added or moved call by what each side went on to do. None if only an argument is wrong."""
        columns = [self._codes[name] for name in fields] + sites
        made, due = self._calls_from(wrong, columns), self._calls_from(right, columns)
        rest_agrees = made[1:] == due[1:]
        same_call = "op" not in fields and not sites
        if rest_agrees and same_call:
            return None
        is_early, is_late = made[0] in due[1:], due[0] in made[1:]
        if is_early and is_late and sorted(made[: len(due)]) == sorted(due[: len(made)]):
            return "call_order.swapped"
        if is_early and not rest_agrees and (len(made) > 1 or not same_call):
            return "skipped_call"
        if same_call:
            return None
        if is_late and not rest_agrees:
            return "extra_call"
        if any(self.precedents.same_call(wrong, row) for row in self.precedents.usual_next(right)):
            return "call_order.too_early"
        return "op_mismatch" if "op" in fields else "call_order"


def find_on_other_group(exchanges: Exchanges, row: int) -> dict[str, Any] | None:
    """The figures of a `group_mismatch`, if other ranks wait for this call, from the same line, on another group."""
    job = exchanges.job
    if job["site"][row] < 0 or job["p2p"][row]:
        return None
    alike = (job["site"] == job["site"][row]) & (job["op"] == job["op"][row]) & (job.scope == job.scope[row])
    alike &= (job["group"] != job["group"][row]) & exchanges.incomplete[exchanges.of_row]
    for exchange in np.unique(exchanges.of_row[alike])[:MOST_CANDIDATES]:
        if job["rank"][row] in exchanges.lacking(exchange):
            rows = exchanges.rows(exchange)
            return {"others": job.ranks_of(rows), "group": job.group_of(rows[0]).label}
    return None
