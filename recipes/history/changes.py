"""The change between two stored runs: each kind of step against its like, weighed as in the earlier run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import isclose
from typing import NamedTuple

from msprof_cli.trace.marks import LABELLED_KINDS

WHOLE_CAPTURE = "capture"
"""The one kind of a run that is not divided into steps."""
SAME_MIX, OTHER_MIX, NO_LIKE_STEPS, OTHER_WORK = "same mix", "other mix", "no like steps", "other work"
# Padding, or a call that is lost at a capture's edge, explains a difference in counts or FLOPs of up to this share.
_SAME_WORK = 0.1
# Shares of the steps that are this close give the same mean.
_SAME_SHARE = 0.001
# A kind's share of the steps moves by this much with where a capture happens to end.
_SIMILAR_SHARE = 0.1
# The calls of a module with less of the time say little about the step.
_NOTABLE_SHARE = 0.05
# Backward multiplies the kernels of a step by more than this.
_BACKWARD_FACTOR = 1.5


@dataclass(frozen=True)
class PerStep:
    """A figure of one run."""

    mean: float
    mix: Mapping[str, float]
    """Each kind's share of the steps behind the mean. It is empty if that is not known."""
    by_kind: Mapping[str, float] | None = None

    @classmethod
    def of_kinds(cls, by_kind: Mapping[str, float], mix: Mapping[str, float]) -> "PerStep":
        return cls(sum(by_kind.get(kind, 0) * share for kind, share in mix.items()), mix, by_kind)

    def under(self, mix: Mapping[str, float]) -> float | None:
        """The mean that another mix would give, if that can be told."""
        if self.by_kind is not None:
            return PerStep.of_kinds(self.by_kind, mix).mean
        return self.mean if is_same_mix(self.mix, mix, _SAME_SHARE) else None


class Module(NamedTuple):
    share: float
    """Of the device time, with its descendants."""
    has_children: bool
    calls: PerStep


@dataclass(frozen=True)
class RunOutline:
    """What the stored tables show of what a run does."""

    mix: Mapping[str, float]
    structure: str
    modules: Mapping[str, Module]
    has_backward: bool
    kernels: Mapping[str, float] = field(default_factory=dict)
    """For each kind, the kernels in a step."""
    flops: list[PerStep] = field(default_factory=list)
    """Without attention and with it, since unfused attention is matmuls. It is empty if the shapes are not known."""


class TimeChange(NamedTuple):
    share: float | None
    basis: str | None


def shares(counts: Mapping[str, float]) -> dict[str, float]:
    total = sum(counts.values())
    return {kind: count / total for kind, count in counts.items() if count}


def is_same_mix(one: Mapping[str, float], other: Mapping[str, float], within: float) -> bool:
    return one.keys() == other.keys() and all(abs(one[kind] - other[kind]) <= within for kind in one)


def change(before: PerStep, after: PerStep, work_before: RunOutline, work_after: RunOutline) -> TimeChange:
    pairs = _pair_kinds(work_before, work_after)
    if _is_other_work(work_before, work_after, pairs):
        return TimeChange(None, OTHER_WORK)
    if not before.mean:
        return TimeChange(None, None)
    ratio = _ratio(before, after, pairs)
    if ratio is None:
        return TimeChange(None, NO_LIKE_STEPS)
    is_plain = isclose(ratio, after.mean / before.mean, rel_tol=_SAME_SHARE)
    return TimeChange(ratio - 1, SAME_MIX if is_plain else OTHER_MIX)


def _ratio(before: PerStep, after: PerStep, pairs: Mapping[str, str]) -> float | None:
    mix = shares({kind: share for kind, share in before.mix.items() if kind in pairs})
    if not mix:
        return None
    earlier, later = before.under(mix), after.under({pairs[kind]: share for kind, share in mix.items()})
    return later / earlier if earlier and later is not None else None


def _pair_kinds(before: RunOutline, after: RunOutline) -> dict[str, str]:
    """The later run's kind for each of the earlier run's that has a like. A letter only ranks the kinds of one run."""
    same_names = {kind: kind for kind in before.mix if kind in after.mix}
    if all(set(work.mix) & set(LABELLED_KINDS) for work in (before, after)):
        return {kind: kind for kind in same_names if kind in LABELLED_KINDS}
    pairs = {}
    for kind, count in before.kernels.items():
        partner = _nearest(after.kernels, count)
        if partner and _nearest(before.kernels, after.kernels[partner]) == kind:
            pairs[kind] = partner
    # Fusion changes the counts of kernels, but not how often each kind comes. Nothing else sizes a whole capture.
    if not pairs and WHOLE_CAPTURE not in same_names and is_same_mix(before.mix, after.mix, _SIMILAR_SHARE):
        return same_names
    return pairs


def _nearest(kernels: Mapping[str, float], count: float) -> str | None:
    near = [kind for kind in kernels if isclose(kernels[kind], count, rel_tol=_SAME_WORK)]
    return min(near, key=lambda kind: abs(kernels[kind] - count), default=None)


def _has_as_many_kernels(before: RunOutline, after: RunOutline) -> bool:
    fewer, more = sorted(max(work.kernels.values(), default=0) for work in (before, after))
    return more < _BACKWARD_FACTOR * fewer


def _is_other_work(before: RunOutline, after: RunOutline, pairs: Mapping[str, str]) -> bool:
    def differs(earlier: PerStep, later: PerStep) -> bool:
        ratio = _ratio(earlier, later, pairs)
        return bool(ratio and not isclose(ratio, 1, rel_tol=_SAME_WORK))

    # A graph's replay can hide which kernels are backward, but not that they run.
    if before.has_backward != after.has_backward and not _has_as_many_kernels(before, after):
        return True
    if before.flops and after.flops and all(map(differs, before.flops, after.flops)):
        return True
    if before.structure != after.structure or not (before.modules and after.modules):
        return False
    names_before, names_after = ({path.rpartition("/")[2] for path in work.modules} for work in (before, after))
    if names_before.isdisjoint(names_after):
        return True
    notable = [path for path in before.modules if path in after.modules and before.modules[path].share > _NOTABLE_SHARE]
    recounted = [path for path in notable if differs(before.modules[path].calls, after.modules[path].calls)]
    # Fusion changes how often the innermost modules are called, but not how often a layer is.
    has_other_layers = any(
        before.modules[path].share > 1 / 2 and before.modules[path].has_children for path in recounted
    )
    return has_other_layers or (len(notable) > 1 and recounted == notable)
