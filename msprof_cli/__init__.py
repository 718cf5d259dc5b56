"""Explain and guard the speed of PyTorch models moved from NVIDIA GPUs to Ascend NPUs.

The public names load on first use, so that `--help` and `msprof_cli.capture` do not import pandas.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.2.0"
__all__ = ["InputError", "MsprofError", "Report", "UsageError", "write"]
__all__ += ["advise", "calibrate", "history", "inspect", "kernels", "match", "memory", "modules", "timeline"]

if TYPE_CHECKING:
    from msprof_cli.errors import InputError, MsprofError, UsageError
    from msprof_cli.recipes.advise.recipe import advise
    from msprof_cli.recipes.calibrate.recipe import calibrate
    from msprof_cli.recipes.history.recipe import history
    from msprof_cli.recipes.inspect.recipe import inspect
    from msprof_cli.recipes.kernels.recipe import kernels
    from msprof_cli.recipes.match.recipe import match
    from msprof_cli.recipes.memory.recipe import memory
    from msprof_cli.recipes.modules.recipe import modules
    from msprof_cli.recipes.timeline.recipe import timeline
    from msprof_cli.report.model import Report
    from msprof_cli.report.output import write
else:
    # A type checker that saw this function would accept any name, even a misspelt one.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if name.endswith("Error"):
            home = "errors"
        else:
            home = {"Report": "report.model", "write": "report.output"}.get(name, f"recipes.{name}.recipe")
        return getattr(import_module(f"{__name__}.{home}"), name)
