"""Telling steps that do different work apart. Time alone never does: a slow step is not another kind."""

from string import ascii_lowercase
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from msprof_cli.arrays import Ints, group, rows_where, sums, take
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.marks import DECODE, MIXED, PREFILL, RangeRoles, Role
from msprof_cli.trace.model import Kind, Trace, Work
from msprof_cli.trace.steps import Completeness, Steps

ONLY_KIND = "a"
_LEAST_TIME_RATIO = 2
_LEAST_OWN_SHARE = 0.5
_LEAST_OPTIMIZER_SHARE = 0.01

Texts = npt.NDArray[Any]


def step_kinds(work: Work, step: Ints, labelled: Texts, completeness: Completeness) -> Texts:
    """For each step: as its labels say, else as its attention kernels do, else a letter."""
    if labelled.any():
        return np.where(labelled == "", ONLY_KIND, labelled)
    # What an incomplete step lacks does not make it another kind.
    is_incomplete = completeness.is_incomplete & ~completeness.is_incomplete.all()
    cells = _time_by_kernel(work, step)
    cells = cells[~is_incomplete[cells["step"]]]
    kinds = _from_attention(cells, len(labelled))
    if not kinds.any():
        kinds = _lettered(cells, completeness.size_class)
    known = pd.Series(kinds[np.unique(cells["step"])], dtype=object).replace("", ONLY_KIND)
    kinds[is_incomplete] = known.mode().iloc[0] if len(known) else ONLY_KIND
    return np.where(kinds == "", ONLY_KIND, kinds)


def labelled_kinds(trace: Trace, marks: RangeRoles, steps: Steps) -> Texts:
    """Empty for a step with no label."""
    rows = rows_where(marks.role == Role.STEP_LABEL)
    stated = np.array([meaning.text for meaning in marks.meanings], object)[marks.meaning[rows]]
    step = steps.at(trace.ranges.start[rows])
    prefills, decodes = (step[np.isin(stated, (kind, MIXED))] for kind in (PREFILL, DECODE))
    return _named(prefills, decodes, len(steps))


def _named(prefills: Ints, decodes: Ints, count: int) -> Texts:
    has_prefill, has_decode = (np.isin(np.arange(count), steps) for steps in (prefills, decodes))
    kinds: Texts = np.array(["", PREFILL, DECODE, MIXED], object)[has_prefill + 2 * has_decode]
    return kinds


def _time_by_kernel(work: Work, step: Ints) -> pd.DataFrame:
    name, kind = work.name.codes, work.kind
    cell, first = group(step, name, kind)
    time = sums(cell, work.end - work.start, len(first))
    kept = (step[first] >= 0) & (kind[first] == Kind.COMPUTE)
    first, time = first[kept], time[kept]
    same, example = group(name[first])
    kernels = np.array(work.name.texts, object)[name[first[example]]]
    op_types = take(np.array(work.op_type.texts, object), work.op_type.codes[first[example]], None)
    pairs = list(zip(kernels, op_types, strict=True))
    category = np.array([look_up(kernel, op_type=op_type).category for kernel, op_type in pairs], object)
    decodes = np.array([look_up(kernel, op_type=op_type).is_for_decode for kernel, op_type in pairs])
    flags = {name: (category == name)[same] for name in ("attention", "attention backward", "optimizer")}
    return pd.DataFrame({"step": step[first], "name": same, "ns": time, "decodes": decodes[same].astype(bool)} | flags)


def _from_attention(cells: pd.DataFrame, count: int) -> Texts:
    """Most attention kernels serve both kinds, so they tell nothing unless some steps use only one made for decode."""
    attention = cells[cells["attention"]]
    share = attention["ns"] / attention.groupby("step")["ns"].transform("sum")
    step, decodes = attention["step"].to_numpy(), attention["decodes"].to_numpy()
    # Helpers of a decode kernel are named after attention too, but take little of its time.
    kinds = _named(step[~decodes & (share > 0.25).to_numpy()], step[decodes], count)
    return kinds if DECODE in kinds and not cells["attention backward"].any() else np.full(count, "", object)


def _lettered(cells: pd.DataFrame, size_class: Ints) -> Texts:
    """From the lightest. A kind has its own optimizer or count of kernels, or takes twice as long in other kernels."""
    count = len(size_class)
    step, name, time = (cells[column].to_numpy() for column in ("step", "name", "ns"))
    total = sums(step, time, count)
    updates = sums(step, time, count, cells["optimizer"].to_numpy()) > _LEAST_OPTIMIZER_SHARE * total
    order = np.argsort(total, kind="stable")
    order = order[total[order] > 0]
    level = np.zeros(count, np.int64)
    for place in rows_where(total[order][1:] >= _LEAST_TIME_RATIO * total[order][:-1]) + 1:
        is_heavier = total[step] >= total[order[place]]
        is_own = is_heavier & ~np.isin(name, name[~is_heavier])
        level[order[place:]] += time[is_own].sum() >= _LEAST_OWN_SHARE * time[is_heavier].sum()
    number = np.zeros(count, np.int64)
    number[order] = np.unique((6 * level + 3 * updates + size_class)[order], return_inverse=True)[1]
    kinds: Texts = np.array(list(ascii_lowercase), object)[number.clip(max=len(ascii_lowercase) - 1)]
    return kinds
