"""Rules on idle time."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from msprof_cli.findings import Finding
from msprof_cli.profile.coverage import mean_share
from msprof_cli.profile.mean_step import MeanStep
from msprof_cli.rules.wording import advice_for, finding, rule
from msprof_cli.trace.host import Cause
from msprof_cli.words import counted, duration

_FORCED = [cause.label for cause in (Cause.BLOCKING_CALL, Cause.LAUNCH_BOUND)]
_SLOWED_BY_STACKS = (Cause.LAUNCH_BOUND, Cause.HOST_WORK)
_FEWEST_FORCED = 10
_USUAL_PAUSE_NS = 30_000


@rule
def _idle_causes(profile: MeanStep) -> Iterator[Finding]:
    claimed = _FORCED if _is_forced(profile) else []
    for cause in Cause:
        if cause.label in profile.idle and cause.label not in claimed:
            found = _idle_finding(profile, cause)
            yield replace(found, ranks=profile.ranks_with(profile.idle_by_rank[cause.label]))


def _idle_finding(profile: MeanStep, cause: Cause) -> Finding:
    if cause == Cause.BETWEEN_KERNELS and (pauses := long_pauses(profile)):
        return pauses
    places = profile.idle_places(cause.label)
    return finding(cause.label, places, *_about(profile, cause, places), *_settings(profile, cause))


def long_pauses(profile: MeanStep) -> Finding | None:
    """The pauses between queued kernels, if they are so long that fusing would not shorten them."""
    places = profile.idle_places(Cause.BETWEEN_KERNELS.label)
    idle = places["idle_ns"]
    if idle[idle > _USUAL_PAUSE_NS * places["gaps"]].sum() <= idle.sum() / 2:
        return None
    found = replace(finding("long_pauses", places), kind=Cause.BETWEEN_KERNELS.label)
    return replace(found, advice=advice_for("long_pauses", profile), certain=False)


def in_one_step(profile: MeanStep, cause: str) -> Iterator[str]:
    rows, steps = profile.profile.gaps, profile.profile.timeline["step"].nunique()
    by_step = rows[rows["cause"] == cause].groupby("step")["idle_ns"].sum()
    if steps > 2 and by_step.max() > 0.8 * by_step.sum():
        yield f"Nearly all of it is in step {by_step.idxmax()}. If that is warm-up, leave it out with --steps."


@rule
def _forced_sync(profile: MeanStep) -> Iterator[Finding]:
    if _is_forced(profile):
        is_set = profile.settings.get("ASCEND_LAUNCH_BLOCKING") == "1"
        evidence = ["The capture records ASCEND_LAUNCH_BLOCKING=1."] * is_set
        yield finding("forced_sync", profile.idle_places(*_FORCED).assign(what=""), *evidence)


def _is_forced(profile: MeanStep) -> bool:
    """CUDA's launch blocking leaves no call of its own: the launch itself outlasts the kernel."""
    kernels = profile.details["calls"].sum()
    syncs = profile.per_step(profile.profile.syncs, ["calls"])["calls"].sum()
    is_blocked = mean_share(profile.profile, "blocked_share") > 0.9 and not profile.is_replayed
    return bool(kernels >= _FEWEST_FORCED and (syncs > kernels / 2 or is_blocked))


def _about(profile: MeanStep, cause: Cause, places: pd.DataFrame) -> Iterator[str]:
    count = places["gaps"].sum()
    if cause in (Cause.LAUNCH_BOUND, Cause.BETWEEN_KERNELS, Cause.UNKNOWN) and count:
        kernel = profile.details["total_ns"].sum() / profile.details["calls"].sum()
        gap = places["idle_ns"].sum() / count
        gaps = counted(max(round(count), 1), "gap")
        yield f"{gaps} of {duration(gap)} on average, where a kernel takes {duration(kernel)}."
    yield from in_one_step(profile, cause.label)
    steps = profile.profile.timeline["step"].nunique()
    in_ops = places["idle_ns"][places["op"].astype(str).str.contains("::")].sum()
    if cause == Cause.HOST_WORK and steps <= 2 and in_ops > places["idle_ns"].sum() / 2:
        yield "Such a stay in one op may be its first call, which loads or tunes kernels. Capture after warm-up."
    if cause in _SLOWED_BY_STACKS and any("nn.Module events" in own for own in profile.profile.ranks["markers"]):
        yield "Recording Python calls (with_stack, with_modules) slows the host. Capture without, to see what is left."


def _settings(profile: MeanStep, cause: Cause) -> Iterator[str]:
    """What the capture records of the environment, where that bears on this cause."""
    settings = profile.settings
    if cause in (Cause.LAUNCH_BOUND, Cause.TASK_QUEUE):
        if (level := settings.get("ASCEND_GLOBAL_LOG_LEVEL")) in ("0", "1"):
            yield f"The capture records ASCEND_GLOBAL_LOG_LEVEL={level}, which logs at every launch. Set it to 3."
        if settings.get("TASK_QUEUE_ENABLE") == "0":
            yield "The capture records TASK_QUEUE_ENABLE=0, so one thread does all the launching."
    allocator = settings.get("PYTORCH_NPU_ALLOC_CONF")
    if cause == Cause.ALLOCATION and allocator is not None and "expandable_segments:true" not in allocator.lower():
        yield "The capture records that PYTORCH_NPU_ALLOC_CONF does not turn on expandable segments."
