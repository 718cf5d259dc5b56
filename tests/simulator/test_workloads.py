"""Graph replay, W8A8, experts, latent attention, schedules, memory and the range of a step."""

import json
import re
import shlex
from itertools import pairwise

import pytest

from msprof_cli.simulator.chip_file import load_chip
from msprof_cli.simulator.comm.fabric import Exchange
from msprof_cli.simulator.kernel import Kernel
from msprof_cli.simulator.workload.architecture import PRESETS
from msprof_cli.simulator.workload.layout import Layout
from msprof_cli.simulator.workload.settings import Workload
from msprof_cli.simulator.workload.shares import footprint
from msprof_cli.simulator.workload.transformer import record_stages
from support import ROOT, report, run
from support.simulator import assert_reads_as_its_truth, simulate_model

GIB = 2**30
# The sizes in the published config.json of DeepSeek-V2-Lite.
DEEPSEEK_V2_LITE = {
    "architectures": ["DeepseekV2ForCausalLM"],
    "first_k_dense_replace": 1,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "kv_lora_rank": 512,
    "moe_intermediate_size": 1408,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_attention_heads": 16,
    "num_experts_per_tok": 6,
    "num_hidden_layers": 27,
    "num_key_value_heads": 16,
    "q_lora_rank": None,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "vocab_size": 102400,
}
# With a vocabulary this small, the first and last stages of a pipeline are no slower than the rest.
EVEN_STAGES = {
    "hidden_size": 8192,
    "intermediate_size": 65536,
    "num_attention_heads": 64,
    "num_hidden_layers": 4,
    "vocab_size": 16,
}


def simulated(options, chip="910B2"):
    return report("simulate", "model", "--chip", chip, "--steps", 1, "--noise", 0, *shlex.split(options))


def workload(model, mode="decode", *, layers=None, batch=1, sequence=1024, microbatches=1, layout=(), **methods):
    sizes = PRESETS[model]._replace(layers=layers or PRESETS[model].layers)
    return Workload(sizes, Layout(*layout), mode, batch, sequence, microbatches, "bf16", **methods)


def launched(job, name, **options):
    """One rank's kernels of one type, or its exchanges of one kind."""
    (program,) = record_stages(load_chip("910B2"), job, **options)
    return [work for work in program.launched if name == (work.op_type if isinstance(work, Kernel) else work.op)]


def self_ns(found, phase, module=""):
    return sum(row["self_ns"] for row in found["tables"]["modules"] if row["phase"] == phase and module in row["path"])


SERVING = "--mode decode --batch 8 --graph --quant w8a8"
TRAINING = "--mode training --sequence 256 --microbatches 2 --schedule 1f1b --recompute --routing-skew 1.5"


@pytest.mark.parametrize(
    ("chip", "output", "options"),
    [
        *((chip, output, SERVING) for chip in ("910B2", "H100") for output in ("-o", "--chrome")),
        ("910B2", "-o", TRAINING),
    ],
)
@pytest.mark.sweep(2)
def test_every_format_reads_as_its_truth(tmp_path, chip, output, options):
    simulated(f"--model deepseek-v2-lite --layers 2 --ep 2 --steps 2 {options} {output} '{tmp_path}'", chip)
    assert_reads_as_its_truth(tmp_path)


@pytest.mark.parametrize(("chip", "options"), [("910B2", ["--graph"]), ("H100", [])], ids=["replay", "eager"])
def test_without_marks_inference_finds_the_truth(tmp_path, chip, options):
    truth = simulate_model(tmp_path, "--tp", 1, "--no-marks", *options, chip=chip)["ranks"][0]["self_ns"]
    tables = report("modules", tmp_path, "--jobs", 1)["tables"]
    # Only the graph's capture could tell a replay's ops.
    assert any(row["op"] == "aten::linear" for row in tables["ops"]) == ("--graph" not in options)
    found = {row["path"]: row["self_ns"] for row in tables["modules"]}
    layer = "forward:LlamaForCausalLM/LlamaModel/LlamaDecoderLayer"
    assert found["Layer/Attention/Core"] == truth[f"{layer}/LlamaAttention/Attention"]
    assert found["Layer/MLP/Down"] == truth[f"{layer}/LlamaMLP/RowParallelLinear"]


