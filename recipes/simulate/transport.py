"""`simulate transport`: point-to-point writes between two devices."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

from msprof_cli.errors import UsageError
from msprof_cli.report.model import Report
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.chip_file import load_chip
from msprof_cli.simulator.comm.fabric import Exchange, Fabric, Route
from msprof_cli.simulator.comm.ibverbs import BatchEntry, DeviceTransport, HostTransport
from msprof_cli.simulator.comm.memory import IoRanges, Region
from msprof_cli.simulator.comm.requests import MOST_QUEUE_PAIRS, QueuePairs
from msprof_cli.simulator.cost.estimates import route_estimate
from msprof_cli.simulator.profile import Destination, run_jobs
from msprof_cli.simulator.workload.job import SimulatedJob
from msprof_cli.simulator.workload.layout import Layout
from msprof_cli.simulator.workload.program import benchmark, communicate

from .basis import figures_table, simulated_summary, table_of
from .view import transport_view

_RECIPE = "simulate transport"
DEFAULT_SIZES = tuple(16384 << doublings for doublings in range(8))
_THRESHOLDS = range(1 << 10, (8 << 20) + 1)
_MOST_REQUESTS = 500_000
# Buffers far enough apart for any size. Their addresses and keys are made up.
_LOCAL, _REMOTE = (IoRanges(Region(at << 44, 1 << 43, at), Region((at + 1) << 44, 1 << 43, at + 1)) for at in (1, 3))


def simulate_transport(
    *,
    chip: str | Path,
    link: str = "roce",
    sizes: Sequence[int] = DEFAULT_SIZES,
    total: int = 128 << 20,
    qps: int = 1,
    qp_threshold: int = 512 << 10,
    folder: Path | None = None,
    chrome: Path | None = None,
    overwrite: bool = False,
) -> Report:
    """For each size, one batch of as many blocks as fit in `total`, and at least one."""
    destination, device = Destination(folder, chrome, overwrite), load_chip(chip)
    if qp_threshold not in _THRESHOLDS:
        raise UsageError("--qp-threshold must be from 1K to 8192K, as HCCL_MULTI_QP_THRESHOLD must.")
    if link != "roce" and qps != 1:
        raise UsageError("Only --link roce has queue pairs.")
    queue_pairs = QueuePairs(qps, qp_threshold)
    requests = table_of(_RECIPE, "requests", [row for size in sizes for row in _request_rows(queue_pairs, size)])
    # The two ranks share a server unless the link is the network.
    fabric = Fabric(device, devices_per_server=1 if link == "roce" else 2, queue_pairs=queue_pairs)
    sends = [Exchange("send", "next", size, "int8", entries=max(1, total // size)) for size in sizes]
    routes = [fabric.route(send, (0, 1)) for send in sends]
    table = table_of(_RECIPE, "sizes", [_size_row(device, route) for route in routes])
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
        "tasks": table_of(_RECIPE, "tasks", [row for route in routes for row in _task_rows(route)]),
        "requests": requests if link == "roce" else requests.iloc[:0],
        "figures": figures_table(device),
    }
    return Report(_RECIPE, summary, tables, inputs=[device.path], view=transport_view)


def _request_rows(queue_pairs: QueuePairs, size: int) -> list[tuple[object, ...]]:
    """What the transport posts for one block."""
    qp_infos = queue_pairs.per_connection + 1
    transport = DeviceTransport(queue_pairs, qp_infos, local_ranges=_LOCAL, remote_ranges=_REMOTE)
    write = BatchEntry("write", _REMOTE.output.address, _LOCAL.input.address, size)
    if failure := transport.init() or transport.batch([write]):  # Success is 0.
        code = f"{failure:d} (HCCL_E_{failure.name})"
        raise UsageError(f"HCCL would return {code}: --qps must be from 1 to {MOST_QUEUE_PAIRS}.")
    return [(size, request.operation, request.qp, request.length) for request in transport.posted]


def _size_row(chip: Chip, route: Route) -> tuple[float, ...]:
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
