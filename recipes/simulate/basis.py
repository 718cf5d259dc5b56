"""What the simulator's reports share: the chip, the figures that they rest on, and their declared headings."""

from typing import Any

import pandas as pd

from msprof_cli.report.blocks import Block, Column, Table, Text
from msprof_cli.report.model import Report
from msprof_cli.schema import declared
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.profile import Destination


def table_of(recipe: str, table: str, rows: list[tuple[Any, ...]]) -> pd.DataFrame:
    """Each row has the declared fields, in their order."""
    return pd.DataFrame(rows, columns=declared(recipe, table).names())


def figures_table(*chips: Chip) -> pd.DataFrame:
    used = ((chip.name, name, chip.figures[name]) for chip in chips for name in sorted(chip.used))
    rows = [(chip, name, *figure, figure.is_assumed) for chip, name, figure in used]
    return table_of("simulate model", "figures", rows)


def simulated_summary(chip: Chip, destination: Destination) -> dict[str, object]:
    return {"simulated": True, "chip": chip.name, "written": [str(folder) for folder in destination.folders]}


def headed(report: Report, table: str, *keys: str) -> list[Column]:
    """These columns under their declared headings. With no `keys`, all that have a heading."""
    fields = declared(report.recipe, table).fields
    headings = ((key, fields[key].heading) for key in keys or fields)
    return [Column(key, text, signed=key == "diff_ns", keep_end=key == "path") for key, text in headings if text]


def shown(title: str, report: Report, table: str, *keys: str, whole: bool = False) -> Table:
    return Table(title, report.tables[table], headed(report, table, *keys), whole=whole)


def closing_notes(report: Report) -> list[Block]:
    figures = report.tables["figures"]
    notes: list[Block] = []
    for chip, assumed in figures[figures["assumed"].astype(bool)].groupby("chip", sort=False):
        # A hardware figure is named in full, and any other by its section.
        names = dict.fromkeys(name if name.startswith("hardware") else name.split(".")[0] for name in assumed["figure"])
        notes.append(Text(f"Some figures for {chip} are assumed: {', '.join(names)}. See --table figures.", "muted"))
    if written := report.summary.get("written"):
        notes.append(Text(f"Wrote a simulated profile to {' and '.join(written)}."))
    return notes
