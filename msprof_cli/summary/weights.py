"""Turning sums over a capture into figures per step."""

from dataclasses import dataclass

import pandas as pd

from msprof_cli.summary.model import NO_STEP, Summary


@dataclass(frozen=True)
class StepWeights:
    """What a step counts for, where a step is whatever unit the figures are to be given in."""

    counts: "pd.Series[int]"
    """For each rank: how many such units its chosen steps hold."""
    timed: pd.DataFrame
    """The rank, step and `weight` of the steps that count towards wall time."""

    @classmethod
    def own_steps(cls, summary: Summary) -> "StepWeights":
        return cls.counted(summary, summary.timeline.groupby("rank").size())

    @classmethod
    def counted(cls, summary: Summary, counts: "pd.Series[int]") -> "StepWeights":
        """A step with no work before it lacks its leading idle time, so it is left out where there are others."""
        steps = summary.timeline
        by_rank = steps.groupby("rank")["has_lead"]
        count = steps["rank"].map(counts)
        timed = steps["has_lead"] | ~by_rank.transform("any") | (count == 1)
        weight = by_rank.transform("size") / count / timed.groupby(steps["rank"]).transform("sum")
        return cls(counts, steps[["rank", "step"]].assign(weight=weight)[timed])

    def device(self, rows: pd.DataFrame, figures: list[str], keys: tuple[str, ...] = ()) -> pd.DataFrame:
        """Per step, by rank and `keys`. Work outside steps is left out."""
        rows = rows[rows["step"] != NO_STEP] if "step" in rows else rows
        sums = rows.groupby(["rank", *keys], dropna=False, sort=False)[figures].sum()
        return sums.div(self.counts.reindex(sums.index.get_level_values("rank")).to_numpy(), axis=0)

    def wall(self, rows: pd.DataFrame, figures: list[str], keys: tuple[str, ...] = ()) -> pd.DataFrame:
        """Like `device`, for the parts of wall time."""
        rows = rows.merge(self.timed, on=["rank", "step"])
        return rows[figures].mul(rows["weight"], axis=0).groupby([rows[key] for key in ("rank", *keys)]).sum()
