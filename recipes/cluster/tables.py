"""Our summaries under msprof-analyze's column names."""

from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.arrays import take
from msprof_cli.profile.model import MODULE_KEYS, Profile
from msprof_cli.profile.tables import listed
from msprof_cli.trace.tree import FIRST_MODULE_ID, OUTSIDE_ID, ROOT, Tree

MODULE_COLUMNS = ["Parent Module", "Module"]


def op_rows(summary: Profile, *, whole_capture: bool) -> pd.DataFrame:
    """Sums over the capture by rank, module, phase and innermost op, in the tree's order. Copies are not kernels."""
    tree, details, keys = summary.tree, summary.details, [*MODULE_KEYS, "inner_op"]
    if not whole_capture:
        details = details[details["module"] != OUTSIDE_ID]
    # An op's call is counted with its first piece of work, which may be a copy.
    details = details.assign(calls=details.groupby(keys, dropna=False)["inner_op_calls"].transform("sum"))
    details = details[details["kind"] != "copy"]
    sums = details.groupby(keys, dropna=False, sort=False).agg(calls=("calls", "first"), total_ns=("total_ns", "sum"))
    rows = listed(details.drop_duplicates([*keys, "kernel"]), keys, kernels="kernel").join(sums.reset_index(drop=True))
    module, total = rows["module"].to_numpy(), rows["total_ns"].astype(float)
    mean = total / rows["calls"].where(rows["calls"] > 0)
    in_modules = total.where(module >= FIRST_MODULE_ID)
    rows = rows.rename(columns={"inner_op": "op"}).assign(
        **module_names(tree, module, rows["phase"]),
        kernels=rows["kernels"].map(", ".join),
        total_ns=total,
        mean_ns=mean,
        total_us=total / 1000,
        mean_us=mean / 1000,
        share=in_modules / in_modules.groupby(rows["rank"]).transform("sum"),
    )
    place = np.argsort(tree.preorder())[module]
    return rows.iloc[np.lexsort((place, rows["phase"] != "forward", rows["rank"]))].reset_index(drop=True)


def module_names(tree: Tree, module: Any, phase: "pd.Series[str]") -> dict[str, Any]:
    """The columns `parent` and `name`, which are null for module -1."""
    parents = np.array(["" if parent == ROOT else tree.paths[parent] for parent in tree.parents], object)
    names = np.array(tree.names, object)
    backward, forward = (take(texts, module, None) for texts in ("[Backward]" + names, names))
    return {"parent": take(parents, module, None), "name": np.where(phase == "backward", backward, forward)}


def renamed(rows: pd.DataFrame, columns: dict[str, str]) -> pd.DataFrame:
    return rows[list(columns)].rename(columns=columns)
