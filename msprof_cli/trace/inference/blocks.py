"""What plainly repeats outside the layers, such as a CNN's "convolution, norm, activation".

A *unit* is a matmul or a convolution with all that follows it, and its *form* is the kinds of kernel that it has. Units
whose forms keep coming are blocks. A convolution before them all is the embedding, and a little after them is the head.
"""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from msprof_cli.arrays import Ints, Mask, factorize, rows_where, take
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.inference.sequence import is_any_of
from msprof_cli.trace.kernels.letters import (
    ARITHMETIC,
    COLLECTIVES,
    CONVOLUTIONS,
    LOSSES,
    MATMULS,
    NORMS,
    ONLY_IN_BACKWARD,
    Letter,
    any_of,
    has_any,
    none_of,
    past_last,
    past_leading,
)

_MIN_REPEATS = 3  # Two alike may be chance.
_MIN_BLOCK_UNITS = 4  # Fewer are a head or an embedding.
_MIN_REPEATING_SHARE = 0.7  # Of the units from the first block to the last. The rest change the size between stages.
_MIN_ONCE_A_BLOCK = 0.4  # A block has a form twice at the most, so one that is rarer than this is not in each block.
_MAX_HEAD_UNITS = 3  # As in AlexNet and VGG.
_MAX_LENGTH_RATIO = 2  # Against the longest unit that comes twice. What goes on for longer is no part of a block.
_MAX_WEIGHTS_BETWEEN_SIGNS = 8  # A convolution's gradients take a few kernels, and a forward pass has more.
_MAX_FILL_TO_SIGN = 32  # Autograd first fills the loss's gradient with ones. Only the head's gradients follow.

_PLACED = "#"
_WEIGHTS = MATMULS + CONVOLUTIONS
_ONLY_IN_FORWARD = Letter.NORM + Letter.ROOT + Letter.ATTENTION + Letter.SOFTMAX
_INSIDE_ONE_OP = Letter.LAYOUT + Letter.CAST + Letter.FILL + Letter.UNKNOWN + Letter.SPLIT_K_SUM
_UNIT = re.compile(
    f"{any_of(_WEIGHTS)}(?:{any_of(_INSIDE_ONE_OP)}*+{any_of(_WEIGHTS)})*+({none_of(_WEIGHTS, _PLACED)}*+)"
)
_FORM_LETTERS = NORMS + Letter.ROOT + Letter.ACTIVATION + Letter.ADD + Letter.SOFTMAX + Letter.SOFTMAX_BACKWARD
_ENDS_A_BLOCK = NORMS + ARITHMETIC + Letter.ACTIVATION + Letter.DROPOUT + Letter.SPLIT_K_SUM + Letter.LAYOUT
_NEVER_IN_BLOCK = COLLECTIVES + Letter.SEND_OR_RECEIVE + Letter.OPTIMIZER


class Blocks(NamedTuple):
    part: Ints
    """For each letter, with the parts that were known before."""
    calls: Ints
    """A letter in each forward repeat."""


def backward_outside_layers(letters: Ints, is_placed: Mask) -> Mask:
    """From one kernel that is named as a backward to the next, or with no such names, from a loss to the optimizer."""
    signs = rows_where(is_any_of(letters, ONLY_IN_BACKWARD))
    ends = rows_where(is_any_of(letters, Letter.OPTIMIZER, Letter.LOSS))
    is_named = is_any_of(letters[signs], ONLY_IN_BACKWARD.replace(Letter.LOSS_BACKWARD, "")).any()
    if len(signs):
        is_linked = _has_no_forward(letters, signs[:-1], signs[1:])
        first, last = signs[np.append(True, ~is_linked)], signs[np.append(~is_linked, True)]
        fills = rows_where(letters == ord(Letter.FILL))
        fill = take(fills, np.searchsorted(fills, first) - 1)
        first = np.where((fill >= 0) & (first - fill <= _MAX_FILL_TO_SIGN), fill, first)
    else:
        last = ends[letters[ends] == ord(Letter.LOSS)]
        first = last + 1
    next_end = take(np.append(ends, -1), np.searchsorted(ends, last, "right"))
    reaches_update = (next_end >= 0) & (letters[next_end] == ord(Letter.OPTIMIZER))
    if is_named:
        reaches_update &= _has_no_forward(letters, last, np.maximum(next_end - 1, last))
    change = np.zeros(len(letters) + 1, np.int32)
    np.add.at(change, first, 1)
    np.add.at(change, np.where(reaches_update, next_end, last + 1), -1)
    backward: Mask = (np.cumsum(change[:-1]) > 0) & ~is_placed
    return backward


def _has_no_forward(letters: Ints, after: Ints, last: Ints) -> Mask:
    """For each span, whether it has no loss or update, and too little else to be a forward pass."""

    def count(*wanted: str) -> Ints:
        places = rows_where(is_any_of(letters, *wanted))
        return np.searchsorted(places, last, "right") - np.searchsorted(places, after, "right")

    lacks_forward_kernels = (count(_ONLY_IN_FORWARD) == 0) & is_any_of(letters, _ONLY_IN_FORWARD).any()
    is_short = count(_WEIGHTS) <= _MAX_WEIGHTS_BETWEEN_SIGNS
    has_no_forward: Mask = (count(Letter.OPTIMIZER, Letter.LOSS) == 0) & (lacks_forward_kernels | is_short)
    return has_no_forward


def has_room_for_blocks(letters: Ints, part: Ints) -> bool:
    return bool(np.count_nonzero(is_any_of(letters, _WEIGHTS) & (part == Part.NONE)) >= _MIN_BLOCK_UNITS)


