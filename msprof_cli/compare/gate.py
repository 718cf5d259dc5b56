"""The gate: which checks a comparison is held to. `verdict` judges each."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import translate
from math import inf

import numpy as np
import pandas as pd

from msprof_cli.compare.budget import Budget, Metric
from msprof_cli.compare.comparison import WHOLE_CAPTURE
from msprof_cli.compare.figures import Figures
from msprof_cli.compare.kinds import shared_mix, uncompared_kinds
from msprof_cli.compare.noise import CONFIDENCE
from msprof_cli.compare.samples import StepSamples
from msprof_cli.compare.sides import next_to, of_both
from msprof_cli.compare.verdict import ROUNDING, Judgement
from msprof_cli.errors import InputError
from msprof_cli.findings import Check
from msprof_cli.notices import Notice, notice
from msprof_cli.profile.coverage import mean_share
from msprof_cli.schema import SIDE_NAMES, declared
from msprof_cli.words import percent, spans

_FEW_STEPS = 5
_MOST_RANKS_TRIED = 32


@dataclass(frozen=True)
class GateOptions:
    max_ratio: float | None
    metric: Metric
    budget: Budget | None
    min_matched: float | None
    min_covered: float | None
    per_rank: bool
    ranks_were_chosen: bool
    kinds_were_chosen: bool

    def __bool__(self) -> bool:
        return any(option is not None for option in (self.max_ratio, self.budget, self.min_matched, self.min_covered))


class Gate:
    def __init__(self, figures: Figures, options: GateOptions) -> None:
        self.figures = figures
        self.checks: list[Check] = []
        self._judged: list[Judgement] = []
        self._slow_ranks: set[int] = set()
        self._slow_wall: float | None = None
        self._before, self._after = (StepSamples(figures.comparison, side) for side in figures.comparison.sides)

        self._check_ranks(options.ranks_were_chosen)
        self._check_shares(options.min_matched, options.min_covered)
        if options.max_ratio is not None:
            self._check_step(options.metric, options.max_ratio, 0, per_rank=options.per_rank)
        self._limits_memory = bool(options.budget and options.budget.limits.memory)
        if budget := options.budget:
            if not budget.limits.on_time:
                raise InputError(budget.path, "it sets no limit on time", "Its [memory] is for `msprof-cli memory`.")
            for limit in budget.limits.step:
                per_rank = options.per_rank or budget.limits.per_rank or limit.per_rank
                metric = limit.metric or options.metric
                self._check_step(metric, limit.max_ratio, budget.floor_ns(limit), per_rank=per_rank)
            self._check_modules(budget)
            self._check_categories(budget)
        self._check_basis()
        if not options.kinds_were_chosen:
            self._check_kinds()

    def table(self) -> pd.DataFrame:
        return declared("calibrate", "gate").frame(one.row() for one in self._judged).replace(inf, np.nan)

    def notices(self) -> Iterator[Notice]:
        steps = min((one.row()[name] for one in self._judged for name in of_both("steps")), default=_FEW_STEPS)
        if steps < _FEW_STEPS:
            yield notice("one_step" if steps < 2 else "few_steps", count=steps, enough=_FEW_STEPS)
        if unsure := [one.name for one in self._judged if one.is_unsure]:
            yield notice("noisy_steps", checks=unsure)
        is_limited = any(one.name == "wall time" for one in self._judged)
        if self._slow_wall and not is_limited:
            yield notice("wall_over_limit", ratio=self._slow_wall)
        if self._limits_memory:
            yield notice("memory_limit_unused")
        if self._slow_ranks:
            yield notice("ranks_over_limit", ranks=sorted(self._slow_ranks))

    def _add(self, judgement: Judgement) -> None:
        self._judged.append(judgement)
        self.checks.append(Check(judgement.name, judgement.status, judgement.message()))

    def _check_ranks(self, were_chosen: bool) -> None:
        before, after = (side.profile for side in self.figures.comparison.sides)
        lost = {*after.missing_ranks} - {*before.missing_ranks}
        if not were_chosen:
            lost |= {*before.ranks["rank"]} - {*after.ranks["rank"]}
        sides = self.figures.comparison.sides
        devices = next_to([side.paired(side.profile.ranks[["rank", "devices"]]) for side in sides], ["rank"])
        fewer = devices["rank"][devices["candidate_devices"].map(len) < devices["baseline_devices"].map(len)]
        if lost:
            message = f"The candidate lacks rank {spans(lost)}. Capture it again, or choose ranks with --ranks."
            self.checks.append(Check("ranks", "error", message))
        if len(fewer):
            message = f"Rank {spans(fewer)} of the candidate has work on fewer devices than the baseline's."
            self.checks.append(Check("devices", "error", message))

    def _check_basis(self) -> None:
        """Totals of whole captures prove nothing where those plainly hold different amounts of work."""
        comparison = self.figures.comparison
        before, after = (profile.timeline.groupby("rank").size().max() for profile in comparison.profiles)
        if self._judged and comparison.basis == WHOLE_CAPTURE and (before != after or self.figures.less_work.places):
            message = "Only whole captures can be compared, and they hold different work. Mark the steps on both sides."
            self.checks.append(Check("basis", "error", message))

    def _check_kinds(self) -> None:
        """A failure in like steps stands. A pass does not, if some of the candidate's steps had no like."""
        comparison = self.figures.comparison
        kinds = uncompared_kinds(comparison.profiles) if comparison.is_by_step and self._judged else []
        has_failed = any(one.status == "fail" for one in self._judged) and shared_mix(comparison.profiles)
        if kinds and not has_failed:
            message = f"The baseline has no {' or '.join(kinds)} steps. Choose a kind that both have with --kind."
            self.checks.append(Check("kinds of step", "error", message))

    def _check_shares(self, least_matched: float | None, least_covered: float | None) -> None:
        matched = self.figures.matched_share or 0
        shares = [mean_share(profile, "module_share") for profile in self.figures.comparison.profiles]
        covered = f"{percent(shares[0])} of the baseline's device time and {percent(shares[1])} of the candidate's"
        if least_matched is not None:
            message = f"{percent(matched)} of the time inside modules is matched; --min-matched is "
            message += f"{percent(least_matched)}. Modules hold {covered}."
            message += "" if min(shares) else " Leave that option out for a capture with no modules."
            self.checks.append(
                Check("matched share", "pass" if matched >= least_matched - ROUNDING else "error", message)
            )
        if least_covered is not None:
            message = f"Modules hold {covered}; --min-covered is {percent(least_covered)}."
            is_enough = min(shares) >= least_covered - ROUNDING
            self.checks.append(Check("covered share", "pass" if is_enough else "error", message))

    def _check_step(self, metric: Metric, limit: float, floor: float, *, per_rank: bool) -> None:
        self._add(Judgement(f"{metric} time", self._before.step(metric), self._after.step(metric), limit, floor))
        if metric == "device" and self.checks[-1].status == "pass":
            wall = Judgement("wall time", self._before.step("wall"), self._after.step("wall"), limit, floor)
            self._slow_wall = wall.row()["ratio"] if wall.status == "fail" else self._slow_wall
        ranks = self.figures.ranks.set_index("rank")
        if len(ranks) < 2 or not (per_rank or self.checks[-1].status == "pass"):
            return
        # With many ranks, each check must be surer, or one of them would always fail by chance.
        confidence = 1 - (1 - CONFIDENCE) / len(ranks)
        for rank in ranks.index if per_rank else self._slowest(metric, limit):
            before, after = self._before.step(metric, rank), self._after.step(metric, rank)
            own = Judgement(f"{metric} time of rank {rank}", before, after, limit, floor, confidence)
            if per_rank:
                self._add(own)
            elif own.status == "fail":
                self._slow_ranks.add(rank)

    def _slowest(self, metric: Metric, limit: float) -> list[int]:
        ranks, figure = self.figures.ranks.set_index("rank"), "ns" if metric == "device" else "wall_ns"
        before, after = (ranks[f"{side}_{figure}"] - ranks[f"{side}_peer_wait_ns"] for side in SIDE_NAMES)
        ratios = after / before
        return list(ratios[ratios > limit].nlargest(_MOST_RANKS_TRIED).index)

    def _check_modules(self, budget: Budget) -> None:
        means = self.figures.mean_modules.groupby("node")[of_both("total_ns")].sum(min_count=1)
        paths = self.figures.comparison.nodes.loc[means.index, of_both("path")].fillna("")
        for limit in budget.limits.module:
            nodes = [node for node, *own in paths.itertuples() if any(map(limit.matches_path, filter(None, own)))]
            if not nodes:
                remedy = "A pattern is matched against the end of each path; `msprof-cli modules` lists them."
                raise InputError(budget.path, f"the pattern {limit.pattern!r} matches no module", remedy)
            for node in nodes:
                name, floor = f"module {self.figures.labels[node]}", budget.floor_ns(limit)
                before, after = means.loc[node].to_numpy()
                if np.isnan(after) and before > floor:
                    message = f"The candidate has no match for {name}. Give it one with --map, or change the budget."
                    self.checks.append(Check(name, "error", message))
                else:
                    self._add(
                        Judgement(name, self._before.module(node), self._after.module(node), limit.max_ratio, floor)
                    )

    def _check_categories(self, budget: Budget) -> None:
        known = self.figures.categories["category"].unique().tolist()
        for limit in budget.limits.category:
            names = list(filter(re.compile(translate(limit.pattern.strip()), re.IGNORECASE).match, known))
            if not names:
                remedy = f"These profiles have: {', '.join(sorted(known))}."
                raise InputError(budget.path, f"the pattern {limit.pattern!r} matches no category", remedy)
            for name in names:
                before, after = self._before.category(name), self._after.category(name)
                self._add(Judgement(f"category {name}", before, after, limit.max_ratio, budget.floor_ns(limit)))
