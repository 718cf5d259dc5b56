"""Where per-rank work runs: in this process, in a process pool, or on Dask."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, BrokenExecutor, Executor, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from msprof_cli import limits
from msprof_cli.errors import InputError, UsageError

ResultT = TypeVar("ResultT")

_POLL_S = 0.25
_QUIET_S = 1.0


@dataclass(frozen=True)
class Workers:
    jobs: int | None = None
    scheduler: str | None = None
    scheduler_file: Path | None = None


@dataclass(frozen=True)
class Task(Generic[ResultT]):
    """Work on one file. `run` must pickle (a partial of a module-level function), and its result should be small.

    It should hold files as `Path`, not as text, so that a relative one can be made absolute for another machine.
    """

    path: Path
    run: Callable[[], ResultT]


class WatchedExecutor(Executor):
    """An executor that can tell when waiting for it has become pointless."""

    def watch(self) -> None:
        """Called while we wait. If the workers are lost, it raises or makes the pending futures fail."""
        raise NotImplementedError

    def start(self, task: Task[Any], keep_going: bool) -> Future[Any]:
        return self.submit(run_on_worker, task, keep_going, limits.overrides())


def run_tasks(
    tasks: Sequence[Task[ResultT]], workers: Workers, *, keep_going: bool = False
) -> list[ResultT | InputError]:
    """Each task's result, in order. With `keep_going`, an unusable file gives its error in place of a result."""
    if sum(choice is not None for choice in (workers.jobs, workers.scheduler, workers.scheduler_file)) > 1:
        raise UsageError("Give only one of --jobs, --scheduler and --scheduler-file.")
    batch = _Batch(tasks, keep_going)
    if workers.scheduler is not None or workers.scheduler_file is not None:
        from msprof_cli.dask_cluster import connect

        with connect(workers) as cluster:
            for position in batch.run_on(cluster, batch.unfinished()):
                batch.give_up(position)
    elif (jobs := _job_count(tasks, workers.jobs)) > 1:
        batch.run_in_pools(jobs)
    else:
        batch.run_here()
    return [batch.results[position] for position in range(len(tasks))]


def _job_count(tasks: Sequence[Task[Any]], asked: int | None) -> int:
    if len(tasks) < 2 or asked == 1:
        return 1
    from msprof_cli.process_pool import default_jobs

    return min(len(tasks), asked or default_jobs([task.path for task in tasks]))


def _attempt(task: Task[ResultT], keep_going: bool) -> ResultT | InputError:
    try:
        return task.run()
    except InputError as error:
        if not keep_going:
            raise
        return error.with_traceback(None)  # A traceback would keep the rank's tables in memory.


_worker_limits, _worker_limits_lock = ExitStack(), threading.Lock()


def run_on_worker(task: Task[ResultT], keep_going: bool, raised: Mapping[str, int]) -> ResultT | InputError:
    # A Dask worker runs tasks in threads, so the end of one must not take the limits away from another.
    with _worker_limits_lock:
        if limits.overrides() != raised:
            _worker_limits.close()
            _worker_limits.enter_context(limits.overridden(raised))
    return _attempt(task, keep_going)


class _Batch(Generic[ResultT]):
    """Tasks, and the results so far by position."""

    def __init__(self, tasks: Sequence[Task[ResultT]], keep_going: bool) -> None:
        self.tasks, self.keep_going = tasks, keep_going
        self.results: dict[int, ResultT | InputError] = {}

    def unfinished(self) -> list[int]:
        return [position for position in range(len(self.tasks)) if position not in self.results]

    def run_here(self) -> None:
        with self._progress():
            for position, task in enumerate(self.tasks):
                self.results[position] = _attempt(task, self.keep_going)

    def run_in_pools(self, jobs: int) -> None:
        from msprof_cli.process_pool import ProcessPool

        while positions := self.unfinished():
            with ProcessPool(min(jobs, len(positions))) as pool:
                lost = self.run_on(pool, positions)
            # One death fails the whole pool. Tasks start in order, so the first were running: each of those gets
            # the machine's memory to itself, which cures most deaths and else shows which file is to blame.
            for position in lost[:jobs]:
                with ProcessPool(1) as pool:
                    if self.run_on(pool, [position]):
                        self.give_up(position)

    def run_on(self, executor: WatchedExecutor, positions: Sequence[int]) -> list[int]:
        """Run those tasks, and return the ones that were lost with a worker."""
        pending: dict[Future[Any], int] = {}
        with suppress(BrokenExecutor):
            for position in positions:
                pending[executor.start(self.tasks[position], self.keep_going)] = position
        with self._progress():
            while pending:
                for future in sorted(wait(pending, _POLL_S, FIRST_EXCEPTION).done, key=pending.__getitem__):
                    position = pending.pop(future)
                    with suppress(BrokenExecutor):
                        self.results[position] = future.result()
                if pending:
                    executor.watch()
        return [position for position in positions if position not in self.results]

    def give_up(self, position: int) -> None:
        error = InputError(
            self.tasks[position].path,
            "each worker that read it was killed, most likely for lack of memory",
            "Give the workers more memory, or choose fewer --steps.",
        )
        if not self.keep_going:
            raise error
        self.results[position] = error

    @contextmanager
    def _progress(self) -> Iterator[None]:
        """A bar on a terminal, once the work has proved long. It has a thread, so enter this after forking."""
        if not (sys.stderr and sys.stderr.isatty()):
            yield
            return
        finished = threading.Event()
        painter = threading.Thread(target=self._paint, args=(finished,), daemon=True)
        painter.start()
        try:
            yield
        finally:
            finished.set()
            painter.join()

    def _paint(self, finished: threading.Event) -> None:
        if finished.wait(_QUIET_S):
            return
        from rich import console, progress

        columns = progress.SpinnerColumn(), "Reading", progress.BarColumn(), progress.MofNCompleteColumn(), "files"
        stderr = console.Console(stderr=True)
        with progress.Progress(*columns, console=stderr, transient=True, redirect_stdout=False) as display:
            bar = display.add_task("", total=len(self.tasks), completed=len(self.results))
            while not finished.wait(_POLL_S):
                display.update(bar, completed=len(self.results))
