"""A pipeline's figures by stage, and why one stage computes for longer than another."""

import pandas as pd

from msprof_cli.report.blocks import Column, Table
from msprof_cli.report.formatting import duration
from msprof_cli.schema import declared
from msprof_cli.summary.model import Summary
from msprof_cli.summary.weights import StepWeights
from msprof_cli.trace.tree import FIRST_MODULE_ID, ROOT, rolled_up
from msprof_cli.words import spans

STAGE_TIMES = ["wall_ns", "compute_ns", "bubble_ns", "idle_ns"]
_UNEVEN = 1.1


def stage_rows(by_rank: pd.DataFrame) -> pd.DataFrame:
    """From a row for each rank, with its stage and its times for a step."""
    stages = by_rank.dropna(subset="stage").astype({"stage": int}).groupby("stage")
    rows = stages[STAGE_TIMES].mean().assign(ranks=stages["rank"].agg(list)).reset_index()
    return declared("modules", "stages").frame(map(dict, (row for _, row in rows.iterrows())))


def summary_stages(summary: Summary) -> pd.DataFrame:
    if summary.ranks["stage"].isna().all():
        return declared("modules", "stages").frame()
    times = StepWeights.own_steps(summary).wall(summary.timeline, STAGE_TIMES)
    return stage_rows(summary.ranks[["rank", "stage"]].join(times, on="rank"))


def stage_table(rows: pd.DataFrame) -> Table:
    columns = [Column("stage", "stage"), Column("ranks", "ranks")]
    columns += [Column(name, name.removesuffix("_ns")) for name in STAGE_TIMES]
    return Table("Pipeline stages, per step", rows.assign(ranks=rows["ranks"].map(spans)), columns, whole=True)


def imbalance(summary: Summary) -> str | None:
    """The heaviest stage against the lightest, and the module that makes the difference."""
    stage = summary.ranks.set_index("rank")["stage"].dropna()
    if stage.nunique() < 2:
        return None
    own = StepWeights.own_steps(summary).device(summary.module_steps, ["compute_ns"], ("module",))["compute_ns"]
    times = own.unstack(fill_value=0).groupby(stage).mean().reindex(columns=range(len(summary.tree)), fill_value=0)
    total = times.sum(axis=1)
    light, heavy = total.sort_values().index[[0, -1]].tolist()
    if total[heavy] <= _UNEVEN * total[light]:
        return None
    text = f"Stage {heavy:.0f} computes for {duration(total[heavy])} a step, "
    text += f"and stage {light:.0f} for {duration(total[light])}."
    extra = rolled_up(summary.tree.parents, (times.loc[heavy] - times.loc[light]).to_numpy())
    # The cause is the innermost module that holds most of the difference.
    module = ROOT
    while inside := [
        own for own in summary.tree.children.get(module, []) if extra[own] > (total[heavy] - total[light]) / 2
    ]:
        module = max(inside, key=extra.__getitem__)
    if module < FIRST_MODULE_ID:
        return text
    return f"{text} {summary.tree.paths[module]} accounts for {duration(extra[module])} of the difference."
