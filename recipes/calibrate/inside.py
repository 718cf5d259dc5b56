"""Both sides' kernels, in the few modules or categories that differ most."""

import pandas as pd

from msprof_cli.report.blocks import Block, Column, Table
from msprof_cli.schema import SIDE_NAMES
from msprof_cli.trace.categories import gist

from .figures import Figures
from .findings import SMALLEST_SHARE
from .side_by_side import mean_rows
from .sides import next_to, of_both

_MOST_OPENED = 3
_MOST_KERNELS = 5


def opened_modules(figures: Figures, ranked: pd.DataFrame) -> list[Block]:
    compared_at = figures.comparison.nodes["compared_at"].to_numpy()[figures.kernels["node"]]
    blocks: list[Block] = []
    for phase, node, module in _notable(figures, ranked.dropna())[["phase", "node", "module"]].itertuples(index=False):
        rows = figures.kernels[(compared_at == node) & (figures.kernels["phase"] == phase)].assign(node=node)
        rows = mean_rows(figures.comparison, rows)
        ops = [(_text(after) or _text(before)).split("::")[-1] for before, after in rows[of_both("op")].to_numpy()]
        blocks.append(_kernel_table(module, rows.assign(op=ops)))
    return blocks


def opened_categories(figures: Figures, ranked: pd.DataFrame) -> list[Block]:
    """With no modules to pair kernels by, each side's are listed from the heaviest down."""

    def heaviest_first(details: pd.DataFrame, category: str) -> pd.DataFrame:
        rows = details[details["category"] == category].rename(columns={"total_ns": "ns"})
        rows = figures.comparison.mean(rows.astype({"kernel": object}), ["kernel"], ["calls", "ns"])
        return rows.sort_values("ns", ascending=False, kind="stable", ignore_index=True).reset_index(names="place")

    return [
        _kernel_table(category, next_to([heaviest_first(own, category) for own in figures.details], ["place"]))
        for category in _notable(figures, ranked)["category"]
    ]


def _notable(figures: Figures, ranked: pd.DataFrame) -> pd.DataFrame:
    return ranked[ranked["diff_ns"].abs() >= SMALLEST_SHARE * figures.mean["candidate_ns"]].head(_MOST_OPENED)


def _kernel_table(place: str, rows: pd.DataFrame) -> Table:
    which = f" ({_MOST_KERNELS} of {len(rows)} rows)" if len(rows) > _MOST_KERNELS else ""
    rows = rows.head(_MOST_KERNELS).copy()
    columns = [Column("op", "op")] if any(rows.get("op", ())) else []
    for side in SIDE_NAMES:
        kernels = rows[[f"{side}_kernel", f"{side}_calls"]].to_numpy()
        rows[side] = [_text(name) and f"{round(calls, 1):g}x {gist(name)}" for name, calls in kernels]
        columns += [Column(side, f"{side} kernels"), Column(f"{side}_ns", "time")]
    return Table(f"Inside {place}{which}", rows, columns, whole=True, in_html=False)


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""
