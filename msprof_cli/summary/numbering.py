"""Giving each capture under a path its rank."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from msprof_cli.errors import InputError
from msprof_cli.readers.sources import Source

_RANK_IN_NAME = re.compile(r"rank[_=-]?(\d{1,9})(?!\d)", re.IGNORECASE)


def with_ranks_from_names(sources: Sequence[Source], root: Path) -> list[Source]:
    """Among several files that state no rank, believe names such as rank3.sqlite if they are all different."""
    if len(sources) < 2:
        return list(sources)
    named = [_RANK_IN_NAME.findall(str(source.path.relative_to(root))) for source in sources]
    ranks = [s.rank if s.rank is not None else int(n[-1]) if n else None for s, n in zip(sources, named, strict=True)]
    if None in ranks or len(set(ranks)) < len(ranks):
        return list(sources)
    return [replace(source, rank=rank) for source, rank in zip(sources, ranks, strict=True)]


def number_ranks(captures: Sequence[tuple[Path, int | None]], root: Path) -> list[int]:
    """Stated ranks stand, and the rest take the free numbers in order."""
    owners: dict[int, Path] = {}
    for path, rank in captures:
        if rank in owners:
            both = " and ".join(str(other.relative_to(root)) for other in (owners[rank], path))
            raise InputError(root, f"it holds two captures of rank {rank}: {both}", "Pass the folder of one run.")
        if rank is not None:
            owners[rank] = path
    free = (number for number in count() if number not in owners)
    return [next(free) if rank is None else rank for _, rank in captures]
