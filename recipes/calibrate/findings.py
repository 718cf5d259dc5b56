"""Known causes of a slower step. A finding's cost is what the candidate spends on it beyond the baseline."""

from collections.abc import Callable, Iterator
from statistics import median_low
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.findings import Finding, Rules
from msprof_cli.report.formatting import duration, percent, shortened
from msprof_cli.schema import declared
from msprof_cli.trace.categories import gist
from msprof_cli.trace.tree import NO_MODULE_ID
from msprof_cli.words import spans

from .explanations import largest_differences, slow_shapes
from .figures import Figures
from .side_by_side import mean_rows
from .sides import difference, next_to, of_both

SMALLEST_SHARE = 0.01
_MOST_PLACES = 3
_PLACE = ["phase", "node"]
# Elsewhere a GPU kernel's name may give the type of its accumulator rather than of its operands.
_TYPED_CATEGORIES = ["matmul", "convolution", "attention", "attention backward", "norm", "softmax", "communication"]
_ADVICE = {
    "host_bound": "Launch less or sooner: graph mode, fused ops, no .item() in the step.",
    "slow_shape": "Time this shape alone, and tune its library or give it another layout.",
    "misaligned": "Pad that side to a multiple of 16, or use a fused op that does without this matmul.",
    "more_work": "Check the batch, lengths, padding, types and parallel layout of both runs.",
    "slower_chip": "The same kernels cannot win this back: only less work or a narrower type can.",
    "less_efficient": "Compare its kernels with --table shapes, and time the slowest shape alone.",
    "slower": "Record shapes on both sides (record_shapes=True; Level1 on Ascend), and compare with --table kernels.",
    "ai_cpu": "Give these ops a type that the AI Core supports (often int32 or float32 for int64 or float64), or use "
    "an equivalent op.",
    "layout": "Keep tensors contiguous and in one format; convert weights once, ahead of the step.",
    "cast": "Keep inputs and weights in one type, and look for autocast boundaries.",
    "split_op": "Use the fused op where there is one, or torch.compile.",
    "lost_overlap": "Turn overlap on again (asynchronous collectives, gradient buckets), and look for a new wait.",
    "dtype": "Check the autocast settings and the type in which the weights were loaded.",
    "slow_rank": "Look at that rank's host, device and share of the data; `msprof-cli match` shows what it was doing.",
}
_ASCEND_ADVICE = _ADVICE | {
    "host_bound": _ADVICE["host_bound"] + " Set TASK_QUEUE_ENABLE=2, and bind CPUs.",
    "split_op": "Use the fused op where there is one, such as torch_npu.npu_rms_norm or npu_swiglu.",
}

rule: Rules[Figures] = Rules()


def finding_rows(figures: Figures) -> pd.DataFrame:
    step = figures.mean["candidate_wall_ns"]
    is_ascend = figures.comparison.candidate.summary.ranks["format"].iloc[0].startswith("ascend")
    advice = _ASCEND_ADVICE if is_ascend else _ADVICE
    found = [*rule.apply(figures), *slow_shapes(figures)]
    rows: list[dict[str, Any]] = [
        vars(finding) | {"share": finding.cost_ns / step, "advice": advice[finding.kind]}
        for finding in [*found, *largest_differences(figures, found)]
        if finding.cost_ns and finding.cost_ns >= SMALLEST_SHARE * step > 0
    ]
    return declared("calibrate", "findings").frame(sorted(rows, key=lambda row: -row["cost_ns"]))


def _from_places(
    figures: Figures, kind: str, message: str, places: pd.DataFrame, cost: float | None = None
) -> Iterator[Finding]:
    """`places` has a `diff_ns`, and a `what` to say, for some phases of some nodes."""
    places = places[places["diff_ns"] > 0]
    worst = places.nlargest(_MOST_PLACES, "diff_ns")
    evidence = [
        f"{label}: {what}{', ' if what else ''}{duration(ns, signed=True)}"
        for label, what, ns in zip(figures.label(worst), worst["what"], worst["diff_ns"], strict=True)
    ]
    if len(worst):
        total = float(places["diff_ns"].sum()) if cost is None else cost
        path = figures.comparison.nodes["path"][worst["node"].iloc[0]]
        yield Finding(kind, [], message, cost_ns=total, path=path, evidence=evidence)


@rule
def _host_bound(figures: Figures) -> Iterator[Finding]:
    if not figures.comparison.knows_launches:
        return
    rows = figures.mean_modules
    before, after = (duration(figures.mean[name]) for name in of_both("host_bound_ns"))
    message = f"Host bound: the device waits {after} for late launches, against {before}"
    places = rows.assign(diff_ns=difference(rows, "host_bound_ns"), what="")
    yield from _from_places(figures, "host_bound", message, places, figures.excess("host_bound_ns"))


