"""Whether the two sides' steps do the same work. Fusing, tuning, padding or another device leaves it the same."""

from collections.abc import Iterator, Sequence
from math import inf, log

import numpy as np
import pandas as pd

from msprof_cli.catalogue import Phrase, phrase
from msprof_cli.compare.counterparts import changed_shapes
from msprof_cli.compare.likeness import (
    COUNTED_CATEGORIES,
    LAYER_CATEGORIES,
    NEARLY_ALL,
    NOTABLE_CALLS,
    NOTABLE_SHARE,
    SAME_WORK,
    as_one_category,
    counts_of,
    inferred_layers,
    nothing_alike,
    share_most_time,
    shared_categories,
)
from msprof_cli.compare.sides import Side
from msprof_cli.profile.coverage import mean_share
from msprof_cli.profile.roofline import MATRIX_CATEGORIES
from msprof_cli.trace.marks import LABELLED_KINDS

# Whole captures are not divided by anything, so even a slightly longer one would pass for a slower one.
_SAME_LENGTH = 1.03
# Unfused attention works out the half of the scores that a causal mask hides.
_UNFUSED_ATTENTION = 2
# A backward pass about triples the matrix calls. With less growth, one side's phases just went unrecorded.
_CALLS_WITH_BACKWARD = 1.5
# A model that spends this share of its time in one kind of matrix work cannot do without it.
_MAIN_SHARE = 0.2
# With more of its time in kernels that we do not know, a side may do any work under another name.
_MOST_UNKNOWN = 0.1
# Kernels that only the candidate runs may replace those that it lacks, if they take this share of its time.
_NEW_KERNELS_SHARE = 0.01
# No library takes more kernels to choose a layer's experts and move its tokens.
_KERNELS_OF_A_ROUTER = 12
# Two decimals would show a smaller ratio as 0.
_TINY_RATIO = 0.1
_UNKNOWN_CATEGORIES = ["other", "graph replay"]
_ROUTING = ["moe routing", "softmax", "sort", "other"]
"""A router runs at least one of these in each layer, fused or not."""
_ATTENTION = ["attention", "attention backward"]
_STAND_INS = {"matmul": ["convolution"], "convolution": [], "attention": ["softmax"]}
"""The kinds of matrix work, each with the categories in which it can also be done."""


def work_differences(sides: Sequence[Side], shapes: pd.DataFrame, *, are_whole: bool) -> list[Phrase]:
    """What shows that the work differs, or nothing. Known FLOPs decide, and else the calls of kernels."""
    compute = [side.details[side.details["kind"] == "compute"] for side in sides]
    before, after = (_by_category(rows, len(side.ranks)) for rows, side in zip(compute, sides, strict=True))
    computing = [side.name for side, rows in zip(sides, (before, after), strict=True) if rows["total_ns"].sum()]
    if len(computing) < 2:
        return [phrase("other_work.computes", side=name) for name in computing]
    # A job may share the same work out among another number of devices.
    worlds = [max(side.profile.ranks["world_size"].max(), len(side.profile.ranks)) for side in sides]
    more_devices = worlds[1] / worlds[0]
    in_all = after.assign(**{name: after[name] * more_devices for name in ("calls", "flops")})
    same_calls = _SAME_LENGTH if are_whole else SAME_WORK
    knows_flops = _knows_flops(before, after)
    differences = list(_differences(before, after, compute, shapes, same_calls, knows_flops=knows_flops))
    if differences and any(_differences(before, in_all, compute, shapes, same_calls, knows_flops=knows_flops)):
        return differences
    differences = [*_other_layers(sides, before, after, more_devices), *_recorded_backward(sides, before, after)]
    if differences or knows_flops:
        return differences
    return list(nothing_alike(sides, compute, before, after, more_devices))


def _other_layers(
    sides: Sequence[Side], before: pd.DataFrame, after: pd.DataFrame, more_devices: float
) -> Iterator[Phrase]:
    """Inferred layers are a guess, so the attention kernels must differ in the same way."""
    old, new = map(inferred_layers, sides)
    old_cores, new_cores = before["calls"]["attention"], after["calls"]["attention"]
    if not (old and new and old_cores and new_cores):
        return
    growths = np.array([new / old, new / old * more_devices, new_cores / old_cores])
    if (growths > SAME_WORK).all() or (growths < 1 / SAME_WORK).all():
        yield phrase("other_work.layers", before=old, after=new)


def side_cut_short(sides: Sequence[Side]) -> Side | None:
    """The side with fewer kernels, if its recording lacks some that it launched."""
    kernels = [side.details["calls"].sum() for side in sides]
    fewer = sides[0] if kernels[0] < kernels[1] else sides[1]
    return fewer if fewer.profile.timeline["lost_ns"].any() else None


