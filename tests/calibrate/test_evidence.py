"""No pass, and no failure, without the evidence for it."""

import json
import random
import shutil

import pytest
from click.testing import CliRunner

from msprof_cli.cli.main import main
from support import public, report, run
from support.bare import bare
from support.scene import Scene, flat, repeated
from support.scene_files import ascend, kineto, nsys


def gate(baseline, candidate, *options, status):
    return report("calibrate", "--baseline", baseline, candidate, *options, status=status)


def codes(result):
    return [notice["code"] for notice in result["notices"]]


def timed(path, times):
    each = iter(times)
    return nsys(path, flat(steps=len(times), Linear=lambda: next(each)))


@pytest.mark.parametrize(
    ("case", "options", "status"),
    [
        ("unequal_steps", ("--max-ratio", 1.05), 1),
        ("one_spike", ("--max-ratio", 1.05), 1),
        ("dropped_first_kernels", ("--max-ratio", 1.05), 1),
        ("pdl_overlap", ("--max-ratio", 1.05), 0),
        ("pdl_overlap", ("--max-ratio", 1.05, "--metric", "device"), 3),
        ("pdl_overlap", ("--max-ratio", 1.05, "--metric", "wall"), 0),
        ("category_gone", ("--budget", "budget.toml"), 3),
    ],
)
def test_the_cases_that_passed_or_failed_wrongly(monkeypatch, case, options, status):
    monkeypatch.chdir(public(f"cases/{case}"))
    result = gate("baseline.json", "candidate.json", *options, status=status)
    if case == "dropped_first_kernels":
        assert (result["summary"]["baseline_ns"], result["summary"]["candidate_ns"]) == (400_000, 480_000)
    assert ("overlapping_kernels" in codes(result)) == (case == "pdl_overlap")


@pytest.mark.parametrize(
    ("before", "after", "status"),
    [
        ([900, *[100] * 9], [120] * 10, 1),  # The baseline's warm-up hides the excess in the mean.
        ([100] * 10, [*[100] * 9, 500], 3),  # A spike puts the mean far over, and proves nothing.
        ([100] * 10, [*[100] * 9, 130], 0),
        ([100, 300] * 5, [120] * 7 + [360] * 3, 1),  # Fewer long steps hide it.
        ([100, 100, 100, 300] * 3, [101, 100, 99, 303] * 3, 0),
        ([5000, *[100] * 9], [5000, *[108] * 9], 1),  # A warm-up on both sides hides nothing.
        ([100, 5000, *[100] * 8], [108, 5000, *[108] * 8], 3),  # The mean is within the limit, but not the usual step.
        ([100, 60, 140], [125, 75, 175], 3),
    ],
)
@pytest.mark.sweep(4)
def test_odd_steps_neither_widen_an_excess_into_a_pass_nor_fail_a_healthy_run(tmp_path, before, after, status):
    gate(timed(tmp_path / "a", before), timed(tmp_path / "b", after), "--max-ratio", 1.05, status=status)


def test_an_update_in_every_fourth_step_is_a_kind_of_its_own(tmp_path):
    def capture(name, steps):
        def forward(scene):
            scene.leaf("Linear", 100, times=4)
            if next(count) % 4 == 3:
                scene.op("aten::add_", "vectorized_elementwise_kernel", 200, times=4)

        count = iter(range(*steps))
        return nsys(tmp_path / name, repeated(forward, steps[1] - steps[0]))

    result = gate(capture("a", (0, 11)), capture("b", (3, 12)), "--max-ratio", 1.01, status=0)
    assert result["summary"]["ratio"] == pytest.approx(1)


