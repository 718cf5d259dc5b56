"""Which calls of different ranks are one exchange. `match` knows that better, and brings its own."""

import os
import zlib
from pathlib import Path

import numpy as np

from msprof_cli.arrays import Arrays, Ints, group, maxima, minima, places_in_groups
from msprof_cli.trace.calls import DEFAULT_GROUP, NONE, Dump
from msprof_cli.trace.collectives import collective_names
from msprof_cli.trace.model import NEVER, Work
from msprof_cli.trace.waits import nearest_calls

_DIRECTIONS = {"send": 1, "recv": -1, "send_recv": 0}
_COLLECTIVE = 2
_TOGETHER_NS = 20_000  # The members of an exchange within one server end within this of each other.


def describe_calls(calls: Work, dump: Dump | None, file: Path) -> Arrays:
    """In a worker. `series` is the same on all ranks for one kind of call on one group, and `peer` is a global rank."""
    ops, groups = collective_names(calls).values(""), calls.group.values("")
    peer = np.full(len(calls), NONE)
    if dump and len(dump.calls) and len(calls):
        row = nearest_calls(dump.calls["start"].to_numpy(), dump.calls["end"].to_numpy(), calls.start, calls.end)
        stated = dump.calls.select(["op", "group", "peer", "start", "end"])
        # A send and a receive that were batched have the same times.
        by_key = {(call["start"], call["op"]): call for call in stated.take(_near(row, len(stated))).to_pylist()}
        starts = dump.calls["start"].to_numpy()
        for place in np.flatnonzero(row >= 0).tolist():
            if call := by_key.get((starts[row[place]], ops[place])):
                members = dump.members.get(call["group"], ())
                groups[place] = call["group"] or ""
                peer[place] = members[call["peer"]] if 0 <= call["peer"] < len(members) else NONE
    direction = np.array([_DIRECTIONS.get(op, _COLLECTIVE) for op in ops], np.int8)
    keys = (("" if op in _DIRECTIONS else op, name) for op, name in zip(ops, groups, strict=True))
    series = np.array([zlib.crc32(repr(key).encode(errors="replace")) for key in keys], np.int64)
    # Where nothing says who a call's partners are, the ranks of one file at least share a clock.
    is_vague = np.isin(groups, ["", DEFAULT_GROUP]) & (peer < 0)
    clock = np.where(is_vague, zlib.crc32(os.fsencode(file)), NONE)
    return {"series": series, "direction": direction, "peer": peer, "clock": clock, "ended": calls.end}


def _near(rows: Ints, count: int) -> Ints:
    return np.arange(max(rows[rows >= 0].min(initial=count) - 1, 0), min(rows.max() + 2, count))


def exchanges_of(calls: Arrays) -> Ints:
    """A number for each call, which its partners share. `calls` also has rank and step, in order within each rank."""
    rank, series, direction, peer = (calls[name].astype(np.int64) for name in ("rank", "series", "direction", "peer"))
    is_message = direction != _COLLECTIVE
    # Where only two ranks use a group, each one's peer is the other.
    used, first = group(series)
    lowest, highest = minima(used, rank, len(first), NEVER)[used], maxima(used, rank, len(first), 0)[used]
    has_third = np.bincount(used, (rank != lowest) & (rank != highest))[used] > 0
    peer = np.where((peer < 0) & ~has_third & (lowest < highest), lowest + highest - rank, peer)
    sends = np.where(direction == 0, rank < peer, direction > 0)
    sender, receiver = np.where(sends, rank, peer) * is_message, np.where(sends, peer, rank) * is_message
    queue, _ = group(series, sender, receiver, direction == 0, calls["step"])
    lane, _ = group(queue, rank)
    # Ranks that made different numbers of calls in a step are not running the same sequence.
    exchange = group(queue, np.bincount(lane)[lane], places_in_groups(lane))[0]
    if calls["clock"].min() == calls["clock"].max() >= 0 and len(np.unique(rank)) > 2:
        return _ending_together(np.where(is_message, NONE, exchange), calls["ended"])
    return exchange


def _ending_together(candidates: Ints, end: Ints) -> Ints:
    """Of calls that may be partners, those that end at the same moment are."""
    order = np.lexsort((end, candidates))
    is_apart = (np.diff(candidates[order]) != 0) | (np.diff(end[order]) > _TOGETHER_NS)
    together = np.empty(len(end), np.int64)
    together[order] = np.append(0, np.cumsum(is_apart))
    # A collective with a member left over did not have one clock after all.
    is_alone = np.bincount(together)[together] == 1
    is_whole = (candidates >= 0) & (np.bincount(candidates + 1, is_alone)[candidates + 1] > 0)
    return group(candidates, np.where(is_whole, NONE, together))[0]
