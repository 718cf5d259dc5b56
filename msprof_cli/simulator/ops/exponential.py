"""`torch_npu.npu_sim_exponential_`, which draws the numbers that a CUDA kernel would draw on 78 SMs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import numpy.typing as npt

from msprof_cli.errors import UsageError
from msprof_cli.simulator.kernel import Kernel, Tensor, dtype_named
from msprof_cli.simulator.ops.interface import OpRequest, Outcome
from msprof_cli.simulator.workload.program import FrameworkCall

SHAPES = [(1024, 1024)]
DTYPE = "fp32"
SETTINGS = {"lambd": 1.0, "seed": 0, "offset": 0}

# These are the real op's constants.
FAMILIES = ("A2", "A3", "950")
_DTYPES = ("fp16", "bf16", "fp32")
_MOST_SIDES = 8
_BLOCK, _MOST_BLOCKS = 256, 78 * 2048 // 256
_A2_OFFSET_STEP = 12
_SMALLEST = np.float32(2.0**-24)
# These are from Salmon and others, "Parallel random numbers: as easy as 1, 2, 3", 2011.
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_WORDS, _ROUNDS, _WORD = 4, 10, 0xFFFFFFFF
_SHOWN = 5  # This many values are enough to compare with a device's.


@dataclass
class Generator:
    """The state of `torch.Generator("npu")`. How far a call moves the offset depends on the chip's `family`."""

    seed: int = 0
    offset: int = 0
    family: str = "A2"

    def __post_init__(self) -> None:
        if self.family not in FAMILIES:
            raise RuntimeError(f"npu_sim_exponential_ needs a chip of the family {', '.join(FAMILIES)}")
        if not 0 <= self.seed < 2**64 or not 0 <= self.offset < 2**64 or self.offset % _WORDS:
            raise RuntimeError("seed and offset must be from 0 to 2^64 - 1, and offset must be a multiple of 4")

    def take(self, elements: int) -> tuple[int, int]:
        """The seed and offset for a call, after which the generator has moved on."""
        taken = self.seed, self.offset
        rounds = -(-elements // (_WORDS * _threads(elements))) if elements else 0
        self.offset += _WORDS * rounds if self.family == "950" else _A2_OFFSET_STEP
        return taken


_default_generator = Generator()


def _threads(elements: int) -> int:
    return _BLOCK * min(-(-elements // _BLOCK), _MOST_BLOCKS)


def _begin(shape: tuple[int, ...], dtype: str, lambd: float, generator: Generator) -> tuple[int, int] | None:
    """The real op's checks, in its order. None means that the tensor is filled with zeros."""
    if not lambd > 0:
        raise RuntimeError(f"npu_sim_exponential_ expects lambd > 0.0, but found lambd={lambd:g}")
    if math.isinf(lambd):
        return None
    state = generator.take(math.prod(shape))
    if dtype not in _DTYPES or len(shape) > _MOST_SIDES:
        raise RuntimeError(
            f"aclnnSimThreadExponential takes {', '.join(_DTYPES)} with up to {_MOST_SIDES} dimensions, "
            f"but found {dtype} with {len(shape)}"
        )
    return state


def philox(key: int, counter: int, subsequences: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint32]:
    """Philox4x32-10: a column of four words for each subsequence, which is the high half of the 128-bit counter."""
    keys = key & _WORD, key >> 32 & _WORD
    halves: list[npt.NDArray[Any]] = [np.full_like(subsequences, counter % 2**64), subsequences]
    a, b, c, d = (half >> shift & _WORD for half in halves for shift in (0, 32))
    for _ in range(_ROUNDS):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = second >> 32 ^ b ^ keys[0], second & _WORD, first >> 32 ^ d ^ keys[1], first & _WORD
        keys = (keys[0] + _KEY_STEPS[0]) & _WORD, (keys[1] + _KEY_STEPS[1]) & _WORD
    return np.array([a, b, c, d], np.uint32)


def _rounds(elements: int, lambd: float, seed: int, offset: int) -> Iterator[npt.NDArray[Any]]:
    """The values in order: in each round, every thread's first word, then every thread's second, and so on."""
    threads = np.arange(_threads(elements), dtype=np.uint64)
    for done, counter in zip(range(0, elements, _WORDS * len(threads) or 1), count(offset // _WORDS)):
        bits = philox(seed, counter, threads).ravel()[: elements - done]
        uniform = bits.astype(np.float32) * np.float32(2.0**-32) + np.float32(2.0**-33)
        with np.errstate(over="ignore", divide="ignore"):
            values = np.where(uniform >= 1 - _SMALLEST, _SMALLEST, -np.log(uniform)) / np.float32(lambd)
        yield values


def npu_sim_exponential_(
    tensor: npt.NDArray[Any], lambd: float = 1, *, generator: Generator | None = None
) -> npt.NDArray[Any]:
    """Fill `tensor` in place with exponential draws of rate `lambd`, and return it. Refusals are RuntimeErrors."""
    dtype = dtype_named(tensor.dtype.name) or tensor.dtype.name
    state = _begin(tensor.shape, dtype, lambd, generator or _default_generator)
    if state is None:
        tensor.fill(0)
        return tensor
    if not tensor.flags.c_contiguous:
        raise RuntimeError("aclnnSimThreadExponential takes a contiguous tensor")
    flat, done = tensor.reshape(-1), 0
    for values in _rounds(tensor.size, lambd, *state):
        with np.errstate(over="ignore"):
            flat[done : done + len(values)] = values
        done += len(values)
    return tensor


def _round_to(values: npt.NDArray[np.float32], dtype: str) -> npt.NDArray[Any]:
    if dtype == "bf16":
        # NumPy has no such type. It is the upper half of an fp32, rounded to the nearest even.
        bits = values.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).astype(np.uint32).view(np.float32)
    with np.errstate(over="ignore"):
        return values.astype(np.float16 if dtype == "fp16" else np.float32)


def simulate(request: OpRequest) -> Outcome:
    request.require_ascend("npu_sim_exponential_", FAMILIES)
    request.require_shapes(1, "one --shape")
    tensor, lambd = Tensor(request.shapes[0], request.dtype), request.settings["lambd"]
    try:
        generator = Generator(request.settings["seed"], request.settings["offset"], request.chip.family)
        state = _begin(tensor.shape, tensor.dtype, lambd, generator)
    except RuntimeError as error:
        raise UsageError(f"The op would raise RuntimeError: {error}.") from error
    first, kernels = [0.0] * min(_SHOWN, tensor.elements), []
    if tensor.elements and state is None:
        kernels.append(Kernel("ZerosLike", (tensor,), (tensor,)))
    elif tensor.elements and state is not None:
        blocks = _threads(tensor.elements) // _BLOCK
        cores = math.ceil(blocks / math.ceil(blocks / request.chip["hardware.vector_cores"]))
        kernels.append(Kernel("SimThreadExponential", (tensor,), (tensor,), cores=cores))
        first = _round_to(next(_rounds(tensor.elements, lambd, *state))[:_SHOWN], tensor.dtype).tolist()
    leaf = "aclnnSimThreadExponential" if state else "aclnnInplaceZero"
    call = FrameworkCall("npu::npu_sim_exponential_", leaf, kernels)
    return Outcome(call, {"first_values": first, "next_offset": generator.offset})
