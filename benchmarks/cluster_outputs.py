"""Comparing two cluster_analysis_output folders value by value, whatever the order of their rows, keys and ranks."""

import csv
import json
import math
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

# A sum depends on its order in the last digits.
_TOLERANCE = 1e-12


def compare_outputs(ours: Path, theirs: Path) -> tuple[int, list[str]]:
    """How many values were compared, and the differences."""
    pairs = list(_pairs(_content(ours), _content(theirs), ()))
    different = [f"{place}: {one!r:.200} against {other!r:.200}" for place, one, other in pairs if _differ(one, other)]
    return len(pairs), different


def _differ(one: Any, other: Any) -> bool:
    if isinstance(one, int | float) and isinstance(other, int | float):
        return not math.isclose(one, other, rel_tol=_TOLERANCE if max(one, other) < 1e12 else 0)
    return one != other


def _pairs(one: Any, other: Any, place: tuple) -> Iterator[tuple[tuple, Any, Any]]:
    if isinstance(one, dict) and isinstance(other, dict):
        for key in one | other:
            yield from _pairs(one.get(key, "(absent)"), other.get(key, "(absent)"), (*place, key))
    elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        for position, pair in enumerate(zip(one, other, strict=True)):
            yield from _pairs(*pair, (*place, position))
    else:
        yield place, one, other


def _content(output: Path) -> dict[str, Any]:
    folder, readers = output / "cluster_analysis_output", {".db": _database, ".csv": _csv, ".json": _json}
    return {str(path.relative_to(folder)): readers[path.suffix](path) for path in folder.rglob("*.*")}


def _plain(value: Any) -> Any:
    """With the ranks of a label such as (8, 0) in order."""
    if isinstance(value, str) and re.fullmatch(r"\(\d+(, ?\d+)+\)", value):
        ranks = iter(sorted(re.findall(r"\d+", value), key=int))
        return re.sub(r"\d+", lambda _: next(ranks), value)
    return value


def _in_order(rows: Any) -> list[list[Any]]:
    def key(row: list[Any]) -> list[str]:
        texts = [value for value in row if isinstance(value, str)]
        return texts + [f"{value:.6e}" for value in row if isinstance(value, int | float)]

    return sorted(([_plain(value) for value in row] for row in rows), key=key)


def _database(path: Path) -> dict[str, Any]:
    with closing(sqlite3.connect(path)) as database:
        names = [name for (name,) in database.execute("SELECT name FROM sqlite_master")]
        tables = {name: database.execute(f"SELECT * FROM {name}") for name in names}
        return {name: [[column[0] for column in rows.description], _in_order(rows)] for name, rows in tables.items()}


def _csv(path: Path) -> list[Any]:
    def number(text: str) -> Any:
        with suppress(ValueError):
            return float(text)
        return text

    with path.open(newline="") as file:
        headings, *rows = csv.reader(file)
    return [headings, _in_order(map(number, row) for row in rows)]


def _json(path: Path) -> dict[str, Any]:
    content = json.loads(path.read_text())
    if path.name != "communication_group.json":
        return {_plain(key): value for key, value in content.items()}
    groups = {f"{row['type']} {row['group_name']}": row for row in content.pop("comm_group_parallel_info")}
    return {"groups": groups, **{kind: sorted(map(sorted, lists)) for kind, lists in content.items()}}
