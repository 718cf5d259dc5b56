"""Ascend kernel tables (kernel_details.csv, op_summary*.csv), as exported or as a spreadsheet saves them again."""

import csv
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from msprof_cli.errors import InputError
from msprof_cli.notices import Notice, notice
from msprof_cli.readers.ascend import COLLECTIVE_CORES, PIPES, collective_names, finished_work
from msprof_cli.readers.ascend_folders import ASCEND, REMEDIES, TABLE_FORMAT
from msprof_cli.readers.files import COPY_AGAIN, decode, read_bytes, read_text
from msprof_cli.readers.formats import Format, Probe, ReadOptions, Source
from msprof_cli.readers.microseconds import parse_microseconds
from msprof_cli.trace.arrays import Names, codes_of, filled, names, texts_of, where_text
from msprof_cli.trace.model import NO_TIME, SHAPE_COLUMNS, WORK_COLUMNS, Ints, Kind, Need, Trace, table
from msprof_cli.trace.stacking import concat

_WHOLE_FOLDER = "Pass the whole *_ascend_pt folder from torch_npu.profiler, not its kernel table alone."
# Headings without case, spaces or punctuation: torch_npu's, then msprof's.
_HEADINGS: dict[str, tuple[str, ...]] = {
    "name": ("name", "opname"),
    "start": ("starttimeus", "taskstarttimeus"),
    "duration": ("durationus", "taskdurationus"),
    "op_type": ("type", "optype"),
    "core": ("acceleratorcore", "tasktype"),
    "step": ("stepid",),
    "device": ("deviceid",),
    "stream": ("streamid",),
    "input_dtypes": ("inputdatatypes",),
    "input_shapes": ("inputshapes",),
    "output_shapes": ("outputshapes",),
    "output_dtypes": ("outputdatatypes",),
}
_CLOCK: dict[str, tuple[str, ...]] = {
    "blocks": ("blockdim", "blocknum"),
    "cycles": ("aictotalcycles",),
    "cube_us": ("aicoretimeus",),
}
_CLOCK |= {"occupancy": ("cubeutilization",)}
_HEADINGS |= _CLOCK | {counter: (counter.replace("_", ""),) for counter in PIPES}
_ON_REQUEST = dict.fromkeys([*SHAPE_COLUMNS, *_CLOCK], Need.WORK) | dict.fromkeys(PIPES, Need.PIPES)
_NUMBERS = ["start", "duration", "step", "device", "stream", *_CLOCK, *PIPES]
_REQUIRED = {"name": "Name", "start": "Start Time(us)", "duration": "Duration(us)"}
_STEP_SUMMARY = "step_trace_time.csv"
_MOSTLY = 0.98
_MOST_MEASURED = 5000
_HEADER_WITHIN_BYTES = 1 << 16
_USE_ORIGINAL = "Use the file as the profiler wrote it, or import its columns as text before you save it."


class HeaderRow(NamedTuple):
    line: int
    separator: str
    columns: dict[str, int]
    width: int


def find_header(head: str) -> HeaderRow | None:
    """The line and separator that give the most known headings, if they give any two."""
    best = None
    for line, text in enumerate(re.split(r"\r\n|\r|\n", head)[:50]):
        for separator in ",;\t|":
            cells = [re.sub(r"[^a-z0-9]", "", cell.lower()) for cell in text.split(separator)]
            columns = {
                name: cells.index(spelling)
                for name, spellings in _HEADINGS.items()
                for spelling in spellings
                if spelling in cells
            }
            if len(columns) > (len(best.columns) if best else 1):
                best = HeaderRow(line, separator, columns, len(cells))
    return best


def _is_kernel_table(probe: Probe) -> bool:
    """The profiler's other tables (operators, tasks, memory) share some headings, but not these."""
    header = find_header(probe.text)
    return header is not None and (probe.asked_for or {*_REQUIRED, "core"} <= header.columns.keys())


def _read(source: Source, options: ReadOptions) -> list[Trace]:
    tables, notices, cubes = zip(
        *(read_kernel_table(path, options.needs) for path in (source.path, *source.parts)), strict=True
    )
    work = finished_work(with_plain_collective_names(concat(tables)), options.needs)
    unlisted_ns = _unlisted_ns(work, source.companion(_STEP_SUMMARY))
    found = max(notices, key=len) + [notice("table_shorter_than_summary", ns=unlisted_ns)] * bool(unlisted_ns)
    return [Trace(source.path, TABLE_FORMAT, None, work, unlisted_ns=unlisted_ns, cube=cubes[0], notices=found)]


