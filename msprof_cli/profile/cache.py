"""What was made of a source, kept on disk: its columns for other questions, and its summary for the same one."""

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar, get_origin
from zipfile import BadZipFile, ZipFile

import msgspec
import numpy as np
import pyarrow as pa

from msprof_cli.arrays import Array
from msprof_cli.atomic import replacing
from msprof_cli.build import fingerprint
from msprof_cli.columns import Columns, Names
from msprof_cli.errors import OutputError
from msprof_cli.limits import limit
from msprof_cli.readers.formats import ReadOptions, Source
from msprof_cli.readers.registry import read_source
from msprof_cli.trace.model import Need, Trace

ValueT = TypeVar("ValueT")

# With these too, one entry of columns serves `modules`, `calibrate`, `advise` and `timeline`.
_CACHED_NEEDS = Need.COUNTERS | Need.FRAMES | Need.CALLS
_DAMAGE = (OSError, EOFError, BadZipFile, KeyError, ValueError, RuntimeError, OverflowError, msgspec.DecodeError)
_ROOT = "root.msgpack"
# A smaller array lies in the root, since each member of the zip takes time to open.
_MEMBER_FROM_BYTES = 1 << 16
_OURS = re.compile(r"[0-9a-f]{64}\.(columns|summary)")
# Listing the folder after each small entry would take a job of many ranks quadratic time.
_SMALL_SHARE = 1 / 10_000


def cached_traces(source: Source, options: ReadOptions, faults: list[str]) -> list[Trace]:
    if options.cache is None:
        return read_source(source, options)
    wider = replace(options, needs=options.needs | _CACHED_NEEDS) if Need.WORK in options.needs else options
    entry = entry_for(options.cache, "columns", source, wider.needs, options.processes)
    traces = cached(entry, list[Trace], partial(read_source, source, wider), faults)
    return [replace(trace.narrowed(options.needs), path=source.path) for trace in traces]


def entry_for(folder: Path, ending: Literal["columns", "summary"], source: Source, *options: object) -> Path:
    """It changes with the source's files, with the options, and with our own code."""
    files = [path.resolve() for path in source.files]
    files = [path for path in (*files, Path(f"{files[0]}-wal")) if path.exists()]
    statuses = {str(path): path.stat() for path in files}
    identity = {path: (status.st_size, status.st_mtime_ns, status.st_ctime_ns) for path, status in statuses.items()}
    facts = fingerprint(), ascii(identity), source.rank, options
    return (
        folder
        / f"{hashlib.sha256(ascii(msgspec.to_builtins(facts, order='deterministic')).encode()).hexdigest()}.{ending}"
    )


def cached(entry: Path, kind: type[ValueT], compute: Callable[[], ValueT], faults: list[str]) -> ValueT:
    """An entry that is missing or damaged is computed again. If it cannot be written, `faults` gains the cause."""
    with suppress(*_DAMAGE):
        value = _unpack(entry, kind)
        with suppress(OSError):
            os.utime(entry)
        return value
    value = compute()
    try:
        with replacing(entry) as scratch:
            _pack(value, scratch)
            size = scratch.stat().st_size
    except OutputError as error:
        faults.append(error.cause)
        return value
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


class _PackedArray(msgspec.Struct, array_like=True):
    dtype: str
    length: int
    content: bytes | str | list[Any]
    """Its bytes, the name of the member that has them compressed, or its objects."""


def _pack(value: object, path: Path) -> None:
    """Dataclasses that hold arrays, as a zip with checksums. It is plain data, never a pickle."""

    def as_plain_data(part: object) -> object:
        match part:
            case np.ndarray():
                return _pack_array(part, archive)
            case Columns():
                return len(part), part.stored_columns()
            case pa.Table():
                stream = pa.BufferOutputStream()
                with pa.ipc.new_stream(stream, part.schema) as writer:
                    writer.write_table(part)
                return stream.getvalue().to_pybytes()
            case Path():
                return os.fsencode(part)
            case np.generic():
                return part.item()
        raise NotImplementedError(type(part))

    with ZipFile(path, "w") as archive:
        archive.writestr(_ROOT, msgspec.msgpack.encode(value, enc_hook=as_plain_data))


def _unpack(path: Path, kind: type[ValueT]) -> ValueT:
    """Raises one of `_DAMAGE` unless the file is whole."""

    def rebuild_column(plain: Any) -> object:
        if isinstance(plain, dict):
            return Names(_unpack_array(plain["codes"], archive), tuple(plain["texts"]))
        return _unpack_array(plain, archive) if isinstance(plain, list) else plain

    def rebuild(wanted: type, plain: Any) -> object:
        if wanted is pa.Table:
            return pa.ipc.open_stream(plain).read_all()
        if wanted is Path:
            return Path(os.fsdecode(plain))
        if get_origin(wanted) is None and issubclass(wanted, Columns):
            length, columns = plain
            return wanted.from_stored(length, {name: rebuild_column(column) for name, column in columns.items()})
        return _unpack_array(plain, archive)

    with ZipFile(path) as archive:
        return msgspec.msgpack.decode(archive.read(_ROOT), type=kind, dec_hook=rebuild)


def _pack_array(values: Array, archive: ZipFile) -> _PackedArray:
    if values.dtype == object:
        return _PackedArray("object", len(values), values.tolist())
    if values.nbytes < _MEMBER_FROM_BYTES:
        return _PackedArray(values.dtype.str, len(values), values.tobytes())
    member = f"{len(archive.filelist)}.lz4"
    archive.writestr(member, pa.compress(np.ascontiguousarray(values).data, "lz4", asbytes=True))
    return _PackedArray(values.dtype.str, len(values), member)


def _unpack_array(plain: Any, archive: ZipFile) -> Array:
    dtype, length, content = plain
    if isinstance(content, list):
        return np.fromiter(content, object, length)
    if isinstance(content, str):
        content = pa.decompress(archive.read(content), length * np.dtype(dtype).itemsize, "lz4")
    return np.frombuffer(content, dtype)
