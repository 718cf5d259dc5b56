"""The `modules` report for people. Figures are per step, as means over the ranks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pandas as pd

from msprof_cli.profile.details import THE_REST
from msprof_cli.profile.model import TIMELINE_PARTS
from msprof_cli.profile.roofline import Roofline
from msprof_cli.report.blocks import (
    Block,
    Column,
    Facts,
    HeatMap,
    OnPage,
    Table,
    Text,
    Verdict,
    declared_columns,
)
from msprof_cli.report.model import Report
from msprof_cli.spelling import short_name
from msprof_cli.trace.model import SUMMARY_FORMATS
from msprof_cli.trace.tree import OUTSIDE_STEPS, Tree
from msprof_cli.words import duration, percent

from ..describe import (
    describe_hold,
    describe_kinds,
    describe_mapping,
    describe_profile,
    describe_spread,
    describe_steps,
    describe_structure,
    describe_wall,
    held_at_start_ns,
    stage_table,
)
from ..serving import ENGINE_TIMES, batch_plot, batch_table, in_users_terms
from ..trees import sections, tree_blocks
from .efficiency import efficiency_blocks

_TREE_COLUMNS = [
    *declared_columns("modules", "modules", "name", "calls", "self_ns", "total_ns"),
    Column("share", "share"),
]
_PARTS_BY_RANK = {"compute_ns": "compute", "exposed_comm_ns": "exposed communication", "idle_ns": "idle"}


def view(
    step_strips: Block,
    steady_tables: Callable[[], dict[str, pd.DataFrame]],
    tree: Tree,
    roofline: Roofline | None,
    report: Report,
) -> list[Block]:
    summary, tables = report.summary, report.tables | steady_tables()
    ranks = tables["ranks"]
    unit = "in the capture" if ranks["step_source"].iloc[0] == "capture" else "per step"
    weight = 1 / (ranks.set_index("rank")["steps_used"].map(len) * len(ranks))

    def per_step(rows: pd.DataFrame, keys: list[str], figures: list[str]) -> pd.DataFrame:
        rows = rows[rows["path"] != OUTSIDE_STEPS]
        scaled = rows.assign(**{name: rows[name].astype(float) * rows["rank"].map(weight) for name in figures})
        means = scaled.groupby(keys, as_index=False, dropna=False, sort=False)[figures].sum(min_count=1)
        return means.assign(share=means["total_ns"] / (summary["device_ns"] or float("nan")))

    def heaviest(title: str, key: str, calls: str) -> Table:
        rows = per_step(tables["details"].dropna(subset=key), [key], [calls, "total_ns"])
        rows = rows.assign(whole=rows[key], **{key: rows[key].map(short_name)}).sort_values("total_ns", ascending=False)
        columns = [
            Column(key, key, whole="whole"),
            Column(calls, "calls"),
            *declared_columns("modules", "kernels", "total_ns", "share"),
        ]
        return Table(f"{title}, {unit}", rows, [*columns, Column("total_ns", "", bar=True)])

    nodes = per_step(tables["modules"], ["phase", "path", "name", "parent", "depth"], ["calls", "self_ns", "total_ns"])
    kernels = partial(per_step, tables["details"], ["phase", "path", "op", "kernel"], ["calls", "total_ns"])
    wall = describe_wall(summary["wall_ns"], tables["timeline"])
    verdict = f"Device time is {duration(summary['device_ns'])} {unit}, and wall time {wall}.{describe_hold(report)}"
    if ranks["format"].iloc[0] in SUMMARY_FORMATS:
        verdict = f"Device time is {duration(summary['device_ns'])} in the capture. A summary has no wall time."
        facts = Facts([("Profile", describe_profile(ranks))])
        return [
            Verdict(verdict),
            facts,
            heaviest("Categories", "category", "calls"),
            heaviest("Kernels", "kernel", "calls"),
        ]
    blocks: list[Block] = [Verdict(verdict), *_serving(report), _facts(report, tables), step_strips]
    if len(tables["stages"]):
        blocks += [stage_table(tables["stages"]), *([Text(summary["imbalance"])] if summary["imbalance"] else [])]
    for section, rows in sections(nodes[nodes["total_ns"] > 0]):
        which = f"{section}, {unit}"
        columns = [*_TREE_COLUMNS, Column("total_ns", "", bar=True)]
        blocks.append(Table(f"Modules, {which}", rows, columns, depth="depth", weight="total_ns", in_html=False))
        blocks.append(OnPage(partial(_tree_on_page, which, rows, kernels, tree)))
    blocks += [heaviest("Categories", "category", "calls"), heaviest("Ops", "op", "op_calls")]
    blocks.append(heaviest("Kernels", "kernel", "calls"))
    blocks += efficiency_blocks(tables["efficiency"], weight, unit, roofline)
    if len(ranks) > 1:
        steps, axes = tables["timeline"].fillna({"step": 0}), (Column("rank", "rank"), Column("step", "step"))
        for key, part in _PARTS_BY_RANK.items():
            if steps[key].any():
                title = f"{part.capitalize()} time by rank and step"
                blocks.append(HeatMap(title, steps, *axes, Column(key, part)))
    return blocks


def _serving(report: Report) -> list[Block]:
    """Without any wait for work from before the recording. A step that has one is the only one of its kind."""
    batches = report.tables["batches"]
    if batches.empty:
        return []
    wall_ns = batches["wall_ns"] - [held_at_start_ns(report, "ns", kind) for kind in batches["kind"]]
    rate = batches["tokens_per_second"] * batches["wall_ns"] / wall_ns
    batches = batches.assign(wall_ns=wall_ns, tokens_per_second=rate)
    facts = in_users_terms(batches.assign(weight=batches["steps"]), ["wall_ns"])
    shown = "steps", "wall_ns", "device_ns", "tokens_per_second", "graph_share"
    table = batch_table(batches, declared_columns("modules", "batches", *shown), batches["steps"] * batches["wall_ns"])
    return [Facts(facts, leads=True), table, ENGINE_TIMES, batch_plot(batches, {"": "wall_ns"})]


def _facts(report: Report, steady: dict[str, pd.DataFrame]) -> Facts:
    summary, ranks = report.summary, report.tables["ranks"]
    parts = declared_columns("modules", "summary", *TIMELINE_PARTS)
    split = {part.key: f"{part.label} {duration(summary[part.key])}" for part in parts if summary[part.key]}
    if summary["peer_wait_ns"]:
        split["exposed_comm_ns"] += f" (of which waiting for peers {duration(summary['peer_wait_ns'])})"
    compute = report.tables["timeline"].query("steady").groupby("rank")["compute_ns"].mean()
    outside = ranks["outside_ns"].mean()
    items = {
        "Profile": f"{describe_profile(ranks)}; {describe_steps(ranks)}",
        "Mapping": describe_mapping(ranks),
        "Wall time": ", ".join(split.values()),
        "Kinds of step": describe_kinds(report.tables["timeline"]),
        "In modules": describe_structure(ranks, summary["module_share"]),
        "In no module": _unplaced(steady),
        "Recomputed": _recomputed(steady),
        "Outside steps": f"{duration(outside)} of device time a rank, left out below" if outside else None,
        "Matrix work": _matrix_work(summary),
        "Compute by rank": None if len(report.tables["stages"]) > 1 else describe_spread(compute),
    }
    return Facts([(label, text) for label, text in items.items() if text])


def _matrix_work(summary: dict[str, Any]) -> str | None:
    if summary["flops"] is None or not summary["wall_ns"]:
        return None
    rate = f"{summary['flops'] / summary['wall_ns'] / 1000:.3g} TFLOP/s over the wall time"
    if summary["chip"] is None:
        return f"{rate}; run again with `--chip` for its share of the peak"
    return (
        rate
        if summary["mfu_share"] is None
        else f"{rate}: an MFU of {percent(summary['mfu_share'])} on {summary['chip']}"
    )


def _recomputed(steady: dict[str, pd.DataFrame]) -> str | None:
    total_ns = _per_step(steady, "modules", "recomputed_ns").sum()
    return f"{duration(total_ns)} of backward is forward work that runs again" if total_ns else None


def _per_step(steady: dict[str, pd.DataFrame], table: str, figure: str) -> "pd.Series[float]":
    """Each row's part of the mean over the ranks."""
    rows, ranks = steady[table], steady["ranks"].set_index("rank")
    return rows[figure] / rows["rank"].map(ranks["steps_used"].map(len)) / len(ranks)


def _unplaced(steady: dict[str, pd.DataFrame]) -> str | None:
    per_step = _per_step(steady, "no_module", "total_ns")
    times = per_step.groupby(steady["no_module"]["purpose"]).sum().sort_values(ascending=False)
    return (
        ", ".join(f"{purpose} {duration(ns)}" for purpose, ns in times.items()) if {*times.index} - {THE_REST} else None
    )


def _tree_on_page(which: str, rows: pd.DataFrame, kernels: Callable[[], pd.DataFrame], tree: Tree) -> Sequence[Block]:
    return tree_blocks(which, rows, kernels(), tree, _TREE_COLUMNS)
