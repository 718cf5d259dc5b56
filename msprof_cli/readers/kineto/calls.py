"""Calls in a torch.profiler trace: NCCL's kernels, or gloo's work on the host. Peers are indexes into the group."""

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from msprof_cli.notices import notice
from msprof_cli.readers.events import Events
from msprof_cli.readers.values import as_count, as_dict, as_list, as_rank, as_ranks, as_text, shapes_text
from msprof_cli.spelling import function_name
from msprof_cli.trace.calls import DEFAULT_GROUP, NONE, Call, Dump, call_table, op_of
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.model import NO_TIME

# Where the peer, or the root, stands among an op's concrete inputs.
_ADDRESS_AT = {"send": 2, "recv": 2, "broadcast": 2, "reduce": 3, "scatter": 3, "gather": 3}


class _CallEvent(NamedTuple):
    start: int
    end: int
    thread: int
    name: str
    category: str
    args: dict[str, Any]


def kineto_calls(events: Events, info: dict[str, Any]) -> Dump:
    dump = Dump(world_size=max(as_rank(info.get("world_size")), 0))
    for group in map(as_dict, as_list(info.get("pg_config"))):
        name, ranks = as_text(group.get("pg_name")), as_ranks(group.get("ranks"))
        if name and ranks:
            dump.members[name] = ranks
            dump.roles[name] = as_text(group.get("pg_desc"))

    call_events = _call_events(events)
    kernels = [event for event in call_events if event.category == "kernel"]
    on_host = [event for event in call_events if event.category != "kernel" and not event.category.startswith("gpu_")]
    works = [event for event in on_host if event.name.startswith("gloo:")]
    if works and not kernels:
        issues = [event for event in on_host if event.name.startswith("c10d::")]
        issued = _gloo_calls(works, issues, events, dump)
        dump.backend, dump.calls = "gloo", call_table([call for call, _ in issued])
        dump.issuers = [(issue.thread, issue.start) for _, issue in issued]
    else:
        parameters = [event for event in on_host if event.name.startswith("record_param_comms")]
        dump.calls = call_table(_nccl_calls(kernels, parameters, dump))
    return dump


def _call_events(events: Events) -> list[_CallEvent]:
    spans = events.spans[np.array(list(events.call_arguments), np.int32)]
    numbers = spans.start.tolist(), spans.end.tolist(), spans.thread.tolist()
    texts = spans.name.values(), spans.category.renamed(str.lower).values("")
    call_events = map(_CallEvent._make, zip(*numbers, *texts, events.call_arguments.values(), strict=True))
    timed = [event for event in call_events if NO_TIME < event.start <= event.end]
    return sorted(timed, key=lambda event: (event.start, -event.end))


def _nccl_calls(kernels: Sequence[_CallEvent], parameters: Sequence[_CallEvent], dump: Dump) -> list[Call]:
    """Older releases keep a kernel's arguments on a host event with the same external id."""
    by_id = {as_count(event.args.get("External id")): event.args for event in parameters}
    by_id.pop(NONE, None)
    calls = []
    for kernel in kernels:
        args = kernel.args
        if "Collective name" not in args:
            args = by_id.get(as_count(args.get("External id")), {}) | args
        kernel_op = look_up(kernel.name).collective or function_name(kernel.name)
        api = as_text(args.get("Collective name")) or kernel_op
        is_batch = "coalesced" in api and op_of(api) == api
        op = kernel_op if is_batch else op_of(api)
        group = as_text(args.get("Process Group Name")) or _text_of(args.get("Process Group ID")) or DEFAULT_GROUP
        ranks = () if group in dump.members else as_ranks(args.get("Process Group Ranks"))
        if ranks:
            dump.members[group] = ranks
        call = Call(kernel.name, api, op, group, start=kernel.start, end=kernel.end)
        if op in ("send", "recv"):
            call.peer = as_rank(args.get("Dst Rank" if op == "send" else "Src Rank"))
        if op not in ("all_to_all", "send_recv", "barrier") and op_of(api) == op:
            size = as_count(args.get("Out msg nelems" if op == "scatter" else "In msg nelems"))
            call.shape = f"[{size}]" if size > 0 else None
            call.dtype = as_text(args.get("dtype"))
        calls.append(call)
    if any(call.group == DEFAULT_GROUP for call in calls):
        dump.notices.append(notice("ungrouped_kernels"))
    return calls


def _text_of(number: object) -> str | None:
    return None if as_count(number) == NONE else str(number)


def _gloo_calls(
    works: Sequence[_CallEvent], issues: Sequence[_CallEvent], events: Events, dump: Dump
) -> list[tuple[Call, _CallEvent]]:
    """Each piece of work's call, and the op that issued it: the oldest of its kind that is still unclaimed."""
    waiting: dict[str, deque[_CallEvent]] = defaultdict(deque)
    for issue in issues:
        op = op_of(issue.name)
        waiting["all_reduce" if op == "reduce_scatter" else op].append(issue)  # That is how gloo does it.
    tids = [_thread_id(thread.tid) for thread in events.threads]
    lanes = _lanes({tids[work.thread] for work in works if op_of(work.name) not in ("send", "recv")}, dump)
    issued = []
    for work in works:
        api = work.name.removeprefix("gloo:")
        op = op_of(api)
        issue = waiting[op].popleft() if waiting[op] and waiting[op][0].start <= work.start else work
        call = Call(work.name, api, op, lanes.get(tids[work.thread]), start=work.start, end=work.end)
        inputs = as_list(issue.args.get("Concrete Inputs"))[_ADDRESS_AT[op] :] if op in _ADDRESS_AT else []
        address = as_rank(inputs[0]) if inputs and "any_source" not in issue.name else NONE
        if op in ("send", "recv"):
            call.group, call.peer = next(iter(dump.members), DEFAULT_GROUP), address
            call.tag = as_count(inputs[1], 0) if len(inputs) > 1 else 0
        else:
            call.root = address
        if op not in ("all_to_all", "scatter", "barrier"):
            call.shape = shapes_text(work.args.get("Input Dims"))
            call.dtype = next(map(as_text, as_list(work.args.get("Input type"))), None)
        issued.append((call, issue))
    return sorted(issued, key=lambda pair: pair[1].start)


def _thread_id(tid: str) -> int | str:
    match = re.fullmatch(r"(-?\d{1,19})(\.0)?", tid)
    return int(match[1]) if match else tid


def _lanes(threads: set[int | str], dump: Dump) -> dict[int | str, str]:
    """A stand-in group for each worker thread.

    A group starts its two threads when it is made, so the threads come in close pairs, in the order of the groups.
    """
    groups = list(dump.members) or [DEFAULT_GROUP]
    ordered = sorted(thread for thread in threads if isinstance(thread, int))
    if len(groups) == 1 or len(ordered) < len(threads):
        return dict.fromkeys(threads, groups[0])
    partner: dict[int, int] = {}
    if len(ordered) == 2 * len(groups):
        candidates = list(zip(ordered[::2], ordered[1::2], strict=True))
    else:
        candidates = sorted(pairwise(ordered), key=lambda pair: pair[1] - pair[0])
    for low, high in candidates:
        if low not in partner and high not in partner:
            partner[low] = partner[high] = low
    firsts = sorted({partner.get(thread, thread) for thread in ordered})
    unused = max(0, len(groups) - len(firsts))
    for n, first in enumerate(firsts):
        dump.possible_groups[f"thread {first}"] = groups[n : n + unused + 1] or groups
    return {thread: f"thread {partner.get(thread, thread)}" for thread in ordered}
