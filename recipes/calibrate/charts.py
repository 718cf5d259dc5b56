"""The parts of the `calibrate` report that only the HTML page shows."""

from functools import partial

import numpy as np
import pandas as pd

from msprof_cli.compare.comparison import Side
from msprof_cli.compare.figures import Figures
from msprof_cli.compare.side_by_side import mean_rows
from msprof_cli.compare.sides import difference, of_both, ratio
from msprof_cli.compare.tables import CAUSES
from msprof_cli.report.blocks import Block, Column, HeatMap, Icicle, OnPage, TreeTable, Waterfall
from msprof_cli.schema import SIDE_NAMES
from msprof_cli.trace.kernels.names import short_name
from msprof_cli.trace.tree import FIRST_MODULE_ID, ROOT, rolled_up

from ..describe import in_preorder
from ..strips import Captures, ShownSide, typical_strips

_MOST_BARS = 6
_SMALLEST_BAR = 0.005
_TREE_COLUMNS = [
    Column("name", "module"),
    Column("match", "match"),
    Column("baseline_total_ns", "baseline"),
    Column("candidate_total_ns", "candidate"),
    Column("total_diff_ns", "diff", signed=True),
    Column("diff_ns", "self diff", signed=True),
    Column("ratio", "ratio"),
]
_KERNEL_COLUMNS = [
    *(
        Column(f"{side}_{key}", label, whole=f"whole_{side}_kernel" if key == "kernel" else None)
        for side in SIDE_NAMES
        for key, label in (("op", f"{side} op"), ("kernel", "kernel"), ("calls", "calls"), ("ns", "time"))
    ),
    Column("diff_ns", "diff", signed=True),
]


def waterfall(figures: Figures) -> Block:
    return OnPage(lambda: [_waterfall(figures)])


def step_strips(figures: Figures, captures: Captures) -> Block:
    def build() -> list[Block]:
        sides = [
            ShownSide(side.name, side.profile, dict(zip(side.profile.tree.paths, side.node_of.tolist(), strict=True)))
            for side in figures.comparison.sides
        ]
        return typical_strips(captures, sides)

    return OnPage(build)


def charts(figures: Figures) -> list[Block]:
    return [OnPage(partial(build, figures)) for build in (_trees, _heat_map, _waiting_by_rank)]


def _waterfall(figures: Figures) -> Waterfall:
    start, end = ((_side_label(side), figures.mean[f"{side.name}_wall_ns"]) for side in figures.comparison.sides)
    parts, named = [], _compute_parts(figures)
    for cause, ns in figures.causes[["cause", "diff_ns"]].itertuples(index=False):
        if cause == CAUSES["compute_ns"] and named:
            parts += named
            cause, ns = f"other {cause}", ns - sum(part for _, part in named)
        if round(ns):
            parts.append((cause, ns))
    title = f"From baseline to candidate: wall time {figures.comparison.basis.unit}"
    hint = "Compute is split into the parts that differ most; their bars leave out communication and copies."
    return Waterfall(title, start, parts, end, hint if named else "")


def _side_label(side: Side) -> str:
    devices = side.profile.ranks["device"].dropna().unique()
    return f"{side.name} ({devices[0]})" if len(devices) == 1 else side.name


def _compute_parts(figures: Figures) -> list[tuple[str, float]]:
    """The modules whose compute kernels differ most, or the kernel categories where modules say little."""
    signed = [rows.assign(diff_ns=sign * rows["total_ns"]) for sign, rows in zip((-1, 1), figures.details, strict=True)]
    rows = pd.concat(signed).query("kind == 'compute'")
    in_modules = rows.loc[rows["node"] >= FIRST_MODULE_ID, "total_ns"].sum() > rows["total_ns"].sum() / 2
    if in_modules and (figures.matched_share or 0) >= 0.5:
        names = np.array(figures.labels, object)[figures.comparison.nodes["compared_at"].to_numpy()[rows["node"]]]
    else:
        names = rows["category"].to_numpy(object) + " kernels"
    diffs = rows["diff_ns"].groupby(names).sum() / len(figures.ranks)
    largest = diffs[diffs.abs() > _SMALLEST_BAR * figures.mean["candidate_wall_ns"]].abs().nlargest(_MOST_BARS)
    return [(str(name), ns) for name, ns in diffs[largest.index].sort_values(ascending=False).items()]


