"""Checked values from loosely typed dumps."""

import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from msprof_cli.errors import InputError
from msprof_cli.readers.files import COPY_AGAIN, read_text, reading
from msprof_cli.trace.calls import NONE, rank_or_none

_MOST_SHAPES = 16


def read_json(path: Path) -> Any:
    return parse_json(path, read_text(path))


def parse_json(path: Path, text: str) -> Any:
    try:
        with reading(path):
            try:
                return msgspec.json.decode(text)
            except msgspec.DecodeError:
                # Only the slower parser takes the bare NaN and Infinity that dumps hold. Half a surrogate pair
                # would pass it too, and no writer could encode that.
                return json.loads(re.sub(r"\\u[dD][89a-fA-F]", r"\\u00", text))
    except ValueError as error:
        reason = str(error)
    # Raised out here, since the parser's error holds the whole text and ours is kept for every unreadable rank.
    raise InputError(path, f"it is not valid JSON: {reason}", COPY_AGAIN)


def as_dict(value: object) -> dict[Any, Any]:
    return value if type(value) is dict else {}


def as_list(value: object) -> list[Any]:
    return value if type(value) is list else []


def as_text(value: object) -> str | None:
    """A pickle can hold half a surrogate pair, which no writer could encode."""
    if type(value) is not str:
        return None
    return value if value.isascii() else value.encode(errors="replace").decode()


def as_count(value: object, missing: int = NONE) -> int:
    """A whole number that fits a column. Some dumps write theirs as text, and some tools add a point."""
    if (type(value) is str and re.fullmatch(r"[0-9]{1,18}", value)) or (type(value) is float and value.is_integer()):
        value = int(value)
    return value if type(value) is int and 0 <= value < 2**62 else missing


def as_rank(value: object) -> int:
    return rank_or_none(as_count(value))


def as_ranks(value: object) -> tuple[int, ...]:
    """A list of ranks, or the text of one. Empty if it is neither, or has been cut short with `...`."""
    if type(value) is str:
        return _ranks_in(value)
    ranks = tuple(map(as_rank, as_list(value)))
    return () if NONE in ranks or len(set(ranks)) < len(ranks) else ranks


@lru_cache(maxsize=1024)
def _ranks_in(text: str) -> tuple[int, ...]:
    return as_ranks([part.strip() for part in text.strip("[] ").split(",")])


def shape_text(shape: object) -> str | None:
    if type(shape) is not list and type(shape) is not tuple:
        return None
    try:
        return _sizes_text(*shape[:_MOST_SHAPES])
    except TypeError:  # A size that is itself a list.
        return None


@lru_cache(maxsize=4096)
def _sizes_text(*sizes: object) -> str | None:
    counts = list(map(as_count, sizes))
    return None if NONE in counts else str(counts)


def shapes_text(shapes: object) -> str | None:
    texts = list(map(shape_text, as_list(shapes)[:_MOST_SHAPES]))
    return None if None in texts else " ".join(filter(None, texts)) or None
