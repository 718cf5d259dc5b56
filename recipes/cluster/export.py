"""Writing tables and files where msprof-analyze writes them."""

import csv
import io
import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from itertools import chain, islice
from pathlib import Path
from typing import Any

from msprof_cli.atomic import replacing
from msprof_cli.errors import OutputError

FOLDER = "cluster_analysis_output"
DATABASE = "cluster_analysis.db"

# MindStudio Insight rebuilds this table once, and notes that it has. The note must go with the table.
_REBUILT_BY_INSIGHT, _INSIGHTS_NOTES = "ClusterBaseInfo", "status_info"
_LOCK_WAIT_S = 120  # Another mode may be writing a large job to the same database.
_MOST_PARAMETERS = 999  # Every version of SQLite allows this many in one statement.

SqlTable = tuple[Mapping[str, str], Iterable[Sequence[Any]]]
"""Each column's type, and the rows."""


def write_rows(path: Path, tables: Mapping[str, SqlTable | None]) -> None:
    """Replace these tables in one transaction, and leave the others. Their names and columns are our constants."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(path.absolute(), timeout=_LOCK_WAIT_S)) as database, database:
            database.execute("BEGIN IMMEDIATE")
            if _REBUILT_BY_INSIGHT in tables:
                database.execute(f"DROP TABLE IF EXISTS {_INSIGHTS_NOTES}")
            for name, table in tables.items():
                database.execute(f'DROP TABLE IF EXISTS "{name}"')
                if table:
                    types, rows = table
                    columns = ", ".join(f'"{key}" {sql_type}' for key, sql_type in types.items())
                    database.execute(f'CREATE TABLE "{name}" ({columns})')
                    _insert(database, name, iter(rows), len(types))
    except (OSError, sqlite3.Error) as error:
        remedy = "Choose another folder with -o, or check this one and its free space. Earlier tables are unchanged."
        raise OutputError(path, f"it cannot be written ({getattr(error, 'strerror', error)})", remedy) from error


def _insert(database: sqlite3.Connection, table: str, rows: Iterator[Sequence[Any]], width: int) -> None:
    """Many rows to a statement, which is a third quicker than one."""
    marks = f"({', '.join('?' * width)})"
    while batch := list(islice(rows, _MOST_PARAMETERS // width)):
        statement = f'INSERT INTO "{table}" VALUES {", ".join([marks] * len(batch))}'
        database.execute(statement, list(chain.from_iterable(batch)))


def csv_bytes(headings: Sequence[str], rows: Sequence[Sequence[Any]]) -> bytes | None:
    """None if there are no rows, since such a file is not written."""
    text = io.StringIO()
    csv.writer(text).writerows([headings, *rows])
    return text.getvalue().encode() if rows else None


def write_files(folder: Path, contents: Mapping[str, bytes | None]) -> list[Path]:
    """No file is replaced until all are written. For None an earlier file goes, as it describes another run."""
    written = {folder / name: content for name, content in contents.items() if content is not None}
    with ExitStack() as stack:
        for path, content in written.items():
            stack.enter_context(replacing(path)).write_bytes(content)
    for name in contents:
        if folder / name not in written:
            (folder / name).unlink(missing_ok=True)
    return list(written)
