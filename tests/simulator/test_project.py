"""`simulate project`: against the simulator's own job on the other chip, by hand, and across two real GPUs."""

import json
import runpy

import pytest

from support import ROOT, SAMPLES, public, report, run
from support.scene import repeated
from support.scene_files import kineto

JOB = ("--layers", 2, "--tp", 1, "--noise", 0)


def project(profile, chip, *options):
    return report("simulate", "project", profile, "--chip", chip, *options)


@pytest.mark.parametrize(("source", "target", "output"), [("A100", "910B2", "--chrome"), ("910B2", "H100", "-o")])
@pytest.mark.sweep(1)
def test_a_job_projected_is_like_that_job_on_the_other_chip(tmp_path, source, target, output):
    run("simulate", "model", "--chip", source, *JOB, output, tmp_path / "source")
    run("simulate", "model", "--chip", target, *JOB, "-o", tmp_path / "real", "--slow-module", "SiluAndMul=10")
    result = project(tmp_path / "source", target, "-o", tmp_path / "reference")
    truth = json.loads((tmp_path / "real/truth.json").read_text())
    matmuls = [row for row in result["tables"]["modules"] if row["path"].endswith("Linear")]
    assert len(matmuls) == 4
    for row in matmuls:
        expected = truth["ranks"][0]["self_ns"][f"forward:{row['path']}"] / truth["steps"]
        assert row["low_ns"] < row["projected_ns"] == pytest.approx(expected, rel=0.02)
    assert sum(row["projected_ns"] for row in result["tables"]["modules"]) == pytest.approx(
        result["summary"]["projected_ns"]
    )

    compared = report("calibrate", "--baseline", tmp_path / "reference", tmp_path / "real")
    assert compared["summary"]["baseline_ns"] == pytest.approx(result["summary"]["projected_ns"])
    assert compared["tables"]["findings"][0]["path"].endswith("SiluAndMul")
    assert (
        "--overwrite"
        in run(
            "simulate", "project", tmp_path / "source", "--chip", target, "-o", tmp_path / "reference", status=2
        ).stderr
    )


def test_a_slower_host_leaves_the_device_idle(tmp_path):
    def step(scene):
        for _ in range(20):
            scene.wait(95)
            scene.op("aten::mm", "gemm_bf16", 10)

    path = kineto(tmp_path / "trace", repeated(step))
    trace = json.loads(path.read_text())
    for event in trace["traceEvents"]:
        if event["name"] == "aten::mm":
            event["args"] |= {"Input Dims": [[64, 64], [64, 64]], "Input type": ["c10::BFloat16"] * 2}
    path.write_text(json.dumps(trace))
    summary = project(path, "910B2", "--from-chip", "A100")["summary"]
    # A launch comes every 100 us, and the chip files have Ascend's host take twice as long.
    assert summary["measured_wall_ns"] == pytest.approx(20 * 100_000, rel=0.02)
    assert summary["projected_wall_ns"] == pytest.approx(20 * 200_000, rel=0.02)
    # That host is assumed, so the range is not that of the kernels alone.
    assert summary["low_wall_ns"] < 20 * 110_000 and summary["high_wall_ns"] > 20 * 380_000


SAME_CHIP = {
    "kineto/qwen_h100.json.gz": "H100",
    "ascend/alexnet_db_level1": "910B2",
    "kineto/timesformer_mi300.json.gz": "MI300X",
    "kineto/bert_h100.json.gz": "H100",
}


@pytest.mark.parametrize("name", SAME_CHIP)
@pytest.mark.sweep(2)
def test_a_capture_projected_onto_its_own_chip_is_as_measured(name):
    summary = project(public(name), SAME_CHIP[name], "--from-chip", SAME_CHIP[name])["summary"]
    measured = report("modules", public(name))["summary"]
    assert summary["projected_ns"] == pytest.approx(measured["device_ns"], rel=0.005)
    assert summary["projected_wall_ns"] == pytest.approx(measured["wall_ns"], rel=0.005)


def test_a_wait_for_a_late_rank_stays_on_another_chip():
    result = project(public("ascend/alexnet_db_level1"), "H100", "--ranks", 0)
    (gradients,) = (
        row for row in result["tables"]["modules"] if (row["path"], row["phase"]) == ("(no module)", "backward")
    )
    # The profiler's own transit time for these calls is 4.0 ms, of about 100.
    assert -10e6 < gradients["diff_ns"] < 0


def test_each_real_pair_is_projected_well_with_figures_from_the_others():
    table, _ = runpy.run_path(ROOT / "benchmarks/fit_mi300x.py")["left_out_in_turn"](
        public("kineto/qwen_h100.json.gz").parent
    )
    assert table["error"].abs().mean() < min(0.25, table["unchanged"].abs().mean())
    assert table["real"].between(table["low"], table["high"]).sum() >= 5


def test_a_range_that_holds_the_measurement_leads():
    capture = public("kineto/bert_h100.json.gz")
    assert "cannot say which chip is faster" in " ".join(
        run("simulate", "project", capture, "--chip", "MI300X").stdout.split()
    )
    assert project(public("kineto/timesformer_h100.json.gz"), "V100")["summary"]["differs"]


def test_a_capture_without_shapes_is_refused():
    said = run("simulate", "project", SAMPLES / "pair/gpu.sqlite", "--chip", "910B2", status=3).stderr
    assert "record_shapes=True" in said
