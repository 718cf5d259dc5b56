"""A profile: the small tables that stand for a capture, merged from the sums of its ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.arrays import Arrays, Ints, Mask, Texts
from msprof_cli.notices import Notice
from msprof_cli.replay.rank_graph import RankGraph
from msprof_cli.schema import declared
from msprof_cli.trace.calls import StagePattern
from msprof_cli.trace.marks import OWN_RANGES, MarkOptions
from msprof_cli.trace.model import SUMMARY_FORMATS
from msprof_cli.trace.modules import INFERRED, MARKS, Structure
from msprof_cli.trace.opening import is_layer_name
from msprof_cli.trace.rank import RankOptions
from msprof_cli.trace.tree import ROOT, Tree, rolled_up

AUTO = "auto"
NO_STEP = -1
KIND_TIMES = ["compute_ns", "comm_ns", "copy_ns"]
TIMELINE_PARTS = ["compute_ns", "exposed_comm_ns", "exposed_copy_ns", "idle_ns"]
MODULE_KEYS = ["rank", "module", "phase"]
MODULE_FIGURES = declared("modules", "module_steps").names(of_type="count[]")
PLACE_KEYS = ["module", "cause", "op", "call", "site", "steady"]
WORK_FIGURES = ["work_calls", "flops", "traffic_bytes", "saving_ns", "peer_wait_ns"]

_DETAILS = declared("modules", "details")
_DETAIL_NUMBERS = [*_DETAILS.names(of_type="count"), *_DETAILS.names(of_type="float")]
DETAIL_FIGURES = {name: "sum" for name in _DETAIL_NUMBERS if name not in ("rank", "batch")} | {
    "min_ns": "min",
    "max_ns": "max",
}
"""How each figure is taken over several rows."""
DETAIL_KEYS = ["module" if name == "path" else name for name in _DETAILS.names() if name not in DETAIL_FIGURES]

TABLES = ("ranks", "module_steps", "category_steps", "timeline", "details", "syncs", "gaps", "gap_places")
BY_STEP = ("module_steps", "category_steps", "timeline")
_PHASES = np.array(["forward", "backward"], object)


def phase_names(backward: Mask) -> Texts:
    return _PHASES[backward.astype(np.int8)]


@dataclass(frozen=True)
class Selection(RankOptions):
    """What the user chose of a profile."""

    ranks: frozenset[int] | None = None
    depth: int | None = None
    structure: str = AUTO


@dataclass(frozen=True)
class RankSums:
    """One rank's part of each table of a profile, as a worker returns it."""

    tree: Tree
    facts: dict[str, Any]
    """Its row of `ranks`."""
    tables: dict[str, Arrays]
    notices: list[Notice]
    stage_pattern: StagePattern | None


@dataclass(frozen=True)
class KeptModules:
    """The modules of the kept work. Siblings are always kept apart, or a model's layers would run together."""

    tree: Tree
    module: Ints
    backward: Mask


@dataclass(frozen=True)
class KeptSteps:
    """What a worker keeps of some steps. Each table has step, start and end, on a clock that all ranks share."""

    steps: Arrays
    work: Arrays
    """In order of their starts. Also device, stream, and the row of `descriptions`."""
    descriptions: Arrays
    gaps: Arrays
    """Also cause. A gap with several causes is cut into a span for each."""
    modules: dict[str, KeptModules]
    """By structure."""


