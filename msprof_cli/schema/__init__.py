"""Every table is declared once, in the TOML files beside this one: a file for each recipe.

Empty frames, stored baselines, SQL types, headings and docs/columns.md all come from these declarations.

    [timeline]
    about = "A row for each step."
    [timeline.fields]
    step = ["count?", "The capture's own number", "step"]   # Type, meaning and, for tables that people read, a heading.
    rank = "modules.ranks"                                  # As that table of that file declares it.
    "*_ns" = ["float", "Device time"]                       # baseline_ns and candidate_ns

A type is count, int, float, bool, text, object, or some texts to choose among (`forward|backward`). `[]` after it
makes it a list, and a last `?` allows null. The last word of a field's name gives its unit. `summary` is declared like
a table. A table that is `like` another has that one's fields after its own, less those in `without`.
A wide table lists in `shown` the fields that a terminal has room for. One that is `internal` only serves a later run.
"""

import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    import pandas as pd

Unit = Literal["ns", "percent", "ratio", "bytes", "plain"]
SUMMARY = "summary"
SIDE_NAMES = ("baseline", "candidate")

_UNITS: dict[str, Unit] = {"ns": "ns", "share": "percent", "error": "percent", "ratio": "ratio", "bytes": "bytes"}
_SCALARS = {"count": int, "int": int, "float": float, "bool": bool}


def unit_of(name: str) -> Unit:
    return _UNITS.get(name.rsplit("_", 1)[-1], "plain")


@dataclass(frozen=True)
class Field:
    name: str
    type: str
    meaning: str
    heading: str | None = None

    @property
    def item_type(self) -> str:
        return self.type.rstrip("[]?")

    @property
    def is_list(self) -> bool:
        return "[]" in self.type

    @property
    def is_optional(self) -> bool:
        return self.type.endswith("?")

    @property
    def scalar(self) -> Any:
        """The Python type of a cell in a database, where a list is JSON text."""
        return str if self.is_list else _SCALARS.get(self.item_type, str)

    @property
    def dtype(self) -> Any:
        if self.scalar is str:
            return object
        nullable = {int: "Int64", bool: "boolean"} if self.is_optional else {}
        return nullable.get(self.scalar, self.scalar)


@dataclass(frozen=True)
class TableSchema:
    about: str
    fields: Mapping[str, Field]
    shown: Sequence[str] = ()
    is_internal: bool = False

    def names(self, *, of_type: str | None = None) -> list[str]:
        return [name for name, field in self.fields.items() if of_type in (None, field.type)]

    def frame(self, rows: Iterable[Mapping[str, Any]] = ()) -> "pd.DataFrame":
        """The table, from a mapping for each row. With no rows, it still has its columns and their types."""
        import pandas as pd

        listed = list(rows)
        fields = self.fields.items()
        return pd.DataFrame({key: pd.Series([row[key] for row in listed], dtype=field.dtype) for key, field in fields})

    def select(self, rows: "pd.DataFrame") -> "pd.DataFrame":
        """The declared columns, in their order."""
        return rows[self.names()]


@cache
def declarations(recipe: str) -> dict[str, Any]:
    file_name = f"{recipe.replace(' ', '_')}.toml"
    known = {file.name: file for file in files(__package__).iterdir()}
    return tomllib.loads(known[file_name].read_text("utf-8")) if file_name in known else {}


def table_names(recipe: str) -> list[str]:
    """None are declared for a plug-in."""
    return [name for name in declarations(recipe) if name not in ("about", SUMMARY)]


@cache
def declared(recipe: str, table: str) -> TableSchema:
    declaration = declarations(recipe).get(table, {})
    fields = {}
    for pattern, value in declaration.get("fields", {}).items():
        for name in dict.fromkeys(pattern.replace("*", side) for side in SIDE_NAMES):
            fields[name] = _borrow(name, value) if isinstance(value, str) else Field(name, *value)
    shown = [pattern.replace("*", side) for pattern in declaration.get("shown", ()) for side in SIDE_NAMES]
    if home := declaration.get("like"):
        model = declared(*home.split("."))
        fields |= {name: field for name, field in model.fields.items() if name not in declaration.get("without", ())}
        shown = shown or [name for name in model.shown if name in fields]
    return TableSchema(declaration.get("about", ""), fields, [*dict.fromkeys(shown)], "internal" in declaration)


def _borrow(name: str, home: str) -> Field:
    """A field of one side may take its meaning from a table that has no sides. There it is a mean, or missing."""
    fields = declared(*home.split(".")).fields
    if name in fields:
        return fields[name]
    one_sided = fields[name.partition("_")[2]]
    return replace(one_sided, name=name, type=one_sided.type if one_sided.is_list else "float?")
