"""Numbers and names as people read them."""

from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.schema import unit_of
from msprof_cli.words import duration, percent, printable, size

MISSING = "-"


def is_missing(value: object) -> bool:
    return value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and not np.isfinite(value))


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
