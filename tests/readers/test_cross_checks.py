"""Lost and doubled records, stray files and archives, and what kernels are."""

import io
import json
import os
import shutil
import sqlite3
import tarfile
import zipfile

import pytest

from support import ROOT, SAMPLES, public, report, run
from support.bare import bare
from support.scene import flat, repeated
from support.scene_files import altered, kernel_table, kineto, nsys

DOUBTS = {
    *("incomplete_steps", "lost_kernels", "overlapping_kernels", "doubled_work", "kernels_not_in_table"),
    *("table_shorter_than_summary", "tasks_without_info", "ranks_missing_from_world", "files_passed_over"),
}


def codes(result):
    return [notice["code"] for notice in result["notices"]]


def copied(source, target):
    shutil.copytree(source, target, copy_function=shutil.copyfile)
    for folder in (target, *target.rglob("*/")):
        folder.chmod(0o755)
    return target


def device_ns(*arguments):
    return report("modules", *arguments)["summary"]["device_ns"]


@pytest.mark.parametrize("folder", ["nsys", "kineto", "ascend", "serving"])
@pytest.mark.sweep(1)
def test_no_whole_capture_is_doubted(folder):
    not_whole = ("emitnvtx", "empty", "tensorrt")
    for path in sorted(public(folder).iterdir()):
        if not path.name.startswith(not_whole):
            assert not DOUBTS & {*codes(report("modules", path, "--structure", "marks"))}, path


@pytest.fixture
def alexnet(tmp_path):
    rank = sorted(public("ascend/alexnet_text_level1").iterdir())[0]
    return copied(rank, tmp_path / "rank"), next((tmp_path / "rank").rglob("kernel_details.csv"))


def test_a_table_that_ends_before_its_timeline_is_filled_from_there(alexnet):
    folder, table = alexnet
    whole = device_ns(folder)
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:100]))
    result = report("modules", folder)
    assert "kernels_not_in_table" in codes(result)
    assert result["summary"]["device_ns"] == pytest.approx(whole, rel=1e-4)


def test_a_lone_table_that_was_cut_is_caught_by_the_profilers_summary(tmp_path):
    source = public("ascend/qwen3_tables/rank_0_ascend_pt")
    (table,) = copied(source, folder := tmp_path / "rank").rglob("kernel_details.csv")
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:1500]))
    result = report("calibrate", "--baseline", source, folder, "--max-ratio", 1.05, status=3)
    assert "table_shorter_than_summary" in codes(result)
    assert not result["summary"]["comparable"]


@pytest.mark.parametrize("with_timeline", [True, False])
def test_an_extract_beside_the_table_does_not_replace_it(alexnet, with_timeline):
    folder, table = alexnet
    if not with_timeline:
        table.with_name("trace_view.json").unlink()
    whole = device_ns(folder)
    table.with_name("kernel_details - Copy.csv").write_text("".join(table.read_text().splitlines(keepends=True)[:20]))
    assert device_ns(folder) == whole


def test_a_table_that_was_exported_twice_in_slices_counts_once(tmp_path):
    header, *rows = kernel_table(tmp_path / "a", flat(steps=4, Linear=100)).read_text().splitlines(keepends=True)
    (folder := tmp_path / "PROF_1/mindstudio_profiler_output").mkdir(parents=True)
    for stamp in (20260101000000, 20260102000000):
        for number, part in enumerate((rows[:2], rows[2:])):
            (folder / f"op_summary_slice_{number}_{stamp}.csv").write_text("".join([header, *part]))
    result = report("modules", tmp_path / "PROF_1")
    assert (result["tables"]["ranks"][0]["kernels"], DOUBTS & {*codes(result)}) == (4, set())


def test_rows_that_a_file_has_twice_count_once(tmp_path):
    script = "INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL SELECT * FROM CUPTI_ACTIVITY_KIND_KERNEL"
    result = report("modules", altered(nsys(tmp_path / "a", flat(Linear=100)), script))
    assert (result["summary"]["device_ns"], codes(result)) == (100_000, ["doubled_work"])


