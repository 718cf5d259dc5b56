"""The small tables that stand for a profile, whether of one rank or of all."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.notices import Notice
from msprof_cli.profile.gaps import summed_places
from msprof_cli.profile.structures import AUTO
from msprof_cli.schema import declared
from msprof_cli.trace.marks import MarkOptions
from msprof_cli.trace.model import Need
from msprof_cli.trace.tree import Tree, rolled_up

PHASES = np.array(["forward", "backward"], object)
KIND_TIMES = ["compute_ns", "comm_ns", "copy_ns"]
MODULE_FIGURES = declared("modules", "module_steps").names(of_type="count[]")
MODULE_KEYS = ["rank", "module", "phase"]
_DETAILS = declared("modules", "details")
# How each figure is taken over several rows.
DETAIL_FIGURES = {
    name: {"min_ns": "min", "max_ns": "max"}.get(name, "sum")
    for name in [*_DETAILS.names(of_type="count"), *_DETAILS.names(of_type="float")]
    if name != "rank"
}
DETAIL_KEYS = ["module" if name == "path" else name for name in _DETAILS.names() if name not in DETAIL_FIGURES]
WORK_FIGURES = ["work_calls", "flops", "traffic_bytes", "saving_ns", "peer_wait_ns"]
NO_STEP = -1
TABLES = (
    "ranks",
    "module_steps",
    "category_steps",
    "timeline",
    "details",
    "syncs",
    "gaps",
    "gap_places",
    "collectives",
)


@dataclass(frozen=True)
class Selection:
    ranks: frozenset[int] | None = None
    steps: frozenset[int] | None = None
    instances: bool = False
    marks: MarkOptions = field(default_factory=MarkOptions)
    depth: int | None = None
    kind: str | None = None
    structure: str = AUTO
    needs: Need = Need.WORK
    both_structures: bool = False
    """For a baseline, which must serve whichever a later comparison needs."""


@dataclass
class Profile:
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
    gaps: pd.DataFrame
    gap_places: pd.DataFrame
    collectives: pd.DataFrame
    """A row for each collective, kept only until the ranks have been set against one another."""
    notices: list[Notice] = field(default_factory=list)
    inputs: list[Path] = field(default_factory=list)
    missing_ranks: list[int] = field(default_factory=list)
    """Ranks that the profile should have, but that could not be read."""
    marks: MarkOptions | None = None
    """Those that it was read with. A baseline from the first release does not say."""
    depth: int | None = None
    baseline_version: int | None = None
    """If it was read from a stored baseline."""

    @property
    def structure(self) -> str:
        return str(self.ranks["structure"].iloc[0])

    @property
    def is_first_release(self) -> bool:
        return self.baseline_version == 1

    def modules(self) -> pd.DataFrame:
        """Sums over the steps, in the tree's order, with a row too for each ancestor of a module that has one."""
        rows = self.module_steps.groupby(MODULE_KEYS, as_index=False)[MODULE_FIGURES].sum()
        rows["self_ns"] = rows[KIND_TIMES].sum(axis=1)
        rows = self._with_totals(rows)
        # Backward has no calls of its own, so it shows those of the forward pass that it belongs to.
        rows["calls"] = rows.groupby(["rank", "module"])["calls"].transform("sum")
        place = np.argsort(self.tree.preorder())[rows["module"]]
        return rows.iloc[np.lexsort((place, rows["phase"] != "forward", rows["rank"]))].reset_index(drop=True)

    def _with_totals(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Each rank's phase is rolled up apart from the others, as a column of one array."""
        column = rows.groupby(["rank", "phase"], sort=False).ngroup().to_numpy()
        columns = rows[["rank", "phase"]].drop_duplicates()
        present, own = np.zeros((2, len(self.tree), len(columns)), rows["self_ns"].to_numpy().dtype)
        present[rows["module"], column], own[rows["module"], column] = 1, rows["self_ns"]
        module, column = np.nonzero(rolled_up(self.tree.parents, present))
        totals = columns.iloc[column].assign(module=module, total_ns=rolled_up(self.tree.parents, own)[module, column])
        figures = rows.set_index(MODULE_KEYS).reindex(pd.MultiIndex.from_frame(totals[MODULE_KEYS]), fill_value=0)
        return figures.assign(total_ns=totals["total_ns"].to_numpy()).reset_index()

    def folded(self, levels: int | None) -> "Profile":
        """With the modules below a level merged into their ancestors."""
        if levels is None:
            return self
        tree = Tree()
        number = tree.absorb(self.tree, levels)
        kept = np.array(self.tree.depths) < levels
        steps = self.module_steps.assign(calls=self.module_steps["calls"] * kept[self.module_steps["module"]])
        steps, details, syncs, places = (
            rows.assign(module=number[rows["module"]]) for rows in (steps, self.details, self.syncs, self.gap_places)
        )
        return replace(
            self,
            tree=tree,
            depth=levels,
            module_steps=steps.groupby([*MODULE_KEYS, "step"], as_index=False).sum(),
            details=details.groupby(DETAIL_KEYS, as_index=False, dropna=False, sort=False).agg(DETAIL_FIGURES),
            syncs=syncs.groupby(["rank", "module", "name"], as_index=False).sum(),
            gap_places=summed_places(places),
        )


ByStructure = dict[str, Profile]
"""One profile, summarised by the modules of its marks, by inferred ones, or both."""


def merged(parts: Mapping[int, Profile]) -> Profile:
    """One profile from those of single ranks, by their numbers."""
    tree = Tree()
    numbers = [tree.absorb(part.tree) for part in parts.values()]
    tables: dict[str, Any] = {}
    for name in TABLES:
        pieces: list[pd.DataFrame] = [getattr(part, name) for part in parts.values()]
        rows = pd.concat([piece for piece in pieces if len(piece)] or pieces[:1], ignore_index=True)
        rows["rank"] = np.repeat(np.array(list(parts), np.int64), [len(piece) for piece in pieces])
        if "module" in rows:
            renumbered = [own[piece["module"].to_numpy()] for own, piece in zip(numbers, pieces, strict=True)]
            rows["module"] = np.concatenate(renumbered)
        tables[name] = rows
    return Profile(tree, **tables)
