"""Files in odd places, files that are not ready or are broken, and input past a limit."""

import gzip
import shutil
import sqlite3
from contextlib import ExitStack, closing

import pytest

from support import report, run
from support.scene import Scene, flat
from support.scene_files import WRITERS, altered, ascend, file_of, kernel_table, kineto, nsys, self_times

SCENE = flat(Linear=10)


@pytest.mark.parametrize("write", WRITERS)
def test_odd_characters_links_and_their_loops(write, tmp_path):
    folder = tmp_path / "a b#c%20d?e=1&中文"
    write(folder / "run", SCENE)
    (folder / "loop").symlink_to(folder)
    (folder / "dangling").symlink_to("nowhere")
    (tmp_path / "link").symlink_to(folder)
    for path in (folder, tmp_path / "link"):
        assert self_times(report("modules", path)) == SCENE.truth


def test_a_folder_of_ranks_may_have_a_name_like_msprofs(tmp_path):
    for rank, name in enumerate(("z", "a")):
        (output := tmp_path / "PROF_runs" / name / "ASCEND_PROFILER_OUTPUT").mkdir(parents=True)
        (output.parent / f"profiler_info_{rank}.json").write_text("{}")
        kernel_table(output / "kernel_details", flat(A=rank + 1))
    ranks = report("modules", tmp_path / "PROF_runs")["tables"]["ranks"]
    assert [row["compute_ns"] for row in ranks] == [3000, 6000]


def test_renamed_rank_folders_keep_their_ranks_and_a_second_capture_is_named(tmp_path):
    ascend(tmp_path, flat(A=1), flat(A=2))
    (tmp_path / "node_0_ascend_pt").rename(tmp_path / "z")
    assert [row["compute_ns"] for row in report("modules", tmp_path)["tables"]["ranks"]] == [3000, 6000]
    shutil.copytree(tmp_path / "z", tmp_path / "again")
    assert "two captures of rank 0" in run("modules", tmp_path, status=3).stderr


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[: len(data) // 2], "cut short|not valid JSON"),
        (lambda data: b"\x89PNG" * 9, "not a profile"),
        (lambda data: gzip.compress(data)[:-20], "cut short"),
        (lambda data: b'{"traceEvents":' + b"[" * 100_000, "nested too deeply"),
    ],
)
def test_a_broken_file_is_named_with_the_cause(write, damage, cause, tmp_path):
    path = file_of(write(tmp_path / "run", SCENE))
    path.write_bytes(damage(path.read_bytes()))
    said = run("modules", path, status=3).stderr
    assert str(path) in said and any(words in said for words in cause.split("|"))


def test_a_missing_path_and_a_missing_column(tmp_path):
    assert "no such file" in run("modules", tmp_path / "gone", status=3).stderr
    path = altered(nsys(tmp_path / "run", SCENE), "ALTER TABLE CUPTI_ACTIVITY_KIND_KERNEL DROP COLUMN correlationId")
    assert "lacks the column correlationId" in run("modules", path, status=3).stderr


def test_bad_rows_are_counted_and_the_rest_is_right(tmp_path):
    script = """UPDATE TASK SET endNs = NULL WHERE rowid = 1; UPDATE TASK SET endNs = startNs - 1 WHERE rowid = 2;
        UPDATE COMPUTE_TASK_INFO SET name = 999 WHERE rowid = 3"""
    found = report("modules", altered(ascend(tmp_path, flat(steps=5, Linear=10)), script))
    assert self_times(found) == {("forward", "Model/Linear"): 30_000}
    assert [warning.rpartition(" ")[2] for warning in found["warnings"][:2]] == ["2.", "1."]
    assert "incomplete: steps 0-1" in found["warnings"][2]


def test_a_kernel_whose_task_is_lost_is_counted(tmp_path):
    found = report("modules", altered(ascend(tmp_path, SCENE), "DELETE FROM TASK WHERE rowid = 2"))
    assert found["warnings"] == [
        "Kernels left out because the file has no times for them: 1.",
        "Left out as incomplete: step 1, with 1 kernel lost or cut off.",
    ]


@pytest.mark.parametrize("mode", ["WAL", "DELETE"])
def test_a_database_that_is_still_being_written(mode, tmp_path):
    path = nsys(tmp_path / "run", SCENE)
    with closing(sqlite3.connect(path, isolation_level=None)) as writer:
        writer.executescript(f"PRAGMA journal_mode = {mode}; PRAGMA cache_size = 1")
        writer.execute("UPDATE CUPTI_ACTIVITY_KIND_KERNEL SET end = end + 1")
        writer.execute("BEGIN")
        writer.execute("INSERT INTO StringIds VALUES (999, zeroblob(1000000))")
        before = {file: file.read_bytes() for file in tmp_path.iterdir()}
        if mode == "WAL":
            assert self_times(report("modules", path)) == {("forward", "Model/Linear"): 30_003}
        else:
            assert "still being written" in run("modules", path, status=3).stderr
        assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_an_nsys_report_is_exported_if_nsys_is_there(tmp_path, monkeypatch):
    """The `nsys` here is a stand-in, which copies a file to the --output that it is given."""
    (path := tmp_path / "run.nsys-rep").write_bytes(b"NVIDIA")
    (programs := tmp_path / "bin").mkdir()
    copy, export = shutil.which("cp"), nsys(programs / "export", SCENE)
    monkeypatch.setenv("PATH", str(programs))
    assert f"nsys export --type sqlite --output {tmp_path}/run.sqlite {path}" in run("modules", path, status=3).stderr
    (programs / "nsys").write_text(f'#!/bin/sh\n{copy} "{export}" "$5"\n')
    (programs / "nsys").chmod(0o755)
    assert self_times(report("modules", path)) == SCENE.truth
    assert sorted(tmp_path.iterdir()) == [programs, path]


def test_a_gzip_that_expands_without_end_is_refused(tmp_path):
    (path := tmp_path / "trace.json.gz").write_bytes(
        gzip.compress(b'{"traceEvents":[') + gzip.compress(b" " * 2**24) * 999
    )
    assert "--limit gzip-ratio=" in run("modules", path, status=3).stderr


def test_a_limit_can_be_changed(tmp_path):
    scene = Scene()
    with ExitStack() as stack:
        for _ in range(30):
            stack.enter_context(scene.module("M"))
        scene.launch("gemm", 1)
    path = kineto(tmp_path / "deep", scene)
    assert "--limit depth=" in run("modules", path, "--limit", "depth=20", status=3).stderr
    assert self_times(report("modules", path, "--limit", "depth=30")) == scene.truth


def test_an_output_may_not_replace_any_file_of_the_capture(tmp_path):
    (note := ascend(tmp_path, SCENE) / "node_0_ascend_pt" / "profiler_info_0.json").write_text("{}")
    run("modules", tmp_path, "-o", note, status=2)
    assert note.read_text() == "{}"


def test_inspect_names_each_hole_and_no_host(tmp_path):
    scene = Scene()
    scene.launch("gemm", 5)
    path = kineto(tmp_path / "secret-host_1.pt.trace.json", scene)
    holes = {row["what"]: row["remedy"] for row in report("inspect", path)["tables"]["holes"]}
    assert holes.keys() == {"modules", "ops", "steps"} and "with_stack=True" in holes["modules"]
    assert not any("secret" in run("inspect", path, "--format", form).output for form in ("table", "json"))
