"""What matching knows of one side's modules, over all its ranks."""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from msprof_cli.arrays import Ints
from msprof_cli.compare.names import Name, parse
from msprof_cli.profile.model import Profile
from msprof_cli.trace.kernels.lookup import category_names
from msprof_cli.trace.tree import Tree, rolled_up

Floats = npt.NDArray[np.float64]
# How much of these a module has depends on the vendor, not on the module.
_INCIDENTAL = ("layout", "cast", "fill", "copy", "communication", "other")


@dataclass(frozen=True)
class Outline:
    """The arrays have an item for each module of the tree, and include its descendants."""

    tree: Tree
    calls: Floats
    time: Floats
    height: Ints
    work: Floats
    """The share of each kernel category."""
    is_opaque: npt.NDArray[np.bool_]
    """Its kernels do not tell what it does."""

    def name(self, module: int) -> Name:
        return parse(self.tree.names[module])

    def children(self, module: int) -> list[int]:
        return self.tree.children.get(module, [])


def outline_of(profile: Profile) -> Outline:
    tree, details = profile.tree, profile.details
    categories = {name: n for n, name in enumerate(category_names())}
    category = details["category"].replace("attention backward", "attention").map(categories)
    work = np.zeros((len(tree), len(categories)))
    cells = details["module"].to_numpy(), category.fillna(categories["other"]).to_numpy(np.int64)
    np.add.at(work, cells, details["total_ns"].to_numpy(float))
    work = rolled_up(tree.parents, work)
    time = work.sum(axis=1)
    telling = work * [name not in _INCIDENTAL for name in categories]
    is_opaque = (work[:, categories["other"]] > telling.sum(axis=1)) | (time == 0)
    work = np.where(telling.any(axis=1, keepdims=True), telling, work)
    steps = profile.module_steps
    calls = np.bincount(steps["module"], steps["calls"], len(tree)).astype(float)
    return Outline(tree, calls, time, tree.heights(), work / np.maximum(work.sum(axis=1, keepdims=True), 1), is_opaque)
