"""Building columns and tables from batches, without holding the batches."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from msprof_cli.trace.arrays import Names, code_type, coded, codes_of, take, texts_of


class GrowingColumn:
    """It grows in place, widens to hold what it is given, and takes no memory while all its values are equal."""

    def __init__(self) -> None:
        self._first: npt.NDArray[Any] = np.empty(0, np.bool_)
        self._bytes = bytearray()
        self._length = 0

    def append(self, values: npt.NDArray[Any]) -> None:
        stored, kind = self._first.dtype, np.promote_types(self._first.dtype, values.dtype)
        self._first = (self._first if self._length else values[:1]).astype(kind)
        if self._bytes and kind != stored:
            self._bytes = bytearray(np.frombuffer(self._bytes, stored).astype(kind).data)
        if not self._bytes and (values != self._first).any():
            self._bytes = bytearray(self._first.data) * self._length
        elif not self._bytes:
            self._length += len(values)
            return
        self._bytes += np.ascontiguousarray(values, kind).data
        self._length += len(values)

    def finished(self) -> npt.NDArray[Any]:
        if self._bytes:
            return np.frombuffer(self._bytes, self._first.dtype)
        return np.broadcast_to(self._first, self._length)


class NameColumn:
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._codes = GrowingColumn()

    def append(self, values: "pd.Series[Any] | Names") -> None:
        numbers = [self._numbers.setdefault(text, len(self._numbers)) for text in texts_of(values)]
        self._codes.append(take(np.array(numbers, code_type(len(self._numbers))), codes_of(values)))

    def finished(self) -> Names:
        return coded(self._codes.finished(), tuple(self._numbers))


def joined_names(parts: Iterable["pd.Series[Any] | Names"]) -> Names:
    column = NameColumn()
    for part in parts:
        column.append(part)
    return column.finished()


def concat(tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Stack one or more tables of numbers and names that have the same columns."""
    columns: dict[Any, GrowingColumn | NameColumn] = {}
    for table in tables:
        if columns and table.empty:
            continue
        for name, values in table.items():
            if name not in columns:
                columns[name] = NameColumn() if isinstance(values.dtype, pd.CategoricalDtype) else GrowingColumn()
            if isinstance(column := columns[name], NameColumn):
                column.append(values)
            else:
                column.append(values.to_numpy())
    return pd.DataFrame({name: column.finished() for name, column in columns.items()}, copy=False)
