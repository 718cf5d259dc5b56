"""Joins and groupings on plain arrays. A row number of -1 means "none" throughout."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import numpy.typing as npt
import pandas as pd

from msprof_cli.trace.model import Ints, Mask

if TYPE_CHECKING:
    Names: TypeAlias = pd.Categorical[Any]
else:
    Names = pd.Categorical

# Ids that fill at least this share of their span are joined through a plain table, with no sort.
_DENSE = 1 / 8


def rows_where(mask: Mask) -> Ints:
    return np.flatnonzero(mask).astype(np.int32)


def take(values: npt.NDArray[Any], rows: Ints, missing: Any = -1) -> npt.NDArray[Any]:
    if not len(values):
        return np.full(len(rows), missing, values.dtype)
    taken: npt.NDArray[Any] = values[rows]
    taken[rows < 0] = missing
    return taken


def find(keys: Ints, wanted: Ints) -> Ints:
    """For each wanted value, the last row of `keys` that holds it. Negative values are never found."""
    if not len(keys) or not len(wanted) or (highest := int(min(keys.max(), wanted.max()))) < 0:
        return np.full(len(wanted), -1, np.int32)
    lowest = max(int(keys.min()), int(wanted.min()), 0)
    if 0 <= (highest - lowest) * _DENSE <= len(keys):
        table = np.full(highest - lowest + 1, -1, np.int32)
        rows = rows_where((keys >= lowest) & (keys <= highest))
        table[keys[rows] - lowest] = rows
        return take(table, np.where((wanted >= lowest) & (wanted <= highest), wanted - lowest, -1))
    order = np.argsort(keys, kind="stable").astype(np.int32)
    rows = take(order, np.searchsorted(keys[order], wanted, side="right") - 1)
    rows[(keys[rows] != wanted) | (wanted < 0)] = -1
    return rows


def group(*columns: npt.NDArray[Any]) -> tuple[Ints, Ints]:
    """Number the distinct rows of some small-integer columns, in order of appearance.

    Returns each row's group and each group's first row.
    """
    key, span = np.zeros(len(columns[0]), np.int64), 1
    for column in columns:
        lowest, highest = (int(column.min()), int(column.max())) if len(column) else (0, 0)
        if lowest == highest:
            continue
        if span * (highest - lowest + 1) >= 2**62:
            key, distinct = pd.factorize(key)
            span = len(distinct)
        key *= highest - lowest + 1
        key += column
        key -= lowest
        span *= highest - lowest + 1
    numbers = pd.factorize(key, size_hint=1024)[0].astype(np.int32)
    return numbers, rows_where(np.diff(np.maximum.accumulate(numbers), prepend=np.int32(-1)) > 0)


def sums(groups: Ints, values: npt.NDArray[Any], count: int) -> Ints:
    """Exact, where `bincount` would go through doubles."""
    totals = np.zeros(count, np.int64)
    np.add.at(totals, groups, values.astype(np.int64, copy=False))
    return totals


def maxima(groups: Ints, values: Ints, count: int, empty: int) -> Ints:
    highest = np.full(count, empty, np.int64)
    np.maximum.at(highest, groups, values)
    return highest


def minima(groups: Ints, values: Ints, count: int, empty: int) -> Ints:
    lowest = np.full(count, empty, np.int64)
    np.minimum.at(lowest, groups, values)
    return lowest


def names(texts: Sequence[str | None], rows: Ints | None = None) -> Names:
    """`texts[rows]` as categories. The texts may repeat."""
    numbers: dict[str, int] = {}
    codes = np.array([-1 if text is None else numbers.setdefault(text, len(numbers)) for text in texts], np.int32)
    return pd.Categorical.from_codes(
        codes if rows is None else take(codes, rows), pd.Index(list(numbers), dtype=object), validate=False
    )


def codes_of(column: "pd.Series[Any] | Names") -> Ints:
    return np.asarray(_categorical(column).codes)


def texts_of(column: "pd.Series[Any] | Names") -> list[str]:
    return list(_categorical(column).categories)


def _categorical(column: "pd.Series[Any] | Names") -> Any:
    return column.array if isinstance(column, pd.Series) else column


def renamed(column: "pd.Series[Any] | Names", rename: Callable[[str], str | None]) -> Names:
    return names([rename(text) for text in texts_of(column)], codes_of(column))


def where_text(column: "pd.Series[Any] | Names", test: Callable[[str], object]) -> Mask:
    """Test each distinct text once. Null fails."""
    return take(np.array([bool(test(text)) for text in texts_of(column)], np.bool_), codes_of(column), False)


def joined_names(parts: Sequence["pd.Series[Any] | Names"]) -> Names:
    texts: list[str] = []
    rows = [np.empty(0, np.int32)]
    for part in parts:
        own = texts_of(part)
        rows.append(take(np.arange(len(texts), len(texts) + len(own), dtype=np.int32), codes_of(part)))
        texts += own
    return names(texts, np.concatenate(rows))


def concat(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Stack tables with the same columns, keeping names as categories."""
    tables = [table for table in tables if len(table)] or tables[:1]
    if len(tables) == 1:
        return tables[0]
    columns = {
        name: joined_names([table[name] for table in tables])
        if isinstance(kind, pd.CategoricalDtype)
        else np.concatenate([table[name].to_numpy() for table in tables])
        for name, kind in tables[0].dtypes.items()
        if isinstance(name, str)
    }
    return pd.DataFrame(columns, copy=False)


def subset(table: pd.DataFrame, keep: Mask) -> pd.DataFrame:
    return table if keep.all() else table[keep].reset_index(drop=True)
