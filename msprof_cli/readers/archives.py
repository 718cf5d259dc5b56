"""Profiles that travel as .zip or .tar files, unpacked into a temporary folder within the limits on input."""

import os
import shutil
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import filterfalse
from lzma import LZMAError
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from msprof_cli import limits
from msprof_cli.errors import InputError
from msprof_cli.readers.files import RATIO_COUNTS_FROM, read_head, reading

ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
_TAR_MAGIC = slice(257, 262)


class _Member(NamedTuple):
    name: str
    size: int
    modified: float
    open: Callable[[], IO[bytes] | None]


def is_archive(path: Path) -> bool:
    """A workbook is a zip file too, so those go by their names."""
    return path.is_file() and (path.name.lower().endswith(ENDINGS) or read_head(path)[_TAR_MAGIC] == b"ustar")


def unpack_archive(path: Path) -> tuple[Path, "tempfile.TemporaryDirectory[str]"]:
    """The folder or the lone file that it holds, and an object that keeps those on disk for as long as it lives."""
    scratch = tempfile.TemporaryDirectory(prefix="msprof-cli-", ignore_cleanup_errors=True)
    root, files, total = Path(scratch.name) / path.name, list[Path](), 0
    root.mkdir()
    try:
        with reading(path):
            for member in _members(path):
                total += member.size
                limits.enforce("files", len(files) + 1, path)
                limits.enforce("archive-bytes", total, path)
                if total > RATIO_COUNTS_FROM:
                    limits.enforce("gzip-ratio", total // path.stat().st_size, path)
                files.append(_write_member(member, root, path))
    except (tarfile.TarError, zipfile.BadZipFile, LZMAError, RuntimeError, ValueError) as error:
        scratch.cleanup()
        raise InputError(path, f"it cannot be unpacked ({error})", "Copy it again, or unpack it yourself.") from error
    except BaseException:
        scratch.cleanup()
        raise
    return files[0] if len(files) == 1 else root, scratch


def _members(path: Path) -> Iterator[_Member]:
    """Only regular files: a link could lead out of the folder."""
    if read_head(path, 2) == b"PK":
        with zipfile.ZipFile(path) as zipped:
            for info in filterfalse(zipfile.ZipInfo.is_dir, zipped.infolist()):
                modified = time.mktime((*info.date_time, 0, 0, -1))
                yield _Member(info.filename, info.file_size, modified, partial(zipped.open, info))
        return
    with tarfile.open(path) as tar:
        for entry in filter(tarfile.TarInfo.isfile, tar):
            yield _Member(entry.name, entry.size, entry.mtime, partial(tar.extractfile, entry))


def _write_member(member: _Member, root: Path, archive: Path) -> Path:
    name = PurePosixPath(member.name.replace("\\", "/").lstrip("/"))
    if ".." in name.parts:
        raise InputError(archive, f"its entry {member.name!r} leads out of it", "Pack the profile's folder again.")
    target = root / name
    target.parent.mkdir(parents=True, exist_ok=True)
    source = member.open()
    assert source is not None
    with source, target.open("wb") as file:
        shutil.copyfileobj(source, file)
    modified = min(max(member.modified, 0), time.time())
    os.utime(target, (modified, modified))
    return target
