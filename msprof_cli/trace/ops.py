"""The ops that launched each piece of work."""

from dataclasses import dataclass

import numpy as np

from msprof_cli.trace.arrays import Names, blocks, names, rows_where, take
from msprof_cli.trace.marks import Marks, Role
from msprof_cli.trace.model import NO_TIME, Ints, Trace
from msprof_cli.trace.nesting import Nest

# Real ops nest a dozen deep. The bound keeps a damaged file from taking quadratic time.
_MOST_LEVELS = 64


@dataclass(frozen=True)
class Ops:
    """Rows of the trace's ranges, or -1."""

    outer: Ints
    """The op that the module called, such as aten::linear. It has the same name on every vendor."""
    inner: Ints
    """The innermost op, such as aten::addmm or aclnnAddmm."""


def find_ops(trace: Trace, marks: Marks, modules: Nest, call: Ints) -> Ops:
    """`call` is the range of `modules` in which each piece of work was launched."""
    nest = Nest(trace.ranges, marks.having(Role.OP, Role.FRAMEWORK_OP, Role.NODE, Role.ENGINE))
    role = marks.role[nest.rows]
    thread, launch = trace.work["thread"].to_numpy(), trace.work["launch"].to_numpy()
    ops = Ops(np.empty(len(call), np.int32), np.empty(len(call), np.int32))
    for block in blocks(len(call)):
        inner = nest.innermost(thread[block], launch[block])
        outer = _outer(nest, role, inner, take(modules.start, call[block], NO_TIME))
        ops.outer[block], ops.inner[block] = take(nest.rows, outer), take(nest.rows, inner)
    return ops


def _outer(nest: Nest, role: Ints, inner: Ints, module_start: Ints) -> Ints:
    outer = inner.copy()
    settled = np.zeros(len(inner), np.bool_)
    climbing = rows_where(inner >= 0)
    op = inner[climbing]
    for _ in range(_MOST_LEVELS):
        # An op around the module, such as a custom op that calls whole layers, is not the module's own.
        better = (role[op] == Role.FRAMEWORK_OP) & (~settled[climbing] | (nest.start[op] >= module_start[climbing]))
        outer[climbing[better]], settled[climbing[better]] = op[better], True
        further = (role[op] < Role.NODE) & (nest.parent[op] >= 0)
        climbing, op = climbing[further], nest.parent[op[further]]
    return outer


def op_names(marks: Marks, rows: Ints) -> Names:
    return names([meaning.text for meaning in marks.meanings], take(marks.meaning, rows))
