"""The memory of all the ranks of a capture, a folder of snapshots or a stored report."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import pandas as pd

from msprof_cli.arrays import Arrays
from msprof_cli.errors import InputError
from msprof_cli.notices import Notice, folded, forbids_verdict, notice
from msprof_cli.profile.load import Loading, read_ranks
from msprof_cli.profile.memory.digest import digest_memory
from msprof_cli.profile.memory.snapshots import digest_snapshot
from msprof_cli.profile.memory.tables import (
    BEFORE_CAPTURE,
    RankMemory,
)
from msprof_cli.profile.model import Selection, stack_ranks
from msprof_cli.profile.stored import MEMORY_REPORT, is_stored, open_report, require_any_rank
from msprof_cli.readers.discover import find_runs
from msprof_cli.readers.formats import ReadOptions, Source
from msprof_cli.readers.ranks import Process, RankPlan
from msprof_cli.readers.snapshot import ONLY_FOR_MEMORY, SNAPSHOTS
from msprof_cli.schema import declared
from msprof_cli.trace.model import Need
from msprof_cli.trace.modules import STRUCTURES, Structure
from msprof_cli.trace.tree import NO_MODULE

_MORE_TABLES = ("purposes", "peaks", "failures", "components", "steps", "curve")


@dataclass(frozen=True)
class MemorySide:
    """The memory of all the ranks of a capture, or of a stored report."""

    ranks: pd.DataFrame
    at_peak: dict[Structure, pd.DataFrame]
    """A stored report has only the structure that it showed."""
    tables: dict[str, pd.DataFrame]
    """The rest of its tables."""
    inputs: list[Path]
    notices: list[Notice]
    missing_ranks: list[int]

    @property
    def highest(self) -> dict[str, int | None]:
        """The row of the rank with the highest peak."""
        row = self.ranks.sort_values(["peak_allocated_bytes", "rise_bytes"], ascending=False, kind="stable").iloc[0]
        return {str(name): None if pd.isna(value) else int(value) for name, value in row.items()}

    def holders(self, structure: Structure) -> pd.DataFrame:
        rows = self.at_peak[structure]
        return rows[rows["rank"] == self.highest["rank"]]

    def placed_share(self, structure: Structure) -> float:
        """Of what the capture allocated and holds at the peak, how much has a module."""
        rows = self.holders(structure)
        rows = rows[rows["path"] != BEFORE_CAPTURE]
        return float(rows["size_bytes"][rows["path"] != NO_MODULE].sum() / (rows["size_bytes"].sum() or 1))


def read_memory(path: Path, selection: Selection, loading: Loading) -> MemorySide:
    if is_stored(path):
        return _stored_side(path, selection)
    try:
        read = read_ranks(path, selection, loading, Need.MEMORY, partial(digest_memory, depth=selection.depth))
    except InputError as error:
        if error.remedy != ONLY_FOR_MEMORY:
            raise
        return _snapshots_side(path, selection, loading)
    ranks = {rank: memory for rank, memory in read.results.items() if memory}
    if not ranks:
        remedy = next(iter(read.sources.values())).format.remedies.get("memory", "Capture with profile_memory=True.")
        where = " in the chosen steps" if selection.chooses_steps else ""
        raise InputError(path, f"it has no records of device memory{where}", remedy)
    notices = folded({rank: memory.notices for rank, memory in ranks.items()}) + read.notices()
    without_memory = sorted(read.results.keys() - ranks.keys())
    if without_memory:
        notices.append(notice("ranks_without_memory", ranks=without_memory))
    return _side(ranks, read.plan.run.files(), notices, sorted({*without_memory, *read.missing()}))


def _snapshots_side(path: Path, selection: Selection, loading: Loading) -> MemorySide:
    if selection.chooses_steps:
        raise InputError(path, "a memory snapshot has no steps", "Leave out --steps and --kind.")
    plan = RankPlan(path, find_runs(path)[SNAPSHOTS], selection.ranks)
    read = plan.readable(loading.run(loading.tasks(plan, Need.MEMORY, partial(_read_snapshot, depth=selection.depth))))
    notices = folded({rank: memory.notices for rank, memory in read.results.items()}) + read.notices()
    return _side(read.results, plan.run.files(), notices, read.missing())


def _read_snapshot(source: Source, _options: ReadOptions, depth: int | None) -> list[Process[RankMemory]]:
    return [Process(source.rank, 0, digest_snapshot(source.path, depth), None)]


def _side(ranks: Mapping[int, RankMemory], inputs: list[Path], notices: list[Notice], missing: list[int]) -> MemorySide:
    def table(name: str) -> pd.DataFrame:
        parts = {rank: memory.tables[name] for rank, memory in ranks.items() if name in memory.tables}
        return _stack(name, parts) if parts else declared("memory", name).frame()

    facts = declared("memory", "ranks").frame({"rank": rank} | memory.facts for rank, memory in ranks.items())
    at_peak = {name: _stack("at_peak", {rank: ranks[rank].at_peak[name] for rank in ranks}) for name in STRUCTURES}
    return MemorySide(facts, at_peak, {name: table(name) for name in _MORE_TABLES}, inputs, notices, missing)


def _stack(table: str, by_rank: Mapping[int, Arrays]) -> pd.DataFrame:
    rows = declared("memory", table).select(stack_ranks(by_rank))
    for name in rows.columns.intersection(["step", "blocks", "reserved_bytes"]):
        rows = rows.assign(**{name: rows[name].astype("Int64").mask(rows[name] < 0)})
    return rows


class _MemoryFacts(msgspec.Struct):
    structure: Structure
    missing_ranks: list[int]


def _stored_side(path: Path, selection: Selection) -> MemorySide:
    with open_report(path, MEMORY_REPORT) as report:
        facts = msgspec.json.decode(report.summary, type=_MemoryFacts)
        # Reports of 0.1.0 have none of these, and their steps have no start.
        report.tables = dict.fromkeys(("purposes", "peaks", "failures"), msgspec.Raw(b"[]")) | report.tables
        tables = {
            name: declared("memory", name).frame(report.rows(name, defaults={"start_ns": None}))
            for name in ("ranks", "at_peak", *_MORE_TABLES)
        }
        if tables["ranks"].empty:
            raise ValueError("it has no ranks")
    missing = facts.missing_ranks
    if selection.ranks is not None:
        require_any_rank(path, tables["ranks"], selection.ranks)
        tables = {name: rows[rows["rank"].isin(selection.ranks)] for name, rows in tables.items()}
        missing = [rank for rank in missing if rank in selection.ranks]
    notices = [notice("ranks_without_memory", ranks=missing)] if missing else []
    # A report of a comparison stores the candidate's memory, but the notices of both sides.
    for stored in report.notices or ():
        if forbids_verdict(stored) and stored.side != "baseline":
            notices.append(msgspec.structs.replace(stored, side=None))
    if selection.chooses_steps:
        notices.append(notice("stored_memory_has_own_steps"))
    ranks, at_peak = tables.pop("ranks"), _cut_to_depth(tables.pop("at_peak"), selection.depth)
    return MemorySide(ranks, {facts.structure: at_peak}, tables, [path], notices, missing)


def _cut_to_depth(at_peak: pd.DataFrame, depth: int | None) -> pd.DataFrame:
    if depth is None or at_peak.empty:
        return at_peak
    rows = at_peak.assign(path=["/".join(path.split("/")[:depth]) for path in at_peak["path"]])
    rows = rows.groupby(["rank", "path", "phase", "op"], as_index=False, dropna=False).sum(min_count=1)
    return rows.sort_values(["rank", "size_bytes"], ascending=[True, False], ignore_index=True)
