"""The time of a kernel: a fixed cost, and the slower of arithmetic and memory, with efficiencies that depend on size.

Every term is smooth. Rounding to tiles and waves would need the library's own choice of tiling, which we cannot know.
A rate in GB/s is also bytes per nanosecond. A figure that has a default drops out at that default.
"""

from collections.abc import Callable

import numpy as np

from msprof_cli.errors import UsageError
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.cost.correction import Floats
from msprof_cli.simulator.cost.demand import demand_of
from msprof_cli.simulator.cost.work import Demands
from msprof_cli.simulator.kernel import DTYPES, Kernel

LONGEST_KERNEL_NS = 86_400 * 10**9
_SMALLEST_SIDE = 16
_TILE_ROWS, _WIDEST_TILE, _TILES_SIDE_BY_SIDE = 128, 1024, 4
_FULL_TILE = _TILE_ROWS * 256
_ACTIVATION_BYTES = 2
_FLOPS_PER_NS = 1000
_MIB = 2**20

FamilyFigures = Callable[[str], float]


def _matrix_peak(chip: Chip, dtype: str) -> float:
    return chip[f"hardware.matrix_tflops_{dtype}"] * _FLOPS_PER_NS


def _memory_rate(chip: Chip, own: FamilyFigures) -> float:
    return chip["hardware.memory_gb_per_s"] * own("memory_efficiency")


def _uncached_bytes(chip: Chip, own: FamilyFigures, moved: Floats) -> Floats:
    """Small tensors are often still in L2 from an earlier kernel; those near its size push each other out."""
    if not own("cache_share"):
        return moved
    crowding = moved / (chip["hardware.l2_mib"] * _MIB * own("cache_reach"))
    return moved * (1 - own("cache_share") / (1 + crowding ** own("cache_edge")))


def _overlapped(exponent: float, *times: Floats | float) -> Floats:
    """A smooth maximum: the sum at an exponent of 1, and nearly the longest at 16."""
    return np.asarray(sum(time**exponent for time in times) ** (1 / exponent))


def _matmul_ns(chip: Chip, own: FamilyFigures, work: Demands) -> Floats:
    m, n, k = work.sizes.T
    cores, width = chip["hardware.matrix_cores"], DTYPES[work.dtype].width
    rounds = m * n / (_FULL_TILE * cores)
    padding = np.maximum(_SMALLEST_SIDE / m, 1) * np.maximum(_SMALLEST_SIDE / n, 1)
    # Starting up, and cores that are idle in the last round of tiles, cost up to one more round.
    waste = padding * (1 + own("ramp_k") / k) * (1 + own("idle_rounds") / (1 + rounds))
    compute = work.flops * waste / (_matrix_peak(chip, work.dtype) * own("compute_efficiency"))

    # Each core reads the rows and columns of its own tile, so a small output, cut small, rereads more through L2.
    tile = np.clip(m * n / cores, _SMALLEST_SIDE**2, _FULL_TILE)
    tile_n = np.minimum(n, tile / np.minimum(m, np.sqrt(tile)))
    tile_m = np.minimum(m, tile / tile_n)
    through_cache = width * m * n * (k / tile_m + k / tile_n + 1)
    # Operands too large for L2 are worked on in blocks, and fetched again for each.
    refetches = np.sqrt(np.maximum(1, width * k * np.minimum(m, n) / (chip["hardware.l2_mib"] * _MIB / 4)))
    # The first few tiles of rows run side by side, so none finds the weights in L2 from another.
    rereads = own("row_rereads") * np.clip(m / _TILE_ROWS - 1, 0, _TILES_SIDE_BY_SIDE - 1)
    from_memory = _uncached_bytes(chip, own, work.moved_bytes) * refetches
    from_memory += rereads * _uncached_bytes(chip, own, width * n * k)
    cache_rate = _matrix_peak(chip, "fp16") / own("flops_per_cache_byte")
    load = from_memory / _memory_rate(chip, own) + np.maximum(through_cache - from_memory, 0) / cache_rate

    # However few the tiles, a core must walk the whole of K. With too few rows to fill the cube, its tile is wider.
    walk = k * (own("ns_per_k") + own("few_rows_ns_per_k") * (m < _SMALLEST_SIDE) * np.minimum(1, n / _WIDEST_TILE))
    # More rows wake more cores. Passes before and after the product, such as to quantise, overlap with nothing.
    waking = own("wake_us") * 1000 * m / (m + own("wake_rows"))
    passes = _ACTIVATION_BYTES * m * (k * own("input_passes") + n * own("output_passes")) / _memory_rate(chip, own)
    return _overlapped(own("overlap"), compute, load, walk, own("least_us") * 1000) + waking + passes  # type: ignore[no-any-return]


