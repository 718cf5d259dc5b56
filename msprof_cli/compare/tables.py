"""The tables of a comparison, from each side's figures per step. `as_reported` turns a `node` into paths."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from msprof_cli.compare.comparison import Comparison
from msprof_cli.compare.joint_tree import UNMATCHED
from msprof_cli.compare.per_step import DEVICE_FIGURES, IDLE_FIGURES
from msprof_cli.compare.sides import difference, most_different_first, next_to, of_both, ratio
from msprof_cli.profile.tables import TIMELINE_PARTS, timeline_table
from msprof_cli.schema import SIDE_NAMES, declared
from msprof_cli.trace.tree import NO_MODULE_ID

CAUSES = dict(zip(TIMELINE_PARTS, ("compute", "exposed communication", "exposed copies", "idle"), strict=True))
MODULE_FIGURES = of_both(*DEVICE_FIGURES, *IDLE_FIGURES)


def module_rows(sides: Sequence[pd.DataFrame], all_nodes: pd.DataFrame) -> pd.DataFrame:
    rows = next_to(sides, ["rank", "node", "phase"])
    reserved = rows["node"] == NO_MODULE_ID
    for side in SIDE_NAMES:
        # A side that has the module on this rank, but not in this phase, spent no time there.
        has = rows[f"{side}_self_ns"].notna().groupby([rows["rank"], rows["node"]]).transform("any") | reserved
        figures = [name for name in MODULE_FIGURES if name.startswith(side)]
        rows.loc[has, figures] = rows.loc[has, figures].fillna(0)
        rows.loc[reserved, f"{side}_calls"] = np.nan
    nodes = all_nodes.iloc[rows["node"]].reset_index(drop=True)
    matched = rows[of_both("self_ns")].notna().all(axis=1)
    rows = rows.assign(
        match=nodes["match"].where(matched, UNMATCHED),
        score=nodes["score"].where(matched),
        diff_ns=difference(rows, "self_ns"),
        ratio=ratio(rows, "total_ns"),
        compared_at=all_nodes["path"].to_numpy()[nodes["compared_at"]],
    )
    return most_different_first(rows)


def matched_share(modules: pd.DataFrame) -> float | None:
    """Of both sides' time inside modules."""
    inside = modules[modules["node"] != NO_MODULE_ID]
    time = inside[of_both("self_ns")].sum(axis=1)
    return float(time[inside["match"] != UNMATCHED].sum() / time.sum()) if time.sum() else None


def rank_rows(sides: Sequence[pd.DataFrame]) -> pd.DataFrame:
    rows = next_to(sides, ["rank"])
    return rows.assign(diff_ns=difference(rows, "ns"), ratio=ratio(rows, "ns"), wall_ratio=ratio(rows, "wall_ns"))


def cause_rows(ranks: pd.DataFrame) -> pd.DataFrame:
    """The parts of wall time, as means over the ranks."""
    times = {f"{side}_ns": [ranks[f"{side}_{part}"].mean() for part in CAUSES] for side in SIDE_NAMES}
    rows = pd.DataFrame({"cause": list(CAUSES.values()), **times})
    rows = rows.assign(diff_ns=difference(rows, "ns"))
    return rows.iloc[np.argsort(-rows["diff_ns"].abs().to_numpy(), kind="stable")].reset_index(drop=True)


def category_rows(sides: Sequence[pd.DataFrame]) -> pd.DataFrame:
    rows = next_to(sides, ["rank", "category"]).fillna(0)
    return most_different_first(rows.assign(diff_ns=difference(rows, "ns"), ratio=ratio(rows, "ns")))


def no_module_rows(details: Sequence[pd.DataFrame], comparison: Comparison) -> pd.DataFrame:
    means = [comparison.mean(rows.dropna(subset="purpose"), ["purpose"], ["total_ns"]) for rows in details]
    rows = next_to([own.astype({"purpose": object}).rename(columns={"total_ns": "ns"}) for own in means], ["purpose"])
    rows = rows.assign(diff_ns=difference(rows, "ns"))
    rows = rows.iloc[: 0 if any(profile.is_first_release for profile in comparison.profiles) else None]
    return rows.sort_values("diff_ns", key=abs, ascending=False, kind="stable", ignore_index=True)


def timeline_rows(comparison: Comparison) -> pd.DataFrame:
    """Each side's own steps, as they are."""
    rows = pd.concat([timeline_table(side.profile).assign(side=side.name) for side in comparison.sides])
    return declared("calibrate", "timeline").select(rows).reset_index(drop=True)


def as_reported(name: str, rows: pd.DataFrame, comparison: Comparison) -> pd.DataFrame:
    """With the baseline's rank, and each side's path in place of the node."""
    rows = rows.assign(baseline_rank=rows["rank"].map(comparison.baseline.ranks))
    for side in SIDE_NAMES if "node" in rows else ():
        paths = pd.Series(comparison.nodes[f"{side}_path"].to_numpy()[rows["node"]], rows.index)
        rows[f"{side}_path"] = paths.where(rows[f"{side}_self_ns"].notna()) if "match" in rows else paths
    return declared("calibrate", name).select(rows)


def with_paths(shapes: pd.DataFrame, comparison: Comparison) -> pd.DataFrame:
    paths = {name: comparison.nodes[name].to_numpy()[shapes["node"]] for name in of_both("path")}
    return declared("calibrate", "shapes").select(shapes.assign(**paths))
