from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from msprof_cli.cli.options import INPUT, mark_options, ranks_option, report_options, worker_options

if TYPE_CHECKING:
    from msprof_cli.report.model import Report


@click.command("inspect", short_help="Show what a capture holds, and what is missing.")
@click.argument("path", type=INPUT)
@ranks_option
@mark_options
@worker_options
@report_options()
def command(path: Path, **options: Any) -> "Report":
    """Show what the capture at PATH holds, what it lacks, and the capture option that would fill each hole.

    The report has no host names, user names or environment, so it is safe to share.
    """
    from .recipe import inspect

    return inspect(path, **options)
