"""A report's own tables for people, where no view lays them out: with `--table`, or from a plug-in."""

from collections.abc import Iterable

import pandas as pd

from msprof_cli.report.blocks import Block, Column, Table, Text
from msprof_cli.schema import declared
from msprof_cli.spelling import gist

# Cut further than this, names no longer tell rows apart.
_NARROWEST = 30


def heading(field: str) -> str:
    """Figures are printed with their own units, so a heading drops that of its field."""
    return field.removesuffix("_ns").removesuffix("_bytes").replace("_", " ")


def _columns(fields: Iterable[str]) -> list[Column]:
    return [Column(key, heading(key), signed=key.startswith("diff_"), keep_end=key.endswith("path")) for key in fields]


def whole_table(name: str, rows: pd.DataFrame) -> Table:
    return Table(name, rows, _columns(rows.columns), narrowest=_NARROWEST)


def fitting_table(recipe: str, name: str, rows: pd.DataFrame) -> list[Block]:
    """The columns that matter most, so that a row is a line."""
    shown = list(declared(recipe, name).shown)
    if rows.empty:
        return [Text(f"The table {name} has no rows.")]
    if not shown:
        return [whole_table(name, rows)]
    shown = [key for key in shown if key not in ("rank", "phase") or rows[key].nunique() > 1]
    kernel_keys = [key for key in shown if key.endswith("kernel") or (name, key) == ("kernels", "name")]
    rows = rows.assign(**{key: rows[key].map(gist, na_action="ignore") for key in kernel_keys})
    columns = _columns(shown)
    if "candidate_path" in shown:
        rows = rows.assign(candidate_path=rows["candidate_path"].fillna(rows["baseline_path"]))
        columns[shown.index("candidate_path")] = Column("candidate_path", "module", keep_end=True)
    more = f"These are {len(shown)} of its {len(rows.columns)} columns. --format csv gives all, with whole names."
    return [Table(name, rows, columns), Text(more, "muted")]
