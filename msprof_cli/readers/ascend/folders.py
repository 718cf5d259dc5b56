"""The folders that Ascend's profilers make: one for each rank, with its capture and what is known of its job."""

import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from msprof_cli.errors import InputError, readable
from msprof_cli.notices import notice
from msprof_cli.readers.ascend.captures import TORCH_OUTPUT, capture_folder, files_by_capture, rank_named_by
from msprof_cli.readers.formats import HELPER, Family, Format, Listing, Probe, ReadOptions, Run, Source, natural_order
from msprof_cli.readers.values import as_count, as_dict, as_ranks, as_text, parse_json, read_json

TABLE_FORMAT, TRACE_FORMAT = "ascend-csv", "ascend-text"
KERNEL_FILE = "kernel_details.csv"
_TORCH_NPU = "Capture through torch_npu.profiler with activities=[ProfilerActivity.CPU, ProfilerActivity.NPU]."
REMEDIES = {
    "work": "Capture with activities=[ProfilerActivity.CPU, ProfilerActivity.NPU], while the model runs.",
    "modules": "Pass with_modules=True to the profiler, or set mstx=True (msprof_tx=True in torch_npu 7.1) and run "
    f"the model in {HELPER}.",
    "ops": _TORCH_NPU,
    "launches": _TORCH_NPU,
    "steps": "Give torch_npu.profiler.profile a schedule, and call prof.step() after each step.",
    "graph": "For their ops, start the profiler before the graphs are captured.",
    "memory": "Pass profile_memory=True to torch_npu.profiler.profile, and keep the whole *_ascend_pt folder.",
    "details": "Set profiler_level=ProfilerLevel.Level1 in the experimental config.",
}
_RAW_FOLDER = re.compile(r"FRAMEWORK|host|device_\d+")
_PROFILERS_NAME = re.compile(
    r"(kernel_details|op_summary(_slice)?[_\d]*)\.csv|trace_view\.json(\.gz)?|(ascend_pytorch_profiler|msprof)[_\d]*\.db"
)
_MSPROF_TIMELINE = re.compile(r"(msprof|step_trace).*\.json")
_MSPROF_TIMELINE_PREFERENCE = 0.5  # It has no PyTorch events, so it comes after every other parsed form.
METADATA_PATHS = ("profiler_metadata.json", "../profiler_metadata.json")
# Only these reach a report, since an environment can hold secrets.
_VARIABLES = ("ASCEND_LAUNCH_BLOCKING", "ASCEND_GLOBAL_LOG_LEVEL", "PYTORCH_NPU_ALLOC_CONF", "TASK_QUEUE_ENABLE")
_LONGEST_VALUE = 200  # A real setting is far shorter, and a report should not repeat a page of junk.


def _arrange(sources: list[Source], listing: Listing) -> Run:
    known = {source.path: source for source in sources}
    captures = files_by_capture(listing.files, listing.root)
    run = Run([])
    for folder in sorted(captures, key=natural_order):
        paths = captures[folder]
        forms = [known[path] for path in paths if path in known]
        rank = rank_named_by([*paths, *folder.glob("profiler_info_*.json")] if forms else paths)
        if forms:
            forms, strays = _without_strays(forms)
            if strays:
                run.notices.append(notice("files_passed_over", files=strays))
            run.sources += [_with_rank(source, rank) for source in _best(forms, folder)]
        elif rank is not None:
            run.lacking.append(rank)
        run.beside += [path for path in paths if path.parent != folder or path.name.startswith("profiler_")]
    return run


def _without_strays(forms: list[Source]) -> tuple[list[Source], list[str]]:
    """Without copies and extracts that users left beside the profiler's file, and the names of those that mattered."""
    originals = [source for source in forms if _PROFILERS_NAME.fullmatch(source.path.name)]
    formats = {source.format.name for source in originals}
    strays = [source for source in forms if source not in originals and source.format.name in formats]
    kept = [source for source in forms if source not in strays]
    best = max(map(_preference, kept))
    return kept, [readable(source.path.name) for source in strays if _preference(source) >= best]


