"""The one reader of our own JSON reports: baselines and memory reports. Old versions are migrated as they are read."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
import pandas as pd

from msprof_cli.errors import InputError
from msprof_cli.notices import Notice, notice, notice_kinds
from msprof_cli.profile.model import BY_STEP, MODULE_FIGURES, NO_STEP, TABLES, Profile
from msprof_cli.profile.steady import gaps_of_unknown_cause, with_steady_steps
from msprof_cli.readers.files import decode, read_head, read_text, reading
from msprof_cli.schema import Field, declared
from msprof_cli.trace.host import Cause
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.marks import MarkOptions
from msprof_cli.trace.modules import MARKS, Structure
from msprof_cli.trace.step_kinds import ONLY_KIND
from msprof_cli.trace.tree import OUTSIDE_ID, ROOT, Tree
from msprof_cli.trace.warm_up import find_warm_up
from msprof_cli.words import spans

PROJECTION_FILE = "projection.json"
"""The baseline that `simulate project` leaves in its folder."""
_REPORT_SCHEMA = 1


class StoredFormat(NamedTuple):
    recipe: str
    version_field: str
    version: int
    """The newest, which we write."""
    noun: str
    remedy: str


BASELINE = StoredFormat(
    "modules", "baseline_version", 3, "baseline", "Store it again with: msprof-cli modules PROFILE -o baseline.json"
)
MEMORY_REPORT = StoredFormat(
    "memory",
    "memory_version",
    1,
    "memory report",
    "Pass the capture, or store it with: msprof-cli memory PROFILE -o memory.json",
)

# The bounds keep sums within 64 bits.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**60)]
_TYPES = {"count": Count, "int": Annotated[int, msgspec.Meta(ge=-(2**60), le=2**60)], "float": float, "bool": bool}

# What version 2 added to each table of a baseline, as one of version 1 would have it.
_ADDED_IN_VERSION_2: dict[str, dict[str, Any]] = {
    "ranks": {
        "structure": MARKS,
        **dict.fromkeys(("captured_share", "blocked_share"), 0.0),
        **dict.fromkeys(("throttled_ns", "world_size", "waited_ns"), 0),
        **dict.fromkeys(("cube_cores", "cube_mhz", "lowest_mhz", "stage"), None),
        **{name: [] for name in ("steps_incomplete", "settings")},
    },
    "timeline": {"kind": ONLY_KIND, "lost_ns": 0, "overlap_ns": 0, "bubble_ns": 0, "stage_wait_ns": 0},
    "details": {
        "step_kind": ONLY_KIND,
        **dict.fromkeys(("purpose", "shape", "pipe", "flaw"), None),
        **dict.fromkeys(("saving_ns", "peer_wait_ns", "work_calls"), 0),
        **dict.fromkeys(("flops", "traffic_bytes"), 0.0),
    },
}
# The same for version 3. `_with_warm_up` works out those of the timeline.
_ADDED_IN_VERSION_3: dict[str, dict[str, Any]] = {
    "timeline": {"is_marked": False, "span_ns": 0, "warm_up": False, "steady": True}
    | dict.fromkeys(("requests", "tokens", "batch", "graph_ns"), 0),
    "ranks": {"opened": [], "memory_gb_per_s": None},
    "module_steps": {"recomputed_ns": []},
    "details": {"steady": True, "collective": None, "batch": 0},
    **{name: {"steady": True} for name in ("syncs", "gap_places")},
}
_TABLES_ADDED_IN_VERSION_2 = ("gaps", "gap_places")
BY_STRUCTURE = ("modules", "ranks", "syncs", "details", "module_steps", "gap_places")
"""The tables of a baseline that depend on the structure."""


class StoredReport(msgspec.Struct):
    schema: int
    recipe: str
    summary: msgspec.Raw = msgspec.Raw(b"{}")
    tables: dict[str, msgspec.Raw] = {}
    warnings: list[str] = []
    notices: list[Notice] | None = None

    def rows(
        self, table: str, names: Sequence[str] = (), defaults: Mapping[str, Any] | None = None
    ) -> list[dict[str, Any]]:
        """The named fields of a table, or all, checked against their declared types."""
        declaration = declared(self.recipe, table.removeprefix("other_"))
        defaults = defaults or {}
        fields: Any = [
            (name, _type_of(declaration.fields[name]), defaults.get(name, msgspec.NODEFAULT))
            for name in names or declaration.names()
        ]
        row_type: Any = msgspec.defstruct(table, fields, kw_only=True)
        return list(map(msgspec.structs.asdict, msgspec.json.decode(self.tables[table], type=list[row_type])))


def _type_of(field: Field) -> Any:
    text: Any = Literal[*field.item_type.split("|")] if "|" in field.type else str
    item: Any = _TYPES.get(field.item_type, text)
    whole: Any = list[item] if field.is_list else item
    return whole | None if field.is_optional else whole


def stored_file(path: Path) -> Path:
    return path / PROJECTION_FILE if path.is_dir() else path


def is_stored(path: Path) -> bool:
    """Whether a file is one of our own reports, rather than a capture."""
    path = stored_file(path)
    if not path.is_file():
        return False
    head = decode(read_head(path))
    opens_as_a_report = re.match(r'\s*\{\s*"(schema|recipe|summary|tables|warnings|notices)"\s*:', head)
    return bool(opens_as_a_report) and '"traceEvents"' not in head


def refuse_stored(path: Path) -> None:
    if is_stored(path):
        raise InputError(path, "it is a stored report, which keeps no single kernels", "Pass the capture itself.")


@contextmanager
def open_report(path: Path, wanted: StoredFormat) -> Iterator[StoredReport]:
    """Whatever the block finds wrong with the report's content becomes an `InputError`."""
    path = stored_file(path)
    newer = InputError(
        path, "it was written by a newer version of msprof-cli", "Upgrade msprof-cli, or store it again."
    )
    try:
        with reading(path):
            report = msgspec.json.decode(read_text(path), type=StoredReport)
        if report.schema > _REPORT_SCHEMA:
            raise newer
        if report.recipe != wanted.recipe:
            raise InputError(path, f"it is a report of `{report.recipe}`, not a {wanted.noun}", wanted.remedy)
        summary = msgspec.json.decode(report.summary, type=dict[str, Any])
        if msgspec.convert(summary.get(wanted.version_field, 1), int) > wanted.version:
            raise newer
        yield report
    except KeyError as error:
        raise InputError(path, f"the {wanted.noun} is damaged: it lacks {error}", wanted.remedy) from error
    except (ValueError, re.error, msgspec.MsgspecError) as error:
        raise InputError(path, f"the {wanted.noun} is cut short or damaged: {error}", wanted.remedy) from error


