"""The `advise` report for people."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pandas as pd

from msprof_cli.profile.weights import MeanStep
from msprof_cli.report.blocks import Block, Column, Facts, Item, Items, OnPage, Table, Text, Verdict
from msprof_cli.report.model import Report
from msprof_cli.rules.gains import TOGETHER
from msprof_cli.trace.model import SUMMARY_FORMATS
from msprof_cli.words import duration, in_a_sentence, numbered, percent

from ..describe import describe_gain, describe_hold, describe_profile, describe_steps, describe_wall, gain_together
from ..trees import trees_of_mean_step
from .path import path_blocks

_TIME_COLUMNS = [Column("what", "what"), Column("ns", "time"), Column("share", "share"), Column("ns", "", bar=True)]


def view(
    report: Report, *, spans: Callable[[], tuple[str, pd.DataFrame]] | None, step: MeanStep, times: pd.DataFrame
) -> list[Block]:
    idle_share = step.wall["idle_ns"] / (step.wall["wall_ns"] or 1)
    is_opaque = step.details["total_ns"][step.details["category"] == "graph replay"].sum() > step.wall["wall_ns"] / 2
    findings, ranks = report.tables["findings"].to_dict("records"), report.tables["ranks"]
    subject = "The capture" if ranks["step_source"].iloc[0] == "capture" else "A step"
    wall = duration(report.summary["wall_ns"])
    text = f"{subject} takes {describe_wall(report.summary['wall_ns'], step.profile.timeline)}"
    hold = describe_hold(report)
    text += f".{hold}" if hold else f", and the device is idle for {percent(idle_share)} of it."
    if ranks["format"].iloc[0] in SUMMARY_FORMATS:
        verdict = Verdict(f"The kernels take {wall} in all. A summary shows neither steps nor idle time.")
    elif findings:
        verdict = Verdict(text)
    elif is_opaque:
        verdict = Verdict(f"{text} The kernels inside its graph replays were not recorded, so they were not judged.")
    else:
        verdict = Verdict(f"Nothing stands out. {text}", "good")
    items = [_item(row, step.recorded_wall_ns) for row in findings]
    roofline = report.summary["chip"] or "unknown, so shapes were not judged; run again with `--chip`"
    if step.details["shape"].isna().all():
        roofline = "not judged, since the capture has no shapes"
    return [
        *_what_if(report.summary),
        verdict,
        Items("What to try, the largest gain first", items, unfolded=TOGETHER),
        *gain_together(report, step.recorded_wall_ns),
        Table("Where the time goes", times, _TIME_COLUMNS, whole=True, depth="depth"),
        *path_blocks(report, spans),
        OnPage(lambda: trees_of_mean_step(step)),
        Facts([("Profile", f"{describe_profile(ranks)}; {describe_steps(ranks)}"), ("Roofline", roofline)]),
        Text("More: `modules` for every module and kernel, and `inspect` for what the capture lacks.", "muted", False),
    ]


def _what_if(summary: Mapping[str, Any]) -> Iterator[Block]:
    if summary["what_if_ns"] is not None:
        wall_ns, change_ns = summary["wall_ns"], summary["what_if_ns"] - summary["wall_ns"]
        change = f"{duration(change_ns, signed=True)} ({percent(change_ns / (wall_ns or 1), signed=True)})"
        supposed = in_a_sentence(summary["what_if"])
        yield Verdict(f"Replayed with {supposed}, a step would take {duration(summary['what_if_ns'])}: {change}.")


def _item(row: Mapping[Any, Any], wall_ns: float) -> Item:
    is_named = row["kind"] == "late_rank" or not row["ranks"]
    ranks = "" if is_named else f", on {numbered('rank', row['ranks'])}"
    return Item(f"{describe_gain(row, wall_ns)}. {row['message']}{ranks}.", [*row["evidence"], f"Try: {row['advice']}"])
