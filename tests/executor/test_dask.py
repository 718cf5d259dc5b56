"""A real scheduler and real workers, on loopback."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from functools import partial
from pathlib import Path

import pytest

from msprof_cli import limits
from msprof_cli.errors import InputError, UsageError
from msprof_cli.executor import Workers, run_tasks
from msprof_cli.executor.batch import Task
from support import ROOT, SAMPLES, report, run

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.xdist_group("dask")
PATIENCE = "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT"


class Cluster:
    def __init__(self, folder, workers):
        self.file, self.processes = folder / "scheduler.json", []
        self.workers = Workers(scheduler_file=self.file)
        self._start("scheduler", "--port", "0", "--dashboard-address", "127.0.0.1:0")
        for _ in range(workers):
            self._start("worker", "--nthreads", "1", "--no-nanny", "--dashboard-address", "127.0.0.1:0")
        while not (self.file.exists() and self.file.read_text().endswith("}")):
            assert self.processes[0].poll() is None
            time.sleep(0.05)
        self.address = json.loads(self.file.read_text())["address"]

    def _start(self, *arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--host", "127.0.0.1", "--no-dashboard"]
        environment = os.environ | {
            "PYTHONPATH": str(Path(__file__).parent),
            "DASK_TEMPORARY_DIRECTORY": str(self.file.parent),
            "DASK_DISTRIBUTED__SCHEDULER__ALLOWED_FAILURES": "1",
            PATIENCE: "30s",
        }
        self.processes.append(
            subprocess.Popen(
                [*command, "--scheduler-file", self.file],
                cwd=self.file.parent,
                env=environment,
                stderr=subprocess.DEVNULL,
            )
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in self.processes:
            process.kill()
            process.wait()


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setenv(PATIENCE, "60s")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("dask"), workers=1) as started:
        yield started


def test_order_and_limits_are_kept(cluster, jobs, tmp_path):
    tasks = jobs.tasks(tmp_path, *"abc")
    with limits.overridden({"rows": 7}):
        results = run_tasks(tasks, Workers(scheduler=cluster.address))
    assert [(r["path"], r["rows"], r["pid"]) for r in results] == [(t.path, 7, cluster.processes[1].pid) for t in tasks]
    assert run_tasks(tasks, cluster.workers)[0]["rows"] == limits.LIMITS["rows"].default


@pytest.mark.parametrize(
    "arguments",
    [
        ["modules", "pair/npu"],
        ["calibrate", "--baseline", "pair/gpu.sqlite", "pair/npu"],
        ["match", "gloo/skip_collective/msprobe"],
    ],
)
@pytest.mark.sweep(1)
def test_recipes_give_the_same_report_as_in_process(cluster, monkeypatch, arguments):
    monkeypatch.chdir(SAMPLES)
    assert report(*arguments, "--scheduler-file", cluster.file) == report(*arguments, "--jobs", 1)


def test_a_bad_file_stops_the_run_or_is_listed(cluster, jobs, tmp_path):
    tasks = jobs.tasks(tmp_path, "a", "bad")
    with pytest.raises(InputError, match=r"1\.txt: it is bad"):
        run_tasks(tasks, cluster.workers)
    assert run_tasks(tasks, cluster.workers, keep_going=True)[1].cause == "it is bad"


def test_a_path_that_workers_cannot_see_is_never_skipped(cluster, jobs, tmp_path):
    with pytest.raises(InputError, match=r"Dask worker .* cannot see it"):
        run_tasks([Task(tmp_path / "gone", partial(jobs.obey, tmp_path / "gone"))], cluster.workers, keep_going=True)


def test_other_code_under_the_same_version_number(jobs, tmp_path):
    # A worker imports from its working folder first.
    package = shutil.copytree(ROOT / "msprof_cli", tmp_path / "msprof_cli")
    (package / "added.py").write_text("ADDED = True")
    with Cluster(tmp_path, workers=1) as cluster, pytest.raises(InputError, match="it has another build"):
        run_tasks(jobs.tasks(tmp_path, "a"), cluster.workers, keep_going=True)


def test_a_cluster_whose_package_cannot_be_imported(jobs, tmp_path):
    (tmp_path / "msprof_cli.py").write_text("raise ModuleNotFoundError")
    with Cluster(tmp_path, workers=1) as cluster, pytest.raises(InputError, match="it lacks this build"):
        run_tasks(jobs.tasks(tmp_path, "a"), cluster.workers, keep_going=True)


@pytest.mark.slow
def test_killed_workers_then_no_workers(jobs, tmp_path, monkeypatch):
    with Cluster(tmp_path, workers=3) as cluster:
        orders = ["a", "die once", *"bcd"]
        assert [result["order"] for result in run_tasks(jobs.tasks(tmp_path, *orders), cluster.workers)] == orders
        with pytest.raises(InputError, match=r"0\.txt: each worker that read it was killed"):
            run_tasks(jobs.tasks(tmp_path, "die"), cluster.workers)
        monkeypatch.setenv(PATIENCE, "1s")
        with pytest.raises(InputError, match="has had no workers for 1 s"):
            run_tasks(jobs.tasks(tmp_path, "a"), cluster.workers)


@pytest.mark.parametrize(("victim", "message"), [(0, "scheduler stopped answering"), (1, "no workers for 3 s")])
@pytest.mark.sweep(1)
def test_losing_the_cluster_midway_ends_the_run(jobs, tmp_path, monkeypatch, victim, message):
    def kill_once_busy():
        while not (tmp_path / "1.pid").exists():
            time.sleep(0.02)
        cluster.processes[victim].kill()

    with Cluster(tmp_path, workers=1) as cluster:
        run_tasks(jobs.tasks(tmp_path, "a"), cluster.workers)
        monkeypatch.setenv(PATIENCE, "1s")
        threading.Thread(target=kill_once_busy, daemon=True).start()
        with pytest.raises(InputError, match=message):
            run_tasks(jobs.tasks(tmp_path, "a", "sleep 600"), cluster.workers)


def test_a_scheduler_that_is_not_there(tmp_path, monkeypatch):
    monkeypatch.setenv(PATIENCE, "200ms")
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        command, place = ["modules", SAMPLES / "pair/npu", "--scheduler"], f"127.0.0.1:{reserved.getsockname()[1]}"
        assert "no Dask scheduler answered" in run(*command, f"tcp://{place}", status=3).stderr
        assert "needs certificates" in run(*command, f"tls://{place}", status=3).stderr
    with pytest.raises(UsageError, match="not a scheduler's address"):
        run_tasks([], Workers(scheduler="nonsense://127.0.0.1"))
    with pytest.raises(InputError, match="no such file"):
        run_tasks([], Workers(scheduler_file=tmp_path / "absent.json"))
    with pytest.raises(InputError, match="names no scheduler"):
        run_tasks([], Workers(scheduler_file=SAMPLES / "pair/truth.json"))


def test_a_client_that_could_not_connect_is_closed(monkeypatch):
    clients, start = [], distributed.Client.start
    monkeypatch.setattr(distributed.Client, "start", lambda self, **more: (clients.append(self), start(self, **more)))
    with pytest.raises(UsageError):
        run_tasks([], Workers(scheduler="nonsense://127.0.0.1"))
    assert [client.status for client in clients] == ["closed"]


def test_without_the_extra(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "msprof_cli.executor.cluster", raising=False)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(UsageError, match=r"msprof-cli\[cluster\]"):
        run_tasks([], Workers(scheduler_file=tmp_path / "scheduler.json"))
