"""Ascend text exports: trace_view.json for the host and the links, with kernel_details.csv for the kernels."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd

from msprof_cli.notices import Notice, counted_notices
from msprof_cli.readers.ascend.calls import listed_calls
from msprof_cli.readers.ascend.common import (
    EXECUTE_TASK,
    EXECUTES,
    KERNEL_TASK,
    WAITING_CALL,
    finished_work,
    launches_without_tasks,
    marks_on_calling_threads,
    replayed,
    through_queue,
)
from msprof_cli.readers.ascend.folders import KERNEL_FILE, TRACE_FORMAT
from msprof_cli.readers.ascend.kernel_table import read_kernel_table, with_plain_collective_names
from msprof_cli.readers.ascend.memory import text_memory
from msprof_cli.readers.ascend.settings import job_metadata, settings_in, stage_in
from msprof_cli.readers.ascend.waits import SUMMARY_FILE, summary_waits, timeline_waits
from msprof_cli.readers.events import Events
from msprof_cli.readers.formats import Source
from msprof_cli.readers.kineto.trace import backward_links, frame_table, op_ranges
from msprof_cli.readers.legacy.arrays import codes_of, find, renamed, subset, take, where_text
from msprof_cli.readers.legacy.model import (
    NO_PEER_WAITS,
    WORK_COLUMNS,
    Ints,
    Mask,
    Trace,
    columns_of,
    constant_text,
    stall_table,
    table,
)
from msprof_cli.readers.legacy.stacking import concat, joined_names
from msprof_cli.readers.values import as_count
from msprof_cli.trace.host import GARBAGE_COLLECTION, is_stall
from msprof_cli.trace.model import NO_TIME, Kind, Need

_DEVICE_TRACK = "Ascend Hardware"
_SIMULATED_TRACK = "Simulated by msprof-cli"
# Old releases give most kernels the task type Other. The tasks that are no kernels are named in capitals, or so:
_NO_KERNEL = re.compile(r"[A-Z0-9_ ]+|(Notify|Write|Event|Stream|Label|Model)[ _].*")
# The two files round a start differently, and a spreadsheet moves it by up to 10 us.
_SAME_START_NS = 10_000


def is_ascend(events: Events) -> bool:
    return any(thread.process_name in (_DEVICE_TRACK, "CANN") for thread in events.threads)


def ascend_text_trace(source: Source, events: Events, needs: Need) -> Trace:
    kernel_table = source.companion(KERNEL_FILE)
    tracks = [thread.process_name for thread in events.threads]
    # One host thread appears on several tracks, under the same tid.
    host_thread = pd.factorize(np.array([thread.tid for thread in events.threads], object))[0].astype(np.int32)
    track = events.spans["thread"].to_numpy()
    spans = events.spans.assign(thread=host_thread[track])
    flows = events.flows.assign(**{end: host_thread[events.flows[end]] for end in ("from_thread", "to_thread")})

    def on(*wanted: str) -> Mask:
        found: Mask = np.isin(np.array(tracks, object), wanted)[track]
        return found

    def having(*categories: str) -> Mask:
        return where_text(spans["cat"], categories.__contains__)

    notices: list[Notice] = []
    cube = None
    tasks = _device_tasks(spans, on(_DEVICE_TRACK), on("HCCL", "Communication"))
    work = _as_work(tasks)
    task = np.arange(len(tasks), dtype=np.int32)
    if kernel_table:
        listed, notices, cube = read_kernel_table(kernel_table, needs)
        paired = _same_task(listed, tasks)
        lacking = _lacking(listed, tasks, paired)
        notices += counted_notices(kernels_not_in_table=lacking.sum())
        unlisted = lacking | (tasks["kind"] >= Kind.COPY).to_numpy()
        task = np.concatenate([paired, task[unlisted]])
        device = listed["device"].iloc[0] if len(listed) else np.int16(0)
        from_tasks = {name: take(work[name].to_numpy(), task) for name in ("stream", "graph_id") if name in tasks}
        work = concat([listed, subset(work, unlisted).assign(device=device)]).assign(**from_tasks)

    calls = subset(spans, on("CANN"))
    connection = take(tasks["link"].to_numpy(), task)
    call = find(calls["link"].to_numpy(), connection)
    call_thread, call_start = take(calls["thread"].to_numpy(), call), take(calls["start"].to_numpy(), call, NO_TIME)
    queue = subset(spans.assign(is_dequeue=having("dequeue")), having("enqueue", "dequeue"))
    queued_thread, queued_time = through_queue(queue, call_thread, call_start)
    task_start = take(tasks["start"].to_numpy(), task)
    thread, launch = _launch_sites(flows, task_start, queued_thread, queued_time, call_thread)
    graph = replayed(take(tasks["in_model"].to_numpy(), task, False), work["kind"].to_numpy(), connection)
    issued = np.where(call >= 0, take(calls["end"].to_numpy(), call), launch)
    work = work.assign(thread=thread, launch=launch, issued=issued, issuer=call_thread, graph=graph)
    lanes = np.array([as_count(thread.tid) for thread in events.threads], np.int64)
    of_hccl = subset(spans.assign(thread=lanes[track]), on("HCCL", "Communication"))
    waited, waits = (
        timeline_waits(work, of_hccl, where_text(of_hccl["name"], _is_collective))
        or summary_waits(work, source.companion(SUMMARY_FILE))
        or (0, NO_PEER_WAITS)
    )
    work = work.assign(waited=waited)

    is_mark = ~on(_DEVICE_TRACK, "HCCL", "Communication", "CANN") & (codes_of(spans["detail"]) >= 0)
    is_op = having("cpu_op", "python_function")
    marks = subset(spans, is_mark & ~is_op).rename(columns={"name": "label", "detail": "domain"})
    ranges = concat([op_ranges(subset(spans, is_op)), marks_on_calling_threads(marks, work, call_thread, call_start)])
    work = finished_work(with_plain_collective_names(work), needs)
    links, simulated = backward_links(flows), _SIMULATED_TRACK in tracks
    launches = subset(calls, where_text(calls["name"], "Node@launch".__eq__))
    in_use = spans["link"].to_numpy()[on(_DEVICE_TRACK, "HCCL", "Communication")]
    lost = launches_without_tasks(launches, launches["link"].to_numpy(), in_use, graph | (in_use.max(initial=-1) < 0))
    job, listed_in = job_metadata(source), source.companion(SUMMARY_FILE)
    return Trace(
        source.path,
        TRACE_FORMAT,
        None,
        work,
        ranges,
        links,
        _calls_named(calls, WAITING_CALL.fullmatch),
        concat([_calls_named(calls, is_stall), _collections(subset(spans, having("GC")))]),
        waits,
        events.clock,
        memory=text_memory(source) if Need.MEMORY in needs else None,
        settings=settings_in(job),
        stage=stage_in(job),
        dump=listed_calls(listed_in, source) if listed_in and Need.CALLS in needs else None,
        frames=frame_table(events.frames.assign(thread=host_thread[events.frames["thread"]])),
        lost=lost,
        cube=cube,
        simulated=simulated,
        notices=notices,
    )


def _is_collective(name: str) -> bool:
    return name.lower().startswith("hcom")


def _device_tasks(spans: pd.DataFrame, on_device: Mask, on_collective_track: Mask) -> pd.DataFrame:
    """Kernels, collectives, copies and the starts of replays, without events or the sub-tasks of collectives."""
    is_collective = on_collective_track & where_text(spans["name"], _is_collective)
    in_collective = find(spans["link"].to_numpy()[is_collective], spans["link"].to_numpy()) >= 0
    is_copy = where_text(spans["name"], lambda name: name.startswith(("MEMCPY", "MEMSET")))
    is_kernel = where_text(spans["detail"], KERNEL_TASK.fullmatch)
    is_kernel |= where_text(spans["detail"], "Other".__eq__) & ~where_text(spans["name"], _NO_KERNEL.fullmatch)
    is_execute = where_text(spans["name"], EXECUTE_TASK.__eq__) | where_text(spans["detail"], EXECUTE_TASK.__eq__)
    kind = np.select([is_collective, is_copy, is_execute], [Kind.COMM, Kind.COPY, EXECUTES]).astype(np.int8)
    keep = is_collective | (on_device & ~in_collective & (is_copy | is_kernel | is_execute))
    return subset(spans.assign(kind=kind), keep)


def _as_work(tasks: pd.DataFrame) -> pd.DataFrame:
    columns = columns_of(tasks, "start", "end", "kind", "name", "stream", "graph_id")
    return table(WORK_COLUMNS, **columns, core=tasks["detail"].array)


def _same_task(listed: pd.DataFrame, tasks: pd.DataFrame) -> Ints:
    """For each row of the kernel table, the task of that name whose start is nearest."""
    name = codes_of(joined_names([listed["name"], tasks["name"]]))
    left = pd.DataFrame({"name": name[: len(listed)], "start": listed["start"], "row": np.arange(len(listed))})
    right = pd.DataFrame({"name": name[len(listed) :], "start": tasks["start"], "task": np.arange(len(tasks))})
    nearest = pd.merge_asof(
        left.sort_values("start"),
        right.sort_values("start"),
        on="start",
        by="name",
        direction="nearest",
    ).sort_values("row")
    task = nearest["task"].fillna(-1).to_numpy(np.int32, copy=True)
    apart = np.abs(take(tasks["start"].to_numpy(), task) - listed["start"].to_numpy())
    task[(apart > _SAME_START_NS) & (listed["kind"] != Kind.COMM).to_numpy()] = -1
    return task


def _lacking(listed: pd.DataFrame, tasks: pd.DataFrame, paired: Ints) -> Mask:
    """The tasks that the table has no row for. Names can differ, so a row that starts with one counts as its own."""
    is_unpaired = ~np.isin(np.arange(len(tasks)), paired) & (tasks["kind"] < Kind.COPY).to_numpy()
    starts = np.sort(listed["start"].to_numpy()[paired < 0])
    first, past = (np.searchsorted(starts, tasks["start"] + shift) for shift in (-_SAME_START_NS, _SAME_START_NS))
    found: Mask = is_unpaired & (first == past) & ~where_text(tasks["name"], re.compile("Ai(v|cpu)Kernel$").search)
    return found


def _launch_sites(
    flows: pd.DataFrame, task_start: Ints, queued_thread: Ints, queued_time: Ints, call_thread: Ints
) -> tuple[Ints, Ints]:
    """The Enqueue's instant where the queue gives it, since that is exact; else the start of the flow's op."""
    flows = flows[flows["cat"] == "async_npu"]
    flow = find(flows["to_start"].to_numpy(), task_start)
    flow_thread = take(flows["from_thread"].to_numpy(), flow)
    by_flow = (flow >= 0) & (queued_thread != flow_thread) & (queued_thread == call_thread)
    return (
        np.where(by_flow, flow_thread, queued_thread),
        np.where(by_flow, take(flows["from_start"].to_numpy(), flow), queued_time),
    )


def _calls_named(calls: pd.DataFrame, is_wanted: Callable[[str], object]) -> pd.DataFrame:
    name = renamed(calls["name"], lambda text: text.rpartition("@")[2])
    return stall_table(subset(calls.assign(name=name), where_text(name, is_wanted)))


def _collections(spans: pd.DataFrame) -> pd.DataFrame:
    return stall_table(spans.assign(name=constant_text(GARBAGE_COLLECTION, len(spans))))
