"""Advice keeps a model's results, rests on no guess, and can be tried at once."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pandas as pd
import pytest

import msprof_cli
from msprof_cli.catalogue import look_up
from msprof_cli.profile.roofline import roofline_of
from msprof_cli.trace.kernels import lookup
from support import public, report, run
from support.scene import repeated
from support.scene_files import ascend, kineto

CAPTURES = [
    *(f"kineto/{model}_{chip}.json.gz" for model in ("bert", "qwen", "timesformer") for chip in ("h100", "mi300")),
    *(f"ascend/{name}" for name in ("alexnet_db_level1", "alexnet_text_level1", "qwen3_tables", "mlp_text_2026")),
    *(f"models/{name}.json.gz" for name in ("sd35", "resnet18_ddp", "recommender")),
    "kineto/gptoss_b200.json.gz",
]


def advice(path):
    return {row["kind"]: row["advice"] for row in report("advise", path)["tables"]["findings"]}


def documented_ops(torch):
    """torch_npu's fused ops, from the formulas and the defaults in its documentation."""

    def npu_geglu(x, dim=-1, approximate=1, activate_left=False):
        left, right = x.chunk(2, dim)
        gate, up = (left, right) if activate_left else (right, left)
        gelu = torch.nn.functional.gelu(gate, approximate="tanh" if approximate else "none")
        return gelu * up, gelu

    def npu_swiglu(x, dim=-1):
        left, right = x.chunk(2, dim)
        return left * left.sigmoid() * right

    def npu_rms_norm(x, gamma, epsilon=1e-6):
        scale = 1 / (x.square().mean(-1, keepdim=True) + epsilon).sqrt()
        return x * scale * gamma, scale

    def npu_rotary_mul(x, r1, r2):
        first, second = x.chunk(2, -1)
        return r1 * x + r2 * torch.cat([-second, first], -1)

    def npu_fusion_attention(q, k, v, heads, layout, atten_mask=None, scale=1.0):
        scores = (q @ k.transpose(-1, -2) * scale).masked_fill(atten_mask, -torch.inf)
        return (scores.softmax(-1) @ v,)

    ops = npu_geglu, npu_swiglu, npu_rms_norm, npu_rotary_mul, npu_fusion_attention
    return SimpleNamespace(**{op.__name__: op for op in ops})


_CENTRED = "(x - x.mean(-1, keepdim=True))"
UNFUSED = {
    "gated_gelu.ascend": "torch.nn.functional.gelu(x) * up",
    "unfused_swiglu.ascend": "torch.nn.functional.silu(x) * up",
    "unfused_rmsnorm.ascend": "x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt() * weight",
    "unfused_rmsnorm.try": "x * (x.pow(2).mean(-1, keepdim=True) + eps).rsqrt() * weight",
    "unfused_layernorm.try": f"{_CENTRED} * ({_CENTRED}.pow(2).mean(-1, keepdim=True) + eps).rsqrt() * weight + bias",
    "unfused_rotary.ascend": "x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin",
    "unfused_softmax.try": "(x - x.amax(-1, True)).exp() / (x - x.amax(-1, True)).exp().sum(-1, True)",
    "unfused_gelu.try": "0.5 * x * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x.pow(3))))",
    "unfused_attention.try": "(q @ k.mT * scale).masked_fill(~mask, -torch.inf).softmax(-1) @ v",
    "unfused_attention.ascend": "(q @ k.mT * scale).masked_fill(~mask, -torch.inf).softmax(-1) @ v",
}


@pytest.mark.parametrize("entry", UNFUSED)
def test_the_advised_call_computes_what_the_kernels_did(entry):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    names = {name: torch.randn(2, 2, 8, 8, dtype=torch.float64) for name in ("x", "up", "cos", "sin", "q", "k", "v")}
    names |= {name: torch.randn(8, dtype=torch.float64) for name in ("weight", "bias")}
    names |= {"joined": torch.cat([names["x"], names["up"]], -1), "mask": torch.ones(8, 8).tril().bool()}
    names |= {"eps": 0.01, "scale": 0.3, "heads": 2, "dim": -1, "torch": torch, "torch_npu": documented_ops(torch)}
    calls = re.findall(r"torch(?:_npu)?(?:\.\w+)+\([^()]+\)(?:\[0\])?", look_up(entry))
    assert calls
    for call in calls:
        torch.testing.assert_close(eval(call, names), eval(UNFUSED[entry], names))


