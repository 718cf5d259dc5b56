"""All the ranks of one kind of dump in one table, with each group's members worked out."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli import arrays
from msprof_cli.arrays import Array
from msprof_cli.columns import Names
from msprof_cli.exchanges.digest import Activity
from msprof_cli.notices import Notice, notice
from msprof_cli.profile.model import KeptGraph, RankSums
from msprof_cli.readers.flight.dump import FLIGHT_RECORDER, WORLDS
from msprof_cli.readers.formats import Family
from msprof_cli.readers.msprobe.arguments import group_id
from msprof_cli.readers.msprobe.folders import MSPROBE
from msprof_cli.trace.calls import DEFAULT_GROUP, NONE, STATISTICS, Dump
from msprof_cli.words import spans

_Members = tuple[int, ...]
_Thread = tuple[int, str]
"""A rank, and the stand-in name of one of its groups."""

# A group's label stands in table cells, so it lists only this many runs of ranks.
_LABEL_SPANS = 4
# Each world size that is tried costs a hash of all its ranks, so few are tried, and only for a job that is not huge.
_MOST_HIDDEN_RANKS, _LARGEST_SEARCHED_WORLD = 128, 16_384
# The members of a group are in this share of their calls at the same time. The rest allows for the clocks' offsets.
_SIMULTANEOUS_SHARE = 0.8
# Max and Min are exact. Mean and Norm are sums, whose last bits depend on the tensor's layout and the threads.
_SUMMARY_SLACK = np.array([0, 0, 1e-5, 1e-5])


@dataclass(frozen=True, eq=False)
class Group:
    name: str
    members: Array
    """Global ranks, in the group's own order."""
    stated: bool
    """Unset where the members are only those ranks that were seen to use it."""

    @cached_property
    def label(self) -> str:
        return f"[{spans(self.members, _LABEL_SPANS)}]"


@dataclass
class Job:
    """Rows go by rank, and within a rank in the order of the calls. `job["op"]` is a column, as codes if it is text.

    Beside the fields of a `Call`, the columns are `rank` and the flags `p2p`, `rooted`, `unfinished` and `blind`.
    A blind call is a message whose peer cannot be known.
    """

    family: Family
    dumps: dict[int, Dump]
    activities: dict[int, Activity | None]
    sums_of: Callable[[int], dict[str, RankSums]]
    """A rank's sums by structure. There are none for a rank with no kernels."""
    calls: pd.DataFrame
    left_out: frozenset[int]
    """Ranks that have a dump, but were not chosen."""
    unreadable: frozenset[int]
    graphs: dict[int, KeptGraph] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)
    roles: list[str | None] = field(default_factory=list)
    """What each group is for, where that is known."""
    world_size: int = 0
    notices: list[Notice] = field(default_factory=list)
    _columns: dict[str, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.calls)

    def __getitem__(self, name: str) -> Array:
        if name not in self._columns:
            column = self.calls[name]
            self._columns[name] = (column.cat.codes if column.dtype == "category" else column).to_numpy()
        return self._columns[name]

    def __setitem__(self, name: str, values: Array) -> None:
        self._columns[name] = values

    def text(self, name: str, row: int) -> str | None:
        code = self[name][row]
        return None if code < 0 else str(self.calls[name].cat.categories[code])

    def names(self, name: str) -> Names:
        return Names(self[name], tuple(self.calls[name].cat.categories))

    def is_op(self, *ops: str) -> Array:
        return self.names("op").where(ops.__contains__)

    def rows_of(self, rank: int) -> range:
        first, end = np.searchsorted(self["rank"], np.array([rank, rank + 1], self["rank"].dtype))
        return range(first, end)

    def rank_of(self, row: int) -> int:
        return int(self["rank"][row])

    def ranks_of(self, rows: Array | list[int]) -> list[int]:
        """The ranks that made these calls, in order and each once."""
        return list(np.unique(self["rank"][rows]).tolist())

    def group_of(self, row: int) -> Group:
        return self.groups[int(self["group"][row])]

    def by_group(self, values: Iterable[Any], missing: Any) -> Array:
        """A value for each row, from one for each group. A call whose group is not known gets `missing`."""
        return np.array([*values, missing])[self["group"]]

    def summaries(self, side: str, rows: Array | list[int]) -> Array:
        """One row of Max, Min, Mean and Norm for each call; `side` is `sent` or `received`."""
        return np.stack([self[f"{side}_{statistic}"][rows] for statistic in STATISTICS], axis=1)

    def is_flawed(self, side: str) -> Array:
        """Whether the tensors that were `sent`, or `received`, hold NaN or Inf."""
        return np.logical_or(np.isinf(self[f"{side}_max"]), np.isinf(self[f"{side}_min"]))

    def seen_indexes(self, group: Group) -> dict[int, int]:
        """The captured members of a group, by the index in it that each gives itself."""
        return {self.dumps[rank].own_index.get(group.name, NONE): rank for rank in group.members.tolist()}

    def ranks_by_index(self, group: Group) -> dict[int, int]:
        if group.stated:
            return dict(enumerate(group.members.tolist()))
        seen = self.seen_indexes(group)
        if all(index == rank for index, rank in seen.items()):
            return {rank: rank for rank in range(self.world_size)}
        return {index: rank for index, rank in seen.items() if index != NONE}

    @cached_property
    def whole_logs(self) -> bool:
        """Whether no rank's log has dropped its early calls."""
        return all(dump.from_start for dump in self.dumps.values())

    @cached_property
    def is_hccl(self) -> bool:
        """Whether the dumps are those of HCCL's Flight Recorder."""
        return self.family == FLIGHT_RECORDER and any(dump.backend == "hccl" for dump in self.dumps.values())

    @property
    def scope(self) -> Array:
        """Calls pair only within one scope. msprobe counts afresh in each step."""
        return self["step"] if self.family == MSPROBE else np.broadcast_to(0, len(self))

    @property
    def absent(self) -> list[int]:
        return sorted(set(range(self.world_size)) - self.dumps.keys())


