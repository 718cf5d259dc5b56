"""Both sides' kernels, in the few modules or categories that differ most."""

import numpy as np
import pandas as pd
from rapidfuzz.distance import Prefix

from msprof_cli.compare.figures import Figures
from msprof_cli.compare.side_by_side import mean_rows
from msprof_cli.compare.sides import difference, next_to, of_both
from msprof_cli.report.blocks import Column, Table
from msprof_cli.rules.wording import SMALLEST_SHARE
from msprof_cli.schema import SIDE_NAMES
from msprof_cli.trace.kernels.names import gist

_MOST_OPENED = 3
_MOST_KERNELS = 5
_MOSTLY = 0.9
_LONG_PREFIX = 12


def opened_modules(figures: Figures, ranked: pd.DataFrame) -> list[Table]:
    compared_at = figures.comparison.nodes["compared_at"].to_numpy()[figures.kernels["node"]]
    blocks: list[Table] = []
    for phase, node, module in _notable(figures, ranked.dropna())[["phase", "node", "module"]].itertuples(index=False):
        if (by_shape := _by_shape(figures, phase, node, module)) is not None:
            blocks.append(by_shape)
            continue
        rows = figures.kernels[(compared_at == node) & (figures.kernels["phase"] == phase)].assign(node=node)
        rows = mean_rows(figures.comparison, rows)
        rows = _apart_where_unsure(rows)
        ops = [(_text(after) or _text(before)).split("::")[-1] for before, after in rows[of_both("op")].to_numpy()]
        blocks.append(_kernel_table(module, rows.assign(op=ops)))
    return blocks


def _by_shape(figures: Figures, phase: str, node: int, module: str) -> Table | None:
    """Where nearly all of a module's time has a shape on both sides."""
    shapes, own = (
        rows[(rows["node"] == node) & (rows["phase"] == phase)] for rows in (figures.shapes, figures.mean_modules)
    )
    known, whole = shapes[of_both("ns")].sum().to_numpy(), own[of_both("self_ns")].sum().to_numpy()
    if not ((known >= _MOSTLY * whole) & (known > 0)).all():
        return None
    pairs = shapes[of_both("shape")].to_numpy()
    rows = shapes.assign(shape=[" to ".join(dict.fromkeys(filter(_text, pair))) for pair in pairs])
    which = f" ({_MOST_KERNELS} of {len(rows)} rows)" if len(rows) > _MOST_KERNELS else ""
    columns = [Column("category", "kernels"), Column("shape", "shape")]
    columns += [*(Column(f"{side}_ns", side) for side in SIDE_NAMES), Column("diff_ns", "diff", signed=True)]
    return Table(f"Inside {module}{which}", rows.head(_MOST_KERNELS), columns, whole=True)


def _apart_where_unsure(rows: pd.DataFrame) -> pd.DataFrame:
    """Of several kernels of one op and category, only their times would say which is which, so they are not paired."""
    before, after = (rows[name].map(_text).map(gist) for name in of_both("kernel"))
    is_renamed = rows[of_both("kernel")].notna().all(axis=1) & (before != after)
    is_unsure = is_renamed & (
        is_renamed.groupby([rows["category"], rows["candidate_op"].fillna("")]).transform("sum") > 1
    )
    alone = [
        rows[is_unsure].assign(**{str(name): None for name in rows if str(name).startswith(side)})
        for side in SIDE_NAMES[::-1]
    ]
    rows = pd.concat([rows[~is_unsure], *alone]).astype(dict.fromkeys(of_both("ns", "calls"), float))
    return rows.iloc[np.argsort(-difference(rows, "ns").abs().to_numpy(), kind="stable")]


def _distinct_parts(names: list[str]) -> list[str]:
    """Libraries tell their kernels apart at the end of long names."""
    others = [{other for other in names if other != name} for name in names]
    shared = [
        max((Prefix.similarity(name, other) for other in own), default=0)
        for name, own in zip(names, others, strict=True)
    ]
    cuts = [name.rfind("_", 0, length) for name, length in zip(names, shared, strict=True)]
    return [f"{name[:4]}…{name[cut:]}" if cut > _LONG_PREFIX else name for name, cut in zip(names, cuts, strict=True)]


def opened_categories(figures: Figures, ranked: pd.DataFrame) -> list[Table]:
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
        names = _distinct_parts([gist(_text(name)) for name in rows[f"{side}_kernel"]])
        rows[side] = [
            name and f"{round(calls, 1):g}x {name}" for name, calls in zip(names, rows[f"{side}_calls"], strict=True)
        ]
        columns += [Column(side, f"{side} kernels"), Column(f"{side}_ns", "time")]
    return Table(f"Inside {place}{which}", rows, columns, whole=True, in_html=False)


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""
