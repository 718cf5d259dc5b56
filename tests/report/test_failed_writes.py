"""Whatever goes wrong with an output, the earlier file stays whole and the message is clear."""

import gc
import multiprocessing
import os
import resource
import signal
import sqlite3
import sys
from contextlib import closing

import pytest

from msprof_cli.cli.main import main
from msprof_cli.report.output import ENDINGS
from support import run

pytestmark = [pytest.mark.usefixtures("demo"), pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]


def run_apart(prepare, *arguments):
    """The exit status and stderr of the command line in a process of its own, after `prepare` has run there."""
    reader, writer = os.pipe()

    def child():
        sys.stdout, sys.stderr, sys.unraisablehook = sys.__stdout__, os.fdopen(writer, "w"), sys.__unraisablehook__
        prepare()
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        gc.collect()  # A writer that was left open complains only now.
        sys.exit(status)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    os.close(writer)
    with os.fdopen(reader) as pipe:
        message = pipe.read()
    process.join()
    return process.exitcode, message


def no_room_beyond(size, on_overflow):
    def prepare():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        signal.signal(signal.SIGXFSZ, on_overflow)

    return prepare


def content(path):
    if path.suffix != ".db":
        return path.read_bytes()
    with closing(sqlite3.connect(path)) as database:
        return list(database.iterdump())


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_full_disk_and_a_kill_in_mid_write(tmp_path, ending):
    run("demo", "-o", path := tmp_path / f"r{ending}")
    before, size = content(path), path.stat().st_size
    arguments = ["demo", "--rows", 1000, "-o", path]

    status, message = run_apart(no_room_beyond(size, signal.SIG_IGN), *arguments)
    assert (status, len(message.splitlines())) == (3, 2), message
    assert message.startswith(f"Error: {path}: ")
    if ending == ".xml":  # An earlier verdict must not outlive an error, even if there is no room to state that.
        assert not path.exists() or b"cannot be written" in content(path)
        path.write_bytes(before)
    assert content(path) == before
    assert list(tmp_path.iterdir()) == [path]

    assert run_apart(no_room_beyond(size, signal.SIG_DFL), *arguments)[0] == -signal.SIGXFSZ
    assert content(path) == before


@pytest.mark.parametrize("output_format", ["table", "json", "csv", "markdown"])
def test_a_closed_pipe_changes_nothing(tmp_path, output_format):
    def close_the_reader():
        reader, writer = os.pipe()
        os.dup2(writer, 1)
        os.close(reader)
        sys.stdout = os.fdopen(1, "w")  # The old one may take itself for a file, and seek.

    status, message = run_apart(close_the_reader, "demo", "--format", output_format, "-o", tmp_path / "r.json")
    assert status == 0
    assert all(line.startswith("Warning:") for line in message.splitlines())
    assert (tmp_path / "r.json").exists()


def test_no_stdout_at_all():
    assert run_apart(lambda: setattr(sys, "stdout", None), "demo")[0] == 0


def test_stdout_on_a_full_disk(tmp_path):
    def prepare():
        os.dup2(os.open(tmp_path / "stdout", os.O_CREAT | os.O_WRONLY), 1)
        no_room_beyond(10, signal.SIG_IGN)()

    status, message = run_apart(prepare, "demo", "--format", "json")
    assert (status, len(message.splitlines())) == (3, 1)


@pytest.mark.parametrize("name", ["trace.json", "profile.db"])
@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_an_output_that_is_an_input(tmp_path, name, link):
    source = output = tmp_path / "rank" / name
    source.parent.mkdir()
    source.write_text("capture")
    if link:
        link(source, output := tmp_path / name)
    for given in (source, source.parent):
        assert "is also an input" in run("demo", given, "-o", output, status=2).stderr
    assert source.read_text() == "capture"


@pytest.mark.parametrize("name", ["r.json", "r.db"])
def test_an_output_that_is_no_regular_file(tmp_path, name):
    os.mkfifo(tmp_path / name)
    assert "not a regular file" in run("demo", "-o", tmp_path / name, status=3).stderr
    assert (tmp_path / name).is_fifo()


def test_a_link_and_the_files_mode_are_kept(tmp_path):
    (tmp_path / "real.json").touch(mode=0o600)
    (tmp_path / "link.json").symlink_to("real.json")
    run("demo", "-o", tmp_path / "link.json")
    status = (tmp_path / "real.json").stat()
    assert status.st_size and status.st_mode & 0o777 == 0o600
