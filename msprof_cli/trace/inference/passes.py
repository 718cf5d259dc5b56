"""One device's passes through the layers: each kernel's part, phase and layer.

A capture of a million kernels has only a few distinct stretches, since its layers are alike. Each is read once, and
the readings are then spread over the whole text. Stretch `j` lies before core `j`, and one more follows the last core.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from msprof_cli.arrays import Ints, Mask, factorize, group, rows_where, take
from msprof_cli.trace.inference.parts import AS_MIXER, Part
from msprof_cli.trace.inference.sequence import is_backward_core, split_at_cores
from msprof_cli.trace.inference.stretches import (
    BetweenCores,
    Core,
    Crossing,
    Direction,
    Reading,
    is_recomputation,
    read_stretches,
)
from msprof_cli.trace.kernels.letters import EMBEDDING_BACKWARD, MIXERS, NORMS, Letter, has_any

_MAX_SAME_KERNEL_RATIO = 1.5  # One matmul's time varies by less, while the logits take many times a projection's.
_MIN_PASSES_FOR_MEDIAN = 3  # The first and the last can be cut, so it takes three to be sure of a whole one.
_MIN_FOREIGN_PER_PASS = 0.5  # A rarer stretch that looks foreign is more likely a layer whose core was lost.
_FEED_FORWARD = {Part.DOWN, Part.MLP, Part.EXPERTS}
_AS_MIXER = np.array([AS_MIXER.get(part, part) for part in Part], np.int8)


class RecordedPhases(NamedTuple):
    """For each letter."""

    is_known: Mask
    backward: Mask


@dataclass(frozen=True)
class Passes:
    # For each letter.
    part: Ints
    backward: Mask
    core: Ints
    """The core whose layer it lies in or next to. At the capture's edges it can be -1, or one past the last."""
    # For each core.
    direction: Ints
    core_start: Ints
    # For each stretch.
    crossing: Ints
    has_foreign_layers: bool

    @cached_property
    def opens_layer(self) -> Mask:
        """For each core, whether it is the first of its layer in that pass."""
        turns = np.diff(self.direction, prepend=Direction.EDGE) != 0
        opens: Mask = (self.crossing[:-1] != Crossing.NOTHING) | turns
        return opens

    @cached_property
    def visit(self) -> Ints:
        """For each letter, a count of the layers before its own. The pieces of layers with no core have -1."""
        visit_of_core = np.cumsum(self.opens_layer, dtype=np.int32) - 1
        visit: Ints = np.append(visit_of_core, np.int32(-1))[self.core]
        return visit

    def layer_numbers(self) -> Ints:
        """For each core, its layer's place in the model, or in this stage of a pipeline."""
        numbers = np.zeros(len(self.direction), np.int32)
        for direction in (Direction.FORWARD, Direction.BACKWARD):
            cores = rows_where(self.direction == direction)
            if len(cores):
                numbers[cores] = self._number_layers(cores, direction)
        # Layers are recomputed in forward order just before their backward, so the numbers mirror about that turn.
        recomputed = rows_where(self.direction == Direction.RECOMPUTED)
        backward = rows_where(self.direction == Direction.BACKWARD)
        turn = take(backward, np.searchsorted(backward, recomputed))
        numbers[recomputed] = numbers[np.minimum(2 * turn - 1 - recomputed, len(numbers) - 1)]
        return numbers

    def _number_layers(self, cores: Ints, direction: Direction) -> Ints:
        passes = np.cumsum(self.crossing[:-1] == Crossing.PASS)[cores]
        opened = np.append(0, np.cumsum(self.opens_layer[cores]))
        before_pass = opened[np.searchsorted(passes, passes)]
        place = opened[1:] - before_pass - 1
        last = opened[np.searchsorted(passes, passes, "right")] - before_pass - 1
        numbers: Ints = place if direction == Direction.FORWARD else last - place
        # A pass that the capture cuts lacks its first layers, so its numbers are moved up to end like the others.
        edge = 0 if direction == Direction.FORWARD else -1
        if self.direction[edge] == direction and self.part[edge] != Part.EMBEDDING:
            usual_last = int(np.median(last)) if len(np.unique(passes)) >= _MIN_PASSES_FOR_MEDIAN else last.max()
            numbers[passes == passes[edge]] += max(usual_last - last[edge], 0)
        return numbers


