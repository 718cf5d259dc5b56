"""Telling a file's format from its content, and reading it with the right reader."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from msprof_cli.errors import InputError
from msprof_cli.readers.ascend_csv import find_header, is_kernel_table, read_ascend_csv
from msprof_cli.readers.ascend_db import read_ascend_db, stated_rank
from msprof_cli.readers.ascend_text import ascend_text_trace, is_ascend
from msprof_cli.readers.chrome import ChromeTrace
from msprof_cli.readers.events import read_events
from msprof_cli.readers.files import decode, read_head
from msprof_cli.readers.kineto import kineto_trace
from msprof_cli.readers.nsys import read_nsys, read_nsys_report
from msprof_cli.readers.options import ReadOptions
from msprof_cli.readers.sqlite import SQLITE_MAGIC, open_database
from msprof_cli.trace.cleaning import cleaned
from msprof_cli.trace.model import Trace

WHAT_WE_READ = (
    "Pass an Nsight Systems .sqlite export, a PyTorch trace (.json or .json.gz), or an Ascend profile: its folder, "
    "database, trace_view.json or kernel_details.csv. Text must be UTF-8."
)


class Format(Enum):
    """The Ascend formats stand in order of preference."""

    ASCEND_DB = "Ascend database"
    ASCEND_TRACE = "Ascend trace"
    MSPROF_DB = "msprof database"
    ASCEND_CSV = "Ascend kernel table"
    ASCEND_RAW = "raw Ascend data"
    NSYS = "Nsight Systems export"
    NSYS_REPORT = "Nsight Systems report"
    KINETO = "PyTorch trace"

    @property
    def family(self) -> str:
        return "PyTorch" if self == Format.KINETO else "Nsight Systems" if "NSYS" in self.name else "Ascend"


@dataclass(frozen=True)
class Source:
    """One file to read, with its rank if that is known beforehand."""

    path: Path
    format: Format
    rank: int | None = None
    companions: tuple[Path, ...] = ()
    """Kernel tables that go with it."""

    def absolute(self) -> "Source":
        """For a worker, which may have another working folder."""
        return replace(self, path=self.path.absolute(), companions=tuple(path.absolute() for path in self.companions))


def identify(path: Path, *, asked_for: bool = False) -> Source | None:
    """None for a file that is not a profile. One that the user `asked_for` gets the benefit of the doubt."""
    if path.suffix.lower() in (".nsys-rep", ".qdrep"):
        return Source(path, Format.NSYS_REPORT)
    head = read_head(path)
    if head.startswith(SQLITE_MAGIC):
        return _identify_database(path)
    text = decode(head).lstrip()
    if text.startswith("{") and (asked_for or re.search(r'"(traceEvents|schemaVersion|deviceProperties)"\s*:', text)):
        rank = re.search(r'"distributedInfo"\s*:\s*\{[^{}]*?"rank"\s*:\s*(\d{1,9})\b', text)
        return Source(path, Format.KINETO, int(rank[1]) if rank else None)
    if re.match(r"\[\s*[{\]]", text) and (asked_for or re.search(r'"ph"\s*:', text)):
        return Source(path, Format.ASCEND_TRACE)
    if is_kernel_table(text) or (asked_for and find_header(text)):
        return Source(path, Format.ASCEND_CSV)
    return None


def _identify_database(path: Path) -> Source | None:
    with open_database(path) as database:
        if "StringIds" in database.tables:
            return Source(path, Format.NSYS)
        if "STRING_IDS" in database.tables:
            kind = Format.ASCEND_DB if "PYTORCH_API" in database.tables else Format.MSPROF_DB
            return Source(path, kind, stated_rank(database))
    return None


def not_a_profile(path: Path) -> InputError:
    cause = "it is not a profile in a format that we read" if read_head(path).strip() else "the file is empty"
    return InputError(path, cause, WHAT_WE_READ)


def read_source(source: Source, options: ReadOptions) -> Iterator[Trace]:
    """A trace for each process in the file that has device work."""
    found = False
    for trace in map(cleaned, _read(source, options)):
        if len(trace.work):
            found = True
            trace.rank = trace.rank if trace.rank is not None else source.rank
            yield trace
    if not found and options.processes is None:
        remedy = {
            "Ascend": "Capture with activities=[ProfilerActivity.CPU, ProfilerActivity.NPU], while the model runs.",
            "PyTorch": "Capture with activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], while the model runs.",
            "Nsight Systems": "Capture with nsys profile --trace=cuda,nvtx, while the model runs.",
        }
        raise InputError(source.path, "the capture has no device work", remedy[source.format.family])


def _read(source: Source, options: ReadOptions) -> Iterator[Trace]:
    path = source.path
    if source.format == Format.ASCEND_RAW:
        raise _unparsed(path)
    if identify(path, asked_for=True) is None:
        raise not_a_profile(path)
    match source.format:
        case Format.NSYS:
            return read_nsys(path, options)
        case Format.NSYS_REPORT:
            return read_nsys_report(path, options)
        case Format.ASCEND_DB | Format.MSPROF_DB:
            return read_ascend_db(path, options)
        case Format.ASCEND_CSV:
            return read_ascend_csv(path, options, source.companions)
    return iter([_read_chrome(source, options)])


def _read_chrome(source: Source, options: ReadOptions) -> Trace:
    file = ChromeTrace(source.path)
    events = read_events(file)
    if is_ascend(events) or source.companions:
        trace = ascend_text_trace(source.path, events, next(iter(source.companions), None), options)
    else:
        trace = kineto_trace(file, events)
    if file.unreadable_events:
        trace.warnings.append(f"Events left out because a field has the wrong type: {file.unreadable_events:,}.")
    return trace


def _unparsed(folder: Path) -> InputError:
    if folder.name.startswith("PROF_"):
        remedy = f"Run: msprof --export=on --output={shlex.quote(str(folder))}"
    else:
        remedy = (
            "On a machine with torch_npu, run this in Python:\n"
            f"from torch_npu.profiler.profiler import analyse; analyse({str(folder)!r}, export_type='db')"
        )
    return InputError(folder, "it holds raw profiler data that has not been parsed", remedy)
