from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from msprof_cli.arguments import TYPES
from msprof_cli.cli.options import INPUT, chip_option, profile_options, report_options, repro_option

if TYPE_CHECKING:
    from msprof_cli.report.model import Report


@click.command("advise", short_help="Say what to try first, from one capture.")
@click.argument("profile", type=INPUT)
@click.option(
    "--what-if",
    type=TYPES["what_if"],
    multiple=True,
    help="Replay the step with some time multiplied, as in category:attention=0.5. The selector is host, device, "
    "transfer, rank:N, module:PATTERN, category:NAME or kernel:PATTERN. May be repeated.",
)
@chip_option
@profile_options
@repro_option
@report_options()
def command(profile: Path, **options: Any) -> "Report":
    """Say what to try first to speed up PROFILE, the largest gain first.

    Each item has what a step would gain, the evidence, the place, and a next step.
    """
    from .recipe import advise

    return advise(profile, **options)
