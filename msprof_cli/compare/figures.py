"""All the figures of a comparison, worked out once for the findings, the gate and the views."""

from functools import cached_property

import pandas as pd

from msprof_cli.compare import per_step, side_by_side, tables
from msprof_cli.compare.comparison import Comparison
from msprof_cli.compare.less_work import LessWork, less_work
from msprof_cli.compare.shapes import shape_rows
from msprof_cli.compare.sides import difference, next_to
from msprof_cli.compare.why import PARTS, Chips, split_cells, with_parts
from msprof_cli.profile.mean_step import MeanStep
from msprof_cli.profile.request import AnyPath
from msprof_cli.profile.roofline import roofline_of
from msprof_cli.profile.tables import unique_labels


class Figures:
    def __init__(self, comparison: Comparison, chips: tuple[AnyPath | None, AnyPath | None] = (None, None)) -> None:
        self.comparison, sides = comparison, comparison.sides
        self.modules = tables.module_rows([per_step.modules(side) for side in sides], comparison.nodes)
        self.ranks = tables.rank_rows([per_step.ranks(side) for side in sides])
        self.causes = tables.cause_rows(self.ranks)
        self.categories = tables.category_rows([per_step.categories(side) for side in sides])
        self.details = [per_step.details(side) for side in sides]
        self.chips = _chips(comparison, chips)
        self.cells = split_cells(self.details, self.modules, self.chips)
        self.modules = with_parts(self.modules, self.cells)
        self.ops = side_by_side.op_rows(self.details)
        self.kernels = side_by_side.kernel_rows(self.details)
        self.matched_share = tables.matched_share(self.modules)
        self.mean: dict[str, float] = {str(name): float(value) for name, value in self.ranks.mean().items()}
        """The columns of `ranks`."""
        self.mean_modules = comparison.mean(
            self.modules, ["phase", "node"], [*tables.MODULE_FIGURES, "diff_ns", *PARTS]
        )
        self.parts = {part: float(self.mean_modules[part].sum()) for part in PARTS}

    def excess(self, figure: str) -> float:
        return self.mean[f"candidate_{figure}"] - self.mean[f"baseline_{figure}"]

    @cached_property
    def labels(self) -> list[str]:
        nodes = self.comparison.nodes
        return unique_labels(nodes["name"].tolist(), nodes["parent"].tolist())

    @cached_property
    def profiles(self) -> list[MeanStep]:
        """Each side, as the rules on one profile see it."""
        sides = zip(self.comparison.sides, (self.chips.baseline, self.chips.candidate), strict=True)
        return [MeanStep(one.profile, one.weights, one.ranks.value_counts(normalize=True), chip) for one, chip in sides]

    @cached_property
    def stages(self) -> "pd.Series[int]":
        """Of the candidate's ranks. Null outside a pipeline."""
        return self.comparison.candidate.profile.ranks.set_index("rank")["stage"]

    @cached_property
    def idle(self) -> pd.DataFrame:
        sides = [profile.idle.rename_axis("cause").reset_index(name="ns") for profile in self.profiles]
        rows = next_to(sides, ["cause"]).fillna(0)
        return rows.assign(diff_ns=difference(rows, "ns")).sort_values("diff_ns", ascending=False, ignore_index=True)

    @property
    def knows_idle_causes(self) -> bool:
        return self.comparison.knows_launches and not any(one.is_first_release for one in self.comparison.profiles)

    @cached_property
    def shapes(self) -> pd.DataFrame:
        return shape_rows(self.details, self.comparison)

    @cached_property
    def less_work(self) -> LessWork:
        return less_work(self.comparison, self.mean_modules, self.labels)

    def label(self, rows: pd.DataFrame) -> list[str]:
        pairs = zip(rows["node"].tolist(), rows["phase"].tolist(), strict=True)
        fewer = self.less_work.places
        return [
            self.labels[node] + " (bwd)" * (phase == "backward") + " (fewer calls)" * ((node, phase) in fewer)
            for node, phase in pairs
        ]


def _chips(comparison: Comparison, given: tuple[AnyPath | None, AnyPath | None]) -> Chips:
    ranks = [profile.ranks for profile in comparison.profiles]
    devices = {(*own[["device", "cube_cores", "cube_mhz"]].astype(object).fillna("").iloc[0],) for own in ranks}
    # Ascend's parts share one name, so that alone does not show them to be the same.
    is_same = len(devices) == 1 and any(value and "Ascend" not in str(value) for value in devices.pop())
    return Chips(roofline_of(ranks[0], given[0]), roofline_of(ranks[1], given[1]), is_same and not any(given))
