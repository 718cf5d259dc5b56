"""Two summaries made comparable: their modules matched, their ranks paired, and one meaning of a step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd

from msprof_cli.errors import InputError
from msprof_cli.schema import SIDE_NAMES
from msprof_cli.summary.model import Summary
from msprof_cli.summary.weights import StepWeights
from msprof_cli.trace.attribution import INFERRED
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.model import Ints
from msprof_cli.trace.tree import FIRST_MODULE_ID, ROOT, Tree

from .joint_tree import join_trees
from .kinds import shared_mix, with_shared_names
from .matching import SIDES, Match, match_modules
from .module_map import ModuleMap, Overrides
from .outline import Outline, outline_of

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
    summary: Summary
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
    def summaries(self) -> list[Summary]:
        return [side.summary for side in self.sides]

    @property
    def is_by_step(self) -> bool:
        return self.basis in (MARKERS, STEPS)

    @property
    def knows_launches(self) -> bool:
        """A side with no launch records, such as a kernel table, is not known to be free of waits on the host."""
        return all(side.summary.ranks["launch_share"].any() for side in self.sides)

    def mean(self, rows: pd.DataFrame, keys: Sequence[str], figures: Sequence[str]) -> pd.DataFrame:
        """Over the ranks. A rank that lacks a row counts as 0, unless all do."""
        sums = rows.groupby(list(keys), dropna=False, sort=False)[list(figures)].sum(min_count=1)
        return (sums / len(self.candidate.ranks)).reset_index()


def compare(summaries: Sequence[Summary], module_map: ModuleMap | None, threshold: float) -> Comparison:
    if all(summary.timeline["kind"].nunique() > 1 for summary in summaries):
        summaries = with_shared_names(summaries)
    outlines = [outline_of(summary) for summary in summaries]
    trees = [summary.tree for summary in summaries]
    overrides = module_map.resolve(trees) if module_map else Overrides()
    is_inferred = summaries[0].structure == INFERRED and not module_map
    matches = _same_paths(*trees) if is_inferred else match_modules(outlines, overrides, threshold)
    for entry in overrides.repeated:
        if module_map and not any(match.how == "manual" and match.baseline in entry.modules[0] for match in matches):
            cause = f"{entry.text!r} names several modules, and no pair of them lies under matched parents"
            raise InputError(module_map.path, cause, "Give more of each path, so that it names one module.")
    joint = join_trees(trees[0], trees[1], matches)
    basis, weights = _basis(summaries, outlines, matches)
    ranks = _paired_by_stage(*(summary.ranks for summary in summaries))
    sides = [Side(SIDE_NAMES[n], summaries[n], weights[n], joint.node_of[n], ranks[n]) for n in SIDES]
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
    summaries: Sequence[Summary], outlines: Sequence[Outline], matches: Sequence[Match]
) -> tuple[Basis, list[StepWeights]]:
    sources = {source for summary in summaries for source in summary.ranks["step_source"]}
    is_inferred = summaries[0].structure == INFERRED
    if sources == {"markers"} or ("capture" not in sources and (is_inferred or "period" in sources)):
        mix = shared_mix(summaries)
        return MARKERS if sources == {"markers"} else STEPS, [StepWeights.own_steps(one, mix) for one in summaries]
    if is_inferred and all(map(_is_one_step_if_undivided, summaries)) and sources != {"capture"}:
        return STEPS, [StepWeights.own_steps(summary) for summary in summaries]
    # Matches come parents first, so the first that holds most of the time is the root.
    before, after = (outline.time * 2 > outline.time[outline.children(ROOT)].sum() for outline in outlines)
    roots = (match for match in matches if before[match.baseline] and after[match.candidate] and not is_inferred)
    if root := next(roots, None):
        calls = [_calls_by_rank(summary, module) for summary, module in zip(summaries, root[:2], strict=True)]
        if all(counts.all() for counts in calls):
            weights = [StepWeights.counted(summary, counts) for summary, counts in zip(summaries, calls, strict=True)]
            return Basis("root calls", "per call", summaries[1].tree.names[root.candidate]), weights
    return WHOLE_CAPTURE, [StepWeights.counted(s, pd.Series(1, s.ranks["rank"].to_numpy())) for s in summaries]


def _is_one_step_if_undivided(summary: Summary) -> bool:
    """A capture with no period is one step if it holds one pass from embedding to head, or one update."""
    undivided = summary.ranks.loc[summary.ranks["step_source"] == "capture", "rank"]
    calls = {part: _calls_by_rank(summary, summary.tree.ids.get(part.label, -1))[undivided] for part in _ONCE_A_STEP}
    is_one_pass = (calls[Part.EMBEDDING] == 1) & (calls[Part.HEAD] == 1)
    return bool((is_one_pass | (calls[Part.OPTIMIZER] == 1)).all())


def _calls_by_rank(summary: Summary, module: int) -> "pd.Series[int]":
    rows = summary.module_steps
    return rows[rows["module"] == module].groupby("rank")["calls"].sum().reindex(summary.ranks["rank"], fill_value=0)
