"""Turning sums over a capture into figures per step."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from msprof_cli.profile.model import NO_STEP, Profile


@dataclass(frozen=True)
class Mix:
    """How two captures' kinds of step are to count, so that both count alike."""

    steps: "pd.Series[float]"
    """For each kind, how many steps it stands for."""
    without_lead: frozenset[str] = frozenset()
    """Kinds whose only step on some side is its first, which lacks the idle time before it."""


@dataclass(frozen=True)
class StepWeights:
    """What a step counts for, where a step is whatever unit the figures are to be given in."""

    counts: "pd.Series[int]"
    """For each rank: how many such units its chosen steps hold."""
    steps: pd.DataFrame
    """Each step's rank, number, kind, and the `factor` that gives its kind its share of the mix."""
    timed: pd.DataFrame
    """The rank, step and `weight` of the steps that count towards wall time."""

    @classmethod
    def own_steps(cls, profile: Profile, mix: Mix | None = None) -> "StepWeights":
        return cls.counted(profile, profile.timeline.groupby("rank").size(), mix)

    @classmethod
    def counted(cls, profile: Profile, counts: "pd.Series[int]", mix: Mix | None = None) -> "StepWeights":
        """With a `mix`, the kinds of step count in those proportions, rather than as often as they were captured."""
        steps = profile.timeline[["rank", "step", "kind", "has_lead"]]
        alike = [steps["rank"], steps["kind"]]
        of_kind = steps["step"].groupby(alike).transform("size")
        factor = pd.Series(1.0, steps.index)
        if mix is not None:
            factor = steps["kind"].map(mix.steps).astype(float).fillna(0) / of_kind
            factor = (factor / factor.groupby(steps["rank"]).transform("mean")).fillna(1)
        # A step with no work before it lacks its leading idle time, so it is left out where there are others like it.
        count = steps["rank"].map(counts)
        timed = steps["has_lead"] | ~steps["has_lead"].groupby(alike).transform("any") | (count == 1)
        is_first_used = steps["kind"].isin(mix.without_lead if mix else ()) & ~steps["has_lead"].groupby(
            alike
        ).transform("all")
        timed = timed.mask(is_first_used, ~steps["has_lead"])
        steps = steps.assign(factor=factor, weight=factor * of_kind / count / timed.groupby(alike).transform("sum"))
        return cls(counts, steps[["rank", "step", "kind", "factor"]], steps.loc[timed, ["rank", "step", "weight"]])

    def mixed(self, rows: pd.DataFrame, figures: list[str]) -> pd.DataFrame:
        """With each figure times the factor of its row's step, or kind of step."""
        if np.allclose(self.steps["factor"], 1, rtol=1e-12, atol=0):
            return rows
        keys = ["rank", "step" if "step" in rows else "step_kind"]
        factors = self.steps.rename(columns={"kind": "step_kind"}).groupby(keys)["factor"].first()
        factor = factors.reindex(pd.MultiIndex.from_frame(rows[keys]), fill_value=0).to_numpy()
        return rows.assign(**{name: rows[name] * factor for name in figures})

    def device(self, rows: pd.DataFrame, figures: list[str], keys: tuple[str, ...] = ()) -> pd.DataFrame:
        """Per step, by rank and `keys`. Work outside steps is left out. Rows that have no step are `mixed` already."""
        rows = self.mixed(rows[rows["step"] != NO_STEP], figures) if "step" in rows else rows
        sums = rows.groupby(["rank", *keys], dropna=False, sort=False)[figures].sum()
        return sums.div(self.counts.reindex(sums.index.get_level_values("rank")).to_numpy(), axis=0)

    def wall(self, rows: pd.DataFrame, figures: list[str], keys: tuple[str, ...] = ()) -> pd.DataFrame:
        """Like `device`, for the parts of wall time."""
        rows = rows.merge(self.timed, on=["rank", "step"])
        return rows[figures].mul(rows["weight"], axis=0).groupby([rows[key] for key in ("rank", *keys)]).sum()
