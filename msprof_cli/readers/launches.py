"""Device work finds the runtime call that launched it through an id that the two share."""

import re

import numpy as np

from msprof_cli.arrays import Ints, find, group, take
from msprof_cli.columns import id_column
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.model import NEVER, NO_TIME, HostCalls, Kind, Work

KERNEL_LAUNCH = re.compile(r"Launch\w*Kernel")
_LAUNCHES_WORK = re.compile(rf"{KERNEL_LAUNCH.pattern}|GraphLaunch")


class LinkedWork(Work):
    link: Ints = id_column()  # CUDA's correlation id, or Ascend's connection id.


class LinkedCalls(HostCalls):
    link: Ints = id_column()


def lost_kernels(launch: Ints) -> Work:
    """`Trace.lost`, from the times of the launches that have no work."""
    return Work(start=launch, end=launch, launch=launch)


def join_launches(work: LinkedWork, calls: LinkedCalls) -> tuple[Work, HostCalls, Work]:
    """The work, syncs and lost kernels of one GPU process.

    The join is by id alone: a kernel's stamp can be earlier than its launch's.
    """
    call = find(calls.link, work.link)
    kind = work.kind.copy()
    kind[(kind == Kind.COMPUTE) & work.name.where(lambda name: look_up(name).is_communication)] = Kind.COMM
    launch, returned = take(calls.start, call, NO_TIME), take(calls.end, call, NO_TIME)
    is_replay = calls.name.where(lambda name: "GraphLaunch" in name)
    # Ids count upwards, so one below every recorded call's was handed out before recording began.
    has_id = calls.link > 0
    first_recorded = calls.link[has_id].min() if has_id.any() else 0
    joined = Work.of(
        work,
        kind=kind,
        thread=take(calls.thread, call),
        launch=launch,
        issued=np.maximum(returned, launch),
        graph=work.graph | take(is_replay, call, False),
        early=(call < 0) & (work.link > 0) & (work.link < first_recorded),
    )

    # A copy call that outlasts its copy has blocked, whatever its name says.
    is_blocking = calls.name.where(lambda name: "Synchronize" in name)
    is_blocking[call[(kind == Kind.COPY) & (call >= 0) & (returned >= work.end)]] = True
    syncs = calls[is_blocking & ~is_replay & calls.name.where(lambda name: "Memset" not in name)]
    if (syncs.link >= 0).all():
        syncs = _first_of_each_id(syncs)

    is_lost = calls.name.where(_LAUNCHES_WORK.search) & (find(work.link, calls.link) < 0) & has_id
    if is_lost.any():
        is_lost &= capture_numbers(calls) < 0
    return joined, without_versions(syncs), lost_kernels(_first_of_each_id(calls[is_lost]).start)


def _first_of_each_id(calls: LinkedCalls) -> LinkedCalls:
    """The runtime's call and the driver's call inside it have one id."""
    _, first = group(calls.link)
    return calls[first]


def without_versions(calls: HostCalls) -> HostCalls:
    return HostCalls.of(calls, name=calls.name.renamed(lambda name: re.sub(r"(_pt[sd][zs])?_v\d+$", "", name)))


def capture_numbers(calls: HostCalls) -> Ints:
    """For each call, which capture of a graph it was made in, or -1."""
    begins = np.sort(calls.start[calls.name.where(lambda name: "StreamBeginCapture" in name)])
    ends = np.sort(calls.start[calls.name.where(lambda name: "StreamEndCapture" in name)])
    if not len(begins):
        return np.broadcast_to(np.int32(-1), len(calls))
    number = np.searchsorted(begins, calls.start, side="right") - 1
    closing = np.append(ends, NEVER)[np.searchsorted(ends, begins)]
    return np.where(take(closing, number, NO_TIME) > calls.start, number, -1)
