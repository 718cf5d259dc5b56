"""PyTorch profiler (Kineto) traces, from NVIDIA and AMD GPUs."""

from typing import Any

import numpy as np

from msprof_cli.arrays import Mask, factorize, find
from msprof_cli.errors import InputError
from msprof_cli.readers.chrome import ChromeTrace
from msprof_cli.readers.events import Events, EventSpans, MemoryEvents, autograd_links, op_ranges
from msprof_cli.readers.kineto.calls import kineto_calls
from msprof_cli.readers.kineto.graph_captures import RecordedCalls, Recording
from msprof_cli.readers.launches import LinkedCalls, LinkedWork, join_launches
from msprof_cli.readers.values import INT32_MAX, as_count, as_dict, as_list
from msprof_cli.trace.calls import MOST_RANKS
from msprof_cli.trace.host import ANY_THREAD, is_stall
from msprof_cli.trace.model import NEVER, Allocations, HostCalls, Kind, Memory, MemoryCurve, Need, Trace, Work

FORMAT = "kineto"
# Traces from 2021 use the second spelling of each.
_COPIES = ("gpu_memcpy", "memcpy", "gpu_memset", "memset")
_CALLS = ("cuda_runtime", "runtime", "cuda_driver")
_OPS = ("cpu_op", "operator", "user_annotation", "python_function")
_HOST_MEMORY = 0
_PIDS_SHOWN = 4  # So many make the point, and keep the error on one line.


def kineto_recording(file: ChromeTrace, events: Events, needs: Need) -> Recording:
    spans, header = events.spans, file.header
    if _in_category(spans, "mtia_runtime", "mtia_ccp_events").any():
        remedy = "Capture on an NVIDIA or AMD GPU, or on an Ascend NPU."
        raise InputError(file.path, "it is a trace of Meta's MTIA accelerator, whose kernels we do not read", remedy)
    on_device = _as_work(spans[_in_category(spans, "kernel", *_COPIES)])
    calls = spans[_in_category(spans, *_CALLS)]
    ran = find(on_device.link, calls.link) >= 0
    pids = sorted({events.threads[thread].pid for thread in factorize(calls.thread[ran])[1]})
    if len(pids) > 1:
        shown = ", ".join(pids[:_PIDS_SHOWN])
        cause = f"it merges {len(pids)} processes (pids {shown}), whose kernels cannot be told apart"
        raise InputError(file.path, cause, "Pass the folder with each rank's own trace.")
    work, syncs, lost = join_launches(on_device, LinkedCalls.of(calls))

    device, job = _device(header.device_properties, work), as_dict(header.distributed_info)
    trace = Trace(
        file.path,
        FORMAT,
        _stated(job.get("rank"), INT32_MAX + 1),
        work,
        op_ranges(spans[_in_category(spans, *_OPS)]),
        autograd_links(events.flows),
        syncs,
        _stalls(spans),
        memory=_memory(events.memory),
        lost=lost,
        world_size=_stated(job.get("world_size"), MOST_RANKS) or None,
        epoch_ns=_stated(header.base_time_nanoseconds, NEVER) or 0,
        frames=events.frames,
        dump=kineto_calls(events, job) if Need.CALLS in needs else None,
        autograd_threads=frozenset(n for n, thread in enumerate(events.threads) if "pt_autograd" in thread.name),
        device_name=str(device["name"]) if device.get("name") else None,
        multiprocessors=as_count(device.get("numSms", device.get("multiProcessorCount")), 0) or None,
        simulated=bool(header.simulated),
    )
    return Recording(trace, RecordedCalls.of(calls, kernel=calls.detail, ran=ran))


def _in_category(spans: EventSpans, *categories: str) -> Mask:
    return spans.category.where(lambda category: category.lower() in categories)


def _stated(value: object, bound: int) -> int | None:
    return value if type(value) is int and 0 <= value < bound else None


def _as_work(spans: EventSpans) -> LinkedWork:
    return LinkedWork(
        **spans.columns("start", "end", "name", "link", "collective", "stream", "graph_id", "node_id", "blocks"),
        kind=np.where(_in_category(spans, *_COPIES), Kind.COPY, Kind.COMPUTE),
        device=spans.device.clip(0),
        group=spans.detail,
    )


def _stalls(spans: EventSpans) -> HostCalls:
    """The profiler's overhead is on a separate track, with no thread."""
    stalls = spans[_in_category(spans, "overhead", *_CALLS) & spans.name.where(is_stall)]
    return HostCalls.of(stalls, thread=np.where(_in_category(stalls, "overhead"), ANY_THREAD, stalls.thread))


def _device(properties: Any, work: Work) -> dict[str, Any]:
    devices = [device for device in as_list(properties) if isinstance(device, dict)]
    used = [device for device in devices if len(work) and device.get("id") == int(work.device[0])] or devices
    return used[0] if used else {}


def _memory(events: MemoryEvents) -> Memory | None:
    """The memory of the device with the highest peak, which is the one that runs out first."""
    events = events[(events.device_type != _HOST_MEMORY) & (events.size != 0)]
    if not len(events):
        return None
    devices = (events[events.device == device] for device in np.unique(events.device))
    return max(map(_memory_of_device, devices), key=lambda memory: memory.curve.allocated.max())


def _memory_of_device(events: MemoryEvents) -> Memory:
    events = events[np.argsort(events.start, kind="stable")]
    is_relative = bool((events.allocated < 0).all())
    allocated = events.size.cumsum() if is_relative else events.allocated
    curve = MemoryCurve(time=events.start, allocated=allocated, reserved=events.reserved)

    # Addresses are reused, so a block lasts until the next event at its address.
    by_address = np.argsort(events.address, kind="stable")
    earlier, later = by_address[:-1], by_address[1:]
    end = np.full(len(events), NEVER)
    end[earlier] = np.where(events.address[earlier] == events.address[later], events.start[later], NEVER)
    blocks = Allocations.of(events, end=end)[(events.size > 0) & (events.address >= 0)]
    return Memory(curve, blocks, max(int(allocated[0] - events.size[0]), 0), is_relative)
