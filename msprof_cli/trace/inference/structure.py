"""Inferred modules for all of a rank's work, such as `Layer/MLP/Up`, or with `instances`, `Layer#3/MLP/Up`.

Until the tree is built, a module is a *slot*: `layer * len(Part) + part`. Without `instances`, every layer is layer 0.
"""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from msprof_cli import limits
from msprof_cli.arrays import Ints, Mask, group, rows_where
from msprof_cli.trace.inference.parts import IN_LAYER, PARENTS, Part
from msprof_cli.trace.inference.passes import Passes, find_passes
from msprof_cli.trace.inference.sequence import KernelText, kernel_text
from msprof_cli.trace.inference.stretches import Direction
from msprof_cli.trace.kernels.lookup import Trait, look_up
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
    """The module of each forward call."""
    call_work: Ints
    """A piece of work in each of those calls."""


class Inference:
    """Steps and modules both draw on it, and often neither needs it, so it is worked out on first use."""

    def __init__(self, work: Work, path: Path) -> None:
        self.work, self._path = work, path

    @cached_property
    def devices(self) -> list[Device]:
        number, first = group(self.work.device)
        devices = []
        for n in range(len(first)):
            kernels = kernel_text(self.work, rows_where(number == n))
            duration = self.work.duration[kernels.lettered_rows]
            devices.append(Device(kernels, find_passes(kernels.text, duration)))
        return devices

    @cached_property
    def is_upload(self) -> Mask:
        return self.work.name.where(lambda name: look_up(name).has(Trait.UPLOAD))

    def modules(self, *, instances: bool) -> InferredModules:
        slot, backward = np.zeros(len(self.work), np.int32), np.zeros(len(self.work), np.bool_)
        called, call_work = [slot[:0]], [slot[:0]]
        for device in self.devices:
            passes, rows = device.passes, device.kernels.lettered_rows
            if passes is None:
                continue
            layer = passes.layer_numbers() if instances else np.zeros(len(passes.direction), np.int32)
            limits.enforce("modules", int(layer.max()) * len(IN_LAYER), self._path)
            slot[rows], backward[rows] = _slots(passes, layer), passes.backward
            self._place_work_without_letter(device.kernels, slot, backward)
            call_slots, call_letters = _forward_calls(passes, layer)
            called.append(call_slots)
            call_work.append(rows[call_letters])
        tree, module = _build_tree(rows_where(np.bincount(slot) > 0), instances=instances)
        return InferredModules(tree, module[slot], backward, module[np.concatenate(called)], np.concatenate(call_work))

    def _place_work_without_letter(self, kernels: KernelText, slot: Ints, backward: Mask) -> None:
        """A copy inside the model goes with the kernel after it. Other work gets only the phase of the one before."""
        places = np.delete(np.arange(len(kernels.rows), dtype=np.int32), kernels.lettered)
        next_letter = np.searchsorted(kernels.lettered, places)
        is_between = (next_letter > 0) & (next_letter < len(kernels.lettered))
        rows, next_letter = kernels.rows[places[is_between]], next_letter[is_between]
        before, after = kernels.lettered_rows[next_letter - 1], kernels.lettered_rows[next_letter]
        backward[rows] = backward[before]
        # An upload outside the layers brings the next batch, and is not the model's.
        is_input = self.is_upload[rows] & ~_IS_IN_LAYER[slot[after] % len(Part)]
        is_inside = (self.work.kind[rows] == Kind.COPY) & (slot[before] != Part.NONE) & ~is_input
        rows, after = rows[is_inside], after[is_inside]
        slot[rows], backward[rows] = slot[after], backward[after]


def _slots(passes: Passes, layer: Ints) -> Ints:
    """For each letter, given the layer of each core."""
    if not layer.any():
        return passes.part
    # The pieces of layers whose cores the capture cut off lie next to the first and the last core.
    first_step, last_step = np.where(passes.direction[[0, -1]] == Direction.BACKWARD, -1, 1)
    numbers = np.concatenate([[layer[0] - first_step], layer, [layer[-1] + last_step]]).clip(0, layer.max())
    slots: Ints = passes.part + len(Part) * np.where(_IS_IN_LAYER[passes.part], numbers[passes.core + 1], 0)
    return slots


def _forward_calls(passes: Passes, layer: Ints) -> tuple[Ints, Ints]:
    """Each part is called once in each visit to its layer. Returns the calls' slots, and a letter of each."""
    visit_of_core = np.cumsum(passes.opens_layer, dtype=np.int32) - 1
    first_core = rows_where(passes.opens_layer)
    # The pieces of layers with no core land in a spare last row.
    has_part = np.zeros((len(first_core) + 1, len(Part)), np.bool_)
    has_part[np.append(visit_of_core, -1)[passes.core], passes.part] = True
    for part, parent in sorted(PARENTS.items(), reverse=True):
        has_part[:, parent] |= has_part[:, part]
    is_forward = passes.direction[first_core] == Direction.FORWARD
    visit, called_part = np.nonzero(has_part[:-1] & _IS_IN_LAYER & is_forward[:, None])
    core = first_core[visit]

    # Outside the layers, a call begins wherever the part or the nearest core changes.
    outside = rows_where(~_IS_IN_LAYER[passes.part] & (passes.part != Part.NONE) & ~passes.backward)
    is_new = (np.diff(passes.part[outside], prepend=Part.NONE) != 0) | (np.diff(passes.core[outside], prepend=0) != 0)
    slots = np.concatenate([called_part + len(Part) * layer[core], passes.part[outside[is_new]]])
    return slots, np.concatenate([passes.core_start[core], outside[is_new]])


def _build_tree(slots: Ints, *, instances: bool) -> tuple[Tree, Ints]:
    """The tree of these slots, and a table from each slot to its module."""
    tree = Tree()
    module = np.full((slots.max(initial=0) // len(Part) + 1) * len(Part), NO_MODULE_ID, np.int32)

    def add(layer: int, part: Part) -> int:
        parent = add(layer, PARENTS[part]) if part in PARENTS else ROOT
        number = tree.add(parent, f"{part.label}#{layer}" if instances and part == Part.LAYER else part.label)
        module[layer * len(Part) + part] = number
        return number

    # The head and the optimizer count as layer 0, but come after all the layers.
    for slot in sorted(slots[slots != Part.NONE].tolist(), key=lambda slot: slot % len(Part) >= Part.HEAD):
        layer, part = divmod(slot, len(Part))
        add(layer, Part(part))
    return tree, module
