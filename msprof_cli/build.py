"""Telling one build of msprof-cli from another, which the version number does not: every commit may be installed."""

import hashlib
from functools import cache
from pathlib import Path


@cache
def fingerprint() -> str:
    """A digest of the code and rules that decide what a worker returns."""
    package = Path(__file__).parent
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*")):
        # In a clone the recipes lie outside the package, and a clone must equal the wheel that was built from it.
        if path.suffix in (".py", ".toml") and path.relative_to(package).parts[0] != "recipes":
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
