"""The peak of device memory, and who holds it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from msprof_cli.arguments import checked
from msprof_cli.compare.memory import checks, holder_rows, measure_rows
from msprof_cli.compare.settings import MemoryLimit, read_budget
from msprof_cli.errors import InputError, UsageError
from msprof_cli.notices import notice
from msprof_cli.profile.memory_sides import BEFORE_CAPTURE, MEMORY_VERSION, MemorySide, read_side
from msprof_cli.profile.request import AnyPath, ProfileOptions, request_from
from msprof_cli.profile.structures import AUTO
from msprof_cli.report.model import Report
from msprof_cli.schema import declared
from msprof_cli.trace.attribution import INFERRED, MARKS
from msprof_cli.trace.tree import NO_MODULE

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
    wanted, loading = request_from(options)
    limits = _limits(checked("max_ratio", max_ratio), budget, has_baseline=baseline is not None)
    candidate = read_side(Path(profile), wanted, loading)
    before = None if baseline is None else read_side(Path(baseline), wanted, loading)
    sides = [candidate, before] if before else [candidate]
    structure = _structure(sides, wanted.structure)
    own = structure if structure in candidate.at_peak else next(iter(candidate.at_peak))

    summary: dict[str, Any] = {"memory_version": MEMORY_VERSION} | candidate.highest
    summary |= {"structure": own, "missing_ranks": candidate.missing_ranks}
    del summary["peak_step"]
    tables = {"ranks": candidate.ranks, "at_peak": candidate.at_peak[own], **candidate.tables}
    notices = [one for side in sides for one in side.notices]
    if before:
        peak, earlier = summary["peak_allocated_bytes"], before.highest["peak_allocated_bytes"]
        summary |= {"baseline_peak_bytes": earlier, "peak_ratio": peak / earlier if peak and earlier else None}
        tables |= {"measures": measure_rows(before, candidate), "holders": declared("memory", "holders").frame()}
        if all(own in side.at_peak and len(side.holders(own)) for side in sides):
            tables["holders"] = holder_rows(before.holders(own), candidate.holders(own))
        elif own not in before.at_peak:
            notices.append(notice("holders_of_other_structure"))
    inputs = [path for side in sides for path in side.inputs] + ([Path(budget)] if budget else [])
    return Report("memory", summary, tables, [], list(checks(limits, before, candidate)), inputs, view, notices=notices)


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


def _structure(sides: Sequence[MemorySide], asked_for: str) -> str:
    """The marks, unless they place under half of what was allocated in the capture and inference places more."""

    def placed(structure: str) -> float:
        shares = []
        for side in sides:
            rows = side.holders(structure)
            rows = rows[rows["path"] != BEFORE_CAPTURE]
            shares.append(rows["size_bytes"][rows["path"] != NO_MODULE].sum() / (rows["size_bytes"].sum() or 1))
        return float(min(shares))

    if asked_for != AUTO:
        return asked_for
    common = [structure for structure in (MARKS, INFERRED) if all(structure in side.at_peak for side in sides)]
    if len(common) < 2:
        return common[0] if common else MARKS
    return INFERRED if placed(MARKS) < min(0.5, placed(INFERRED)) else MARKS
