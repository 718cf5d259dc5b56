"""Splitting each difference into more work, another chip, efficiency, and what is unexplained."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.catalogue import Phrase, phrase
from msprof_cli.compare.alignment import UNMATCHED
from msprof_cli.compare.sides import Side, next_to, of_both, ratio
from msprof_cli.profile.roofline import MATRIX_CATEGORIES, Roofline
from msprof_cli.simulator.chip_file import load_chip
from msprof_cli.trace.tree import NO_MODULE_ID

EXPLAINED_PARTS = ["work_ns", "hardware_ns", "efficiency_ns"]
PARTS = [*EXPLAINED_PARTS, "unexplained_ns"]
# Shapes speak for some time only if the kernels that have one hold this share of it.
MOSTLY_KNOWN = 0.9
_PLACE = ["rank", "node", "phase"]
_OVERHEADS = ("layout", "cast", "fill")
# Counts of kernels for each call that agree within this share show that both sides split the job alike.
_SAME_COUNT = 0.1
# Padding explains a difference in FLOPs of up to this share.
_SAME_FLOPS = 0.05
# A part that is this many times smaller than the largest is not worth a word.
_NEGLIGIBLE_FACTOR = 200
# With two decimals, a smaller ratio would lose its digits.
_TINY_RATIO = 0.1
# Two amounts of work need some chip to be set against each other, even where the real ones are not known.
_STAND_IN = "H100"


def split_cells(sides: Sequence[Side], modules: pd.DataFrame, knows_chips: bool) -> pd.DataFrame:
    """The explained parts of the difference, for each category of each matched module and phase."""
    cells = _work_cells(sides).merge(modules[[*_PLACE, "match", *of_both("calls", "self_ns")]], on=_PLACE)
    # What one side has in modules that the other lacks, the other may have in no module.
    times = modules[of_both("self_ns")]
    has_strays = bool((times[modules["match"] == UNMATCHED].sum() > (1 - MOSTLY_KNOWN) * times.sum()).any())
    is_unlike = (cells["match"] == UNMATCHED) | (has_strays & (cells["node"] == NO_MODULE_ID))
    cells = cells[~is_unlike].reset_index(drop=True)
    cells = cells.fillna(dict.fromkeys(of_both("known_ns"), 0))
    before, after = cells["baseline_known_ns"], cells["candidate_known_ns"]
    # A phase that only one side runs, such as backward, is all work.
    is_one_sided = (cells[of_both("self_ns")] == 0).any(axis=1) & (cells["node"] != NO_MODULE_ID)
    work = ((_work_growth(cells) - 1) * before).mask(is_one_sided, after - before)
    slowing = (cells["candidate_new_chip_ns"] / cells["candidate_ideal_ns"]).fillna(1).mask(is_one_sided, 1)
    hardware = (before + work) * (slowing - 1)
    is_known = _is_work_known(cells)
    return cells.assign(
        work_ns=work.where(is_known, 0.0),
        hardware_ns=hardware.where(is_known & knows_chips, 0.0),
        efficiency_ns=(after - before - work - hardware).where(is_known & knows_chips, 0.0),
    )


def _work_cells(sides: Sequence[Side]) -> pd.DataFrame:
    """`ideal_ns` is the least time for the work on the baseline's chip, and `new_chip_ns` on the candidate's."""
    baseline, candidate = sides
    old_chip = baseline.roofline or candidate.roofline or Roofline(load_chip(_STAND_IN), _STAND_IN)
    new_chip = candidate.roofline or old_chip
    tables = []
    for side in sides:
        rows = side.details[side.details["kind"] == "compute"]
        figures: dict[str, Any] = {
            "flops": rows["flops"],
            "ideal_ns": old_chip.ideal_ns(rows),
            "new_chip_ns": new_chip.ideal_ns(rows),
            "known_ns": rows["total_ns"],
            "work_calls": rows["work_calls"],
        }
        is_known = rows["shape"].notna() & ~np.isnan(figures["ideal_ns"] + figures["new_chip_ns"])
        known = {name: np.where(is_known, values, 0) for name, values in figures.items()}
        rows = rows.assign(ns=rows["total_ns"], **known)
        tables.append(rows.groupby([*_PLACE, "category"], as_index=False)[["ns", *figures]].sum())
    return next_to(tables, [*_PLACE, "category"])


def _is_work_known(cells: pd.DataFrame) -> "pd.Series[bool]":
    is_known = pd.Series(True, cells.index)
    for known_column, total_column in zip(of_both("known_ns"), of_both("ns"), strict=True):
        known, total = cells[known_column], cells[total_column].fillna(0)
        has_shapes = known >= MOSTLY_KNOWN * total
        rank_has_shapes = known.groupby(cells["rank"]).transform("sum") > 0
        # A category that this side lacks can be there under another name, with its work unknown.
        unknown_nearby = total.mask(has_shapes, 0).groupby([cells[key] for key in _PLACE]).transform("sum")
        may_be_hidden = (known == 0) & (unknown_nearby > 0) & ~cells["category"].isin(_OVERHEADS)
        is_known &= has_shapes & rank_has_shapes & ~may_be_hidden
    return is_known


def _work_growth(cells: pd.DataFrame) -> "pd.Series[float]":
    """How much more the candidate was asked to do. Where it splits a job into other kernels, its matmuls tell that."""
    is_matrix = cells["category"].isin(MATRIX_CATEGORIES)
    # The formats list a vector op's operands differently, but agree on its elements.
    growth = ratio(cells, "ideal_ns").where(is_matrix, ratio(cells, "flops"))
    is_measured = np.isfinite(growth) & (growth > 0) & (cells[of_both("known_ns")] > 0).all(axis=1)
    ideals = cells[of_both("ideal_ns")].mul(is_measured & is_matrix, axis=0).groupby(cells["rank"]).transform("sum")
    matrix_growth = (ideals["candidate_ideal_ns"] / ideals["baseline_ideal_ns"]).fillna(1)
    calls = (cells["candidate_calls"] / cells["baseline_calls"]).astype(float).replace([0, np.inf], np.nan).fillna(1)
    same_kernels = (cells["candidate_work_calls"] / cells["baseline_work_calls"] / calls - 1).abs() <= _SAME_COUNT
    is_telling = is_matrix | (same_kernels & ~cells["category"].isin(_OVERHEADS))
    return growth.where(is_measured & is_telling, matrix_growth)


def with_parts(modules: pd.DataFrame, cells: pd.DataFrame) -> pd.DataFrame:
    """The rows of `modules`, in each of which the four parts add up to the difference."""
    sums = cells.groupby(_PLACE)[EXPLAINED_PARTS].sum()
    rows = modules.join(sums, on=_PLACE).fillna(dict.fromkeys(EXPLAINED_PARTS, 0.0))
    return rows.assign(unexplained_ns=rows["diff_ns"] - rows[EXPLAINED_PARTS].sum(axis=1))


def word_parts(parts: Mapping[Any, float]) -> Phrase:
    least = max(abs(parts[part]) for part in PARTS) / _NEGLIGIBLE_FACTOR
    told = [phrase(f"difference_parts.{part}", ns=parts[part]) for part in PARTS if abs(parts[part]) > least]
    return phrase("difference_parts.says", parts=told)