def find_blocks(letters: Ints, part: Ints, backward: Mask, step: Ints) -> Blocks:
    """Each phase of each step is read by itself, and each distinct one only once."""
    masked = np.where(part == Part.NONE, letters, ord(_PLACED)).astype(np.int8).tobytes().decode()
    starts = rows_where(np.append(True, (step[1:] != step[:-1]) | (backward[1:] != backward[:-1]))).tolist()
    spans = list(zip(starts, [*starts[1:], len(masked)], strict=True))
    keys = [f"{int(backward[start])}{masked[start:past]}" for start, past in spans]
    number, distinct = factorize(np.array(keys, object))
    readings = [_read_backward(key[1:]) if key[0] == "1" else _read_forward(key[1:]) for key in distinct]
    # A backward pass that nothing names would be taken for more forward blocks.
    is_training = is_any_of(letters, Letter.OPTIMIZER).any()
    lacks_backward = not backward.any()
    for n, key in enumerate(distinct):
        if is_training and key[0] == "0" and (lacks_backward or _has_loss_inside(key[1:], readings[n].part)):
            readings[n] = Blocks(np.zeros_like(readings[n].part), readings[n].calls[:0])
    found = np.concatenate([readings[n].part for n in number])
    calls = np.concatenate([readings[n].calls + start for n, start in zip(number, starts, strict=True)])
    is_free = (part == Part.NONE) & ~is_any_of(letters, _NEVER_IN_BLOCK)
    return Blocks(np.where(is_free, found, part), calls)


def _has_loss_inside(text: str, part: Ints) -> bool:
    in_blocks = rows_where(part == Part.BLOCK)
    return bool(len(in_blocks)) and Letter.LOSS in text[in_blocks[0] : in_blocks[-1]]


def _read_backward(text: str) -> Blocks:
    part, calls = _read_forward(text[::-1], is_mirrored=True)
    return Blocks(part[::-1], calls[:0])


def _read_forward(text: str, *, is_mirrored: bool = False) -> Blocks:
    part = np.full(len(text), Part.NONE, np.int8)
    units = list(_UNIT.finditer(text))
    has_stem = bool(units) and has_any(units[0][0], CONVOLUTIONS) and _PLACED not in text[: units[0].start()]
    forms = [None if has_stem and n == 0 else _form_of(unit) for n, unit in enumerate(units)]
    times = Counter(filter(None, forms))
    repeating = [n for n, form in enumerate(forms) if times[form or ""] >= _MIN_REPEATS]
    if len(repeating) < _MIN_BLOCK_UNITS or len(repeating) < _MIN_REPEATING_SHARE * (repeating[-1] + 1 - repeating[0]):
        return Blocks(part, np.zeros(0, np.int64))
    first, last = units[repeating[0]], units[repeating[-1]]
    start = min(first.start(), units[1].start()) if has_stem else first.start()
    if has_stem and has_any(first[0], CONVOLUTIONS):
        # Convolutions after the last of a usual form, as in a last stage of one block, are no head.
        last = next(unit for unit in reversed(units) if has_any(unit[0], CONVOLUTIONS) or unit is last)
    end = last.start(1) + past_leading(last[1], _ENDS_A_BLOCK)

    lengths = Counter(len(units[n][0]) for n in repeating)
    longest = _MAX_LENGTH_RATIO * max((size for size in lengths if lengths[size] > 1), default=min(lengths))
    for unit in units:
        if start <= unit.start() < end:
            part[unit.start() : min(unit.end(), unit.start(1) + longest, end)] = Part.BLOCK
    if has_stem:
        stem_start = len(text[: units[0].start()].rstrip(_INSIDE_ONE_OP))
        stem_end = units[0].start(1) + len(units[0][1].rstrip(Letter.LAYOUT))
        part[stem_start:stem_end], part[stem_end : units[0].end()] = Part.EMBEDDING, Part.BLOCK
    head = text[end : len(text) if is_mirrored else end + past_last(text[end:], MATMULS, LOSSES, Letter.SPLIT_K_SUM)]
    if _PLACED not in text[end:] and len(_UNIT.findall(head)) <= _MAX_HEAD_UNITS:
        part[end : end + len(head)] = Part.HEAD

    return Blocks(part, _one_in_each_block([unit for unit in units if part[unit.start()] == Part.BLOCK]))


def _one_in_each_block(units: list[re.Match[str]]) -> Ints:
    """The units of the rarest form that every block has. A convolution may run as a matmul, so only the rest counts."""
    endings = [_ending_of(unit) for unit in units]
    times = Counter(endings)
    common = [ending for ending in times if times[ending] >= _MIN_ONCE_A_BLOCK * max(times.values())]
    chosen = min(common, key=times.__getitem__)
    return np.array([unit.start() for unit, ending in zip(units, endings, strict=True) if ending == chosen], np.int64)


def _ending_of(unit: re.Match[str]) -> str:
    """An add before the norm is a bias or a counter, and no residual."""
    before, norm, after = unit[1].partition(Letter.NORM)
    ending = before.replace(Letter.ADD, "") + norm + after if norm else before
    return "".join(letter for letter in _FORM_LETTERS if letter in ending)


def _form_of(unit: re.Match[str]) -> str | None:
    """None for a bare matmul, which says nothing."""
    following = _ending_of(unit)
    if has_any(unit[0], CONVOLUTIONS):
        return Letter.CONVOLUTION + following
    return Letter.MATMUL + following if following else None
