"""Options that commands share, as decorators."""

import functools
import io
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from msprof_cli import limits
from msprof_cli.arguments import NUMBERS, PATH, TYPES, Assignment
from msprof_cli.errors import message_and_status
from msprof_cli.report import output
from msprof_cli.schema import table_names

if TYPE_CHECKING:
    from msprof_cli.report.model import Report

Callback = Callable[..., Any]
Decorator = Callable[[Callback], Callback]

INPUT = PATH


def _stacked(*decorators: Decorator) -> Decorator:
    return lambda function: functools.reduce(lambda inner, outer: outer(inner), reversed(decorators), function)


def report_options(*, endings: Sequence[str] = (), folder: bool = False, page: bool = False) -> Decorator:
    """Turn a function that returns a `Report` into a command body that prints it, writes it and exits with its status.

    `endings` lists the report's own `documents`. With `folder`, an `-o` path with no known ending is passed to the
    function as `folder`. With `page`, the function is told as `page` whether an HTML page is to be written.
    """
    kinds = ", ".join([*output.ENDINGS, *endings]) + (", or a folder for the profile" if folder else "")

    def decorate(function: Callable[..., "Report"]) -> Callback:
        @functools.wraps(function)
        def run(
            *,
            output_format: str,
            outputs: Sequence[Path],
            table: str | None,
            top: int | None,
            db: str | None,
            labels: Sequence[tuple[str, str]],
            raised_limits: Sequence[tuple[str, int]],
            **arguments: Any,
        ) -> None:
            if folder:
                folders = [path for path in outputs if path.suffix.lower() not in (*output.ENDINGS, *endings)]
                if len(folders) > 1:
                    raise click.UsageError("-o names more than one folder.")
                arguments["folder"] = folders[0] if folders else None
                outputs = [path for path in outputs if path not in folders]
            if page:
                arguments["page"] = any(path.suffix.lower() == ".html" for path in outputs)
            with _errors_in_junit(outputs, arguments):
                if declared_tables := table_names(_recipe_name()):
                    output.check_table(_recipe_name(), table, declared_tables)
                for path in outputs:
                    output.check_ending(path, endings)
                    output.check_not_input(path, [value for value in arguments.values() if isinstance(value, Path)])
                if db:
                    from msprof_cli.report.connection import parse_url

                    parse_url(db)  # A slip must not come to light only after a long run.
                _keep_names_in_python()
                with limits.overridden(dict(raised_limits)):
                    report = function(**arguments)
                # A plug-in declares no tables, and some depend on options.
                output.check_table(report.recipe, table, report.tables)
                for path in outputs:
                    output.write(report, path, table=table, top=top, labels=dict(labels))
                if db:
                    from msprof_cli.report.database import append_to_url

                    append_to_url(report, db, dict(labels))
                show(report, output_format, table, top)
            click.get_current_context().exit(report.exit_status)

        return _stacked(
            click.option(
                "--format",
                "output_format",
                type=click.Choice(list(output.FORMATS), case_sensitive=False),
                default="table",
                help="What stdout gets (default: table).",
            ),
            click.option(
                "-o",
                "--output",
                "outputs",
                type=click.Path(path_type=Path, dir_okay=folder, readable=False),
                multiple=True,
                metavar="PATH",
                help=f"Also write a file, chosen by its ending: {kinds}. Repeatable.",
            ),
            click.option("--table", metavar="NAME", help="Show this table alone; also the table for CSV and Parquet."),
            click.option(
                "--top",
                type=TYPES["top"],
                metavar="N",
                help="Show every table, with N rows each, in the terminal and Markdown; 0 for all rows "
                f"(default: up to {output.DEFAULT_TOP}).",
            ),
            click.option("--db", metavar="URL", help="Append the run to this SQL database (a SQLAlchemy URL)."),
            click.option("--label", "labels", type=Assignment(), multiple=True, help="Label the run in a database."),
            limit_option,
        )(run)

    return decorate


