"""Stored baselines: reading the JSON report of `modules` back into a summary."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import pandas as pd

from msprof_cli.errors import InputError
from msprof_cli.notices import Notice, notice, notice_kinds
from msprof_cli.readers.files import decode, read_head, read_text, reading
from msprof_cli.readers.values import as_ranks
from msprof_cli.schema import Field, declared
from msprof_cli.summary.model import MODULE_FIGURES, NO_STEP, TABLES, Summary, SummaryOptions
from msprof_cli.trace.marks import MarkOptions
from msprof_cli.trace.tree import OUTSIDE_ID, ROOT, Tree
from msprof_cli.words import spans

BASELINE_VERSION = 1
_REPORT_SCHEMA = 1
_STORE_AGAIN = "Store it again with: msprof-cli modules PROFILE -o baseline.json"

Count = Annotated[int, msgspec.Meta(ge=0, le=2**60)]
_TYPES = {"count": Count, "int": Annotated[int, msgspec.Meta(ge=-(2**60), le=2**60)], "float": float, "bool": bool}
# The tables that a summary is made from. Of `modules`, only the tree is needed.
_STORED = {name: declared("modules", name).names() for name in TABLES if name != "collectives"}
_STORED["modules"] = ["rank", "path", "name", "parent"]
_BY_STEP = ("module_steps", "category_steps", "timeline")


class _BaselineFacts(msgspec.Struct):
    baseline_version: int = 0
    instances: bool = False
    missing_ranks: list[Count] = []
    depth: Annotated[int, msgspec.Meta(ge=1, le=2**60)] | None = None
    module_pattern: str | None = None
    step_pattern: str | None = None
    domains: tuple[str, ...] | None = None
    """Absent from the first release's baselines, which record no options but `instances`."""


class _StoredReport(msgspec.Struct):
    schema: int
    recipe: str
    summary: msgspec.Raw = msgspec.Raw(b"{}")
    tables: dict[str, msgspec.Raw] = {}
    warnings: list[str] = []
    notices: list[Notice] | None = None


def is_stored(path: Path) -> bool:
    """Whether a file is one of our own reports, rather than a capture."""
    if not path.is_file():
        return False
    head = decode(read_head(path))
    opens_as_a_report = re.match(r'\s*\{\s*"(schema|recipe|summary|tables|warnings|notices)"\s*:', head)
    return bool(opens_as_a_report) and '"traceEvents"' not in head


def read_stored(path: Path, options: SummaryOptions) -> Summary:
    try:
        with reading(path):
            file = msgspec.json.decode(read_text(path), type=_StoredReport)
            header = _checked_header(path, file, options)
            summary = _summary({name: _frame(file.tables[name], name) for name in _STORED})
            summary.marks = _marks(header)
    except KeyError as error:
        raise InputError(path, f"the baseline is damaged: it lacks {error}", _STORE_AGAIN) from error
    except (ValueError, re.error, msgspec.DecodeError) as error:
        raise InputError(path, f"the baseline is cut short or damaged: {error}", _STORE_AGAIN) from error
    summary.inputs, summary.missing_ranks = [path], header.missing_ranks
    summary.notices, summary.depth = _kept_notices(file), header.depth
    return _only_steps(_only_ranks(summary, options.ranks, path), options.steps, path)


def _checked_header(path: Path, file: _StoredReport, options: SummaryOptions) -> _BaselineFacts:
    newer = InputError(
        path, "it was written by a newer version of msprof-cli", "Upgrade msprof-cli, or store it again."
    )
    if file.schema > _REPORT_SCHEMA:
        raise newer
    if file.recipe != "modules":
        raise InputError(path, f"it is a report of `{file.recipe}`, not a baseline", _STORE_AGAIN)
    header = msgspec.json.decode(file.summary, type=_BaselineFacts)
    if header.baseline_version > BASELINE_VERSION:
        raise newer
    if header.instances != options.instances:
        had = "with" if header.instances else "without"
        raise InputError(path, f"it was stored {had} --instances", f"Compare {had} --instances too, or store it again.")
    return header


def _marks(header: _BaselineFacts) -> MarkOptions | None:
    for pattern in (header.module_pattern, header.step_pattern):
        re.compile(pattern or "")
    return None if header.domains is None else MarkOptions(header.module_pattern, header.step_pattern, header.domains)


def _kept_notices(file: _StoredReport) -> list[Notice]:
    if file.notices is None:  # The first release stored only sentences.
        return [notice("stored_warning", text=text) for text in file.warnings]
    kinds = notice_kinds()
    return [one for one in file.notices if one.code not in kinds or kinds[one.code].is_kept]


def _type_of(field: Field) -> Any:
    choices: Any = Literal[*field.item_type.split("|")] if "|" in field.type else str
    item: Any = _TYPES.get(field.item_type, choices)
    whole: Any = list[item] if field.is_list else item
    return whole | None if field.is_optional else whole


