"""Rules on kernels and copies. Each kernel is claimed by the first kind that fits it, so no time counts twice."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from msprof_cli.catalogue import Phrase, phrase
from msprof_cli.findings import Cure, Finding
from msprof_cli.profile.roofline import MATRIX_CATEGORIES, odd_sides
from msprof_cli.profile.weights import MeanStep
from msprof_cli.rules.kernel_names import give_aways, in_words, padding, short
from msprof_cli.rules.wording import advice_for, cure_of_work, finding_at
from msprof_cli.spelling import gist
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.kernels.flaws import FEW_BLOCKS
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
_LEAST_VOCABULARY = 8000  # Few vocabularies are smaller.
# An embedding's lookup or a sum is a few percent of a healthy step.
_ONLY_MOVING, _HEAVY_SHARE = ["indexing", "sort", "embedding", "fill", "reduction", "random"], 0.1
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
        "unfused_loss": _is_unfused_loss(step, rows),
        "ai_cpu": rows["core"].isin(["AI_CPU", "AICPU"]),
        **unfused,
        "unfused_optimizer": _is_unfused_update(step, rows),
        "layout": rows["category"] == "layout",
        "cast": rows["category"] == "cast",
        "fp32": is_matrix & is_long & (rows["dtype"] == "fp32"),
        "misaligned": is_poor & is_matmul & rows["shape"].isin(odd_shapes),
        "inefficient_shape": is_poor,
        "few_blocks": (flaw == FEW_BLOCKS) & ~(rows["share"] > _GOOD_SHARE),
        "heavy_kernel": _is_heavy(step, rows),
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
        finding = finding_at(kind, places, cure, names=heaviest_names(claimed), calls=float(claimed["calls"].sum()))
        finding.advice = _advice_that_fits(kind, step, claimed)
        finding.evidence += _telling_names(kind, step, claimed)
        yield finding


def _advice_that_fits(kind: str, step: MeanStep, rows: pd.DataFrame) -> str | None:
    """Where the usual advice would not hold for these kernels."""
    names = " ".join(rows["name"].unique()).lower()
    if kind == "unfused_swiglu" and "gelu" in f"{names} {' '.join(rows['kernel'].unique()).lower()}":
        return advice_for("gated_gelu", step)
    if kind == "unfused_optimizer" and step.vendor == "ascend" and rows["dtype"].isin(["fp32", "fp16"]).all():
        return str(phrase("unfused_optimizer.npu_fused"))
    has_tf32 = step.vendor == "nvidia" and step.roofline and re.match("[AHB]|RTX", step.roofline.name)
    on_plain_cores = rows["total_ns"][rows["kernel"].astype(object).str.contains("sgemm|simt|ffma")].sum()
    if kind == "fp32" and has_tf32 and on_plain_cores > rows["total_ns"].sum() / 2:
        return str(phrase("fp32.without_tf32"))
    return None


def _telling_names(kind: str, step: MeanStep, rows: pd.DataFrame) -> Iterator[Phrase]:
    if kind not in ("misaligned", "inefficient_shape"):
        return
    worst = rows.loc[rows["total_ns"] == rows["total_ns"].max()].iloc[0]
    yield phrase("kernel_name.slowest", kernel=short(worst["kernel"]))
    yield from give_aways(worst["kernel"], step.device)
    if kind == "misaligned":
        yield from padding(worst["shape"])


def _is_unfused_loss(step: MeanStep, rows: pd.DataFrame) -> "pd.Series[bool]":
    """Simple passes over the logits, which are as wide as the widest matmul's result, one of them an exponential."""
    widths = [int(shape.split(",")[2]) for shape in rows["shape"][rows["category"] == "matmul"].dropna().unique()]
    shapes = rows["shape"].astype(object).fillna("")
    is_simple = rows["category"].isin(["elementwise", "reduction", "cast"])
    on_logits = is_simple & shapes.str.endswith(f",{max(widths, default=0)}")
    has_exponential = rows["kernel"][on_logits].astype(object).str.contains(r"(?i)(?:^|_|\b)exp(?:_|\b)").any()
    is_training = (rows["phase"] == "backward").any()
    return on_logits & bool(has_exponential and is_training and max(widths, default=0) >= _LEAST_VOCABULARY)


def _is_heavy(step: MeanStep, rows: pd.DataFrame) -> "pd.Series[bool]":
    """One kernel that only moves or picks data, and is a large part of the step, unless known to be at its best."""
    is_candidate = rows["category"].isin(_ONLY_MOVING) & ~(rows["share"] > _POOR_MATRIX_SHARE)
    kernel_ns = rows["total_ns"].where(is_candidate, 0).groupby(rows["kernel"]).transform("sum")
    has_matrix_work = bool(rows["category"].isin(MATRIX_CATEGORIES).any())
    is_heavy = (kernel_ns >= _HEAVY_SHARE * step.wall["wall_ns"]).to_numpy()
    return pd.Series(is_candidate.to_numpy() & is_heavy & has_matrix_work, rows.index, bool)


def _describe_places(kind: str, rows: pd.DataFrame) -> "pd.Series[str] | str":
    if kind in ("misaligned", "inefficient_shape"):
        shapes = rows[["category", "shape", "share"]].itertuples(index=False)
        described = (phrase("symptom.poor_shape", row=row, shape=in_words(*map(str, row[:2]))) for row in shapes)
        return pd.Series(list(map(str, described)), rows.index)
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
        finding = finding_at("exposed_copies", rows, Cure(["copy"]), names=heaviest_names(rows))
        names = rows["kernel"].astype(object)
        if rows["total_ns"][names.str.contains("Pinned|DtoD|Memset")].sum() > rows["total_ns"].sum() / 2:
            finding.advice = str(phrase("exposed_copies.not_pageable"))
        yield finding


def find_throttling(step: MeanStep) -> Iterator[Finding]:
    ranks = step.per_step(step.profile.ranks, ["throttled_ns"]).set_index("rank")
    lost_ns = ranks["throttled_ns"].sum()
    if lost_ns:
        place = pd.DataFrame({"module": [NO_MODULE_ID], "phase": "forward", "what": "", "cost_ns": lost_ns})
        cure = Cure(["compute"], ranks["throttled_ns"].reset_index(name="cost_ns").assign(kind="compute"))
        mhz = float(ranks["lowest_mhz"].min())
        finding = finding_at("throttled", place, cure, phrase("throttled.overlaps"), mhz=mhz)
        yield replace(finding, ranks=step.ranks_with(ranks["throttled_ns"]))
