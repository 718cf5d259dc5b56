"""Matching two module trees one to one, from the roots down. A wrong match is worse than none."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from rapidfuzz.distance import Indel
from rapidfuzz.process import cdist

from msprof_cli.compare.module_map import Overrides
from msprof_cli.compare.names import Name, rule_out, similarities
from msprof_cli.compare.outline import Floats, Outline
from msprof_cli.trace.tree import ROOT

BASELINE, CANDIDATE = SIDES = 0, 1
_SAME_WORK = 0.6
_SAME_WORK_IF_SAME_KIND = 0.2
_CLEAR_LEAD = 0.15
_CALLS_TOLERANCE = 0.2
_WRAPPER_LEVELS = 3
_MOST_PAIRS_BY_PLACE = 50**2
_MOST_PAIRS_BY_NAME = 2000**2


class Match(NamedTuple):
    baseline: int
    candidate: int
    how: str
    score: float | None = None


def match_modules(outlines: Sequence[Outline], overrides: Overrides, threshold: float) -> list[Match]:
    matches = [Match(*pair, "manual") for pair in overrides.pinned]
    taken = [{pair[side] for pair in overrides.pinned} for side in SIDES]
    pending = [(ROOT, ROOT), *overrides.pinned]
    while pending:
        found = _Siblings(outlines, pending.pop(), overrides, taken).match(threshold)
        matches += found
        pending += [(match.baseline, match.candidate) for match in found]
    return matches


class _Siblings:
    """The children of two matched modules. A wrapper among them gives way to its own children."""

    def __init__(
        self, outlines: Sequence[Outline], parents: tuple[int, int], overrides: Overrides, taken: list[set[int]]
    ) -> None:
        self.outlines, self.parents, self.overrides, self.taken = outlines, parents, overrides, taken
        self.rows = [list(outlines[side].children(parents[side])) for side in SIDES]
        self.found: list[Match] = []

    def match(self, threshold: float) -> list[Match]:
        while self._unwrap(lambda side, module: module in self.overrides.unmatched[side]):
            pass
        while all(map(self._open, SIDES)):
            self._by_map()
            self._by_text()
            self._by_tokens(threshold)
            if self._unwrap(self._is_known_wrapper) or self._unwrap_around(lambda name: name.signature):
                continue
            self._by_place(same_kind=True)
            if not self._unwrap_around(lambda name: name.kind, if_taller=True):
                self._by_place(same_kind=False)
                break
        return self.found

    def _open(self, side: int) -> list[int]:
        return [module for module in self.rows[side] if module not in self.taken[side]]

    def _add(self, match: Match) -> None:
        self.found.append(match)
        self.taken[BASELINE].add(match.baseline)
        self.taken[CANDIDATE].add(match.candidate)

    def _buckets(self, key: Callable[[int, int], Hashable]) -> list[tuple[list[int], list[int]]]:
        """The open modules that share a key, where both sides have some."""
        buckets: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side in SIDES:
            for module in self._open(side):
                buckets[key(side, module)][side].append(module)
        return [bucket for bucket in buckets.values() if all(bucket)]

    def _by_map(self) -> None:
        for entry in self.overrides.repeated:
            left, right = ([module for module in self._open(side) if module in entry.modules[side]] for side in SIDES)
            if len(left) == len(right) == 1:
                self._add(Match(left[0], right[0], "manual"))

    def _by_text(self) -> None:
        for left, right in self._buckets(lambda side, module: self.outlines[side].tree.names[module]):
            if len(left) == len(right) == 1:
                self._add(Match(left[0], right[0], "exact"))

    def _by_tokens(self, threshold: float) -> None:
        sizes = [Counter(self.outlines[side].name(module).signature for module in self._open(side)) for side in SIDES]

        def key(side: int, module: int) -> Hashable:
            name = self.outlines[side].name(module)
            is_crowd = sizes[BASELINE][name.signature] * sizes[CANDIDATE][name.signature] > _MOST_PAIRS_BY_NAME
            return (name.signature, name.tokens, name.number) if is_crowd else name.signature

        for modules in self._buckets(key):
            left, right = ([self.outlines[side].name(module) for module in modules[side]] for side in SIDES)
            scores = similarities(left, right).round(6)
            # The whole text settles a tie, as between TELinear and Linear.
            whole = cdist([n.text for n in left], [n.text for n in right], scorer=Indel.normalized_similarity)
            for row, column in _mutual_best(np.where((scores >= threshold) & (scores > 0), scores + whole / 1e3, 0), 0):
                score = float(scores[row, column])
                self._add(
                    Match(modules[BASELINE][row], modules[CANDIDATE][column], "fuzzy" if score < 1 else "rule", score)
                )

    def _unwrap(self, is_wrapper: Callable[[int, int], bool]) -> bool:
        """Replace wrappers by their children, on the first side that has any."""
        for side in SIDES:
            if wrappers := {module for module in self._open(side) if is_wrapper(side, module)}:
                children = self.outlines[side].children
                self.rows[side] = [
                    new for old in self.rows[side] for new in (children(old) if old in wrappers else [old])
                ]
                return True
        return False

    def _is_known_wrapper(self, side: int, module: int) -> bool:
        return self.outlines[side].name(module).is_wrapper or module in self.overrides.unmatched[side]

    def _unwrap_around(self, key: Callable[[Name], Hashable], *, if_taller: bool = False) -> bool:
        """A module is a wrapper if most of its time is in descendants that the other side has in its place."""
        wanted = [{key(self.outlines[side].name(module)) for module in self._open(side)} for side in SIDES]
        tallest = [self.outlines[side].height[self._open(side)].max(initial=0) for side in SIDES]

        def time_in_wanted(side: int, module: int, levels: int) -> float:
            outline = self.outlines[side]
            if key(outline.name(module)) in wanted[1 - side]:
                return float(outline.time[module])
            return sum(time_in_wanted(side, child, levels - 1) for child in outline.children(module)) if levels else 0

        def is_wrapper(side: int, module: int) -> bool:
            outline = self.outlines[side]
            if key(outline.name(module)) in wanted[1 - side] or (
                if_taller and outline.height[module] <= tallest[1 - side]
            ):
                return False
            return bool(time_in_wanted(side, module, _WRAPPER_LEVELS) * 2 > outline.time[module])

        return self._unwrap(is_wrapper)

    def _by_place(self, *, same_kind: bool) -> None:
        """Among the modules that lie between the same matched siblings."""
        places = [
            dict(zip(rows, accumulate(int(module in taken) for module in rows), strict=True))
            for rows, taken in zip(self.rows, self.taken, strict=True)
        ]
        buckets = self._buckets(
            lambda side, module: self.outlines[side].name(module).kind if same_kind else places[side][module]
        )
        for left, right in buckets:
            if len(left) == len(right) and all(map(self._agreement, left, right)):
                pairs = list(zip(left, right, strict=True))
            elif len(left) * len(right) <= _MOST_PAIRS_BY_PLACE:
                scores = np.array([[self._agreement(one, other) for other in right] for one in left])
                pairs = [(left[row], right[column]) for row, column in _mutual_best(scores, _CLEAR_LEAD)]
            else:
                pairs = []
            for pair in pairs:
                self._add(Match(*pair, "position"))

    def _agreement(self, left: int, right: int) -> float:
        """How much of their work two modules share, or 0 if they cannot be the same."""
        base, other = self.outlines
        if rule_out(base.name(left), other.name(right)):
            return 0
        if self.parents[BASELINE] != ROOT:
            rates = (
                base.calls[left] * other.calls[self.parents[CANDIDATE]],
                other.calls[right] * base.calls[self.parents[BASELINE]],
            )
            # The number of layers may differ, as when a model is cut down for a trial.
            if (
                min(rates) < (1 - _CALLS_TOLERANCE) * max(rates)
                and not base.name(left).kind == other.name(right).kind == "layer"
            ):
                return 0
        shared = float(np.minimum(base.work[left], other.work[right]).sum())
        if base.name(left).kind != other.name(right).kind:
            return shared if shared >= _SAME_WORK else 0
        if base.is_opaque[left] or other.is_opaque[right]:
            return max(shared, _SAME_WORK_IF_SAME_KIND)
        return shared if shared >= _SAME_WORK_IF_SAME_KIND else 0


def _mutual_best(scores: Floats, lead: float) -> Iterator[tuple[int, int]]:
    """The cells that beat all others of their row and column by more than `lead`."""
    padded = np.pad(scores, ((0, 1), (0, 1)), constant_values=-1)
    second_in_row, second_in_column = (
        np.partition(padded, -2, axis=1)[:-1, -2],
        np.partition(padded, -2, axis=0)[-2, :-1],
    )
    rivals = np.maximum(second_in_row[:, None], second_in_column)
    rows, columns = np.nonzero((scores > 0) & ((scores > rivals + lead) | (rivals <= 0)))
    return zip(rows.tolist(), columns.tolist(), strict=True)
