"""What was made of a source, kept on disk: its columns for other questions, and its summary for the same one."""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from msprof_cli.atomic import replacing
from msprof_cli.build import fingerprint
from msprof_cli.limits import limit
from msprof_cli.readers.formats import Source
from msprof_cli.readers.packing import DAMAGE, ValueT, pack, unpack

_OURS = re.compile(r"[0-9a-f]{64}\.(columns|summary)")
# Listing the folder after each small entry would take a job of many ranks quadratic time.
_SMALL_SHARE = 1 / 10_000


def entry_for(folder: Path, ending: Literal["columns", "summary"], source: Source, *options: object) -> Path:
    """It changes with the source's files, with the options, and with our own code."""
    files = [path.resolve() for path in source.files]
    files = [path for path in (*files, Path(f"{files[0]}-wal")) if path.exists()]
    statuses = {str(path): path.stat() for path in files}
    identity = {path: (status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in statuses.items()}
    facts = fingerprint(), identity, source.rank, options
    return folder / f"{hashlib.sha256(ascii(facts).encode()).hexdigest()}.{ending}"


def cached(entry: Path, kind: type[ValueT], compute: Callable[[], ValueT]) -> ValueT:
    """An entry that is missing or damaged is computed again."""
    with suppress(*DAMAGE):
        value = unpack(entry, kind)
        with suppress(OSError):
            os.utime(entry)
        return value
    value = compute()
    with replacing(entry) as scratch:
        pack(value, scratch)
        size = scratch.stat().st_size
    if size > _SMALL_SHARE * limit("cache-bytes"):
        trim(entry.parent)
    return value


def trim(folder: Path) -> None:
    """Down to the limit, the least recently used first. Summaries go last: they let a large job resume."""
    entries = {}
    with suppress(OSError):
        for path in folder.iterdir():
            with suppress(OSError):  # Other workers trim too.
                if _OURS.fullmatch(path.name):
                    entries[path] = path.stat()
    excess = sum(status.st_size for status in entries.values()) - limit("cache-bytes")
    for path in sorted(entries, key=lambda path: (path.suffix == ".summary", entries[path].st_mtime_ns)):
        if excess <= 0:
            return
        excess -= entries[path].st_size
        with suppress(OSError):
            path.unlink()
