"""The parts of the `calibrate` report that only the HTML page shows."""

from collections.abc import Iterator, Sequence

from msprof_cli.compare.breakdown import Breakdown
from msprof_cli.compare.comparison import Comparison
from msprof_cli.compare.sides import Side, of_both
from msprof_cli.findings import Finding
from msprof_cli.report.blocks import Block, Column, HeatMap, Icicle, TreeTable, Waterfall
from msprof_cli.schema import SIDE_NAMES
from msprof_cli.spelling import short_name

from ..strips import ShownSide, typical_strips
from ..trees import sections

_DIFF = Column("diff_ns", "diff", signed=True)
_TREE_COLUMNS = [
    Column("name", "module"),
    Column("match", "match"),
    Column("baseline_total_ns", "baseline total"),
    Column("candidate_total_ns", "candidate total"),
    Column("total_diff_ns", "total diff", signed=True),
    Column("diff_ns", "self diff", signed=True),
    Column("ratio", "ratio"),
]


def waterfall(breakdown: Breakdown) -> Waterfall:
    comparison, hint = breakdown.comparison, ""
    start, end = zip(map(_side_label, comparison.sides), comparison.mean_of_both("wall_ns"), strict=True)
    if breakdown.compute_parts:
        hint = "Compute is split into the parts that differ most. Communication and copies have bars of their own."
    title = f"From baseline to candidate: wall time {comparison.basis.unit}"
    return Waterfall(title, start, breakdown.waterfall(), end, hint)


def _side_label(side: Side) -> str:
    devices = side.profile.ranks["device"].dropna().unique()
    return f"{side.name} ({devices[0]})" if len(devices) == 1 else side.name


def step_strips(comparison: Comparison, findings: Sequence[Finding]) -> list[Block]:
    sides = [
        ShownSide(side.name, side.profile, dict(zip(side.profile.tree.paths, side.node_of.tolist(), strict=True)))
        for side in comparison.sides
    ]
    return typical_strips(sides, findings)


def trees(breakdown: Breakdown) -> Iterator[Block]:
    kernels, kernel_columns = breakdown.kernels(), []
    for side, name in zip(SIDE_NAMES, of_both("kernel"), strict=True):
        kernels[f"whole_{name}"] = kernels[name]
        kernels[name] = kernels[name].map(short_name, na_action="ignore")
        kernel_columns += [Column(f"{side}_op", f"{side} op"), Column(name, f"{side} kernel", whole=f"whole_{name}")]
        kernel_columns += [Column(f"{side}_calls", f"{side} calls"), Column(f"{side}_ns", f"{side} time")]
    for section, rows in sections(breakdown.tree()):
        which = f"{section}, {breakdown.comparison.basis.unit}"
        totals = {f"{side}_ns": rows[f"{side}_total_ns"] for side in SIDE_NAMES}
        boxes = rows[["name", "depth", "size_ns", "includes", "known_as"]].assign(
            diff_ns=rows["total_diff_ns"], **totals
        )
        yield Icicle(f"Where the difference lies, {which}", boxes)
        details = kernels.merge(rows[["node", "phase"]].reset_index(names="row"))
        yield TreeTable(f"Modules and their kernels, {which}", rows, _TREE_COLUMNS, details, [*kernel_columns, _DIFF])


def heat_maps(breakdown: Breakdown) -> Iterator[Block]:
    rank, unit = Column("rank", "rank"), breakdown.comparison.basis.unit
    if len(breakdown.comparison.ranks) > 1:
        title = f"The difference by rank and cause, {unit}"
        yield HeatMap(title, breakdown.differences_by_rank(), rank, Column("cause", ""), _DIFF)
        title = f"Idle time and exposed communication by rank, {unit}"
        yield HeatMap(title, breakdown.waiting_by_rank(), rank, Column("part", ""), Column("time_ns", "time"))
