"""Finding the dumps under a path, and sorting them by kind."""

import gc
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

from msprof_cli.errors import InputError
from msprof_cli.readers.calls.ascend import rank_beside, read_communication_json, read_database
from msprof_cli.readers.calls.flight_recorder import read_flight_recorder
from msprof_cli.readers.calls.kernels import read_kernels
from msprof_cli.readers.calls.kineto import read_kineto
from msprof_cli.readers.calls.msprobe import Reference, read_msprobe
from msprof_cli.readers.calls.ranks import is_rankless, ranks_of_files, ranks_of_folders
from msprof_cli.readers.files import read_head, reading, walk
from msprof_cli.readers.sqlite import SQLITE_MAGIC, open_database
from msprof_cli.trace.calls import MOST_RANKS, Dump

_WORTH_A_LOOK = re.compile(r"(\d\)?|\.(json|pkl|pickle|bin|dump|trace|db|sqlite3?))(\.gz)?$", re.IGNORECASE)
_STEP = re.compile(r"step_?(\d{1,18})", re.IGNORECASE)
_MSPROBE_FILES = ("dump.json", "construct.json", "stack.json")


@dataclass(frozen=True)
class Source:
    """A kind of dump."""

    name: str
    label: str
    timed: bool = False


MSPROBE = Source("msprobe", "msprobe dumps")
FLIGHT_RECORDER = Source("flight_recorder", "Flight Recorder dumps")
KINETO = Source("kineto", "Kineto traces", timed=True)
ASCEND = Source("ascend", "Ascend profiles", timed=True)
NSYS = Source("nsys", "nsys exports", timed=True)


@dataclass(frozen=True)
class Found:
    """What one worker reads: one rank's dump, or a file with several ranks in it."""

    path: Path
    rank: int | None
    """As far as the file's name tells."""
    read: Callable[[], list[Dump]]


def find_dumps(
    path: Path, steps: frozenset[int] | None, baseline: Path | None, tolerance: float
) -> dict[Source, list[Found]]:
    """The kinds come in the order of how much they can tell about a fault."""
    files = _files(path)
    kinds = _sort_out(files, only_one=path.is_file())
    references = _baseline_files(baseline) if baseline else {}
    placed = _msprobe_files(files)
    found = {
        MSPROBE: [
            _found(
                read_msprobe, max(chosen.values()), rank, rank, chosen, Reference(references.get(rank, {}), tolerance)
            )
            for rank, by_step in placed.items()
            if (chosen := {step: file for step, file in by_step.items() if steps is None or step in steps})
        ]
        + _unplaced(files, placed),
        FLIGHT_RECORDER: _flight_recorder(kinds["pickle"], kinds["recorder_json"]),
        KINETO: [_found(read_kineto, file, None, file) for file in kinds["kineto"]],
        ASCEND: _ascend(files, kinds["ascend"]),
        NSYS: [Found(file, None, partial(read_kernels, file)) for file in kinds["nsys"]],
    }
    if not any(found.values()):
        if steps is not None and placed:
            raise InputError(path, "it has no dump of the chosen steps", "Choose other --steps.")
        raise InputError(
            path,
            "no record of communication was found there",
            "Pass a folder of msprobe dumps, Flight Recorder dumps, Kineto traces, Ascend profiles or nsys exports.",
        )
    return {source: items for source, items in found.items() if items}


def one_run_only(first: Path, second: Path, rank: int) -> InputError:
    return InputError(second, f"it is a second dump of rank {rank}, after {first}", "Pass the folder of one run.")


def _alone(read: Callable[..., Dump], *arguments: object) -> list[Dump]:
    # A dump decodes into millions of containers and no cycle. Searching them for one takes a third of the time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return [read(*arguments)]
    finally:
        if collecting:
            gc.enable()


def _found(read: Callable[..., Dump], path: Path, rank: int | None, *arguments: object) -> Found:
    return Found(path, rank, partial(_alone, read, *arguments))


def _files(path: Path) -> list[Path]:
    with reading(path):
        path.stat()
    if path.is_file() and path.name in _MSPROBE_FILES:
        path = path.with_name(_MSPROBE_FILES[0])
    return list(walk(path))


def _refuse(file: Path) -> NoReturn:
    raise InputError(file, "the name of its folder does not tell its rank", "Name the folder rank<N>.")


def _unplaced(files: Iterable[Path], placed: Mapping[int, Mapping[int, Path]]) -> list[Found]:
    known = {file for by_step in placed.values() for file in by_step.values()}
    strays = (file for file in files if file.name == _MSPROBE_FILES[0] and file not in known)
    return [Found(file, None, partial(_refuse, file)) for file in strays if not is_rankless(file.parent.name)]


