"""The `msprof-cli` group: it loads recipes on demand, and alone turns an error into a message and an exit status."""

import os
import sys
import traceback
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NoReturn

import click

from msprof_cli import __version__
from msprof_cli.errors import DEBUG_VARIABLE, MsprofError, UsageError, message_and_status, unwind_on_sigterm

__all__ = ["main", "unwind_on_sigterm"]

ENTRY_POINT_GROUP = "msprof_cli.recipes"
# Commands of msprof-analyze, and ours that answer the same question.
_IN_PLACE_OF = {
    "advisor": "`msprof-cli advise DIR`",
    "compare": "`msprof-cli calibrate --baseline BASELINE DIR`, or `msprof-cli memory --baseline BASELINE DIR`",
}


@cache
def _recipes() -> dict[str, EntryPoint]:
    # Ours come last, so that a plug-in cannot take over their names.
    found = sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.module.startswith("msprof_cli."))
    return {entry.name: entry for entry in found}


def _broken(name: str, error: BaseException) -> click.Command:
    def refuse(arguments: tuple[str, ...]) -> None:
        raise MsprofError(f"The recipe {name!r} cannot be loaded: {error!r}. Upgrade or remove its package.")

    return click.Command(
        name,
        callback=refuse,
        params=[click.Argument(["arguments"], nargs=-1)],
        help="(This recipe is broken; run it to see why.)",
        context_settings={"ignore_unknown_options": True},
    )


def _fail(message: str, status: int) -> NoReturn:
    from msprof_cli.words import printable

    if os.environ.get(DEBUG_VARIABLE):
        traceback.print_exc()
    click.echo("Error: " + "\n".join(map(printable, message.split("\n"))), err=True)
    sys.exit(status)


def _discard_stdout() -> None:
    """Keep Python from failing again when it flushes at exit."""
    if (stdout := sys.__stdout__) and stdout is sys.stdout:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stdout.fileno())


class RecipeGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(_recipes())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _recipes():
            return None
        try:
            command = _recipes()[cmd_name].load()
        except (Exception, SystemExit) as error:  # noqa: BLE001 - a plug-in may fail in any way
            return _broken(cmd_name, error)
        return command if isinstance(command, click.Command) else _broken(cmd_name, TypeError("not a click command"))

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if (name := args[0]) in _IN_PLACE_OF and name not in _recipes() and not ctx.resilient_parsing:
            raise UsageError(f"There is no command {name!r} here.\nThe nearest command is {_IN_PLACE_OF[name]}.")
        return super().resolve_command(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001 - users get a message, never a traceback
            if isinstance(error, OSError):
                _discard_stdout()
            _fail(*message_and_status(error))


@click.group(cls=RecipeGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="msprof-cli")
def main() -> None:
    """Explain and guard the speed of PyTorch models moved from NVIDIA GPUs to Ascend NPUs.

    \b
    Start with:  msprof-cli calibrate --baseline GPU_PROFILE NPU_PROFILE
    """
