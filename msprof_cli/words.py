"""Counts, lists of numbers and names, as error messages and reports both write them."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# At three digits, these are the least numbers that are written as 1.00, 10.0 and 100.
_ROUNDS_TO_ONE, _ROUND_TO_MORE_DIGITS = 0.9995, (9.995, 99.95)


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
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def shortened(text: str, longest: int, *, keep_end: bool = False) -> str:
    if len(text) <= longest:
        return text
    return "…" + text[1 - longest :] if keep_end else text[: longest - 1] + "…"


def duration(ns: float, *, signed: bool = False) -> str:
    """Three digits, in the largest unit of which there is one after rounding."""
    sign = _sign(ns, signed)
    for unit, scale in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if abs(ns) >= scale * _ROUNDS_TO_ONE:
            scaled = abs(ns) / scale
            decimals = sum(scaled < limit for limit in _ROUND_TO_MORE_DIGITS)
            return f"{sign}{scaled:.{decimals}f} {unit}"
    return f"{sign}{abs(ns):.0f} ns" if round(ns) else "0"


def percent(share: float, *, signed: bool = False) -> str:
    return f"{share + 0.0:{'+' if signed else ''}.1%}"


def size(count: float, *, signed: bool = False) -> str:
    sign = _sign(count, signed)
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= scale:
            return f"{sign}{abs(count) / scale:.4g} {unit}"
    return f"{sign}{abs(count):.0f} B"


def _sign(number: float, signed: bool) -> str:
    if number < 0:
        return "-"
    return "+" if signed and number else ""


def in_a_sentence(items: Iterable[object]) -> str:
    """Such as "a, b and c"."""
    texts = list(map(str, items))
    return f"{', '.join(texts[:-1])} and {texts[-1]}" if len(texts) > 1 else "".join(texts)


def steps_of_kind(count: float, kind: str) -> str:
    """`3 decode steps`. A kind that no label names has only a letter: `3 steps of kind a`."""
    steps = "step" if count == 1 else "steps"
    return f"{count:g} {steps} of kind {kind}" if len(kind) == 1 else f"{count:g} {kind} {steps}"


def frequency(calls: float) -> str:
    """Calls in a step. What comes in only some steps reads `1 in 15`."""
    if 0 < calls <= 1 / 2:
        return f"1 in {1 / calls:.0f}"
    return f"{calls:.1f}".removesuffix(".0")
