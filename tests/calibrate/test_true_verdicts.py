"""The headline and the verdict under the default options."""

from collections import Counter

import numpy as np
import pytest

import msprof_cli
from msprof_cli.compare.judgement import Judgement
from msprof_cli.compare.noise import KindTimes, StepSample
from support import public, report, run
from support.scene import Scene, flat, repeated
from support.scene_files import ascend, kineto, nsys

MS = 1_000_000


def gate(baseline, candidate, *options, status):
    arguments = "--baseline", baseline, candidate, "--max-ratio", 1.05, "--jobs", 1, *options
    return report("calibrate", *arguments, status=status)


def shown(*arguments, status=0):
    return " ".join(run(*arguments, status=status).stdout.split())


def figures_of(result, code):
    return [notice["figures"] for notice in result["notices"] if notice["code"] == code]


def paced(path, waits_us, kernel_us=100):
    """In each step the host waits, and then runs one kernel."""
    waits = iter(waits_us)

    def forward(scene):
        scene.wait(next(waits))
        scene.leaf("Linear", kernel_us)

    return kineto(path, repeated(forward, len(waits_us)))


@pytest.mark.parametrize(
    ("case", "status", "ratio"),
    [
        ("host_regression", 1, 1),
        ("cut_candidate", 3, None),
        ("wrong_model", 3, None),
        ("one_marker_around_all", 3, None),
        ("letters_mispaired", 1, 1.3),
        ("autotune_hides_regression", 1, 1.5),
        ("warm_up_on_both_sides", 1, 1.1),
        ("over_limit_passes", 3, 1.088),
        ("decode_hidden_by_prefill", 1, 1.036),
    ],
)
def test_cases_with_known_verdicts(case, status, ratio):
    folder = public(f"cases/{case}")
    summary = gate(folder / "baseline.json", folder / "candidate.json", status=status)["summary"]
    assert summary["comparable"] == (ratio is not None)
    assert ratio is None or summary["ratio"] == pytest.approx(ratio, abs=0.005)


def test_a_cut_recording_is_called_that():
    folder = public("cases/cut_candidate")
    summary = report("calibrate", "--baseline", folder / "baseline.json", folder / "candidate.json")["summary"]
    assert "may have been cut short" in summary["other_work"]


def test_a_job_is_as_slow_as_its_slowest_rank():
    folder = public("cases/one_slow_rank")
    checks = gate(folder / "baseline", folder / "candidate", status=1)["checks"]
    assert {check["name"].partition(" of ")[2] for check in checks if check["status"] == "fail"} == {"rank 5"}


def test_a_step_is_as_long_as_its_own_mark():
    # The files' ProfilerStep#6 lasts 382,535.558 and 390,679.906 us.
    sides = public("kineto/timesformer_h100.json.gz"), public("kineto/timesformer_mi300.json.gz")
    summary = report("calibrate", "--baseline", *sides)["summary"]
    assert (summary["baseline_wall_ns"], summary["candidate_wall_ns"]) == pytest.approx((382_535_558, 390_679_906))


def test_time_before_the_only_steps_first_kernel_fails_the_gate(tmp_path):
    gate(paced(tmp_path / "a", [10]), paced(tmp_path / "b", [300]), status=1)


def test_losing_graph_mode_fails_though_device_time_falls():
    sides = public("kineto/mlp_graph_rtx5080.json.gz"), public("kineto/mlp_eager_rtx5080.json.gz")
    checks = gate(*sides, status=1)["checks"]
    assert {check["name"]: check["status"] for check in checks} == {"device time": "pass", "wall time": "fail"}


def test_a_warm_up_is_in_the_timeline_and_in_no_mean(tmp_path):
    path = paced(tmp_path / "a", [614_000, 41_000, 32_000, 30_000, 33_000])
    for command in ("modules", "advise"):
        result = report(command, path)
        assert result["summary"]["wall_ns"] == pytest.approx(34 * MS, rel=0.01)
        assert [figures["steps"] for figures in figures_of(result, "warm_up")] == [[0]]
        assert len(result["tables"]["timeline"]) == 5
    assert report("modules", path, "--steps", "0-4")["summary"]["wall_ns"] == pytest.approx(150 * MS, rel=0.01)


