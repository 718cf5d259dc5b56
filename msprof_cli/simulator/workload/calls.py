"""The framework calls of a transformer, each with its kernels and its gradient."""

from msprof_cli.simulator.kernel import Kernel, Tensor
from msprof_cli.simulator.workload.program import FrameworkCall, Gradient

Step = tuple[FrameworkCall, Gradient | None]
_LONGEST_MASK = 2048  # Ascend's flash attention takes a compressed causal mask of this size.


def call(op: str, op_type: str, inputs: list[Tensor], outputs: list[Tensor], leaf: str = "") -> FrameworkCall:
    return FrameworkCall(op, f"aclnn{leaf or op_type}", [Kernel(op_type, tuple(inputs), tuple(outputs))])


def resize(tensor: Tensor, *shape: int) -> Tensor:
    return Tensor(shape, tensor.dtype)


def linear(x: Tensor, width: int) -> Step:
    rows, depth = x.shape
    weight, y = resize(x, width, depth), resize(x, rows, width)
    gradients = [call("aten::mm", "MatMulV2", [y, b], [c], "Mm") for b, c in ((weight, x), (x, weight))]
    return call("aten::linear", "MatMulV2", [x, weight], [y], "Matmul"), Gradient("MmBackward0", gradients)


def grouped_linear(x: Tensor, width: int, experts: int) -> Step:
    rows, depth = x.shape
    weights, y = resize(x, experts, depth, width), resize(x, rows, width)
    forward, *gradients = (
        call("aten::_grouped_mm", "GroupedMatmul", [a, b], [c])
        for a, b, c in ((x, weights, y), (y, weights, x), (x, y, weights))
    )
    return forward, Gradient("GroupedMmBackward0", gradients)


def int8_linear(x: Tensor, width: int, experts: int = 0) -> list[Step]:
    """Quantise each token, then multiply. The matmul scales its own result back to the type of `x`."""
    rows, depth = x.shape
    stack = (experts,) if experts else ()
    small, token_scales = Tensor(x.shape, "int8"), Tensor((rows,), "fp32")
    inputs = [small, Tensor((*stack, depth, width), "int8"), Tensor((*stack, width), "fp32"), token_scales]
    names = ("aten::_scaled_grouped_mm", "GroupedMatmul") if experts else ("aten::_scaled_mm", "QuantBatchMatmulV3")
    quantising = call("fused::dynamic_quant", "DynamicQuant", [x], [small, token_scales])
    return [(quantising, None), (call(*names, inputs, [resize(x, rows, width)]), None)]


def linear_by_head(x: Tensor, width: int, heads: int) -> Step:
    """`x` is the input of one head, and each head has weights of its own."""
    rows, depth = x.shape
    inputs = [resize(x, heads, rows, depth), resize(x, heads, depth, width)]
    return call("aten::bmm", "BatchMatMulV2", inputs, [resize(x, heads, rows, width)], "BatchMatMul"), None


def embedding(x: Tensor, vocabulary: int) -> Step:
    table, ids = resize(x, vocabulary, x.shape[1]), Tensor(x.shape[:1], "int32")
    op = "aten::embedding_dense_backward"
    gradient = call(op, "EmbeddingDenseGradV2", [x, ids], [table], "EmbeddingDenseBackward")
    forward = call("aten::embedding", "GatherV2", [table, ids], [x], "Embedding")
    return forward, Gradient("EmbeddingBackward0", [gradient])


def rms_norm(x: Tensor) -> Step:
    scale, spread = resize(x, x.shape[-1]), Tensor((x.shape[0], 1), "fp32")
    gradient = call("aten::_fused_rms_norm_backward", "RmsNormGrad", [x, x, spread, scale], [x, scale])
    return call("aten::rms_norm", "RmsNorm", [x, scale], [x, spread]), Gradient("FusedRmsNormBackward0", [gradient])


def add(x: Tensor) -> Step:
    adding = call("aten::add", "Add", [x, x], [x])
    return adding, Gradient("AddBackward0", [adding])


def rotary(x: Tensor, head_size: int) -> Step:
    angles = resize(x, x.shape[0], head_size)
    gradient = call("fused::rotary_embedding_backward", "RotaryPositionEmbeddingGrad", [x, angles, angles], [x])
    forward = call("fused::rotary_embedding", "RotaryPositionEmbedding", [x, angles, angles], [x])
    return forward, Gradient("RotaryEmbeddingBackward0", [gradient])


def attention(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Step:
    """Tensors are (position, batch, width)."""
    queries, batch, _ = query.shape
    statistics = Tensor((batch, heads, queries, 8), "fp32")
    causal_mask = Tensor((min(queries, _LONGEST_MASK),) * 2, "bool")
    inputs = [query, key, value, causal_mask] if queries > 1 else [query, key, value]
    op = "aten::scaled_dot_product_attention"
    gradient = call(f"{op}_backward", "FlashAttentionScoreGrad", [*inputs, query, query, statistics], inputs[:3])
    forward = call(op, "FlashAttentionScore", inputs, [statistics, statistics, query])
    return forward, Gradient("ScaledDotProductFlashAttentionBackward0", [gradient])


def swiglu(y: Tensor) -> Step:
    x = resize(y, y.shape[0], 2 * y.shape[1])
    gradient = call("fused::silu_and_mul_backward", "SwiGluGrad", [y, x], [x])
    return call("fused::silu_and_mul", "SwiGlu", [x], [y]), Gradient("SiluAndMulBackward0", [gradient])


def top_k(scores: Tensor, k: int) -> Step:
    chosen = resize(scores, scores.shape[0], k)
    gradient = call("aten::_softmax_backward_data", "SoftmaxGrad", [scores, scores], [scores], "SoftmaxBackward")
    forward = call("fused::topk_softmax", "MoeGatingTopKSoftmax", [scores], [chosen, Tensor(chosen.shape, "int32")])
    return forward, Gradient("TopkSoftmaxBackward0", [gradient])


def routing(x: Tensor, routed: Tensor) -> tuple[Step, Step]:
    """To the experts and back. Each is the other's gradient."""
    there = call("fused::moe_permute", "MoeInitRouting", [x], [routed])
    back = call("fused::moe_unpermute", "MoeFinalizeRouting", [routed], [x])
    return (there, Gradient("MoePermuteBackward0", [back])), (back, Gradient("MoeUnpermuteBackward0", [there]))


def cross_entropy(logits: Tensor) -> Step:
    op = "aten::_log_softmax_backward_data"
    gradient = call(op, "LogSoftmaxGrad", [logits, logits], [logits], "LogSoftmaxBackward")
    forward = call("aten::log_softmax", "LogSoftmaxV2", [logits], [logits], "LogSoftmax")
    return forward, Gradient("LogSoftmaxBackward0", [gradient])


def arg_max(logits: Tensor) -> FrameworkCall:
    return call("aten::argmax", "ArgMaxV2", [logits], [Tensor(logits.shape[:1], "int32")], "ArgMax")


def adam(parameters: int) -> FrameworkCall:
    state = Tensor((parameters,), "fp32")
    return call("aten::_fused_adamw_", "ApplyAdamWV2", [state] * 4, [state] * 3)
