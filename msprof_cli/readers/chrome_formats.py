"""The two formats that are Chrome traces. They share a reader, since only their events tell them apart for sure."""

import re
from dataclasses import replace

from msprof_cli.notices import counted_notices
from msprof_cli.readers.ascend_folders import ASCEND, REMEDIES, TRACE_FORMAT
from msprof_cli.readers.ascend_text import ascend_text_trace, is_ascend
from msprof_cli.readers.chrome import ChromeTrace
from msprof_cli.readers.events import read_events
from msprof_cli.readers.formats import HELPER, Family, Format, Probe, ReadOptions, Source
from msprof_cli.readers.kineto import FORMAT, kineto_trace
from msprof_cli.trace.model import Trace

KINETO = Family(FORMAT, "Kineto traces")
_KINETO_KEY = re.compile(r'"(traceEvents|schemaVersion|deviceProperties|distributedInfo)"\s*:')
_KINETO_REMEDIES = {
    "work": "Capture with activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], while the model runs.",
    "modules": f"Pass with_stack=True to torch.profiler.profile, or run the model in {HELPER}.",
    "ops": "Include ProfilerActivity.CPU in activities.",
    "launches": "Include ProfilerActivity.CPU in activities, and synchronise the device before recording starts.",
    "steps": "Give the profiler a schedule and call prof.step() after each step, or use --step-pattern.",
    "graph": "Capture once in eager mode (vLLM: --enforce-eager).",
}


def _is_object(probe: Probe) -> bool:
    return probe.text.startswith("{") and bool(probe.asked_for or _KINETO_KEY.search(probe.text))


def _is_array(probe: Probe) -> bool:
    return bool(re.match(r"\[\s*[{\]]", probe.text) and (probe.asked_for or re.search(r'"ph"\s*:', probe.text)))


def _stated_rank(probe: Probe) -> int | None:
    found = re.search(r'"distributedInfo"\s*:\s*\{[^{}]*?"rank"\s*:\s*(\d{1,9})\b', probe.text)
    return int(found[1]) if found else None


def _read(source: Source, options: ReadOptions) -> list[Trace]:
    file = ChromeTrace(source.path)
    events = read_events(file, options.needs)
    if is_ascend(events) or source.companions:
        trace = ascend_text_trace(source.path, events, next(iter(source.companions), None), options.needs)
    else:
        trace = kineto_trace(file, events, options.needs)
    return [replace(trace, notices=trace.notices + counted_notices(unreadable_events=file.unreadable_events))]


KINETO_TRACE = Format(
    FORMAT,
    KINETO,
    _is_object,
    _read,
    usual_names=r".*\.pt\.trace\.json|.*(?<!^trace_view)\.json\.gz|.*rank[_-]?\d+\.json",
    stated_rank=_stated_rank,
    remedies=_KINETO_REMEDIES,
)
ASCEND_TRACE = Format(
    TRACE_FORMAT,
    ASCEND,
    _is_array,
    _read,
    usual_names=r"trace_view\.json(\.gz)?",
    companions=["kernel_details.csv"],
    remedies=REMEDIES,
    preference=3,
)
