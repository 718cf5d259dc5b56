"""Ascend text exports: trace_view.json for the host and the links, with kernel_details.csv for the kernels."""

import re
from dataclasses import replace

import numpy as np

from msprof_cli.arrays import Ints, Mask, find, take
from msprof_cli.columns import Names, concat_names
from msprof_cli.notices import counted_notices
from msprof_cli.readers.ascend import work as ascend_work
from msprof_cli.readers.ascend.calls import listed_calls
from msprof_cli.readers.ascend.folders import KERNEL_FILE, TRACE_FORMAT, job_metadata, settings_in, stage_in
from msprof_cli.readers.ascend.kernel_table import read_kernel_table, with_plain_collective_names
from msprof_cli.readers.ascend.memory import text_memory
from msprof_cli.readers.ascend.waits import SUMMARY_FILE, with_timeline_waits
from msprof_cli.readers.events import Events, EventSpans, Flows, autograd_links, op_ranges
from msprof_cli.readers.formats import Source
from msprof_cli.readers.launches import LinkedCalls, LinkedWork
from msprof_cli.readers.values import as_count
from msprof_cli.trace.host import GARBAGE_COLLECTION, is_stall
from msprof_cli.trace.kernels.lookup import Trait, look_up
from msprof_cli.trace.model import NO_TIME, HostCalls, Kind, Need, Ranges, Trace, Work

_DEVICE_TRACK, _RUNTIME_TRACK, _SIMULATED_TRACK = "Ascend Hardware", "CANN", "Simulated by msprof-cli"
_COLLECTIVE_TRACKS = ("HCCL", "Communication")
_KERNEL_TASK = re.compile(r"AI_?(CORE|CPU|VECTOR_CORE)|MIX_AI[CV]|DSA_SQE|KERNEL_\w+|DVPP")
# Old releases give most kernels the task type Other. There the tasks that are no kernels are told by their names.
_NO_KERNEL = re.compile(r"[A-Z0-9_ ]+|(Notify|Write|Event|Stream|Label|Model)[ _].*")
# The two files round a start differently, and a spreadsheet moves it by up to 10 us.
_SAME_START_NS = 10_000


def is_ascend(events: Events) -> bool:
    return any(thread.process_name in (_DEVICE_TRACK, _RUNTIME_TRACK) for thread in events.threads)


def ascend_text_trace(source: Source, events: Events, needs: Need) -> Trace:
    # One host thread appears on several tracks, under the same tid.
    host_thread = Names.of(thread.tid for thread in events.threads).codes.astype(np.int32)
    spans = events.spans.replace(thread=host_thread[events.spans.thread])
    flows = events.flows
    flows = flows.replace(from_thread=host_thread[flows.from_thread], to_thread=host_thread[flows.to_thread])
    track = Names.of((thread.process_name for thread in events.threads), events.spans.thread)
    on_device, on_runtime = track.is_in(_DEVICE_TRACK), track.is_in(_RUNTIME_TRACK)
    on_hccl = track.is_in(*_COLLECTIVE_TRACKS)

    tasks = _device_tasks(spans, on_device, on_hccl)
    trace, task = _with_kernel_table(source, tasks, needs)
    calls, link = LinkedCalls.of(spans)[on_runtime], take(tasks.link, task)
    call = find(calls.link, link)
    issuer, call_start = take(calls.thread, call), take(calls.start, call, NO_TIME)
    thread, launch = _launch_sites(spans, flows, take(tasks.start, task), issuer, call_start)
    graph = ascend_work.replayed(take(tasks.graph, task, False), trace.work.kind, link)
    issued = np.where(call >= 0, take(calls.end, call), launch)
    work = trace.work.replace(thread=thread, launch=launch, issued=issued, issuer=issuer, graph=graph)

    _, lane = np.unique([as_count(thread.tid) for thread in events.threads], return_inverse=True)
    of_hccl = spans[on_hccl].replace(thread=lane[events.spans.thread[on_hccl]])
    summary = source.companion(SUMMARY_FILE)
    work, peer_waits = with_timeline_waits(work, of_hccl, of_hccl.name.where(_is_collective), summary)

    is_op = spans.category.is_in("cpu_op", "python_function")
    marked = spans[~(on_device | on_hccl | on_runtime | is_op | spans.detail.is_null())]
    marks = Ranges(**marked.columns("start", "end", "thread"), label=marked.name, domain=marked.detail)
    ranges = Ranges.concat([op_ranges(spans[is_op]), ascend_work.marks_on_calling_threads(marks, work, call_start)])

    task_links, lost = spans.link[on_device | on_hccl], Work()
    if (task_links >= 0).any():
        lost = ascend_work.launches_without_tasks(calls[calls.name.is_in("Node@launch")], task_links, graph)
    plain_calls = HostCalls.of(calls, name=calls.name.renamed(lambda name: name.rpartition("@")[2]))
    collections = HostCalls.of(spans[spans.category.is_in("GC")], name=GARBAGE_COLLECTION)
    job = job_metadata(source)
    return replace(
        trace,
        path=source.path,
        format=TRACE_FORMAT,
        work=ascend_work.finish_work(with_plain_collective_names(work), needs),
        ranges=ranges,
        links=autograd_links(flows),
        syncs=plain_calls[plain_calls.name.where(ascend_work.WAITING_CALL.fullmatch)],
        stalls=HostCalls.concat([plain_calls[plain_calls.name.where(is_stall)], collections]),
        peer_waits=peer_waits,
        clock=events.clock,
        memory=text_memory(source) if Need.MEMORY in needs else None,
        settings=settings_in(job),
        stage=stage_in(job),
        dump=listed_calls(summary, source) if summary and Need.CALLS in needs else None,
        frames=events.frames.replace(thread=host_thread[events.frames.thread]),
        lost=lost,
        simulated=_SIMULATED_TRACK in track.texts,
    )


