"""How many worker processes this job has the cores and the memory for."""

import math
import multiprocessing
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

_GZIP_GROWTH = 15  # A Chrome trace grows about this much when it is unzipped.
# Any file costs about as much time as this many bytes do, and less work than _TINY_BYTES does not pay for a pool.
_BYTES_A_FILE = 512 << 10
_TINY_BYTES = 4 << 20
# A worker needs this much, and up to twice the size of its file.
_WORKER_BYTES = 200 << 20
# A database's scans keep two cores busy. For a huge one, a second worker on those would mostly double the memory.
_HUGE_BYTES = 2 << 30
_DATABASES = (".db", ".sqlite")


def default_jobs(paths: Sequence[Path], root: Path = Path("/")) -> int:
    """As many workers as there are cores for, if the largest files fit in memory together."""
    sized = sorted(((path, _unzipped_size(path)) for path in paths), key=lambda pair: -pair[1])
    if sum(size + _BYTES_A_FILE for _, size in sized) < _TINY_BYTES or multiprocessing.current_process().daemon:
        return 1
    room, cores, jobs = _free_memory(root), usable_cores(root), 0
    for path, size in sized[:cores]:
        room -= _WORKER_BYTES + 2 * size
        cores -= 2 if size >= _HUGE_BYTES and path.suffix in _DATABASES else 1
        if room >= 0 and cores >= 0:
            jobs += 1
    return max(jobs, 1)


def _unzipped_size(path: Path) -> int:
    try:
        return path.stat().st_size * (_GZIP_GROWTH if path.suffix.lower() == ".gz" else 1)
    except OSError:
        return 0  # Its reader says what is wrong.


def can_fork() -> bool:
    """A fork saves importing pandas again, but would copy any lock that another thread holds."""
    return sys.platform == "linux" and threading.active_count() == 1


def usable_cores(root: Path = Path("/")) -> int:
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
