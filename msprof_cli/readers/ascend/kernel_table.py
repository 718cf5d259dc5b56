"""Ascend kernel tables (kernel_details.csv, op_summary*.csv), as exported or as a spreadsheet saves them again."""

import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.errors import InputError
from msprof_cli.notices import Notice, notice
from msprof_cli.readers.ascend.calls import STEP_SUMMARY
from msprof_cli.readers.ascend.common import COLLECTIVE_CORES, PIPES, collective_names, finished_work
from msprof_cli.readers.ascend.folders import ASCEND, REMEDIES, TABLE_FORMAT
from msprof_cli.readers.ascend.memory import MEMORY_FILES, text_memory
from msprof_cli.readers.ascend.settings import METADATA_PATHS, job_metadata, stage_in
from msprof_cli.readers.ascend.waits import SUMMARY_FILE, summary_waits
from msprof_cli.readers.files import read_text
from msprof_cli.readers.formats import Format, Probe, ReadOptions, Source
from msprof_cli.readers.legacy.arrays import Names, codes_of, filled, names, texts_of, where_text
from msprof_cli.readers.legacy.model import SHAPE_COLUMNS, WORK_COLUMNS, Ints, Trace, table
from msprof_cli.readers.legacy.stacking import concat
from msprof_cli.readers.tables import TableLayout
from msprof_cli.trace.model import NO_TIME, Kind, Need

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
_ON_REQUEST = dict.fromkeys([*SHAPE_COLUMNS, *_CLOCK], Need.WORK) | dict.fromkeys(PIPES, Need.COUNTERS)
_NUMBERS = ["start", "duration", "step", "device", "stream", *_CLOCK, *PIPES]
_REQUIRED = {"name": "Name", "start": "Start Time(us)", "duration": "Duration(us)"}
_MOSTLY = 0.98
_MOST_MEASURED = 5000
_LAYOUT = TableLayout(_HEADINGS, _REQUIRED, "kernel_details.csv or op_summary*.csv")


def _is_kernel_table(probe: Probe) -> bool:
    """The profiler's other tables (operators, tasks, memory) share some headings, but not these."""
    header = _LAYOUT.find_header(probe.text)
    return header is not None and (probe.asked_for or {*_REQUIRED, "core"} <= header.columns.keys())


def _read(source: Source, options: ReadOptions) -> list[Trace]:
    tables, notices, cubes = zip(
        *(read_kernel_table(path, options.needs) for path in (source.path, *source.parts)), strict=True
    )
    work = finished_work(with_plain_collective_names(concat(tables)), options.needs)
    unlisted_ns = _unlisted_ns(work, source.companion(STEP_SUMMARY))
    found = max(notices, key=len) + [notice("table_shorter_than_summary", ns=unlisted_ns)] * bool(unlisted_ns)
    if waits := summary_waits(work, source.companion(SUMMARY_FILE)):
        work = work.assign(waited=waits[0])
    memory = text_memory(source) if Need.MEMORY in options.needs else None
    facts: dict[str, Any] = {"unlisted_ns": unlisted_ns, "cube": cubes[0], "stage": stage_in(job_metadata(source))}
    return [Trace(source.path, TABLE_FORMAT, None, work, memory=memory, notices=found, **facts)]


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
    cells = _LAYOUT.read(path, (name for name in _HEADINGS if _ON_REQUEST.get(name, Need.NOTHING) in needs))
    start, duration = cells.times("start"), cells.times("duration")
    notices = [notice("rounded_starts")] if cells.are_rounded("start", start) or _are_coarse(start, duration) else []
    texts = {name: cells.names(name) for name in cells.rows.columns.difference(_NUMBERS)}
    is_collective = where_text(texts["name"], lambda name: name.lower().startswith("hcom_"))
    is_collective |= where_text(texts["core"], lambda core: core.upper() in COLLECTIVE_CORES)
    is_collective &= ~where_text(texts["name"], lambda name: name.endswith(("AivKernel", "AicpuKernel")))
    work = table(
        WORK_COLUMNS,
        start=start,
        end=np.where(duration == NO_TIME, NO_TIME, start + duration),
        kind=np.where(is_collective, Kind.COMM, Kind.COMPUTE),
        step=cells.whole_numbers("step", -1),
        device=cells.whole_numbers("device", 0),
        stream=cells.whole_numbers("stream", -1),
        blocks=cells.whole_numbers("blocks", 0) if Need.COUNTERS | Need.WORK in needs else 0,
        pipe=_busiest_pipes(cells.rows) if Need.COUNTERS in needs else None,
        **texts,
    )
    return work, notices, _cube(cells.rows, duration) if Need.WORK in needs else None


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


def _are_coarse(start: Ints, duration: Ints) -> bool:
    """Whether only the starts have lost their decimals, as in a spreadsheet."""
    known = start[start >= 10**17]
    return bool(len(known) > 3 and not (known % 1000).any() and (duration[duration != NO_TIME] % 1000).any())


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
    companions=[STEP_SUMMARY, SUMMARY_FILE, *MEMORY_FILES, *METADATA_PATHS],
    preference=1,
    has_copies=False,
)