def require_any_rank(path: Path, ranks: pd.DataFrame, wanted: frozenset[int]) -> None:
    if not ranks["rank"].isin(wanted).any():
        raise InputError(path, f"it has no rank {spans(wanted)}", f"Choose among its ranks: {spans(ranks['rank'])}.")


class _BaselineFacts(msgspec.Struct):
    baseline_version: int = 1
    instances: bool = False
    missing_ranks: list[Count] = []
    depth: Annotated[int, msgspec.Meta(ge=1, le=2**60)] | None = None
    module_pattern: str | None = None
    step_pattern: str | None = None
    domains: tuple[str, ...] | None = None
    """Absent from the first release's baselines, which record no options but `instances`."""

    def marks(self) -> MarkOptions | None:
        for pattern in (self.module_pattern, self.step_pattern):
            re.compile(pattern or "")
        return None if self.domains is None else MarkOptions(self.module_pattern, self.step_pattern, self.domains)


def read_baseline(path: Path, *, instances: bool) -> dict[Structure, Profile]:
    """By the marks and, from version 2 on, by inferred modules too."""
    path = stored_file(path)
    with open_report(path, BASELINE) as report:
        facts = msgspec.json.decode(report.summary, type=_BaselineFacts)
        if facts.instances != instances:
            had = "with" if facts.instances else "without"
            remedy = f"Compare {had} --instances too, or store it again."
            raise InputError(path, f"it was stored {had} --instances", remedy)
        version = max(facts.baseline_version, 1)
        report.tables = (
            dict.fromkeys((*_TABLES_ADDED_IN_VERSION_2, "other_gap_places"), msgspec.Raw(b"[]")) | report.tables
        )
        shown = {name: _table(report, name) for name in (*TABLES, "modules")}
        if version == 1:
            profiles = [_profile(shown | {"ranks": shown["ranks"].assign(structure=MARKS)})]
        else:
            other = {name: _table(report, f"other_{name}") for name in BY_STRUCTURE}
            profiles = [_profile(shown), _profile(shown | other)]
            if profiles[0].structure == profiles[1].structure:
                raise ValueError("it does not have both structures")
        for profile in profiles:
            profile.inputs, profile.missing_ranks, profile.notices = [path], facts.missing_ranks, _kept_notices(report)
            profile.marks, profile.depth, profile.baseline_version = facts.marks(), facts.depth, version
            if profile.predates_marks:
                profile.details = _with_todays_types(profile.details)
    return {profile.structure: _with_warm_up(profile) if profile.predates_marks else profile for profile in profiles}


