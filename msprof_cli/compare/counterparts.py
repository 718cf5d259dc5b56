"""Each module's ops, kernels and shapes on one side, next to their counterparts on the other."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import pandas as pd

from msprof_cli.compare.sides import Side, most_different_first, next_to, of_both, with_difference
from msprof_cli.spelling import gist

_PLACE = ["rank", "phase", "node"]
_CELL = ["node", "phase", "category"]
_VENDOR_PARTS = re.compile(r"^.*::|^aclnn(?:Inplace)?|^_*(?:npu|native)_|_")


def op_rows(sides: Sequence[Side]) -> pd.DataFrame:
    figures = {"calls": ("op_calls", "sum"), "kernel_calls": ("calls", "sum"), "ns": ("total_ns", "sum")}
    return _pair_off(sides, "op", figures, [["plain_op"], ["category"]])


def kernel_rows(sides: Sequence[Side]) -> pd.DataFrame:
    figures = {"op": ("op", "first"), "shape": ("shape", "first"), "calls": ("calls", "sum"), "ns": ("total_ns", "sum")}
    likenesses = [["kernel"], ["plain_op", "category", "shape"], ["plain_op", "category"], ["category"]]
    return _pair_off(sides, "kernel", figures, likenesses)


def _pair_off(
    sides: Sequence[Side], name: str, figures: dict[str, tuple[str, str]], likenesses: list[list[str]]
) -> pd.DataFrame:
    """Rows that agree in the first of `likenesses` pair off in order of time, those left by the next, and so on."""
    details = pd.concat([side.details.assign(side=side.name) for side in sides])
    grouped = details.groupby(["side", *_PLACE, name], as_index=False, dropna=False, sort=False)
    rows = grouped.agg(category=("category", "first"), **figures)
    rows = rows.sort_values("ns", ascending=False, kind="stable", ignore_index=True)
    rows["share"] = rows["ns"] / rows.groupby(["side", *_PLACE])["ns"].transform("sum")
    rows["plain_op"] = pd.factorize(rows["op"].map(_plain_op))[0]
    pair = np.arange(len(rows))
    alone = rows
    for keys in likenesses:
        turn = alone.groupby(["side", *_PLACE, *keys], dropna=False, sort=False).cumcount()
        alike = alone.assign(turn=turn, row=alone.index).groupby([*_PLACE, *keys, "turn"], dropna=False, sort=False)
        pair[alone.index] = alike["row"].transform("first")
        alone = alone[alike["row"].transform("size") == 1]
    rows = rows.assign(pair=pair)
    rows = with_difference(next_to([rows[rows["side"] == side.name] for side in sides], [*_PLACE, "pair"]))
    rows["category"] = rows["candidate_category"].fillna(rows["baseline_category"])
    return most_different_first(rows[[*_PLACE, "category", *of_both(name, *figures, "share"), "diff_ns"]])


@lru_cache(maxsize=1 << 12)
def _plain_op(op: object) -> str:
    """What aten::add_, aclnnInplaceAdd and npu::npu_add have in common."""
    return _VENDOR_PARTS.sub("", op).lower() if isinstance(op, str) else ""


def split_unsure_pairs(kernels: pd.DataFrame) -> pd.DataFrame:
    """Of several kernels of one op and category, only their times would say which is which, so each stands alone."""
    before, after = (kernels[name].map(gist, na_action="ignore") for name in of_both("kernel"))
    is_renamed = before.notna() & after.notna() & (before != after)
    rivals = is_renamed.groupby([kernels["category"], kernels["candidate_op"].fillna("")]).transform("sum")
    is_unsure = is_renamed & (rivals > 1)
    parts = [kernels[~is_unsure]]
    for blanked in ("candidate", "baseline"):
        kept = [name for name in kernels.columns if not name.startswith(blanked)]
        parts.append(kernels.loc[is_unsure, kept])
    rows = pd.concat(parts).astype(dict.fromkeys(of_both("ns", "calls"), float))
    return most_different_first(with_difference(rows))


def shape_rows(sides: Sequence[Side]) -> pd.DataFrame:
    """Means over the ranks. Shapes that differ pair by their size, where both sides have equally many left."""
    tables = [_mean_shapes(side) for side in sides]
    keys = [pd.MultiIndex.from_frame(rows[[*_CELL, "shape"]]) for rows in tables]
    left_over = tables[0][~keys[0].isin(keys[1])], tables[1][~keys[1].isin(keys[0])]
    counts = [rows.groupby(_CELL).size() for rows in left_over]
    for rows, alone in zip(tables, left_over, strict=True):
        cells = pd.MultiIndex.from_frame(alone[_CELL])
        pairs_off = counts[0].reindex(cells).to_numpy() == counts[1].reindex(cells).to_numpy()
        turn = alone.sort_values("flops", kind="stable").groupby(_CELL).cumcount().reindex(alone.index)
        rows["pair"] = rows["shape"]
        rows.loc[alone.index[pairs_off], "pair"] = [f"#{number}" for number in turn[pairs_off]]
    return most_different_first(with_difference(next_to(tables, [*_CELL, "pair"]).drop(columns="pair")))


def _mean_shapes(side: Side) -> pd.DataFrame:
    keys, rows = [*_CELL, "shape"], side.details.dropna(subset="shape").astype({"shape": object})
    means = side.mean_over_ranks(rows, keys, ["total_ns", "work_calls", "flops"])
    means = means.join(rows.groupby(keys)[["kernel", "dtype"]].first(), on=keys).astype({"shape": object})
    return means.rename(columns={"total_ns": "ns", "work_calls": "calls"})


def changed_shapes(shapes: pd.DataFrame, categories: Sequence[str]) -> pd.DataFrame:
    """The rows of `shape_rows` that pair one shape with another."""
    rows = shapes[shapes["category"].isin(categories)].dropna(subset=of_both("shape"))
    return rows[rows["baseline_shape"] != rows["candidate_shape"]]
