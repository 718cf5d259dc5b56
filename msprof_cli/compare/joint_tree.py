"""Both sides' modules in one tree: the candidate's, with the baseline's own modules hung under their parents."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from msprof_cli.arrays import Ints
from msprof_cli.compare.matching import Match
from msprof_cli.profile.tables import paths_of
from msprof_cli.trace.tree import FIRST_MODULE_ID, NO_MODULE_ID, OUTSIDE_ID, ROOT, Tree

UNMATCHED = "none"


@dataclass(frozen=True)
class JointTree:
    nodes: pd.DataFrame
    """A row for each node, parents first. A candidate module keeps its number; -1 stands for a side that lacks one."""
    node_of: tuple[Ints, Ints]
    """For each side, the node of each of its modules."""


def join_trees(baseline: Tree, candidate: Tree, matches: Sequence[Match]) -> JointTree:
    matches = [*(Match(reserved, reserved, "exact") for reserved in (NO_MODULE_ID, OUTSIDE_ID)), *matches]
    node_of = np.full(len(baseline), -1)
    node_of[[match.baseline for match in matches]] = [match.candidate for match in matches]
    own = np.flatnonzero(node_of < 0)
    node_of[own] = len(candidate) + np.arange(len(own))
    count = len(candidate) + len(own)
    modules = np.full(count, -1)
    modules[node_of] = np.arange(len(baseline))
    own_parents = [ROOT if baseline.parents[module] == ROOT else node_of[baseline.parents[module]] for module in own]
    nodes = pd.DataFrame(
        {
            "baseline": modules,
            "candidate": np.where(np.arange(count) < len(candidate), np.arange(count), -1),
            "name": np.array([*candidate.names, *(baseline.names[module] for module in own)], object),
            "parent": np.array([*candidate.parents, *own_parents], np.int64),
            "match": pd.Series({match.candidate: match.how for match in matches}).reindex(
                range(count), fill_value=UNMATCHED
            ),
            "score": pd.Series({match.candidate: match.score for match in matches}, dtype=float).reindex(range(count)),
        }
    )
    nodes["baseline_path"] = paths_of(baseline, nodes["baseline"])
    nodes["candidate_path"] = paths_of(candidate, nodes["candidate"])
    nodes["path"] = nodes["candidate_path"].where(nodes["candidate"] >= 0, nodes["baseline_path"])
    nodes["compared_at"] = _common_parents(nodes)
    return JointTree(nodes, (node_of, np.arange(len(candidate))))


def _common_parents(nodes: pd.DataFrame) -> Ints:
    """Where both sides have modules of their own under a matched parent, as after fusion, only their sum compares."""
    matched, parents = (nodes["match"] != UNMATCHED).tolist(), nodes["parent"].tolist()
    anchor = list(range(len(nodes)))
    for node in range(FIRST_MODULE_ID, len(nodes)):
        if not matched[node]:
            anchor[node] = ROOT if parents[node] == ROOT else anchor[parents[node]]
    anchors, alone = np.array(anchor), ~np.array(matched)
    shared = np.intersect1d(anchors[alone & (nodes["baseline"] >= 0)], anchors[alone & (nodes["candidate"] >= 0)])
    return np.where(np.isin(anchors, shared) & (anchors != ROOT), anchors, np.arange(len(nodes)))
