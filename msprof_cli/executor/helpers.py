"""Spreading the pieces of one file over the cores that no other file is using."""

import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import cycle, islice
from multiprocessing.connection import Connection, Pipe
from typing import Any, NoReturn, TypeVar

PieceT = TypeVar("PieceT")
ResultT = TypeVar("ResultT")

# A file of so few pieces is done before helpers would pay off.
_PIECES_ALONE = 2
# One process reads and hands out the pieces, and it cannot keep more helpers than this busy.
_MOST_HELPERS = 8
_cores = 1


@contextmanager
def cores_for_each_file(count: int) -> Iterator[None]:
    """More than one allows forking, so no other thread of the caller's may be running. Forked workers inherit it."""
    global _cores
    before, _cores = _cores, count
    try:
        yield
    finally:
        _cores = before


def attempt_each(
    function: Callable[[PieceT], ResultT | None], pieces: Iterable[PieceT]
) -> Iterator[tuple[PieceT, ResultT | None]]:
    """Each piece in order, with a helper's result for it. That is None where the caller must do the piece itself.

    So errors are raised in one place, and a helper that is killed costs only time.
    """
    pieces = iter(pieces)
    for piece in islice(pieces, _PIECES_ALONE if _cores > 1 else None):
        yield piece, None
    with ExitStack() as stack:
        pipes: list[Connection] = []
        pending: deque[tuple[PieceT, Connection]] = deque()
        for piece, turn in zip(pieces, cycle(range(min(_cores, _MOST_HELPERS)))):
            done = []
            if turn == len(pipes):
                pipes.append(stack.enter_context(_helper(function, pipes)))
            else:
                done.append(_receive(*pending.popleft()))
            with suppress(OSError):
                pipes[turn].send(piece)
            pending.append((piece, pipes[turn]))
            yield from done
        yield from (_receive(*waiting) for waiting in pending)


def _receive(piece: PieceT, pipe: Connection) -> tuple[PieceT, Any]:
    try:
        return piece, pipe.recv()
    except (EOFError, OSError):
        return piece, None


@contextmanager
def _helper(function: Callable[[Any], Any], other_pipes: list[Connection]) -> Iterator[Connection]:
    """A plain fork, since `multiprocessing` lets no worker have children."""
    parent_end, helper_end = Pipe()
    with parent_end, ExitStack() as stack:
        with helper_end, suppress(OSError):  # With no process to be had, the pipe is as that of a dead helper.
            pid = os.fork()
            if not pid:
                _serve(function, helper_end, [parent_end, *other_pipes])
            stack.callback(_end, pid)
        yield parent_end


def _serve(function: Callable[[Any], Any], pipe: Connection, parents_pipes: list[Connection]) -> NoReturn:
    """It ends silently on any error, and with its parent, whose death closes the pipe."""
    try:
        for other in parents_pipes:
            other.close()
        while True:
            pipe.send(function(pipe.recv()))
    finally:
        os._exit(0)


def _end(pid: int) -> None:
    with suppress(ProcessLookupError, ChildProcessError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