def test_one_slow_rank_of_many_fails_the_gate(tmp_path):
    before = ascend(tmp_path / "a", *(flat(steps=6, Linear=100) for _ in range(16)))
    after = ascend(tmp_path / "b", *(flat(steps=6, Linear=140 if rank == 11 else 100) for rank in range(16)))
    (budget := tmp_path / "budget.toml").write_text("[step]\nmax_ratio = 1.05")
    for options in (("--max-ratio", 1.05), ("--budget", budget)):
        checks = gate(before, after, *options, "--jobs", 1, status=1)["checks"]
        failed = [check["name"] for check in checks if check["status"] == "fail"]
        assert failed == ["device time of rank 11", "wall time of rank 11"]
        gate(before, after, *options, "--no-per-rank", "--jobs", 1, status=0)


def test_waiting_for_a_peer_is_not_in_a_modules_budget(tmp_path):
    def rank(wait):
        return repeated(lambda scene: scene.leaf("Linear", 50 + wait, "ncclDevKernel_AllReduce", kind="comm"), 5)

    (budget := tmp_path / "budget.toml").write_text('[[module]]\npattern = "Linear"\nmax_ratio = 1.05')
    gate(nsys(tmp_path / "a", rank(0), rank(0)), nsys(tmp_path / "b", rank(400), rank(0)), "--budget", budget, status=0)
    gate(tmp_path / "a.sqlite", nsys(tmp_path / "c", rank(20), rank(20)), "--budget", budget, status=1)


def test_coverage_is_stated_beside_the_matched_share_and_can_be_limited(tmp_path):
    def forward(scene):
        scene.leaf("Linear", 5)
        scene.launch("gemm", 95)

    path = nsys(tmp_path / "a", repeated(forward))
    (check,) = gate(path, path, "--min-matched", 0.9, status=0)["checks"]
    assert "100.0% of the time inside modules" in check["message"] and "5.0% of the baseline's" in check["message"]
    gate(path, path, "--min-covered", 0.5, status=3)
    assert "nothing_limited" in codes(gate(path, path, "--metric", "wall", status=0))


def test_fewer_calls_are_told_beside_the_ratio(tmp_path):
    def layers(count):
        return repeated(lambda scene: [scene.leaf("Layer", 100) for _ in range(count)])

    sides = nsys(tmp_path / "a", layers(8)), ascend(tmp_path / "b", layers(6))
    shown = " ".join(run("calibrate", "--baseline", *sides, "--allow-different-work").stdout.split())
    assert shown.startswith("The two sides do different work: the candidate runs 6 matmul kernels against 8.")
    assert "(0.75x). The candidate has 6 calls of Layer per step, against 8." in shown
    assert "Layer (fewer calls)" in shown


def test_a_kernel_lost_in_every_step_gives_no_verdict_on_device_time(tmp_path):
    path = kineto(tmp_path / "a", flat(steps=6, Big=100, Small=20))
    trace = json.loads(kineto(tmp_path / "b", flat(steps=6, Big=120, Small=24)).read_text())
    trace["traceEvents"] = [e for e in trace["traceEvents"] if e["cat"] != "kernel" or e["dur"] != 24]
    (tmp_path / "b.json").write_text(json.dumps(trace))
    result = gate(path, tmp_path / "b.json", "--max-ratio", 1.05, "--metric", "device", status=3)
    assert "lost_kernels" in codes(result)


def test_a_kind_of_step_that_the_baseline_lacks_gives_no_pass():
    mixed, decode = (public(f"serving/vllm_moe_{name}/replay.json.gz") for name in ("piecewise", "decode"))
    gate(mixed, decode, "--max-ratio", 1.05, status=3)
    gate(decode, public("serving/stitched_b.json.gz"), "--max-ratio", 1.05, status=3)
    gate(decode, public("serving/stitched_b.json.gz"), "--max-ratio", 1.05, "--kind", "decode", status=0)


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    """Kineto traces of one job: a baseline, a healthy repeat, and one whose every kernel is 20% slower."""
    folder = tmp_path_factory.mktemp("simulated")
    traces = []
    for seed in range(3):
        job = "--model", "tiny", "--tp", 1, "--steps", 8, "--seed", seed, "--mode", "training"
        run("simulate", "model", "--chip", "H100", *job, "--chrome", folder / str(seed))
        (path,) = (path for path in (folder / str(seed)).glob("*.json*") if path.name != "truth.json")
        traces.append((path, json.loads(path.read_text())))
    clock = 0
    for event in kernels_of(traces[2][1]):
        event["ts"], event["dur"] = max(float(event["ts"]), clock), float(event["dur"]) * 1.2
        clock = event["ts"] + event["dur"] + 0.5
    return traces


