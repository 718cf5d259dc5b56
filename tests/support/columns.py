"""Prints docs/columns.md, from the declarations in msprof_cli/schema and the opening in columns_head.md."""

from collections import Counter
from itertools import chain
from pathlib import Path
from textwrap import fill
from typing import NamedTuple

from msprof_cli import schema
from msprof_cli.trace.kernels.lookup import category_names

FIRST = ["modules", "calibrate", "inspect", "kernels", "match", "history"]


def recipes():
    names = [path.stem.replace("_", " ") for path in sorted(Path(schema.__file__).parent.glob("*.toml"))]
    return list(dict.fromkeys([*FIRST, *names]))


def type_text(field):
    text = " or ".join(f"`{choice}`" for choice in field.item_type.split("|")) if "|" in field.type else field.item_type
    return ("list of " if field.is_list else "") + text + (", or null" if field.is_optional else "")


class Entry(NamedTuple):
    name: str
    type: str
    meaning: str


def tables_of(recipe):
    """For each table, the fields that it declares itself."""
    tables = {}
    for name, declaration in schema.declarations(recipe).items():
        if name != "about":
            declared = schema.declared(recipe, name).fields
            fields = {pattern: declared[pattern.replace("*", "baseline")] for pattern in declaration.get("fields", {})}
            tables[name] = [Entry(pattern, type_text(field), field.meaning) for pattern, field in fields.items()]
    return tables


def repeated(groups):
    """The entries that are in several groups, by name. Of a name's meanings, only the commonest is taken."""
    uses = Counter(entry for group in groups for entry in dict.fromkeys(group))
    commonest = {entry.name: entry for entry, count in reversed(uses.most_common()) if count > 1}
    return dict(sorted(commonest.items()))


def entry_lines(entries):
    rows = [f"| `{entry.name}` | {entry.type} | {entry.meaning} |" for entry in entries]
    return ["| Field | Type | Meaning |", "|---|---|---|", *rows, ""] if rows else []


def recipe_lines(recipe, shared):
    tables, about = tables_of(recipe), schema.declarations(recipe).get("about")
    common = {name: entry for name, entry in repeated(tables.values()).items() if shared.get(name) != entry}
    yield from [f"## {recipe}", ""]
    yield from [about, ""] if about else []
    yield from ["Its common fields are:", "", *entry_lines(common.values())] if common else []
    explained = (shared | common).values()
    for name, entries in tables.items():
        about = schema.declared(recipe, name).about
        names = ", ".join(f"`{entry.name}`" for entry in entries if entry in explained)
        yield from [f"### `{name}`", ""]
        yield from [about, ""] if about else []
        yield from [fill(f"Common and shared fields: {names}.", 120), ""] if names else []
        yield from entry_lines([entry for entry in entries if entry not in explained])


def columns():
    categories = fill(", ".join(f"`{name}`".replace(" ", "\0") for name in sorted(category_names())) + ".", 120)
    head = Path(__file__).with_name("columns_head.md").read_text("utf-8")
    shared = repeated(chain.from_iterable(tables_of(recipe).values()) for recipe in recipes())
    lines = [head.replace("{categories}", categories.replace("\0", " "))]
    lines += ["## Shared fields", "", *entry_lines(shared.values())]
    for recipe in recipes():
        lines += recipe_lines(recipe, shared)
    return "\n".join(lines)


if __name__ == "__main__":
    print(columns(), end="")
