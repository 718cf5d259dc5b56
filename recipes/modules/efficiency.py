"""How well a capture's kernels use their chip."""

import numpy as np
import pandas as pd

from msprof_cli.profile.roofline import EFFICIENCY_SUMS, with_rates
from msprof_cli.report.blocks import Block, Column, Plot, Table

_RATES = [
    Column("total_ns", "total"),
    Column("tflops", "TFLOP/s"),
    Column("gb_per_s", "GB/s"),
    Column("peak_share", "of peak"),
    Column("bound", "bound"),
]


def efficiency_blocks(rows: pd.DataFrame, weight: "pd.Series[float]", unit: str) -> list[Block]:
    """`weight` turns a rank's sums into means per step."""
    rows = rows[rows["traffic_bytes"].notna()]
    if rows.empty:
        return []
    rows = rows.assign(arithmetic_ns=rows["ideal_ns"] * (rows["bound"] == "compute"))
    figures = [*EFFICIENCY_SUMS, "ideal_ns", "arithmetic_ns"]
    rows = rows.assign(**{name: rows[name] * rows["rank"].map(weight) for name in figures})

    def summed(*keys: str) -> pd.DataFrame:
        groups = rows.groupby(list(keys), dropna=False, sort=False)
        sums = groups[figures].sum(min_count=1).assign(pipe=groups["pipe"].first()).reset_index()
        return with_rates(sums).sort_values("total_ns", ascending=False)

    modules, shapes = summed("path", "phase"), summed("category", "shape", "dtype")
    modules["path"] += np.where(modules["phase"] == "backward", " (bwd)", "")
    named = [Column(name, name) for name in ("category", "shape", "dtype")]
    pipe = [Column("pipe", "pipe")] if rows["pipe"].notna().any() else []
    points = shapes[shapes["flops"] > 0].head(500)
    points = points.assign(intensity=points["flops"] / points["traffic_bytes"])
    roof = points.assign(tflops=points["flops"] / points["ideal_ns"] / 1000, category="roofline").dropna(
        subset="tflops"
    )
    axes = Column("intensity", "FLOPs for each byte"), Column("tflops", "TFLOP/s")
    return [
        Table(f"Efficiency by module, {unit}", modules, [Column("path", "module", keep_end=True), *_RATES]),
        Table(f"Efficiency by shape, {unit}", shapes, [*named, *_RATES, *pipe], narrowest=20),
        Plot("Each shape under the roofline", pd.concat([points, roof]), *axes, series="category", label="shape"),
    ]
