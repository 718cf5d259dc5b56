"""Each module's ops and kernels on one side, next to their counterparts on the other."""

import re
from functools import lru_cache

import numpy as np
import pandas as pd

from msprof_cli.compare.comparison import Comparison
from msprof_cli.compare.sides import difference, most_different_first, next_to, of_both

_PLACE = ["rank", "phase", "node"]
_VENDOR_PARTS = re.compile(r"^.*::|^aclnn(?:Inplace)?|^_*(?:npu|native)_|_")


def op_rows(details: list[pd.DataFrame]) -> pd.DataFrame:
    figures = {"calls": ("op_calls", "sum"), "kernel_calls": ("calls", "sum"), "ns": ("total_ns", "sum")}
    return _side_by_side(details, "op", figures, [["plain_op"], ["category"]])


def kernel_rows(details: list[pd.DataFrame]) -> pd.DataFrame:
    figures = {"op": ("op", "first"), "shape": ("shape", "first"), "calls": ("calls", "sum"), "ns": ("total_ns", "sum")}
    return _side_by_side(
        details,
        "kernel",
        figures,
        [["kernel"], ["plain_op", "category", "shape"], ["plain_op", "category"], ["category"]],
    )


def mean_rows(comparison: Comparison, rows: pd.DataFrame) -> pd.DataFrame:
    """Ops or kernels as means over the ranks, the most different first."""
    names, figures = (
        [column for column in of_both(*wanted) if column in rows]
        for wanted in (("op", "kernel"), ("calls", "kernel_calls", "ns"))
    )
    means = comparison.mean(rows, ["phase", "node", "category", *names], [*figures, "diff_ns"])
    means = means.astype(dict.fromkeys(names, object))
    return means.iloc[np.argsort(-means["diff_ns"].abs().to_numpy(), kind="stable")].reset_index(drop=True)


def _side_by_side(
    details: list[pd.DataFrame], name: str, figures: dict[str, tuple[str, str]], likenesses: list[list[str]]
) -> pd.DataFrame:
    """Rows that agree in the first of `likenesses` pair off in order of time, those left by the next, and so on."""
    both = pd.concat([own.assign(side=side) for side, own in enumerate(details)])
    grouped = both.groupby(["side", *_PLACE, name], as_index=False, dropna=False, sort=False)
    rows = grouped.agg(category=("category", "first"), **figures)
    rows = rows.sort_values("ns", ascending=False, kind="stable", ignore_index=True)
    rows["share"] = rows["ns"] / rows.groupby(["side", *_PLACE])["ns"].transform("sum")
    rows["plain_op"] = pd.factorize(rows["op"].map(_plain_op))[0]
    pair = np.arange(len(rows))
    alone = rows
    for keys in likenesses:
        turn = alone.groupby(["side", *_PLACE, *keys], dropna=False, sort=False).cumcount()
        alike = alone.assign(turn=turn, row=alone.index).groupby([*_PLACE, *keys, "turn"], dropna=False, sort=False)[
            "row"
        ]
        pair[alone.index] = alike.transform("first")
        alone = alone[alike.transform("size") == 1]
    rows = rows.assign(pair=pair)
    rows = next_to([rows[rows["side"] == side] for side in (0, 1)], [*_PLACE, "pair"])
    rows["category"] = rows["candidate_category"].fillna(rows["baseline_category"])
    rows["diff_ns"] = difference(rows, "ns")
    return most_different_first(rows[[*_PLACE, "category", *of_both(name, *figures, "share"), "diff_ns"]])


@lru_cache(maxsize=1 << 12)
def _plain_op(op: object) -> str:
    """What aten::add_, aclnnInplaceAdd and npu::npu_add have in common."""
    return _VENDOR_PARTS.sub("", op).lower() if isinstance(op, str) else ""
