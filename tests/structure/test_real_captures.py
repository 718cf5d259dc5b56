"""Inferred modules and steps on public captures, against their own marks, shapes and step markers."""

import csv
import gzip
import json
import re
import shutil
from collections import Counter, defaultdict
from statistics import mean

import pandas as pd
import pytest

import msprof_cli
from support import public, report, run

with public("expected_layers.tsv").open() as table:
    EXPECTED = defaultdict(dict)
    for line in csv.DictReader(table, delimiter="\t"):
        EXPECTED[line["file"]][line["part"]] = int(line["kernel_ns"])
_DEVICE_AND_LAUNCHES = re.compile("kernel|gpu_mem|mem(cpy|set)|(cuda_)?runtime|cuda_driver", re.IGNORECASE)


def stripped(name, folder):
    trace = json.loads(gzip.decompress(public(name).read_bytes()))
    trace["traceEvents"] = [event for event in trace["traceEvents"] if _DEVICE_AND_LAUNCHES.match(event.get("cat", ""))]
    (path := folder / "stripped.json").write_text(json.dumps(trace))
    return path


def part_of(path):
    names = path.split("/")
    if names[0] != "Layer":
        return "outside"
    return "MoE" if "MoE" in names else {"Layer": "Norm", "Core": "Attention"}.get(names[-1], names[-1])


def calls(result, path, phase="forward"):
    return [row["calls"] for row in result["tables"]["modules"] if (row["path"], row["phase"]) == (path, phase)]


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.sweep(4)
def test_each_part_has_the_time_that_the_traces_own_modules_give_it(tmp_path, name):
    found = Counter()
    for row in report("modules", stripped(name, tmp_path))["tables"]["modules"]:
        found[part_of(row["path"])] += row["compute_ns"] + row["comm_ns"]
    del found["outside"]
    assert +found == {part: ns for part, ns in EXPECTED[name].items() if part != "outside"}


@pytest.mark.parametrize("with_shapes", [True, False])
@pytest.mark.parametrize("rank", [0, 2])
@pytest.mark.sweep(2)
def test_each_matmul_of_a_real_npu_table_is_in_the_part_that_its_shape_proves(tmp_path, rank, with_shapes):
    (source,) = public(f"ascend/qwen3_tables/rank_{rank}_ascend_pt").rglob("kernel_details.csv")
    table = pd.read_csv(source, dtype=str)
    kept = table.columns if with_shapes else [name for name in table if "Shape" not in name]
    table[kept].to_csv(path := tmp_path / "kernel_details.csv", index=False)
    proven = {
        frozenset({1024, 4096}): "Layer/Attention/QKV",
        frozenset({1024, 2048, 4096}): "Layer/Attention/Output",
        frozenset({1024, 4096, 6144}): "Layer/MLP/Up",
        frozenset({1024, 3072, 4096}): "Layer/MLP/Down",
    }
    found, shapes = msprof_cli.kernels(path), msprof_cli.kernels(source, structure="marks")["shapes"]
    matmuls = found["category"] == "matmul"
    expected = [proven.get(frozenset(map(int, re.findall(r"\d+", text))), "Head") for text in shapes[matmuls]]
    assert found["path"][matmuls].tolist() == expected
    compute = found[found["kind"] == "compute"]
    assert compute["duration_ns"][compute["path"] != "(no module)"].sum() > 0.95 * compute["duration_ns"].sum()
    assert found["phase"][found["path"] == "Layer/Attention/Core"].value_counts().tolist() == [28, 28]
    assert calls(report("modules", path), "Layer") == [28]


