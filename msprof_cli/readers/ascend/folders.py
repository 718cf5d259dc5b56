"""The folders that Ascend's profilers make: one for each rank, with its capture in several forms."""

import re
import shlex
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from msprof_cli.errors import InputError, readable
from msprof_cli.notices import notice
from msprof_cli.readers.ascend.captures import TORCH_OUTPUT, capture_folder, files_by_capture, rank_named_by
from msprof_cli.readers.formats import HELPER, Family, Format, Listing, Probe, ReadOptions, Run, Source, natural_order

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
_OWN_NAME = re.compile(
    r"(kernel_details|op_summary(_slice)?[_\d]*)\.csv|trace_view\.json(\.gz)?|(ascend_pytorch_profiler|msprof)[_\d]*\.db"
)
_MSPROF_TIMELINE = re.compile(r"(msprof|step_trace).*\.json")


def _arrange(sources: list[Source], listing: Listing) -> Run:
    known = {source.path: source for source in sources}
    captures = files_by_capture(listing.files, listing.root)
    run = Run([])
    for folder in sorted(captures, key=natural_order):
        paths = captures[folder]
        forms = [known[path] for path in paths if path in known]
        rank = rank_named_by([*paths, *folder.glob("profiler_info_*.json")] if forms else paths)
        if forms:
            forms, strays = _own_files_first(forms)
            run.notices += [notice("files_passed_over", files=strays)] if strays else []
            run.sources += [_with_rank(source, rank) for source in _best(forms, folder)]
        elif rank is not None:
            run.lacking.append(rank)
        run.beside += [path for path in paths if path.parent != folder or path.name.startswith("profiler_")]
    return run


def _own_files_first(forms: list[Source]) -> tuple[list[Source], list[str]]:
    """Without copies and extracts that users left beside the profiler's file, and the names of those that mattered."""
    own = [source for source in forms if _OWN_NAME.fullmatch(source.path.name)]
    formats = {source.format.name for source in own}
    strays = [source for source in forms if source not in own and source.format.name in formats]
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
        tables = [source.path for source in forms if source.format.name == TABLE_FORMAT]
        renamed_tables = [table for table in tables if table.parent == first.path.parent]
        lacking = () if first.companion(KERNEL_FILE) else renamed_tables[:1]
        return [replace(first, companions=(*first.companions, *lacking))]
    if first.format.name != TABLE_FORMAT:
        return chosen
    if details := [source for source in chosen if source.path.parent.name == TORCH_OUTPUT]:
        return details
    # msprof cuts a long table into slices, and names each new export after its time. The latest comes last.
    slices = {found[1]: source for source in chosen if (found := re.search(r"_slice_(\d+)", source.path.name))}
    if slices:
        first, *others = slices.values()
        return [replace(first, parts=tuple(source.path for source in others))]
    return chosen if first.path.parent == folder else chosen[-1:]


def _preference(source: Source) -> float:
    """msprof's own timeline has no PyTorch events, so it comes after every other parsed form."""
    return RAW_DATA.preference + 0.5 if _MSPROF_TIMELINE.match(source.path.name) else source.format.preference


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


ASCEND = Family("ascend", "Ascend profiles", _arrange)
RAW_DATA = Format("ascend-raw", ASCEND, _is_raw, _refuse_raw)
