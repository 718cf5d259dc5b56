"""One side's sums as figures per step, under the candidate's ranks and the joint tree's nodes."""

from dataclasses import replace

import pandas as pd

from msprof_cli.compare.comparison import Side
from msprof_cli.profile.model import KIND_TIMES, MODULE_FIGURES, WORK_FIGURES
from msprof_cli.schema import declared
from msprof_cli.trace.tree import OUTSIDE_ID

DEVICE_FIGURES = ["self_ns", "total_ns", "calls", "kernels", "comm_ns", "peer_wait_ns"]
IDLE_FIGURES = ["idle_ns", "host_bound_ns"]
_WALL_FIGURES = [name for name in declared("modules", "timeline").names() if name.endswith("_ns")]


def modules(side: Side) -> pd.DataFrame:
    mixed = side.weights.mixed(side.profile.module_steps, MODULE_FIGURES)
    rows, keys = replace(side.profile, module_steps=mixed).modules(), ("module", "phase")
    device = side.weights.device(rows[rows["module"] != OUTSIDE_ID], DEVICE_FIGURES, keys)
    idle = side.weights.wall(side.profile.module_steps, IDLE_FIGURES, keys)
    return side.paired(device.join(idle).fillna(0))


def ranks(side: Side) -> pd.DataFrame:
    device = side.weights.device(side.profile.module_steps, KIND_TIMES).sum(axis=1)
    wall = side.weights.wall(side.profile.timeline, _WALL_FIGURES)
    return side.paired(wall.assign(ns=device, steps=side.weights.counts))


def categories(side: Side) -> pd.DataFrame:
    rows = side.weights.device(side.profile.category_steps, ["total_ns"], ("category",))
    return side.paired(rows.rename(columns={"total_ns": "ns"}))


def details(side: Side) -> pd.DataFrame:
    """The heaviest first."""
    rows = side.profile.details
    rows = rows[rows["module"] != OUTSIDE_ID]
    figures = ["calls", "total_ns", "op_calls", *WORK_FIGURES]
    rows = side.weights.mixed(rows, figures).query("calls > 0")
    count = rows["rank"].map(side.weights.counts)
    rows = side.paired(rows.assign(**{name: rows[name] / count for name in figures}))
    return rows.sort_values("total_ns", ascending=False, kind="stable", ignore_index=True)
