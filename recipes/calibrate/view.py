"""The `calibrate` report for people: the answer first, then the evidence. Figures are means over the ranks."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd
from rapidfuzz.distance import Prefix

from msprof_cli.compare.breakdown import Breakdown, Inside
from msprof_cli.compare.results import describe_pairs
from msprof_cli.compare.sides import of_both
from msprof_cli.report.blocks import Block, Column, Facts, Item, Items, OnPage, Table, Text
from msprof_cli.report.model import Report
from msprof_cli.rules.gains import TOGETHER
from msprof_cli.schema import SIDE_NAMES
from msprof_cli.spelling import gist
from msprof_cli.words import duration, frequency, percent

from ..describe import (
    describe_gain,
    describe_mapping,
    describe_profile,
    describe_spread,
    describe_steps,
    gain_together,
    gate_blocks,
)
from ..serving import ENGINE_TIMES, batch_plot, batch_table
from . import charts
from .answer import answer
from .shares import share_blocks

_TIMES = [Column("baseline_ns", "baseline"), Column("candidate_ns", "candidate")]
_DIFF = Column("diff_ns", "diff", signed=True)
_TIMES_AND_BAR = [*_TIMES, _DIFF, Column("diff_ns", "", signed=True, bar=True)]
_MODULE = Column("module", "module", keep_end=True)
# Without --top, the report shows so few rows that it fits a screen.
_FEW_ROWS = 5
# Cutting a shorter prefix from a kernel's name would gain no room. The first letters stay, to show its family.
_LONG_PREFIX = 12
_KEPT_LETTERS = 4
_SELF_TIMES = "Each row has the module's own kernels, without the modules inside it, so the rows add up."


def view(breakdown: Breakdown, minor_checks: set[str], report: Report) -> list[Block]:
    if breakdown.comparison.has_summary:
        return [*gate_blocks(report, minor_checks), *share_blocks(report)]
    unit = breakdown.comparison.basis.unit
    columns = [Column("category", "category"), *_TIMES_AND_BAR]
    by_category = [Table(f"Device time by kernel category, {unit}", breakdown.categories, columns, brief=_FEW_ROWS)]
    by_module = []
    if breakdown.has_matches:
        columns = [_MODULE, Column("match", "match"), *_TIMES_AND_BAR]
        title = f"Device time by module (self), {unit}"
        by_module.append(Table(title, breakdown.modules, columns, brief=_FEW_ROWS, hint=_SELF_TIMES))
    leading, secondary = (by_module, by_category) if breakdown.is_by_module else (by_category, by_module)
    insides = [_inside_table(inside) for inside in breakdown.insides()]
    only_with_top = [*insides[1:], *secondary, *_leftovers(breakdown)]
    columns = [Column("cause", "cause"), *_TIMES_AND_BAR]
    return [
        *gate_blocks(report, minor_checks),
        *answer(breakdown, report),
        _findings(report),
        *gain_together(report, report.summary["candidate_wall_ns"]),
        OnPage(lambda: [charts.waterfall(breakdown)]),
        OnPage(lambda: charts.step_strips(breakdown.comparison, report.findings)),
        *_kinds(report),
        *_batches(report),
        Table(f"Wall time by cause, {unit}", breakdown.causes(), columns, whole=True, depth="depth"),
        *_stages(breakdown),
        *leading,
        *insides[:1],
        *(replace(table, brief=0) for table in only_with_top),
        OnPage(lambda: [*charts.trees(breakdown), *charts.heat_maps(breakdown)]),
        _facts(breakdown, report),
        Text("More: --top 15 for every table, --table kernels, or -o report.html for charts.", "muted", in_html=False),
    ]


def _findings(report: Report) -> Items:
    items = []
    for row in report.tables["findings"].to_dict("records"):
        headline = f"{describe_gain(row, report.summary['candidate_wall_ns'])}. {row['message']}."
        items.append(Item(headline, [*row["evidence"], f"Try: {row['advice']}"]))
    return Items("Findings: what mending each would gain the candidate", items, brief=TOGETHER, unfolded=TOGETHER)


def _kinds(report: Report) -> Iterator[Block]:
    steps = [Column(f"{side}_steps", f"{side} steps") for side in SIDE_NAMES]
    columns = [Column("kind", "kind"), *steps, *_TIMES, Column("ratio", "ratio")]
    if len(report.tables["kinds"]) > 1:
        table = Table("Device time by kind of step", report.tables["kinds"], columns, whole=True)
        yield replace(table, brief=0) if report.tables["batches"]["requests"].notna().any() else table


def _batches(report: Report) -> Iterator[Block]:
    rows = report.tables["batches"]
    is_one_unpaired_size = len(rows) == 1 and rows["wall_ratio"].isna().all()
    if rows[["requests", "tokens"]].notna().to_numpy().any() and not is_one_unpaired_size:
        times = {side: f"{side}_wall_ns" for side in SIDE_NAMES}
        weight = sum(rows[f"{side}_steps"] * rows[column].fillna(0) for side, column in times.items())
        columns = [*(Column(column, side) for side, column in times.items()), Column("wall_ratio", "ratio")]
        columns.append(Column("candidate_tokens_per_second", "tokens/s"))
        yield from (batch_table(rows, columns, pd.Series(weight)), ENGINE_TIMES, batch_plot(rows, times))


def _stages(breakdown: Breakdown) -> Iterator[Block]:
    rows = breakdown.stages()
    if len(rows) > 1:
        columns = [Column(name, name.removesuffix("_ns").replace("_", " ")) for name in rows.columns]
        yield Table(f"Pipeline stages, {breakdown.comparison.basis.unit}", rows, columns, whole=True)
        if breakdown.uneven_stages:
            yield Text(f"Candidate: {breakdown.uneven_stages}")


def _leftovers(breakdown: Breakdown) -> Iterator[Table]:
    rows = breakdown.no_module()
    if rows is not None:
        columns = [Column("purpose", "what"), *_TIMES_AND_BAR]
        yield Table(f"In no module, {breakdown.comparison.basis.unit}", rows, columns)
    columns = [_MODULE, Column("side", "only in"), Column("self_ns", "self"), Column("total_ns", "total")]
    yield Table("Modules with no match", breakdown.unmatched(), columns)


def _inside_table(inside: Inside) -> Table:
    title, rows = f"Inside {inside.place}", inside.rows.head(_FEW_ROWS).copy()
    if len(inside.rows) > _FEW_ROWS:
        title += f" ({_FEW_ROWS} of {len(inside.rows)} rows)"
    if inside.is_by_shape:
        rows["shape"] = [" to ".join(dict.fromkeys(filter(_text, pair))) for pair in rows[of_both("shape")].to_numpy()]
        return Table(title, rows, [Column("category", "kernels"), Column("shape", "shape"), *_TIMES, _DIFF], whole=True)
    columns = []
    if "candidate_op" in rows:
        ops = rows[of_both("op")].to_numpy()
        rows["op"] = [(_text(after) or _text(before)).split("::")[-1] for before, after in ops]
        if any(rows["op"]):
            columns.append(Column("op", "op"))
    for side in SIDE_NAMES:
        names = _shorten_alike([gist(_text(name)) for name in rows[f"{side}_kernel"]])
        counted_names = zip(rows[f"{side}_calls"], names, strict=True)
        rows[side] = [f"{_times(calls)} {name}" if name else "" for calls, name in counted_names]
        columns += [Column(side, f"{side} kernels"), Column(f"{side}_ns", "time")]
    return Table(title, rows, columns, whole=True, in_html=False)


def _times(calls: float) -> str:
    text = frequency(calls)
    return f"({text})" if " in " in text else f"{text}x"


def _shorten_alike(names: list[str]) -> list[str]:
    """Libraries tell their kernels apart at the end of long names, so what a name shares with another is cut."""
    shortened = []
    for name in names:
        shared = max((Prefix.similarity(name, other) for other in names if other != name), default=0)
        cut = name.rfind("_", 0, shared)
        shortened.append(f"{name[:_KEPT_LETTERS]}…{name[cut:]}" if cut > _LONG_PREFIX else name)
    return shortened


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _facts(breakdown: Breakdown, report: Report) -> Facts:
    comparison, summary, facts = breakdown.comparison, report.summary, []
    for side in comparison.sides:
        parts = [describe(side.captured.ranks) for describe in (describe_profile, describe_steps, describe_mapping)]
        facts.append((side.name.title(), "; ".join(filter(None, parts))))
    shares = " and ".join(map(percent, breakdown.module_shares))
    facts.append(("Structure", f"{summary['structure']}; {shares} of the device time is in modules"))
    chips = [summary[name] for name in of_both("chip")]
    if any(chips):
        facts.append(("Peaks", " and ".join(chip or "unknown" for chip in chips)))
    facts.append(("Basis", f"calls of {comparison.basis.root}" if comparison.basis.root else comparison.basis.kind))
    if any(len(profile.ranks) > 1 for profile in comparison.profiles):
        facts.append(("Pairs", describe_pairs(comparison)))
    spread = describe_spread(comparison.ranks.set_index("rank")["candidate_compute_ns"])
    if spread and comparison.stages.nunique() <= 1:
        facts.append(("By rank", f"candidate compute {spread}"))
    blocked_ns = comparison.mean_of_both("host_wait_ns")
    if any(blocked_ns) and comparison.knows_launches:
        times = " to ".join(map(duration, blocked_ns))
        facts.append(("Host blocked", f"{times} in synchronising calls, waiting for device work that is counted above"))
    return Facts(facts, brief=len(comparison.sides))