def test_a_real_gpu_lines_up_with_a_real_npu():
    result = report("calibrate", "--baseline", public("kineto/qwen_h100.json.gz"), public("ascend/qwen3_tables"))
    matched = {row["candidate_path"] for row in result["tables"]["modules"] if row["match"] == "exact"}
    assert {"Layer/Attention/QKV", "Layer/Attention/Core", "Layer/MLP/Up", "Layer/MLP/Down", "Layer/Norm"} <= matched
    assert result["summary"]["structure"] == "inferred"
    for table in ("modules", "ops", "kernels", "categories"):
        total = sum(row["diff_ns"] for row in result["tables"][table]) / 2
        assert total == pytest.approx(result["summary"]["diff_ns"])


@pytest.mark.parametrize(
    ("name", "layers"), [("sglang_qwen3_decode", 36), ("vllm_moe_decode", 24), ("vllm_moe_piecewise", 24)]
)
@pytest.mark.sweep(1)
def test_a_servers_folder_and_its_replay_alone_have_modules(name, layers):
    folder = report("modules", public(f"serving/{name}"))
    assert folder["summary"]["module_share"] > 0.9
    assert folder["tables"]["ranks"][0]["op_share"] > 0.9
    assert [notice["code"] for notice in folder["notices"]] == ["held_at_start"]  # Each was cut from a longer trace.
    assert calls(report("modules", public(f"serving/{name}/replay.json.gz")), "Layer") == [layers]


def test_a_replay_has_the_modules_of_its_capture_which_agree_with_the_inferred_ones():
    folder = public("serving/sglang_qwen3_decode")
    marked, inferred = msprof_cli.kernels(folder), msprof_cli.kernels(folder, structure="inferred")
    pairs = Counter(zip(marked["path"].str.rpartition("/")[2], inferred["path"], strict=True))
    assert pairs["QKVParallelLinear", "Layer/Attention/QKV"] == pairs["SiluAndMul", "Layer/MLP/Activation"] == 36
    assert set(marked["shapes"][marked["path"].str.endswith("QKVParallelLinear")]) == {"32,4096;4096,6144"}
    result = report("modules", folder)
    assert (calls(result, "Qwen3Model"), calls(result, "Qwen3Model/Qwen3DecoderLayer")) == ([1], [36])


