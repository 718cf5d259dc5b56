"""Finding the profiles under a path: one source for each capture, with its rank where that is stated."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path

from msprof_cli.errors import InputError
from msprof_cli.readers.files import reading, walk
from msprof_cli.readers.options import ReadOptions
from msprof_cli.readers.sources import WHAT_WE_READ, Format, Source, identify, not_a_profile, read_source
from msprof_cli.trace.model import Trace

_OUTPUT_FOLDERS = ("ASCEND_PROFILER_OUTPUT", "mindstudio_profiler_output")
_RAW_FOLDER = re.compile(r"FRAMEWORK|host|device_\d+")
_MSPROF_FOLDER = re.compile(r"host|device_\d+|analyze|mindstudio_profiler_\w+")
# A file with such a name is meant to be a profile, so one that is damaged is reported rather than passed over.
_EXPECTED_NAMES = {
    r"ascend_pytorch_profiler.*\.db": Format.ASCEND_DB,
    r"trace_view\.json(\.gz)?": Format.ASCEND_TRACE,
    r"msprof_\d+\.db": Format.MSPROF_DB,
    r"(kernel_details|op_summary.*)\.csv": Format.ASCEND_CSV,
    r".*\.sqlite": Format.NSYS,
    r".*\.pt\.trace\.json(\.gz)?|.*\.json\.gz|.*rank[_-]?\d+\.json": Format.KINETO,
}
_RANK_FILE = re.compile(r"(?:profiler_info|ascend_pytorch_profiler)_(\d{1,9})\.(?:json|db)")


@dataclass
class Found:
    sources: list[Source]
    lacking: list[int] = field(default_factory=list)
    """Ranks that have a folder with no kernel data in it."""
    beside: list[Path] = field(default_factory=list)
    """The profiler's other files, which no output may replace either."""


def discover(path: Path) -> Found:
    with reading(path):
        path.stat()
    found = _in_folder(path) if path.is_dir() else Found([_of_file(path)])
    if not found.sources:
        raise InputError(path, "no profile with kernel data was found in this folder", WHAT_WE_READ)
    families = {source.format.family: source.path for source in reversed(found.sources)}
    if len(families) > 1:
        kinds = "; ".join(f"{family}: {example.relative_to(path)}" for family, example in families.items())
        raise InputError(path, f"it holds profiles of several kinds ({kinds})", "Pass the file or folder of one run.")
    return found


def read_traces(path: Path, *, shapes: bool = False) -> Iterator[Trace]:
    """Every rank under a path, one after another in this process."""
    for source in discover(path).sources:
        yield from read_source(source, ReadOptions(shapes=shapes))


def _of_file(path: Path) -> Source:
    if not path.is_file():
        raise InputError(path, "it is not a regular file or folder", "Save the profile to a file, and pass that.")
    if not (source := identify(path, asked_for=True)):
        raise not_a_profile(path)
    if source.format.family != "Ascend":
        return source
    if source.format == Format.ASCEND_TRACE and (table := path.with_name("kernel_details.csv")).is_file():
        source = replace(source, companions=(table,))
    folder = _capture_folder(path.absolute())
    return _with_rank(source, list(folder.glob("profiler_info_*.json")))


def _in_folder(root: Path) -> Found:
    captures: dict[Path, list[Path]] = defaultdict(list)
    for path in walk(root):
        captures[_capture_folder(path)].append(path)
    found = Found([])
    for folder in sorted(captures, key=natural_order):
        paths = captures[folder]
        parsed = [path for path in paths if not _is_raw(path.relative_to(folder))]
        candidates = [source for path in parsed if (source := _identify_quietly(path))]
        notes = [*paths, *folder.glob("profiler_info_*.json")] if candidates else paths
        ascend = [source for source in candidates if source.format.family == "Ascend"]
        found.sources += [_with_rank(source, notes) for source in _best_ascend(ascend, folder)]
        found.sources += _without_exported_reports([source for source in candidates if source not in ascend])
        found.beside += [source.path for source in candidates]
        found.beside += [path for path in paths if path.parent != folder or path.name.startswith("profiler_")]
        if not candidates:
            stand_in = _with_rank(Source(folder, Format.ASCEND_RAW), paths)
            if len(parsed) < len(paths):
                found.sources.append(stand_in)
            elif stand_in.rank is not None:
                found.lacking.append(stand_in.rank)
    return found


