"""Tasks, and their results as they come in."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from msprof_cli.errors import InputError

ResultT = TypeVar("ResultT")

_QUIET_S, _REPAINT_S = 1.0, 0.25  # A bar that came sooner, or changed more often, would only flicker.


@dataclass(frozen=True)
class Task(Generic[ResultT]):
    """Work on one file. `run` must pickle (a partial of a module-level function), and its result should be small."""

    path: Path
    run: Callable[[], ResultT]

    def attempt(self, keep_going: bool) -> ResultT | InputError:
        try:
            return self.run()
        except InputError as error:
            if not keep_going:
                raise
            return error.with_traceback(None)  # A traceback would keep the rank's tables in memory.


@dataclass
class Batch(Generic[ResultT]):
    tasks: Sequence[Task[ResultT]]
    keep_going: bool
    results: dict[int, ResultT | InputError] = field(default_factory=dict)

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
    def progress(self) -> Iterator[None]:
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
            while not finished.wait(_REPAINT_S):
                display.update(bar, completed=len(self.results))
