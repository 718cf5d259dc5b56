from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from msprof_cli.arguments import TYPES
from msprof_cli.cli.options import INPUT, profile_options, report_options

if TYPE_CHECKING:
    from msprof_cli.report.model import Report


@click.command("memory", short_help="Show the peak of device memory, and who holds it.")
@click.argument("profile", type=INPUT)
@click.option("--baseline", type=INPUT, metavar="PROFILE", help="A capture, or this command's JSON, to compare with.")
@click.option(
    "--max-ratio", type=TYPES["max_ratio"], metavar="R", help="Exit 1 if the peak is over R times the baseline's."
)
@click.option(
    "--budget", type=INPUT, metavar="FILE", help="Exit 1 if the peak is over a limit under [memory] in this file."
)
@profile_options
@report_options()
def command(profile: Path, **options: Any) -> "Report":
    """Show the peak of device memory in PROFILE, what it is for, and who holds it.

    PROFILE is a memory snapshot, or a capture with profile_memory=True; or a folder of either.
    """
    from .recipe import memory

    return memory(profile, **options)
