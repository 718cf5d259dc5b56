"""Turning sums over a capture into figures per step, and a profile into its mean step."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from msprof_cli.profile.coverage import mean_share
from msprof_cli.profile.model import NO_STEP, TIMELINE_PARTS, WORK_FIGURES, Profile
from msprof_cli.profile.roofline import Roofline
from msprof_cli.profile.steady import held_at_start, steady_part
from msprof_cli.trace.tree import OUTSIDE_ID

_WALL_FIGURES = ["wall_ns", *TIMELINE_PARTS, "host_bound_ns", "comm_ns", "peer_wait_ns", "stage_wait_ns"]
# Once graph replays hold most of the device time, advice on graph mode comes too late.
_MOSTLY_REPLAYED = 0.5
# A rank whose time is within this factor of the worst rank's suffers from the same thing.
_NEAR_WORST_FACTOR = 3


@dataclass(frozen=True)
class StepWeights:
    """What a step counts for, where a step is whatever unit the figures are to be given in."""

    counts: "pd.Series[int]"
    """For each rank: how many such units its chosen steps hold."""
    steps: pd.DataFrame
    """Each step's rank, number, kind, batch, and the `factor` that gives those their share of the mix."""
    mix: pd.DataFrame | None = None
    """The kinds and sizes at which it is compared, as `shared_mix` gives them."""

    @classmethod
    def own_steps(cls, profile: Profile, mix: pd.DataFrame | None = None) -> "StepWeights":
        """Without a `mix`, each kind and size of step counts as often as it was captured."""
        weights = cls.counted(profile, profile.timeline.groupby("rank").size())
        if mix is None:
            return weights
        steps, keys = weights.steps, ["kind", "batch"]
        stands_for = mix.assign(wanted=mix["steps"] * mix["part"]).groupby(keys)["wanted"].sum()
        captured = steps.groupby(["rank", *keys])["step"].transform("size")
        factor = steps.join(stands_for, on=keys)["wanted"].fillna(0) / captured
        factor = (factor / factor.groupby(steps["rank"]).transform("mean")).fillna(1)
        return cls(weights.counts, steps.assign(factor=factor), mix)

    @classmethod
    def counted(cls, profile: Profile, counts: "pd.Series[int]") -> "StepWeights":
        return cls(counts, profile.timeline[["rank", "step", "kind", "batch"]].assign(factor=1.0))

    def mixed(self, rows: pd.DataFrame, figures: list[str]) -> pd.DataFrame:
        """With each figure times the factor of its row's step, or kind of step."""
        if np.allclose(self.steps["factor"], 1, rtol=1e-12, atol=0):
            return rows
        keys = ["rank", "step"] if "step" in rows else ["rank", "step_kind", "batch"]
        factors = self.steps.rename(columns={"kind": "step_kind"}).groupby(keys)["factor"].first()
        factor = factors.reindex(pd.MultiIndex.from_frame(rows[keys]), fill_value=0).to_numpy()
        return rows.assign(**{name: rows[name] * factor for name in figures})

    def per_step(self, rows: pd.DataFrame, figures: list[str], keys: tuple[str, ...] = ()) -> pd.DataFrame:
        """By rank and `keys`. Work outside steps is left out. Rows that have no step are `mixed` already."""
        rows = self.mixed(rows[rows["step"] != NO_STEP], figures) if "step" in rows else rows
        sums = rows.groupby(["rank", *keys], dropna=False, sort=False)[figures].sum()
        return sums.div(self.counts.reindex(sums.index.get_level_values("rank")).to_numpy(), axis=0)


