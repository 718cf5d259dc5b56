"""The `history` report for people: the latest run first."""

import pandas as pd

from msprof_cli.report.blocks import Block, Column, Table, Text, Trend, Verdict, declared_columns
from msprof_cli.report.model import Report
from msprof_cli.words import counted, duration, percent

from .changes import NO_LIKE_STEPS, OTHER_MIX, OTHER_WORK, SAME_MIX

_MOST_MODULES = 8  # Each has a chart and a table, so more would bury the first.
_WHEN = Column("when", "time (UTC)")
_LABELS = Column("labels", "labels")
_CHANGE = Column("change_share", "change", signed=True)
_NOTE = Column("note", "note")
_WHY_NO_CHANGE = {
    NO_LIKE_STEPS: " The one before has no like steps to set against it.",
    OTHER_WORK: " The one before does other work, so no change is given. Choose like runs with --label.",
}


def view(report: Report) -> list[Block]:
    if "modules" in report.tables:
        return _modules(_with_readable_cells(report.tables["modules"]))
    runs = _with_readable_cells(report.tables["runs"])
    times = declared_columns("history", "runs", "device_ns", "wall_ns")
    optional = [Column("ratio", "ratio"), Column("gate", "gate"), _NOTE, _LABELS]
    columns = [_WHEN, times[0], _CHANGE, times[1], *_non_empty(runs, optional)]
    return [
        Verdict(_sentence("Device time", runs, "device_ns")),
        Trend("Time per step", runs, ["when", "labels"], times),
        Table("Runs, per step, the latest first", runs.iloc[::-1], columns),
    ]


def _modules(rows: pd.DataFrame) -> list[Block]:
    groups = sorted(rows.groupby(["path", "phase"]), key=lambda group: -group[1]["total_ns"].max())
    total = Column("total_ns", "total")
    blocks: list[Block] = []
    for (path, phase), runs in groups[:_MOST_MODULES]:
        suffix = ", backward" if phase == "backward" else ""
        if not blocks:
            blocks.append(Verdict(_sentence("/".join(str(path).split("/")[-2:]) + suffix, runs, "total_ns")))
        columns = [_WHEN, total, _CHANGE, Column("total_ns", "", bar=True), *_non_empty(runs, [_NOTE, _LABELS])]
        blocks.append(Trend(f"{path}{suffix}", runs, ["when", "labels"], [total]))
        blocks.append(Table(f"{path}{suffix}", runs.iloc[::-1], columns))
    if hidden := len(groups[_MOST_MODULES:]):
        blocks.append(
            Text(f"and {counted(hidden, 'smaller module')} (the table `modules` of the JSON report has all)", "muted")
        )
    return blocks


def _with_readable_cells(rows: pd.DataFrame) -> pd.DataFrame:
    labels = rows["labels"].map(lambda pairs: " ".join(pairs) or None)
    note = rows["change_basis"].where(rows["change_basis"] != SAME_MIX).where(rows["per_step"], "whole capture")
    return rows.assign(note=note, when=pd.to_datetime(rows["created_at"]).dt.strftime("%Y-%m-%d %H:%M"), labels=labels)


def _non_empty(rows: pd.DataFrame, columns: list[Column]) -> list[Column]:
    return [column for column in columns if rows[column.key].notna().any()]


def _sentence(subject: str, runs: pd.DataFrame, time: str) -> str:
    latest = runs.iloc[-1]
    if pd.isna(latest[time]):
        return f"{subject}: the latest run has no figure."
    unit = "per step in the latest run" if latest["per_step"] else "in the latest run's whole capture"
    text = f"{subject} is {duration(latest[time])} {unit}"
    if pd.isna(latest["change_share"]):
        return f"{text}.{_WHY_NO_CHANGE.get(latest['change_basis'], '')}"
    text += ". The mix of steps changed; in like steps it is" if latest["change_basis"] == OTHER_MIX else ":"
    text += f" {percent(latest['change_share'], signed=True)} on the one before"
    if runs[time].count() > 2 and pd.notna(latest["overall_share"]):
        text += f", {percent(latest['overall_share'], signed=True)} on the first of {runs[time].count():,}"
    return f"{text}."