def find_passes(text: str, duration: Ints, phases: RecordedPhases | None = None) -> Passes | None:
    """None unless there are mixers, or some core is followed by an output projection and an MLP or experts."""
    texts, cores = split_at_cores(text)
    # Matmuls around a softmax are too weak a sign of a transformer unless there are norms too.
    if not cores or not has_any(text, Letter.ATTENTION, MIXERS, NORMS, Letter.ROOT, Letter.COLLECTIVE_WITH_NORM):
        return None
    text_number, distinct_texts = factorize(np.array(texts, object))
    core_number, distinct_cores = factorize(np.array(cores, object))
    core_length = np.array(list(map(len, distinct_cores)), np.int32)[core_number]
    length = np.array(list(map(len, distinct_texts)), np.int32)[text_number]
    start = np.append(0, np.cumsum(length[:-1] + core_length))
    is_backward = np.array(list(map(is_backward_core, distinct_cores)))[core_number]
    direction = _directions(is_backward, text_number, list(distinct_texts))

    if phases:
        core_start = start[:-1] + length[:-1]
        is_told = phases.is_known[core_start] & ~is_backward
        direction[is_told] = np.where(phases.backward[core_start[is_told]], Direction.RECOMPUTED, Direction.FORWARD)
    is_mixer = np.array([core[0] in MIXERS for core in distinct_cores])[core_number]

    # The capture's edges stand in for the cores before the first stretch and after the last.
    directions, mixers = np.pad(direction, 1, constant_values=Direction.EDGE), np.pad(is_mixer, 1)
    number, first = group(directions[:-1], mixers[:-1], text_number, directions[1:], mixers[1:])
    times = np.bincount(number).tolist()
    repeating = set(np.unique(number[1:][number[1:] == number[:-1]]).tolist())

    def core_at(place: int) -> Core:
        return Core(Direction(directions[place]), bool(mixers[place]))

    stretches = [
        BetweenCores(core_at(j), texts[j], core_at(j + 1), times[n], n in repeating) for n, j in enumerate(first)
    ]

    def takes_as_long(other: int, place: int) -> bool:
        shorter, longer = sorted((duration[start[-1] + place], duration[start[first[other]] + place]))
        return bool(longer <= _MAX_SAME_KERNEL_RATIO * shorter)

    readings = read_stretches(stretches, takes_as_long)
    if not is_mixer.any() and not any(_FEED_FORWARD.intersection(reading.parts) for reading in readings):
        return None
    passes = _spread(readings, number, start, direction, core_length)
    if is_mixer.any():
        near_mixer = is_mixer[passes.core.clip(0, len(is_mixer) - 1)]
        passes.part[near_mixer] = _AS_MIXER[passes.part[near_mixer]]
    return passes


def _directions(is_backward: Mask, text_number: Ints, texts: list[str]) -> Ints:
    """Forward cores are recomputed if they lie between two backward ones, with no end of a pass on either side."""
    direction = np.where(is_backward, Direction.BACKWARD, Direction.FORWARD).astype(np.int8)
    # Each run of forward cores, and the stretches before and after it.
    edges = rows_where(np.diff(is_backward, prepend=True, append=True))
    first, past = edges[::2], edges[1::2]
    before, after = text_number[first], text_number[past]
    has_backward_next = past < len(direction)
    joining = [n for n in np.unique(after[has_backward_next]) if is_recomputation(texts[n])]
    if not joining:
        return direction
    ends_backward = Letter.OPTIMIZER + Letter.SEND_OR_RECEIVE + EMBEDDING_BACKWARD
    ending_pass = [n for n in np.unique(before) if has_any(texts[n], ends_backward)]
    runs_into_backward = np.isin(after, joining) & has_backward_next
    is_inside_backward = runs_into_backward & (first > 0) & ~np.isin(before, ending_pass)
    if not is_inside_backward.any():
        return direction
    # The first recomputation follows the forward pass directly, and is taken to be as long as the others.
    usual_length = np.bincount((past - first)[is_inside_backward]).argmax()
    first = np.where(is_inside_backward, first, np.maximum(past - usual_length, first))
    change = np.zeros(len(direction) + 1, np.int8)
    change[first[runs_into_backward]] = 1
    change[past[runs_into_backward]] = -1
    direction[np.cumsum(change)[:-1] > 0] = Direction.RECOMPUTED
    return direction


def _spread(readings: list[Reading], number: Ints, start: Ints, direction: Ints, core_length: Ints) -> Passes:
    """From the readings of the distinct stretches to all the letters. Each stretch has a reading's `number`."""
    sizes = np.array([len(reading.parts) for reading in readings])
    parts = np.array([part for reading in readings for part in reading.parts], np.int8)
    backward = np.array([n in reading.backward for reading in readings for n in range(len(reading.parts))], np.bool_)
    length = sizes[number]
    total = int(start[-1] + length[-1])

    # Stretches and cores take turns.
    piece_lengths = np.insert(length, np.arange(1, len(length)), core_length)
    in_core = np.repeat(np.arange(len(piece_lengths)) % 2 == 1, piece_lengths)
    # Where each letter outside the cores stands in `parts`.
    shift = (np.cumsum(sizes) - sizes)[number] - (np.cumsum(length) - length)
    place = np.repeat(shift.astype(np.int32), length) + np.arange(length.sum(), dtype=np.int32)
    all_parts, all_backward = np.full(total, Part.CORE, np.int8), np.empty(total, np.bool_)
    all_parts[~in_core], all_backward[~in_core] = parts[place], backward[place]
    all_backward[in_core] = np.repeat(direction != Direction.FORWARD, core_length)

    split = np.array([reading.split for reading in readings])[number]
    letters_of_core = np.diff(start + np.minimum(split, length), prepend=0, append=total)
    core = np.repeat(np.arange(-1, len(direction) + 1, dtype=np.int32), letters_of_core)
    crossing = np.array([reading.crossing for reading in readings], np.int8)[number]
    foreign = np.array([reading.is_foreign for reading in readings])[number].sum()
    has_foreign_layers = bool(foreign) and foreign >= _MIN_FOREIGN_PER_PASS * (crossing[1:] == Crossing.PASS).sum()
    return Passes(all_parts, all_backward, core, direction, start[:-1] + length[:-1], crossing, has_foreign_layers)
