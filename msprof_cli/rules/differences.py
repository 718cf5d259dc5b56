"""Known causes of a slower step. A finding's cost is what the candidate spends on it beyond the baseline."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.catalogue import cause_name
from msprof_cli.compare.figures import Figures
from msprof_cli.compare.side_by_side import mean_rows
from msprof_cli.compare.sides import difference, next_to, of_both
from msprof_cli.findings import Finding, Rules
from msprof_cli.rules.explanations import largest_differences, slow_shapes
from msprof_cli.rules.host import in_one_step, long_pauses
from msprof_cli.rules.slow_ranks import slow_ranks, slow_stage
from msprof_cli.rules.symptoms import compared_symptoms
from msprof_cli.rules.wording import SMALLEST_SHARE, advice_for
from msprof_cli.schema import declared
from msprof_cli.trace.host import HOST_CAUSES, Cause
from msprof_cli.trace.tree import NO_MODULE_ID
from msprof_cli.words import duration, percent

_MOST_PLACES = 3
_PLACE = ["phase", "node"]
# Elsewhere a GPU kernel's name may give the type of its accumulator rather than of its operands.
_TYPED_CATEGORIES = ["matmul", "convolution", "attention", "attention backward", "norm", "softmax", "communication"]

rule: Rules[Figures] = Rules()


def finding_rows(figures: Figures) -> pd.DataFrame:
    step = figures.mean["candidate_wall_ns"]
    found = [*rule.apply(figures), *slow_ranks(figures), *slow_stage(figures), *slow_shapes(figures)]
    rows: list[dict[str, Any]] = [
        vars(finding)
        | {"message": finding.message}
        | {
            "share": finding.cost_ns / step,
            "advice": finding.advice
            or advice_for(finding.kind.replace("slow_stage", "slow_rank"), figures.profiles[1]),
        }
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
    places, cause = rows.assign(diff_ns=difference(rows, "host_bound_ns"), what=""), Cause.LAUNCH_BOUND.label
    grown = figures.idle[figures.idle["cause"].isin(HOST_CAUSES)]
    if figures.knows_idle_causes and len(grown):
        cause, growth = grown.iloc[0][["cause", "diff_ns"]]
        message += f". What grew most is {cause_name(cause)} ({cause}, {duration(growth, signed=True)})"
        if cause != Cause.LAUNCH_BOUND.label:
            places = _grown_places(figures, [profile.idle_places(cause) for profile in figures.profiles])
    for found in _from_places(figures, "host_bound", message, places, figures.excess("host_bound_ns")):
        evidence = [*found.evidence, *in_one_step(figures.profiles[1], cause)]
        yield replace(found, evidence=evidence, advice=advice_for(cause, figures.profiles[1]))


@rule
def _long_pauses(figures: Figures) -> Iterator[Finding]:
    cause = Cause.BETWEEN_KERNELS.label
    growth = float(figures.idle["diff_ns"][figures.idle["cause"] == cause].sum()) if figures.knows_idle_causes else 0
    if growth >= SMALLEST_SHARE * figures.mean["candidate_wall_ns"] and (pauses := long_pauses(figures.profiles[1])):
        places = _grown_places(figures, [profile.idle_places(cause) for profile in figures.profiles])
        for found in _from_places(figures, cause, pauses.message, places, growth):
            yield replace(found, advice=pauses.advice)


@rule
def _grown_symptoms(figures: Figures) -> Iterator[Finding]:
    before, after = ({one.kind: one for one in compared_symptoms(profile)} for profile in figures.profiles)
    for kind in after:
        places = _grown_places(figures, [side[kind].places if kind in side else None for side in (before, after)])
        yield from _from_places(figures, kind, after[kind].message, places, float(places["diff_ns"].sum()))


def _grown_places(figures: Figures, sides: Sequence[pd.DataFrame | None]) -> pd.DataFrame:
    """From each side's places, in its own modules."""
    parts = [
        rows.assign(
            node=side.node_of[rows["module"]], diff_ns=sign * rows["cost_ns"], what=rows["what"] if sign > 0 else ""
        )
        for side, sign, rows in zip(figures.comparison.sides, (-1, 1), sides, strict=True)
        if rows is not None
    ]
    rows = pd.concat(parts).sort_values("diff_ns", ascending=False)
    return rows.groupby(_PLACE, as_index=False).agg({"diff_ns": "sum", "what": "first"})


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
