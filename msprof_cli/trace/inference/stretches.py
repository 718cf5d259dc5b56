"""Reading the stretch between two cores, whichever way each of them runs."""

import re
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

from msprof_cli.trace.inference import outside
from msprof_cli.trace.inference.habits import Habits, Seen
from msprof_cli.trace.inference.layer import MatmulRun
from msprof_cli.trace.inference.parts import Part

_FEWEST_RECOMPUTED_MATMULS = 5


class Way(IntEnum):
    EDGE = 0
    """No core: the capture begins or ends here."""
    FORWARD = 1
    RECOMPUTED = 2
    BACKWARD = 3


class Crossing(IntEnum):
    """What the way from one core to the next crosses."""

    NOTHING = 0
    """The layer has two attentions."""
    LAYER = 1
    PASS = 2


class BetweenCores(NamedTuple):
    left: Way
    text: str
    right: Way


class Reading(NamedTuple):
    parts: list[Part]
    backward: range
    split: int
    """The letters before it go with the left core's layer, and the rest with the right core's."""
    crossing: Crossing
    is_foreign: bool = False


def is_recomputation(text: str) -> bool:
    """Whether a forward tail runs straight into a backward one, with no head or other pipeline stage between."""
    run = MatmulRun(text, backward=True)  # So that it knows the norms of both directions.
    blocks, tail = run.blocks(), MatmulRun(text).tail(has_lead=False)
    # A tail is two blocks, or one where attention and MLP share a norm.
    is_parallel = bool(blocks) and len(set(tail[: blocks[0]])) > 1
    has_two_tails = len(blocks) <= (2 if is_parallel else 4) and sum(blocks) >= _FEWEST_RECOMPUTED_MATMULS
    return has_two_tails and not re.search("[LlP]", run.text)


def read_stretches(
    stretches: Sequence[BetweenCores], counts: Sequence[int], repeats: Sequence[bool], alike: Callable[[int, int], bool]
) -> list[Reading]:
    """For the distinct stretches of a capture, of which the first and the last are its two edges.

    `alike(n, place)` says whether the last stretch's kernel at a place took about as long as that of stretch `n`.
    """
    seen = {}
    for stretch, count, repeated in zip(stretches, counts, repeats, strict=True):
        if stretch.left == stretch.right:
            run = _run(stretch.text, stretch.left)
            seen[stretch] = Seen(run, run.tail(has_lead=True), count, repeated)
    reader = _StretchReader(Habits(seen.values()), stretches)
    readings = [reader.onward(seen[one], one.left) if one in seen else reader.turning(one) for one in stretches]

    # A capture can begin or end anywhere. An edge that is a piece of a whole stretch reads like that.
    opening, closing = stretches[0], stretches[-1]
    last_matmul, ending = closing.text.rfind("M"), readings[-1]
    # The commonest comes last, and so wins, except that a last matmul which is like a whole pass's head is one.
    for n in sorted(range(1, len(stretches) - 1), key=lambda n: (readings[n].crossing == Crossing.PASS, counts[n])):
        whole, reading = stretches[n], readings[n]
        is_pass_end = reading.crossing == Crossing.PASS
        is_in_layer = readings[0].crossing != Crossing.PASS
        if whole.right == opening.right and whole.text.endswith(opening.text) and not (is_pass_end and is_in_layer):
            readings[0] = _piece(reading, len(whole.text) - len(opening.text), len(whole.text))
        if whole.left == closing.left and whole.text.startswith(closing.text):
            # By its letters alone, a head's norm and matmul could be the next layer's.
            if last_matmul >= reading.split and alike(n, last_matmul):
                readings[-1] = ending if is_pass_end else _piece(reading, 0, len(closing.text))
            elif len(closing.text) < reading.split and not is_pass_end:
                readings[-1] = _piece(reading, 0, len(closing.text))
    return readings


def _run(text: str, way: Way) -> MatmulRun:
    return MatmulRun(text[::-1], backward=True) if way == Way.BACKWARD else MatmulRun(text)


def _piece(reading: Reading, start: int, end: int) -> Reading:
    backward = range(max(reading.backward.start - start, 0), max(min(reading.backward.stop, end) - start, 0))
    return reading._replace(parts=reading.parts[start:end], backward=backward, split=max(reading.split - start, 0))


