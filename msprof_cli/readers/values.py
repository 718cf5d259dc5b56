"""Checked values from loosely typed files: counts, ranks, times and shapes."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from msprof_cli.arrays import Floats, Ints, Mask
from msprof_cli.errors import InputError
from msprof_cli.readers.files import COPY_AGAIN, read_text, reading
from msprof_cli.trace.calls import MOST_RANKS, NONE
from msprof_cli.trace.model import NEVER, NO_TIME

INT32_MAX = 2**31 - 1
_MOST_SHAPES = 16  # A pickle can share one huge list between all its entries, so only this much of a list is read.
_LATEST_NS = 4e18  # The difference of two times within this bound fits in 64 bits.
_PLAIN_TIME = r"^-?(\d{1,15}|[0-3]\d{15})(\.\d*)?$"
_SCIENTIFIC_TIME = r"^-?\d(\.\d+)?[eE](-\d+|\+?0*(\d|1[0-5]))$"
_OPERAND_SHAPES = re.compile(r"[\d,;|-]*\d[\d,;|-]*")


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
    return value if type(value) is int and 0 <= value < NEVER else missing


def as_rank(value: object) -> int:
    rank = as_count(value)
    return rank if rank < MOST_RANKS else NONE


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


def operand_shapes(recorded: object) -> str | None:
    """`4,8;8,2;` for `[[4, 8], [8, 2], []]`. The tensors of a list are parted by `|`. None if no operand has sides."""
    return _spell_operands(str(recorded))


@lru_cache(maxsize=1 << 14)
def _spell_operands(recorded: str) -> str | None:
    text = re.sub(r'[\s"]', "", recorded)
    if text.startswith("["):
        depth, spelled = 0, ""
        for character in text:
            depth += {"[": 1, "]": -1}.get(character, 0)
            if character == "," and depth == 1:
                spelled += ";"
            elif character == "," and spelled.endswith("]"):
                spelled += "|"
            else:
                spelled += character
        text = re.sub(r"[][]", "", spelled)
    return text if _OPERAND_SHAPES.fullmatch(text) else None


def as_floats(values: Sequence[Any]) -> Floats:
    """NaN for whatever is neither a number nor the text of one."""
    numbers = np.full(len(values), np.nan)
    try:
        numbers[:] = np.fromiter(values, float, len(values))
    except (TypeError, ValueError):
        for row, value in enumerate(values):
            with suppress(TypeError, ValueError):
                numbers[row] = float(value)
    return numbers


def where_like(texts: pa.Array, pattern: str) -> Mask:
    return np.asarray(pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False))


def parse_microseconds(texts: pa.Array) -> Ints:
    """Exact nanoseconds from decimal texts, or `NO_TIME` where a text is not a time."""
    times = np.full(len(texts), NO_TIME)
    is_plain = where_like(texts, _PLAIN_TIME)
    if is_plain.any():
        plain = texts.filter(is_plain)
        parts = pc.split_pattern(pc.binary_join_element_wise(plain, "", "."), ".")  # Each text now has a point.
        whole = pc.list_element(parts, 0).cast(pa.int64()).to_numpy()
        # A fourth decimal is read in order to round the third.
        decimals = pc.ascii_rpad(pc.utf8_slice_codeunits(pc.list_element(parts, 1), 0, 4), 4, "0")
        fraction = (decimals.cast(pa.int64()).to_numpy() + 5) // 10
        is_negative = pc.starts_with(plain, "-").to_numpy(zero_copy_only=False)
        times[is_plain] = whole * 1000 + np.where(is_negative, -fraction, fraction)
    if not is_plain.all():
        is_scientific = where_like(texts, _SCIENTIFIC_TIME)
        nanoseconds = texts.filter(is_scientific).cast(pa.float64()).to_numpy() * 1000
        times[is_scientific] = np.where(np.abs(nanoseconds) < _LATEST_NS, np.rint(nanoseconds), NO_TIME)
    return times
