"""The `calibrate` report for people: the answer first, then the evidence. Figures are means over the ranks."""

from dataclasses import replace

import numpy as np
import pandas as pd

from msprof_cli.catalogue import cause_name
from msprof_cli.compare.caveats import describe_pairs
from msprof_cli.compare.figures import Figures
from msprof_cli.compare.joint_tree import UNMATCHED
from msprof_cli.compare.sides import difference, of_both
from msprof_cli.profile.coverage import mean_share
from msprof_cli.profile.stages import imbalance
from msprof_cli.profile.unplaced import THE_REST
from msprof_cli.report.blocks import Block, Column, Facts, Item, Items, Table, Text
from msprof_cli.report.model import Report
from msprof_cli.rules.wording import SMALLEST_SHARE
from msprof_cli.schema import SIDE_NAMES
from msprof_cli.trace.host import HOST_CAUSES, Cause
from msprof_cli.trace.tree import FIRST_MODULE_ID, ROOT
from msprof_cli.words import duration, percent

from ..describe import describe_mapping, describe_profile, describe_spread, describe_steps, gate_blocks
from ..strips import Captures
from .answer import answer
from .charts import charts, step_strips, waterfall
from .inside import opened_categories, opened_modules

_TIMES = [
    Column("baseline_ns", "baseline"),
    Column("candidate_ns", "candidate"),
    Column("diff_ns", "diff", signed=True),
    Column("diff_ns", "", signed=True, bar=True),
]
_PARTS_OF_CAUSES = {
    "idle": ("host bound", "host_bound_ns"),
    "exposed communication": ("waiting for peers", "peer_wait_ns"),
}
_FEW_ROWS = 5
_FEW_FINDINGS = 3


def view(figures: Figures, captures: Captures, report: Report) -> list[Block]:
    unit = figures.comparison.basis.unit
    ranked = _ranked_modules(figures)
    columns = [Column("module", "module", keep_end=True), Column("match", "match"), *_TIMES]
    modules = [Table(f"Device time by module (self), {unit}", ranked, columns, brief=_FEW_ROWS)]
    modules = modules if (~ranked["match"].isin([UNMATCHED, ""])).any() else []
    categories = _by_size(figures.comparison.mean(figures.categories, ["category"], [*of_both("ns"), "diff_ns"]))
    by_category = Table(
        f"Device time by kernel category, {unit}",
        categories,
        [Column("category", "category"), *_TIMES],
        brief=_FEW_ROWS,
    )
    if (figures.matched_share or 0) >= 0.5:
        places = ranked.set_index("module")["diff_ns"]
        lead, opened, rest = modules, opened_modules(figures, ranked), [by_category]
    else:
        places = categories.set_index("category")["diff_ns"].add_suffix(" kernels")
        lead, opened, rest = [by_category], opened_categories(figures, categories), modules
    rest = [*opened[1:], *rest, *_no_module(figures, report), _one_sided(figures)]
    return [
        *gate_blocks(report),
        *answer(figures, report, places),
        _findings(report),
        waterfall(figures),
        step_strips(figures, captures),
        *_kinds(report),
        _causes(figures),
        *_stages(figures),
        *lead,
        *opened[:1],
        *(replace(table, brief=0) for table in rest),
        *charts(figures),
        _facts(figures),
        Text("More: --top 15 for every table, --table kernels, or -o report.html for charts.", "muted", in_html=False),
    ]


def _kinds(report: Report) -> list[Block]:
    columns = [
        Column("kind", "kind"),
        *(Column(f"{side}_steps", f"{side} steps") for side in SIDE_NAMES),
        *_TIMES[:2],
        Column("ratio", "ratio"),
    ]
    rows = report.tables["kinds"]
    return [Table("Device time by kind of step", rows, columns, whole=True)] if len(rows) > 1 else []


def _stages(figures: Figures) -> list[Block]:
    rows = figures.ranks.set_index("rank").groupby(figures.stages)[of_both("compute_ns", "bubble_ns")].mean()
    columns = [Column(name, name.removesuffix("_ns").replace("_", " ")) for name in ("stage", *rows.columns)]
    table = Table(f"Pipeline stages, {figures.comparison.basis.unit}", rows.reset_index(), columns, whole=True)
    uneven = imbalance(figures.comparison.candidate.profile)
    return [table, *([Text(f"Candidate: {uneven}")] if uneven else [])] if len(rows) > 1 else []


def _no_module(figures: Figures, report: Report) -> list[Table]:
    rows = report.tables["no_module"]
    is_notable = rows[of_both("ns")].sum().max() >= SMALLEST_SHARE * figures.mean["candidate_ns"]
    table = Table(f"In no module, {figures.comparison.basis.unit}", rows, [Column("purpose", "what"), *_TIMES])
    return [table] if is_notable and {*rows["purpose"]} - {THE_REST} else []


def _causes(figures: Figures) -> Table:
    rows = []
    for cause, before, after in figures.causes[["cause", *of_both("ns")]].itertuples(index=False):
        if before or after:
            rows.append((cause, 0, before, after))
        label, figure = _PARTS_OF_CAUSES.get(cause, ("", ""))
        old, new = (figures.mean.get(name, 0) for name in of_both(figure))
        is_known = figure != "host_bound_ns" or figures.comparison.knows_launches
        if figure and is_known and max(old, new) >= SMALLEST_SHARE * max(before, after) > 0:
            rows.append((f"of which {label}", 1, old, new))
            rows += _host_causes(figures) if figure == "host_bound_ns" else []
    table = pd.DataFrame(rows, columns=["cause", "depth", *of_both("ns")])
    table["diff_ns"] = difference(table, "ns")
    title = f"Wall time by cause, {figures.comparison.basis.unit}"
    return Table(title, table, [Column("cause", "cause"), *_TIMES], whole=True, depth="depth")


