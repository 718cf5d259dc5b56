"""The wall time of a command, and the CPU time and peak memory of its whole process tree."""

import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from statistics import median
from typing import NamedTuple

import psutil

OURS = (sys.executable, "-m", "msprof_cli")
GIB = 1 << 30
_SAMPLE_S = 0.05

Command = Sequence[object]


class Cost(NamedTuple):
    seconds: float
    peak: int
    """Resident bytes, summed over the processes, so pages that they share count more than once."""
    cpu_seconds: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.cpu_seconds:.2f} CPU s, {self.peak / GIB:.2f} GiB"


def _children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run(command: Command) -> Cost:
    peak, finished = 0, threading.Event()

    def sample(root: psutil.Process) -> None:
        nonlocal peak
        while not finished.wait(_SAMPLE_S):
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (root, *root.children(recursive=True))))

    with tempfile.TemporaryFile("w+") as said:
        started, cpu_before = time.perf_counter(), _children_cpu_seconds()
        process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=said)
        threading.Thread(target=sample, args=(psutil.Process(process.pid),), daemon=True).start()
        status, seconds = process.wait(), time.perf_counter() - started
        finished.set()
        if status:
            said.seek(0)
            sys.exit(f"{' '.join(map(str, command))} exited with {status}:\n{said.read()[-2000:]}")
    return Cost(seconds, peak, _children_cpu_seconds() - cpu_before)


def in_turn(commands: Mapping[str, Command], rounds: int) -> list[Cost]:
    """Each command's median time and highest peak. Taking turns spreads the machine's moods over all of them."""
    runs = zip(*[[run(command) for command in commands.values()] for _ in range(rounds)], strict=True)
    columns = (zip(*own, strict=True) for own in runs)
    costs = [Cost(median(seconds), max(peaks), median(cpu_seconds)) for seconds, peaks, cpu_seconds in columns]
    for name, cost in zip(commands, costs, strict=True):
        print(f"  {name}: {cost}", flush=True)
    return costs
