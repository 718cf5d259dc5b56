"""How well a capture's kernels use their chip."""

import numpy as np
import pandas as pd

from msprof_cli.profile.model import Profile
from msprof_cli.profile.roofline import MATRIX_CATEGORIES, Roofline
from msprof_cli.profile.tables import paths_of
from msprof_cli.report.blocks import Block, Column, Plot, Table
from msprof_cli.schema import declared
from msprof_cli.trace.tree import OUTSIDE_ID

_KEYS = ["rank", "module", "phase", "category", "op", "shape", "dtype"]
_SUMS = ["calls", "total_ns", "flops", "traffic_bytes"]
_RATES = [
    Column("total_ns", "total"),
    Column("tflops", "TFLOP/s"),
    Column("gb_per_s", "GB/s"),
    Column("peak_share", "of peak"),
    Column("bound", "bound"),
]


def efficiency_rows(summary: Profile, roofline: Roofline | None) -> pd.DataFrame:
    rows = summary.details[(summary.details["module"] != OUTSIDE_ID) & (summary.details["kind"] == "compute")]
    rows = rows.sort_values("total_ns", ascending=False, kind="stable")
    rows = rows.assign(calls=np.where(rows["traffic_bytes"] > 0, rows["work_calls"], rows["inner_op_calls"]))
    figures = dict.fromkeys(_SUMS, "sum") | {"pipe": "first"}
    rows = rows.groupby(_KEYS, as_index=False, dropna=False, sort=False).agg(figures)
    arithmetic, moving = roofline.times(rows) if roofline else np.full((2, len(rows)), np.nan)
    is_known = (rows["traffic_bytes"] > 0) & (rows["total_ns"] > 0)
    rows = rows.assign(
        ideal_ns=np.maximum(arithmetic, moving), arithmetic_ns=np.where(arithmetic > moving, arithmetic, 0)
    )
    rows[["flops", "traffic_bytes", "ideal_ns"]] = rows[["flops", "traffic_bytes", "ideal_ns"]].where(is_known, axis=0)
    rows = _with_rates(rows).assign(path=paths_of(summary.tree, rows["module"]))
    rows = rows.sort_values(["rank", "total_ns"], ascending=[True, False], kind="stable", ignore_index=True)
    return declared("modules", "efficiency").select(rows)


def _with_rates(rows: pd.DataFrame) -> pd.DataFrame:
    """A share over 100% means that a cache served the bytes, or that a peak or a formula is wrong. It is no result."""
    share = rows["ideal_ns"] / rows["total_ns"]
    tests = [share > 1, share.notna() & (2 * rows["arithmetic_ns"] > rows["ideal_ns"]), share.notna()]
    return rows.assign(
        tflops=rows["flops"] / rows["total_ns"] / 1000,
        gb_per_s=rows["traffic_bytes"] / rows["total_ns"],
        peak_share=share.where(share <= 1),
        bound=np.select(tests, np.array(["over peak", "compute", "memory"], object), np.array(None)),
    )


def matrix_shares(
    rows: pd.DataFrame, roofline: Roofline | None, ranks: pd.DataFrame, wall_ns: float
) -> dict[str, object]:
    """The step's FLOPs on the matrix units. The MFU needs nearly all of their kernels' work to be known."""
    matrix = rows[rows["category"].isin(MATRIX_CATEGORIES)]
    steps = matrix["rank"].map(ranks.set_index("rank")["steps_used"].map(len)) * len(ranks)
    flops = float((matrix["flops"] / steps).sum())
    is_known = flops > 0 and matrix["total_ns"][matrix["shape"].notna()].sum() >= 0.95 * matrix["total_ns"].sum()
    mfu = None
    if roofline and is_known and wall_ns:
        peaks = np.array([roofline.matrix_peak(str(dtype)) for dtype in matrix["dtype"]])
        share = float(np.sum((matrix["flops"] / steps / peaks)[matrix["flops"].notna()].to_numpy())) / wall_ns
        mfu = share if share <= 1 else None
    return {"chip": roofline and roofline.name, "flops": flops if is_known else None, "mfu_share": mfu}


def efficiency_blocks(rows: pd.DataFrame, weight: "pd.Series[float]", unit: str) -> list[Block]:
    """`weight` turns a rank's sums into means per step."""
    rows = rows[rows["traffic_bytes"].notna()]
    if rows.empty:
        return []
    rows = rows.assign(arithmetic_ns=rows["ideal_ns"] * (rows["bound"] == "compute"))
    figures = [*_SUMS, "ideal_ns", "arithmetic_ns"]
    rows = rows.assign(**{name: rows[name] * rows["rank"].map(weight) for name in figures})

    def summed(*keys: str) -> pd.DataFrame:
        groups = rows.groupby(list(keys), dropna=False, sort=False)
        sums = groups[figures].sum(min_count=1).assign(pipe=groups["pipe"].first()).reset_index()
        return _with_rates(sums).sort_values("total_ns", ascending=False)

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
