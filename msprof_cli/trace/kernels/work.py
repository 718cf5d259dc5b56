"""The FLOPs and bytes of one call, from its recorded shapes: a bf16 `aten::mm` of `4,8;8,2` has 128 FLOPs, 112 bytes.

Ascend records the inputs and outputs of each kernel. On a GPU, only the inputs of the PyTorch op are known.
"""

import math
import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

from msprof_cli.trace.kernels import formulas
from msprof_cli.trace.kernels.formulas import CONVOLUTION, WIDTHS, OpWork, Sides, elements, sides_of, spelled
from msprof_cli.trace.kernels.lookup import CACHED_NAMES, look_up, recorded_dtype
from msprof_cli.trace.model import UNKNOWN_SHAPES

_STREAMING = {"norm", "softmax", "reduction", "elementwise", "activation", "layout", "cast", "fill", "rotary"}
_MOST_DIGITS = 12
GROUPED_MATMUL = "GroupedMatmul"
_MASK_SLOTS = slice(3, 8)  # Where FlashAttentionScore and its gradient can list their mask.
_STATISTICS_WIDTH = 8  # The last side of their softmax statistics.


class _AttentionOp(NamedTuple):
    heads_first: bool
    """Whether tensors are (batch, heads, length, size) rather than (batch, length, heads, size)."""
    causal_slot: int
    window_slot: int | None = None
    """Where it has the number of earlier keys that a query sees."""


_ATTENTION_OPS = {
    "scaled_dot_product_attention": _AttentionOp(True, 5),
    "_scaled_dot_product_flash_attention": _AttentionOp(True, 4),
    "_scaled_dot_product_flash_attention_backward": _AttentionOp(True, 11),
    "_scaled_dot_product_efficient_attention": _AttentionOp(True, 6),
    "_scaled_dot_product_cudnn_attention": _AttentionOp(True, 6),
    "_flash_attention_forward": _AttentionOp(False, 8, 11),
    "_flash_attention_backward": _AttentionOp(False, 11, 15),
    "_cudnn_attention_forward": _AttentionOp(True, 10),
    "_cudnn_attention_backward": _AttentionOp(True, 14),
    "_scaled_dot_product_cudnn_attention_backward": _AttentionOp(True, 14),
    "_scaled_dot_product_efficient_attention_backward": _AttentionOp(True, 11),
    "_efficient_attention_backward": _AttentionOp(False, 14),
    "_efficient_attention_forward": _AttentionOp(False, 9),
}
# The slot of the first of the two matrices.
_MATMUL_OPS = {"mm": 0, "bmm": 0, "matmul": 0, "_scaled_mm": 0, "_int_mm": 0, "addmm": 1, "baddbmm": 1}
_MATMUL_OPS |= {"_addmm_activation": 1, "linear": 0}
# The slots of the padding, the stride and the dilation.
_CONVOLUTION_OPS = {"cudnn_convolution": (2, 3, 4), "miopen_convolution": (3, 4, 5), "convolution": (4, 3, 5)}
_TRANSPOSED_SLOT = 6  # Backward has it one slot later.
# These list their result among their inputs, or have a negligible one.
_NO_NEW_RESULT = re.compile(r"triton_|_C::|sgl_kernel::|aiter::|aten::(copy_|fill_|zero_)$")


def recorded_work(row: Mapping[str, str | None], category: str, dtype: str | None) -> OpWork | None:
    """From a kernel's own shapes, or else from its op's. `row` has the texts that describe a launch."""
    if row["input_shapes"] == UNKNOWN_SHAPES:
        return None
    if row["output_shapes"]:
        recorded = [row[name] or "" for name in ("input_shapes", "output_shapes", "input_dtypes", "output_dtypes")]
        return kernel_work(row["op_type"] or "", category, *recorded)
    if row["op_shapes"] and row["inner_op"] and dtype:
        return op_work(row["inner_op"], category, row["op_shapes"], row["op_scalars"] or "", dtype)
    return None


