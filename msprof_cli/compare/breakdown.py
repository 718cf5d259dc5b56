"""The figures that people are shown of a comparison: where the difference lies, from the whole step down to kernels."""

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from msprof_cli.arrays import Mask
from msprof_cli.catalogue import Phrase, cause_name
from msprof_cli.compare.alignment import UNMATCHED
from msprof_cli.compare.comparison import WALL_PARTS, Comparison
from msprof_cli.compare.counterparts import split_unsure_pairs
from msprof_cli.compare.results import no_module_rows
from msprof_cli.compare.sides import difference, next_to, of_both, ratio, with_difference
from msprof_cli.compare.why import EXPLAINED_PARTS, MOSTLY_KNOWN
from msprof_cli.findings import SMALLEST_SHARE
from msprof_cli.profile.coverage import mean_share
from msprof_cli.profile.details import THE_REST
from msprof_cli.profile.stages import imbalance
from msprof_cli.schema import SIDE_NAMES
from msprof_cli.trace.host import HOST_CAUSES, Cause
from msprof_cli.trace.tree import FIRST_MODULE_ID, ROOT, rolled_up

# Modules tell where the difference lies if this share of their time is matched; otherwise kernel categories do.
_MOSTLY_MATCHED = 0.5
# So many places are named in the answer and opened below it, which keeps both to one screen.
_MOST_PLACES = 3
# More bars, or bars for a smaller share of the step, would crowd the waterfall.
_MOST_BARS = 6
_SMALLEST_BAR = 0.005
_TIMES = of_both("ns")


class Inside(NamedTuple):
    """Both sides' shapes, or else their kernels, in one module or category."""

    place: str
    rows: pd.DataFrame
    is_by_shape: bool = False


