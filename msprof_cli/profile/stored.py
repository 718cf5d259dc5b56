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
from msprof_cli.profile.model import MODULE_FIGURES, NO_STEP, TABLES, WORK_FIGURES, ByStructure, Profile, Selection
from msprof_cli.profile.sums import no_such_kind
from msprof_cli.profile.tables import BY_STRUCTURE
from msprof_cli.readers.files import decode, read_head, read_text, reading
from msprof_cli.readers.values import as_ranks
from msprof_cli.schema import Field, declared
from msprof_cli.trace.attribution import INFERRED, MARKS
from msprof_cli.trace.host import Cause
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.marks import MarkOptions
from msprof_cli.trace.step_kinds import ONLY_KIND
from msprof_cli.trace.tree import OUTSIDE_ID, ROOT, Tree
from msprof_cli.words import spans

BASELINE_VERSION = 2
PROJECTION_FILE = "projection.json"
"""The baseline that `simulate project` leaves in its folder."""
_REPORT_SCHEMA = 1
_STORE_AGAIN = "Store it again with: msprof-cli modules PROFILE -o baseline.json"

Count = Annotated[int, msgspec.Meta(ge=0, le=2**60)]
_TYPES = {"count": Count, "int": Annotated[int, msgspec.Meta(ge=-(2**60), le=2**60)], "float": float, "bool": bool}
# The tables that a summary is made from. Of `modules`, only the tree is needed.
_STORED = {name: declared("modules", name).names() for name in TABLES if name != "collectives"}
_STORED["modules"] = ["rank", "path", "name", "parent"]
# What version 2 added to each table, as a baseline of version 1 would have it.
_ADDED: dict[str, dict[str, Any]] = {
    "ranks": {"structure": MARKS, "captured_share": 0.0, "steps_incomplete": [], "cube_cores": None, "cube_mhz": None}
    | {
        "throttled_ns": 0,
        "stage": None,
        "world_size": 0,
        "waited_ns": 0,
        "lowest_mhz": None,
        "blocked_share": 0.0,
        "settings": [],
    },
    "timeline": {"kind": ONLY_KIND, "lost_ns": 0, "overlap_ns": 0, "bubble_ns": 0, "stage_wait_ns": 0},
    "details": {
        "step_kind": ONLY_KIND,
        "purpose": None,
        "shape": None,
        "pipe": None,
        "flaw": None,
        "saving_ns": 0,
        "peer_wait_ns": 0,
        "work_calls": 0,
        "flops": 0.0,
        "traffic_bytes": 0.0,
    },
}
_ADDED_TABLES = dict.fromkeys(("gaps", "gap_places", "other_gap_places"), msgspec.Raw(b"[]"))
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


def _file_at(path: Path) -> Path:
    return path / PROJECTION_FILE if path.is_dir() else path


def is_stored(path: Path) -> bool:
    """Whether a file is one of our own reports, rather than a capture."""
    path = _file_at(path)
    if not path.is_file():
        return False
    head = decode(read_head(path))
    opens_as_a_report = re.match(r'\s*\{\s*"(schema|recipe|summary|tables|warnings|notices)"\s*:', head)
    return bool(opens_as_a_report) and '"traceEvents"' not in head


def read_stored(path: Path, options: Selection) -> ByStructure:
    path = _file_at(path)
    try:
        with reading(path):
            file = msgspec.json.decode(read_text(path), type=_StoredReport)
            header = _checked_header(path, file, options)
            summaries, marks = _summaries(file, header.baseline_version), _marks(header)
    except KeyError as error:
        raise InputError(path, f"the baseline is damaged: it lacks {error}", _STORE_AGAIN) from error
    except (ValueError, re.error, msgspec.DecodeError) as error:
        raise InputError(path, f"the baseline is cut short or damaged: {error}", _STORE_AGAIN) from error
    for summary in summaries:
        summary.inputs, summary.missing_ranks, summary.marks = [path], header.missing_ranks, marks
        summary.notices, summary.depth = _kept_notices(file), header.depth
        summary.baseline_version = max(header.baseline_version, 1)
    narrowed = (_only_steps(_only_ranks(one, options.ranks, path), options, path) for one in summaries)
    return {summary.structure: summary for summary in narrowed}


