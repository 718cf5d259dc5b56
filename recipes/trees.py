"""The tree of modules as the views show it: in sections, in order, and on the page with each module's kernels."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd

from msprof_cli.profile.tables import unique_labels
from msprof_cli.profile.weights import MeanStep
from msprof_cli.report.blocks import Block, Column, Icicle, TreeTable
from msprof_cli.spelling import short_name
from msprof_cli.trace.tree import NO_MODULE, ROOT, Tree, paths_of, rolled_up

_OPTIMIZER = "Optimizer"
_APART = "optimizer and no module"
TREE_COLUMNS = [
    Column("name", "module"),
    Column("self_ns", "self"),
    Column("total_ns", "total"),
    Column("share", "share"),
]
_KERNEL_COLUMNS = [
    Column("op", "op"),
    Column("kernel", "kernel", whole="whole"),
    Column("calls", "calls"),
    Column("total_ns", "time"),
]


def in_preorder(rows: pd.DataFrame) -> pd.DataFrame:
    """Rows with a `path` and a `parent`, ordered so that each is followed by its descendants."""
    children: dict[str | None, list[int]] = defaultdict(list)
    paths = rows["path"].tolist()
    known = set(paths)
    for position, parent in enumerate(rows["parent"].tolist()):
        children[parent if parent in known else None].append(position)
    order, pending = [], children[None][::-1]
    while pending:
        order.append(position := pending.pop())
        pending += children.pop(paths[position], [])[::-1]
    return rows.iloc[order].reset_index(drop=True)


def sections(rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """A tree for each phase. All that is not backward is stored as forward, but in training it is not all that pass."""
    section = rows["phase"].astype(object)
    if (section == "backward").any() or (rows["name"] == _OPTIMIZER).any():
        is_apart = (rows["depth"] == 0) & rows["name"].isin([_OPTIMIZER, NO_MODULE]) & (section == "forward")
        section = section.mask(is_apart & ~rows["path"].isin(rows["parent"]), _APART)
    for name in ("forward", "backward", _APART):
        if (section == name).any():
            yield name, in_preorder(rows[section == name])


def with_phase(names: "pd.Series[str]", phases: "pd.Series[str]") -> "pd.Series[str]":
    return names.astype(object) + np.where(phases == "backward", " (bwd)", "")


def tree_blocks(
    which: str, rows: pd.DataFrame, kernels: pd.DataFrame, tree: Tree, columns: list[Column]
) -> tuple[Icicle, TreeTable]:
    """For one section of one profile. `kernels` has phase, path, op, kernel, calls and total_ns."""
    labels = rows["path"].map(dict(zip(tree.paths, unique_labels(tree.names, tree.parents), strict=True)))
    names = (with_phase(name, rows["phase"]) for name in (labels.fillna(rows["path"]), rows["path"]))
    rows = rows.assign(known_as=pd.Series(list(zip(*names, strict=True)), rows.index))
    details = kernels.merge(rows[["phase", "path"]].reset_index(names="row"), on=["phase", "path"])
    details = details.assign(whole=details["kernel"], kernel=details["kernel"].map(short_name))
    includes = np.where(np.isclose(rows["self_ns"], rows["total_ns"]), "", "with children")
    boxes = rows[["name", "depth", "known_as"]].assign(size_ns=rows["total_ns"], includes=includes)
    details = details.sort_values("total_ns", ascending=False)
    table = TreeTable(f"Modules and their kernels, {which}", rows, columns, details, _KERNEL_COLUMNS)
    return Icicle(f"Where the time goes, {which}", boxes), table


def trees_of_mean_step(step: MeanStep) -> list[Block]:
    """For a report that has no table of modules."""
    tree = step.profile.tree
    keys = ["module", "phase", "op", "kernel"]
    kernels = step.details.groupby(keys, as_index=False, dropna=False)[["calls", "total_ns"]].sum()
    kernels["path"] = paths_of(tree, kernels["module"])
    parents = [None if parent == ROOT else tree.paths[parent] for parent in tree.parents]
    nodes = pd.DataFrame({"name": tree.names, "path": tree.paths, "parent": parents, "depth": tree.depths})
    phases = []
    for phase, rows in kernels.groupby("phase"):
        self_ns = np.bincount(rows["module"], rows["total_ns"], len(nodes))
        phases.append(nodes.assign(phase=phase, self_ns=self_ns, total_ns=rolled_up(tree.parents, self_ns)))
    rows = pd.concat(phases, ignore_index=True)
    rows = rows[rows["total_ns"] > 0].assign(share=lambda kept: kept["total_ns"] / kernels["total_ns"].sum())
    return [tree_blocks(name, part, kernels, tree, TREE_COLUMNS)[1] for name, part in sections(rows)]
