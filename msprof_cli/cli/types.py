"""Types of option value."""

import re
from collections.abc import Sequence
from typing import Any, NoReturn

import click

_MOST_NUMBERS = 1_000_000


class Numbers(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """`0,2-5` as a set; `all` as None."""

    name = "list"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> frozenset[int] | None:
        if value.strip().lower() == "all":
            return None
        numbers: set[int] = set()
        for part in re.split(r"[,;\s]+", re.sub(r"\s*-\s*", "-", value).strip(", ")):
            found = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part)
            span = range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0)
            if not 0 < len(span) <= _MOST_NUMBERS:
                self.fail(f"{value!r} is not a list such as 0,2-5 of at most a million numbers.", param, ctx)
            numbers.update(span)
        return frozenset(numbers)


class Ratio(click.FloatRange):
    """People try percentages here, so an error shows how the number is written."""

    name = "number"

    def __init__(self, example: str, most: float | None = None, *, min_open: bool = False) -> None:
        super().__init__(0, most, min_open=min_open)
        self.example = example

    def fail(self, message: str, param: click.Parameter | None = None, ctx: click.Context | None = None) -> NoReturn:
        super().fail(f"{message} Write {self.example}.", param, ctx)


class Pattern(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "regex"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return str(re.compile(value).pattern)
        except re.error as error:
            self.fail(f"{value!r} is not a regular expression: {error}.", param, ctx)


class Assignment(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "key=value"

    def __init__(self, keys: Sequence[str] = (), value: Any = click.STRING) -> None:
        self.keys, self.value = keys, value

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> tuple[str, Any]:
        key, equals, text = (part.strip() for part in value.partition("="))
        if not key or not equals:
            self.fail(f"{value!r} is not of the form KEY=VALUE.", param, ctx)
        if self.keys and key not in self.keys:
            self.fail(f"{key!r} is not one of {', '.join(self.keys)}.", param, ctx)
        return key, self.value.convert(text, param, ctx)


NUMBERS = Numbers()
