"""Captures that hold nothing but kernels, one after another."""

import json
import re

_ELEMENTWISE = "void at::native::vectorized_elementwise_kernel<4, at::native::{}, std::array<char*, 2ul> >(int)"
# For an op of PyTorch's: a kernel that it runs on a GPU, and its op type on Ascend.
_KERNELS = {
    r"(add|b)?mm": ("nvjet_tst_128x256_64x4_2x1_v_bz_TNT", "MatMulV2"),
    r"_scaled_dot.*backward": ("void pytorch_flash::flash_bwd_dq_dk_dv_loop_kernel<T>()", "FlashAttentionScoreGrad"),
    r"_scaled_dot.*": ("void pytorch_flash::flash_fwd_kernel<T>()", "FlashAttentionScore"),
    r"_foreach.*": ("void at::native::multi_tensor_apply_kernel<T>()", "ForeachAddList"),
    r"_log_softmax": ("void at::native::cunn_SoftMaxForward<4, LogSoftMaxForwardEpilogue>()", "LogSoftmaxV2"),
    r"_log_softmax_.*": ("void at::native::cunn_SoftMaxBackward<4, LogSoftMaxBackwardEpilogue>()", "LogSoftmaxGrad"),
    r"_softmax": ("void softmax_warp_forward<float, float, float, 9, false, false>()", "SoftmaxV2"),
    r"_softmax_.*": ("void softmax_warp_backward<float, float, float, 9, false, false>()", "SoftmaxGrad"),
    r"nll_loss_forward": ("void at::native::nll_loss_forward_reduce_cuda_kernel_2d<float>()", "NLLLoss"),
    r"nll_loss_backward": ("void at::native::nll_loss_backward_reduce_cuda_kernel_2d<float>()", "NLLLossGrad"),
    r"native_layer_norm": ("void at::native::vectorized_layer_norm_kernel<float>()", "LayerNormV3"),
    r"native_layer_norm_.*": ("void at::native::layer_norm_grad_input_kernel<float>()", "LayerNormGradV3"),
    r"embedding|index_select": ("void at::native::indexSelectLargeIndex<float>()", "GatherV2"),
    r"embedding_.*": ("void at::native::embedding_backward_feature_kernel<float>()", "EmbeddingDenseGradV2"),
    r"index": ("void at::native::index_elementwise_kernel<128, index_kernel_impl<T>>()", "Index"),
    r"index_put": ("void indexing_backward_kernel<float>()", "IndexPutV2"),
    r"index_add_": ("void at::native::indexFuncLargeIndex<float>()", "InplaceIndexAdd"),
    r"gather": ("void at::native::_scatter_gather_elementwise_kernel<TensorAssign>()", "GatherElements"),
    r"scatter.*": ("void at::native::_scatter_gather_elementwise_kernel<TensorAssign>()", "ScatterElements"),
    r"nonzero": ("void at::native::write_indices<long>()", "NonZero"),
    r"topk": ("void at::native::sbtopk::gatherTopK<float>()", "TopKV2"),
    r"convolution": ("void at::native::conv_depthwise2d_forward_kernel<1>()", "Conv2D"),
    r"convolution_backward": ("void at::native::conv_depthwise2d_backward_kernel<1>()", "Conv2DBackpropInput"),
    r"sum|mean|all|any|aminmax|cumsum": ("void at::native::reduce_kernel<512, 1, ReduceOp<float>>()", "ReduceSum"),
    r"cat|stack": ("void at::native::CatArrayBatchedCopy<float>()", "ConcatD"),
    r"clone|copy_|repeat|triu|\w+_pad_nd|s\w+[te]_backward": (_ELEMENTWISE.format("direct_copy_kernel_cuda"), "Slice"),
    r"_to_copy": (_ELEMENTWISE.format("bfloat16_copy_kernel_cuda"), "Cast"),
    r"bernoulli_": ("void at::native::fused_dropout_kernel_vec<float>()", "DropOutDoMask"),
    r"full|\w*(ones|zeros)\w*|scalar_tensor|arange|rand": (_ELEMENTWISE.format("FillFunctor<float>"), "Fill"),
    r"gelu.*": (_ELEMENTWISE.format("GeluCUDAKernelImpl"), "Gelu"),
    r"relu|threshold_backward": (_ELEMENTWISE.format("threshold_kernel_impl"), "Relu"),
    r"(silu|sigmoid|tanh|softplus).*": (_ELEMENTWISE.format(r"\1_kernel_cuda"), "Swish"),
    r"add_?|sub": (_ELEMENTWISE.format("CUDAFunctor_add<float>"), "Add"),
    r"add_scalar|rsub": (_ELEMENTWISE.format("CUDAFunctorOnSelf_add<float>"), "Add"),
    r"mul_?": (_ELEMENTWISE.format("BinaryFunctor<float, MulFunctor<float> >"), "Mul"),
    r"div_?": (_ELEMENTWISE.format("BinaryFunctor<float, DivFunctor<float> >"), "RealDiv"),
    r"pow": (_ELEMENTWISE.format("pow_tensor_scalar_kernel_impl<float>"), "Pows"),
    r"(cos|sin|exp|neg|rsqrt)": (_ELEMENTWISE.format(r"\1_kernel_cuda"), r"\1"),
    r".*": (_ELEMENTWISE.format("CompareFunctor<long>"), "Equal"),
}


def kernel_of(op, vendor):
    found, names = next((found, names) for key, names in _KERNELS.items() if (found := re.fullmatch(key, op)))
    return found.expand(names[vendor == "ascend"])


def bare(folder, kernels, vendor="gpu"):
    """A Kineto trace or an Ascend kernel table. A kernel is a name, which takes 10 us, or a name and microseconds."""
    rows, now = [], 1000
    for kernel in kernels:
        name, duration = (kernel, 10) if isinstance(kernel, str) else kernel
        rows.append((name, now, duration))
        now += duration + 1
    folder.mkdir(parents=True, exist_ok=True)
    if vendor == "ascend":
        lines = [f"{name},{name},{'HCCL' if 'hcom' in name else 'AI_CORE'},{ts},{us}" for name, ts, us in rows]
        path = folder / "kernel_details.csv"
        path.write_text("\n".join(["Name,Type,Accelerator Core,Start Time(us),Duration(us)", *lines]))
        return path
    events = [
        {"ph": "X", "cat": "kernel", "name": name, "pid": 0, "tid": 7, "ts": ts, "dur": us} for name, ts, us in rows
    ]
    (path := folder / "trace.json").write_text(json.dumps({"traceEvents": events}))
    return path
