"""The options that the recipes on profiles share, as the Python API takes them."""

from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TypedDict

from msprof_cli.executor import Workers
from msprof_cli.summary.load import Loading
from msprof_cli.summary.model import SummaryOptions
from msprof_cli.trace.marks import MarkOptions

AnyPath = str | PathLike[str]


class ProfileOptions(TypedDict, total=False):
    """Each is named after its flag."""

    ranks: Iterable[int] | None
    steps: Iterable[int] | None
    instances: bool
    depth: int | None
    module_pattern: str | None
    domains: Iterable[str]
    step_pattern: str | None
    jobs: int | None
    scheduler: str | None
    scheduler_file: AnyPath | None
    skip_bad_ranks: bool
    cache: AnyPath | None


@dataclass(frozen=True)
class Request:
    summary: SummaryOptions
    loading: Loading
    depth: int | None


def request_from(options: ProfileOptions) -> Request:
    if unknown := options.keys() - ProfileOptions.__annotations__.keys():
        raise TypeError(f"unknown option: {', '.join(sorted(unknown))}")
    marks = MarkOptions(options.get("module_pattern"), options.get("step_pattern"), tuple(options.get("domains", ())))
    ranks, steps = number_set(options.get("ranks")), number_set(options.get("steps"))
    workers = Workers(options.get("jobs"), options.get("scheduler"), _path(options.get("scheduler_file")))
    return Request(
        SummaryOptions(ranks, steps, options.get("instances", False), marks),
        Loading(workers, options.get("skip_bad_ranks", False), _path(options.get("cache"))),
        options.get("depth"),
    )


def number_set(numbers: Iterable[int] | None) -> frozenset[int] | None:
    return None if numbers is None else frozenset(numbers)


def _path(path: AnyPath | None) -> Path | None:
    return None if path is None else Path(path)
