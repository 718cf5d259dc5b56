"""Rules on kernels and copies. Each kernel is claimed by the first kind that fits it, so no time counts twice."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from msprof_cli.catalogue import phrase
from msprof_cli.findings import Cure, Finding
from msprof_cli.profile.roofline import MATRIX_CATEGORIES, odd_sides
from msprof_cli.profile.weights import MeanStep
from msprof_cli.rules.wording import cure_of_work, finding_at
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.kernels.flaws import FEW_BLOCKS
from msprof_cli.trace.kernels.names import gist
from msprof_cli.trace.tree import NO_MODULE_ID
from msprof_cli.words import shortened

# A message has room for this many kernels' names, of this length.
_MOST_NAMES = 3
_LONGEST_NAME = 40
# Under these shares of the roofline a kernel is poor. Vector kernels reach less of theirs even when they are well made.
_POOR_MATRIX_SHARE = 0.25
_POOR_VECTOR_SHARE = 0.125
# A tuned kernel reaches about this share, so a cost is the time beyond that.
_GOOD_SHARE = 0.6
# A shorter kernel is mostly its start-up, whatever its shape.
_LONG_KERNEL_NS = 30_000
# A fused optimizer launches fewer elementwise kernels than these, and its own take over this share of their time.
_MANY_UPDATES = 20
_FUSED_SHARE = 0.25
_SAMPLER = re.compile(r"Sampler(#\d+)?(/|$)")
_SAMPLING_KERNEL = r"(?i)top_?k_?top_?p|top_?[kp]_?(?:sampl|renorm|mask)|SamplingFrom|multinomial"


def brief_name(kernel: str) -> str:
    return shortened(gist(kernel), _LONGEST_NAME)


def heaviest_names(rows: pd.DataFrame) -> list[str]:
    return list(rows.groupby("name")["total_ns"].sum().nlargest(_MOST_NAMES).index)


def share_out(rows: pd.DataFrame, claims: Mapping[str, "pd.Series[bool]"]) -> Iterator[tuple[str, pd.DataFrame]]:
    """Each kind, with the rows that it claims and no earlier kind does, if there are any."""
    is_free = pd.Series(True, rows.index)
    for kind, fits in claims.items():
        claimed = rows[fits & is_free]
        is_free &= ~fits
        if len(claimed):
            yield kind, claimed


def optimizer_module(step: MeanStep) -> int:
    return step.profile.tree.ids.get(Part.OPTIMIZER.label, -1)


def _named_work(step: MeanStep, kind: str) -> pd.DataFrame:
    """The work of one kind, each row with a short name."""
    rows = step.details[step.details["kind"] == kind]
    name = rows["op_type"].astype(object).fillna(rows["kernel"])
    return rows.assign(name=name.map({kernel: brief_name(kernel) for kernel in name.unique()}))


def find_costly_kernels(step: MeanStep) -> Iterator[Finding]:
    rows = _named_work(step, "compute")
    rows = rows.assign(share=_peak_share(step, rows))
    flaw, is_matrix = rows["flaw"].astype(object), rows["category"].isin(MATRIX_CATEGORIES)
    is_long = rows["total_ns"] >= _LONG_KERNEL_NS * rows["calls"]
    is_poor = is_long & (rows["share"] < np.where(is_matrix, _POOR_MATRIX_SHARE, _POOR_VECTOR_SHARE))
    is_matmul = rows["category"] == "matmul"
    odd_shapes = list(filter(odd_sides, rows["shape"][is_matmul].dropna().unique()))
    unfused = {f"unfused_{run.lower()}": flaw == run for run in flaw.dropna().unique() if run != FEW_BLOCKS}
    claims = {
        "sampling": _is_sampling(step, rows),
        "ai_cpu": rows["core"].isin(["AI_CPU", "AICPU"]),
        **unfused,
        "unfused_optimizer": _is_unfused_update(step, rows),
        "layout": rows["category"] == "layout",
        "cast": rows["category"] == "cast",
        "fp32": is_matrix & is_long & (rows["dtype"] == "fp32"),
        "misaligned": is_poor & is_matmul & rows["shape"].isin(odd_shapes),
        "inefficient_shape": is_poor,
        "few_blocks": (flaw == FEW_BLOCKS) & ~(rows["share"] > _GOOD_SHARE),
    }
    for kind, claimed in share_out(rows, claims):
        if kind in unfused or kind == "few_blocks":
            cost_ns = claimed["saving_ns"]
        elif kind in ("misaligned", "inefficient_shape"):
            cost_ns = claimed["total_ns"] * (1 - claimed["share"] / _GOOD_SHARE)
        elif kind == "fp32":
            cost_ns = claimed["total_ns"] / 2
        else:
            cost_ns = claimed["total_ns"]
        places = claimed.assign(cost_ns=cost_ns, what=_describe_places(kind, claimed))
        cure = cure_of_work(kind, places)
        yield finding_at(kind, places, cure, names=heaviest_names(claimed), calls=float(claimed["calls"].sum()))


def _describe_places(kind: str, rows: pd.DataFrame) -> "pd.Series[str] | str":
    if kind in ("misaligned", "inefficient_shape"):
        shapes = rows[["category", "shape", "share"]].itertuples(index=False)
        return pd.Series([str(phrase("symptom.poor_shape", row=row)) for row in shapes], rows.index)
    if kind.startswith("unfused") or kind == "fp32":
        return ""
    heaviest = rows.sort_values("total_ns", ascending=False).groupby(["module", "phase"])["name"].transform("first")
    return heaviest.reindex(rows.index)


def _peak_share(step: MeanStep, rows: pd.DataFrame) -> "pd.Series[float]":
    """It is taken over each shape's kernels together, since an op's work is counted with only one of them."""
    if step.roofline is None or rows.empty:
        return pd.Series(np.nan, rows.index)
    times = rows.assign(ideal=step.roofline.ideal_ns(rows))
    sums = times.groupby(["category", "shape", "dtype"], dropna=False)[["ideal", "total_ns"]].transform("sum")
    return (sums["ideal"] / sums["total_ns"]).where(sums["ideal"] > 0)


def _is_sampling(step: MeanStep, rows: pd.DataFrame) -> "pd.Series[bool]":
    """Kernels made for it, and those that sort and draw after the head. Greedy sampling is an argmax, which is left."""
    tree = step.profile.tree
    is_sampler = np.array([_SAMPLER.search(path) is not None for path in tree.paths])[rows["module"]]
    is_after_layers = is_sampler | (rows["module"] == tree.ids.get(Part.HEAD.label, -1))
    is_named = rows["kernel"].astype(object).str.contains(_SAMPLING_KERNEL).astype(bool)
    sorts = is_after_layers & (rows["category"] == "sort")
    if (rows["phase"] == "backward").any() or not (is_named | sorts).any():
        return pd.Series(False, rows.index)
    draws = is_after_layers & rows["category"].isin(["sort", "softmax", "random"])
    return pd.Series(is_named | draws, dtype=bool)


def _is_unfused_update(step: MeanStep, rows: pd.DataFrame) -> "pd.Series[bool]":
    in_update = (rows["purpose"] == "optimizer") | (rows["module"] == optimizer_module(step))
    is_single = in_update & (rows["category"] == "elementwise")
    fused_ns = rows["total_ns"][in_update & (rows["category"] == "optimizer")].sum()
    has_fused = fused_ns > _FUSED_SHARE * rows["total_ns"][is_single].sum()
    return is_single & (rows["calls"][is_single].sum() >= _MANY_UPDATES and not has_fused)


def find_exposed_copies(step: MeanStep) -> Iterator[Finding]:
    """The exposed time is shared among the copies by their lengths."""
    rows, exposed_ns = _named_work(step, "copy"), step.wall["exposed_copy_ns"]
    if exposed_ns and rows["total_ns"].any():
        rows = rows.assign(what="", cost_ns=rows["total_ns"] * exposed_ns / rows["total_ns"].sum())
        yield finding_at("exposed_copies", rows, Cure(["copy"]), names=heaviest_names(rows))


def find_throttling(step: MeanStep) -> Iterator[Finding]:
    ranks = step.per_step(step.profile.ranks, ["throttled_ns"]).set_index("rank")
    lost_ns = ranks["throttled_ns"].sum()
    if lost_ns:
        place = pd.DataFrame({"module": [NO_MODULE_ID], "phase": "forward", "what": "", "cost_ns": lost_ns})
        cure = Cure(["compute"], ranks["throttled_ns"].reset_index(name="cost_ns").assign(kind="compute"))
        mhz = float(ranks["lowest_mhz"].min())
        finding = finding_at("throttled", place, cure, phrase("throttled.overlaps"), mhz=mhz)
        yield replace(finding, ranks=step.ranks_with(ranks["throttled_ns"]))
