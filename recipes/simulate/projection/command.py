from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from msprof_cli.cli.options import INPUT, profile_options, report_options

if TYPE_CHECKING:
    from msprof_cli.report.model import Report


@click.command("project", short_help="Say what a capture's step would take on another chip.")
@click.argument("profile", type=INPUT)
@click.option("--chip", required=True, metavar="CHIP", help="The chip to project onto, or a chip file.")
@click.option("--from-chip", metavar="CHIP", help="The capture's own chip, where the capture does not name it.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier projection.")
@profile_options
@report_options(folder=True)
def project(profile: Path, **options: Any) -> "Report":
    """Say what a step of PROFILE would take on another chip, module by module.

    PROFILE is any capture with shapes. With -o DIR, the projection is kept as a baseline for `calibrate`.
    """
    from .recipe import simulate_project

    return simulate_project(profile, **options)
