"""A server's steps by the size of their batch."""

import json

import pytest

from support import public, report, run
from support.scene import Scene
from support.scene_files import kineto

US = 1000


def served(path, *steps):
    """Each step is a label and the time of its one kernel."""
    scene = Scene()
    for label, us in steps:
        with scene.range("annotation", label):
            scene.op("aten::mm", "gemm_bf16", us)
            scene.synchronise()
    return kineto(path, scene)


def decodes(**times_us):
    return [(f"step[DECODE bs={name[2:]}]", us) for name, (count, us) in times_us.items() for _ in range(count)]


def gate(tmp_path, before, after, status):
    sides = served(tmp_path / "before", *before), served(tmp_path / "after", *after)
    return report("calibrate", "--baseline", *sides, "--max-ratio", 1.05, status=status)


def case(name, *options, status=0):
    sides = (public(f"cases/{name}/{side}.json") for side in ("baseline", "candidate"))
    return report("calibrate", "--baseline", *sides, *options, status=status)


def test_another_mix_of_the_same_batches_passes(tmp_path):
    result = gate(tmp_path, decodes(bs8=(8, 1000), bs64=(2, 2000)), decodes(bs8=(2, 1000), bs64=(8, 2000)), 0)
    assert result["summary"]["ratio"] == pytest.approx(1)
    assert result["summary"]["baseline_ns"] == pytest.approx(1200 * US)
    assert [row["ratio"] for row in result["tables"]["kinds"]] == [pytest.approx(1)]


def test_one_slow_size_fails_though_the_whole_is_faster(tmp_path):
    result = gate(tmp_path, decodes(bs8=(4, 1000), bs64=(8, 4000)), decodes(bs8=(4, 1800), bs64=(8, 3000)), 1)
    failed = [row["name"] for row in result["tables"]["gate"] if row["status"] == "fail"]
    assert "device time of decode (8 requests) steps" in failed and result["summary"]["ratio"] < 1


@pytest.mark.parametrize(("us", "status"), [(1500, 0), (1800, 1)])
def test_a_size_between_two_is_set_against_the_line_between_them(tmp_path, us, status):
    result = gate(tmp_path, decodes(bs8=(5, 1000), bs24=(5, 2000)), decodes(bs16=(5, us)), status)
    (row,) = (row for row in result["tables"]["batches"] if row["requests"] == 16)
    assert (result["summary"]["ratio"], row["ratio"]) == pytest.approx((us / 1500, us / 1500))


def test_a_stored_baseline_pairs_by_size_too(tmp_path):
    run("modules", served(tmp_path / "a", *decodes(bs8=(8, 1000), bs64=(2, 2000))), "-o", tmp_path / "stored.json")
    after = served(tmp_path / "b", *decodes(bs8=(2, 1000), bs64=(8, 2000)))
    assert report("calibrate", "--baseline", tmp_path / "stored.json", after)["summary"]["ratio"] == pytest.approx(1)


def test_the_published_cases_of_other_sizes():
    assert case("batch_mix_false_pass", "--max-ratio", 1.05, status=1)["summary"]["ratio"] == pytest.approx(1.8, 0.02)
    assert not case("prefill_other_length", "--max-ratio", 1.05, status=3)["summary"]["comparable"]


def test_a_speculative_round_is_one_decode():
    result = case("spec_verify_rounds")
    (row,) = (row for row in result["tables"]["kinds"] if row["kind"] == "decode")
    assert (row["baseline_steps"], row["candidate_steps"]) == (5, 4)
    assert (row["baseline_ns"], row["candidate_ns"]) == pytest.approx((3591 * US, 4239 * US), rel=0.005)


def test_the_real_vllm_pair_takes_about_as_long():
    sides = "--baseline", public("models/vllm_3090_a.json.gz"), public("models/vllm_3090_b.json.gz")
    assert run("calibrate", *sides).stdout.startswith("The candidate takes about as long.")
    rows = report("calibrate", *sides)["tables"]["batches"]
    (row,) = (row for row in rows if (row["kind"], row["requests"]) == ("decode", 4))
    assert [row[f"{side}_tokens_per_second"] for side in ("baseline", "candidate")] == pytest.approx([325] * 2, 0.02)