@dataclass(frozen=True)
class MeanStep:
    profile: Profile
    weights: StepWeights
    rank_share: "pd.Series[float]"
    """What each rank counts for in the means."""
    roofline: Roofline | None

    @classmethod
    def of(cls, profile: Profile, roofline: Roofline | None) -> "MeanStep":
        """Every rank and every steady step of the profile counts alike."""
        profile = steady_part(profile)
        ranks = profile.ranks["rank"].to_numpy()
        return cls(profile, StepWeights.own_steps(profile), pd.Series(1 / len(ranks), ranks), roofline)

    def per_step(self, rows: pd.DataFrame, figures: list[str]) -> pd.DataFrame:
        """Turn sums over a rank's steps into their part of the mean."""
        rows = rows[rows["rank"].isin(self.rank_share.index)]
        factor = rows["rank"].map(self.rank_share / self.weights.counts)
        return rows.assign(**{name: rows[name] * factor for name in figures})

    @cached_property
    def wall_by_rank(self) -> pd.DataFrame:
        return self.weights.per_step(self.profile.timeline, _WALL_FIGURES).loc[self.rank_share.index]

    @cached_property
    def wall(self) -> dict[str, float]:
        return {name: float((self.wall_by_rank[name] * self.rank_share).sum()) for name in _WALL_FIGURES}

    @cached_property
    def held_ns(self) -> float:
        """The part of the wall time that is a wait behind work from before the recording."""
        return float((held_at_start(self.profile) * self.rank_share / self.weights.counts).sum())

    @property
    def recorded_wall_ns(self) -> float:
        """The wall time without that wait. A finding's size is judged against it."""
        return self.wall["wall_ns"] - self.held_ns

    @cached_property
    def idle_by_rank(self) -> pd.DataFrame:
        """It has a column for each cause."""
        idle = self.weights.per_step(self.profile.gaps, ["idle_ns"], ("cause",))["idle_ns"].unstack()
        return idle.reindex(self.rank_share.index).fillna(0)

    @cached_property
    def idle(self) -> "pd.Series[float]":
        return self.idle_by_rank.mul(self.rank_share, axis=0).sum().astype(float)

    def idle_places(self, *causes: str) -> pd.DataFrame:
        """The modules in which the device waits for these causes, with `what` the host was in and the `cost_ns`."""
        rows = self.profile.gap_places
        rows = self.per_step(rows[rows["cause"].isin(causes)], ["gaps", "idle_ns"])
        # Places are summed over all kinds of step, so they are scaled to the mix that counts.
        scale = self.idle.reindex(causes).sum() / (rows["idle_ns"].sum() or 1)
        what = [", ".join(dict.fromkeys(filter(pd.notna, where))) for where in rows[["op", "call", "site"]].to_numpy()]
        return rows.assign(phase="forward", what=pd.Series(what, rows.index, object), cost_ns=rows["idle_ns"] * scale)

    @cached_property
    def details(self) -> pd.DataFrame:
        rows, figures = self.profile.details, ["calls", "total_ns", *WORK_FIGURES]
        return self.per_step(self.weights.mixed(rows[rows["module"] != OUTSIDE_ID], figures), figures)

    @cached_property
    def settings(self) -> dict[str, str]:
        """The environment variables that the capture records."""
        stated = (setting.partition("=") for settings in self.profile.ranks["settings"] for setting in settings)
        return {name: value for name, _, value in stated}

    @property
    def device(self) -> str:
        return " ".join(self.profile.ranks["device"].dropna().unique())

    @property
    def vendor(self) -> str:
        ranks = self.profile.ranks
        if ranks["format"].iloc[0].startswith("ascend"):
            return "ascend"
        return "amd" if any("AMD" in name for name in ranks["device"].dropna()) else "nvidia"

    @property
    def is_replayed(self) -> bool:
        return mean_share(self.profile, "graph_share") > _MOSTLY_REPLAYED

    def ranks_with(self, times: "pd.Series[float]") -> list[int]:
        """The ranks that have most of some time, or none if all of them have it."""
        ranks = times.index[times > times.to_numpy().max(initial=0) / _NEAR_WORST_FACTOR]
        return sorted(map(int, ranks)) if len(ranks) < len(self.rank_share) else []
