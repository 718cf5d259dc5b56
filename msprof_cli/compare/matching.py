"""Matching two module trees one to one, from the roots down. A wrong match is worse than none."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from rapidfuzz.distance import Indel
from rapidfuzz.process import cdist

from msprof_cli.arrays import Floats
from msprof_cli.compare.names import Name, parse, rule_out, similarities
from msprof_cli.compare.settings import Overrides
from msprof_cli.profile.model import Profile
from msprof_cli.trace.kernels.lookup import category_names
from msprof_cli.trace.tree import ROOT, Tree, rolled_up

BASELINE, CANDIDATE = SIDES = 0, 1
# How much of these a module has depends on the vendor, not on the module.
_INCIDENTAL = ("layout", "cast", "fill", "copy", "communication", "other")
# Two modules match by place if they share most of their work, or some of it where their names are of one kind.
_SAME_WORK = 0.6
_SAME_WORK_IF_SAME_KIND = 0.2
# A pair that beats its rivals by less shared work than this would be a guess.
_CLEAR_LEAD = 0.15
# Calls for each call of the parent may differ by this share, since captures start and end in different places.
_CALLS_TOLERANCE = 0.2
# Wrappers nest about this deep, as in DistributedDataParallel, Float16Module and module.
_WRAPPER_LEVELS = 3
# The likeness of whole texts is scaled down by this, so that it only settles ties, as between TELinear and Linear.
_TIE_BREAK_SCALE = 1e3
# Scores are rounded to this many digits, so that a tie is one.
_SCORE_DIGITS = 6
# Trying more pairs than these would take seconds.
_MOST_PAIRS_BY_PLACE = 50**2
_MOST_PAIRS_BY_NAME = 2000**2


class Match(NamedTuple):
    baseline: int
    candidate: int
    how: str
    score: float | None = None


@dataclass(frozen=True)
class Outline:
    """What matching knows of one side. Each array has an item for each module, which includes its descendants."""

    tree: Tree
    calls: Floats
    size: Floats
    """How much a module weighs, such as its device time."""
    work: Floats
    """The shares of the kinds of work, such as kernel categories, in that size."""
    is_opaque: npt.NDArray[np.bool_]
    """Its work does not tell what it does."""

    def name(self, module: int) -> Name:
        return parse(self.tree.names[module])

    def children(self, module: int) -> list[int]:
        return self.tree.children.get(module, [])


def outline_of(profile: Profile) -> Outline:
    tree, details, steps = profile.tree, profile.details, profile.module_steps
    columns = {name: column for column, name in enumerate(category_names())}
    category = details["category"].replace("attention backward", "attention").map(columns).fillna(columns["other"])
    times = np.zeros((len(tree), len(columns)))
    np.add.at(times, (details["module"].to_numpy(), category.to_numpy(np.int64)), details["total_ns"].to_numpy(float))
    times = rolled_up(tree.parents, times)
    size = times.sum(axis=1)
    telling = np.where([name in _INCIDENTAL for name in columns], 0, times)
    is_opaque = (times[:, columns["other"]] > telling.sum(axis=1)) | (size == 0)
    work = np.where(telling.any(axis=1, keepdims=True), telling, times)
    calls = np.bincount(steps["module"], steps["calls"], len(tree)).astype(float)
    return Outline(tree, calls, size, work / np.maximum(work.sum(axis=1, keepdims=True), 1), is_opaque)


def match_modules(outlines: Sequence[Outline], overrides: Overrides, threshold: float) -> list[Match]:
    return _Matcher(outlines, overrides, threshold).match_trees()


class _Matcher:
    """It works on the children of one pair of matched modules at a time. A wrapper gives way to its own children."""

    def __init__(self, outlines: Sequence[Outline], overrides: Overrides, threshold: float) -> None:
        self.outlines, self.overrides, self.threshold = outlines, overrides, threshold
        self.heights = [outline.tree.heights() for outline in outlines]
        self.matches: list[Match] = []
        self.taken: list[set[int]] = [set(), set()]
        self.pending = [(ROOT, ROOT)]

    def match_trees(self) -> list[Match]:
        for pair in self.overrides.pinned:
            self._add(Match(*pair, "manual"))
        while self.pending:
            self.parents = self.pending.pop()
            self.siblings = [self.outlines[side].children(self.parents[side]) for side in SIDES]
            self._match_siblings()
        return self.matches

    def _match_siblings(self) -> None:
        while self._unwrap(self._is_excluded):
            pass
        while self._open(BASELINE) and self._open(CANDIDATE):
            self._match_by_map()
            self._match_by_text()
            self._match_by_tokens()
            if self._unwrap(self._is_known_wrapper) or self._unwrap_around(lambda name: name.signature):
                continue
            self._match_by_place(same_kind=True)
            if not self._unwrap_around(lambda name: name.kind, if_taller=True):
                self._match_by_place(same_kind=False)
                break

    def _name(self, side: int, module: int) -> Name:
        return self.outlines[side].name(module)

    def _open(self, side: int) -> list[int]:
        """The siblings that have no match yet."""
        return [module for module in self.siblings[side] if module not in self.taken[side]]

    def _add(self, match: Match) -> None:
        self.matches.append(match)
        self.pending.append((match.baseline, match.candidate))
        self.taken[BASELINE].add(match.baseline)
        self.taken[CANDIDATE].add(match.candidate)

    def _buckets(self, key: Callable[[int, int], Hashable]) -> list[tuple[list[int], list[int]]]:
        """The open modules that share a key, where both sides have some."""
        buckets: dict[Hashable, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for side in SIDES:
            for module in self._open(side):
                buckets[key(side, module)][side].append(module)
        return [bucket for bucket in buckets.values() if all(bucket)]

    def _match_by_map(self) -> None:
        for entry in self.overrides.repeated:
            left, right = ([module for module in self._open(side) if module in entry.modules[side]] for side in SIDES)
            if len(left) == len(right) == 1:
                self._add(Match(left[0], right[0], "manual"))

    def _match_by_text(self) -> None:
        for left, right in self._buckets(lambda side, module: self.outlines[side].tree.names[module]):
            if len(left) == len(right) == 1:
                self._add(Match(left[0], right[0], "exact"))

    def _match_by_tokens(self) -> None:
        sizes = [Counter(self._name(side, module).signature for module in self._open(side)) for side in SIDES]

        def key(side: int, module: int) -> Hashable:
            name = self._name(side, module)
            is_crowd = sizes[BASELINE][name.signature] * sizes[CANDIDATE][name.signature] > _MOST_PAIRS_BY_NAME
            return (name.signature, name.tokens, name.number) if is_crowd else name.signature

        for modules in self._buckets(key):
            left, right = ([self._name(side, module) for module in modules[side]] for side in SIDES)
            scores = similarities(left, right).round(_SCORE_DIGITS)
            texts = [name.text for name in left], [name.text for name in right]
            tie_break = cdist(*texts, scorer=Indel.normalized_similarity) / _TIE_BREAK_SCALE
            is_alike = (scores >= self.threshold) & (scores > 0)
            for row, column in _mutual_best(np.where(is_alike, scores + tie_break, 0), 0):
                score = float(scores[row, column])
                how = "fuzzy" if score < 1 else "rule"
                self._add(Match(modules[BASELINE][row], modules[CANDIDATE][column], how, score))

    def _unwrap(self, is_wrapper: Callable[[int, int], bool]) -> bool:
        """Replace wrappers by their children, on the first side that has any."""
        for side in SIDES:
            wrappers = {module for module in self._open(side) if is_wrapper(side, module)}
            if wrappers:
                siblings = []
                for module in self.siblings[side]:
                    siblings += self.outlines[side].children(module) if module in wrappers else [module]
                self.siblings[side] = siblings
                return True
        return False

    def _is_excluded(self, side: int, module: int) -> bool:
        return side == BASELINE and module in self.overrides.unmatched

    def _is_known_wrapper(self, side: int, module: int) -> bool:
        return self._name(side, module).is_wrapper or self._is_excluded(side, module)

    def _unwrap_around(self, key: Callable[[Name], Hashable], *, if_taller: bool = False) -> bool:
        """A module is a wrapper if most of it is in descendants that the other side has in its place."""
        wanted = [{key(self._name(side, module)) for module in self._open(side)} for side in SIDES]
        tallest = [self.heights[side][self._open(side)].max(initial=0) for side in SIDES]

        def wanted_size(side: int, module: int, levels: int) -> float:
            outline = self.outlines[side]
            if key(outline.name(module)) in wanted[1 - side]:
                return float(outline.size[module])
            return sum(wanted_size(side, child, levels - 1) for child in outline.children(module)) if levels else 0

        def is_wrapper(side: int, module: int) -> bool:
            if key(self._name(side, module)) in wanted[1 - side]:
                return False
            if if_taller and self.heights[side][module] <= tallest[1 - side]:
                return False
            return bool(wanted_size(side, module, _WRAPPER_LEVELS) > self.outlines[side].size[module] / 2)

        return self._unwrap(is_wrapper)

    def _match_by_place(self, *, same_kind: bool) -> None:
        """Pair the modules of one kind, or else those that lie between the same matched siblings."""
        places = [
            dict(zip(siblings, accumulate(int(module in taken) for module in siblings), strict=True))
            for siblings, taken in zip(self.siblings, self.taken, strict=True)
        ]

        def key(side: int, module: int) -> Hashable:
            return self._name(side, module).kind if same_kind else places[side][module]

        for left, right in self._buckets(key):
            if len(left) == len(right) and all(map(self._agreement, left, right)):
                for pair in zip(left, right, strict=True):
                    self._add(Match(*pair, "position"))
            elif len(left) * len(right) <= _MOST_PAIRS_BY_PLACE:
                scores = np.array([[self._agreement(module, other) for other in right] for module in left])
                for row, column in _mutual_best(scores, _CLEAR_LEAD):
                    self._add(Match(left[row], right[column], "position"))

    def _agreement(self, left: int, right: int) -> float:
        """How much of their work two modules share, or 0 if they cannot be the same."""
        baseline, candidate = self.outlines
        names = baseline.name(left), candidate.name(right)
        kinds = {name.kind for name in names}
        if rule_out(*names):
            return 0
        # The number of layers may differ, as when a model is cut down for a trial.
        if self.parents[BASELINE] != ROOT and kinds != {"layer"}:
            rates = (
                baseline.calls[left] * candidate.calls[self.parents[CANDIDATE]],
                candidate.calls[right] * baseline.calls[self.parents[BASELINE]],
            )
            if min(rates) < (1 - _CALLS_TOLERANCE) * max(rates):
                return 0
        shared = float(np.minimum(baseline.work[left], candidate.work[right]).sum())
        if len(kinds) > 1:
            return shared if shared >= _SAME_WORK else 0
        if baseline.is_opaque[left] or candidate.is_opaque[right]:
            return max(shared, _SAME_WORK_IF_SAME_KIND)
        return shared if shared >= _SAME_WORK_IF_SAME_KIND else 0


def _mutual_best(scores: Floats, lead: float) -> Iterator[tuple[int, int]]:
    """The cells that beat all others of their row and column by more than `lead`."""
    padded = np.pad(scores, ((0, 1), (0, 1)), constant_values=-1)
    second_in_row = np.partition(padded, -2, axis=1)[:-1, -2]
    second_in_column = np.partition(padded, -2, axis=0)[-2, :-1]
    rivals = np.maximum(second_in_row[:, None], second_in_column)
    rows, columns = np.nonzero((scores > 0) & ((scores > rivals + lead) | (rivals <= 0)))
    return zip(rows.tolist(), columns.tolist(), strict=True)
