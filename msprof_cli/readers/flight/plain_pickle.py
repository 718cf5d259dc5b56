"""Loading a pickle that holds only plain data. Nothing in it is ever imported or called."""

import io
import pickle
import pickletools
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from msprof_cli.errors import InputError
from msprof_cli.limits import limit
from msprof_cli.readers.files import COPY_AGAIN, read_bytes


class UnsafePickleError(InputError):
    """Unlike a damaged file, this one stops the whole command."""


def _counted(opcode: bytes, padding: bytes, longest: int) -> bytes:
    return opcode + b"(?:" + b"|".join(rb"\x%02x%s.{%d}" % (n, padding, n) for n in range(longest + 1)) + b")"


# The opcodes are checked before the pickle is loaded, because the loader trusts them: one damaged memo index makes it
# fill gigabytes, and a tuple nested thousands deep overflows the C stack. `pickletools` is twenty times too slow.
_TUPLE = rb"[t\x85-\x87]"
_PLAIN_RUN = re.compile(
    b"(?:%s)*+"
    % b"|".join(
        [
            rb"[hqK\x80].",
            rb"[](}esuaN)\x88\x89\x94]",
            rb"[jr]...\x00",
            rb"M..|J....|[G\x95].{8}",
            _TUPLE + rb"(?!(?:(?:q.|r....|\x94)?%s){16})" % _TUPLE,
            _counted(b"X", rb"\x00{3}", 127),
            _counted(rb"[\x8a\x8c]", b"", 255),
        ]
    ),
    re.DOTALL,
)
_DAMAGED = (pickle.UnpicklingError, EOFError, ValueError, TypeError, LookupError, AttributeError, OverflowError)
_LONG_TEXT, _LENGTH_BYTES = pickle.BINUNICODE[0], 4
_RUNS_CODE = {
    opcode.name for opcode in pickletools.opcodes if re.search("GLOBAL|INST|OBJ|REDUCE|BUILD|EXT|PERSID", opcode.name)
}


class _Loader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def load_plain(path: Path) -> Any:
    data = read_bytes(path, min("text-bytes", "pickle-bytes", key=limit))
    _check_opcodes(path, data)
    try:
        return _Loader(io.BytesIO(data)).load()
    except _DAMAGED as error:
        raise InputError(path, f"the pickle is damaged ({error})", COPY_AGAIN) from error


def _check_opcodes(path: Path, data: bytes) -> None:
    position = 0
    while position < len(data):
        run = _PLAIN_RUN.match(data, position)
        if not run or run.end() == len(data):
            break
        position, opcode = run.end(), data[run.end()]
        if opcode == pickle.STOP[0]:
            return
        if opcode != _LONG_TEXT:
            raise _refusal(path, data, position)
        text_start = position + 1 + _LENGTH_BYTES
        position = text_start + int.from_bytes(data[position + 1 : text_start], "little")
    raise InputError(path, "the pickle is cut short", COPY_AGAIN)


def _refusal(path: Path, data: bytes, position: int) -> InputError:
    """Stray bytes can look like any opcode, so only a pickle that is well formed to its end is called unsafe."""
    with suppress(ValueError, OverflowError), warnings.catch_warnings(action="ignore"):
        if _RUNS_CODE & {opcode.name for opcode, _, _ in pickletools.genops(data[position:])}:
            return UnsafePickleError(
                path,
                "the pickle is not plain data: loading it would run code",
                "PyTorch writes only plain data. Remove this file, and do not open it with other tools.",
            )
    return InputError(
        path, f"it is damaged, or is no Flight Recorder dump or memory snapshot (byte {position})", COPY_AGAIN
    )
