"""The Philox4x32-10 generator (Salmon and others, "Parallel random numbers: as easy as 1, 2, 3", 2011)."""

from typing import Any

import numpy as np
import numpy.typing as npt

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10
_WORD = 0xFFFFFFFF


def philox(key: int, counter: int, subsequences: npt.NDArray[np.uint64]) -> npt.NDArray[np.uint32]:
    """A column of four words for each subsequence, which is the high half of the 128-bit counter."""
    keys = key & _WORD, key >> 32 & _WORD
    halves: list[npt.NDArray[Any]] = [np.full_like(subsequences, counter % 2**64), subsequences]
    a, b, c, d = (half >> shift & _WORD for half in halves for shift in (0, 32))
    for _ in range(_ROUNDS):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = second >> 32 ^ b ^ keys[0], second & _WORD, first >> 32 ^ d ^ keys[1], first & _WORD
        keys = (keys[0] + _KEY_STEPS[0]) & _WORD, (keys[1] + _KEY_STEPS[1]) & _WORD
    return np.array([a, b, c, d], np.uint32)
