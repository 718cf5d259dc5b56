"""The gate: the checks that a comparison is held to. Each passes or fails only on evidence, or else is an error."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.catalogue import Phrase, phrase
from msprof_cli.compare import noise
from msprof_cli.compare.alignment import WHOLE_CAPTURE
from msprof_cli.compare.comparison import Comparison
from msprof_cli.compare.kinds import shared_mix, uncompared_kinds
from msprof_cli.compare.noise import CONFIDENCE, Measure, Sampler, StepSample, ratio_bounds, ratio_of
from msprof_cli.compare.settings import Budget, Metric
from msprof_cli.compare.sides import next_to, of_both
from msprof_cli.errors import InputError
from msprof_cli.findings import Check, CheckStatus
from msprof_cli.notices import Notice, notice
from msprof_cli.profile.coverage import mean_share
from msprof_cli.schema import SIDE_NAMES, declared

# A figure that equals its limit must not fail through the rounding of floats.
_ROUNDING = 1e-9
# Noise may excuse a mean over the limit, but not one that is over it by this factor.
_MOST_UNRESOLVED = 1.05
# The bound on lost time rests on the kernels that remain, so it fails where more than this share is lost.
_MOST_LOST = 0.5
# The ratio in like steps is told if it is this far from the ratio of the means, enough to show in the second decimal.
_NOTABLE_RATIO_GAP = 0.005
# With fewer steps, the bounds are too wide to catch a few percent.
_ENOUGH_STEPS = 5
# Judging a rank takes a pass over its steps, so a mere warning looks at no more than these.
_MOST_RANKS_TRIED = 32


@dataclass(frozen=True)
class Judgement:
    """The verdict on one limit."""

    name: str
    baseline: StepSample
    candidate: StepSample
    limit: float
    floor_ns: float
    confidence: float = CONFIDENCE

    @cached_property
    def means(self) -> tuple[Measure, Measure]:
        return noise.weighted_measure(self.baseline.kinds), noise.weighted_measure(self.candidate.kinds)

    @cached_property
    def _typical(self) -> tuple[Measure, Measure]:
        before, after = noise.drop_odd_steps(self.baseline.kinds, self.candidate.kinds)
        return noise.weighted_measure(before), noise.weighted_measure(after)

    def _is_within_floor(self, before: Measure, after: Measure) -> bool:
        return self.floor_ns > 0 and after.mean - before.mean <= self.floor_ns

    def _exceeds(self, before: Measure, after: Measure, margin: float = 1) -> bool:
        return ratio_of(before, after) > self.limit * margin + _ROUNDING and not self._is_within_floor(before, after)

    def _surely_exceeds(self, before: Measure, after: Measure) -> bool:
        return self._exceeds(before, after) and ratio_bounds(before, after, self.confidence)[0] > self.limit + _ROUNDING

    def _fails(self, baseline_change: float = 0, candidate_change: float = 0) -> bool:
        means = self.means[0].moved(baseline_change), self.means[1].moved(candidate_change)
        typical = self._typical[0].moved(baseline_change), self._typical[1].moved(candidate_change)
        # Long steps on both sides may be real work, such as a prefill, that outweighs the usual ones.
        both_have_odd_steps = all(part.steps < whole.steps for part, whole in zip(typical, means, strict=True))
        is_outweighed = both_have_odd_steps and not self._exceeds(*means)
        return self._surely_exceeds(*means) or (self._surely_exceeds(*typical) and not is_outweighed)

    @cached_property
    def doubt(self) -> Phrase | None:
        """Why there is no verdict, if there is none."""
        baseline, candidate = self.baseline, self.candidate
        before, after = self.means
        if self._fails():
            if self._fails(baseline.lost_ns, -candidate.overlap_ns):
                return None
            return _word_doubt("baseline", baseline.lost_ns, "candidate", candidate.overlap_ns)
        if self._exceeds(before, after, _MOST_UNRESOLVED) or self._exceeds(*self._typical, _MOST_UNRESOLVED):
            return phrase("judgement.noisy")
        worst = before.moved(-baseline.overlap_ns), after.moved(candidate.lost_ns)
        is_unbounded = candidate.lost_ns > _MOST_LOST * after.mean > 0
        if is_unbounded or (worst != self.means and self._exceeds(*worst)):
            return _word_doubt("candidate", candidate.lost_ns, "baseline", baseline.overlap_ns)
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
        if self.status != "pass" or self._is_within_floor(*self.means):
            return False
        return ratio_bounds(*self.means)[1] > self.limit + _ROUNDING

    def message(self) -> Phrase:
        before, after = self.means
        ratio, typical_ratio = ratio_of(before, after), ratio_of(*self._typical)
        low, high = ratio_bounds(before, after, self.confidence)
        is_single = before.steps == after.steps == 1
        grounds = [phrase("judgement.one_step") if is_single else phrase("judgement.bounds", low=low, high=high)]
        has_odd_steps = self._typical[0].steps + self._typical[1].steps < before.steps + after.steps
        if has_odd_steps or abs(typical_ratio - ratio) > _NOTABLE_RATIO_GAP:
            grounds.append(phrase("judgement.like_steps", ratio=typical_ratio))
        change = phrase("judgement.ratio", ratio=ratio, grounds=grounds) if ratio < inf else phrase("judgement.new")
        times = [phrase("judgement.times", before=before.mean, after=after.mean)]
        if ratio > self.limit and self.floor_ns > 0 and not self._exceeds(before, after):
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


@dataclass(frozen=True)
class GateOptions:
    max_ratio: float | None
    metric: Metric | None
    per_rank: bool
    min_covered: float | None
    min_matched: float | None
    budget: Budget | None
    ranks_were_chosen: bool
    kinds_were_chosen: bool

    @property
    def has_limits(self) -> bool:
        return any(option is not None for option in (self.max_ratio, self.budget, self.min_matched, self.min_covered))

    def notices(self) -> Iterator[Notice]:
        flags = [flag for flag, value in (("--metric", self.metric), ("--per-rank", self.per_rank)) if value]
        limits_step = self.max_ratio or (self.budget and self.budget.limits.step)
        if flags and not limits_step:
            yield notice("nothing_limited", flags=flags)


class Gate:
    def __init__(self, comparison: Comparison, options: GateOptions) -> None:
        self.checks: list[Check] = []
        self._comparison, self._options = comparison, options
        self._before, self._after = (Sampler(comparison, side) for side in comparison.sides)
        self._judgements: list[Judgement] = []
        # These two would have failed, had the options asked for them.
        self._slow_ranks: set[int] = set()
        self._slow_wall_ratio: float | None = None

        self._check_ranks()
        self._check_shares()
        if options.max_ratio is not None:
            self._check_step(options.metric or "device", options.max_ratio, 0, per_rank=options.per_rank)
        if options.budget:
            self._check_budget(options.budget)
        if self._judgements:
            self._check_basis()
            self._check_kinds()

    def table(self) -> pd.DataFrame:
        rows = [judgement.row() for judgement in self._judgements]
        return declared("calibrate", "gate").frame(rows).replace(inf, np.nan)

    def notices(self) -> Iterator[Notice]:
        judgements, budget = self._judgements, self._options.budget
        steps = min((measure.steps for judgement in judgements for measure in judgement.means), default=_ENOUGH_STEPS)
        if steps < _ENOUGH_STEPS:
            yield notice("few_steps" if steps > 1 else "one_step", count=steps, enough=_ENOUGH_STEPS)
        unsure = [judgement.name for judgement in judgements if judgement.is_unsure]
        if unsure:
            yield notice("noisy_steps", checks=unsure)
        if self._slow_wall_ratio and not any(judgement.name == "wall time" for judgement in judgements):
            yield notice("wall_over_limit", ratio=self._slow_wall_ratio)
        if budget and budget.limits.memory:
            yield notice("memory_limit_unused")
        if self._slow_ranks:
            yield notice("ranks_over_limit", ranks=sorted(self._slow_ranks))

    def _add(self, name: str, status: CheckStatus, message: Phrase) -> None:
        self.checks.append(Check(name, status, str(message)))

    def _add_judgement(self, judgement: Judgement) -> None:
        self._judgements.append(judgement)
        self._add(judgement.name, judgement.status, judgement.message())

    def _check_ranks(self) -> None:
        before, after = self._comparison.profiles
        lost = {*after.missing_ranks} - {*before.missing_ranks}
        if not self._options.ranks_were_chosen:
            lost |= {*before.ranks["rank"]} - {*after.ranks["rank"]}
        if lost:
            self._add("ranks", "error", phrase("gate.lost_ranks", ranks=lost))
        sides = self._comparison.sides
        devices = next_to([side.paired(side.profile.ranks[["rank", "devices"]]) for side in sides], ["rank"])
        fewer = devices["rank"][devices["candidate_devices"].map(len) < devices["baseline_devices"].map(len)]
        if len(fewer):
            self._add("devices", "error", phrase("gate.fewer_devices", ranks=fewer))

    def _check_basis(self) -> None:
        """Totals of whole captures prove nothing where those plainly hold different amounts of work."""
        comparison = self._comparison
        before, after = (profile.timeline.groupby("rank").size().max() for profile in comparison.profiles)
        if comparison.basis == WHOLE_CAPTURE and (before != after or comparison.places_called_less):
            self._add("basis", "error", phrase("gate.other_work"))

    def _check_kinds(self) -> None:
        """A failure in like steps stands. A pass does not, if some of the candidate's steps had no like."""
        if self._options.kinds_were_chosen or not self._comparison.is_by_step:
            return
        profiles = self._comparison.profiles
        kinds = uncompared_kinds(profiles)
        has_failed = any(judgement.status == "fail" for judgement in self._judgements) and shared_mix(profiles)
        if kinds and not has_failed:
            self._add("kinds of step", "error", phrase("gate.uncompared_kinds", kinds=kinds))

    def _check_shares(self) -> None:
        least_matched, least_covered = self._options.min_matched, self._options.min_covered
        before, after = (mean_share(profile, "module_share") for profile in self._comparison.profiles)
        coverage = phrase("gate.coverage", before=before, after=after)
        if least_matched is not None:
            matched = self._comparison.matched_share or 0
            message = phrase("gate.matched", share=matched, least=least_matched, coverage=coverage)
            if not min(before, after):
                message = phrase("gate.no_modules", matched=message)
            self._add("matched share", "pass" if matched >= least_matched - _ROUNDING else "error", message)
        if least_covered is not None:
            message = phrase("gate.covered", least=least_covered, coverage=coverage)
            self._add("covered share", "pass" if min(before, after) >= least_covered - _ROUNDING else "error", message)

    def _check_step(self, metric: Metric, limit: float, floor_ns: float, *, per_rank: bool) -> None:
        ranks = self._comparison.ranks["rank"].tolist()

        def judge(metric: Metric, rank: int | None = None) -> Judgement:
            samples = self._before.step(metric, rank), self._after.step(metric, rank)
            if rank is None:
                return Judgement(f"{metric} time", *samples, limit, floor_ns)
            # With many ranks, each check must be surer, or one of them would always fail by chance.
            confidence = 1 - (1 - CONFIDENCE) / len(ranks)
            return Judgement(f"{metric} time of rank {rank}", *samples, limit, floor_ns, confidence)

        step = judge(metric)
        # Such a baseline's wall time is too short, so a pass against it stands, but a failure does not.
        lacks_wall_time = self._comparison.baseline.profile.lacks_wall_time
        if metric == "wall" and lacks_wall_time and step.status == "fail":
            self._add(step.name, "error", phrase("gate.lacks_wall_time"))
            return
        self._add_judgement(step)
        if metric == "device" and step.status == "pass" and not lacks_wall_time:
            wall = judge("wall")
            if wall.status == "fail":
                self._slow_wall_ratio = ratio_of(*wall.means)
        if len(ranks) > 1 and per_rank:
            for rank in ranks:
                self._add_judgement(judge(metric, rank))
        elif len(ranks) > 1 and step.status == "pass":
            suspects = self._ranks_over(metric, limit)
            self._slow_ranks.update(rank for rank in suspects if judge(metric, rank).status == "fail")

    def _ranks_over(self, metric: Metric, limit: float) -> list[int]:
        ranks, figure = self._comparison.ranks.set_index("rank"), "ns" if metric == "device" else "wall_ns"
        before, after = (ranks[f"{side}_{figure}"] - ranks[f"{side}_peer_wait_ns"] for side in SIDE_NAMES)
        ratios = after / before
        return list(ratios[ratios > limit].nlargest(_MOST_RANKS_TRIED).index)

    def _check_budget(self, budget: Budget) -> None:
        if not budget.limits.on_time:
            raise InputError(budget.path, "it sets no limit on time", "Its [memory] is for `msprof-cli memory`.")
        for limit in budget.limits.step:
            metric = limit.metric or self._options.metric or "device"
            per_rank = self._options.per_rank or budget.limits.per_rank or limit.per_rank
            self._check_step(metric, limit.max_ratio, budget.floor_ns(limit), per_rank=per_rank)
        self._check_modules(budget)
        self._check_categories(budget)

    def _check_modules(self, budget: Budget) -> None:
        means = self._comparison.mean_modules.groupby("node")[of_both("total_ns")].sum(min_count=1)
        paths = self._comparison.nodes.loc[means.index, of_both("path")].fillna("")
        for limit in budget.limits.module:
            nodes = [node for node, *pair in paths.itertuples() if any(map(limit.matches_path, filter(None, pair)))]
            if not nodes:
                remedy = "A pattern is matched against the end of each path; `msprof-cli modules` lists them."
                raise InputError(budget.path, f"the pattern {limit.pattern!r} matches no module", remedy)
            for node in nodes:
                name, floor_ns = f"module {self._comparison.labels[node]}", budget.floor_ns(limit)
                before, after = means.loc[node].to_numpy()
                if np.isnan(after) and before > floor_ns:
                    self._add(name, "error", phrase("gate.unmatched", name=name))
                else:
                    samples = self._before.module(node), self._after.module(node)
                    self._add_judgement(Judgement(name, *samples, limit.max_ratio, floor_ns))

    def _check_categories(self, budget: Budget) -> None:
        known = self._comparison.categories["category"].unique().tolist()
        for limit in budget.limits.category:
            names = list(filter(limit.matches_category, known))
            if not names:
                remedy = f"These profiles have: {', '.join(sorted(known))}."
                raise InputError(budget.path, f"the pattern {limit.pattern!r} matches no category", remedy)
            for name in names:
                samples = self._before.category(name), self._after.category(name)
                self._add_judgement(Judgement(f"category {name}", *samples, limit.max_ratio, budget.floor_ns(limit)))
