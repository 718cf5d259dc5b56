"""Reading the stretch between two cores, whichever way each of them runs.

A stretch has up to three pieces: an *ending* in the left core's layer, a *middle*, and a *beginning* in the right
core's layer. From forward to backward, for example, they are a tail, the head with its loss, and that tail's backward.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

from msprof_cli.trace.inference import outside
from msprof_cli.trace.inference.habits import Habits, OneWayStretch, Tails
from msprof_cli.trace.inference.layer import GRADIENTS_PER_MATMUL, MatmulRun
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.kernels.letters import EMBEDDING_BACKWARD, LOSSES, Letter, has_any

_MIN_RECOMPUTED_MATMULS = 5  # The smallest tail of two matmuls, less the one that is not redone, and four gradients.
_BLOCKS_IN_TAIL = 2  # The output projection and the MLP. A block more than two tails have is a head.
_MAX_STAGE_JOINS = 3  # A vision model has up to four stages. What comes more often in a capture ends its passes.
_OUTSIDE_LAYERS = Letter.OPTIMIZER + Letter.SEND_OR_RECEIVE


class Direction(IntEnum):
    EDGE = 0  # There is no core: the capture begins or ends here.
    FORWARD = 1
    RECOMPUTED = 2
    BACKWARD = 3


class Crossing(IntEnum):
    """What ends on the way from one core to the next."""

    NOTHING = 0  # Both cores are in one layer.
    LAYER = 1
    PASS = 2


class Core(NamedTuple):
    direction: Direction
    is_mixer: bool


class BetweenCores(NamedTuple):
    """A distinct stretch, with the cores on its two sides."""

    left: Core
    text: str
    right: Core
    times: int
    repeats: bool


class Reading(NamedTuple):
    parts: list[Part]
    backward: range
    """The letters that run in backward."""
    split: int
    """The letters before it go with the left core's layer, and the rest with the right core's."""
    crossing: Crossing
    is_foreign: bool = False
    """Whether layers that we cannot read lie in it, inside a pass."""

    def cut(self, start: int, end: int) -> "Reading":
        backward = range(max(self.backward.start - start, 0), max(min(self.backward.stop, end) - start, 0))
        return self._replace(parts=self.parts[start:end], backward=backward, split=max(self.split - start, 0))


def is_recomputation(text: str) -> bool:
    """Whether a forward tail runs straight into a backward one, with no head or other pipeline stage between."""
    run = MatmulRun(text, backward=True)  # So that it knows the norms of both directions.
    blocks = run.blocks()
    if sum(blocks) < _MIN_RECOMPUTED_MATMULS or has_any(run.text, LOSSES, Letter.SEND_OR_RECEIVE):
        return False
    if Letter.NORM in text.partition(Letter.NORM_BACKWARD)[2]:  # Another microbatch's forward goes on.
        return False
    # Where attention and the MLP share a norm, the first block has several parts and is the whole tail.
    first_block_parts = set(MatmulRun(text).tail(has_lead=False)[: blocks[0]])
    blocks_in_tail = 1 if len(first_block_parts) > 1 else _BLOCKS_IN_TAIL
    return len(blocks) <= 2 * blocks_in_tail


def read_stretches(stretches: Sequence[BetweenCores], takes_as_long: Callable[[int, int], bool]) -> list[Reading]:
    """For the distinct stretches of a capture, of which the first and the last are its two edges.

    `takes_as_long(n, place)` says whether the last stretch's kernel at a place took as long as that of stretch `n`.
    """
    reader = _StretchReader(stretches)
    readings = _without_foreign_heads(stretches, list(map(reader.read, stretches)))

    # A capture can begin or end anywhere. An edge that is a piece of a whole stretch reads like that.
    opening, closing = stretches[0], stretches[-1]
    last_matmul, closing_alone = closing.text.rfind(Letter.MATMUL), readings[-1]
    wholes = range(1, len(stretches) - 1)
    # The last to fit wins: the end of a pass before a layer, and else the commonest.
    for n in sorted(wholes, key=lambda n: (readings[n].crossing == Crossing.PASS, stretches[n].times)):
        whole, reading = stretches[n], readings[n]
        ends_pass = reading.crossing == Crossing.PASS
        opens_in_layer = readings[0].crossing != Crossing.PASS
        if whole.right == opening.right and whole.text.endswith(opening.text) and not (ends_pass and opens_in_layer):
            readings[0] = reading.cut(len(whole.text) - len(opening.text), len(whole.text))
        if whole.left == closing.left and whole.text.startswith(closing.text):
            # By its letters alone, a head's norm and matmul could be the next layer's. Its time tells.
            if last_matmul >= reading.split and takes_as_long(n, last_matmul):
                readings[-1] = closing_alone if ends_pass else reading.cut(0, len(closing.text))
            elif len(closing.text) < reading.split and not ends_pass:
                readings[-1] = reading.cut(0, len(closing.text))
    return readings


def _without_foreign_heads(stretches: Sequence[BetweenCores], readings: list[Reading]) -> list[Reading]:
    """What usually lies unread between two layers is no part of the head or the embedding next to it."""
    unread: Counter[str] = Counter()
    for stretch, reading in zip(stretches, readings, strict=True):
        if reading.is_foreign:
            letters = (letter for letter, part in zip(stretch.text, reading.parts, strict=True) if part == Part.NONE)
            unread["".join(letters)] += stretch.times
    for piece, _ in unread.most_common(1):
        for stretch, reading in zip(stretches, readings, strict=True):
            start = stretch.text.find(piece)
            claimed = set(reading.parts[start : start + len(piece)])
            if start >= 0 and piece.count(Letter.MATMUL) > 1 and claimed <= {Part.HEAD, Part.EMBEDDING}:
                reading.parts[start : start + len(piece)] = [Part.NONE] * len(piece)
    return readings


def _in_forward_order(text: str, direction: Direction) -> MatmulRun:
    return MatmulRun(text[::-1], backward=True) if direction == Direction.BACKWARD else MatmulRun(text)


class _StretchReader:
    def __init__(self, stretches: Sequence[BetweenCores]) -> None:
        one_way = [stretch for stretch in stretches if stretch.left.direction == stretch.right.direction]
        runs = {stretch: _in_forward_order(stretch.text, stretch.left.direction) for stretch in one_way}
        self._tails = Tails((run, stretch.times) for stretch, run in runs.items())
        self._one_way = {}
        for stretch, run in runs.items():
            tail, next_core = self._tails.of(run, has_lead=True), stretch.left if run.backward else stretch.right
            self._one_way[stretch] = OneWayStretch(run, tail, next_core.is_mixer, stretch.times, stretch.repeats)
        self._habits = Habits(list(self._one_way.values()))
        # In a model such as BERT, a layer ends with a norm instead of beginning with one.
        self._post_norm = any(
            self._habits.starts_without_norm(MatmulRun(stretch.text), to_mixer=stretch.right.is_mixer)
            for stretch in stretches
            if stretch.right.direction == Direction.FORWARD
        )
        turns = [stretch.text for stretch in stretches[1:] if stretch not in runs]
        ends = [stretch.middle for stretch in self._one_way.values() if not self._habits.is_inside_pass(stretch)]
        self._ends_have_signs = has_any("".join(turns + ends), outside.SIGNS_OF_AN_END)
        self._opens_with_sign = has_any(stretches[0].text, outside.SIGNS_OF_AN_END)

    def read(self, stretch: BetweenCores) -> Reading:
        left, right = stretch.left.direction, stretch.right.direction
        if (left, right) == (Direction.RECOMPUTED, Direction.BACKWARD):
            return self._read_recomputed_tail(stretch)
        if left != right:
            return self._read_turn(stretch)
        one_way = self._one_way[stretch]
        if self._habits.is_inside_pass(one_way):
            reading = self._read_next_layer(one_way, has_mixer=stretch.left.is_mixer or stretch.right.is_mixer)
        else:
            reading = self._read_end(one_way)
        if left == Direction.BACKWARD:
            reading = reading._replace(parts=reading.parts[::-1], split=len(reading.parts) - reading.split)
        if left != Direction.FORWARD:
            reading = reading._replace(backward=range(len(reading.parts)))
        return reading

    def _read_next_layer(self, stretch: OneWayStretch, *, has_mixer: bool) -> Reading:
        """A tail, and at once a lead."""
        run, tail = stretch.run, stretch.tail
        ending = run.label_tail(tail)
        junction = run.label_junction(stretch.junction, tail[-1] if tail else Part.ATTENTION, Part.QKV)
        beginning = run.label_lead(len(run.matmuls) - len(tail))
        norm_start, norm_end = run.norms_or_end(stretch.junction)[-1]
        split = len(ending) + (norm_end if self._post_norm else norm_start)
        # With no MLP between them, both cores are in one layer, as self-attention and cross-attention are.
        # A mixer with a norm of its own is a layer by itself.
        is_one_layer = set(tail) == {Part.OUTPUT} and not (has_mixer and run.norms(stretch.junction))
        crossing = Crossing.NOTHING if is_one_layer else Crossing.LAYER
        return Reading(ending + junction + beginning, range(0), split, crossing)

    def _read_end(self, stretch: OneWayStretch) -> Reading:
        """A tail, then the end of a pass or layers of another kind, and then a lead."""
        run, tail = stretch.run, stretch.tail
        ending = run.label_last_tail(tail, post_norm=self._post_norm)
        lead_size = self._habits.lead_size(run, len(tail), to_mixer=stretch.to_mixer)
        beginning = run.label_first_lead(lead_size, post_norm=self._post_norm)
        lead_start = len(run.text) - len(beginning)
        middle = run.text[len(ending) : lead_start]
        is_foreign = stretch.is_foreign or self._only_joins_layers(stretch, middle)
        if is_foreign:
            between = outside.around_foreign_layers(middle)
            # A diffusion model begins by embedding its time step, unless each of its layers does that.
            embeds_time = Letter.SINE in middle and not stretch.repeats
            ends_pass = embeds_time or has_any(middle, _OUTSIDE_LAYERS, Letter.SAMPLE, Letter.LOSS)
        else:
            between, ends_pass = outside.between_passes(middle, backward=run.backward), True
        # Where the tail and the lead both claim a letter, the lead has it.
        parts = (ending + between)[:lead_start] + beginning
        return Reading(
            parts, range(0), len(ending), Crossing.PASS if ends_pass else Crossing.LAYER, is_foreign and not ends_pass
        )

    def _only_joins_layers(self, stretch: OneWayStretch, middle: str) -> bool:
        """With no sign of an end where ends have one, it joins two stages, or is a piece of an unusual layer."""
        if has_any(middle, outside.SIGNS_OF_AN_END):
            return False
        return stretch.repeats or self._ends_have_signs or (self._opens_with_sign and stretch.times <= _MAX_STAGE_JOINS)

    def _read_turn(self, stretch: BetweenCores) -> Reading:
        """Between cores that run different ways, or at an edge of the capture."""
        left, text, right = stretch.left.direction, stretch.text, stretch.right.direction
        ending = self._label_beside_core(text, stretch.left, follows_core=True)
        beginning = self._label_beside_core(text[len(ending) :], stretch.right, follows_core=False)
        middle = text[len(ending) : len(text) - len(beginning)]
        between, phase_change = _label_middle(middle, left, right)
        phase_change += len(ending)
        start = phase_change if left in (Direction.FORWARD, Direction.EDGE) else 0
        end = len(text) if right in (Direction.BACKWARD, Direction.RECOMPUTED) else phase_change
        crossing = Crossing.PASS
        is_to_recomputed = (left, right) == (Direction.BACKWARD, Direction.RECOMPUTED)
        if is_to_recomputed and not has_any(middle, _OUTSIDE_LAYERS, EMBEDDING_BACKWARD, Letter.MATMUL):
            between, crossing = [Part.LAYER] * len(middle), Crossing.LAYER
        return Reading(ending + between + beginning, range(start, end), len(ending), crossing)

    def _read_recomputed_tail(self, stretch: BetweenCores) -> Reading:
        """A tail and then its backward. No norm divides the two, so the count of matmuls must."""
        text = stretch.text
        matmuls, usual_sizes = MatmulRun(text).matmuls, self._habits.tail_sizes
        per_projection = 1 + GRADIENTS_PER_MATMUL
        size = math.ceil(len(matmuls) / per_projection)
        if len(matmuls) % per_projection and usual_sizes and size not in usual_sizes:
            size = usual_sizes[0]
        size = min(size, len(matmuls) - 1)
        # PyTorch stops recomputing once it has all that backward needs, which is before the last matmul.
        skipped = Letter.MATMUL if len(matmuls) == per_projection * size - 1 else ""
        split = matmuls[size - len(skipped)]
        ending = self._label_beside_core(text[:split] + skipped, stretch.left, follows_core=True)[:split]
        beginning = self._label_beside_core(text[split:], stretch.right, follows_core=False)
        between = [Part.LAYER] * (len(text) - len(ending) - len(beginning))
        return Reading(ending + between + beginning, range(len(text)), split, Crossing.NOTHING)

    def _label_beside_core(self, text: str, core: Core, *, follows_core: bool) -> list[Part]:
        """The letters at one end of a text that belong to the layer of the core there."""
        if core.direction == Direction.EDGE:
            return []
        run = _in_forward_order(text, core.direction)
        if follows_core != run.backward:
            parts = run.label_last_tail(self._tails.of(run, has_lead=False), post_norm=self._post_norm)
        else:
            lead_size = self._habits.lead_size(run, to_mixer=core.is_mixer)
            parts = run.label_first_lead(lead_size, post_norm=self._post_norm)
        return parts[::-1] if run.backward else parts


def _label_middle(middle: str, left: Direction, right: Direction) -> outside.PhaseChange:
    if left == Direction.BACKWARD:
        return outside.after_backward(middle, then_forward=right == Direction.FORWARD)
    if Direction.EDGE not in (left, right):
        return outside.forward_to_backward(middle)
    # No head comes before the capture's first pass, and no embedding after its last.
    if right == Direction.EDGE:
        parts = [part if part == Part.HEAD else Part.NONE for part in outside.between_passes(middle)]
        return outside.PhaseChange(parts, len(middle))
    if right == Direction.FORWARD:
        parts = [part if part == Part.EMBEDDING else Part.NONE for part in outside.between_passes(middle)]
        return outside.PhaseChange(parts, 0)
    return outside.PhaseChange([Part.NONE] * len(middle), 0)
