"""The gate. A limit fails only if the noise between steps cannot explain the excess; what is lost never passes."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import translate
from math import inf
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.errors import InputError
from msprof_cli.notices import Notice, notice
from msprof_cli.report.formatting import duration, percent
from msprof_cli.report.model import Check
from msprof_cli.schema import SIDE_NAMES, declared
from msprof_cli.summary.model import KIND_TIMES
from msprof_cli.trace.tree import OUTSIDE_ID, rolled_up
from msprof_cli.words import spans

from .budget import Budget, Metric
from .comparison import WHOLE_CAPTURE, Side
from .figures import Figures
from .noise import Measure, measure, ratio_bounds
from .outline import Floats
from .sides import next_to, of_both

_FEW_STEPS = 5
_ROUNDING = 1e-9


@dataclass(frozen=True)
class GateOptions:
    max_ratio: float | None
    metric: Metric
    budget: Budget | None
    min_matched: float | None
    ranks_were_chosen: bool

    def __bool__(self) -> bool:
        return any(option is not None for option in (self.max_ratio, self.budget, self.min_matched))


@dataclass
class Gate:
    figures: Figures
    checks: list[Check] = field(default_factory=list)
    rows: list[dict[str, Any]] = field(default_factory=list)
    unsure: list[str] = field(default_factory=list)

    def run(self, options: GateOptions) -> "Gate":
        self._check_ranks(options.ranks_were_chosen)
        if options.min_matched is not None:
            self._check_matched(options.min_matched)
        if options.max_ratio is not None:
            self._check_step(options.metric, options.max_ratio, 0)
        if budget := options.budget:
            for limit in budget.limits.step:
                self._check_step(limit.metric or options.metric, limit.max_ratio, budget.floor_ns(limit))
            self._check_modules(budget)
            self._check_categories(budget)
        return self

    def table(self) -> pd.DataFrame:
        return declared("calibrate", "gate").frame(self.rows).replace(inf, np.nan)

    def notices(self) -> Iterator[Notice]:
        steps = min((row[name] for row in self.rows for name in of_both("steps")), default=_FEW_STEPS)
        if steps < _FEW_STEPS:
            yield notice("one_step" if steps < 2 else "few_steps", count=steps, enough=_FEW_STEPS)
        if self.unsure:
            yield notice("noisy_steps", checks=self.unsure)

    def _check_ranks(self, were_chosen: bool) -> None:
        before, after = (side.summary for side in self.figures.comparison.sides)
        lost = {*after.missing_ranks} - {*before.missing_ranks}
        if not were_chosen:
            lost |= {*before.ranks["rank"]} - {*after.ranks["rank"]}
        sides = self.figures.comparison.sides
        devices = next_to([side.paired(side.summary.ranks[["rank", "devices"]]) for side in sides], ["rank"])
        fewer = devices["rank"][devices["candidate_devices"].map(len) < devices["baseline_devices"].map(len)]
        if lost:
            message = f"The candidate lacks rank {spans(lost)}. Capture it again, or choose ranks with --ranks."
            self.checks.append(Check("ranks", "error", message))
        if len(fewer):
            message = f"Rank {spans(fewer)} of the candidate has work on fewer devices than the baseline's."
            self.checks.append(Check("devices", "error", message))

    def _check_matched(self, least: float) -> None:
        share = self.figures.matched_share or 0
        enough = share >= least - _ROUNDING
        message = f"{percent(share)} of the time inside modules is matched; --min-matched is {percent(least)}."
        self.checks.append(Check("matched share", "pass" if enough else "error", message))

    def _check_step(self, metric: Metric, limit: float, floor: float) -> None:
        measures = []
        for side in self.figures.comparison.sides:
            rows = side.summary.module_steps if metric == "device" else side.summary.timeline
            values = rows[KIND_TIMES].sum(axis=1) if metric == "device" else rows["wall_ns"]
            by_step = self._by_step(side, rows, values, np.zeros(len(rows), np.int64), 1, timed=metric == "wall")
            figure = "wall_ns" if metric == "wall" else "ns"
            measures.append(measure(self.figures.mean[f"{side.name}_{figure}"], by_step[0]))
        self._judge(f"{metric} time", measures, limit, floor)

    def _check_modules(self, budget: Budget) -> None:
        comparison = self.figures.comparison
        means = self.figures.mean_modules.groupby("node")[of_both("total_ns")].sum(min_count=1)
        paths = comparison.nodes.loc[means.index, of_both("path")].fillna("")
        by_step = [self._module_totals(side) for side in comparison.sides] if budget.limits.module else []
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
                    continue
                own = zip(np.nan_to_num([before, after]).tolist(), by_step, strict=True)
                self._judge(name, [measure(mean, steps[node]) for mean, steps in own], limit.max_ratio, floor)

    def _module_totals(self, side: Side) -> Floats:
        """By node and step, with descendants."""
        rows, tree = side.summary.module_steps, side.summary.tree
        rows = rows[rows["module"] != OUTSIDE_ID]
        totals = self._by_step(side, rows, rows[KIND_TIMES].sum(axis=1), rows["module"].to_numpy(), len(tree))
        by_node = np.zeros((len(self.figures.comparison.nodes), totals.shape[1]))
        by_node[side.node_of] = rolled_up(tree.parents, totals)
        return by_node

    def _check_categories(self, budget: Budget) -> None:
        comparison = self.figures.comparison
        means = comparison.mean(self.figures.categories, ["category"], of_both("ns")).set_index("category")
        for limit in budget.limits.category:
            names = list(filter(re.compile(translate(limit.pattern.strip()), re.IGNORECASE).match, means.index))
            if not names:
                remedy = f"These profiles have: {', '.join(sorted(means.index))}."
                raise InputError(budget.path, f"the pattern {limit.pattern!r} matches no category", remedy)
            for name in names:
                measures = []
                for side, mean in zip(comparison.sides, means.loc[name].to_numpy().tolist(), strict=True):
                    rows = side.summary.category_steps
                    chosen = (rows["category"] == name).to_numpy(np.int64)
                    measures.append(measure(mean, self._by_step(side, rows, rows["total_ns"], chosen, 2)[1]))
                self._judge(f"category {name}", measures, limit.max_ratio, budget.floor_ns(limit))

    def _by_step(
        self, side: Side, rows: pd.DataFrame, values: "pd.Series[Any]", item: Any, items: int, *, timed: bool = False
    ) -> Floats:
        """For each item, a value for each step. Ranks run in lockstep, so they are averaged, not counted as samples."""
        steps = side.weights.steps[side.weights.steps["rank"].isin(side.ranks) & (side.weights.steps["factor"] > 0)]
        steps = steps.merge(side.weights.timed[["rank", "step"]]) if timed else steps
        own_steps = side.summary.timeline.groupby("rank").size()
        scale = steps["factor"] * steps["rank"].map(own_steps / side.weights.counts)
        steps = steps.assign(
            turn=steps.groupby(["kind", steps.groupby(["rank", "kind"]).cumcount()]).ngroup(), scale=scale
        )
        cells = rows[["rank", "step"]].assign(value=values, item=item).merge(steps)
        ranks = np.bincount(steps["turn"])
        sums = np.zeros((items, len(ranks)))
        places = cells["item"].to_numpy(), cells["turn"].to_numpy()
        np.add.at(sums, places, (cells["value"] * cells["scale"]).to_numpy())
        by_step = pd.DataFrame((sums / ranks).T)
        # The difference between kinds of step is not noise.
        spread = by_step - by_step.groupby(steps.groupby("turn")["kind"].first()).transform("mean")
        return spread.to_numpy().T[:, : 1 if self.figures.comparison.basis == WHOLE_CAPTURE else None]

    def _judge(self, name: str, measures: Sequence[Measure], limit: float, floor: float) -> None:
        before, after = measures
        ratio = after.mean / before.mean if before.mean else inf if after.mean else 1.0
        low, high = ratio_bounds(before, after) if before.mean else (ratio, ratio)
        is_small = floor > 0 and after.mean - before.mean <= floor
        failed = low > limit + _ROUNDING and not is_small
        if not failed and not is_small and high > limit + _ROUNDING:
            self.unsure.append(name)
        interval = (
            "one step a side, so the figure itself"
            if before.steps == after.steps == 1
            else f"95% bounds {low:.3f} and {high:.3f}"
        )
        change = f"is {ratio:.3f}x the baseline's ({interval})" if ratio < inf else "is new"
        allowed = f"; within the floor of {duration(floor)}" if is_small and ratio > limit else ""
        message = f"{name} {change}, limit {limit:g}x: {duration(before.mean)} to {duration(after.mean)}{allowed}."
        self.checks.append(Check(name, "fail" if failed else "pass", message))
        row = {"name": name, "status": self.checks[-1].status, "max_ratio": limit, "floor_ns": floor}
        row |= {"ratio": ratio, "low_ratio": low, "high_ratio": high}
        for side, own in zip(SIDE_NAMES, measures, strict=True):
            row |= {f"{side}_ns": own.mean, f"{side}_steps": own.steps}
        self.rows.append(row)