def _unlisted_ns(work: pd.DataFrame, summary: Path | None) -> int:
    """The device time that the table lacks by the profiler's summary, in the steps that the table has."""
    if summary is None:
        return 0
    try:
        steps = pd.read_csv(io.StringIO(read_text(summary, "settings-bytes")))
        is_listed = steps["Step"].isin(work["step"]) | steps["Step"].isna()
        stated = int(steps["Computing"].astype(float)[is_listed].sum() * 1000)
    except (InputError, ValueError, KeyError, OverflowError):  # It is only a cross-check.
        return 0
    is_timed = (work["start"] > NO_TIME) & (work["end"] > NO_TIME)
    is_compute = (work["kind"] == Kind.COMPUTE) | where_text(work["name"], lambda name: not name.startswith("hcom"))
    listed = int((work["end"] - work["start"])[is_timed & is_compute].sum())
    total = int((work["end"] - work["start"])[is_timed].sum())
    # Communication is taken to have been cut in the same proportion.
    return min((stated - listed) * total // max(listed, 1), 2**48) if listed < _MOSTLY * stated else 0


def with_plain_collective_names(work: pd.DataFrame) -> pd.DataFrame:
    collective = np.where(work["kind"] == Kind.COMM, codes_of(work["name"]), -1)
    stems, groups = collective_names(names(texts_of(work["name"]), collective))
    return work.assign(name=filled(stems, work["name"]), group=groups)


def read_kernel_table(path: Path, needs: Need) -> tuple[pd.DataFrame, list[Notice], tuple[int, int] | None]:
    """The model's work, with collectives still under the names of their calls; and the cube's cores and clock."""
    cells, separator = _read_cells(path, needs)
    start = _times(path, cells["start"], "Start Time(us)", separator)
    duration = _times(path, cells["duration"], "Duration(us)", separator)
    notices = [notice("rounded_starts")] if _are_rounded(path, cells["start"], start, duration) else []
    texts = {name: _names(cells[name]) for name in cells.columns.difference(_NUMBERS)}
    is_collective = where_text(texts["name"], lambda name: name.lower().startswith("hcom_"))
    is_collective |= where_text(texts["core"], lambda core: core.upper() in COLLECTIVE_CORES)
    is_collective &= ~where_text(texts["name"], lambda name: name.endswith(("AivKernel", "AicpuKernel")))
    work = table(
        WORK_COLUMNS,
        start=start,
        end=np.where(duration == NO_TIME, NO_TIME, start + duration),
        kind=np.where(is_collective, Kind.COMM, Kind.COMPUTE),
        step=_whole_numbers(cells["step"], -1),
        device=_whole_numbers(cells["device"], 0),
        stream=_whole_numbers(cells["stream"], -1),
        pipe=_busiest_pipes(cells) if Need.PIPES in needs else None,
        **texts,
    )
    return work, notices, _cube(cells, duration) if Need.WORK in needs else None


def _counters(cells: pd.DataFrame, columns: Iterable[str]) -> pd.DataFrame:
    numbers = {name: pd.to_numeric(cells[name].str.replace(",", "."), errors="coerce") for name in columns}
    return pd.DataFrame(numbers).astype(float).fillna(0)


def _busiest_pipes(cells: pd.DataFrame) -> Names:
    ratios = _counters(cells, PIPES).to_numpy()
    return names(list(PIPES.values()), np.where(ratios.max(axis=1, initial=0) > 0, ratios.argmax(axis=1), -1))


def _cube(cells: pd.DataFrame, duration: Ints) -> tuple[int, int] | None:
    """The cycles are summed over the blocks, and the occupancy is the cube's time on them over all cores' time."""
    rows = _counters(cells.head(_MOST_MEASURED), _CLOCK).assign(us=duration[:_MOST_MEASURED] / 1000)
    rows = rows[(rows > 0).all(axis=1)]
    core_us = rows["cube_us"] * rows["blocks"]
    cores, mhz = (100 * core_us / rows["us"] / rows["occupancy"]).median(), (rows["cycles"] / core_us).median()
    return (round(cores), 10 * round(mhz / 10)) if 1 <= cores < 1000 and 1 <= mhz < 10_000 else None


def _read_cells(path: Path, needs: Need) -> tuple[pd.DataFrame, str]:
    data = read_bytes(path)
    header = find_header(decode(data[:_HEADER_WITHIN_BYTES]))
    if missing := [title for name, title in _REQUIRED.items() if header is None or name not in header.columns]:
        remedy = "Pass kernel_details.csv or op_summary*.csv with its header row, saved as UTF-8."
        raise InputError(path, f"it has no column {', '.join(missing)}", remedy)
    assert header is not None
    wanted = [name for name in _HEADINGS if _ON_REQUEST.get(name, Need.NOTHING) in needs]
    present = {header.columns[name]: name for name in wanted if name in header.columns}
    text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors="replace")
    try:
        last_line = decode(data[-_HEADER_WITHIN_BYTES:]).rpartition("\n")[2].rpartition("\r")[2]
        if (
            header.separator in last_line
            and len(next(csv.reader([last_line], delimiter=header.separator))) < header.width
        ):
            raise InputError(path, "it is cut short in its last row", COPY_AGAIN)
        for _ in range(header.line):
            text.readline()
        cells = pd.read_csv(
            text, sep=header.separator, usecols=list(present), dtype=str, na_filter=False, index_col=False
        )
    except (ValueError, csv.Error) as error:
        raise InputError(path, f"it is not a readable table ({str(error).strip()})", COPY_AGAIN) from error
    cells.columns = pd.Index([present[position] for position in sorted(present)])
    cells = cells.reindex(columns=wanted, fill_value="").fillna("").apply(lambda column: column.astype(str).str.strip())
    return cells[(cells["name"] != "") | (cells["start"] != "") | (cells["duration"] != "")], header.separator


