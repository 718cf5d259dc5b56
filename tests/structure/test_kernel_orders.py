"""Layers as servers and training frameworks launch them, written out kernel by kernel with the part of each."""

import json

import pytest

import msprof_cli
from support import report, run
from support.bare import bare

GEMM, ADD = (
    "nvjet_tst_128x256_64x4_2x1_v_bz_TNT",
    "void at::native::vectorized_elementwise_kernel<4, CUDAFunctor_add<float>>",
)
NORM, ALL_REDUCE = (
    "void vllm::fused_add_rms_norm_kernel<c10::BFloat16, 8>()",
    "void vllm::cross_device_reduce_1stage<8>()",
)
FLASH, SILU = (
    "void cutlass::device_kernel<flash::FlashAttnFwdSm90<Combine>>()",
    "void vllm::act_and_mul_kernel<float>()",
)
QUANT, SPLIT = "void vllm::dynamic_per_token_scaled_fp8_quant_kernel<T>()", "void cublasLt::splitKreduce_kernel<32>()"
ATTENTION = [(NORM, "Norm"), (GEMM, "QKV"), (FLASH, "Core"), (GEMM, "Output"), (NORM, "Norm")]
MLP = [(GEMM, "Up"), (SILU, "Activation"), (GEMM, "Down")]
LAYERS = {
    "fp8, split-K and tensor parallel": [
        *[(NORM, "Norm"), (QUANT, "QKV"), (GEMM, "QKV"), (SPLIT, "QKV"), ("rotary_embedding_kernel", "Attention")],
        *[("flash::prepare_varlen_num_blocks_kernel", "Attention"), (FLASH, "Core")],
        *[("void cutlass::device_kernel<flash::FlashAttnFwdCombine<T>>()", "Core")],
        *[(QUANT, "Output"), (GEMM, "Output"), (SPLIT, "Output"), (ALL_REDUCE, "Output"), (NORM, "Norm")],
        *[(QUANT, "Up"), (GEMM, "Up"), (SILU, "Activation"), (QUANT, "Down"), (GEMM, "Down"), (ALL_REDUCE, "Down")],
    ],
    "an activation in the matmul's epilogue": [*ATTENTION, (GEMM, "Up"), (GEMM, "Down"), (ADD, "Layer")],
    "Inductor's unnamed kernels": [
        *[("triton_red_fused_2", "Norm"), (GEMM, "QKV"), ("triton_poi_fused_3", "Attention"), (FLASH, "Core")],
        *[(GEMM, "Output"), ("triton_red_fused_0", "Norm"), (GEMM, "Up"), ("triton_poi_fused_1", "Activation")],
        (GEMM, "Down"),
    ],
    "FlashInfer's namespace": [
        *[("void flashinfer::norm::FusedAddRMSNormKernel<8u>()", "Norm"), (GEMM, "QKV")],
        ("void flashinfer::BatchQKApplyRotaryPosIdsCosSinCacheKernel<false>()", "Attention"),
        ("void flashinfer::BatchPrefillWithPagedKVCacheKernel<T>()", "Core"),
        ("void flashinfer::PersistentVariableLengthMergeStatesKernel<8u>()", "Core"),
        *[(GEMM, "Output"), ("void flashinfer::norm::FusedAddRMSNormKernel<8u>()", "Norm"), (GEMM, "Up")],
        *[("void flashinfer::activation::act_and_mul_kernel<T>()", "Activation"), (GEMM, "Down")],
    ],
    "an all-reduce with the norm in it": [
        *[(GEMM, "QKV"), (FLASH, "Core"), (GEMM, "Output"), ("flashinfer::allreduce_fusion_kernel_oneshot", "Output")],
        *[*MLP, ("flashinfer::allreduce_fusion_kernel_oneshot", "Down")],
    ],
    "absorbed latent attention with shared and routed experts": [
        *[(NORM, "Norm"), (GEMM, "QKV"), (NORM, "Attention"), (GEMM, "QKV"), (GEMM, "QKV")],
        *[("concat_and_cache_mla_kernel", "Attention"), ("flash_fwd_splitkv_mla_kernel", "Core")],
        *[("flash_fwd_mla_combine_kernel", "Core"), (GEMM, "Output"), (GEMM, "Output"), (NORM, "Norm")],
        *[(GEMM, "Router"), (GEMM, "Experts"), (SILU, "Experts"), (GEMM, "Experts"), ("grouped_topk_kernel", "Router")],
        *[("moe_align_block_size_kernel", "Dispatch"), ("fused_moe_kernel", "Experts"), (SILU, "Experts")],
        *[("fused_moe_kernel", "Experts"), ("moe_sum_kernel", "Combine"), (ALL_REDUCE, "Combine")],
    ],
    "experts behind an all-to-all": [
        *[*ATTENTION, (GEMM, "Router"), ("topkGatingSoftmax", "Router"), ("moe_permute_kernel", "Dispatch")],
        *[("ncclDevKernel_SendRecv", "Dispatch"), ("grouped_gemm_kernel", "Experts"), (SILU, "Experts")],
        *[
            ("grouped_gemm_kernel", "Experts"),
            ("ncclDevKernel_SendRecv", "Combine"),
            ("moe_unpermute_kernel", "Combine"),
        ],
        (ADD, "Layer"),
    ],
    "DeepEP and DeepGEMM, with a norm and an attention of FlashInfer's": [
        ("kernel_cutlass_kernel_flashinfernormkernelsfused_add_rmsnormFusedAddRMSNormKernel_object_at_0", "Norm"),
        *[(GEMM, "QKV"), ("kernel_mha", "Core"), (GEMM, "Output"), (NORM, "Norm"), (GEMM, "Router")],
        *[("moe_fused_gate_kernel", "Router"), ("void deep_ep::internode_ll::dispatch<true>()", "Dispatch")],
        *[("deep_gemm::sm90_fp8_gemm_1d2d_impl", "Experts"), (SILU, "Experts")],
        *[
            ("deep_gemm::sm90_fp8_gemm_1d2d_impl", "Experts"),
            ("void deep_ep::internode_ll::combine<7168>()", "Combine"),
        ],
    ],
    "Ascend W8A8": [
        *[("AddRmsNormQuant", "Norm"), ("QuantBatchMatmulV3", "QKV"), ("RopeKernel", "Attention")],
        *[
            ("ReshapeAndCacheNdKernel", "Attention"),
            ("PagedAttentionMaskNdKernel", "Core"),
            ("AscendQuantV2", "Output"),
        ],
        *[("QuantBatchMatmulV3", "Output"), ("hcom_allReduce__1_0_1", "Output"), ("AddRmsNorm", "Norm")],
        *[("MatMulV2", "Router"), ("MoeGatingTopK", "Router"), ("MoeDistributeDispatchV2", "Dispatch")],
        *[("GroupedMatmul", "Experts"), ("DequantSwigluQuant", "Experts"), ("GroupedMatmul", "Experts")],
        ("MoeDistributeCombineV2", "Combine"),
    ],
}


