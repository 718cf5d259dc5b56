"""Modules and phases from the names of MindSpore's kernels, which spell out the cells around them.

`Gradients/Default/net-Net/blocks-CellList/3-Block/fc-Dense/gradMatMul/MatMul-op38` is backward work of
`Net/Block/Dense`. As with PyTorch's modules, a cell goes by its class, and a list of cells is no level.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from msprof_cli import limits
from msprof_cli.arrays import Ints, Mask, expand_spans, group, rows_where, take
from msprof_cli.trace.model import Trace
from msprof_cli.trace.tree import NO_MODULE_ID, ROOT, Tree

SCOPE_NAMES = "MindSpore's scope names"
# A fused kernel has the names of all its ops, one after another, and goes with the first.
_SCOPED = re.compile(r"(recompute_)?(Gradients/)?(recompute_)?Default/(.*?)[^/]*-op\d")
_GRADIENT_OF_AN_OP = re.compile(r"[gG]rad(_|[A-Z])[^-]*(-expand)?")
_LISTS = ("CellList", "CellDict")


class _Cell(NamedTuple):
    attribute: str
    name: str


class _Scope(NamedTuple):
    cells: list[_Cell]
    backward: bool
    recomputed: bool


@dataclass(frozen=True)
class Scopes:
    trace: Trace
    by_name: list[_Scope | None]

    def of_work(self, values: list[bool]) -> Mask:
        return take(np.array(values), self.trace.work.name.codes, False)

    @property
    def is_known(self) -> Mask:
        return self.of_work([scope is not None for scope in self.by_name])

    @property
    def backward(self) -> Mask:
        return self.of_work([scope is not None and scope.backward for scope in self.by_name])

    @property
    def recomputed(self) -> Mask:
        return self.of_work([scope is not None and scope.recomputed for scope in self.by_name])

    def modules(self, step: Ints, *, instances: bool) -> tuple[Tree, Ints, Ints, Ints]:
        """The tree, the module of each piece of work, and each forward call's module and step.

        Names do not tell one call from the next, so a cell counts as called once in each step in which it runs.
        """
        tree, names = Tree(), self.trace.work.name.codes
        module_of_name = np.full(len(self.by_name), NO_MODULE_ID, np.int32)
        # Each distinct cell, such as the fourth block, and the cells that each name lies in.
        cell_numbers: dict[tuple[int, _Cell], int] = {}
        module_of_cell: list[int] = []
        chains, chain_ends = [], [0]
        for name, scope in enumerate(self.by_name):
            module, number = ROOT, -1
            for cell in scope.cells if scope else ():
                is_numbered = instances and cell.attribute.isdecimal()
                module = tree.add(module, f"{cell.name}#{cell.attribute}" if is_numbered else cell.name)
                number = cell_numbers.setdefault((number, cell), len(cell_numbers))
                if number == len(module_of_cell):
                    module_of_cell.append(module)
                module_of_name[name] = module
                chains.append(number)
            chain_ends.append(len(chains))
        limits.enforce("modules", len(tree), self.trace.path)
        limits.enforce("depth", max(tree.depths), self.trace.path)

        forward = rows_where(self.is_known & ~self.backward)
        forward = forward[group(step[forward], names[forward])[1]]
        ends = np.array(chain_ends)
        row, place = expand_spans(ends[names[forward]], ends[names[forward] + 1])
        cell_of_call, step_of_call = np.array(chains, np.int32)[place], step[forward[row]]
        first = group(step_of_call, cell_of_call)[1]
        called = np.array(module_of_cell, np.int32)[cell_of_call[first]]
        return tree, take(module_of_name, names, NO_MODULE_ID), called, step_of_call[first]


def find_scopes(trace: Trace) -> Scopes | None:
    """None unless some kernel's name has a cell in it."""
    by_name = [_scope_of(name) if "Default/" in name else None for name in trace.work.name.texts]
    return Scopes(trace, by_name) if any(scope and scope.cells for scope in by_name) else None


def _scope_of(kernel: str) -> _Scope | None:
    match = _SCOPED.match(kernel)
    if not match:
        return None
    levels = [level for level in match[4].split("/") if level and not _GRADIENT_OF_AN_OP.fullmatch(level)]
    cells = [_Cell(attribute, name) for attribute, _, name in (level.rpartition("-") for level in levels)]
    is_recomputed = bool(match[1] or match[3])
    return _Scope([cell for cell in cells if cell.name not in _LISTS], is_recomputed or bool(match[2]), is_recomputed)
