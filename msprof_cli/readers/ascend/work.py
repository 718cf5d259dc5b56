"""What every Ascend format does to its device work: naming it, counting it once, and finding its launch."""

import re

import numpy as np

from msprof_cli.arrays import Ints, Mask, counts, factorize, find, group, rows_where, take
from msprof_cli.columns import Names
from msprof_cli.readers.launches import LinkedCalls, lost_kernels
from msprof_cli.spelling import ascend_op_type, without_binary_suffix
from msprof_cli.trace.kernels.lookup import Trait, look_up
from msprof_cli.trace.model import NEVER, NO_TIME, Kind, Need, Origin, Ranges, Work
from msprof_cli.trace.nesting import Nest
from msprof_cli.trace.timeline import Busy

COLLECTIVE_CORES = ("HCCL", "COMMUNICATION")
WAITING_CALL = re.compile(r"aclrtSynchronize\w*|aclrtMemcpy")
EXECUTE_TASK = "MODEL_EXECUTE"
EXECUTES = len(Kind)
"""The `kind` of the task that starts a graph replay. `finish_work` removes these rows."""
# The counter of each pipe's share of a core's time.
PIPES = {"aic_mac_ratio": "cube", "aic_scalar_ratio": "scalar", "aic_mte1_ratio": "load", "aic_mte2_ratio": "load"}
PIPES |= {"aic_fixpipe_ratio": "store", "aiv_vec_ratio": "vector", "aiv_scalar_ratio": "scalar"}
PIPES |= {"aiv_mte2_ratio": "load", "aiv_mte3_ratio": "store"}
FASTEST_MHZ = 10_000  # No chip has such a clock, so the figure is damaged.
_COLLECTIVE_NAME = re.compile(r"(.*?[A-Za-z])_+(\d+)_-?\d+(?:_\d+)?")
# Most of a queue thread's calls were asked for elsewhere. Not all are: an Enqueue can precede the recording.
_LEAST_RELAYED_SHARE = 0.5


def collective_names(calls: Names) -> tuple[Names, Names]:
    """Split hcom_allReduce__865_2_1 into a name that is the same in every call, and the end of the group's hash."""
    stems, groups = [], []
    for text in calls.texts:
        match = _COLLECTIVE_NAME.fullmatch(text.partition("@")[0])
        stems.append(f"{match[1]}_" if match else text)
        groups.append(match[2] if match else None)
    return Names.of(stems, calls.codes), Names.of(groups, calls.codes)


def finish_work(work: Work, needs: Need) -> Work:
    """Fill in the op types that Level0 lacks, and count a collective once where it runs as a kernel."""
    work = _with_replays_launched(work)[work.kind != EXECUTES]
    if (work.op_type.is_null() & (work.kind == Kind.COMPUTE)).any():
        work = work.replace(op_type=work.op_type.filled(work.name.renamed(ascend_op_type)))
    if any(text != without_binary_suffix(text) for text in work.op_type.texts):
        work = work.replace(op_type=work.op_type.renamed(without_binary_suffix))

    # An op with a collective fused into it has a twin on the AI CPU, which drives the transfers while it runs.
    is_twin = _has(work.name, Trait.FUSED_COLLECTIVE_TWIN)
    if is_twin.any() and Need.CALLS not in needs:  # Where calls are matched, the twin stands for the call.
        work = work[~_run_during(work, is_twin, _has(work.name, Trait.MAY_FUSE_COLLECTIVE) & ~is_twin)]

    is_compute = work.kind == Kind.COMPUTE
    is_carrier = work.name.where(lambda name: look_up(name).carries_collective) | work.core.is_in(*COLLECTIVE_CORES)
    is_carrier &= is_compute
    moves_tokens = is_compute & _has(work.op_type, Trait.EXPERT_EXCHANGE)
    if not is_carrier.any() and not moves_tokens.any():
        return work
    is_counted_already = _run_during(work, is_carrier, work.kind == Kind.COMM)
    return work.replace(kind=np.where(is_carrier | moves_tokens, np.int8(Kind.COMM), work.kind))[~is_counted_already]


def _has(names: Names, trait: Trait) -> Mask:
    return names.where(lambda name: look_up(name).has(trait))


def _run_during(work: Work, tested: Mask, others: Mask) -> Mask:
    """Which of the tested rows run while one of the others does."""
    overlaps = tested.copy()
    if tested.any():
        rows = rows_where(others & (work.start > NO_TIME) & (work.end >= work.start))
        busy = Busy(work.start, work.end, rows[np.argsort(work.start[rows])])
        overlaps[tested] = busy.between(work.start[tested], work.end[tested]) > 0
    return overlaps


