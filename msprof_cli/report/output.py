"""Choosing a writer by format or file ending. Writers are imported on use, since several are slow to load."""

import re
import sys
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING

from msprof_cli.arguments import checked
from msprof_cli.atomic import replacing
from msprof_cli.errors import OutputError, UsageError
from msprof_cli.schema import declared

if TYPE_CHECKING:
    import pandas as pd

    from msprof_cli.report.model import Report

DEFAULT_TOP = 15
ENDINGS = (".json", ".csv", ".md", ".xlsx", ".html", ".xml", ".parquet", ".db")
FORMATS = {"table": "", "json": ".json", "csv": ".csv", "markdown": ".md"}
_JUNIT_START = re.compile(rb"\s*(<\?xml[^>]*>\s*)?<testsuite")
_JUNIT_START_BYTES = 256  # The declaration and the first tag fit in so many.


def show(report: "Report", output_format: str, *, table: str | None = None, top: int | None = None) -> None:
    """Write the report to stdout. Without `top`, the terminal and Markdown get their brief forms."""
    if sys.stdout is None:  # The shell closed it.
        return
    if output_format == "table":
        from msprof_cli.report.terminal import print_report

        print_report(_for_a_terminal(report, table), DEFAULT_TOP if top is None else top, briefly=top is None)
    else:
        sys.stdout.writelines(_text(report, FORMATS[output_format], table, top))
    sys.stdout.flush()


def write(
    report: "Report",
    path: str | Path,
    *,
    table: str | None = None,
    top: int | None = None,
    labels: Mapping[str, str] | None = None,
) -> None:
    """Write the report in the format that the ending of `path` names. A database is added to; others are replaced."""
    path, top = Path(path), DEFAULT_TOP if top is None else checked("top", top)
    ending = path.suffix.lower()
    check_ending(path, report.documents)
    check_not_input(path, report.inputs)
    if ending == ".db":
        from msprof_cli.report.connection import file_url
        from msprof_cli.report.database import append_to_url

        append_to_url(report, file_url(path), labels or {})
        return
    with replacing(path) as scratch:
        if ending == ".xlsx":
            from msprof_cli.report.xlsx import write_xlsx

            write_xlsx(report, scratch)
        elif ending == ".parquet":
            from msprof_cli.report.writers import write_parquet

            write_parquet(report, _chosen_table(report, table), scratch)
        else:
            with scratch.open("w", encoding="utf-8", errors="replace", newline="") as file:
                file.writelines(_text(report, ending, table, top))


def write_error(path: Path, recipe: str, message: str) -> None:
    """As a JUnit file. If not even that can be written, the earlier file goes, so that no pass is left in its place."""
    from msprof_cli.report.model import Check, Report

    # Which files are inputs is not known after an error, but a JUnit file is none.
    if path.exists() and not _is_junit_or_empty(path):
        return
    try:
        write(Report(recipe, checks=[Check("run", "error", message.replace("\n", " "))]), path)
    except (OutputError, MemoryError):
        path.resolve().unlink(missing_ok=True)


def _is_junit_or_empty(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_JUNIT_START_BYTES)
    return not head or _JUNIT_START.match(head) is not None


def check_ending(path: Path, extra: Iterable[str] = ()) -> None:
    known = (*ENDINGS, *extra)
    if path.suffix.lower() not in known:
        raise UsageError(f"{path}: the ending chooses the format, and must be one of {', '.join(known)}.")


def check_table(recipe: str, name: str | None, known: Collection[str]) -> None:
    if name is None or name in known:
        return
    offered = [table for table in known if not declared(recipe, table).is_internal]
    nearest = get_close_matches(name.lower(), offered, 1)
    remedy = f"Did you mean {nearest[0]}?" if nearest else f"This report has: {', '.join(offered) or 'none'}."
    raise UsageError(f"There is no table {name!r}. {remedy}")


def check_not_input(path: Path, inputs: Iterable[Path]) -> None:
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise UsageError(f"{path} is also an input, and inputs are never changed. Choose another output path.")


def _text(report: "Report", ending: str, table: str | None, top: int | None) -> Iterable[str]:
    from msprof_cli.report import writers

    match ending:
        case ".json":
            return writers.render_json(report)
        case ".csv":
            return writers.render_csv(_chosen_table(report, table))
        case ".md":
            return writers.render_markdown(_narrow_to(report, table), DEFAULT_TOP if table and top is None else top)
        case ".xml":
            return writers.render_junit(report)
        case ".html":
            from msprof_cli.report.html.page import render_html

            return render_html(report.recipe, report.blocks(), report.warnings)
    return [report.documents[ending](report)]


def _chosen_table(report: "Report", table: str | None) -> "pd.DataFrame":
    name = table or next(iter(report.tables), "")
    check_table(report.recipe, name, report.tables)
    return report.tables[name]


def _narrow_to(report: "Report", table: str | None) -> "Report":
    return report if table is None else type(report)(report.recipe, tables={table: _chosen_table(report, table)})


def _for_a_terminal(report: "Report", table: str | None) -> "Report":
    from msprof_cli.report.plain_tables import fitting_table

    if table is None:
        return report
    blocks = fitting_table(report.recipe, table, _chosen_table(report, table))
    return type(report)(report.recipe, view=lambda _: blocks)
