"""Calls in a torch.profiler trace: NCCL's kernels, or gloo's work on the host. Peers are indexes into the group."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from msprof_cli.readers.calls.kernels import UNGROUPED
from msprof_cli.readers.calls.values import (
    as_count,
    as_dict,
    as_list,
    as_rank,
    as_ranks,
    as_text,
    frame_text,
    shapes_text,
    site_text,
)
from msprof_cli.readers.chrome import ChromeTrace
from msprof_cli.report.formatting import counted
from msprof_cli.trace.calls import DEFAULT_GROUP, NONE, Call, Dump, call_table, op_of
from msprof_cli.trace.categories import collective_of, function_name, is_communication

PYTHON_CALL = re.compile(r"(.*)\((\d{1,9})\): (.*)")
_MODULE = re.compile(r"nn\.Module: (.*?)(?:_\d+)?")
_STEP = "ProfilerStep#"
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime")
# Where the peer, or the root, stands among an op's concrete inputs.
_ADDRESS_AT = {"send": 2, "recv": 2, "broadcast": 2, "reduce": 3, "scatter": 3, "gather": 3}
_LATEST_US = 2**62 / 2000


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    name: str = ""
    cat: str = ""
    tid: float | str = 0
    ts: float | str = 0.0
    dur: float = 0.0
    args: msgspec.Raw = msgspec.Raw(b"{}")


class Span(NamedTuple):
    start: int
    end: int
    thread: int | str
    name: str
    category: str
    raw: msgspec.Raw

    @property
    def args(self) -> dict[str, Any]:
        try:
            return as_dict(msgspec.json.decode(self.raw))
        except (msgspec.DecodeError, RecursionError):
            return {}


def _thread(tid: float | str) -> int | str:
    return tid if isinstance(tid, str) else int(tid)


def spans_in(trace: ChromeTrace) -> Iterator[Span]:
    for batch in trace.batches(_Event):
        for event in batch:
            if event.ph == "X" and isinstance(event.ts, float) and abs(event.ts) < _LATEST_US > event.dur >= 0:
                start = round(event.ts * 1000)
                yield Span(
                    start,
                    start + round(event.dur * 1000),
                    _thread(event.tid),
                    event.name,
                    event.cat.lower(),
                    event.args,
                )


def _role(span: Span) -> str | None:
    name = span.name
    if span.category == "kernel":
        return "kernel" if is_communication(name) else None
    if span.category.startswith("gpu_"):
        return None
    if span.category in _LAUNCHES:
        return "launch"
    if span.category == "python_function":
        return "frame"
    for prefix, role in ((_STEP, "step"), ("gloo:", "work"), ("c10d::", "issue"), ("record_param_comms", "parameters")):
        if name.startswith(prefix):
            return role
    return None


def read_kineto(path: Path) -> Dump:
    trace = ChromeTrace(path)
    found: dict[str | None, list[Span]] = defaultdict(list)
    for span in spans_in(trace):
        if role := _role(span):
            found[role].append(span)
    for spans in found.values():
        spans.sort(key=lambda span: (span.start, -span.end))

    info = as_dict(trace.header.distributed_info)
    rank = as_rank(info.get("rank"))
    dump = Dump([path], None if rank == NONE else rank, call_table([]), simulated=bool(trace.header.simulated))
    dump.world_size = max(as_rank(info.get("world_size")), 0)
    for group in map(as_dict, as_list(info.get("pg_config"))):
        if (name := as_text(group.get("pg_name"))) and (ranks := as_ranks(group.get("ranks"))):
            dump.members[name] = ranks
    dump.backend = "gloo" if found["work"] and not found["kernel"] else None
    issued = _gloo_calls(found["work"], found["issue"], dump) if dump.backend else _nccl_calls(found, dump)
    _place(issued, found["frame"], found["step"])
    dump.calls = call_table([call for call, _ in issued])
    if trace.unreadable_events:
        dump.warnings.append(f"{path}: left out {counted(trace.unreadable_events, 'event')} that could not be read.")
    return dump


def _nccl_calls(found: dict[str | None, list[Span]], dump: Dump) -> list[tuple[Call, Span]]:
    """Each kernel's call, and the host event that launched it."""
    launches = {as_count(span.args.get("correlation")): span for span in found["launch"]} if found["kernel"] else {}
    parameters = {as_count(span.args.get("External id")): span for span in found["parameters"]}
    issued = []
    for kernel in found["kernel"]:
        args = kernel.args
        if "Collective name" not in args and (linked := parameters.get(as_count(args.get("External id"), -2))):
            args = linked.args | args
        op = collective_of(kernel.name) or function_name(kernel.name)
        api = as_text(args.get("Collective name")) or op
        op = op if "coalesced" in api and op_of(api) == api else op_of(api)
        group = as_text(args.get("Process Group Name")) or _text_of(args.get("Process Group ID")) or DEFAULT_GROUP
        if group not in dump.members and (ranks := as_ranks(args.get("Process Group Ranks"))):
            dump.members[group] = ranks
        call = Call(kernel.name, api, op, group, start=kernel.start, end=kernel.end)
        if op in ("send", "recv"):
            call.peer = as_rank(args.get("Dst Rank" if op == "send" else "Src Rank"))
        if op not in ("all_to_all", "send_recv", "barrier") and op_of(api) == op:
            size = as_count(args.get("Out msg nelems" if op == "scatter" else "In msg nelems"))
            call.shape, call.dtype = f"[{size}]" if size > 0 else None, as_text(args.get("dtype"))
        issued.append((call, launches.get(as_count(args.get("correlation"), -2), kernel)))
    if any(call.group == DEFAULT_GROUP for call, _ in issued):
        dump.warnings.append(UNGROUPED)
    return issued


