"""What some work asks of any chip: arithmetic and bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from msprof_cli.simulator.cost.correction import Floats
from msprof_cli.simulator.kernel import DTYPES
from msprof_cli.trace.kernels.formulas import matmul_flops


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
        columns = {name: np.array([own[name] for own in traits], float) for name in traits[0]}
        numbers = np.array(flops, float), np.array(moved_bytes, float), np.array(sizes, float)
        return cls(family[0], kind[0], dtype[0], *numbers, columns, group[0])

    @property
    def key(self) -> tuple[str, str, str]:
        return self.family, self.kind, self.dtype

    @property
    def places(self) -> Floats:
        """Four sizes that tell how far a kernel lies from those that were measured."""
        if not (traits := self.traits):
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
    kind = kind_of("matmul", "grouped" if grouped else "matmul" if batch == 1 else "batched", dtype)
    family = "int8_matmul" if dtype == "int8" else "matmul"
    return Demand(family, kind, dtype, matmul_flops(batch, m, n, k), moved_bytes, (batch * m, n, k))


def convolution_demand(dtype: str, flops: float, moved_bytes: float, filters: int, depth: int) -> Demand:
    """A matmul of each output pixel's `depth` inputs with each filter."""
    sizes = max(1, round(flops / (2 * filters * depth))), filters, depth
    return Demand("convolution", kind_of("convolution", "convolution", dtype), dtype, flops, moved_bytes, sizes)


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


def moe_demand(dtype: str, tokens: int, width: int, hidden: int, experts: int, top_k: int) -> Demand:
    """A whole gated MLP of experts. Each token picks its experts at random, and only those that are picked are read."""
    picked = experts * (1 - (1 - top_k / experts) ** tokens)
    weight_bytes = picked * 3 * width * hidden * DTYPES[dtype].width
    rows = tokens * top_k
    flops = matmul_flops(3, rows, width, hidden)
    return Demand("moe", kind_of("moe", "moe", dtype), dtype, flops, weight_bytes, (rows, width, hidden))
