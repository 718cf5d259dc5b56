"""Checking a JSON report against the declarations of its tables."""

from msprof_cli import schema

TYPES = {"count": (int,), "int": (int,), "float": (int, float), "bool": (bool,), "text": (str,), "object": (dict,)}


def fits(value, field):
    if value is None:
        return field.is_optional
    if field.is_list != isinstance(value, list):
        return False
    items = value if field.is_list else [value]
    if field.item_type not in TYPES:
        return all(item in field.item_type.split("|") for item in items)
    return all(type(item) in TYPES[field.item_type] and (field.item_type != "count" or item >= 0) for item in items)


def check_declared(report):
    """Every field of one of our own recipes is declared, and every value is of its declared type."""
    recipe = report["recipe"]
    for name, rows in {"summary": [report["summary"]], **report["tables"]}.items():
        fields = schema.declared(recipe, name).fields
        assert fields, f"{recipe}: the table {name} is not declared"
        for row in rows:
            assert not row.keys() - fields.keys(), f"{recipe}.{name}: not declared: {row.keys() - fields.keys()}"
            wrong = {key: value for key, value in row.items() if not fits(value, fields[key])}
            assert not wrong, f"{recipe}.{name}: not of the declared type: {wrong}"
