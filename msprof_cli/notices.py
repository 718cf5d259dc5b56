"""Things that the user should know about the input. Each is a code and figures, which the catalogue words."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any, NamedTuple

import msgspec

from msprof_cli.catalogue import fill_in, phrase, read_chapter
from msprof_cli.errors import InputError
from msprof_cli.findings import Check
from msprof_cli.words import spans


class NoticeKind(NamedTuple):
    text: str
    undermines: bool
    no_verdict: bool
    is_kept: bool
    """A baseline keeps it, since it cannot be worked out again from the stored tables."""


@cache
def notice_kinds() -> dict[str, NoticeKind]:
    return {
        code: NoticeKind(
            entry["text"], entry.get("undermines", False), entry.get("no_verdict", False), section == "reading"
        )
        for section, entries in read_chapter("notices").items()
        for code, entry in entries.items()
    }


class Notice(msgspec.Struct, frozen=True):
    code: str
    figures: dict[str, Any] = {}
    undermines: bool = False
    """Whether it casts doubt on a verdict."""
    ranks: tuple[int, ...] = ()
    """The ranks that gave it, if the profile has several."""
    side: str | None = None
    """In a comparison, this is `baseline` or `candidate`."""
    remedy: str | None = None


def notice(code: str, *, remedy: str | None = None, **figures: Any) -> Notice:
    """One of the kinds in notices.toml. The figures must be plain JSON data."""
    return Notice(code, figures, notice_kinds()[code].undermines, remedy=remedy)


def counted_notices(**counts: Any) -> list[Notice]:
    """A notice for each code whose count is not zero."""
    return [notice(code, count=int(count)) for code, count in counts.items() if count]


def left_out(error: InputError, code: str = "file_left_out") -> Notice:
    return notice(code, path=error.source, cause=error.cause)


def folded(by_rank: Mapping[int, Iterable[Notice]]) -> list[Notice]:
    """One notice for those that differ only in their rank and count, however many ranks gave it."""
    alike: dict[bytes, list[tuple[int, Notice]]] = {}
    for rank, notices in by_rank.items():
        for given in notices:
            key = msgspec.json.encode([given.code, given.figures | {"count": None}])
            alike.setdefault(key, []).append((rank, given))
    merged = []
    for members in alike.values():
        first = members[0][1]
        figures = dict(first.figures)
        if "count" in figures:
            figures["count"] = sum(member.figures["count"] for _, member in members)
        ranks = tuple(dict.fromkeys(rank for rank, _ in members)) if len(by_rank) > 1 else ()
        merged.append(msgspec.structs.replace(first, figures=figures, ranks=ranks))
    return merged


def problem_text(notice: Notice) -> str:
    try:
        return fill_in(notice_kinds()[notice.code].text, notice.figures)
    except (KeyError, TypeError, ValueError, OverflowError):  # A stored baseline can hold any code and figures.
        return f"{notice.code}: {notice.figures}"


def sentences(notices: Iterable[Notice]) -> list[str]:
    """What both sides of a comparison have is said once."""
    sides: dict[str, set[str | None]] = {}
    for notice in notices:
        remedy = f" {notice.remedy}" if notice.remedy else ""
        ranks = f" (rank {spans(notice.ranks)})" if notice.ranks else ""
        sides.setdefault(problem_text(notice) + remedy + ranks, set()).add(notice.side)
    return [_side_prefix(givers) + text for text, givers in sides.items()]


def forbids_verdict(notice: Notice) -> bool:
    kind = notice_kinds().get(notice.code)  # A stored baseline can hold any code.
    return kind is not None and kind.no_verdict


def input_checks(notices: Iterable[Notice]) -> list[Check]:
    """An error for each notice which shows that a side may not be the run that the user means to judge."""
    checks = []
    for found in filter(forbids_verdict, notices):
        case = "of_baseline" if found.side == "baseline" else "says"
        message = phrase(f"unsound_input.{case}", problem=sentences([found])[0])
        checks.append(Check("input", "error", str(message)))
    return checks


def _side_prefix(sides: set[str | None]) -> str:
    named = [side for side in sides if side]
    if len(named) > 1:
        return "Both sides: "
    return f"{named[0].title()}: " if named else ""
