from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from msprof_cli.arguments import TYPES
from msprof_cli.cli.options import INPUT, profile_options, report_options, repro_option

if TYPE_CHECKING:
    from msprof_cli.report.model import Report


@click.command("calibrate", short_help="Compare two profiles module by module, and gate the difference.")
@click.argument("candidate", type=INPUT)
@click.option("--baseline", type=INPUT, required=True, help="The profile, or stored baseline, to compare against.")
@click.option(
    "--fuzzy-threshold",
    type=TYPES["fuzzy_threshold"],
    default=0.8,
    metavar="SCORE",
    help="How alike two module names must be to match, from 0 to 1 (default: 0.8).",
)
@click.option("--map", "map_file", type=INPUT, metavar="FILE", help="A TOML file of modules to match by hand.")
@click.option(
    "--max-ratio",
    type=TYPES["max_ratio"],
    metavar="R",
    help="Exit 1 if a step takes more than R times the baseline's, beyond the noise.",
)
@click.option(
    "--metric",
    type=TYPES["metric"],
    help="The time that --max-ratio limits (default: both).",
)
@click.option(
    "--per-rank/--no-per-rank",
    default=None,
    help="Hold each rank to the limit on the step, which is the default, or only their mean.",
)
@click.option("--allow-different-work", is_flag=True, help="Give a verdict even if the two sides do different work.")
@click.option("--budget", type=INPUT, metavar="FILE", help="A TOML file of limits per module or category.")
@click.option(
    "--min-matched",
    type=TYPES["min_matched"],
    metavar="SHARE",
    help="Exit 3 if less than this share of module time is matched, from 0 to 1.",
)
@click.option(
    "--min-covered",
    type=TYPES["min_covered"],
    metavar="SHARE",
    help="Exit 3 if modules hold less than this share of either side's device time.",
)
@click.option(
    "--baseline-ranks",
    type=TYPES["baseline_ranks"],
    help="The baseline's ranks, or all, where they differ from --ranks.",
)
@click.option(
    "--baseline-steps",
    type=TYPES["baseline_steps"],
    help="The baseline's steps, or all, where they differ from --steps.",
)
@click.option("--baseline-kind", metavar="KIND", help="The kind of the baseline's steps, or all, if not --kind.")
@click.option("--chip", metavar="CHIP", help="The candidate's chip or chip file, in place of the capture's own.")
@click.option("--baseline-chip", metavar="CHIP", help="The same for the baseline.")
@profile_options
@repro_option
@report_options(page=True)
def command(baseline: Path, candidate: Path, **options: Any) -> "Report":
    """Show which modules and causes account for the difference between a baseline and CANDIDATE.

    Each side is a file, one rank's folder or a folder of ranks, from either vendor. Figures are per step.
    """
    from .recipe import calibrate

    return calibrate(baseline, candidate, **options)
