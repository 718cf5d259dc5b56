"""Pair communication across ranks, and name the rank at fault."""

from collections.abc import Iterable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from msprof_cli.errors import InputError, UsageError
from msprof_cli.executor import Workers
from msprof_cli.readers.calls.discover import FLIGHT_RECORDER, MSPROBE, find_dumps
from msprof_cli.report.formatting import counted, spans
from msprof_cli.report.model import Check, Report
from msprof_cli.trace.calls import NONE

from .analysis import Analysis, analyse
from .command import DEFAULT_TOLERANCE
from .dot import render_dot
from .findings import Finding
from .links import link_table
from .load import load
from .tables import calls_table, findings_table, ranks_table
from .view import verdict, view
from .window import window_table

_MOST_WARNINGS = 12


def match(
    path: str | PathLike[str],
    *,
    baseline: str | PathLike[str] | None = None,
    tolerance: float = DEFAULT_TOLERANCE,
    ranks: Iterable[int] | None = None,
    steps: Iterable[int] | None = None,
    fail_on_findings: bool = False,
    workers: Workers = Workers(),  # noqa: B008 - it is frozen
) -> Report:
    """Link each communication call under `path` to its partners, and find what went wrong first.

    `baseline` is an msprobe dump of a reference run; calls may differ from it by `tolerance`.
    """
    if not 0 <= tolerance <= 1:
        raise UsageError("--tolerance is a relative difference, from 0 to 1.")
    path = Path(path)
    chosen_ranks, chosen_steps = (None if numbers is None else frozenset(numbers) for numbers in (ranks, steps))
    found = find_dumps(path, chosen_steps, None if baseline is None else Path(baseline), tolerance)
    if baseline is not None and MSPROBE not in found:
        raise InputError(path, "it has no msprobe dump to compare with the baseline", "Leave out --baseline.")
    analyses, errors = [], list[InputError]()
    for source, items in found.items():
        job, unreadable = load(source, items, chosen_ranks, chosen_steps, workers)
        errors += unreadable
        analyses += [] if job is None else [analyse(job, tolerance)]
    if not analyses:
        raise errors[0] if errors else InputError(path, "it has no dump of the chosen ranks", "Choose other --ranks.")

    main, findings = _combine(analyses)
    _require_something(path, analyses, findings, chosen_steps)
    report = _report(main, analyses, findings)
    if baseline is not None:
        _require_overlap(Path(baseline), analyses[0], report)
    if chosen_steps is not None and main.job.source == FLIGHT_RECORDER:
        report.warnings.append("Flight Recorder knows no steps, so --steps has no effect on its dumps.")
    report.warnings = _shortened([*(f"Left out {error.source}: {error.cause}." for error in errors), *report.warnings])
    if report.summary["simulated"]:
        report.warnings.insert(0, "This input is simulated, not measured.")
    report.inputs += [Path(error.source) for error in errors]
    report.checks = [Check("findings", "fail" if findings and fail_on_findings else "pass", verdict(report))]
    return report


def _combine(analyses: Sequence[Analysis]) -> tuple[Analysis, list[Finding]]:
    """Faults come from the most telling kind of dump that shows any, and the calls are that kind's."""
    faulty = next((analysis for analysis in analyses if analysis.faults), None)
    slow = next((analysis for analysis in analyses if analysis.slowness), None)
    main = faulty or slow or next((analysis for analysis in analyses if len(analysis.job)), analyses[0])
    for other in analyses:
        if faulty and other is not faulty and other.faults and other.faults[0].ranks == faulty.faults[0].ranks:
            faulty.faults[0].details.append(f"The {other.job.source.label} point the same way.")
    return main, [*(faulty.faults if faulty else ()), *(slow.slowness if slow else ())]


def _require_something(
    path: Path, analyses: Sequence[Analysis], findings: Sequence[Finding], steps: frozenset[int] | None
) -> None:
    if steps is not None and not findings and not any(len(analysis.job) for analysis in analyses):
        raise InputError(path, f"it has no communication call in step {spans(steps)}", "Choose other --steps.")


def _require_overlap(baseline: Path, analysis: Analysis, report: Report) -> None:
    job = analysis.job
    uncompared = [rank for rank, dump in job.dumps.items() if not dump.compared]
    if job.source != MSPROBE or len(uncompared) == len(job.dumps):
        remedy = "Dump the same steps and ranks of the same job in both runs."
        raise InputError(baseline, "it has no record in common with the run", remedy)
    has_values = ~(np.isnan(job["sent_max"]) & np.isnan(job["received_max"]))
    if unknown := int((has_values & np.isnan(job["precision_index"])).sum()):
        report.warnings.append(f"The baseline lacks {counted(unknown, 'call')} of this run; their index is null.")


def _report(main: Analysis, analyses: Sequence[Analysis], findings: Sequence[Finding]) -> Report:
    timed = next((analysis for analysis in analyses if analysis.links is not None and len(analysis.links)), main)
    tables = {
        "calls": calls_table(main),
        "findings": findings_table(findings),
        "ranks": ranks_table(main),
        "links": link_table(main.job) if timed.links is None else timed.links,
    }
    window = window_table(main, findings[0] if findings else None)
    report = Report("match", _summary(main, analyses, findings), tables, view=partial(view, window))
    report.documents[".dot"] = partial(render_dot, window)
    report.inputs = [file for analysis in analyses for dump in analysis.job.dumps.values() for file in dump.files]
    shown = [analysis for analysis in analyses if analysis is main or analysis.slowness]
    report.warnings = [warning for analysis in shown for warning in analysis.job.warnings]
    if not len(main.job):
        hint = " msprobe records none at level L0, nor DDP's own." if main.job.source == MSPROBE else ""
        report.warnings.append(f"The {main.job.source.label} hold no communication call.{hint}")
    return report


def _summary(main: Analysis, analyses: Sequence[Analysis], findings: Sequence[Finding]) -> dict[str, Any]:
    job, sizes = main.job, main.exchanges.size
    indexes = job["precision_index"][~np.isnan(job["precision_index"])]
    others = [analysis.job.source.label for analysis in analyses if analysis is not main]
    return {
        "source": job.source.name,
        "sources": [job.source.label + (" (shown)" if others else ""), *others],
        "ranks": list(job.dumps),
        "world_size": job.world_size,
        "steps": [step for step in np.unique(job["step"]).tolist() if step != NONE],
        "calls": len(job),
        "exchanges": int((sizes > 1).sum()),
        "unmatched": int((sizes == 1).sum()),
        "findings": len(findings),
        "culprits": findings[0].ranks if findings else [],
        "max_precision_index": float(indexes.max()) if len(indexes) else None,
        "simulated": any(dump.simulated for analysis in analyses for dump in analysis.job.dumps.values()),
    }


def _shortened(warnings: Iterable[str]) -> list[str]:
    """A thousand ranks can each have the same trouble."""
    distinct = list(dict.fromkeys(warnings))
    if len(distinct) <= _MOST_WARNINGS:
        return distinct
    half = _MOST_WARNINGS // 2
    return [*distinct[:half], f"{counted(len(distinct) - 2 * half, 'more warning')} left out.", *distinct[-half:]]
