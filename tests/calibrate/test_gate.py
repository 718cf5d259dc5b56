"""Stored baselines, and the gate."""

import json
import random

import numpy as np
import pytest
from scipy.stats import ttest_ind

from msprof_cli.compare.noise import measure, ratio_bounds
from support import ROOT, SAMPLES, public, report, run
from support.scene import flat, repeated
from support.scene_files import ascend, nsys

STORED = ROOT / "tests" / "stored"


def stored(profile, folder, *options):
    run("modules", profile, "-o", path := folder / "baseline.json", *options)
    return path


def noisy(rng, slowdown=1):
    return flat(steps=10, Linear=lambda: 1000 * slowdown * rng.gauss(1, 0.03))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sweep(1)
def test_noise_passes_and_a_slowdown_fails_from_a_capture_and_a_baseline_alike(seed, tmp_path):
    rng = random.Random(seed)
    capture = nsys(tmp_path / "before", noisy(rng))
    same, slower = ascend(tmp_path / "same", noisy(rng)), ascend(tmp_path / "slower", noisy(rng, 1.15))
    for baseline in (capture, stored(capture, tmp_path)):
        assert "PASS" in run("calibrate", "--baseline", baseline, same, "--max-ratio", 1.02).stdout
        assert "FAIL" in run("calibrate", "--baseline", baseline, slower, "--max-ratio", 1.02, status=1).stdout


def test_the_bound_agrees_with_welchs_test_and_keeps_false_alarms_rare():
    rng = np.random.default_rng(0)
    failures = {1: 0, 1.15: 0}
    for slowdown in [*failures] * 100:
        before, after = rng.normal(1, 0.03, 10), rng.normal(1, 0.03, 10) * slowdown
        low, _ = ratio_bounds(measure(before), measure(after))
        welch = ttest_ind(after, low * before, equal_var=False, alternative="greater")
        assert welch.pvalue == pytest.approx(0.05, abs=1e-3)
        failures[slowdown] += low > 1.02
    assert failures[1] <= 5 and failures[1.15] == 100


def test_with_one_step_the_figure_itself_decides(tmp_path):
    paths = nsys(tmp_path / "a", flat(steps=1, A=100)), nsys(tmp_path / "b", flat(steps=1, A=103))
    assert "figure itself" in run("calibrate", "--baseline", *paths, "--max-ratio", 1.02, status=1).stderr


def test_wall_time_is_held_too_unless_the_metric_is_device(tmp_path):
    def idling(scene):
        scene.wait(500)
        scene.leaf("A", 100)

    paths = nsys(tmp_path / "a", flat(A=100)), nsys(tmp_path / "b", repeated(idling))
    run("calibrate", "--baseline", *paths, "--max-ratio", 1.1, status=1)
    run("calibrate", "--baseline", *paths, "--max-ratio", 1.1, "--metric", "device")
    run("calibrate", "--baseline", *paths, "--max-ratio", 1.1, "--metric", "wall", status=1)


def test_too_little_matched_is_not_a_pass(tmp_path):
    paths = nsys(tmp_path / "a", flat(Norm=50, Linear=50)), nsys(tmp_path / "b", flat(Norm=50, Sampler=50))
    run("calibrate", "--baseline", *paths, "--min-matched", 0.5)
    assert "50.0%" in run("calibrate", "--baseline", *paths, "--min-matched", 0.6, status=3).stderr


@pytest.mark.parametrize(
    ("budget", "status", "says"),
    [
        ('[[module]]\npattern = "*"\nmax_ratio = 1.2', 1, "FAIL: module Tiny is 3.000x"),
        ('floor_us = 5\n[[module]]\npattern = "*"\nmax_ratio = 1.2', 0, "within the floor"),
        ('[Module]\nPattern = "big"\nMAX-RATIO = 1.05', 1, "FAIL: module Big is 1.100x"),
        ('[[category]]\npattern = "matmul"\nmax_ratio = 1.2', 0, "PASS: category matmul is 1.102x"),
        ("[step]\nmax_ratio = 1.05", 1, "FAIL: device time is 1.102x"),
        ('[[module]]\npattern = "Huge"\nmax_ratio = 2', 3, "matches no module"),
        ('[[category]]\npattern = "norm"\nmax_ratio = 2', 3, "matches no category"),
        ("[step]\nmax_ratio = 2\nmax_time = 3", 3, "max_time"),
    ],
)
def test_budgets(tmp_path, budget, status, says):
    (path := tmp_path / "budget.toml").write_text(budget)
    paths = nsys(tmp_path / "a", flat(Big=1000, Tiny=1)), nsys(tmp_path / "b", flat(Big=1100, Tiny=3))
    assert says in " ".join(run("calibrate", "--baseline", *paths, "--budget", path, status=status).output.split())


@pytest.mark.parametrize("options", [(), ("--depth", 3), ("--ranks", 1), ("--instances",)])
@pytest.mark.sweep(1)
def test_a_stored_baseline_gives_the_figures_of_its_capture(options, tmp_path):
    capture, candidate = SAMPLES / "pair/gpu.sqlite", SAMPLES / "pair/npu"
    baseline = stored(capture, tmp_path, *(options if "--instances" in options else ()))
    direct, through = (report("calibrate", "--baseline", path, candidate, *options) for path in (capture, baseline))
    assert through["summary"] == direct["summary"]
    for table in ("modules", "causes", "categories", "ranks", "timeline", "findings"):
        assert through["tables"][table] == direct["tables"][table], table


@pytest.mark.parametrize("name", ["ascend/alexnet_db_level1", "ascend/qwen3_tables", "nsys/torch_tiny_2026.sqlite"])
@pytest.mark.slow
def test_a_baseline_of_a_real_capture_is_stable_and_equals_it(name, tmp_path):
    first = stored(public(name), tmp_path).read_bytes()
    assert stored(public(name), tmp_path).read_bytes() == first
    found = report("calibrate", "--baseline", tmp_path / "baseline.json", public(name), "--max-ratio", 1)
    assert found["summary"]["ratio"] == found["summary"]["wall_ratio"] == 1


def test_a_baseline_from_a_newer_version_is_refused(tmp_path):
    baseline = json.loads((STORED / "baseline_v1.json").read_text())
    baseline["summary"]["baseline_version"] = 99
    (path := tmp_path / "new.json").write_text(json.dumps(baseline))
    assert "newer version" in run("calibrate", "--baseline", path, SAMPLES / "pair/npu", status=3).stderr


def test_files_stored_with_version_1_still_open(tmp_path):
    """The baseline is of flat(Alpha=100, Beta=200). These files are never regenerated."""
    files = ["--baseline", "baseline_v1.json", "--map", "map_v1.toml", "--budget", "budget_v1.toml"]
    arguments = [item if item.startswith("--") else STORED / item for item in files]
    found = report("calibrate", *arguments, ascend(tmp_path, flat(Alpha=100, Gamma=260)), status=1)
    assert (found["summary"]["baseline_ns"], found["summary"]["matched_share"]) == (300_000, 1)
    verdicts = {row["name"]: (row["status"], row["ratio"]) for row in found["tables"]["gate"]}
    assert verdicts == {"device time": ("pass", 1.2), "module Gamma": ("fail", 1.3), "category matmul": ("pass", 1.2)}


@pytest.mark.parametrize(("option", "value", "example"), [("--max-ratio", "5%", "1.05"), ("--min-matched", 90, "0.9")])
def test_a_percentage_is_refused_with_an_example(option, value, example):
    assert f"Write {example} " in run("calibrate", "--baseline", "a", "b", option, value, status=2).stderr
