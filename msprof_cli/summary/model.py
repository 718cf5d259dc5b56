"""The small tables that stand for a profile, whether of one rank or of all."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from msprof_cli.trace.marks import MarkOptions
from msprof_cli.trace.tree import ROOT, Tree

PHASES = np.array(["forward", "backward"], object)
KIND_TIMES = ["compute_ns", "comm_ns", "copy_ns"]
MODULE_FIGURES = ["calls", "kernels", *KIND_TIMES, "idle_ns", "host_bound_ns", "peer_wait_ns"]
MODULE_KEYS = ["rank", "module", "phase"]
DETAIL_KEYS = [*MODULE_KEYS, "op", "inner_op", "kernel", "kind", "category", "op_type", "core", "dtype"]
DETAIL_FIGURES = {
    "calls": "sum",
    "total_ns": "sum",
    "min_ns": "min",
    "max_ns": "max",
    "op_calls": "sum",
    "inner_op_calls": "sum",
}
NO_STEP = -1
TABLES = ("ranks", "module_steps", "category_steps", "timeline", "details", "syncs", "collectives")


@dataclass(frozen=True)
class SummaryOptions:
    ranks: frozenset[int] | None = None
    steps: frozenset[int] | None = None
    instances: bool = False
    marks: MarkOptions = field(default_factory=MarkOptions)


@dataclass
class Summary:
    """Every table has a `rank` column. `module` is a number in `tree`, and `step` is the capture's own number."""

    tree: Tree
    ranks: pd.DataFrame
    module_steps: pd.DataFrame
    """`MODULE_FIGURES` by `MODULE_KEYS` and step. Work outside steps has `NO_STEP`."""
    category_steps: pd.DataFrame
    timeline: pd.DataFrame
    details: pd.DataFrame
    """`DETAIL_FIGURES` by `DETAIL_KEYS`."""
    syncs: pd.DataFrame
    collectives: pd.DataFrame
    """A row for each collective, kept only until the ranks have been set against one another."""
    warnings: list[str] = field(default_factory=list)
    inputs: list[Path] = field(default_factory=list)
    missing_ranks: list[int] = field(default_factory=list)
    """Ranks that the profile should have, but that could not be read."""

    def modules(self) -> pd.DataFrame:
        """Sums over the steps, in the tree's order, with a row too for each ancestor of a module that has one."""
        rows = self.module_steps.groupby(MODULE_KEYS, as_index=False)[MODULE_FIGURES].sum()
        rows["self_ns"] = rows[KIND_TIMES].sum(axis=1)
        rows = with_totals(rows, self.tree)
        # Backward has no calls of its own, so it shows those of the forward pass that it belongs to.
        rows["calls"] = rows.groupby(["rank", "module"])["calls"].transform("sum")
        place = np.argsort(self.tree.preorder())[rows["module"]]
        return rows.iloc[np.lexsort((place, rows["phase"] != "forward", rows["rank"]))].reset_index(drop=True)

    def folded(self, levels: int | None) -> "Summary":
        """With the modules below a level merged into their ancestors."""
        if levels is None:
            return self
        tree = Tree()
        number = tree.absorb(self.tree, levels)
        kept = np.array(self.tree.depths) < levels
        steps = self.module_steps.assign(calls=self.module_steps["calls"] * kept[self.module_steps["module"]])
        steps, details, syncs = (
            rows.assign(module=number[rows["module"]]) for rows in (steps, self.details, self.syncs)
        )
        return replace(
            self,
            tree=tree,
            module_steps=steps.groupby([*MODULE_KEYS, "step"], as_index=False).sum(),
            details=details.groupby(DETAIL_KEYS, as_index=False, dropna=False, sort=False).agg(DETAIL_FIGURES),
            syncs=syncs.groupby(["rank", "module", "name"], as_index=False).sum(),
        )


def with_totals(rows: pd.DataFrame, tree: Tree) -> pd.DataFrame:
    """Add `total_ns`: each module's `self_ns` and its descendants'. Work goes up the tree one level at a time."""
    parents, depths = np.array(tree.parents), np.array(tree.depths)
    rows = rows.assign(total_ns=rows["self_ns"])
    levels: dict[object, pd.DataFrame] = dict(list(rows.groupby(depths[rows["module"]])))
    done, carried = [rows.iloc[:0]], rows.iloc[:0]
    for depth in range(int(depths[rows["module"]].max(initial=-1)), ROOT, -1):
        level = pd.concat([levels.get(depth, done[0]), carried]).groupby(MODULE_KEYS, as_index=False).sum()
        done.append(level)
        zeros = dict.fromkeys(level.columns.difference([*MODULE_KEYS, "total_ns"]), 0)
        carried = level.assign(module=parents[level["module"]], **zeros)
    return pd.concat(done, ignore_index=True)


def merged(parts: Sequence[Summary], ranks: Sequence[int]) -> Summary:
    """One summary from those of single ranks, which get the given numbers."""
    tree = Tree()
    numbers = [tree.absorb(part.tree) for part in parts]
    tables = {}
    for name in TABLES:
        pieces: list[pd.DataFrame] = [getattr(part, name) for part in parts]
        rows = pd.concat([piece for piece in pieces if len(piece)] or pieces[:1], ignore_index=True)
        rows["rank"] = np.repeat(np.array(ranks, np.int64), [len(piece) for piece in pieces])
        if "module" in rows:
            rows["module"] = np.concatenate(
                [new[p["module"].to_numpy()] for new, p in zip(numbers, pieces, strict=True)]
            )
        tables[name] = rows
    return Summary(tree, **tables)  # type: ignore[arg-type]
