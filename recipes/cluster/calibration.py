"""A comparison as msprof-analyze's table: each module's ops on the two sides, next to each other by size."""

import numpy as np
import pandas as pd

from msprof_cli.compare.comparison import Comparison, Side
from msprof_cli.compare.sides import next_to
from msprof_cli.trace.tree import OUTSIDE_ID

from .modes import COLUMNS
from .tables import MODULE_COLUMNS, module_names

_LABELS = {"baseline": "GPU", "candidate": "NPU"}
_MATCH_TYPES = {"exact": "rule", "rule": "rule", "fuzzy": "fuzzy", "position": "fuzzy"}
_RATIO, _DIFF = "(NPU/GPU) Module Time Ratio", "(NPU-GPU,us) Module Time Diff"
_MODULE = ["rank", "phase", "node"]

MERGED_COLUMNS = [*(f"({label}) {column}" for label in _LABELS.values() for column in MODULE_COLUMNS), _RATIO, _DIFF]


def compared_rows(comparison: Comparison, gpu_ops: pd.DataFrame, npu_ops: pd.DataFrame) -> pd.DataFrame:
    """From each side's `op_rows`, once they are `paired`. The first column is the rank."""
    rows = next_to([_by_size(gpu_ops), _by_size(npu_ops)], [*_MODULE, "place"])
    gpu_us, npu_us = (rows.groupby(_MODULE)[f"{side}_total_us"].transform("sum") for side in _LABELS)
    # The GPU's time is scaled to as many steps as the NPU ran.
    gpu_us *= _steps(comparison.candidate, rows) / _steps(comparison.baseline, rows)
    nodes = comparison.nodes.iloc[rows["node"]].reset_index(drop=True)
    in_steps = rows["node"] != OUTSIDE_ID

    table = pd.DataFrame({"rank": rows["rank"]})
    for side in comparison.sides:
        tree = side.profile.tree
        module = nodes[f"{side.name}_path"].map(tree.ids).fillna(-1).to_numpy(np.int64)
        for column, names in zip(MODULE_COLUMNS, module_names(tree, module, rows["phase"]).values(), strict=True):
            table[f"({_LABELS[side.name]}) {column}"] = names
    table["Match Type"] = nodes["match"].map(_MATCH_TYPES).astype(object)
    for name, label in reversed(_LABELS.items()):
        rows[f"{name}_calls"] = rows[f"{name}_calls"].astype("Int64")
        rows[f"{name}_share"] = _as_text(rows[f"{name}_share"], "{:.2%}")
        for key, column in COLUMNS["compared"].items():
            table[f"({label}) {column}"] = rows[f"{name}_{key}"]
    table[_RATIO] = _as_text((npu_us / gpu_us).where(in_steps & (gpu_us > 0) & (npu_us > 0)), "{:.2f}")
    table[_DIFF] = (npu_us - gpu_us).where(in_steps)
    return table.iloc[np.lexsort((rows["place"], rows["node"], rows["phase"], -table[_DIFF], rows["rank"]))]


def _by_size(ops: pd.DataFrame) -> pd.DataFrame:
    ops = ops.sort_values("total_us", ascending=False, kind="stable")
    return ops.assign(place=ops.groupby(_MODULE).cumcount())


def _steps(side: Side, rows: pd.DataFrame) -> "pd.Series[float]":
    return rows["rank"].map(side.ranks).map(side.weights.counts).astype(float)


def _as_text(numbers: "pd.Series[float]", form: str) -> "pd.Series[str]":
    return numbers.astype(object).map(form.format, na_action="ignore").astype(object)  # type: ignore[return-value, unused-ignore]
