"""A server's time by the size of its batch."""

import pandas as pd

from msprof_cli.profile.model import KIND_TIMES, Profile
from msprof_cli.profile.steady import steady_part
from msprof_cli.schema import declared
from msprof_cli.trace.marks import LABELLED_KINDS

BATCH_KEYS = ["kind", "requests", "tokens"]


def batch_rows(profile: Profile) -> pd.DataFrame:
    """Means over the ranks and the steady steps. A warm-up counts among the steps, but not in their time."""

    def served(timeline: pd.DataFrame) -> pd.DataFrame:
        return timeline[timeline["kind"].isin(LABELLED_KINDS) | (timeline["batch"] > 0)]

    steady = steady_part(profile)
    device_ns = steady.module_steps.groupby(["rank", "step"])[KIND_TIMES].sum().sum(axis=1).rename("device_ns")
    steps = served(steady.timeline).join(device_ns, on=["rank", "step"])
    rows = steps.groupby(BATCH_KEYS)[["wall_ns", "device_ns", "graph_ns"]].mean()
    rows["steps"] = served(profile.timeline).groupby(BATCH_KEYS).size().reindex(rows.index) / len(profile.ranks)
    rows = rows.reset_index()
    for name in ("requests", "tokens"):
        rows[name] = rows[name].astype("Int64").mask(rows[name] == 0)
    rows["tokens_per_second"] = 1e9 * rows["tokens"].astype(float) / rows["wall_ns"].where(rows["wall_ns"] > 0)
    rows["graph_share"] = (rows["graph_ns"] / rows["device_ns"]).fillna(0)
    return declared("modules", "batches").select(rows)
