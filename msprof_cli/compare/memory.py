"""Two sides' memory, like measure with like, and the limits on it."""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
import pandas as pd

from msprof_cli.catalogue import phrase
from msprof_cli.compare.alignment import join_trees
from msprof_cli.compare.matching import Outline, match_modules
from msprof_cli.compare.names import parse
from msprof_cli.compare.settings import MemoryLimit, Overrides
from msprof_cli.findings import Check
from msprof_cli.profile.memory.side import MemorySide
from msprof_cli.schema import SIDE_NAMES, declared
from msprof_cli.trace.tree import ROOT, Tree, rolled_up


def measure_rows(baseline: MemorySide, candidate: MemorySide) -> pd.DataFrame:
    rows = []
    for measure in (name for name in candidate.highest if name.endswith("_bytes")):
        before, after = baseline.highest[measure], candidate.highest[measure]
        diff = None if before is None or after is None else after - before
        ratio = after / before if before and after is not None and min(before, after) >= 0 else None
        rows.append(
            {"measure": measure, "baseline_bytes": before, "candidate_bytes": after, "diff_bytes": diff, "ratio": ratio}
        )
    return declared("memory", "measures").frame(rows)


def holder_rows(baseline: pd.DataFrame, candidate: pd.DataFrame) -> pd.DataFrame:
    """What each module holds at the peak on each side. The modules match as in `calibrate`, but never fuzzily."""
    paths = [*baseline["path"], *candidate["path"]]
    holders = sorted({parse(path.rpartition("/")[2]).tokens for path in paths})
    outlines = [_holder_outline(rows, holders) for rows in (baseline, candidate)]
    trees = [outline.tree for outline in outlines]
    nodes, node_of = join_trees(trees[0], trees[1], match_modules(outlines, Overrides(), threshold=1))
    sizes = {
        f"{side}_bytes": rows["size_bytes"].groupby(side_nodes[rows["path"].map(tree.ids)]).sum()
        for side, rows, tree, side_nodes in zip(SIDE_NAMES, (baseline, candidate), trees, node_of, strict=True)
    }
    rows = nodes[["path"]].join(pd.DataFrame(sizes).fillna(0).astype("int64"), how="inner")
    rows["diff_bytes"] = rows["candidate_bytes"] - rows["baseline_bytes"]
    # Rows that differ alike are ordered by their names' words, so that vendor affixes do not move them.
    words = rows["path"].map(lambda path: [parse(name).tokens for name in path.split("/")])
    rows = rows.loc[words.sort_values(kind="stable").index]
    return rows.sort_values("diff_bytes", key=abs, ascending=False, kind="stable", ignore_index=True)


def _holder_outline(rows: pd.DataFrame, holders: list[tuple[str, ...]]) -> Outline:
    """With no kernels to go by, a module's work is which `holders` inside it have its bytes."""
    tree = Tree()
    modules = [reduce(tree.add, path.split("/"), ROOT) for path in rows["path"]]
    held = np.zeros((len(tree), len(holders)))
    columns = [holders.index(parse(tree.names[module]).tokens) for module in modules]
    np.add.at(held, (modules, columns), rows["size_bytes"].to_numpy(float))
    held = rolled_up(tree.parents, held)
    sizes = held.sum(axis=1)
    return Outline(tree, np.ones(len(tree)), sizes, held / np.maximum(sizes, 1)[:, None], np.zeros(len(tree), bool))


def checks(limits: Sequence[MemoryLimit], baseline: MemorySide | None, candidate: MemorySide) -> Iterator[Check]:
    peak, before = candidate.highest["peak_allocated_bytes"], None
    lost = set(candidate.missing_ranks)
    if baseline:
        before = baseline.highest["peak_allocated_bytes"]
        lost |= set(baseline.ranks["rank"]) - set(candidate.ranks["rank"])
    if limits and lost:
        yield Check("ranks", "error", str(phrase("memory_gate.lost_ranks", ranks=lost)))
    for limit in limits:
        if peak is None or (limit.max_ratio and not before):
            yield Check("peak memory", "error", str(phrase("memory_gate.no_totals")))
            continue
        if limit.max_gib:
            message = phrase("memory_gate.peak", peak=peak, limit=limit.max_gib)
            yield Check("peak memory", "pass" if peak <= limit.max_gib * 2**30 else "fail", str(message))
        if limit.max_ratio and before:
            message = phrase("memory_gate.ratio", ratio=peak / before, limit=limit.max_ratio, before=before, peak=peak)
            yield Check("peak memory ratio", "pass" if peak <= limit.max_ratio * before else "fail", str(message))


def purpose_rows(baseline: MemorySide, candidate: MemorySide) -> pd.DataFrame:
    """Empty unless both sides have purposes."""
    sizes = {}
    for name, side in zip(SIDE_NAMES, (baseline, candidate), strict=True):
        rows = side.tables["purposes"]
        sizes[f"{name}_bytes"] = rows[rows["rank"] == side.highest["rank"]].set_index("purpose")["size_bytes"]
    if any(own.empty for own in sizes.values()):
        return declared("memory", "purpose_pairs").frame()
    rows = pd.DataFrame(sizes).fillna(0).astype("int64").rename_axis("purpose").reset_index()
    rows["diff_bytes"] = rows["candidate_bytes"] - rows["baseline_bytes"]
    return rows.sort_values("diff_bytes", key=abs, ascending=False, kind="stable", ignore_index=True)