def number_rows(*columns: Array) -> Array:
    """A number from 0 for each distinct row of these integer columns, in the order of first appearance."""
    return arrays.group(*columns)[0].astype(np.int64)


def first_rows(numbers: Array) -> Array:
    return np.unique(numbers, return_index=True)[1]


def same_summaries(first: Array, second: Array) -> Array:
    """Compare two arrays that `Job.summaries` gave, row by row. A figure that either side lacks cannot differ."""
    with np.errstate(invalid="ignore", over="ignore"):
        largest = np.fmax(np.abs(first[:, :1]), np.abs(first[:, 1:2]))
        scale = np.nan_to_num(np.fmax(largest, np.abs(first)), posinf=0)
        close = np.abs(first - second) <= scale * _SUMMARY_SLACK
    return np.asarray((close | (first == second) | np.isnan(first) | np.isnan(second)).all(axis=1))


def resolve_groups(job: Job) -> None:
    """Number the groups, and make every peer and root a global rank."""
    _name_thread_groups(job)
    stated = _stated_members(job)
    job.world_size = _world_size(job, stated)
    world = tuple(range(job.world_size))
    default = _default_name(job, stated, world)
    world_names = {default, *WORLDS} if job.family == FLIGHT_RECORDER else {default}

    # A use is one rank's calls on one name. A group is a name, and the place of its members among `stated[name]`.
    use_of_row, first_uses = arrays.group(job["rank"], job["group"])
    uses_by_group: dict[tuple[str, int], list[int]] = defaultdict(list)
    for use, row in enumerate(first_uses):
        name = job.text("group", row)
        if name == DEFAULT_GROUP:
            name = default
        if name is not None:
            uses_by_group[name, _variant_used(job, job.rank_of(row), name, stated.get(name, []))].append(use)

    group_of_use = np.full(len(first_uses), NONE)
    for number, ((name, variant), uses) in enumerate(uses_by_group.items()):
        group_of_use[uses] = number
        if variant != NONE:
            job.groups.append(Group(name, np.array(stated[name][variant]), stated=True))
        elif name in world_names:
            job.groups.append(Group(name, np.array(world), stated=True))
        else:
            job.groups.append(Group(name, job["rank"][first_uses[uses]].astype(np.int64), stated=False))
    job["group"] = group_of_use[use_of_row]
    if job.family != MSPROBE:
        for column in ("peer", "root"):
            job[column] = _as_global(job, job[column])


def _stated_members(job: Job) -> dict[str, list[_Members]]:
    """Ranks can give one name to different groups, so a name has a list of variants."""
    stated: dict[str, dict[_Members, None]] = defaultdict(dict)
    for dump in job.dumps.values():
        for name, members in dump.members.items():
            stated[name][members] = None
    return {name: list(variants) for name, variants in stated.items()}


