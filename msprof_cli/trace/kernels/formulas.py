"""How many FLOPs an op of a given shape needs, for captures and the simulator alike. See docs/findings.md."""

import math
from collections.abc import Sequence
from itertools import permutations, product
from typing import NamedTuple

Sides = tuple[int, ...]
MATMUL, ATTENTION, CONVOLUTION, STREAMING = "matmul", "attention", "convolution", "streaming"
# Flash attention multiplies each query with each key this often.
FORWARD_PRODUCTS, BACKWARD_PRODUCTS = 2, 5
TILE = 16  # The side of the matrices that Ascend's cube multiplies in one cycle.
_MAX_SIDE_DIGITS = 12  # A longer number is damage, since no device holds such a tensor.
_WIDEST_TILE = 2 * TILE  # That of 8-bit types. Padding adds less than one tile to a side.
CUBE_FLOPS_A_CYCLE = 2 * TILE**3
WIDTHS = {"fp64": 8, "fp32": 4, "fp16": 2, "bf16": 2, "fp8": 1, "bool": 1, "int4": 0.5}
WIDTHS |= {f"{sign}int{bits}": bits // 8 for sign in ("", "u") for bits in (8, 16, 32, 64)}


class OpWork(NamedTuple):
    family: str
    shape: str
    flops: float
    traffic_bytes: float
    """Each operand once. Caches can hide much of it."""


def sides_of(text: str | None) -> list[Sides]:
    """`32,8;;4` as [(32, 8), (), (4,)]. The tensors of a list follow one another."""
    tensors = (text or "").replace("|", ";").split(";")
    return [tuple(map(int, filter(_is_side, tensor.split(",")))) for tensor in tensors]


def _is_side(text: str) -> bool:
    return text.isdecimal() and len(text) <= _MAX_SIDE_DIGITS


def spelled(*shapes: Sides) -> str:
    return ";".join(",".join(map(str, shape)) for shape in shapes)


def elements(*shapes: Sides) -> float:
    return sum(math.prod(map(float, shape)) for shape in shapes if shape)


def matmul_flops(batch: int, m: int, n: int, k: int) -> float:
    return 2.0 * batch * m * n * k


def matmul(sizes: tuple[int, int, int, int], traffic_bytes: float) -> OpWork:
    """`sizes` are the batch, M, N and K."""
    return OpWork(MATMUL, spelled(sizes), matmul_flops(*sizes), traffic_bytes)


def attention_flops(products: int, query_elements: float, keys: int, *, causal: bool) -> float:
    return 2.0 * products * query_elements * keys * (0.5 if causal else 1)


def attention(
    sizes: tuple[int, ...], traffic_bytes: float, *, causal: bool, backward: bool, value_size: int = 0, window: int = 0
) -> OpWork | None:
    """`sizes` are the batch, heads, queries, keys and head size. Where causal lengths differ, the mask is not known.

    With a causal `window`, each query sees at most that many keys.
    """
    batch, heads, queries, keys, head_size = sizes
    if (causal and queries != keys) or (window and not causal):
        return None
    products = BACKWARD_PRODUCTS if backward else FORWARD_PRODUCTS
    # One product of forward, and two of backward, are as wide as the values.
    with_values = products // 2
    width = head_size + with_values * ((value_size or head_size) - head_size) / products
    flops = attention_flops(products, batch * heads * queries * width, keys, causal=causal)
    if 0 < window < keys:
        flops *= 1 - (1 - window / keys) ** 2
    return OpWork(ATTENTION, spelled(sizes), flops, traffic_bytes)


def streaming(shapes: Sequence[Sides], traffic_bytes: float) -> OpWork | None:
    """A norm, a softmax, a reduction, an elementwise op, a cast or a layout change: a FLOP for each element."""
    largest = max(shapes, key=elements, default=())
    return OpWork(STREAMING, spelled(largest), elements(largest), traffic_bytes) if largest and traffic_bytes else None


def stored_convolution(op_type: str, stored: list[Sides], traffic_bytes: float) -> OpWork | None:
    """From the three tensors of an Ascend convolution or one of its gradients. Tiled channels count with their padding.

    An image is (N, C, H, W) or (N, C / c, H, W, c), and a tiled filter is (C / c x window, filters / 16, 16, c).
    """
    if len(stored) != 3 or any(len(shape) not in (4, 5) or 0 in shape for shape in stored):
        return None
    if op_type.endswith("Input"):
        weight, result, image = stored
    elif op_type.endswith("Filter"):
        image, result, weight = stored
    else:
        image, weight, result = stored
    if len(image) == 5:
        filters, window = math.prod(weight[1:3]), max(1, weight[0] // image[1])
        image = image[0], image[1] * image[4], *image[2:4]
        weight = filters, weight[0] * weight[3] // window, window
    elif weight[0] != result[1]:
        return None
    flops = 2 * elements((result[0], *result[2:4])) * elements(weight)
    return OpWork(CONVOLUTION, spelled(image, weight), flops, traffic_bytes)


def _untile(shape: Sides) -> Sides:
    """The FRACTAL_NZ format stores a matrix as (columns / 16, rows / 16, 16, 16), or 32 columns wide in 8 bits."""
    if len(shape) < 4 or shape[-2] != TILE or shape[-1] not in (TILE // 2, TILE, _WIDEST_TILE):
        return shape
    return (*shape[:-4], shape[-3] * shape[-2], shape[-4] * shape[-1])


def stored_matmul_sizes(stored: list[Sides], *, is_batched: bool) -> tuple[int, int, int, int] | None:
    """Batch, M, N and K, from the two operands and the result as Ascend stores them."""
    plain = [_untile(shape) for shape in stored]
    if plain == stored:
        return _matmul_sizes(stored, slack=1)
    # A batch of small matrices can look like one tiled matrix.
    sizes = _matmul_sizes(stored, slack=1) if is_batched else None
    return sizes or _matmul_sizes(plain, slack=_WIDEST_TILE)


def _matmul_sizes(shapes: list[Sides], *, slack: int) -> tuple[int, int, int, int] | None:
    """Stored shapes show no transposes, so each operand is tried both ways against the output.

    Sides may disagree by the padding of a tiled format, which is less than `slack`.
    """
    left, right, out = shapes
    if min(map(len, shapes)) < 2:
        return None
    m, n = out[-2:]
    for (rows, k), (depth, columns) in product(permutations(left[-2:]), permutations(right[-2:])):
        if max(abs(rows - m), abs(columns - n), abs(depth - k)) < slack:
            return math.prod(out[:-2]), min(m, rows), min(n, columns), min(k, depth)
    return None
