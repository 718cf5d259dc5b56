"""Per-rank summaries kept on disk, so that a second run resumes. Entries are plain data, never pickles."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from msprof_cli import __version__
from msprof_cli.atomic import replacing
from msprof_cli.readers.sources import Source
from msprof_cli.summary.model import TABLES, Summary, SummaryOptions
from msprof_cli.trace.tree import Tree

_DIGEST_BYTES = 32


class _Entry(msgspec.Struct):
    tree: Tree
    tables: dict[str, dict[str, tuple[str, list[Any]]]]
    warnings: list[str]


def cached(
    folder: Path, source: Source, options: SummaryOptions, compute: Callable[[], list[Summary]]
) -> list[Summary]:
    """An entry that is missing or damaged is computed again."""
    path = folder / f"{_key(source, options)}.summary"
    try:
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return [_unpack(entry) for entry in msgspec.msgpack.decode(stored[_DIGEST_BYTES:], type=list[_Entry])]
    except (OSError, msgspec.DecodeError):
        pass
    summaries = compute()
    packed = msgspec.msgpack.encode([_pack(summary) for summary in summaries])
    with replacing(path) as scratch:
        scratch.write_bytes(hashlib.sha256(packed).digest() + packed)
    return summaries


def _key(source: Source, options: SummaryOptions) -> str:
    files = [path.resolve() for path in (source.path, *source.companions)]
    files = [path for path in (*files, Path(f"{files[0]}-wal")) if path.exists()]
    identity = [(str(path), (status := path.stat()).st_size, status.st_mtime_ns, status.st_ctime_ns) for path in files]
    chosen = [numbers and sorted(numbers) for numbers in (options.ranks, options.steps)]
    return hashlib.sha256(
        ascii((__version__, identity, source.rank, chosen, options.instances, options.marks)).encode()
    ).hexdigest()


def _pack(summary: Summary) -> _Entry:
    tables = {name: getattr(summary, name) for name in TABLES}
    columns = {name: {key: (str(rows[key].dtype), rows[key].tolist()) for key in rows} for name, rows in tables.items()}
    return _Entry(summary.tree, columns, summary.warnings)


def _unpack(entry: _Entry) -> Summary:
    tables: dict[str, Any] = {
        name: pd.DataFrame({key: pd.Series(values, dtype=kind) for key, (kind, values) in columns.items()})
        for name, columns in entry.tables.items()
    }
    return Summary(entry.tree, **tables, warnings=entry.warnings)
