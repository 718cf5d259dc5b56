"""The profiler's CSV tables, as exported or as a spreadsheet saves them again."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from msprof_cli.arrays import Floats, Ints
from msprof_cli.columns import Names
from msprof_cli.errors import InputError
from msprof_cli.readers.files import COPY_AGAIN, decode, read_bytes
from msprof_cli.readers.values import INT32_MAX, as_floats, parse_microseconds, where_like
from msprof_cli.trace.model import NO_TIME

USE_ORIGINAL = "Use the file as the profiler wrote it, or import its columns as text before you save it."
QUOTED_LETTERS = 40  # Enough of a bad value to find it in the file.
EPOCH_FROM_NS = 10**17  # A time this large counts from 1970. No machine has been up for so long.
# People put a title or a few notes above a table, but no more than this.
_HEADER_WITHIN_BYTES, _HEADER_WITHIN_LINES = 1 << 16, 50
_BATCH_ROWS = 512  # So few rows stay in the processor's cache while they are turned into columns.


class HeaderRow(NamedTuple):
    line: int
    separator: str
    columns: dict[str, int]
    width: int


@dataclass(frozen=True)
class TableLayout:
    headings: Mapping[str, tuple[str, ...]]
    """Each column's spellings, without case, spaces or punctuation."""
    required: Mapping[str, str]
    """The columns that it must have, and their headings as people know them."""
    usual_name: str

    def find_header(self, head: str) -> HeaderRow | None:
        """The line and separator that give the most known headings, if they give any two."""
        best = None
        for line, text in enumerate(
            re.split(r"\r\n|\r|\n", head, maxsplit=_HEADER_WITHIN_LINES)[:_HEADER_WITHIN_LINES]
        ):
            for separator in filter(text.__contains__, ",;\t|"):
                cells = re.sub(f"[^a-z0-9{separator}]+", "", text.lower()).split(separator)
                columns = {
                    name: cells.index(spelling)
                    for name, spellings in self.headings.items()
                    for spelling in spellings
                    if spelling in cells
                }
                if len(columns) > (len(best.columns) if best else 1):
                    best = HeaderRow(line, separator, columns, len(cells))
        return best

    def read(self, path: Path, wanted: Iterable[str] | None = None) -> "Cells":
        """A wanted column that the file lacks is empty."""
        data = read_bytes(path)
        header = self.find_header(decode(data[:_HEADER_WITHIN_BYTES]))
        missing = [title for name, title in self.required.items() if header is None or name not in header.columns]
        if missing or header is None:
            remedy = f"Pass {self.usual_name} with its header row, saved as UTF-8."
            raise InputError(path, f"it has no column {', '.join(missing)}", remedy)
        try:
            last_line = decode(data[-_HEADER_WITHIN_BYTES:]).rpartition("\n")[2].rpartition("\r")[2]
            last_row = next(csv.reader([last_line], delimiter=header.separator), [])
            if 1 < len(last_row) < header.width:
                raise InputError(path, "it is cut short in its last row", COPY_AGAIN)
            places = {name: header.columns.get(name, -1) for name in wanted or self.headings}
            columns = _read_regular_table(data, header, places) or _read_any_table(data, header, places)
        except csv.Error as error:
            raise InputError(path, f"it is not a readable table ({error})", COPY_AGAIN) from error
        columns = {name: pc.utf8_trim_whitespace(columns.pop(name)) for name in places}
        rows = np.flatnonzero(np.any([where_like(columns[name], "(?s).") for name in self.required], axis=0))
        columns = {name: columns.pop(name).take(rows).combine_chunks() for name in places}
        first_line = header.line + 2  # People count lines from 1, and the header is one of them.
        return Cells(path, columns, first_line + rows, header.separator, self.required)


def _read_regular_table(data: bytes, header: HeaderRow, places: Mapping[str, int]) -> dict[str, pa.ChunkedArray] | None:
    """Arrow is several times as fast as Python, but gives up on rows of unequal length and on damaged text."""
    if data.count(b'"') % 2:
        return None
    names, types = list(map(str, range(header.width))), dict.fromkeys(map(str, places.values()), pa.string())
    try:
        table = pa.csv.read_csv(
            pa.BufferReader(data),
            pa.csv.ReadOptions(use_threads=False, skip_rows=header.line + 1, column_names=names),
            pa.csv.ParseOptions(delimiter=header.separator, newlines_in_values=True, ignore_empty_lines=False),
            pa.csv.ConvertOptions(column_types=types, include_columns=list(types), include_missing_columns=True),
        )
    except pa.ArrowInvalid:
        return None
    return {name: table[str(place)].fill_null("") for name, place in places.items()}


