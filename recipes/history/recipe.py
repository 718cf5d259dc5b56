"""A step's or a module's time across the runs in a result database, per step and as a mean over the ranks."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd
import sqlalchemy as sa

from msprof_cli.arguments import checked
from msprof_cli.errors import GATE_FAILED, UNUSABLE_INPUT, InputError
from msprof_cli.report.connection import describe, file_url, parse_url, sqlite_path, transaction
from msprof_cli.report.database import LABELS, RUNS, has_schema
from msprof_cli.report.model import Report
from msprof_cli.schema import declared

from .changes import PerStep, RunOutline, TimeChange, change
from .stored_runs import RUN_CLASSES, Place, ResultTables, StoredRun
from .view import view

Row = dict[Any, Any]

_GATES = {0: "passed", GATE_FAILED: "failed", UNUSABLE_INPUT: "no verdict"}
_MOST_SUGGESTED = 5  # These fit in one line of an error.


def history(
    database: str | PathLike[str],
    *,
    module: str | None = None,
    labels: Mapping[str, str] | None = None,
    recipe: str | None = None,
) -> Report:
    """The stored runs of `calibrate` and `modules`, oldest first. `database` is a file or a URL."""
    recipe = checked("recipe", recipe)
    is_url = isinstance(database, str) and ":" in database and not Path(database).exists()
    url = parse_url(str(database)) if is_url else file_url(Path(database))
    name = describe(url)
    with transaction(url, writing=False) as connection:
        stored = _list_runs(connection) if has_schema(connection) else pd.DataFrame()
        if stored.empty:
            remedy = "Store some with -o FILE.db or --db URL."
            raise InputError(name, "it holds no run of `calibrate` or `modules`", remedy)
        listed = _choose_runs(stored, labels or {}, recipe, name).to_dict("records")
        source = ResultTables(connection)
        runs = [RUN_CLASSES[row["recipe"]](source, row["run_id"], json.loads(row["summary"])) for row in listed]
        tables = {"runs": _run_table(listed, runs)}
        if module is not None:
            places = _matching_places({place for run in runs for place in run.places}, module, name)
            tables = {"modules": _module_table(listed, runs, places)} | tables
    path = sqlite_path(url)
    return Report("history", {"database": name, "runs": len(runs)}, tables, inputs=[path] if path else [], view=view)


def _choose_runs(runs: pd.DataFrame, labels: Mapping[str, str], recipe: str | None, database: str) -> pd.DataFrame:
    if recipe is not None:
        runs = runs[runs["recipe"] == recipe]
    if runs.empty:
        raise InputError(database, f"it holds no run of `{recipe}`", "Leave out --recipe.")
    wanted = {f"{key}={value}" for key, value in labels.items()}
    chosen = runs[runs["labels"].map(wanted.issubset)]
    if chosen.empty:
        known = runs["labels"].iloc[::-1].explode().dropna().unique()[:_MOST_SUGGESTED]
        remedy = f"Its latest labels are {', '.join(known)}." if len(known) else "Its runs have no labels."
        raise InputError(database, f"no run has {' and '.join(sorted(wanted))}", remedy)
    return chosen.reset_index(drop=True)


def _matching_places(places: set[Place], pattern: str, database: str) -> set[Place]:
    # A name may hold wildcards itself, as `[red]x` does.
    matching = {
        (path, phase)
        for path, phase in places
        if f"/{path}".endswith(f"/{pattern}") or fnmatchcase(f"/{path}", f"*/{pattern}")
    }
    if not matching:
        names = sorted({path.rpartition("/")[2] for path, _ in places})
        nearest = get_close_matches(pattern.rpartition("/")[2], names, _MOST_SUGGESTED, cutoff=0)
        remedy = f"The nearest names are {', '.join(nearest)}." if nearest else "Leave out --module."
        raise InputError(database, f"no module of those runs matches {pattern!r}", remedy)
    return matching


def _run_table(listed: Sequence[Row], runs: Sequence[StoredRun]) -> pd.DataFrame:
    rows = []
    for row, run, changes in zip(listed, runs, _changes([run.device for run in runs], runs), strict=True):
        has_true_ratio = run.summary.get("comparable", True) and not run.holds_warm_up
        ratio = run.summary.get("ratio") if has_true_ratio else None
        times = {"device_ns": run.device.mean, "wall_ns": run.wall_ns, "per_step": run.is_divided}
        gate = _GATES.get(row["exit_status"]) if row["exit_status"] or json.loads(row["checks"]) else None
        rows.append(row | times | changes | {"ratio": ratio, "gate": gate})
    return declared("history", "runs").frame(rows)


def _module_table(listed: Sequence[Row], runs: Sequence[StoredRun], places: set[Place]) -> pd.DataFrame:
    """A row for every run of each place, forward before backward."""
    by_run, rows = [run.module_times(places) for run in runs], []
    for path, phase in sorted(places, key=lambda place: (place[0], place[1] != "forward")):
        times = [of_run.get((path, phase)) for of_run in by_run]
        for row, run, time, changes in zip(listed, runs, times, _changes(times, runs), strict=True):
            figures = {"total_ns": time.mean if time else None, "per_step": run.is_divided}
            rows.append(row | {"path": path, "phase": phase} | figures | changes)
    return declared("history", "modules").frame(rows)


def _changes(times: Sequence[PerStep | None], runs: Sequence[StoredRun]) -> Iterator[Row]:
    """For each run, against the last one before it that has a time, and against the first that has one."""
    earlier: list[tuple[PerStep, RunOutline]] = []
    for time, run in zip(times, runs, strict=True):
        since_first = since_last = TimeChange(None, None)
        if time and earlier:
            since_first, since_last = (
                change(before, time, work, run.work) for before, work in (earlier[0], earlier[-1])
            )
        if time:
            earlier.append((time, run.work))
        yield {"change_share": since_last.share, "change_basis": since_last.basis, "overall_share": since_first.share}


def _list_runs(connection: sa.Connection) -> pd.DataFrame:
    """Oldest first. `labels` holds lists of KEY=VALUE."""
    chosen = sa.select(
        RUNS.c.run_id, RUNS.c.created_at, RUNS.c.recipe, RUNS.c.exit_status, RUNS.c.summary, RUNS.c.checks
    )
    runs = connection.execute(chosen.where(RUNS.c.recipe.in_(RUN_CLASSES)).order_by(RUNS.c.created_at)).all()
    labels = defaultdict(list)
    for run_id, key, value in connection.execute(sa.select(LABELS)):
        labels[run_id].append(f"{key}={value}")
    return pd.DataFrame(
        run._asdict() | {"created_at": f"{run.created_at:%Y-%m-%dT%H:%M:%SZ}", "labels": sorted(labels[run.run_id])}
        for run in runs
    )
