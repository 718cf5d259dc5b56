"""Merging the ranks' sums into a profile, which also tells waiting from transfer.

The rank that arrives last at a collective has the shortest duration in it. Where that rank was not captured, the
others' own sub-tasks may still show how long they waited.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.arrays import Ints
from msprof_cli.notices import folded
from msprof_cli.profile.model import MODULE_KEYS, TABLES, Profile, RankSums, stack_ranks
from msprof_cli.trace.pipeline import stages_of
from msprof_cli.trace.tree import Tree


def merge_ranks(parts: Mapping[int, RankSums]) -> Profile:
    tree = Tree()
    new_numbers = {rank: tree.absorb(part.tree) for rank, part in parts.items()}

    def stack(name: str) -> pd.DataFrame:
        tables = {rank: part.tables[name] for rank, part in parts.items()}
        for rank, table in tables.items():
            if "module" in table:
                tables[rank] = table | {"module": new_numbers[rank][table["module"]]}
        return stack_ranks(tables)

    ranks = pd.DataFrame([{"rank": rank} | part.facts for rank, part in parts.items()])
    stated_stages = {rank: part.facts["stage"] for rank, part in parts.items()}
    stages = stages_of(stated_stages, {rank: part.stage_pattern for rank, part in parts.items()})
    ranks["stage"] = ranks["rank"].map(stages).astype("Int64")
    tables: dict[str, Any] = {name: stack(name) for name in TABLES if name != "ranks"}
    if not stages:  # Outside a pipeline, sends and receives are no bubble.
        tables["timeline"]["bubble_ns"] = 0
    profile = Profile(tree, ranks, **tables, notices=folded({rank: part.notices for rank, part in parts.items()}))
    collectives = stack("collectives")
    return _with_peer_waits(profile, collectives) if len(collectives) else profile


def transfer_ns(duration: "pd.Series[Any]", waited: "pd.Series[Any]", exchange: Any) -> "pd.Series[int]":
    """For each call. It is no longer than the shortest call of its exchange, or than what its own waiting leaves."""
    return duration.groupby(exchange).transform("min").clip(upper=(duration - waited).clip(lower=0))


def knows_waits(profile: Profile) -> bool:
    """Whether it has every rank of its job, or sub-tasks that show the waiting for the others."""
    ranks = profile.ranks
    knows_world = ranks["world_size"].any() or ranks["simulated"].all()
    is_whole = knows_world and len(ranks) >= max(ranks["world_size"].max(), 2)
    return bool(is_whole or ranks["waited_ns"].any())


def _with_peer_waits(profile: Profile, calls: pd.DataFrame) -> Profile:
    """Fill in `peer_wait_ns`. Only durations are compared, so the hosts' clocks need not agree."""
    sequences = calls.groupby(["rank", "series", "step"])
    # Ranks that made different numbers of calls in a step are not running the same sequence.
    exchange = [calls["series"], calls["step"], sequences["duration_ns"].transform("size"), sequences.cumcount()]
    transfer = transfer_ns(calls["duration_ns"], calls["waited_ns"], exchange)
    calls["wait"] = calls["duration_ns"] - transfer
    # The transfer comes last, so it is the part that compute is least likely to hide.
    calls["exposed_wait"] = (calls["exposed_ns"] - transfer).clip(lower=0)
    stage = calls["rank"].map(profile.ranks.set_index("rank")["stage"]).astype(float)
    calls["stage_wait"] = calls["exposed_wait"].where(stage.groupby(exchange).transform("nunique") > 1, 0)

    def total(column: str, rows: pd.DataFrame, keys: list[str]) -> Ints:
        """For each of the rows, over the calls that have its keys."""
        return calls.groupby(keys)[column].sum().reindex(pd.MultiIndex.from_frame(rows[keys]), fill_value=0).to_numpy()

    timeline, steps, details = profile.timeline, profile.module_steps, profile.details
    exposed_wait = np.minimum(total("exposed_wait", timeline, ["rank", "step"]), timeline["exposed_comm_ns"])
    stage_wait = np.minimum(total("stage_wait", timeline, ["rank", "step"]), exposed_wait)
    bubble = np.minimum(timeline["bubble_ns"] + stage_wait, timeline["exposed_comm_ns"])
    kernel_keys = [*MODULE_KEYS, "kernel", "steady"]
    share_of_kernel = details["total_ns"] / details.groupby(kernel_keys)["total_ns"].transform("sum").clip(lower=1)
    return replace(
        profile,
        details=details.assign(peer_wait_ns=(total("wait", details, kernel_keys) * share_of_kernel).astype(np.int64)),
        timeline=timeline.assign(peer_wait_ns=exposed_wait, stage_wait_ns=stage_wait, bubble_ns=bubble),
        module_steps=steps.assign(peer_wait_ns=total("wait", steps, [*MODULE_KEYS, "step"])),
    )