def test_the_published_cases_get_safe_advice():
    assert "activate_left=True" in advice(public("cases/geglu_advice/npu"))["unfused_swiglu"]
    assert "refuse bf16" in advice(public("cases/bf16_optimizer_advice/npu"))["unfused_optimizer"]
    found = advice(public("cases/unfused_layernorm/npu"))
    assert "unfused_layernorm" in found and "npu_rms_norm" not in " ".join(found.values())


@pytest.mark.parametrize(
    ("kernels", "kind"),
    [
        ("ReduceMax Sub Exp ReduceSum RealDiv", "unfused_softmax"),
        ("ReduceMean Sub Square ReduceMean Add Sqrt RealDiv Mul Add", "unfused_layernorm"),
        ("Square ReduceMean Add Rsqrt Mul Mul", "unfused_rmsnorm"),
        ("ScatterElements", "heavy_kernel"),
    ],
)
def test_what_an_expert_sees_at_once(tmp_path, kernels, kind):
    def step(scene):
        for kernel in ("MatMulV2", *kernels.split()):
            scene.op("aten::op", kernel, 200)

    assert kind in advice(ascend(tmp_path / "npu", repeated(step)))


def test_the_real_pipelines_slow_stage_has_an_unfused_loss():
    result = msprof_cli.advise(public("ascend/qwen3_tables"), jobs=1)
    # Its eight longest passes over the logits add up to 99.8 ms in the kernel table.
    assert (result.findings[0].kind, result.findings[0].gain_ns) == ("unfused_loss", pytest.approx(100e6, rel=0.05))


