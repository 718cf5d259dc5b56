"""Inferred modules for all of a rank's work, such as `Layer/MLP/Up`, or with `instances`, `Layer#3/MLP/Up`.

Until the tree is built, a module is a *slot*: `layer * len(Part) + part`. Without `instances`, every layer is layer 0.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from msprof_cli import limits
from msprof_cli.arrays import Ints, Mask, group, rows_where
from msprof_cli.trace.inference import blocks, fit
from msprof_cli.trace.inference.layer import MatmulRun
from msprof_cli.trace.inference.parts import IN_LAYER, IS_IN_LAYER, PARENTS, Part
from msprof_cli.trace.inference.passes import Passes, RecordedPhases, find_passes
from msprof_cli.trace.inference.sequence import KernelText, is_any_of, kernel_text, roles
from msprof_cli.trace.inference.stretches import Direction
from msprof_cli.trace.kernels.letters import Letter
from msprof_cli.trace.kernels.lookup import Trait, look_up
from msprof_cli.trace.model import Kind, Work
from msprof_cli.trace.recorded import Recorded
from msprof_cli.trace.tree import NO_MODULE_ID, ROOT, Tree


@dataclass(frozen=True)
class Device:
    kernels: KernelText
    passes: Passes | None


@dataclass(frozen=True)
class InferredModules:
    tree: Tree
    module: Ints
    backward: Mask
    recomputed: Mask
    called: Ints
    """The module of each forward call."""
    call_work: Ints
    """A piece of work in each of those calls."""


class _Letters(NamedTuple):
    """What is inferred of each letter of a device."""

    part: Ints
    backward: Mask
    block_calls: Ints


class Inference:
    """Steps and modules both draw on it, and often neither needs it, so it is worked out on first use."""

    def __init__(self, work: Work, path: Path, recorded: Recorded | None = None) -> None:
        self.work, self._path = work, path
        self.recorded = recorded or Recorded.nothing(work)

    @cached_property
    def _roles(self) -> Ints:
        return roles(self.work)

    @cached_property
    def devices(self) -> list[Device]:
        number, first = group(self.work.device)
        texts = [
            kernel_text(self.work, self._roles, rows_where(number == n), self.recorded.recomputed)
            for n in range(len(first))
        ]
        return [Device(kernels, self._checked_passes(kernels)) for kernels in texts]

    def _checked_passes(self, kernels: KernelText) -> Passes | None:
        rows, recorded = kernels.lettered_rows, self.recorded
        duration = self.work.duration[rows]
        phases = RecordedPhases(recorded.has_phase[rows], recorded.backward[rows])
        passes = find_passes(kernels.text, duration, phases)
        if passes is None:
            return None
        contradicted = phases.is_known & (phases.backward != passes.backward)
        return fit.checked(passes, kernels.letters, duration, contradicted, lambda places: recorded.flops(rows[places]))

    @cached_property
    def is_upload(self) -> Mask:
        return self.work.name.where(lambda name: look_up(name).has(Trait.UPLOAD))

    def has_role(self, *letters: str) -> Mask:
        return is_any_of(self._roles, *letters)

    def modules(self, step: Ints, *, instances: bool) -> InferredModules:
        """`step` is that of each piece of work. What the capture recorded outranks what is inferred."""
        recorded = self.recorded
        slot = np.zeros(len(self.work), np.int32)
        backward, recomputed = np.zeros((2, len(self.work)), np.bool_)
        called, call_work = [slot[:0]], [slot[:0]]
        for device in self.devices:
            passes, rows = device.passes, device.kernels.lettered_rows
            if not len(rows):
                continue
            letters = self._read_letters(device, step[rows])
            slot[rows], backward[rows] = letters.part, letters.backward
            calls = [_calls_outside_layers(letters, passes, step[rows])]
            if passes:
                layer = passes.layer_numbers() if instances else np.zeros(len(passes.direction), np.int32)
                limits.enforce("modules", int(layer.max()) * len(IN_LAYER), self._path)
                slot[rows] = _slots(letters.part, passes, layer)
                recomputed[rows] = _is_recomputed(passes)
                calls.append(_layer_calls(passes, layer))
            self._place_work_without_letter(device.kernels, slot, backward)
            self._place_recomputed_mlps(device.kernels, slot)
            called += [call_slots for call_slots, _ in calls]
            call_work += [rows[call_letters] for _, call_letters in calls]
        backward = np.where(recorded.has_phase, recorded.backward, backward)
        recomputed = recorded.recomputed if recorded.recomputed.any() else recomputed & backward
        tree, module = _build_tree(rows_where(np.bincount(slot) > 0), instances=instances)
        called_modules = module[np.concatenate(called)]
        return InferredModules(tree, module[slot], backward, recomputed, called_modules, np.concatenate(call_work))

    def _read_letters(self, device: Device, step: Ints) -> _Letters:
        """The layers, and then the blocks and the optimizer in what those leave."""
        passes, letters, rows, recorded = (
            device.passes,
            device.kernels.letters,
            device.kernels.lettered_rows,
            self.recorded,
        )
        part = passes.part if passes else np.zeros(len(rows), np.int8)
        backward = passes.backward if passes else np.zeros(len(rows), np.bool_)
        block_calls = rows[:0]
        if blocks.has_room_for_blocks(letters, part):
            backward = backward | blocks.backward_outside_layers(letters, part != Part.NONE)
            backward = np.where(recorded.has_phase[rows], recorded.backward[rows], backward)
            part, block_calls = blocks.find_blocks(letters, part, backward, step)
        if part.any():
            is_update = (letters == ord(Letter.OPTIMIZER)) & (part == Part.NONE) & backward.any()
            is_update |= recorded.in_optimizer[rows] & (self.work.kind[rows] == Kind.COMPUTE)
            part, backward = np.where(is_update, np.int8(Part.OPTIMIZER), part), backward & ~is_update
        return _Letters(part, backward, block_calls)

    def _place_work_without_letter(self, kernels: KernelText, slot: Ints, backward: Mask) -> None:
        """A copy inside the model goes with the kernel after it. Other work gets only the phase of the one before."""
        places = np.delete(np.arange(len(kernels.rows), dtype=np.int32), kernels.lettered)
        next_letter = np.searchsorted(kernels.lettered, places)
        is_between = (next_letter > 0) & (next_letter < len(kernels.lettered))
        places, next_letter = places[is_between], next_letter[is_between]
        rows = kernels.rows[places]
        before, after = kernels.lettered_rows[next_letter - 1], kernels.lettered_rows[next_letter]
        backward[rows] = backward[before]
        # An upload outside the layers brings the next batch, and is not the model's.
        is_input = self.is_upload[rows] & ~IS_IN_LAYER[slot[after] % len(Part)]
        is_own_copy = (self.work.kind[rows] == Kind.COPY) & ~kernels.is_aside[places] & ~is_input
        is_inside = is_own_copy & (slot[before] != Part.NONE)
        rows, after = rows[is_inside], after[is_inside]
        slot[rows], backward[rows] = slot[after], backward[after]

    def _place_recomputed_mlps(self, kernels: KernelText, slot: Ints) -> None:
        """Each is in the layer of the backward kernel that follows it."""
        label = cache(lambda text: np.array(MatmulRun(text).label_feed_forward()))
        for places in kernels.recomputed_mlps:
            rows = kernels.rows[places]
            following = kernels.lettered_rows[np.searchsorted(kernels.lettered, places[-1]) :][:1]
            for layer, part in (divmod(after, len(Part)) for after in slot[following]):
                parts = label(self._roles[rows].tobytes().decode())
                slot[rows] = (layer * len(Part) + parts) * (parts != Part.NONE) if part in IN_LAYER else Part.NONE


def _slots(part: Ints, passes: Passes, layer: Ints) -> Ints:
    """For each letter, given the layer of each core."""
    if not layer.any():
        return part
    # The pieces of layers whose cores the capture cut off lie next to the first and the last core.
    first_step, last_step = np.where(passes.direction[[0, -1]] == Direction.BACKWARD, -1, 1)
    numbers = np.concatenate([[layer[0] - first_step], layer, [layer[-1] + last_step]]).clip(0, layer.max())
    slots: Ints = part + len(Part) * np.where(IS_IN_LAYER[part], numbers[passes.core + 1], 0)
    return slots


def _is_recomputed(passes: Passes) -> Mask:
    is_recomputed: Mask = np.append(passes.direction == Direction.RECOMPUTED, False)[passes.core]
    return is_recomputed & IS_IN_LAYER[passes.part]


def _layer_calls(passes: Passes, layer: Ints) -> tuple[Ints, Ints]:
    """Each part is called once in each visit to its layer. Returns the calls' slots, and a letter of each."""
    first_core = rows_where(passes.opens_layer)
    # The pieces of layers with no core land in a spare last row.
    has_part = np.zeros((len(first_core) + 1, len(Part)), np.bool_)
    has_part[passes.visit, passes.part] = True
    for part, parent in sorted(PARENTS.items(), reverse=True):
        has_part[:, parent] |= has_part[:, part]
    is_forward = passes.direction[first_core] == Direction.FORWARD
    visit, called_part = np.nonzero(has_part[:-1] & IS_IN_LAYER & is_forward[:, None])
    core = first_core[visit]
    return called_part + len(Part) * layer[core], passes.core_start[core]


