"""`simulate op`, `transport` and `collective`: one operator, or one kind of communication over a range of sizes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from msprof_cli.errors import UsageError
from msprof_cli.notices import notice
from msprof_cli.report.model import Report
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.chip_file import load_chip
from msprof_cli.simulator.comm.fabric import COLLECTIVES, Exchange, Fabric, Route, bus_factor
from msprof_cli.simulator.comm.ibverbs import BatchEntry, DeviceTransport, HostTransport, IoRanges, Region
from msprof_cli.simulator.comm.link import MOST_QUEUE_PAIRS, QueuePairs
from msprof_cli.simulator.cost.estimates import kernel_estimate, route_estimate
from msprof_cli.simulator.kernel import DTYPES, Kernel, dtype_named, shapes_text
from msprof_cli.simulator.ops.interface import OpRequest
from msprof_cli.simulator.ops.registry import find_op
from msprof_cli.simulator.profile import Destination, run_jobs
from msprof_cli.simulator.workload.job import SimulatedJob
from msprof_cli.simulator.workload.layout import MOST_RANKS, Layout
from msprof_cli.simulator.workload.program import benchmark, communicate

from .basis import figures_table, simulated_summary, table_of
from .view import collective_view, op_view, transport_view

_TIMES = "duration_ns", "low_ns", "high_ns"
_TRANSPORT = "simulate transport"
_BLOCK_SIZES = tuple(16384 << doublings for doublings in range(8))
_BUFFER_SIZES = tuple(4096 << doublings for doublings in range(18))
_THRESHOLDS = range(1 << 10, (8 << 20) + 1)  # HCCL takes no other HCCL_MULTI_QP_THRESHOLD.
_MOST_REQUESTS = 500_000  # Each is a task in memory, and in the profile.
# Buffers far enough apart for any size. Their addresses and keys are made up.
_LOCAL, _REMOTE = (IoRanges(Region(at << 44, 1 << 43, at), Region((at + 1) << 44, 1 << 43, at + 1)) for at in (1, 3))


def simulate_op(
    name: str,
    *,
    chip: str | Path,
    destination: Destination,
    shapes: Sequence[tuple[int, ...]] = (),
    dtype: str | None = None,
    settings: Sequence[tuple[str, str]] = (),
) -> Report:
    """A call that the real op would refuse is a `UsageError`, which quotes the real error."""
    device = load_chip(chip)
    name, op = find_op(name)
    type_name = dtype_named(dtype or op.DTYPE)
    if not type_name:
        raise UsageError(f"There is no type {dtype!r}. Give one of {', '.join(DTYPES)}.")
    request = OpRequest(device, shapes or op.SHAPES, type_name, _settings(name, op.SETTINGS, settings))
    outcome = op.simulate(request)
    launched = [work for work in outcome.call.work if isinstance(work, Kernel)]
    costs = {kernel: kernel_estimate(device, kernel).rounded() for kernel in set(launched)}
    rows = []
    for kernel in launched:
        op_type, inputs, outputs, _, cores = kernel
        rows.append((op_type, len(inputs), shapes_text(outputs), outputs[0].dtype, cores, *costs[kernel]))
    kernels = table_of("simulate op", "kernels", rows).astype({"cores": "Int64", **dict.fromkeys(_TIMES, "int64")})
    if destination.folders:
        if not launched:
            raise UsageError("This call launches no kernel, so there is no profile to write.")
        run_jobs([SimulatedJob(Fabric(device), [benchmark(device, [outcome.call])])], destination)
    summary = {
        **simulated_summary(device, destination),
        "op": name,
        "dtype": type_name,
        "kernels": len(kernels),
        **{column: int(kernels[column].sum()) for column in _TIMES},
        "timing": "calibrated" if outcome.calibrated else "uncalibrated",
        "result": outcome.facts,
    }
    tables = {"kernels": kernels, "figures": figures_table(device)}
    return Report("simulate op", summary, tables, inputs=[device.path], view=op_view)


def _settings(op: str, defaults: Mapping[str, Any], changes: Sequence[tuple[str, str]]) -> dict[str, Any]:
    settings = dict(defaults)
    for key, text in ((key.lower(), text) for key, text in changes):
        if key not in defaults:
            raise UsageError(f"{op} has no setting {key!r}. It has: {', '.join(defaults) or 'none'}.")
        kind = type(defaults[key])
        try:
            settings[key] = kind(text)
        except ValueError as error:
            raise UsageError(f"{key} must be a {'whole ' if kind is int else ''}number, but is {text!r}.") from error
    return settings


def simulate_transport(
    *,
    chip: str | Path,
    destination: Destination,
    link: str = "roce",
    sizes: Sequence[int] = _BLOCK_SIZES,
    total: int = 128 << 20,
    qps: int = 1,
    qp_threshold: int = 512 << 10,
) -> Report:
    """For each size, one batch of as many blocks as fit in `total`, and at least one."""
    device = load_chip(chip)
    if qp_threshold not in _THRESHOLDS:
        raise UsageError("--qp-threshold must be from 1K to 8192K, as HCCL_MULTI_QP_THRESHOLD must.")
    if link != "roce" and qps != 1:
        raise UsageError("Only --link roce has queue pairs.")
    queue_pairs = QueuePairs(qps, qp_threshold)
    requests = table_of(_TRANSPORT, "requests", [row for size in sizes for row in _request_rows(queue_pairs, size)])
    # The two ranks share a server unless the link is the network.
    fabric = Fabric(device, devices_per_server=1 if link == "roce" else 2, queue_pairs=queue_pairs)
    sends = [Exchange("send", "next", size, "int8", entries=max(1, total // size)) for size in sizes]
    routes = [fabric.route(send, (0, 1)) for send in sends]
    table = table_of(_TRANSPORT, "sizes", [_block_row(device, route) for route in routes])
    if table["requests"].sum() > _MOST_REQUESTS:
        raise UsageError(f"That makes more than {_MOST_REQUESTS:,} requests. Lower --total, or raise --sizes.")
    if destination.folders:
        receives = [send._replace(op="recv", group="previous") for send in sends]
        programs = [benchmark(device, list(map(communicate, calls))) for calls in (sends, receives)]
        run_jobs([SimulatedJob(fabric, programs, Layout(pp=2))], destination)
    host = HostTransport(qps, user_memory=True, family=device.family, single_op=True)
    summary = {
        **simulated_summary(device, destination),
        "link": routes[0].legs[0].link.kind,
        "qps": qps if link == "roce" else None,
        "exchange_bytes": host.exchange_bytes if link == "roce" and device.is_ascend else None,
        "peak_gb_per_s": float(table["gb_per_s"].max()),
    }
    tables = {
        "sizes": table,
        "tasks": table_of(_TRANSPORT, "tasks", [row for route in routes for row in _task_rows(route)]),
        "requests": requests if link == "roce" else requests.iloc[:0],
        "figures": figures_table(device),
    }
    return Report(_TRANSPORT, summary, tables, inputs=[device.path], view=transport_view)


def _request_rows(queue_pairs: QueuePairs, size: int) -> list[tuple[object, ...]]:
    """What the transport posts for one block."""
    qp_infos = queue_pairs.per_connection + 1
    transport = DeviceTransport(queue_pairs, qp_infos, local_ranges=_LOCAL, remote_ranges=_REMOTE)
    write = BatchEntry("write", _REMOTE.output.address, _LOCAL.input.address, size)
    failure = transport.init() or transport.batch([write])  # Success is 0.
    if failure:
        code = f"{failure:d} (HCCL_E_{failure.name})"
        raise UsageError(f"HCCL would return {code}: --qps must be from 1 to {MOST_QUEUE_PAIRS}.")
    return [(size, request.operation, request.qp, request.length) for request in transport.posted]


def _block_row(chip: Chip, route: Route) -> tuple[float, ...]:
    size, blocks = route.exchange.size_bytes, route.exchange.entries
    requests = blocks * len(route.legs[0].link.requests(size))
    return size, blocks, requests, *route_estimate(chip, route).rounded(), size * blocks / route.duration_ns


def _task_rows(route: Route) -> Iterator[tuple[object, ...]]:
    """The sender's tasks. Neighbours that are alike make one row."""
    for (name, rdma_type), alike in groupby(route.tasks(0), lambda task: (task.name, task.rdma_type)):
        tasks = list(alike)
        start, end = tasks[0].start_ns, tasks[-1].end_ns
        size = sum(task.size_bytes for task in tasks)
        yield route.exchange.size_bytes, name, rdma_type, len(tasks), size, start, end - start