def test_a_folder_with_an_api_server_and_two_ranks_just_works(tmp_path):
    shutil.copytree(public("serving/sglang_qwen3_decode"), folder := tmp_path / "run", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    trace = json.loads(gzip.decompress((folder / "replay.json.gz").read_bytes()))
    trace["distributedInfo"]["rank"] = 1
    (folder / "rank1.pt.trace.json").write_text(json.dumps(trace))
    (folder / "host_7.async_llm.17.pt.trace.json").write_text(json.dumps({"traceEvents": []}))
    ranks = report("modules", folder)["tables"]["ranks"]
    assert [(row["rank"], row["structure"], row["captured_share"] > 0.9) for row in ranks] == [
        (0, "marks", True),
        (1, "marks", True),
    ]


def test_the_trace_of_a_capture_is_not_taken_for_the_run():
    result = report("modules", public("serving/sglang_qwen3_decode/capture_traces"))
    assert "only_graph_capture" in [notice["code"] for notice in result["notices"]]


def test_like_steps_are_compared_with_like(tmp_path):
    first, second = (public(f"serving/stitched_{side}.json.gz") for side in "ab")
    run("modules", first, "-o", stored := tmp_path / "baseline.json")
    result = report("calibrate", "--baseline", stored, second, "--max-ratio", "1.01")
    assert result["summary"]["ratio"] == pytest.approx(1)
    assert result["summary"]["wall_ratio"] == pytest.approx(1, abs=0.005)
    kinds = [(row["kind"], row["baseline_steps"], row["candidate_steps"]) for row in result["tables"]["kinds"]]
    assert kinds == [("decode", 8, 9), ("mixed", 2, 1)]
    assert "mix_changed" in [notice["code"] for notice in result["notices"]]
    for table in ("kernels", "categories"):
        assert sum(row["candidate_ns"] for row in result["tables"][table]) == pytest.approx(
            result["summary"]["baseline_ns"]
        )
    decodes = report("calibrate", "--baseline", stored, second, "--kind", "Decode")
    alone = report("modules", public("serving/vllm_moe_decode/replay.json.gz"))["summary"]["device_ns"]
    assert decodes["summary"]["baseline_ns"] == decodes["summary"]["candidate_ns"] == pytest.approx(alone)
    assert sum(row["baseline_ns"] for row in decodes["tables"]["kernels"]) == pytest.approx(alone)
    assert "decode, mixed" in run("modules", stored, "--kind", "prefill", status=3).stderr


def test_hand_written_attention_has_layers_and_steps():
    result = report("modules", public("nsys/cs336_2p7b_nvtx.sqlite"), "--structure", "inferred")
    (layer,) = [row for row in result["tables"]["module_steps"] if row["path"] == "Layer"]
    assert layer["calls"] == [32] * 4


def test_backward_of_a_hand_written_model_is_what_ran_on_autograds_thread():
    path = public("nsys/cs336_fwdbwd_2025.sqlite")
    marked, inferred = (msprof_cli.kernels(path, structure=name) for name in ("marks", "inferred"))
    agree = marked["duration_ns"][marked["phase"] == inferred["phase"]]
    assert agree.sum() > 0.999 * marked["duration_ns"].sum()
    assert inferred["step"].nunique() == 15


@pytest.mark.parametrize(
    "name",
    [
        "kineto/mlp_eager_rtx5080.json.gz",
        "kineto/mlp_graph_rtx5080.json.gz",
        "kineto/graph_a100_2023.json.gz",
        "ascend/mlp_text_2026",
    ],
)
@pytest.mark.sweep(2)
def test_a_model_in_which_little_repeats_gets_no_module(name):
    result = report("modules", public(name), "--structure", "inferred")
    assert {row["path"] for row in result["tables"]["modules"]} <= {"(no module)", "(outside steps)"}


@pytest.mark.parametrize(
    ("name", "blocks"),
    [("kineto/resnet50_v100_2021.json.gz", 16), ("kineto/ddp_a100.json.gz", 16), ("models/resnet18_ddp.json.gz", 8)],
)
@pytest.mark.sweep(2)
def test_a_resnet_has_its_residual_blocks_and_without_its_ops_the_same_phases(tmp_path, name, blocks):
    recorded = msprof_cli.kernels(public(name), structure="marks")
    found = msprof_cli.kernels(path := stripped(name, tmp_path))
    compute_ns = found["duration_ns"] * (found["kind"] == "compute")
    assert compute_ns[found["path"] == "Block"].sum() > 0.7 * compute_ns.sum()
    assert compute_ns[found["phase"] != recorded["phase"]].sum() < 0.01 * compute_ns.sum()
    assert calls(report("modules", path), "Block") == [blocks * found["step"].nunique()]


@pytest.mark.parametrize(
    "name",
    [
        "resnet50_v100_2021",
        "ddp_a100",
        "mlp_eager_rtx5080",
        "mlp_graph_rtx5080",
        "graph_a100_2023",
        "qwen_h100",
        "bert_h100",
        "timesformer_mi300",
        "gptoss_b200",
        "../serving/stitched_a",
        "../serving/stitched_b",
    ],
)
@pytest.mark.sweep(2)
def test_with_no_markers_the_same_steps_are_found(tmp_path, name):
    marked, bare = (
        report("modules", path)
        for path in (public(f"kineto/{name}.json.gz"), stripped(f"kineto/{name}.json.gz", tmp_path))
    )
    steps = [result["tables"]["ranks"][0]["steps"] for result in (marked, bare)]
    assert steps[0] - steps[1] in ((0, 1) if name == "graph_a100_2023" else (0,))
    busy_ns = [mean(row["compute_ns"] for row in result["tables"]["timeline"]) for result in (marked, bare)]
    assert busy_ns[1] == pytest.approx(busy_ns[0], rel=0.05)
    mixes = [sorted(Counter(row["kind"] for row in result["tables"]["timeline"]).values()) for result in (marked, bare)]
    assert len(mixes[0]) == len(mixes[1])


@pytest.mark.parametrize(("name", "steps"), [("qwen3_tables", 1), ("alexnet_text_level1", 1), ("mlp_text_2026", 5)])
@pytest.mark.sweep(1)
def test_a_table_with_no_step_column_has_the_same_steps(tmp_path, name, steps):
    for source in public(f"ascend/{name}").rglob("kernel_details.csv"):
        table = pd.read_csv(source, dtype=str).drop(columns="Step Id")
        table.to_csv(path := tmp_path / "kernel_details.csv", index=False)
        assert report("modules", path)["tables"]["ranks"][0]["steps"] == steps


def test_no_module_is_told_apart():
    rows = report("modules", public("kineto/ddp_a100.json.gz"), "--structure", "marks")["tables"]["no_module"]
    events = json.loads(gzip.decompress(public("kineto/ddp_a100.json.gz").read_bytes()))["traceEvents"]

    def total(word):
        return 1000 * sum(e["dur"] for e in events if e.get("cat") in ("kernel", "gpu_memcpy") and word in e["name"])

    found = {row["purpose"]: row["total_ns"] for row in rows}
    assert found["gradient communication"] == pytest.approx(total("AllReduce"))
    assert found["optimizer"] >= round(total("multi_tensor_apply")) > 0
    resnet = msprof_cli.kernels(path := public("kineto/resnet50_v100_2021.json.gz"))
    found = {row["purpose"]: row["total_ns"] for row in report("modules", path)["tables"]["no_module"]}
    assert found["input copies"] == resnet["duration_ns"][resnet["name"].str.contains("HtoD")].sum() > 0


@pytest.mark.parametrize(
    ("case", "before", "after"), [("sglang_step_marks", 200, 300), ("vllm_head_after_mark", 400, 700)]
)
def test_a_servers_labels_are_steps(case, before, after):
    sides = [public(f"cases/{case}/{side}.json") for side in ("baseline", "candidate")]
    summary = report("calibrate", "--baseline", *sides, "--max-ratio", "1.05", status=1)["summary"]
    assert (summary["baseline_ns"], summary["candidate_ns"]) == (before * 1000, after * 1000)


@pytest.mark.parametrize(("case", "times"), [("acl_graph_steps", [1050] * 5), ("mstx_step_twice", [400] * 4)])
def test_an_acl_replay_has_the_step_and_module_of_its_launch(case, times):
    (row,) = report("modules", public(f"cases/{case}/npu"))["tables"]["module_steps"]
    assert (row["path"], row["compute_ns"]) == ("Model", [us * 1000 for us in times])


def test_the_upload_of_a_models_weights_is_in_no_step():
    found = msprof_cli.kernels(public("nsys/cs336_2p7b_nvtx.sqlite"))
    times = found.groupby("step")["duration_ns"].sum()
    assert times.max() < 1.2 * times.min()


def test_unlabelled_steps_pair_with_labelled_ones(tmp_path):
    first, second = stripped("serving/stitched_a.json.gz", tmp_path), public("serving/stitched_b.json.gz")
    summary = report("calibrate", "--baseline", first, second, "--max-ratio", 1.01)["summary"]
    assert summary["ratio"] == pytest.approx(1, abs=0.002)


def test_sglangs_files_for_each_stage_are_one_run(tmp_path):
    for name, stage in (("sglang_qwen3_prefill.json.gz", "EXTEND"), ("sglang_qwen3_decode/replay.json.gz", "DECODE")):
        shutil.copyfile(public(f"serving/{name}"), tmp_path / f"1773709742.34-TP-0-{stage}.trace.json.gz")
    assert {row["kind"] for row in report("modules", tmp_path)["tables"]["timeline"]} == {"prefill", "decode"}
