"""Two profiles made comparable: their modules matched, their ranks paired, and one meaning of a step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from msprof_cli.arrays import Ints
from msprof_cli.compare.joint_tree import join_trees
from msprof_cli.compare.kinds import shared_mix, with_shared_names
from msprof_cli.compare.matching import SIDES, Match, match_modules
from msprof_cli.compare.module_map import ModuleMap, Overrides
from msprof_cli.compare.outline import Outline, outline_of
from msprof_cli.errors import InputError
from msprof_cli.profile.model import Profile
from msprof_cli.profile.weights import StepWeights
from msprof_cli.schema import SIDE_NAMES
from msprof_cli.trace.attribution import INFERRED
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.tree import FIRST_MODULE_ID, ROOT, Tree

_ONCE_A_STEP = (Part.EMBEDDING, Part.HEAD, Part.OPTIMIZER)


class Basis(NamedTuple):
    kind: str
    unit: str
    """As in "3 ms per step"."""
    root: str | None = None


MARKERS = Basis("step markers", "per step")
STEPS = Basis("steps", "per step")
WHOLE_CAPTURE = Basis("whole capture", "in the capture")


@dataclass(frozen=True)
class Side:
    name: str
    profile: Profile
    weights: StepWeights
    node_of: Ints
    ranks: pd.Series
    """For each candidate rank, the rank of this side that stands for it."""

    def paired(self, rows: pd.DataFrame) -> pd.DataFrame:
        """With each row once for each candidate rank that its rank stands for, and a `node` for a `module`."""
        rows = rows.reset_index() if "rank" in rows.index.names else rows
        if "module" in rows:
            rows = rows.assign(node=self.node_of[rows["module"]]).drop(columns="module")
        pairs = pd.DataFrame({"rank": self.ranks.index, "own_rank": self.ranks.to_numpy()})
        return pairs.merge(rows.rename(columns={"rank": "own_rank"}), on="own_rank").drop(columns="own_rank")


@dataclass(frozen=True)
class Comparison:
    baseline: Side
    candidate: Side
    nodes: pd.DataFrame
    basis: Basis

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.baseline, self.candidate

    @property
    def profiles(self) -> list[Profile]:
        return [side.profile for side in self.sides]

    @property
    def is_by_step(self) -> bool:
        return self.basis in (MARKERS, STEPS)

    @property
    def knows_launches(self) -> bool:
        """A side with no launch records, such as a kernel table, is not known to be free of waits on the host."""
        return all(side.profile.ranks["launch_share"].any() for side in self.sides)

    def mean(self, rows: pd.DataFrame, keys: Sequence[str], figures: Sequence[str]) -> pd.DataFrame:
        """Over the ranks. A rank that lacks a row counts as 0, unless all do."""
        sums = rows.groupby(list(keys), dropna=False, sort=False)[list(figures)].sum(min_count=1)
        return (sums / len(self.candidate.ranks)).reset_index()


def compare(profiles: Sequence[Profile], module_map: ModuleMap | None, threshold: float) -> Comparison:
    if all(profile.timeline["kind"].nunique() > 1 for profile in profiles):
        profiles = with_shared_names(profiles)
    outlines = [outline_of(profile) for profile in profiles]
    trees = [profile.tree for profile in profiles]
    overrides = module_map.resolve(trees) if module_map else Overrides()
    is_inferred = profiles[0].structure == INFERRED and not module_map
    matches = _same_paths(*trees) if is_inferred else match_modules(outlines, overrides, threshold)
    for entry in overrides.repeated:
        if module_map and not any(match.how == "manual" and match.baseline in entry.modules[0] for match in matches):
            cause = f"{entry.text!r} names several modules, and no pair of them lies under matched parents"
            raise InputError(module_map.path, cause, "Give more of each path, so that it names one module.")
    joint = join_trees(trees[0], trees[1], matches)
    basis, weights = _basis(profiles, outlines, matches)
    ranks = _paired_by_stage(*(profile.ranks for profile in profiles))
    sides = [Side(SIDE_NAMES[n], profiles[n], weights[n], joint.node_of[n], ranks[n]) for n in SIDES]
    return Comparison(sides[0], sides[1], joint.nodes, basis)


def _same_paths(baseline: Tree, candidate: Tree) -> list[Match]:
    """Inferred paths mean the same everywhere, so a part that one side lacks has no look-alike."""
    paths = list(enumerate(baseline.paths))[FIRST_MODULE_ID:]
    return [Match(module, candidate.ids[path], "exact") for module, path in paths if path in candidate.ids]


def _paired_by_stage(baseline: pd.DataFrame, candidate: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Within each stage, if the baseline has all of the candidate's stages."""
    before, after = (ranks.groupby("stage")["rank"].agg(list) for ranks in (baseline, candidate))
    if after.empty or not after.index.isin(before.index).all():
        return _paired_ranks(baseline["rank"].tolist(), candidate["rank"].tolist())
    pairs = [_paired_ranks(before[stage], after[stage]) for stage in after.index]
    return pd.concat(pair[0] for pair in pairs).sort_index(), pd.concat(pair[1] for pair in pairs).sort_index()


