"""All the ranks of one kind of dump in one table, with each group's members worked out."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd
import pyarrow as pa

from msprof_cli.notices import Notice
from msprof_cli.readers.flight.dump import FLIGHT_RECORDER, WORLDS
from msprof_cli.readers.formats import Family, Source
from msprof_cli.readers.legacy import arrays
from msprof_cli.readers.msprobe.arguments import group_id
from msprof_cli.readers.msprobe.folders import MSPROBE
from msprof_cli.readers.ranks import ReadRanks
from msprof_cli.trace.calls import DEFAULT_GROUP, NONE, P2P_OPS, ROOTED_OPS, Dump, State
from msprof_cli.words import spans

Array = npt.NDArray[Any]
# When a group's id is tested against worlds larger than the one seen, this many larger sizes are tried.
_HIDDEN_RANKS = 128


@dataclass(frozen=True, eq=False)
class Group:
    name: str
    members: Array
    """Global ranks, in the group's own order."""
    stated: bool
    """Unset where the members are only those ranks that were seen to use it."""

    @cached_property
    def label(self) -> str:
        return f"[{spans(self.members, 4)}]"


@dataclass
class Job:
    """Rows go by rank, and within a rank in the order of the calls. `job["op"]` is a column, as codes if it is text."""

    family: Family
    dumps: dict[int, Dump]
    sources: dict[int, Source]
    places: dict[int, int]
    """Each rank's place among the processes of its source."""
    calls: pd.DataFrame
    left_out: frozenset[int] = frozenset()
    """Ranks that have a dump, but were not chosen."""
    unreadable: frozenset[int] = frozenset()
    groups: list[Group] = field(default_factory=list)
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

    def is_op(self, *ops: str) -> Array:
        return arrays.where_text(self.calls["op"], ops.__contains__)

    def rows_of(self, rank: int) -> range:
        first, end = np.searchsorted(self["rank"], np.array([rank, rank + 1], self["rank"].dtype))
        return range(first, end)

    def group_of(self, row: int) -> Group:
        group: Group = self.groups[self["group"][row]]
        return group

    def by_group(self, values: Iterable[Any], missing: Any) -> Array:
        """A value for each row, from one for each group. A call whose group is not known gets `missing`."""
        return np.array([*values, missing])[self["group"]]

    @cached_property
    def whole_logs(self) -> bool:
        """Whether no rank's log has dropped its early calls."""
        return all(dump.from_start for dump in self.dumps.values())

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


def count_within(numbers: Array) -> Array:
    """Each row's position among the rows that have its number."""
    return pd.Series(numbers).groupby(numbers, sort=False).cumcount().to_numpy()


def first_rows(numbers: Array) -> Array:
    return np.unique(numbers, return_index=True)[1]


def assemble(read: ReadRanks[Dump], steps: frozenset[int] | None, left_out: frozenset[int]) -> Job:
    dumps, family = read.results, next(iter(read.sources.values())).format.family
    tables = [dump.calls for dump in dumps.values()]
    calls = pa.concat_tables(tables).unify_dictionaries().to_pandas()
    calls["rank"] = np.repeat(np.array(list(dumps), np.int32), [len(table) for table in tables])
    for dump in dumps.values():
        dump.calls = dump.calls.schema.empty_table()  # One copy is enough.
    if steps is not None and family != FLIGHT_RECORDER:
        calls = calls[calls["step"].isin(steps)].reset_index(drop=True)
    unreadable = frozenset(rank for rank, source, _ in read.errors if source.rank is not None) - dumps.keys()
    job = Job(family, dumps, read.sources, read.places, calls, left_out, unreadable)
    job["p2p"] = job.is_op(*P2P_OPS)
    job["unfinished"] = job["state"] == State.UNFINISHED
    job["rooted"] = job.is_op(*ROOTED_OPS)
    return job