def _with_warm_up(profile: Profile) -> Profile:
    """For a baseline before version 3, whose wall times are what `span_ns` is now."""
    timeline, gaps = profile.timeline, profile.gaps
    compiling = gaps[gaps["cause"] == Cause.COMPILATION.label].groupby(["rank", "step"])["idle_ns"].sum()
    steps = timeline.join(compiling.rename("compile_ns"), on=["rank", "step"]).fillna({"compile_ns": 0})
    is_warm_up = np.zeros(len(timeline), np.bool_)
    for rows in steps.groupby("rank").indices.values():
        wall_ns, idle_ns, kinds, compile_ns = (
            steps[name].to_numpy()[rows] for name in ("wall_ns", "idle_ns", "kind", "compile_ns")
        )
        is_warm_up[rows] = find_warm_up(wall_ns, wall_ns - idle_ns, kinds, compile_ns)
    return with_steady_steps(profile, timeline.assign(span_ns=timeline["wall_ns"], warm_up=is_warm_up))


def _with_todays_types(details: pd.DataFrame) -> pd.DataFrame:
    """Before version 3, a GPU kernel with no op on record had a type that was guessed from any word of its name."""
    is_guessed = details["op_type"].isna() & details["inner_op"].isna() & details["shape"].isna()
    named = pd.Series([look_up(kernel).dtype for kernel in details["kernel"]], details.index, object)
    return details.assign(dtype=details["dtype"].astype(object).mask(is_guessed & details["dtype"].notna(), named))


def _kept_notices(report: StoredReport) -> list[Notice]:
    if report.notices is None:  # The first release stored only sentences.
        return [notice("stored_warning", text=text) for text in report.warnings]
    kinds = notice_kinds()
    return [stored for stored in report.notices if stored.code not in kinds or kinds[stored.code].is_kept]


def _table(report: StoredReport, table: str) -> pd.DataFrame:
    plain_name = table.removeprefix("other_")
    fields = declared("modules", plain_name).fields
    # Of `modules`, only the tree is needed.
    names = ["rank", "path", "name", "parent"] if plain_name == "modules" else list(fields)
    defaults = _ADDED_IN_VERSION_2.get(plain_name, {}) | _ADDED_IN_VERSION_3.get(plain_name, {})
    rows = pd.DataFrame(report.rows(table, names, defaults), columns=names)
    types = {"count": np.int64, "bool": np.bool_}
    return rows.astype({name: types[fields[name].type] for name in names if fields[name].type in types})


