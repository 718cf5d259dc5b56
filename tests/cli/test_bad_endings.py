"""What a command leaves behind when it ends in an error, is terminated, or cannot write its cache."""

import os
import shutil
import signal
import subprocess
import sys
import time
from xml.etree import ElementTree

import pytest

from support import SAMPLES, report, run

PAIR = SAMPLES / "pair"
GATE = ["calibrate", "--baseline", PAIR / "gpu.sqlite", "--max-ratio", 1.05]


def junit_errors(path):
    return [error.get("message") for error in ElementTree.parse(path).iter("error")]


def test_an_error_replaces_each_earlier_junit_file(tmp_path):
    (folder := tmp_path / "run").mkdir()
    capture = shutil.copyfile(PAIR / "gpu.sqlite", folder / "gpu.sqlite")
    earlier, new = folder / "gate.xml", tmp_path / "new.XML"
    run(*GATE, folder, "-o", earlier)
    os.truncate(capture, 5000)
    run(*GATE, folder, "-o", earlier, "-o", new, status=3)
    for path in (earlier, new):
        (message,) = junit_errors(path)
        assert "gpu.sqlite" in message


def test_a_later_output_that_fails_takes_back_the_pass(tmp_path):
    (tmp_path / "file").touch()
    run(*GATE, PAIR / "gpu.sqlite", "-o", tmp_path / "gate.xml", "-o", tmp_path / "file/report.md", status=3)
    assert "cannot be written" in junit_errors(tmp_path / "gate.xml")[0]


def test_an_error_is_never_written_over_an_input(tmp_path):
    (folder := tmp_path / "run").mkdir()
    (capture := folder / "trace.xml").write_text('{"traceEvents": [')
    (link := tmp_path / "link.xml").symlink_to(capture)
    for given, output, status in ((capture, capture, 2), (folder, capture, 3), (folder, link, 3)):
        run(*GATE, given, "-o", output, status=status)
        assert capture.read_text() == '{"traceEvents": ['


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_cache_that_cannot_be_written_costs_one_warning(tmp_path, jobs):
    (cache := tmp_path / "file").touch()
    command = ["calibrate", "--baseline", PAIR / "gpu.sqlite", PAIR / "npu", "-j", jobs]
    expected, result = report(*command), report(*command, "--cache", cache)
    assert result["tables"] == expected["tables"]
    (warning,) = set(result["warnings"]) - set(expected["warnings"])
    assert "--cache" in warning


def test_a_baseline_does_not_keep_the_warning_about_the_cache(tmp_path):
    (cache := tmp_path / "file").touch()
    assert "--cache" in run("modules", PAIR / "npu", "--cache", cache, "-o", tmp_path / "baseline.json").stderr
    assert "--cache" not in run("modules", tmp_path / "baseline.json").stderr


@pytest.mark.parametrize(("jobs", "send"), [(1, os.kill), (2, os.kill), (2, os.killpg)])
def test_sigterm_stops_the_workers_and_removes_temporary_files(tmp_path, jobs, send):
    folder, scratch, started = (tmp_path / name for name in ("run", "scratch", "started"))
    for path in (folder, scratch, started):
        path.mkdir()
    for rank in range(2):
        (folder / f"rank{rank}.nsys-rep").write_bytes(b"NVIDIA")
    archive = shutil.make_archive(folder, "zip", folder)
    # It stands for an export that takes long, and leaves its process id.
    (nsys := tmp_path / "nsys").write_text(f'#!/bin/sh\ntouch "{started}/$$"\nexec sleep 60\n')
    nsys.chmod(0o755)
    environment = os.environ | {"TMPDIR": str(scratch), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [sys.executable, "-m", "msprof_cli", "modules", archive, f"-j{jobs}", "-o", tmp_path / "gate.xml"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, env=environment, start_new_session=True) as driver:
        while len(list(started.iterdir())) < jobs and driver.poll() is None:
            time.sleep(0.05)
        assert len(list(scratch.iterdir())) == 1 + jobs
        send(driver.pid, signal.SIGTERM)
        # The workers share the pipe, so it ends only when they have.
        assert driver.communicate(timeout=30)[1] == b"Error: terminated.\n"
    assert (driver.returncode, list(scratch.iterdir())) == (143, [])
    assert junit_errors(tmp_path / "gate.xml") == ["terminated."]
    for export in started.iterdir():
        with pytest.raises(ProcessLookupError):
            os.kill(int(export.name), 0)