@pytest.mark.parametrize(
    ("name", "category", "dtype"),
    [
        ("nvjet_sm103_tst_64x16_64x16_4x1_v_bz_TNT", "matmul", "bf16"),
        ("void ck::kernel_moe_gemm<ck::GridwiseMoeGemm<unsigned short, ck::Tuple<float>>>", "matmul", None),
        ("_ZN5aiter9fmha_fwdIDF16bEEv", "attention", "bf16"),
        ("void paged_attention_kernel<__hip_bfloat16, (vllm::Fp8KVCacheDataType)0>", "attention", "bf16"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16_knob_7", "attention", None),
        ("ampere_sgemm_128x64_tn", "matmul", "fp32"),
        ("per_channel_cast_and_transpose", "quantize", None),
        ("triton_red_fused__to_copy_add_mean_mul_pow_rsqrt_transpose_view_3", "reduction", None),
        ("triton_poi_fused__unsafe_view_clone_transpose_1", "layout", None),
    ],
)
def test_a_name_gives_only_what_its_library_means_by_it(name, category, dtype):
    assert (lookup.look_up(name).category, lookup.look_up(name).dtype) == (category, dtype)


def test_bf16_servers_are_not_told_of_their_types():
    sides = public("models/qwen3moe_b300.json.gz"), public("models/qwen3moe_mi300.json.gz")
    assert "fp32" not in advice(sides[1])
    assert "dtype" not in [row["kind"] for row in report("calibrate", "--baseline", *sides)["tables"]["findings"]]


def test_a_gap_is_laid_on_its_longest_stall(tmp_path):
    def step(scene):
        scene.op("aten::mm", "gemm", 100)
        scene.call("cudaFree", 9000)
        scene.call("cudaMalloc", 500)
        scene.op("aten::mm", "gemm", 100)

    places = report("advise", kineto(tmp_path / "trace", repeated(step)))["tables"]["gap_places"]
    assert {row["call"] for row in places if row["cause"] == "allocation"} == {"cudaFree"}


@pytest.mark.parametrize(
    ("name", "flops"),
    [("cudnn_attention/gpu.json", 206.2e9), ("mla_value_size/npu", 85.9e9), ("window_flops/trace.json", 6.80e13)],
)
def test_attention_has_its_published_work(name, flops):
    assert report("modules", public(f"cases/{name}"))["summary"]["flops"] == pytest.approx(flops, rel=0.001)


def test_the_published_cases_of_bytes_and_peaks():
    def row(name, category):
        rows = report("modules", public(f"cases/{name}"))["tables"]["efficiency"]
        return next(row for row in rows if row["category"] == category)

    rotary = row("rotary_table_bytes/gpu.json", "rotary")
    assert 21e6 <= rotary["traffic_bytes"] / rotary["calls"] <= 43e6
    assert row("h20_fp8/gpu.json", "matmul")["peak_share"] == pytest.approx(0.77, abs=0.01)
    assert row("ascend950_variant/npu", "matmul")["bound"] is None


@pytest.mark.parametrize("name", CAPTURES)
@pytest.mark.sweep(4)
def test_no_real_kernel_computes_faster_than_its_chip_can(name):
    rows = msprof_cli.modules(public(name), jobs=1, page=False).tables["efficiency"]
    assert rows[rows["flops"].notna() & rows["tflops"].isna()].empty  # Such a rate would be withheld.


def test_ascends_convolutions_have_the_work_of_their_layers():
    rows = report("modules", public("ascend/alexnet_db_level1"), "--ranks", 0)["tables"]["efficiency"]
    known = [row for row in rows if (row["category"], row["phase"]) == ("convolution", "forward") and row["flops"]]
    # AlexNet's second layer, on 32 images: 64 to 192 channels, with a window of 5 on 27 x 27 pixels.
    assert max(row["flops"] / row["calls"] for row in known) == 2 * 32 * 27 * 27 * 64 * 192 * 5 * 5


def test_a_slow_shape_names_its_kernels_and_its_padding():
    sides = "--baseline", public("kineto/timesformer_h100.json.gz"), public("kineto/timesformer_mi300.json.gz")
    (finding,) = (row for row in report("calibrate", *sides)["tables"]["findings"] if row["kind"] == "misaligned")
    said = " ".join([finding["message"], *finding["evidence"]])
    assert re.search(r"M \d+, N \d+, K \d+", said) and "Cijk_" in said and "N is 8" in said and "pad it to 16" in said


@pytest.mark.parametrize("command", ["advise", "calibrate"])
def test_the_script_runs_on_a_cpu_and_keeps_names_as_data(tmp_path, command):
    pytest.importorskip("torch")
    options = "--chip", "A100", "--model", "tiny", "--seq", 16, "--tp", 1, "--chrome", tmp_path / "job"
    run("simulate", "model", *options)
    (trace,) = (tmp_path / "job").glob("*.trace.json")
    trace.write_text(trace.read_text().replace("nvjet", "gemm'+exit(7)+'\\\"\\n"))
    baseline = ["--baseline", trace] if command == "calibrate" else []
    run(command, *baseline, trace, "--repro", tmp_path / "shapes.py")
    done = subprocess.run([sys.executable, tmp_path / "shapes.py", "cpu"], capture_output=True, text=True, check=True)
    assert re.search(r"matmul \(1, 16, \d+, \d+\) bfloat16: seen [\d.]+ us.*\n    a @ b: [\d.]+ us", done.stdout)
    assert "failed" not in done.stdout
    assert "end in .py" in run(command, *baseline, trace, "--repro", tmp_path / "shapes.txt", status=2).stderr


def one_kernel(tmp_path, op_type, inputs, outputs, us):
    heading = "Name,Type,Accelerator Core,Start Time(us),Duration(us),Input Shapes,Input Data Types,Output Shapes"
    types = ";".join(["DT_BF16"] * len(inputs.split(";")))
    row = f'{op_type},{op_type},AI_CORE,1000.5,{us},"{inputs}",{types},"{outputs}",DT_BF16'
    (tmp_path / "kernel_details.csv").write_text(f"{heading},Output Data Types\n{row}\n")
    return report("modules", tmp_path)


@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs", "flops"),
    [
        ("GroupedMatmul", "4096,2048;8,2048,768", "4096,768", 2 * 4096 * 2048 * 768),
        ("GroupedMatmul", "4,2048;8,2048,768", "4,768", None),
        ("IncreFlashAttention", "4,32,1,128;4,8,1000,128;4,8,1000,128", "4,32,1,128", 4 * 4 * 32 * 1000 * 128),
        ("IncreFlashAttention", "4,32,1,128;4,8,1000,128;4,8,1000,128;;;4", "4,32,1,128", None),
    ],
)
def test_work_is_known_only_where_shapes_tell_it(tmp_path, op_type, inputs, outputs, flops):
    assert one_kernel(tmp_path, op_type, inputs, outputs, 500)["summary"]["flops"] == flops


@pytest.mark.parametrize(("us", "chip"), [(1200, "910B4"), (650, "910B4-1")])
def test_a_rate_beyond_a_910b4s_memory_shows_the_wider_part(tmp_path, us, chip):
    ranks = pd.DataFrame(one_kernel(tmp_path, "Add", "8192,16384;8192,16384", "8192,16384", us)["tables"]["ranks"])
    assert roofline_of(ranks.assign(cube_cores=20, cube_mhz=1500), None).chip.name == chip