def _by_category(rows: pd.DataFrame, ranks: int) -> pd.DataFrame:
    """Means over the ranks, with a row for every category that the rules look at."""
    rows = rows.assign(
        known_ns=rows["total_ns"].where(rows["shape"].notna(), 0),
        backward_ns=rows["total_ns"].where(
            (rows["phase"] == "backward") | (rows["category"] == "attention backward"), 0
        ),
    )
    sums = rows.groupby("category")[["calls", "total_ns", "known_ns", "backward_ns", "flops"]].sum() / ranks
    names = {*sums.index, *COUNTED_CATEGORIES, *_UNKNOWN_CATEGORIES, *_ROUTING, *MATRIX_CATEGORIES}
    sums = sums.reindex(sorted(names), fill_value=0)
    return sums.assign(share=sums["total_ns"] / (sums["total_ns"].sum() or 1))


def _differences(
    before: pd.DataFrame,
    after: pd.DataFrame,
    compute: Sequence[pd.DataFrame],
    shapes: pd.DataFrame,
    same_calls: float,
    *,
    knows_flops: bool,
) -> Iterator[Phrase]:
    categories = _flops_categories(before, after)
    (old_low, old_high), (new_low, new_high) = (_flops_range(side, categories) for side in (before, after))
    if new_low > SAME_WORK * old_high > 0 or old_low > SAME_WORK * new_high > 0:
        growth = after.loc[categories, "flops"].sum() / before.loc[categories, "flops"].sum()
        work = "matmuls have" if categories == ["matmul"] else "matrix work has"
        yield phrase("other_work.flops" if growth >= _TINY_RATIO else "other_work.few_flops", work=work, ratio=growth)
        for row in changed_shapes(shapes, ["matmul"]).nlargest(1, "candidate_flops").itertuples():
            yield phrase("other_work.shape", before=row.baseline_shape, after=row.candidate_shape)
        yield from _one_sided_backward(before, after)
    elif not knows_flops:
        yield from _one_sided_backward(before, after)
        yield from _missing_matrix_work(before, after)
        yield from _one_sided_experts(before, after)
        yield from _other_calls(before, after, compute, same_calls)


def _knows_flops(before: pd.DataFrame, after: pd.DataFrame) -> bool:
    categories = _flops_categories(before, after)
    return all(0 < _flops_range(side, categories)[1] < inf for side in (before, after))


def _flops_categories(before: pd.DataFrame, after: pd.DataFrame) -> list[str]:
    """Matmuls and convolutions, and attention too where one side does it as matmuls."""
    categories = []
    for name in ("matmul", "convolution"):
        sides = before.loc[name], after.loc[name]
        is_unknown = any(side["known_ns"] < NEARLY_ALL * side["total_ns"] for side in sides)
        is_notable = max(side["share"] for side in sides) >= NOTABLE_SHARE
        # Convolutions of unknown work on both sides say nothing, but leave the matmuls to be compared.
        if is_notable and not (name == "convolution" and is_unknown and all(side["calls"] for side in sides)):
            categories.append(name)
    has_attention = [bool(side.loc["attention", "calls"]) for side in (before, after)]
    return [*categories, *_ATTENTION] if categories and has_attention[0] != has_attention[1] else categories


def _flops_range(side: pd.DataFrame, categories: list[str]) -> tuple[float, float]:
    """The least and the most that the other side may have, if it does the same work."""
    rows = side.loc[categories]
    rows = rows[rows["total_ns"] > 0]
    known = rows["known_ns"] / rows["total_ns"]
    is_attention = rows.index.isin(_ATTENTION)
    most = (rows["flops"] / known).where(known >= NEARLY_ALL, inf) * np.where(is_attention, _UNFUSED_ATTENTION, 1)
    return float(rows["flops"][~is_attention].sum()), float(most.sum())


def _one_sided_backward(before: pd.DataFrame, after: pd.DataFrame) -> Iterator[Phrase]:
    for name, side, other in (("baseline", before, after), ("candidate", after, before)):
        other_calls = other.loc[MATRIX_CATEGORIES, "calls"].sum()
        has_more_calls = side.loc[MATRIX_CATEGORIES, "calls"].sum() >= _CALLS_WITH_BACKWARD * other_calls > 0
        if has_more_calls and _alone_runs_backward(side, other):
            yield phrase("other_work.backward", side=name)


def _recorded_backward(sides: Sequence[Side], before: pd.DataFrame, after: pd.DataFrame) -> Iterator[Phrase]:
    """Whatever the calls, where the other side's backward pass could not have gone unrecorded."""
    baseline, candidate = sides
    if _alone_runs_backward(before, after) and _would_show_backward(candidate):
        yield phrase("other_work.backward", side=baseline.name)
    if _alone_runs_backward(after, before) and _would_show_backward(baseline):
        yield phrase("other_work.backward", side=candidate.name)