def _best(forms: list[Source], folder: Path) -> list[Source]:
    """One capture is exported in several forms. A plain folder may instead hold one file for each rank."""
    best = max(map(_preference, forms))
    chosen = [source for source in forms if _preference(source) == best]
    first = chosen[0]
    if first.format == RAW_DATA:
        return [Source(folder, RAW_DATA)]
    if first.format.name == TRACE_FORMAT:
        if len(chosen) > 1:  # A kernel table beside several timelines cannot be given to one of them.
            return [replace(source, companions=()) for source in chosen]
        if first.companion(KERNEL_FILE):
            return chosen
        tables = [source.path for source in forms if source.format.name == TABLE_FORMAT]
        renamed_tables = [table for table in tables if table.parent == first.path.parent]
        return [replace(first, companions=(*first.companions, *renamed_tables[:1]))]
    if first.format.name != TABLE_FORMAT:
        return chosen
    if details := [source for source in chosen if source.path.parent.name == TORCH_OUTPUT]:
        return details
    # msprof cuts a long table into slices, and names each new export after its time. The latest comes last.
    slices = {}
    for source in chosen:
        if match := re.search(r"_slice_(\d+)", source.path.name):
            slices[match[1]] = source
    if slices:
        first, *others = slices.values()
        return [replace(first, parts=tuple(source.path for source in others))]
    return chosen if first.path.parent == folder else chosen[-1:]


def _preference(source: Source) -> float:
    return _MSPROF_TIMELINE_PREFERENCE if _MSPROF_TIMELINE.match(source.path.name) else source.format.preference


def _with_rank(source: Source, folder_rank: int | None) -> Source:
    choices = source.rank, rank_named_by([source.path]), folder_rank
    return replace(source, rank=next((rank for rank in choices if rank is not None), None))


def _is_raw(probe: Probe) -> bool:
    if probe.asked_for or not _RAW_FOLDER.search(str(probe.path)):
        return False
    folders = probe.path.relative_to(capture_folder(probe.path)).parts[:-1]
    return any(map(_RAW_FOLDER.fullmatch, folders))


def _refuse_raw(source: Source, _options: ReadOptions) -> NoReturn:
    folder = source.path.absolute()
    if folder.name.startswith("PROF_"):
        remedy = f"Run: msprof --export=on --output={shlex.quote(str(folder))}"
    else:
        remedy = (
            "On a machine with torch_npu, run this in Python:\n"
            f"from torch_npu.profiler.profiler import analyse; analyse({str(folder)!r}, export_type='db')"
        )
    raise InputError(source.path, "it holds raw profiler data that has not been parsed", remedy)


def job_metadata(source: Source, stored: Mapping[str, str] | None = None) -> dict[str, Any]:
    """From the file beside the capture, and from the table of a database, where each value is JSON."""
    metadata = {}
    if file := source.companion(METADATA_PATHS[0]):
        with suppress(InputError):
            metadata = as_dict(read_json(file))
    for name in ("parallel_group_info", "ENV_VARIABLES", "distributed_args"):
        if stored and stored.get(name):
            with suppress(InputError):
                metadata[name] = parse_json(source.path, stored[name])
    return metadata


def settings_in(metadata: Mapping[str, Any]) -> tuple[str, ...]:
    variables = as_dict(metadata.get("ENV_VARIABLES"))
    return tuple(
        f"{name}={(as_text(variables[name]) or '')[:_LONGEST_VALUE]}" for name in _VARIABLES if name in variables
    )


def stage_in(metadata: Mapping[str, Any]) -> int | None:
    """None in a job with no pipeline. Megatron gives the stages consecutive blocks of ranks."""
    for group in map(as_dict, as_dict(metadata.get("parallel_group_info")).values()):
        members = as_ranks(group.get("global_ranks"))
        if group.get("group_name") == "pp" and len(members) > 1 and "distributed_args" not in metadata:
            return as_count(group.get("group_rank"), 0)
    arguments = as_dict(metadata.get("distributed_args"))
    stages = as_count(arguments.get("pipeline_model_parallel_size"))
    rank, world = as_count(arguments.get("rank")), as_count(arguments.get("world_size"))
    return rank * stages // world if stages > 1 and 0 <= rank < world else None


ASCEND = Family("ascend", "Ascend profiles", _arrange)
RAW_DATA = Format("ascend-raw", ASCEND, _is_raw, _refuse_raw)
