"""A finding for each of the largest differences that no known cause accounts for, from its work and its shapes."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from msprof_cli.compare.figures import Figures
from msprof_cli.compare.sides import difference
from msprof_cli.compare.why import PARTS
from msprof_cli.findings import Finding
from msprof_cli.profile.roofline import ALIGNMENT, MATRIX_CATEGORIES, odd_sides
from msprof_cli.trace.tree import NO_MODULE_ID
from msprof_cli.words import duration

_MOST_EXPLAINED = 3
_MUCH_SLOWER = 1.5
_WORDS = {
    "work_ns": ("more_work", "{} is asked to do more work"),
    "hardware_ns": ("slower_chip", "{} is slower because the chip is, on paper"),
    "efficiency_ns": ("less_efficient", "{}: same work, lower efficiency, cause unknown"),
    "unexplained_ns": ("slower", "{} is slower, and the captures do not say why"),
}


def slow_shapes(figures: Figures) -> Iterator[Finding]:
    """One matrix shape that takes far longer for each call than the two chips' peaks account for."""
    rows = figures.shapes
    if rows.empty or not figures.chips.are_comparable:
        return
    rows = rows[rows["category"].isin(MATRIX_CATEGORIES) & (rows["baseline_shape"] == rows["candidate_shape"])]
    rows = rows[(rows["baseline_flops"] > 0) & (rows["candidate_flops"] > 0) & (rows["baseline_ns"] > 0)]
    cells = figures.comparison.mean(figures.cells, ["node", "phase", "category"], ["baseline_ns", *PARTS[:2]])
    slowing = 1 + cells["hardware_ns"] / (cells["baseline_ns"] + cells["work_ns"])
    rows = rows.merge(cells[["node", "phase", "category"]].assign(slowing=slowing.fillna(1)))
    expected = rows["baseline_ns"] * rows["slowing"] * rows["candidate_flops"] / rows["baseline_flops"]
    rows = rows.assign(cost=rows["candidate_ns"] - expected)[rows["candidate_ns"] > _MUCH_SLOWER * expected]
    worst = rows.nlargest(_MOST_EXPLAINED, "cost")
    for label, row in zip(figures.label(worst), worst.to_dict("records"), strict=True):
        odd = odd_sides(row["candidate_shape"]) if row["category"] == "matmul" else []
        rates = [row[f"{side}_flops"] / row[f"{side}_ns"] / 1000 for side in ("baseline", "candidate")]
        times = f"{duration(row['baseline_ns'])} to {duration(row['candidate_ns'])}"
        evidence = [f"{times}: {rates[0]:.3g} to {rates[1]:.3g} TFLOP/s"]
        evidence += [f"{' and '.join(odd)}: not a multiple of {ALIGNMENT}"] * bool(odd)
        message = f"The {row['category']} of shape {row['candidate_shape'].replace(',', ', ')} in {label} is slow"
        path = figures.comparison.nodes["path"][row["node"]]
        yield Finding(
            "misaligned" if odd else "slow_shape", [], message, cost_ns=row["cost"], path=path, evidence=evidence
        )


def largest_differences(figures: Figures, found: Sequence[Finding]) -> Iterator[Finding]:
    rows, paths = figures.mean_modules, figures.comparison.nodes["path"]
    rows = rows.assign(diff_ns=rows["diff_ns"] - difference(rows, "peer_wait_ns"))
    rows = rows[rows["baseline_self_ns"].notna() & rows["candidate_self_ns"].notna() & (rows["node"] != NO_MODULE_ID)]
    worst = rows[rows["diff_ns"] > 0].nlargest(_MOST_EXPLAINED, "diff_ns")
    of_slow_ranks = sum((one.cost_ns or 0) * len(one.ranks) for one in found) / len(figures.ranks)
    for label, row in zip(figures.label(worst), worst.to_dict("records"), strict=True):
        path = paths[row["node"]]
        known = sum(one.cost_ns or 0 for one in found if one.path == path and one.kind != "host_bound")
        known += of_slow_ranks
        if known < row["diff_ns"] / 2:
            kind, words = _WORDS[max(PARTS, key=lambda part: row[part])]
            evidence = [
                f"{duration(row['baseline_self_ns'])} to {duration(row['candidate_self_ns'])}: {parts_text(row)}"
            ]
            evidence += _changed_shape(figures.shapes, row)
            yield Finding(kind, [], words.format(label), cost_ns=row["diff_ns"], path=path, evidence=evidence)


def parts_text(parts: Any) -> str:
    names = dict(zip(PARTS, ("work", "hardware", "efficiency", "unexplained"), strict=True))
    largest = max(abs(parts[part]) for part in PARTS)
    told = [part for part in PARTS if abs(parts[part]) > largest / 200]
    return ", ".join(f"{duration(parts[part], signed=True)} {names[part]}" for part in told)


def _changed_shape(shapes: pd.DataFrame, place: Any) -> list[str]:
    rows = shapes[(shapes["node"] == place["node"]) & (shapes["phase"] == place["phase"])]
    rows = rows.dropna(subset=["baseline_shape", "candidate_shape"])
    changed = rows[(rows["baseline_shape"] != rows["candidate_shape"]) & rows["category"].isin(MATRIX_CATEGORIES)]
    return [
        f"{row.category}: shape {row.baseline_shape} became {row.candidate_shape}"
        for row in changed.head(1).itertuples()
    ]


def other_work(figures: Figures) -> str | None:
    """In words, how the two sides' matmuls differ, if they do."""
    sides = [rows[rows["category"] == "matmul"] for rows in figures.details]
    if not all(rows["total_ns"][rows["shape"].notna()].sum() > 0.9 * rows["total_ns"].sum() > 0 for rows in sides):
        return None
    before, after = (rows.groupby("dtype")["flops"].sum() for rows in sides)
    has_backward = [(rows["phase"] == "backward").any() for rows in sides]
    facts = []
    # Unfused attention is matmuls on one side only.
    whole = [rows["flops"][rows["category"].isin(MATRIX_CATEGORIES)].sum() for rows in figures.details]
    if not before.sum() or not after.sum():
        return None
    if min(abs(after.sum() / before.sum() - 1), abs(whole[1] / whole[0] - 1)) > 0.05:
        ratio = after.sum() / before.sum()
        facts.append(f"the candidate's matmuls have {ratio:{'.2f' if ratio >= 0.1 else '.2g'}}x the FLOPs")
        matmuls = figures.shapes[figures.shapes["category"] == "matmul"].dropna(
            subset=["baseline_shape", "candidate_shape"]
        )
        changed = matmuls[matmuls["baseline_shape"] != matmuls["candidate_shape"]].nlargest(1, "candidate_flops")
        facts += [
            f"a shape (batch, M, N, K) of {row.baseline_shape} became {row.candidate_shape}"
            for row in changed.itertuples()
        ]
    if has_backward[0] != has_backward[1]:
        facts.append(f"only the {'candidate' if has_backward[1] else 'baseline'} runs backward")
    if {before.idxmax(), after.idxmax()} not in ({before.idxmax()}, {"bf16", "fp16"}):
        facts.append(f"the candidate's are in {after.idxmax()}, against {before.idxmax()}")
    return f"The two sides do different work: {'; '.join(facts)}." if facts else None
