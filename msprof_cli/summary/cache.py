"""Per-rank summaries kept on disk, so that a second run resumes. Entries are plain data, never pickles."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import pandas as pd

from msprof_cli.atomic import replacing
from msprof_cli.build import fingerprint
from msprof_cli.notices import Notice
from msprof_cli.readers.formats import ReadOptions, Source
from msprof_cli.readers.ranks import Process
from msprof_cli.summary.model import TABLES, Structured, Summary, SummaryOptions
from msprof_cli.trace.tree import Tree

_DIGEST_BYTES = 32


class _CachedSummary(msgspec.Struct):
    tree: Tree
    tables: dict[str, dict[str, tuple[str, list[Any]]]]
    notices: list[Notice]


class _CacheEntry(msgspec.Struct):
    stated_rank: int | None
    place: int
    summaries: dict[str, _CachedSummary]


def cached(
    folder: Path,
    source: Source,
    reading: ReadOptions,
    options: SummaryOptions,
    compute: Callable[[], list[Process[Structured]]],
) -> list[Process[Structured]]:
    """An entry that is missing or damaged is computed again."""
    path = folder / f"{_key(source, reading, options)}.summary"
    try:
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return [_unpack(entry) for entry in msgspec.msgpack.decode(stored[_DIGEST_BYTES:], type=list[_CacheEntry])]
    except (OSError, msgspec.DecodeError):
        pass
    processes = compute()
    packed = msgspec.msgpack.encode([_pack(process) for process in processes])
    with replacing(path) as scratch:
        scratch.write_bytes(hashlib.sha256(packed).digest() + packed)
    return processes


def _key(source: Source, reading: ReadOptions, options: SummaryOptions) -> str:
    files = [path.resolve() for path in source.files]
    files = [path for path in (*files, Path(f"{files[0]}-wal")) if path.exists()]
    statuses = {str(path): path.stat() for path in files}
    identity = {path: (status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in statuses.items()}
    chosen = [numbers and sorted(numbers) for numbers in (reading.processes, options.steps)]
    facts = fingerprint(), identity, source.rank, chosen, replace(options, ranks=None, steps=None, depth=None)
    return hashlib.sha256(ascii(facts).encode()).hexdigest()


def _pack(process: Process[Structured]) -> _CacheEntry:
    def packed(summary: Summary) -> _CachedSummary:
        tables = {name: getattr(summary, name) for name in TABLES}
        lists = {name: {key: (str(own[key].dtype), own[key].tolist()) for key in own} for name, own in tables.items()}
        return _CachedSummary(summary.tree, lists, summary.notices)

    return _CacheEntry(process.stated_rank, process.place, {key: packed(one) for key, one in process.result.items()})


def _unpack(entry: _CacheEntry) -> Process[Structured]:
    def unpacked(summary: _CachedSummary) -> Summary:
        tables: dict[str, Any] = {
            name: pd.DataFrame({key: pd.Series(values, dtype=kind) for key, (kind, values) in columns.items()})
            for name, columns in summary.tables.items()
        }
        return Summary(summary.tree, **tables, notices=summary.notices)

    return Process(entry.stated_rank, entry.place, {key: unpacked(one) for key, one in entry.summaries.items()})
