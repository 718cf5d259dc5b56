"""Telling steps that do different work apart. Time alone never does: a slow step is not another kind.

A server's steps are `prefill`, `decode` or `mixed`. Other steps get letters from the lightest: where every fourth
step also runs the optimizer, the kinds are a, a, a, b.
"""

from string import ascii_lowercase

import numpy as np

from msprof_cli.arrays import Ints, Mask, Texts, group, rows_where, sums
from msprof_cli.columns import Columns, Names, name_column, number_column
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.marks import DECODE, MIXED, PREFILL, RangeRoles, Role
from msprof_cli.trace.model import Kind, Trace, Work
from msprof_cli.trace.serving import in_drafts
from msprof_cli.trace.steps import Completeness, Steps

ONLY_KIND = "a"
_MIN_PREFILL_SHARE = 0.25  # Of a step's attention. Helpers of a decode kernel are named after attention, but take less.
_MIN_TIME_RATIO = 2  # Batches of one kind differ in time by less.
_MIN_NEW_KERNELS_SHARE = 0.5  # A longer step that spends less in kernels of its own is only a slow one.
_MIN_OPTIMIZER_SHARE = 0.01  # A step with no update may still run a kernel of the optimizer's, as to scale a loss.


class _KernelTimes(Columns):
    """The time of each compute kernel's name in each step."""

    step: Ints = number_column(np.int32, -1)
    kernel: Ints = number_column(np.int32, -1)
    ns: Ints = number_column(np.int64, 0)
    category: Names = name_column()
    is_for_decode: Mask = number_column(np.bool_, False)

    def is_in(self, category: str) -> Mask:
        return self.category.where(lambda name: name == category)


def step_kinds(work: Work, step: Ints, labelled: Texts, completeness: Completeness) -> Texts:
    """For each step: as its labels say, else as its attention kernels do, else a letter."""
    if labelled.any():
        return np.where(labelled == "", ONLY_KIND, labelled)
    # What an incomplete step lacks does not make it another kind, so it gets the commonest.
    is_incomplete = completeness.is_incomplete & ~completeness.is_incomplete.all()
    times = _time_by_kernel(work, step)
    times = times[~is_incomplete[times.step]]
    kinds = _kinds_by_attention(times, len(labelled))
    if kinds is None:
        kinds = _kinds_by_work(times, completeness.size_class)
    kinds[kinds == ""] = ONLY_KIND
    if is_incomplete.any():
        known, counts = np.unique(kinds[np.unique(times.step)], return_counts=True)
        kinds[is_incomplete] = known[counts.argmax()] if len(known) else ONLY_KIND
    return kinds


def labelled_kinds(trace: Trace, marks: RangeRoles, steps: Steps) -> Texts:
    """Empty for a step with no label."""
    rows = rows_where(marks.role == Role.STEP_LABEL)
    rows = rows[~in_drafts(trace, marks, trace.ranges.start[rows])]
    stated = np.array([meaning.text for meaning in marks.meanings], object)[marks.meaning[rows]]
    step = steps.at(trace.ranges.start[rows])
    is_mixed = stated == MIXED
    return _serving_kinds(step[is_mixed | (stated == PREFILL)], step[is_mixed | (stated == DECODE)], len(steps))


def _serving_kinds(prefills: Ints, decodes: Ints, count: int) -> Texts:
    """From the steps that do each. Step -1 lands in a spare last place."""
    kinds = np.full(count + 1, "", object)
    kinds[prefills] = PREFILL
    kinds[decodes] = np.where(kinds[decodes] == PREFILL, MIXED, DECODE)
    return kinds[:-1]


def _time_by_kernel(work: Work, step: Ints) -> _KernelTimes:
    cell, first = group(step, work.name.codes, work.kind)
    ns = sums(cell, work.duration, len(first))
    is_kept = (step[first] >= 0) & (work.kind[first] == Kind.COMPUTE)
    first, ns = first[is_kept], ns[is_kept]
    kernel, example = group(work.name.codes[first])
    names = zip(work.name[first[example]].values(), work.op_type[first[example]].values(), strict=True)
    meanings = [look_up(name, op_type=op_type) for name, op_type in names]
    category = Names.of((meaning.category for meaning in meanings), kernel)
    is_for_decode = np.array([meaning.category == "attention" and meaning.is_for_decode for meaning in meanings])
    return _KernelTimes(step=step[first], kernel=kernel, ns=ns, category=category, is_for_decode=is_for_decode[kernel])


def _kinds_by_attention(times: _KernelTimes, count: int) -> Texts | None:
    """Most attention kernels serve both kinds, so they tell nothing unless some steps use only one made for decode."""
    if not times.is_for_decode.any() or times.is_in("attention backward").any():
        return None
    attention = times[times.is_in("attention")]
    step_ns = sums(attention.step, attention.ns, count)[attention.step]
    is_prefill = ~attention.is_for_decode & (attention.ns > _MIN_PREFILL_SHARE * step_ns)
    kinds = _serving_kinds(attention.step[is_prefill], attention.step[attention.is_for_decode], count)
    return kinds if DECODE in kinds else None


def _kinds_by_work(times: _KernelTimes, size_class: Ints) -> Texts:
    """A kind has its own optimizer or count of kernels, or takes twice as long in other kernels."""
    count = len(size_class)
    total_ns = sums(times.step, times.ns, count)
    has_update = sums(times.step, times.ns, count, times.is_in("optimizer")) > _MIN_OPTIMIZER_SHARE * total_ns
    order = np.argsort(total_ns, kind="stable")
    order = order[total_ns[order] > 0]
    # The level rises at each jump in time that comes from kernels which no lighter step has.
    level = np.zeros(count, np.int64)
    for jump in rows_where(total_ns[order][1:] >= _MIN_TIME_RATIO * total_ns[order][:-1]) + 1:
        is_heavier = total_ns[times.step] >= total_ns[order[jump]]
        is_new = is_heavier & ~np.isin(times.kernel, times.kernel[~is_heavier])
        if times.ns[is_new].sum() >= _MIN_NEW_KERNELS_SHARE * times.ns[is_heavier].sum():
            level[order[jump:]] += 1
    traits = np.column_stack([level, has_update, size_class])[order]
    number = np.zeros(count, np.int64)
    number[order] = np.unique(traits, axis=0, return_inverse=True)[1].ravel()
    kinds: Texts = np.array(list(ascii_lowercase), object)[number.clip(max=len(ascii_lowercase) - 1)]
    return kinds