def test_tasks_with_no_info_row_keep_their_time_and_launches_with_no_task_are_told(tmp_path):
    source = sorted(public("ascend/alexnet_db_level1").iterdir())[1]
    whole = device_ns(source)
    last = "(SELECT globalTaskId FROM COMPUTE_TASK_INFO LIMIT 40 OFFSET 60)"
    for script, code in (
        (f"DELETE FROM COMPUTE_TASK_INFO WHERE globalTaskId IN {last}", "tasks_without_info"),
        (
            f"DELETE FROM TASK WHERE connectionId IN (SELECT connectionId FROM TASK WHERE globalTaskId IN {last})",
            "lost_kernels",
        ),
    ):
        (path,) = copied(source, tmp_path / code).rglob("ascend_pytorch_profiler*.db")
        with sqlite3.connect(path) as database:
            database.execute(script)
        database.close()
        result = report("modules", path)
        assert code in codes(result)
        assert (result["summary"]["device_ns"] == pytest.approx(whole, rel=1e-3)) == (code == "tasks_without_info")


def test_two_runs_are_not_two_ranks(tmp_path):
    said = run("modules", public("cases/two_runs/runs"), status=3).stderr
    assert "host_11.1700000000" in said and "host_12.1800000000" in said
    later = flat(Linear=100)
    for item in (*later.ranges, *later.work):
        item.start, item.end = item.start + 10**11, item.end + 10**11
    for work in later.work:
        work.launch += 10**11
    kineto(tmp_path / "before", flat(Linear=100))
    kineto(tmp_path / "after", later)
    assert "two runs" in run("modules", tmp_path, status=3).stderr


def test_a_missing_or_empty_rank_is_named(tmp_path):
    assert "no trace of rank 2" in run("modules", public("cases/rank_missing/ranks")).stderr
    kineto(tmp_path / "a", flat(Linear=100), rank=0)
    (tmp_path / "b.json").write_text(json.dumps({"distributedInfo": {"rank": 1}, "traceEvents": []}))
    assert report("modules", tmp_path)["summary"]["missing_ranks"] == [1]


def test_two_processes_in_one_trace_are_refused():
    assert "each rank's own trace" in run("modules", public("cases/merged_ranks/merged.json"), status=3).stderr


def test_an_export_that_is_older_than_its_report_is_doubted(tmp_path):
    path = nsys(tmp_path / "run", flat(Linear=100))
    path.with_suffix(".nsys-rep").write_bytes(b"NVIDIA")
    assert "stale_export" not in codes(report("modules", tmp_path))
    os.utime(path, (0, 0))
    assert "stale_export" in codes(report("modules", path))


@pytest.mark.parametrize("form", ["zip", "tar", "gztar"])
@pytest.mark.sweep(2)
def test_an_archive_gives_what_its_folder_does_and_leaves_nothing_behind(tmp_path, monkeypatch, form):
    archive = shutil.make_archive(tmp_path / "npu", form, SAMPLES / "pair", "npu")
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    assert report("modules", archive)["tables"] == report("modules", SAMPLES / "pair/npu")["tables"]
    assert "archive-bytes" in run("modules", archive, "--limit", "archive-bytes=1000", status=3).stderr
    assert list(scratch.iterdir()) == []


def test_a_tar_of_one_table_is_that_table(tmp_path):
    table = kernel_table(tmp_path / "a", flat(Linear=100))
    with tarfile.open(archive := tmp_path / "table.bin", "w") as tar:
        tar.add(table, "table.csv")
    assert device_ns(archive) == 100_000


