"""Types of the simulator's option values."""

import math
import re
from collections.abc import Callable
from typing import Any

import click

from msprof_cli.simulator.kernel import MOST_ELEMENTS

_NUMBER = r"(\d{1,15}(?:\.\d{1,9})?)"
_DELAY = rf"\s*(?:=\s*{_NUMBER}\s*(us|ms|s))?"
_STALLS = ("data_loader", "garbage_collection", "compilation", "allocation")
_DEFAULT_FACTOR, _DEFAULT_DELAY_MS = 5, 20  # A fault of this size stands well out of the noise.
_LEAST_FACTOR = 1.001  # A factor of 1 would plant nothing.
# These limits are far beyond any real job. They turn a slip into an error, and not into a run that never ends.
_LARGEST_BYTES, _LARGEST_FACTOR, _LONGEST_DELAY_NS = 1 << 40, 1000, 600 * 10**9
_MOST_SIZES, _MOST_SIDES = 200, 32


class Parsed(click.ParamType):  # type: ignore[type-arg, unused-ignore]
    """A value that `parse` makes from text, or refuses with a ValueError."""

    def __init__(self, name: str, parse: Callable[[str], Any], example: str) -> None:
        self.name, self._parse, self._example = name, parse, example

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value.strip())
        except ValueError:
            self.fail(f"{value!r} is not {self._example}.", param, ctx)


def _groups(pattern: str, text: str) -> tuple[Any, ...]:
    match = re.fullmatch(pattern, text.strip(), re.IGNORECASE)
    if not match:
        raise ValueError(text)
    return match.groups()


def _within(number: float, least: float, most: float) -> Any:
    if not least <= number <= most:
        raise ValueError(number)
    return number


def _size(text: str) -> int:
    """As in nccl-tests, K, M and G are powers of 1024."""
    number, unit = _groups(rf"{_NUMBER}\s*(?:([kmg])i?)?b?", text)
    scale = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}[(unit or "").lower()]
    return int(_within(round(float(number) * scale), 1, _LARGEST_BYTES))


def _sizes(text: str) -> tuple[int, ...]:
    sizes: set[int] = set()
    for part in text.split(","):
        first, _, last = part.partition(":")
        least, most = _size(first), _size(last or first)
        _within(least, 1, most)
        sizes.update(least << doublings for doublings in range((most // least).bit_length()))
    _within(len(sizes), 1, _MOST_SIZES)
    return tuple(sorted(sizes))


def _shape(text: str) -> tuple[int, ...]:
    sides = [side for side in re.split(r"[,x*\s]+", text.lower().strip("()[]")) if side]
    _within(len(sides), 0, _MOST_SIDES)
    shape = tuple(int(_groups(r"(\d+)", side)[0]) for side in sides)
    _within(math.prod(side or 1 for side in shape), 1, MOST_ELEMENTS)
    return shape


def _factor(text: str | None) -> float:
    return _DEFAULT_FACTOR if text is None else float(_within(float(text), _LEAST_FACTOR, _LARGEST_FACTOR))


def _slow_module(text: str) -> tuple[str, float]:
    name, factor = _groups(rf"([^=]+?)\s*(?:=\s*{_NUMBER}x?)?", text)
    return name, _factor(factor)


def _slow_link(text: str) -> tuple[tuple[int, int], float]:
    first, second, factor = _groups(rf"(\d+)\s*[-,:]\s*(\d+)\s*(?:=\s*{_NUMBER}x?)?", text)
    return (int(first), int(second)), _factor(factor)


def _delay_ns(number: str | None, unit: str | None) -> int:
    delay_ns = float(number or _DEFAULT_DELAY_MS) * {"us": 1e3, "ms": 1e6, "s": 1e9}[(unit or "ms").lower()]
    return round(float(_within(delay_ns, 1, _LONGEST_DELAY_NS)))


def _late_rank(text: str) -> tuple[int, int]:
    rank, number, unit = _groups(rf"(\d+){_DELAY}", text)
    return int(rank), _delay_ns(number, unit)


def _stall(text: str) -> tuple[str, int]:
    cause, number, unit = _groups(rf"({'|'.join(_STALLS)}){_DELAY}", text)
    return cause.lower(), _delay_ns(number, unit)


def _sides(text: str) -> tuple[str, str]:
    first, second = _groups(r"(\w[\w-]{0,60})\s*,\s*(\w[\w-]{0,60})", text)
    if first.lower() == second.lower():
        raise ValueError(text)
    return first, second


_FACTORS = f"with a factor above 1 and up to {_LARGEST_FACTOR}"
SIZE = Parsed("size", _size, "a size from 1 byte to 1024G, such as 512K")
SIZES = Parsed("sizes", _sizes, "a list of sizes from 1 byte to 1024G, such as 4K,1M or 4K:64M (doubling)")
SHAPE = Parsed("shape", _shape, "a shape such as 4096,1024, of at most 2^44 elements")
SLOW_MODULE = Parsed("name[=factor]", _slow_module, f"a module such as RMSNorm or RMSNorm=5, {_FACTORS}")
SLOW_LINK = Parsed("a-b[=factor]", _slow_link, f"two ranks such as 0-1 or 0-1=5, {_FACTORS}")
LATE_RANK = Parsed("rank[=delay]", _late_rank, "a rank such as 1 or 1=20ms, with a delay in us, ms or s of up to 600 s")
STALL = Parsed("cause[=delay]", _stall, f"one of {', '.join(_STALLS)}, with a delay such as =20ms of up to 600 s")
SIDES = Parsed("a,b", _sides, "two different folder names, such as gpu,npu")
SKEW = Parsed("factor", lambda text: _within(float(text.lower().removesuffix("x")), 1, 4096), "a factor from 1 to 4096")
NOISE = Parsed("share", lambda text: _within(float(text), 0, 0.5), "a number from 0 to 0.5")
