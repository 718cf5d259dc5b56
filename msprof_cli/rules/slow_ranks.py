"""Ranks that hold up their like, and a stage of a pipeline that holds up the others."""

from collections.abc import Iterator
from statistics import median_low

import pandas as pd

from msprof_cli.compare.figures import Figures
from msprof_cli.findings import Finding
from msprof_cli.schema import SIDE_NAMES
from msprof_cli.words import duration, spans

_SLOW_STAGE = 1.15
_TELLING = {
    "candidate_compute_ns": "compute",
    "candidate_idle_ns": "idle",
    "candidate_peer_wait_ns": "waiting for peers",
}


def _own_ns(ranks: pd.DataFrame, side: str) -> "pd.Series[float]":
    waiting = ranks[f"{side}_peer_wait_ns"] + ranks[f"{side}_bubble_ns"] - ranks[f"{side}_stage_wait_ns"]
    return ranks[f"{side}_wall_ns"] - waiting


def slow_ranks(figures: Figures) -> Iterator[Finding]:
    """A slow rank is the one that never waits. Ranks that were as uneven in the baseline are not slow."""
    ranks = figures.ranks.set_index("rank")
    for _, alike in ranks.groupby(figures.stages.reindex(ranks.index).fillna(0)):
        own = _own_ns(alike, "candidate")
        growth = own - _own_ns(alike, "baseline")
        beyond_usual = growth - median_low(growth)
        scatter = median_low(beyond_usual.abs())
        lag = beyond_usual.clip(upper=own - median_low(own))
        if len(slow := lag[lag > max(6 * scatter, 0.03 * own.median(), lag.max() / 2)]):
            theirs, others = alike.loc[slow.index].mean(), alike.drop(slow.index).median()
            evidence = [
                f"{label} {duration(theirs[name])}, against {duration(others[name])} on the others"
                for name, label in _TELLING.items()
            ]
            message = f"Slow rank {spans(slow.index)}"
            yield Finding("slow_rank", slow.index.tolist(), message, cost_ns=float(slow.max()), evidence=evidence)


def slow_stage(figures: Figures) -> Iterator[Finding]:
    """The stage whose own time grew by far more than the others'. Their bubbles grow with it."""
    stages, baseline = figures.stages, figures.comparison.baseline
    before = baseline.paired(baseline.profile.ranks[["rank", "stage"]]).set_index("rank")["stage"]
    if stages.nunique() < 2 or not before.equals(stages):
        return
    ranks = figures.ranks.set_index("rank")
    # The quickest rank speaks for its stage, so that one slow rank does not.
    old, new = (_own_ns(ranks, side).groupby(stages).min() for side in SIDE_NAMES)
    ratios = new / old.clip(lower=1)
    stage = int(ratios.nlargest(1).index[0])
    expected = old[stage] * ratios.drop(stage).median()
    if new[stage] > _SLOW_STAGE * expected:
        own = stages.index[stages == stage].tolist()
        change = f"its own time goes from {duration(old[stage])} to {duration(new[stage])}"
        evidence = [f"{change}; had it changed like the others', it would be {duration(expected)}"]
        message = f"Slow stage {stage} (rank {spans(own)})"
        yield Finding("slow_stage", own, message, cost_ns=new[stage] - expected, evidence=evidence)
