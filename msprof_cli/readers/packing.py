"""Dataclasses that hold tables, as a zip of Arrow streams. It is plain data, never a pickle, and has checksums."""

import os
from pathlib import Path
from typing import Any, TypeVar
from zipfile import BadZipFile, ZipFile

import msgspec
import numpy as np
import numpy.typing as npt
import pandas as pd
import pyarrow as pa

from msprof_cli.arrays import coded, codes_of, texts_of

ValueT = TypeVar("ValueT")
DAMAGE = (OSError, EOFError, BadZipFile, KeyError, ValueError, RuntimeError, OverflowError, msgspec.DecodeError)
_ROOT = "root.msgpack"
_COMPRESSED = pa.ipc.IpcWriteOptions(compression="lz4")


class _PackedColumn(msgspec.Struct, array_like=True):
    dtype: str
    listed: list[Any] | None = None
    """The values that are not in the Arrow stream: objects, or the one number of a constant column."""
    texts: list[str] | None = None
    """Where the numbers are codes, what they stand for."""


class _PackedTable(msgspec.Struct):
    length: int
    columns: dict[str, _PackedColumn]
    stream: str | None


def pack(value: object, path: Path) -> None:
    def plain(own: object) -> object:
        if isinstance(own, pd.DataFrame):
            return _packed_table(own, archive)
        if isinstance(own, Path):
            return os.fsencode(own)
        if isinstance(own, np.generic):
            return own.item()
        raise NotImplementedError(type(own))

    with ZipFile(path, "w") as archive:
        archive.writestr(_ROOT, msgspec.msgpack.encode(value, enc_hook=plain))


def unpack(path: Path, kind: type[ValueT]) -> ValueT:
    """Raises one of `DAMAGE` unless the file is whole."""

    def rebuilt(wanted: type, plain: Any) -> object:
        if wanted is pd.DataFrame:
            return _unpacked_table(msgspec.convert(plain, _PackedTable), archive)
        return Path(os.fsdecode(plain))

    with ZipFile(path) as archive:
        return msgspec.msgpack.decode(archive.read(_ROOT), type=kind, dec_hook=rebuilt)


def _packed_table(rows: pd.DataFrame, archive: ZipFile) -> _PackedTable:
    columns, arrays = {}, {}
    for name in rows.columns:
        column = rows[name]
        is_coded = isinstance(column.dtype, pd.CategoricalDtype)
        if not is_coded and not (isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf"):
            columns[name] = _PackedColumn(str(column.dtype), column.tolist())
            continue
        numbers = codes_of(column) if is_coded else column.to_numpy()
        is_constant = numbers.strides == (0,) or len(numbers) < 2
        listed = numbers[:1].tolist() if is_constant else None
        columns[name] = _PackedColumn(str(numbers.dtype), listed, texts_of(column) if is_coded else None)
        if not is_constant:
            arrays[name] = numbers
    if not arrays:
        return _PackedTable(len(rows), columns, None)
    stream, batch = f"{len(archive.filelist)}.arrows", pa.record_batch(arrays)
    with (
        archive.open(stream, "w", force_zip64=True) as file,
        pa.ipc.new_stream(file, batch.schema, options=_COMPRESSED) as writer,
    ):
        writer.write(batch)
    return _PackedTable(len(rows), columns, stream)


def _unpacked_table(table: _PackedTable, archive: ZipFile) -> pd.DataFrame:
    batch: Any = table.stream and pa.ipc.open_stream(archive.read(table.stream)).read_next_batch()

    def numbers(name: str, column: _PackedColumn) -> npt.NDArray[Any]:
        if column.listed is None:
            return np.asarray(batch[name].to_numpy(zero_copy_only=False))
        return np.broadcast_to(np.array(column.listed, column.dtype), table.length)

    def values(name: str, column: _PackedColumn) -> Any:
        if column.texts is not None:
            return coded(numbers(name, column), tuple(column.texts))
        if column.listed is not None and len(column.listed) == table.length:
            return pd.Series(column.listed, dtype=column.dtype)
        return numbers(name, column)

    return pd.DataFrame({name: values(name, column) for name, column in table.columns.items()}, copy=False)
