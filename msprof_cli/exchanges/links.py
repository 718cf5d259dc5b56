"""Links, or groups, that move data more slowly than their like."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from msprof_cli.catalogue import phrase
from msprof_cli.exchanges.findings import MOST_NAMED, finding_at, new_finding
from msprof_cli.exchanges.job import Job
from msprof_cli.exchanges.timing import Timing
from msprof_cli.findings import Finding
from msprof_cli.trace.calls import NONE

_COLUMNS = ["source", "target", "medium", "transfers", "size_bytes", "time_ns", "size_class", "group_size"]
# Sizes and times are floats until they have been summed, and are then capped, so that the sums cannot overflow.
_TYPES = dict.fromkeys(_COLUMNS, "int64") | {"medium": "object", "size_bytes": "float64", "time_ns": "float64"}
_LARGEST_SUM = 2**62
# Sound links differ by less than this. A group's time is only inferred from its calls, so it needs a wider margin.
_SLOW_LINK_RATIO, _SLOW_GROUP_RATIO = 1.5, 2.0
# The lower quartile stands for the usual time, since among the links of a small group half may be slow.
_USUAL_QUANTILE = 0.25
# Below this, a transfer's time is mostly latency and jitter.
_LEAST_TRANSFER_NS = 5_000
# One or two slow transfers may be chance.
_FEWEST_TRANSFERS = 3


def _list_traffic(job: Job) -> Iterator[tuple[object, ...]]:
    """The rows of `_COLUMNS` that the dumps record, with the ends of each link as global ranks."""
    groups = {(group.name, rank): group for group in job.groups for rank in group.members.tolist()}
    lookups = {}
    for rank, dump in job.dumps.items():
        for link in dump.links:
            group = groups.get((link.group, rank))
            if group is None:
                continue
            if group not in lookups:
                ranks = job.ranks_by_index(group)
                # Indexes that are the ranks, as far as can be seen, are taken as they are, even beyond the known world.
                are_ranks = not group.stated and all(index == member for index, member in ranks.items())
                lookups[group] = {} if are_ranks else ranks
            ends = [link.source, link.target]
            if lookups[group]:
                ends = [lookups[group].get(index, NONE) for index in ends]
            if NONE not in ends and (lookups[group] or rank in ends):
                size_class = (link.size_bytes // link.transfers).bit_length()
                yield *ends, link.medium, link.transfers, link.size_bytes, link.time_ns, size_class, len(group.members)


def link_table(job: Job) -> pd.DataFrame:
    """A row for each direction of each link. `slowdown_ratio` sets it against the other links of its medium."""
    like = ["medium", "size_class", "group_size"]
    table = pd.DataFrame(list(_list_traffic(job)), columns=_COLUMNS).astype(_TYPES)
    table = table.groupby(["source", "target", *like], as_index=False).sum()
    ns_per_byte = (table["time_ns"] / table["size_bytes"]).groupby([table[name] for name in like])
    usual_ns = ns_per_byte.transform("quantile", _USUAL_QUANTILE, interpolation="lower") * table["size_bytes"]
    is_judged = (ns_per_byte.transform("size") > 1) & (table["time_ns"] / table["transfers"] >= _LEAST_TRANSFER_NS)
    table["usual_ns"] = usual_ns.where(is_judged, 0)
    table["judged_ns"] = table["time_ns"].where(is_judged, 0)
    table["judged"] = table["transfers"].where(is_judged, 0)

    sums = ["transfers", "size_bytes", "time_ns", "usual_ns", "judged_ns", "judged"]
    table = table.groupby(["source", "target", "medium"], as_index=False)[sums].sum()
    table["gb_per_s"] = table["size_bytes"] / table["time_ns"]
    table["slowdown_ratio"] = (table["judged_ns"] / table["usual_ns"]).where(table["judged"] >= _FEWEST_TRANSFERS)
    table[["size_bytes", "time_ns"]] = table[["size_bytes", "time_ns"]].clip(upper=_LARGEST_SUM).astype("int64")
    table = table.drop(columns=["usual_ns", "judged_ns", "judged"])
    return table.sort_values("slowdown_ratio", ascending=False, kind="stable", ignore_index=True)


def find_slow_links(links: pd.DataFrame) -> list[Finding]:
    """Each link is told by its slower direction. Where all the slow ones meet at one rank, that rank is blamed."""
    by_ends: dict[tuple[int, ...], Finding] = {}
    for link in links[links["slowdown_ratio"] >= _SLOW_LINK_RATIO].to_dict("records"):
        ends = sorted([link["source"], link["target"]])
        figures = {name: link[name] for name in ("medium", "transfers", "gb_per_s", "slowdown_ratio")}
        by_ends.setdefault(tuple(ends), new_finding("slow_link", ends, **figures))
    worst = list(by_ends.values())[:MOST_NAMED]
    common = set.intersection(*map(set, by_ends)) if len(by_ends) > 1 else set()
    if len(common) == 1:
        port = new_finding("slow_link.port", list(common), links=len(by_ends))
        port.consequences = [finding.statement for finding in worst]
        return [port]
    if len(by_ends) > MOST_NAMED:
        worst[-1].evidence.append(phrase("slow_link.evidence.more", links=len(by_ends) - MOST_NAMED))
    return worst


def find_slow_groups(timing: Timing) -> Iterator[Finding]:
    """Where no link is recorded: a group whose transfers always take longer than the same ones in other groups."""
    exchanges, job = timing.exchanges, timing.job
    rows = exchanges.first_row[(exchanges.size > 1) & (exchanges.size == exchanges.wanted)]
    rows = rows[(job["shape"][rows] >= 0) & ~job["rooted"][rows] & ~job["p2p"][rows]]
    # Groups of one size but another stride cross other links.
    layouts = np.array([hash(np.diff(np.sort(group.members)).tobytes()) for group in job.groups], np.int64)
    calls = pd.DataFrame({name: job[name][rows] for name in ("group", "op", "shape", "dtype")})
    calls = calls.assign(layout=layouts[calls["group"]], time=timing.transfer[rows], row=rows)
    like = ["op", "shape", "dtype", "layout"]
    table = calls.groupby(["group", *like], as_index=False).agg(
        least=("time", "min"), typical_ns=("time", "median"), calls=("time", "size"), row=("row", "first")
    )
    table["usual_ns"] = table.groupby(like)["typical_ns"].transform("quantile", _USUAL_QUANTILE, interpolation="lower")
    table["excess"] = table["least"] - table["usual_ns"]
    is_clear = (table["calls"] >= _FEWEST_TRANSFERS) & (table["excess"] > timing.noise_limit)
    slow = table[is_clear & (table["least"] >= _SLOW_GROUP_RATIO * table["usual_ns"])]
    for worst in slow.sort_values("excess", ascending=False).drop_duplicates("group").to_dict("records")[:MOST_NAMED]:
        members = sorted(job.group_of(worst["row"]).members.tolist())
        times = {name: worst[name] for name in ("typical_ns", "usual_ns")}
        yield finding_at(job, worst["row"], "slow_link.group", members, certain=len(members) == 2, **times)
