"""Inferred modules for all of a rank's work."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from msprof_cli import limits
from msprof_cli.arrays import Ints, Mask, rows_where
from msprof_cli.trace.inference.parts import IN_LAYER, PARENTS, Part
from msprof_cli.trace.inference.passes import Passes, find_passes
from msprof_cli.trace.inference.sequence import KernelText, kernel_text
from msprof_cli.trace.inference.stretches import Way
from msprof_cli.trace.model import Kind, Work
from msprof_cli.trace.tree import NO_MODULE_ID, ROOT, Tree

_IS_IN_LAYER = np.isin(np.arange(len(Part)), IN_LAYER)


@dataclass(frozen=True)
class Device:
    kernels: KernelText
    passes: Passes | None


@dataclass(frozen=True)
class InferredModules:
    tree: Tree
    module: Ints
    backward: Mask
    called: Ints
    """For each forward call of a module: the module,"""
    call_work: Ints
    """and a piece of work in that call."""


class Inference:
    """Steps and modules both draw on it, and often neither needs it, so it is worked out on first use."""

    def __init__(self, work: Work, path: Path) -> None:
        self.work, self._path = work, path

    @cached_property
    def devices(self) -> list[Device]:
        device, start, end = self.work.device, self.work.start, self.work.end
        found = []
        for number in pd.unique(device):
            kernels = kernel_text(self.work, rows_where(device == number))
            found.append(Device(kernels, find_passes(kernels.text, (end - start)[kernels.rows[kernels.spelled]])))
        return found

    def modules(self, *, instances: bool) -> InferredModules:
        # A slot is a part of one numbered layer. Without `instances`, all layers have the number 0.
        slot, backward = np.zeros(len(self.work), np.int32), np.zeros(len(self.work), np.bool_)
        called, call_work = [slot[:0]], [slot[:0]]
        for device in self.devices:
            if passes := device.passes:
                rows = device.kernels.rows[device.kernels.spelled]
                layer = passes.layer_numbers() if instances else np.zeros(len(passes.way), np.int32)
                limits.enforce("modules", int(layer.max()) * len(IN_LAYER), self._path)
                slot[rows], backward[rows] = _slots(passes, layer), passes.backward
                self._place_copies(device.kernels, slot, backward)
                slots, letters = _forward_calls(passes, layer)
                called.append(slots)
                call_work.append(rows[letters])
        tree, module = _tree(np.bincount(slot, minlength=len(Part)) > 0, instances=instances)
        return InferredModules(tree, module[slot], backward, module[np.concatenate(called)], np.concatenate(call_work))

    def _place_copies(self, kernels: KernelText, slot: Ints, backward: Mask) -> None:
        """A copy or a fill inside a layer or a part goes with the kernel after it. A collective beside has a phase."""
        is_spelled = np.zeros(len(kernels.rows), np.bool_)
        is_spelled[kernels.spelled] = True
        places = rows_where(~is_spelled)
        following = np.searchsorted(kernels.spelled, places)
        between = (following > 0) & (following < len(kernels.spelled))
        rows, following = kernels.rows[places[between]], following[between]
        before, after = (kernels.rows[kernels.spelled[letter]] for letter in (following - 1, following))
        backward[rows] = backward[before]
        is_in_layer = _IS_IN_LAYER[slot[after] % len(Part)] & (slot[before] != Part.NONE)
        is_input = self.work.name.where(lambda name: "HtoD" in name)[rows]
        is_copy = self.work.kind[rows] == Kind.COPY
        inside = is_copy & (is_in_layer | ((slot[before] != Part.NONE) & ~is_input))
        slot[rows[inside]], backward[rows[inside]] = slot[after[inside]], backward[after[inside]]


def _slots(passes: Passes, layer: Ints) -> Ints:
    if not layer.any():
        return passes.part
    # The pieces of layers whose cores the capture cut off lie next to the first and the last core.
    step = np.where(passes.way[[0, -1]] == Way.BACKWARD, -1, 1)
    numbers = np.concatenate([[layer[0] - step[0]], layer, [layer[-1] + step[1]]]).clip(0, layer.max())
    slots: Ints = passes.part + len(Part) * numbers[passes.core + 1] * _IS_IN_LAYER[passes.part]
    return slots


def _forward_calls(passes: Passes, layer: Ints) -> tuple[Ints, Ints]:
    """Each part counts once in each pass through its layer. Returns the calls' slots, and a letter of each."""
    visits = passes.visits()
    first_core = rows_where(np.diff(visits, prepend=-1) > 0)
    # The pieces of layers with no core land in a spare last row.
    has_part = np.zeros((len(first_core) + 1, len(Part)), np.bool_)
    has_part[np.append(visits, -1)[passes.core], passes.part] = True
    for part, parent in sorted(PARENTS.items(), reverse=True):
        has_part[:, parent] |= has_part[:, part]
    is_forward = passes.way[first_core] == Way.FORWARD
    visit, part_number = np.nonzero(has_part[:-1] & _IS_IN_LAYER & is_forward[:, None])
    core = first_core[visit]

    outside = rows_where(~_IS_IN_LAYER[passes.part] & (passes.part != Part.NONE) & ~passes.backward)
    opens = (np.diff(passes.part[outside], prepend=0) != 0) | (np.diff(passes.core[outside], prepend=-2) != 0)
    slots = np.concatenate([part_number + len(Part) * layer[core], passes.part[outside[opens]]])
    return slots, np.concatenate([passes.core_start[core], outside[opens]])


def _tree(is_used: Mask, *, instances: bool) -> tuple[Tree, Ints]:
    """The tree of the slots that are used, and each slot's module in it."""
    tree = Tree()
    module = np.full(-(-len(is_used) // len(Part)) * len(Part), NO_MODULE_ID, np.int32)

    def added(layer: int, part: Part) -> int:
        parent = added(layer, PARENTS[part]) if part in PARENTS else ROOT
        name = f"{part.label}#{layer}" if instances and part == Part.LAYER else part.label
        module[layer * len(Part) + part] = number = tree.add(parent, name)
        return number

    used = [divmod(slot, len(Part)) for slot in rows_where(is_used).tolist() if slot != Part.NONE]
    for layer, part in sorted(used, key=lambda slot: (slot[1] >= Part.HEAD, slot)):
        added(layer, Part(part))
    return tree, module
