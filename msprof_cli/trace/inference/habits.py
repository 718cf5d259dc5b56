"""What a model's layers usually look like. Only that tells a step to the next layer from the end of a pass.

Say that most tails are followed by "norm, matmul", and one by "norm, matmul, sample, lookup, norm, matmul". Then the
usual lead is one matmul, and the rare stretch holds a head and an embedding before its lead.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from msprof_cli.trace.inference import outside
from msprof_cli.trace.inference.layer import GRADIENTS_PER_MATMUL, MatmulRun
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.kernels.letters import EMBEDDING_BACKWARD, LOSSES, SIGNS_OF_FORWARD_NORM, Letter, has_any

_MAX_LEAD_BLOCKS = 6  # Norms of queries and keys cut a lead into blocks, in each of two streams. More are a model.
_MAX_LEAD_PROJECTIONS = 12  # Query, key and value, each with an adapter of two, and a few to spare.
_MAX_GATED_LEAD = 5  # Query, key, value and a gate of two. More around an activation hold a core that we do not know.
_PLAIN_LEAD_PROJECTIONS = 3  # Query, key and value: the guess where no whole layer shows the usual lead.

_NEVER_IN_LAYER = Letter.SAMPLE + Letter.LOSS + Letter.OPTIMIZER
_ENDS_A_PASS = Letter.SAMPLE + LOSSES + Letter.OPTIMIZER + Letter.SOFTMAX + Letter.SEND_OR_RECEIVE
_ENDS_A_PASS += Letter.LOOKUP + EMBEDDING_BACKWARD


class _Lead(NamedTuple):
    backward: bool
    to_mixer: bool
    blocks: tuple[int, ...]


@dataclass(frozen=True)
class OneWayStretch:
    """A distinct stretch between two cores that run in one direction."""

    run: MatmulRun
    tail: list[Part]
    to_mixer: bool
    """Whether the core after the lead is a mixer, whose usual lead is not attention's."""
    times: int
    repeats: bool
    """Whether it comes twice in a row, as the end of a pass through several layers never does."""

    @cached_property
    def lead(self) -> _Lead:
        """All the blocks after the tail. At the end of a pass, they are more than the next layer's lead."""
        return _Lead(self.run.backward, self.to_mixer, self.run.blocks(len(self.tail)))

    @property
    def junction(self) -> str:
        """The gap after the tail."""
        return self.run.gaps[len(self.tail)]

    @cached_property
    def middle(self) -> str:
        """What follows the tail, up to the last block of matmuls."""
        run, blocks = self.run, self.lead.blocks
        start = run.matmuls[len(self.tail) - 1] + 1 if self.tail else 0
        return run.text[start : run.matmuls[-blocks[-1]]] if blocks else ""

    @cached_property
    def is_foreign(self) -> bool:
        may_be_head = not self.repeats and has_any(self.middle, _ENDS_A_PASS, Letter.CONVOLUTION)
        limits = {} if may_be_head else {"max_mlps": 0}
        return outside.is_foreign(self.middle, **limits, per_projection=self.run.per_projection)


class Tails:
    """A head can look like an MLP, so a tail has only as many of those as the tails inside a pass have."""

    def __init__(self, runs: Iterable[tuple[MatmulRun, int]]) -> None:
        """Each run between two cores of one direction, and how often it comes."""
        seen: Counter[tuple[bool, tuple[Part, ...]]] = Counter()
        parts: set[Part] = set()
        for run, times in runs:
            plain, wide = run.tail(has_lead=True), run.wide_tail()
            parts.update(plain)
            if len(plain) < len(wide) < len(run.matmuls) and not has_any(run.text, outside.SIGNS_OF_AN_END):
                seen[run.backward, tuple(wide)] += times
        self._wide = {tail for tail, times in seen.items() if times > 1}
        self._has_only_outputs = parts == {Part.OUTPUT} and not self._wide

    def of(self, run: MatmulRun, *, has_lead: bool) -> list[Part]:
        if self._wide and (run.backward, tuple(wide := run.wide_tail())) in self._wide:
            return wide
        tail = run.tail(has_lead=has_lead)
        has_activation = has_any("".join(run.gaps[1 : len(tail)]), Letter.ACTIVATION)
        return [part for part in tail if part == Part.OUTPUT] if self._has_only_outputs and not has_activation else tail


