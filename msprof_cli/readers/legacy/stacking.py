"""Building columns and tables from batches, without holding the batches."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.columns import GrowingColumn
from msprof_cli.readers.legacy.arrays import Names, code_type, coded, codes_of, take, texts_of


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
