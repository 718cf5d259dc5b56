"""The work of an Ascend kernel, whose own record has the shapes and types of its inputs and outputs."""

from functools import lru_cache

from msprof_cli.trace.kernels import formulas
from msprof_cli.trace.kernels.categories import dtype_of
from msprof_cli.trace.kernels.formulas import WIDTHS, OpWork, Sides, elements, sides_of

STREAMING_CATEGORIES = {"norm", "softmax", "reduction", "elementwise", "activation", "layout", "cast", "fill", "rotary"}
_MASK_SLOT = 6
_STATISTICS_WIDTH = 8


@lru_cache(maxsize=1 << 16)
def kernel_work(op_type: str, category: str, inputs: str, outputs: str, in_types: str, out_types: str) -> OpWork | None:
    """None where shapes cannot tell: a grouped matmul's rows can be a buffer's, and paged keys are the whole cache."""
    given, made = sides_of(inputs), sides_of(outputs)
    read, written = _bytes(given, in_types), _bytes(made, out_types)
    if read is None or written is None or not any(made):
        return None
    if category == "matmul" and "matmul" in op_type.lower() and "grouped" not in op_type.lower() and len(given) > 1:
        sizes = formulas.stored_matmul_sizes([*given[:2], made[0]], is_batched="Batch" in op_type)
        return formulas.matmul(sizes, read + written) if sizes else None
    if op_type.startswith("FlashAttentionScore"):
        return _attention(given, made, read + written, backward=op_type.endswith("Grad"))
    if category in ("layout", "fill"):  # A slice lists the whole tensor that it is cut from.
        return formulas.streaming(made, written * (1 + (category == "layout")))
    if category in STREAMING_CATEGORIES | {"optimizer"}:
        return formulas.streaming([*given, *made], read + written)
    return None


def _bytes(shapes: list[Sides], dtypes: str) -> float | None:
    widths = [WIDTHS.get(dtype_of("", name) or "") for name in dtypes.split(";")]
    pairs = [(shape, width) for shape, width in zip(shapes, [*widths, *[None] * len(shapes)], strict=False) if shape]
    return sum(elements(shape) * width for shape, width in pairs if width) if all(w for _, w in pairs) else None


def _attention(given: list[Sides], made: list[Sides], traffic_bytes: float, *, backward: bool) -> OpWork | None:
    """The layout is not stored, but the softmax statistics are always (batch, heads, queries, 8)."""
    extras = given[3:] if backward else made
    statistics = next((shape for shape in extras if len(shape) == 4 and shape[3] == _STATISTICS_WIDTH), None)
    if statistics is None or len(given) < 3 or not all(statistics):
        return None
    (batch, heads, queries, _), (query, key) = statistics, given[:2]
    if len(key) != len(query) or queries not in query[:-1]:
        return None
    # The key has its length where the query has its own.
    keys = max(side for side, own in zip(key[:-1], query, strict=False) if own == queries)
    # A square mask with no batch is taken to be causal, as the cube's counters bear out.
    causal = any(len(shape) == 2 and shape[0] == shape[1] > 1 for shape in given[3 : _MASK_SLOT + 2])
    sizes = batch, heads, queries, keys, int(elements(query)) // (batch * heads * queries)
    return formulas.attention(sizes, traffic_bytes, causal=causal, backward=backward)
