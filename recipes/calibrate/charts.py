"""The parts of the `calibrate` report that only the HTML page shows."""

import numpy as np
import pandas as pd

from msprof_cli.report.blocks import Block, Column, HeatMap, Icicle, TreeTable, Waterfall
from msprof_cli.summary.describe import in_preorder
from msprof_cli.trace.categories import short_name
from msprof_cli.trace.tree import ROOT

from .comparison import SIDE_NAMES, difference, of_both, ratio
from .figures import Figures
from .side_by_side import mean_rows
from .tables import CAUSES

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
    Column(f"{side}_{key}", label)
    for side in SIDE_NAMES
    for key, label in (("op", f"{side} op"), ("kernel", "kernel"), ("calls", "calls"), ("ns", "time"))
]


def waterfall(figures: Figures) -> Waterfall:
    start, end = ((side, figures.mean[f"{side}_wall_ns"]) for side in SIDE_NAMES)
    parts = [(cause, ns) for cause, ns in figures.causes[["cause", "diff_ns"]].itertuples(index=False) if ns]
    return Waterfall(
        f"From the baseline to the candidate: wall time {figures.comparison.basis.unit}", start, parts, end
    )


def charts(figures: Figures) -> list[Block]:
    blocks: list[Block] = []
    kernels = mean_rows(figures.comparison, figures.kernels)
    kernels = kernels.assign(**{name: kernels[name].map(short_name, na_action="ignore") for name in of_both("kernel")})
    for phase in ("forward", "backward"):
        if len(rows := _tree_rows(figures, phase)):
            title = f"Modules, {phase}, {figures.comparison.basis.unit}"
            details = kernels[kernels["phase"] == phase].merge(rows[["node"]].reset_index(names="row"))
            blocks.append(Icicle(title, rows[["name", "depth", "size_ns"]].assign(diff_ns=rows["total_diff_ns"])))
            blocks.append(
                TreeTable(
                    title, rows, _TREE_COLUMNS, details, [*_KERNEL_COLUMNS, Column("diff_ns", "diff", signed=True)]
                )
            )
    if len(figures.ranks) > 1:
        parts = {**CAUSES, "peer_wait_ns": "waiting for peers"}
        cells = pd.concat(
            pd.DataFrame({"rank": figures.ranks["rank"], "cause": label, "diff_ns": difference(figures.ranks, part)})
            for part, label in parts.items()
        )
        axes = Column("rank", "rank"), Column("cause", "cause"), Column("diff_ns", "diff", signed=True)
        blocks.append(HeatMap("The difference by rank and cause", cells, *axes))
    return blocks


def _tree_rows(figures: Figures, phase: str) -> pd.DataFrame:
    """A node's size is the larger side's self time, with its descendants' sizes."""
    nodes, means = figures.comparison.nodes, figures.mean_modules
    rows = nodes[["name", "parent", "match"]].join(means[means["phase"] == phase].set_index("node"))
    parents = rows["parent"].tolist()
    size, depth = rows[of_both("self_ns")].max(axis=1).fillna(0).to_numpy(copy=True), np.zeros(len(rows), np.int64)
    below_roots = [(node, parent) for node, parent in enumerate(parents) if parent != ROOT]
    for node, parent in below_roots:
        depth[node] = depth[parent] + 1
    for node, parent in reversed(below_roots):
        size[parent] += size[node]
    rows = rows.assign(
        node=rows.index,
        path=rows.index,
        depth=depth,
        size_ns=size,
        total_diff_ns=difference(rows, "total_ns"),
        ratio=ratio(rows, "total_ns"),
    )
    return in_preorder(rows[(size > 0) | (rows[of_both("total_ns")].sum(axis=1) > 0)])
