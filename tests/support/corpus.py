"""The steps that record_architectures.py recorded, as bare captures.

The kernels' names are our choice: one for each op, after those of PyTorch, cuDNN, mamba_ssm, causal_conv1d and
flash-linear-attention. Ascend's names for scans and delta rules are guesses. No accelerator ran these models.
"""

import gzip
import json
import re
from collections import Counter
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msprof_cli
from support.bare import bare, kernel_of

STEPS = 3
BETWEEN_LAYERS = "Embedding|Head"
DEVELOPMENT = Path(__file__).parents[1] / "structure" / "architectures.json.gz"
_NATIVE = "void at::native::{}<float>()"
_ELEMENTWISE = "void at::native::vectorized_elementwise_kernel<4, at::native::{}, std::array<char*, 2ul> >(int)"
# For the ops that `kernel_of` does not know: a kernel on a GPU, and an op type on Ascend.
_KERNELS = {
    r"_grouped_mm": ("void cutlass::device_kernel<GemmUniversal<GroupProblemShape<T>>>()", "GroupedMatmul"),
    r"causal_conv": ("void causal_conv1d_channellast_fwd_kernel<T>(ConvParamsBase)", "CausalConv1d"),
    r"causal_conv_backward": ("void causal_conv1d_channellast_bwd_kernel<T>(ConvParamsBwd)", "CausalConv1dGrad"),
    r"selective_scan": ("void selective_scan_fwd_kernel<T>(SSMParamsBase)", "SelectiveScan"),
    r"selective_scan_backward": ("void selective_scan_bwd_kernel<T>(SSMParamsBwd)", "SelectiveScanGrad"),
    r"chunk_scan": ("_chunk_scan_fwd_kernel",) * 2,
    r"chunk_scan_backward": ("_chunk_scan_chunk_state_bwd_dx_kernel",) * 2,
    r"delta_rule": ("chunk_gated_delta_rule_fwd_kernel_h_blockdim64", "ChunkGatedDeltaRule"),
    r"delta_rule_backward": ("chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64", "ChunkGatedDeltaRuleGrad"),
    r"dense_convolution": ("sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc_cudnn", "Conv2D"),
    r"dense_convolution_backward": (
        "sm90_xmma_dgrad_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc_cudnn",
        "Conv2DBackpropInput",
    ),
    r"rms_norm": ("void at::native::vectorized_layer_norm_kernel<float, float, true>()", "RmsNorm"),
    r"rms_norm_backward": ("void at::native::layer_norm_grad_input_kernel<float, float, true>()", "RmsNormGrad"),
    r"native_batch_norm": (_NATIVE.format("batch_norm_transform_input_kernel"), "BatchNormV3"),
    r"native_batch_norm_backward": (_NATIVE.format("batch_norm_backward_kernel"), "BNTrainingReduceGrad"),
    r"native_group_norm": (_NATIVE.format("RowwiseMomentsCUDAKernel"), "GroupNorm"),
    r"native_group_norm_backward": (_NATIVE.format("ComputeInternalGradientsCUDAKernel"), "GroupNormGrad"),
    r"dropout": (_NATIVE.format("fused_dropout_kernel_vec"), "DropOutDoMask"),
    r"dropout_backward": (_ELEMENTWISE.format("masked_scale_kernel<bool, float>"), "DropOutDoMask"),
    r"max_pool2d_with_indices": (_NATIVE.format("max_pool_forward_nchw"), "MaxPoolWithArgmaxV1"),
    r"max_pool2d_with_indices_backward": (_NATIVE.format("max_pool_backward_nchw"), "MaxPoolGradWithArgmaxV1"),
    r"upsample_nearest2d": (_NATIVE.format("upsample_nearest2d_out_frame"), "ResizeNearestNeighborV2"),
    r"upsample_nearest2d_backward": (
        _NATIVE.format("upsample_nearest2d_backward_out_frame"),
        "ResizeNearestNeighborV2Grad",
    ),
    r"sort": (_NATIVE.format("radixSortKVInPlace"), "Sort"),
    r"histc": ("void at::cuda::kernelHistogram1D<float>()", "HistogramV2"),
    r"roll": (_NATIVE.format("roll_cuda_kernel"), "Roll"),
    r"where": (_ELEMENTWISE.format("where_kernel_impl"), "SelectV2"),
    r"masked_fill_?": (_ELEMENTWISE.format("masked_fill_kernel"), "MaskedFill"),
    r"clamp\w*|hardtanh": (_ELEMENTWISE.format("launch_clamp_scalar"), "ClipByValueV2"),
    r"hardtanh_backward": (_ELEMENTWISE.format("hardtanh_backward_kernel"), "HardtanhGrad"),
}
# Ops that run the same kernel as another.
_ALIKE = {"baddbmm": "bmm", "index_put_": "index_put", "max": "sum", "amax": "sum", "fill_": "full", "zero_": "full"}


class Op(NamedTuple):
    name: str
    path: str
    """The true path, or several that are as true, parted by "|"."""
    phase: str
    """forward, backward or optimizer."""
    time_ns: int


def recorded_steps(file=DEVELOPMENT):
    """The ops of one step, by "ARCHITECTURE MODE"."""
    runs = json.loads(gzip.decompress(Path(file).read_bytes()))
    return {name: [Op(*run["ops"][number]) for number in run["order"]] for name, run in runs.items()}


@cache
def kernel_name(op, vendor):
    names = next((names for key, names in _KERNELS.items() if re.fullmatch(key, op)), None)
    return names[vendor == "ascend"] if names else kernel_of(_ALIKE.get(op, op), vendor)


def capture_of(folder, ops, vendor="gpu"):
    return bare(folder, [(kernel_name(op.name, vendor), round(op.time_ns / 1000)) for op in ops], vendor)


def verdict_on(op, path, phase):
    truths = op.path.split("|")
    if path in ("(no module)", "(outside steps)"):
        return "declined"
    if (phase == "backward") != (op.phase == "backward"):
        return "wrong"
    if path in truths:
        return "right"
    if path == "Block" and op.path == BETWEEN_LAYERS:
        return "coarse"
    ancestor = "Layer" if path == "Block" else path
    return "coarse" if any(f"{truth}/".startswith(f"{ancestor}/") for truth in truths) else "wrong"


def score(step, folder, vendor="gpu"):
    """The share of time by verdict, the verdict on the steps, and the share of each kind of miss."""
    ops = step * STEPS
    found = msprof_cli.kernels(capture_of(folder, ops, vendor), structure="inferred")
    total_ns = sum(op.time_ns for op in ops)
    shares, misses = Counter(), Counter()
    for (op, path, phase), count in Counter(zip(ops, found["path"], found["phase"], strict=True)).items():
        verdict, share = verdict_on(op, path, phase), count * op.time_ns / total_ns
        shares[verdict] += share
        if verdict != "right":
            misses[f"{verdict}: {op.name} of {op.path} ({op.phase}) is in {path} ({phase})"] += share
    return shares, verdict_on_steps(found), misses


def verdict_on_steps(found):
    times = found.groupby("step")["duration_ns"].sum() / (found["duration_ns"].sum() / STEPS)
    if len(times) <= 1:
        return "declined"
    return "right" if len(times) == STEPS and times.between(0.98, 1.02).all() else "wrong"
