from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from msprof_cli.arguments import TYPES, Assignment
from msprof_cli.cli.options import report_options

if TYPE_CHECKING:
    from msprof_cli.report.model import Report


@click.command("history", short_help="Show a step's or a module's time across stored runs.")
@click.argument("database")
@click.option("--module", metavar="PATTERN", help="Follow the modules whose path ends like this; * and ? are wild.")
@click.option("--label", "having", type=Assignment(), multiple=True, help="Only runs with this label. Repeatable.")
@click.option("--recipe", type=TYPES["recipe"], help="Only runs of this command.")
@report_options()
def command(database: str, having: Sequence[tuple[str, str]], **options: Any) -> "Report":
    """Show the time per step across the runs of `calibrate` and `modules` in DATABASE.

    DATABASE is a file that `-o results.db` made, or the URL that `--db` was given.
    """
    from .recipe import history

    if len(dict(having)) < len(set(having)):
        raise click.UsageError("--label gives one key two values, and no run has both.")
    return history(database, labels=dict(having), **options)


# This command reads runs, so it lacks the shared options that store one.
command.params = [option for option in command.params if option.name not in ("db", "labels")]
command.callback = partial(command.callback, db=None, labels=())  # type: ignore[misc, arg-type]
