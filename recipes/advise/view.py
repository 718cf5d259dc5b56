"""The `advise` report for people."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from msprof_cli.catalogue import cause_name
from msprof_cli.profile.mean_step import MeanStep
from msprof_cli.report.blocks import Block, Column, Facts, Item, Items, Table, Text, Verdict
from msprof_cli.report.model import Report
from msprof_cli.rules.wording import SMALLEST_SHARE
from msprof_cli.words import duration, numbered, percent

from ..describe import describe_profile, describe_steps

_MOST_CATEGORIES = 4


def view(evidence: MeanStep, report: Report) -> list[Block]:
    findings, ranks, wall = report.tables["findings"].to_dict("records"), report.tables["ranks"], evidence.wall
    is_divided = ranks["step_source"].iloc[0] != "capture"
    idle = percent(wall["idle_ns"] / (wall["wall_ns"] or 1))
    subject = "A step" if is_divided else "The capture"
    text = f"{subject} takes {duration(wall['wall_ns'])}, and the device is idle for {idle} of it."
    columns = [Column("what", "what"), Column("ns", "time"), Column("share", "share"), Column("ns", "", bar=True)]
    facts = [("Profile", f"{describe_profile(ranks)}; {describe_steps(ranks)}")]
    facts.append(("Roofline", report.summary["chip"] or "unknown, so shapes were not judged; give --chip"))
    return [
        Verdict(text) if findings else _without_findings(evidence, text),
        Items("What to try, the costliest first", [_item(row) for row in findings]),
        Table("Where the time goes", _time_rows(evidence), columns, whole=True, depth="depth"),
        Facts(facts),
        Text("More: `modules` for every module and kernel, and `inspect` for what the capture lacks.", "muted", False),
    ]


def _without_findings(evidence: MeanStep, text: str) -> Verdict:
    opaque = evidence.details[evidence.details["category"] == "graph replay"]
    if opaque["total_ns"].sum() > evidence.wall["wall_ns"] / 2:
        return Verdict(f"{text} The kernels inside its graph replays were not recorded, so they were not judged.")
    return Verdict(f"Nothing stands out. {text}", "good")


def _item(row: Mapping[Any, Any]) -> Item:
    cost = f"{'Up to ' * row['is_bound']}{duration(row['cost_ns'])} ({percent(row['share'])})"
    ranks = f", on {numbered('rank', row['ranks'])}" if row["ranks"] else ""
    return Item(f"{cost}. {row['message']}{ranks}.", [*row["evidence"], f"Try: {row['advice']}"])


def _time_rows(evidence: MeanStep) -> pd.DataFrame:
    wall, kernels = evidence.wall, evidence.details[evidence.details["kind"] == "compute"]
    categories = kernels.groupby("category")["total_ns"].sum()
    # Kernels on several streams overlap, so their times are scaled to the time in which any ran.
    categories *= wall["compute_ns"] / (categories.sum() or 1)
    parts: dict[str, tuple[float, Any]] = {
        "compute": (wall["compute_ns"], categories.nlargest(_MOST_CATEGORIES)),
        "exposed communication": (wall["exposed_comm_ns"], {"waiting for peers": wall["peer_wait_ns"]}),
        "exposed copies": (wall["exposed_copy_ns"], {}),
        "idle": (wall["idle_ns"], evidence.idle.sort_values(ascending=False).rename(cause_name)),
    }
    rows = []
    for what, (ns, inside) in parts.items():
        rows += [(what, 0, ns)] * (ns > 0)
        rows += [(name, 1, own) for name, own in inside.items() if own >= SMALLEST_SHARE * wall["wall_ns"]]
    table = pd.DataFrame(rows, columns=["what", "depth", "ns"])
    return table.assign(share=table["ns"] / (wall["wall_ns"] or 1))
