"""Numbers and names as people read them."""

from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.schema import unit_of
from msprof_cli.words import printable

MISSING = "-"


def is_missing(value: object) -> bool:
    return value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and not np.isfinite(value))


def shortened(text: str, longest: int, *, keep_end: bool = False) -> str:
    if len(text) <= longest:
        return text
    return "…" + text[1 - longest :] if keep_end else text[: longest - 1] + "…"


def duration(ns: float, *, signed: bool = False) -> str:
    sign = "-" if ns < 0 else "+" if signed and ns else ""
    for unit, size in (("s", 1e9), ("ms", 1e6), ("us", 1e3)):
        if abs(ns) >= size * 0.9995:
            scaled = abs(ns) / size
            return f"{sign}{scaled:.{2 if scaled < 9.995 else 1 if scaled < 99.95 else 0}f} {unit}"
    return f"{sign}{abs(ns):.0f} ns" if round(ns) else "0"


def percent(share: float, *, signed: bool = False) -> str:
    return f"{share + 0.0:{'+' if signed else ''}.1%}"


def size(count: float, *, signed: bool = False) -> str:
    sign = "-" if count < 0 else "+" if signed and count else ""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(count) >= scale:
            return f"{sign}{abs(count) / scale:.4g} {unit}"
    return f"{sign}{abs(count):.0f} B"


def format_value(key: str, value: Any, *, signed: bool = False) -> str:
    if isinstance(value, list | tuple | np.ndarray):
        return ", ".join(format_value(key, item) for item in value)
    if is_missing(value):
        return MISSING
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if not isinstance(value, int | float | np.number):
        return printable(str(value))
    number = float(value)
    match unit_of(key):
        case "ns":
            return duration(number, signed=signed)
        case "percent":
            return percent(number, signed=signed)
        case "ratio":
            return f"{number:.2f}x"
        case "bytes":
            return size(number, signed=signed)
    return str(int(value)) if number.is_integer() else f"{number:.4g}" if abs(number) < 1000 else f"{number:.0f}"
