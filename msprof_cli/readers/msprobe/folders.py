"""msprobe's folders, `step<S>/rank<R>/`. Only their names tell which step and rank a dump is of."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from msprof_cli.errors import InputError
from msprof_cli.readers.formats import Family, Listing, Probe, Run, Source, two_captures
from msprof_cli.trace.calls import MOST_RANKS

_FILES = ("dump.json", "construct.json", "stack.json")
_STEP = re.compile(r"step_?(\d{1,18})", re.IGNORECASE)
_RANK = re.compile(r"rank[ _-]?(\d+)", re.IGNORECASE)
# The folder of a process that has no rank.
_RANKLESS = re.compile(r"proc\d+|rank")


def is_dump(probe: Probe) -> bool:
    name = probe.path.name
    return name == _FILES[0] or (name in _FILES and probe.path.with_name(_FILES[0]).is_file())


def step_of(dump: Path) -> int:
    match = _STEP.fullmatch(dump.resolve().parent.parent.name)
    return int(match[1]) if match else 0


def _arrange(sources: list[Source], listing: Listing) -> Run:
    """A source for each rank, whose parts are its steps."""
    dumps = dict.fromkeys(source.path.with_name(_FILES[0]) for source in sources)
    folders = {dump: dump.resolve().parent.name for dump in dumps}
    ranks = _ranks_of(sorted(set(folders.values())))
    steps: dict[int, dict[int, Path]] = defaultdict(dict)
    run = Run([])
    for dump, folder in folders.items():
        if folder in ranks:
            first = steps[ranks[folder]].setdefault(step_of(dump), dump)
            if first != dump:
                raise two_captures(listing.root, ranks[folder], first, dump)
        elif not _RANKLESS.fullmatch(folder):
            cause = "the name of its folder does not tell its rank"
            run.unplaced.append(InputError(dump, cause, "Name the folder rank<N>."))
    for rank, files in sorted(steps.items()):
        first, *later = files.values()
        run.sources.append(replace(sources[0], path=first, rank=rank, parts=tuple(later)))
    return run


def _ranks_of(folders: list[str]) -> dict[str, int]:
    """Where no folder is named `rank<N>`, they go by their last numbers, or else by their order."""
    matches = list(filter(None, map(_RANK.fullmatch, folders)))
    if matches:
        return {match.string: int(match[1]) for match in matches if int(match[1]) < MOST_RANKS}
    numbers = {name: re.findall(r"\d+", name) for name in folders}
    numbered = {name: int(in_name[-1]) for name, in_name in numbers.items() if in_name}
    are_distinct = len(set(numbered.values())) == len(folders)
    if are_distinct and max(numbered.values()) < MOST_RANKS and not any(map(_RANKLESS.fullmatch, folders)):
        return numbered
    return {name: rank for rank, name in enumerate(folders)}


MSPROBE = Family("msprobe", "msprobe dumps", _arrange, timed=False)
