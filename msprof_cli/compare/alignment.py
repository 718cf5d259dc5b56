"""Making two profiles comparable: one tree for their modules, a partner for each rank, and one meaning of a step."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from msprof_cli.arrays import Ints
from msprof_cli.compare.matching import BASELINE, Match, Outline, match_modules
from msprof_cli.compare.settings import ModuleMap, Overrides
from msprof_cli.compare.sizes import shared_mix
from msprof_cli.errors import InputError
from msprof_cli.profile.model import Profile
from msprof_cli.profile.weights import StepWeights
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.modules import INFERRED
from msprof_cli.trace.tree import FIRST_MODULE_ID, NO_MODULE_ID, OUTSIDE_ID, ROOT, Tree, paths_of

UNMATCHED = "none"
_ABSENT = -1


class Basis(NamedTuple):
    """What the figures of a comparison are given for."""

    kind: str
    unit: str
    """The words after a figure, as in "3 ms per step"."""
    root: str | None = None


MARKERS = Basis("step markers", "per step")
STEPS = Basis("steps", "per step")
WHOLE_CAPTURE = Basis("whole capture", "in the capture")


def match_same_paths(baseline: Tree, candidate: Tree) -> list[Match]:
    """Inferred paths mean the same everywhere, so a part that one side lacks has no look-alike."""
    paths = list(enumerate(baseline.paths))[FIRST_MODULE_ID:]
    return [Match(module, candidate.ids[path], "exact") for module, path in paths if path in candidate.ids]


def match_with_map(outlines: Sequence[Outline], module_map: ModuleMap | None, threshold: float) -> list[Match]:
    if module_map is None:
        return match_modules(outlines, Overrides(), threshold)
    overrides = module_map.resolve([outline.tree for outline in outlines])
    matches = match_modules(outlines, overrides, threshold)
    for entry in overrides.repeated:
        if not any(match.how == "manual" and match.baseline in entry.modules[BASELINE] for match in matches):
            cause = f"{entry.text!r} names several modules, and no pair of them lies under matched parents"
            raise InputError(module_map.path, cause, "Give more of each path, so that it names one module.")
    return matches


def join_trees(baseline: Tree, candidate: Tree, matches: Sequence[Match]) -> tuple[pd.DataFrame, tuple[Ints, Ints]]:
    """Hang the baseline's unmatched modules into the candidate's tree, where each module keeps its number.

    Returns a row for each node of that tree, parents first, and for each side the node of each of its modules.
    """
    matches = [Match(NO_MODULE_ID, NO_MODULE_ID, "exact"), Match(OUTSIDE_ID, OUTSIDE_ID, "exact"), *matches]
    node_of = np.full(len(baseline), _ABSENT)
    node_of[[match.baseline for match in matches]] = [match.candidate for match in matches]
    added = np.flatnonzero(node_of == _ABSENT)
    node_of[added] = len(candidate) + np.arange(len(added))
    added_parents = [ROOT if parent == ROOT else node_of[parent] for parent in np.array(baseline.parents)[added]]
    numbers = np.arange(len(candidate) + len(added))
    baseline_modules = np.full(len(numbers), _ABSENT)
    baseline_modules[node_of] = np.arange(len(baseline))
    hows = pd.Series({match.candidate: match.how for match in matches})
    scores = pd.Series({match.candidate: match.score for match in matches}, dtype=float)
    nodes = pd.DataFrame(
        {
            "baseline": baseline_modules,
            "candidate": np.where(numbers < len(candidate), numbers, _ABSENT),
            "name": np.array([*candidate.names, *(baseline.names[module] for module in added)], object),
            "parent": np.array([*candidate.parents, *added_parents], np.int64),
            "match": hows.reindex(range(len(numbers)), fill_value=UNMATCHED),
            "score": scores.reindex(range(len(numbers))),
        }
    )
    nodes["baseline_path"] = paths_of(baseline, nodes["baseline"])
    nodes["candidate_path"] = paths_of(candidate, nodes["candidate"])
    nodes["path"] = nodes["candidate_path"].where(nodes["candidate"] != _ABSENT, nodes["baseline_path"])
    nodes["compared_at"] = _comparing_nodes(nodes)
    return nodes, (node_of, np.arange(len(candidate)))


def _comparing_nodes(nodes: pd.DataFrame) -> Ints:
    """Where both sides have unmatched modules under a matched parent, as after fusion, only their sum compares."""
    is_alone, parents = (nodes["match"] == UNMATCHED).to_numpy(), nodes["parent"].tolist()
    anchors = np.arange(len(nodes))
    for node in np.flatnonzero(is_alone):
        anchors[node] = ROOT if parents[node] == ROOT else anchors[parents[node]]
    shared = np.intersect1d(anchors[nodes["candidate"] == _ABSENT], anchors[nodes["baseline"] == _ABSENT])
    return np.where(np.isin(anchors, shared) & (anchors != ROOT), anchors, np.arange(len(nodes)))


def pair_ranks(baseline: pd.DataFrame, candidate: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Each side's rank for each candidate rank. Pairs stay within a stage, if the baseline has all of the stages."""
    before, after = (ranks.groupby("stage")["rank"].agg(list) for ranks in (baseline, candidate))
    if after.empty or not after.index.isin(before.index).all():
        partners = _pair_by_number(baseline["rank"].tolist(), candidate["rank"].tolist())
    else:
        partners = pd.concat(_pair_by_number(before[stage], after[stage]) for stage in after.index).sort_index()
    return partners, partners.index.to_series()


