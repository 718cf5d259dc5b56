"""The one walk that turns a path into runs: for each profiler, a source for each rank, numbered where that shows."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

from msprof_cli.errors import InputError
from msprof_cli.readers.archives import is_archive, unpack_archive
from msprof_cli.readers.ascend.folders import ASCEND
from msprof_cli.readers.chrome_formats import is_own_output
from msprof_cli.readers.files import reading, walk
from msprof_cli.readers.formats import Family, Listing, Probe, Run, Source, natural_order, two_runs, within
from msprof_cli.readers.registry import FORMATS, WHAT_WE_READ, identify, recognise
from msprof_cli.readers.snapshot import ONLY_FOR_MEMORY, SNAPSHOTS
from msprof_cli.readers.summaries import SUMMARIES

_RANK_IN_NAME = re.compile(r"rank[_=-]?(\d{1,9})(?!\d)", re.IGNORECASE)
_START_UP_FOLDER = "graph_capture_profile"
# The ranks of one job write their traces within minutes of each other.
_ONE_RUN_WITHIN_S = 600
# msprobe can dump millions of these, and none is a profile.
_TENSOR_ENDINGS = (".pt", ".pth", ".npy", ".npz", ".safetensors")


def find_runs(path: Path, *, work_only: bool = False) -> dict[Family, Run]:
    """With `work_only`, the formats that hold no device work are passed over."""
    with reading(path):
        path.stat()
    if not path.is_dir() and not path.is_file():
        raise InputError(path, "it is not a regular file or folder", "Save the profile to a file, and pass that.")
    if is_archive(path):
        inside, scratch = unpack_archive(path)
        return {family: replace(run, scratch=scratch) for family, run in _runs_at(inside, work_only=work_only).items()}
    return _runs_at(path, work_only=work_only)


def _runs_at(path: Path, *, work_only: bool) -> dict[Family, Run]:
    listing = Listing(path, sorted(walk(path), key=natural_order))
    found = _sources_in(listing.files) if path.is_dir() else [identify(path)]
    by_products = {source.path for source in found if _is_by_product(source, path)}
    if not any(source.format.has_work and source.path not in by_products for source in found):
        by_products = set()
    sources = [source for source in found if source.path not in by_products]
    if by_products:
        start_ups = {file.parent.parent for file in by_products if _START_UP_FOLDER in file.relative_to(path).parts}
        listing = replace(listing, files=[file for file in listing.files if start_ups.isdisjoint(file.parents)])
    runs = {}
    for family in dict.fromkeys(known.family for known in FORMATS):
        of_family = [source for source in sources if source.format.family == family]
        usable = [source for source in of_family if source.format.has_work or not work_only]
        if usable:
            run = family.arrange(usable, listing)
            beside = run.beside + [source.path for source in of_family] + sorted(by_products)
            runs[family] = replace(run, sources=_with_ranks_from_names(run.sources, path), beside=beside)
    if sources and not runs and sources[0].format.family == SNAPSHOTS:
        raise InputError(path, "it holds memory snapshots, with no kernels", ONLY_FOR_MEMORY)
    if sources and not runs:
        cause = f"it holds {sources[0].format.family.label} with communication calls, but no kernel data"
        raise InputError(path, cause, "`msprof-cli match` reads those. For this command, pass a profile with kernels.")
    return runs


def _is_by_product(source: Source, root: Path) -> bool:
    """A summary, the CPU's trace of vLLM's API server, or the capture that SGLang makes on Ascend as it starts."""
    is_start_up = source.format.family == ASCEND and _START_UP_FOLDER in source.path.relative_to(root).parts
    return source.format.family == SUMMARIES or ".async_llm." in source.path.name or is_start_up


def find_profile(path: Path) -> Run:
    """The one run with device work."""
    runs = find_runs(path, work_only=True)
    if not runs:
        raise InputError(path, "no profile with kernel data was found in this folder", WHAT_WE_READ)
    if len(runs) > 1:
        kinds = "; ".join(f"{family.label}: {within(path, run.sources[0].path)}" for family, run in runs.items())
        raise InputError(path, f"it holds profiles of several kinds ({kinds})", "Pass the file or folder of one run.")
    run = runs.popitem()[1]
    unranked = {_stamp_of(source.path): source.path for source in run.sources if source.rank is None}
    stamps = {stamp: file for stamp, file in unranked.items() if stamp}
    if stamps and max(stamps) - min(stamps) > _ONE_RUN_WITHIN_S:
        raise two_runs(path, stamps[min(stamps)], stamps[max(stamps)], max(stamps) - min(stamps))
    return run


def _stamp_of(path: Path) -> float | None:
    """When a trace was written, in seconds, as torch and torch_npu put that into names."""
    if match := re.search(r"\.(\d{10})\d*\.pt\.trace\.json", path.name):
        return int(match[1])
    with suppress(ValueError):
        if match := re.search(r"_(\d{14})\d*_ascend_pt/", str(path)):
            return datetime.strptime(match[1], "%Y%m%d%H%M%S").replace(tzinfo=UTC).timestamp()
    return None


def _sources_in(files: Sequence[Path]) -> list[Source]:
    """A damaged file is known by its name. Its error waits until it is read, and can be put down to its rank."""
    candidates = [path for path in files if not path.name.endswith(_TENSOR_ENDINGS)]
    known, own_outputs = {}, set()
    for path in candidates:
        with suppress(InputError):
            probe = Probe(path)
            known[path] = recognise(probe)
            if known[path] is None and is_own_output(probe):
                own_outputs.add(path)
    by_series = {_series_of(path): source.format for path, source in known.items() if source}
    sources = []
    for path in candidates:
        if path in own_outputs:
            continue
        usual = (form for form in FORMATS if re.fullmatch(form.usual_names, path.name, re.IGNORECASE))
        if source := known.get(path):
            sources.append(source)
        elif likely := by_series.get(_series_of(path)) or next(usual, None):
            sources.append(Source(path, likely, is_recognised=False))
    return sources


def _series_of(path: Path) -> tuple[Path, str]:
    """The same for files of one folder whose names differ only in their numbers."""
    return path.parent, re.sub(r"\d+", "0", path.name)


def _with_ranks_from_names(sources: list[Source], root: Path) -> list[Source]:
    """Among several files that state no rank, believe names such as rank3.sqlite if they are all different."""
    if len(sources) < 2:
        return sources
    named = []
    for source in sources:
        numbers = _RANK_IN_NAME.findall(str(source.path.relative_to(root)))
        named.append(replace(source, rank=int(numbers[-1])) if numbers and source.rank is None else source)
    ranks = {source.rank for source in named}
    return named if None not in ranks and len(ranks) == len(named) else sources
