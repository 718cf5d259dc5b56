"""How well a capture's kernels use their chip."""

import numpy as np
import pandas as pd

from msprof_cli.profile.roofline import EFFICIENCY_SUMS, MATRIX_CATEGORIES, Roofline, with_rates
from msprof_cli.report.blocks import Block, Column, Plot, Table

from ..trees import with_phase

_RATES = [
    Column("tflops", "TFLOP/s"),
    Column("gb_per_s", "GB/s"),
    Column("peak_share", "of peak"),
    Column("bound", "bound"),
]
_TOTAL = Column("total_ns", "total")
# The rates of a smaller share of a module's compute say nothing about the module.
_LEAST_KNOWN_SHARE = 0.5


def efficiency_blocks(
    rows: pd.DataFrame, weight: "pd.Series[float]", unit: str, roofline: Roofline | None
) -> list[Block]:
    """`weight` turns a rank's sums into means per step."""
    if rows["traffic_bytes"].isna().all():
        return []
    rows = rows.assign(arithmetic_ns=rows["ideal_ns"] * (rows["bound"] == "compute"))
    figures = [*EFFICIENCY_SUMS, "ideal_ns", "arithmetic_ns"]
    rows = rows.assign(**{name: rows[name] * rows["rank"].map(weight) for name in figures})

    def known_rates(*keys: str) -> pd.DataFrame:
        groups = rows[rows["traffic_bytes"].notna()].groupby(list(keys), dropna=False, sort=False)
        sums = groups[figures].sum().assign(pipe=groups["pipe"].first())
        # A type with no published peak would count as time in which nothing was done.
        sums["ideal_ns"] = sums["ideal_ns"].where(groups["ideal_ns"].count() == groups.size())
        return with_rates(sums.reset_index()).sort_values("total_ns", ascending=False)

    modules, shapes = _module_rows(rows, known_rates("path", "phase")), known_rates("category", "shape", "dtype")
    module_columns = [Column("path", "module", keep_end=True), Column("compute_ns", "compute")]
    if (modules["known_share"] < 1).any():
        module_columns.append(Column("known_share", "known"))
    named = [Column(name, name) for name in ("category", "shape", "dtype")]
    pipe = [Column("pipe", "pipe")] if rows["pipe"].notna().any() else []
    points = shapes[shapes["flops"] > 0].head(500)
    points = points.assign(intensity=points["flops"] / points["traffic_bytes"])
    roofs = _roofs(points, roofline) if roofline and len(points) else {}
    axes = Column("intensity", "FLOPs for each byte"), Column("tflops", "TFLOP/s")
    return [
        Table(f"Efficiency by module, {unit}", modules, [*module_columns, *_RATES]),
        Table(f"Efficiency by shape, {unit}", shapes, [*named, _TOTAL, *_RATES, *pipe], narrowest=20),
        Plot("Each shape under the roofline", points, *axes, series="category", label="shape", bounds=roofs),
    ]


def _roofs(points: pd.DataFrame, roofline: Roofline) -> dict[str, list[tuple[float, float]]]:
    """A line for each peak that the matrix kernels have: up the slope of the bandwidth, and then level."""
    matrix = points[points["category"].isin(MATRIX_CATEGORIES)]
    roofs = {}
    peaks = roofline.peaks(matrix)
    for peak in np.unique(peaks[np.isfinite(peaks)]):
        dtypes = matrix["dtype"][peaks == peak]
        ridge = peak / roofline.bandwidth
        corners = min(points["intensity"].min(), ridge / 2), ridge, max(points["intensity"].max(), 2 * ridge)
        name = f"{roofline.name}, {' and '.join(dtypes.unique())}"
        roofs[name] = [(x, min(x, ridge) * roofline.bandwidth / 1000) for x in corners]
    return roofs if np.isfinite(roofline.bandwidth) else {}


def _module_rows(rows: pd.DataFrame, known: pd.DataFrame) -> pd.DataFrame:
    """All of each module's compute, with the share and the rates of the kernels whose work is `known`."""
    modules = rows[rows["total_ns"] > 0].groupby(["path", "phase"], as_index=False).agg(compute_ns=("total_ns", "sum"))
    modules = modules.merge(known, "left").sort_values("compute_ns", ascending=False)
    modules["known_share"] = (modules["total_ns"].fillna(0) / modules["compute_ns"]).round(6)
    modules.loc[modules["known_share"] < _LEAST_KNOWN_SHARE, [column.key for column in _RATES]] = None
    return modules.assign(path=with_phase(modules["path"], modules["phase"]))
