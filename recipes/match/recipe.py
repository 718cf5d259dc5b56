"""Pair communication across ranks, and name the rank at fault."""

from collections.abc import Iterable
from functools import partial
from os import PathLike
from pathlib import Path

from msprof_cli.arguments import DEFAULT_TOLERANCE, checked
from msprof_cli.catalogue import phrase
from msprof_cli.errors import InputError
from msprof_cli.exchanges.analysis import Analysis, JobDiagnosis, check_baseline_overlap
from msprof_cli.exchanges.load import find_dumps, find_references, load_jobs
from msprof_cli.exchanges.reasons import stage_imbalance
from msprof_cli.exchanges.window import choose_window
from msprof_cli.executor import Workers
from msprof_cli.notices import Notice, left_out, notice
from msprof_cli.readers.flight.dump import FLIGHT_RECORDER
from msprof_cli.readers.formats import ReadOptions
from msprof_cli.readers.ranks import RankPlan
from msprof_cli.report.model import Check, Report
from msprof_cli.rules.stragglers import WITHOUT_CULPRIT
from msprof_cli.trace.model import Need
from msprof_cli.words import spans

from .dot import render_dot
from .tables import count_reasons, make_summary, make_tables
from .view import verdict, view

# A thousand ranks can each have the same trouble, so only the first and the last few warnings are given.
_WARNINGS_AT_EACH_END = 6


def match(
    path: str | PathLike[str],
    *,
    baseline: str | PathLike[str] | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    ranks: Iterable[int] | str | None = None,
    steps: Iterable[int] | str | None = None,
    fail_on_findings: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    scheduler_file: str | PathLike[str] | None = None,
) -> Report:
    """Link each communication call under `path` to its partners, and find what went wrong first.

    `baseline` is an msprobe dump of a reference run; calls may differ from it by `tolerance`.
    """
    path, ranks, steps = Path(path), checked("ranks", ranks), checked("steps", steps)
    tolerance, gates = checked("tolerance", tolerance), checked("fail_on_findings", fail_on_findings)
    workers = Workers(checked("jobs", jobs), checked("scheduler", scheduler), checked("scheduler_file", scheduler_file))

    runs = find_dumps(path)
    references = {} if baseline is None else find_references(Path(baseline), path, runs)
    options = ReadOptions(Need.CALLS | Need.FRAMES | Need.WORK, steps=steps, tolerance=tolerance)
    loaded, errors = load_jobs([RankPlan(path, run, ranks) for run in runs.values()], options, references, workers)
    if not loaded:
        remedy = "Choose other --ranks or --steps."
        raise errors[0] if errors else InputError(path, "it has no dump of the chosen ranks and steps", remedy)

    diagnosis = JobDiagnosis([Analysis(job, tolerance) for job in loaded])
    findings = diagnosis.findings
    if steps is not None and not findings and not any(len(job) for job in loaded):
        raise InputError(path, f"it has no communication call in step {spans(steps)}", "Choose other --steps.")

    notices = [*map(left_out, errors), *diagnosis.notices()]
    if baseline is not None:
        notices += check_baseline_overlap(loaded[0], Path(baseline))
    if steps is not None and diagnosis.main.job.family == FLIGHT_RECORDER:
        notices.append(notice("steps_ignored"))
    notices = _shorten(notices)
    if diagnosis.is_simulated:
        notices.insert(0, notice("simulated_dumps"))

    tables = make_tables(diagnosis)
    summary = make_summary(diagnosis, stage_imbalance(diagnosis.timed.job, tables["stages"]))
    window = choose_window(
        diagnosis.main, next((finding for finding in findings if finding.kind not in WITHOUT_CULPRIT), None)
    )
    report = Report("match", summary, tables, notices=notices, findings=findings)
    report.view = partial(view, window, count_reasons(tables["calls"]))
    report.documents[".dot"] = partial(render_dot, window.calls)
    report.inputs = [file for run in runs.values() for file in run.files()]
    report.inputs += [file for source in references.values() for file in source.files]
    has_fault = any(finding.kind not in WITHOUT_CULPRIT for finding in findings)
    if gates and errors and not has_fault:
        report.checks = [Check("findings", "error", str(phrase("match_verdict.undecided", files=len(errors))))]
    else:
        report.checks = [Check("findings", "fail" if has_fault else "pass", str(verdict(report)), gates=bool(gates))]
    return report


def _shorten(notices: list[Notice]) -> list[Notice]:
    distinct = list({repr(warning): warning for warning in notices}.values())
    middle = slice(_WARNINGS_AT_EACH_END, -_WARNINGS_AT_EACH_END)
    if distinct[middle]:
        distinct[middle] = [notice("more_notices", count=len(distinct[middle]))]
    return distinct