def _alone_runs_backward(side: pd.DataFrame, other: pd.DataFrame) -> bool:
    matrix = side.loc[MATRIX_CATEGORIES].sum()
    return bool(matrix["backward_ns"] > _MAIN_SHARE * matrix["total_ns"] and not other["backward_ns"].sum())


def _would_show_backward(side: Side) -> bool:
    """A server runs none, and ops that were launched one by one come with their autograd nodes."""
    profile = side.profile
    is_eager = mean_share(profile, "op_share") - mean_share(profile, "graph_share") >= NEARLY_ALL
    return is_eager or bool(profile.timeline["kind"].isin(LABELLED_KINDS).any())


def _is_opaque(side: pd.DataFrame) -> bool:
    return bool(side.loc[_UNKNOWN_CATEGORIES, "share"].sum() > _MOST_UNKNOWN)


def _missing_matrix_work(before: pd.DataFrame, after: pd.DataFrame) -> Iterator[Phrase]:
    for name, side, other in (("baseline", before, after), ("candidate", after, before)):
        if _is_opaque(other):
            continue
        for category, stand_ins in _STAND_INS.items():
            share = side["share"][category]
            if share >= _MAIN_SHARE and not other["calls"][[category, *stand_ins]].sum():
                yield phrase("other_work.only", side=name, category=category, share=share)


def _one_sided_experts(before: pd.DataFrame, after: pd.DataFrame) -> Iterator[Phrase]:
    for name, side, other in (("baseline", before, after), ("candidate", after, before)):
        routers = side["calls"]["moe routing"]
        may_route = other.loc[_ROUTING, "calls"].sum() * _KERNELS_OF_A_ROUTER >= routers
        if routers >= NOTABLE_CALLS and not _is_opaque(other) and not may_route:
            yield phrase("other_work.experts", side=name)


def _other_calls(
    before: pd.DataFrame, after: pd.DataFrame, compute: Sequence[pd.DataFrame], same_calls: float
) -> Iterator[Phrase]:
    """Fusing changes the calls of one category. Other layers, or another meaning of a step, change those of all."""
    categories = shared_categories(before, after, LAYER_CATEGORIES)
    old, new = (side.loc[categories] if categories else as_one_category(side) for side in (before, after))
    growth = new["calls"] / old["calls"]
    if not ((growth > same_calls).all() or (growth < 1 / same_calls).all()):
        return
    if len(growth) == 1 and not _is_more_of_the_same(
        growth.iloc[0], new["total_ns"].sum() / old["total_ns"].sum(), compute
    ):
        return
    yield phrase("other_work.counts", counts=counts_of(old, new))


def _is_more_of_the_same(more_calls: float, more_time: float, compute: Sequence[pd.DataFrame]) -> bool:
    """The sides run mostly the same kernels, and their time goes with the calls. After fusing it would not."""
    time_follows_calls = more_time > 0 and abs(log(more_time / more_calls)) < abs(log(more_time))
    return time_follows_calls and share_most_time(compute, "kernel")


def missing_ns(baseline: Side, candidate: Side) -> float:
    """What a candidate that only lacks some of the baseline's calls would take for them, at its pace in the rest."""
    if baseline.profile.baseline_version == 1:  # Its calls are means over every step, even an autotuning one.
        return 0
    before, after = (
        side.mean_over_ranks(side.details[side.details["kind"] != "copy"], ["kernel"], ["calls", "total_ns"])
        for side in (baseline, candidate)
    )
    rows = before.merge(after, on="kernel", how="outer", suffixes=("", "_new")).set_index("kernel").fillna(0)
    kept = rows[(rows["calls_new"] > 0) & (rows["total_ns"] > 0)]
    added_ns = rows["total_ns_new"] * (1 - rows["calls"] / rows["calls_new"]).clip(lower=0).fillna(0)
    if kept.empty or added_ns.sum() > _NEW_KERNELS_SHARE * rows["total_ns_new"].sum():
        return 0
    # A kernel that serves shapes of very different times can seem to change its pace, so the median kernel gives it.
    pace = ((kept["total_ns_new"] / kept["calls_new"]) / (kept["total_ns"] / kept["calls"])).sort_values()
    running_ns = kept["total_ns_new"][pace.index].cumsum()
    median_pace = float(pace[running_ns >= running_ns.iloc[-1] / 2].iloc[0])
    lacking = (1 - rows["calls_new"] / rows["calls"]).clip(lower=0).fillna(0)
    return median_pace * float((rows["total_ns"] * lacking).sum())


def other_type(sides: Sequence[Side]) -> tuple[str, str] | None:
    """Each side's main type in matmuls, if those are of another width."""
    types = []
    for side in sides:
        flops = side.details[side.details["category"] == "matmul"].groupby("dtype")["flops"].sum()
        if not flops.sum():
            return None
        types.append(str(flops.idxmax()))
    return None if types[0] == types[1] or {*types} == {"bf16", "fp16"} else (types[0], types[1])