def _is_collective(name: str) -> bool:
    return name.lower().startswith("hcom")


def _device_tasks(spans: EventSpans, on_device: Mask, on_hccl: Mask) -> LinkedWork:
    """Kernels, collectives, copies and the starts of replays, without events or the sub-tasks of collectives."""
    is_collective = on_hccl & spans.name.where(_is_collective)
    in_collective = find(spans.link[is_collective], spans.link) >= 0
    is_copy = spans.name.where(lambda name: name.startswith(("MEMCPY", "MEMSET")))
    is_kernel = spans.detail.where(_KERNEL_TASK.fullmatch)
    is_kernel |= spans.detail.is_in("Other") & ~spans.name.where(_NO_KERNEL.fullmatch)
    is_execute = spans.name.is_in(ascend_work.EXECUTE_TASK) | spans.detail.is_in(ascend_work.EXECUTE_TASK)
    kind = np.select([is_collective, is_copy, is_execute], [Kind.COMM, Kind.COPY, ascend_work.EXECUTES])
    columns = spans.columns("start", "end", "name", "link", "stream", "graph_id")
    tasks = LinkedWork(**columns, kind=kind, core=spans.detail, graph=spans.in_model)
    return tasks[is_collective | (on_device & ~in_collective & (is_copy | is_kernel | is_execute))]


def _with_kernel_table(source: Source, tasks: LinkedWork, needs: Need) -> tuple[Trace, Ints]:
    """A trace whose work is the table's rows and then the tasks that the table lacks; and each row's task."""
    task = np.arange(len(tasks), dtype=np.int32)
    path = source.companion(KERNEL_FILE)
    if path is None:
        return Trace(source.path, TRACE_FORMAT, None, Work.of(tasks)), task
    table = read_kernel_table(path, needs)
    paired = _same_task(table.work, tasks)
    is_lacking = _lacking(table.work, tasks, paired)
    is_unlisted = is_lacking | (tasks.kind >= Kind.COPY)
    task = np.concatenate([paired, task[is_unlisted]])
    unlisted = tasks[is_unlisted].replace(device=table.work.device[0] if len(table.work) else 0)
    work = Work.concat([table.work, unlisted]).replace(stream=take(tasks.stream, task))
    if Need.GRAPH_IDS in needs:
        work = work.replace(graph_id=take(tasks.graph_id, task))
    return replace(
        table, work=work, notices=table.notices + counted_notices(kernels_not_in_table=is_lacking.sum())
    ), task


def _same_task(listed: Work, tasks: Work) -> Ints:
    """For each row of the kernel table, the task of that name whose start is nearest."""
    if not len(tasks):
        return np.full(len(listed), -1, np.int32)
    # One key orders the rows of both tables by name, and then by start.
    name = concat_names([listed.name, tasks.name]).codes.astype(np.int64)
    _, moment = np.unique(np.concatenate([listed.start, tasks.start]), return_inverse=True)
    listed_key, task_key = np.split(name * len(moment) + moment, [len(listed)])
    listed_name, task_name = np.split(name, [len(listed)])
    order = np.argsort(task_key, kind="stable")
    place = np.searchsorted(task_key[order], listed_key, side="right")
    before, after = order[(place - 1).clip(min=0)], order[place.clip(max=len(tasks) - 1)]

    def distance(task: Ints) -> Ints:
        return np.where(
            task_name[task] == listed_name, np.abs(tasks.start[task] - listed.start), np.iinfo(np.int64).max
        )

    nearest = np.where(distance(before) <= distance(after), before, after)
    is_near = (distance(nearest) <= _SAME_START_NS) | (listed.kind == Kind.COMM)
    return np.where(is_near & (task_name[nearest] == listed_name), nearest, -1).astype(np.int32)


def _lacking(listed: Work, tasks: Work, paired: Ints) -> Mask:
    """The tasks that the table has no row for. Names can differ, so an unpaired row that starts with a task counts."""
    is_unpaired = ~np.isin(np.arange(len(tasks)), paired) & (tasks.kind < Kind.COPY)
    starts = np.sort(listed.start[paired < 0])
    first = np.searchsorted(starts, tasks.start - _SAME_START_NS)
    past = np.searchsorted(starts, tasks.start + _SAME_START_NS)
    is_carrier = tasks.name.where(lambda name: look_up(name).has(Trait.HCCL_SUFFIX))
    return np.asarray(is_unpaired & (first == past) & ~is_carrier)


def _launch_sites(
    spans: EventSpans, flows: Flows, task_start: Ints, issuer: Ints, call_start: Ints
) -> tuple[Ints, Ints]:
    """The Enqueue's instant where the queue gives it, since that is exact; else the start of the flow's op."""
    in_queue = spans.category.is_in("enqueue", "dequeue")
    is_dequeue = spans.category[in_queue].is_in("dequeue")
    thread, time = ascend_work.through_queue(LinkedCalls.of(spans)[in_queue], is_dequeue, issuer, call_start)
    flows = flows[flows.category.is_in("async_npu")]
    flow = find(flows.to_start, task_start)
    flow_thread = take(flows.from_thread, flow)
    by_flow = (flow >= 0) & (thread != flow_thread) & (thread == issuer)
    return np.where(by_flow, flow_thread, thread), np.where(by_flow, take(flows.from_start, flow), time)