def _frame(raw: msgspec.Raw, table: str) -> pd.DataFrame:
    fields = [declared("modules", table).fields[name] for name in _STORED[table]]
    row: Any = msgspec.defstruct(table, [(field.name, _type_of(field)) for field in fields])
    rows = [msgspec.structs.astuple(item) for item in msgspec.json.decode(raw, type=list[row])]
    frame = pd.DataFrame(rows, columns=_STORED[table])
    return frame.astype({field.name: np.int64 for field in fields if field.type == "count"})


def _summary(frames: dict[str, pd.DataFrame]) -> Summary:
    tree = Tree()
    for name, parent in frames.pop("modules")[["name", "parent"]].drop_duplicates().itertuples(index=False):
        tree.add(ROOT if pd.isna(parent) else tree.ids[parent], name)
    for name, figures in (("module_steps", MODULE_FIGURES), ("category_steps", ["total_ns"])):
        rows = frames[name].rename(columns={"steps": "step"}).explode(["step", *figures], ignore_index=True)
        frames[name] = rows.astype(dict.fromkeys(["step", *figures], np.int64))
    for rows in frames.values():
        if "path" in rows:
            rows["module"] = np.array([tree.ids[path] for path in rows.pop("path")], np.int32)
    frames["timeline"]["step"] = frames["timeline"]["step"].astype(float).fillna(0).astype(np.int64)

    def steps(rows: pd.DataFrame) -> set[tuple[int, int]]:
        return {pair for pair in zip(rows["rank"], rows["step"], strict=True) if pair[1] != NO_STEP}

    used = frames["ranks"][["rank", "steps_used"]].explode("steps_used").rename(columns={"steps_used": "step"})
    agree = all(steps(frames[name]) == steps(used) for name in _BY_STEP)
    if used.empty or not agree or len(frames["timeline"]) != len(used) or not frames["ranks"]["rank"].is_unique:
        raise ValueError("its tables disagree about the ranks and steps")
    tables: dict[str, Any] = frames
    return Summary(tree, **tables, collectives=pd.DataFrame({"rank": []}))


def _only_ranks(summary: Summary, ranks: frozenset[int] | None, path: Path) -> Summary:
    if ranks is None:
        return summary
    if not ranks & {*summary.ranks["rank"]}:
        remedy = f"Choose among its ranks: {spans(summary.ranks['rank'])}."
        raise InputError(path, f"it has no rank {spans(ranks)}", remedy)
    tables: dict[str, Any] = {name: _having(getattr(summary, name), "rank", ranks) for name in TABLES}
    if len(tables["ranks"]) == 1:
        # As when one rank of a capture is read: there is no peer to have waited for.
        tables |= {name: tables[name].assign(peer_wait_ns=0) for name in ("module_steps", "timeline")}
    missing = [rank for rank in summary.missing_ranks if rank in ranks]
    notices = [one for one in summary.notices if _concerns(one, ranks)]
    return replace(summary, **tables, missing_ranks=missing, notices=notices)


def _concerns(one: Notice, ranks: frozenset[int]) -> bool:
    named = one.ranks or as_ranks(one.figures.get("ranks"))
    return not named or not ranks.isdisjoint(named)


def _only_steps(summary: Summary, steps: frozenset[int] | None, path: Path) -> Summary:
    before = summary.ranks.set_index("rank")["steps_used"]
    if steps is None or all(steps.issuperset(used) for used in before):
        return summary
    after = before.map(lambda used: [step for step in used if step in steps])
    if not after.map(len).all():
        raise InputError(path, f"it has no step {spans(steps)}", f"Choose among its steps: {spans(before.iloc[0])}.")
    dropped = [
        sorted({*old, *used} - {*steps}) for old, used in zip(summary.ranks["steps_not_chosen"], before, strict=True)
    ]
    kept = after.map(len) / before.map(len)

    def scaled(rows: pd.DataFrame) -> pd.DataFrame:
        rows = rows[rows["module"] != OUTSIDE_ID]
        sums = rows.columns.intersection(["calls", "total_ns", "op_calls", "inner_op_calls"])
        return rows.assign(**{name: rows[name] * rows["rank"].map(kept) for name in sums})

    by_step: dict[str, Any] = {name: _having(getattr(summary, name), "step", steps | {NO_STEP}) for name in _BY_STEP}
    return replace(
        summary,
        **by_step,
        ranks=summary.ranks.assign(steps_used=after.to_numpy(), steps_not_chosen=pd.Series(dropped).to_numpy()),
        details=scaled(summary.details),
        syncs=scaled(summary.syncs),
        notices=[*summary.notices, notice("stored_ops_are_means")],
    )


def _having(rows: pd.DataFrame, column: str, values: frozenset[int]) -> pd.DataFrame:
    return rows[rows[column].isin(values)]
