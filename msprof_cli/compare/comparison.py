"""Two profiles set against each other. Each figure is worked out once, for the report, the findings and the gate."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from msprof_cli.catalogue import Phrase, phrase
from msprof_cli.compare import alignment, counterparts, why
from msprof_cli.compare.alignment import MARKERS, STEPS, UNMATCHED, WHOLE_CAPTURE, Basis
from msprof_cli.compare.kinds import kinds_without_start, list_kinds, timed_alike, with_shared_names
from msprof_cli.compare.likeness import DOUBTS
from msprof_cli.compare.matching import SIDES, outline_of
from msprof_cli.compare.settings import ModuleMap
from msprof_cli.compare.sides import MODULE_SUMS, Side, most_different_first, next_to, of_both, ratio, with_difference
from msprof_cli.compare.sizes import shared_mix, sized_alike
from msprof_cli.compare.work import side_cut_short, work_differences
from msprof_cli.notices import Notice, notice
from msprof_cli.profile.model import TIMELINE_PARTS, Profile
from msprof_cli.profile.peers import knows_waits
from msprof_cli.profile.request import AnyPath
from msprof_cli.profile.roofline import roofline_of
from msprof_cli.profile.steady import steady_part
from msprof_cli.profile.tables import unique_labels
from msprof_cli.schema import SIDE_NAMES
from msprof_cli.trace.modules import INFERRED
from msprof_cli.trace.tree import FIRST_MODULE_ID, NO_MODULE_ID

WALL_PARTS = dict(zip(TIMELINE_PARTS, ("compute", "exposed communication", "exposed copies", "idle"), strict=True))
# Under this share of the baseline's calls, the candidate does less work; it has not just lost a call at an edge.
_FEWER_CALLS = 0.9
# Fewer calls of a module are told beside the ratio only if it holds this share of the baseline's time.
_NOTABLE_SHARE = 0.05


def compare(
    profiles: Sequence[Profile],
    module_map: ModuleMap | None,
    threshold: float,
    chips: tuple[AnyPath | None, AnyPath | None] = (None, None),
    *,
    only_steady: bool = True,
    allow_different_work: bool = False,
) -> "Comparison":
    """The baseline comes first, in `profiles` and in `chips`, which stand in for those that the captures name."""
    captured = with_shared_names(timed_alike(profiles)) if only_steady else profiles
    profiles = sized_alike(list(map(steady_part, captured)) if only_steady else captured)
    baseline, candidate = profiles
    outlines = [outline_of(baseline), outline_of(candidate)]
    if baseline.structure == INFERRED and not module_map:
        matches = alignment.match_same_paths(baseline.tree, candidate.tree)
    else:
        matches = alignment.match_with_map(outlines, module_map, threshold)
    nodes, node_of = alignment.join_trees(baseline.tree, candidate.tree, matches)
    basis, weights = alignment.choose_basis(profiles, outlines, matches)
    if basis == WHOLE_CAPTURE:  # Totals compare only if they hold every step.
        profiles = captured
        weights = alignment.whole_captures(profiles)
    ranks = alignment.pair_ranks(baseline.ranks, candidate.ranks)
    rooflines = [roofline_of(profiles[n].ranks, chips[n]) for n in SIDES]
    sides = [
        Side(SIDE_NAMES[n], profiles[n], captured[n], weights[n], node_of[n], ranks[n], rooflines[n]) for n in SIDES
    ]
    knows_chips = all(rooflines) or (_is_same_device(profiles) and not any(chips))
    return Comparison(sides, nodes, basis, knows_chips, allow_different_work)


def _is_same_device(profiles: Sequence[Profile]) -> bool:
    columns = ["device", "cube_cores", "cube_mhz"]
    before, after = (profile.ranks[columns].iloc[0].dropna().to_dict() for profile in profiles)
    # Ascend's parts share one name, so that alone does not show them to be the same.
    return before == after and any(value and "Ascend" not in str(value) for value in before.values())


class Comparison:
    """Its tables are per step, with a column for each side. A `node` is a row of `nodes`, the joint tree."""

    def __init__(
        self, sides: Sequence[Side], nodes: pd.DataFrame, basis: Basis, knows_chips: bool, allow_different_work: bool
    ) -> None:
        self._allows_different_work = allow_different_work
        self.sides, self.nodes, self.basis = sides, nodes, basis
        self.baseline, self.candidate = sides
        self.profiles = [side.profile for side in sides]
        self.knows_chips = knows_chips
        """Both chips are known, or they are one device, so hardware can be told from efficiency."""
        self.is_by_step = basis in (MARKERS, STEPS)
        mixes = shared_mix(self.profiles) if self.is_by_step else None
        self.paired_kinds: list[str] = mixes[0]["kind"].unique().tolist() if mixes else []
        """Empty where the steps are compared as they come."""
        self.knows_launches = all(profile.ranks["launch_share"].any() for profile in self.profiles)
        """A side with no launch records, such as a kernel table, is not known to be free of waits on the host."""
        self.knows_idle_causes = self.knows_launches and not any(
            profile.baseline_version == 1 for profile in self.profiles
        )
        self.labels = unique_labels(nodes["name"].tolist(), nodes["parent"].tolist())
        self.stages = self.candidate.profile.ranks.set_index("rank")["stage"]

        # These tables have rows for each rank.
        ranks = with_difference(next_to([side.rank_rows() for side in sides], ["rank"]))
        self.ranks = ranks.assign(ratio=ratio(ranks, "ns"), wall_ratio=ratio(ranks, "wall_ns"))
        categories = next_to([side.category_rows() for side in sides], ["rank", "category"]).fillna(0)
        self.categories = most_different_first(with_difference(categories).assign(ratio=ratio(categories, "ns")))
        modules = _module_rows(sides, nodes)
        self.cells = why.split_cells(sides, modules, knows_chips)
        self.modules = why.with_parts(modules, self.cells)

        # These are means over the ranks.
        self.means = {str(column): float(mean) for column, mean in self.ranks.mean().items()}
        figures = [*of_both(*MODULE_SUMS), "diff_ns", *why.PARTS]
        self.mean_modules = self.mean_over_ranks(self.modules, ["phase", "node"], figures)
        self.parts = {part: float(self.mean_modules[part].sum()) for part in why.PARTS}

    def mean_over_ranks(self, rows: pd.DataFrame, keys: Sequence[str], figures: Sequence[str]) -> pd.DataFrame:
        return self.candidate.mean_over_ranks(rows, keys, figures)

    def mean_of_both(self, figure: str) -> tuple[float, float]:
        """The baseline's and the candidate's mean of a figure in `ranks`."""
        return self.means[f"baseline_{figure}"], self.means[f"candidate_{figure}"]

    @cached_property
    def other_work(self) -> Phrase | None:
        """How the sides' work differs, if it does."""
        if self.has_summary:
            return phrase("other_work.summary")
        facts = work_differences(self.sides, self.shapes, are_whole=self.basis == WHOLE_CAPTURE)
        before, after = (int(profile.timeline.groupby("rank").size().max()) for profile in self.profiles)
        if self.is_by_step and not self.paired_kinds:
            old_kinds, new_kinds = map(list_kinds, self.profiles)
            facts.insert(0, phrase("other_work.kinds", before=old_kinds, after=new_kinds))
        elif self.basis == WHOLE_CAPTURE and before != after:
            facts.insert(0, phrase("other_work.steps", before=before, after=after))
        elif self.basis == WHOLE_CAPTURE and self.places_called_less:
            facts.insert(0, phrase("other_work.fewer_calls"))
        if not facts:
            return None
        if side := side_cut_short(self.sides):
            return phrase("other_work.cut_short", side=side.name, facts=facts)
        return phrase("other_work.doubted" if facts[0].name in DOUBTS else "other_work.says", facts=facts)

    @property
    def speaks_of_speed(self) -> bool:
        """Only the same work can be faster or slower, unless the user says otherwise."""
        return (self._allows_different_work and not self.has_summary) or self.other_work is None

    @property
    def has_summary(self) -> bool:
        return any(profile.is_summary for profile in self.profiles)

    @cached_property
    def kinds_short_of_wall(self) -> tuple[set[str], set[str]]:
        """For each side, the kinds of step whose wall time lacks idle time that the other side's holds, or could."""
        before, after = map(kinds_without_start, self.profiles)
        baseline = self.baseline.profile
        if baseline.lacks_wall_time:
            return set(baseline.timeline["kind"]), set()
        if self.candidate.profile.lacks_wall_time:
            return set(), set(self.candidate.profile.timeline["kind"])
        if baseline.predates_marks and self.basis == MARKERS and not self.candidate.profile.predates_marks:
            return before, after - before
        if not self.paired_kinds:
            return (set(), set()) if bool(before) == bool(after) else (before, after)
        return (before - after) & {*self.paired_kinds}, (after - before) & {*self.paired_kinds}

    @property
    def has_like_wall(self) -> bool:
        """Whether the two wall times can be set against each other as a whole."""
        for profile, kinds in zip(self.profiles, self.kinds_short_of_wall, strict=True):
            wall_ns = profile.timeline["wall_ns"]
            if wall_ns[profile.timeline["kind"].isin(kinds)].sum() > wall_ns.sum() / 2:
                return False
        return True

    @cached_property
    def matched_share(self) -> float | None:
        """The share of both sides' time inside modules that is in matched ones."""
        inside = self.modules[self.modules["node"] != NO_MODULE_ID]
        time = inside[of_both("self_ns")].sum(axis=1)
        return float(time[inside["match"] != UNMATCHED].sum() / time.sum()) if time.sum() else None

    @cached_property
    def side_hiding_waits(self) -> Side | None:
        """The side whose waiting for peers passes for transfer, if the other side records its own."""
        for side, other in (self.sides, self.sides[::-1]):
            hides_waits = self.means[f"{side.name}_comm_ns"] and not knows_waits(side.profile)
            if hides_waits and other.profile.ranks["waited_ns"].any():
                return side
        return None

    @property
    def compares_waits(self) -> bool:
        return self.side_hiding_waits is None

    @cached_property
    def causes(self) -> pd.DataFrame:
        """The parts of wall time, as means over the ranks."""
        times = {f"{side}_ns": [self.ranks[f"{side}_{part}"].mean() for part in WALL_PARTS] for side in SIDE_NAMES}
        return most_different_first(with_difference(pd.DataFrame({"cause": list(WALL_PARTS.values()), **times})))

    @cached_property
    def idle(self) -> pd.DataFrame:
        """Idle time by cause, as means over the ranks. The cause that grew most comes first."""
        tables = [side.mean_step.idle.rename_axis("cause").reset_index(name="ns") for side in self.sides]
        rows = with_difference(next_to(tables, ["cause"]).fillna(0))
        return rows.sort_values("diff_ns", ascending=False, ignore_index=True)

    @cached_property
    def ops(self) -> pd.DataFrame:
        return counterparts.op_rows(self.sides)

    @cached_property
    def kernels(self) -> pd.DataFrame:
        return counterparts.kernel_rows(self.sides)

    @cached_property
    def shapes(self) -> pd.DataFrame:
        return counterparts.shape_rows(self.sides)

    def mean_pairs(self, rows: pd.DataFrame) -> pd.DataFrame:
        """Rows of `ops` or `kernels` as means over the ranks, the most different first."""
        names = [column for column in of_both("op", "kernel") if column in rows]
        figures = [column for column in of_both("calls", "kernel_calls", "ns") if column in rows]
        means = self.mean_over_ranks(rows, ["phase", "node", "category", *names], [*figures, "diff_ns"])
        return most_different_first(means.astype(dict.fromkeys(names, object)))

    @cached_property
    def _called_less(self) -> pd.DataFrame:
        rows = self.mean_modules
        rows = rows[(rows["node"] >= FIRST_MODULE_ID) & (rows["phase"] == "forward")]
        return rows[rows["candidate_calls"] < _FEWER_CALLS * rows["baseline_calls"]]

    @cached_property
    def places_called_less(self) -> set[tuple[int, str]]:
        """The nodes and phases of the matched modules that the candidate calls less often."""
        rows = self.mean_modules
        is_in_baseline = (rows["phase"] == "forward") | (rows["baseline_total_ns"] > 0)
        rows = rows[rows["node"].isin(self._called_less["node"]) & is_in_baseline]
        return set(zip(rows["node"].tolist(), rows["phase"].tolist(), strict=True))

    @cached_property
    def less_work(self) -> Notice | None:
        """Fewer calls may be fusing, or work that is left out."""
        modules, fewer = self.mean_modules, self._called_less
        notable = fewer[fewer["baseline_total_ns"] >= _NOTABLE_SHARE * modules["baseline_self_ns"].sum()]
        if len(notable):
            row = notable.sort_values("baseline_total_ns").iloc[-1]
            what = phrase("other_work.calls", module=self.labels[row["node"]])
            before, after = row[of_both("calls")]
        else:
            # Each vendor splits the same work into kernels in its own way.
            devices = {tuple(profile.ranks[["format", "device"]].fillna("").iloc[0]) for profile in self.profiles}
            what = phrase("other_work.kernels")
            before, after = modules["baseline_kernels"].sum(), modules["candidate_kernels"].sum()
            hides_kernels = (self.candidate.details["category"] == "graph replay").any()
            if len(devices) > 1 or hides_kernels or after >= _FEWER_CALLS * before:
                return None
        before, after = round(float(before), 1), round(float(after), 1)
        return notice("less_work", what=str(what), unit=self.basis.unit, before=before, after=after)

    def label_places(self, rows: pd.DataFrame) -> list[str]:
        """A short name for the node and phase of each row."""
        labels = []
        for node, phase in zip(rows["node"].tolist(), rows["phase"].tolist(), strict=True):
            label = self.labels[node]
            if phase == "backward":
                label += " (bwd)"
            if (node, phase) in self.places_called_less:
                label += " (fewer calls)"
            labels.append(label)
        return labels


def _module_rows(sides: Sequence[Side], nodes: pd.DataFrame) -> pd.DataFrame:
    rows = next_to([side.module_rows() for side in sides], ["rank", "node", "phase"])
    is_reserved = rows["node"] == NO_MODULE_ID
    for side in SIDE_NAMES:
        # A side that has the module on this rank, but not in this phase, spent no time there.
        has_module = rows[f"{side}_self_ns"].notna().groupby([rows["rank"], rows["node"]]).transform("any")
        has_module |= is_reserved
        figures = [f"{side}_{name}" for name in MODULE_SUMS]
        rows.loc[has_module, figures] = rows.loc[has_module, figures].fillna(0)
        rows.loc[is_reserved, f"{side}_calls"] = np.nan
    row_nodes = nodes.iloc[rows["node"]].reset_index(drop=True)
    is_on_both = rows[of_both("self_ns")].notna().all(axis=1)
    rows = with_difference(rows, "self_ns").assign(
        match=row_nodes["match"].where(is_on_both, UNMATCHED),
        score=row_nodes["score"].where(is_on_both),
        ratio=ratio(rows, "total_ns"),
        compared_at=nodes["path"].to_numpy()[row_nodes["compared_at"]],
    )
    return most_different_first(rows)
