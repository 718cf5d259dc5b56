"""Links, or groups, that move data more slowly than their like."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from msprof_cli.exchanges.findings import finding_at, finding_of
from msprof_cli.exchanges.job import Job, ranks_by_index
from msprof_cli.exchanges.timing import Timing
from msprof_cli.findings import Finding
from msprof_cli.trace.calls import NONE
from msprof_cli.words import counted, duration

_COLUMNS = ["source", "target", "medium", "transfers", "size_bytes", "time_ns", "size_class", "layout"]
# Sizes and times are floats until they have been summed, so that the sums cannot overflow.
_TYPES = dict.fromkeys(_COLUMNS, "int64") | {"medium": "object", "size_bytes": "float64", "time_ns": "float64"}
_SLOW = 1.5
_SLOW_GROUP = 2.0
# Below this, a transfer's time is mostly latency and jitter.
_LEAST_TRANSFER_NS = 5_000
_FEWEST_TRANSFERS = 3
_MOST_NAMED = 4


def link_table(job: Job) -> pd.DataFrame:
    """A row for each direction of each link. `slowdown_ratio` sets it against the other links of its medium."""
    lookups: dict[int, dict[int, int]] = {}
    numbers = {(group.name, rank): n for n, group in enumerate(job.groups) for rank in group.members.tolist()}
    rows = []
    for rank, dump in job.dumps.items():
        for link in dump.links:
            if (number := numbers.get((link.group, rank))) is None:
                continue
            if number not in lookups:
                lookups[number] = ranks_by_index(job, job.groups[number])
                if not job.groups[number].stated and all(i == r for i, r in lookups[number].items()):
                    lookups[number] = {}  # Indexes that are the ranks, as far as can be seen.
            ends = [lookups[number].get(index, NONE) if lookups[number] else index for index in link[1:3]]
            if lookups[number] or job.groups[number].stated or rank in ends:
                size_class = (link.size_bytes // link.transfers).bit_length()
                rows.append((*ends, *link[3:], size_class, len(job.groups[number].members)))
    table = pd.DataFrame(rows, columns=_COLUMNS).astype(_TYPES)
    table = table[(table["source"] != NONE) & (table["target"] != NONE)]
    like = ["medium", "size_class", "layout"]
    table = table.groupby(["source", "target", *like], as_index=False).sum()
    cost = table["time_ns"] / table["size_bytes"]
    costs = cost.groupby([table[name] for name in like])
    # The lower quartile, since among the links of a small group half may be slow.
    usual = costs.transform("quantile", 0.25, interpolation="lower") * table["size_bytes"]
    judged = (costs.transform("size") > 1) & (table["time_ns"] / table["transfers"] >= _LEAST_TRANSFER_NS)
    table = table.assign(usual=usual * judged, judged=table["time_ns"] * judged, samples=table["transfers"] * judged)
    sums = ["transfers", "size_bytes", "time_ns", "usual", "judged", "samples"]
    table = table.groupby(["source", "target", "medium"], as_index=False)[sums].sum()
    table["gb_per_s"] = table["size_bytes"] / table["time_ns"]
    table["slowdown_ratio"] = (table["judged"] / table["usual"]).where(table["samples"] >= _FEWEST_TRANSFERS)
    table[["size_bytes", "time_ns"]] = table[["size_bytes", "time_ns"]].clip(upper=2**62).astype("int64")
    table = table.drop(columns=["usual", "judged", "samples"])
    return table.sort_values("slowdown_ratio", ascending=False, kind="stable", ignore_index=True)


def slow_links(links: pd.DataFrame) -> list[Finding]:
    slow = links[links["slowdown_ratio"] >= _SLOW]
    slow = slow.assign(low=slow[["source", "target"]].min(axis=1), high=slow[["source", "target"]].max(axis=1))
    found = []
    for link in slow.drop_duplicates(["low", "high"]).to_dict("records"):
        words = {str(name): value for name, value in link.items()} | {"count": counted(link["transfers"], "transfer")}
        found.append(finding_of("slow_link", [link["low"], link["high"]], certain=True, **words))
    if len(found) > 1 and len(shared := set.intersection(*(set(one.ranks) for one in found))) == 1:
        port = finding_of("slow_port", list(shared), count=len(found))
        return [replace(port, consequences=[one.message for one in found[:_MOST_NAMED]])]
    if len(found) > _MOST_NAMED:
        found[_MOST_NAMED - 1].evidence.append(f"{len(found) - _MOST_NAMED} more links are slow: see the table links.")
    return found[:_MOST_NAMED]


def slow_groups(timing: Timing) -> Iterator[Finding]:
    """Where no link is recorded: a group whose transfers always take longer than the same ones in other groups."""
    exchanges, job = timing.exchanges, timing.exchanges.job
    rows = exchanges.first_row[(exchanges.size > 1) & (exchanges.size == exchanges.wanted)]
    rows = rows[(job["shape"][rows] >= 0) & ~job["rooted"][rows] & ~job["p2p"][rows]]
    # Groups of one size but another stride cross other links.
    layouts = np.array([hash(np.diff(np.sort(group.members)).tobytes()) for group in job.groups], np.int64)
    calls = pd.DataFrame({name: job[name][rows] for name in ("group", "op", "shape", "dtype")})
    calls = calls.assign(layout=layouts[calls["group"]], time=timing.transfer[rows], row=rows)
    like = ["op", "shape", "dtype", "layout"]
    table = calls.groupby(["group", *like], as_index=False).agg(
        least=("time", "min"), typical=("time", "median"), calls=("time", "size"), row=("row", "first")
    )
    table["usual"] = table.groupby(like)["typical"].transform("quantile", 0.25, interpolation="lower")
    table["excess"] = table["least"] - table["usual"]
    clear = (table["calls"] >= _FEWEST_TRANSFERS) & (table["excess"] > 3 * timing.noise)
    slow = table[clear & (table["least"] >= _SLOW_GROUP * table["usual"])]
    for worst in slow.sort_values("excess", ascending=False).drop_duplicates("group").to_dict("records")[:_MOST_NAMED]:
        members = sorted(job.group_of(worst["row"]).members.tolist())
        times = {name: duration(worst[name]) for name in ("typical", "usual")}
        yield finding_at(job, worst["row"], "slow_group", members, certain=len(members) == 2, **times)
