"""Counts, lists of numbers and names, as error messages and reports both write them."""

import re
from typing import Any

import numpy as np

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def spans(numbers: Any, most: int = 8) -> str:
    """Whole numbers in short: 0-3, 7."""
    ordered = np.unique(np.fromiter(numbers, dtype=np.int64))
    runs = np.split(ordered, np.flatnonzero(np.diff(ordered) > 1) + 1) if len(ordered) else []
    shown = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:most]]
    return ", ".join(shown) + (", ..." if len(runs) > most else "")


def numbered(noun: str, numbers: Any) -> str:
    """`rank 3`, or `ranks 0-3, 7`."""
    return f"{noun}{'s' if len(numbers) > 1 else ''} {spans(numbers)}"


def printable(text: str) -> str:
    """Spell out control characters, which would otherwise act on a terminal or break an XML file."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)
