"""A step's or a module's time across the runs in a result database, per step and as a mean over the ranks."""

import json
from collections import defaultdict
from collections.abc import Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import sqlalchemy as sa

from msprof_cli.arguments import checked
from msprof_cli.errors import InputError
from msprof_cli.report.connection import describe, file_url, parse_url, sqlite_path, transaction
from msprof_cli.report.database import LABELS, RUNS, has_schema, stored_table
from msprof_cli.report.model import Report
from msprof_cli.schema import declared
from msprof_cli.trace.tree import OUTSIDE_STEPS

from .view import view

_MOST_SUGGESTED = 5  # These fit in one line of an error.


class _Fields(NamedTuple):
    """Where a recipe keeps the figures that history follows. For `calibrate`, they are the candidate's."""

    device: str
    wall: str
    path: str
    total: str


_RECIPES = {
    "calibrate": _Fields("candidate_ns", "candidate_wall_ns", "candidate_path", "candidate_total_ns"),
    "modules": _Fields("device_ns", "wall_ns", "path", "total_ns"),
}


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
        runs = _read_runs(connection) if has_schema(connection) else pd.DataFrame()
        if runs.empty:
            remedy = "Store some with -o FILE.db or --db URL."
            raise InputError(name, "it holds no run of `calibrate` or `modules`", remedy)
        runs = _choose_runs(runs, labels or {}, recipe, name)
        tables = {"runs": runs.assign(change_share=_change(runs["device_ns"]))}
        if module is not None:
            tables = {"modules": _follow_modules(_read_modules(connection), runs, module, name)} | tables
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


def _follow_modules(modules: pd.DataFrame, runs: pd.DataFrame, pattern: str, database: str) -> pd.DataFrame:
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


def _read_runs(connection: sa.Connection) -> pd.DataFrame:
    """Oldest first. `labels` holds lists of KEY=VALUE."""
    chosen = sa.select(RUNS.c.run_id, RUNS.c.created_at, RUNS.c.recipe, RUNS.c.exit_status, RUNS.c.summary)
    runs = connection.execute(chosen.where(RUNS.c.recipe.in_(_RECIPES)).order_by(RUNS.c.created_at)).all()
    labels = defaultdict(list)
    for run_id, key, value in connection.execute(sa.select(LABELS)):
        labels[run_id].append(f"{key}={value}")
    rows = []
    for run_id, created_at, recipe, status, stored in runs:
        summary, fields = json.loads(stored), _RECIPES[recipe]
        row = {"run_id": run_id, "created_at": f"{created_at:%Y-%m-%dT%H:%M:%SZ}", "recipe": recipe}
        row |= {"labels": sorted(labels[run_id]), "exit_status": status, "change_share": None}
        row |= {"device_ns": summary.get(fields.device), "wall_ns": summary.get(fields.wall)}
        rows.append({**row, "ratio": summary.get("ratio")})
    return declared("history", "runs").frame(rows)


def _read_modules(connection: sa.Connection) -> pd.DataFrame:
    """By run_id, path and phase: `total_ns`. The database does the summing, since it holds a row for every rank."""
    rows = [row for recipe in _RECIPES for row in _module_shares(connection, recipe)]
    shares = pd.DataFrame(rows, columns=["run_id", "path", "phase", "total_ns"]).astype({"total_ns": float})
    return shares.groupby(["run_id", "path", "phase"], as_index=False).sum()


def _module_shares(connection: sa.Connection, recipe: str) -> list[tuple[Any, ...]]:
    """What each set of ranks with the same steps adds to a module's mean."""
    table, fields = stored_table(connection, recipe, "modules"), _RECIPES[recipe]
    if table is None:
        return []
    path, run_id = table.c[fields.path], table.c.run_id
    keys = [run_id, path, table.c.phase]
    query = sa.select(sa.func.sum(table.c[fields.total]), *keys).where(path != OUTSIDE_STEPS).group_by(*keys)
    # Only `modules` stores sums over the capture.
    ranks = stored_table(connection, recipe, "ranks") if recipe == "modules" else None
    if ranks is None:
        query = query.add_columns(sa.null())
    else:
        same_rank = (ranks.c.run_id == run_id) & (ranks.c.rank == table.c.rank)
        query = query.join_from(table, ranks, same_rank).add_columns(ranks.c.steps_used).group_by(ranks.c.steps_used)
    sums = connection.execute(query).all()
    counting = sa.select(run_id, sa.func.count(table.c.rank.distinct())).group_by(run_id)
    rank_counts = dict(list(connection.execute(counting)))  # type: ignore[arg-type, var-annotated, unused-ignore]
    return [
        (run, name, phase, float(total or 0) / rank_counts[run] / (len(json.loads(steps)) if steps else 1))
        for total, run, name, phase, steps in sums
    ]
