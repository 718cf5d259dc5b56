"""Linking each autograd node to the forward op that made it."""

from dataclasses import dataclass

import numpy as np

from msprof_cli.arrays import Ints, rows_where, take
from msprof_cli.trace.marks import RangeRoles, Role
from msprof_cli.trace.model import NO_TIME, Ranges, Trace
from msprof_cli.trace.nesting import Nest


@dataclass(frozen=True)
class Nodes:
    """Autograd nodes and their engine wrappers, each with the thread and start of its forward op where known."""

    nest: Nest
    forward_thread: Ints
    forward_start: Ints


def link_nodes(trace: Trace, marks: RangeRoles) -> Nodes:
    nest = Nest(trace.ranges, marks.having(Role.NODE, Role.ENGINE))
    if not len(nest):
        return Nodes(nest, nest.thread, nest.start)
    thread, start = _by_sequence(trace.ranges, marks, nest)

    linked = nest.innermost(trace.links.thread, trace.links.start)
    stated = take(nest.start, linked, NO_TIME) == trace.links.start
    thread[linked[stated]] = trace.links.forward_thread[stated]
    start[linked[stated]] = trace.links.forward_start[stated]

    # A wrapper also holds the work after its node, such as summing gradients, and takes that node's link.
    is_engine = marks.role[nest.rows] == Role.ENGINE
    wrapped = rows_where(~is_engine & take(is_engine, nest.parent, False) & (thread >= 0))[::-1]
    thread[nest.parent[wrapped]], start[nest.parent[wrapped]] = thread[wrapped], start[wrapped]

    # A node with no link inside one that has a link, such as AccumulateGrad under a checkpoint, takes the outer one.
    while len(heirs := rows_where((thread < 0) & (take(thread, nest.parent) >= 0))):
        thread[heirs], start[heirs] = thread[nest.parent[heirs]], start[nest.parent[heirs]]
    return Nodes(nest, thread, start)


def _by_sequence(ranges: Ranges, marks: RangeRoles, nest: Nest) -> tuple[Ints, Ints]:
    """The last op with the node's sequence number to start before it.

    Many ops share a number, since the counter moves only when a node is made. Each thread has its own counter, so
    ops that checkpointing recomputes inside a node pair only with the nodes that are nested in a node too.
    """
    sequence, thread, start = ranges.sequence, ranges.thread, ranges.start
    ops = rows_where(marks.having(Role.OP, Role.FRAMEWORK_OP) & (sequence >= 0))
    recomputed = nest.innermost(thread[ops], start[ops]) >= 0
    own_wrapper = (marks.role[nest.rows] == Role.NODE) & (take(marks.role[nest.rows], nest.parent) == Role.ENGINE)
    nested = nest.depths() > own_wrapper

    found = np.full(len(nest), -1, np.int32)
    for candidates, wanting in ((ops[recomputed], nested), (ops[~recomputed], True), (ops[recomputed], True)):
        nodes = rows_where((found < 0) & (sequence[nest.rows] >= 0) & wanting)
        if len(nodes) and len(candidates):
            found[nodes] = _latest_before(candidates, nest.rows[nodes], sequence, start)
    return take(thread, found), take(start, found, NO_TIME)


def _latest_before(ops: Ints, nodes: Ints, sequence: Ints, start: Ints) -> Ints:
    ops = ops[np.argsort(start[ops], kind="stable")]
    # A sequence number in the high half of the key, and a place in time in the low half.
    keys = np.sort((sequence[ops].astype(np.int64) << 32) | np.arange(len(ops)), kind="stable")
    wanted = (sequence[nodes].astype(np.int64) << 32) | np.searchsorted(start[ops], start[nodes])
    before = take(keys, np.searchsorted(keys, wanted) - 1)
    return take(ops, np.where(before >> 32 == sequence[nodes], before & 0xFFFFFFFF, -1))
