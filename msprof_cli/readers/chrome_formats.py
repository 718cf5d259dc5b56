"""The two formats that are Chrome traces. They share a reader, since only their events tell them apart for sure."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

from msprof_cli.notices import counted_notices
from msprof_cli.readers.ascend.calls import MATRIX_FILE
from msprof_cli.readers.ascend.folders import ASCEND, KERNEL_FILE, METADATA_PATHS, REMEDIES, TRACE_FORMAT
from msprof_cli.readers.ascend.memory import MEMORY_FILES
from msprof_cli.readers.ascend.trace_view import ascend_text_trace, is_ascend
from msprof_cli.readers.ascend.waits import SUMMARY_FILE
from msprof_cli.readers.chrome import ChromeTrace
from msprof_cli.readers.events import read_events
from msprof_cli.readers.formats import HELPER, Family, Format, Listing, Probe, ReadOptions, Run, Source
from msprof_cli.readers.kineto.graph_captures import DETAILS_FILE, Recording, with_graph_captures
from msprof_cli.readers.kineto.trace import FORMAT, kineto_recording
from msprof_cli.trace.model import Need, Trace

# Where vLLM and SGLang write the traces of their graphs' capture.
_CAPTURE_FOLDERS = ("capture_traces", "graph_capture_profile")
# With --profile-by-stage, SGLang writes a file for each stage of each rank.
_STAGE = re.compile(r"-(EXTEND|PREFILL|DECODE)(?=\.trace\.json)")
_KINETO_KEY = re.compile(r'"(traceEvents|schemaVersion|deviceProperties|distributedInfo)"\s*:')
_OWN_REPORT = re.compile(r'\{\s*"schema"\s*:\s*\d+\s*,\s*"recipe"\s*:')
# Every release of `timeline` begins by naming a process and a track in this way.
_OWN_TIMELINE_TRACKS = (
    re.compile(r'"(Baseline|Candidate|Profile) rank \d+ \('),
    re.compile(r'"Modules \((marks|inferred)\)"'),
)
_KINETO_REMEDIES = {
    "work": "Capture with activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], while the model runs.",
    "modules": f"Pass with_stack=True to torch.profiler.profile, or run the model in {HELPER}.",
    "ops": "Include ProfilerActivity.CPU in activities.",
    "launches": "Include ProfilerActivity.CPU in activities, and synchronise the device before recording starts.",
    "steps": "Give the profiler a schedule and call prof.step() after each step, or use --step-pattern.",
    "memory": "Pass profile_memory=True to torch.profiler.profile.",
    "graph": "For their ops and shapes, record the graphs' capture too, and pass the folder (vLLM: "
    "--profiler-config.capture_torch_profiler; SGLang: --enable-profile-cuda-graph, "
    "with SGLANG_ENABLE_CUDA_GRAPH_CAPTURE_TRACE=1).",
}


def is_own_output(probe: Probe) -> bool:
    """Whether it is a timeline or a JSON report of ours. Users write those beside their captures."""
    if not probe.text.startswith("{"):
        return False
    return bool(_OWN_REPORT.match(probe.text)) or all(track.search(probe.text) for track in _OWN_TIMELINE_TRACKS)


def _is_object(probe: Probe) -> bool:
    if is_own_output(probe):
        return False
    return probe.text.startswith("{") and bool(probe.asked_for or _KINETO_KEY.search(probe.text))


def _is_array(probe: Probe) -> bool:
    return bool(re.match(r"\[\s*[{\]]", probe.text) and (probe.asked_for or re.search(r'"ph"\s*:', probe.text)))


def _stated_rank(probe: Probe) -> int | None:
    match = re.search(r'"distributedInfo"\s*:\s*\{[^{}]*?"rank"\s*:\s*(\d{1,9})\b', probe.text)
    return int(match[1]) if match else None


def _read(source: Source, options: ReadOptions) -> list[Trace]:
    files = [ChromeTrace(path) for path in (source.path, *source.parts)]
    events = read_events(files, options.needs)
    if is_ascend(events) or source.companion(KERNEL_FILE):
        trace = ascend_text_trace(source, events, options.needs)
    else:
        read_capture = partial(_read_capture, needs=options.needs & Need.WORK)
        trace = with_graph_captures(kineto_recording(files[0], events, options.needs), source.companions, read_capture)
    unreadable = sum(file.unreadable_events for file in files)
    return [replace(trace, notices=trace.notices + counted_notices(unreadable_events=unreadable))]


def _read_capture(path: Path, needs: Need) -> Recording:
    file = ChromeTrace(path)
    return kineto_recording(file, read_events([file], needs), needs)


def _as_servers_write_them(sources: list[Source], listing: Listing) -> Run:
    """vLLM's API server has a trace of its own, with no device work. One rank's graph captures serve all ranks."""
    captures = [source.path for source in sources if source.path.parent.name in _CAPTURE_FOLDERS]
    workers = [source for source in sources if source.path not in captures and ".async_llm." not in source.path.name]
    if not workers:
        return Run(sources)
    files = [*captures, *(path for path in listing.files if path.name == DETAILS_FILE)]
    stages: dict[Path, list[Source]] = defaultdict(list)
    for source in workers:
        stages[source.path.with_name(_STAGE.sub("", source.path.name))].append(source)
    joined = [replace(first, parts=tuple(other.path for other in others)) for first, *others in stages.values()]
    return Run([replace(source, companions=_captures_for(source, files)) for source in joined])


def _captures_for(source: Source, files: list[Path]) -> tuple[Path, ...]:
    beside = [path for path in files if path.parent.parent in source.path.parents]
    of_rank = [path for path in beside if re.search(rf"(rank|TP)[_-]?{source.rank}(?!\d)", path.name)]
    details = [path for path in beside if path.name == DETAILS_FILE]
    return tuple(of_rank + details if of_rank else beside)


KINETO = Family(FORMAT, "Kineto traces", _as_servers_write_them, has_common_clock=True)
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
    companions=[KERNEL_FILE, SUMMARY_FILE, MATRIX_FILE, *MEMORY_FILES, *METADATA_PATHS],
    remedies=REMEDIES,
    preference=3,
)
