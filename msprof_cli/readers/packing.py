"""Dataclasses that hold arrays, as a zip with checksums. It is plain data, never a pickle."""

import os
from pathlib import Path
from typing import Any, TypeVar, get_origin
from zipfile import BadZipFile, ZipFile

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa

from msprof_cli.arrays import Array
from msprof_cli.columns import Columns, Names

ValueT = TypeVar("ValueT")
DAMAGE = (OSError, EOFError, BadZipFile, KeyError, ValueError, RuntimeError, OverflowError, msgspec.DecodeError)
_ROOT = "root.msgpack"
# A smaller array lies in the root, since each member of the zip takes time to open.
_MEMBER_FROM_BYTES = 1 << 16


class _PackedArray(msgspec.Struct, array_like=True):
    dtype: str
    length: int
    content: bytes | str | list[Any]
    """Its bytes, the name of the member that has them compressed, or its objects."""


def pack(value: object, path: Path) -> None:
    def as_plain_data(part: object) -> object:
        match part:
            case np.ndarray():
                return _pack_array(part, archive)
            case Columns():
                return len(part), part.stored_columns()
            case pd.DataFrame():
                return {name: (str(column.dtype), column.tolist()) for name, column in part.items()}
            case Path():
                return os.fsencode(part)
            case np.generic():
                return part.item()
        raise NotImplementedError(type(part))

    with ZipFile(path, "w") as archive:
        archive.writestr(_ROOT, msgspec.msgpack.encode(value, enc_hook=as_plain_data))


def unpack(path: Path, kind: type[ValueT]) -> ValueT:
    """Raises one of `DAMAGE` unless the file is whole."""

    def rebuild_column(plain: Any) -> object:
        if isinstance(plain, dict):
            return Names(_unpack_array(plain["codes"], archive), tuple(plain["texts"]))
        return _unpack_array(plain, archive) if isinstance(plain, list) else plain

    def rebuild(wanted: type, plain: Any) -> object:
        if wanted is Path:
            return Path(os.fsdecode(plain))
        if wanted is pd.DataFrame:
            return pd.DataFrame({name: pd.Series(values, dtype=dtype) for name, (dtype, values) in plain.items()})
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
