"""The verdict on one limit. It passes or fails only on evidence, and otherwise says what would give a verdict."""

from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any

from msprof_cli.catalogue import Phrase, phrase
from msprof_cli.compare.noise import (
    CONFIDENCE,
    KindTimes,
    Measure,
    Noise,
    StepSample,
    drop_odd_steps,
    noise_of,
    ratio_bounds,
    ratio_of,
    weighted_measure,
)
from msprof_cli.findings import CheckStatus
from msprof_cli.schema import SIDE_NAMES

ROUNDING = 1e-9
"""A figure that equals its limit must not fail through the rounding of floats."""
# The bound on lost time rests on the kernels that remain, so it fails where more than this share is lost.
_MOST_LOST = 0.5
# The ratio in like steps is told if it is this far from the ratio of the means, enough to show in the second decimal.
_NOTABLE_RATIO_GAP = 0.005


@dataclass(frozen=True)
class Judgement:
    name: str
    baseline: StepSample
    candidate: StepSample
    limit: float
    floor_ns: float
    confidence: float = CONFIDENCE
    leeway: float = 1
    """Noise excuses an estimate that is over the limit by this factor at most. Beyond it, there is no verdict."""
    usual_noise: Noise | None = None
    """For samples of one step each, which show none of their own."""
    discounts_overlap: bool = False
    """Wall time is limited too, so the time in which kernels overlap on one stream need count only once."""

    @cached_property
    def noise(self) -> Noise | None:
        shown = noise_of(times for _, times in (*self.baseline.kinds, *self.candidate.kinds))
        return shown if shown.freedom else self.usual_noise

    def _measures(self, before: list[KindTimes], after: list[KindTimes]) -> tuple[Measure, Measure]:
        lone_noise = self.noise if any(len(times) == 1 for _, times in (*before, *after)) else None
        return weighted_measure(before, lone_noise), weighted_measure(after, lone_noise)

    @cached_property
    def means(self) -> tuple[Measure, Measure]:
        return self._measures(self.baseline.kinds, self.candidate.kinds)

    @cached_property
    def _typical(self) -> tuple[Measure, Measure]:
        return self._measures(*drop_odd_steps(self.baseline.kinds, self.candidate.kinds))

    def _estimates(self, baseline_change: float = 0, candidate_change: float = 0) -> list[tuple[Measure, Measure]]:
        """The means, and those of typical steps, as they would be with some time added to a side."""
        if self.discounts_overlap:
            baseline_change -= self.baseline.overlap_ns
            candidate_change -= self.candidate.overlap_ns
        return [(old.moved(baseline_change), new.moved(candidate_change)) for old, new in (self.means, self._typical)]

    def _is_within_floor(self, before: Measure, after: Measure) -> bool:
        return self.floor_ns > 0 and after.mean - before.mean <= self.floor_ns

    def _exceeds(self, before: Measure, after: Measure, leeway: float = 1) -> bool:
        return ratio_of(before, after) > self.limit * leeway + ROUNDING and not self._is_within_floor(before, after)

    def _surely_exceeds(self, before: Measure, after: Measure) -> bool:
        return self._exceeds(before, after) and ratio_bounds(before, after, self.confidence)[0] > self.limit + ROUNDING

    def _fails(self, baseline_change: float = 0, candidate_change: float = 0) -> bool:
        means, typical = self._estimates(baseline_change, candidate_change)
        # Long steps on both sides may be real work, such as a prefill, that outweighs the usual ones.
        both_have_odd_steps = all(part.steps < whole.steps for part, whole in zip(typical, means, strict=True))
        is_outweighed = both_have_odd_steps and not self._exceeds(*means)
        return self._surely_exceeds(*means) or (self._surely_exceeds(*typical) and not is_outweighed)

    def _flaws_against(self, other: StepSample, sample: StepSample) -> tuple[float, float]:
        """What `sample` lost, and what overlap adds to `other`. A flaw that both sides have does not move the ratio."""
        overlap_ns = 0 if self.discounts_overlap else max(other.overlap_ns - sample.overlap_ns, 0)
        return max(sample.lost_ns - other.lost_ns, 0), overlap_ns

    @cached_property
    def doubt(self) -> Phrase | None:
        """Why there is no verdict, if there is none."""
        if self._fails():
            lost_ns, overlap_ns = self._flaws_against(self.candidate, self.baseline)
            return (
                None if self._fails(lost_ns, -overlap_ns) else _word_doubt("baseline", lost_ns, "candidate", overlap_ns)
            )
        if self.leeway == inf:
            return None
        if any(self._exceeds(*estimate, self.leeway) for estimate in self._estimates()):
            return phrase("judgement.noisy")
        before, after = self.means
        lost_ns, overlap_ns = self._flaws_against(self.baseline, self.candidate)
        worst, _ = self._estimates(-overlap_ns, lost_ns)
        is_unbounded = lost_ns > _MOST_LOST * after.mean > 0
        if is_unbounded or ((lost_ns or overlap_ns) and self._exceeds(*worst)):
            return _word_doubt("candidate", lost_ns, "baseline", overlap_ns)
        if (missing_ns := self.candidate.missing_ns) and self._exceeds(*self._estimates(0, missing_ns)[0]):
            return phrase("judgement.missing", ns=missing_ns)
        if before.mean > self.floor_ns and not after.mean:
            return phrase("judgement.gone")
        return None

    @cached_property
    def status(self) -> CheckStatus:
        if self.doubt:
            return "error"
        return "fail" if self._fails() else "pass"

    @property
    def is_unsure(self) -> bool:
        """It passes, but the noise leaves room for an excess."""
        means, _ = self._estimates()
        if self.status != "pass" or self._is_within_floor(*means):
            return False
        return ratio_bounds(*means)[1] > self.limit + ROUNDING

    def message(self) -> Phrase:
        before, after = self.means
        ratio, typical_ratio = ratio_of(before, after), ratio_of(*self._typical)
        low, high = ratio_bounds(before, after, self.confidence)
        percent = 100 - float(f"{100 * (1 - self.confidence):.2g}")
        grounds = [phrase("judgement.bounds", low=low, high=high, percent=percent)]
        if before.steps == after.steps == 1 and low == high:
            grounds = [phrase("judgement.one_step")]
        elif high == inf:
            grounds = [phrase("judgement.low_bound", low=low, percent=percent)]
        has_odd_steps = self._typical[0].steps + self._typical[1].steps < before.steps + after.steps
        if (has_odd_steps or abs(typical_ratio - ratio) > _NOTABLE_RATIO_GAP) and typical_ratio < inf:
            grounds.append(phrase("judgement.like_steps", ratio=typical_ratio))
        if (counted_once := ratio_of(*self._estimates()[0])) < inf and abs(counted_once - ratio) > _NOTABLE_RATIO_GAP:
            grounds.append(phrase("judgement.overlap_once", ratio=counted_once))
        change = phrase("judgement.ratio", ratio=ratio, grounds=grounds) if ratio < inf else phrase("judgement.new")
        times = [phrase("judgement.times", before=before.mean, after=after.mean)]
        if ratio > self.limit and self._is_within_floor(before, after):
            times.append(phrase("judgement.floor", floor_ns=self.floor_ns))
        verdict = phrase("judgement.says", name=self.name, change=change, limit=self.limit, times=times)
        return phrase("judgement.doubted", verdict=verdict, doubt=self.doubt) if self.doubt else verdict

    def row(self) -> dict[str, Any]:
        low, high = ratio_bounds(*self.means, self.confidence)
        row = {"name": self.name, "status": self.status, "max_ratio": self.limit, "floor_ns": self.floor_ns}
        row |= {"ratio": ratio_of(*self.means), "low_ratio": low, "high_ratio": high}
        for side, measure in zip(SIDE_NAMES, self.means, strict=True):
            row |= {f"{side}_ns": measure.mean, f"{side}_steps": measure.steps}
        return row | {"typical_ratio": ratio_of(*self._typical)}


def _word_doubt(losing: str, lost_ns: float, overlapping: str, overlap_ns: float) -> Phrase:
    if lost_ns >= overlap_ns:
        return phrase("judgement.lost_records", side=losing, ns=lost_ns)
    return phrase("judgement.overlap", side=overlapping, ns=overlap_ns)
