"""The ops that launched each piece of work."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from msprof_cli.arrays import Ints, Mask, blocks, rows_where, take
from msprof_cli.columns import Names
from msprof_cli.trace.marks import RangeRoles, Role
from msprof_cli.trace.model import NO_TIME, Trace
from msprof_cli.trace.module_calls import program_sites
from msprof_cli.trace.nesting import Nest

# Real ops nest a dozen deep. The bound keeps a damaged file from taking quadratic time.
_MOST_LEVELS = 64
_WINDOW_ROWS = 1 << 19
_MOST_WINDOWS = 16
_SAMPLE_EVERY = 16


@dataclass(frozen=True)
class Ops:
    """Rows of the trace's ranges, or -1."""

    outer: Ints
    """The op that the module called, such as aten::linear. It has the same name on every vendor."""
    inner: Ints
    """The innermost op, such as aten::addmm or aclnnAddmm."""
    input_dtypes: Names
    """Those of the innermost op,"""
    input_shapes: Names
    scalars: Names
    in_optimizer: Mask
    """Inside the scope that PyTorch puts around an optimizer's step."""


def find_ops(trace: Trace, marks: RangeRoles, modules: Nest, call: Ints, sites: tuple[Ints, Ints]) -> Ops:
    """For some threads and times, such as launches. `call` is the range of `modules` that each lies in."""
    is_op = marks.having(Role.OP, Role.FRAMEWORK_OP, Role.NODE, Role.ENGINE)
    start, end = trace.ranges.start, trace.ranges.end
    thread, launch = sites
    outer, inner = np.full(len(call), -1, np.int32), np.full(len(call), -1, np.int32)
    for opening, closing in _windows(launch):
        nest = Nest(trace.ranges, is_op & (start < closing) & (end > opening))
        role = marks.role[nest.rows]
        launched = rows_where((launch >= opening) & (launch < closing))
        for rows in (launched[block] for block in blocks(len(launched))):
            op = nest.innermost(thread[rows], launch[rows])
            inner[rows] = take(nest.rows, op)
            outer[rows] = take(nest.rows, _outer(nest, role, op, take(modules.start, call[rows], NO_TIME)))
    dtypes, shapes = trace.ranges.input_dtypes.take(inner), trace.ranges.input_shapes.take(inner)
    scalars = trace.ranges.scalars.take(inner)
    updates = Nest(trace.ranges, trace.ranges.label.where(lambda label: label.startswith("Optimizer.")))
    in_optimizer = updates.innermost(thread, launch) >= 0
    return Ops(outer, inner, dtypes, shapes, scalars, in_optimizer)


def _windows(launch: Ints) -> Iterator[tuple[int, int]]:
    """Spans of time with about equal shares of the work. Ops are the most numerous ranges, too many to nest at once."""
    sample = np.sort(launch[::_SAMPLE_EVERY])
    count = min(len(launch) // _WINDOW_ROWS + 1, _MOST_WINDOWS)
    return pairwise([NO_TIME, *sample[len(sample) * np.arange(1, count) // count].tolist(), np.iinfo(np.int64).max])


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


def op_shapes(trace: Trace, marks: RangeRoles) -> Names:
    """For each piece of work, the input shapes of the innermost op around its launch that has any."""
    shapes = trace.ranges.input_shapes
    nest = Nest(trace.ranges, marks.having(Role.OP, Role.FRAMEWORK_OP) & (shapes.codes >= 0))
    op = take(nest.rows, nest.innermost(*program_sites(trace.work)))
    return Names.of(shapes.texts, take(shapes.codes, op))


def op_names(marks: RangeRoles, rows: Ints) -> Names:
    return Names.of([meaning.text for meaning in marks.meanings], take(marks.meaning, rows))
