"""Splitting each difference into more work, another chip, efficiency, and what is unexplained."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.compare.sides import difference, next_to, of_both, ratio
from msprof_cli.profile.roofline import MATRIX_CATEGORIES, Roofline
from msprof_cli.simulator.chip_file import load_chip
from msprof_cli.trace.tree import NO_MODULE_ID

PARTS = ["work_ns", "hardware_ns", "efficiency_ns", "unexplained_ns"]
PLACE = ["rank", "node", "phase"]
_MOSTLY_KNOWN = 0.9
_SAME_COUNT = 0.1
_OVERHEADS = ("layout", "cast", "fill")
# Two amounts of work need some chip to be set against each other, even where the real ones are not known.
_STAND_IN = "H100"


@dataclass(frozen=True)
class Chips:
    baseline: Roofline | None
    candidate: Roofline | None
    are_same_device: bool

    @property
    def are_comparable(self) -> bool:
        return bool(self.baseline and self.candidate) or self.are_same_device


def split_cells(details: Sequence[pd.DataFrame], modules: pd.DataFrame, chips: Chips) -> pd.DataFrame:
    """The first three of `PARTS`, for each category of each matched module and phase."""
    cells = _cells(details, chips).merge(modules[[*PLACE, "match", *of_both("calls", "self_ns")]], on=PLACE)
    cells = cells[cells["match"] != "none"].reset_index(drop=True)
    before, after = (cells[name].fillna(0) for name in of_both("known_ns"))
    totals = [cells[name].fillna(0) for name in of_both("ns")]
    is_known = (before >= _MOSTLY_KNOWN * totals[0]) & (after >= _MOSTLY_KNOWN * totals[1])
    # A category that one side lacks can be there under another name, with its work unknown.
    hides = [total * (known < _MOSTLY_KNOWN * total) for total, known in zip(totals, (before, after), strict=True)]
    hidden = [own.groupby([cells[key] for key in PLACE]).transform("sum") for own in hides]
    is_overhead = cells["category"].isin(_OVERHEADS)
    is_known &= is_overhead | ~(((before == 0) & (hidden[0] > 0)) | ((after == 0) & (hidden[1] > 0)))
    is_known &= ((before > 0) & (after > 0)) | _has_shapes(cells, before, after)

    growth = _work_growth(cells, before, after)
    work = (growth - 1) * before
    # A phase that only one side runs, such as backward, is all work.
    is_one_sided = (cells[of_both("self_ns")] == 0).any(axis=1) & (cells["node"] != NO_MODULE_ID)
    work = work.mask(is_one_sided, after - before)
    slowing = (cells["candidate_own_ideal_ns"] / cells["candidate_ideal_ns"]).fillna(1).mask(is_one_sided, 1)
    hardware = (before + work) * (slowing - 1) * chips.are_comparable
    efficiency = (after - before - work - hardware) * chips.are_comparable
    parts = {"work_ns": work, "hardware_ns": hardware, "efficiency_ns": efficiency}
    return cells.assign(
        **{name: part.where(is_known, 0.0) for name, part in parts.items()}, growth=growth.where(is_known)
    )


def _has_shapes(cells: pd.DataFrame, before: "pd.Series[float]", after: "pd.Series[float]") -> "pd.Series[bool]":
    return (before.groupby(cells["rank"]).transform("sum") > 0) & (after.groupby(cells["rank"]).transform("sum") > 0)


def _cells(details: Sequence[pd.DataFrame], chips: Chips) -> pd.DataFrame:
    """`ideal_ns` is on the baseline's chip, and `own_ideal_ns` on the candidate's."""
    pair = chips.baseline, chips.candidate
    first = chips.baseline or chips.candidate or Roofline(load_chip(_STAND_IN), _STAND_IN)
    second = chips.candidate if chips.candidate and all(pair) else first
    sides = []
    for rows in details:
        rows = rows[rows["kind"] == "compute"]
        ideal, own_ideal = first.ideal_ns(rows), second.ideal_ns(rows)
        is_known = rows["shape"].notna() & ~np.isnan(ideal + own_ideal)
        figures: dict[str, Any] = {
            "flops": rows["flops"],
            "ideal_ns": ideal,
            "own_ideal_ns": own_ideal,
            "known_ns": rows["total_ns"],
            "work_calls": rows["work_calls"],
        }
        rows = rows.assign(ns=rows["total_ns"], **{name: np.where(is_known, own, 0) for name, own in figures.items()})
        sides.append(rows.groupby([*PLACE, "category"], as_index=False)[["ns", *figures]].sum())
    return next_to(sides, [*PLACE, "category"])


def _work_growth(cells: pd.DataFrame, before: "pd.Series[float]", after: "pd.Series[float]") -> "pd.Series[float]":
    """How much more the candidate was asked to do. Where it splits a job into other kernels, its matmuls tell that."""
    is_matrix = cells["category"].isin(MATRIX_CATEGORIES)
    # The formats list a vector op's operands differently, but agree on its elements.
    own = ratio(cells, "ideal_ns").where(is_matrix, ratio(cells, "flops"))
    is_measured = np.isfinite(own) & (own > 0) & (before > 0) & (after > 0)
    ideals = cells[of_both("ideal_ns")].mul(is_measured & is_matrix, axis=0).groupby(cells["rank"]).transform("sum")
    overall = (ideals["candidate_ideal_ns"] / ideals["baseline_ideal_ns"]).fillna(1)
    calls = (cells["candidate_calls"] / cells["baseline_calls"]).astype(float).replace([0, np.inf], np.nan).fillna(1)
    same_kernels = (cells["candidate_work_calls"] / cells["baseline_work_calls"] / calls - 1).abs() <= _SAME_COUNT
    is_own = is_measured & (is_matrix | (same_kernels & ~cells["category"].isin(_OVERHEADS)))
    return own.where(is_own, overall)


def with_parts(modules: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
    """The rows of `modules`, in each of which the four parts add up to the difference."""
    sums = cells.groupby(PLACE)[PARTS[:3]].sum()
    rows = modules.join(sums, on=PLACE).fillna(dict.fromkeys(PARTS[:3], 0.0))
    return rows.assign(unexplained_ns=difference(rows, "self_ns") - rows[PARTS[:3]].sum(axis=1))
