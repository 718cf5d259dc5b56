"""The verdict, the findings, and the ranks side by side where they first part."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from msprof_cli.exchanges.findings import HANG_KINDS, KINDS
from msprof_cli.exchanges.wording import ranks_text
from msprof_cli.report.blocks import (
    Block,
    Column,
    Facts,
    HeatMap,
    Item,
    Items,
    Lanes,
    Table,
    Text,
    Verdict,
    declared_columns,
)
from msprof_cli.report.model import Report
from msprof_cli.words import counted, spans

from ..describe import stage_table

_SIDE_BY_SIDE = 4
_LINES_BEFORE, _LINES_AFTER = 2, 1
_MOST_CONSEQUENCES = 8
_MARKS = {"blamed": "> ", "unfinished": "? ", "disputed": "! ", "flawed": "* "}
_LEGEND = {"blamed": "at fault", "unfinished": "never finished", "disputed": "members disagree", "flawed": "NaN or Inf"}
_TONES = {"blamed": "bad", "unfinished": "waiting", "disputed": "odd", "flawed": "odd", "ok": "plain"}


def verdict(report: Report) -> str:
    summary, findings = report.summary, report.tables["findings"]
    if not len(findings):
        if not summary["exchanges"]:
            return "No fault found, but no call could be paired, so there was little to check."
        exchanges, ranks = counted(summary["exchanges"], "exchange"), counted(len(summary["ranks"]), "rank")
        unread = (
            f" The files of {ranks_text(summary['unreadable_ranks'])} could not be read."
            if summary["unreadable_ranks"]
            else ""
        )
        return f"No fault found in {exchanges} among {ranks}.{unread}"
    first = findings.iloc[0]
    step = "" if pd.isna(first["step"]) or first["kind"] in ("late_rank", "slow_link") else f", in step {first['step']}"
    if first["kind"] == "late_rank" and not (first["certain"] and len(summary["steps"]) > 2):
        who = ranks_text(first["ranks"]) if first["ranks"] else "a rank that was not captured"
        return f"The others wait for {who}" + ("." if first["certain"] else ", or for a rank behind.")
    if not first["ranks"]:
        return f"The job hangs on ranks that are not in the capture{step}."
    who = ranks_text(first["ranks"]).capitalize()
    if not first["certain"] and first["kind"] not in HANG_KINDS:
        who = f"One of {who.lower()}"
    if not first["certain"] and first["kind"] == "never_joined":
        step += ", but the cause may lie with another rank"
    return f"{who} {KINDS[first['kind']]['headline']}{step}."


def view(window: pd.DataFrame, report: Report) -> list[Block]:
    summary, tables = report.summary, report.tables
    findings = tables["findings"]
    headline = Verdict(
        verdict(report),
        "bad" if len(findings) else "good" if summary["exchanges"] and not summary["unreadable_ranks"] else "plain",
    )
    legend = _LEGEND if findings["certain"].head(1).all() else _LEGEND | {"blamed": "suspect"}
    blocks: list[Block] = [headline, Items("Findings", [_item(finding) for finding in findings.to_dict("records")])]
    window = window.assign(position=_positions(window))
    is_elsewhere = findings["kind"].head(1).eq("late_rank").any() and not {*summary["culprits"]} & {*summary["ranks"]}
    if len(findings) and len(window) and findings["kind"].iloc[0] != "slow_link" and not is_elsewhere:
        blocks += _side_by_side(window, legend)
    if len(window):
        title = "Exchanges around the first finding" if len(findings) else "The first exchanges"
        blocks.append(_lanes(window, title, legend))
    if len(tables["stages"]):
        blocks += [stage_table(tables["stages"]), *([Text(summary["imbalance"])] if summary["imbalance"] else [])]
    if tables["ranks"]["wait_ns"].notna().any():
        columns = declared_columns("match", "ranks", "rank", "calls", "transfer_ns", "wait_ns", "late_ns")
        rows = tables["ranks"].sort_values("late_ns", ascending=False, kind="stable")
        blocks.append(Table("Time in communication", rows, [*columns, Column("late_ns", "", bar=True)]))
    blocks += _heat_maps(tables["steps"], tables["links"])
    if (findings["kind"] == "slow_link").any() and len(tables["links"]):
        shown = "source", "target", "medium", "size_bytes", "gb_per_s", "slowdown_ratio"
        columns = declared_columns("match", "links", *shown)
        blocks.append(Table("Slowest links", tables["links"].head(6), columns))
    exchanges = counted(summary["exchanges"], "exchange")
    facts = [
        ("Read", "; ".join(summary["sources"])),
        ("Ranks", f"{spans(summary['ranks'])} of {summary['world_size']}"),
        ("Steps", spans(summary["steps"])),
        ("Calls", f"{summary['calls']:,} in {exchanges}; {summary['unmatched']:,} unmatched"),
    ]
    if summary["max_precision_index"] is not None:
        facts.append(("Baseline", f"largest precision index {summary['max_precision_index']:.3g}"))
    blocks.append(Facts([fact for fact in facts if fact[1]]))
    # In a hang every rank leaves calls unanswered, and listing them would read as blame.
    return blocks if findings["kind"].isin(HANG_KINDS).any() else blocks + _unmatched(tables["calls"])


def _heat_maps(steps: pd.DataFrame, links: pd.DataFrame) -> Iterator[Block]:
    axes = Column("step", "step"), Column("rank", "rank")
    for column in declared_columns("match", "steps", "wait_ns", "compute_ns", "idle_ns"):
        if len(steps) > 1 and steps[column.key].any():
            yield HeatMap(f"{column.label.title()} time by rank and step", steps.fillna({"step": 0}), *axes, column)
    if len(links):
        ends = declared_columns("match", "links", "target", "source", "gb_per_s")
        yield HeatMap("Links", links.sort_values("size_bytes"), *ends)


def _item(finding: Mapping[Any, Any]) -> Item:
    effects = finding["consequences"]
    more = [f"And {len(effects) - _MOST_CONSEQUENCES} more."] if len(effects) > _MOST_CONSEQUENCES else []
    then = [f"Then: {effect}" for effect in effects[:_MOST_CONSEQUENCES]]
    return Item(finding["message"], [*finding["details"], *then, *more], "bad")


def _side_by_side(window: pd.DataFrame, legend: Mapping[str, str]) -> list[Block]:
    """Two lines for each call. Of many ranks, at most two culprits are shown, so that there is room for the others."""
    ranks = list(dict.fromkeys(window["rank"]))
    blamed = set(window["rank"][window["status"] == "blamed"])
    surplus = [rank for rank in ranks if rank in blamed][2:] if len(ranks) > _SIDE_BY_SIDE else []
    ranks = sorted(sorted(ranks, key=surplus.__contains__)[:_SIDE_BY_SIDE])
    shown = window[window["rank"].isin(ranks)]
    centres = shown["position"][shown["offset"] == 0]
    last = max(centres.max(), centres.min() + _LINES_AFTER)
    near = shown[shown["position"].between(centres.min() - _LINES_BEFORE, last)]
    cells = {(call["position"], call["rank"]): call for call in near.to_dict("records")}
    lines = []
    for position in sorted(set(near["position"])):
        calls = [cells.get((position, rank)) for rank in ranks]
        lines.append([_MARKS.get(call["status"], "  ") + call["label"] if call else "" for call in calls])
        notes = [f"  {call['note']}" if call and isinstance(call["note"], str) else "" for call in calls]
        lines += [notes] if any(notes) else []
    columns = [Column(f"rank {rank}", f"  Rank {rank}") for rank in ranks]
    rows = pd.DataFrame(lines, columns=[column.key for column in columns])
    key = ", ".join(_MARKS[status] + text for status, text in legend.items() if status in set(near["status"]))
    table = Table("Calls around the first finding", rows, columns, whole=True, in_html=False)
    return [table, Text(key, "muted")] if key else [table]


def _positions(window: pd.DataFrame) -> "pd.Series[int]":
    """The calls of an exchange share a position, as far as each rank's own order allows."""
    window = window.sort_values(["rank", "offset"])
    position = window["offset"]
    for _ in range(len(set(window["offset"]))):
        position = position.groupby(window["link"]).transform("max")
        position = (position - window["offset"]).groupby(window["rank"]).cummax() + window["offset"]
    return position.rank(method="dense").astype(int)