def _with_replays_launched(work: Work) -> Work:
    """A replayed kernel points at the launch that was captured. Its replay is the last that began before it ran."""
    is_replayed = work.graph & (work.kind != EXECUTES)
    if not is_replayed.any():
        return work
    executes = rows_where(work.kind == EXECUTES)
    executes = executes[np.argsort(work.start[executes], kind="stable")]
    execute = take(executes, np.searchsorted(work.start[executes], work.start, side="right") - 1)
    return work.replace(
        thread=np.where(is_replayed, take(work.thread, execute), work.thread),
        launch=np.where(is_replayed, take(work.launch, execute, NO_TIME), work.launch),
        issued=np.where(is_replayed, take(work.issued, execute, NO_TIME), work.issued),
        capture_thread=np.where(is_replayed, work.thread, -1),
        capture_launch=np.where(is_replayed, work.launch, NO_TIME),
    )


def replayed(graph: Mask, kind: Ints, connection: Ints) -> Mask:
    """`graph`, with the collectives of replays. They state no graph, but repeat the connection id of its capture."""
    if not graph.any():
        return graph
    rows = rows_where((kind == Kind.COMM) & (connection >= 0))
    captured_call, first = group(connection[rows])
    graph = graph.copy()
    graph[rows] |= counts(captured_call, len(first))[captured_call] > 1
    return graph


def launches_without_tasks(launches: LinkedCalls, task_links: Ints, graph: Mask) -> Work:
    """`Trace.lost`. A launch that is captured into a graph has no task either, so with graphs nothing is known."""
    if graph.any():
        return Work()
    return lost_kernels(launches.start[(find(task_links, launches.link) < 0) & (launches.link >= 0)])


def through_queue(queue: LinkedCalls, is_dequeue: Mask, thread: Ints, time: Ints) -> tuple[Ints, Ints]:
    """Where the framework asked for each runtime call: the Enqueue paired with the Dequeue around the call.

    A call outside any Dequeue was made directly, and keeps its thread and time.
    """
    dequeues = Nest(queue, is_dequeue & (queue.thread >= 0))
    link = take(queue.link, take(dequeues.rows, dequeues.innermost(thread, time)))
    enqueue = find(np.where(is_dequeue, -1, queue.link), link)
    is_queued = enqueue >= 0
    enqueue_thread, enqueue_time = take(queue.thread, enqueue), take(queue.start, enqueue)
    return np.where(is_queued, enqueue_thread, thread), np.where(is_queued, enqueue_time, time)


def marks_on_calling_threads(marks: Ranges, work: Work, call_start: Ints) -> Ranges:
    """MSTX ranges as the model has them. `call_start` is when the runtime call that issued each piece of work began.

    A range that was given a stream is stamped on the task queue's thread, around runtime calls rather than ops. It is
    moved to span the launches of the work that those calls issued.
    """
    marks = marks.replace(origin=Origin.MSTX)
    is_relayed = (work.issuer != work.thread) & (work.thread >= 0)
    queue_threads = [
        thread
        for thread in np.intersect1d(factorize(marks.thread)[1], factorize(work.issuer[is_relayed])[1])
        if thread >= 0 and is_relayed[work.issuer == thread].mean() >= _LEAST_RELAYED_SHARE
    ]
    if not queue_threads:
        return marks
    # Outer ranges go first, so that they stay outer where the move makes two ranges equal.
    marks = marks[np.lexsort((-marks.end, marks.start))]
    start, end, thread = marks.start.copy(), marks.end.copy(), marks.thread.copy()
    for queue_thread in queue_threads:
        issued = rows_where((work.issuer == queue_thread) & is_relayed)
        issued = issued[np.argsort(call_start[issued], kind="stable")]
        moved = rows_where(thread == queue_thread)
        first = np.searchsorted(call_start[issued], start[moved])
        past = np.searchsorted(call_start[issued], np.where(end[moved] == NO_TIME, NEVER, end[moved]))
        has_work = first < past
        moved, first, last = moved[has_work], issued[first[has_work]], issued[past[has_work] - 1]
        thread[moved], start[moved], end[moved] = work.thread[first], work.launch[first], work.launch[last] + 1
    return marks.replace(start=start, end=end, thread=thread)