def _variant_used(job: Job, rank: int, name: str, variants: list[_Members]) -> int:
    """The one that the rank states itself, or else the first of which it is a member."""
    if members := job.dumps[rank].members.get(name):
        return variants.index(members)
    return next((variant for variant, members in enumerate(variants) if rank in members), NONE)


def _world_size(job: Job, stated: Mapping[str, list[_Members]]) -> int:
    last_members = [max(members) for variants in stated.values() for members in variants]
    last_rank = max([*job.dumps, *job.left_out, *job.unreadable, *last_members])
    size = max(last_rank + 1, *(dump.world_size for dump in job.dumps.values()))
    # An item of a batch gives only its group's id, which may be that of a world larger than what was captured.
    unknown_ids = set(job.calls["group"].cat.categories) - {*stated, DEFAULT_GROUP}
    if job.family == MSPROBE and unknown_ids and size < _LARGEST_SEARCHED_WORLD:
        larger = range(size, size + _MOST_HIDDEN_RANKS)
        return next((count for count in larger if group_id(range(count)) in unknown_ids), size)
    return size


def _default_name(job: Job, stated: Mapping[str, list[_Members]], world: _Members) -> str:
    """In msprobe dumps, naming no group and naming the group of all ranks are the same."""
    if job.family != MSPROBE:
        return DEFAULT_GROUP
    names = [name for name, variants in stated.items() if world in variants]
    return names[0] if len(names) == 1 else group_id(world)


def _as_global(job: Job, indexes: Array) -> Array:
    rows = np.flatnonzero((indexes >= 0) & (job["group"] >= 0))
    numbers, firsts = arrays.group(job["group"][rows], indexes[rows])
    firsts = rows[firsts]
    lookups = {code: job.ranks_by_index(job.groups[code]) for code in set(job["group"][firsts].tolist())}
    ranks = indexes.copy()
    ranks[rows] = np.array([lookups[job["group"][row]].get(indexes[row], NONE) for row in firsts], int)[numbers]
    return ranks


def _name_thread_groups(job: Job) -> None:
    """A trace of gloo tells only the worker thread that a call ran on. Give each group one thread of each member."""
    choices = {(rank, name): names for rank, dump in job.dumps.items() for name, names in dump.possible_groups.items()}
    if not choices:
        return
    indices = job.calls.groupby(["rank", "group"], observed=True).indices
    threads: dict[_Thread, Array] = {thread: np.asarray(indices[thread]) for thread in choices if thread in indices}
    groups = {name: members for dump in job.dumps.values() for name, members in dump.members.items()}
    named = {thread: names[0] for thread, names in choices.items() if len(names) == 1}
    for simultaneous in (True, False):
        for name, members in groups.items():
            if name not in named.values():
                free = {key: rows for key, rows in threads.items() if key not in named and name in choices[key]}
                ranks = [rank for rank in members if rank in job.dumps]
                named |= dict.fromkeys(_threads_alike(job, ranks, free, simultaneous=simultaneous), name)

    texts = job.calls["group"].astype(object).to_numpy().copy()
    taken = {(rank, name) for (rank, _), name in named.items()}
    for thread, rows in threads.items():
        if thread not in named:
            rank, stand_in = thread
            named[thread] = next((name for name in choices[thread] if (rank, name) not in taken), stand_in)
            taken.add((rank, named[thread]))
        texts[rows] = named[thread]
    job.calls["group"] = pd.Categorical(texts)
    job["group"] = job.calls["group"].cat.codes.to_numpy()
    if any(len(dump.members) > 1 for dump in job.dumps.values()):
        job.notices.append(notice("groups_from_threads"))


def _threads_alike(job: Job, ranks: list[int], free: Mapping[_Thread, Array], *, simultaneous: bool) -> list[_Thread]:
    """A thread of each rank, such that all make the same calls; if `simultaneous`, at the same times too."""
    by_calls: dict[bytes, dict[int, _Thread]] = defaultdict(dict)
    for thread, rows in free.items():
        by_calls[job["op"][rows].tobytes()].setdefault(thread[0], thread)
    for by_rank in by_calls.values():
        if ranks and all(rank in by_rank for rank in ranks):
            table = np.stack([free[by_rank[rank]] for rank in ranks])
            overlap = (job["start"][table].max(axis=0) <= job["end"][table].min(axis=0)) | job["rooted"][table[0]]
            if not simultaneous or overlap.mean() >= _SIMULTANEOUS_SHARE:
                return [by_rank[rank] for rank in ranks]
    return []
