"""The verdict, the findings, and the ranks side by side where they first part."""

from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd

from msprof_cli.catalogue import Phrase, phrase
from msprof_cli.exchanges.findings import HANG_KINDS, KINDS
from msprof_cli.exchanges.window import CallWindow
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
    Tone,
    Verdict,
    declared_columns,
)
from msprof_cli.report.model import Report
from msprof_cli.rules.stragglers import WITHOUT_CULPRIT
from msprof_cli.words import counted, duration, percent, spans

from ..describe import gain_together, stage_table

# These keep the view to about a screen. The report's tables hold the rest.
_MOST_CONSEQUENCES, _MOST_LINKS, _MOST_REASONS = 8, 6, 5
# With fewer steps than this, the verdict does not say that a rank is late again and again.
_FEWEST_REPEATS = 3
_MARKS = {"blamed": "> ", "unfinished": "? ", "disputed": "! ", "flawed": "* ", "waited": "~ "}
_LEGEND = {
    "blamed": "at fault",
    "unfinished": "never finished",
    "disputed": "members disagree",
    "flawed": "NaN or Inf",
    "waited": "waited for a partner",
}
_TONES = {
    "blamed": "bad",
    "unfinished": "waiting",
    "disputed": "odd",
    "flawed": "odd",
    "waited": "waiting",
    "ok": "plain",
}


def verdict(report: Report) -> Phrase:
    summary = report.summary
    if not report.findings:
        if not summary["exchanges"]:
            return phrase("match_verdict.nothing_paired")
        name = "match_verdict.unread" if summary["unreadable_ranks"] else "match_verdict.no_fault"
        counts = {"exchanges": summary["exchanges"], "ranks": len(summary["ranks"])}
        return phrase(name, unread=summary["unreadable_ranks"], **counts)
    first = next((finding for finding in report.findings if finding.kind not in WITHOUT_CULPRIT), report.findings[0])
    if first.kind in WITHOUT_CULPRIT:
        case = "no_culprit"
    elif not first.ranks:
        case = "unknown_awaited" if first.kind == "late_rank" else "outside_capture"
    elif first.kind == "late_rank" and not (first.certain and len(summary["steps"]) >= _FEWEST_REPEATS):
        case = "awaited" if first.certain else "maybe_awaited"
    elif not first.certain and first.kind == "never_joined":
        case = "maybe_another"
    else:
        case = "says" if first.certain or first.kind in HANG_KINDS else "one_of"
    in_one_step = first.step is not None and KINDS[first.kind]["family"] != "slowness"
    when = phrase("match_verdict.in_step", step=first.step) if in_one_step else ""
    return phrase(f"match_verdict.{case}", ranks=first.ranks, headline=phrase(f"{first.kind}.headline"), when=when)


def view(window: CallWindow, reasons: pd.DataFrame, report: Report) -> list[Block]:
    summary, tables, findings = report.summary, report.tables, report.findings
    kinds = {finding.kind for finding in findings}
    has_fault = bool(kinds.difference(WITHOUT_CULPRIT))
    is_conclusive = summary["exchanges"] and not findings and not summary["unreadable_ranks"]
    no_fault_tone: Tone = "good" if is_conclusive else "plain"
    headline = Verdict(str(verdict(report)), "bad" if has_fault else no_fault_tone)
    items = [_item(row, summary["replayed_ns"]) for row in tables["findings"].to_dict("records")]
    blocks: list[Block] = [headline, Items("Findings", items), *gain_together(report, summary["replayed_ns"])]

    legend = _LEGEND | {"blamed": "suspect"} if findings and not findings[0].certain else _LEGEND
    if window.close_ranks:
        blocks += _side_by_side(window, legend)
    if len(window.calls):
        title = "Exchanges around the first finding" if has_fault else "The first exchanges"
        blocks.append(_lanes(window.calls, title, legend))
    blocks += _times(report)
    if "slow_link" in kinds and len(tables["links"]):
        shown = "source", "target", "medium", "size_bytes", "gb_per_s", "slowdown_ratio"
        columns = declared_columns("match", "links", *shown)
        blocks.append(Table("Slowest links", tables["links"].head(_MOST_LINKS), columns))
    blocks.append(_facts(summary))
    # In a hang every rank leaves calls unanswered, and listing them would read as blame.
    if len(reasons) and kinds.isdisjoint(HANG_KINDS):
        columns = [Column("calls", "Calls"), Column("reason", "Reason")]
        blocks.append(Table("Why calls are unmatched", reasons.head(_MOST_REASONS), columns))
    return blocks


