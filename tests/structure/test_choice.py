"""Which structure `auto` takes, and that what users stored still means the same."""

import json

import pytest

from support import ROOT, SAMPLES, report, run
from support.bare import bare
from support.scene import US, Scene
from support.scene_files import kineto

GEMM, NORM = "nvjet_tst_64", "rms_norm_kernel"
LAYER = [NORM, GEMM, "flash_fwd_kernel", GEMM, NORM, GEMM, "act_and_mul_kernel", GEMM]
PASS = ["indexSelectLargeIndex", *LAYER * 3, NORM, GEMM]


def marked(path, *names, steps=3):
    """With every kernel inside those modules."""
    scene = Scene()

    def inside(modules):
        if not modules:
            return [scene.launch(kernel, 10) for kernel in PASS]
        with scene.module(modules[0]):
            return inside(modules[1:])

    for step in range(steps):
        with scene.step(step):
            inside(names)
    return kineto(path, scene)


def structure(*arguments):
    return report(*arguments)["summary"]["structure"]


@pytest.mark.parametrize(
    ("names", "expected"),
    [((), "inferred"), (("Model",), "inferred"), (("Model", "GraphModule"), "inferred"), (("Model", "Block"), "marks")],
)
def test_auto_infers_where_the_marks_say_nothing(tmp_path, names, expected):
    path = marked(tmp_path / "a", *names)
    assert structure("modules", path) == structure("inspect", path) == expected
    assert structure("modules", path, "--structure", "marks") == "marks"


def test_both_sides_are_inferred_if_one_needs_it_or_the_trees_hardly_match(tmp_path):
    first, other = marked(tmp_path / "a", "Model", "Block"), marked(tmp_path / "b", "Net", "Stage", "Cell")
    assert structure("calibrate", "--baseline", first, first) == "marks"
    assert structure("calibrate", "--baseline", first, bare(tmp_path, PASS * 3)) == "inferred"
    share = report("calibrate", "--baseline", first, other, "--structure", "marks")["summary"]["matched_share"]
    assert share <= 0.5
    assert structure("calibrate", "--baseline", first, other) == "inferred"


@pytest.mark.parametrize("stored_as", ["auto", "marks", "inferred"])
@pytest.mark.parametrize("compared_as", ["marks", "inferred"])
@pytest.mark.sweep(1)
def test_a_baseline_serves_both_structures(tmp_path, stored_as, compared_as):
    run("modules", SAMPLES / "demo/npu", "--structure", stored_as, "-o", stored := tmp_path / "baseline.json")
    sides = stored, SAMPLES / "demo/npu"
    ours, theirs = (report("calibrate", "--baseline", one, sides[1], "--structure", compared_as) for one in sides)
    assert ours["tables"] == theirs["tables"]
    assert ours["summary"]["matched_share"] == 1


def test_a_budget_or_a_map_gets_the_modules_that_it_names(tmp_path):
    path = marked(tmp_path / "a", "Model", "GraphModule")
    for pattern, expected in (("GraphModule", "marks"), ("Layer/MLP/Up", "inferred")):
        (budget := tmp_path / "budget.toml").write_text(f'[[module]]\npattern = "{pattern}"\nmax_ratio = 1.1')
        (module_map := tmp_path / "map.toml").write_text(f'[modules]\n"{pattern}" = "{pattern}"')
        assert structure("calibrate", "--baseline", path, path, "--budget", budget) == expected
        assert structure("calibrate", "--baseline", path, path, "--map", module_map) == expected


def test_a_baseline_of_version_1_gets_the_work_that_it_left_outside_its_steps(tmp_path):
    """The first release stored it from this scene, whose labels it did not know and whose last kernel it left out."""
    stored, path = ROOT / "tests/stored/served_v1.json", served(tmp_path / "a")
    result = report("calibrate", "--baseline", stored, path, "--max-ratio", "1")
    summary = result["summary"]
    assert summary["structure"] == "marks"
    assert summary["baseline_ns"] == summary["candidate_ns"] == pytest.approx(10 * US * len(PASS) + 7 * US)
    assert not any(row["diff_ns"] for row in result["tables"]["kernels"])
    assert any("Store it again" in warning for warning in result["warnings"])
    assert "version 1" in run("calibrate", "--baseline", stored, path, "--structure", "inferred", status=3).stderr
    run("modules", stored, "-o", again := tmp_path / "again.json")
    assert report("calibrate", "--baseline", again, path)["summary"]["ratio"] == 1
    assert report("calibrate", "--baseline", path, stored)["summary"]["ratio"] == 1
    assert report("modules", stored)["summary"]["device_ns"] == 10 * US * len(PASS)


def test_a_baseline_of_version_1_still_fails_a_slower_capture(tmp_path):
    stored = ROOT / "tests/stored/served_v1.json"
    slower = served(tmp_path / "a", sampler_us=70)
    run("calibrate", "--baseline", stored, slower, "--max-ratio", 1.05, status=1)
    printed = run("calibrate", "--baseline", stored, slower, "--max-ratio", 1.05, "--metric", "wall", status=3)
    assert "lacks the idle time" in printed.stderr
    assert "Wall time per step goes" not in printed.stdout


def served(path, sampler_us=7):
    scene = Scene()
    for step in range(3):
        with scene.step(step), scene.range("op", "step[DECODE bs=8]"):
            for kernel in PASS:
                scene.launch(kernel, 10)
        scene.launch("argmax_kernel", sampler_us)
    return kineto(path, scene)


def test_a_baseline_of_version_2_still_opens(tmp_path):
    stored = ROOT / "tests/stored/served_v2.json"
    assert json.loads(stored.read_text())["summary"]["baseline_version"] == 2
    for name in ("marks", "inferred"):
        result = report("calibrate", "--baseline", stored, served(tmp_path / name), "--structure", name)
        assert not any(row["diff_ns"] for row in result["tables"]["modules"])


def test_a_baseline_that_an_older_release_inferred_otherwise_is_compared_by_its_marks(tmp_path):
    """Here that release is taken to have given the MLP's first matmul another path."""
    text = (ROOT / "tests/stored/served_v2.json").read_text()
    (stored := tmp_path / "older.json").write_text(
        text.replace("Layer/MLP/Up", "Layer/MLP/Other").replace('"Up"', '"Other"')
    )
    assert (
        structure("calibrate", "--baseline", ROOT / "tests/stored/served_v2.json", served(tmp_path / "a")) == "inferred"
    )
    assert structure("calibrate", "--baseline", stored, served(tmp_path / "a")) == "marks"