def _trees(figures: Figures) -> list[Block]:
    blocks: list[Block] = []
    kernels = mean_rows(figures.comparison, figures.kernels)
    kernels = kernels.assign(**{f"whole_{name}": kernels[name] for name in of_both("kernel")})
    kernels = kernels.assign(**{name: kernels[name].map(short_name, na_action="ignore") for name in of_both("kernel")})
    for phase in ("forward", "backward"):
        if len(rows := _tree_rows(figures, phase)):
            which = f"{phase}, {figures.comparison.basis.unit}"
            details = kernels[kernels["phase"] == phase].merge(rows[["node"]].reset_index(names="row"))
            totals = {f"{side}_ns": rows[f"{side}_total_ns"] for side in SIDE_NAMES}
            boxes = rows[["name", "depth", "size_ns"]].assign(diff_ns=rows["total_diff_ns"], **totals)
            blocks.append(Icicle(f"Where the difference lies, {which}", boxes))
            blocks.append(
                TreeTable(f"Modules and their kernels, {which}", rows, _TREE_COLUMNS, details, _KERNEL_COLUMNS)
            )
    return blocks


def _heat_map(figures: Figures) -> list[Block]:
    ranks = figures.ranks
    if len(ranks) < 2:
        return []
    cells = pd.concat(
        pd.DataFrame({"rank": ranks["rank"], "cause": label, "diff_ns": difference(ranks, part)})
        for part, label in {**CAUSES, "peer_wait_ns": "waiting for peers"}.items()
        if part == "compute_ns" or difference(ranks, part).any()
    )
    axes = Column("rank", "rank"), Column("cause", ""), Column("diff_ns", "diff", signed=True)
    return [HeatMap(f"The difference by rank and cause, {figures.comparison.basis.unit}", cells, *axes)]


def _waiting_by_rank(figures: Figures) -> list[Block]:
    ranks = figures.ranks
    if len(ranks) < 2:
        return []
    cells = pd.concat(
        pd.DataFrame({"rank": ranks["rank"], "part": f"{side} {label}", "time_ns": ranks[f"{side}_{part}"]})
        for part, label in (("idle_ns", "idle"), ("exposed_comm_ns", "communication"))
        for side in SIDE_NAMES
    )
    axes = Column("rank", "rank"), Column("part", ""), Column("time_ns", "time")
    return [HeatMap(f"Idle time and exposed communication by rank, {figures.comparison.basis.unit}", cells, *axes)]


def _tree_rows(figures: Figures, phase: str) -> pd.DataFrame:
    """A node's size is the larger side's self time, with its descendants' sizes."""
    nodes, means = figures.comparison.nodes, figures.mean_modules
    rows = nodes[["name", "parent", "match"]].join(means[means["phase"] == phase].set_index("node"))
    parents = rows["parent"].tolist()
    size = rolled_up(parents, rows[of_both("self_ns")].max(axis=1).fillna(0).to_numpy())
    depth: list[int] = []
    for parent in parents:
        depth.append(0 if parent == ROOT else depth[parent] + 1)
    rows = rows.assign(
        match=rows["match"].where(rows.index >= FIRST_MODULE_ID),
        node=rows.index,
        path=rows.index,
        depth=depth,
        size_ns=size,
        total_diff_ns=difference(rows, "total_ns"),
        ratio=ratio(rows, "total_ns"),
    )
    return in_preorder(rows[(size > 0) | (rows[of_both("total_ns")].sum(axis=1) > 0)])
