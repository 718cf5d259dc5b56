"""What page.js draws."""

from typing import Any, Literal, NamedTuple


class Widget(NamedTuple):
    kind: Literal["grid", "chart"]
    data: dict[str, Any]
    note: str = ""
    """What was left out to keep the page small."""
    hint: str = ""
    """How to read it."""
    narrow: bool = False
    """Whether half of the page's width is enough."""
    more: str = "The JSON report has every row."
    """Where to find what was left out."""


def left_out(shown: int, total: int, what: str) -> str:
    return f"This page holds {shown:,} of {total:,} {what}. " if shown < total else ""
