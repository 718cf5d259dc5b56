"""The critical path for people: its longest parts, and on the page one step of it in time."""

from collections.abc import Callable

import pandas as pd

from msprof_cli.catalogue import cause_name
from msprof_cli.report.blocks import Block, Column, OnPage, Strips, Table
from msprof_cli.report.model import Report
from msprof_cli.words import duration

from ..describe import path_names

_FEW_ROWS = 5
# A page has room for a track for each of this many ranks.
_MOST_RANKS = 8
_TONES = {"compute": "compute", "copy": "copy", "transfer": "comm", "peer_wait": "comm"}


def path_blocks(report: Report, spans: Callable[[], tuple[str, pd.DataFrame]] | None) -> list[Block]:
    path = report.tables["critical_path"]
    if spans is None or path.empty:
        return []
    keys = ["rank", "path", "cause"] if path["rank"].nunique() > 1 else ["path", "cause"]
    rows = path.groupby(keys, as_index=False)[["path_ns"]].sum().sort_values("path_ns", ascending=False)
    rows = rows.assign(cause=rows["cause"].map(cause_name), share=rows["path_ns"] / report.summary["wall_ns"])
    columns = [Column(key, "module" if key == "path" else key, keep_end=key == "path") for key in keys]
    columns += [Column("path_ns", "time"), Column("share", "share")]
    table = Table("The critical path: what the step waits for", rows, columns, brief=_FEW_ROWS)
    return [table, OnPage(lambda: [_chart(*spans())])]


def _chart(step: str, spans: pd.DataFrame) -> Strips:
    times = (spans["end"] - spans["start"]).groupby(spans["rank"]).sum()
    track = ("rank " + spans["rank"].astype(str)).where(spans["rank"].isin(times.nlargest(_MOST_RANKS).index), "others")
    rows = spans.assign(
        strip=f"Step {spans['step'].iloc[0]}: {duration(times.sum())}",
        track=track,
        level=0,
        name=path_names(spans),
        tone=spans["cause"].map(_TONES).fillna("idle"),
        key=-1,
    )
    details = pd.DataFrame({"key": []}, dtype=int)
    hint = "At each instant, the one thing that the end of the step was waiting for."
    return Strips(
        f"The critical path of {step[0].lower()}{step[1:]}", rows.sort_values(["rank", "start"]), details, [], hint
    )
