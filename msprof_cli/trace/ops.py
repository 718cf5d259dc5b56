"""The ops that launched each piece of work."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from msprof_cli.arrays import Ints, Mask, blocks, rows_where, take
from msprof_cli.columns import Names
from msprof_cli.trace.marks import RangeRoles, Role
from msprof_cli.trace.model import NEVER, NO_TIME, Trace
from msprof_cli.trace.module_calls import program_sites
from msprof_cli.trace.nesting import Nest

# Real ops nest a dozen deep. The bound keeps a damaged file from taking quadratic time.
_MOST_LEVELS = 64
# Ops are too many to nest at once, so they are nested for a window of time that holds about this many launches.
_WINDOW_ROWS = 1 << 19
_MOST_WINDOWS = 16  # Each window costs a pass over all the ranges.
_SAMPLE_EVERY = 16  # The windows need only be about equal, so a sample of the launches places their edges.


@dataclass(frozen=True)
class Ops:
    """An op is a row of the trace's ranges, or -1. The types, shapes and scalars are those of the innermost op."""

    outer: Ints
    """The op that the module called, such as aten::linear. It has the same name on every vendor."""
    inner: Ints
    """The innermost op, such as aten::addmm or aclnnAddmm."""
    input_dtypes: Names
    input_shapes: Names
    scalars: Names
    in_optimizer: Mask
    """Whether it lies in the scope that PyTorch puts around an optimizer's step."""


def find_ops(trace: Trace, marks: RangeRoles, modules: Nest, call: Ints, sites: tuple[Ints, Ints]) -> Ops:
    """The ops that are open at some threads and times. `call` is the range of `modules` that each site lies in."""
    ranges = trace.ranges
    thread, launch = sites
    is_op = marks.having(Role.OP, Role.FRAMEWORK_OP, Role.NODE, Role.ENGINE)
    outer, inner = np.full(len(call), -1, np.int32), np.full(len(call), -1, np.int32)
    for opening, closing in _windows(launch):
        nest = Nest(ranges, is_op & (ranges.start < closing) & (ranges.end > opening))
        role = marks.role[nest.rows]
        launched = rows_where((launch >= opening) & (launch < closing))
        for block in blocks(len(launched)):
            rows = launched[block]
            op = nest.innermost(thread[rows], launch[rows])
            inner[rows] = take(nest.rows, op)
            outer[rows] = take(nest.rows, _outer_ops(nest, role, op, take(modules.start, call[rows], NO_TIME)))
    updates = Nest(ranges, ranges.label.where(lambda label: label.startswith("Optimizer.")))
    dtypes, shapes = ranges.input_dtypes.take(inner), ranges.input_shapes.take(inner)
    return Ops(outer, inner, dtypes, shapes, ranges.scalars.take(inner), updates.innermost(thread, launch) >= 0)


def _windows(launch: Ints) -> Iterator[tuple[int, int]]:
    sample = np.sort(launch[::_SAMPLE_EVERY])
    count = min(len(launch) // _WINDOW_ROWS + 1, _MOST_WINDOWS)
    edges = sample[len(sample) * np.arange(1, count) // count]
    return pairwise([NO_TIME, *edges.tolist(), NEVER])


def _outer_ops(nest: Nest, role: Ints, inner: Ints, module_start: Ints) -> Ints:
    """The outermost framework op around each inner op, looking no further out than an autograd node."""
    outer = inner.copy()
    has_op = np.zeros(len(inner), np.bool_)
    rows = rows_where(inner >= 0)
    op = inner[rows]
    for _ in range(_MOST_LEVELS):
        if not len(rows):
            break
        # An op around the module, such as a custom op that calls whole layers, counts only if there is no other.
        is_better = (role[op] == Role.FRAMEWORK_OP) & (~has_op[rows] | (nest.start[op] >= module_start[rows]))
        outer[rows[is_better]], has_op[rows[is_better]] = op[is_better], True
        climbs = (role[op] < Role.NODE) & (nest.parent[op] >= 0)
        rows, op = rows[climbs], nest.parent[op[climbs]]
    return outer


def op_shapes(trace: Trace, marks: RangeRoles) -> Names:
    """For each piece of work, the input shapes of the innermost op around its launch that has any."""
    shapes = trace.ranges.input_shapes
    nest = Nest(trace.ranges, marks.having(Role.OP, Role.FRAMEWORK_OP) & ~shapes.is_null())
    return shapes[nest.rows].take(nest.innermost(*program_sites(trace.work)))


def op_names(marks: RangeRoles, rows: Ints) -> Names:
    return Names.of([meaning.text for meaning in marks.meanings], take(marks.meaning, rows))