def _paired_ranks(baseline: list[int], candidate: list[int]) -> tuple[pd.Series, pd.Series]:
    """By number. Candidate ranks that the baseline lacks take its spare ranks, or all its ranks, in turn."""
    known = set(baseline)
    spare = sorted(known - {*candidate}) or baseline
    partners = {rank: spare[n % len(spare)] for n, rank in enumerate(sorted({*candidate} - known))}
    return pd.Series([partners.get(rank, rank) for rank in candidate], candidate), pd.Series(candidate, candidate)


def _basis(
    profiles: Sequence[Profile], outlines: Sequence[Outline], matches: Sequence[Match]
) -> tuple[Basis, list[StepWeights]]:
    sources = {source for profile in profiles for source in profile.ranks["step_source"]}
    is_inferred = profiles[0].structure == INFERRED
    if sources == {"markers"} or ("capture" not in sources and (is_inferred or "period" in sources)):
        mix = shared_mix(profiles)
        return MARKERS if sources == {"markers"} else STEPS, [StepWeights.own_steps(one, mix) for one in profiles]
    if is_inferred and all(map(_is_one_step_if_undivided, profiles)) and sources != {"capture"}:
        return STEPS, [StepWeights.own_steps(profile) for profile in profiles]
    # Matches come parents first, so the first that holds most of the time is the root.
    before, after = (outline.time * 2 > outline.time[outline.children(ROOT)].sum() for outline in outlines)
    roots = (match for match in matches if before[match.baseline] and after[match.candidate] and not is_inferred)
    if root := next(roots, None):
        calls = [_calls_by_rank(profile, module) for profile, module in zip(profiles, root[:2], strict=True)]
        if all(counts.all() for counts in calls):
            weights = [StepWeights.counted(profile, counts) for profile, counts in zip(profiles, calls, strict=True)]
            return Basis("root calls", "per call", profiles[1].tree.names[root.candidate]), weights
    return WHOLE_CAPTURE, [StepWeights.counted(s, pd.Series(1, s.ranks["rank"].to_numpy())) for s in profiles]


def _is_one_step_if_undivided(profile: Profile) -> bool:
    """A capture with no period is one step if it holds one pass from embedding to head, or one update."""
    undivided = profile.ranks.loc[profile.ranks["step_source"] == "capture", "rank"]
    calls = {part: _calls_by_rank(profile, profile.tree.ids.get(part.label, -1))[undivided] for part in _ONCE_A_STEP}
    is_one_pass = (calls[Part.EMBEDDING] == 1) & (calls[Part.HEAD] == 1)
    return bool((is_one_pass | (calls[Part.OPTIMIZER] == 1)).all())


def _calls_by_rank(profile: Profile, module: int) -> "pd.Series[int]":
    rows = profile.module_steps
    return rows[rows["module"] == module].groupby("rank")["calls"].sum().reindex(profile.ranks["rank"], fill_value=0)
