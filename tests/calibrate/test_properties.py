"""What must hold on every real capture, under seeded changes whose effect is known."""

import random
import re
from collections import Counter
from functools import lru_cache

import pytest
from click.testing import CliRunner

from msprof_cli.cli.main import main
from msprof_cli.words import duration
from support import public, report, run
from support.changes import open_capture

ASCEND = "ascend/{}/rank0_ascend_pt/ASCEND_PROFILER_OUTPUT/{}"
CAPTURES = [
    "kineto/bert_h100.json.gz",
    "kineto/bert_mi300.json.gz",
    "kineto/ddp_a100.json.gz",
    "kineto/gptoss_b200.json.gz",
    "kineto/graph_a100_2023.json.gz",
    "kineto/mlp_eager_rtx5080.json.gz",
    "kineto/mlp_graph_rtx5080.json.gz",
    "kineto/norm_train_mi300.json.gz",
    "kineto/qwen_h100.json.gz",
    "kineto/qwen_mi300.json.gz",
    "kineto/resnet50_v100_2021.json.gz",
    "kineto/timesformer_h100.json.gz",
    "kineto/timesformer_mi300.json.gz",
    "models/megatron_tp2/rank1.json.gz",
    "models/particle.json.gz",
    "models/qwen3moe_b300.json.gz",
    "models/qwen3moe_mi300.json.gz",
    "models/recommender.json.gz",
    "models/resnet18_ddp.json.gz",
    "models/sd35.json.gz",
    "models/vllm_3090_a.json.gz",
    "serving/sglang_qwen3_decode/replay.json.gz",
    "serving/sglang_qwen3_prefill.json.gz",
    "serving/stitched_a.json.gz",
    "serving/vllm_moe_decode/replay.json.gz",
    "serving/vllm_moe_piecewise/replay.json.gz",
    "nsys/cs336_2p7b_nvtx.sqlite",
    "nsys/cs336_fwdbwd_2025.sqlite",
    "nsys/emitnvtx_nccl_after.sqlite",
    "nsys/torch_tiny_2026.sqlite",
    ASCEND.format("alexnet_db_level0", "ascend_pytorch_profiler_0.db"),
    ASCEND.format("alexnet_db_level1", "ascend_pytorch_profiler_0.db"),
    ASCEND.format("alexnet_text_level1", "kernel_details.csv"),
    "ascend/mlp_text_2026/host_59186_20260601142437309_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv",
    "ascend/qwen3_tables/rank_0_ascend_pt/ASCEND_PROFILER_OUTPUT/kernel_details.csv",
]
GATE = "--max-ratio", 1.05, "--jobs", 1

on_each_capture = pytest.mark.parametrize("name", CAPTURES)
few_by_default = pytest.mark.sweep(4)


@lru_cache(maxsize=1)
def capture_of(name):
    return open_capture(public(name))


def compared(baseline, candidate, *options, status=0):
    return report("calibrate", "--baseline", baseline, candidate, "--jobs", 1, *options, status=status)


@on_each_capture
@pytest.mark.sweep(10)
def test_a_capture_passes_against_itself_and_its_stored_baseline(name, tmp_path):
    run("modules", public(name), "-o", stored := tmp_path / "baseline.json")
    for baseline in (public(name), stored):
        summary = compared(baseline, public(name), "--max-ratio", 1)["summary"]
        assert (summary["comparable"], summary["ratio"], summary["wall_ratio"]) == (True, 1, 1)


@on_each_capture
@few_by_default
def test_slowed_and_cut_short_it_never_passes(name, tmp_path):
    capture, rng = capture_of(name), random.Random(name)
    baseline = capture.write(tmp_path / "whole")
    for attempt, kept_share in enumerate((rng.uniform(0.2, 0.55), rng.uniform(0.55, 0.95))):
        cut_at, _, _ = capture.kernels[int(kept_share * len(capture.kernels))]
        candidate = capture.write(tmp_path / str(attempt), capture.slowed(1.2), cut_at)
        # Its marks give it away in wall time, so device time is tried alone too.
        for metric in ("both", "device"):
            arguments = "calibrate", "--baseline", baseline, candidate, *GATE, "--metric", metric
            assert CliRunner().invoke(main, list(map(str, arguments))).exit_code in (1, 3), (kept_share, metric)


@on_each_capture
@few_by_default
def test_swapped_sides_invert_and_dropped_marks_give_the_same_ratio_or_none(name, tmp_path):
    capture, factor = capture_of(name), random.Random(name).uniform(1.1, 1.5)
    whole, slow = capture.write(tmp_path / "whole"), capture.write(tmp_path / "slow", capture.slowed(factor))
    forth, back = compared(whole, slow)["summary"], compared(slow, whole)["summary"]
    assert forth["comparable"] and back["comparable"]
    for figure in ("ratio", "wall_ratio"):
        assert forth[figure] == pytest.approx(factor, rel=0.01)
        assert forth[figure] * back[figure] == pytest.approx(1)

    bare = capture.write(tmp_path / "bare", capture.slowed(factor), keeps_marks=False)
    summary = compared(whole, bare)["summary"]
    # A step's edges are then inferred, and its first is left out. Two short steps can show that by a few percent.
    assert not summary["comparable"] or summary["ratio"] == pytest.approx(factor, rel=0.06)


@on_each_capture
@few_by_default
def test_a_slowed_kernel_is_named_first_and_every_figure_agrees(name, tmp_path):
    capture, kernel_ns = capture_of(name), Counter()
    for row in report("modules", public(name))["tables"]["details"]:
        if row["kind"] == "compute" and row["steady"] and row["path"] != "(outside steps)":
            kernel_ns[row["kernel"]] += row["total_ns"]
    names = {kernel for _, _, kernel in capture.kernels}
    kernel = random.Random(name).choice([kernel for kernel, _ in kernel_ns.most_common() if kernel in names][:3])
    whole = capture.write(tmp_path / "whole")
    slow = capture.write(tmp_path / "slow", capture.with_slow_kernel(kernel, 3))

    result = compared(whole, slow)
    summary, tables = result["summary"], result["tables"]
    assert summary["comparable"]
    categories = {row["category"] for row in tables["kernels"] if row["candidate_kernel"] == kernel}
    paths = {row["candidate_path"] for row in tables["kernels"] if row["candidate_kernel"] == kernel}
    computing = [row for row in tables["categories"] if row["category"] not in ("communication", "copy")]
    assert computing[0]["category"] in categories
    assert tables["modules"][0]["candidate_path"] in paths

    for table, whole_ns in (("modules", "diff_ns"), ("categories", "diff_ns"), ("causes", "wall_diff_ns")):
        ranks = 1 if table == "causes" else summary["ranks"]
        assert sum(row["diff_ns"] for row in tables[table]) / ranks == pytest.approx(summary[whole_ns])
    parts = ("work_ns", "hardware_ns", "efficiency_ns", "unexplained_ns")
    assert sum(summary[part] for part in parts) == pytest.approx(summary["diff_ns"])

    shown = " ".join(run("calibrate", "--baseline", whole, slow, "--top", 0, "--jobs", 1).output.split())
    before, after = duration(summary["baseline_ns"]), duration(summary["candidate_ns"])
    assert f"from {before} to {after} ({summary['ratio']:.2f}x)" in shown
    assert not re.search(r"(?<![\w:<,])-?(inf|nan)\b(?![(<_])", shown, re.IGNORECASE)