def _names(cells: "pd.Series[str]") -> Names:
    codes, distinct = pd.factorize(cells)
    return names([None if text.upper() in ("", "N/A") else text.strip('"') for text in distinct], codes)


def _whole_numbers(cells: "pd.Series[str]", missing: int) -> Ints:
    codes, distinct = pd.factorize(cells)
    found = [re.fullmatch(r"(\d{1,9})([.,]0*)?", text) for text in distinct]
    return np.array([int(number[1]) if number else missing for number in found], np.int32)[codes]


def _times(path: Path, cells: "pd.Series[str]", title: str, separator: str) -> Ints:
    texts = pa.array(cells.to_numpy(object), pa.string())

    def any_like(pattern: str) -> bool:
        return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())

    if any_like(r"[^0-9.eE+-]"):
        texts = pc.replace_substring_regex(texts, "^=|[\"' \u00a0\u202f\u2019]", "")
    if any_like(","):
        # A comma is a decimal mark where it cannot be one that groups thousands.
        if any_like(r"\.\d+,|,(\d{0,2}|\d{4,})([eE].*)?$|(^-?0|\d{4}),") or (separator == ";" and not any_like(r"\.")):
            texts = pc.replace_substring(pc.replace_substring(texts, ".", ""), ",", ".")
        elif any_like(r"\.|,\d+,"):
            texts = pc.replace_substring(texts, ",", "")
        else:
            example = next(text for text in cells if "," in text)
            raise InputError(path, f"in {title} {example!r}, the comma may mark decimals or thousands", _USE_ORIGINAL)
    times = parse_microseconds(texts)
    if len(times) and (times == NO_TIME).all():
        raise InputError(path, f"{title} holds no times, but text such as {cells.iloc[0][:40]!r}", _USE_ORIGINAL)
    return times


def _are_rounded(path: Path, cells: "pd.Series[str]", start: Ints, duration: Ints) -> bool:
    """A spreadsheet keeps 15 digits of a number, or as few as it shows. These times have 19."""
    known = start[start != NO_TIME]
    if not len(known) or known.max() < 10**17:
        return False
    rounded = cells[cells.str.fullmatch(r"\d([.,]\d{0,13})?[eE]\+?\d+")]
    if len(rounded) * 2 > len(cells):
        cause = f"its start times were rounded to scientific notation, such as {rounded.iloc[0]}, by a spreadsheet"
        raise InputError(path, cause, _USE_ORIGINAL)
    coarse = len(known) > 3 and not (known % 1000).any() and (duration[duration != NO_TIME] % 1000).any()
    return bool(coarse or cells.str.contains("e", case=False, regex=False).any())


KERNEL_TABLE = Format(
    TABLE_FORMAT,
    ASCEND,
    _is_kernel_table,
    _read,
    usual_names=r"(kernel_details|op_summary.*)\.csv",
    remedies=REMEDIES
    | {
        "modules": f"{_WHOLE_FOLDER} Capture it with with_modules=True.",
        "ops": _WHOLE_FOLDER,
        "launches": _WHOLE_FOLDER,
    },
    companions=[_STEP_SUMMARY],
    preference=1,
    has_copies=False,
)
