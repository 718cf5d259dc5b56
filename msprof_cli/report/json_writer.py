"""The JSON contract. One row a line keeps a stored report readable in a diff."""

import json
from collections.abc import Iterator
from dataclasses import asdict
from os import PathLike
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from msprof_cli.report.model import SCHEMA, Report

_ROWS_AT_ONCE = 10_000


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


def render_json(report: Report) -> Iterator[str]:
    yield f'{{"schema":{SCHEMA},"recipe":{to_json(report.recipe)},\n"summary":{to_json(report.summary)},\n'
    yield f'"warnings":{to_json(report.warnings)},\n'
    yield f'"notices":{to_json([msgspec.structs.asdict(notice) for notice in report.notices])},\n'
    if report.checks:
        yield f'"checks":{to_json([asdict(check) for check in report.checks])},\n'
    yield '"tables":{'
    for position, (name, rows) in enumerate(report.tables.items()):
        yield f"{',' if position else ''}\n{to_json(name)}:["
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            batch = records(rows.iloc[first : first + _ROWS_AT_ONCE])
            yield (",\n" if first else "\n") + ",\n".join(map(to_json, batch))
        yield "]"
    yield "}}\n"
