"""A pipeline's figures by stage, and why one stage computes for longer than another."""

import pandas as pd

from msprof_cli.profile.model import Profile
from msprof_cli.profile.weights import StepWeights
from msprof_cli.schema import declared
from msprof_cli.trace.tree import FIRST_MODULE_ID, ROOT, rolled_up
from msprof_cli.words import duration

STAGE_TIMES = ["wall_ns", "compute_ns", "bubble_ns", "idle_ns"]
_UNEVEN = 1.1


def stage_rows(by_rank: pd.DataFrame) -> pd.DataFrame:
    """From a row for each rank, with its stage and its times for a step."""
    stages = by_rank.dropna(subset="stage").astype({"stage": int}).groupby("stage")
    rows = stages[STAGE_TIMES].mean().assign(ranks=stages["rank"].agg(list)).reset_index()
    return declared("modules", "stages").frame(map(dict, (row for _, row in rows.iterrows())))


def profile_stages(profile: Profile) -> pd.DataFrame:
    if profile.ranks["stage"].isna().all():
        return declared("modules", "stages").frame()
    times = StepWeights.own_steps(profile).wall(profile.timeline, STAGE_TIMES)
    return stage_rows(profile.ranks[["rank", "stage"]].join(times, on="rank"))


def imbalance(profile: Profile) -> str | None:
    """The heaviest stage against the lightest, and the module that makes the difference."""
    stage = profile.ranks.set_index("rank")["stage"].dropna()
    if stage.nunique() < 2:
        return None
    own = StepWeights.own_steps(profile).device(profile.module_steps, ["compute_ns"], ("module",))["compute_ns"]
    times = own.unstack(fill_value=0).groupby(stage).mean().reindex(columns=range(len(profile.tree)), fill_value=0)
    total = times.sum(axis=1)
    light, heavy = total.sort_values().index[[0, -1]].tolist()
    if total[heavy] <= _UNEVEN * total[light]:
        return None
    text = f"Stage {heavy:.0f} computes for {duration(total[heavy])} a step, "
    text += f"and stage {light:.0f} for {duration(total[light])}."
    extra = rolled_up(profile.tree.parents, (times.loc[heavy] - times.loc[light]).to_numpy())
    # The cause is the innermost module that holds most of the difference.
    module = ROOT
    while inside := [
        own for own in profile.tree.children.get(module, []) if extra[own] > (total[heavy] - total[light]) / 2
    ]:
        module = max(inside, key=extra.__getitem__)
    if module < FIRST_MODULE_ID:
        return text
    return f"{text} {profile.tree.paths[module]} accounts for {duration(extra[module])} of the difference."
