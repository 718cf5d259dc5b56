"""Tables as a declared set of NumPy arrays, with names as codes. Workers use these; pandas starts at `Profile`.

A column whose rows are all equal is one value with a stride of 0, and takes no memory.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import compress
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from msprof_cli.arrays import Array, Ints, Mask, Texts, code_type, rows_where, take

Rows = Ints | Mask | slice
# Working out what one text means takes as long as a pass over about this many rows, and a few texts take no time.
_ROWS_FOR_A_TEXT, _FEW_TEXTS = 500, 100


def constant(value: Any, dtype: Any, length: int) -> Array:
    """As `np.broadcast_to`, which takes five times as long."""
    return np.ndarray(length, dtype, np.array(value, dtype).tobytes(), strides=(0,))


def is_constant(values: Array) -> bool:
    return values.strides == (0,)


def _select(values: Array, rows: Ints | slice) -> Array:
    if is_constant(values) and len(values) and not isinstance(rows, slice):
        return constant(values[0], values.dtype, len(rows))
    return values[rows]


@dataclass(frozen=True, eq=False)
class Names:
    """A column of texts. Each distinct text is kept once, and a row holds its code, or -1 for null."""

    codes: Ints
    texts: tuple[str, ...]

    @classmethod
    def of(cls, texts: Iterable[str | None], rows: Ints | None = None) -> "Names":
        """The texts, or with `rows`, those at these positions. The texts may repeat."""
        numbers: dict[str, int] = {}
        listed = [-1 if text is None else numbers.setdefault(text, len(numbers)) for text in texts]
        codes = np.array(listed, code_type(len(numbers)))
        return cls(codes if rows is None else take(codes, rows), tuple(numbers))

    @classmethod
    def constant(cls, text: str | None, length: int) -> "Names":
        if text is None:
            return cls(constant(-1, np.int8, length), ())
        return cls(constant(0, np.int8, length), (text,))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Rows) -> "Names":
        return Names(self.codes[rows], self.texts)

    def take(self, rows: Ints) -> "Names":
        """Like indexing, but row -1 gives null."""
        if not self.texts:
            return Names.constant(None, len(rows))
        return Names(take(self.codes, rows), self.texts)

    def values(self, missing: str | None = None) -> Texts:
        return np.array([*self.texts, missing], object)[self.codes]

    def is_null(self) -> Mask:
        return self.codes < 0

    def is_in(self, *texts: str) -> Mask:
        return self.where(texts.__contains__)

    def where(self, test: Callable[[str], object]) -> Mask:
        """The rows whose text passes. Each distinct text is tested once, and null fails."""
        names = self._pruned()
        passes = [bool(test(text)) for text in names.texts]
        return np.array([*passes, False])[names.codes]

    def renamed(self, rename: Callable[[str], str | None]) -> "Names":
        names = self._pruned()
        return Names.of(map(rename, names.texts), names.codes)

    def filled(self, fallback: "Names") -> "Names":
        """With the fallback's text in each row that is null."""
        spare = fallback.codes.astype(np.int32)
        codes = np.where((self.codes < 0) & (spare >= 0), spare + len(self.texts), self.codes)
        filled = Names(codes, self.texts + fallback.texts)._pruned()
        return Names.of(filled.texts, filled.codes)

    def _pruned(self) -> "Names":
        """Without the texts that no row holds, where they may be many. A few rows keep all their table's texts."""
        if len(self.texts) * _ROWS_FOR_A_TEXT < len(self.codes) or len(self.texts) < _FEW_TEXTS:
            return self
        is_held = np.zeros(len(self.texts) + 1, np.bool_)
        is_held[self.codes] = True
        new_codes = np.append(np.cumsum(is_held[:-1]) - 1, -1).astype(self.codes.dtype)
        return Names(new_codes[self.codes], tuple(compress(self.texts, is_held.tolist())))


class _Declared(NamedTuple):
    dtype: Any
    """None for names."""
    default: Any
    keeps_type: bool = False


def number_column(dtype: Any, default: Any) -> Any:
    """Declares a column, and its value where a format does not give it."""
    return _Declared(dtype, default)


def id_column() -> Any:
    """Integers that stay in the type that they are given in, since a file's ids seldom need 64 bits."""
    return _Declared(np.int32, -1, keeps_type=True)


def name_column() -> Any:
    return _Declared(None, None)


