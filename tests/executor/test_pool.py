import multiprocessing
import os
import pty
import signal
import subprocess
import sys
import threading
import time
import traceback
from contextlib import suppress

import psutil
import pytest

from msprof_cli import limits
from msprof_cli.errors import InputError, UsageError
from msprof_cli.executor import Workers, run_tasks
from msprof_cli.executor.batch import Task
from msprof_cli.executor.machine import default_jobs

TWO = Workers(jobs=2)
GIB = 1 << 30


@pytest.mark.parametrize(("count", "workers"), [(1, TWO), (3, Workers(jobs=1)), (3, Workers())])
def test_little_work_stays_in_this_process(jobs, tmp_path, count, workers):
    assert {result["pid"] for result in run_tasks(jobs.tasks(tmp_path, *["a"] * count), workers)} == {os.getpid()}


def test_a_pool_keeps_the_order_and_the_limits(jobs, tmp_path):
    orders = ["sleep 0.1", *"abcdef"]
    with limits.overridden({"rows": 7}):
        results = run_tasks(jobs.tasks(tmp_path, *orders), TWO)
    assert [(result["order"], result["rows"]) for result in results] == [(order, 7) for order in orders]
    assert os.getpid() not in {result["pid"] for result in results}


def test_a_program_with_threads_gets_fresh_workers(jobs, tmp_path):
    finished = threading.Event()
    threading.Thread(target=finished.wait).start()
    try:
        with limits.overridden({"rows": 7}):
            assert [result["rows"] for result in run_tasks(jobs.tasks(tmp_path, "a", "b"), TWO)] == [7, 7]
    finally:
        finished.set()


@pytest.mark.parametrize("workers", [Workers(jobs=1), TWO])
def test_keep_going_puts_the_error_in_the_place_of_a_result(jobs, tmp_path, workers):
    good, bad, last = run_tasks(jobs.tasks(tmp_path, "a", "bad", "c"), workers, keep_going=True)
    assert (good["order"], bad.cause, last["order"]) == ("a", "it is bad", "c")


@pytest.mark.parametrize(("order", "error"), [("bad", InputError), ("fault", ZeroDivisionError)])
def test_the_first_failure_stops_the_rest(jobs, tmp_path, order, error):
    with pytest.raises(error):
        run_tasks(jobs.tasks(tmp_path, "sleep 600", order, "sleep 600", "last"), TWO)
    assert not (tmp_path / "3.pid").exists()
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("death", ["die once", "die sending"])
def test_a_killed_workers_file_is_read_again(jobs, tmp_path, death):
    orders = ["a", death, *"bcdefg"]
    assert [result["order"] for result in run_tasks(jobs.tasks(tmp_path, *orders), TWO)] == orders


def test_a_death_does_not_disturb_the_other_workers(jobs, tmp_path):
    results = run_tasks(jobs.tasks(tmp_path, "outlast 1.pid", "die once"), TWO)
    assert [result["is_retry"] for result in results] == [False, True]


def test_a_fault_in_a_worker_says_where_it_arose(jobs, tmp_path):
    with pytest.raises(ZeroDivisionError) as fault:
        run_tasks(jobs.tasks(tmp_path, "a", "fault"), TWO)
    assert "in obey" in "".join(traceback.format_exception(fault.value))


def test_a_result_that_cannot_be_sent_is_a_fault_and_no_death(tmp_path):
    with pytest.raises(TypeError, match="cannot pickle"):
        run_tasks([Task(tmp_path, threading.Lock)] * 2, TWO, keep_going=True)


def test_a_file_that_always_kills_its_worker_is_named(jobs, tmp_path):
    tasks = jobs.tasks(tmp_path, "sleep 0.1", "die", "b", "c")
    with pytest.raises(InputError, match=r"1\.txt: each worker that read it was killed"):
        run_tasks(tasks, TWO)
    assert [isinstance(result, InputError) for result in run_tasks(tasks, TWO, keep_going=True)] == [0, 1, 0, 0]


@pytest.mark.parametrize("stop", [lambda pid: os.killpg(pid, signal.SIGINT), lambda pid: os.kill(pid, signal.SIGKILL)])
def test_no_worker_outlives_the_run(jobs, tmp_path, stop):
    command = [sys.executable, jobs.__file__, tmp_path, "sleep 600", "sleep 600"]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as driver:
        while len(list(tmp_path.glob("*.pid"))) < 2 and driver.poll() is None:
            time.sleep(0.02)
        assert len(psutil.Process(driver.pid).children()) == 2
        stop(driver.pid)
        # The workers share the pipe, so it ends only when they have.
        assert b"Process Fork" not in driver.communicate(timeout=30)[1]


def _terminal_output(command, interrupt_at=None):
    screen, terminal = pty.openpty()
    with subprocess.Popen(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
                if interrupt_at and interrupt_at in shown:
                    process.kill()
    os.close(screen)
    return shown


def test_progress_is_for_long_work_on_a_terminal(jobs, tmp_path):
    command = [sys.executable, jobs.__file__, tmp_path, "a"]
    assert b"1/2" in _terminal_output([*command, "sleep 30"], interrupt_at=b"1/2")
    assert subprocess.run([*command, "sleep 1.3"], stderr=subprocess.PIPE, check=True).stderr == b""
    assert _terminal_output(command) == b""


def test_only_a_scheduler_makes_workers_remote(tmp_path):
    choices = Workers(), TWO, Workers(scheduler="tcp://127.0.0.1:1"), Workers(scheduler_file=tmp_path)
    assert [workers.is_remote for workers in choices] == [False, False, True, True]


def test_only_one_place_can_be_chosen():
    with pytest.raises(UsageError, match="only one of"):
        run_tasks([], Workers(jobs=2, scheduler="tcp://127.0.0.1:1"))


V2, V1 = "0::/job/step", "4:memory:/job/step\n2:cpu,cpuacct:/job/step"


@pytest.mark.parametrize(
    ("groups", "files", "free_gib", "expected"),
    [
        (V2, {"job/step/cpu.max": "max 100000", "job/step/memory.max": "max"}, 500, 8),
        (V2, {"job/cpu.max": "250000 100000"}, 500, 3),
        (V2, {"job/memory.max": 9 * GIB, "job/memory.stat": f"anon {4 * GIB}\nfile {5 * GIB}"}, 500, 2),
        (V1, {"cpu/job/step/cpu.cfs_quota_us": -1, "cpu/job/step/cpu.cfs_period_us": 100000}, 500, 8),
        (V1, {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}, 500, 4),
        (V1, {"memory/job/memory.limit_in_bytes": 7 * GIB}, 500, 3),
        (V2, {}, 5, 2),
        (V2, {}, 1, 1),
    ],
)
def test_the_pool_fits_the_cores_and_the_memory(tmp_path, monkeypatch, groups, files, free_gib, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _pid: range(8), raising=False)
    machine = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    machine |= {"proc/self/cgroup": groups, "proc/meminfo": f"MemFree: 1 kB\nMemAvailable: {free_gib << 20} kB"}
    for name, text in machine.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    with (tmp_path / "rank.db").open("wb") as sparse:
        sparse.truncate(GIB)
    assert default_jobs([tmp_path / "rank.db"] * 20, tmp_path) == expected


@pytest.mark.parametrize(("name", "expected"), [("rank.db", 4), ("rank.json", 8)])
def test_a_huge_database_gets_two_cores(tmp_path, monkeypatch, name, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _pid: range(8), raising=False)
    with (tmp_path / name).open("wb") as sparse:
        sparse.truncate(3 * GIB)
    assert default_jobs([tmp_path / name] * 20, tmp_path) == expected
