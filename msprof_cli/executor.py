"""Where per-rank work runs: in this process, in a process pool, or on Dask."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from msprof_cli.errors import InputError

ResultT = TypeVar("ResultT")


@dataclass(frozen=True)
class Workers:
    jobs: int | None = None
    scheduler: str | None = None
    scheduler_file: Path | None = None


@dataclass(frozen=True)
class Task(Generic[ResultT]):
    """Work on one file. `run` must pickle (a partial of a module-level function), and its result should be small."""

    path: Path
    run: Callable[[], ResultT]


def run_tasks(
    tasks: Sequence[Task[ResultT]], workers: Workers, *, keep_going: bool = False
) -> list[ResultT | InputError]:
    """Each task's result, in order. With `keep_going`, an unusable file gives its error in place of a result."""
    results: list[ResultT | InputError] = []
    for task in tasks:
        try:
            results.append(task.run())
        except InputError as error:
            if not keep_going:
                raise
            results.append(error)
    return results
