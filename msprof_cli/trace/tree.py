"""The tree of module paths. Modules are numbered, and a parent's number is below its children's."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import translate

import numpy as np
import numpy.typing as npt

from msprof_cli.arrays import Array, Ints, Mask, Texts, take

NO_MODULE = "(no module)"
OUTSIDE_STEPS = "(outside steps)"

ROOT = -1
NO_MODULE_ID = 0
OUTSIDE_ID = 1
FIRST_MODULE_ID = 2


@dataclass
class Tree:
    names: list[str] = field(default_factory=lambda: [NO_MODULE, OUTSIDE_STEPS])
    paths: list[str] = field(default_factory=lambda: [NO_MODULE, OUTSIDE_STEPS])
    parents: list[int] = field(default_factory=lambda: [ROOT, ROOT])
    depths: list[int] = field(default_factory=lambda: [0, 0])
    children: dict[int, list[int]] = field(default_factory=lambda: {ROOT: []})
    """Children are in the order of their first calls. The two reserved paths are nobody's children."""
    ids: dict[str, int] = field(default_factory=lambda: {NO_MODULE: NO_MODULE_ID, OUTSIDE_STEPS: OUTSIDE_ID})

    def __len__(self) -> int:
        return len(self.names)

    def path_under(self, parent: int, name: str) -> str:
        return name if parent == ROOT else f"{self.paths[parent]}/{name}"

    def add(self, parent: int, name: str) -> int:
        """The number of a parent's child of that name, which is made if it is new."""
        path = self.path_under(parent, name)
        if path not in self.ids:
            self.ids[path] = len(self)
            self.children.setdefault(parent, []).append(len(self))
            self.names.append(name)
            self.paths.append(path)
            self.parents.append(parent)
            self.depths.append(0 if parent == ROOT else self.depths[parent] + 1)
        return self.ids[path]

    def absorb(self, other: "Tree", is_merged: Mask | None = None) -> Ints:
        """Add another tree's modules, but for those to be merged into their parents. Returns their new numbers."""
        numbers: list[int] = []
        for module, (name, parent) in enumerate(zip(other.names, other.parents, strict=True)):
            above = ROOT if parent == ROOT else numbers[parent]
            numbers.append(above if is_merged is not None and is_merged[module] else self.add(above, name))
        return np.array(numbers, np.int32)

    def common_ancestors(self, first: Ints, second: Ints) -> Ints:
        """For each pair, the deepest module that is or holds both."""
        parents = np.array([NO_MODULE_ID if parent == ROOT else parent for parent in self.parents])
        while (first != second).any():  # A parent's number is below its children's.
            later, earlier = np.maximum(first, second), np.minimum(first, second)
            first, second = np.where(later > earlier, parents[later], later), earlier
        return first

    def is_below(self, levels: int | None) -> Mask | None:
        return None if levels is None else np.array(self.depths) >= levels

    def heights(self) -> Ints:
        """How many levels lie below each module."""
        heights = np.zeros(len(self), np.int64)
        for module, children in sorted(self.children.items(), reverse=True):
            if module != ROOT:
                heights[module] = heights[children].max() + 1
        return heights

    def preorder(self) -> list[int]:
        order, pending = [], self.children[ROOT][::-1]
        while pending:
            order.append(pending.pop())
            pending += self.children.get(order[-1], [])[::-1]
        return [*order, NO_MODULE_ID, OUTSIDE_ID]


def rolled_up(parents: Sequence[int], values: Array) -> Array:
    """Each node's values with those of its descendants added. `values` has a row for each node, parents first."""
    totals = values.copy()
    for node in range(len(parents) - 1, ROOT, -1):
        if parents[node] != ROOT:
            totals[parents[node]] += totals[node]
    return totals


def paths_of(tree: Tree, module: npt.ArrayLike) -> Texts:
    """The path of each module, or null for -1."""
    return take(np.array(tree.paths, object), np.asarray(module), None)


def path_fits(pattern: str, path: str) -> bool:
    """The pattern, with a shell's wildcards and in any letter case, fits the path's last names."""
    return bool(re.match(f"(?s:.*/)?{translate(pattern.strip())}", path, re.IGNORECASE))
