"""What a fit leaves between the roofline and measured times: a correction near measured shapes, and a spread."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float64]
_ROWS_AT_ONCE = 1024  # This bounds the memory of the distances to all measured shapes.
# The cube pads a side to 16, so sides below that behave much alike. Stored corrections depend on this number.
_PADDING = 8
_LARGEST_LOG_FACTOR = 7  # A correction of over a thousand times comes only from a damaged file.

COVERAGE = 0.8
# These widths are judgements: for what was never measured on the chip, for an assumed figure, and for each doubling
# beyond the measured sizes. The last two add to a measured width as independent errors would.
UNMEASURED_WIDTH, _ASSUMED_WIDTH, _WIDTH_A_DOUBLING = 0.5, 0.2, 0.12
_MOST_DOUBLINGS = 5  # Further out, a range is about as wide as one that was never measured.
_NARROWEST, _WIDEST = 0.01, 3  # No time repeats to better than 1%, and a range of over 20 times says nothing.
_SHORT_US_CHOICES = (0, *2 ** np.arange(10))


def likeness(left: Floats, right: Floats, reach: Floats) -> Floats:
    """1 for equal sizes, falling to 0 over `reach` doublings of each size."""
    distances = (np.log2(left + _PADDING)[:, None] - np.log2(right + _PADDING)[None]) / reach
    return np.exp(-0.5 * np.square(distances).sum(axis=-1))  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Correction:
    """A Gaussian process over the logarithms of a kernel's three sizes. It is zero far from the measured shapes."""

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


class Spread(NamedTuple):
    """The error of one family on measurements that the fit did not see, and the types and sizes that were measured."""

    width: float
    """The range runs from time / exp(width) to time * exp(width)."""
    short_us: float
    """Short times vary more: at this time, the width is 1.4 times as large."""
    types: tuple[str, ...]
    least: tuple[float, ...]
    most: tuple[float, ...]

    @classmethod
    def of(cls, log_errors: Floats, ns: Floats, places: Floats, types: Iterable[str]) -> "Spread":
        """Of the widths that hold enough errors, those that are narrowest on the whole."""
        # With few errors, the next one is likelier to be larger than any of them.
        share = min(1, COVERAGE * (1 + 1 / len(ns)))
        choices = []
        for short_us in _SHORT_US_CHOICES:
            growth = _growth(short_us, ns)
            width = max(_NARROWEST, float(np.quantile(abs(log_errors) / growth, share)))
            choices.append((np.log(width * growth).mean(), width, float(short_us)))
        _, width, short_us = min(choices)
        least, most = tuple(places.min(axis=0).tolist()), tuple(places.max(axis=0).tolist())
        return cls(width, short_us, tuple(sorted(set(types))), least, most)


def _growth(short_us: float, ns: Floats) -> Floats:
    return np.sqrt(1 + short_us * 1000 / np.maximum(ns, 1000))


def range_factors(spread: Spread | None, ns: Floats, places: Floats, precision: str, *, assumed: bool) -> Floats:
    """The high end of each time's range, over the time. `places` has a row of sizes for each."""
    widths = np.full(len(ns), UNMEASURED_WIDTH)
    if spread:
        beyond = np.log2(np.maximum(np.maximum(spread.least / places, places / spread.most), 1)).sum(axis=1)
        far = _WIDTH_A_DOUBLING * np.minimum(beyond, _MOST_DOUBLINGS)
        measured = np.hypot(spread.width * _growth(spread.short_us, ns), far)
        widths = measured if precision in spread.types else np.maximum(measured, widths)
    if assumed:
        widths = np.hypot(widths, _ASSUMED_WIDTH)
    factors: Floats = np.exp(np.minimum(widths, _WIDEST))
    return factors