@lru_cache(maxsize=CACHED_NAMES)
def kernel_work(op_type: str, category: str, inputs: str, outputs: str, in_types: str, out_types: str) -> OpWork | None:
    """None where shapes cannot tell, as where paged keys are the whole cache."""
    operands, results = sides_of(inputs), sides_of(outputs)
    read, written = _bytes(operands, in_types), _bytes(results, out_types)
    if read is None or written is None or not any(results):
        return None
    is_plain_matmul = category == "matmul" and "matmul" in op_type.lower() and "grouped" not in op_type.lower()
    if is_plain_matmul and len(operands) > 1:
        sizes = formulas.stored_matmul_sizes([*operands[:2], results[0]], is_batched="Batch" in op_type)
        return formulas.matmul(sizes, read + written) if sizes else None
    if op_type == GROUPED_MATMUL:
        return _grouped_matmul(operands, results, read + written)
    if op_type in ("IncreFlashAttention", "FusedInferAttentionScore"):
        return _decode_attention(operands, read + written)
    if op_type.startswith("FlashAttentionScore"):
        return _attention_kernel(operands, results, read + written, backward=op_type.endswith("Grad"))
    if category == CONVOLUTION and op_type.startswith("Conv2D"):
        tensors = [shape for shape in (*operands, results[0]) if len(shape) > 3]
        # An image of one tile has any number of channels up to the tile's, such as three.
        is_padded = any(len(shape) == 5 and shape[1] == 1 for shape in tensors)
        return None if is_padded else formulas.stored_convolution(op_type, tensors, read + written)
    if category == "layout":  # A slice lists the whole tensor that it is cut from, but reads only what it writes.
        return formulas.streaming(results, 2 * written)
    if category == "fill":
        return formulas.streaming(results, written)
    if category in _STREAMING or category == "optimizer":
        return formulas.streaming([*operands, *results], read + written)
    return None


def _bytes(shapes: list[Sides], dtypes: str) -> float | None:
    """None if the type of any tensor is unknown."""
    widths = [WIDTHS.get(recorded_dtype(dtype) or "", 0) for dtype in dtypes.split(";")]
    tensors = [(shape, width) for shape, width in zip_longest(shapes, widths) if shape]
    if not all(width for _, width in tensors):
        return None
    return float(sum(elements(shape) * width for shape, width in tensors))


def _grouped_matmul(operands: list[Sides], results: list[Sides], traffic: float) -> OpWork | None:
    """Each row meets one expert's matrix. Where rows are fewer than experts, no shape says how many are read."""
    rows, stack, result = operands[0], operands[1] if len(operands) > 1 else (), results[0]
    if len(rows) != 2 or len(result) != 2 or len(stack) < 3 or rows[0] != result[0] or rows[0] < stack[0]:
        return None
    (tokens, k), n = rows, result[1]
    return formulas.matmul((1, tokens, n, k), traffic) if elements(stack) == stack[0] * k * n else None


def _decode_attention(operands: list[Sides], traffic: float) -> OpWork | None:
    """The keys' shape gives their length only if no further tensor lists lengths or pages."""
    tensors = [shape for shape in operands if shape]
    if len(tensors) != 3 or any(len(shape) != 4 for shape in tensors) or tensors[0][0] != tensors[1][0]:
        return None
    (batch, first, second, size), key, value = tensors
    if (first == 1) == (second == 1):
        return None
    heads, keys = (first, key[2]) if second == 1 else (second, key[1])
    return formulas.attention((batch, heads, 1, keys, size), traffic, causal=False, backward=False, value_size=value[3])


def _attention_kernel(operands: list[Sides], results: list[Sides], traffic: float, *, backward: bool) -> OpWork | None:
    """The layout is not stored, but the softmax statistics are always (batch, heads, queries, 8)."""
    extras = operands[3:] if backward else results
    statistics = next((shape for shape in extras if shape[3:] == (_STATISTICS_WIDTH,)), None)
    if statistics is None or len(operands) < 3 or not all(statistics):
        return None
    batch, heads, queries, _ = statistics
    query, key = operands[:2]
    if len(key) != len(query) or queries not in query[:-1]:
        return None
    # The key has its length on the same side as the query.
    keys = max(key_side for key_side, query_side in zip(key[:-1], query, strict=False) if query_side == queries)
    # A square mask with no batch is taken to be causal, as the cube's counters bear out.
    causal = any(len(shape) == 2 and shape[0] == shape[1] > 1 for shape in operands[_MASK_SLOTS])
    head_size = int(elements(query)) // (batch * heads * queries)
    value_size = round(head_size * elements(operands[2]) / (elements(key) or 1))
    sizes = batch, heads, queries, keys, head_size
    return formulas.attention(sizes, traffic, causal=causal, backward=backward, value_size=value_size)