def test_a_graph_removes_the_waits_for_the_host_and_no_work():
    eager, graph = (simulated(f"--model tiny --mode decode --tp 1 --seq 16 {option}") for option in ("", "--graph"))
    assert graph["tables"]["modules"] == eager["tables"]["modules"]
    device_ns = self_ns(graph, "forward")
    assert device_ns < graph["summary"]["step_ns"] < device_ns + 100_000 < eager["summary"]["step_ns"] / 2


@pytest.mark.parametrize(
    ("model", "published"),
    [
        ("llama3-8b", 8_030_261_248),
        ("llama3-70b", 70_553_706_496),
        ("mixtral-8x7b", 46_702_792_704),
        ("deepseek-v2-lite", 15_706_484_224),
        ("deepseek-v3", 671_026_404_352),
    ],
)
def test_the_weights_are_those_of_the_published_model(model, published):
    assert footprint(workload(model)).weights_bytes == 2 * published


@pytest.mark.parametrize(
    ("model", "layout", "a_token"),
    [
        ("llama3-8b", (), 32 * 2 * 8 * 128),
        ("llama3-8b", (4, 1, 2), 16 * 2 * 2 * 128),
        ("llama3-8b", (16,), 32 * 2 * 1 * 128),  # Two ranks hold each of the 8 heads.
        ("deepseek-v3", (8,), 61 * (512 + 64)),  # Every rank holds the whole latent.
    ],
)
def test_the_kv_cache(model, layout, a_token):
    assert footprint(workload(model, batch=3, sequence=1000, layout=layout)).kv_cache_bytes == 2 * 3000 * a_token


def test_training_keeps_sixteen_bytes_a_parameter():
    needs = footprint(workload("llama3-8b", "training"))
    assert [size / 8_030_261_248 for size in needs[:4]] == [2, 2, 12, 0]


def test_a_job_that_does_not_fit_says_so_first_and_still_succeeds():
    options = "--mode decode --tp 1 --batch 256 --seq 8192 --steps 1"
    first = " ".join(run("simulate", "model", "--chip", "910B2", *options.split()).stdout.split("\n\n")[0].split())
    assert re.match(r"Does not fit on 910B2: .* has 64 GiB \(KV cache 288 GiB, weights 15\.\d+ GiB", first)
    assert "tokens/s" not in first

    found = simulated(f"{options} --layers 6 --baseline A100-40GB")
    summary = found["summary"]
    assert (summary["kv_cache_bytes"], summary["fits"], summary["baseline_fits"]) == (48 * GIB, True, False)
    assert ["would not fit on A100-40GB" in warning for warning in found["warnings"]] == [True]


def test_w8a8_halves_the_layers_weights_and_leaves_the_head():
    plain, small = workload("llama3-8b", layers=1), workload("llama3-8b", layers=1, quant="w8a8")
    in_a_layer = 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert footprint(plain).weights_bytes - footprint(small).weights_bytes == in_a_layer
    weights = [kernel.inputs[1] for kernel in launched(small, "QuantBatchMatmulV3")]
    assert sum(tensor.nbytes for tensor in weights) == in_a_layer
    assert [kernel.inputs[1].shape for kernel in launched(small, "MatMulV2")] == [(128256, 4096)]


def test_w8a8_speeds_up_a_decode_that_waits_for_its_weights():
    plain, small = (
        self_ns(simulated(f"--model llama3-70b --layers 1 --mode decode --tp 1 {option}"), "forward", "MLP")
        for option in ("", "--quant w8a8")
    )
    assert 0.4 < small / plain < 0.8


def test_a_latent_config_gives_the_same_job_as_its_preset(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DEEPSEEK_V2_LITE))
    ours, preset = (simulated(f"--layers 2 --model '{model}'") for model in (tmp_path, "deepseek-v2-lite"))
    assert (ours["tables"], ours["warnings"]) == (preset["tables"], [])


