"""The demand of a kernel, from its type and shapes, or of a row of the `efficiency` table."""

import math
from collections.abc import Callable

from msprof_cli.simulator.cost.work import (
    AttentionShape,
    Demand,
    attention_demand,
    convolution_demand,
    kind_of,
    matmul_demand,
)
from msprof_cli.simulator.data import load
from msprof_cli.simulator.kernel import DTYPES, Kernel, Tensor
from msprof_cli.trace.kernels.formulas import (
    BACKWARD_PRODUCTS,
    FORWARD_PRODUCTS,
    attention_flops,
    sides_of,
    stored_convolution,
    stored_matmul_sizes,
)

Rule = Callable[[Kernel], Demand | None]


def _bytes(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def matmul(kernel: Kernel) -> Demand | None:
    if len(kernel.inputs) < 2:
        return None
    tensors = (*kernel.inputs[:2], kernel.outputs[0])
    found = stored_matmul_sizes([tensor.shape for tensor in tensors], is_batched="Batch" in kernel.op_type)
    return matmul_demand(tensors[0].dtype, found, _bytes(*tensors)) if found else None


def grouped_matmul(kernel: Kernel) -> Demand | None:
    """Each row meets one expert's weights. In the weights' gradient, the experts are the output."""
    tensors = (*kernel.inputs[:2], kernel.outputs[0])
    rows = [tensor for tensor in tensors if len(tensor.shape) == 2]
    stacks = [tensor for tensor in tensors if len(tensor.shape) > 2]
    if len(rows) != 2 or len(stacks) != 1:
        return None
    tokens, k = rows[0].shape
    experts, n = stacks[0].shape[0], rows[1].shape[1]
    if rows[1].shape[0] != tokens or stacks[0].elements != experts * k * n:
        return None
    moved = _bytes(*rows) + stacks[0].nbytes * min(1, tokens / experts)
    return matmul_demand(tensors[0].dtype, (1, tokens, n, k), moved, grouped=True)


def convolution(kernel: Kernel) -> Demand | None:
    tensors = [tensor for tensor in (*kernel.inputs, kernel.outputs[0]) if len(tensor.shape) > 3]
    work = stored_convolution(kernel.op_type, [tensor.shape for tensor in tensors], _bytes(*tensors))
    return _convolution(work.shape, tensors[0].dtype, work.flops, work.traffic_bytes, 1) if work else None


def _convolution(shape: str, dtype: str, flops: float, moved_bytes: float, channel_block: int) -> Demand:
    filters, channels, *window = sides_of(shape)[1]
    padded = math.ceil(channels / channel_block) * channel_block
    return convolution_demand(dtype, flops * padded / channels, moved_bytes, filters, padded * math.prod(window))


def attention(matmuls: int) -> Rule:
    """Flash attention does `matmuls` products of each query with each key: 2 forward and 5 backward."""

    def rule(kernel: Kernel) -> Demand | None:
        # The layout is not stored, but the softmax statistics are always (batch, heads, queries, 8).
        extras = (*kernel.outputs, *kernel.inputs[3:])
        statistics = [t.shape for t in extras if len(t.shape) == 4 and t.shape[3] == 8 and t.dtype == "fp32"]
        if len(kernel.inputs) < 3 or not statistics or 0 in statistics[0] + kernel.inputs[1].shape:
            return None
        query, key = kernel.inputs[:2]
        batch, heads, queries, _ = statistics[0]
        if len(key.shape) != len(query.shape) or queries not in query.shape[:-1]:
            return None
        # The key has its length where the query has its own.
        keys = max(side for side, own in zip(key.shape[:-1], query.shape, strict=False) if own == queries)
        masked = any(t.dtype in ("bool", "uint8") and len(t.shape) > 1 for t in kernel.inputs[3:])
        # A mask is taken to be causal, which skips half of the products.
        causal, head_size = masked and keys == queries, max(1, query.elements // (batch * heads * queries))
        shape = AttentionShape(
            batch, heads, key.elements / (batch * keys * head_size), queries, keys, head_size, causal
        )
        flops = attention_flops(matmuls, query.elements, keys, causal=causal)
        moved, backward = _bytes(*kernel.inputs, *kernel.outputs), matmuls == BACKWARD_PRODUCTS
        return attention_demand(query.dtype, shape, flops, moved, training=True, backward=backward)

    return rule


def vector(
    group: str, *, reads: float = 1, writes: float = 1, flops_per_output: float = 0, tensors: int | None = None
) -> Rule:
    """A kernel that takes as long as `reads` passes over its first `tensors` inputs and `writes` over its outputs."""

    def rule(kernel: Kernel) -> Demand:
        moved = reads * _bytes(*kernel.inputs[:tensors]) + writes * _bytes(*kernel.outputs[:tensors])
        out = kernel.outputs[0]
        kind, sizes = kind_of("vector", kernel.op_type, out.dtype), (max(1, int(moved)), 1, 1)
        return Demand("vector", kind, out.dtype, flops_per_output * out.elements, moved, sizes, group=group)

    return rule


def _each(op_types: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(op_types.lower().split(), rule)


RULES: dict[str, Rule] = {
    **_each("MatMul MatMulV2 MatMulV3 BatchMatMul BatchMatMulV2 BatchMatMulV3 QuantBatchMatmulV3", matmul),
    **_each("GroupedMatmul", grouped_matmul),
    **_each("Conv2D Conv2DV2 Conv2DBackpropFilter Conv2DBackpropInput", convolution),
    **_each("FlashAttentionScore", attention(FORWARD_PRODUCTS)),
    **_each("FlashAttentionScoreGrad", attention(BACKWARD_PRODUCTS)),
}
for _name, _group in load("vector_kernels").items():
    RULES |= _each(_group["op_types"], vector(_name, **_group.get("cost", {})))

# For each category of streaming work: the kernel that stands for it, and the share of its bytes that it writes.
_STAND_INS = {
    "norm": ("RmsNorm", 0.5),
    "softmax": ("SoftmaxV2", 0.5),
    "rotary": ("RotaryPositionEmbedding", 0.5),
    "reduction": ("ReduceSum", 0),
    "activation": ("Gelu", 0.5),
    "layout": ("Transpose", 0.5),
    "cast": ("Cast", 0.5),
    "fill": ("ZerosLike", 1),
    "optimizer": ("ApplyAdamWV2", 0.5),
    "pooling": ("MaxPoolV3", 0.2),
}
# The cube takes a convolution's input channels in blocks of this size.
_CHANNEL_BLOCK_BYTES = 32


def demand_of(kernel: Kernel) -> Demand | None:
    """None if there is no rule for the kernel's type, or its shapes do not fit the rule."""
    rule = RULES.get(kernel.op_type.lower())
    demand = rule(kernel) if rule and kernel.outputs else None
    return demand if demand and min(demand.sizes) >= 1 else None


def demand_of_work(
    category: str, shape: str, dtype: str, flops: float, traffic_bytes: float, *, pads_channels: bool
) -> Demand | None:
    """From the fields of the `efficiency` table, for one call. None where they do not fit the category."""
    tensors = sides_of(shape)
    if category not in ("matmul", "convolution", "attention", "attention backward"):
        return _streaming(category, dtype if dtype in DTYPES else "uint8", traffic_bytes) if traffic_bytes > 0 else None
    if dtype not in DTYPES or not flops > 0 or any(0 in sides for sides in tensors):
        return None
    if category == "matmul":
        return matmul_demand(dtype, tensors[0], traffic_bytes) if len(tensors[0]) == 4 else None
    if category == "convolution":
        block = _CHANNEL_BLOCK_BYTES // DTYPES[dtype].width if pads_channels else 1
        is_whole = len(tensors) == 2 and len(tensors[1]) > 2
        return _convolution(shape, dtype, flops, traffic_bytes, block) if is_whole else None
    backward = category == "attention backward"
    return _attention(tensors[0], dtype, flops, traffic_bytes, backward=backward) if len(tensors[0]) == 5 else None


def _streaming(category: str, dtype: str, traffic_bytes: float) -> Demand | None:
    op_type, written = _STAND_INS.get(category, ("Add", 0.5))
    elements = traffic_bytes / DTYPES[dtype].width
    given, made = (Tensor((round(elements * share),), dtype) for share in (1 - written, written))
    return demand_of(Kernel(op_type, (given,), (made,)))


def _attention(sides: tuple[int, ...], dtype: str, flops: float, traffic_bytes: float, *, backward: bool) -> Demand:
    """The FLOPs tell whether it is causal, and the bytes how many heads the keys have."""
    batch, heads, queries, keys, head_size = sides
    query_elements = batch * heads * queries * head_size
    products = BACKWARD_PRODUCTS if backward else FORWARD_PRODUCTS
    causal = flops < 0.75 * attention_flops(products, query_elements, keys, causal=False)
    key_elements = traffic_bytes / (2 * DTYPES[dtype].width * (1 + backward)) - query_elements
    kv_heads = min(max(key_elements / (batch * keys * head_size), 1), heads)
    shape = AttentionShape(batch, heads, kv_heads, queries, keys, head_size, causal)
    return attention_demand(dtype, shape, flops, traffic_bytes, training=backward, backward=backward)
