"""Telling ranks from paths, for the dumps that do not state their own."""

import re
from collections.abc import Sequence
from pathlib import Path

from msprof_cli.trace.calls import MOST_RANKS

_RANK = re.compile(r"rank[ _-]?(\d+)", re.IGNORECASE)
_NUMBER = re.compile(r"\d+")


def _numbers(pattern: re.Pattern[str], names: Sequence[str]) -> list[tuple[int, ...]]:
    """The last number of every name, then the one before it, for as far as all names have one."""
    return list(zip(*(map(int, reversed(pattern.findall(name))) for name in names), strict=False))


def ranks_of_files(files: Sequence[Path]) -> Sequence[int]:
    """The number that tells the files apart, as in `trace_3`, `rank3_pid4711.pkl` or `3/trace.pkl`.

    Where none does, the ranks returned repeat or are out of range.
    """
    names, folders = [file.name for file in files], [file.absolute().parent.name for file in files]
    labelled = _numbers(_RANK, names)
    bare = _numbers(_NUMBER, names) or _numbers(_NUMBER, folders)
    choices = labelled or _numbers(_RANK, folders) + (sorted(bare, key=max) if len(files) > 1 else bare)
    fitting = (ranks for ranks in choices if len(set(ranks)) == len(files) and max(ranks) < MOST_RANKS)
    return next(fitting, (labelled or bare or [(0,) * len(files)])[0])


def ranks_of_folders(names: Sequence[str]) -> dict[str, int]:
    """msprobe's `rank<N>` folders. Where no folder is named so, they go by their own numbers or else by order."""
    if ranks := {name: int(found[1]) for name in names if (found := _RANK.fullmatch(name))}:
        return {name: rank for name, rank in ranks.items() if rank < MOST_RANKS}
    names = sorted(set(names))
    for numbers in _numbers(_NUMBER, names)[:1]:
        if len(set(numbers)) == len(names) and max(numbers) < MOST_RANKS and not any(map(is_rankless, names)):
            return dict(zip(names, numbers, strict=True))
    return {name: rank for rank, name in enumerate(names)}


def is_rankless(folder: str) -> bool:
    """msprobe's folder for a process that has no rank."""
    return re.fullmatch(r"proc\d+|rank", folder) is not None
