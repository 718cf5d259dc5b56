"""Work and efficiency, against sums taken from the files, a peer's published results and the cube's own counters."""

import gzip
import json
import math

import pandas as pd
import pytest

import msprof_cli
from support import ROOT, SAMPLES, public, report, run

PARTS = ["work_ns", "hardware_ns", "efficiency_ns", "unexplained_ns"]
QWEN3 = "ascend/qwen3_tables/rank_0_ascend_pt"


def rows_of(profile, category, **options):
    rows = msprof_cli.modules(profile, **options).tables["efficiency"]
    return rows[rows["category"] == category]


@pytest.mark.parametrize("name", ["qwen_h100", "bert_h100", "bert_mi300", "timesformer_h100"])
@pytest.mark.sweep(2)
def test_matmul_flops_are_those_of_a_plain_sum_over_the_files_ops(name):
    path, expected = public(f"kineto/{name}.json.gz"), 0
    for event in json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]:
        if event.get("name") in ("aten::mm", "aten::addmm", "aten::bmm") and event["cat"] == "cpu_op":
            left, right = event["args"]["Input Dims"][event["name"] == "aten::addmm" :][:2]
            expected += 2 * math.prod(left) * right[-1]
    assert rows_of(path, "matmul")["flops"].sum() == expected > 0


@pytest.mark.parametrize(("name", "calls", "gflop"), [("bert_h100", 4, 0.163), ("qwen_mi300", 24, 245.745)])
def test_attention_agrees_with_tracelens(name, calls, gflop):
    rows = rows_of(public(f"kineto/{name}.json.gz"), "attention")
    assert (rows["calls"].sum(), round(rows["flops"].sum() / 1e9, 3)) == (calls, gflop)


def test_a_convolution_has_its_flops():
    # TimeSformer embeds 8 x 16 frames of 224 x 224 in patches of 16 x 16.
    rows = rows_of(public("kineto/timesformer_h100.json.gz"), "convolution")
    assert rows["flops"].sum() == 2 * (128 * 768 * 14 * 14) * (3 * 16 * 16)


def test_the_formulas_agree_with_the_cubes_counters():
    (path,) = public(QWEN3).rglob("kernel_details.csv")
    table, result = pd.read_csv(path), msprof_cli.modules(public(QWEN3))
    rows = result.tables["efficiency"]
    assert result.summary["chip"] == "910B4 at 1650 MHz"
    matmuls = rows[rows["category"] == "matmul"]
    assert matmuls["flops"].sum() == 10_823_317_585_920
    assert round(matmuls["ideal_ns"].sum() / matmuls["total_ns"].sum(), 2) == 0.69
    for category, op_type, least in (("matmul", "MatMulV.", 0.87), ("attention", "FlashAttentionScore", 0.8)):
        busy_us = table["aic_mac_time(us)"][table["Type"].str.fullmatch(op_type)].sum()
        assert least < rows["flops"][rows["category"] == category].sum() / (busy_us * 20 * 1650 * 8192) <= 1
    assert matmuls["pipe"].isin(["cube", "load"]).all()
    assert (rows["peak_share"].dropna() <= 1).all()
    assert rows["peak_share"][rows["bound"] == "over peak"].isna().all()


@pytest.mark.parametrize(("name", "chip"), [("ascend/alexnet_db_level1", "910B2"), ("ascend/mlp_text_2026", "910B3")])
def test_an_ascend_part_is_known_by_its_cores_and_clock(name, chip):
    result = report("modules", public(name))
    assert result["summary"]["chip"] == chip
    assert any(row["pipe"] for row in result["tables"]["efficiency"])


def test_paged_attention_has_no_work_and_a_replay_has_its_captures():
    folder = public("serving/sglang_qwen3_decode")
    assert rows_of(folder, "attention")["flops"].isna().all()
    assert "1,32,6144,4096" in set(rows_of(folder, "matmul")["shape"])
    assert msprof_cli.modules(folder).summary["mfu_share"] is None


def test_with_an_unknown_chip_rates_are_still_shown(tmp_path):
    text = gzip.decompress(public("kineto/bert_h100.json.gz").read_bytes()).decode()
    (path := tmp_path / "a.json").write_text(text.replace("H100 80GB HBM3", "H100 PCIe"))
    rows = rows_of(path, "matmul")
    assert rows["tflops"].notna().all() and rows["peak_share"].isna().all()
    assert rows_of(path, "matmul", chip="a100")["peak_share"].notna().all()
    summary = report("calibrate", "--baseline", path, public("kineto/bert_mi300.json.gz"))["summary"]
    assert (summary["hardware_ns"], summary["efficiency_ns"]) == (0, 0)
    run("modules", path, "--chip", "H1000", status=2)


