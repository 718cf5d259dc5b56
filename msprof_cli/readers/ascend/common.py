"""What the Ascend formats share."""

import re

import numpy as np
import pandas as pd

from msprof_cli.readers.legacy.arrays import (
    Names,
    codes_of,
    filled,
    find,
    names,
    renamed,
    rows_where,
    subset,
    take,
    texts_of,
    where_text,
)
from msprof_cli.readers.legacy.model import RANGE_COLUMNS, WORK_COLUMNS, Ints, Mask, table
from msprof_cli.readers.legacy.nesting import Nest
from msprof_cli.readers.legacy.timeline import Busy
from msprof_cli.trace.kernels.lookup import Trait, look_up
from msprof_cli.trace.kernels.names import ascend_op_type, without_binary_suffix
from msprof_cli.trace.model import NO_TIME, Kind, Need, Origin

COLLECTIVE_CORES = ("HCCL", "COMMUNICATION")
WAITING_CALL = re.compile(r"aclrtSynchronize\w*|aclrtMemcpy")
EXECUTE_TASK = "MODEL_EXECUTE"
EXECUTES = len(Kind)
"""The `kind` of the task that starts a graph replay. It is a row of the work only until that is finished."""
KERNEL_TASK = re.compile(r"AI_?(CORE|CPU|VECTOR_CORE)|MIX_AI[CV]|DSA_SQE|KERNEL_\w+|DVPP")
# The counter of each pipe's share of a core's time.
PIPES = {"aic_mac_ratio": "cube", "aic_scalar_ratio": "scalar", "aic_mte1_ratio": "load", "aic_mte2_ratio": "load"}
PIPES |= {"aic_fixpipe_ratio": "store", "aiv_vec_ratio": "vector", "aiv_scalar_ratio": "scalar"}
PIPES |= {"aiv_mte2_ratio": "load", "aiv_mte3_ratio": "store"}
_COLLECTIVE_NAME = re.compile(r"(.*?[A-Za-z])_+(\d+)_-?\d+(?:_\d+)?")


def collective_names(calls: Names) -> tuple[Names, Names]:
    """Split hcom_allReduce__865_2_1 into a name that is the same in every call, and the end of the group's hash."""
    parts = [(text, _COLLECTIVE_NAME.fullmatch(text.partition("@")[0])) for text in texts_of(calls)]
    stems = names([f"{found[1]}_" if found else text for text, found in parts], codes_of(calls))
    return stems, names([found[2] if found else None for _, found in parts], codes_of(calls))


def finished_work(work: pd.DataFrame, needs: Need) -> pd.DataFrame:
    """Fill in the op types that Level0 lacks, and count a collective once where it runs as a kernel."""
    work = _with_replays_launched(work)
    if ((codes_of(work["op_type"]) < 0) & (work["kind"] == Kind.COMPUTE).to_numpy()).any():
        work = work.assign(op_type=filled(work["op_type"], renamed(work["name"], ascend_op_type)))
    if any(text != without_binary_suffix(text) for text in texts_of(work["op_type"])):
        work = work.assign(op_type=renamed(work["op_type"], without_binary_suffix))

    is_twin = where_text(work["name"], lambda name: look_up(name).has(Trait.FUSED_COLLECTIVE_TWIN))
    is_twin &= Need.CALLS not in needs  # It is the call.
    is_fused = where_text(work["name"], lambda name: look_up(name).has(Trait.MAY_FUSE_COLLECTIVE)) & ~is_twin
    work = subset(work, ~_during(work, is_twin, is_fused))

    kind = work["kind"].to_numpy()
    carrier = where_text(work["name"], lambda name: look_up(name).carries_collective)
    carrier |= where_text(work["core"], COLLECTIVE_CORES.__contains__)
    carrier &= kind == Kind.COMPUTE
    moves_tokens = where_text(work["op_type"], lambda name: look_up(name).has(Trait.EXPERT_EXCHANGE))
    moves_tokens &= kind == Kind.COMPUTE
    if not carrier.any() and not moves_tokens.any():
        return work
    counted = _during(work, carrier, kind == Kind.COMM)
    return subset(work.assign(kind=np.where(carrier | moves_tokens, np.int8(Kind.COMM), kind)), ~counted)


def _during(work: pd.DataFrame, tested: Mask, others: Mask) -> Mask:
    """Which of the tested rows run while one of the others does."""
    found = tested.copy()
    if tested.any():
        start, end = work["start"].to_numpy(), work["end"].to_numpy()
        rows = rows_where(others & (start > NO_TIME) & (end >= start))
        found[tested] = Busy(start, end, rows[np.argsort(start[rows])]).between(start[tested], end[tested]) > 0
    return found