class Breakdown:
    """Its figures are means over the ranks. Each is worked out only if a view asks for it."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.is_by_module = (comparison.matched_share or 0) >= _MOSTLY_MATCHED
        self.module_shares = [mean_share(profile, "module_share") for profile in comparison.profiles]
        self._notable_wall_ns = SMALLEST_SHARE * comparison.means["candidate_wall_ns"]
        self._notable_device_ns = SMALLEST_SHARE * comparison.means["candidate_ns"]

    @cached_property
    def uneven_stages(self) -> Phrase | None:
        return imbalance(self.comparison.candidate.profile, self.comparison.candidate.weights)

    @property
    def is_explained(self) -> bool:
        """Some work is known, and it accounts for enough of the step to be worth a word."""
        return max(abs(self.comparison.parts[part]) for part in EXPLAINED_PARTS) >= self._notable_device_ns > 0

    @property
    def recoverable_ns(self) -> float:
        """The part of the growth in device time that is lost efficiency, or 0 if that is little."""
        before, after = self.comparison.mean_of_both("ns")
        lost_ns = min(self.comparison.parts["efficiency_ns"], after - before)
        return lost_ns if lost_ns >= self._notable_device_ns else 0

    def largest_causes(self) -> "pd.Series[float]":
        return self._largest(self.comparison.causes.set_index("cause")["diff_ns"])

    def largest_places(self) -> "pd.Series[float]":
        if self.is_by_module:
            return self._largest(self.modules.set_index("module")["diff_ns"])
        return self._largest(self.categories.set_index("category")["diff_ns"].add_suffix(" kernels"))

    def _largest(self, differences: "pd.Series[float]") -> "pd.Series[float]":
        return differences[differences.abs() >= max(self._notable_wall_ns, 1)].head(_MOST_PLACES)

    @cached_property
    def parts_waits(self) -> bool:
        """A module is not to blame for the time that its collectives spend waiting for a late rank."""
        growth_ns = difference(self.comparison.mean_modules, "peer_wait_ns").sum()
        return bool(abs(growth_ns) >= self._notable_wall_ns and self.comparison.compares_waits)

    @cached_property
    def modules(self) -> pd.DataFrame:
        """Self times, which add up to the difference in device time. Modules that compare only as a sum are pooled."""
        nodes, means = self.comparison.nodes, self.comparison.mean_modules
        times, waits = (means[of_both(figure)].set_axis(_TIMES, axis=1) for figure in ("self_ns", "peer_wait_ns"))
        if self.parts_waits:
            times = times - waits
        compared_at = nodes["compared_at"].to_numpy()[means["node"]]
        pooled = compared_at[(compared_at != means["node"]) & times.any(axis=1)]
        rows = times.groupby([means["phase"], compared_at]).sum(min_count=1)
        rows = rows.rename_axis(["phase", "node"]).reset_index()
        rows["module"] = self.comparison.label_places(rows)
        rows["match"] = np.where(rows["node"].isin(pooled), "pooled", nodes["match"].to_numpy()[rows["node"]])
        rows.loc[rows["node"] < FIRST_MODULE_ID, "match"] = ""
        if self.parts_waits:
            label = "(waiting for peers)"
            rows.loc[len(rows)] = {"phase": "", "node": ROOT, "module": label, "match": "", **waits.sum()}
        return _rank_by_size(with_difference(rows[rows[_TIMES].any(axis=1)]))

    @property
    def has_matches(self) -> bool:
        return not self.modules["match"].isin([UNMATCHED, ""]).all()

    @cached_property
    def categories(self) -> pd.DataFrame:
        rows = self.comparison.categories
        return _rank_by_size(self.comparison.mean_over_ranks(rows, ["category"], [*_TIMES, "diff_ns"]))

    def causes(self) -> pd.DataFrame:
        """The parts of wall time, each followed by its notable parts at a greater `depth`."""
        comparison, rows = self.comparison, []
        host_bound, waiting = comparison.mean_of_both("host_bound_ns"), comparison.mean_of_both("peer_wait_ns")
        for cause, before, after in comparison.causes[["cause", *_TIMES]].itertuples(index=False):
            if not (before or after):
                continue
            rows.append((cause, 0, before, after))
            notable_ns = SMALLEST_SHARE * max(before, after)
            if cause == WALL_PARTS["idle_ns"] and comparison.knows_launches and max(host_bound) >= notable_ns:
                rows += [("of which host bound", 1, *host_bound), *self._host_causes()]
            if cause == WALL_PARTS["exposed_comm_ns"] and comparison.compares_waits and max(waiting) >= notable_ns:
                rows.append(("of which waiting for peers", 1, *waiting))
        return with_difference(pd.DataFrame(rows, columns=["cause", "depth", *_TIMES]))

    def _host_causes(self) -> list[tuple[str, int, float, float]]:
        """There are none where it is all launch overhead, which is what host bound usually means."""
        rows = self.comparison.idle
        rows = rows[rows["cause"].isin(HOST_CAUSES) & (rows[_TIMES].max(axis=1) >= self._notable_wall_ns)]
        if not self.comparison.knows_idle_causes or {*rows["cause"]} <= {Cause.LAUNCH_BOUND.label}:
            return []
        return [(cause_name(cause), 2, before, after) for cause, before, after in rows[["cause", *_TIMES]].to_numpy()]

    def stages(self) -> pd.DataFrame:
        by_stage = self.comparison.ranks.set_index("rank").groupby(self.comparison.stages)
        return by_stage[of_both("compute_ns", "bubble_ns")].mean().reset_index()

    def no_module(self) -> pd.DataFrame | None:
        """The time outside modules, if it is notable and some of it has a known purpose."""
        rows = no_module_rows(self.comparison)
        is_notable = rows[_TIMES].sum().max() >= self._notable_device_ns
        return rows if is_notable and {*rows["purpose"]} - {THE_REST} else None

    def unmatched(self) -> pd.DataFrame:
        """The outermost modules that have no match, with what is inside them."""
        nodes, means = self.comparison.nodes, self.comparison.mean_modules
        alone = nodes.index[nodes["match"] == UNMATCHED]
        means = means[means["node"].isin(alone.difference(nodes.index[nodes["parent"].isin(alone)]))]
        rows = pd.DataFrame(
            {
                "module": self.comparison.label_places(means),
                "side": np.where(means["baseline_total_ns"].isna(), "candidate", "baseline"),
                "self_ns": means[of_both("self_ns")].sum(axis=1),
                "total_ns": means[of_both("total_ns")].sum(axis=1),
            }
        )
        return rows[rows["total_ns"] > 0].sort_values("total_ns", ascending=False)

    def insides(self) -> list[Inside]:
        """The few modules or categories that differ most, opened up."""
        rows = self.modules.dropna() if self.is_by_module else self.categories
        rows = rows[rows["diff_ns"].abs() >= self._notable_device_ns].head(_MOST_PLACES)
        if self.is_by_module:
            return list(map(self._open_module, rows["module"], rows["node"], rows["phase"]))
        return list(map(self._open_category, rows["category"]))

    def _open_module(self, label: str, node: int, phase: str) -> Inside:
        comparison = self.comparison
        shapes, means = (
            rows[(rows["node"] == node) & (rows["phase"] == phase)]
            for rows in (comparison.shapes, comparison.mean_modules)
        )
        known, whole = shapes[_TIMES].sum().to_numpy(), means[of_both("self_ns")].sum().to_numpy()
        if ((known >= MOSTLY_KNOWN * whole) & (known > 0)).all():
            return Inside(label, shapes, is_by_shape=True)
        kernels = comparison.kernels
        compared_at = comparison.nodes["compared_at"].to_numpy()[kernels["node"]]
        kernels = kernels[(compared_at == node) & (kernels["phase"] == phase)].assign(node=node)
        return Inside(label, split_unsure_pairs(comparison.mean_pairs(kernels)))

    def _open_category(self, category: str) -> Inside:
        """With no modules to pair kernels by, each side's are listed from the heaviest down."""
        tables = []
        for side in self.comparison.sides:
            rows = side.details[side.details["category"] == category].rename(columns={"total_ns": "ns"})
            rows = side.mean_over_ranks(rows.astype({"kernel": object}), ["kernel"], ["calls", "ns"])
            rows = rows.sort_values("ns", ascending=False, kind="stable", ignore_index=True)
            tables.append(rows.reset_index(names="place"))
        return Inside(category, next_to(tables, ["place"]))

    def waterfall(self) -> list[tuple[str, float]]:
        """The changes that lead from the baseline's wall time to the candidate's."""
        bars = []
        for cause, diff_ns in self.comparison.causes[["cause", "diff_ns"]].itertuples(index=False):
            if cause == WALL_PARTS["compute_ns"] and self.compute_parts:
                bars += self.compute_parts
                cause, diff_ns = f"other {cause}", diff_ns - sum(part_ns for _, part_ns in self.compute_parts)
            if round(diff_ns):
                bars.append((cause, diff_ns))
        return bars

    @cached_property
    def compute_parts(self) -> list[tuple[str, float]]:
        """The modules whose compute kernels differ most, or the kernel categories where modules say little."""
        comparison = self.comparison
        before, after = comparison.baseline.details, comparison.candidate.details
        rows = pd.concat([before.assign(diff_ns=-before["total_ns"]), after.assign(diff_ns=after["total_ns"])])
        rows = rows[rows["kind"] == "compute"]
        is_in_modules = rows.loc[rows["node"] >= FIRST_MODULE_ID, "total_ns"].sum() > rows["total_ns"].sum() / 2
        if is_in_modules and self.is_by_module:
            rows["node"] = comparison.nodes["compared_at"].to_numpy()[rows["node"]]
            sums = rows.groupby(["node", "phase"], as_index=False)[["diff_ns"]].sum()
            diffs = sums["diff_ns"] / len(comparison.ranks)
            labels = comparison.label_places(sums)
            diffs.index = pd.Index(labels) + np.where(self._is_as_listed(labels, diffs), "", ", compute only")
        else:
            diffs = rows.groupby("category")["diff_ns"].sum().add_suffix(" kernels") / len(comparison.ranks)
        largest = diffs[diffs.abs() > _SMALLEST_BAR * comparison.means["candidate_wall_ns"]].abs().nlargest(_MOST_BARS)
        return [(str(name), diff_ns) for name, diff_ns in diffs[largest.index].sort_values(ascending=False).items()]

    def tree(self) -> pd.DataFrame:
        """The nodes that take time in each phase. `includes` is what a total has beyond its row of `modules`."""
        rows = pd.concat(map(self._tree_of_phase, ("forward", "backward")), ignore_index=True)
        labels = self.comparison.label_places(rows)
        is_parent = pd.MultiIndex.from_frame(rows[["node", "phase"]]).isin(
            pd.MultiIndex.from_frame(rows[["parent", "phase"]])
        )
        is_same = self._is_as_listed(labels, rows["total_diff_ns"])
        includes = np.select([is_same, is_parent], ["", "with children"], "with waiting" if self.parts_waits else "")
        return rows.assign(path=rows["node"], includes=includes, known_as=pd.Series([[label] for label in labels]))

    def _is_as_listed(self, labels: Iterable[str], diffs: "pd.Series[float]") -> Mask:
        """Whether each is the figure that `modules` has under that name. Any other figure needs another name."""
        listed = self.modules.groupby("module")["diff_ns"].sum().reindex(list(labels))
        return np.isclose(listed, diffs.astype(float).fillna(0), atol=0.5)

    def _tree_of_phase(self, phase: str) -> pd.DataFrame:
        """A node's size is the larger side's self time, with its descendants'."""
        nodes, means = self.comparison.nodes, self.comparison.mean_modules
        rows = nodes[["name", "parent", "match"]].join(means[means["phase"] == phase].set_index("node"))
        parents = rows["parent"].tolist()
        size_ns = rolled_up(parents, rows[of_both("self_ns")].max(axis=1).fillna(0).to_numpy())
        depths: list[int] = []
        for parent in parents:
            depths.append(0 if parent == ROOT else depths[parent] + 1)
        rows = rows.assign(
            match=rows["match"].where(rows.index >= FIRST_MODULE_ID),
            node=rows.index,
            phase=phase,
            depth=depths,
            size_ns=size_ns,
            total_diff_ns=difference(rows, "total_ns"),
            ratio=ratio(rows, "total_ns"),
        )
        return rows[(size_ns > 0) | (rows[of_both("total_ns")].sum(axis=1) > 0)]

    def kernels(self) -> pd.DataFrame:
        return self.comparison.mean_pairs(self.comparison.kernels)

    def differences_by_rank(self) -> pd.DataFrame:
        ranks = self.comparison.ranks
        return pd.concat(
            pd.DataFrame({"rank": ranks["rank"], "cause": label, "diff_ns": difference(ranks, part)})
            for part, label in {**WALL_PARTS, "peer_wait_ns": "waiting for peers"}.items()
            if part == "compute_ns" or difference(ranks, part).any()
        )

    def waiting_by_rank(self) -> pd.DataFrame:
        ranks = self.comparison.ranks
        return pd.concat(
            pd.DataFrame({"rank": ranks["rank"], "part": f"{side} {label}", "time_ns": ranks[f"{side}_{part}"]})
            for part, label in (("idle_ns", "idle"), ("exposed_comm_ns", "communication"))
            for side in SIDE_NAMES
        )


def _rank_by_size(rows: pd.DataFrame) -> pd.DataFrame:
    """The most different row comes first, and of those that differ alike, the heaviest."""
    order = np.lexsort((-rows["candidate_ns"].fillna(0), -rows["diff_ns"].abs()))
    return rows.iloc[order].reset_index(drop=True)