class _StretchReader:
    def __init__(self, habits: Habits, stretches: Sequence[BetweenCores]) -> None:
        self.habits = habits
        self.post_norm = any(
            habits.starts_without_norm(MatmulRun(one.text)) for one in stretches if one.right == Way.FORWARD
        )

    def onward(self, seen: Seen, way: Way) -> Reading:
        """Between two cores that run the same way."""
        run, tail = seen.run, seen.tail
        if self.habits.is_inside_pass(seen):
            parts, split = self._to_next_layer(run, tail)
            crossing = Crossing.NOTHING if set(tail) == {Part.OUTPUT} else Crossing.LAYER
        else:
            ending = run.last_tail(tail, post_norm=self.post_norm)
            beginning = run.first_lead(self.habits.lead_size(run, len(tail)), post_norm=self.post_norm)
            middle = run.text[len(ending) : len(run.text) - len(beginning)]
            between = outside.between_passes(middle, backward=run.backward)
            between = [Part.NONE] * len(middle) if seen.is_foreign else between
            parts, split = _joined(ending, between, beginning, len(run.text)), len(ending)
            goes_on = seen.is_foreign and not re.search("[gLOP]", middle)
            crossing = Crossing.LAYER if goes_on else Crossing.PASS
        if run.backward:
            parts, split = parts[::-1], len(parts) - split
        return Reading(parts, range(0 if way == Way.FORWARD else len(parts)), split, crossing, seen.is_foreign)

    def _to_next_layer(self, run: MatmulRun, tail: list[Part]) -> tuple[list[Part], int]:
        gap, lead_size = run.gaps[len(tail)], len(run.matmuls) - len(tail)
        junction = run.across(gap, tail[-1] if tail else Part.ATTENTION, Part.QKV)
        norm = (run.norms(gap) or [(len(gap), len(gap))])[-1]
        ending = run.painted_tail(tail)
        return ending + junction + run.painted_lead(lead_size), len(ending) + norm[self.post_norm]

    def turning(self, stretch: BetweenCores) -> Reading:
        """Between cores that run different ways, or at an edge of the capture."""
        left, text, right = stretch
        if (left, right) == (Way.RECOMPUTED, Way.BACKWARD):
            return self._recomputed_tail(text)
        ending = [] if left == Way.EDGE else self._beside_core(text, left, follows_core=True)
        beginning = [] if right == Way.EDGE else self._beside_core(text[len(ending) :], right, follows_core=False)
        middle = text[len(ending) : len(text) - len(beginning)]
        between, change = _between(middle, left, right)
        start = len(ending) + change if left in (Way.FORWARD, Way.EDGE) else 0
        if right in (Way.BACKWARD, Way.RECOMPUTED):
            backward = range(start, len(text))
        else:
            backward = range(start, len(ending) + change if left != Way.FORWARD else start)
        goes_on = (left, right) == (Way.BACKWARD, Way.RECOMPUTED) and not re.search("[IPOM]", middle)
        if goes_on:
            between = [Part.LAYER] * len(middle)
        return Reading(
            ending + between + beginning, backward, len(ending), Crossing.LAYER if goes_on else Crossing.PASS
        )

    def _beside_core(self, text: str, way: Way, *, follows_core: bool) -> list[Part]:
        """The letters at one end of a text that belong to the layer of the core there."""
        run = _run(text, way)
        if follows_core != run.backward:
            parts = run.last_tail(run.tail(has_lead=False), post_norm=self.post_norm)
        else:
            parts = run.first_lead(self.habits.lead_size(run), post_norm=self.post_norm)
        return parts[::-1] if run.backward else parts

    def _recomputed_tail(self, text: str) -> Reading:
        """No norm divides the two tails, so the count of matmuls must."""
        matmuls = MatmulRun(text).matmuls
        third = -(-len(matmuls) // 3)
        known = self.habits.tail_sizes
        size = min(third if third in known or not known or len(matmuls) % 3 == 0 else known[0], len(matmuls) - 1)
        # PyTorch stops recomputing once it has all that backward needs, which is before the last matmul.
        stops_early = len(matmuls) == 3 * size - 1
        forward = text[: matmuls[size - stops_early]]
        parts = self._beside_core(forward + "M" * stops_early, Way.FORWARD, follows_core=True)[: len(forward)]
        beginning = self._beside_core(text[len(forward) :], Way.BACKWARD, follows_core=False)
        between = [Part.LAYER] * (len(text) - len(parts) - len(beginning))
        return Reading(parts + between + beginning, range(len(text)), len(forward), Crossing.NOTHING)


def _between(middle: str, left: Way, right: Way) -> outside.Painted:
    if left == Way.EDGE and right == Way.FORWARD:
        return outside.between_passes(middle, head=Part.NONE), 0
    if left == Way.EDGE:
        return [Part.NONE] * len(middle), 0
    if left == Way.BACKWARD:
        return outside.after_backward(middle, then_forward=right == Way.FORWARD)
    if right != Way.EDGE:
        return outside.turn(middle)
    parts = outside.between_passes(middle)
    return [Part.NONE if part == Part.EMBEDDING else part for part in parts], len(middle)


def _joined(ending: list[Part], between: list[Part], beginning: list[Part], length: int) -> list[Part]:
    """Where a tail and a lead both claim a letter, the lead has it."""
    return (ending + between)[: length - len(beginning)] + beginning
