"""Any value of a report as JSON text."""

import json
from os import PathLike
from typing import Any

import msgspec
import numpy as np
import pandas as pd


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
