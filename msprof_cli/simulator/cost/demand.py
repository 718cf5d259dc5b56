"""What a kernel, or a row of the `efficiency` table, asks of any chip: arithmetic and bytes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from msprof_cli.simulator.cost.residuals import Floats
from msprof_cli.simulator.data import load
from msprof_cli.simulator.kernel import DTYPES, Kernel, Tensor
from msprof_cli.trace.kernels.formulas import (
    BACKWARD_PRODUCTS,
    FORWARD_PRODUCTS,
    attention_flops,
    matmul_flops,
    sides_of,
    stored_convolution,
    stored_matmul_sizes,
)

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
# A causal mask halves the FLOPs, so this lies halfway between the two cases.
_CAUSAL_FLOPS_SHARE = 0.75
_STATISTICS_WIDTH = 8  # Flash attention stores its softmax statistics as (batch, heads, queries, 8).


class Demand(NamedTuple):
    family: str
    """Which model applies, and which section of the chip's figures."""
    kind: str
    """Kernels of one kind share a fitted correction."""
    dtype: str
    flops: float
    moved_bytes: float
    sizes: tuple[int, int, int]
    """Where the kernel lies among those of its kind: M, N and K for a matmul."""
    traits: Mapping[str, float] = MappingProxyType({})
    """The shape of an attention, and whether it is for training."""
    group: str = ""
    """A vector kernel's group in vector_kernels.toml."""


@dataclass(frozen=True)
class Demands:
    """Demands of one family, kind and data type, as columns."""

    family: str
    kind: str
    dtype: str
    flops: Floats
    moved_bytes: Floats
    sizes: Floats
    traits: Mapping[str, Floats]
    group: str

    @classmethod
    def of(cls, demands: Sequence[Demand]) -> "Demands":
        family, kind, dtype, flops, moved_bytes, sizes, traits, group = zip(*demands, strict=True)
        columns = {name: np.array([row[name] for row in traits], float) for name in traits[0]}
        numbers = np.array(flops, float), np.array(moved_bytes, float), np.array(sizes, float)
        return cls(family[0], kind[0], dtype[0], *numbers, columns, group[0])

    @property
    def key(self) -> tuple[str, str, str]:
        return self.family, self.kind, self.dtype

    @property
    def places(self) -> Floats:
        """Four sizes that tell how far a kernel lies from those that were measured."""
        traits = self.traits
        if not traits:
            return np.column_stack([self.sizes, np.ones(len(self.sizes))])
        heads = traits["batch"] * traits["heads"]
        return np.column_stack([traits["queries"], traits["keys"], heads, traits["head_size"]])


def precision_of(dtype: str) -> str:
    """The two 16-bit floats run alike, so what is measured for one holds for the other."""
    return "16-bit" if dtype in ("bf16", "fp16") else dtype


def kind_of(model: str, variant: str, dtype: str) -> str:
    """Stored corrections go by these names."""
    return " ".join(dict.fromkeys([model, variant.lower(), precision_of(dtype)]))


def matmul_demand(dtype: str, sizes: tuple[int, ...], moved_bytes: float, *, grouped: bool = False) -> Demand:
    """`sizes` are the batch, M, N and K."""
    batch, m, n, k = sizes
    variant = "matmul" if batch == 1 else "batched"
    kind = kind_of("matmul", "grouped" if grouped else variant, dtype)
    family = "int8_matmul" if dtype == "int8" else "matmul"
    return Demand(family, kind, dtype, matmul_flops(batch, m, n, k), moved_bytes, (batch * m, n, k))


class AttentionShape(NamedTuple):
    batch: int
    heads: int
    kv_heads: float
    queries: int
    keys: int
    head_size: int
    causal: bool


def attention_demand(
    dtype: str, shape: AttentionShape, flops: float, moved_bytes: float, *, training: bool, backward: bool = False
) -> Demand:
    """`training` is for the kernels that keep or use the softmax statistics."""
    batch, heads, kv_heads, queries, keys, head_size, _ = shape
    variant = "FlashAttentionScoreGrad" if backward else "FlashAttentionScore"
    sizes = queries, keys, batch * heads * head_size
    if queries == 1 and not backward:
        variant, sizes = "decode", (batch * head_size, keys, round(kv_heads * head_size))
    family, traits = "decode_attention" if queries == 1 else "attention", {**shape._asdict(), "training": training}
    return Demand(family, kind_of("attention", variant, dtype), dtype, flops, moved_bytes, sizes, traits)