def _calls_outside_layers(letters: _Letters, passes: Passes | None, step: Ints) -> tuple[Ints, Ints]:
    """A call begins wherever the part, the step or the nearest core changes. Blocks have counted their own."""
    outside = rows_where(~IS_IN_LAYER[letters.part] & (letters.part != Part.NONE) & ~letters.backward)
    is_new = np.diff(letters.part[outside], prepend=Part.NONE) != 0
    is_new |= np.diff((passes.core if passes else step)[outside], prepend=0) != 0
    first = outside[is_new & (letters.part[outside] != Part.BLOCK)]
    first = np.concatenate([first, letters.block_calls[letters.part[letters.block_calls] == Part.BLOCK]])
    return letters.part[first], first


def _build_tree(slots: Ints, *, instances: bool) -> tuple[Tree, Ints]:
    """The tree of these slots, and a table from each slot to its module."""
    tree = Tree()
    module = np.full((slots.max(initial=0) // len(Part) + 1) * len(Part), NO_MODULE_ID, np.int32)

    def add(layer: int, part: Part) -> int:
        parent = add(layer, PARENTS[part]) if part in PARENTS else ROOT
        number = tree.add(parent, f"{part.label}#{layer}" if instances and part == Part.LAYER else part.label)
        module[layer * len(Part) + part] = number
        return number

    # Blocks, the head and the optimizer count as layer 0, but come after all the layers.
    for slot in sorted(slots[slots != Part.NONE].tolist(), key=lambda slot: slot % len(Part) >= Part.BLOCK):
        layer, part = divmod(slot, len(Part))
        add(layer, Part(part))
    return tree, module
