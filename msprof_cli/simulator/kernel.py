"""Tensors and kernels, described by shape and type alone."""

import math
from typing import NamedTuple


class DataType(NamedTuple):
    width: int
    ascend: str
    """Its spelling in Ascend profiles."""


MOST_ELEMENTS = 1 << 44
DTYPES = {
    "bf16": DataType(2, "DT_BF16"),
    "fp16": DataType(2, "FLOAT16"),
    "fp32": DataType(4, "FLOAT"),
    "fp64": DataType(8, "DOUBLE"),
    "fp8": DataType(1, "FLOAT8_E4M3FN"),
    "int8": DataType(1, "INT8"),
    "uint8": DataType(1, "UINT8"),
    "int16": DataType(2, "INT16"),
    "int32": DataType(4, "INT32"),
    "int64": DataType(8, "INT64"),
    "bool": DataType(1, "BOOL"),
}
_SPELLINGS = {kind.ascend.removeprefix("DT_"): name for name, kind in DTYPES.items()} | {
    "BFLOAT16": "bf16",
    "FLOAT32": "fp32",
    "FLOAT64": "fp64",
    "FLOAT8_E5M2": "fp8",
    **{name.upper(): name for name in DTYPES},
}


def dtype_named(spelling: str) -> str | None:
    """Our name for a type, from Ascend's or PyTorch's."""
    return _SPELLINGS.get(spelling.strip().upper().removeprefix("DT_").removeprefix("TORCH."))


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * DTYPES[self.dtype].width


class Kernel(NamedTuple):
    """`op_type` is Ascend's stable name, such as MatMulV2. It names the work on a GPU as well."""

    op_type: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    on_ai_cpu: bool = False
    cores: int | None = None
    """The cores that it runs on, where it does not take them all."""


def shapes_text(tensors: tuple[Tensor, ...]) -> str:
    return ";".join(",".join(map(str, tensor.shape)) for tensor in tensors)


def dtypes_text(tensors: tuple[Tensor, ...]) -> str:
    return ";".join(DTYPES[tensor.dtype].ascend for tensor in tensors)