def moe_demand(dtype: str, m: int, n: int, k: int, experts: int, top_k: int) -> Demand:
    """A gated MLP of width n, for m tokens of size k. They pick experts at random, and only those are read."""
    picked = experts * (1 - (1 - top_k / experts) ** m)
    weight_bytes = picked * 3 * n * k * DTYPES[dtype].width
    rows = m * top_k
    return Demand("moe", kind_of("moe", "moe", dtype), dtype, matmul_flops(3, rows, n, k), weight_bytes, (rows, n, k))


Rule = Callable[[Kernel], Demand | None]


def _bytes(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def _of_matmul(kernel: Kernel) -> Demand | None:
    if len(kernel.inputs) < 2:
        return None
    tensors = (*kernel.inputs[:2], kernel.outputs[0])
    sizes = stored_matmul_sizes([tensor.shape for tensor in tensors], is_batched="Batch" in kernel.op_type)
    return matmul_demand(tensors[0].dtype, sizes, _bytes(*tensors)) if sizes else None


def _of_grouped_matmul(kernel: Kernel) -> Demand | None:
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


def _of_convolution(kernel: Kernel) -> Demand | None:
    tensors = [tensor for tensor in (*kernel.inputs, kernel.outputs[0]) if len(tensor.shape) > 3]
    work = stored_convolution(kernel.op_type, [tensor.shape for tensor in tensors], _bytes(*tensors))
    return _convolution_demand(work.shape, tensors[0].dtype, work.flops, work.traffic_bytes, 1) if work else None


def _convolution_demand(shape: str, dtype: str, flops: float, moved_bytes: float, channel_block: int) -> Demand:
    """A convolution is a matmul of each output pixel's inputs with each filter."""
    filters, channels, *window = sides_of(shape)[1]
    padded = math.ceil(channels / channel_block) * channel_block
    flops, depth = flops * padded / channels, padded * math.prod(window)
    sizes = max(1, round(flops / (2 * filters * depth))), filters, depth
    return Demand("convolution", kind_of("convolution", "convolution", dtype), dtype, flops, moved_bytes, sizes)


def _of_attention(kernel: Kernel, matmuls: int) -> Demand | None:
    """Flash attention does `matmuls` products of each query with each key: 2 forward and 5 backward."""
    # The layout is not stored, but the softmax statistics give it away.
    extras = [tensor.shape for tensor in (*kernel.outputs, *kernel.inputs[3:]) if tensor.dtype == "fp32"]
    statistics = [shape for shape in extras if shape[3:] == (_STATISTICS_WIDTH,)]
    if len(kernel.inputs) < 3 or not statistics or 0 in statistics[0] + kernel.inputs[1].shape:
        return None
    query, key = kernel.inputs[:2]
    batch, heads, queries, _ = statistics[0]
    if len(key.shape) != len(query.shape) or queries not in query.shape[:-1]:
        return None
    # The key has its length where the query has its own.
    keys = max(side for side, query_side in zip(key.shape[:-1], query.shape, strict=False) if query_side == queries)
    masked = any(tensor.dtype in ("bool", "uint8") and len(tensor.shape) > 1 for tensor in kernel.inputs[3:])
    # A mask is taken to be causal, which skips half of the products.
    causal, head_size = masked and keys == queries, max(1, query.elements // (batch * heads * queries))
    shape = AttentionShape(batch, heads, key.elements / (batch * keys * head_size), queries, keys, head_size, causal)
    flops = attention_flops(matmuls, query.elements, keys, causal=causal)
    moved, backward = _bytes(*kernel.inputs, *kernel.outputs), matmuls == BACKWARD_PRODUCTS
    return attention_demand(query.dtype, shape, flops, moved, training=True, backward=backward)


def _of_vector(
    kernel: Kernel,
    group: str,
    reads: float = 1,
    writes: float = 1,
    flops_per_output: float = 0,
    tensors: int | None = None,
) -> Demand:
    """A kernel that takes as long as `reads` passes over its first `tensors` inputs and `writes` over its outputs."""
    moved = reads * _bytes(*kernel.inputs[:tensors]) + writes * _bytes(*kernel.outputs[:tensors])
    out = kernel.outputs[0]
    kind, sizes = kind_of("vector", kernel.op_type, out.dtype), (max(1, int(moved)), 1, 1)
    return Demand("vector", kind, out.dtype, flops_per_output * out.elements, moved, sizes, group=group)


def _each(op_types: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(op_types.lower().split(), rule)


RULES: dict[str, Rule] = {
    **_each("MatMul MatMulV2 MatMulV3 BatchMatMul BatchMatMulV2 BatchMatMulV3 QuantBatchMatmulV3", _of_matmul),
    **_each("GroupedMatmul", _of_grouped_matmul),
    **_each("Conv2D Conv2DV2 Conv2DBackpropFilter Conv2DBackpropInput", _of_convolution),
    **_each("FlashAttentionScore", partial(_of_attention, matmuls=FORWARD_PRODUCTS)),
    **_each("FlashAttentionScoreGrad", partial(_of_attention, matmuls=BACKWARD_PRODUCTS)),
}
for _name, _group in load("vector_kernels").items():
    RULES |= _each(_group["op_types"], partial(_of_vector, group=_name, **_group.get("cost", {})))


def demand_of(kernel: Kernel) -> Demand | None:
    """None if there is no rule for the kernel's type, or its shapes do not fit the rule."""
    rule = RULES.get(kernel.op_type.lower())
    demand = rule(kernel) if rule and kernel.outputs else None
    return demand if demand and min(demand.sizes) >= 1 else None


def is_vector(kernel: Kernel) -> bool:
    """A kernel with no rule counts as one, since most types of kernel are."""
    demand = demand_of(kernel)
    return demand is None or demand.family == "vector"


def demand_of_work(
    category: str, shape: str, dtype: str, flops: float, traffic_bytes: float, *, pads_channels: bool
) -> Demand | None:
    """From the fields of the `efficiency` table, for one call. None where they do not fit the category."""
    if category not in ("matmul", "convolution", "attention", "attention backward"):
        return _streaming_demand(category, dtype, traffic_bytes) if traffic_bytes > 0 else None
    tensors = sides_of(shape)
    if dtype not in DTYPES or not flops > 0 or any(0 in sides for sides in tensors):
        return None
    if category == "matmul":
        return matmul_demand(dtype, tensors[0], traffic_bytes) if len(tensors[0]) == 4 else None
    if category == "convolution":
        block = _CHANNEL_BLOCK_BYTES // DTYPES[dtype].width if pads_channels else 1
        is_whole = len(tensors) == 2 and len(tensors[1]) > 2
        return _convolution_demand(shape, dtype, flops, traffic_bytes, block) if is_whole else None
    backward = category == "attention backward"
    return _stated_attention(tensors[0], dtype, flops, traffic_bytes, backward) if len(tensors[0]) == 5 else None


def _streaming_demand(category: str, dtype: str, traffic_bytes: float) -> Demand | None:
    dtype = dtype if dtype in DTYPES else "uint8"
    op_type, written = _STAND_INS.get(category, ("Add", 0.5))
    elements = traffic_bytes / DTYPES[dtype].width
    given, made = (Tensor((round(elements * share),), dtype) for share in (1 - written, written))
    return demand_of(Kernel(op_type, (given,), (made,)))


def _stated_attention(sides: tuple[int, ...], dtype: str, flops: float, traffic_bytes: float, backward: bool) -> Demand:
    """The FLOPs tell whether it is causal, and the bytes how many heads the keys have."""
    batch, heads, queries, keys, head_size = sides
    query_elements = batch * heads * queries * head_size
    products = BACKWARD_PRODUCTS if backward else FORWARD_PRODUCTS
    causal = flops < _CAUSAL_FLOPS_SHARE * attention_flops(products, query_elements, keys, causal=False)
    passes = 4 if backward else 2  # Queries and results, keys and values; and backward, their gradients too.
    key_elements = traffic_bytes / (passes * DTYPES[dtype].width) - query_elements
    kv_heads = min(max(key_elements / (batch * keys * head_size), 1), heads)
    shape = AttentionShape(batch, heads, kv_heads, queries, keys, head_size, causal)
    return attention_demand(dtype, shape, flops, traffic_bytes, training=backward, backward=backward)
