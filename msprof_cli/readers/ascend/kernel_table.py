"""Ascend kernel tables (kernel_details.csv, op_summary*.csv), as exported or as a spreadsheet saves them again."""

import csv
import io
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from msprof_cli.arrays import Floats, Ints
from msprof_cli.columns import Names
from msprof_cli.errors import InputError
from msprof_cli.notices import notice
from msprof_cli.readers.ascend.calls import STEP_SUMMARY
from msprof_cli.readers.ascend.folders import ASCEND, METADATA_PATHS, REMEDIES, TABLE_FORMAT, job_metadata, stage_in
from msprof_cli.readers.ascend.memory import MEMORY_FILES, text_memory
from msprof_cli.readers.ascend.waits import SUMMARY_FILE, with_summary_waits
from msprof_cli.readers.ascend.work import COLLECTIVE_CORES, FASTEST_MHZ, PIPES, collective_names, finish_work
from msprof_cli.readers.files import read_text
from msprof_cli.readers.formats import Format, Probe, ReadOptions, Source
from msprof_cli.readers.tables import EPOCH_FROM_NS, Cells, TableLayout
from msprof_cli.readers.values import as_floats
from msprof_cli.trace.cleaning import LONGEST_NS
from msprof_cli.trace.kernels.lookup import Trait, look_up
from msprof_cli.trace.model import NO_TIME, Kind, Need, Trace, Work

_WHOLE_FOLDER = "Pass the whole *_ascend_pt folder from torch_npu.profiler, not its kernel table alone."
_TABLE_REMEDIES = dict.fromkeys(("ops", "launches"), _WHOLE_FOLDER)
_TABLE_REMEDIES["modules"] = f"{_WHOLE_FOLDER} Capture it with with_modules=True."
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
    "occupancy": ("cubeutilization",),
}
_HEADINGS |= _CLOCK | {counter: (counter.replace("_", ""),) for counter in PIPES}
_SHAPES = ("input_shapes", "output_shapes", "output_dtypes")
_TEXTS = ("name", "op_type", "core", "input_dtypes", *_SHAPES)
_ON_REQUEST = dict.fromkeys([*_SHAPES, *_CLOCK], Need.WORK) | dict.fromkeys(PIPES, Need.COUNTERS)
_REQUIRED = {"name": "Name", "start": "Start Time(us)", "duration": "Duration(us)"}
_LEAST_LISTED_SHARE = 0.98  # A whole table differs a little from the summary too, so a smaller gap means nothing.
_KERNELS_FOR_CUBE = 5000  # The median of so many is steady.
_MOST_CORES = 1000  # No chip has so many, so the counters are damaged.
_MHZ_STEP = 10  # Clocks are multiples of this.
_LEAST_WHOLE_STARTS = 4  # Fewer starts could all be whole microseconds by chance.
_LAYOUT = TableLayout(_HEADINGS, _REQUIRED, "kernel_details.csv or op_summary*.csv")


def _is_kernel_table(probe: Probe) -> bool:
    """The profiler's other tables (operators, tasks, memory) share some headings, but not these."""
    header = _LAYOUT.find_header(probe.text)
    return header is not None and (probe.asked_for or {*_REQUIRED, "core"} <= header.columns.keys())


def _read(source: Source, options: ReadOptions) -> list[Trace]:
    slices = [read_kernel_table(path, options.needs) for path in (source.path, *source.parts)]
    work = finish_work(with_plain_collective_names(Work.concat([part.work for part in slices])), options.needs)
    notices = max((part.notices for part in slices), key=len)
    unlisted_ns = _unlisted_ns(work, source.companion(STEP_SUMMARY))
    if unlisted_ns:
        notices.append(notice("table_shorter_than_summary", ns=unlisted_ns))
    work = with_summary_waits(work, source.companion(SUMMARY_FILE))
    memory = text_memory(source) if Need.MEMORY in options.needs else None
    stage = stage_in(job_metadata(source))
    return [replace(slices[0], work=work, memory=memory, notices=notices, unlisted_ns=unlisted_ns, stage=stage)]


