"""Rules on compute kernels. Each kernel is claimed by the first rule that fits it, so that no time counts twice."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from msprof_cli.findings import Finding
from msprof_cli.profile.mean_step import MeanStep
from msprof_cli.profile.roofline import MATRIX_CATEGORIES, odd_sides
from msprof_cli.rules.wording import compared_rule, finding, rule
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.kernels.flaws import FEW_BLOCKS
from msprof_cli.trace.kernels.names import gist
from msprof_cli.trace.tree import NO_MODULE_ID
from msprof_cli.words import percent, shortened

_MOST_NAMES = 3
_POOR_SHARE, _GOOD_SHARE = 0.25, 0.6
# A shorter kernel is mostly its start-up, whatever its shape.
_LONG_KERNEL_NS = 30_000
_MANY_UPDATES = 20


def brief(kernel: str) -> str:
    return shortened(gist(kernel), 40)


def heaviest_names(rows: pd.DataFrame) -> str:
    return ", ".join(rows.groupby("name")["total_ns"].sum().nlargest(_MOST_NAMES).index)


def _named(profile: MeanStep, kind: str) -> pd.DataFrame:
    """The work of one kind, each row with a short name."""
    rows = profile.details[profile.details["kind"] == kind]
    name = rows["op_type"].astype(object).fillna(rows["kernel"])
    return rows.assign(name=name.map({kernel: brief(kernel) for kernel in name.unique()}))


@compared_rule
def _kernels(profile: MeanStep) -> Iterator[Finding]:
    rows = _named(profile, "compute")
    rows = rows.assign(share=_peak_share(profile, rows))
    time, flaw, is_matrix = rows["total_ns"], rows["flaw"].astype(object), rows["category"].isin(MATRIX_CATEGORIES)
    is_long = time >= _LONG_KERNEL_NS * rows["calls"]
    is_poor = is_long & (rows["share"] < np.where(is_matrix, _POOR_SHARE, _POOR_SHARE / 2))
    matmul_shapes = rows["shape"][rows["category"] == "matmul"].dropna().unique()
    is_odd = (rows["category"] == "matmul") & rows["shape"].isin([one for one in matmul_shapes if odd_sides(one)])
    to_good = time * (1 - rows["share"] / _GOOD_SHARE)
    unfused = [run for run in flaw.dropna().unique() if run != FEW_BLOCKS]
    claims = {
        "ai_cpu": (rows["core"].isin(["AI_CPU", "AICPU"]), time),
        **{f"unfused_{run.lower()}": (flaw == run, rows["saving_ns"]) for run in unfused},
        "unfused_optimizer": (_is_unfused_update(profile, rows), time),
        "layout": (rows["category"] == "layout", time),
        "cast": (rows["category"] == "cast", time),
        "fp32": (is_matrix & is_long & (rows["dtype"] == "fp32"), time / 2),
        "misaligned": (is_poor & is_odd, to_good),
        "inefficient_shape": (is_poor, to_good),
        "few_blocks": ((flaw == FEW_BLOCKS) & ~(rows["share"] > _GOOD_SHARE), rows["saving_ns"]),
    }
    is_free = pd.Series(True, rows.index)
    for kind, (fits, cost) in claims.items():
        is_claimed = fits & is_free
        if is_claimed.any():
            is_free &= ~fits
            own = rows.assign(cost_ns=cost)[is_claimed]
            words = {"names": heaviest_names(own), "calls": f"{own['calls'].sum():.0f}"}
            yield finding(kind, own.assign(what=_what(kind, own)), **words)


def _what(kind: str, rows: pd.DataFrame) -> "pd.Series[str] | str":
    if kind in ("misaligned", "inefficient_shape"):
        shapes = zip(rows["category"], rows["shape"], rows["share"], strict=True)
        texts = [f"{category} [{shape}] at {percent(share)} of the roofline" for category, shape, share in shapes]
        return pd.Series(texts, rows.index)
    if kind.startswith("unfused") or kind == "fp32":
        return ""
    heaviest = rows.sort_values("total_ns", ascending=False).groupby(["module", "phase"])["name"].transform("first")
    return heaviest.reindex(rows.index)


def _peak_share(profile: MeanStep, rows: pd.DataFrame) -> "pd.Series[float]":
    """Of each shape's kernels together, since an op's work is counted with only one of them."""
    if profile.roofline is None or rows.empty:
        return pd.Series(np.nan, rows.index)
    times = rows.assign(ideal=profile.roofline.ideal_ns(rows))
    sums = times.groupby(["category", "shape", "dtype"], dropna=False)[["ideal", "total_ns"]].transform("sum")
    return (sums["ideal"] / sums["total_ns"]).where(sums["ideal"] > 0)


def optimizer_module(profile: MeanStep) -> int:
    return profile.profile.tree.ids.get(Part.OPTIMIZER.label, -1)


def _is_unfused_update(profile: MeanStep, rows: pd.DataFrame) -> "pd.Series[bool]":
    in_update = (rows["purpose"] == "optimizer") | (rows["module"] == optimizer_module(profile))
    is_single = in_update & (rows["category"] == "elementwise")
    fused_ns = rows["total_ns"][in_update & (rows["category"] == "optimizer")].sum()
    has_fused = fused_ns > rows["total_ns"][is_single].sum() / 4
    return is_single & (rows["calls"][is_single].sum() >= _MANY_UPDATES and not has_fused)


@rule
def _exposed_copies(profile: MeanStep) -> Iterator[Finding]:
    """The exposed time is shared among the copies by their lengths."""
    rows, exposed = _named(profile, "copy"), profile.wall["exposed_copy_ns"]
    if exposed and (total := rows["total_ns"].sum()):
        rows = rows.assign(what="", cost_ns=rows["total_ns"] * exposed / total)
        yield finding("exposed_copies", rows, names=heaviest_names(rows))


@compared_rule
def _throttled(profile: MeanStep) -> Iterator[Finding]:
    ranks = profile.per_step(profile.profile.ranks, ["throttled_ns"])
    if lost := ranks["throttled_ns"].sum():
        place = pd.DataFrame({"module": [NO_MODULE_ID], "phase": "forward", "what": "", "cost_ns": lost})
        overlap = "It slows every kernel, so its cost overlaps those of other findings on kernels."
        found = finding("throttled", place, overlap, mhz=f"{ranks['lowest_mhz'].min():.0f}")
        yield replace(found, ranks=profile.ranks_with(ranks.set_index("rank")["throttled_ns"]))
