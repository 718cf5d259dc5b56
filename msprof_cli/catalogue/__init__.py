"""The words for every finding and notice. The code that finds something gives only its name and its figures.

The TOML files beside this one hold the sentences, with the figures in braces. A figure's format can name one of
`STYLES`, as in `{cost_ns:duration}` or `{calls:count call}`.
"""

import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from importlib.resources import files
from string import Formatter
from typing import Any

from msprof_cli.words import counted, duration, in_a_sentence, numbered, percent, size, spans

FINDING_CHAPTERS = ("advice", "differences", "exchanges")
# A longer list would bury the sentence around it.
_MOST_LISTED = 3


def _first_few(texts: list[str]) -> str:
    listed = ", ".join(texts[:_MOST_LISTED])
    return f"{listed}, ..." if len(texts) > _MOST_LISTED else listed


# Each takes the figure, and whatever follows the style's name in the format.
STYLES: dict[str, Callable[[Any, str], str]] = {
    "count": counted,
    "numbered": lambda numbers, noun: numbered(noun, numbers),
    "spans": lambda numbers, _: spans(numbers),
    "duration": lambda ns, option: duration(ns, signed=option == "signed"),
    "timespan": lambda seconds, _: str(timedelta(seconds=round(seconds))),
    "percent": lambda share, _: percent(share),
    "size": lambda count, _: size(count),
    "list": lambda texts, _: ", ".join(map(str, texts)),
    "and": lambda texts, _: in_a_sentence(texts),
    "or": lambda texts, _: " or ".join(map(str, texts)),
    "clauses": lambda texts, _: "; ".join(map(str, texts)),
    "first": lambda texts, _: _first_few(texts),
    "within": lambda texts, _: ", within ".join(texts),
    "durations": lambda times, _: " and ".join(map(duration, times)),
    "capital": lambda text, _: str(text)[:1].upper() + str(text)[1:],
    "agree": lambda items, forms: forms.split("/")[0 if len(items) == 1 else 1],
}


class _FigureFormatter(Formatter):
    def format_field(self, value: Any, format_spec: str) -> str:
        style, _, rest = format_spec.partition(" ")
        return STYLES[style](value, rest) if style in STYLES else format(value, format_spec)


def fill_in(sentence: str, figures: Mapping[str, Any]) -> str:
    return _FigureFormatter().vformat(sentence, (), figures)


@cache
def read_chapter(name: str) -> dict[str, Any]:
    """One of the TOML files."""
    return tomllib.loads(files(__package__).joinpath(f"{name}.toml").read_text("utf-8"))


def look_up(name: str) -> Any:
    """An entry or one of its sentences, by a dotted name such as `lost_overlap.says`."""
    head, *rest = name.split(".")
    entry = next(chapter[head] for chapter in map(read_chapter, FINDING_CHAPTERS) if head in chapter)
    for key in rest:
        entry = entry[key]
    return entry


def cause_name(cause: str) -> str:
    """A cause of idle time, in a few words."""
    return str(read_chapter("advice").get(cause, {}).get("name", cause))


@dataclass(frozen=True)
class Phrase:
    """A sentence of the catalogue, or a part of one, with its figures. It can itself be a figure of another."""

    name: str
    figures: Mapping[str, Any]

    def __str__(self) -> str:
        return fill_in(look_up(self.name), self.figures)


def phrase(name: str, /, **figures: Any) -> Phrase:
    return Phrase(name, figures)