def natural_order(path: Path) -> list[tuple[int, str]]:
    """A sort key by which rank2 comes before rank10."""
    return [(len(part), part) if part.isdecimal() else (0, part) for part in re.split(r"(\d+)", str(path))]


def _capture_folder(path: Path) -> Path:
    """The folder that the profiler made for one process. Users rename it, so it is known by what it holds."""
    for inner, folder in list(pairwise([path, *path.parents]))[:5]:
        is_msprofs = inner == path or _MSPROF_FOLDER.fullmatch(inner.name)
        if folder.name.startswith("PROF_") and is_msprofs:
            is_nested = any((folder.parent / name).is_dir() for name in (_OUTPUT_FOLDERS[0], "FRAMEWORK"))
            return folder.parent if is_nested else folder
    return path.parent.parent if path.parent.name in (*_OUTPUT_FOLDERS, "FRAMEWORK") else path.parent


def _is_raw(relative: Path) -> bool:
    return any(_RAW_FOLDER.fullmatch(part) for part in relative.parts[:-1])


def _identify_quietly(path: Path) -> Source | None:
    """Errors wait until the file is read, when they can be put down to its rank."""
    try:
        if source := identify(path):
            return source
    except InputError:
        pass
    expected = [kind for pattern, kind in _EXPECTED_NAMES.items() if re.fullmatch(pattern, path.name.lower())]
    return Source(path, expected[0]) if expected else None


def _best_ascend(sources: list[Source], folder: Path) -> list[Source]:
    """One capture is exported in several forms. A plain folder may instead hold one file for each rank."""
    # msprof's own timeline has no PyTorch events, so it comes after its database and its table.
    sources = [
        source for source in sources if not re.match(r"(msprof|step_trace).*\.json", source.path.name)
    ] or sources
    if not sources:
        return []
    tables = [source.path for source in sources if source.format == Format.ASCEND_CSV]
    best_format = min((source.format for source in sources), key=list(Format).index)
    best = sorted((source for source in sources if source.format == best_format), key=lambda s: natural_order(s.path))
    if best_format == Format.ASCEND_TRACE and len(best) == 1:
        beside = [table for table in tables if table.parent == best[0].path.parent]
        return [replace(best[0], companions=tuple(beside[:1]))]
    if best_format == Format.ASCEND_CSV and best[0].path.parent != folder:
        if details := [source for source in best if source.path.parent.name == _OUTPUT_FOLDERS[0]]:
            return details
        # msprof cuts a long table into slices, and names each new export after its time.
        slices = [source.path for source in best if "_slice_" in source.path.name]
        return [Source(slices[0], best_format, companions=tuple(slices[1:]))] if slices else best[-1:]
    return best


def _without_exported_reports(sources: list[Source]) -> list[Source]:
    exported = {source.path.stem for source in sources if source.format == Format.NSYS}
    kept = [source for source in sources if source.format != Format.NSYS_REPORT or source.path.stem not in exported]
    return sorted(kept, key=lambda source: natural_order(source.path))


def _with_rank(source: Source, neighbours: list[Path]) -> Source:
    if source.rank is not None:
        return source
    if own := _RANK_FILE.fullmatch(source.path.name):
        return replace(source, rank=int(own[1]))
    stated = {int(found[1]) for path in neighbours if (found := _RANK_FILE.fullmatch(path.name))}
    return replace(source, rank=stated.pop()) if len(stated) == 1 else source
