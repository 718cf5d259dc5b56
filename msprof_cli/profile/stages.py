"""A pipeline's figures by stage, and why one stage computes for longer than another."""

import re

import numpy as np
import pandas as pd

from msprof_cli.catalogue import Phrase, phrase
from msprof_cli.profile.model import NO_STEP, Profile
from msprof_cli.profile.steady import steady_part
from msprof_cli.profile.weights import MeanStep, StepWeights
from msprof_cli.schema import declared
from msprof_cli.trace.tree import FIRST_MODULE_ID, ROOT, rolled_up

STAGE_TIMES = ["wall_ns", "compute_ns", "bubble_ns", "idle_ns"]
# Layers seldom divide evenly among stages, so a smaller difference is to be expected.
_UNEVEN = 1.1
_LAYER = re.compile("(layer|block)$", re.IGNORECASE)


def stage_rows(by_rank: pd.DataFrame) -> pd.DataFrame:
    """From a row for each rank, with its stage and its times for a step."""
    stages = by_rank.dropna(subset="stage").astype({"stage": int}).groupby("stage")
    rows = stages[STAGE_TIMES].mean().assign(ranks=stages["rank"].agg(list)).reset_index()
    return declared("modules", "stages").frame(map(dict, (row for _, row in rows.iterrows())))


def profile_stages(profile: Profile) -> pd.DataFrame:
    if profile.ranks["stage"].isna().all():
        return declared("modules", "stages").frame()
    profile = steady_part(profile)
    times = StepWeights.own_steps(profile).per_step(profile.timeline, STAGE_TIMES)
    return stage_rows(profile.ranks[["rank", "stage"]].join(times, on="rank"))


def imbalance(profile: Profile, weights: StepWeights | None = None) -> Phrase | None:
    """The heaviest stage against the lightest, and the module that makes the difference."""
    stage, tree = profile.ranks.set_index("rank")["stage"].dropna(), profile.tree
    if stage.nunique() < 2:
        return None
    profile = steady_part(profile) if weights is None else profile
    weights = weights or StepWeights.own_steps(profile)
    total = weights.per_step(profile.timeline, ["compute_ns"])["compute_ns"].groupby(stage).mean()
    light, heavy = total.sort_values().index[[0, -1]].tolist()
    if total[heavy] <= _UNEVEN * total[light]:
        return None
    stages = phrase("imbalance.stages", heavy=heavy, heavy_ns=total[heavy], light=light, light_ns=total[light])

    by_rank = weights.per_step(profile.module_steps, ["compute_ns"], ("module",))["compute_ns"]
    times = by_rank.unstack(fill_value=0).groupby(stage).mean().reindex(columns=range(len(tree)), fill_value=0)
    # Kernels on several streams overlap, so their times are scaled to the time in which any ran.
    times = times.mul(total / times.sum(axis=1).clip(lower=1), axis=0)

    # The cause is the innermost module that holds most of the difference.
    difference_ns = total[heavy] - total[light]
    extra_ns = rolled_up(tree.parents, (times.loc[heavy] - times.loc[light]).to_numpy())
    holds_most = extra_ns > difference_ns / 2
    module = ROOT
    while inside := [child for child in tree.children.get(module, []) if holds_most[child]]:
        module = max(inside, key=extra_ns.__getitem__)
    if module == ROOT:
        return stages
    # The light stage may have work of its own, so one module can exceed the whole difference.
    sentence = "imbalance.with_module" if extra_ns[module] < difference_ns else "imbalance.all_in_module"
    return phrase(sentence, stages=stages, path=tree.paths[module], ns=extra_ns[module])


def layer_ns(profile: Profile, rank: int) -> float | None:
    """What one of the rank's layers computes in a step. None unless its layers and its microbatches can be counted."""
    step = MeanStep.of(profile, None)
    rows, tree = step.profile.modules(), profile.tree
    rows = rows[(rows["rank"] == rank) & (rows["module"] >= FIRST_MODULE_ID)]
    calls = rows[rows["phase"] == "forward"].set_index("module")["calls"]
    steps = step.profile.module_steps
    own_ns = steps[(steps["rank"] == rank) & (steps["step"] != NO_STEP)].groupby("module")["compute_ns"].sum()
    total_ns = rolled_up(tree.parents, own_ns.reindex(range(len(tree)), fill_value=0).to_numpy())
    # Each microbatch calls the outermost module once, or with inferred layers the embedding or the head.
    outermost = calls[[tree.parents[module] == ROOT for module in calls.index]]
    is_layer = np.array([_LAYER.search(tree.names[module]) is not None for module in calls.index], np.bool_)
    layers = calls[is_layer & (total_ns[calls.index] > own_ns.sum() / 2)]
    passes = outermost.drop(layers.index, errors="ignore")
    if layers.empty or passes.empty:
        return None
    layer = min(layers.index, key=total_ns.__getitem__)
    count = layers[layer] / passes.min()
    return float(total_ns[layer] / count / step.weights.counts[rank])