def test_latent_decoding_reads_the_compressed_cache_once():
    (core,) = launched(workload("deepseek-v3", layers=1, batch=4, sequence=1000), "FlashAttentionScore")
    assert sum(tensor.nbytes for tensor in core.inputs[1:]) == 2 * 4 * 1000 * (512 + 64)


def test_expert_parallelism_shares_out_whole_experts_and_loses_no_token():
    # Four ranks route 1,024 tokens each to 2 of 8 experts: 8,192 rows, of which the busy rank gets 2.5 quarters.
    job = workload("mixtral-8x7b", "inference", layers=1, layout=(1, 4, 1, 4), routing_skew=2.5)
    calm, busy = (launched(job, "GroupedMatmul", busy=busy)[0].inputs for busy in (False, True))
    assert (calm[0].shape, busy[0].shape) == ((1024, 4096), (5120, 4096))
    assert calm[1].shape == busy[1].shape == (2, 4096, 2 * 14336)
    assert launched(job, "all_to_all") == [Exchange("all_to_all", "ep", 5120 * 4096, "bf16")] * 2


def test_every_gradient_is_reduced_once_among_the_ranks_that_hold_it():
    job = workload("mixtral-8x7b", "training", layers=1, microbatches=3, layout=(1, 4, 1, 2), schedule="1f1b")
    reduced = launched(job, "all_reduce")
    shared = 4096 * (2 * 32000 + 2 * 4096 + 2 * 1024 + 8 + 3)  # Embedding, head, attention, router and three norms.
    assert sum(each.elements for each in reduced if each.group == "dp") == shared
    assert sum(each.elements for each in reduced if each.group == "edp") == 4 * 3 * 4096 * 14336
    assert job.layout.members("edp", 1) == (1, 3)


def test_match_names_the_rank_that_routing_overloads(tmp_path):
    options = "--layers", 1, "--tp", 1, "--dp", 2, "--ep", 2, "--routing-skew", 1.5
    truth = simulate_model(tmp_path, *options, model="mixtral-8x7b")
    assert truth["faults"] == [{"kind": "uneven_routing", "ranks": [1], "factor": 1.5}]
    (finding,) = report("match", tmp_path, "--jobs", 1)["tables"]["findings"]
    assert (finding["kind"], finding["ranks"]) == ("late_rank", [1])


@pytest.mark.parametrize(("schedule", "microbatches"), [("1f1b", 2), ("1f1b", 8), ("gpipe", 8)])
def test_a_pipeline_has_the_known_bubble(tmp_path, schedule, microbatches):
    """With p stages and m microbatches, a step takes (m + p - 1) / m times as long as one stage's passes."""
    (tmp_path / "config.json").write_text(json.dumps(EVEN_STAGES))
    options = f"--mode training --tp 1 --pp 4 --batch 8 --microbatches {microbatches} --schedule {schedule}"
    found = simulated(f"--model '{tmp_path}' {options}", "H100")
    passes_ns = self_ns(found, "forward", "CausalLM") + self_ns(found, "backward", "CausalLM")
    optimizer_ns = found["tables"]["ranks"][0]["compute_ns"] - passes_ns
    ratio = (found["summary"]["step_ns"] - optimizer_ns) / passes_ns
    assert ratio == pytest.approx((microbatches + 3) / microbatches, rel=0.02)


@pytest.mark.parametrize("microbatches", [1, 3, 6])
def test_under_1f1b_every_send_meets_a_receive(microbatches):
    job = workload("tiny", "training", layers=4, microbatches=microbatches, layout=(1, 1, 4), schedule="1f1b")
    stages = [[w for w in each.launched if isinstance(w, Exchange)] for each in record_stages(load_chip("A3"), job)]
    for earlier, later in pairwise(stages):
        sends = [each.op == "send" for each in earlier if each.group == "next"]
        assert sends == [each.op == "recv" for each in later if each.group == "previous"]
        assert sum(sends) == len(sends) / 2 == microbatches


