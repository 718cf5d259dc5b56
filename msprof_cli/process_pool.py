"""Worker processes on this machine, and how many of them the job may really use."""

import math
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from msprof_cli.executor import WatchedExecutor

_GZIP_GROWTH = 15
# Any file costs about as much time as this many bytes do, and less work than _TINY_BYTES does not pay for a pool.
_BYTES_A_FILE = 512 << 10
_TINY_BYTES = 4 << 20
# A worker needs this much, and up to twice the size of its file.
_WORKER_BYTES = 200 << 20


class ProcessPool(ProcessPoolExecutor, WatchedExecutor):
    """A pool that never waits for work on leaving its `with` block, and leaves no process behind."""

    def __init__(self, jobs: int) -> None:
        # A fork saves importing pandas again, but would copy any lock that another thread holds.
        method = "fork" if sys.platform == "linux" and threading.active_count() == 1 else "spawn"
        super().__init__(jobs, multiprocessing.get_context(method), initializer=_follow_parent)

    def watch(self) -> None:
        if wait([process.sentinel for process in self._processes.values()], timeout=0):
            self._kill_workers()

    def __exit__(self, *error: Any) -> None:
        self._kill_workers()
        self.shutdown(cancel_futures=True)

    def _kill_workers(self) -> None:
        for process in list(self._processes.values()):
            process.kill()
        # If a worker died while sending a result, the standard pool waits for the rest until every writer is closed.
        self._result_queue._writer.close()  # type: ignore[attr-defined]


def _follow_parent() -> None:
    """Leave Ctrl-C to the parent, and end when it does, however it ends."""

    def wait_and_exit() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait_and_exit, daemon=True).start()


def default_jobs(paths: Sequence[Path], root: Path = Path("/")) -> int:
    """As many workers as there are cores for, if the largest files fit in memory together."""
    sizes = sorted(map(_unzipped_size, paths), reverse=True)
    if sum(sizes) + _BYTES_A_FILE * len(sizes) < _TINY_BYTES or multiprocessing.current_process().daemon:
        return 1
    room, jobs = _free_memory(root), 0
    for size in sizes[: _cores(root)]:
        room -= _WORKER_BYTES + 2 * size
        jobs += room >= 0
    return max(jobs, 1)


def _unzipped_size(path: Path) -> int:
    try:
        return path.stat().st_size * (_GZIP_GROWTH if path.suffix.lower() == ".gz" else 1)
    except OSError:
        return 0  # Its reader says what is wrong.


def _cores(root: Path) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups(root, "cpu"):
        words = _words(group / "cpu.max") or _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            cores = min(cores, math.ceil(int(words[0]) / int(words[1])))
    return cores


def _free_memory(root: Path) -> float:
    free = _field(root / "proc/meminfo", "MemAvailable:") * 1024 or math.inf
    for group in _cgroups(root, "memory"):
        words = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if words and words[0].isdigit():
            # The group's own figure for its usage counts cached files, which give way.
            used = _field(group / "memory.stat", "anon") or _field(group / "memory.stat", "total_rss")
            free = min(free, int(words[0]) - used)
    return free


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's control groups, version 1 or 2, with their ancestors: Slurm sets the limit on one of those."""
    for line in _words(root / "proc/self/cgroup"):
        controllers, _, place = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(place.lstrip("/"))
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            yield from (mount / folder for folder in (group, *group.parents))


def _words(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text(errors="replace").split()
    return []


def _field(path: Path, name: str) -> int:
    words = _words(path)
    return int(words[words.index(name) + 1]) if name in words else 0
