"""Today's models: the steps that record_architectures.py recorded, and public captures."""

import pandas as pd
import pytest

import msprof_cli
from support import public, report, run
from support.corpus import recorded_steps, score

RUNS = recorded_steps()
# The first four are mostly declined, or blocks. MobileNet has a stem of three convolutions, where we allow one.
KNOWN_MISSES = ("deberta", "dit training", "sana", "cogvideox training", "mobilenet_v2")


@pytest.mark.parametrize("name", [name for name in RUNS if not name.startswith(KNOWN_MISSES)])
@pytest.mark.sweep(16)
def test_nearly_all_time_is_in_its_true_part(tmp_path, name):
    shares, steps, misses = score(RUNS[name], tmp_path, ("gpu", "ascend")[list(RUNS).index(name) // 2 % 2])
    assert shares["right"] > 0.85, misses.most_common(3)
    assert shares["wrong"] < 0.06, misses.most_common(3)
    assert steps == "right" or (steps, name) == ("declined", "convnextv2 inference")  # No kernel is its head's alone.


def per_step_us(name, path):
    tables = report("modules", public(f"cases/{name}"))["tables"]
    (row,) = [row for row in tables["modules"] if row["path"] == path]
    return row["total_ns"] / tables["ranks"][0]["steps"] / 1000


def test_the_published_hybrids():
    assert per_step_us("hybrid_mamba/trace.json", "Layer/MLP") == 1568
    assert per_step_us("hybrid_mamba/trace.json", "Head") <= 214
    assert per_step_us("gated_delta_npu/npu", "Layer/MLP") == pytest.approx(10_042, abs=1)
    assert per_step_us("gated_delta_npu/npu", "Layer/Attention/QKV") == pytest.approx(569, abs=1)
    found = msprof_cli.kernels(public("cases/hybrid_mamba/trace.json"))
    scans = found[found["name"].str.contains("selective_scan")]
    assert set(zip(scans["category"], scans["path"], strict=True)) == {("mixer", "Layer/Mixer/Core")}


def test_adapters_everywhere_make_no_more_steps():
    sides = [public(f"cases/lora_everywhere/{side}.json.gz") for side in ("baseline", "candidate")]
    assert [report("modules", side)["tables"]["ranks"][0]["steps"] for side in sides] == [10, 10]
    assert report("calibrate", "--baseline", *sides)["summary"]["ratio"] == pytest.approx(1.54, abs=0.005)
    run("calibrate", "--baseline", *sides, "--max-ratio", 1.05, status=1)


# The path for the last two modules of a stack in the gold table.
GOLD_PARTS = {
    "Qwen3MoeAttention;QKVParallelLinear": "Layer/Attention/QKV",
    "Qwen3MoeAttention;RowParallelLinear": "Layer/Attention/Output",
    "Qwen3MoeAttention;RadixAttention": "Layer/Attention/Core",
    "Qwen3MoeAttention;RMSNorm": "Layer/Attention",
    "Qwen3MoeAttention;RotaryEmbedding": "Layer/Attention",
    "Qwen3MoeDecoderLayer;Qwen3MoeAttention": "Layer/Attention",
    "Qwen3MoeDecoderLayer;RMSNorm": "Layer/Norm",
    "Qwen3MoeSparseMoeBlock;ReplicatedLinear": "Layer/MoE/Router",
    "Qwen3MoeSparseMoeBlock;TopK": "Layer/MoE/Router",
    "Qwen3MoeSparseMoeBlock;FusedMoE": "Layer/MoE/FusedMoE",
}


@pytest.mark.parametrize(("source", "device"), [("trace1", "mi300"), ("trace2", "b300")])
def test_qwen3_moe_agrees_with_tracelens(source, device):
    gold = pd.read_csv(public("models/qwen3moe_gold.csv.gz")).query("source == @source")
    last_two = gold["nn_module_stack"].str.replace("nn.Module: ", "").str.split(";").str[-2:].str.join(";")
    expected = gold["kernel_time"].groupby(last_two.map(GOLD_PARTS)).sum()
    found = msprof_cli.kernels(public(f"models/qwen3moe_{device}.json.gz"))
    parts = found["path"].str.replace("Dispatch|Experts|Combine", "FusedMoE", regex=True)
    in_layers = (found["duration_ns"] / 1000).groupby(parts).sum().filter(like="Layer")
    assert in_layers.to_dict() == pytest.approx(expected.to_dict(), abs=0.01)


def test_extra_norms_do_not_hide_a_layer():
    result = report("modules", public("models/particle.json.gz"))
    calls = {row["path"]: row["calls"] for row in result["tables"]["modules"]}
    assert result["summary"]["module_share"] > 0.8
    assert calls["Layer"] == calls["Layer/Attention/Core"] == calls["Layer/MLP/Down"] == 10


def test_a_compiled_transformer_is_opened_and_the_marks_around_it_stand(tmp_path):
    path, outer = public("models/sd35.json.gz"), "SD3Transformer2DModel"
    marked, opened = msprof_cli.kernels(path, structure="marks"), msprof_cli.kernels(path)
    is_inside = marked["path"] == outer
    assert opened["path"][~is_inside].equals(marked["path"][~is_inside])
    inside = opened[is_inside]
    assert set(inside["path"][inside["name"] == "attn_fwd"]) == {f"{outer}/Layer/Attention/Core"}
    assert inside["duration_ns"][inside["path"] != outer].sum() > 0.99 * inside["duration_ns"].sum()
    # The image's and the text's MLP each come down as far as they went up.
    times = inside[inside["category"] == "matmul"].groupby("path")["duration_ns"].sum()
    assert times[f"{outer}/Layer/MLP/Up"] == pytest.approx(times[f"{outer}/Layer/MLP/Down"], rel=0.1)

    run("modules", path, "--structure", "marks", "-o", closed := tmp_path / "closed.json")
    rows = report("calibrate", "--baseline", closed, path)["tables"]["modules"]
    assert outer in {row["candidate_path"] for row in rows}
    assert not any(row["diff_ns"] for row in rows)


def test_an_idle_ranks_passes_with_no_attention_are_steps_of_their_own():
    timeline = msprof_cli.modules(public("cases/moe_dummy_steps/npu")).tables["timeline"]
    device_us = (timeline["compute_ns"] + timeline["comm_ns"]) // 1000
    assert device_us.groupby(timeline["kind"]).agg(list).tolist() == [[1512] * 3, [2823] * 5]
