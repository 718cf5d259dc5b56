"""A program's own `record_function` ranges as modules, where it has no module marks and those tile its work."""

import re
from dataclasses import replace

import numpy as np

from msprof_cli.arrays import Ints, Mask, counts, rows_where, sums, take
from msprof_cli.trace.marks import OWN_RANGES, Meaning, RangeRoles, Role, with_stated_phase
from msprof_cli.trace.model import Kind, Ranges, Work
from msprof_cli.trace.module_calls import Owners
from msprof_cli.trace.nesting import Nest
from msprof_cli.trace.tree import FIRST_MODULE_ID

_MIN_COVERED_SHARE = 0.8  # Ranges that leave more out were put around a few things of interest.
_MAX_SHARE_OF_ONE = 0.9  # Of the compute. A range that holds more is around the whole model, and divides nothing.

# What PyTorch, torch_npu and their libraries record in the same way.
_LIBRARY_SCOPE = re.compile(
    r"acl|hccl|hcom|atb|triton_|(nccl|gloo|rccl|xccl):|record_param_comms|(En|De)queue@|empty_tensor$|detach_?$"
    r"|Optimizer\.|DistributedDataParallel\.|DataParallel\.|FullyShardedDataParallel\.|FSDP|enumerate\(DataLoader"
    r"|Torch-Compiled|TorchDynamo|Pregraph|AOTDispatcher|## Call Compiled|Compiled(Function|FxGraph)|PythonSubclass"
    r"|.*\(dynamo_timed\)|.*::",
    re.IGNORECASE,
)


def with_own_ranges(ranges: Ranges, marks: RangeRoles) -> RangeRoles | None:
    """With each of the program's own labels as a module. None if it has fewer than two."""
    is_own = np.array(
        [meaning.role == Role.OP and not _LIBRARY_SCOPE.match(meaning.text) for meaning in marks.meanings]
    )
    if is_own.sum() < 2:
        return None
    is_own &= ~_is_an_op(ranges, marks, is_own[marks.meaning])
    if is_own.sum() < 2:
        return None
    meanings = [
        with_stated_phase(Meaning(Role.MODULE, meaning.text.strip("# ") or meaning.text, OWN_RANGES))
        if own
        else meaning
        for meaning, own in zip(marks.meanings, is_own, strict=True)
    ]
    role = np.where(is_own[marks.meaning], np.int8(Role.MODULE), marks.role)
    return replace(marks, meanings=meanings, role=role)


def _is_an_op(ranges: Ranges, marks: RangeRoles, is_candidate: Mask) -> Mask:
    """For each meaning. Autograd numbers a custom function, and what an op calls is a part of that op."""
    rows = rows_where(is_candidate)
    ops = Nest(ranges, marks.role == Role.FRAMEWORK_OP)
    around = ops.innermost(ranges.thread[rows], ranges.start[rows])
    is_op = (take(ops.end, around) >= ranges.end[rows]) & (around >= 0) & (take(ops.start, around) < ranges.start[rows])
    is_op |= (ranges.sequence[rows] >= 0) | (marks.role[rows] == Role.NODE)
    count = len(marks.meanings)
    return 2 * counts(marks.meaning[rows[is_op]], count) > counts(marks.meaning[rows], count)


def tiles_the_work(work: Work, owners: Owners) -> bool:
    def times(counted: Mask) -> Ints:
        return sums(owners.module, work.duration, int(owners.module.max(initial=0)) + 1, counted & ~work.early)

    all_ns, compute_ns = times(np.ones(len(work), np.bool_)), times(work.kind == Kind.COMPUTE)[FIRST_MODULE_ID:]
    is_covered = all_ns[FIRST_MODULE_ID:].sum() >= _MIN_COVERED_SHARE * all_ns.sum() > 0
    return bool(is_covered and compute_ns.max() <= _MAX_SHARE_OF_ONE * compute_ns.sum())
