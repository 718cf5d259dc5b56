"""How far measurements lie from a model, and so how wide a range holds 80% of them.

A width is a natural logarithm: the range runs from time / exp(width) to time * exp(width).
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from msprof_cli.simulator.cost.correction import Floats

COVERAGE = 0.8
# These three are judgements. The first is for a family or type that was never measured on the chip.
UNMEASURED_WIDTH = 0.5
# Each of these adds to the measured width as an independent error would.
_ASSUMED_WIDTH, _WIDTH_A_DOUBLING = 0.2, 0.12
_MOST_DOUBLINGS = 5
_WIDEST = 3


class Spread(NamedTuple):
    """The error of one family on measurements that the fit did not see, and what was measured."""

    width: float
    short_us: float
    """Short times vary more: at this time, the width is 1.4 times as large."""
    types: tuple[str, ...]
    least: tuple[float, ...]
    most: tuple[float, ...]
    """The extremes of each of the measured sizes."""

    @classmethod
    def of(cls, log_errors: Floats, ns: Floats, places: Floats, types: Iterable[str]) -> "Spread":
        """Of the widths that hold enough errors, those that are narrowest on the whole."""
        # With few errors, the next one is likelier to be larger than any of them.
        share = min(1, COVERAGE * (1 + 1 / len(ns)))
        choices = []
        for short_us in (0, *2 ** np.arange(10)):
            growth = _growth(short_us, ns)
            width = max(0.01, float(np.quantile(abs(log_errors) / growth, share)))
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
        own = np.hypot(spread.width * _growth(spread.short_us, ns), far)
        widths = own if precision in spread.types else np.maximum(own, widths)
    factors: Floats = np.exp(np.minimum(np.hypot(widths, _ASSUMED_WIDTH * assumed), _WIDEST))
    return factors
