"""The tables of a comparison. Figures are per step. Rows carry their `node` until `with_paths` names it."""

import numpy as np
import pandas as pd

from msprof_cli.summary.model import KIND_TIMES
from msprof_cli.summary.tables import TIMELINE_PARTS, timeline_table
from msprof_cli.trace.tree import NO_MODULE_ID, OUTSIDE_ID

from .comparison import SIDE_NAMES, Comparison, Side, difference, of_both, ratio
from .joint_tree import UNMATCHED

CAUSES = dict(zip(TIMELINE_PARTS, ("compute", "exposed communication", "exposed copies", "idle"), strict=True))
WALL_FIGURES = ["wall_ns", *TIMELINE_PARTS, "host_bound_ns", "host_wait_ns", "comm_ns", "peer_wait_ns"]
_DEVICE_FIGURES = ["self_ns", "total_ns", "calls", "kernels", "comm_ns", "peer_wait_ns"]
_IDLE_FIGURES = ["idle_ns", "host_bound_ns"]
MODULE_FIGURES = of_both(*_DEVICE_FIGURES, *_IDLE_FIGURES)


def module_rows(comparison: Comparison) -> pd.DataFrame:
    def own(side: Side) -> pd.DataFrame:
        rows, keys = side.summary.modules(), ("module", "phase")
        device = side.weights.device(rows[rows["module"] != OUTSIDE_ID], _DEVICE_FIGURES, keys)
        return device.join(side.weights.wall(side.summary.module_steps, _IDLE_FIGURES, keys)).fillna(0)

    rows = comparison.both(own, ["node", "phase"])
    reserved = rows["node"] == NO_MODULE_ID
    for side in SIDE_NAMES:
        # A side that has the module on this rank, but not in this phase, spent no time there.
        has = rows[f"{side}_self_ns"].notna().groupby([rows["rank"], rows["node"]]).transform("any") | reserved
        figures = [name for name in MODULE_FIGURES if name.startswith(side)]
        rows.loc[has, figures] = rows.loc[has, figures].fillna(0)
        rows.loc[reserved, f"{side}_calls"] = np.nan
    nodes = comparison.nodes.iloc[rows["node"]].reset_index(drop=True)
    matched = rows[of_both("self_ns")].notna().all(axis=1)
    rows = rows.assign(
        match=nodes["match"].where(matched, UNMATCHED),
        score=nodes["score"].where(matched),
        diff_ns=difference(rows, "self_ns"),
        ratio=ratio(rows, "total_ns"),
        compared_at=comparison.nodes["path"].to_numpy()[nodes["compared_at"]],
    )
    first = ["rank", "phase", "node", "match", *MODULE_FIGURES[:4], "diff_ns", "ratio"]
    return most_different_first(rows[[*first, *MODULE_FIGURES[4:], "score", "compared_at"]])


def matched_share(modules: pd.DataFrame) -> float | None:
    """Of both sides' time inside modules."""
    inside = modules[modules["node"] != NO_MODULE_ID]
    time = inside[of_both("self_ns")].sum(axis=1)
    return float(time[inside["match"] != UNMATCHED].sum() / time.sum()) if time.sum() else None


def rank_rows(comparison: Comparison) -> pd.DataFrame:
    def own(side: Side) -> pd.DataFrame:
        device = side.weights.device(side.summary.module_steps, KIND_TIMES).sum(axis=1)
        return side.weights.wall(side.summary.timeline, WALL_FIGURES).assign(ns=device, steps=side.weights.counts)

    rows = comparison.both(own)
    rows = rows.assign(diff_ns=difference(rows, "ns"), ratio=ratio(rows, "ns"), wall_ratio=ratio(rows, "wall_ns"))
    return rows[["rank", *of_both("steps", "ns"), "diff_ns", "ratio", "wall_ratio", *of_both(*WALL_FIGURES)]]


def cause_rows(ranks: pd.DataFrame) -> pd.DataFrame:
    """The parts of wall time, as means over the ranks."""
    times = {f"{side}_ns": [ranks[f"{side}_{part}"].mean() for part in CAUSES] for side in SIDE_NAMES}
    rows = pd.DataFrame({"cause": list(CAUSES.values()), **times})
    rows = rows.assign(diff_ns=difference(rows, "ns"))
    return rows.iloc[np.argsort(-rows["diff_ns"].abs().to_numpy(), kind="stable")].reset_index(drop=True)


def category_rows(comparison: Comparison) -> pd.DataFrame:
    def own(side: Side) -> pd.DataFrame:
        return side.weights.device(side.summary.category_steps, ["total_ns"], ("category",)).set_axis(["ns"], axis=1)

    rows = comparison.both(own, ["category"]).fillna(0)
    return most_different_first(rows.assign(diff_ns=difference(rows, "ns"), ratio=ratio(rows, "ns")))


def timeline_rows(comparison: Comparison) -> pd.DataFrame:
    """Each side's own steps, as they are."""
    rows = pd.concat([timeline_table(side.summary).assign(side=side.name) for side in comparison.sides])
    return rows[["side", *rows.columns[:-1]]].reset_index(drop=True)


def most_different_first(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.iloc[np.lexsort((-rows["diff_ns"].abs(), rows["rank"]))].reset_index(drop=True)


def with_paths(rows: pd.DataFrame, comparison: Comparison) -> pd.DataFrame:
    """As the report gives a table: with the baseline's rank, and each side's path in place of the node."""
    rows = rows.copy(deep=False)
    rows.insert(1, "baseline_rank", rows["rank"].map(comparison.baseline.ranks))
    if "node" in rows:
        place, node = list(rows.columns).index("node"), rows.pop("node")
        for side in reversed(SIDE_NAMES):
            paths = pd.Series(comparison.nodes[f"{side}_path"].to_numpy()[node], rows.index)
            rows.insert(
                place, f"{side}_path", paths.where(rows[f"{side}_self_ns"].notna()) if "match" in rows else paths
            )
    return rows
