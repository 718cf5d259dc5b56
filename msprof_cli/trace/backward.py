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
    thread, start = _link_by_sequence(trace.ranges, marks, nest)

    # A link that the file states outranks one by sequence number.
    links = trace.links
    node = nest.innermost(links.thread, links.start)
    is_linked = take(nest.start, node, NO_TIME) == links.start
    thread[node[is_linked]] = links.forward_thread[is_linked]
    start[node[is_linked]] = links.forward_start[is_linked]

    # A wrapper also holds the work after its node, such as summing gradients, and takes its first node's link.
    is_engine = marks.role[nest.rows] == Role.ENGINE
    wrapped = rows_where(~is_engine & take(is_engine, nest.parent, False) & (thread >= 0))[::-1]
    thread[nest.parent[wrapped]], start[nest.parent[wrapped]] = thread[wrapped], start[wrapped]

    # A node with no link inside one that has a link, such as AccumulateGrad under a checkpoint, takes the outer one.
    while len(heirs := rows_where((thread < 0) & (take(thread, nest.parent) >= 0))):
        thread[heirs], start[heirs] = thread[nest.parent[heirs]], start[nest.parent[heirs]]
    return Nodes(nest, thread, start)


def _link_by_sequence(ranges: Ranges, marks: RangeRoles, nest: Nest) -> tuple[Ints, Ints]:
    """The thread and start of the last op with the node's sequence number to start before it.

    Many ops share a number, since the counter moves only when a node is made. Each thread has its own counter, so
    ops that checkpointing recomputes inside a node pair first with the nodes that are nested in a node too.
    """
    sequence, role = ranges.sequence, marks.role[nest.rows]
    ops = rows_where(marks.having(Role.OP, Role.FRAMEWORK_OP) & (sequence >= 0))
    is_recomputed = nest.innermost(ranges.thread[ops], ranges.start[ops]) >= 0
    has_wrapper = (role == Role.NODE) & (take(role, nest.parent) == Role.ENGINE)
    is_nested = nest.depths() > has_wrapper  # A node's own wrapper does not count as a level.

    forward_op = np.full(len(nest), -1, np.int32)
    attempts = (ops[is_recomputed], is_nested), (ops[~is_recomputed], True), (ops[is_recomputed], True)
    for candidates, may_pair in attempts:
        nodes = rows_where((forward_op < 0) & (sequence[nest.rows] >= 0) & may_pair)
        if len(nodes) and len(candidates):
            forward_op[nodes] = _latest_before(candidates, nest.rows[nodes], sequence, ranges.start)
    return take(ranges.thread, forward_op), take(ranges.start, forward_op, NO_TIME)


def _latest_before(ops: Ints, nodes: Ints, sequence: Ints, start: Ints) -> Ints:
    ops = ops[np.argsort(start[ops], kind="stable")]
    # A key has the sequence number in its high half and the place in time in its low half, so one search does.
    keys = np.sort((sequence[ops].astype(np.int64) << 32) | np.arange(len(ops)), kind="stable")
    wanted = (sequence[nodes].astype(np.int64) << 32) | np.searchsorted(start[ops], start[nodes])
    before = take(keys, np.searchsorted(keys, wanted) - 1)
    return take(ops, np.where(before >> 32 == sequence[nodes], before & 0xFFFFFFFF, -1))
