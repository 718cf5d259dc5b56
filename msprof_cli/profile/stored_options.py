"""A baseline's depth and marks are fixed when it is stored, so what is set against it must be read in the same way."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from msprof_cli.notices import notice
from msprof_cli.profile.model import Profile, Selection
from msprof_cli.profile.structures import AUTO
from msprof_cli.trace.attribution import MARKS

_MARK_FLAGS = {"module_pattern": "--module-pattern", "step_pattern": "--step-pattern", "domains": "--domain"}


def shared_options(given: Selection, stored: Sequence[Profile]) -> Selection:
    """The least depth of all, and the baselines' marks wherever none are given."""
    depths = [depth for depth in (given.depth, *(profile.depth for profile in stored)) if depth]
    marks = given.marks
    for own in (profile.marks for profile in stored if profile.marks):
        marks = replace(marks, **{name: getattr(marks, name) or getattr(own, name) for name in _MARK_FLAGS})
    # Options that choose marks say that marks are wanted, and a baseline of version 1 has nothing else.
    is_marked = marks.module_pattern or marks.domains or any(profile.is_first_release for profile in stored)
    structure = MARKS if given.structure == AUTO and is_marked else given.structure
    return replace(given, depth=min(depths, default=None), marks=marks, structure=structure)


def with_option_notices(stored: Profile, given: Selection, profiles: int) -> Profile:
    applied, differing = [], []
    if stored.depth and (given.depth is None or given.depth > stored.depth):
        applied.append(f"--depth {stored.depth}")
    for name, flag in _MARK_FLAGS.items() if stored.marks else ():
        recorded, asked = getattr(stored.marks, name), getattr(given.marks, name)
        if asked and asked != recorded:
            differing.append(_as_typed(flag, recorded))
        elif recorded and not asked:
            applied.append(_as_typed(flag, recorded))
    notices = [notice("stored_options_applied", options=applied)] if applied and profiles > 1 else []
    notices += [notice("stored_options_differ", options=differing)] if differing else []
    return replace(stored, notices=stored.notices + notices)


def _as_typed(flag: str, value: str | tuple[str, ...] | None) -> str:
    values = [value] if isinstance(value, str) else value
    return " ".join(f"{flag} {shlex.quote(one)}" for one in values) if values else f"no {flag}"
