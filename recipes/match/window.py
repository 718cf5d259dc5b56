"""The few ranks and calls around the first finding that the view and the graph show."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from msprof_cli.exchanges.analysis import Analysis
from msprof_cli.exchanges.findings import HANG_KINDS
from msprof_cli.exchanges.job import Job
from msprof_cli.exchanges.summaries import is_flawed
from msprof_cli.exchanges.waits import find_waits
from msprof_cli.exchanges.wording import api_text, call_text, innermost, place_text, ranks_text
from msprof_cli.findings import Finding
from msprof_cli.trace.calls import NONE
from msprof_cli.words import duration

_MOST_RANKS = 16
_MOST_AWAITED = 2
_BEFORE, _AFTER = 8, 5
_ONSET_KINDS = ("overflow", "divergence")
_COLUMNS = ("row", "rank", "offset", "link", "label", "note", "detail", "status", "awaits")


class _StandIn(NamedTuple):
    """What a finding blames on a rank, where that is none of its communication calls."""

    link: int
    """The exchange that it is missing from, or a negative number of its own."""
    label: str
    note: str | None
    detail: str


def window_table(analysis: Analysis, finding: Finding | None) -> pd.DataFrame:
    """`offset` counts each rank's calls from the one at which the finding shows there. The culprits come first.

    Only what the finding names is `blamed`. A stand-in for that has the `row` `NONE`. For the call in
    which a rank is stuck, `awaits` lists those that it waits for.
    """
    job, exchanges = analysis.job, analysis.exchanges
    named = [int(row) for row in finding.rows] if finding else []
    anchor = named[0] if named else None
    together = [] if anchor is None else exchanges.with_row(anchor).tolist()
    centres = {int(job["rank"][row]): row for row in [*named[::-1], *together]}
    culprits = finding.ranks[: _MOST_RANKS // 2] if finding and named else []
    due = [rank for row in named for rank in exchanges.lacking(exchanges.of_row[row]) if rank in job.dumps]
    ranks = list(dict.fromkeys([*culprits, *job["rank"][together].tolist(), *due, *job.dumps]))
    waits = _waits(analysis) if finding and finding.kind in HANG_KINDS else {}
    flawed = is_flawed(job, "sent") | is_flawed(job, "received")
    rows: list[tuple[object, ...]] = []
    for rank in ranks[:_MOST_RANKS]:
        own = job.rows_of(rank)
        centre = centres[rank] if rank in centres else _nearest(analysis, own, anchor)
        stand_in = _stand_in(analysis, finding, rank, centre, waits) if finding and rank in culprits else None
        if stand_in:
            rows.append((NONE, rank, 0, *stand_in, "blamed", []))
        for row in range(max(own.start, centre - _BEFORE), min(own.stop, centre + _AFTER + (anchor is None) * _BEFORE)):
            status = "blamed" if rank in culprits and row == centre and not stand_in else _status(analysis, row)
            status = "flawed" if status == "ok" and flawed[row] else status
            link, offset = int(exchanges.of_row[row]), row - centre + bool(stand_in and row >= centre)
            awaited = waits.get(link, [])
            detail = call_text(job, row) + (f", waiting for {ranks_text(awaited)}" if awaited else "")
            texts = _label(job, row), _note(analysis, row, finding), detail
            # Later calls are only queued behind this one.
            awaits = _foremost(awaited, culprits) if row == centre else []
            rows.append((row, rank, offset, link, *texts, status, awaits))
    return pd.DataFrame(rows, columns=list(_COLUMNS))


def _foremost(awaited: list[int], culprits: list[int]) -> list[int]:
    """The culprits among the awaited ranks, or else a few of the others."""
    return [rank for rank in awaited if rank in culprits] or awaited[:_MOST_AWAITED]


def _waits(analysis: Analysis) -> dict[int, list[int]]:
    """For each exchange that hangs, the ranks that the findings take it to wait for."""
    awaited, blind = find_waits(analysis.absences).awaited, analysis.job["blind"][analysis.exchanges.first_row]
    return {int(exchange): ranks for exchange, ranks in awaited.items() if ranks and not blind[exchange]}


def _stand_in(
    analysis: Analysis, finding: Finding, rank: int, centre: int, waits: Mapping[int, list[int]]
) -> _StandIn | None:
    job, exchanges = analysis.job, analysis.exchanges
    has_call = centre < job.rows_of(rank).stop
    if finding.kind in _ONSET_KINDS and finding.call and not (has_call and job.text("name", centre) == finding.call):
        site = finding.site and finding.site.partition(" in ")[0]
        return _StandIn(-1 - rank, finding.call, site, finding.call + place_text(finding.path, finding.site))
    anchor = int(exchanges.of_row[finding.rows[0]])
    missed = [anchor] if rank in exchanges.lacking(anchor) else []
    if has_call and (centre in finding.rows or not missed):
        return None
    missed += [exchange for exchange, ranks in waits.items() if rank in ranks]
    label = "(no dump)" if rank not in job.dumps else "(died)" if finding.kind == "dead_rank" else "(no call)"
    if not missed:
        return _StandIn(-1 - rank, label, None, label)
    return _StandIn(missed[0], label, None, f"Missing from {call_text(job, exchanges.first_row[missed[0]])}")


def _nearest(analysis: Analysis, own: range, anchor: int | None) -> int:
    """On a rank outside the anchor's exchange: its first call that is stuck, else the first that is no earlier."""
    if anchor is None:
        return own.start
    job, rows = analysis.job, np.asarray(own, int)
    nodes = analysis.exchanges.of_row
    stuck = rows[job["unfinished"][rows] & (job["step"][rows] == job["step"][anchor])]
    later = rows[nodes[rows] >= nodes[anchor]]
    waits_first = len(stuck) and (job["unfinished"][anchor] or not len(later))
    return int(stuck[0] if waits_first else later[0] if len(later) else own.stop)


def _status(analysis: Analysis, row: int) -> str:
    exchange = analysis.exchanges.of_row[row]
    if analysis.job["unfinished"][row]:
        return "unfinished"
    if analysis.disagreements.disputed[exchange]:
        return "disputed"
    return "unmatched" if analysis.exchanges.size[exchange] == 1 else "ok"


def _label(job: Job, row: int) -> str:
    if job["peer"][row] >= 0:
        return f"{job.text('op', row)} {'>' if job.text('op', row) == 'send' else '<'} {job['peer'][row]}"
    return api_text(job, row).lstrip("_")


def _note(analysis: Analysis, row: int, finding: Finding | None) -> str | None:
    """What tells the calls apart, for this kind of finding."""
    job, field = analysis.job, finding.kind.removesuffix("_mismatch") if finding else ""
    if field in ("shape", "dtype", "reduce_op"):
        return (job.text(field, row) or "").removeprefix("torch.") or None
    if field == "root":
        return f"root {job['root'][row]}" if job["root"][row] >= 0 else None
    if field == "divergence":
        return None if np.isnan(job["precision_index"][row]) else f"index {job['precision_index'][row]:.2g}"
    if analysis.timing:
        return duration(analysis.timing.duration[row])
    site = innermost(job.text("site", row))
    if site and field in ("call_order", "skipped_call", "extra_call", "op"):
        return site.partition(" in ")[0]
    number = f" #{job['sequence'][row]}" if job["sequence"][row] >= 0 else ""
    return f"{job.group_of(row).label}{number}" if job["group"][row] >= 0 else None
