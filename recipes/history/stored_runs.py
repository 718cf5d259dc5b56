"""Reading runs back from a result database, with times per step as means over the ranks."""

import json
from collections import defaultdict
from typing import Any, NamedTuple

import pandas as pd
import sqlalchemy as sa

from msprof_cli.report.database import LABELS, RUNS, stored_table
from msprof_cli.schema import declared
from msprof_cli.trace.tree import OUTSIDE_STEPS


class _Fields(NamedTuple):
    """Where a recipe keeps the figures that history follows. For `calibrate`, they are the candidate's."""

    device: str
    wall: str
    path: str
    total: str


RECIPES = {
    "calibrate": _Fields("candidate_ns", "candidate_wall_ns", "candidate_path", "candidate_total_ns"),
    "modules": _Fields("device_ns", "wall_ns", "path", "total_ns"),
}


def read_runs(connection: sa.Connection) -> pd.DataFrame:
    """Oldest first. `labels` holds lists of KEY=VALUE."""
    chosen = sa.select(RUNS.c.run_id, RUNS.c.created_at, RUNS.c.recipe, RUNS.c.exit_status, RUNS.c.summary)
    runs = connection.execute(chosen.where(RUNS.c.recipe.in_(RECIPES)).order_by(RUNS.c.created_at)).all()
    labels = defaultdict(list)
    for run_id, key, value in connection.execute(sa.select(LABELS)):
        labels[run_id].append(f"{key}={value}")
    rows = []
    for run_id, created_at, recipe, status, stored in runs:
        summary, fields = json.loads(stored), RECIPES[recipe]
        row = {"run_id": run_id, "created_at": f"{created_at:%Y-%m-%dT%H:%M:%SZ}", "recipe": recipe}
        row |= {"labels": sorted(labels[run_id]), "exit_status": status, "change_share": None}
        row |= {
            "device_ns": summary.get(fields.device),
            "wall_ns": summary.get(fields.wall),
            "ratio": summary.get("ratio"),
        }
        rows.append(row)
    return declared("history", "runs").frame(rows)


def read_modules(connection: sa.Connection) -> pd.DataFrame:
    """By run_id, path and phase: `total_ns`. The database does the summing, since it holds a row for every rank."""
    rows = [row for recipe in RECIPES for row in _module_shares(connection, recipe)]
    shares = pd.DataFrame(rows, columns=["run_id", "path", "phase", "total_ns"]).astype({"total_ns": float})
    return shares.groupby(["run_id", "path", "phase"], as_index=False).sum()


def _module_shares(connection: sa.Connection, recipe: str) -> list[tuple[Any, ...]]:
    """What each set of ranks with the same steps adds to a module's mean."""
    table, fields = stored_table(connection, recipe, "modules"), RECIPES[recipe]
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
