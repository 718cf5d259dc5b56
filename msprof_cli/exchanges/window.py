"""The few ranks and calls around the first finding, which the view and the graph show."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from msprof_cli.catalogue import phrase
from msprof_cli.exchanges.analysis import Analysis
from msprof_cli.exchanges.findings import HANG_KINDS, api_name, describe_call, describe_place, innermost
from msprof_cli.exchanges.waits import find_waits
from msprof_cli.findings import Finding
from msprof_cli.trace.calls import NONE
from msprof_cli.words import duration

# So many lanes and calls fit on a page. Culprits take at most half of the lanes, so that their partners are seen too.
_MOST_RANKS, _CALLS_BEFORE, _CALLS_AFTER = 16, 8, 5
# So many ranks and calls fit side by side in a terminal. Here too, culprits take at most half.
_CLOSE_RANKS, _CLOSE_BEFORE, _CLOSE_AFTER = 4, 2, 1
# More arrows than this from each waiting call would hide those that point at a culprit.
_MOST_AWAITED = 2


class ShownCall(NamedTuple):
    """A call, or a stand-in for what a finding blames on a rank where that is none of its communication calls."""

    row: int
    """`NONE` for a stand-in."""
    rank: int
    offset: int
    """Counts the rank's calls from the one at which the finding shows there."""
    link: int
    """Its exchange. A stand-in has the one that it is missing from, or a negative number of its own."""
    label: str
    note: str | None
    detail: str
    status: str
    """Only what the finding names is `blamed`."""
    awaits: list[int]
    """For the call in which a rank is stuck, the ranks that it waits for."""


class CallWindow(NamedTuple):
    calls: pd.DataFrame
    """The fields of `ShownCall`, and a `position` that the calls of an exchange share. The culprits come first."""
    close_ranks: list[int]
    """The ranks to set side by side. There are none if the finding does not show in single calls."""
    close_calls: pd.DataFrame
    """The calls of those ranks that are nearest to the finding."""


