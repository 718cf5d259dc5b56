from pathlib import Path
from typing import Any

import click

from msprof_cli import limits
from msprof_cli.arguments import TYPES
from msprof_cli.cli.options import INPUT, limit_option, profile_options, show
from msprof_cli.report.output import DEFAULT_TOP


@click.command("timeline", short_help="Put one or two profiles on one timeline, for Perfetto.")
@click.argument("profile", type=INPUT)
@click.option("--baseline", type=INPUT, metavar="PROFILE", help="A capture to lay above it.")
@click.option("--baseline-ranks", type=TYPES["baseline_ranks"], help="Other ranks for the baseline, or all.")
@click.option("--baseline-steps", type=TYPES["baseline_steps"], help="Other steps for the baseline, or all.")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path, dir_okay=False, readable=False),
    required=True,
    metavar="PATH",
    help="The .json or .json.gz file to write.",
)
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["table", "json"], case_sensitive=False),
    default="table",
    help="How stdout lists the steps (default: table).",
)
@profile_options
@limit_option
def command(
    profile: Path, output: Path, output_format: str, raised_limits: list[tuple[str, int]], **options: Any
) -> None:
    """Write PROFILE, under a baseline if given, as a Chrome trace for Perfetto or MindStudio Insight.

    It has the modules, kernels and idle gaps of one typical step of each kind, on up to 8 ranks. --steps and --ranks
    choose others.
    """
    from .recipe import timeline

    with limits.overridden(dict(raised_limits)):
        report = timeline(profile, output, **options)
    show(report, output_format, None, DEFAULT_TOP)