def _item(finding: Mapping[Any, Any], step_ns: float) -> Item:
    consequences = finding["consequences"]
    lines = finding["details"] + [f"Then: {text}" for text in consequences[:_MOST_CONSEQUENCES]]
    if len(consequences) > _MOST_CONSEQUENCES:
        lines.append(f"And {len(consequences) - _MOST_CONSEQUENCES} more.")
    if pd.notna(finding["gain_ns"]):
        gain = f"{'up to ' * finding['is_bound']}{duration(finding['gain_ns'])}"
        lines.insert(
            0, f"Mending it would win {gain} of {duration(step_ns)} ({percent(finding['gain_ns'] / step_ns)})."
        )
    return Item(finding["message"], lines, "plain" if finding["kind"] in WITHOUT_CULPRIT else "bad")


def _side_by_side(window: CallWindow, legend: Mapping[str, str]) -> Iterator[Block]:
    """A column for each rank, in which a call has a line, and its note another."""
    cells = {(call["position"], call["rank"]): call for call in window.close_calls.to_dict("records")}
    lines = []
    for position in sorted(set(window.close_calls["position"])):
        calls = [cells.get((position, rank)) for rank in window.close_ranks]
        lines.append([_MARKS.get(call["status"], "  ") + call["label"] if call else "" for call in calls])
        notes = [f"  {call['note']}" if call and isinstance(call["note"], str) else "" for call in calls]
        if any(notes):
            lines.append(notes)
    columns = [Column(f"rank {rank}", f"  Rank {rank}") for rank in window.close_ranks]
    rows = pd.DataFrame(lines, columns=[column.key for column in columns])
    yield Table("Calls around the first finding", rows, columns, whole=True, in_html=False)
    statuses = set(window.close_calls["status"])
    if key := ", ".join(_MARKS[status] + text for status, text in legend.items() if status in statuses):
        yield Text(key, "muted")


def _lanes(calls: pd.DataFrame, title: str, legend: Mapping[str, str]) -> Lanes:
    calls = calls.sort_values(["rank", "offset"], ignore_index=True)
    rows = {
        "lane": "Rank " + calls["rank"].astype(str),
        "position": calls["position"],
        "label": calls["label"],
        "link": calls["link"],
        "awaits": [[f"Rank {rank}" for rank in ranks] for ranks in calls["awaits"]],
        "tone": [_TONES.get(status, "muted") for status in calls["status"]],
        "detail": calls["detail"] + [f": {legend[status]}" if status in legend else "" for status in calls["status"]],
    }
    words = {"plain": "went well", "muted": "unmatched"}
    for tone in ("bad", "waiting", "odd"):
        shown = [status for status in legend if _TONES[status] == tone and status in set(calls["status"])]
        words[tone] = ", or ".join(legend[status] for status in shown)
    return Lanes(title, pd.DataFrame(rows), words)


def _times(report: Report) -> Iterator[Block]:
    """Where the time went: by stage, by rank, by step and by link."""
    ranks, steps, links = report.tables["ranks"], report.tables["steps"], report.tables["links"]
    if len(report.tables["stages"]):
        yield stage_table(report.tables["stages"])
    if report.summary["imbalance"] and not any(finding.kind == "uneven_stages" for finding in report.findings):
        yield Text(report.summary["imbalance"])
    if ranks["wait_ns"].notna().any():
        columns = declared_columns("match", "ranks", "rank", "calls", "transfer_ns", "wait_ns", "late_ns")
        latest_first = ranks.sort_values("late_ns", ascending=False, kind="stable")
        # The longest bar is always full, so among healthy ranks it would accuse one.
        if any(finding.kind == "late_rank" for finding in report.findings):
            columns.append(Column("late_ns", "", bar=True))
        yield Table("Time in communication, in all steps", latest_first, columns)
    axes = Column("step", "step"), Column("rank", "rank")
    for column in declared_columns("match", "steps", "wait_ns", "compute_ns", "idle_ns"):
        if len(steps) > 1 and steps[column.key].any():
            yield HeatMap(f"{column.label.title()} time by rank and step", steps.fillna({"step": 0}), *axes, column)
    # Small messages are all latency, so a rate in bytes would make their links look slow.
    judged = links.dropna(subset="slowdown_ratio").sort_values("size_bytes")
    if len(judged):
        columns = declared_columns("match", "links", "target", "source", "slowdown_ratio")
        yield HeatMap("Links: time against like transfers on the others", judged, *columns)


def _facts(summary: Mapping[str, Any]) -> Facts:
    exchanges = counted(summary["exchanges"], "exchange")
    facts = [
        ("Read", "; ".join(summary["sources"])),
        ("Ranks", f"{spans(summary['ranks'])} of {summary['world_size']}"),
        ("Steps", spans(summary["steps"])),
        ("Calls", f"{summary['calls']:,} in {exchanges}; {summary['unmatched']:,} unmatched"),
    ]
    if summary["max_precision_index"] is not None:
        facts.append(("Baseline", f"largest precision index {summary['max_precision_index']:.3g}"))
    return Facts([(label, text) for label, text in facts if text])
