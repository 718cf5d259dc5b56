"""What the map and budget files have in common: TOML, with a version, and keys in any letter case."""

from pathlib import Path
from typing import Any

from msprof_cli.errors import InputError
from msprof_cli.readers.files import read_toml


def read_settings(path: Path, newest_version: int) -> dict[str, Any]:
    settings = plain_keys(read_toml(path), path)
    version = settings.pop("version", newest_version)
    if type(version) is not int or version < 1:
        raise InputError(
            path, f"its version is {version!r}, not a whole number from 1", f"Write: version = {newest_version}"
        )
    if version > newest_version:
        raise InputError(path, f"it has version {version}, from a newer msprof-cli", "Upgrade msprof-cli.")
    return settings


def plain_keys(table: dict[str, Any], path: Path) -> dict[str, Any]:
    plain = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    if len(plain) < len(table):
        raise InputError(path, f"two of the keys {', '.join(table)} differ only in spelling", "Keep one of them.")
    return plain
