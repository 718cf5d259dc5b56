"""The peak of device memory, and who holds it."""

from pathlib import Path
from typing import Any, Unpack

from msgspec import structs

from msprof_cli.arguments import checked
from msprof_cli.compare.memory import checks, holder_rows, measure_rows, purpose_rows
from msprof_cli.compare.settings import MemoryLimit, read_budget
from msprof_cli.errors import InputError, UsageError
from msprof_cli.notices import input_checks, notice
from msprof_cli.profile.memory.side import read_memory
from msprof_cli.profile.request import AnyPath, ProfileOptions, request_from
from msprof_cli.profile.stored import MEMORY_REPORT
from msprof_cli.profile.structures import choose_for_memory
from msprof_cli.report.model import Report
from msprof_cli.schema import declared
from msprof_cli.trace.modules import STRUCTURES

from .view import view


def memory(
    profile: AnyPath,
    *,
    baseline: AnyPath | None = None,
    max_ratio: float | None = None,
    budget: AnyPath | None = None,
    **options: Unpack[ProfileOptions],
) -> Report:
    """With `max_ratio` or a `budget`, `exit_status` says whether the peak is within its limit."""
    selection, loading = request_from(options)
    limits = _limits(checked("max_ratio", max_ratio), budget, has_baseline=baseline is not None)
    candidate = read_memory(Path(profile), selection, loading)
    before = None if baseline is None else read_memory(Path(baseline), selection, loading)
    sides = [candidate, before] if before else [candidate]

    shared = [name for name in STRUCTURES if all(name in side.at_peak for side in sides)]
    placed_shares = {name: min(side.placed_share(name) for side in sides) for name in shared}
    structure = choose_for_memory(selection.structure, placed_shares)
    if structure not in candidate.at_peak:
        (structure,) = candidate.at_peak

    summary: dict[str, Any] = {"memory_version": MEMORY_REPORT.version} | candidate.highest
    summary |= {"structure": structure, "missing_ranks": candidate.missing_ranks}
    del summary["peak_step"]
    summary["failed_bytes"] = next(iter(candidate.tables["failures"]["failed_bytes"].tolist()), None)
    tables = {"ranks": candidate.ranks, "at_peak": candidate.at_peak[structure], **candidate.tables}
    notices = list(candidate.notices)
    if before:
        notices = [structs.replace(found, side="candidate") for found in candidate.notices]
        notices += [structs.replace(found, side="baseline") for found in before.notices]
        peak, earlier = summary["peak_allocated_bytes"], before.highest["peak_allocated_bytes"]
        summary |= {"baseline_peak_bytes": earlier, "peak_ratio": peak / earlier if peak and earlier else None}
        tables |= {"measures": measure_rows(before, candidate), "holders": declared("memory", "holders").frame()}
        tables["purpose_pairs"] = purpose_rows(before, candidate)
        if structure not in before.at_peak:
            notices.append(notice("holders_of_other_structure"))
        elif all(len(side.holders(structure)) for side in sides):
            tables["holders"] = holder_rows(before.holders(structure), candidate.holders(structure))
    inputs = [path for side in sides for path in side.inputs]
    if budget:
        inputs.append(Path(budget))
    verdicts = [*input_checks(notices), *checks(limits, before, candidate)] if limits else []
    return Report("memory", summary, tables, [], verdicts, inputs, view, notices=notices)


def _limits(max_ratio: float | None, budget: AnyPath | None, *, has_baseline: bool) -> list[MemoryLimit]:
    limits = [MemoryLimit(max_ratio)] if max_ratio else []
    if budget is not None:
        stated = read_budget(Path(budget)).limits.memory
        if not stated:
            raise InputError(budget, "it sets no limit on memory", "Add [memory], with max_gib or max_ratio.")
        limits += stated
    if not has_baseline and any(limit.max_ratio for limit in limits):
        raise UsageError("A limit on the ratio of the peak needs --baseline.")
    return limits
