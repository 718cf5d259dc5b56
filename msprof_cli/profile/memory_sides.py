"""One side's memory tables, from a capture or from a stored report."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import pandas as pd

from msprof_cli.errors import InputError
from msprof_cli.notices import Notice, folded, notice
from msprof_cli.profile.load import Loading, missing_ranks, rank_notices
from msprof_cli.profile.memory import BEFORE, RankMemory, rank_memory
from msprof_cli.profile.model import Selection
from msprof_cli.profile.stored import is_stored
from msprof_cli.profile.tables import paths_of
from msprof_cli.readers.discover import find_profile
from msprof_cli.readers.ranks import RankPlan
from msprof_cli.readers.values import read_json
from msprof_cli.schema import declared
from msprof_cli.trace.attribution import INFERRED, MARKS
from msprof_cli.trace.model import Need
from msprof_cli.words import spans

MEMORY_VERSION = 1
BEFORE_CAPTURE = "(before the capture)"
_TABLES = ("ranks", "at_peak", "components", "steps", "curve")
_STORE_AGAIN = "Pass the capture, or store it with: msprof-cli memory PROFILE -o memory.json"
_WHOLE_NUMBERS = {
    "count": Annotated[int, msgspec.Meta(ge=0, le=2**62)],
    "int": Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)],
}


@dataclass(frozen=True)
class MemorySide:
    ranks: pd.DataFrame
    at_peak: dict[str, pd.DataFrame]
    """By structure. A stored report has only the one that it showed."""
    inputs: list[Path]
    tables: dict[str, pd.DataFrame]
    """components, steps and curve."""
    notices: list[Notice]
    missing_ranks: list[int]

    @property
    def highest(self) -> dict[str, int | None]:
        """The row of the rank with the highest peak."""
        row = self.ranks.sort_values(["peak_allocated_bytes", "rise_bytes"], ascending=False, kind="stable").iloc[0]
        return {str(name): None if pd.isna(value) else int(value) for name, value in row.items()}

    def holders(self, structure: str) -> pd.DataFrame:
        rows = self.at_peak[structure]
        return rows[rows["rank"] == self.highest["rank"]]


def read_side(path: Path, options: Selection, loading: Loading) -> MemorySide:
    if is_stored(path):
        return _stored_side(path, options)
    plan = RankPlan(path, find_profile(path), options.ranks)
    read = loading.read(plan, Need.MEMORY, rank_memory, options)
    ranks = {rank: own for rank, own in read.results.items() if own}
    if not ranks:
        remedy = next(iter(read.sources.values())).format.remedies.get("memory", "Capture with profile_memory=True.")
        chosen = " in the chosen steps" * (options.steps is not None or bool(options.kind))
        raise InputError(path, f"it has no records of device memory{chosen}", remedy)
    notices = folded({rank: own.notices for rank, own in ranks.items()}) + rank_notices(plan, read)
    if lacking := sorted(read.results.keys() - ranks.keys()):
        notices.append(notice("ranks_without_memory", ranks=lacking))
    components = (
        {"rank": rank, "component": name, "size_bytes": size}
        for rank, own in ranks.items()
        for name, size in sorted(own.components.items(), key=lambda item: -item[1])
    )
    tables = {"components": declared("memory", "components").frame(components)}
    tables |= {
        name: _stacked(name, {rank: getattr(own, name) for rank, own in ranks.items()}) for name in ("steps", "curve")
    }
    return MemorySide(
        declared("memory", "ranks").frame({"rank": rank} | own.facts for rank, own in ranks.items()),
        {structure: _at_peak(ranks, structure) for structure in (MARKS, INFERRED)},
        plan.run.files(),
        tables,
        notices,
        sorted({*lacking, *missing_ranks(plan, read)}),
    )


def _stacked(table: str, by_rank: Mapping[int, pd.DataFrame]) -> pd.DataFrame:
    rows = pd.concat([rows.assign(rank=rank) for rank, rows in by_rank.items()], ignore_index=True)
    return declared("memory", table).select(rows)


def _at_peak(ranks: Mapping[int, RankMemory], structure: str) -> pd.DataFrame:
    named = {}
    for rank, own in ranks.items():
        tree, rows = own.holders[structure].tree, own.holders[structure].rows
        named[rank] = rows.assign(path=paths_of(tree, rows["module"]))
        named[rank].loc[rows["module"] == BEFORE, "path"] = BEFORE_CAPTURE
    return _stacked("at_peak", named)


def _stored_side(path: Path, options: Selection) -> MemorySide:
    content = read_json(path)
    try:
        if content["recipe"] != "memory":
            raise InputError(path, f"it is a report of `{content['recipe']}`, which keeps no memory", _STORE_AGAIN)
        if content["summary"]["memory_version"] > MEMORY_VERSION:
            raise InputError(path, "it was written by a newer version of msprof-cli", "Upgrade msprof-cli.")
        structure = msgspec.convert(content["summary"]["structure"], str)
        missing = msgspec.convert(content["summary"]["missing_ranks"], list[int])
        tables = {name: _stored_table(name, content["tables"][name]) for name in _TABLES}
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(path, f"the report is damaged: {error}", _STORE_AGAIN) from error
    if tables["ranks"].empty or structure not in (MARKS, INFERRED):
        raise InputError(path, "the report is damaged: it has no ranks, or no structure", _STORE_AGAIN)
    if options.ranks is not None:
        stored = tables["ranks"]["rank"]
        if not stored.isin(options.ranks).any():
            raise InputError(path, f"it has no rank {spans(options.ranks)}", f"Its ranks are {spans(stored)}.")
        tables = {name: rows[rows["rank"].isin(options.ranks)] for name, rows in tables.items()}
        missing = [rank for rank in missing if rank in options.ranks]
    notices = [notice("ranks_without_memory", ranks=missing)] if missing else []
    if options.steps is not None or options.kind:
        notices.append(notice("stored_memory_has_own_steps"))
    ranks, at_peak = tables.pop("ranks"), _cut_to_depth(tables.pop("at_peak"), options.depth)
    return MemorySide(ranks, {structure: at_peak}, [path], tables, notices, missing)


def _stored_table(name: str, rows: object) -> pd.DataFrame:
    table = declared("memory", name)
    return table.frame(msgspec.to_builtins(msgspec.convert(rows, list[_row_type(name)])))  # type: ignore[misc]


def _row_type(table: str) -> type[msgspec.Struct]:
    """Every field is a text or a whole number, and some may be null."""
    types: list[tuple[str, Any]] = []
    for name, field in declared("memory", table).fields.items():
        own: Any = _WHOLE_NUMBERS.get(field.item_type, str)
        types.append((name, own | None if field.is_optional else own))
    return msgspec.defstruct("Row", types)


def _cut_to_depth(at_peak: pd.DataFrame, depth: int | None) -> pd.DataFrame:
    if depth is None or at_peak.empty:
        return at_peak
    rows = at_peak.assign(path=["/".join(path.split("/")[:depth]) for path in at_peak["path"]])
    rows = rows.groupby(["rank", "path", "phase", "op"], as_index=False, dropna=False).sum(min_count=1)
    return rows.sort_values(["rank", "size_bytes"], ascending=[True, False], ignore_index=True)
