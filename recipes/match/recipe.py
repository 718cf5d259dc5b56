"""Pair communication across ranks, and name the rank at fault."""

from collections.abc import Iterable, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from msprof_cli.arguments import DEFAULT_TOLERANCE, checked
from msprof_cli.errors import InputError
from msprof_cli.exchanges.analysis import Analysis
from msprof_cli.exchanges.job import Job
from msprof_cli.exchanges.links import link_table
from msprof_cli.exchanges.load import load
from msprof_cli.exchanges.reasons import Rereader
from msprof_cli.executor import Workers
from msprof_cli.findings import Finding
from msprof_cli.notices import Notice, counted_notices, left_out, notice
from msprof_cli.readers.ascend.folders import ASCEND
from msprof_cli.readers.chrome_formats import KINETO
from msprof_cli.readers.discover import find_runs
from msprof_cli.readers.flight.dump import FLIGHT_RECORDER
from msprof_cli.readers.formats import Family, ReadOptions, Run, Source
from msprof_cli.readers.msprobe.folders import MSPROBE
from msprof_cli.readers.ranks import RankPlan
from msprof_cli.report.model import Check, Report
from msprof_cli.trace.calls import NONE
from msprof_cli.trace.model import Need
from msprof_cli.words import counted, spans

from .dot import render_dot
from .tables import calls_table, findings_table, ranks_table
from .view import verdict, view
from .window import window_table

_MOST_WARNINGS = 12
# These tell the most about a fault, so they are looked at first.
_TELLING = (MSPROBE, FLIGHT_RECORDER, KINETO, ASCEND)
_NO_MSPROBE_CALLS = "msprobe records none at level L0, nor DDP's own."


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
    runs = _runs_under(path)
    references = {} if baseline is None else _references(Path(baseline), path, runs)

    def options(source: Source) -> ReadOptions:
        reference = references.get(source.rank)
        reference = reference.absolute() if reference and workers.is_remote else reference
        return ReadOptions(Need.CALLS | Need.FRAMES, steps=steps, reference=reference, tolerance=tolerance)

    analyses, errors = [], list[InputError]()
    for run in runs.values():
        job, unreadable = load(RankPlan(path, run, ranks), options, steps, workers)
        errors += unreadable
        analyses += [] if job is None else [Analysis(job, tolerance, Rereader(path, steps, workers))]
    if not analyses:
        remedy = "Choose other --ranks or --steps."
        raise errors[0] if errors else InputError(path, "it has no dump of the chosen ranks and steps", remedy)
    main, findings = _combine(analyses)
    if steps is not None and not findings and not any(len(analysis.job) for analysis in analyses):
        raise InputError(path, f"it has no communication call in step {spans(steps)}", "Choose other --steps.")

    notices = [*map(left_out, errors), *_notices(main, analyses)]
    if baseline is not None:
        notices += _overlap_notices(Path(baseline), analyses[0].job)
    if steps is not None and main.job.family == FLIGHT_RECORDER:
        notices.append(notice("steps_ignored"))
    report = _report(main, analyses, findings, _shortened(notices))
    report.inputs = [file for run in runs.values() for file in run.files()]
    report.inputs += [file for source in references.values() for file in source.files]
    report.checks = [Check("findings", "fail" if findings else "pass", verdict(report), gates=bool(gates))]
    if gates and errors and not findings:
        message = (
            f"No fault was found, but {counted(len(errors), 'file')} could not be read, and the fault may lie there."
        )
        report.checks = [Check("findings", "error", message)]
    return report


def _runs_under(path: Path) -> dict[Family, Run]:
    runs = find_runs(path)
    if not runs:
        kinds = "msprobe dumps, Flight Recorder dumps, Kineto traces, Ascend profiles or nsys exports"
        raise InputError(path, "no record of communication was found there", f"Pass a folder of {kinds}.")
    return {family: runs[family] for family in (*_TELLING, *runs) if family in runs}


