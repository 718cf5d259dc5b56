"""The `advise` report for people."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from msprof_cli.report.blocks import Block, Column, Facts, Item, Items, Table, Text, Verdict
from msprof_cli.report.model import Report
from msprof_cli.words import duration, numbered, percent

from ..describe import describe_profile, describe_steps

_TIME_COLUMNS = [Column("what", "what"), Column("ns", "time"), Column("share", "share"), Column("ns", "", bar=True)]


def view(report: Report, *, times: pd.DataFrame, idle_share: float, is_opaque: bool) -> list[Block]:
    """`is_opaque` says that most of the step is in graph replays whose kernels were not recorded."""
    findings, ranks = report.tables["findings"].to_dict("records"), report.tables["ranks"]
    subject = "The capture" if ranks["step_source"].iloc[0] == "capture" else "A step"
    wall = duration(report.summary["wall_ns"])
    text = f"{subject} takes {wall}, and the device is idle for {percent(idle_share)} of it."
    if findings:
        verdict = Verdict(text)
    elif is_opaque:
        verdict = Verdict(f"{text} The kernels inside its graph replays were not recorded, so they were not judged.")
    else:
        verdict = Verdict(f"Nothing stands out. {text}", "good")
    roofline = report.summary["chip"] or "unknown, so shapes were not judged; give --chip"
    return [
        verdict,
        Items("What to try, the costliest first", [_item(row) for row in findings]),
        Table("Where the time goes", times, _TIME_COLUMNS, whole=True, depth="depth"),
        Facts([("Profile", f"{describe_profile(ranks)}; {describe_steps(ranks)}"), ("Roofline", roofline)]),
        Text("More: `modules` for every module and kernel, and `inspect` for what the capture lacks.", "muted", False),
    ]


def _item(row: Mapping[Any, Any]) -> Item:
    cost = f"{duration(row['cost_ns'])} ({percent(row['share'])})"
    if row["is_bound"]:
        cost = f"Up to {cost}"
    ranks = f", on {numbered('rank', row['ranks'])}" if row["ranks"] else ""
    return Item(f"{cost}. {row['message']}{ranks}.", [*row["evidence"], f"Try: {row['advice']}"])
