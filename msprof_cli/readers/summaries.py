"""Tables with a row for each kernel's name: Ascend's op_statistic.csv, and cuda_gpu_kern_sum from `nsys stats`.

They have no order, steps or shapes. Their calls are laid end to end, so that sums come out as for any capture.
"""

import re

import numpy as np

from msprof_cli.arrays import Floats, Ints, Mask, places_in_groups
from msprof_cli.errors import InputError
from msprof_cli.limits import limit
from msprof_cli.readers.ascend.work import COLLECTIVE_CORES
from msprof_cli.readers.formats import Family, Format, Probe, ReadOptions, Source
from msprof_cli.readers.tables import QUOTED_LETTERS, USE_ORIGINAL, Cells, TableLayout
from msprof_cli.trace.cleaning import LONGEST_NS
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.model import SUMMARY_FORMATS, Kind, Trace, Work

_ASCEND_FORMAT, _NSYS_FORMAT = SUMMARY_FORMATS
_NS_PER_UNIT = {"ns": 1, "us": 1000, "ms": 1_000_000, "s": 1_000_000_000}
_SPELLINGS = {"ns": ("ns", "nsec"), "us": ("us", "usec"), "ms": ("ms", "msec"), "s": ("sec",)}
# The mean is read only because its decimals show what the marks in the other columns are.
_FIGURES = {"total": ["totaltime"], "min": ["min", "mintime"], "max": ["max", "maxtime"], "mean": ["avg", "avgtime"]}
_TIMES = {
    f"{figure} {unit}": tuple(heading + spelling for heading in headings for spelling in spellings)
    for figure, headings in _FIGURES.items()
    for unit, spellings in _SPELLINGS.items()
}
_ASCEND = TableLayout(
    {"name": ("optype",), "core": ("coretype",), "calls": ("count",), "device": ("deviceid",), **_TIMES},
    {"name": "OP Type", "calls": "Count"},
    "op_statistic.csv",
)
_NSYS = TableLayout(
    {"name": ("name", "kernelname"), "calls": ("instances",), **_TIMES},
    {"name": "Name", "calls": "Instances"},
    "the CSV of nsys stats --report cuda_gpu_kern_sum",
)
# A row of sums that someone added below the table.
_SUM_ROW = re.compile(r"(grand )?total|sum|合计|总计", re.IGNORECASE)


def _fits(layout: TableLayout, probe: Probe) -> bool:
    header = layout.find_header(probe.text)
    columns = header.columns.keys() if header else set()
    return layout.required.keys() <= columns and any(name.startswith("total") for name in columns)


def _is_op_statistic(probe: Probe) -> bool:
    """communication_statistic.csv has the same headings, but for the core."""
    header = _ASCEND.find_header(probe.text)
    return _fits(_ASCEND, probe) and (probe.asked_for or (header is not None and "core" in header.columns))


def _is_kernel_summary(probe: Probe) -> bool:
    return _fits(_NSYS, probe)


def _read(source: Source, _options: ReadOptions) -> list[Trace]:
    is_ascend = source.format.name == _ASCEND_FORMAT
    cells = (_ASCEND if is_ascend else _NSYS).read(source.path).with_marks_read_together(["calls", *_TIMES])
    names, calls, total_ns = cells.names("name"), cells.numbers("calls"), _times_ns(cells, "total")
    is_kernel = ~names.is_null() & ~names.where(_SUM_ROW.fullmatch)
    is_sound = (calls >= 0) & (calls == np.floor(calls)) & (total_ns >= 0) & (total_ns / LONGEST_NS <= calls)
    _refuse_rows(cells, is_kernel & ~is_sound)
    if calls[is_kernel].sum() > limit("rows"):
        raise InputError(source.path, "it counts more calls than the limit on rows", "Raise it with --limit rows=N.")
    row = np.repeat(np.arange(len(calls)), np.where(is_kernel, calls, 0).astype(np.int64))
    duration = _durations(row, calls, total_ns, _times_ns(cells, "min"), _times_ns(cells, "max"))
    end = np.cumsum(duration)
    is_call = names.where(lambda name: name.lower().startswith(("hcom_", "nccl")) and bool(look_up(name).collective))
    columns = {"name": names[row]}
    if is_ascend:
        cores = cells.names("core")
        is_call |= cores.where(lambda core: core.upper() in COLLECTIVE_CORES)
        columns |= {"op_type": names[row], "core": cores[row]}
    kind = np.where(is_call, Kind.COMM, Kind.COMPUTE)[row]
    device = cells.whole_numbers("device", 0)[row] if is_ascend else 0
    work = Work(start=end - duration, end=end, kind=kind, device=device, **columns)
    return [Trace(source.path, source.format.name, None, work)]


def _times_ns(cells: Cells, figure: str) -> Floats:
    """In whichever unit its heading states. NaN where there is none."""
    by_unit = [cells.numbers(f"{figure} {unit}") * ns for unit, ns in _NS_PER_UNIT.items()]
    return np.asarray(np.fmax.reduce(by_unit).round())


def _refuse_rows(cells: Cells, is_bad: Mask) -> None:
    if is_bad.any():
        row = int(is_bad.argmax())
        name = cells.texts("name")[row][:QUOTED_LETTERS]
        cause = f"line {cells.lines[row]} ({name}) has no whole count of calls, or no total time"
        raise InputError(cells.path, cause, USE_ORIGINAL)


def _durations(row: Ints, calls: Floats, total_ns: Floats, least_ns: Floats, most_ns: Floats) -> Ints:
    """Each row's shortest call, its longest, and others that are alike. They add up to its total exactly."""
    count, total = calls[row].astype(np.int64), total_ns[row].astype(np.int64)
    rest_ns = total_ns - least_ns - most_ns
    has_ends = ((calls > 2) & (rest_ns >= (calls - 2) * least_ns) & (least_ns >= 0) & (least_ns <= most_ns))[row]
    least, most = (np.where(has_ends, ns[row], 0).astype(np.int64) for ns in (least_ns, most_ns))
    place = places_in_groups(row) - 2 * has_ends
    share, spare = np.divmod(total - least - most, count - 2 * has_ends)
    return np.select([place == -2, place == -1], [least, most], share + (place < spare))


_WHOLE = "Pass the capture that it was made from."
SUMMARIES = Family("summaries", "summaries of kernels")
OP_STATISTIC = Format(_ASCEND_FORMAT, SUMMARIES, _is_op_statistic, _read, remedies={"work": _WHOLE}, has_copies=False)
KERNEL_SUMMARY = Format(_NSYS_FORMAT, SUMMARIES, _is_kernel_summary, _read, remedies={"work": _WHOLE}, has_copies=False)
