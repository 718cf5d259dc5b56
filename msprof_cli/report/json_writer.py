"""The JSON contract. One row a line keeps a stored report readable in a diff."""

from collections.abc import Iterator
from dataclasses import asdict

import msgspec

from msprof_cli.report.json_text import records, to_json
from msprof_cli.report.model import SCHEMA, Report

_ROWS_AT_ONCE = 10_000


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
