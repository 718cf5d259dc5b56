"""The few ranks and calls around the first finding that the view and the graph show."""

import numpy as np
import pandas as pd

from msprof_cli.findings import Finding
from msprof_cli.report.formatting import duration
from msprof_cli.trace.calls import NONE

from .analysis import Analysis
from .job import Job
from .summaries import is_flawed
from .wording import api_text, call_text, innermost

_MOST_RANKS = 16
_BEFORE, _AFTER = 8, 5
_COLUMNS = ("row", "rank", "offset", "link", "label", "note", "detail", "status")


def window_table(analysis: Analysis, finding: Finding | None) -> pd.DataFrame:
    """`offset` counts each rank's calls from the one at which the finding shows there. The culprits come first.

    A culprit that got no further has a stand-in there, whose `row` is `NONE`.
    """
    job, exchanges = analysis.job, analysis.exchanges
    anchor = finding.rows[0] if finding and len(finding.rows) else None
    together = {} if anchor is None else {int(job["rank"][row]): int(row) for row in exchanges.with_row(anchor)}
    culprits = finding.ranks[: _MOST_RANKS // 2] if finding and anchor is not None else []
    due = [rank for row in (finding.rows if finding else ()) for rank in exchanges.lacking(exchanges.of_row[row])]
    ranks = list(dict.fromkeys([*culprits, *together, *(rank for rank in due if rank in job.dumps), *job.dumps]))
    flawed = is_flawed(job, "sent") | is_flawed(job, "received")
    rows: list[tuple[object, ...]] = []
    for rank in ranks[:_MOST_RANKS]:
        own = job.rows_of(rank)
        centre = together[rank] if rank in together else _nearest(analysis, own, anchor)
        if rank in culprits and centre == own.stop:
            label = "(no call)" if rank in job.dumps else "(no dump)"
            rows.append((NONE, rank, 0, -1 - rank, label, None, label, "blamed"))
        for row in range(max(own.start, centre - _BEFORE), min(own.stop, centre + _AFTER + (anchor is None) * _BEFORE)):
            status = "blamed" if rank in culprits and row == centre else _status(analysis, row)
            status = "flawed" if status == "ok" and flawed[row] else status
            texts = _label(job, row), _note(analysis, row, finding), call_text(job, row)
            rows.append((row, rank, row - centre, int(exchanges.of_row[row]), *texts, status))
    return pd.DataFrame(rows, columns=list(_COLUMNS))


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
