"""The figures of a comparison, against truth files and real captures."""

import json
from collections import Counter

import pytest

from support import SAMPLES, public, report, run
from support.scene import flat, repeated
from support.scene_files import ascend, kineto, nsys

PAIR = SAMPLES / "pair"
TRUTH = json.loads((PAIR / "truth.json").read_text())


def calibrate(baseline, candidate, *options):
    found = report("calibrate", "--baseline", baseline, candidate, *options)
    summary, tables = found["summary"], found["tables"]
    for table in ("modules", "categories", "ops", "kernels"):
        mean = sum(row["diff_ns"] for row in tables[table]) / summary["ranks"]
        assert mean == pytest.approx(summary["candidate_ns"] - summary["baseline_ns"], abs=1e-3), table
    assert sum(row["diff_ns"] for row in tables["causes"]) == pytest.approx(summary["wall_diff_ns"], abs=1e-3)
    return found


def per_step(found, side, rank):
    rows = [row for row in found["tables"]["modules"] if row["rank"] == rank and row[f"{side}_self_ns"]]
    return {(row["phase"], row[f"{side}_path"]): row[f"{side}_self_ns"] for row in rows}


def test_every_figure_and_pair_of_the_synthetic_sample():
    found = calibrate(PAIR / "gpu.sqlite", PAIR / "npu")
    for side, vendor in (("baseline", "gpu"), ("candidate", "npu")):
        for rank, times in enumerate(TRUTH[vendor]):
            expected = {tuple(key.split(":")): ns / TRUTH["steps"][vendor] for key, ns in times.items() if ns}
            assert per_step(found, side, rank) == pytest.approx(expected, rel=1e-12)
    paths = {(row["baseline_path"], row["candidate_path"]) for row in found["tables"]["modules"]}
    assert paths - {("(no module)",) * 2} == {tuple(pair) for pair in TRUTH["pairs"]}


@pytest.mark.parametrize(
    ("baseline", "candidate"),
    [
        ("kineto/bert_h100.json.gz", "kineto/bert_mi300.json.gz"),
        ("kineto/qwen_h100.json.gz", "kineto/qwen_mi300.json.gz"),
        ("ascend/alexnet_db_level0", "ascend/alexnet_db_level1"),
        ("ascend/alexnet_text_level1", "ascend/alexnet_db_level1"),
    ],
)
@pytest.mark.sweep(1)
def test_real_captures_of_one_model_match(baseline, candidate):
    assert calibrate(public(baseline), public(candidate))["summary"]["matched_share"] >= 0.99


@pytest.mark.parametrize(
    "name",
    [
        "nsys/cs336_fwdbwd_2025.sqlite",
        "nsys/cs336_2p7b_cudagraph.sqlite",
        "nsys/mpi_saxpy_2022.sqlite",
        "kineto/ddp_a100.json.gz",
        "kineto/gptoss_b200.json.gz",
        "ascend/alexnet_db_level1",
        "ascend/qwen3_tables",
        "ascend/msprof_matmul",
    ],
)
@pytest.mark.sweep(2)
def test_a_profile_against_itself_has_no_difference(name):
    found = calibrate(public(name), public(name))
    assert found["summary"]["ratio"] == found["summary"]["wall_ratio"] == 1
    assert not any(row["diff_ns"] for table in ("modules", "ops", "kernels") for row in found["tables"][table])
    assert found["tables"]["findings"] == []


@pytest.mark.parametrize(
    ("baseline", "candidate", "caveat"),
    [
        ("kineto/bert_h100.json.gz", "ascend/alexnet_db_level1", "Are they the same model"),
        ("kineto/resnet50_v100_2021.json.gz", "ascend/qwen3_tables", "Are they the same model"),
        ("nsys/2021_a.sqlite", "nsys/torch_tiny_2026.sqlite", "no module marks"),
    ],
)
@pytest.mark.slow
def test_unlike_captures_say_what_could_not_be_matched(baseline, candidate, caveat):
    # Of inferred modules, any two models share an embedding and a head.
    assert (calibrate(public(baseline), public(candidate))["summary"]["matched_share"] or 0) < 0.5
    shown = run("calibrate", "--baseline", public(baseline), public(candidate))
    assert caveat in shown.stderr and "kernel category" in shown.stdout
    assert max(map(len, shown.stdout.splitlines())) <= 80


