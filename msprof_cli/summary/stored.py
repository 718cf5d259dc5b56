"""Stored baselines: reading the JSON report of `modules` back into a summary."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import pandas as pd

from msprof_cli.errors import InputError
from msprof_cli.readers.files import decode, read_head, read_text, reading
from msprof_cli.report.formatting import spans
from msprof_cli.summary.model import MODULE_FIGURES, NO_STEP, TABLES, Summary, SummaryOptions
from msprof_cli.trace.tree import OUTSIDE_ID, ROOT, Tree

BASELINE_VERSION = 1
_REPORT_SCHEMA = 1
_STORE_AGAIN = "Store it again with: msprof-cli modules PROFILE -o baseline.json"

Count = Annotated[int, msgspec.Meta(ge=0, le=2**60)]
Step = Annotated[int, msgspec.Meta(ge=NO_STEP, le=2**60)]
Phase = Literal["forward", "backward"]
Text = str | None


def _row(name: str, /, **fields: Any) -> Any:
    return msgspec.defstruct(name, [("rank", Count), *fields.items()])


def _counts(*names: str) -> dict[str, Any]:
    return dict.fromkeys(names, Count)


# What version 1 holds, of the tables that a summary is made from.
_ROWS = {
    "ranks": _row(
        "Rank",
        **_counts("steps", "kernels", "compute_ns", "comm_ns", "copy_ns", "outside_ns", "early_ns"),
        step_source=Literal["markers", "root calls", "capture"],
        **dict.fromkeys(("steps_used", "steps_not_chosen", "steps_empty"), list[Count]),
        **dict.fromkeys(("launch_share", "op_share", "module_share", "graph_share", "borrowed_share"), float),
        markers=list[str],
        other_domains=list[str],
        format=str,
        version=Text,
        device=Text,
        devices=list[int],
        process=Count | None,
        simulated=bool,
        file=str,
    ),
    "modules": _row("Module", path=str, name=str, parent=Text),
    "module_steps": _row(
        "ModuleSteps", path=str, phase=Phase, steps=list[Step], **dict.fromkeys(MODULE_FIGURES, list[Count])
    ),
    "category_steps": _row("CategorySteps", category=str, steps=list[Step], total_ns=list[Count]),
    "timeline": _row(
        "Timeline",
        step=Count | None,
        **_counts("wall_ns", "compute_ns", "exposed_comm_ns", "exposed_copy_ns", "idle_ns"),
        has_lead=bool,
        **_counts("host_bound_ns", "host_wait_ns", "comm_ns", "peer_wait_ns"),
    ),
    "details": _row(
        "Detail",
        path=str,
        phase=Phase,
        **dict.fromkeys(("op", "inner_op", "op_type", "core", "dtype"), Text),
        **dict.fromkeys(("kernel", "kind", "category"), str),
        **_counts("calls", "total_ns", "min_ns", "max_ns", "op_calls", "inner_op_calls"),
    ),
    "syncs": _row("Sync", path=str, name=str, **_counts("calls", "total_ns")),
}


class _Header(msgspec.Struct):
    baseline_version: int = 0
    instances: bool = False
    missing_ranks: list[Count] = []


class _File(msgspec.Struct):
    schema: int
    recipe: str
    summary: msgspec.Raw = msgspec.Raw(b"{}")
    tables: dict[str, msgspec.Raw] = {}


def is_stored(path: Path) -> bool:
    """Whether a file is one of our own reports, rather than a capture."""
    if not path.is_file():
        return False
    head = decode(read_head(path))
    return (
        bool(re.match(r'\s*\{\s*"(schema|recipe|summary|tables|warnings)"\s*:', head)) and '"traceEvents"' not in head
    )


def read_stored(path: Path, options: SummaryOptions) -> Summary:
    try:
        with reading(path):
            file = msgspec.json.decode(read_text(path), type=_File)
            header = _checked_header(path, file, options)
            summary = _summary({name: _frame(file.tables[name], row) for name, row in _ROWS.items()})
    except KeyError as error:
        raise InputError(path, f"the baseline is damaged: it lacks {error}", _STORE_AGAIN) from error
    except (ValueError, msgspec.DecodeError) as error:
        raise InputError(path, f"the baseline is cut short or damaged: {error}", _STORE_AGAIN) from error
    summary.inputs, summary.missing_ranks = [path], header.missing_ranks
    return _only_steps(_only_ranks(summary, options.ranks, path), options.steps, path)


def _checked_header(path: Path, file: _File, options: SummaryOptions) -> _Header:
    newer = InputError(
        path, "it was written by a newer version of msprof-cli", "Upgrade msprof-cli, or store it again."
    )
    if file.schema > _REPORT_SCHEMA:
        raise newer
    if file.recipe != "modules":
        raise InputError(path, f"it is a report of `{file.recipe}`, not a baseline", _STORE_AGAIN)
    header = msgspec.json.decode(file.summary, type=_Header)
    if header.baseline_version > BASELINE_VERSION:
        raise newer
    if header.instances != options.instances:
        had = "with" if header.instances else "without"
        raise InputError(path, f"it was stored {had} --instances", f"Compare {had} --instances too, or store it again.")
    return header


def _frame(raw: msgspec.Raw, row: Any) -> pd.DataFrame:
    rows = msgspec.json.decode(raw, type=list[row])
    frame = pd.DataFrame([msgspec.structs.astuple(item) for item in rows], columns=list(row.__struct_fields__))
    return frame.astype({field.name: np.int64 for field in msgspec.structs.fields(row) if field.type == Count})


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
    agree = steps(used) == steps(frames["timeline"]) == steps(frames["module_steps"]) == steps(frames["category_steps"])
    if used.empty or not agree or len(frames["timeline"]) != len(used) or not frames["ranks"]["rank"].is_unique:
        raise ValueError("its tables disagree about the ranks and steps")
    tables: dict[str, Any] = frames
    return Summary(tree, **tables, collectives=pd.DataFrame({"rank": []}))


def _only_ranks(summary: Summary, ranks: frozenset[int] | None, path: Path) -> Summary:
    if ranks is None:
        return summary
    if not ranks & {*summary.ranks["rank"]}:
        raise InputError(
            path, f"it has no rank {spans(ranks)}", f"Choose among its ranks: {spans(summary.ranks['rank'])}."
        )
    tables = {name: (rows := getattr(summary, name))[rows["rank"].isin(ranks)] for name in TABLES}
    if len(tables["ranks"]) == 1:
        # As when one rank of a capture is read: there is no peer to have waited for.
        tables |= {name: tables[name].assign(peer_wait_ns=0) for name in ("module_steps", "timeline")}
    return replace(summary, **tables, missing_ranks=[rank for rank in summary.missing_ranks if rank in ranks])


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

    by_step = {
        name: (rows := getattr(summary, name))[rows["step"].isin([*steps, NO_STEP])]
        for name in ("module_steps", "category_steps", "timeline")
    }
    return replace(
        summary,
        **by_step,
        ranks=summary.ranks.assign(steps_used=after.to_numpy(), steps_not_chosen=pd.Series(dropped).to_numpy()),
        details=scaled(summary.details),
        syncs=scaled(summary.syncs),
        warnings=["A baseline keeps ops and kernels for all its steps together, so those are means over all of them."],
    )
