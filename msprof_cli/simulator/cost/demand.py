"""What a kernel asks of any chip, from its type and shapes: arithmetic and bytes."""

from collections.abc import Callable
from typing import NamedTuple

from msprof_cli.simulator.data import load
from msprof_cli.simulator.kernel import Kernel, Tensor
from msprof_cli.trace.work.formulas import (
    BACKWARD_PRODUCTS,
    FORWARD_PRODUCTS,
    attention_flops,
    matmul_flops,
    stored_matmul_sizes,
)


class Demand(NamedTuple):
    family: str
    """Which roofline applies: matmul, attention or vector."""
    kind: str
    """Kernels of one kind share a fitted correction."""
    dtype: str
    flops: float
    moved_bytes: float
    sizes: tuple[int, int, int]
    """Where the kernel lies among those of its kind: M, N and K for a matmul."""


Rule = Callable[[Kernel], Demand | None]


def _bytes(*tensors: Tensor) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def matmul(kernel: Kernel) -> Demand | None:
    if len(kernel.inputs) < 2:
        return None
    tensors = (*kernel.inputs[:2], kernel.outputs[0])
    found = stored_matmul_sizes([tensor.shape for tensor in tensors], is_batched="Batch" in kernel.op_type)
    if found is None:
        return None
    batch, m, n, k = found
    kind = "matmul" if batch == 1 else "batched"
    return Demand("matmul", kind, tensors[0].dtype, matmul_flops(*found), _bytes(*tensors), (batch * m, n, k))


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
    return Demand("matmul", "grouped", tensors[0].dtype, matmul_flops(1, tokens, n, k), moved, (tokens, n, k))


def attention(matmuls: int) -> Rule:
    """Flash attention does `matmuls` products of each query with each key: 2 forward and 5 backward."""

    def rule(kernel: Kernel) -> Demand | None:
        # The layout is not stored, but the softmax statistics are always (batch, heads, queries, 8).
        extras = (*kernel.outputs, *kernel.inputs[3:])
        statistics = [t.shape for t in extras if len(t.shape) == 4 and t.shape[3] == 8 and t.dtype == "fp32"]
        if len(kernel.inputs) < 3 or not statistics:
            return None
        query, key = kernel.inputs[:2]
        queries = statistics[0][2]
        if len(key.shape) != len(query.shape) or queries not in query.shape[:-1]:
            return None
        # The key has its length where the query has its own.
        keys = max(side for side, own in zip(key.shape[:-1], query.shape, strict=False) if own == queries)
        masked = any(t.dtype in ("bool", "uint8") and len(t.shape) > 1 for t in kernel.inputs[3:])
        # A mask is taken to be causal, which skips half of the products.
        flops = attention_flops(matmuls, query.elements, keys, causal=masked and keys == queries)
        sizes = (queries, keys, query.elements // queries)
        return Demand("attention", kernel.op_type, query.dtype, flops, _bytes(*kernel.inputs, *kernel.outputs), sizes)

    return rule


def vector(*, reads: float = 1, writes: float = 1, flops_per_output: float = 0) -> Rule:
    """A kernel that takes as long as `reads` passes over its inputs and `writes` over its outputs."""

    def rule(kernel: Kernel) -> Demand:
        moved = reads * _bytes(*kernel.inputs) + writes * _bytes(*kernel.outputs)
        out = kernel.outputs[0]
        sizes = (max(1, int(moved)), 1, 1)
        return Demand("vector", kernel.op_type, out.dtype, flops_per_output * out.elements, moved, sizes)

    return rule


def _each(op_types: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(op_types.lower().split(), rule)


RULES: dict[str, Rule] = {
    **_each("MatMul MatMulV2 MatMulV3 BatchMatMul BatchMatMulV2 BatchMatMulV3 QuantBatchMatmulV3", matmul),
    **_each("GroupedMatmul", grouped_matmul),
    **_each("FlashAttentionScore", attention(FORWARD_PRODUCTS)),
    **_each("FlashAttentionScoreGrad", attention(BACKWARD_PRODUCTS)),
}
for _group in load("vector_kernels").values():
    RULES |= _each(_group["op_types"], vector(**_group.get("cost", {})))


def demand_of(kernel: Kernel) -> Demand | None:
    """None if there is no rule for the kernel's type, or its shapes do not fit the rule."""
    rule = RULES.get(kernel.op_type.lower())
    if rule is None or not kernel.outputs:
        return None
    demand = rule(kernel)
    if demand is None or min(demand.sizes) < 1:
        return None
    # The two 16-bit floats run alike, so what is measured for one holds for the other.
    precision = "16-bit" if demand.dtype in ("bf16", "fp16") else demand.dtype
    return demand._replace(kind=" ".join(dict.fromkeys([demand.family, demand.kind.lower(), precision])))