def test_stalls_that_recur_are_no_warm_up(tmp_path):
    result = report("modules", paced(tmp_path / "a", [9000, 1000, 1000, 1000] * 3))
    assert result["summary"]["wall_ns"] == pytest.approx(3.1 * MS, rel=0.01)
    assert not figures_of(result, "warm_up")
    assert [(figures["slow"], figures["every"]) for figures in figures_of(result, "recurring_stalls")] == [(3, 4)]


def test_wall_and_device_time_are_means_over_the_same_steps(tmp_path):
    scene = Scene()
    for us in (140, 100, 100, 100):
        scene.leaf("Model", us)
    summary = report("modules", kineto(tmp_path / "a", scene))["summary"]
    assert summary["device_ns"] == 100_000 <= summary["wall_ns"]


@pytest.mark.parametrize(
    ("baseline", "candidate"),
    [
        ("kineto/qwen_h100.json.gz", "ascend/qwen3_tables"),
        ("kineto/resnet50_v100_2021.json.gz", "models/resnet18_ddp.json.gz"),
        ("kineto/bert_h100.json.gz", "kineto/qwen_h100.json.gz"),
        ("serving/vllm_moe_decode/replay.json.gz", "serving/sglang_qwen3_decode/replay.json.gz"),
    ],
)
def test_other_models_get_no_headline_of_speed_and_no_advice(baseline, candidate):
    sides = "--baseline", public(baseline), public(candidate), "--jobs", 1
    result = report("calibrate", *sides)
    assert not result["summary"]["comparable"] and result["summary"]["ratio"]
    assert not result["tables"]["findings"]
    text = shown("calibrate", *sides)
    assert text.startswith("The two sides do different work") and "The candidate takes" not in text


@pytest.mark.parametrize("pair", ["kineto/bert_{}", "kineto/qwen_{}", "kineto/timesformer_{}", "models/qwen3moe_{}"])
def test_a_true_port_is_the_same_work(pair):
    nvidia = "b300" if "moe" in pair else "h100"
    sides = (public(f"{pair.format(device)}.json.gz") for device in (nvidia, "mi300"))
    assert report("calibrate", "--baseline", *sides, "--jobs", 1)["summary"]["comparable"]


def test_attention_in_two_kernels_is_the_same_work_where_no_layer_is_known():
    sides = public("models/qwen3moe_b300.json.gz"), public("models/qwen3moe_mi300.json.gz")
    assert report("calibrate", "--baseline", *sides, "--structure", "marks", "--jobs", 1)["summary"]["comparable"]


def convolutions(blocks, *, fused=False):
    def forward(scene):
        for _ in range(blocks):
            scene.launch("cudnn_implicit_convolve_sgemm", 100)
            if not fused:
                scene.launch("cudnn::bn_fw_inf_1C11_kernel", 20)
                scene.launch("vectorized_elementwise_kernel", 10)

    return repeated(forward)


def test_fewer_layers_are_other_work_but_fusing_is_not(tmp_path):
    deep = nsys(tmp_path / "deep", convolutions(53))
    shallow = nsys(tmp_path / "shallow", convolutions(20))
    gate(deep, shallow, status=3)
    gate(deep, shallow, "--allow-different-work", status=0)
    gate(deep, nsys(tmp_path / "fused", convolutions(53, fused=True)), status=0)


@pytest.mark.parametrize(
    ("baseline", "candidate", "reason"),
    [
        ("models/vllm_3090_a.json.gz", "ascend/mlp_text_2026", "routes tokens to experts"),
        ("models/recommender.json.gz", "ascend/timeline_only_2024", "9 matmul kernels against 400"),
        ("kineto/qwen_h100.json.gz", "models/resnet18_ddp.json.gz", "only the candidate runs backward"),
        ("kineto/ddp_a100.json.gz", "nsys/2021_a.sqlite", "4 compute kernels against 893"),
        ("nsys/cs336_2p7b_cudagraph.sqlite", "kineto/bert_h100.json.gz", "no module, layer or kernel pairs"),
    ],
)
def test_an_unrelated_model_gets_no_verdict_where_flops_cannot_tell(baseline, candidate, reason):
    summary = gate(public(baseline), public(candidate), status=3)["summary"]
    assert reason in summary["other_work"]