@rule
def _overheads(figures: Figures) -> Iterator[Finding]:
    def on_ai_cpu(rows: pd.DataFrame) -> "pd.Series[bool]":
        return (rows["kind"] == "compute") & rows["core"].isin(["AI_CPU", "AICPU"])

    kinds: dict[str, tuple[str, Callable[[pd.DataFrame], pd.Series[bool]]]] = {
        "ai_cpu": ("AI CPU fallback", on_ai_cpu),
        "layout": ("Layout changes", lambda rows: (rows["category"] == "layout") & ~on_ai_cpu(rows)),
        "cast": ("Type casts", lambda rows: (rows["category"] == "cast") & ~on_ai_cpu(rows)),
    }
    for kind, (title, chosen) in kinds.items():
        before, after = (rows[chosen(rows)] for rows in figures.details)
        if after.empty:
            continue
        after = after.assign(name=after["op_type"].astype(object).fillna(after["kernel"]))
        places = next_to([figures.comparison.mean(rows, _PLACE, ["total_ns"]) for rows in (before, after)], _PLACE)
        places = places.merge(after.groupby(_PLACE, as_index=False)["name"].first(), how="left")
        places = places.assign(diff_ns=difference(places, "total_ns"), what=places["name"].fillna("").map(_brief))
        heaviest = after.groupby("name")["total_ns"].sum().nlargest(_MOST_PLACES).index
        message = f"{title} ({', '.join(dict.fromkeys(map(_brief, heaviest)))})"
        yield from _from_places(figures, kind, message, places, float(places["diff_ns"].sum()))


def _brief(kernel: str) -> str:
    return shortened(gist(kernel), 40)


@rule
def _split_ops(figures: Figures) -> Iterator[Finding]:
    """An op that became several kernels, or a module whose one op became several."""
    ops = mean_rows(figures.comparison, figures.ops)
    ops = ops[(ops["baseline_op"] == ops["candidate_op"]) & (ops["category"] != "communication")]
    ops = _split(ops, "kernel_calls", ops["candidate_op"] + " is ")
    modules = figures.mean_modules
    modules = _split(modules[modules["node"] != NO_MODULE_ID], "kernels", "a call is ")
    places = pd.concat([ops, modules[~modules["node"].isin(ops["node"])]], ignore_index=True)
    return _from_places(figures, "split_op", "One op became many kernels", places)


def _split(rows: pd.DataFrame, kernels: str, subject: "str | pd.Series[str]") -> pd.DataFrame:
    before, after = (rows[count] / rows[calls] for count, calls in zip(of_both(kernels), of_both("calls"), strict=True))
    counts = [f"{new:.3g} kernels, against {old:.3g}" for old, new in zip(before, after, strict=True)]
    rows = rows.assign(what=subject + pd.Series(counts, rows.index, dtype=str))
    return rows.loc[(before > 0) & (after >= 2 * before) & (after >= before + 2), [*_PLACE, "diff_ns", "what"]]


@rule
def _lost_overlap(figures: Figures) -> Iterator[Finding]:
    comm, exposed, wait = (
        np.array([figures.mean[name] for name in of_both(figure)])
        for figure in ("comm_ns", "exposed_comm_ns", "peer_wait_ns")
    )
    transfer = comm - wait
    if transfer.min() > 0:
        before, after = (comm - exposed) / transfer
        evidence = [f"compute hides {percent(after)} of it, against {percent(before)}"]
        if before - after >= 0.1:
            cost = transfer[1] * (before - after)
            yield Finding("lost_overlap", [], "Communication no longer overlaps", cost_ns=cost, evidence=evidence)


@rule
def _dtypes(figures: Figures) -> Iterator[Finding]:
    keys, sides = [*_PLACE, "category"], []
    for rows in figures.details:
        rows = rows[rows["category"].isin(_TYPED_CATEGORIES) & rows["dtype"].notna()]
        rows = figures.comparison.mean(rows, [*keys, "dtype"], ["total_ns"]).sort_values("total_ns", ascending=False)
        sides.append(rows.groupby(keys, as_index=False).agg(dtype=("dtype", "first"), ns=("total_ns", "sum")))
    rows = next_to(sides, keys).dropna()
    rows = rows[rows["baseline_dtype"] != rows["candidate_dtype"]]
    what = [f"{kind} in {new}, against {old}" for kind, old, new in rows[["category", *of_both("dtype")]].to_numpy()]
    return _from_places(figures, "dtype", "Types differ", rows.assign(diff_ns=difference(rows, "ns"), what=what))


@rule
def _slow_ranks(figures: Figures) -> Iterator[Finding]:
    """A slow rank is the one that never waits. Ranks that were as uneven in the baseline are not slow."""
    ranks = figures.ranks.set_index("rank")
    if len(ranks) < 2:
        return
    growth = difference(ranks, "wall_ns") - difference(ranks, "peer_wait_ns")
    beyond_usual = growth - median_low(growth)
    scatter = median_low(beyond_usual.abs())
    own = ranks["candidate_wall_ns"] - ranks["candidate_peer_wait_ns"]
    lag = np.minimum(beyond_usual, own - median_low(own))
    if len(slow := lag[lag > max(6 * scatter, 0.03 * own.median(), lag.max() / 2)]):
        others = ranks.drop(slow.index).median()
        evidence = [
            f"{label} {duration(ranks.loc[slow.index, name].mean())}, against {duration(others[name])} on the others"
            for name, label in (
                ("candidate_compute_ns", "compute"),
                ("candidate_idle_ns", "idle"),
                ("candidate_peer_wait_ns", "waiting for peers"),
            )
        ]
        message = f"Slow rank {spans(slow.index)}"
        yield Finding("slow_rank", slow.index.tolist(), message, cost_ns=float(slow.max()), evidence=evidence)
