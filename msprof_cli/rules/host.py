"""Rules on idle time."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from msprof_cli.catalogue import Phrase, phrase
from msprof_cli.findings import Cure, Finding
from msprof_cli.profile.coverage import mean_share
from msprof_cli.profile.weights import MeanStep
from msprof_cli.rules.wording import advice_for, finding_at
from msprof_cli.trace.host import Cause

# Where every launch waits for its kernel, the idle time shows as these causes.
_FORCED = [Cause.BLOCKING_CALL.label, Cause.LAUNCH_BOUND.label]
# With fewer kernels in a step, a few ordinary synchronisations would look like one for each launch.
_FEWEST_FORCED = 10
# Under launch blocking, at least this share of the launches outlast their kernels.
_MOSTLY_BLOCKED = 0.9
# A device starts a queued kernel within some microseconds. A longer pause waits for something else.
_USUAL_PAUSE_NS = 30_000
# With no more steps than these, warm-up cannot be told from the rest.
_FEW_STEPS = 2
# A cause that has this share of its time in one step does not recur.
_NEARLY_ALL = 0.8


def find_idle_causes(step: MeanStep) -> Iterator[Finding]:
    is_forced = _is_forced(step)
    for cause in Cause:
        if cause == Cause.BETWEEN_KERNELS and _pauses_for_unrecorded_work(step):
            continue
        if cause.label in step.idle and not (is_forced and cause.label in _FORCED):
            yield replace(_idle_finding(step, cause), ranks=step.ranks_with(step.idle_by_rank[cause.label]))
    if is_forced:
        cure = cure_of_idle(Cause.BLOCKING_CALL.label)
        finding = finding_at("forced_sync", step.idle_places(*_FORCED).assign(what=""), cure)
        if step.settings.get("ASCEND_LAUNCH_BLOCKING") == "1":
            finding.evidence.append(phrase("recorded_setting.launch_blocking"))
        yield finding


def _is_forced(step: MeanStep) -> bool:
    """CUDA's launch blocking leaves no call of its own: the launch itself outlasts the kernel."""
    kernels = step.details["calls"].sum()
    syncs = step.per_step(step.profile.syncs, ["calls"])["calls"].sum()
    is_blocked = mean_share(step.profile, "blocked_share") > _MOSTLY_BLOCKED and not step.is_replayed
    return bool(kernels >= _FEWEST_FORCED and (syncs > kernels / 2 or is_blocked))


def _pauses_for_unrecorded_work(step: MeanStep) -> bool:
    """Most of the time between queued kernels is work from before the recording, which no cure would save."""
    return bool(step.held_ns > step.idle.get(Cause.BETWEEN_KERNELS.label, 0) / 2)


def _idle_finding(step: MeanStep, cause: Cause) -> Finding:
    pauses = find_long_pauses(step) if cause == Cause.BETWEEN_KERNELS else None
    if pauses:
        return pauses
    places = step.idle_places(cause.label)
    evidence = *_idle_evidence(step, cause, places), *_telling_settings(step, cause)
    # Idle time of no known cause has no cure to replay.
    cure = None if cause == Cause.UNKNOWN else cure_of_idle(cause.label)
    finding = finding_at(cause.label, places, cure, *evidence)
    if cause == Cause.LAUNCH_BOUND and has_stacks(step):
        finding.case = "with_stacks"
        finding.advice = f"{phrase('launch_bound.without_stacks')} {advice_for(cause.label, step)}"
    return finding


def cure_of_idle(cause: str) -> Cure:
    """Graphs and fusion, which cure slow launching, spare the task queue as well."""
    causes = [cause, Cause.TASK_QUEUE.label] if cause == Cause.LAUNCH_BOUND.label else [cause]
    return Cure(causes, stops_blocking=cause == Cause.BLOCKING_CALL.label)


def has_stacks(step: MeanStep) -> bool:
    return any("nn.Module events" in markers for markers in step.profile.ranks["markers"])


def find_long_pauses(step: MeanStep) -> Finding | None:
    """The pauses between queued kernels, if they are so long that fusing would not shorten them."""
    places = step.idle_places(Cause.BETWEEN_KERNELS.label)
    idle = places["idle_ns"]
    if idle[idle > _USUAL_PAUSE_NS * places["gaps"]].sum() <= idle.sum() / 2 or _pauses_for_unrecorded_work(step):
        return None
    finding = finding_at(Cause.BETWEEN_KERNELS.label, places, cure_of_idle(Cause.BETWEEN_KERNELS.label))
    return replace(finding, case="long_pauses", advice=advice_for("long_pauses", step), certain=False)


def in_one_step(step: MeanStep, cause: str) -> Iterator[Phrase]:
    gaps = step.profile.gaps
    by_step = gaps[gaps["cause"] == cause].groupby("step")["idle_ns"].sum()
    if step.profile.timeline["step"].nunique() > _FEW_STEPS and by_step.max() > _NEARLY_ALL * by_step.sum():
        number = by_step.idxmax()
        is_mid_run = cause == Cause.COMPILATION.label and number != step.profile.timeline["step"].min()
        yield phrase("idle_time.compiles_in_mid_run" if is_mid_run else "idle_time.in_one_step", step=number)


def _idle_evidence(step: MeanStep, cause: Cause, places: pd.DataFrame) -> Iterator[Phrase]:
    gaps, idle_ns = places["gaps"].sum(), places["idle_ns"].sum()
    if cause in (Cause.LAUNCH_BOUND, Cause.BETWEEN_KERNELS, Cause.UNKNOWN) and gaps:
        kernel_ns = step.details["total_ns"].sum() / step.details["calls"].sum()
        yield phrase("idle_time.gaps", gaps=max(round(gaps), 1), gap_ns=idle_ns / gaps, kernel_ns=kernel_ns)
    yield from in_one_step(step, cause.label)
    has_few_steps = step.profile.timeline["step"].nunique() <= _FEW_STEPS
    in_ops_ns = places["idle_ns"][places["op"].astype(str).str.contains("::")].sum()
    if cause == Cause.HOST_WORK and has_few_steps and in_ops_ns > idle_ns / 2:
        yield phrase("idle_time.first_call")
    if cause == Cause.HOST_WORK and has_stacks(step):
        yield phrase("idle_time.stacks")


def _telling_settings(step: MeanStep, cause: Cause) -> Iterator[Phrase]:
    """What the capture records of the environment, where that bears on this cause."""
    if cause in (Cause.LAUNCH_BOUND, Cause.TASK_QUEUE):
        level = step.settings.get("ASCEND_GLOBAL_LOG_LEVEL")
        if level in ("0", "1"):
            yield phrase("recorded_setting.log_level", level=level)
        if step.settings.get("TASK_QUEUE_ENABLE") == "0":
            yield phrase("recorded_setting.no_task_queue")
    allocator = step.settings.get("PYTORCH_NPU_ALLOC_CONF")
    if cause == Cause.ALLOCATION and allocator is not None and "expandable_segments:true" not in allocator.lower():
        yield phrase("recorded_setting.fixed_segments")
