"""PyTorch profiler (Kineto) traces, from NVIDIA and AMD GPUs."""

from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.errors import InputError
from msprof_cli.readers.chrome import ChromeTrace
from msprof_cli.readers.events import Events
from msprof_cli.readers.gpu import join_launches
from msprof_cli.readers.kineto.calls import kineto_calls
from msprof_cli.readers.kineto.graph_captures import Recording
from msprof_cli.readers.kineto.memory import kineto_memory
from msprof_cli.readers.legacy.arrays import find, subset, where_text
from msprof_cli.readers.legacy.model import LINK_COLUMNS, RANGE_COLUMNS, Mask, Trace, columns_of, stall_table, table
from msprof_cli.readers.values import as_count, as_dict, as_list
from msprof_cli.trace.host import ANY_THREAD, GARBAGE_COLLECTION, is_stall
from msprof_cli.trace.model import Kind, Need, Origin

FORMAT = "kineto"
# Traces from 2021 use the second spelling of each.
_KERNELS = ("kernel",)
_COPIES = ("gpu_memcpy", "memcpy", "gpu_memset", "memset")
_CALLS = ("cuda_runtime", "runtime", "cuda_driver")
_OPS = ("cpu_op", "operator", "user_annotation")
_MODULES = ("python_function",)


def kineto_recording(file: ChromeTrace, events: Events, needs: Need) -> Recording:
    spans = events.spans.rename(columns={"link": "correlation"})

    def having(*categories: str) -> Mask:
        return where_text(spans["cat"], lambda category: category.lower() in categories)

    kind = np.where(having(*_COPIES), Kind.COPY, Kind.COMPUTE).astype(np.int8)
    on_device = subset(spans.assign(kind=kind, graph=False), having(*_KERNELS, *_COPIES))
    on_device = on_device.assign(device=on_device["device"].clip(0), group=on_device["detail"])
    calls = subset(spans, having(*_CALLS))
    ran = find(on_device["correlation"].to_numpy(), calls["correlation"].to_numpy()) >= 0
    if len(pids := sorted({events.threads[thread].pid for thread in pd.unique(calls["thread"][ran])})) > 1:
        cause = f"it merges {len(pids)} processes (pids {', '.join(pids[:4])}), whose kernels cannot be told apart"
        raise InputError(file.path, cause, "Pass the folder with each rank's own trace.")
    work, syncs, lost = join_launches(on_device, calls)

    header = file.header
    device = _device(header.device_properties, work)
    rank, world_size = (as_dict(header.distributed_info).get(name) for name in ("rank", "world_size"))
    trace = Trace(
        file.path,
        FORMAT,
        rank if type(rank) is int and 0 <= rank < 2**31 else None,
        work,
        op_ranges(subset(spans, having(*_OPS, *_MODULES))),
        backward_links(events.flows),
        syncs,
        _stalls(spans, having(*_CALLS), having("overhead")),
        memory=kineto_memory(events.allocations, work),
        lost=lost,
        world_size=world_size if type(world_size) is int and 0 < world_size < 2**20 else None,
        epoch_ns=base if type(base := header.base_time_nanoseconds) is int and 0 <= base < 2**62 else 0,
        frames=frame_table(events.frames),
        dump=kineto_calls(events, header.distributed_info) if Need.CALLS in needs else None,
        autograd_threads=frozenset(n for n, thread in enumerate(events.threads) if "pt_autograd" in thread.name),
        device_name=str(device["name"]) if device.get("name") else None,
        multiprocessors=as_count(device.get("numSms", device.get("multiProcessorCount")), 0) or None,
        simulated=bool(header.simulated),
    )
    return Recording(trace, calls[["start", "thread", "name", "detail"]].assign(ran=ran))


def op_ranges(spans: pd.DataFrame) -> pd.DataFrame:
    """PyTorch's own events, which torch_npu writes in the same way."""
    is_module = where_text(spans["cat"], lambda category: category in _MODULES)
    is_module &= where_text(spans["name"], GARBAGE_COLLECTION.__ne__)
    return table(
        RANGE_COLUMNS,
        **columns_of(spans, "start", "end", "thread", "sequence", "backward", "input_shapes", "scalars"),
        label=spans["name"].array,
        origin=np.where(is_module, Origin.MODULE_CALL, Origin.OP),
        input_dtypes=spans["detail"].array,
    )


def frame_table(spans: pd.DataFrame) -> pd.DataFrame:
    return table(RANGE_COLUMNS, **columns_of(spans, "start", "end", "thread"), label=spans["name"].array)


def backward_links(flows: pd.DataFrame) -> pd.DataFrame:
    flows = flows[flows["cat"] == "fwdbwd"]
    return table(
        LINK_COLUMNS,
        forward_thread=flows["from_thread"].to_numpy(),
        forward_start=flows["from_start"].to_numpy(),
        thread=flows["to_thread"].to_numpy(),
        start=flows["to_start"].to_numpy(),
    )


def _stalls(spans: pd.DataFrame, is_call: Mask, is_overhead: Mask) -> pd.DataFrame:
    """The profiler's own overhead is on a track of its own, with no thread."""
    is_kept = (is_call | is_overhead) & where_text(spans["name"], is_stall)
    rows = subset(spans[["start", "end", "thread", "name"]], is_kept)
    return stall_table(rows.assign(thread=np.where(is_overhead[is_kept], ANY_THREAD, rows["thread"])))


def _device(properties: Any, work: pd.DataFrame) -> dict[str, Any]:
    devices = [device for device in as_list(properties) if isinstance(device, dict)]
    used = [device for device in devices if len(work) and device.get("id") == work["device"].iloc[0]] or devices
    return used[0] if used else {}