def _profile(stored: Mapping[str, pd.DataFrame]) -> Profile:
    """The reverse of `tables.report_tables`."""
    tables = {name: stored[name].copy() for name in TABLES}
    tree = Tree()
    for name, parent in stored["modules"][["name", "parent"]].drop_duplicates().itertuples(index=False):
        tree.add(ROOT if pd.isna(parent) else tree.ids[parent], name)
    per_step = tables["module_steps"]
    per_step["recomputed_ns"] = [  # Version 3 added it.
        times or [0] * len(steps) for times, steps in zip(per_step["recomputed_ns"], per_step["steps"], strict=True)
    ]
    for name, figures in (("module_steps", MODULE_FIGURES), ("category_steps", ["total_ns"])):
        rows = tables[name].rename(columns={"steps": "step"}).explode(["step", *figures], ignore_index=True)
        tables[name] = rows.astype(dict.fromkeys(["step", *figures], np.int64))
    for rows in tables.values():
        if "path" in rows:
            rows["module"] = np.array([_module_at(tree, path) for path in rows.pop("path")], np.int32)
    tables["ranks"]["stage"] = tables["ranks"]["stage"].astype("Int64")
    if tables["gaps"].empty:
        tables["gaps"] = gaps_of_unknown_cause(tables["timeline"])
    for name in ("timeline", "gaps"):
        tables[name]["step"] = tables[name]["step"].astype(float).fillna(0).astype(np.int64)
    _check_steps(tables)
    complete: dict[str, Any] = tables | _in_todays_categories(tables["details"], tables["category_steps"])
    return Profile(tree, **complete)


def _module_at(tree: Tree, path: str) -> int:
    """A module in which the host only waited, or ran outside steps, has no row in `modules`."""
    if path in tree.ids:
        return tree.ids[path]
    return reduce(tree.add, path.split("/"), ROOT)


def _check_steps(tables: Mapping[str, pd.DataFrame]) -> None:
    def steps_in(rows: pd.DataFrame) -> set[tuple[int, int]]:
        return {(rank, step) for rank, step in zip(rows["rank"], rows["step"], strict=True) if step != NO_STEP}

    used = tables["ranks"][["rank", "steps_used"]].explode("steps_used").rename(columns={"steps_used": "step"})
    agree = all(steps_in(tables[name]) == steps_in(used) for name in BY_STEP)
    if used.empty or not agree or len(tables["timeline"]) != len(used) or not tables["ranks"]["rank"].is_unique:
        raise ValueError("its tables disagree about the ranks and steps")
    if not tables["timeline"].groupby("rank")["steady"].any().all():
        raise ValueError("a rank has no steady step")


def _in_todays_categories(details: pd.DataFrame, by_step: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The rules learn new kernels, and a kernel must be in one category on both sides of a comparison."""
    named = details[["kernel", "op_type", "inner_op"]].astype(object)
    named = named.where(named.notna(), None)
    todays = [look_up(kernel, op_type=op_type).category_under(op) for kernel, op_type, op in named.to_numpy()]
    rows = details.assign(today=details["category"].mask(details["kind"] == "compute", pd.Series(todays)))
    if (rows["today"] == rows["category"]).all():
        return {}
    # A step's time in a stored category is shared out as that category's kernels now are over the whole capture.
    moved = rows[rows["module"] != OUTSIDE_ID].groupby(["rank", "category", "today"])["total_ns"].sum()
    shares = (moved / moved.groupby(["rank", "category"]).transform("sum")).fillna(1).rename("share").reset_index()
    steps = by_step.merge(shares, how="left").fillna({"share": 1})
    steps = steps.assign(category=steps["today"].fillna(steps["category"]), total_ns=steps["total_ns"] * steps["share"])
    steps = steps.groupby(["rank", "step", "category"], as_index=False, sort=False)[["total_ns"]].sum()
    return {
        "details": details.assign(category=rows["today"]),
        "category_steps": steps.round().astype({"total_ns": np.int64}),
    }