def test_1f1b_holds_a_microbatch_for_each_stage_and_recomputation_only_the_layers_inputs():
    def activations(**options):
        return footprint(workload("llama3-8b", "training", **options)).activations_bytes

    # The first stage of four has a quarter of the layers, and at most four microbatches.
    first_stage = (activations() - 2 * 1024 * 128256) / 4
    assert activations(layout=(1, 1, 4), microbatches=16, schedule="1f1b") == 4 * first_stage
    assert activations(layout=(1, 1, 4), microbatches=16) >= 16 * first_stage
    assert activations(recompute=True) - activations(recompute=True, layers=31) == 2 * 1024 * 4096


def test_recomputation_adds_the_layers_forward_time_to_their_backward():
    plain, again = (simulated(f"--model tiny --mode training --tp 1 {option}") for option in ("", "--recompute"))
    assert self_ns(again, "forward") == self_ns(plain, "forward")
    added = self_ns(again, "backward") - self_ns(plain, "backward")
    assert added == pytest.approx(self_ns(plain, "forward", "DecoderLayer"), rel=1e-4)


def ends(options, chip="910B2"):
    summary = simulated(options, chip)["summary"]
    return [summary[f"step_{end}_ns"] / summary["step_ns"] for end in ("low", "high")]


def test_the_range_follows_what_the_step_waits_for(tmp_path):
    measured = ends("--tp 1 --layers 2 --batch 2")
    assert 0.6 < measured[0] < 0.97 and 1.03 < measured[1] < 1.6
    assert ends("--tp 1 --layers 2 --batch 2", "H20")[1] > measured[1] + 0.1  # Its efficiencies are assumed.
    assert ends("--tp 8 --layers 2 --batch 2")[1] > measured[1] + 0.1  # Its collectives were never measured.
    host_bound = "--model tiny --mode decode --tp 1 --seq 16"
    assert ends(host_bound) == pytest.approx([0.5, 2], rel=0.03)
    assert ends(f"{host_bound} --stall data_loader=1s") == pytest.approx([1, 1], rel=0.01)
    (chip := tmp_path / "own.toml").write_text(
        'version = 1\nname = "own"\nbase = "910B2"\n[host]\nop_us = 30\nlaunch_us = 9'
    )
    assert ends(host_bound, chip) == pytest.approx([0.8, 1.25], rel=0.03)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--mode training --quant w8a8", "inference or decode"),
        ("--recompute", "--mode training"),
        ("--schedule 1f1b", "--mode training"),
        ("--ep 2", "a model with experts"),
        ("--model deepseek-v3 --layers 3 --ep 2", "first 3 layers"),
        ("--model mixtral-8x7b --tp 1 --dp 3 --ep 3", "8 experts"),
        ("--model mixtral-8x7b --ep 4", "tp x dp"),
        ("--model mixtral-8x7b --routing-skew 2", "--ep 2"),
        ("--model mixtral-8x7b --tp 8 --ep 8 --routing-skew 5", "--routing-skew 4"),
        ("--routing-skew nan", "a factor from 1"),
    ],
)
def test_options_that_cannot_hold_are_wrong_usage(options, cause):
    assert cause in " ".join(run("simulate", "model", "--chip", "A3", *options.split(), status=2).stderr.split())


def test_the_demo_blames_the_host_and_ends_with_its_page(tmp_path, monkeypatch):
    recipe = re.search(r"^demo:.*\n((?:\t.*\n)+)", (ROOT / "Makefile").read_text(), re.MULTILINE)[1]
    *_, command = re.findall(r"\$\(BIN\)/msprof-cli (.*)", recipe)
    monkeypatch.chdir(ROOT)
    page = tmp_path / "page.html"
    found = report(*shlex.split(command.replace("$(PAGE)", shlex.quote(str(page)))), "--jobs", 1)
    assert found["tables"]["findings"][0]["kind"] == "host_bound"
    assert found["summary"]["structure"] == "inferred"
    assert page.is_file()
    assert "$(PAGE)" in recipe.splitlines()[-1]