def _read_any_table(data: bytes, header: HeaderRow, places: Mapping[str, int]) -> dict[str, pa.ChunkedArray]:
    csv.field_size_limit(INT32_MAX)  # The shapes of an op with thousands of operands pass the default limit.
    lines = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors="replace")
    # An empty line is added at the end. It comes back as an empty row, unless an open quote has swallowed it.
    rows = csv.reader(chain(islice(lines, header.line, None), [""]), delimiter=header.separator)
    last_row = next(rows)
    chunks: dict[str, list[pa.Array]] = {name: [] for name in places}
    while batch := list(islice(rows, _BATCH_ROWS)):
        by_place = dict(enumerate(zip_longest(*batch, fillvalue="")))
        for name, column in chunks.items():
            texts = by_place.get(places[name]) or [""] * len(batch)
            column.append(pa.array(texts, pa.string()))
        last_row = batch[-1]
    if last_row:
        raise csv.Error("a quote in it is never closed")
    return {name: pa.chunked_array(column) for name, column in chunks.items()}


@dataclass(frozen=True)
class Cells:
    path: Path
    columns: dict[str, pa.Array]
    """The texts of the cells."""
    lines: Ints
    """Each row's line in the file."""
    separator: str
    titles: Mapping[str, str]

    def texts(self, column: str) -> list[str]:
        return list(self.columns[column].to_pylist())

    def distinct(self, column: str) -> tuple[list[str], Ints]:
        """A column's distinct texts, and which of them each row has."""
        encoded = self.columns[column].dictionary_encode()
        return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()

    def names(self, column: str) -> Names:
        texts, codes = self.distinct(column)
        return Names.of([None if text.upper() in ("", "N/A") else text.strip('"') for text in texts], codes)

    def whole_numbers(self, column: str, missing: int) -> Ints:
        texts, codes = self.distinct(column)
        matches = [re.fullmatch(r"(\d{1,9})([.,]0*)?", text) for text in texts]
        return np.array([int(match[1]) if match else missing for match in matches], np.int32)[codes]

    def numbers(self, column: str) -> Floats:
        """NaN where a cell holds no finite number."""
        numbers = as_floats(self._plain(column).to_pylist())
        return np.where(np.isfinite(numbers), numbers, np.nan)

    def times(self, column: str) -> Ints:
        """Nanoseconds, from microseconds."""
        times = parse_microseconds(self._plain(column))
        if len(times) and (times == NO_TIME).all() and column in self.titles:
            example = self.texts(column)[0][:QUOTED_LETTERS]
            raise InputError(
                self.path, f"{self.titles[column]} holds no times, but text such as {example!r}", USE_ORIGINAL
            )
        return times

    def are_rounded(self, column: str, times: Ints) -> bool:
        """A spreadsheet keeps 15 digits of a number, or as few as it shows. A time since 1970 has 19."""
        if times.max(initial=NO_TIME) < EPOCH_FROM_NS:
            return False
        texts = self.columns[column]
        rounded = texts.filter(where_like(texts, r"^\d([.,]\d{0,13})?[eE]\+?\d+$"))
        if len(rounded) > len(texts) / 2:
            cause = f"its start times were rounded to scientific notation, such as {rounded[0]}, by a spreadsheet"
            raise InputError(self.path, cause, USE_ORIGINAL)
        return bool(where_like(texts, "[eE]").any())

    def with_marks_read_together(self, columns: list[str]) -> "Cells":
        """For columns of numbers in one style. `1,200` alone is ambiguous, but not beside `3,000.5`."""
        joined = pa.concat_arrays([self.columns[column] for column in columns])
        plain, size = self._without_marks(joined, "the number"), len(self.lines)
        read = {column: plain.slice(place * size, size) for place, column in enumerate(columns)}
        return replace(self, columns=self.columns | read)

    def _plain(self, column: str) -> pa.Array:
        return self._without_marks(self.columns[column], self.titles.get(column, column))

    def _without_marks(self, texts: pa.Array, title: str) -> pa.Array:
        """The texts with a point as the decimal mark, and no marks between thousands."""
        if where_like(texts, r"[^0-9.eE+-]").any():
            texts = pc.replace_substring_regex(texts, "^=|[\"' \u00a0\u202f\u2019]", "")
        if not where_like(texts, ",").any():
            return texts
        # A comma is a decimal mark where it cannot be one that groups thousands.
        is_decimal = where_like(texts, r"\.\d+,|,(\d{0,2}|\d{4,})([eE].*)?$|(^-?0|\d{4}),").any()
        if is_decimal or (self.separator == ";" and not where_like(texts, r"\.").any()):
            return pc.replace_substring(pc.replace_substring(texts, ".", ""), ",", ".")
        if where_like(texts, r"\.|,\d+,").any():
            return pc.replace_substring(texts, ",", "")
        example = next(text for text in texts.to_pylist() if "," in text)
        cause = f"in {title} {example!r}, the comma may mark decimals or thousands"
        raise InputError(self.path, cause, USE_ORIGINAL)
