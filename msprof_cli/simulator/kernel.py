"""Tensors and kernels, described by shape and type alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msprof_cli.simulator.data import load


class DataType(NamedTuple):
    width: int
    ascend: str
    kineto: str = ""
    aliases: Sequence[str] = ()


MOST_ELEMENTS = 1 << 44
DTYPES = {name: DataType(**entry) for name, entry in load("dtypes").items()}
_SPELLINGS = {
    spelling.upper().removeprefix("DT_"): name
    for name, kind in DTYPES.items()
    for spelling in (name, kind.ascend, *kind.aliases)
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
