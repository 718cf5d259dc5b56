"""What each option may be. The command line and the Python API check their arguments with the same types."""

import re
from collections.abc import Iterable, Sequence
from math import isfinite
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import click

from msprof_cli.errors import UsageError

ALL = "all"
DEFAULT_TOLERANCE = 0.01
_MOST_NUMBERS = 1_000_000  # A slip such as 1-99999999999 must not fill the memory.


class Numbers(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """`0,2-5` as a set. `all` is None, unless that already means "as another option says"."""

    name = "list"

    def __init__(self, *, keep_all: bool = False) -> None:
        self.keep_all = keep_all

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str):
            value = ",".join(map(str, value)) if isinstance(value, Iterable) else str(value)
        if value.strip().lower() == ALL:
            return ALL if self.keep_all else None
        numbers: set[int] = set()
        for part in re.split(r"[,;\s]+", re.sub(r"\s*-\s*", "-", value).strip(", ")):
            ends = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part)
            span = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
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

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number = float(super().convert(value, param, ctx))
        if not isfinite(number):
            self.fail(f"{value!r} is not a finite number.", param, ctx)
        return number

    def fail(self, message: str, param: click.Parameter | None = None, ctx: click.Context | None = None) -> NoReturn:
        super().fail(f"{message} Write {self.example}.", param, ctx)


class Pattern(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "regex"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return str(re.compile(value).pattern)
        except (re.error, TypeError) as error:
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


class WhatIf(NamedTuple):
    selector: str
    pattern: str
    factor: float

    def __str__(self) -> str:
        return f"{self.selector}{':' if self.pattern else ''}{self.pattern}={self.factor:.15g}"


class Supposition(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    name = "selector=factor"
    _WHOLE, _NAMED = ("host", "device", "transfer"), ("rank", "module", "category", "kernel")
    _MOST_FACTOR = 1000  # Beyond this a step's nanoseconds would lose their precision.

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> WhatIf:
        chosen, equals, factor = str(value).rpartition("=")
        selector, _, pattern = (part.strip() for part in chosen.partition(":"))
        selector = selector.lower()
        is_known = selector in (self._NAMED if pattern else self._WHOLE)
        if not equals or not is_known or (selector == "rank" and not pattern.isdecimal()):
            selectors = "host, device, transfer, rank:N, module:PATTERN, category:NAME or kernel:PATTERN"
            self.fail(f"{value!r} is not of the form SELECTOR=FACTOR. A selector is {selectors}.", param, ctx)
        number = Ratio("0.5 for twice as fast", self._MOST_FACTOR).convert(factor.strip(), param, ctx)
        return WhatIf(selector, pattern, number)


NUMBERS = Numbers()
# Whether a path exists is for the readers to say: a missing input is exit 3, not wrong usage.
PATH = click.Path(path_type=Path, readable=False)
TYPES: dict[str, Any] = {
    **dict.fromkeys(("ranks", "steps"), NUMBERS),
    **dict.fromkeys(("baseline_ranks", "baseline_steps"), Numbers(keep_all=True)),
    **dict.fromkeys(("depth", "jobs"), click.IntRange(min=1)),
    **dict.fromkeys(("module_pattern", "step_pattern"), Pattern()),
    **dict.fromkeys(
        ("instances", "skip_bad_ranks", "fail_on_findings", "per_rank", "allow_different_work"), click.BOOL
    ),
    **dict.fromkeys(("scheduler_file", "cache", "repro"), PATH),
    "domains": click.types.FuncParamType(lambda names: (names,) if isinstance(names, str) else tuple(map(str, names))),
    **dict.fromkeys(("kind", "baseline_kind"), click.types.FuncParamType(lambda kind: kind.strip().lower())),
    "structure": click.Choice(["auto", "marks", "inferred"], case_sensitive=False),
    "scheduler": click.STRING,
    "top": click.IntRange(min=0),
    "fuzzy_threshold": Ratio("0.8 for 80%", 1),
    "max_ratio": Ratio("1.05 to allow 5% more time", min_open=True),
    **dict.fromkeys(("min_matched", "min_covered"), Ratio("0.9 for 90%", 1)),
    "metric": click.Choice(["both", "device", "wall"], case_sensitive=False),
    "tolerance": Ratio("0.01 for 1%", 1),
    "what_if": Supposition(),
    "recipe": click.Choice(["calibrate", "modules"]),
}


def checked(name: str, value: Any) -> Any:
    """A Python argument, converted as its option would be. None stands for an option that is not given."""
    # click would cut 1.5 down to 1, but not its text.
    typed = str(value) if isinstance(value, Real) else value
    try:
        return None if value is None else TYPES[name].convert(typed, None, None)
    except click.BadParameter as error:
        raise UsageError(f"Invalid value for {name}: {error.message}") from None
    except (TypeError, AttributeError):
        raise UsageError(f"Invalid value for {name}: {value!r}.") from None
