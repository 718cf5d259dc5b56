"""What a long run may meet, through the command line."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from support import SAMPLES, imported_by, report, run

PAIR = SAMPLES / "pair"
COMMANDS = [["modules"], ["calibrate", "--baseline", PAIR / "gpu.sqlite"]]

# The command line, except that each worker says when it starts on a file and then takes its time.
SLOW_COMMAND_LINE = """
import signal, time
from msprof_cli import executor
from msprof_cli.cli.main import main

signal.signal(signal.SIGINT, signal.default_int_handler)
executor.Task.attempt = lambda *_: (print("reading", flush=True), time.sleep(600))
main()
"""


@pytest.fixture
def npu(tmp_path):
    return shutil.copytree(PAIR / "npu", tmp_path / "npu")


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.sweep(1)
def test_a_bad_rank_is_named_or_skipped(npu, command):
    os.truncate(bad := next(npu.rglob("*_1.db")), 5000)
    assert bad.name in run(*command, npu, "--jobs", 2, status=3).stderr
    result = report(*command, npu, "--jobs", 2, "--skip-bad-ranks")
    assert [row["rank"] for row in result["tables"]["ranks"]] == [0]
    assert any("Rank 1 was skipped" in warning and bad.name in warning for warning in result["warnings"])


def test_ctrl_c_stops_the_workers_and_leaves_the_earlier_output(tmp_path):
    (output := tmp_path / "r.json").write_text("earlier")
    command = [sys.executable, "-c", SLOW_COMMAND_LINE, "modules", PAIR / "npu", "--jobs", "2", "-o", output]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True) as driver:
        assert driver.stdout.read(16).count(b"reading") == 2
        os.killpg(driver.pid, signal.SIGINT)
        # The workers share the pipes, so those end only when they have.
        assert driver.communicate(timeout=30)[1] == b"Error: interrupted.\n"
    assert (driver.returncode, output.read_text(), list(tmp_path.iterdir())) == (130, "earlier", [output])


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], "pandas numpy"),
        ([*COMMANDS[1], PAIR / "npu"], "plotly jinja2 sqlalchemy openpyxl dask"),
    ],
)
def test_slow_libraries_load_only_when_needed(arguments, unwanted):
    loaded = imported_by(*arguments)
    assert "click" in loaded and not loaded & set(unwanted.split())
