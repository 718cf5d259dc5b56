"""The modes all, communication_time and communication_matrix: each rank's own summaries, joined for the job."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from msprof_cli.errors import InputError
from msprof_cli.executor import Workers, run_tasks
from msprof_cli.executor.batch import Task
from msprof_cli.readers.ascend.captures import TORCH_OUTPUT, files_by_capture, rank_named_by
from msprof_cli.readers.files import reading, walk
from msprof_cli.readers.formats import two_captures
from msprof_cli.words import numbered

from . import export
from .database_form import read_database_form, write_database_form
from .job import (
    ANALYSIS_DB,
    CALL_FILE,
    STEP_FILE,
    ClusterJob,
    RankDigest,
    RankFolder,
    Wanted,
)
from .modes import MATRIX, TIME, ClusterOptions

DigestT = TypeVar("DigestT", bound=RankDigest)

_STAMP = re.compile(r"_(\d{14,})_ascend_pt$")
_KEEP_WHOLE = "Pass the folder that holds each rank's whole *_ascend_pt folder, as torch_npu's profiler parsed it."


def join_summaries(options: ClusterOptions, workers: Workers) -> tuple[list[Path], list[str]]:
    """The job's files take the form that the ranks' summaries have."""
    warnings: list[str] = []
    root = options.profiling_path
    wanted = Wanted(calls=options.mode != MATRIX, links=options.mode != TIME, step=options.step_id)
    folders = _choose_folders(root, options.rank_list, warnings)
    output = (options.output_path or root) / export.FOLDER
    if _are_databases(root, folders):
        databases = _read_ranks(read_database_form, folders, wanted, workers)
        job = _join_ranks(root, databases, wanted, warnings)
        return write_database_form(output, databases, job, wanted, also_csv=options.export_type == "text"), warnings
    # Only this form needs pandas, which is slow to load.
    from .text_form import read_text_form, write_text_form

    texts = _read_ranks(read_text_form, folders, wanted, workers)
    job = _join_ranks(root, texts, wanted, warnings)
    return write_text_form(output, texts, job, wanted), warnings


def _read_ranks(
    read: Callable[[RankFolder, Wanted], DigestT], folders: Sequence[RankFolder], wanted: Wanted, workers: Workers
) -> dict[int, DigestT]:
    tasks = []
    for folder in folders:
        main_file = folder.files.get(ANALYSIS_DB) or folder.text_files[0]
        tasks.append(Task(main_file, partial(read, folder, wanted)))
    digests = cast(list[DigestT], run_tasks(tasks, workers))
    return {folder.rank: digest for folder, digest in zip(folders, digests, strict=True)}


def _join_ranks(root: Path, ranks: Mapping[int, RankDigest], wanted: Wanted, warnings: list[str]) -> ClusterJob:
    """Refuses ranks that have nothing to write."""
    if not any(digest.steps or digest.uses or digest.links for digest in ranks.values()):
        if wanted.step is not None:
            raise InputError(root, f"it has no step {wanted.step}", "Leave out --step_id to see which steps it has.")
        raise InputError(root, "its summaries have no steps and no communication", "Capture while the model runs.")
    if no_steps := [rank for rank, digest in ranks.items() if not digest.steps]:
        warnings.append(f"There are no step times for {numbered('rank', no_steps)}.")
    if silent := [rank for rank, digest in ranks.items() if not digest.uses and not digest.links]:
        warnings.append(
            f"There is no communication data for {numbered('rank', silent)}. "
            "It needs profiler_level=ProfilerLevel.Level1 or above in the experimental config."
        )
    return ClusterJob(ranks, warnings)


def _choose_folders(root: Path, ranks: frozenset[int] | None, warnings: list[str]) -> list[RankFolder]:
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


def _are_databases(root: Path, folders: Sequence[RankFolder]) -> bool:
    """Whether to read the database form. A newer text export has both, and then the databases are read."""
    without_db = [folder.rank for folder in folders if ANALYSIS_DB not in folder.files]
    without_text = [folder.rank for folder in folders if not folder.text_files]
    if without_db and without_text:
        cause = f"it has only text for {numbered('rank', without_db)}, and only databases for"
        remedy = "Export every rank with the same export_type, or choose ranks of one form with --rank_list."
        raise InputError(root, f"{cause} {numbered('rank', without_text)}", remedy)
    if without_text:
        return True
    return not without_db and all(folder.profile_db for folder in folders)


def _captures_by_rank(root: Path) -> dict[int, list[RankFolder]]:
    captures = defaultdict(list)
    for folder, paths in files_by_capture(walk(root.absolute()), root).items():
        # msprof's raw folders inside a capture have files of the same names.
        output = folder / TORCH_OUTPUT
        files = {path.name: path for path in paths if path.parent in (folder, output)}
        rank = rank_named_by(files.values())
        if rank is not None:
            captures[rank].append(RankFolder(rank, folder, files))
        elif any(output / name in paths for name in (ANALYSIS_DB, STEP_FILE, CALL_FILE)):
            remedy = "It needs one profiler_info_RANK.json, which the profiler writes in a distributed job."
            raise InputError(folder, "its rank is unknown", remedy)
    if not captures:
        raise _no_summaries(root)
    return dict(captures)


def _latest(root: Path, captures: list[RankFolder]) -> RankFolder:
    """By the time in the folder's name."""
    if len(captures) == 1:
        return captures[0]
    stamped = {int(stamp): capture for capture in captures for stamp in _STAMP.findall(capture.path.name)}
    if len(stamped) < len(captures):
        raise two_captures(root.absolute(), captures[0].rank, captures[0].path, captures[1].path)
    return stamped[max(stamped)]


def _no_summaries(root: Path) -> InputError:
    cause = f"it has no Ascend rank folder with {ANALYSIS_DB}, {STEP_FILE} or {CALL_FILE}"
    return InputError(root, cause, f"{_KEEP_WHOLE} For other profiles, use `msprof-cli match`.")