def megatron(column, row, times, extra=None):
    def forward(scene):
        with scene.module("GPTModel"):
            for _ in range(2):
                with scene.module("TransformerLayer"), scene.module("MLP"):
                    scene.leaf(column, times[0], backward=times[1])
                    if extra:
                        scene.leaf(extra, 9, "Cast", "aten::to", backward=4)
                    scene.leaf(row, times[2], backward=times[3])

    return forward


@pytest.mark.parametrize("write", [nsys, kineto])
def test_a_megatron_training_pair_compares_exactly_in_both_phases(write, tmp_path):
    gpu = repeated(megatron("TEColumnParallelLinear", "TERowParallelLinear", (100, 210, 90, 170)), steps=3)
    npu = repeated(megatron("MindSpeedMC2ColumnParallelLinear", "RowParallelLinear", (130, 400, 80, 190), "Caster"), 2)
    found = calibrate(write(tmp_path / "gpu", gpu), ascend(tmp_path / "npu", npu))
    assert per_step(found, "baseline", 0) == {key: ns / 3 for key, ns in gpu.truth.items()}
    assert per_step(found, "candidate", 0) == {key: ns / 2 for key, ns in npu.truth.items()}
    differences = {
        (row["phase"], *((path or "").rpartition("/")[2] for path in (row["baseline_path"], row["candidate_path"]))): ns
        for row in found["tables"]["modules"]
        if (ns := row["diff_ns"])
    }
    assert differences == {
        ("forward", "TEColumnParallelLinear", "MindSpeedMC2ColumnParallelLinear"): 60_000,
        ("backward", "TEColumnParallelLinear", "MindSpeedMC2ColumnParallelLinear"): 380_000,
        ("forward", "TERowParallelLinear", "RowParallelLinear"): -20_000,
        ("backward", "TERowParallelLinear", "RowParallelLinear"): 40_000,
        ("forward", "", "Caster"): 18_000,
        ("backward", "", "Caster"): 8_000,
    }


def test_unequal_rank_counts_say_what_was_paired(tmp_path):
    candidate = ascend(tmp_path / "npu", flat(A=20), flat(A=30))
    found = calibrate(nsys(tmp_path / "gpu", flat(A=10)), candidate)
    assert [(row["baseline_rank"], row["ratio"]) for row in found["tables"]["ranks"]] == [(0, 2), (0, 3)]
    assert "candidate 1 against baseline 0" in found["warnings"][0]


def test_without_step_markers_on_one_side_the_basis_is_the_root_modules_calls(tmp_path):
    unmarked = flat(steps=5, A=30)
    unmarked.ranges = [span for span in unmarked.ranges if span.kind != "step"]
    summary = calibrate(nsys(tmp_path / "gpu", flat(steps=2, A=10)), ascend(tmp_path / "npu", unmarked))["summary"]
    assert (summary["basis"], summary["baseline_ns"], summary["candidate_ns"]) == ("root calls", 10_000, 30_000)


def test_ops_and_kernels_stand_next_to_their_counterparts(tmp_path):
    def model(*ops):
        def forward(scene):
            with scene.module("Block"):
                for op in ops:
                    scene.op(*op)

        return repeated(forward)

    gpu = model(("aten::linear", "nvjet_tst_128", 40), ("_C::silu_and_mul", "act_and_mul_kernel", 10))
    npu = model(("npu::npu_swiglu", "SwiGlu", 70), ("aten::linear", "MatMulV2", 30))
    tables = calibrate(nsys(tmp_path / "gpu", gpu), ascend(tmp_path / "npu", npu))["tables"]
    keys = "baseline_kernel", "candidate_kernel", "baseline_share", "candidate_share", "diff_ns"
    assert [tuple(row[key] for key in keys) for row in tables["kernels"]] == [
        ("act_and_mul_kernel", "SwiGlu", 0.2, 0.7, 60_000),
        ("nvjet_tst_128", "MatMulV2", 0.8, 0.3, -10_000),
    ]
    assert Counter(row["baseline_op"] == row["candidate_op"] for row in tables["ops"]) == {True: 1, False: 1}
