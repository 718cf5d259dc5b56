"""The time of a kernel: a fixed cost, and the slower of arithmetic and memory, with efficiencies that depend on size.

Every term is smooth. Rounding to tiles and waves would need the library's own choice of tiling, which we cannot know.
A rate in GB/s is also bytes per nanosecond.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from msprof_cli.errors import UsageError
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.cost.correction import Floats
from msprof_cli.simulator.cost.demand import Demand, demand_of
from msprof_cli.simulator.kernel import DTYPES, Kernel

LONGEST_KERNEL_NS = 86_400 * 10**9
_SMALLEST_SIDE = 16
_FULL_TILE = 128 * 256
_FLOPS_PER_NS = 1000
_MIB = 2**20


@dataclass(frozen=True)
class Demands:
    """Demands of one kind and data type, as columns."""

    family: str
    kind: str
    dtype: str
    flops: Floats
    moved_bytes: Floats
    sizes: Floats

    @classmethod
    def of(cls, demands: Sequence[Demand]) -> "Demands":
        family, kind, dtype, flops, moved_bytes, sizes = zip(*demands, strict=True)
        columns = (np.array(values, float) for values in (flops, moved_bytes, sizes))
        return cls(family[0], kind[0], dtype[0], *columns)


def _matrix_peak(chip: Chip, dtype: str) -> float:
    return chip[f"hardware.matrix_tflops_{dtype}"] * _FLOPS_PER_NS


def _memory_rate(chip: Chip, family: str) -> float:
    return chip["hardware.memory_gb_per_s"] * chip[f"{family}.memory_efficiency"]


def _uncached_bytes(chip: Chip, family: str, moved: Floats) -> Floats:
    """Small tensors are often still in L2 from an earlier kernel; those near its size push each other out."""
    crowding = moved / (chip["hardware.l2_mib"] * _MIB / 3)
    return moved * (1 - chip[f"{family}.cache_share"] / (1 + crowding**4))


def _matmul_ns(chip: Chip, work: Demands) -> Floats:
    m, n, k = work.sizes.T
    cores = chip["hardware.matrix_cores"]
    rounds = m * n / (_FULL_TILE * cores)
    padding = np.maximum(_SMALLEST_SIDE / m, 1) * np.maximum(_SMALLEST_SIDE / n, 1)
    # Starting up, and cores that are idle in the last round of tiles, cost up to one more round.
    waste = padding * (1 + chip["matmul.ramp_k"] / k) * (1 + 1 / (1 + rounds))
    compute = work.flops * waste / (_matrix_peak(chip, work.dtype) * chip["matmul.compute_efficiency"])

    # Each core reads the rows and columns of its own tile, so a small output, cut small, rereads more through L2.
    tile = np.clip(m * n / cores, _SMALLEST_SIDE**2, _FULL_TILE)
    tile_n = np.minimum(n, tile / np.minimum(m, np.sqrt(tile)))
    tile_m = np.minimum(m, tile / tile_n)
    through_cache = DTYPES[work.dtype].width * m * n * (k / tile_m + k / tile_n + 1)
    # Operands too large for L2 are worked on in blocks, and fetched again for each.
    operand_bytes = DTYPES[work.dtype].width * k * np.minimum(m, n)
    refetches = np.sqrt(np.maximum(1, operand_bytes / (chip["hardware.l2_mib"] * _MIB / 4)))
    from_memory = _uncached_bytes(chip, "matmul", work.moved_bytes) * refetches
    cache_rate = _matrix_peak(chip, "fp16") / chip["matmul.flops_per_cache_byte"]
    load = from_memory / _memory_rate(chip, "matmul") + np.maximum(through_cache - from_memory, 0) / cache_rate

    # However few the tiles, a core must walk the whole of K.
    walk = k * chip["matmul.ns_per_k"]
    overlap = chip["matmul.overlap"]
    return (compute**overlap + load**overlap + walk**overlap) ** (1 / overlap)  # type: ignore[no-any-return]


def _attention_ns(chip: Chip, work: Demands) -> Floats:
    compute = work.flops / (_matrix_peak(chip, work.dtype) * chip["attention.compute_efficiency"])
    return np.hypot(compute, work.moved_bytes / _memory_rate(chip, "attention"))


def _vector_ns(chip: Chip, work: Demands) -> Floats:
    load = _uncached_bytes(chip, "vector", work.moved_bytes) / _memory_rate(chip, "vector")
    if not work.flops.any():
        return load
    return np.hypot(load, work.flops / (chip["hardware.vector_tflops_fp32"] * _FLOPS_PER_NS))


_ROOFLINES = {"matmul": _matmul_ns, "attention": _attention_ns, "vector": _vector_ns}


def roofline_ns(chip: Chip, work: Demands) -> Floats:
    return chip[f"{work.family}.fixed_us"] * 1000 + _ROOFLINES[work.family](chip, work)


def predict_ns(chip: Chip, work: Demands) -> Floats:
    """The roofline, with the chip's correction for this kind of kernel if it has one."""
    correction = chip.corrections.get(work.kind)
    return roofline_ns(chip, work) * (correction.factors(work.sizes) if correction else 1)


def kernel_ns(chip: Chip, kernel: Kernel) -> float:
    demand = demand_of(kernel)
    if demand is None:
        raise ValueError(f"no cost rule fits {kernel}")
    cost = float(predict_ns(chip, Demands.of([demand]))[0])
    if cost > LONGEST_KERNEL_NS:
        raise UsageError(
            f"One {kernel.op_type} of that size would take more than a day on {chip.name}. Make it smaller."
        )
    return max(1.0, cost)