@lru_cache(maxsize=CACHED_NAMES)
def op_work(op: str, category: str, inputs: str, scalars: str, dtype: str) -> OpWork | None:
    """`category` is that of the kernel. Every operand is taken to be as wide as the first."""
    operands, width, name = sides_of(inputs), WIDTHS.get(dtype), op.removeprefix("aten::")
    if name.endswith("::rotary_embedding") and len(operands) > 4 and len(operands[4]) == 2:
        # The first operand is the positions, whose type says nothing. Each token reads one row of the table.
        turned, table_row = operands[1:3], elements(operands[0]) * operands[4][1]
        return formulas.streaming(turned, WIDTHS["bf16"] * (2 * elements(*turned) + table_row))
    if width is None:
        return None
    if name in _MATMUL_OPS:
        return _matmul_op(name, operands[_MATMUL_OPS[name] :], width)
    if name in _ATTENTION_OPS:
        return _attention_op(name, operands, scalars.split(";"), width)
    if name in _CONVOLUTION_OPS:
        return _convolution_op(name, operands, scalars.split(";"), width)
    if name == "convolution_backward":
        return _convolution_backward_op(operands, scalars.split(";"), width)
    # A custom op may launch many kernels, of which its shapes say nothing.
    is_one_job = op.startswith(("aten::", "triton_")) or look_up(op).category == category
    if category not in _STREAMING or not is_one_job or re.search("conv|attention|(?<!rotary_)embed", name):
        return None
    # A fused kernel that starts from indexes reads only some rows of its larger operands.
    if (
        op.startswith("triton_")
        and dtype in ("int32", "int64")
        and elements(operands[0]) < max(map(elements, operands))
    ):
        return None
    if name in ("cat", "stack"):
        result = elements(*operands)
    elif category == "reduction" or _NO_NEW_RESULT.match(op):
        result = 0
    else:
        result = max(map(elements, operands))
    return formulas.streaming(operands, width * (elements(*operands) + result))


def _matmul_op(name: str, operands: list[Sides], width: float) -> OpWork | None:
    if len(operands) < 2 or min(map(len, operands[:2])) < 2:
        return None
    left, right = operands[:2]
    if name == "linear":
        right = right[::-1]
    if left[-1] != right[-2]:
        return None
    if len(right) > 2:
        batch, m = math.prod(max(left[:-2], right[:-2], key=elements)), left[-2]
    else:
        batch, m = 1, math.prod(left[:-1])
    n, k = right[-1], left[-1]
    return formulas.matmul((batch, m, n, k), width * (elements(left, right) + batch * m * n))


def _attention_op(name: str, operands: list[Sides], scalars: list[str], width: float) -> OpWork | None:
    layout, backward = _ATTENTION_OPS[name], name.endswith("backward")
    tensors = operands[1:4] if backward else operands[:3]
    if len(tensors) < 3 or any(len(shape) != 4 for shape in tensors) or len(scalars) <= layout.causal_slot:
        return None  # Packed sequences have three sides, and their lengths are values.
    if not layout.heads_first:
        tensors = [(batch, heads, length, size) for batch, length, heads, size in tensors]
    query, key, value = tensors
    # The result is as large as the query, and backward also has a gradient for each tensor.
    traffic = width * elements(query, *tensors) * (2 if backward else 1)
    causal = scalars[layout.causal_slot] not in ("False", "0")
    earlier = scalars[layout.window_slot :][:1] if layout.window_slot else []
    window = int(earlier[0]) + 1 if earlier and earlier[0].isdecimal() and len(earlier[0]) < _MOST_DIGITS else 0
    sizes = *query[:3], key[2], query[3]
    return formulas.attention(sizes, traffic, causal=causal, backward=backward, value_size=value[3], window=window)


def _convolution_op(name: str, operands: list[Sides], scalars: list[str], width: float) -> OpWork | None:
    slots, is_transposed = _CONVOLUTION_OPS[name], "True" in scalars[_TRANSPOSED_SLOT:][:1]
    if len(operands) < 2 or len(scalars) <= max(slots) or is_transposed:
        return None
    image, weight = operands[:2]
    padding, stride, dilation = (sides_of(scalars[slot])[0] for slot in slots)
    settings = image[2:], weight[2:], padding, stride, dilation
    if len(image) < 3 or any(len(setting) != len(image) - 2 for setting in settings) or 0 in stride:
        return None
    axes = zip(*settings, strict=True)
    sides = [(size + 2 * pad - spread * (window - 1) - 1) // step + 1 for size, window, pad, step, spread in axes]
    result = elements((image[0], weight[0], *sides))
    flops = 2 * result * elements(weight[1:])
    return OpWork(CONVOLUTION, spelled(image, weight), flops, width * (elements(image, weight) + result))


def _convolution_backward_op(operands: list[Sides], scalars: list[str], width: float) -> OpWork | None:
    if len(operands) < 3 or len(operands[2]) < 3 or "False" not in scalars[_TRANSPOSED_SLOT + 1 :][:1]:
        return None
    result, image, weight = operands[:3]
    # The last argument says which gradients are wanted: the image's, the weight's and the bias's.
    gradients = scalars[-1].split(",")[:2].count("True")
    flops = 2 * elements(result) * elements(weight[1:]) * gradients
    traffic = gradients * width * elements(result, image, weight)
    return OpWork(CONVOLUTION, spelled(image, weight), flops, traffic) if flops else None
