"""One device's passes through the layers: each kernel's part, phase and layer."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from msprof_cli.arrays import Ints, Mask, group, rows_where, take
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.inference.sequence import is_backward_core, split_at_cores
from msprof_cli.trace.inference.stretches import BetweenCores, Crossing, Reading, Way, is_recomputation, read_stretches

_FEED_FORWARD = {Part.DOWN, Part.MLP, Part.EXPERTS}
_ALIKE = 1.5


@dataclass(frozen=True)
class Passes:
    """`part`, `backward` and `core` have an item for each letter. BetweenCores `j` lies before core `j`."""

    part: Ints
    backward: Mask
    core: Ints
    """The core whose layer it lies in or next to. At the capture's edges it can be -1, or one past the last."""
    way: Ints
    core_start: Ints
    crossing: Ints
    """For each stretch."""
    has_foreign_layers: bool

    def visits(self) -> Ints:
        """For each core, a number that it shares with the other cores of that pass through that layer."""
        return np.cumsum(self._opens_layer(), dtype=np.int32) - 1

    def _opens_layer(self) -> Mask:
        opens: Mask = (self.crossing[:-1] != Crossing.NOTHING) | (np.diff(self.way, prepend=Way.EDGE) != 0)
        return opens

    def layer_numbers(self) -> Ints:
        """For each core, its layer's place in the model, or in this stage of a pipeline."""
        numbers = np.zeros(len(self.way), np.int32)
        passes, opens = np.cumsum(self.crossing[:-1] == Crossing.PASS), self._opens_layer()
        for way in (Way.FORWARD, Way.BACKWARD):
            if len(cores := rows_where(self.way == way)):
                place = pd.Series(opens[cores]).groupby(passes[cores]).cumsum() - 1
                last = place.groupby(passes[cores]).transform("max").to_numpy()
                numbers[cores] = self._counted_from_first_layer(place.to_numpy(), last, passes[cores], way)
        # Layers are recomputed in forward order, just before their backward.
        recomputed, backward = rows_where(self.way == Way.RECOMPUTED), rows_where(self.way == Way.BACKWARD)
        turn = take(backward, np.searchsorted(backward, recomputed))
        numbers[recomputed] = numbers[np.minimum(2 * turn - 1 - recomputed, len(numbers) - 1)]
        return numbers

    def _counted_from_first_layer(self, place: Ints, last: Ints, passes: Ints, way: Way) -> Ints:
        """A pass that the capture cuts lacks its first layers, so it is counted from its other end."""
        missing = int(np.median(last)) - last if len(np.unique(passes)) > 2 else last.max() - last
        edge = 0 if way == Way.FORWARD else -1
        is_cut = (passes == passes[edge]) & (self.way[edge] == way) & (self.part[edge] != Part.EMBEDDING)
        numbers: Ints = (place if way == Way.FORWARD else last - place) + np.maximum(missing, 0) * is_cut
        return numbers


def find_passes(text: str, duration: Ints) -> Passes | None:
    """None unless some core is followed by an output projection and an MLP or experts."""
    texts, cores = split_at_cores(text)
    if not cores:
        return None
    text_number, distinct_texts = pd.factorize(np.array(texts, object))
    core_number, distinct_cores = pd.factorize(np.array(cores, object))
    core_length = np.array(list(map(len, distinct_cores)), np.int32)[core_number]
    length = np.array(list(map(len, distinct_texts)), np.int32)[text_number]
    start = np.append(0, np.cumsum(length[:-1] + core_length))
    backward = np.array(list(map(is_backward_core, distinct_cores)))[core_number]
    way = _ways(backward, text_number, list(distinct_texts))

    left, right = np.append(Way.EDGE, way), np.append(way, Way.EDGE)
    number, first = group(left, text_number, right)
    stretches = [BetweenCores(Way(left[j]), texts[j], Way(right[j])) for j in first]
    repeats = np.isin(np.arange(len(first)), number[1:][number[1:] == number[:-1]])

    def alike(other: int, place: int) -> bool:
        shorter, longer = sorted((duration[start[-1] + place], duration[start[first[other]] + place]))
        return bool(longer <= _ALIKE * shorter)

    readings = read_stretches(stretches, np.bincount(number).tolist(), repeats.tolist(), alike)
    has_norms = re.search("[NnTqC]", text) or "A" in text
    if not has_norms or not any(_FEED_FORWARD.intersection(reading.parts) for reading in readings):
        return None
    return _spread(readings, number, start, way, core_length)


def _ways(backward: Mask, text_number: Ints, texts: list[str]) -> Ints:
    """Forward cores are recomputed if they lie between two backward ones, with no end of a pass on either side."""
    way = np.where(backward, Way.BACKWARD, Way.FORWARD).astype(np.int8)
    edges = rows_where(np.diff(backward, prepend=True, append=True))
    first, past = edges[::2], edges[1::2]
    joins = [n for n in np.unique(text_number[past[past < len(way)]]) if is_recomputation(texts[n])]
    ends_pass = [n for n in np.unique(text_number[first]) if re.search("[OPI]", texts[n])]
    runs_into_backward = np.isin(text_number[past], joins) & (past < len(way))
    inside = runs_into_backward & (first > 0) & ~np.isin(text_number[first], ends_pass)
    if not inside.any():
        return way
    # The first recomputation follows the forward pass directly, and is taken to be as long as the others.
    usual = np.bincount((past - first)[inside]).argmax()
    first = np.where(inside, first, np.maximum(past - usual, first))
    change = np.zeros(len(way) + 1, np.int8)
    change[first[runs_into_backward]], change[past[runs_into_backward]] = 1, -1
    way[np.cumsum(change)[:-1] > 0] = Way.RECOMPUTED
    return way


def _spread(readings: list[Reading], number: Ints, start: Ints, way: Ints, core_length: Ints) -> Passes:
    """From the readings of the distinct stretches to all the letters."""
    sizes = np.array([len(reading.parts) for reading in readings])
    parts = np.array([part for reading in readings for part in reading.parts], np.int8)
    backward = np.array([n in reading.backward for reading in readings for n in range(len(reading.parts))], np.bool_)
    length, split = sizes[number], np.array([reading.split for reading in readings])[number]
    core_start = start[:-1] + length[:-1]
    total = int(start[-1] + length[-1])

    in_core = np.repeat(np.arange(2 * len(way) + 1) % 2 == 1, np.insert(length, np.arange(1, len(length)), core_length))
    # Where each letter outside the cores stands in `parts`.
    shift = (np.cumsum(sizes) - sizes)[number] - (np.cumsum(length) - length)
    place = np.repeat(shift.astype(np.int32), length) + np.arange(length.sum(), dtype=np.int32)
    all_parts, all_backward = np.full(total, Part.CORE, np.int8), np.empty(total, np.bool_)
    all_parts[~in_core], all_backward[~in_core] = parts[place], backward[place]
    all_backward[in_core] = np.repeat(way != Way.FORWARD, core_length)
    owned = np.diff(start + np.minimum(split, length), prepend=0, append=total)
    core = np.repeat(np.arange(-1, len(way) + 1, dtype=np.int32), owned)
    crossing = np.array([reading.crossing for reading in readings], np.int8)[number]
    # A rare one is more likely a layer whose core was lost.
    foreign = np.array([reading.is_foreign for reading in readings])[number].sum()
    has_foreign_layers = bool(foreign) and 2 * foreign >= (crossing[1:] == Crossing.PASS).sum()
    return Passes(all_parts, all_backward, core, way, core_start, crossing, has_foreign_layers)