def _unlisted_ns(work: Work, summary: Path | None) -> int:
    """The device time that the table lacks by the profiler's summary, in the steps that the table has."""
    if summary is None:
        return 0
    try:
        rows = list(csv.DictReader(io.StringIO(read_text(summary, "settings-bytes"), newline=None)))
        step, computing_us = _summary_column(rows, "Step"), _summary_column(rows, "Computing")
        stated = int(np.nansum(computing_us[np.isin(step, work.step) | np.isnan(step)]) * 1000)
    except (InputError, csv.Error, ValueError, KeyError, OverflowError):  # It is only a cross-check.
        return 0
    is_timed = (work.start > NO_TIME) & (work.end > NO_TIME)
    is_compute = (work.kind == Kind.COMPUTE) | work.name.where(lambda name: not name.startswith("hcom"))
    duration = work.end - work.start
    listed, total = int(duration[is_timed & is_compute].sum()), int(duration[is_timed].sum())
    if listed >= _LEAST_LISTED_SHARE * stated:
        return 0
    # Communication is taken to have been cut in the same proportion.
    return min((stated - listed) * total // max(listed, 1), LONGEST_NS)


def _summary_column(rows: list[dict[str, str]], heading: str) -> Floats:
    return np.array([np.nan if row[heading] in (None, "", "N/A") else float(row[heading]) for row in rows])


def with_plain_collective_names(work: Work) -> Work:
    stems, groups = collective_names(Names(np.where(work.kind == Kind.COMM, work.name.codes, -1), work.name.texts))
    return work.replace(name=stems.filled(work.name), group=groups)


def read_kernel_table(path: Path, needs: Need) -> Trace:
    """The work is not finished: collectives still have the names of their calls."""
    cells = _LAYOUT.read(path, [name for name in _HEADINGS if _ON_REQUEST.get(name, Need.NOTHING) in needs])
    start, duration = cells.times("start"), cells.times("duration")
    notices = [notice("rounded_starts")] if cells.are_rounded("start", start) or _are_coarse(start, duration) else []
    texts = {name: cells.names(name) for name in _TEXTS if name in cells.columns}
    is_collective = texts["name"].where(lambda name: name.lower().startswith("hcom_"))
    is_collective |= texts["core"].where(lambda core: core.upper() in COLLECTIVE_CORES)
    is_collective &= ~texts["name"].where(lambda name: look_up(name).has(Trait.HCCL_SUFFIX))
    work = Work(
        start=start,
        end=np.where(duration == NO_TIME, NO_TIME, start + duration),
        kind=np.where(is_collective, Kind.COMM, Kind.COMPUTE),
        step=cells.whole_numbers("step", -1),
        device=cells.whole_numbers("device", 0),
        stream=cells.whole_numbers("stream", -1),
        blocks=cells.whole_numbers("blocks", 0) if Need.COUNTERS | Need.WORK in needs else 0,
        pipe=_busiest_pipes(cells) if Need.COUNTERS in needs else None,
        **texts,
    )
    cube = _cube(cells, duration) if Need.WORK in needs else None
    return Trace(path, TABLE_FORMAT, None, work, cube=cube, notices=notices)


def _counters(cells: Cells, columns: Iterable[str]) -> Floats:
    """A row for each of the columns. A counter that is not given reads 0."""
    counters = []
    for column in columns:
        texts, codes = cells.distinct(column)
        counters.append(np.nan_to_num(as_floats([text.replace(",", ".") for text in texts]))[codes])
    return np.array(counters)


def _busiest_pipes(cells: Cells) -> Names:
    ratios = _counters(cells, PIPES)
    return Names.of(PIPES.values(), np.where(ratios.max(axis=0) > 0, ratios.argmax(axis=0), -1))


def _cube(cells: Cells, duration: Ints) -> tuple[int, int] | None:
    """The cycles are summed over the blocks, and the occupancy is the cube's time on them over all cores' time."""
    figures = np.vstack([_counters(cells, _CLOCK), duration / 1000])[:, :_KERNELS_FOR_CUBE]
    blocks, cycles, cube_us, occupancy_percent, kernel_us = figures[:, (figures > 0).all(axis=0)]
    if not len(blocks):
        return None
    with np.errstate(all="ignore"):  # Damaged counters can overflow.
        core_us = cube_us * blocks
        cores, mhz = np.median(100 * core_us / kernel_us / occupancy_percent), np.median(cycles / core_us)
    if 1 <= cores < _MOST_CORES and 1 <= mhz < FASTEST_MHZ:
        return round(cores), _MHZ_STEP * round(mhz / _MHZ_STEP)
    return None


def _are_coarse(start: Ints, duration: Ints) -> bool:
    """Whether only the starts have lost their decimals, as in a spreadsheet."""
    known = start[start >= EPOCH_FROM_NS]
    starts_are_whole = len(known) >= _LEAST_WHOLE_STARTS and not (known % 1000).any()
    return bool(starts_are_whole and (duration[duration != NO_TIME] % 1000).any())


KERNEL_TABLE = Format(
    TABLE_FORMAT,
    ASCEND,
    _is_kernel_table,
    _read,
    usual_names=r"(kernel_details|op_summary.*)\.csv",
    remedies=REMEDIES | _TABLE_REMEDIES,
    companions=[STEP_SUMMARY, SUMMARY_FILE, *MEMORY_FILES, *METADATA_PATHS],
    preference=1,
    has_copies=False,
)