def _host_causes(figures: Figures) -> list[tuple[str, int, float, float]]:
    """Nothing where it is all launch overhead, which is what host bound usually means."""
    rows = figures.idle[figures.idle["cause"].isin(HOST_CAUSES)]
    rows = rows[rows[of_both("ns")].max(axis=1) >= SMALLEST_SHARE * figures.mean["candidate_wall_ns"]]
    if not figures.knows_idle_causes or {*rows["cause"]} <= {Cause.LAUNCH_BOUND.label}:
        return []
    return [(cause_name(cause), 2, old, new) for cause, old, new in rows[["cause", *of_both("ns")]].to_numpy()]


def _ranked_modules(figures: Figures) -> pd.DataFrame:
    """The rows add up to the difference in device time."""
    nodes, rows = figures.comparison.nodes, figures.mean_modules
    times, waits = (rows[of_both(figure)].set_axis(of_both("ns"), axis=1) for figure in ("self_ns", "peer_wait_ns"))
    # A module is not to blame for the time that its collectives spend waiting for a late rank.
    shows_waits = abs(difference(waits, "ns").sum()) >= SMALLEST_SHARE * figures.mean["candidate_wall_ns"]
    times = times - waits if shows_waits else times
    node = nodes["compared_at"].to_numpy()[rows["node"]]
    pooled = node[(node != rows["node"]) & times.any(axis=1)]
    rows = times.groupby([rows["phase"], node]).sum(min_count=1).rename_axis(["phase", "node"]).reset_index()
    rows["module"] = figures.label(rows)
    rows["match"] = np.where(rows["node"].isin(pooled), "pooled", nodes["match"].to_numpy()[rows["node"]])
    rows.loc[rows["node"] < FIRST_MODULE_ID, "match"] = ""
    if shows_waits:
        rows.loc[len(rows)] = {"phase": "", "node": ROOT, "module": "(waiting for peers)", "match": "", **waits.sum()}
    rows["diff_ns"] = difference(rows, "ns")
    return _by_size(rows[rows[of_both("ns")].any(axis=1)])


def _by_size(rows: pd.DataFrame) -> pd.DataFrame:
    order = np.lexsort((-rows["candidate_ns"].fillna(0), -rows["diff_ns"].abs()))
    return rows.iloc[order].reset_index(drop=True)


def _findings(report: Report) -> Items:
    items = [
        Item(
            f"{duration(row['cost_ns'], signed=True)}, {percent(row['share'])} of the step. {row['message']}.",
            [*row["evidence"], f"Try: {row['advice']}"],
        )
        for row in report.tables["findings"].to_dict("records")
    ]
    return Items("Findings (their costs may overlap)", items, brief=_FEW_FINDINGS)


def _one_sided(figures: Figures) -> Table:
    """The outermost modules that have no match, with what is inside them."""
    nodes, rows = figures.comparison.nodes, figures.mean_modules
    alone = np.append(nodes["match"] == UNMATCHED, False)
    rows = rows[alone[rows["node"]] & ~alone[nodes["parent"].to_numpy()[rows["node"]]]]
    rows = pd.DataFrame(
        {
            "module": figures.label(rows),
            "side": np.where(rows["baseline_total_ns"].isna(), "candidate", "baseline"),
            "self_ns": rows[of_both("self_ns")].sum(axis=1),
            "total_ns": rows[of_both("total_ns")].sum(axis=1),
        }
    )
    columns = [
        Column("module", "module", keep_end=True),
        Column("side", "only in"),
        Column("self_ns", "self"),
        Column("total_ns", "total"),
    ]
    return Table("Modules with no match", rows[rows["total_ns"] > 0].sort_values("total_ns", ascending=False), columns)


def _facts(figures: Figures) -> Facts:
    comparison, ranks = figures.comparison, figures.ranks.set_index("rank")
    items: dict[str, str | None] = {}
    for side in comparison.sides:
        own = side.profile.ranks
        items[side.name.title()] = "; ".join(
            filter(None, (describe_profile(own), describe_steps(own), describe_mapping(own)))
        )
    blocked = [figures.mean[name] for name in of_both("host_wait_ns")]
    chips = figures.chips.baseline, figures.chips.candidate
    shares = " and ".join(percent(mean_share(summary, "module_share")) for summary in comparison.profiles)
    items |= {
        "Structure": f"{comparison.baseline.profile.structure}; {shares} of the device time is in modules",
        "Peaks": " and ".join(own.name if own else "unknown" for own in chips) if any(chips) else None,
        "Basis": f"calls of {comparison.basis.root}" if comparison.basis.root else comparison.basis.kind,
        "Pairs": describe_pairs(comparison) if len(comparison.baseline.profile.ranks) + len(ranks) > 2 else None,
        "By rank": None
        if figures.stages.nunique() > 1
        else (spread := describe_spread(ranks["candidate_compute_ns"])) and f"candidate compute {spread}",
        "Host blocked": f"{duration(blocked[0])} to {duration(blocked[1])} in synchronising calls, waiting for device "
        "work that is counted above"
        if any(blocked) and comparison.knows_launches
        else None,
    }
    return Facts([(label, text) for label, text in items.items() if text], brief=len(comparison.sides))
