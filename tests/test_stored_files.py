"""Files that released versions wrote, kept unchanged in tests/stored. Each must open whole."""

import json
import shutil

import pytest

from support import ROOT, SAMPLES, report, run
from support.scene import Scene, repeated
from support.scene_files import kineto

STORED = ROOT / "tests/stored"


@pytest.mark.parametrize("name", ["pair_v2.json", "projection_v2.json"])
def test_a_baseline_of_version_2_is_stored_again_with_every_figure(name):
    stored = json.loads((STORED / name).read_text())
    again = report("modules", STORED / name)
    for table in ("modules", "details", "timeline", "gaps", "other_modules", "other_details"):
        for old, new in zip(stored["tables"][table], again["tables"][table], strict=True):
            assert old.items() <= new.items(), table


def test_a_baseline_of_version_2_passes_its_own_capture():
    result = report("calibrate", "--baseline", STORED / "pair_v2.json", SAMPLES / "pair/npu", "--max-ratio", 1.001)
    assert result["summary"]["ratio"] == 1


def test_a_database_with_tables_of_version_2_is_read_and_added_to(tmp_path):
    database = shutil.copy(STORED / "results_with_baseline_v2.db", tmp_path / "results.db")
    run("modules", SAMPLES / "pair/npu", "-o", database, "--label", "run=third")
    runs = report("history", database)["tables"]["runs"]
    assert [one["labels"] for one in runs] == [["run=first"], ["run=second"], ["run=third"]]
    assert len({one["device_ns"] for one in runs}) == 1


def test_a_fitted_chip_keeps_its_fit():
    def error(chip):
        return report("simulate", "check", SAMPLES / "demo/npu", "--chip", chip)["summary"]["mean_abs_error"]

    assert error(STORED / "fitted_v2.toml") < error("910B2")


def unmarked_repeats(scene, count=4, us=100):
    for _ in range(count):
        for kernel in ("gemm", "relu_kernel", "gemm_2", "softmax_kernel", "add_kernel"):
            scene.launch(kernel, us)
    return scene


@pytest.mark.parametrize(("us", "status"), [(100, 0), (120, 1)])
def test_a_baseline_of_version_1_that_found_no_steps_meets_the_whole_capture(tmp_path, us, status):
    """The first release stored it from this scene at 100 us. Today the period of its kernels gives four steps."""
    capture = kineto(tmp_path / "run", unmarked_repeats(Scene(), us=us))
    assert report("modules", capture)["tables"]["ranks"][0]["steps_used"] == [0, 1, 2, 3]
    arguments = "--baseline", STORED / "unmarked_v1.json", capture, "--max-ratio", 1.01
    summary = report("calibrate", *arguments, status=status)["summary"]
    assert (summary["baseline_ns"], summary["candidate_ns"]) == (20 * 100_000, 20 * us * 1000)


def test_a_baseline_opens_though_a_module_in_it_only_waited(tmp_path):
    def forward(scene):
        with scene.module("Model"):
            scene.leaf("Linear", 100)
        with scene.module("Logger"):
            scene.synchronise()

    capture = kineto(tmp_path / "run", repeated(forward))
    run("modules", capture, "-o", stored := tmp_path / "baseline.json")
    content = json.loads(stored.read_text())
    for table in ("modules", "module_steps"):  # As when the module was entered before the first step.
        content["tables"][table] = [row for row in content["tables"][table] if row["path"] != "Logger"]
    stored.write_text(json.dumps(content))
    assert "Logger" in {row["path"] for row in report("modules", stored)["tables"]["syncs"]}


def test_a_baseline_of_version_3_passes_its_own_capture():
    result = report("calibrate", "--baseline", STORED / "pair_v3.json", SAMPLES / "pair/npu", "--max-ratio", 1.001)
    assert (result["summary"]["ratio"], result["summary"]["wall_ratio"]) == (1, 1)