def _summaries(file: _StoredReport, version: int) -> list[Profile]:
    """By the structure that the report shows and, from version 2 on, by the other too."""
    tables = _ADDED_TABLES | file.tables
    frames = {name: _frame(tables[name], name) for name in _STORED}
    if version < 2:
        return [_summary(frames | {"ranks": frames["ranks"].assign(structure=MARKS)})]
    other = {name: _frame(tables[f"other_{name}"], name) for name in BY_STRUCTURE}
    summaries = [_summary({name: rows.copy() for name, rows in own.items()}) for own in (frames, frames | other)]
    if {summary.structure for summary in summaries} != {MARKS, INFERRED}:
        raise ValueError("it does not have both structures")
    return summaries


def _checked_header(path: Path, file: _StoredReport, options: Selection) -> _BaselineFacts:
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
    added = _ADDED.get(table, {})
    typed: Any = [(own.name, _type_of(own), added.get(own.name, msgspec.NODEFAULT)) for own in fields]
    row: Any = msgspec.defstruct(table, typed, kw_only=True)
    rows = [msgspec.structs.astuple(item) for item in msgspec.json.decode(raw, type=list[row])]
    frame = pd.DataFrame(rows, columns=_STORED[table])
    return frame.astype({field.name: np.int64 for field in fields if field.type == "count"})


def _summary(frames: dict[str, pd.DataFrame]) -> Profile:
    tree = Tree()
    for name, parent in frames.pop("modules")[["name", "parent"]].drop_duplicates().itertuples(index=False):
        tree.add(ROOT if pd.isna(parent) else tree.ids[parent], name)
    for name, figures in (("module_steps", MODULE_FIGURES), ("category_steps", ["total_ns"])):
        rows = frames[name].rename(columns={"steps": "step"}).explode(["step", *figures], ignore_index=True)
        frames[name] = rows.astype(dict.fromkeys(["step", *figures], np.int64))
    for rows in frames.values():
        if "path" in rows:
            rows["module"] = np.array([tree.ids[path] for path in rows.pop("path")], np.int32)
    frames["ranks"]["stage"] = frames["ranks"]["stage"].astype("Int64")
    if frames["gaps"].empty:
        idle = frames["timeline"][frames["timeline"]["idle_ns"] > 0]
        frames["gaps"] = idle[["rank", "step"]].assign(cause=Cause.UNKNOWN.label, idle_ns=idle["idle_ns"])
    for name in ("timeline", "gaps"):
        frames[name]["step"] = frames[name]["step"].astype(float).fillna(0).astype(np.int64)

    def steps(rows: pd.DataFrame) -> set[tuple[int, int]]:
        return {pair for pair in zip(rows["rank"], rows["step"], strict=True) if pair[1] != NO_STEP}

    used = frames["ranks"][["rank", "steps_used"]].explode("steps_used").rename(columns={"steps_used": "step"})
    agree = all(steps(frames[name]) == steps(used) for name in _BY_STEP)
    if used.empty or not agree or len(frames["timeline"]) != len(used) or not frames["ranks"]["rank"].is_unique:
        raise ValueError("its tables disagree about the ranks and steps")
    tables: dict[str, Any] = frames | _in_todays_categories(frames["details"], frames["category_steps"])
    return Profile(tree, **tables, collectives=pd.DataFrame({"rank": []}))


