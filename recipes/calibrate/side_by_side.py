"""Each module's ops and kernels on one side, next to their counterparts on the other."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from msprof_cli.trace.tree import OUTSIDE_ID

from .comparison import Comparison, Side, difference, next_to, of_both
from .tables import most_different_first

_PLACE = ["rank", "phase", "node"]
_VENDOR_PARTS = re.compile(r"^.*::|^aclnn(?:Inplace)?|^_*(?:npu|native)_|_")
_FIGURES = ["calls", "total_ns", "op_calls"]


def detail_rows(side: Side) -> pd.DataFrame:
    """A side's `details` per step, heaviest first."""
    rows = side.summary.details
    rows = rows[rows["module"] != OUTSIDE_ID]
    count = rows["rank"].map(side.weights.counts)
    rows = side.paired(rows.assign(**{name: rows[name] / count for name in _FIGURES}))
    return rows.sort_values("total_ns", ascending=False, kind="stable", ignore_index=True)


def op_rows(details: list[pd.DataFrame]) -> pd.DataFrame:
    figures = {"calls": ("op_calls", "sum"), "kernel_calls": ("calls", "sum"), "ns": ("total_ns", "sum")}
    return _side_by_side(details, "op", figures, lambda op: _VENDOR_PARTS.sub("", op).lower())


def kernel_rows(details: list[pd.DataFrame]) -> pd.DataFrame:
    figures = {"op": ("op", "first"), "calls": ("calls", "sum"), "ns": ("total_ns", "sum")}
    return _side_by_side(details, "kernel", figures, str)


def mean_rows(comparison: Comparison, rows: pd.DataFrame, name: str) -> pd.DataFrame:
    """Ops or kernels as means over the ranks, the most different first."""
    figures = [column for column in of_both("calls", "kernel_calls", "ns") if column in rows]
    means = comparison.mean(rows, ["phase", "node", "category", *of_both(name)], [*figures, "diff_ns"])
    return means.iloc[np.argsort(-means["diff_ns"].abs().to_numpy(), kind="stable")].reset_index(drop=True)


def _side_by_side(
    details: list[pd.DataFrame], name: str, figures: dict[str, tuple[str, str]], plain: Callable[[str], str]
) -> pd.DataFrame:
    """Counterparts have the same plain name or, failing that, the same place by time among their category."""
    sides = []
    for rows in details:
        grouped = rows.groupby([*_PLACE, name], as_index=False, dropna=False, sort=False)
        rows = grouped.agg(category=("category", "first"), **figures).sort_values("ns", ascending=False, kind="stable")
        rows["share"] = rows["ns"] / rows.groupby(_PLACE)["ns"].transform("sum")
        rows["key"] = (
            rows[name].astype(object).map({text: plain(text) for text in rows[name].dropna().unique()}).fillna("")
        )
        rows["turn"] = rows.groupby([*_PLACE, "key"]).cumcount()
        sides.append(rows)
    keys = [*_PLACE, "key", "turn"]
    indexes = [pd.MultiIndex.from_frame(rows[keys]) for rows in sides]
    for rows, alone in zip(sides, (~indexes[0].isin(indexes[1]), ~indexes[1].isin(indexes[0])), strict=True):
        rows.loc[alone, "turn"] = -1 - rows[alone].groupby([*_PLACE, "category"]).cumcount()
        rows.loc[alone, "key"] = rows.loc[alone, "category"]
    rows = next_to(sides[0], sides[1], keys)
    rows["category"] = rows["candidate_category"].fillna(rows["baseline_category"])
    rows["diff_ns"] = difference(rows, "ns")
    return most_different_first(rows[[*_PLACE, "category", *of_both(name, *figures, "share"), "diff_ns"]])
