"""Refusals of a folder that holds more than one run."""

from datetime import timedelta
from pathlib import Path

from msprof_cli.errors import InputError


def within(root: Path, path: Path) -> str:
    """A file's name under the folder, or in the archive, that the user gave."""
    return (
        str(path.relative_to(root))
        if path.is_relative_to(root)
        else str(path).partition(f"/{root.name}/")[2] or path.name
    )


def two_runs(root: Path, first: Path, last: Path, seconds: float) -> InputError:
    apart = timedelta(seconds=round(seconds))
    cause = f"it holds two runs, not two ranks: {within(root, first)} and {within(root, last)} are {apart} apart"
    return InputError(root, cause, "Pass the file or folder of one run. If they are ranks, name them like rank0.")


def two_captures(root: Path, rank: int, first: Path, second: Path) -> InputError:
    both = " and ".join(within(root, path) for path in (first, second))
    return InputError(root, f"it holds two captures of rank {rank}: {both}", "Pass the folder of one run.")
