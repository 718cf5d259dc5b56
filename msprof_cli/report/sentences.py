"""Notices in words."""

from collections.abc import Callable, Iterable
from string import Formatter
from typing import Any

from msprof_cli.notices import Notice, notice_kinds
from msprof_cli.report.formatting import duration, percent, size
from msprof_cli.words import counted, numbered, spans

_MOST_LISTED = 3
# By the first word of a figure's format. The rest of it is the noun, as in {count:count call}.
_STYLES: dict[str, Callable[[Any, str], str]] = {
    "count": counted,
    "numbered": lambda numbers, noun: numbered(noun, numbers),
    "spans": lambda numbers, _: spans(numbers),
    "duration": lambda ns, _: duration(ns),
    "percent": lambda share, _: percent(share),
    "size": lambda count, _: size(count),
    "list": lambda texts, _: ", ".join(texts),
    "and": lambda texts, _: " and ".join(texts),
    "first": lambda texts, _: ", ".join(texts[:_MOST_LISTED] + ["..."] * (len(texts) > _MOST_LISTED)),
}


class _FigureFormatter(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        style, _, noun = format_spec.partition(" ")
        return _STYLES[style](value, noun) if style in _STYLES else format(value, format_spec)


def problem_text(notice: Notice) -> str:
    try:
        return _FigureFormatter().format(notice_kinds()[notice.code].text, **notice.figures)
    except (KeyError, TypeError, ValueError, OverflowError):  # A stored baseline can hold any code and figures.
        return f"{notice.code}: {notice.figures}"


def sentences(notices: Iterable[Notice]) -> list[str]:
    """What both sides of a comparison have is said once."""
    sides: dict[str, set[str | None]] = {}
    for notice in notices:
        remedy = f" {notice.remedy}" if notice.remedy else ""
        ranks = f" (rank {spans(notice.ranks)})" if notice.ranks else ""
        sides.setdefault(problem_text(notice) + remedy + ranks, set()).add(notice.side)
    return [_whose(own) + text for text, own in sides.items()]


def _whose(sides: set[str | None]) -> str:
    named = [side for side in sides if side]
    if len(named) > 1:
        return "Both sides: "
    return f"{named[0].title()}: " if named else ""