def test_an_archive_writes_nothing_outside_its_own_folder(tmp_path, monkeypatch):
    (scratch := tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    with zipfile.ZipFile(archive := tmp_path / "climbs.zip", "w") as zipped:
        zipped.writestr("../../../kernel_details.csv", "x")
    assert "leads out" in run("modules", archive, status=3).stderr
    with tarfile.open(archive := tmp_path / "links.tar", "w") as tar:
        link, file = tarfile.TarInfo("out"), tarfile.TarInfo("out/kernel_details.csv")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        tar.addfile(link)
        tar.addfile(file, io.BytesIO())
    run("modules", archive, status=3)
    archive.write_bytes(b"not an archive")
    assert "cannot be unpacked" in run("modules", archive, status=3).stderr
    assert all(path.is_relative_to(scratch) for path in tmp_path.rglob("*.csv"))


@pytest.mark.parametrize("write", [nsys, kineto, kernel_table])
@pytest.mark.sweep(1)
def test_a_name_that_is_not_utf8_is_read(tmp_path, write):
    path = write(tmp_path / "a", flat(Linear=100))
    (folder := tmp_path / os.fsdecode("性能".encode("gbk"))).mkdir()
    path = path.rename(folder / (os.fsdecode("数据".encode("gbk")) + path.suffix))
    outputs = [part for ending in ("json", "html", "xlsx", "db", "csv") for part in ("-o", tmp_path / f"out.{ending}")]
    for given in (path, folder):
        assert device_ns(given, *outputs, "--cache", tmp_path / "cache") == 100_000
        run("calibrate", "--baseline", given, given, "--max-ratio", 1.1)
    path.write_bytes(path.read_bytes()[:60])
    run("modules", path, status=3)


@pytest.mark.parametrize(
    ("path", "compute_us", "exposed_us"),
    [
        ("triton_named_like_collective/trace.json", 300, 50),
        ("acl_graph_names/npu", 600, 500),
        ("mc2_twin/npu", 1000, 0),
    ],
)
def test_what_is_communication(path, compute_us, exposed_us):
    result = report("modules", public(f"cases/{path}"))
    summary = result["summary"]
    assert (summary["compute_ns"], summary["exposed_comm_ns"]) == (compute_us * 1000, exposed_us * 1000)
    assert summary["device_ns"] == (compute_us + exposed_us) * 1000
    assert "other" not in {row["category"] for row in result["tables"]["categories"]}


def test_expert_dispatch_is_communication_on_both_vendors(tmp_path):
    folder = public("cases/ascend_moe_dispatch")
    causes = report("calibrate", "--baseline", folder / "gpu.json", folder / "npu")["tables"]["causes"]
    assert {row["diff_ns"] for row in causes} == {0}
    vendored = bare(
        tmp_path, ["void primus_turbo::intranode::dispatch<8, 1024>(int4*)", "void rocm::internode_ll::combine<7168>()"]
    )
    assert report("modules", vendored)["summary"]["exposed_comm_ns"] == 20_000


def test_the_recorded_collective_wins_over_the_kernels_name():
    timeline = report("modules", public("cases/allreduce_named_sendrecv/ranks"))["tables"]["timeline"]
    assert [row["peer_wait_ns"] for row in timeline] == [400_000] * 4 + [0] * 4


def test_an_old_timeline_keeps_the_kernels_whose_type_is_other():
    (rank,) = report("modules", public("ascend/timeline_only_2024"))["tables"]["ranks"]
    assert (rank["kernels"], round((rank["compute_ns"] + rank["comm_ns"] + rank["copy_ns"]) / 1000)) == (274, 1790)


def convolution(scene):
    scene.op("aten::cudnn_convolution", "sm80_xmma_gemm_f32f32_tf32f32", 30)
    scene.op("aten::mm", "sm80_xmma_gemm_f32f32_tf32f32", 20)
    scene.op("aten::_foreach_copy_", "void at::native::multi_tensor_apply_kernel<UnaryOpFunctor>()", 10)


def test_a_convolutions_gemm_and_a_foreach_copy_also_in_a_baseline_that_had_them_otherwise(tmp_path):
    path = kineto(tmp_path / "a", repeated(convolution))
    rows = report("calibrate", "--baseline", ROOT / "tests/stored/convolution_v1.json", path)["tables"]["categories"]
    found = {row["category"]: (row["baseline_ns"], row["candidate_ns"]) for row in rows}
    assert found == {"convolution": (30_000, 30_000), "matmul": (20_000, 20_000), "layout": (10_000, 10_000)}
