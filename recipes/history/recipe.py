"""A step's or a module's time across the runs in a result database."""

from collections.abc import Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path

import pandas as pd

from msprof_cli.arguments import checked
from msprof_cli.errors import InputError
from msprof_cli.report.connection import describe, file_url, parse_url, sqlite_path, transaction
from msprof_cli.report.database import has_schema
from msprof_cli.report.model import Report

from .stored_runs import read_modules, read_runs
from .view import view

_MOST_SUGGESTED = 5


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
        if not has_schema(connection) or (runs := read_runs(connection)).empty:
            remedy = "Store some with -o FILE.db or --db URL."
            raise InputError(name, "it holds no run of `calibrate` or `modules`", remedy)
        runs = _chosen_runs(runs, labels or {}, recipe, name)
        tables = {"runs": runs.assign(change_share=_change(runs["device_ns"]))}
        if module is not None:
            tables = {"modules": _followed(read_modules(connection), runs, module, name)} | tables
    summary = {"database": name, "runs": len(runs)}
    return Report("history", summary, tables, inputs=[path] if (path := sqlite_path(url)) else [], view=view)


def _chosen_runs(runs: pd.DataFrame, labels: Mapping[str, str], recipe: str | None, database: str) -> pd.DataFrame:
    if recipe is not None and (runs := runs[runs["recipe"] == recipe]).empty:
        raise InputError(database, f"it holds no run of `{recipe}`", "Leave out --recipe.")
    wanted = {f"{key}={value}" for key, value in labels.items()}
    chosen = runs[runs["labels"].map(wanted.issubset)]
    if chosen.empty:
        known = runs["labels"].iloc[::-1].explode().dropna().unique()[:_MOST_SUGGESTED]
        remedy = f"Its latest labels are {', '.join(known)}." if len(known) else "Its runs have no labels."
        raise InputError(database, f"no run has {' and '.join(sorted(wanted))}", remedy)
    return chosen.reset_index(drop=True)


def _followed(modules: pd.DataFrame, runs: pd.DataFrame, pattern: str, database: str) -> pd.DataFrame:
    """A row for every run of each matching module. A run that lacks the module has no time."""
    modules = modules[modules["run_id"].isin(runs["run_id"])]
    paths = modules["path"].unique().tolist()
    # A name may hold wildcards itself, as `[red]x` does.
    matching = [path for path in paths if f"/{path}".endswith(f"/{pattern}") or fnmatchcase(f"/{path}", f"*/{pattern}")]
    if not matching:
        names = sorted({path.rpartition("/")[2] for path in paths})
        nearest = get_close_matches(pattern.rpartition("/")[2], names, _MOST_SUGGESTED, cutoff=0)
        remedy = f"The nearest names are {', '.join(nearest)}." if nearest else "Leave out --module."
        raise InputError(database, f"no module of those runs matches {pattern!r}", remedy)
    keys = ["path", "phase"]
    followed = modules.loc[modules["path"].isin(matching), keys].drop_duplicates()
    rows = followed.sort_values(keys, ascending=[True, False]).merge(runs[["run_id", "created_at", "labels"]], "cross")
    rows = rows.merge(modules, "left", on=["run_id", *keys])
    return rows.assign(change_share=rows.groupby(keys)["total_ns"].transform(_change))


def _change(times: "pd.Series[float]") -> "pd.Series[float]":
    """Against the last run before that has a time."""
    before = times.ffill().shift()
    return times / before.where(before > 0) - 1
