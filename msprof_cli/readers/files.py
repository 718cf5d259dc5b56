"""Reading files and folders within the limits, with errors that name the file."""

import gzip
import os
import tomllib
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase, BufferedReader
from pathlib import Path
from typing import Any

from msprof_cli import limits
from msprof_cli.errors import InputError

GZIP_MAGIC = b"\x1f\x8b"
COPY_AGAIN = "Copy or export it again, once the profiler has finished writing."
_CHUNK_BYTES = 1 << 22  # Large enough to decode quickly, and small enough to add little to the peak of memory.
_HEAD_BYTES = 1 << 16  # Every format shows what it is within so many.
# Small files may compress far better than real traces do.
RATIO_COUNTS_FROM = 64 << 20


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn the ways in which reading `path` can fail into an `InputError`."""
    try:
        yield
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(path, f"the gzip file is cut short or damaged ({error})", COPY_AGAIN) from error
    except OSError as error:
        raise InputError(path, str(error.strerror or error).lower(), "Check the path and its permissions.") from error
    except RecursionError as error:
        raise InputError(path, "it is nested too deeply", "Check that this is the right file.") from error


def decode(data: bytes | bytearray) -> str:
    return data.decode("utf-8-sig", errors="replace")


@contextmanager
def _opened(path: Path) -> Iterator[tuple[BufferedIOBase, BufferedReader]]:
    """A stream of the file's content, unzipped if need be, and the file itself."""
    with reading(path), path.open("rb") as file:
        is_zipped = file.peek(len(GZIP_MAGIC)).startswith(GZIP_MAGIC)
        yield (gzip.GzipFile(fileobj=file) if is_zipped else file), file


def read_head(path: Path, size: int = _HEAD_BYTES) -> bytes:
    with _opened(path) as (stream, _):
        return stream.read(size)


def read_chunks(path: Path, limit: str = "text-bytes") -> Iterator[bytes]:
    with _opened(path) as (stream, file):
        limits.enforce(limit, path.stat().st_size, path)
        length = 0
        while chunk := stream.read(_CHUNK_BYTES):
            length += len(chunk)
            limits.enforce(limit, length, path)
            if length > RATIO_COUNTS_FROM:
                limits.enforce("gzip-ratio", length // file.tell(), path)
            yield chunk


def read_bytes(path: Path, limit: str = "text-bytes") -> bytes:
    return b"".join(read_chunks(path, limit))


def read_text(path: Path, limit: str = "text-bytes") -> str:
    return decode(read_bytes(path, limit))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        with reading(path):
            return tomllib.loads("\n".join(read_text(path, "settings-bytes").splitlines()))
    except ValueError as error:
        remedy = "Correct that line (a title or note needs a # before it), and save the file as UTF-8."
        raise InputError(path, f"it is not valid TOML: {error}", remedy) from error


def walk(folder: Path) -> Iterator[Path]:
    """The visible regular files under a folder, in a stable order. Links are followed, to each place once."""
    seen: set[tuple[int, int]] = set()
    pending = [folder]
    while pending:
        path = pending.pop()
        try:
            status = path.stat()
        except OSError:
            continue  # A dangling link, or a loop of links.
        if (status.st_dev, status.st_ino) in seen:
            continue
        seen.add((status.st_dev, status.st_ino))
        limits.enforce("files", len(seen), folder)
        if path.is_file():
            yield path
        elif path.is_dir() and (path == folder or os.access(path, os.R_OK)):
            with reading(path):
                pending += sorted((child for child in path.iterdir() if not child.name.startswith(".")), reverse=True)