def _text_of(number: object) -> str | None:
    return None if as_count(number) == NONE else str(number)


def _gloo_calls(works: Sequence[Span], issues: Sequence[Span], dump: Dump) -> list[tuple[Call, Span]]:
    """Each piece of work's call, and the op that issued it: the oldest of its kind that is still unclaimed."""
    waiting: dict[str, deque[Span]] = defaultdict(deque)
    for issue in issues:
        op = op_of(issue.name)
        waiting["all_reduce" if op == "reduce_scatter" else op].append(issue)  # That is how gloo does it.
    lanes = _lanes({work.thread for work in works if op_of(work.name) not in ("send", "recv")}, dump)
    issued = []
    for work in works:
        api, args = work.name.removeprefix("gloo:"), work.args
        op = op_of(api)
        issue = waiting[op].popleft() if waiting[op] and waiting[op][0].start <= work.start else work
        call = Call(work.name, api, op, lanes.get(work.thread), start=work.start, end=work.end)
        inputs = as_list(issue.args.get("Concrete Inputs"))[_ADDRESS_AT.get(op, 0) :] if op in _ADDRESS_AT else []
        address = as_rank(inputs[0]) if inputs and "any_source" not in issue.name else NONE
        if op in ("send", "recv"):
            call.group, call.peer = next(iter(dump.members), DEFAULT_GROUP), address
            call.tag = as_count(inputs[1], 0) if len(inputs) > 1 else 0
        else:
            call.root = address
        if op not in ("all_to_all", "scatter", "barrier"):
            call.shape = shapes_text(args.get("Input Dims"))
            call.dtype = next(map(as_text, as_list(args.get("Input type"))), None)
        issued.append((call, issue))
    return sorted(issued, key=lambda pair: pair[1].start)


def _lanes(threads: set[int | str], dump: Dump) -> dict[int | str, str]:
    """A stand-in group for each worker thread.

    A group starts its two threads when it is made, so the threads come in close pairs, in the order of the groups.
    """
    groups = list(dump.members) or [DEFAULT_GROUP]
    ordered = sorted(thread for thread in threads if isinstance(thread, int))
    if len(groups) == 1 or len(ordered) < len(threads):
        return dict.fromkeys(threads, groups[0])
    partner: dict[int, int] = {}
    neighbours = sorted(pairwise(ordered), key=lambda pair: pair[1] - pair[0])
    for low, high in zip(ordered[::2], ordered[1::2], strict=True) if len(ordered) == 2 * len(groups) else neighbours:
        if low not in partner and high not in partner:
            partner[low] = partner[high] = low
    firsts = sorted({partner.get(thread, thread) for thread in ordered})
    unused = max(0, len(groups) - len(firsts))
    for n, first in enumerate(firsts):
        dump.possible_groups[f"thread {first}"] = groups[n : n + unused + 1] or groups
    return {thread: f"thread {partner.get(thread, thread)}" for thread in ordered}


def _place(issued: Sequence[tuple[Call, Span]], frames: Sequence[Span], steps: Sequence[Span]) -> None:
    """Give each call the step, and the modules and Python frames, that were open when it was issued."""
    pending, pending_steps = deque(frames), deque(steps)
    stacks: dict[int | str, list[Span]] = defaultdict(list)
    step: Span | None = None
    for call, issue in sorted(issued, key=lambda pair: pair[1].start):
        while pending_steps and pending_steps[0].start <= issue.start:
            step = pending_steps.popleft()
        if step and issue.start < step.end:
            call.step = as_count(step.name.removeprefix(_STEP))
        while pending and pending[0].start <= issue.start:
            frame = pending.popleft()
            if frame.end > issue.start:
                stacks[frame.thread].append(frame)
        stack = stacks[issue.thread] = [frame for frame in stacks[issue.thread] if frame.end > issue.start]
        call.module = "/".join(found[1] for frame in stack if (found := _MODULE.fullmatch(frame.name))) or None
        calls = (found for frame in reversed(stack) if (found := PYTHON_CALL.fullmatch(frame.name)))
        call.site = site_text(frame_text(found[1], int(found[2]), found[3]) for found in calls)
