"""One side of a comparison as figures per step, and tables with a column for each side, such as `baseline_ns`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from msprof_cli.arrays import Ints
from msprof_cli.profile.model import KIND_TIMES, MODULE_FIGURES, WORK_FIGURES, Profile
from msprof_cli.profile.roofline import Roofline
from msprof_cli.profile.weights import MeanStep, StepWeights
from msprof_cli.schema import SIDE_NAMES, declared
from msprof_cli.trace.tree import OUTSIDE_ID

_DEVICE_FIGURES = ["self_ns", "total_ns", "calls", "kernels", "comm_ns", "peer_wait_ns"]
_IDLE_FIGURES = ["idle_ns", "host_bound_ns"]
MODULE_SUMS = [*_DEVICE_FIGURES, *_IDLE_FIGURES]
_WALL_FIGURES = [name for name in declared("modules", "timeline").names() if name.endswith("_ns") and name != "span_ns"]


@dataclass(frozen=True)
class Side:
    """Its tables are per step, under the candidate's ranks and the nodes of the joint tree."""

    name: str
    profile: Profile
    """Only the steps that make its figures."""
    captured: Profile
    """Also the others, such as a warm-up."""
    weights: StepWeights
    node_of: Ints
    """The node of each of its modules."""
    ranks: pd.Series
    """For each candidate rank, the rank of this side that stands for it."""
    roofline: Roofline | None

    def paired(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Each row once for each candidate rank that its rank stands for, with a `node` in place of a `module`."""
        rows = rows.reset_index() if "rank" in rows.index.names else rows
        if "module" in rows:
            rows = rows.assign(node=self.node_of[rows["module"]]).drop(columns="module")
        pairs = pd.DataFrame({"rank": self.ranks.index, "side_rank": self.ranks.to_numpy()})
        return pairs.merge(rows.rename(columns={"rank": "side_rank"}), on="side_rank").drop(columns="side_rank")

    def module_rows(self) -> pd.DataFrame:
        mixed = self.weights.mixed(self.profile.module_steps, MODULE_FIGURES)
        rows, keys = replace(self.profile, module_steps=mixed).modules(), ("module", "phase")
        device = self.weights.per_step(rows[rows["module"] != OUTSIDE_ID], _DEVICE_FIGURES, keys)
        idle = self.weights.per_step(self.profile.module_steps, _IDLE_FIGURES, keys)
        return self.paired(device.join(idle).fillna(0))

    def rank_rows(self) -> pd.DataFrame:
        device = self.weights.per_step(self.profile.module_steps, KIND_TIMES).sum(axis=1)
        wall = self.weights.per_step(self.profile.timeline, _WALL_FIGURES)
        return self.paired(wall.assign(ns=device, steps=self.weights.counts))

    def category_rows(self) -> pd.DataFrame:
        rows = self.weights.per_step(self.profile.category_steps, ["total_ns"], ("category",))
        return self.paired(rows.rename(columns={"total_ns": "ns"}))

    @cached_property
    def details(self) -> pd.DataFrame:
        """The heaviest row comes first."""
        rows, figures = self.profile.details, ["calls", "total_ns", "op_calls", *WORK_FIGURES]
        rows = self.weights.mixed(rows[rows["module"] != OUTSIDE_ID], figures).query("calls > 0")
        steps = rows["rank"].map(self.weights.counts)
        rows = self.paired(rows.assign(**{name: rows[name] / steps for name in figures}))
        return rows.sort_values("total_ns", ascending=False, kind="stable", ignore_index=True)

    @cached_property
    def mean_step(self) -> MeanStep:
        """The side as the rules on one profile see it, in its own ranks and modules."""
        return MeanStep(self.profile, self.weights, self.ranks.value_counts(normalize=True), self.roofline)

    def mean_over_ranks(self, rows: pd.DataFrame, keys: Sequence[str], figures: Sequence[str]) -> pd.DataFrame:
        """A rank that lacks a row counts as 0, unless all do."""
        sums = rows.groupby(list(keys), dropna=False, sort=False)[list(figures)].sum(min_count=1)
        return (sums / len(self.ranks)).reset_index()


def next_to(tables: Sequence[pd.DataFrame], keys: list[str]) -> pd.DataFrame:
    """Join the baseline's table and the candidate's, putting the side's name before each column that is no key."""
    left, right = (
        rows.rename(columns={column: f"{side}_{column}" for column in rows.columns if column not in keys})
        for side, rows in zip(SIDE_NAMES, tables, strict=True)
    )
    # pandas fails in an outer merge of two empty tables on Arrow strings.
    return left.merge(right, on=keys, how="outer" if len(left) or len(right) else "inner")


def of_both(*figures: str) -> list[str]:
    return [f"{side}_{figure}" for figure in figures for side in SIDE_NAMES]


def difference(rows: pd.DataFrame, figure: str) -> "pd.Series[float]":
    """A side that lacks the row counts as 0."""
    return rows[f"candidate_{figure}"].fillna(0) - rows[f"baseline_{figure}"].fillna(0)


def ratio(rows: pd.DataFrame, figure: str) -> "pd.Series[float]":
    return rows[f"candidate_{figure}"] / rows[f"baseline_{figure}"].replace(0, np.nan)


def with_difference(rows: pd.DataFrame, figure: str = "ns") -> pd.DataFrame:
    return rows.assign(diff_ns=difference(rows, figure))


def most_different_first(rows: pd.DataFrame) -> pd.DataFrame:
    """Rows that have a rank are ordered within it."""
    rows = rows.sort_values("diff_ns", key=abs, ascending=False, kind="stable", ignore_index=True)
    return rows.sort_values("rank", kind="stable", ignore_index=True) if "rank" in rows else rows
