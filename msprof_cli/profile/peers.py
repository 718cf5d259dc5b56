"""Telling waiting from transfer.

The rank that arrives last at a collective has the shortest duration in it. Where that rank was not captured, the
others' own sub-tasks may still show how long they waited.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.arrays import Ints
from msprof_cli.profile.model import MODULE_KEYS, PHASES, Profile
from msprof_cli.trace.pipeline import stages_of


def transfer_ns(duration: "pd.Series[Any]", waited: "pd.Series[Any]", exchange: Any) -> "pd.Series[int]":
    """For each call. It is no longer than the shortest call of its exchange, or than what its own waiting leaves."""
    return duration.groupby(exchange).transform("min").clip(upper=(duration - waited).clip(lower=0))


def knows_waits(profile: Profile) -> bool:
    """Whether it has every rank of its job, or sub-tasks that show the waiting for the others."""
    ranks = profile.ranks
    knows_world = ranks["world_size"].any() or ranks["simulated"].all()
    is_whole = knows_world and len(ranks) >= max(ranks["world_size"].max(), 2)
    return bool(is_whole or ranks["waited_ns"].any())


def with_peer_waits(profile: Profile) -> Profile:
    """Fill in `peer_wait_ns`. Only durations are compared, so the hosts' clocks need not agree."""
    calls = profile.collectives
    profile = _with_stages(replace(profile, collectives=calls.iloc[:0]))
    if calls.empty:
        return profile
    own = calls.groupby(["rank", "series", "step"])
    # Ranks that made different numbers of calls in a step are not running the same sequence.
    instance = [calls["series"], calls["step"], own["duration_ns"].transform("size"), own.cumcount()]
    transfer = transfer_ns(calls["duration_ns"], calls["waited_ns"], instance)
    calls = calls.assign(
        phase=PHASES[calls["backward"].to_numpy(np.int8)],
        wait=calls["duration_ns"] - transfer,
        # The transfer comes last, so it is the part that compute is least likely to hide.
        exposed_wait=(calls["exposed_ns"] - transfer).clip(lower=0),
    )

    stage = calls["rank"].map(profile.ranks.set_index("rank")["stage"]).astype(float)
    calls["stage_wait"] = calls["exposed_wait"] * (stage.groupby(instance).transform("nunique") > 1)

    def summed(column: str, rows: pd.DataFrame, keys: list[str]) -> Ints:
        return calls.groupby(keys)[column].sum().reindex(pd.MultiIndex.from_frame(rows[keys]), fill_value=0).to_numpy()

    timeline, steps = profile.timeline, profile.module_steps
    exposed = np.minimum(summed("exposed_wait", timeline, ["rank", "step"]), timeline["exposed_comm_ns"])
    between = np.minimum(summed("stage_wait", timeline, ["rank", "step"]), exposed)
    bubble = np.minimum(timeline["bubble_ns"] + between, timeline["exposed_comm_ns"])
    details, keys = profile.details, [*MODULE_KEYS, "kernel"]
    share = details["total_ns"] / details.groupby(keys)["total_ns"].transform("sum").clip(lower=1)
    return replace(
        profile,
        details=details.assign(peer_wait_ns=(summed("wait", details, keys) * share).astype(np.int64)),
        timeline=timeline.assign(peer_wait_ns=exposed, stage_wait_ns=between, bubble_ns=bubble),
        module_steps=steps.assign(peer_wait_ns=summed("wait", steps, [*MODULE_KEYS, "step"])),
    )


def _with_stages(profile: Profile) -> Profile:
    """Outside a pipeline, sends and receives are no bubble."""
    ranks = profile.ranks.set_index("rank")[["stage", "stage_sign"]].astype(object)
    ranks = ranks.where(ranks.notna(), None)
    stages = stages_of(
        *({int(rank): own for rank, own in zip(ranks.index, ranks[name], strict=True)} for name in ranks)
    )
    staged = profile.ranks.drop(columns="stage_sign").assign(stage=profile.ranks["rank"].map(stages).astype("Int64"))
    timeline = profile.timeline.assign(bubble_ns=profile.timeline["bubble_ns"] * bool(stages))
    return replace(profile, ranks=staged, timeline=timeline)
