"""The chain of waits that makes a step as long as it is: from its end, back along whatever held each node up."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from msprof_cli.arrays import Ints, expand_spans, rows_where, take
from msprof_cli.replay.job import Replay
from msprof_cli.replay.rank_graph import Spent
from msprof_cli.trace.host import Cause


def typical_rank(replay: Replay) -> int:
    """The rank whose steps are nearest to the mean."""
    wall_ns = replay.steps.groupby("rank")["wall_ns"].mean()
    return int((wall_ns - replay.wall_ns).abs().nsmallest(1).index[0])


def critical_path(replay: Replay, rank: int, only_steps: Collection[int] | None = None) -> pd.DataFrame:
    """Stretches that fill the rank's steps: step, start, end, and the rank, work and cause that each is spent on.

    The times are on that rank's clock. Other ranks add only lengths, so their clocks need not agree with it.
    """
    awaited = replay.graph.awaited_edges()
    previous = take(replay.graph.source, awaited)
    length = _lengths(replay, previous)
    steps = replay.steps[replay.steps["rank"] == rank]
    if only_steps is not None:
        steps = steps[steps["step"].isin(only_steps)]
    previous_list, length_list, nodes, places = previous.tolist(), length.tolist(), [], []
    for place, (node, wall_ns) in enumerate(steps[["closing", "wall_ns"]].to_numpy().tolist()):
        while node >= 0 and wall_ns > 0:
            nodes.append(node)
            places.append(place)
            wall_ns -= length_list[node]
            node = previous_list[node]
    rows = _stretches(replay, np.array(nodes, np.int64), np.array(places, np.int64), length)
    return _in_time(rows, steps, replay.time[steps["closing"]])


def _lengths(replay: Replay, previous: Ints) -> Ints:
    """How long after the node that held it up each node ends. An exchange itself takes no time."""
    count, calls = len(replay.time), replay.calls
    length = np.zeros(len(previous), np.int64)
    follows = rows_where((previous[:count] >= 0) & (previous[:count] < count))
    length[follows] = replay.time[follows] - replay.time[previous[follows]]
    length[calls["node"]] = calls["duration"] - calls["wait"]
    return length


def _stretches(replay: Replay, nodes: Ints, places: Ints, length: Ints) -> pd.DataFrame:
    """From the end of each step backwards. What a node's pieces leave of its length is the latency of a launch."""
    pieces = replay.pieces
    by_node = np.argsort(pieces["node"], kind="stable")
    sorted_nodes = pieces["node"][by_node]
    visit, row = expand_spans(np.searchsorted(sorted_nodes, nodes), np.searchsorted(sorted_nodes, nodes, "right"))
    own = pd.DataFrame({name: pieces[name][by_node[row]] for name in ("rank", "work", "cause", "ns")})
    rest_ns = length[nodes] - np.bincount(visit, own["ns"], len(nodes))
    latency = pd.DataFrame({"cause": int(Cause.LAUNCH_BOUND), "ns": rest_ns, "visit": np.arange(len(nodes))})
    rows = pd.concat([own.assign(visit=visit)[::-1], latency[rest_ns != 0]]).sort_values("visit", kind="stable")
    rows[["rank", "work"]] = rows[["rank", "work"]].ffill().bfill()
    return rows.assign(place=places[rows["visit"]]).dropna().astype(np.int64).reset_index(drop=True)


def _in_time(rows: pd.DataFrame, steps: pd.DataFrame, closing: Ints) -> pd.DataFrame:
    """A path that is too long is cut at its step's start. A short one led to a rank that began the step later."""
    place, wall_ns = rows["place"], steps["wall_ns"].to_numpy()
    # A node that ends before the one that it waited for, as clocks allow, takes that much from what came before it.
    reach = rows["ns"].groupby(place).cumsum().groupby(place).cummax().clip(0, wall_ns[place])
    rows = rows.assign(start=closing[place] - reach, end=closing[place] - reach.groupby(place).shift(fill_value=0))
    first = rows.drop_duplicates("place", keep="last")
    opening = (closing - wall_ns)[first["place"]]
    rows = pd.concat([rows, first.assign(start=opening, end=first["start"], cause=int(Spent.PEER_WAIT))])
    rows = rows[rows["end"] > rows["start"]].sort_values(["place", "start"], ignore_index=True)
    return rows.assign(step=steps["step"].to_numpy()[rows["place"]])[["step", "start", "end", "rank", "work", "cause"]]