def _msprobe_files(files: Iterable[Path]) -> dict[int, dict[int, Path]]:
    """Each rank's dump.json of each step. Only the folders' names tell which is which."""
    folders = {file: file.resolve().parent for file in files if file.name == _MSPROBE_FILES[0]}
    ranks = ranks_of_folders([folder.name for folder in folders.values()])
    found: dict[int, dict[int, Path]] = defaultdict(dict)
    for file, folder in folders.items():
        rank, numbered = ranks.get(folder.name), _STEP.fullmatch(folder.parent.name)
        step = int(numbered[1]) if numbered else 0
        if rank is not None and (first := found[rank].setdefault(step, file)) != file:
            raise one_run_only(first, file, rank)
    return dict(sorted(found.items()))


def _baseline_files(baseline: Path) -> dict[int, dict[int, Path]]:
    if found := _msprobe_files(_files(baseline)):
        return found
    raise InputError(baseline, "no msprobe dump was found there", "Pass the folder that holds step<N>/rank<N>/.")


def _sort_out(files: Sequence[Path], *, only_one: bool) -> dict[str, list[Path]]:
    """Sort by content. A damaged file goes with those beside it that have the same name but for its numbers."""
    files = [
        file for file in files if file.name not in _MSPROBE_FILES and (only_one or _WORTH_A_LOOK.search(file.name))
    ]
    families = {file: (file.parent, re.sub(r"\d+", "0", file.name)) for file in files}
    kinds = {file: _kind(file) for file in files}
    if set(kinds.values()) <= {None, "other_pickle"}:
        kinds = {file: "pickle" if kind or file.name[-1].isdigit() else None for file, kind in kinds.items()}
    known = {families[file]: kind for file, kind in kinds.items() if kind not in (None, "other_pickle")}
    sorted_out: dict[str, list[Path]] = defaultdict(list)
    for file, kind in kinds.items():
        sorted_out[(None if kind == "other_pickle" else kind) or known.get(families[file]) or ""].append(file)
    return sorted_out


def _kind(file: Path) -> str | None:
    if re.fullmatch(r"ascend_pytorch_profiler.*\.db", file.name):
        return "ascend"
    if ".pt.trace.json" in file.name:
        return "kineto"
    try:
        head = read_head(file)
        if head.startswith(SQLITE_MAGIC):
            with open_database(file) as database:
                tables = database.tables
            return "ascend" if "COMMUNICATION_OP" in tables else "nsys" if "StringIds" in tables else None
    except InputError:
        return "nsys" if file.suffix == ".sqlite" else None
    is_recorder = b"pg_config" in head or b"profiling_name" in head
    if head.startswith(b"\x80"):
        return "pickle" if is_recorder else "other_pickle"
    if b'"traceEvents"' in head or b'"distributedInfo"' in head:
        return "kineto"
    return "recorder_json" if is_recorder else None


def _flight_recorder(pickles: Sequence[Path], texts: Sequence[Path]) -> list[Found]:
    """Where a rank has both, the pickle is read: it alone has the call sites."""
    chosen: dict[int, Path] = {}
    for files in (texts, pickles):
        ranks: dict[int, Path] = {}
        for file, rank in zip(files, ranks_of_files(files), strict=True):
            if rank >= MOST_RANKS:
                raise InputError(file, "its name does not end in its rank", "Name the files <prefix><rank>.")
            if ranks.setdefault(rank, file) != file:
                raise one_run_only(ranks[rank], file, rank)
        chosen |= ranks
    return [_found(read_flight_recorder, file, rank, file, rank) for rank, file in sorted(chosen.items())]


def _ascend(files: Sequence[Path], databases: Sequence[Path]) -> list[Found]:
    """The best file in each rank's folder: the database, else communication.json, else the kernels."""
    databases = [file for file in databases if not file.name.startswith("msprof_")] or databases
    found = [_found(read_database, file, rank_beside(file), file) for file in databases]
    taken = {file.parent for file in databases}
    for name in ("communication.json", "trace_view.json", "kernel_details.csv"):
        for file in (file for file in files if file.name == name and file.parent not in taken):
            taken.add(file.parent)
            rank = rank_beside(file)
            if name == "communication.json":
                found.append(_found(read_communication_json, file, rank, file))
            else:
                found.append(Found(file, rank, partial(read_kernels, file, rank)))
    return found