@contextmanager
def _errors_in_junit(outputs: Sequence[Path], arguments: Mapping[str, Any]) -> Iterator[None]:
    """A CI system shows whatever JUnit file it finds, so an error must not leave an earlier pass there."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        message = error.format_message() if isinstance(error, click.ClickException) else message_and_status(error)[0]
        inputs = [os.path.realpath(value) for value in arguments.values() if isinstance(value, Path)]
        for path in outputs:
            with suppress(OSError):  # The first error is the one to report.
                if path.suffix.lower() == ".xml" and os.path.realpath(path) not in inputs:
                    output.write_error(path, _recipe_name(), message)
        raise


def _keep_names_in_python() -> None:
    """For this command alone. Our text columns are many and short, so Arrow's cost for a call outweighs its gain."""
    import pandas as pd

    click.get_current_context().with_resource(pd.option_context("mode.string_storage", "python"))


def _recipe_name() -> str:
    """Such as `simulate model`: the running command's path, without the program's own name."""
    context = click.get_current_context()
    return context.command_path.removeprefix(context.find_root().command_path).strip()


def show(report: "Report", output_format: str, table: str | None, top: int | None) -> None:
    from msprof_cli.words import printable

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    # A reader that has seen enough (`| head`) must not change the verdict.
    with suppress(BrokenPipeError):
        try:
            output.show(report, output_format, table=table, top=top)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        for warning in report.warnings:
            click.echo(f"{click.style('Warning:', fg='yellow')} {printable(warning)}", err=True)
        for check in report.checks:
            if check.status == "error":
                click.echo(f"Error: {printable(check.message)}", err=True)


limit_option = click.option(
    "--limit",
    "raised_limits",
    type=Assignment(keys=list(limits.LIMITS), value=click.IntRange(min=1)),
    multiple=True,
    metavar="NAME=N",
    help=f"Change a limit: {', '.join(limits.LIMITS)}.",
)

chip_option = click.option(
    "--chip", metavar="CHIP", help="A chip or a chip file whose peaks to use, in place of the capture's own."
)
repro_option = click.option(
    "--repro", type=PATH, metavar="FILE.py", help="Write a script that times the slow shapes alone, with only torch."
)
ranks_option = click.option("--ranks", type=NUMBERS, help="Only these ranks, such as 0,2-5.")
steps_option = click.option("--steps", type=NUMBERS, help="Only these steps, by the capture's own numbers.")

mark_options = _stacked(
    click.option(
        "--structure",
        type=TYPES["structure"],
        help="Take modules from marks, or infer them from the kernels (default: auto, which infers where needed).",
    ),
    click.option(
        "--module-pattern",
        type=TYPES["module_pattern"],
        help="Only ranges that match are modules; a group in the pattern picks out the name.",
    ),
    click.option(
        "--domain", "domains", multiple=True, metavar="NAME", help="Take modules from this NVTX or MSTX domain."
    ),
    click.option(
        "--step-pattern", type=TYPES["step_pattern"], help="Ranges that match are steps; a group picks out the number."
    ),
)

worker_options = _stacked(
    click.option(
        "-j",
        "--jobs",
        type=TYPES["jobs"],
        metavar="N",
        help="Worker processes (default: what the job's cores and memory allow).",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Read ranks on this Dask cluster."),
    click.option("--scheduler-file", type=INPUT, metavar="FILE", help="The same, from Dask's scheduler file."),
)

profile_options = _stacked(
    ranks_option,
    steps_option,
    click.option("--kind", metavar="KIND", help="Only steps of this kind: prefill, decode, mixed, or a letter."),
    click.option("--instances", is_flag=True, help="Keep layers and other siblings of one class apart, by call order."),
    click.option("--depth", type=TYPES["depth"], metavar="N", help="Fold deeper modules into level N."),
    mark_options,
    worker_options,
    click.option("--skip-bad-ranks", is_flag=True, help="Go on without ranks that cannot be read, and list them."),
    click.option("--cache", type=PATH, metavar="DIR", help="Keep what was read, for later runs."),
)