def _attention_ns(chip: Chip, own: FamilyFigures, work: Demands) -> Floats:
    keys, traits = work.sizes[:, 1], work.traits
    # A causal mask saves nothing inside a block on the diagonal, and each query costs something however few its keys.
    diagonal = np.minimum(1, own("block_keys") / keys)
    waste = 1 + traits["causal"] * diagonal + (1 + traits["causal"]) * own("ramp_keys") / keys
    compute = work.flops * waste / (_matrix_peak(chip, work.dtype) * own("compute_efficiency"))
    compute *= own("training_factor") ** traits["training"]
    load = _uncached_bytes(chip, own, work.moved_bytes) / _memory_rate(chip, own)
    heads = traits["batch"] * traits["kv_heads"] * own("ns_per_kv_head")
    return _overlapped(own("overlap"), compute, load, own("least_us") * 1000) + heads


def _moe_ns(chip: Chip, own: FamilyFigures, work: Demands) -> Floats:
    rows, width, hidden = work.sizes.T
    compute = work.flops / (_matrix_peak(chip, work.dtype) * own("compute_efficiency"))
    # A routed row is copied out and gathered back, and its gate and up projections pass through the activation.
    between = _ACTIVATION_BYTES * rows * (3 * hidden + 3 * width) * own("routing_passes")
    rate = _memory_rate(chip, own)
    return _overlapped(own("overlap"), compute, work.moved_bytes / rate) + between / rate  # type: ignore[no-any-return]


def _vector_ns(chip: Chip, own: FamilyFigures, work: Demands) -> Floats:
    # A 16-bit tensor is mostly an activation that was just written; a wider one is often a parameter's state.
    warmth = 1 - own("fp32_coldness") * (work.dtype == "fp32")
    uncached = work.moved_bytes - warmth * (work.moved_bytes - _uncached_bytes(chip, own, work.moved_bytes))
    factor = own(f"{work.group}_factor")
    weighted = uncached * factor
    if factor < 1 and "hardware.l2_mib" in chip.figures:  # Such a gain comes from L2, so it is no more than L2 holds.
        weighted = np.maximum(weighted, uncached - chip["hardware.l2_mib"] * _MIB)
    time: Floats = weighted / _memory_rate(chip, own)
    if work.flops.any():
        time = np.hypot(time, work.flops / (chip["hardware.vector_tflops_fp32"] * _FLOPS_PER_NS))
    if own("wake_us"):  # A small kernel runs on one core, and starts much sooner than one that needs them all.
        busy = np.minimum(1, work.moved_bytes / (own("wake_kib") * 1024 * chip["hardware.vector_cores"]))
        time = _overlapped(2, time, own("wake_us") * 1000 * busy)
    return time + 1000 * (own(f"{work.group}_us") + own("int64_us") * (work.dtype == "int64"))


_ROOFLINES = {
    **dict.fromkeys(["matmul", "int8_matmul", "convolution"], _matmul_ns),
    **dict.fromkeys(["attention", "decode_attention"], _attention_ns),
    "moe": _moe_ns,
    "vector": _vector_ns,
}


def roofline_ns(chip: Chip, work: Demands) -> Floats:
    def own(key: str) -> float:
        return chip[f"{work.family}.{key}"]

    return own("fixed_us") * 1000 + _ROOFLINES[work.family](chip, own, work)


def predict_ns(chip: Chip, work: Demands) -> Floats:
    """The roofline, with the chip's correction for this kind of kernel if it has one."""
    correction = chip.corrections.get(work.kind)
    return roofline_ns(chip, work) * (correction.factors(work.sizes) if correction else 1)


def kernel_demands(kernel: Kernel) -> Demands:
    demand = demand_of(kernel)
    if demand is None:
        raise ValueError(f"no cost rule fits {kernel}")
    return Demands.of([demand])


def kernel_ns(chip: Chip, kernel: Kernel) -> float:
    cost = float(predict_ns(chip, kernel_demands(kernel))[0])
    if cost > LONGEST_KERNEL_NS:
        raise UsageError(
            f"One {kernel.op_type} of that size would take more than a day on {chip.name}. Make it smaller."
        )
    return max(1.0, cost)