class Habits:
    def __init__(self, stretches: Sequence[OneWayStretch]) -> None:
        self._lead_counts: Counter[_Lead] = Counter()
        self._repeating_leads = {stretch.lead for stretch in stretches if stretch.repeats}
        # By the lead after them and the part before them. Of two that are equally common, the shorter is usual.
        self._junctions: dict[object, Counter[str]] = defaultdict(Counter)
        for stretch in sorted(stretches, key=lambda stretch: len(stretch.junction)):
            self._lead_counts[stretch.lead] += stretch.times
            self._junctions[stretch.lead, *stretch.tail[-1:]][stretch.junction] += stretch.times

        leads: Counter[_Lead] = Counter()
        tail_sizes: Counter[int] = Counter()
        self._after_norms: set[str | None] = set()
        for stretch in filter(self.is_inside_pass, stretches):
            leads[stretch.lead] += stretch.times
            if not stretch.run.backward:
                tail_sizes[len(stretch.tail)] += stretch.times
                self._after_norms.add(_after_last_norm(stretch.run, stretch.junction))
        self._after_norms.discard(None)
        # Both lists have the commonest first.
        self._usual_leads = [lead for lead, _ in leads.most_common() if lead.blocks]
        self.tail_sizes = [size for size, _ in tail_sizes.most_common()]

    def is_inside_pass(self, stretch: OneWayStretch) -> bool:
        """Whether the next layer's lead follows the tail at once."""
        return not stretch.is_foreign and self._has_only_a_lead(stretch) and self._has_usual_junction(stretch)

    def _has_only_a_lead(self, stretch: OneWayStretch) -> bool:
        run, blocks = stretch.run, stretch.lead.blocks
        if len(blocks) > _MAX_LEAD_BLOCKS or sum(blocks) > _MAX_LEAD_PROJECTIONS * run.per_projection:
            return False
        if has_any(stretch.middle[len(stretch.junction) :], _ENDS_A_PASS):
            return False
        inside = "".join(run.gaps[len(stretch.tail) + 1 : -1])
        if has_any(inside, _NEVER_IN_LAYER) or (Letter.LOOKUP in inside and stretch.lead not in self._repeating_leads):
            return False
        if Letter.ACTIVATION in inside and not stretch.to_mixer and sum(blocks) > _MAX_GATED_LEAD * run.per_projection:
            return False
        # If its last blocks are a lead that is as common, the blocks before them are a head.
        endings = (stretch.lead._replace(blocks=blocks[n:]) for n in range(1, len(blocks)))
        shorter = max((self._lead_counts[ending] for ending in endings), default=0)
        return shorter < self._lead_counts[stretch.lead] or stretch.lead in self._repeating_leads

    def _has_usual_junction(self, stretch: OneWayStretch) -> bool:
        usual, _ = self._junctions[stretch.lead, *stretch.tail[-1:]].most_common(1)[0]
        if _count_norms(stretch.run, stretch.junction) > _count_norms(stretch.run, usual):
            return False  # The extra one is the model's final norm.
        allowed = set(usual)
        if Part.EXPERTS not in stretch.tail:  # Only experts choose tokens and send them about in every layer.
            allowed -= set(_NEVER_IN_LAYER + Letter.SEND_OR_RECEIVE)
        return not has_any(stretch.junction, *set(_ENDS_A_PASS) - allowed)

    def lead_size(self, run: MatmulRun, first: int = 0, *, to_mixer: bool) -> int:
        """How many of the last matmuls, from matmul `first` on, are a layer's lead."""
        blocks = run.blocks(first)
        if not blocks:
            return 0
        leads = [lead for lead in self._usual_leads if lead.to_mixer == to_mixer]
        usual = [lead.blocks for lead in leads if lead.backward == run.backward]
        if run.backward and not usual:  # With recomputation, no backward core follows another.
            usual = [tuple(GRADIENTS_PER_MATMUL * size for size in lead.blocks) for lead in leads]
        for lead in usual:
            if blocks[-len(lead) :] == lead:
                return sum(lead)
        # Where no norm comes before a lead, its first block runs on from whatever does.
        for lead in usual:
            ending = blocks[-len(lead) :]
            if ending[1:] == lead[1:] and ending[0] > lead[0]:
                return sum(lead)
        return min(blocks[-1], _PLAIN_LEAD_PROJECTIONS * run.per_projection)

    def starts_without_norm(self, run: MatmulRun, *, to_mixer: bool) -> bool:
        """Whether a first layer lacks the norm that lies before the others, which then ends the layer before."""
        size = self.lead_size(run, to_mixer=to_mixer)
        if not size or not self._after_norms:
            return False
        gap = run.gaps[-size - 1]
        return Letter.LOOKUP in gap and _after_last_norm(run, gap) not in self._after_norms


def _after_last_norm(run: MatmulRun, gap: str) -> str | None:
    norms = run.norms(gap)
    return gap[norms[-1][1] :] if norms else None


def _count_norms(run: MatmulRun, gap: str) -> int:
    return sum(map(gap.count, Letter.NORM_BACKWARD if run.backward else SIGNS_OF_FORWARD_NORM))
