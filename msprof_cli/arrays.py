"""Joins and groupings on plain arrays. A row number of -1 means "none" throughout."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Ints = npt.NDArray[np.signedinteger[Any]]
Floats = npt.NDArray[np.float64]
Mask = npt.NDArray[np.bool_]
Texts = npt.NDArray[Any]
"""Objects, each a text or None."""
Arrays = dict[str, Array]
"""A table whose columns are not declared here, such as a query's."""

# Ids that fill at least this share of their span are joined through a plain table, with no sort.
_DENSE = 1 / 8
_BLOCK_ROWS = 1 << 16
_REDUCTIONS: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}


def blocks(count: int) -> Iterator[slice]:
    """Work that is done a block at a time has temporaries that are small, and stay in the processor's cache."""
    return (slice(first, first + _BLOCK_ROWS) for first in range(0, count, _BLOCK_ROWS))


def rows_where(mask: Mask) -> Ints:
    rows, filled = np.empty(np.count_nonzero(mask), np.int32), 0
    for block in blocks(len(mask)):
        found = np.flatnonzero(mask[block])
        rows[filled : filled + len(found)] = found + block.start
        filled += len(found)
    return rows


def take(values: Array, rows: Ints, missing: Any = -1) -> Array:
    if not len(values):
        return np.full(len(rows), missing, values.dtype)
    taken: Array = values[rows]
    if rows.min(initial=0) < 0:
        taken[rows < 0] = missing
    return taken


def find(keys: Ints, wanted: Ints) -> Ints:
    """For each wanted value, the last row of `keys` that holds it. Negative values are never found."""
    found = np.full(len(wanted), -1, np.int32)
    if not len(keys) or not len(wanted) or (highest := int(min(keys.max(), wanted.max()))) < 0:
        return found
    lowest = max(int(keys.min()), int(wanted.min()), 0)
    if 0 <= (highest - lowest) * _DENSE <= len(keys):

        def slots(values: Ints) -> Ints:
            return np.where((values >= lowest) & (values <= highest), values - lowest, -1)

        # Values out of range go to a spare last slot.
        table = np.full(highest - lowest + 2, -1, np.int32)
        for block in blocks(len(keys)):
            table[slots(keys[block])] = np.arange(*block.indices(len(keys)), dtype=np.int32)
        table[-1] = -1
        for block in blocks(len(wanted)):
            found[block] = table[slots(wanted[block])]
        return found
    order = np.argsort(keys, kind="stable").astype(np.int32)
    found = take(order, np.searchsorted(keys[order], wanted, side="right") - 1)
    found[(keys[found] != wanted) | (wanted < 0)] = -1
    return found


def factorize(values: Array) -> tuple[Ints, Array]:
    """A number for each value, or -1 for None, and the distinct values in order of appearance."""
    # NumPy can only sort, which takes several times as long as this hash table. `cluster` never needs it.
    import pandas as pd

    return pd.factorize(values, size_hint=min(len(values), 1024) or None)


def expand_spans(first: Ints, past: Ints) -> tuple[Ints, Ints]:
    """Every number from each `first` up to its `past`: the span that it is in, and the number."""
    lengths = (past - first).clip(0)
    span = np.repeat(np.arange(len(lengths)), lengths)
    return span, np.arange(len(span)) + (first - np.cumsum(lengths) + lengths)[span]


def places_in_groups(groups: Ints) -> Ints:
    """For each row, how many earlier rows are in its group."""
    order = np.argsort(groups, kind="stable")
    places = np.empty(len(groups), np.int32)
    places[order] = np.arange(len(groups)) - np.searchsorted(groups[order], groups[order])
    return places


def group(*columns: Array) -> tuple[Ints, Ints]:
    """Number the distinct rows of some integer columns, in order of appearance.

    Returns each row's group and each group's first row.
    """
    if len(columns[0]) <= _BLOCK_ROWS:
        return _group_at_once(columns)
    numbers, firsts, known = np.empty(len(columns[0]), np.int32), [], 0
    for block in blocks(len(numbers)):
        local, first = _group_at_once([column[block] for column in columns])
        numbers[block] = local + known
        firsts.append(first + block.start)
        known += len(first)
    candidates = np.concatenate(firsts)
    merged, first = _group_at_once([column[candidates] for column in columns])
    for block in blocks(len(numbers)):
        numbers[block] = merged[numbers[block]]
    return numbers, candidates[first]


def _group_at_once(columns: Sequence[Array]) -> tuple[Ints, Ints]:
    key, span = np.zeros(len(columns[0]), np.int64), 1
    for column in columns:
        lowest, highest = (int(column.min()), int(column.max())) if len(column) else (0, 0)
        if lowest == highest:
            continue
        if highest - lowest >= 2**31:
            column, lowest, highest = factorize(column)[0], 0, len(column)
        if span * (highest - lowest + 1) >= 2**62:
            key, distinct = factorize(key)
            span = len(distinct)
        key *= highest - lowest + 1
        key += column
        key -= lowest
        span *= highest - lowest + 1
    if span == 1:
        return np.zeros(len(key), np.int32), np.zeros(min(len(key), 1), np.int32)
    numbers, distinct = factorize(key)
    first = np.maximum.accumulate(numbers).searchsorted(np.arange(len(distinct)))
    return numbers.astype(np.int32), first.astype(np.int32)


def aggregated(columns: Arrays, keys: Sequence[str], figures: Mapping[str, str]) -> tuple[Arrays, Ints]:
    """A row for each distinct key, with the `sum`, `min` or `max` of each figure; and the row that each went to.

    A group-by of pandas takes milliseconds however few the rows, which a job of many small ranks pays for each.
    """
    row, first = group(*(factorize(columns[key])[0] for key in keys))
    found = {key: columns[key][first] for key in keys}
    for name, how in figures.items():
        found[name] = np.zeros_like(columns[name][first]) if how == "sum" else columns[name][first]
        _REDUCTIONS[how].at(found[name], row, columns[name])
    return found, row


def sums(groups: Ints, values: Array, count: int, counted: Mask | None = None) -> Ints:
    """Exact, where `bincount` would go through doubles."""
    totals = np.zeros(count, np.int64)
    for block in blocks(len(groups)):
        added = values[block] if counted is None else values[block] * counted[block]
        np.add.at(totals, groups[block], added.astype(np.int64, copy=False))
    return totals


def counts(groups: Ints, count: int) -> Ints:
    """How many rows each group has. Rows of group -1 are left out."""
    return sums(groups, np.broadcast_to(1, len(groups)), count + 1)[:-1]


def maxima(groups: Ints, values: Ints, count: int, empty: int) -> Ints:
    highest = np.full(count, empty, np.int64)
    np.maximum.at(highest, groups, values)
    return highest


def minima(groups: Ints, values: Ints, count: int, empty: int) -> Ints:
    lowest = np.full(count, empty, np.int64)
    np.minimum.at(lowest, groups, values)
    return lowest


def code_type(count: int) -> type[np.signedinteger[Any]]:
    """The narrowest type for that many codes. NumPy sorts the two narrow ones by radix."""
    return np.int8 if count < 2**7 - 1 else np.int16 if count < 2**15 - 1 else np.int32
