"""The `history` report for people: the latest run first."""

import pandas as pd

from msprof_cli.errors import GATE_FAILED, UNUSABLE_INPUT
from msprof_cli.report.blocks import Block, Column, Table, Text, Trend, Verdict, declared_columns
from msprof_cli.report.model import Report
from msprof_cli.words import counted, duration, percent

_MOST_MODULES = 8  # Each has a chart and a table, so more would bury the first.
_GATES = {GATE_FAILED: "failed", UNUSABLE_INPUT: "error"}
_WHEN = Column("when", "time (UTC)")
_LABELS = Column("labels", "labels")
_CHANGE = Column("change_share", "change", signed=True)


def view(report: Report) -> list[Block]:
    if "modules" in report.tables:
        return _modules(_with_readable_cells(report.tables["modules"]))
    runs = _with_readable_cells(report.tables["runs"])
    runs = runs.assign(gate=runs["exit_status"].map(_GATES))
    times = declared_columns("history", "runs", "device_ns", "wall_ns")
    optional = [Column("ratio", "ratio"), Column("gate", "gate"), _LABELS]
    columns = [_WHEN, times[0], _CHANGE, times[1], *_non_empty(runs, optional)]
    return [
        Verdict(_sentence("Device time", runs["device_ns"])),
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
            blocks.append(Verdict(_sentence("/".join(str(path).split("/")[-2:]) + suffix, runs["total_ns"])))
        columns = [_WHEN, total, _CHANGE, Column("total_ns", "", bar=True), *_non_empty(runs, [_LABELS])]
        blocks.append(Trend(f"{path}{suffix}", runs, ["when", "labels"], [total]))
        blocks.append(Table(f"{path}{suffix}", runs.iloc[::-1], columns))
    if hidden := len(groups[_MOST_MODULES:]):
        blocks.append(Text(f"and {counted(hidden, 'smaller module')} (--table modules shows all)", "muted"))
    return blocks


def _with_readable_cells(rows: pd.DataFrame) -> pd.DataFrame:
    labels = rows["labels"].map(lambda pairs: " ".join(pairs) or None)
    return rows.assign(when=pd.to_datetime(rows["created_at"]).dt.strftime("%Y-%m-%d %H:%M"), labels=labels)


def _non_empty(rows: pd.DataFrame, columns: list[Column]) -> list[Column]:
    return [column for column in columns if rows[column.key].notna().any()]


def _sentence(subject: str, by_run: "pd.Series[float]") -> str:
    times = by_run.dropna().tolist()
    if pd.isna(by_run.iloc[-1]):
        return f"{subject}: the latest run has no figure."
    text = f"{subject} is {duration(times[-1])} per step in the latest run"
    if len(times) < 2 or not all(times):
        return f"{text}."
    text += f": {percent(times[-1] / times[-2] - 1, signed=True)} on the one before"
    if len(times) > 2:
        text += f", {percent(times[-1] / times[0] - 1, signed=True)} on the first of {len(times):,}"
    return f"{text}."
