"""How much earlier each node of a graph would end, were some nodes shorter.

A node begins when the last of those that it waits for lets it. Each edge has its *slack*: how much longer the node in
fact waited. So a node's *advance* is the least that any edge allows, which is that edge's slack and its source's
advance, plus what the node saves itself. That is a shortest path. Only slacks enter, so clocks need not agree.
"""

from enum import IntEnum

import numpy as np

from msprof_cli.arrays import Floats, Ints, Mask, minima, rows_where
from msprof_cli.trace.model import NEVER


class Link(IntEnum):
    ORDER = 0
    """On a thread or a stream, or from one stream to another."""
    LAUNCH = 1
    BLOCKING = 2
    """The host waits for the device, in a call that the program chose to make."""
    PEER = 3


class Graph:
    def __init__(self, node_count: int, source: Ints, target: Ints, slack: Ints, link: Ints) -> None:
        """Edges that form a circle, as calls that were paired wrongly can, are left out. Their waits become fixed."""
        self.node_count = node_count
        for is_suspect in (link == Link.PEER, source >= target, None):
            part = _strong_parts(node_count, source, target)
            is_circular = part[source] == part[target]
            if is_suspect is None or not is_circular.any():
                break
            # Such an edge stays in the arrays, and leads from a spare node that nothing reaches.
            source = np.where(is_circular & is_suspect, node_count, source)
        order = rows_where(source < node_count)
        order = order[np.argsort(source[order], kind="stable")]
        self.source, self.target, self.link = source[order], target[order], link[order]
        least_slack = minima(self.target, slack[order], node_count, NEVER)
        self.slack = (slack[order] - least_slack[self.target]).astype(float)
        self._roots = rows_where(least_slack == NEVER)
        # SciPy numbers the parts in the order of the edges, or against it.
        runs_forward = not len(order) or part[self.source[0]] < part[self.target[0]]
        self._in_order = np.argsort(part[:node_count] if runs_forward else -part[:node_count]).astype(np.int32)

    def advances(self, saving: Floats, without: Mask | None = None) -> Floats:
        """`saving` is negative for a node that takes longer. `without` marks the edges that no longer hold."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import dijkstra

        # Dijkstra's method allows no negative weight. A level that rises along every edge makes up for those.
        level = np.empty(self.node_count)
        level[self._in_order] = np.cumsum(1 + np.maximum(-saving[self._in_order], 0))
        weight = self.slack + saving[self.target] + level[self.target] - level[self.source]
        if without is not None:
            weight[without] = np.inf
        # One more node leads to all those that wait for nothing.
        weights = np.concatenate([weight, saving[self._roots] + level[self._roots]])
        first_edges = np.searchsorted(self.source, np.arange(self.node_count + 1, dtype=self.source.dtype))
        # SciPy 1.13 takes only 32-bit indexes here.
        first_edges = np.append(first_edges, len(weights)).astype(np.int32)
        targets = np.concatenate([self.target, self._roots]).astype(np.int32)
        matrix = csr_array((weights, targets, first_edges), shape=(self.node_count + 1, self.node_count + 1))
        advance: Floats = dijkstra(matrix, indices=[self.node_count])[0, :-1] - level
        return advance

    def awaited_edges(self) -> Ints:
        """For each node, the edge that held it up as measured, or -1. In a tie it is the one of the lowest `Link`."""
        edges = rows_where(self.slack == 0)
        edges = edges[np.argsort(-self.link[edges], kind="stable")]
        awaited = np.full(self.node_count, -1, np.int32)
        awaited[self.target[edges]] = edges
        return awaited


def _strong_parts(node_count: int, source: Ints, target: Ints) -> Ints:
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    edges = csr_array((np.ones(len(source)), (source, target)), shape=(node_count + 1, node_count + 1))
    parts: Ints = connected_components(edges, connection="strong")[1]
    return parts
