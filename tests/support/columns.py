"""Prints docs/columns.md, from the declarations in msprof_cli/schema and the opening in columns_head.md."""

from pathlib import Path
from textwrap import fill

from msprof_cli import schema
from msprof_cli.trace.kernels.lookup import category_names

FIRST = ["modules", "calibrate", "inspect", "kernels", "match", "history"]


def recipes():
    names = [path.stem.replace("_", " ") for path in sorted(Path(schema.__file__).parent.glob("*.toml"))]
    return list(dict.fromkeys([*FIRST, *names]))


def type_text(field):
    text = " or ".join(f"`{choice}`" for choice in field.item_type.split("|")) if "|" in field.type else field.item_type
    return ("list of " if field.is_list else "") + text + (", or null" if field.is_optional else "")


def table_lines(recipe, name):
    table, own = schema.declared(recipe, name), schema.declarations(recipe)[name].get("fields", {})
    yield from [f"### `{name}`", ""]
    yield from [table.about, ""] if table.about else []
    yield from ["| Field | Type | Meaning |", "|---|---|---|"] if own else []
    for pattern in own:
        field = table.fields[pattern.replace("*", "baseline")]
        yield f"| `{pattern}` | {type_text(field)} | {field.meaning} |"
    yield from [""] if own else []


def columns():
    categories = fill(", ".join(f"`{name}`".replace(" ", "\0") for name in sorted(category_names())) + ".", 120)
    head = Path(__file__).with_name("columns_head.md").read_text("utf-8")
    lines = [head.replace("{categories}", categories.replace("\0", " "))]
    for recipe in recipes():
        declarations = schema.declarations(recipe)
        lines += [f"## {recipe}", ""]
        lines += [declarations["about"], ""] if "about" in declarations else []
        lines += [line for name in declarations if name != "about" for line in table_lines(recipe, name)]
    return "\n".join(lines)


if __name__ == "__main__":
    print(columns(), end="")