def _references(baseline: Path, path: Path, runs: dict[Family, Run]) -> dict[int | None, Source]:
    """The baseline's dumps by rank."""
    if MSPROBE not in (found := find_runs(baseline)):
        raise InputError(baseline, "no msprobe dump was found there", "Pass the folder that holds step<N>/rank<N>/.")
    if MSPROBE not in runs:
        raise InputError(path, "it has no msprobe dump to compare with the baseline", "Leave out --baseline.")
    return {source.rank: source for source in found[MSPROBE].sources}


def _combine(analyses: Sequence[Analysis]) -> tuple[Analysis, list[Finding]]:
    """Faults come from the most telling kind of dump that shows any, and the calls are that kind's."""
    faulty = next((analysis for analysis in analyses if analysis.faults), None)
    slow = next((analysis for analysis in analyses if analysis.slowness), None)
    main = faulty or slow or next((analysis for analysis in analyses if len(analysis.job)), analyses[0])
    for other in analyses:
        if faulty and other is not faulty and other.faults and other.faults[0].ranks == faulty.faults[0].ranks:
            faulty.faults[0].evidence.append(f"The {other.job.family.label} point the same way.")
    return main, [*(faulty.faults if faulty else ()), *(slow.slowness if slow else ())]


def _notices(main: Analysis, analyses: Sequence[Analysis]) -> list[Notice]:
    notices = [one for analysis in analyses if analysis is main or analysis.slowness for one in analysis.job.notices]
    if not len(main.job):
        hint = _NO_MSPROBE_CALLS if main.job.family == MSPROBE else None
        notices.append(notice("no_calls", dumps=main.job.family.label, remedy=hint))
    return notices


def _overlap_notices(baseline: Path, job: Job) -> list[Notice]:
    if not any(dump.compared for dump in job.dumps.values()):
        remedy = "Dump the same steps and ranks of the same job in both runs."
        raise InputError(baseline, "it has no record in common with the run", remedy)
    has_values = ~(np.isnan(job["sent_max"]) & np.isnan(job["received_max"]))
    return counted_notices(baseline_lacks_calls=(has_values & np.isnan(job["precision_index"])).sum())


def _report(main: Analysis, analyses: Sequence[Analysis], findings: Sequence[Finding], notices: list[Notice]) -> Report:
    timed = next((analysis for analysis in analyses if analysis.links is not None and len(analysis.links)), main)
    slow = next((analysis for analysis in analyses if analysis.timing), main)
    tables = {
        "calls": calls_table(main),
        "findings": findings_table(findings),
        "ranks": ranks_table(main),
        "links": link_table(main.job) if timed.links is None else timed.links,
        "steps": slow.timeline.step_table(),
        "stages": slow.timeline.stage_table(),
    }
    window = window_table(main, findings[0] if findings else None)
    summary = _summary(main, analyses, findings)
    summary["imbalance"] = slow.rereader.imbalance(tables["stages"])
    summary["unreadable_ranks"] = sorted(main.job.unreadable)
    notices = [notice("simulated_dumps")] * summary["simulated"] + notices
    documents = {".dot": partial(render_dot, window)}
    return Report("match", summary, tables, view=partial(view, window), documents=dict(documents), notices=notices)


def _summary(main: Analysis, analyses: Sequence[Analysis], findings: Sequence[Finding]) -> dict[str, Any]:
    job, sizes = main.job, main.exchanges.size
    indexes = job["precision_index"][~np.isnan(job["precision_index"])]
    others = [analysis.job.family.label for analysis in analyses if analysis is not main]
    return {
        "source": job.family.name,
        "sources": [job.family.label + (" (shown)" if others else ""), *others],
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


def _shortened(notices: Iterable[Notice]) -> list[Notice]:
    """A thousand ranks can each have the same trouble."""
    distinct = list({repr(one): one for one in notices}.values())
    if len(distinct) <= _MOST_WARNINGS:
        return distinct
    half = _MOST_WARNINGS // 2
    return [*distinct[:half], notice("more_notices", count=len(distinct) - 2 * half), *distinct[-half:]]
