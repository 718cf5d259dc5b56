"""What is left between the roofline and measured times: interpolated between measured shapes, and zero far from them.

It is a Gaussian process over the logarithms of a kernel's three sizes (M, N and K for a matmul).
"""

from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float64]
_ROWS_AT_ONCE = 1024
# The cube pads a side to 16, so sides below that behave much alike. Stored corrections depend on this number.
_PADDING = 8
_LARGEST_LOG_FACTOR = 7


def likeness(left: Floats, right: Floats, reach: Floats) -> Floats:
    """1 for equal sizes, falling to 0 over `reach` doublings of each size."""
    distances = (np.log2(left + _PADDING)[:, None] - np.log2(right + _PADDING)[None]) / reach
    return np.exp(-0.5 * np.square(distances).sum(axis=-1))  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Correction:
    scales: Floats
    """A row for each scale of variation: its reach along the three sizes, and its variance."""
    points: Floats
    """A row for each measured shape: its three sizes and its weight."""

    def factors(self, sizes: Floats) -> Floats:
        logs = np.zeros(len(sizes))
        for at in range(0, len(sizes), _ROWS_AT_ONCE):
            part = slice(at, at + _ROWS_AT_ONCE)
            for scale in self.scales:
                logs[part] += scale[3] * likeness(sizes[part], self.points[:, :3], scale[:3]) @ self.points[:, 3]
        return np.exp(np.clip(logs, -_LARGEST_LOG_FACTOR, _LARGEST_LOG_FACTOR))