def kernels_of(trace):
    return sorted(
        (event for event in trace["traceEvents"] if event.get("cat") == "kernel"), key=lambda e: float(e["ts"])
    )


def damaged(trace, rng, folder):
    trace = json.loads(json.dumps(trace))
    kernels = kernels_of(trace)
    start = rng.randrange(len(kernels))
    span = kernels[start : start + rng.randrange(1, len(kernels) * 3 // 4)]
    how = rng.choice(
        ["drop", "drop all", "zero", "no duration", "double", "cut", "unequal", "spike", "table", "second"]
    )
    if how in ("drop", "drop all", "unequal", "table"):
        gone = {id(event) for event in (kernels[start + 1 :] if how == "unequal" else span)}
        launches = {event["args"]["correlation"] for event in span} if how in ("drop all", "table") else ()
        trace["traceEvents"] = [
            event
            for event in trace["traceEvents"]
            if id(event) not in gone and event.get("args", {}).get("correlation") not in launches
        ]
    for event in span:
        event.update({"zero": {"ts": 0, "dur": 0}, "no duration": {"dur": 0}}.get(how, {}))
    trace["traceEvents"] += span * (how == "double")
    span[0]["dur"] = float(span[0]["dur"]) * (1000 if how == "spike" else 1)
    if how == "table":
        return bare(folder, [(event["name"], float(event["dur"])) for event in kernels_of(trace)])
    text = json.dumps(trace)
    (path := folder / "host_1.1800000000.pt.trace.json").write_text(
        text[: rng.randrange(len(text))] if how == "cut" else text
    )
    if how == "second":
        shutil.copy(path, folder / "host_2.1700000000.pt.trace.json")
    return folder


@pytest.mark.parametrize("seed", [*range(45), 165])
@pytest.mark.sweep(4)
def test_no_damage_lets_a_regression_of_20_percent_pass(simulated, tmp_path, seed):
    candidate = damaged(simulated[2][1], random.Random(seed), tmp_path)
    arguments = "calibrate", "--baseline", str(simulated[0][0]), str(candidate), "--max-ratio", "1.05", "--jobs", "1"
    assert CliRunner().invoke(main, [*arguments, "--format", "csv"]).exit_code in (1, 3)


def test_the_undamaged_pairs_pass_and_fail(simulated, tmp_path):
    assert gate(simulated[0][0], simulated[1][0], "--max-ratio", 1.05, status=0)["warnings"] == [
        "Both sides: This profile is simulated: its times come from a model, not from hardware."
    ]
    (path := tmp_path / "slow.json").write_text(json.dumps(simulated[2][1]))
    gate(simulated[0][0], path, "--max-ratio", 1.05, status=1)


def test_whole_captures_with_fewer_calls_of_a_module_without_kernels_give_no_verdict(tmp_path):
    def capture(name, calls):
        scene = Scene()
        for root in ("Encoder", "Mixer", "Decoder"):
            with scene.module(root):
                scene.leaf("Linear", 100)
                for _ in range(calls):
                    with scene.module("Dropout"):
                        scene.wait(1)
        return nsys(tmp_path / name, scene)

    result = gate(capture("a", 4), capture("b", 1), "--max-ratio", 1.05, "--structure", "marks", status=3)
    assert "same work" in [check["name"] for check in result["checks"] if check["status"] == "error"]
