"""The formats that we read: telling a file's format, and reading it with the right reader."""

import re
from dataclasses import replace
from pathlib import Path

from msprof_cli.errors import EmptyCaptureError, InputError
from msprof_cli.readers import chrome_formats, snapshot, summaries
from msprof_cli.readers.ascend import calls, database, folders, kernel_table
from msprof_cli.readers.flight import dump as flight_recorder
from msprof_cli.readers.formats import Format, Probe, ReadOptions, Source
from msprof_cli.readers.msprobe import dump as msprobe
from msprof_cli.readers.nsys import export as nsys
from msprof_cli.trace.cleaning import clean
from msprof_cli.trace.model import Trace

# Tried in this order. Those that go by the path alone come first, so that their files need not be opened.
FORMATS = (
    folders.RAW_DATA,
    msprobe.DUMP,
    calls.COMMUNICATION_JSON,
    nsys.REPORT,
    snapshot.SNAPSHOT,
    flight_recorder.DUMP,
    nsys.EXPORT,
    database.PYTORCH_DATABASE,
    database.MSPROF_DATABASE,
    chrome_formats.KINETO_TRACE,
    chrome_formats.ASCEND_TRACE,
    summaries.OP_STATISTIC,
    summaries.KERNEL_SUMMARY,
    kernel_table.KERNEL_TABLE,
)
WHAT_WE_READ = (
    "Pass an Nsight Systems .sqlite export, a PyTorch trace (.json or .json.gz), or an Ascend profile: its folder, "
    "database, trace_view.json or kernel_details.csv; or a summary: op_statistic.csv, or cuda_gpu_kern_sum as CSV. "
    "`match` also reads msprobe and Flight Recorder dumps. A .zip or .tar "
    "of any of these is read if you pass it by name. Text must be UTF-8."
)
# By a file's name, or the text at its start.
_NOT_READ = {
    "JAX's or TensorFlow's profiler (xplane)": r"\.xplane\.pb\n|/device:(TPU|GPU):\d",
    "rocprof": r"rocprofiler|\.pftrace\n|\.rocpd\n|Dispatch_Id|BeginNs.{1,3}EndNs",
}


def format_named(name: str) -> Format | None:
    """A stored baseline may name one that we lack."""
    return next((known for known in FORMATS if known.name == name), None)


def recognise(probe: Probe) -> Source | None:
    with probe.opened:
        form = next((known for known in FORMATS if known.recognises(probe)), None)
        if form is None:
            return None
        rank = form.stated_rank(probe) if form.stated_rank else None
    beside = (probe.path.parent / name for name in form.companions)
    return Source(probe.path, form, rank, companions=tuple(filter(Path.is_file, beside)))


def identify(path: Path) -> Source:
    """For a file that is meant to be a profile."""
    probe = Probe(path, asked_for=True)
    if source := recognise(probe):
        return source
    if chrome_formats.is_own_output(probe):
        raise InputError(path, "it is a timeline or a report that msprof-cli wrote", "Pass the capture itself.")
    for producer, signs in _NOT_READ.items():
        if re.search(signs, f"{path.name}\n{probe.text}"):
            remedy = "Capture with torch.profiler instead, and pass its trace."
            raise InputError(path, f"it seems to come from {producer}, whose files we do not read", remedy)
    cause = "it is not a profile in a format that we read" if probe.head.strip() else "the file is empty"
    raise InputError(path, cause, WHAT_WE_READ)


def read_source(source: Source, options: ReadOptions) -> list[Trace]:
    """A trace for each process in the source that has device work or, where those are asked for, calls."""
    if source.format.has_work and not source.is_recognised:
        identify(source.path)  # Its error says more than a reader's would.
    traces = [clean(trace) for trace in source.format.read(source, options)]
    traces = [trace for trace in traces if len(trace.work) or trace.dump]
    if not traces and source.format.has_work and options.processes is None:
        remedy = source.format.remedies.get("work", "Capture again, while the model runs.")
        raise EmptyCaptureError(source.path, "the capture has no device work", remedy)
    return [replace(trace, rank=source.rank) if trace.rank is None else trace for trace in traces]