def choose_window(analysis: Analysis, finding: Finding | None) -> CallWindow:
    calls = pd.DataFrame(list(_WindowChooser(analysis, finding).calls()), columns=list(ShownCall._fields))
    calls["position"] = _positions(calls)
    if finding is None or finding.kind == "slow_link":
        return CallWindow(calls, [], calls[:0])
    if finding.kind == "late_rank" and analysis.job.dumps.keys().isdisjoint(finding.ranks):
        return CallWindow(calls, [], calls[:0])
    surplus = calls["rank"][calls["status"] == "blamed"].unique().tolist()[_CLOSE_RANKS // 2 :]
    surplus_last = sorted(calls["rank"].unique().tolist(), key=lambda rank: rank in surplus)
    ranks = sorted(surplus_last[:_CLOSE_RANKS])
    close = calls[calls["rank"].isin(ranks)]
    centres = close["position"][close["offset"] == 0]
    last = max(centres.max(), centres.min() + _CLOSE_AFTER)
    return CallWindow(calls, ranks, close[close["position"].between(centres.min() - _CLOSE_BEFORE, last)])


def _positions(calls: pd.DataFrame) -> "pd.Series[int]":
    """The calls of an exchange share a position, as far as each rank's own order allows."""
    calls = calls.sort_values(["rank", "offset"])
    position = calls["offset"]
    for _ in range(calls["offset"].nunique()):
        latest = position.groupby(calls["link"]).transform("max")
        if latest.equals(position):
            break
        position = (latest - calls["offset"]).groupby(calls["rank"]).cummax() + calls["offset"]
    return position.rank(method="dense").astype(int)


class _WindowChooser:
    def __init__(self, analysis: Analysis, finding: Finding | None) -> None:
        self.analysis, self.exchanges, self.job = analysis, analysis.exchanges, analysis.job
        self.finding = finding or Finding("")
        self.named_rows = [int(row) for row in self.finding.rows]
        self.culprits = self.finding.ranks[: _MOST_RANKS // 2] if self.named_rows else []
        self.flawed = self.job.is_flawed("sent") | self.job.is_flawed("received")
        awaited = find_waits(analysis.absences).awaited if self.finding.kind in HANG_KINDS else {}
        is_blind = self.job["blind"][self.exchanges.first_row]
        self.awaited = {int(exchange): ranks for exchange, ranks in awaited.items() if not is_blind[exchange]}

    def calls(self) -> Iterator[ShownCall]:
        job, exchanges, named = self.job, self.exchanges, self.named_rows
        together = exchanges.with_row(named[0]).tolist() if named else []
        centres = {job.rank_of(row): row for row in [*reversed(named), *together]}
        due = [rank for row in named for rank in exchanges.lacking(exchanges.of_row[row]) if rank in job.dumps]
        ranks = list(dict.fromkeys([*self.culprits, *job.ranks_of(together), *due, *job.dumps]))
        calls_after = _CALLS_AFTER if named else _CALLS_BEFORE + _CALLS_AFTER
        for rank in ranks[:_MOST_RANKS]:
            rows = job.rows_of(rank)
            centre = centres[rank] if rank in centres else self._nearest(rows)
            stand_in = self._stand_in(rank, centre) if rank in self.culprits else None
            if stand_in:
                yield stand_in
            for row in range(max(rows.start, centre - _CALLS_BEFORE), min(rows.stop, centre + calls_after)):
                call = self._show(row, row - centre)
                if stand_in and row >= centre:
                    call = call._replace(offset=call.offset + 1)
                elif rank in self.culprits and row == centre:
                    call = call._replace(status="blamed")
                yield call

    def _nearest(self, rows: range) -> int:
        """On a rank outside the finding's exchange: its first call that is stuck, else the first that is no earlier."""
        if not self.named_rows:
            return rows.start
        job, of_row, anchor, candidates = self.job, self.exchanges.of_row, self.named_rows[0], np.asarray(rows, int)
        stuck = candidates[job["unfinished"][candidates] & (job["step"][candidates] == job["step"][anchor])]
        later = candidates[of_row[candidates] >= of_row[anchor]]
        if len(stuck) and (job["unfinished"][anchor] or not len(later)):
            return int(stuck[0])
        return int(later[0]) if len(later) else rows.stop

    def _stand_in(self, rank: int, centre: int) -> ShownCall | None:
        job, finding = self.job, self.finding
        has_call = centre < job.rows_of(rank).stop
        label = "(died)" if finding.kind == "dead_rank" else "(no call)"
        if rank not in job.dumps:
            label = "(no dump)"
        stand_in = ShownCall(NONE, rank, 0, -1 - rank, label, None, label, "blamed", [])
        is_the_call = has_call and job.text("name", centre) == finding.call
        if finding.kind in ("overflow", "divergence") and finding.call and not is_the_call:
            detail = f"{finding.call}{describe_place(finding.path, finding.site)}"
            return stand_in._replace(label=finding.call, note=_file_and_line(finding.site), detail=detail)
        anchor = int(self.exchanges.of_row[self.named_rows[0]])
        missed = [anchor] if rank in self.exchanges.lacking(anchor) else []
        if has_call and (centre in self.named_rows or not missed):
            return None
        missed += [exchange for exchange, ranks in self.awaited.items() if rank in ranks]
        if not missed:
            return stand_in
        call = describe_call(job, self.exchanges.first_row[missed[0]])
        return stand_in._replace(link=missed[0], detail=str(phrase("described_call.missed", call=call)))

    def _show(self, row: int, offset: int) -> ShownCall:
        job, exchange = self.job, int(self.exchanges.of_row[row])
        op, label = job.text("op", row), api_name(job, row).lstrip("_")
        if job["peer"][row] >= 0:
            label = f"{op} {'>' if op == 'send' else '<'} {job['peer'][row]}"
        detail, awaited = describe_call(job, row), self.awaited.get(exchange, [])
        if awaited:
            detail = phrase("described_call.waiting", call=detail, ranks=awaited)
        awaits = []
        if offset == 0:  # Later calls are only queued behind this one.
            awaits = [rank for rank in awaited if rank in self.culprits] or awaited[:_MOST_AWAITED]
        note, status = self._note(row), self._status(row)
        return ShownCall(row, job.rank_of(row), offset, exchange, label, note, str(detail), status, awaits)

    def _status(self, row: int) -> str:
        if self.job["unfinished"][row]:
            return "unfinished"
        if self.analysis.disagreements.disputed[self.exchanges.of_row[row]]:
            return "disputed"
        if not self.exchanges.matched[row]:
            return "unmatched"
        if self.flawed[row]:
            return "flawed"
        timing = self.analysis.timing
        has_waited = self.finding.kind == "late_rank" and timing and timing.wait[row] > timing.noise_limit
        return "waited" if has_waited else "ok"

    def _note(self, row: int) -> str | None:
        """What tells the calls apart, for this kind of finding."""
        job, subject = self.job, self.finding.kind.removesuffix("_mismatch")
        if subject in ("shape", "dtype", "reduce_op"):
            return (job.text(subject, row) or "").removeprefix("torch.") or None
        if subject == "root":
            return f"root {job['root'][row]}" if job["root"][row] >= 0 else None
        if subject == "divergence":
            return None if np.isnan(job["precision_index"][row]) else f"index {job['precision_index'][row]:.2g}"
        if self.analysis.timing:
            return duration(self.analysis.timing.duration[row])
        site = innermost(job.text("site", row))
        if site and subject in ("call_order", "skipped_call", "extra_call", "op"):
            return _file_and_line(site)
        number = f" #{job['sequence'][row]}" if job["sequence"][row] >= 0 else ""
        return f"{job.group_of(row).label}{number}" if job["group"][row] >= 0 else None


def _file_and_line(frame: str | None) -> str | None:
    return frame.partition(" in ")[0] if frame else None
