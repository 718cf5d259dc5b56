"""One profile's figures for a step, as means over its ranks."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from msprof_cli.findings import Rules
from msprof_cli.profile.coverage import mean_share
from msprof_cli.profile.model import WORK_FIGURES, Profile
from msprof_cli.profile.roofline import Roofline
from msprof_cli.profile.tables import TIMELINE_PARTS
from msprof_cli.profile.weights import StepWeights
from msprof_cli.trace.tree import OUTSIDE_ID

PLACE_COLUMNS = ["module", "phase", "what", "cost_ns"]
_WALL_FIGURES = ["wall_ns", *TIMELINE_PARTS, "host_bound_ns", "comm_ns", "peer_wait_ns", "stage_wait_ns"]


@dataclass(frozen=True)
class StepProfile:
    profile: Profile
    weights: StepWeights
    rank_share: "pd.Series[float]"
    """What each rank counts for in the means."""
    roofline: Roofline | None

    @classmethod
    def of(cls, profile: Profile, roofline: Roofline | None) -> "StepProfile":
        ranks = profile.ranks["rank"].to_numpy()
        return cls(profile, StepWeights.own_steps(profile), pd.Series(1 / len(ranks), ranks), roofline)

    def per_step(self, rows: pd.DataFrame, figures: list[str]) -> pd.DataFrame:
        """Sums over a rank's steps, as their part in the mean."""
        rows = rows[rows["rank"].isin(self.rank_share.index)]
        factor = rows["rank"].map(self.rank_share / self.weights.counts)
        return rows.assign(**{name: rows[name] * factor for name in figures})

    @cached_property
    def wall_by_rank(self) -> pd.DataFrame:
        return self.weights.wall(self.profile.timeline, _WALL_FIGURES).loc[self.rank_share.index]

    @cached_property
    def wall(self) -> dict[str, float]:
        return {name: float((self.wall_by_rank[name] * self.rank_share).sum()) for name in _WALL_FIGURES}

    @cached_property
    def idle_by_rank(self) -> pd.DataFrame:
        """A column for each cause."""
        idle = self.weights.wall(self.profile.gaps, ["idle_ns"], ("cause",))["idle_ns"].unstack()
        return idle.reindex(self.rank_share.index).fillna(0)

    @cached_property
    def idle(self) -> "pd.Series[float]":
        return self.idle_by_rank.mul(self.rank_share, axis=0).sum().astype(float)

    @cached_property
    def details(self) -> pd.DataFrame:
        rows, figures = self.profile.details, ["calls", "total_ns", *WORK_FIGURES]
        return self.per_step(self.weights.mixed(rows[rows["module"] != OUTSIDE_ID], figures), figures)

    @cached_property
    def settings(self) -> dict[str, str]:
        stated = (setting.partition("=") for own in self.profile.ranks["settings"] for setting in own)
        return {name: value for name, _, value in stated}

    @property
    def vendor(self) -> str:
        ranks = self.profile.ranks
        if ranks["format"].iloc[0].startswith("ascend"):
            return "ascend"
        return "amd" if any("AMD" in name for name in ranks["device"].dropna()) else "nvidia"

    @property
    def is_replayed(self) -> bool:
        return mean_share(self.profile, "graph_share") > 0.5

    def ranks_with(self, times: "pd.Series[float]") -> list[int]:
        """The ranks that have most of some time, if that is not all of them."""
        ranks = times.index[times.to_numpy() > np.max(times.to_numpy(), initial=0) / 3]
        return sorted(map(int, ranks)) if len(ranks) < len(self.rank_share) else []


rule: Rules[StepProfile] = Rules()
"""A rule's findings have `places`, with `PLACE_COLUMNS`, whose costs add up to theirs."""
compared_rule: Rules[StepProfile] = Rules()
"""The rules that `calibrate` applies too, to each side."""