def _with_replays_launched(work: pd.DataFrame) -> pd.DataFrame:
    """A replayed kernel points at the launch that was captured. Its replay is the last that began before it ran."""
    is_execute = work["kind"].to_numpy() == EXECUTES
    is_replayed = work["graph"].to_numpy() & ~is_execute
    if not is_replayed.any():
        return subset(work, ~is_execute)
    start = work["start"].to_numpy()
    executes = rows_where(is_execute)
    executes = executes[np.argsort(start[executes], kind="stable")]
    execute = take(executes, np.searchsorted(start[executes], start, side="right") - 1)
    columns = {}
    for name, missing in (("thread", -1), ("launch", NO_TIME), ("issued", NO_TIME)):
        own = work[name].to_numpy()
        columns[name] = np.where(is_replayed, take(own, execute, missing), own)
        if name != "issued":
            columns[f"capture_{name}"] = np.where(is_replayed, own, missing).astype(own.dtype)
    return subset(work.assign(**columns), ~is_execute)


def replayed(graph: Mask, kind: Ints, connection: Ints) -> Mask:
    """`graph`, with the collectives of replays. They state no graph, but repeat the connection id of its capture."""
    if not graph.any():
        return graph
    rows = rows_where((kind == Kind.COMM) & (connection >= 0))
    graph = graph.copy()
    graph[rows] |= pd.Index(connection[rows]).duplicated(keep=False)
    return graph


def launches_without_tasks(launches: pd.DataFrame, connection: Ints, in_use: Ints, graph: Mask) -> pd.DataFrame:
    """As `Trace.lost`. A launch that is captured into a graph has no task either, so with graphs nothing is known."""
    is_lost = (find(in_use, connection) < 0) & (connection >= 0) & ~graph.any()
    start = launches["start"].to_numpy()[is_lost]
    return table(WORK_COLUMNS, start=start, end=start, launch=start)


def through_queue(queue: pd.DataFrame, thread: Ints, time: Ints) -> tuple[Ints, Ints]:
    """Where the framework asked for each runtime call: the Enqueue paired with the Dequeue around the call.

    `queue` has start, end, thread, link and is_dequeue. A call outside any Dequeue was made directly.
    """
    is_dequeue = queue["is_dequeue"].to_numpy()
    dequeues = Nest(queue, is_dequeue & (queue["thread"] >= 0).to_numpy())
    link = take(queue["link"].to_numpy(), take(dequeues.rows, dequeues.innermost(thread, time)))
    enqueue = find(np.where(is_dequeue, -1, queue["link"].to_numpy()), link)
    queued = enqueue >= 0
    return (
        np.where(queued, take(queue["thread"].to_numpy(), enqueue), thread),
        np.where(queued, take(queue["start"].to_numpy(), enqueue), time),
    )


def marks_on_calling_threads(
    marks: pd.DataFrame, work: pd.DataFrame, call_thread: Ints, call_start: Ints
) -> pd.DataFrame:
    """MSTX ranges as the model has them.

    A range that was given a stream is stamped on the task queue's thread, around runtime calls rather than ops. It is
    moved to span the launches of the work that those calls issued.
    """
    start, end, thread = (marks[name].to_numpy() for name in ("start", "end", "thread"))
    launch_thread, launch = work["thread"].to_numpy(), work["launch"].to_numpy()
    # Most of a queue thread's calls were asked for elsewhere. Not all: an Enqueue can precede the recording.
    relayed = (call_thread != launch_thread) & (launch_thread >= 0)
    queue_threads = [
        number
        for number in np.intersect1d(pd.unique(thread), pd.unique(call_thread[relayed]))
        if number >= 0 and relayed[call_thread == number].mean() >= 0.5
    ]
    if queue_threads:
        # Outer ranges go first, so that they stay outer where the move makes two ranges equal.
        marks = marks.iloc[np.lexsort((-end, start))]
        start, end, thread = (marks[name].to_numpy(copy=True) for name in ("start", "end", "thread"))
    for queue_thread in queue_threads:
        issued = rows_where((call_thread == queue_thread) & relayed)
        issued = issued[np.argsort(call_start[issued], kind="stable")]
        moved = rows_where(thread == queue_thread)
        first = np.searchsorted(call_start[issued], start[moved])
        past = np.searchsorted(call_start[issued], np.where(end[moved] == NO_TIME, -NO_TIME, end[moved]))
        moved, first, last = moved[first < past], issued[first[first < past]], issued[past[first < past] - 1]
        thread[moved], start[moved], end[moved] = launch_thread[first], launch[first], launch[last] + 1
    return table(
        RANGE_COLUMNS,
        start=start,
        end=end,
        thread=thread,
        origin=Origin.MSTX,
        label=marks["label"].array,
        domain=marks["domain"].array,
    )
