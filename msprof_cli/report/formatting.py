"""A report's values as text: as people read them, and as JSON."""

import json
from os import PathLike
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from msprof_cli.schema import unit_of
from msprof_cli.words import duration, frequency, percent, printable, size

_LEAST_WITHOUT_DECIMALS = 1000  # Four digits are shown, and never an exponent for a large number.


def is_missing(value: object) -> bool:
    return value is None or value is pd.NA or value is pd.NaT or (isinstance(value, float) and not np.isfinite(value))


def format_value(key: str, value: Any, *, signed: bool = False) -> str:
    if isinstance(value, list | tuple | np.ndarray):
        return ", ".join(format_value(key, item) for item in value)
    if is_missing(value):
        return "-"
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
    if key.endswith("calls"):
        return frequency(number)
    if number.is_integer():
        return str(int(value))
    return f"{number:.4g}" if abs(number) < _LEAST_WITHOUT_DECIMALS else f"{number:.0f}"


def _plain(value: object) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if value is pd.NA or value is pd.NaT:
        return None
    if isinstance(value, pd.Timestamp):
        return value.isoformat()
    if isinstance(value, PathLike):
        return str(value)
    raise NotImplementedError(type(value))


_ENCODER = msgspec.json.Encoder(enc_hook=_plain)


def to_json(value: object) -> str:
    """Compact JSON, with null for every missing or infinite number."""
    try:
        return _ENCODER.encode(value).decode()
    except UnicodeEncodeError:  # A file's name need not be valid UTF-8.
        text = json.dumps(value, default=_plain, ensure_ascii=False).encode(errors="replace")
        return _ENCODER.encode(json.loads(text)).decode()


def records(rows: pd.DataFrame) -> list[dict[str, Any]]:
    keys = [str(key) for key in rows.columns]
    return [dict(zip(keys, row, strict=True)) for row in zip(*(rows[key].tolist() for key in rows), strict=True)]
