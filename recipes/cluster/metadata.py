"""What a rank recorded about its job: the sizes of its parallelism, and its process groups."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec

from msprof_cli.errors import InputError
from msprof_cli.readers.files import COPY_AGAIN, read_bytes, reading

from .rank_folders import RankFolder

ShapeT = TypeVar("ShapeT")


class NamedGroup(msgspec.Struct):
    group_name: str = ""
    """Its role, such as pp."""
    global_ranks: list[int] = []


class JobMetadata(msgspec.Struct):
    distributed_args: dict[str, Any] | None = None
    parallel_group_info: dict[str, NamedGroup] = {}


def decoded(path: Path, data: bytes | str, shape: type[ShapeT]) -> ShapeT:
    try:
        with reading(path):
            return msgspec.json.decode(data, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(path, f"it is cut short, or is not what the profiler writes ({error})", COPY_AGAIN) from error


def read_json(path: Path, shape: type[ShapeT]) -> ShapeT:
    return decoded(path, read_bytes(path).removeprefix(b"\xef\xbb\xbf"), shape)


def read_metadata(folder: RankFolder) -> JobMetadata:
    path = folder.files.get("profiler_metadata.json")
    return read_json(path, JobMetadata) if path else JobMetadata()


def group_hash(name: str) -> str:
    """The number by which HCCL's summaries know a group: two 32-bit polynomial hashes of its name, side by side."""
    high, low = (
        sum(ord(letter) * pow(base, power, 2**32) for power, letter in enumerate(reversed(name))) % 2**32
        for base in (29, 131)
    )
    return str(high * 2**32 + low)
