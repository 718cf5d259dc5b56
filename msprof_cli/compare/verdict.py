"""One limit's verdict. It fails or passes only on evidence; with neither, it is an error."""

from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any, Literal

from msprof_cli.compare.noise import CONFIDENCE, KindTimes, Measure, ratio_bounds, ratio_of, typical, weighed
from msprof_cli.schema import SIDE_NAMES
from msprof_cli.words import duration

ROUNDING = 1e-9
_MOST_UNRESOLVED = 1.05
_MOST_LOST = 0.5

Status = Literal["pass", "fail", "error"]


@dataclass(frozen=True)
class Evidence:
    """One side's time for what is limited, and how far the truth may lie from it."""

    kinds: list[KindTimes]
    lost_ns: float = 0
    overlap_ns: float = 0


@dataclass(frozen=True)
class Judgement:
    name: str
    baseline: Evidence
    candidate: Evidence
    limit: float
    floor_ns: float
    confidence: float = CONFIDENCE

    @cached_property
    def _means(self) -> tuple[Measure, Measure]:
        return weighed(self.baseline.kinds), weighed(self.candidate.kinds)

    @cached_property
    def _typical(self) -> tuple[Measure, Measure]:
        before, after = typical(self.baseline.kinds, self.candidate.kinds)
        return weighed(before), weighed(after)

    def _exceeds(self, before: Measure, after: Measure, margin: float = 1) -> bool:
        is_small = self.floor_ns > 0 and after.mean - before.mean <= self.floor_ns
        return ratio_of(before, after) > self.limit * margin + ROUNDING and not is_small

    def _surely_exceeds(self, before: Measure, after: Measure) -> bool:
        return self._exceeds(before, after) and ratio_bounds(before, after, self.confidence)[0] > self.limit + ROUNDING

    def _fails(self, baseline_change: float = 0, candidate_change: float = 0) -> bool:
        means, usual = (
            (_moved(before, baseline_change), _moved(after, candidate_change))
            for before, after in (self._means, self._typical)
        )
        # Long steps on both sides may be real work, such as a prefill, that outweighs the usual ones.
        both_have_odd_steps = all(part.steps < whole.steps for part, whole in zip(usual, means, strict=True))
        is_outweighed = both_have_odd_steps and not self._exceeds(*means)
        return self._surely_exceeds(*means) or (self._surely_exceeds(*usual) and not is_outweighed)

    @cached_property
    def outcome(self) -> tuple[Status, str]:
        """With the reason for an error."""
        before, after = self._means
        if self._fails():
            if self._fails(self.baseline.lost_ns, -self.candidate.overlap_ns):
                return "fail", ""
            return "error", _doubt("baseline", self.baseline.lost_ns, "candidate", self.candidate.overlap_ns)
        if any(self._exceeds(*pair, _MOST_UNRESOLVED) for pair in (self._means, self._typical)):
            return "error", "The steps differ too much to tell. Drop odd ones with --steps, or capture more."
        least, most = _moved(before, -self.baseline.overlap_ns), _moved(after, self.candidate.lost_ns)
        # The bound on lost time rests on the kernels that remain, so it fails where too few do.
        is_unbounded = self.candidate.lost_ns > _MOST_LOST * after.mean > 0
        if is_unbounded or (self._exceeds(least, most) and (least.mean, most.mean) != (before.mean, after.mean)):
            return "error", _doubt("candidate", self.candidate.lost_ns, "baseline", self.baseline.overlap_ns)
        if before.mean > self.floor_ns and not after.mean:
            return "error", "It is gone from the candidate: its work may have another name now."
        return "pass", ""

    @property
    def status(self) -> Status:
        return self.outcome[0]

    @property
    def is_unsure(self) -> bool:
        """It passes, but the noise leaves room for an excess."""
        before, after = self._means
        is_small = self.floor_ns > 0 and after.mean - before.mean <= self.floor_ns
        return self.status == "pass" and not is_small and ratio_bounds(before, after)[1] > self.limit + ROUNDING

    def message(self) -> str:
        before, after = self._means
        ratio, usual = ratio_of(before, after), ratio_of(*self._typical)
        low, high = ratio_bounds(before, after, self.confidence)
        is_single = before.steps == after.steps == 1
        interval = "one step a side, so the figure itself" if is_single else f"95% bounds {low:.3f} and {high:.3f}"
        if self._typical[0].steps + self._typical[1].steps < before.steps + after.steps or abs(usual - ratio) > 0.005:
            interval += f"; {usual:.3f}x in like steps"
        change = f"is {ratio:.3f}x the baseline's ({interval})" if ratio < inf else "is new"
        is_forgiven = ratio > self.limit and not self._exceeds(before, after) and self.floor_ns > 0
        allowed = f"; within the floor of {duration(self.floor_ns)}" if is_forgiven else ""
        times = f"{duration(before.mean)} to {duration(after.mean)}"
        return f"{self.name} {change}, limit {self.limit:g}x: {times}{allowed}. {self.outcome[1]}".strip()

    def row(self) -> dict[str, Any]:
        low, high = ratio_bounds(*self._means, self.confidence)
        row = {"name": self.name, "status": self.status, "max_ratio": self.limit, "floor_ns": self.floor_ns}
        row |= {"ratio": ratio_of(*self._means), "low_ratio": low, "high_ratio": high}
        for side, own in zip(SIDE_NAMES, self._means, strict=True):
            row |= {f"{side}_ns": own.mean, f"{side}_steps": own.steps}
        return row | {"typical_ratio": ratio_of(*self._typical)}


def _moved(measure: Measure, change: float) -> Measure:
    return measure._replace(mean=max(measure.mean + change, 0))


def _doubt(losing: str, lost_ns: float, overlapping: str, overlap_ns: float) -> str:
    if lost_ns >= overlap_ns:
        return f"The {losing} lost records that may have taken {duration(lost_ns)} a step. Capture it again."
    overlap = f"{duration(overlap_ns)} of the {overlapping}'s time is kernels that overlap on one stream"
    return f"{overlap}, which decides it. Limit wall time instead."
