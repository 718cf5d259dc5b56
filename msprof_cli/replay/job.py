"""The ranks' graphs as one, joined at their exchanges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from msprof_cli.arrays import Arrays, Floats, Ints, counts, group, minima, rows_where
from msprof_cli.replay.graph import Graph, Link
from msprof_cli.replay.rank_graph import RankGraph, Spent
from msprof_cli.trace.model import NEVER

_NODE_COLUMNS = ("source", "target", "node", "arrival", "opening", "closing", "end")


@dataclass(frozen=True)
class Change:
    saving_ns: Floats
    """For each piece of the replay. It is negative for one that takes longer."""
    without: tuple[Link, ...] = ()
    """The kinds of wait that no longer hold."""

    def __or__(self, other: "Change") -> "Change":
        """Both at once. Where both shorten one piece, the second is no further help."""
        both_save = (self.saving_ns > 0) & (other.saving_ns > 0)
        saving_ns = np.where(both_save, np.maximum(self.saving_ns, other.saving_ns), self.saving_ns + other.saving_ns)
        return Change(saving_ns, self.without + other.without)


def stack_graphs(graphs: Mapping[int, RankGraph], table: str) -> Arrays:
    """One table of all the ranks, with a column `rank`, and with nodes and work numbered throughout."""
    parts: list[Arrays] = [getattr(graph, table) for graph in graphs.values()]
    lengths = [len(next(iter(part.values()))) for part in parts]
    stacked = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    node_counts = [len(graph.time) for graph in graphs.values()]
    work_counts = [len(graph.work["end"]) for graph in graphs.values()]
    for names, sizes in ((_NODE_COLUMNS, node_counts), (("work",), work_counts)):
        counted = np.array(sizes, np.int32)
        for name in stacked.keys() & set(names):
            stacked[name] += np.repeat(np.cumsum(counted, dtype=np.int32) - counted, lengths)
    return stacked | {"rank": np.repeat(np.array(list(graphs), np.int32), lengths)}


class Replay:
    """Every figure is for a step, as a mean over the ranks and over the steps that all of them kept."""

    def __init__(self, graphs: Mapping[int, RankGraph], exchange: Ints | None = None) -> None:
        """`exchange` has a number for each of the ranks' calls in turn, which partners share."""
        self.ranks = list(graphs)
        self.time = np.concatenate([graph.time for graph in graphs.values()])
        self.ends = stack_graphs(graphs, "work")["end"]
        """For each piece of work, the node at which it ends."""
        self.calls = calls = stack_graphs(graphs, "calls")
        exchange, first = group(np.arange(len(calls["node"])) if exchange is None else exchange)
        # The last to arrive has the shortest call. Its sub-tasks may show that even it waited, for a rank that we lack.
        shortest = minima(exchange, calls["duration"], len(first), NEVER)[exchange]
        transfer = np.minimum(
            shortest, minima(exchange, (calls["duration"] - calls["waited"]).clip(0), len(first), NEVER)[exchange]
        )
        calls |= {"exchange": exchange, "wait": calls["duration"] - shortest, "transfer": transfer}

        tables = [stack_graphs(graphs, "pieces")]
        for spent, ns in ((Spent.TRANSFER, transfer), (Spent.PEER_WAIT, shortest - transfer)):
            columns = calls | {"ns": ns, "cause": np.full(len(ns), spent, np.int8)}
            tables.append({name: columns[name][ns > 0] for name in tables[0]})
        self.pieces = {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
        """node, ns, cause, work, step and rank."""
        self.graph = self._join(stack_graphs(graphs, "edges"), len(first))
        self.is_joined = bool((self.graph.link == Link.PEER).any())
        """Whether any rank waits for another."""

        steps = pd.DataFrame(stack_graphs(graphs, "steps"))
        steps["wall_ns"] = self.time[steps["closing"]] - self.time[steps["opening"]]
        is_shared = steps.groupby("step")["rank"].transform("size") == len(graphs)
        self.steps = steps[is_shared] if is_shared.any() else steps
        """rank, step, wall_ns, and the nodes opening and closing."""
        self.wall_ns = self._mean(self.steps["wall_ns"].to_numpy())

    def _join(self, edges: Arrays, exchange_count: int) -> Graph:
        """An exchange is a node that waits for each member's arrival, and for which each member's end waits."""
        calls = self.calls
        met = rows_where(counts(calls["exchange"], exchange_count)[calls["exchange"]] > 1)
        meeting = calls["exchange"][met] + len(self.time)
        parts: list[Sequence[Ints | int]] = [
            [edges[name] for name in ("source", "target", "slack", "link")],
            (calls["arrival"], calls["node"], calls["wait"], Link.ORDER),
            (calls["arrival"][met], meeting, calls["wait"][met], Link.PEER),
            (meeting, calls["node"][met], 0, Link.PEER),
        ]
        source, target, slack, link = map(
            np.concatenate, zip(*(np.broadcast_arrays(*part) for part in parts), strict=True)
        )
        return Graph(len(self.time) + exchange_count, source, target, slack, link.astype(np.int8))

    def _mean(self, by_step: Floats) -> float:
        return float(pd.Series(by_step).groupby(self.steps["rank"].to_numpy()).mean().mean())

    @cached_property
    def share_of_mean(self) -> Floats:
        """For each piece, what its time counts for in the mean step of the mean rank."""
        steps = self.steps.groupby("rank")["step"].size()
        share = 1 / (steps.reindex(self.pieces["rank"]).fillna(np.inf).to_numpy() * len(steps))
        counted: Floats = share * np.isin(self.pieces["step"], self.steps["step"])
        return counted

    def without_time(self, *causes: int) -> Change:
        return Change(self.pieces["ns"] * np.isin(self.pieces["cause"], causes).astype(float))

    def _by_node(self, change: Change) -> Floats:
        return np.bincount(self.pieces["node"], change.saving_ns, self.graph.node_count).astype(float)

    def times(self, change: Change) -> Ints:
        """When each node would end."""
        advance = self.graph.advances(self._by_node(change))[: len(self.time)]
        return np.asarray(self.time - advance.round().astype(np.int64))

    def gain_ns(self, change: Change) -> float:
        """The measured step, less the step that is replayed with the change."""
        if not change.saving_ns.any() and not change.without:
            return 0.0
        saving = self._by_node(change)
        without = np.isin(self.graph.link, change.without) if change.without else None
        advance = self.graph.advances(saving, without)
        by_rank = self.steps.groupby("rank")
        first, last = by_rank["opening"].first().to_numpy(), by_rank["closing"].last().to_numpy()
        # Steps come round again, so a rank that now ends further ahead of the others would also have begun so.
        ahead = advance[last] - advance[last].min()
        if ahead.any() and Link.PEER not in change.without and self.is_joined:
            saving[first] += ahead
            advance = self.graph.advances(saving, without)
        return self._mean(advance[self.steps["closing"]] - advance[self.steps["opening"]])
