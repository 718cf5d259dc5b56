"""A baseline keeps what was known when it was stored: its options, and the warnings about its capture."""

import json
import os
import shutil

import pytest

from support import SAMPLES, public, report, run

NPU = SAMPLES / "pair/npu"


def stored(folder, profile, *options):
    run("modules", profile, *options, "-o", folder / "baseline.json")
    return folder / "baseline.json"


def as_first_release(path):
    content = json.loads(path.read_text())
    del content["notices"]
    for name in ("depth", "module_pattern", "step_pattern", "domains"):
        del content["summary"][name]
    path.write_text(json.dumps(content))
    return path


@pytest.mark.parametrize(
    "options", [("--depth", "2"), ("--module-pattern", "Qwen3(MLP|Attention)"), ("--step-pattern", "Qwen3ForCausalLM")]
)
@pytest.mark.parametrize("stored_side", ["Baseline", "Candidate"])
@pytest.mark.sweep(1)
def test_the_other_side_is_read_as_the_baseline_was_stored(tmp_path, options, stored_side):
    sides = [stored(tmp_path, NPU, *options), NPU][:: 1 if stored_side == "Baseline" else -1]
    result = report("calibrate", "--baseline", *sides)
    assert result["summary"]["matched_share"] == 1
    assert {row["diff_ns"] for row in result["tables"]["modules"]} == {0}
    assert any(text.startswith(stored_side) and options[0] in text for text in result["warnings"])
    assert not any(options[0] in text for text in report("calibrate", "--baseline", *sides, *options)["warnings"])


def test_a_greater_depth_cannot_unfold_a_baseline(tmp_path):
    result = report("calibrate", "--baseline", stored(tmp_path, NPU, "--depth", 2), NPU, "--depth", 4)
    assert result["summary"]["matched_share"] == 1


def test_another_pattern_than_the_stored_one_is_pointed_out(tmp_path):
    baseline = stored(tmp_path, NPU, "--module-pattern", "Qwen3MLP")
    result = report("calibrate", "--baseline", baseline, NPU, "--module-pattern", "Qwen3Attention")
    assert any("stored with --module-pattern Qwen3MLP" in text for text in result["warnings"])


@pytest.mark.slow
def test_a_shallow_baseline_that_records_no_depth_says_what_to_pass(tmp_path):
    shallow = as_first_release(stored(tmp_path, NPU, "--depth", 2))
    assert any("--depth 2" in text for text in report("calibrate", "--baseline", shallow, NPU)["warnings"])
    assert report("calibrate", "--baseline", shallow, NPU, "--depth", 2)["warnings"] == []
    assert report("calibrate", "--baseline", as_first_release(stored(tmp_path, NPU)), NPU)["warnings"] == []


@pytest.mark.parametrize("release", [as_first_release, lambda path: path])
@pytest.mark.sweep(1)
def test_a_baseline_keeps_its_captures_warnings(tmp_path, release):
    capture = public("ascend/qwen3_tables")
    baseline, warnings = release(stored(tmp_path, capture)), report("modules", capture)["warnings"]
    assert any("ranks 1, 3" in text for text in warnings)
    assert report("modules", baseline)["warnings"] == warnings
    assert {f"Both sides: {text}" for text in warnings} <= {
        *report("calibrate", "--baseline", baseline, capture)["warnings"]
    }


def test_a_notice_about_ranks_that_are_not_chosen_is_dropped(tmp_path):
    folder = shutil.copytree(NPU, tmp_path / "npu")
    os.truncate(next(folder.rglob("*_1.db")), 5000)
    baseline = stored(tmp_path, folder, "--skip-bad-ranks")
    (kept,) = report("modules", baseline)["notices"]
    assert (kept["code"], kept["undermines"], kept["figures"]["ranks"]) == ("rank_skipped", True, [1])
    assert report("modules", baseline, "--ranks", 0)["notices"] == []


@pytest.mark.parametrize("figures", [{}, {"count": "many"}, {"ranks": 7}, {"ranks": [[]], "path": 1, "cause": None}])
@pytest.mark.parametrize("code", ["untimed_work", "rank_skipped", "from_a_later_release"])
@pytest.mark.sweep(2)
def test_a_stored_notice_that_we_cannot_word_is_still_shown(tmp_path, code, figures):
    content = json.loads((baseline := stored(tmp_path, NPU)).read_text())
    baseline.write_text(json.dumps(content | {"notices": [{"code": code, "figures": figures}]}))
    assert report("modules", baseline, "--ranks", 0)["warnings"] == [f"{code}: {figures}"]


@pytest.mark.parametrize("option", ["steps", "ranks"])
@pytest.mark.sweep(1)
def test_all_for_the_baseline_overrides_the_shared_choice(option):
    result = report(
        "calibrate", "--baseline", NPU, NPU, f"--{option}", 1, f"--baseline-{option}", "all", "--max-ratio", 9
    )
    baseline = [row for row in result["tables"]["timeline"] if row["side"] == "baseline"]
    whole = report("modules", NPU)["tables"]["timeline"]
    assert {(row["rank"], row["step"]) for row in baseline} == {(row["rank"], row["step"]) for row in whole}
