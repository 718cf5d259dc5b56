"""Files that are not the run that the user means, and kernels whose recorded end cannot be right."""

import gzip
import json
import os
import shutil

import pytest

from support import SAMPLES, public, report, run
from support.scene import flat
from support.scene_files import kineto, nsys

DAY_S = 86_400
SOME_DATE_S = 1_780_000_000
REPLAY = 77


def codes(result):
    return [notice["code"] for notice in result["notices"]]


def errors(result):
    return [check["message"] for check in result["checks"] if check["status"] == "error"]


def gate(baseline, candidate, *options, status=0):
    return report("calibrate", "--baseline", baseline, candidate, "--max-ratio", 1.05, *options, status=status)


def export_with_report(folder, newer_s, report_bytes=6):
    folder.mkdir()
    export = nsys(folder / "run", flat(steps=5, Linear=100))
    with (recorded := export.with_suffix(".nsys-rep")).open("wb") as file:
        file.truncate(report_bytes)
    os.utime(export, (SOME_DATE_S, SOME_DATE_S))
    os.utime(recorded, (SOME_DATE_S + newer_s, SOME_DATE_S + newer_s))
    return export


def test_a_stale_export_gives_no_verdict_on_either_side_or_once_stored(tmp_path):
    fresh, stale = export_with_report(tmp_path / "fresh", -5), export_with_report(tmp_path / "stale", 30)
    run("modules", stale, "-o", stored := tmp_path / "baseline.json")
    for sides in ((fresh, stale), (fresh, stale.parent), (stale, fresh), (stored, fresh)):
        (message,) = errors(gate(*sides, status=3))
        assert "nsys export --type sqlite --output run.sqlite --force-overwrite true run.nsys-rep" in message
    assert "stale_export" in codes(report("calibrate", "--baseline", fresh, stale))


@pytest.mark.parametrize(("newer_s", "report_bytes"), [(5, 6), (30, 10**9)])
def test_a_copy_that_stamped_the_report_last_is_not_stale(tmp_path, newer_s, report_bytes):
    export = export_with_report(tmp_path / "copy", newer_s, report_bytes)
    assert "stale_export" not in codes(gate(export, export))


def ranks_started_at(folder, *starts_s):
    for rank, start_s in enumerate(starts_s):
        scene = flat(steps=5, Linear=100)
        scene.allocate(1, 1024)
        kineto(folder / f"worker{rank}", scene, rank=rank, baseTimeNanoseconds=start_s * 10**9)
    return folder


@pytest.mark.parametrize("start_s", [SOME_DATE_S, 0])
@pytest.mark.parametrize("apart_s", [150, DAY_S])
def test_ranks_of_different_runs_give_no_verdict(tmp_path, start_s, apart_s):
    whole = ranks_started_at(tmp_path / "whole", start_s, start_s, start_s)
    mixed = ranks_started_at(tmp_path / "mixed", start_s, start_s + apart_s, start_s + apart_s)
    run("modules", mixed, "-o", stored := tmp_path / "baseline.json")
    for sides in ((whole, mixed), (stored, whole)):
        result = gate(*sides, "-j1", status=3)
        (found,) = (notice for notice in result["notices"] if notice["code"] == "ranks_of_other_runs")
        assert found["figures"] == {"ranks": [0], "others": [1, 2], "apart_s": apart_s}
        gate(*sides, "-j1", "--ranks", "1,2")


def test_the_memory_gate_gives_none_either(tmp_path):
    whole = ranks_started_at(tmp_path / "whole", SOME_DATE_S, SOME_DATE_S)
    mixed = ranks_started_at(tmp_path / "mixed", SOME_DATE_S, SOME_DATE_S + DAY_S)
    run("memory", mixed, "-o", stored := tmp_path / "mixed.json")
    for baseline, candidate in ((whole, mixed), (mixed, whole), (stored, whole)):
        (message,) = errors(report("memory", "--baseline", baseline, candidate, "--max-ratio", 1.05, status=3))
        assert "1 day, 0:00:00 apart" in message
    # A comparison stores its candidate, which is sound here.
    run("memory", "--baseline", mixed, whole, "-o", stored)
    run("memory", "--baseline", stored, whole, "--max-ratio", 1.05)


@pytest.mark.parametrize("starts_s", [(SOME_DATE_S, SOME_DATE_S + 30), (SOME_DATE_S, 0)])
def test_clocks_that_differ_a_little_or_have_no_date_are_one_run(tmp_path, starts_s):
    folder = ranks_started_at(tmp_path, *starts_s)
    assert "ranks_of_other_runs" not in codes(gate(folder, folder))


def test_exports_that_count_from_their_own_starts_are_one_run(tmp_path):
    for rank, late_ns in enumerate((0, 300 * 10**9)):
        scene = flat(steps=5, Linear=100)
        for item in (*scene.ranges, *scene.work):
            item.start, item.end = item.start + late_ns, item.end + late_ns
        for work in scene.work:
            work.launch += late_ns
        nsys(tmp_path / f"rank{rank}", scene)
    assert "ranks_of_other_runs" not in codes(report("modules", tmp_path))


@pytest.mark.parametrize("name", ["ascend/qwen3_tables", "models/megatron_tp2", "pipelines/uneven_stages"])
def test_the_ranks_of_real_jobs_are_one_run(name):
    assert "ranks_of_other_runs" not in codes(report("modules", public(name), "--structure", "marks"))


