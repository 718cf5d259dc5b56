"""The letter that stands for a kernel, by the rules in letters.toml."""

import re
import tomllib
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

from msprof_cli.trace.kernels.categories import category_of, gist
from msprof_cli.trace.model import Kind

_TRITON_FUSION = re.compile(r"triton_(poi|red|per)_")


@cache
def _rules() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("letters.toml").read_text("utf-8"))


def _first_match(patterns: dict[str, str], text: str) -> str | None:
    return next((letter for letter, pattern in patterns.items() if re.search(pattern, text)), None)


@lru_cache(maxsize=1 << 16)
def letter_of(kernel: str, kind: int, op_type: str | None) -> str:
    rules, category = _rules(), category_of(kernel, kind, op_type)
    name = (op_type or gist(kernel))[:400].lower()
    letter = None
    if kind == Kind.COMPUTE:
        letter = _first_match(rules["triton" if _TRITON_FUSION.match(name) else "any"], name)
    # An attention kernel's template arguments name its options and epilogue, and would pass for a helper's name.
    text = name if op_type or category == "attention" else f"{name} {kernel[:1500].lower()}"
    letter = letter or _first_match(rules["within"].get(category, {}), text)
    return letter or str(rules["categories"].get(category, "_"))
