from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from msprof_cli.cli.options import INPUT, chip_option, profile_options, report_options

if TYPE_CHECKING:
    from msprof_cli.report.model import Report


@click.command("modules", short_help="Show device time per module, op and kernel.")
@click.argument("profile", type=INPUT)
@chip_option
@profile_options
@report_options(page=True)
def command(profile: Path, **options: Any) -> "Report":
    """Show where the device time of PROFILE goes: per module, op and kernel.

    PROFILE is a file, one rank's folder or a folder of ranks. With `-o baseline.json`, the report is stored as a
    baseline for `calibrate`.
    """
    from .recipe import modules

    return modules(profile, **options)
