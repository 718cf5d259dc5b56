"""The modes all, communication_time and communication_matrix: each rank's own summaries, joined for the job."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from msprof_cli.errors import InputError
from msprof_cli.executor import Task, Workers, run_tasks
from msprof_cli.words import numbered

from . import export
from .db_reader import read_database_form
from .db_tables import job_tables, write_job_tables
from .groups import JobGroups
from .modes import MATRIX, TIME
from .rank_folders import ANALYSIS_DB, RankFolder, are_databases, find_rank_folders
from .selection import RankDigest, Wanted
from .step_times import MegatronSizes, distributed_args, megatron_sizes

DigestT = TypeVar("DigestT", bound=RankDigest)


def communication(
    *,
    mode: str,
    profiling_path: Path,
    output_path: Path | None,
    export_type: str,
    rank_list: frozenset[int] | None,
    step_id: int,
    workers: Workers,
) -> tuple[list[Path], list[str]]:
    """Write the mode's files, in the form that the ranks have. Returns them, and the warnings."""
    warnings: list[str] = []
    wanted = Wanted(calls=mode != MATRIX, links=mode != TIME, step=None if step_id == -1 else step_id)
    folders = find_rank_folders(profiling_path, rank_list, warnings)
    output = (output_path or profiling_path) / export.FOLDER
    if are_databases(profiling_path, folders):
        databases = _read(read_database_form, folders, wanted, workers)
        groups, sizes = _layout(profiling_path, databases, wanted, warnings)
        tables = job_tables(databases, groups, sizes, wanted, warnings)
        return write_job_tables(output, tables, also_csv=export_type == "text"), warnings
    # Only this form needs pandas, which is slow to load.
    from .text_files import write_text_files
    from .text_reader import read_text_form

    texts = _read(read_text_form, folders, wanted, workers)
    groups, sizes = _layout(profiling_path, texts, wanted, warnings)
    return write_text_files(output, texts, groups, sizes, wanted, warnings), warnings


def _read(
    reader: Callable[[RankFolder, Wanted], DigestT], folders: Sequence[RankFolder], wanted: Wanted, workers: Workers
) -> dict[int, DigestT]:
    tasks = [Task(own.files.get(ANALYSIS_DB) or own.text_files[0], partial(reader, own, wanted)) for own in folders]
    digests = cast(list[DigestT], run_tasks(tasks, workers))
    return {folder.rank: digest for folder, digest in zip(folders, digests, strict=True)}


def _layout(
    root: Path, ranks: Mapping[int, RankDigest], wanted: Wanted, warnings: list[str]
) -> tuple[JobGroups, MegatronSizes | None]:
    """The job's groups and sizes, once it is known that there is something to write."""
    if not any(own.steps or own.uses or own.links for own in ranks.values()):
        if wanted.step is not None:
            raise InputError(root, f"it has no step {wanted.step}", "Leave out --step_id to see which steps it has.")
        raise InputError(root, "its summaries have no steps and no communication", "Capture while the model runs.")
    if no_steps := [rank for rank, own in ranks.items() if not own.steps]:
        warnings.append(f"There are no step times for {numbered('rank', no_steps)}.")
    if silent := [rank for rank, own in ranks.items() if not own.uses and not own.links]:
        warnings.append(
            f"There is no communication data for {numbered('rank', silent)}. "
            "It needs profiler_level=ProfilerLevel.Level1 or above in the experimental config."
        )
    metadata = [own.metadata for own in ranks.values()]
    groups = JobGroups({rank: own.uses for rank, own in ranks.items()}, metadata)
    return groups, megatron_sizes(distributed_args(metadata), max(ranks), warnings)