def unmarked(path, **calls):
    names = {"matmul": "ampere_sgemm_128x64_nn", "norm": "layer_norm_kernel", "activation": "gelu_kernel"}

    def forward(scene):
        for category, count in calls.items():
            for _ in range(count):
                scene.launch(names[category], 10)

    return nsys(path, repeated(forward))


def test_one_count_that_fusing_left_alone_shows_the_same_work(tmp_path):
    baseline = unmarked(tmp_path / "baseline", matmul=70, norm=20, activation=10)
    gate(baseline, unmarked(tmp_path / "fused", matmul=40, norm=30, activation=10), status=0)
    result = gate(baseline, unmarked(tmp_path / "other", matmul=40, norm=30, activation=15), status=3)
    assert result["summary"]["other_work"].startswith("Nothing shows that the two sides do the same work")


def test_one_kind_of_kernel_may_be_any_amount_slower(tmp_path):
    quick = nsys(tmp_path / "quick", repeated(lambda scene: scene.launch("index_put_kernel", 10)))
    slow = nsys(tmp_path / "slow", repeated(lambda scene: scene.launch("scatter_fallback", 900)))
    gate(quick, slow, status=1)


def test_unrecorded_work_before_a_step_neither_hides_nor_feigns_a_regression(tmp_path):
    def capture(name, held_ms, pause_us):
        def forward(scene):
            scene.launch("gemm", 100, at=scene.now + held_ms * MS)
            scene.synchronise()
            for _ in range(10):
                scene.wait(pause_us)
                scene.launch("gemm", 100)

        return kineto(tmp_path / name, repeated(forward, 1))

    baseline = capture("baseline", 400, 200)
    gate(baseline, capture("slower_host", 400, 400), status=1)
    gate(baseline, capture("held_longer", 500, 200), status=0)
    gate(capture("not_held", 0, 200), baseline, status=1)
    gate(baseline, capture("slower_and_not_held", 0, 400), status=1)


def test_a_candidate_with_only_copies_does_not_pass(tmp_path):
    copies = repeated(lambda scene: scene.launch("Memcpy HtoD", 5, kind="copy"))
    gate(kineto(tmp_path / "a", flat(Linear=100)), kineto(tmp_path / "b", copies), status=3)


def test_min_matched_is_not_met_by_inferred_layers_where_marks_disagree():
    sides = public("kineto/bert_h100.json.gz"), public("kineto/qwen_h100.json.gz")
    result = report("calibrate", "--baseline", *sides, "--min-matched", 0.9, "--jobs", 1, status=3)
    assert result["summary"]["structure"] == "marks"


def test_a_step_that_is_a_microbatch_gives_no_verdict(tmp_path):
    def capture(microbatches):
        return repeated(lambda scene: [scene.leaf("Layer", 100, times=4) for _ in range(microbatches)], 6)

    gate(nsys(tmp_path / "a", capture(4)), ascend(tmp_path / "b", capture(1)), status=3)


def verdicts(noise, slowdown, seed):
    rng, counts = np.random.default_rng(seed), Counter()
    for _ in range(1000):
        sides = [StepSample([KindTimes(1, scale * rng.normal(1, noise, 10))]) for scale in (1, slowdown)]
        counts[Judgement("step", *sides, 1.05, 0).status] += 1
    return counts


def test_with_ten_noisy_steps_unchanged_runs_pass_and_slower_ones_do_not():
    unchanged, slower = verdicts(0.03, 1, seed=0), verdicts(0.05, 1.1, seed=1)
    assert unchanged["pass"] >= 950 and not unchanged["fail"]
    assert slower["pass"] <= 50


@pytest.mark.slow
def test_so_does_the_whole_gate(tmp_path):
    rng = np.random.default_rng(0)

    def status(noise, slowdown):
        paths = []
        for name, scale in (("a", 1), ("b", slowdown)):
            times = iter(2000 * scale * rng.normal(1, noise, 10))
            paths.append(kineto(tmp_path / name, flat(steps=10, Linear=times.__next__)))
        return msprof_cli.calibrate(*paths, max_ratio=1.05, jobs=1, page=False).exit_status

    unchanged = Counter(status(0.03, 1) for _ in range(100))
    assert unchanged[0] >= 95 and not unchanged[1]
    assert Counter(status(0.05, 1.1) for _ in range(100))[0] <= 5
