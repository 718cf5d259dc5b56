"""The profiler's CSV tables, as exported or as a spreadsheet saves them again."""

import csv
import io
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from msprof_cli.errors import InputError
from msprof_cli.readers.files import COPY_AGAIN, decode, read_bytes
from msprof_cli.readers.legacy.arrays import Names, names
from msprof_cli.readers.legacy.model import Ints
from msprof_cli.readers.microseconds import parse_microseconds
from msprof_cli.trace.model import NO_TIME

USE_ORIGINAL = "Use the file as the profiler wrote it, or import its columns as text before you save it."
_HEADER_WITHIN_BYTES = 1 << 16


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
        for line, text in enumerate(re.split(r"\r\n|\r|\n", head)[:50]):
            for separator in ",;\t|":
                cells = [re.sub(r"[^a-z0-9]", "", cell.lower()) for cell in text.split(separator)]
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
        data, wanted = read_bytes(path), list(wanted or self.headings)
        header = self.find_header(decode(data[:_HEADER_WITHIN_BYTES]))
        if missing := [title for name, title in self.required.items() if header is None or name not in header.columns]:
            remedy = f"Pass {self.usual_name} with its header row, saved as UTF-8."
            raise InputError(path, f"it has no column {', '.join(missing)}", remedy)
        assert header is not None
        present = {header.columns[name]: name for name in wanted if name in header.columns}
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors="replace")
        try:
            last_line = decode(data[-_HEADER_WITHIN_BYTES:]).rpartition("\n")[2].rpartition("\r")[2]
            last_row = next(csv.reader([last_line], delimiter=header.separator), [])
            if 1 < len(last_row) < header.width:
                raise InputError(path, "it is cut short in its last row", COPY_AGAIN)
            for _ in range(header.line):
                text.readline()
            options = {"dtype": str, "na_filter": False, "index_col": False, "skip_blank_lines": False}
            rows = pd.read_csv(text, sep=header.separator, usecols=list(present), **options)  # type: ignore[call-overload]
        except (ValueError, csv.Error) as error:
            raise InputError(path, f"it is not a readable table ({str(error).strip()})", COPY_AGAIN) from error
        rows.columns = pd.Index([present[position] for position in sorted(present)])
        rows = rows.reindex(columns=wanted, fill_value="").fillna("")
        rows = rows.apply(lambda column: column.astype(str).str.strip())
        # The index is each row's line in the file.
        rows.index += header.line + 2
        return Cells(path, rows[(rows[list(self.required)] != "").any(axis=1)], header.separator, self.required)


@dataclass(frozen=True)
class Cells:
    path: Path
    rows: pd.DataFrame
    """Texts."""
    separator: str
    titles: Mapping[str, str]

    def names(self, column: str) -> Names:
        codes, distinct = pd.factorize(self.rows[column])
        return names([None if text.upper() in ("", "N/A") else text.strip('"') for text in distinct], codes)

    def whole_numbers(self, column: str, missing: int) -> Ints:
        codes, distinct = pd.factorize(self.rows[column])
        found = [re.fullmatch(r"(\d{1,9})([.,]0*)?", text) for text in distinct]
        return np.array([int(number[1]) if number else missing for number in found], np.int32)[codes]

    def numbers(self, column: str) -> "pd.Series[float]":
        """NaN for whatever is none."""
        texts = pd.Series(self._plain(column).to_numpy(zero_copy_only=False), self.rows.index)
        return pd.to_numeric(texts, errors="coerce").astype(float).replace([np.inf, -np.inf], np.nan)

    def times(self, column: str) -> Ints:
        """Nanoseconds, from microseconds."""
        times = parse_microseconds(self._plain(column))
        if len(times) and (times == NO_TIME).all() and column in self.titles:
            cause = f"{self.titles[column]} holds no times, but text such as {self.rows[column].iloc[0][:40]!r}"
            raise InputError(self.path, cause, USE_ORIGINAL)
        return times

    def are_rounded(self, column: str, times: Ints) -> bool:
        """A spreadsheet keeps 15 digits of a number, or as few as it shows. A time since 1970 has 19."""
        cells, known = self.rows[column], times[times != NO_TIME]
        if not len(known) or known.max() < 10**17:
            return False
        rounded = cells[cells.str.fullmatch(r"\d([.,]\d{0,13})?[eE]\+?\d+")]
        if len(rounded) * 2 > len(cells):
            cause = f"its start times were rounded to scientific notation, such as {rounded.iloc[0]}, by a spreadsheet"
            raise InputError(self.path, cause, USE_ORIGINAL)
        return bool(cells.str.contains("e", case=False, regex=False).any())

    def _plain(self, column: str) -> pa.Array:
        """With a point as the decimal mark, and no marks between thousands."""
        texts = pa.array(self.rows[column].to_numpy(object), pa.string())

        def any_like(pattern: str) -> bool:
            return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())

        if any_like(r"[^0-9.eE+-]"):
            texts = pc.replace_substring_regex(texts, "^=|[\"' \u00a0\u202f\u2019]", "")
        if not any_like(","):
            return texts
        # A comma is a decimal mark where it cannot be one that groups thousands.
        is_decimal = any_like(r"\.\d+,|,(\d{0,2}|\d{4,})([eE].*)?$|(^-?0|\d{4}),")
        if is_decimal or (self.separator == ";" and not any_like(r"\.")):
            return pc.replace_substring(pc.replace_substring(texts, ".", ""), ",", ".")
        if any_like(r"\.|,\d+,"):
            return pc.replace_substring(texts, ",", "")
        example = next(text for text in self.rows[column] if "," in text)
        cause = f"in {self.titles.get(column, column)} {example!r}, the comma may mark decimals or thousands"
        raise InputError(self.path, cause, USE_ORIGINAL)