def test_the_timeline_of_an_earlier_release_is_not_a_rank(tmp_path):
    folder = public("cases/own_timeline_as_rank/run")
    result = report("modules", folder)
    assert (len(result["tables"]["ranks"]), result["summary"]["wall_ns"]) == (1, pytest.approx(2.2e6, rel=0.05))
    shutil.copyfile(folder / "trace.json", tmp_path / "trace.json")
    indented = json.dumps(json.loads((folder / "both.json").read_text()), indent=2, sort_keys=True)
    (tmp_path / "both.json.gz").write_bytes(gzip.compress(indented.encode()))
    assert report("modules", tmp_path)["tables"] == result["tables"]
    assert "msprof-cli wrote" in run("modules", folder / "both.json", status=3).stderr


@pytest.mark.parametrize("capture", ["kineto", "nsys", "ascend"])
def test_our_outputs_beside_a_capture_change_nothing(tmp_path, capture):
    if capture == "ascend":
        shutil.copytree(SAMPLES / "pair/npu", tmp_path, dirs_exist_ok=True)
    else:
        {"kineto": kineto, "nsys": nsys}[capture](tmp_path / "run1", flat(Linear=100))
    expected = report("modules", tmp_path, "-j1")["tables"]
    for name in ("both.json", "both.json", "view.json.gz"):
        run("timeline", tmp_path, "-j1", "-o", tmp_path / name)
    run("modules", tmp_path, "-j1", "-o", tmp_path / "run2.json", "-o", tmp_path / "report_rank0.json")
    (tmp_path / "report.json.gz").write_bytes(gzip.compress((tmp_path / "run2.json").read_bytes()))
    assert report("modules", tmp_path, "-j1")["tables"] == expected


def kernels_at(path, *kernels):
    """Each is a name, a start and a duration in microseconds, and perhaps more arguments."""
    events = [
        {"ph": "X", "cat": "kernel", "name": name, "pid": 0, "tid": 7, "ts": 1000 + start, "dur": duration}
        | {"args": {"device": 0, "stream": 7} | dict(*more)}
        for name, start, duration, *more in kernels
    ]
    replay = {"ph": "X", "cat": "cuda_runtime", "name": "cudaGraphLaunch", "pid": 1, "tid": 1, "ts": 990, "dur": 5}
    if any("correlation" in event["args"] for event in events):
        events.append(replay | {"args": {"correlation": REPLAY}})
    path.write_text(json.dumps({"traceEvents": events}))
    return path


def test_a_kernel_that_overruns_its_stream_does_not_set_the_mean():
    result = report("modules", public("cases/rocm_overrun/trace.json"))
    assert result["summary"]["device_ns"] == 500_000
    assert "overrunning_kernels" in codes(result) and "overlapping_kernels" not in codes(result)


SHORT_THREE = [("b", 100, 10), ("b", 110, 10), ("b", 120, 10)]
TWO_CALLS = [("a", 0, 100), ("b", 100, 10), ("a", 200, 100)]


@pytest.mark.parametrize(
    ("kernels", "total_us", "mended"),
    [
        pytest.param([("a", 0, 9000), *SHORT_THREE], 130, 1, id="its only call"),
        pytest.param([("a", 0, 9000), ("c", 50, 9900), *SHORT_THREE], 130, 2, id="two in a row"),
        pytest.param([*TWO_CALLS, ("a", 400, 9000), ("b", 900, 10)], 320, 1, id="idle time follows"),
        pytest.param([("a", 0, 400), ("b", 100, 380), ("c", 150, 400)], 1180, 0, id="early launches"),
        pytest.param([("a", 0, 400), *SHORT_THREE[:2]], 420, 0, id="two beside a long one"),
        pytest.param([*TWO_CALLS, ("a", 400, 150), ("b", 450, 10)], 370, 0, id="one beside a usual one"),
        pytest.param([("a", 0, 9000, {"stream": 8}), *SHORT_THREE], 9030, 0, id="another stream"),
        pytest.param([("a", 0, 9000, {"device": 1}), *SHORT_THREE], 9030, 0, id="another device"),
        pytest.param([("a", 0, 9000, {"correlation": REPLAY}), *SHORT_THREE], 9030, 0, id="a graph's node"),
    ],
)
def test_which_ends_are_mended(tmp_path, kernels, total_us, mended):
    result = report("modules", kernels_at(tmp_path / "trace.json", *kernels))
    counts = [notice["figures"]["count"] for notice in result["notices"] if notice["code"] == "overrunning_kernels"]
    assert (result["tables"]["ranks"][0]["compute_ns"], sum(counts)) == (total_us * 1000, mended)


def test_an_ascend_stream_keeps_its_times(tmp_path):
    rows = [f"{name},MatMul,2,{1000 + start},{duration}" for name, start, duration in [("a", 0, 9000), *SHORT_THREE]]
    (table := tmp_path / "kernel_details.csv").write_text(
        "\n".join(["Name,Type,Stream ID,Start Time(us),Duration(us)", *rows, ""])
    )
    assert report("modules", table)["tables"]["ranks"][0]["compute_ns"] == 9_030_000


def test_a_device_whose_id_is_no_number_still_gives_its_name(tmp_path):
    trace = kineto(tmp_path / "gpu", flat(Linear=100), deviceProperties=[{"id": [], "name": "A100"}])
    assert report("modules", trace)["tables"]["ranks"][0]["device"] == "A100"