@pytest.mark.parametrize("model", ["bert", "qwen", "timesformer"])
@pytest.mark.sweep(1)
def test_one_model_on_two_gpus_does_the_same_work(model, tmp_path):
    before, after = (public(f"kineto/{model}_{gpu}.json.gz") for gpu in ("h100", "mi300"))
    run("modules", before, "-o", stored := tmp_path / "baseline.json")
    result = msprof_cli.calibrate(stored, after)
    rows = result.tables["modules"]
    assert rows[PARTS].sum(axis=1).tolist() == pytest.approx(rows["diff_ns"].tolist())
    shares = rows[PARTS].abs().sum() / rows["diff_ns"].abs().sum()
    assert shares["work_ns"] < 0.05
    assert not result.tables["findings"]["advice"].str.contains("torch_npu|TASK_QUEUE").any()
    if model == "timesformer":
        assert shares["unexplained_ns"] < 0.1
        shapes = result.tables["shapes"].set_index("candidate_shape")[["baseline_ns", "candidate_ns"]]
        expected = {
            "37632,8,8,64": [0.49, 13.71],
            "37632,8,64,8": [1.30, 3.36],
            "96,3137,3137,64": [22.82, 14.55],
            "96,3137,64,3137": [20.39, 9.72],
        }
        assert {shape: (shapes.loc[shape] / 1e6).round(2).tolist() for shape in expected} == expected
        # Before the step's first copy, the host takes 218 ms on the H100 and 269 ms on the MI300X.
        assert [finding.kind for finding in result.findings[:2]] == ["host_bound", "misaligned"]
        assert result.findings[1].figures["shape"] == "batch 37632, M 8, N 8, K 64"


def test_other_work_is_said_first():
    sides = public("kineto/qwen_h100.json.gz"), public("ascend/qwen3_tables")
    shown = " ".join(run("calibrate", "--baseline", *sides).stdout.split())
    assert shown.startswith("The two sides do different work") and "only the candidate runs backward" in shown
    assert "could be won back" not in shown


def test_a_phase_that_only_one_side_runs_is_all_work(tmp_path):
    baseline = simulated(tmp_path / "a", "--chip", "H100", "--mode", "inference")
    candidate = simulated(tmp_path / "b", "--chip", "910B4", "--mode", "training")
    rows = report("calibrate", "--baseline", baseline, candidate)["tables"]["modules"]
    backward = [row for row in rows if row["phase"] == "backward" and row["work_ns"]]
    assert backward
    assert {row[part] for row in backward for part in ("hardware_ns", "efficiency_ns")} == {0}


def simulated(folder, *options):
    run("simulate", "model", "--layers", 4, "--tp", 1, "--noise", 0, *options, "-o", folder)
    return folder


@pytest.mark.parametrize(
    ("baseline_chip", "options", "part"),
    [
        ("910B2", ("--chip", "910B2", "--batch", 2), "work_ns"),
        ("A100", ("--chip", "A100", "--batch", 2), "work_ns"),
        ("910B1", ("--chip", "910B4"), "hardware_ns"),
        ("H100", ("--chip", "910B4"), "hardware_ns"),
        ("910B2", ("--chip", "910B2", "--slow-module", "SiluAndMul=20"), "efficiency_ns"),
    ],
)
@pytest.mark.sweep(3)
def test_what_was_planted_is_most_of_the_difference(tmp_path, baseline_chip, options, part):
    sides = simulated(tmp_path / "a", "--chip", baseline_chip), simulated(tmp_path / "b", *options)
    summary = report("calibrate", "--baseline", *sides)["summary"]
    assert 0.75 < summary[part] / summary["diff_ns"] < 1.35
    assert sum(summary[name] for name in PARTS) == pytest.approx(summary["diff_ns"])


def test_the_demos_largest_difference_is_its_first_finding():
    first = report("calibrate", "--baseline", SAMPLES / "demo/gpu", SAMPLES / "demo/npu")["tables"]["findings"][0]
    assert (first["kind"], first["path"].rpartition("/")[2]) == ("less_efficient", "SiluAndMul")


def test_against_a_baseline_of_version_1_all_is_unexplained():
    summary = report("calibrate", "--baseline", ROOT / "tests/stored/baseline_v1.json", SAMPLES / "demo/npu")["summary"]
    assert summary["unexplained_ns"] == pytest.approx(summary["diff_ns"])
