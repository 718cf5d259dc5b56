"""Two sides' memory, like measure with like, and the limits on it."""

from collections.abc import Iterator, Sequence

import pandas as pd

from msprof_cli.compare.budget import MemoryLimit
from msprof_cli.compare.names import without_vendor
from msprof_cli.findings import Check
from msprof_cli.profile.memory_sides import MemorySide
from msprof_cli.schema import declared
from msprof_cli.words import size, spans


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
    """Modules match by their paths, without vendor affixes, and without a wrapper that only one side has."""
    sides = {"candidate_bytes": candidate, "baseline_bytes": baseline}
    both = pd.concat(rows[["path"]].assign(**{column: rows["size_bytes"]}) for column, rows in sides.items())
    shared = _module_names(baseline) & _module_names(candidate)

    def key(path: str) -> str:
        names = _plain_names(path)
        first = next((place for place, name in enumerate(names) if name in shared), 0)
        return "/".join(names[first:])

    both = both.assign(key=[key(path) for path in both["path"]])
    rows = both.groupby("key").agg({"path": "first", "baseline_bytes": "sum", "candidate_bytes": "sum"})
    rows = rows.astype({"baseline_bytes": "int64", "candidate_bytes": "int64"})
    rows["diff_bytes"] = rows["candidate_bytes"] - rows["baseline_bytes"]
    return rows.sort_values("diff_bytes", key=abs, ascending=False, kind="stable", ignore_index=True)


def _plain_names(path: str) -> list[str]:
    return [without_vendor(name) for name in path.split("/")]


def _module_names(rows: pd.DataFrame) -> set[str]:
    return {name for path in rows["path"] for name in _plain_names(path)}


def checks(limits: Sequence[MemoryLimit], baseline: MemorySide | None, candidate: MemorySide) -> Iterator[Check]:
    peak, before = candidate.highest["peak_allocated_bytes"], None
    lost = set(candidate.missing_ranks)
    if baseline:
        before = baseline.highest["peak_allocated_bytes"]
        lost |= set(baseline.ranks["rank"]) - set(candidate.ranks["rank"])
    if limits and lost:
        yield Check("ranks", "error", f"There is no peak for rank {spans(lost)}. Capture it again, or choose --ranks.")
    for limit in limits:
        if peak is None or (limit.max_ratio and not before):
            message = "A trace with no totals has no peak to limit. Capture with a newer PyTorch."
            yield Check("peak memory", "error", message)
            continue
        if limit.max_gib:
            message = f"peak memory is {size(peak)}, limit {limit.max_gib:g} GiB"
            yield Check("peak memory", "pass" if peak <= limit.max_gib * 2**30 else "fail", message)
        if limit.max_ratio and before:
            message = f"peak memory is {peak / before:.3f}x the baseline's, limit {limit.max_ratio:g}x"
            message += f": {size(before)} to {size(peak)}"
            yield Check("peak memory ratio", "pass" if peak <= limit.max_ratio * before else "fail", message)
