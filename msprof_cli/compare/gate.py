"""The gate: the checks that a comparison is held to."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf

import numpy as np
import pandas as pd

from msprof_cli.catalogue import Phrase, phrase
from msprof_cli.compare.comparison import Comparison
from msprof_cli.compare.judgement import ROUNDING, Judgement
from msprof_cli.compare.kinds import few_names, unpaired_shares
from msprof_cli.compare.noise import CONFIDENCE, Noise, noise_of, ratio_of
from msprof_cli.compare.samples import ANY_KIND, Sampler, Time
from msprof_cli.compare.settings import Budget, Metric
from msprof_cli.compare.sides import next_to, of_both
from msprof_cli.compare.sizes import name_batch
from msprof_cli.errors import InputError
from msprof_cli.findings import Check, CheckStatus
from msprof_cli.notices import Notice, notice
from msprof_cli.profile.coverage import mean_share
from msprof_cli.schema import declared
from msprof_cli.trace.modules import MARKS

# A budget may limit many modules, so noise excuses each for more than the whole step: an estimate 5% over its limit.
_LEEWAY_OF_A_PART = 1.05
# With fewer steps, the bounds are too wide to catch a few percent.
_ENOUGH_STEPS = 5
# Kinds of step that hold more of a side's time than this cannot go unjudged.
_MOST_UNPAIRED = 0.1


@dataclass(frozen=True)
class GateOptions:
    max_ratio: float | None
    metric: Metric | None
    per_rank: bool | None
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
        self.minor_checks: set[str] = set()
        """The names of the checks on one kind of step or one rank."""

        self._is_refused = comparison.has_summary
        if self._is_refused:
            self._add("same work", "error", phrase("gate.summary"))
            return
        self._check_ranks()
        self._check_shares()
        if options.max_ratio is not None:
            self._check_step(options.metric or "both", options.max_ratio, 0, per_rank=options.per_rank is not False)
        if options.budget:
            self._check_budget(options.budget)
        self._is_refused = bool(self._judgements and not comparison.speaks_of_speed)
        if self._is_refused:
            self._add("same work", "error", phrase("gate.other_work", difference=comparison.other_work))
        elif self._judgements:
            self._give_verdicts()

    def table(self) -> pd.DataFrame:
        rows = declared("calibrate", "gate").frame([judgement.row() for judgement in self._judgements])
        return (rows.assign(status="error") if self._is_refused else rows).replace(inf, np.nan)

    def notices(self) -> Iterator[Notice]:
        judgements = [judgement for judgement in self._judgements if judgement.name not in self.minor_checks]
        steps = min((measure.steps for judgement in judgements for measure in judgement.means), default=_ENOUGH_STEPS)
        if steps < _ENOUGH_STEPS and not self._is_refused:
            yield notice("few_steps" if steps > 1 else "one_step", count=steps, enough=_ENOUGH_STEPS)
        # Some of many kinds or ranks always leave room for an excess. One whose estimate is over is worth a word.
        judgements += [
            minor for minor in self._judgements if minor.leeway == inf and ratio_of(*minor.means) > minor.limit
        ]
        unsure = [judgement.name for judgement in judgements if judgement.is_unsure]
        if unsure and not self._is_refused:
            yield notice("noisy_steps", checks=unsure)
        if self._options.budget and self._options.budget.limits.memory:
            yield notice("memory_limit_unused")

    def _add(self, name: str, status: CheckStatus, message: Phrase) -> None:
        self.checks.append(Check(name, status, str(message)))

    def _give_verdicts(self) -> None:
        """A failure in like steps stands, whatever else could not be judged."""
        checks = [Check(judgement.name, judgement.status, str(judgement.message())) for judgement in self._judgements]
        checks += self._unpaired_kinds()
        has_failed = any(check.status == "fail" for check in checks)
        self.checks += [replace(check, gates=check.status != "error" or not has_failed) for check in checks]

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

    def _unpaired_kinds(self) -> Iterator[Check]:
        comparison = self._comparison
        if self._options.kinds_were_chosen or not comparison.paired_kinds:
            return
        for side, other in (comparison.sides, comparison.sides[::-1]):
            shares = unpaired_shares(side)
            if shares.sum() > _MOST_UNPAIRED:
                kinds = few_names(list(shares.index))
                figures = {"side": side.name, "other": other.name, "kinds": kinds, "share": shares.sum()}
                yield Check("kinds of step", "error", str(phrase("gate.unpaired_kinds", **figures)))
                return

    def _check_shares(self) -> None:
        least_matched, least_covered = self._options.min_matched, self._options.min_covered
        before, after = (mean_share(profile, "module_share") for profile in self._comparison.profiles)
        coverage = phrase("gate.coverage", before=before, after=after)
        if least_matched is not None:
            matched = self._comparison.matched_share or 0
            message = phrase("gate.matched", share=matched, least=least_matched, coverage=coverage)
            is_enough = matched >= least_matched - ROUNDING
            if not min(before, after):
                message = phrase("gate.no_modules", matched=message)
            elif not is_enough and self._comparison.baseline.profile.structure == MARKS:
                message = phrase("gate.other_marks", matched=message)
            self._add("matched share", "pass" if is_enough else "error", message)
        if least_covered is not None:
            message = phrase("gate.covered", least=least_covered, coverage=coverage)
            self._add("covered share", "pass" if min(before, after) >= least_covered - ROUNDING else "error", message)

    def _check_step(self, metric: Metric, limit: float, floor_ns: float, *, per_rank: bool) -> None:
        times: list[Time] = ["device", "wall"] if metric == "both" else [metric]
        minor: list[Judgement] = []
        for time in times:
            kinds = self._judged_kinds(time, is_only_limit=metric != "both")
            if not kinds:
                continue
            samples = self._before.step(time, kinds), self._after.step(time, kinds)
            step = Judgement(f"{time} time", *samples, limit, floor_ns, discounts_overlap=metric == "both")
            # Such a baseline's wall time is too short, so a pass against it stands, but a failure does not.
            if time == "wall" and step.status == "fail" and not self._judged_kinds(time, is_only_limit=False):
                self._add(step.name, "error", phrase("gate.lacks_wall_time"))
                continue
            self._judgements.append(step)
            minor += self._judge_kinds(step, time, kinds)
            minor += self._judge_sizes(step, time, kinds)
            if per_rank:
                minor += self._judge_ranks(step, time, kinds)
        # With many kinds and ranks, each check must be surer, or one of them would always fail by chance.
        confidence = 1 - (1 - CONFIDENCE) / max(len(minor), 1)
        self._judgements += [replace(judgement, confidence=confidence, leeway=inf) for judgement in minor]
        self.minor_checks.update(judgement.name for judgement in minor)

    def _judged_kinds(self, time: Time, *, is_only_limit: bool) -> list[str]:
        """Wall time is not held against a baseline's steps that lack part of theirs, unless nothing else is left."""
        comparison = self._comparison
        kinds, (too_short, _) = comparison.paired_kinds, comparison.kinds_short_of_wall
        if time == "device" or not too_short:
            return kinds or [ANY_KIND]
        whole = [kind for kind in kinds if kind not in too_short]
        return (whole or kinds or [ANY_KIND]) if is_only_limit else whole

    def _judge_kinds(self, step: Judgement, time: Time, kinds: list[str]) -> Iterator[Judgement]:
        for kind in kinds if len(kinds) > 1 else ():
            before, after = self._before.step(time, [kind]), self._after.step(time, [kind])
            if before.kinds and after.kinds:
                name = f"{step.name} of {kind} steps"
                yield replace(step, name=name, baseline=before, candidate=after, usual_noise=step.noise)

    def _judge_sizes(self, step: Judgement, time: Time, kinds: list[str]) -> Iterator[Judgement]:
        """A size that a side ran once shows no noise of its own, and counts only in its kind."""
        mix, timeline = self._comparison.baseline.weights.mix, self._comparison.baseline.profile.timeline
        if mix is None:
            return
        for kind in kinds:
            sizes = mix["size"][mix["kind"] == kind].unique().tolist()
            if len(sizes) < 2:
                continue
            in_tokens = bool(timeline["tokens"][timeline["kind"] == kind].any())
            before, after = self._before.sizes(time, kind), self._after.sizes(time, kind)
            for size in sizes:
                if size in before and size in after:
                    name = f"{step.name} of {name_batch(kind, size, in_tokens=in_tokens)} steps"
                    yield replace(step, name=name, baseline=before[size], candidate=after[size], usual_noise=step.noise)

    def _judge_ranks(self, step: Judgement, time: Time, kinds: list[str]) -> list[Judgement]:
        if len(self._comparison.ranks) < 2:
            return []
        before, after = self._before.ranks(time, kinds), self._after.ranks(time, kinds)
        judgements = [
            replace(step, name=f"{step.name} of rank {rank}", baseline=before[rank], candidate=after[rank])
            for rank in after
            if rank in before
        ]
        if step.noise:
            return judgements
        # With one step a side, only the spread of the ranks' ratios shows the noise, which both sides add to.
        spread = noise_of([np.array([ratio_of(*judgement.means) for judgement in judgements])])
        return [replace(judgement, usual_noise=Noise(spread.variance / 2, spread.freedom)) for judgement in judgements]

    def _check_budget(self, budget: Budget) -> None:
        if not budget.limits.on_time:
            raise InputError(budget.path, "it sets no limit on time", "Its [memory] is for `msprof-cli memory`.")
        for limit in budget.limits.step:
            stated = (self._options.per_rank, limit.per_rank, budget.limits.per_rank)
            per_rank = next((choice for choice in stated if choice is not None), True)
            metric = limit.metric or self._options.metric or "both"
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
                    self._judgements.append(
                        Judgement(name, *samples, limit.max_ratio, floor_ns, leeway=_LEEWAY_OF_A_PART)
                    )

    def _check_categories(self, budget: Budget) -> None:
        known = self._comparison.categories["category"].unique().tolist()
        for limit in budget.limits.category:
            names = list(filter(limit.matches_category, known))
            if not names:
                remedy = f"These profiles have: {', '.join(sorted(known))}."
                raise InputError(budget.path, f"the pattern {limit.pattern!r} matches no category", remedy)
            for name in names:
                samples = self._before.category(name), self._after.category(name)
                limits = limit.max_ratio, budget.floor_ns(limit)
                self._judgements.append(Judgement(f"category {name}", *samples, *limits, leeway=_LEEWAY_OF_A_PART))
