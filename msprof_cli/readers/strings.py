"""Names and threads, from the ids that profile databases store."""

import json
import threading

import numpy as np
import pandas as pd

from msprof_cli.readers.legacy.arrays import Names, group, names, take
from msprof_cli.readers.legacy.model import Ints
from msprof_cli.readers.sqlite import Database


class Strings:
    """A table of (id, value). Only the ids in use are fetched: such tables also hold stacks and environments."""

    def __init__(self, database: Database, table: str) -> None:
        database.require(table, "id", "value")
        self._database, self._table = database, table

    def texts(self, ids: list[int]) -> list[str | None]:
        query = f"SELECT id, CAST(value AS TEXT) FROM {self._table} WHERE id IN (SELECT value FROM json_each(?))"
        found = dict(self._database.rows(query, json.dumps(ids)))
        return [None if (text := found.get(key)) in ("", "N/A") else text for key in ids]

    def names(self, ids: Ints) -> Names:
        codes, first = group(ids)
        return names(self.texts(ids[first].tolist()), codes)

    def ids_like(self, *patterns: str) -> str:
        """SQL for the ids of the texts that match any of some GLOB patterns of ours."""
        condition = " OR ".join(f"value GLOB '{pattern}'" for pattern in patterns)
        return f"(SELECT id FROM {self._table} WHERE {condition})"


class Threads:
    """Small numbers for a file's thread ids. Negative ids, which stand for NULL, stay -1."""

    def __init__(self) -> None:
        self.numbers: dict[int, int] = {}
        self._lock = threading.Lock()

    def number(self, ids: Ints) -> Ints:
        codes, distinct = pd.factorize(ids, size_hint=16)
        with self._lock:
            numbers = [self.numbers.setdefault(key, len(self.numbers)) if key >= 0 else -1 for key in distinct.tolist()]
        return take(np.array(numbers, np.int32), codes)