@dataclass(frozen=True)
class KeptGraph:
    """What a worker keeps of some steps, for replaying them."""

    graph: RankGraph
    calls: Arrays
    """What pairs each of the graph's calls with its partners."""
    description: Ints
    """For each piece of the graph's work, its row of `descriptions`."""
    descriptions: Arrays
    epoch_ns: int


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
    notices: list[Notice] = field(default_factory=list)
    inputs: list[Path] = field(default_factory=list)
    missing_ranks: list[int] = field(default_factory=list)
    """Ranks that the profile should have, but that could not be read."""
    marks: MarkOptions | None = None
    """The options that it was read with. A baseline of version 1 may not say."""
    depth: int | None = None
    baseline_version: int | None = None
    """Set if it was read from a stored baseline."""
    kept_steps: dict[int, KeptSteps] = field(default_factory=dict)
    """By rank, if the command asked for them. A stored baseline has none."""
    graphs: dict[int, KeptGraph] = field(default_factory=dict)
    """Likewise."""
    lacks_wall_time: bool = False
    """Its wall time lacks the idle time between its steps' markers, as that of a baseline of version 1 can."""

    @property
    def structure(self) -> Structure:
        return MARKS if self.ranks["structure"].iloc[0] == MARKS else INFERRED

    @property
    def predates_marks(self) -> bool:
        """It is a baseline from before a step's wall time covered its mark."""
        return self.baseline_version in (1, 2)

    @property
    def has_modules(self) -> bool:
        return bool(self.tree.children[ROOT])

    @property
    def opened_paths(self) -> set[str]:
        return {path for paths in self.ranks["opened"] for path in paths}

    @property
    def has_own_ranges(self) -> bool:
        """Whether its modules are ranges that the program opened for ends of its own."""
        return self.structure == MARKS and any(OWN_RANGES in markers for markers in self.ranks["markers"])

    @property
    def is_simulated(self) -> bool:
        return bool(self.ranks["simulated"].any())

    @property
    def is_summary(self) -> bool:
        """It knows only each kernel's calls and total time."""
        return bool(self.ranks["format"].isin(SUMMARY_FORMATS).any())

    @property
    def stages(self) -> dict[int, int]:
        """By rank. Empty outside a pipeline."""
        known = self.ranks.dropna(subset="stage")
        return dict(zip(known["rank"].tolist(), known["stage"].tolist(), strict=True))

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
        has_row, self_ns = np.zeros((2, len(self.tree), len(columns)), rows["self_ns"].to_numpy().dtype)
        has_row[rows["module"], column] = 1
        self_ns[rows["module"], column] = rows["self_ns"]
        module, column = np.nonzero(rolled_up(self.tree.parents, has_row))
        keys = pd.MultiIndex.from_frame(columns.iloc[column].assign(module=module)[MODULE_KEYS])
        figures = rows.set_index(MODULE_KEYS).reindex(keys, fill_value=0)
        return figures.assign(total_ns=rolled_up(self.tree.parents, self_ns)[module, column]).reset_index()

    def folded(self, levels: int | None) -> "Profile":
        """With the modules below a level merged into their ancestors."""
        if levels is None:
            return self
        return replace(self._without(np.array(self.tree.depths) >= levels), depth=levels)

    def closed(self) -> "Profile":
        """With the layers that were inferred inside marked modules merged into those."""
        tree, opened = self.tree, self.opened_paths
        if not opened:
            return self
        is_inferred = np.zeros(len(tree), np.bool_)
        for module, (name, parent) in enumerate(zip(tree.names, tree.parents, strict=True)):
            if parent != ROOT:
                is_inferred[module] = is_inferred[parent] or (tree.paths[parent] in opened and is_layer_name(name))
        return replace(
            self._without(is_inferred), ranks=self.ranks.assign(opened=self.ranks["opened"].map(lambda _: []))
        )

    def _without(self, is_merged: Mask) -> "Profile":
        tree = Tree()
        new_number = tree.absorb(self.tree, is_merged)

        def renumbered(rows: pd.DataFrame) -> pd.DataFrame:
            return rows.assign(module=new_number[rows["module"]])

        is_kept = ~is_merged
        steps = self.module_steps.assign(calls=self.module_steps["calls"] * is_kept[self.module_steps["module"]])
        details = renumbered(self.details).groupby(DETAIL_KEYS, as_index=False, dropna=False, sort=False)
        places = renumbered(self.gap_places).groupby(["rank", *PLACE_KEYS], as_index=False, dropna=False, sort=False)
        return replace(
            self,
            tree=tree,
            module_steps=renumbered(steps).groupby([*MODULE_KEYS, "step"], as_index=False).sum(),
            details=details.agg(DETAIL_FIGURES),
            syncs=renumbered(self.syncs).groupby(["rank", "module", "name", "steady"], as_index=False).sum(),
            gap_places=places.sum(),
        )


def stack_ranks(tables: Mapping[int, Arrays]) -> pd.DataFrame:
    """One table from those of single ranks, with their numbers in a column."""
    names = list(next(iter(tables.values())))
    lengths = [len(table[names[0]]) for table in tables.values()]
    columns = {name: np.concatenate([table[name] for table in tables.values()]) for name in names}
    return pd.DataFrame({"rank": np.repeat(np.array(list(tables), np.int64), lengths)} | columns, copy=False)
