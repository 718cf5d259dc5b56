"""`msprof-cli match`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from msprof_cli.arguments import DEFAULT_TOLERANCE, TYPES
from msprof_cli.cli.options import INPUT, ranks_option, report_options, steps_option, worker_options

if TYPE_CHECKING:
    from msprof_cli.report.model import Report


@click.command("match", short_help="Pair communication across ranks, and name the rank at fault.")
@click.argument("path", type=INPUT)
@click.option("--baseline", type=INPUT, metavar="DUMP", help="An msprobe dump of a reference run to compare with.")
@click.option(
    "--tolerance",
    type=TYPES["tolerance"],
    default=DEFAULT_TOLERANCE,
    metavar="X",
    help=f"The relative difference from the baseline that is still no finding (default: {DEFAULT_TOLERANCE}).",
)
@click.option("--fail-on-findings", is_flag=True, help="Exit 1 if there is any finding.")
@ranks_option
@steps_option
@worker_options
@report_options(endings=(".dot",))
def command(path: Path, **options: Any) -> "Report":
    """Pair communication across ranks, and name the rank at fault.

    For a job that hangs, goes to NaN or runs slowly. PATH holds one dump for each rank: msprobe dumps, Flight Recorder
    dumps, Kineto traces, Ascend profiles or nsys exports.
    """
    from .recipe import match

    return match(path, **options)
