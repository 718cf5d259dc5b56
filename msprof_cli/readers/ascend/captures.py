"""Which files make up one process's capture, and its rank. Only names are looked at, so this needs no pandas."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import islice, pairwise
from pathlib import Path

TORCH_OUTPUT = "ASCEND_PROFILER_OUTPUT"
_FRAMEWORK = "FRAMEWORK"
_SUBFOLDERS = (TORCH_OUTPUT, "mindstudio_profiler_output", _FRAMEWORK)
_MSPROF_FOLDER = re.compile(r"host|device_\d+|analyze|mindstudio_profiler_\w+")
# msprof puts no file deeper than this below its PROF_ folder.
_MSPROF_LEVELS = 5
_RANK_FILE = re.compile(r"(?:profiler_info|ascend_pytorch_profiler)_(\d{1,9})\.(?:json|db)")


def files_by_capture(files: Iterable[Path], root: Path) -> dict[Path, list[Path]]:
    """The files that were found at `root`, under the folder of the capture that each belongs to."""
    captures = defaultdict(list)
    for path in files:
        # A file that the user named may have a path too short to show its folders.
        folder = capture_folder(path.absolute() if path == root else path)
        captures[folder].append(path)
    return captures


def capture_folder(path: Path) -> Path:
    """The folder that the profiler made for one process. Users rename it, so it is known by what it holds."""
    if "PROF_" in str(path):
        for inner, folder in islice(pairwise([path, *path.parents]), _MSPROF_LEVELS):
            is_from_msprof = inner == path or _MSPROF_FOLDER.fullmatch(inner.name)
            if folder.name.startswith("PROF_") and is_from_msprof:
                is_nested = any((folder.parent / name).is_dir() for name in (TORCH_OUTPUT, _FRAMEWORK))
                return folder.parent if is_nested else folder
    return path.parent.parent if path.parent.name in _SUBFOLDERS else path.parent


def rank_named_by(paths: Iterable[Path]) -> int | None:
    """None unless the names of these files state exactly one rank."""
    matches = (_RANK_FILE.fullmatch(path.name) for path in paths)
    ranks = {int(match[1]) for match in matches if match}
    return ranks.pop() if len(ranks) == 1 else None
