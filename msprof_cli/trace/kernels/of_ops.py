"""The work of a PyTorch op, from the shapes of its inputs and its scalar arguments."""

import math
import re
from functools import lru_cache
from typing import NamedTuple

from msprof_cli.trace.kernels import formulas
from msprof_cli.trace.kernels.categories import category_of
from msprof_cli.trace.kernels.formulas import CONVOLUTION, WIDTHS, OpWork, Sides, elements, sides_of
from msprof_cli.trace.kernels.of_kernels import STREAMING_CATEGORIES


class _AttentionOp(NamedTuple):
    heads_first: bool
    """Whether tensors are (batch, heads, length, size) rather than (batch, length, heads, size)."""
    causal_slot: int


_ATTENTION_OPS = {
    "scaled_dot_product_attention": _AttentionOp(True, 5),
    "_scaled_dot_product_flash_attention": _AttentionOp(True, 4),
    "_scaled_dot_product_flash_attention_backward": _AttentionOp(True, 11),
    "_scaled_dot_product_efficient_attention": _AttentionOp(True, 6),
    "_scaled_dot_product_cudnn_attention": _AttentionOp(True, 6),
    "_flash_attention_forward": _AttentionOp(False, 8),
    "_flash_attention_backward": _AttentionOp(False, 11),
    "_efficient_attention_forward": _AttentionOp(False, 9),
}
# The slot of the first of the two matrices.
_MATMUL_OPS = {"mm": 0, "bmm": 0, "matmul": 0, "_scaled_mm": 0, "_int_mm": 0, "addmm": 1, "baddbmm": 1}
_MATMUL_OPS |= {"_addmm_activation": 1, "linear": 0}
# The slots of the padding and the stride. The dilation follows both.
_CONVOLUTION_OPS = {"cudnn_convolution": (2, 3), "miopen_convolution": (3, 4), "convolution": (4, 3)}
# These list their result among their inputs, or have a negligible one.
_NO_NEW_RESULT = re.compile(r"triton_|_C::|sgl_kernel::|aiter::|aten::(copy_|fill_|zero_)$")


@lru_cache(maxsize=1 << 16)
def op_work(op: str, category: str, inputs: str, scalars: str, dtype: str) -> OpWork | None:
    """`category` is that of the kernel. Every operand is taken to be as wide as the first."""
    given, width, name = sides_of(inputs), WIDTHS.get(dtype), op.removeprefix("aten::")
    if width is None:
        return None
    if name in _MATMUL_OPS:
        return _matmul(name, given[_MATMUL_OPS[name] :], width)
    if name in _ATTENTION_OPS:
        return _attention(name, given, scalars.split(";"), width)
    if name in _CONVOLUTION_OPS:
        return _convolution(given, scalars.split(";"), *_CONVOLUTION_OPS[name], width)
    if name == "convolution_backward" and len(given) > 2 and len(given[2]) > 2:
        gradients = scalars.rpartition(";")[2].split(",")[:2].count("True")
        flops = 2 * elements(given[0]) * elements(given[2][1:]) * gradients
        work = OpWork(CONVOLUTION, formulas.spelled(*given[1:3]), flops, gradients * width * elements(*given[:3]))
        return work if flops and scalars.split(";")[7:8] == ["False"] else None
    # A custom op may launch many kernels, of which its shapes say nothing.
    has_result = not _NO_NEW_RESULT.match(op)
    is_one_job = name != op or op.startswith("triton_") or category_of(op) == category
    if category not in STREAMING_CATEGORIES or not is_one_job or re.search("conv|attention|(?<!rotary_)embed", name):
        return None
    largest = max(map(elements, given))
    result = elements(*given) if name in ("cat", "stack") else largest * (has_result and category != "reduction")
    return formulas.streaming(given, width * (elements(*given) + result))


def _matmul(name: str, given: list[Sides], width: float) -> OpWork | None:
    if len(given) < 2 or min(map(len, given[:2])) < 2:
        return None
    left, right = given[0], given[1][::-1] if name == "linear" else given[1]
    if left[-1] != right[-2]:
        return None
    batch = math.prod(max(left[:-2], right[:-2], key=elements)) if len(right) > 2 else 1
    m, n, k = left[-2] if len(right) > 2 else math.prod(left[:-1]), right[-1], left[-1]
    return formulas.matmul((batch, m, n, k), width * (elements(left, right) + batch * m * n))


def _attention(name: str, given: list[Sides], scalars: list[str], width: float) -> OpWork | None:
    layout, backward = _ATTENTION_OPS[name], name.endswith("backward")
    tensors = given[backward : backward + 3]
    if len(tensors) < 3 or any(len(shape) != 4 for shape in tensors) or len(scalars) <= layout.causal_slot:
        return None  # Packed sequences have three sides, and their lengths are values.
    query, key, _ = (shape if layout.heads_first else (shape[0], shape[2], shape[1], shape[3]) for shape in tensors)
    traffic_bytes = width * elements(query, *tensors) * (1 + backward)
    causal = scalars[layout.causal_slot] not in ("False", "0")
    return formulas.attention((*query[:3], key[2], query[3]), traffic_bytes, causal=causal, backward=backward)


def _convolution(given: list[Sides], scalars: list[str], padding: int, stride: int, width: float) -> OpWork | None:
    if len(given) < 2 or len(given[0]) != len(given[1]) or len(given[0]) < 3 or "True" in scalars[6:7]:
        return None
    image, weight = given[:2]
    settings = [(sides_of(text) or [()])[0] for text in scalars]
    slots = padding, stride, max(padding, stride) + 1
    if (
        len(settings) <= slots[2]
        or any(len(settings[slot]) != len(image) - 2 for slot in slots)
        or 0 in settings[stride]
    ):
        return None
    each = zip(image[2:], weight[2:], *(settings[slot] for slot in slots), strict=True)
    sides = [(size + 2 * pad - spread * (window - 1) - 1) // step + 1 for size, window, pad, step, spread in each]
    result = elements((image[0], weight[0], *sides))
    flops = 2 * result * elements(weight[1:])
    return OpWork(CONVOLUTION, formulas.spelled(image, weight), flops, width * (elements(image, weight) + result))
