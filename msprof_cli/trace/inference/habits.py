"""What a model's layers usually look like. Only that tells a step to the next layer from the end of a pass."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from msprof_cli.trace.inference.layer import MatmulRun
from msprof_cli.trace.inference.outside import is_foreign
from msprof_cli.trace.inference.parts import Part

KeyT = TypeVar("KeyT")
_MOST_LEAD_BLOCKS = 4
_MOST_LEAD_MATMULS = 12
_ENDS_A_PASS = set("iIPOLlSg")


class Seen(NamedTuple):
    """A distinct stretch between two cores that run in one direction."""

    run: MatmulRun
    tail: list[Part]
    times: int
    repeats: bool
    """Whether it comes twice in a row, as the end of a pass through several layers never does."""

    @property
    def lead(self) -> tuple[bool, tuple[int, ...]]:
        """The direction, and the blocks of matmuls after the tail."""
        return self.run.backward, self.run.blocks(len(self.tail))

    @property
    def junction(self) -> str:
        return self.run.gaps[len(self.tail)]

    @property
    def middle(self) -> str:
        """What follows the tail, up to the last block of matmuls."""
        run, blocks = self.run, self.lead[1]
        start = run.matmuls[len(self.tail) - 1] + 1 if self.tail else 0
        return run.text[start : run.matmuls[-blocks[-1]]] if blocks else ""

    @property
    def is_foreign(self) -> bool:
        may_be_head = not self.repeats and _ENDS_A_PASS.union("v").intersection(self.middle)
        return is_foreign(self.middle, most_mlps=1 if may_be_head else 0)


class Habits:
    def __init__(self, stretches: Iterable[Seen]) -> None:
        stretches = list(stretches)
        self._leads = _counted((seen.lead, seen) for seen in stretches)
        self._repeating = {seen.lead for seen in stretches if seen.repeats}
        self._junctions: dict[object, Counter[str]] = defaultdict(Counter)
        for seen in sorted(stretches, key=lambda seen: len(seen.junction)):
            self._junctions[seen.lead, *seen.tail[-1:]][seen.junction] += seen.times

        inner = list(filter(self.is_inside_pass, stretches))
        self._usual_leads = [lead for lead, _ in _counted((seen.lead, seen) for seen in inner).most_common()]
        forward = [seen for seen in inner if not seen.run.backward]
        self.tail_sizes = [size for size, _ in _counted((len(seen.tail), seen) for seen in forward).most_common()]
        self._after_norms = {_after_norm(seen.run, seen.junction) for seen in forward} - {None}

    def is_inside_pass(self, seen: Seen) -> bool:
        """Whether the next layer's lead follows the tail at once."""
        backward, blocks = seen.lead
        if len(blocks) > _MOST_LEAD_BLOCKS or sum(blocks) > _MOST_LEAD_MATMULS * seen.run.per_projection:
            return False
        if seen.is_foreign or _ENDS_A_PASS.intersection(seen.middle[len(seen.junction) :]):
            return False
        if re.search("[gLO]", "".join(seen.run.gaps[len(seen.tail) + 1 : -1])):
            return False
        shorter = max((self._leads[backward, blocks[n:]] for n in range(1, len(blocks))), default=0)
        if shorter >= self._leads[seen.lead] and seen.lead not in self._repeating:
            return False
        usual = self._junctions[seen.lead, *seen.tail[-1:]].most_common(1)[0][0]
        # Experts look tokens up and send them about in every layer.
        allowed = set(usual) if Part.EXPERTS in seen.tail else set(usual) - set("POLg")
        has_final_norm = _norm_count(seen.run, seen.junction) > _norm_count(seen.run, usual)
        return not has_final_norm and not _ENDS_A_PASS.intersection(seen.junction) - allowed

    def lead_size(self, run: MatmulRun, first: int = 0) -> int:
        """How many of the last matmuls, from matmul `first` on, are a layer's lead."""
        blocks = run.blocks(first)
        usual = [own for backward, own in self._usual_leads if backward == run.backward and own]
        if run.backward and not usual:  # With recomputation, no backward core follows another.
            usual = [tuple(2 * size for size in own) for _, own in self._usual_leads if own]
        endings = [(own, blocks[-len(own) :]) for own in usual if len(own) <= len(blocks)]
        exact = [own for own, ending in endings if ending == own]
        # Where no norm comes before a lead, its first block runs on from whatever does.
        run_on = [own for own, ending in endings if ending[1:] == own[1:] and ending[0] > own[0]]
        if exact or run_on:
            return sum((exact or run_on)[0])
        return min(blocks[-1], 3 * run.per_projection) if blocks else 0

    def starts_without_norm(self, run: MatmulRun) -> bool:
        """Whether a first layer lacks the norm that lies before the others, which then ends the layer before."""
        if not (size := self.lead_size(run)) or not self._after_norms:
            return False
        gap = run.gaps[-size - 1]
        return "i" in gap and _after_norm(run, gap) not in self._after_norms


def _counted(keyed: Iterable[tuple[KeyT, Seen]]) -> Counter[KeyT]:
    counts: Counter[KeyT] = Counter()
    for key, seen in keyed:
        counts[key] += seen.times
    return counts


def _after_norm(run: MatmulRun, gap: str) -> str | None:
    norms = run.norms(gap)
    return gap[norms[-1][1] :] if norms else None


def _norm_count(run: MatmulRun, gap: str) -> int:
    return len(re.findall("[NTq]", gap)) if not run.backward else gap.count("n")
