from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from msprof_cli.cli.options import INPUT, chip_option, profile_options, report_options

if TYPE_CHECKING:
    from msprof_cli.report.model import Report


@click.command("advise", short_help="Say what to try first, from one capture.")
@click.argument("profile", type=INPUT)
@chip_option
@profile_options
@report_options()
def command(profile: Path, **options: Any) -> "Report":
    """Say what to try first to speed up PROFILE, the costliest first.

    Each item has its cost for a step, the evidence, the place, and a next step.
    """
    from .recipe import advise

    return advise(profile, **options)
