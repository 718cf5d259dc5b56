"""What the simulator's reports share: the chip, and the figures of it that they rest on."""

from typing import Any

import pandas as pd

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
