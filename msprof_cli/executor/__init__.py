"""Where per-rank work runs: in this process, in worker processes, or on Dask."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msprof_cli.errors import InputError, UsageError
from msprof_cli.executor.batch import Batch, ResultT, Task
from msprof_cli.executor.helpers import cores_for_each_file
from msprof_cli.executor.machine import can_fork, default_jobs, usable_cores

__all__ = ["Task", "Workers", "run_tasks"]


@dataclass(frozen=True)
class Workers:
    jobs: int | None = None
    scheduler: str | None = None
    scheduler_file: Path | None = None

    @property
    def is_remote(self) -> bool:
        """Whether the workers have working folders of their own, so that paths in tasks must be absolute."""
        return self.scheduler is not None or self.scheduler_file is not None


def run_tasks(
    tasks: Sequence[Task[ResultT]], workers: Workers, *, keep_going: bool = False
) -> list[ResultT | InputError]:
    """Each task's result, in order. With `keep_going`, an unusable file gives its error in place of a result."""
    if sum(choice is not None for choice in (workers.jobs, workers.scheduler, workers.scheduler_file)) > 1:
        raise UsageError("Give only one of --jobs, --scheduler and --scheduler-file.")
    batch = Batch(tasks, keep_going)
    jobs = 1
    if len(tasks) > 1 and not workers.is_remote:
        jobs = workers.jobs or default_jobs([task.path for task in tasks])
    if workers.is_remote:
        from msprof_cli.executor.cluster import run_on_cluster

        run_on_cluster(batch, workers.scheduler_file or str(workers.scheduler))
    else:
        cores = (workers.jobs or usable_cores()) if can_fork() else 1
        with cores_for_each_file(max(cores // max(min(jobs, len(tasks)), 1), 1)):
            _run_here(batch, jobs)
    return [batch.results[position] for position in range(len(tasks))]


def _run_here(batch: Batch[ResultT], jobs: int) -> None:
    if jobs > 1:
        from msprof_cli.executor.pool import run_in_processes

        run_in_processes(batch, jobs)
        return
    with batch.progress():
        for position, task in enumerate(batch.tasks):
            batch.results[position] = task.attempt(batch.keep_going)