def passes(layer, count=2, layers=4, ascend=False):
    lookup, norm, matmul, choice = (
        ("GatherV2", "RmsNorm", "MatMulV2", "ArgMaxV2")
        if ascend
        else ("indexSelectLargeIndex", NORM, GEMM, "argmax_kernel")
    )
    return [(lookup, "Embedding"), *layer * layers, (norm, "Head"), (matmul, "Head"), (choice, "Head")] * count


def names_of(found):
    return found["path"].str.rpartition("/")[2].tolist()


@pytest.mark.parametrize("name", LAYERS)
def test_every_kernel_is_in_its_part(tmp_path, name):
    kernels = passes(LAYERS[name], ascend="Ascend" in name)
    path = bare(tmp_path, [kernel for kernel, _ in kernels], "ascend" if "Ascend" in name else "gpu")
    found = msprof_cli.kernels(path)
    assert names_of(found) == [part for _, part in kernels]
    assert found["step"].value_counts().tolist() == [len(kernels) // 2] * 2


def test_mambas_layers_between_attentions_have_a_mixer(tmp_path):
    mixer = [(NORM, "Norm"), (GEMM, "In"), ("causal_conv1d_fwd_kernel", "Core"), ("selective_scan_fwd_kernel", "Core")]
    kernels = passes([*ATTENTION, *MLP, *mixer, (GEMM, "Output"), (NORM, "Norm"), *MLP])
    found = msprof_cli.kernels(bare(tmp_path, [kernel for kernel, _ in kernels]))
    assert names_of(found) == [part for _, part in kernels]
    assert found["path"].str.startswith("Layer/Mixer/").sum() == 2 * 4 * 4
    assert found["step"].value_counts().tolist() == [len(kernels) // 2] * 2


def test_layers_of_an_unknown_kind_between_ours_are_blocks(tmp_path):
    unknown = [NORM, GEMM, "my_kernel", GEMM, NORM, GEMM, SILU, GEMM]
    kernels = passes([*ATTENTION, *MLP, *((kernel, "Block") for kernel in unknown)], count=1, layers=6)
    found = msprof_cli.kernels(bare(tmp_path, [kernel for kernel, _ in kernels]))
    unknown_ones = [ours for ours, (_, part) in zip(names_of(found), kernels, strict=True) if part == "Block"]
    assert set(unknown_ones) <= {"Block", "(no module)"}
    assert unknown_ones.count("Block") > 0.8 * len(unknown_ones)
    assert names_of(found).count("Down") == 6
    assert found["step"].isna().all()


def test_attention_alone_is_no_transformer(tmp_path):
    found = msprof_cli.kernels(bare(tmp_path, [GEMM, FLASH, GEMM] * 9), structure="inferred")
    assert set(found["path"]) <= {"(no module)", "(outside steps)"}


def test_an_encoders_pass_is_part_of_the_step_that_it_feeds(tmp_path):
    step = passes([*ATTENTION, *MLP], 1, layers=2) + passes([*ATTENTION, *MLP], 1, layers=5)
    found = msprof_cli.kernels(bare(tmp_path, [kernel for kernel, _ in step * 3]))
    assert found["step"].value_counts().tolist() == [len(step)] * 3


def test_a_collective_that_runs_beside_the_layers_is_in_none_of_them(tmp_path):
    kernels = passes([*ATTENTION, *MLP])
    trace = json.loads((path := bare(tmp_path, [kernel for kernel, _ in kernels])).read_text())
    beside = trace["traceEvents"][4] | {"name": "ncclDevKernel_AllGather_RING_LL", "tid": 9, "dur": 70}
    path.write_text(json.dumps({"traceEvents": [*trace["traceEvents"], beside | {"ts": beside["ts"] + 5}]}))
    found = msprof_cli.kernels(path)
    assert names_of(found[found["kind"] == "communication"]) == ["(no module)"]
    assert names_of(found[found["kind"] == "compute"]) == [part for _, part in kernels]


def test_steps_whose_attention_is_made_for_decode_are_told_from_prefills(tmp_path):
    decode = [("paged_attention_v1_kernel" if kernel == FLASH else kernel, part) for kernel, part in ATTENTION]
    kernels = passes([*ATTENTION, *MLP], 1) + passes([*decode, *MLP], 3)
    timeline = report("modules", bare(tmp_path, [kernel for kernel, _ in kernels]))["tables"]["timeline"]
    assert [row["kind"] for row in timeline] == ["prefill", "decode", "decode", "decode"]


@pytest.mark.parametrize("chip", ["910B2", "H100"])
@pytest.mark.parametrize("model", ["qwen3-8b", "qwen3-30b-a3b"])
@pytest.mark.slow
def test_each_stage_of_a_simulated_pipeline_has_its_layers_once_for_each_microbatch(tmp_path, chip, model):
    job = "--mode", "training", "--layers", 12, "--pp", 3, "--tp", 2, "--microbatches", 4, "--steps", 2
    run("simulate", "model", "--chip", chip, "--model", model, *job, "-o", tmp_path / "job")
    marked, inferred = (msprof_cli.kernels(tmp_path / "job", structure=name) for name in ("marks", "inferred"))
    for module, part in (("QKVParallelLinear", "QKV"), ("Attention/RowParallelLinear", "Output"), ("LMHead", "Head")):
        own = marked["path"].str.endswith(module) & (marked["category"] == "matmul")
        assert set(names_of(inferred[own])) == {part}
    is_matmul = marked["category"] == "matmul"
    assert inferred["phase"][is_matmul].equals(marked["phase"][is_matmul])
    rows = report("modules", tmp_path / "job", "--structure", "inferred", "--instances")["tables"]["modules"]
    layers = [(row["path"], row["calls"]) for row in rows if row["name"].startswith("Layer#")]
    assert layers == [(f"Layer#{n}", 8) for n in range(4)] * 12


def test_a_lost_core_does_not_join_two_steps(tmp_path):
    kernels = [kernel for kernel, _ in passes([*ATTENTION, *MLP], count=6, layers=12)]
    del kernels[[n for n, kernel in enumerate(kernels) if kernel == FLASH][30]]
    assert msprof_cli.kernels(bare(tmp_path, kernels))["step"].nunique() == 6


def test_layers_whose_attention_is_unknown_are_not_steps(tmp_path):
    layer = [kernel.replace(FLASH, "my_kernel") for kernel, _ in (*ATTENTION, *MLP)]
    assert msprof_cli.kernels(bare(tmp_path, layer * 9))["step"].isna().all()


def test_gradient_buckets_that_queue_behind_backward_are_in_no_layer(tmp_path):
    job = "--mode", "training", "--layers", 4, "--tp", 1, "--dp", 2, "--steps", 1
    run("simulate", "model", "--chip", "910B2", *job, "-o", tmp_path / "job")
    found = msprof_cli.kernels(tmp_path / "job", structure="inferred")
    assert set(found["path"][found["kind"] == "communication"]) == {"(no module)"}
