"""The options that the recipes on profiles share, as the Python API takes them."""

from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from typing import Any, TypedDict

from msprof_cli.arguments import ALL, checked
from msprof_cli.executor import Workers
from msprof_cli.profile.load import Loading
from msprof_cli.profile.model import AUTO, Selection
from msprof_cli.trace.marks import MarkOptions

AnyPath = str | PathLike[str]


class ProfileOptions(TypedDict, total=False):
    """Each is named after its flag."""

    ranks: Iterable[int] | str | None
    steps: Iterable[int] | str | None
    kind: str | None
    structure: str | None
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


def request_from(options: ProfileOptions) -> tuple[Selection, Loading]:
    if unknown := options.keys() - ProfileOptions.__annotations__.keys():
        raise TypeError(f"unknown option: {', '.join(sorted(unknown))}")
    given = {name: checked(name, options.get(name)) for name in ProfileOptions.__annotations__}
    marks = MarkOptions(given["module_pattern"], given["step_pattern"], given["domains"] or ())
    workers = Workers(given["jobs"], given["scheduler"], given["scheduler_file"])
    chosen = {name: given[name] for name in ("ranks", "steps", "kind", "depth")}
    structure = given["structure"] or AUTO
    selection = Selection(
        instances=bool(given["instances"]), marks=marks, structure=structure, opens_modules=structure == AUTO, **chosen
    )
    return selection, Loading(workers, bool(given["skip_bad_ranks"]), given["cache"])


def baseline_selection(selection: Selection, **given: object) -> Selection:
    """The candidate's selection, changed by `--baseline-ranks`, `--baseline-steps` and `--baseline-kind`."""
    changes: dict[str, Any] = {}
    for name, value in given.items():
        value = checked(f"baseline_{name}", value)
        if value:
            changes[name] = None if value == ALL else value
    return replace(selection, **changes)
