"""Worker processes on this machine, each with a pipe of its own.

The pools of the standard library and of loky share one pipe, and wait for ever if a worker is killed as it writes.
"""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, cast

from msprof_cli import limits
from msprof_cli.errors import Terminated, unwind_on_sigterm
from msprof_cli.executor.batch import Batch
from msprof_cli.executor.machine import can_fork

# Enough for workers to remove their temporary files, and well within the time that CI systems allow before they kill.
_GRACE_S = 2


def run_in_processes(batch: Batch[Any], jobs: int) -> None:
    waiting = deque(range(len(batch.tasks)))
    while waiting:
        for position in _run_until_a_death(batch, waiting, jobs):
            # With the machine's memory to itself, a file is either read or shown to be at fault.
            if _run_until_a_death(batch, deque([position]), 1):
                batch.give_up(position)


def _run_until_a_death(batch: Batch[Any], waiting: deque[int], jobs: int) -> list[int]:
    """Take tasks from `waiting`, and return those whose workers died. After a death, no more are begun."""
    running: dict[Connection, int] = {}
    lost: list[int] = []
    with _workers(min(jobs, len(waiting)), batch.keep_going) as idle, batch.progress():
        while running or (waiting and not lost):
            while idle and waiting and not lost:
                pipe = idle.pop()
                running[pipe] = waiting.popleft()
                with suppress(ConnectionError):  # The worker is dead, as reading from it will show.
                    pipe.send(batch.tasks[running[pipe]])
            pipe = cast(Connection, wait(running)[0])
            position = running.pop(pipe)
            try:
                result, error = pipe.recv()
            except (EOFError, OSError):
                lost.append(position)
                continue
            if error is not None:
                raise error
            batch.results[position] = result
            idle.append(pipe)
    return lost


@contextmanager
def _workers(count: int, keep_going: bool) -> Iterator[list[Connection]]:
    """A pipe to each new worker. Leaving the block stops them, busy or not."""
    context = multiprocessing.get_context("fork") if can_fork() else multiprocessing.get_context("spawn")
    pipes = []
    processes: list[BaseProcess] = []
    with ExitStack() as cleanup:
        pipe_ends = cleanup.enter_context(ExitStack())  # They close last, or the workers would take that for an error.
        cleanup.callback(_stop, processes)
        for _ in range(count):
            parent_end, worker_end = context.Pipe()
            pipes.append(pipe_ends.enter_context(parent_end))
            with worker_end:  # Once only the worker holds this end, its death closes the pipe.
                process = context.Process(target=_serve, args=(worker_end, keep_going, limits.overrides()), daemon=True)
                process.start()
            processes.append(process)
        yield pipes


def _stop(processes: list[BaseProcess]) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + _GRACE_S
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()


def _serve(pipe: Connection, keep_going: bool, raised_limits: Mapping[str, int]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with suppress(Terminated, ConnectionError), limits.overridden(raised_limits):
        unwind_on_sigterm()
        while True:
            try:
                task = pipe.recv()
                pipe.send((task.attempt(keep_going), None))
            except Exception as error:  # noqa: BLE001 - the parent raises it again
                error.add_note(f"In a worker:\n{traceback.format_exc()}")
                pipe.send((None, error))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
