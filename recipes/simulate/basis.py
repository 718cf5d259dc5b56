"""What every report of the simulator says about the figures that it rests on."""

import pandas as pd

from msprof_cli.report.blocks import Block, Column, Text
from msprof_cli.report.model import Report
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.profile import Destination


def figures_table(*chips: Chip) -> pd.DataFrame:
    used = ((chip.name, name, chip.figures[name]) for chip in chips for name in sorted(chip.used))
    rows = [(chip, name, *figure, figure.is_assumed) for chip, name, figure in used]
    return pd.DataFrame(rows, columns=["chip", "figure", "value", "source", "assumed"])


def simulated_summary(chip: Chip, destination: Destination) -> dict[str, object]:
    return {"simulated": True, "chip": chip.name, "written": [str(folder) for folder in destination.folders]}


def columns(**labels: str) -> list[Column]:
    return [Column(key, label) for key, label in labels.items()]


def closing_notes(report: Report) -> list[Block]:
    figures, notes = report.tables["figures"], []
    for chip, assumed in figures[figures["assumed"].astype(bool)].groupby("chip", sort=False):
        names = dict.fromkeys(name if name.startswith("hardware") else name.split(".")[0] for name in assumed["figure"])
        notes.append(Text(f"Some figures for {chip} are assumed: {', '.join(names)}. See --table figures.", "muted"))
    if written := report.summary.get("written"):
        notes.append(Text(f"Wrote a simulated profile to {' and '.join(written)}."))
    return [*notes]
