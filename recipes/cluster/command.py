import json
from pathlib import Path
from typing import Any

import click

from msprof_cli import limits
from msprof_cli.arguments import NUMBERS, TYPES
from msprof_cli.cli.options import INPUT, limit_option, worker_options
from msprof_cli.errors import InputError, MsprofError

from .modes import ALL, COMMUNICATION_MODES, MODES, ClusterOptions, UnsupportedError, check_supported


# Flags of the modes that we lack are let through, so that the message can name our nearest command.
@click.command(
    "cluster",
    short_help="Stand in for msprof-analyze, with its flags and files.",
    context_settings={"ignore_unknown_options": True, "allow_extra_args": True},
)
@click.option("-m", "--mode", default=ALL, metavar="MODE", help=f"{', '.join(MODES)} (default: {ALL}).")
@click.option("-d", "--profiling_path", type=INPUT, required=True, metavar="DIR", help="A folder of rank folders.")
@click.option(
    "-o",
    "--output_path",
    type=click.Path(path_type=Path, file_okay=False, readable=False),
    metavar="DIR",
    help="Results go to cluster_analysis_output/ under it (default: the input folder).",
)
@click.option("--export_type", default="db", metavar="db|text", help="A database (the default), or text files.")
@click.option("--rank_list", type=NUMBERS, help="Only these ranks, such as 0,1 (default: all).")
@click.option("--step_id", type=click.IntRange(min=-1), default=-1, metavar="N", help="Only this step (-1: all).")
@click.option("--baseline_profiling_path", type=INPUT, metavar="PATH", help="Calibration: the GPU's profile.")
@click.option(
    "--fuzzy_threshold",
    type=TYPES["fuzzy_threshold"],
    default=0.8,
    metavar="X",
    help="Calibration: how alike two names must be to match (default: 0.8).",
)
@click.option("--dump_intermediate_results", is_flag=True, help="Calibration: also write each side's own table.")
@click.option("--agent", is_flag=True, help="Print one JSON object in place of the text.")
@click.option("--force", is_flag=True, expose_value=False, help="Accepted; it changes nothing.")
@click.option("--parallel_mode", metavar="NAME", expose_value=False, help="Accepted; it changes nothing.")
@worker_options
@limit_option
@click.pass_context
def command(context: click.Context, /, agent: bool, raised_limits: list[tuple[str, int]], **options: Any) -> None:
    """Run five modes of `msprof-analyze cluster`, with the same flags, files, tables and columns.

    This is for scripts that exist, and for MindStudio Insight. `match`, `calibrate` and `modules` tell more.
    """
    try:
        check_supported(options["mode"], options["export_type"], context.args)
        from msprof_cli.words import printable

        with limits.overridden(dict(raised_limits)):
            written, warnings = _run(**options)
    except MsprofError as error:
        if agent:
            cause, remedy = _cause_and_remedy(error)
            _tell_agent(error.exit_status, {"error": cause}, remedy)
        raise
    for warning in warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)
    if agent:
        _tell_agent(0, {}, "")
    else:
        click.echo("\n".join(f"Wrote {printable(str(path))}" for path in written))


def _run(
    jobs: int | None, scheduler: str | None, scheduler_file: Path | None, step_id: int, **flags: Any
) -> tuple[list[Path], list[str]]:
    """Write the mode's files. Returns them, and the warnings."""
    from msprof_cli.executor import Workers

    workers = Workers(jobs, scheduler, scheduler_file)
    options = ClusterOptions(step_id=None if step_id == -1 else step_id, **flags)
    if options.mode in COMMUNICATION_MODES:
        from .communication import join_summaries

        return join_summaries(options, workers)
    from .recipe import tabulate_modules

    return tabulate_modules(options, workers)


def _cause_and_remedy(error: MsprofError) -> tuple[str, str]:
    if isinstance(error, InputError):
        return f"{error.source}: {error.cause}.", error.remedy
    if isinstance(error, UnsupportedError):
        return error.cause, error.remedy
    return str(error), ""


def _tell_agent(code: int, message: dict[str, str], suggestion: str) -> None:
    status = "error" if code else "success"
    reply = {"status": status, "code": code, "message": message, "suggestion": suggestion, "log_path": None}
    click.echo(json.dumps(reply))