def resolve_groups(job: Job) -> None:
    """Number the groups, and make every peer and root a global rank."""
    stated = _stated_members(job)
    job.world_size = _world_size(job, stated)
    world = tuple(range(job.world_size))
    pairs, rows = arrays.group(job["rank"], job["group"])
    uses = [(int(job["rank"][row]), job.text("group", row)) for row in rows]
    default = _default_name(job, stated, world)
    world_names = {default, *WORLDS} if job.family == FLIGHT_RECORDER else {default}

    numbers: dict[tuple[str, int], int] = {}
    users: dict[int, list[int]] = defaultdict(list)
    members: list[tuple[int, ...]] = []
    codes = np.full(len(uses), NONE)
    for position, (rank, name) in enumerate(uses):
        if name is None:
            continue
        name = default if name == DEFAULT_GROUP else name
        own = job.dumps[rank].members.get(name)
        choices = stated.get(name, [])
        variant = next((n for n, ranks in enumerate(choices) if (ranks == own if own else rank in ranks)), NONE)
        if (name, variant) not in numbers:
            numbers[name, variant] = len(members)
            members.append(choices[variant] if variant != NONE else world if name in world_names else ())
        codes[position] = numbers[name, variant]
        users[numbers[name, variant]].append(rank)
    job.groups = [
        Group(name, np.array(members[number] or users[number]), stated=bool(members[number]))
        for (name, _), number in numbers.items()
    ]
    job["group"] = codes[pairs]
    if job.family != MSPROBE:
        for column in ("peer", "root"):
            job[column] = _as_global(job, job[column])


def _stated_members(job: Job) -> dict[str, list[tuple[int, ...]]]:
    """Ranks can give one name to different groups, so a name has a list of them."""
    stated: dict[str, dict[tuple[int, ...], None]] = defaultdict(dict)
    for dump in job.dumps.values():
        for name, members in dump.members.items():
            stated[name][members] = None
    return {name: list(variants) for name, variants in stated.items()}


def _world_size(job: Job, stated: Mapping[str, Sequence[tuple[int, ...]]]) -> int:
    last_members = [max(ranks) for variants in stated.values() for ranks in variants]
    last_rank = max([*job.dumps, *job.left_out, *job.unreadable, *last_members])
    size = max(last_rank + 1, *(dump.world_size for dump in job.dumps.values()))
    # An item of a batch gives only its group's id, which may be that of a world larger than what was captured.
    if job.family == MSPROBE and (unknown := set(job.calls["group"].cat.categories) - {*stated, DEFAULT_GROUP}):
        larger = range(size, size + _HIDDEN_RANKS) if size < _HIDDEN_RANKS**2 else ()
        return next((count for count in larger if group_id(range(count)) in unknown), size)
    return size


def _default_name(job: Job, stated: Mapping[str, Sequence[tuple[int, ...]]], world: tuple[int, ...]) -> str:
    """In msprobe dumps, naming no group and naming the group of all ranks are the same."""
    if job.family != MSPROBE:
        return DEFAULT_GROUP
    names = [name for name, variants in stated.items() if world in variants]
    return names[0] if len(names) == 1 else group_id(world)


def ranks_by_index(job: Job, group: Group) -> dict[int, int]:
    if group.stated:
        return dict(enumerate(group.members.tolist()))
    told = {job.dumps[rank].own_index.get(group.name, NONE): rank for rank in group.members.tolist()}
    if all(index == rank for index, rank in told.items()):
        return {rank: rank for rank in range(job.world_size)}
    return {index: rank for index, rank in told.items() if index != NONE}


def _as_global(job: Job, indexes: Array) -> Array:
    rows = np.flatnonzero((indexes >= 0) & (job["group"] >= 0))
    numbers, firsts = arrays.group(job["group"][rows], indexes[rows])
    firsts = rows[firsts]
    lookups = {code: ranks_by_index(job, job.groups[code]) for code in set(job["group"][firsts].tolist())}
    result = indexes.copy()
    result[rows] = np.array([lookups[job["group"][row]].get(indexes[row], NONE) for row in firsts], int)[numbers]
    return result
