"""Explain and guard the speed of PyTorch models moved from NVIDIA GPUs to Ascend NPUs.

The public names load on first use, so that `--help` and `msprof_cli.capture` do not import pandas.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from msprof_cli.errors import InputError, MsprofError, UsageError
    from msprof_cli.report.model import Report
    from msprof_cli.report.output import write

__version__ = "0.1.0"
__all__ = ["InputError", "MsprofError", "Report", "UsageError", "write"]

_RECIPES = ("advise", "calibrate", "history", "inspect", "kernels", "match", "memory", "modules", "timeline")
_HOMES = {
    **dict.fromkeys(("InputError", "MsprofError", "UsageError"), "errors"),
    "Report": "report.model",
    "write": "report.output",
    **{name: f"recipes.{name}.recipe" for name in _RECIPES},
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
