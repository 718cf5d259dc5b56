"""Reading a rank's step_trace_time.csv."""

import math
import re
from pathlib import Path

from msprof_cli.errors import InputError
from msprof_cli.readers.tables import USE_ORIGINAL, Cells, TableLayout

from .rank_folders import STEP_FILE
from .step_times import FIGURES, StepTime

_HEADINGS = {"step": "Step", **FIGURES}
_LAYOUT = TableLayout(
    {name: (re.sub(r"[^a-z]", "", heading.lower()),) for name, heading in _HEADINGS.items()},
    {name: _HEADINGS[name] for name in ("step", "computing", "communication", "free")},
    STEP_FILE,
)


def read_step_file(path: Path) -> list[StepTime]:
    cells = _LAYOUT.read(path)
    steps = [re.sub(r"[.,]0*$", "", step) for step in cells.rows["step"]]
    figures = zip(*(_figures(cells, name) for name in FIGURES), strict=True)
    rows = zip(steps, figures, strict=True)
    # A line with no figure, such as a note under the table, is no step.
    return [StepTime(step, own) for step, own in rows if any(figure is not None for figure in own)]


def _figures(cells: Cells, column: str) -> list[float | None]:
    texts = cells.rows[column].tolist()
    try:
        values = list(map(float, texts))  # This keeps the last digit, which the general reader may not.
    except ValueError:
        values = cells.numbers(column).tolist()
    for text, value in zip(texts, values, strict=True):
        if not math.isfinite(value) and text.upper() not in ("", "N/A"):
            raise InputError(cells.path, f"{FIGURES[column]} holds {text[:40]!r}, which is no time", USE_ORIGINAL)
    return [value if math.isfinite(value) else None for value in values]