class Columns:
    """A subclass declares its columns as attributes, with `number_column` and `name_column`.

    A column may be left out, or given as one value for all rows. Nothing changes a table once it is made.
    """

    _declared: ClassVar[dict[str, _Declared]] = {}

    def __init_subclass__(cls) -> None:
        added = {name: value for name, value in vars(cls).items() if isinstance(value, _Declared)}
        cls._declared = cls._declared | added

    def __init__(self, **given: Any) -> None:
        lengths = {len(values) for values in given.values() if isinstance(values, np.ndarray | Names | list | tuple)}
        if len(lengths) > 1 or not given.keys() <= self._declared.keys():
            raise ValueError(f"{type(self).__name__} cannot hold the columns {sorted(given)} of lengths {lengths}")
        self._length = length = max(lengths, default=0)
        for name, (dtype, default, keeps_type) in self._declared.items():
            values = given.get(name, default)
            if keeps_type and isinstance(values, np.ndarray):
                dtype = values.dtype
            if dtype is None:
                values = values if isinstance(values, Names) else Names.constant(values, length)
            elif isinstance(values, np.ndarray) and is_constant(values) and length:
                values = constant(values[0], dtype, length)
            elif isinstance(values, np.ndarray | list | tuple):
                values = np.asarray(values, dtype)
            else:
                values = constant(values, dtype, length)
            setattr(self, name, values)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, rows: Rows) -> Self:
        """The rows that a mask, a slice or some row numbers choose."""
        chosen: Any = rows
        if isinstance(rows, np.ndarray) and rows.dtype == np.bool_:
            if rows.all():
                return self
            chosen = rows_where(chosen)
        columns = self.columns()
        for name, values in columns.items():
            if isinstance(values, Names):
                columns[name] = Names(_select(values.codes, chosen), values.texts)
            else:
                columns[name] = _select(values, chosen)
        return type(self)(**columns)

    def __reduce__(self) -> tuple[Any, ...]:
        """NumPy would pickle a constant column at its full length."""
        return _unpickle, (type(self), len(self), self.stored_columns())

    def columns(self, *names: str) -> dict[str, Any]:
        """The named columns, or all, as another table's constructor takes them."""
        return {name: getattr(self, name) for name in names or self._declared}

    def stored_columns(self) -> dict[str, Any]:
        """The columns, with a constant one as its single value."""
        columns = self.columns()
        for name, values in columns.items():
            if len(self) and isinstance(values, Names) and is_constant(values.codes):
                columns[name] = values[:1].values()[0]
            elif len(self) and not isinstance(values, Names) and is_constant(values):
                columns[name] = values[0].item()
        return columns

    def replace(self, **columns: Any) -> Self:
        return type(self)(**self.columns() | columns)

    @classmethod
    def of(cls, table: "Columns", **columns: Any) -> Self:
        """The columns of another kind of table that this kind declares too, with some added or replaced."""
        return cls(**table.columns(*cls._declared.keys() & table._declared.keys()) | columns)

    @classmethod
    def from_stored(cls, length: int, columns: dict[str, Any]) -> Self:
        """The reverse of `stored_columns`."""
        name, dtype = next((name, column.dtype) for name, column in cls._declared.items() if column.dtype)
        if not isinstance(columns[name], np.ndarray):  # One column must say how long the others are.
            columns = columns | {name: constant(columns[name], dtype, length)}
        return cls(**columns)

    @classmethod
    def concat(cls, tables: Iterable["Columns"]) -> Self:
        """The rows of several tables in one. The tables can be batches, each dropped once it has been added."""
        growing: dict[str, Any] = {}
        for table in tables:
            if not len(table):
                continue
            for name, values in table.columns(*cls._declared).items():
                if name not in growing:
                    growing[name] = GrowingNames() if isinstance(values, Names) else GrowingColumn()
                growing[name].append(values)
        return cls(**{name: column.finished() for name, column in growing.items()})


def _unpickle(kind: type[Columns], length: int, columns: dict[str, Any]) -> Columns:
    return kind.from_stored(length, columns)


class GrowingColumn:
    """Numbers that come in batches. It grows in place, and widens its type to hold what it is given."""

    def __init__(self) -> None:
        self._first: Array = np.empty(0, np.bool_)
        self._bytes = bytearray()
        """Empty for as long as every value equals the first."""
        self._length = 0

    def append(self, values: Array) -> None:
        old_type, new_type = self._first.dtype, np.promote_types(self._first.dtype, values.dtype)
        self._first = (self._first if self._length else values[:1]).astype(new_type)
        if self._bytes and new_type != old_type:
            self._bytes = bytearray(np.frombuffer(self._bytes, old_type).astype(new_type).data)
        if not self._bytes and (values != self._first).any():
            self._bytes = bytearray(self._first.data) * self._length
        elif not self._bytes:
            self._length += len(values)
            return
        self._bytes += np.ascontiguousarray(values, new_type).data
        self._length += len(values)

    def finished(self) -> Array:
        if self._bytes:
            return np.frombuffer(self._bytes, self._first.dtype)
        return np.broadcast_to(self._first, self._length)


class GrowingNames:
    """Names that come in batches, each with codes of its own."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._codes = GrowingColumn()

    def append(self, names: Names) -> None:
        numbers = [self._numbers.setdefault(text, len(self._numbers)) for text in names.texts]
        self._codes.append(take(np.array(numbers, code_type(len(self._numbers))), names.codes))

    def finished(self) -> Names:
        return Names(self._codes.finished(), tuple(self._numbers))


def concat_names(parts: Iterable[Names]) -> Names:
    column = GrowingNames()
    for part in parts:
        column.append(part)
    return column.finished()
