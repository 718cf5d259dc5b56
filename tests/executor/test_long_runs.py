"""What a long run may meet, through the command line."""

import os
import shutil
import signal
import subprocess
import sys

import pytest

from support import ROOT, SAMPLES, report, run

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
def test_a_bad_rank_is_named_or_skipped(npu, command):
    os.truncate(bad := next(npu.rglob("*_1.db")), 5000)
    assert bad.name in run(*command, npu, "--jobs", 2, status=3).stderr
    result = report(*command, npu, "--jobs", 2, "--skip-bad-ranks")
    assert [row["rank"] for row in result["tables"]["ranks"]] == [0]
    assert any("Rank 1 was skipped" in warning and bad.name in warning for warning in result["warnings"])


def test_a_second_run_resumes_and_mends_the_cache(npu, tmp_path):
    command, cache = [*COMMANDS[1], npu], tmp_path / "cache"
    expected = report(*command, "--jobs", 1)
    assert report(*command, "--jobs", 2, "--cache", cache) == expected
    damaged, *sound = sorted(cache.iterdir())
    files = [path.stat().st_ino for path in sound]
    os.truncate(damaged, 100)
    assert report(*command, "--jobs", 2, "--cache", cache) == expected
    assert len(sound) == 2 and [path.stat().st_ino for path in sound] == files
    assert damaged.stat().st_size > 100


def test_an_upgrade_that_keeps_the_version_number_does_not_reuse_the_cache(tmp_path):
    def categories():
        command = [sys.executable, "-m", "msprof_cli", "modules", PAIR / "gpu.sqlite", "--cache", "cache"]
        done = subprocess.run([*command, "--format", "csv", "--table", "categories"], cwd=tmp_path, capture_output=True)
        return done.stdout.decode()

    package = shutil.copytree(ROOT / "msprof_cli", tmp_path / "msprof_cli")
    shutil.copytree(ROOT / "recipes", package / "recipes")
    assert ",matmul," in categories()
    rules = package / "trace/categories.toml"
    rules.write_text(rules.read_text().replace("\nmatmul = ", "\nproduct = "))
    assert ",product," in categories()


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
        ([*COMMANDS[1], PAIR / "npu"], "scipy plotly jinja2 sqlalchemy openpyxl dask"),
    ],
)
def test_slow_libraries_load_only_when_needed(arguments, unwanted):
    command = [sys.executable, "-X", "importtime", "-m", "msprof_cli", *arguments]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    loaded = {line.rpartition("|")[2].strip() for line in lines}
    assert "click" in loaded and not loaded & set(unwanted.split())
