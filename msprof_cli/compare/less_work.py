"""A candidate that makes fewer calls is not the same work done faster."""

from dataclasses import dataclass

import pandas as pd

from msprof_cli.compare.comparison import Comparison
from msprof_cli.notices import Notice, notice
from msprof_cli.trace.tree import FIRST_MODULE_ID

_FEWER = 0.9
_NOTABLE_SHARE = 0.05


@dataclass(frozen=True)
class LessWork:
    places: frozenset[tuple[int, str]]
    """The nodes and phases of the matched modules that are called less often."""
    notice: Notice | None


def less_work(comparison: Comparison, modules: pd.DataFrame, labels: list[str]) -> LessWork:
    """`modules` has the means over the ranks, by phase and node."""
    rows = modules[(modules["node"] >= FIRST_MODULE_ID) & (modules["phase"] == "forward")]
    fewer = rows[rows["candidate_calls"] < _FEWER * rows["baseline_calls"]]
    is_in_baseline = (modules["phase"] == "forward") | (modules["baseline_total_ns"] > 0)
    marked = modules[modules["node"].isin(fewer["node"]) & is_in_baseline]
    places = frozenset(zip(marked["node"].tolist(), marked["phase"].tolist(), strict=True))
    notable = fewer[fewer["baseline_total_ns"] >= _NOTABLE_SHARE * modules["baseline_self_ns"].sum()]
    if len(notable):
        row = notable.sort_values("baseline_total_ns").iloc[-1]
        what, before, after = f"calls of {labels[row['node']]}", row["baseline_calls"], row["candidate_calls"]
    else:
        # Each vendor splits the same work into kernels in its own way.
        devices = {(*side.profile.ranks[["format", "device"]].fillna("").iloc[0],) for side in comparison.sides}
        what, before, after = "kernels", modules["baseline_kernels"].sum(), modules["candidate_kernels"].sum()
        if len(devices) > 1 or after >= _FEWER * before:
            return LessWork(places, None)
    counts = {"before": round(float(before), 1), "after": round(float(after), 1)}
    return LessWork(places, notice("less_work", remedy=None, what=what, unit=comparison.basis.unit, **counts))
