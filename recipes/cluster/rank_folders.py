"""The rank folders of a job, and which of torch_npu's two forms of summary they hold."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msprof_cli.errors import InputError
from msprof_cli.readers.files import reading, walk
from msprof_cli.readers.mixed_runs import two_captures
from msprof_cli.words import numbered

ANALYSIS_DB, STEP_FILE = "analysis.db", "step_trace_time.csv"
CALL_FILE, LINK_FILE = "communication.json", "communication_matrix.json"
_OUTPUT = "ASCEND_PROFILER_OUTPUT"
_RANK_FILE = re.compile(r"(?:profiler_info|ascend_pytorch_profiler)_(\d{1,9})\.(?:json|db)")
_PROFILE_DB = re.compile(r"ascend_pytorch_profiler(_\d+)?\.db")
_STAMP = re.compile(r"_(\d{14,})_ascend_pt$")
_KEEP_WHOLE = "Pass the folder that holds each rank's whole *_ascend_pt folder, as torch_npu's profiler parsed it."


@dataclass(frozen=True)
class RankFolder:
    rank: int
    path: Path
    files: dict[str, Path]
    """By name: those in the folder itself, and in its ASCEND_PROFILER_OUTPUT."""

    @property
    def profile_db(self) -> Path | None:
        return next((path for name, path in self.files.items() if _PROFILE_DB.fullmatch(name)), None)

    @property
    def text_files(self) -> list[Path]:
        return [self.files[name] for name in (CALL_FILE, LINK_FILE, STEP_FILE) if name in self.files]


def find_rank_folders(root: Path, ranks: frozenset[int] | None, warnings: list[str]) -> list[RankFolder]:
    """The chosen ranks that have summaries, in order."""
    with reading(root):
        root.stat()
    if not root.is_dir():
        raise InputError(root, "it is not a folder", _KEEP_WHOLE)
    captures = _captures_by_rank(root)
    chosen = sorted(ranks or captures)
    if absent := [rank for rank in chosen if rank not in captures]:
        cause = f"it has no folder of {numbered('rank', absent)}"
        raise InputError(root, cause, f"Give --rank_list some of its {numbered('rank', captures)}.")
    if repeated := [rank for rank in chosen if len(captures[rank]) > 1]:
        warnings.append(f"There are several captures of {numbered('rank', repeated)}. The latest of each is used.")
    folders = [_latest(root, captures[rank]) for rank in chosen]
    usable = [folder for folder in folders if folder.text_files or ANALYSIS_DB in folder.files]
    if not usable:
        raise _no_summaries(root)
    if lacking := set(chosen) - {folder.rank for folder in usable}:
        warnings.append(f"Left out {numbered('rank', lacking)}: there is no {ANALYSIS_DB} or {STEP_FILE}.")
    return usable


def are_databases(root: Path, folders: Sequence[RankFolder]) -> bool:
    """Whether to read the database form. A newer text export has both, and then the databases are read."""
    without_db = [folder.rank for folder in folders if ANALYSIS_DB not in folder.files]
    without_text = [folder.rank for folder in folders if not folder.text_files]
    if without_db and without_text:
        cause = f"it has only text for {numbered('rank', without_db)}, and only databases for"
        remedy = "Export every rank with the same export_type, or choose ranks of one form with --rank_list."
        raise InputError(root, f"{cause} {numbered('rank', without_text)}", remedy)
    return bool(without_text) or (not without_db and all(folder.profile_db for folder in folders))


def _captures_by_rank(root: Path) -> dict[int, list[RankFolder]]:
    files: dict[Path, dict[str, Path]] = defaultdict(dict)
    for path in walk(root.absolute()):
        files[path.parent.parent if path.parent.name == _OUTPUT else path.parent][path.name] = path
    captures = defaultdict(list)
    for folder, own in files.items():
        named = {int(found[1]) for name in own if (found := _RANK_FILE.fullmatch(name))}
        if len(named) == 1:
            rank = named.pop()
            captures[rank].append(RankFolder(rank, folder, own))
        elif any(own[name].parent.name == _OUTPUT for name in own.keys() & {ANALYSIS_DB, STEP_FILE, CALL_FILE}):
            remedy = "It needs one profiler_info_RANK.json, which the profiler writes in a distributed job."
            raise InputError(folder, "its rank is unknown", remedy)
    if not captures:
        raise _no_summaries(root)
    return dict(captures)


def _latest(root: Path, captures: list[RankFolder]) -> RankFolder:
    """By the time in the folder's name."""
    if len(captures) == 1:
        return captures[0]
    stamped = {int(found[1]): capture for capture in captures if (found := _STAMP.search(capture.path.name))}
    if len(stamped) < len(captures):
        raise two_captures(root.absolute(), captures[0].rank, captures[0].path, captures[1].path)
    return stamped[max(stamped)]


def _no_summaries(root: Path) -> InputError:
    cause = f"it has no Ascend rank folder with {ANALYSIS_DB}, {STEP_FILE} or {CALL_FILE}"
    return InputError(root, cause, f"{_KEEP_WHOLE} For other profiles, use `msprof-cli match`.")
