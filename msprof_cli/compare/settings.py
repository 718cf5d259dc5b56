"""What the map and budget files have in common: TOML, with a version, and keys in any letter case."""

import re
from pathlib import Path
from typing import Any

from msprof_cli.errors import InputError
from msprof_cli.readers.files import read_toml


def read_settings(path: Path, newest_version: int) -> dict[str, Any]:
    settings = plain_keys(read_toml(path), path)
    stated = str(settings.pop("version", newest_version)).strip()
    if not (found := re.fullmatch(r"([1-9]\d{0,8})(\.0)?", stated)):
        cause = f"its version is {stated!r}, not a whole number from 1"
        raise InputError(path, cause, f"Write: version = {newest_version}")
    if (version := int(found[1])) > newest_version:
        raise InputError(path, f"it has version {version}, from a newer msprof-cli", "Upgrade msprof-cli.")
    return settings


def plain_keys(table: dict[str, Any], path: Path) -> dict[str, Any]:
    plain = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    if len(plain) < len(table):
        raise InputError(path, f"two of the keys {', '.join(table)} differ only in spelling", "Keep one of them.")
    return plain