def _in_todays_categories(details: pd.DataFrame, by_step: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The rules learn new kernels, and a kernel must be in one category on both sides of a comparison."""
    named = details[["kernel", "op_type", "inner_op"]].astype(object)
    named = named.where(named.notna(), None)
    todays = [look_up(kernel, op_type=op_type).category_under(op) for kernel, op_type, op in named.to_numpy()]
    rows = details.assign(today=details["category"].mask(details["kind"] == "compute", pd.Series(todays)))
    if (rows["today"] == rows["category"]).all():
        return {}
    moved = rows[rows["module"] != OUTSIDE_ID].groupby(["rank", "category", "today"])["total_ns"].sum()
    shares = (moved / moved.groupby(["rank", "category"]).transform("sum")).fillna(1).rename("share").reset_index()
    steps = by_step.merge(shares, how="left").fillna({"share": 1})
    steps = steps.assign(category=steps["today"].fillna(steps["category"]), total_ns=steps["total_ns"] * steps["share"])
    steps = steps.groupby(["rank", "step", "category"], as_index=False, sort=False)[["total_ns"]].sum()
    return {
        "details": details.assign(category=rows["today"]),
        "category_steps": steps.round().astype({"total_ns": np.int64}),
    }


def _only_ranks(summary: Profile, ranks: frozenset[int] | None, path: Path) -> Profile:
    if ranks is None:
        return summary
    if not ranks & {*summary.ranks["rank"]}:
        remedy = f"Choose among its ranks: {spans(summary.ranks['rank'])}."
        raise InputError(path, f"it has no rank {spans(ranks)}", remedy)
    tables: dict[str, Any] = {name: _having(getattr(summary, name), "rank", ranks) for name in TABLES}
    if len(tables["ranks"]) == 1 < len(summary.ranks) and not _shows_own_waits(summary):
        # As when one rank of a capture is read: there is no peer to have waited for.
        tables |= {name: tables[name].assign(peer_wait_ns=0) for name in ("module_steps", "timeline", "details")}
        tables["timeline"]["bubble_ns"] -= tables["timeline"]["stage_wait_ns"]
        tables["timeline"]["stage_wait_ns"] = 0
    missing = [rank for rank in summary.missing_ranks if rank in ranks]
    notices = [one for one in summary.notices if _concerns(one, ranks)]
    return replace(summary, **tables, missing_ranks=missing, notices=notices)


def _shows_own_waits(summary: Profile) -> bool:
    return bool(summary.ranks["waited_ns"].any())


def _concerns(one: Notice, ranks: frozenset[int]) -> bool:
    named = one.ranks or as_ranks(one.figures.get("ranks"))
    return not named or not ranks.isdisjoint(named)


def _only_steps(summary: Profile, options: Selection, path: Path) -> Profile:
    timeline, before = summary.timeline, summary.ranks.set_index("rank")["steps_used"]
    is_chosen = timeline["step"].isin(timeline["step"] if options.steps is None else options.steps)
    if not is_chosen.groupby(timeline["rank"]).any().all():
        remedy = f"Choose among its steps: {spans(before.iloc[0])}."
        raise InputError(path, f"it has no step {spans(options.steps or ())}", remedy)
    if options.kind:
        kinds, is_chosen = timeline["kind"][is_chosen], is_chosen & (timeline["kind"] == options.kind)
        if not is_chosen.groupby(timeline["rank"]).any().all():
            raise no_such_kind(path, options.kind, kinds)
    if is_chosen.all():
        return summary
    chosen = timeline.loc[is_chosen, ["rank", "step"]]
    after = chosen.groupby("rank")["step"].agg(list).reindex(before.index)
    left_out = zip(summary.ranks["steps_not_chosen"], before, after, strict=True)
    dropped = pd.Series([sorted({*old, *used} - {*kept}) for old, used, kept in left_out])
    of_kind = is_chosen.groupby([timeline["rank"], timeline["kind"].rename("step_kind")]).mean()

    def scaled(rows: pd.DataFrame, kept: "pd.Series[Any]") -> pd.DataFrame:
        """The tables that are not by step keep the share of their sums that the chosen steps are of all."""
        share = rows.join(kept.rename("kept"), on=list(map(str, kept.index.names)))["kept"].fillna(0)
        sums = rows.columns.intersection(
            ["calls", "total_ns", "op_calls", "inner_op_calls", "gaps", "idle_ns", *WORK_FIGURES]
        )
        rows = rows.assign(**{name: rows[name] * share for name in sums})
        return rows[(rows["module"] != OUTSIDE_ID) & (share > 0)]

    def of_chosen(rows: pd.DataFrame) -> pd.DataFrame:
        is_kept = pd.MultiIndex.from_frame(rows[["rank", "step"]]).isin(pd.MultiIndex.from_frame(chosen))
        return rows[is_kept | (rows["step"] == NO_STEP)]

    by_step: dict[str, Any] = {name: of_chosen(getattr(summary, name)) for name in (*_BY_STEP, "gaps")}
    share = is_chosen.groupby(timeline["rank"]).mean()
    return replace(
        summary,
        **by_step,
        ranks=summary.ranks.assign(steps_used=after.to_numpy(), steps_not_chosen=dropped.to_numpy()),
        details=scaled(summary.details, of_kind),
        syncs=scaled(summary.syncs, share),
        gap_places=scaled(summary.gap_places, share),
        notices=summary.notices + [notice("stored_ops_are_means")] * (not of_kind.isin([0, 1]).all()),
    )


def _having(rows: pd.DataFrame, column: str, values: frozenset[int]) -> pd.DataFrame:
    return rows[rows[column].isin(values)]