def _pair_by_number(baseline: list[int], candidate: list[int]) -> pd.Series:
    """Candidate ranks that the baseline lacks take its spare ranks, or all its ranks, in turn."""
    spare = sorted({*baseline} - {*candidate}) or baseline
    partners = {rank: spare[turn % len(spare)] for turn, rank in enumerate(sorted({*candidate} - {*baseline}))}
    return pd.Series([partners.get(rank, rank) for rank in candidate], candidate)


def choose_basis(
    profiles: Sequence[Profile], outlines: Sequence[Outline], matches: Sequence[Match]
) -> tuple[Basis, list[StepWeights]]:
    """Steps where both sides mean the same by them, else calls of the root module, else whole captures."""
    sources = {source for profile in profiles for source in profile.ranks["step_source"]}
    is_inferred = profiles[0].structure == INFERRED
    if sources == {"markers"} or ("capture" not in sources and (is_inferred or "period" in sources)):
        basis, mixes = MARKERS if sources == {"markers"} else STEPS, shared_mix(profiles)
        return basis, [
            StepWeights.own_steps(profile, mixes[n] if mixes else None) for n, profile in enumerate(profiles)
        ]
    if is_inferred and sources != {"capture"} and all(map(_is_one_step_if_undivided, profiles)):
        return STEPS, [StepWeights.own_steps(profile) for profile in profiles]
    # Matches come parents first, so the first that holds most of the time is the root.
    before, after = (outline.size > outline.size[outline.children(ROOT)].sum() / 2 for outline in outlines)
    root = next((match for match in matches if before[match.baseline] and after[match.candidate]), None)
    if root and not is_inferred:
        calls = _calls_by_rank(profiles[0], root.baseline), _calls_by_rank(profiles[1], root.candidate)
        if all(counts.all() for counts in calls):
            basis = Basis("root calls", "per call", profiles[1].tree.names[root.candidate])
            return basis, list(map(StepWeights.counted, profiles, calls))
    return WHOLE_CAPTURE, whole_captures(profiles)


def whole_captures(profiles: Sequence[Profile]) -> list[StepWeights]:
    return [StepWeights.counted(profile, pd.Series(1, profile.ranks["rank"].to_numpy())) for profile in profiles]


def _is_one_step_if_undivided(profile: Profile) -> bool:
    """A capture with no period is one step if it holds one pass from embedding to head, or one update."""
    undivided = profile.ranks.loc[profile.ranks["step_source"] == "capture", "rank"]

    def runs_once(part: Part) -> "pd.Series[bool]":
        return _calls_by_rank(profile, profile.tree.ids.get(part.label, _ABSENT))[undivided] == 1

    return bool(((runs_once(Part.EMBEDDING) & runs_once(Part.HEAD)) | runs_once(Part.OPTIMIZER)).all())


def _calls_by_rank(profile: Profile, module: int) -> "pd.Series[int]":
    rows = profile.module_steps
    return rows[rows["module"] == module].groupby("rank")["calls"].sum().reindex(profile.ranks["rank"], fill_value=0)
