"""Limits on input, set well above what real captures need, so that a wrong or damaged file is refused at once."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from typing import NamedTuple

from msprof_cli.errors import InputError


class Limit(NamedTuple):
    default: int
    counts: str


LIMITS = {
    "text-bytes": Limit(16 << 30, "bytes of text in one trace, table or dump"),
    "pickle-bytes": Limit(2 << 30, "bytes in one pickle, which takes about five times that to load"),
    "settings-bytes": Limit(16 << 20, "bytes in a settings file"),
    "archive-bytes": Limit(256 << 30, "bytes in one archive, once unpacked"),
    "gzip-ratio": Limit(200, "bytes of text for each compressed byte"),
    "rows": Limit(500_000_000, "rows in one table"),
    "depth": Limit(500, "levels of nested modules"),
    "modules": Limit(200_000, "distinct module paths"),
    "files": Limit(2_000_000, "files under one folder"),
    "cache-bytes": Limit(20 << 30, "bytes kept in the --cache folder"),
}

_overrides: dict[str, int] = {}


def limit(name: str) -> int:
    return _overrides.get(name, LIMITS[name].default)


def enforce(name: str, value: int, source: str | PathLike[str]) -> None:
    if value > limit(name):
        raise InputError(
            source,
            f"it has more than the limit of {limit(name):,} {LIMITS[name].counts}",
            f"If it is sound, raise the limit with --limit {name}=NUMBER.",
        )


def overrides() -> dict[str, int]:
    """The limits that differ from the defaults, to hand on to a worker."""
    return dict(_overrides)


@contextmanager
def overridden(values: Mapping[str, int]) -> Iterator[None]:
    before = overrides()
    _overrides.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            _overrides.pop(name, None)
        _overrides.update(before)