def _lanes(window: pd.DataFrame, title: str, legend: Mapping[str, str]) -> Lanes:
    window = window.sort_values(["rank", "offset"], ignore_index=True)
    rows = {
        "lane": "Rank " + window["rank"].astype(str),
        "position": window["position"],
        "label": window["label"],
        "link": window["link"],
        "awaits": [[f"Rank {rank}" for rank in ranks] for ranks in window["awaits"]],
        "tone": [_TONES.get(status, "muted") for status in window["status"]],
        "detail": window["detail"] + [f": {legend[status]}" if status in legend else "" for status in window["status"]],
    }
    words = {_TONES[status]: text for status, text in legend.items()} | {"plain": "went well", "muted": "unmatched"}
    words["odd"] = ", or ".join(legend[status] for status in ("disputed", "flawed") if status in set(window["status"]))
    return Lanes(title, pd.DataFrame(rows), words)


def _unmatched(calls: pd.DataFrame) -> list[Block]:
    reasons = calls["reason"][calls["exchange"].isna()].value_counts()
    rows = reasons[reasons > 0].head(5).rename_axis("reason").reset_index(name="calls")
    columns = [Column("calls", "Calls"), Column("reason", "Reason")]
    return [Table("Why calls are unmatched", rows, columns)] if len(rows) else []
