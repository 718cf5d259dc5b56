"""Replacing a file in one step, so that a failed or killed write leaves the earlier file whole."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msprof_cli.errors import OutputError


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path beside `path`, which takes its place if the block ends without an error."""
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".{secrets.token_hex(6)}.partial")
    try:
        if target.exists() and not target.is_file():
            raise OSError("it is not a regular file")  # A rename would do away with a pipe or a device.
        target.parent.mkdir(parents=True, exist_ok=True)
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        if target.exists():
            shutil.copymode(target, scratch)
        scratch.replace(target)
    except OSError as error:
        cause = f"it cannot be written ({error.strerror or error})"
        raise OutputError(path, cause, "Check the folder and its free space.") from error
    finally:
        with suppress(OSError):
            scratch.unlink()