def simulate_collective(
    op: str = "all_reduce",
    *,
    chip: str | Path,
    destination: Destination,
    ranks: int = 8,
    sizes: Sequence[int] = _BUFFER_SIZES,
    algorithm: str | None = None,
    devices_per_server: int | None = None,
    dtype: str = "bf16",
) -> Report:
    """A size is that of the whole buffer: the output of an all_gather, and the input of a reduce_scatter."""
    device = load_chip(chip)
    op = _collective_named(op)
    if devices_per_server and devices_per_server > device["server.devices"]:
        raise UsageError(f"A server of {device.name} has at most {device['server.devices']:.0f} devices.")
    fabric, members = Fabric(device, devices_per_server, algorithm), tuple(range(ranks))
    # As in nccl-tests, a size is rounded down to whole elements, and to an equal share where the ranks hold parts.
    unit = 1 if op in ("all_reduce", "broadcast") else ranks
    counts = sorted({max(1, size // DTYPES[dtype].width // unit) * unit for size in sizes})
    routes = [fabric.route(Exchange(op, "tp", count, dtype), members) for count in counts]
    table = table_of("simulate collective", "sizes", [_buffer_row(device, route) for route in routes])
    if destination.folders:
        if ranks > MOST_RANKS:
            raise UsageError(f"A profile may have up to {MOST_RANKS:,} ranks.")
        program = benchmark(device, [communicate(route.exchange) for route in routes])
        run_jobs([SimulatedJob(fabric, [program], Layout(tp=ranks))], destination)
    summary = {
        **simulated_summary(device, destination),
        "op": op,
        "dtype": dtype,
        "ranks": ranks,
        "servers": -(-ranks // fabric.server_size),
        "algorithm": routes[0].algorithm,
        "peak_bus_gb_per_s": float(table["bus_gb_per_s"].max()),
    }
    is_uneven = ranks > fabric.server_size and ranks % fabric.server_size
    notices = [notice("uneven_servers", count=ranks)] if is_uneven else []
    tables = {"sizes": table, "figures": figures_table(device)}
    return Report("simulate collective", summary, tables, notices=notices, inputs=[device.path], view=collective_view)


def _buffer_row(chip: Chip, route: Route) -> tuple[float, ...]:
    exchange = route.exchange
    bandwidth = exchange.size_bytes / route.duration_ns
    bus_bandwidth = bandwidth * bus_factor(exchange.op, len(route.members))
    return exchange.size_bytes, exchange.elements, *route_estimate(chip, route).rounded(), bandwidth, bus_bandwidth


def _collective_named(name: str) -> str:
    """AllReduce, all-reduce and allreduce are all all_reduce."""
    letters = "".join(filter(str.isalpha, name)).lower()
    for op in COLLECTIVES:
        if op.replace("_", "") == letters:
            return op
    raise UsageError(f"There is no collective {name!r}. Give one of {', '.join(COLLECTIVES)}.")