def test_a_bare_table_has_its_tokens_from_the_matmuls(tmp_path):
    run(
        "simulate", "model", "--chip", "910B2", "--mode", "decode", "--batch", 12, "--layers", 2, "-o", tmp_path / "job"
    )
    assert [row["tokens"] for row in report("modules", tmp_path / "job")["tables"]["batches"]] == [12]


def test_a_simulated_server_is_read_as_it_was_written(tmp_path):
    options = "--chip", "H100", "--layers", 3, "--batches", "2,16", "--graph-up-to", 8, "--draft-layers", 1
    written = report("simulate", "serve", tmp_path / "trace.json", *options)["tables"]["steps"]
    result = report("modules", tmp_path / "trace.json", "-o", tmp_path / "page.html")
    for row in result["tables"]["batches"]:
        steps = [step for step in written if (step["kind"], step["requests"]) == (row["kind"], row["requests"])]
        assert (row["steps"], row["graph_share"]) == (len(steps), steps[0]["graph"])
        assert row["device_ns"] == pytest.approx(sum(step["device_ns"] for step in steps) / len(steps), rel=0.02)
    calls = {row["path"]: row["calls"] for row in result["tables"]["modules"]}
    assert (calls["Layer"], calls["Draft"], calls["Draft/Layer"]) == (3 * 14, 3 * 12, 3 * 12)
    assert "Time against batch" in (tmp_path / "page.html").read_text("utf-8")
    assert "--overwrite" in run("simulate", "serve", tmp_path / "trace.json", *options, status=2).stderr


def test_the_gain_of_a_missed_graph_is_what_the_run_with_it_saves(tmp_path):
    options = "--chip", "H100", "--layers", 4, "--prompt", 128
    run("simulate", "serve", tmp_path / "missed.json", *options, "--graph-up-to", 8)
    run("simulate", "serve", tmp_path / "graphed.json", *options)
    missed, graphed = (report("advise", tmp_path / name) for name in ("missed.json", "graphed.json"))
    (finding,) = (row for row in missed["tables"]["findings"] if row["kind"] == "graph_missed")
    assert finding["gain_ns"] == pytest.approx(missed["summary"]["wall_ns"] - graphed["summary"]["wall_ns"], rel=0.2)
    assert "graph_missed" not in json.dumps(graphed["tables"]["findings"])
    compared = report("calibrate", "--baseline", tmp_path / "graphed.json", tmp_path / "missed.json")
    assert [row["kind"] for row in compared["tables"]["findings"]] == ["graph_missed"]


def test_the_published_causes_lead():
    first = report("advise", public("cases/eager_fallback/bad.json.gz"))["tables"]["findings"][0]
    assert (first["kind"], first["message"].endswith("batch of 12")) == ("graph_missed", True)
    first = report("advise", public("cases/slow_sampler/top_p"))["tables"]["findings"][0]
    assert (first["kind"], first["gain_ns"]) == ("sampling", pytest.approx(12.4e6, rel=0.01))
    assert report("advise", public("cases/slow_sampler/greedy"))["tables"]["findings"] == []


@pytest.mark.parametrize("name", ["vllm_ascend_folder", "sglang_npu_capture_folder"])
def test_a_servers_folder_on_ascend_is_read(name):
    result = report("modules", public(f"cases/{name}/profile"))
    assert (result["summary"]["device_ns"], result["summary"]["missing_ranks"]) == (500 * US, [])


def test_the_remedy_for_sglang_saves_a_trace():
    holes = report("inspect", public("cases/sglang_capture_remedy/gpu.json"))["tables"]["holes"]
    assert any("SGLANG_ENABLE_CUDA_GRAPH_CAPTURE_TRACE=1" in hole["remedy"] for hole in holes)


def test_experts_on_other_ranks_are_another_layout(tmp_path):
    options = "simulate", "model", "--chip", "910B2", "--model", "qwen3-30b-a3b", "--layers", 2, "--tp", 1, "--dp", 2
    run(*options, "-o", tmp_path / "local")
    run(*options, "--ep", 2, "-o", tmp_path / "spread")
    warnings = report("calibrate", "--baseline", tmp_path / "local", tmp_path / "spread")["warnings"]
    assert any("layouts differ: only the candidate" in warning for warning in warnings)
    assert "layouts differ" not in run("calibrate", "--baseline", tmp_path / "spread", tmp_path / "spread").stderr
