"""What every recipe returns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from msprof_cli.errors import GATE_FAILED, UNUSABLE_INPUT
from msprof_cli.findings import Check, Finding
from msprof_cli.notices import Notice, sentences
from msprof_cli.report.blocks import Block, Facts
from msprof_cli.report.formatting import format_value
from msprof_cli.report.plain_tables import heading, whole_table

__all__ = ["SCHEMA", "Check", "Report"]

SCHEMA = 1


@dataclass
class Report:
    """The result of a recipe.

    A field's name gives its unit (see `schema.unit_of`). Missing values are null, and a cell may hold a list.
    The first table is the one that single-table formats write by default.
    """

    recipe: str
    summary: dict[str, Any] = field(default_factory=dict)
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    inputs: list[Path] = field(default_factory=list)
    """The files that were read. No output may replace one."""
    view: Callable[["Report"], Sequence[Block]] | None = None
    """Lays the report out for people: the terminal, Markdown and HTML."""
    documents: dict[str, Callable[["Report"], str]] = field(default_factory=dict)
    """Text formats that only this recipe has, by file ending."""
    notices: list[Notice] = field(default_factory=list)
    """The warnings as data. Their sentences are put at the head of `warnings`."""
    findings: list[Finding] = field(default_factory=list)
    """The rows of the `findings` table as data, in the same order."""

    def __post_init__(self) -> None:
        self.warnings = list(dict.fromkeys([*sentences(self.notices), *self.warnings]))

    def _repr_html_(self) -> str:
        from msprof_cli.report.html.page import notebook_html, render_html

        page = render_html(self.recipe, self.blocks(), self.warnings)
        return notebook_html("".join(page))

    @property
    def exit_status(self) -> int:
        statuses = {check.status for check in self.checks if check.gates}
        if "error" in statuses:
            return UNUSABLE_INPUT
        return GATE_FAILED if "fail" in statuses else 0

    def blocks(self) -> Sequence[Block]:
        if self.view:
            return self.view(self)
        facts = Facts([(heading(key), format_value(key, value)) for key, value in self.summary.items()])
        return [facts, *(whole_table(name, rows) for name, rows in self.tables.items())]
