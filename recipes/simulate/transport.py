"""`simulate transport`: point-to-point writes between two devices."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import pandas as pd

from msprof_cli.errors import UsageError
from msprof_cli.report.model import Report
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.chip_file import chip_path, load_chip
from msprof_cli.simulator.comm.fabric import Exchange, Fabric, Route
from msprof_cli.simulator.comm.ibverbs import DeviceTransport, Entry, HcclResult, HostTransport
from msprof_cli.simulator.comm.memory import IoRanges, Region
from msprof_cli.simulator.comm.requests import MOST_QUEUE_PAIRS, QueuePairs
from msprof_cli.simulator.profile import Destination, run_jobs
from msprof_cli.simulator.workload.job import Job
from msprof_cli.simulator.workload.layout import Layout
from msprof_cli.simulator.workload.program import benchmark, communicate

from .basis import figures_table, simulated_summary
from .view import transport_view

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
    requests = pd.concat([_work_requests(queue_pairs, size) for size in sizes], ignore_index=True)
    fabric = Fabric(device, 1 if link == "roce" else 2, queue_pairs=queue_pairs)
    routes = [
        fabric.route(Exchange("send", "next", size, "int8", entries=max(1, total // size)), (0, 1)) for size in sizes
    ]
    table = pd.DataFrame([_transfer(route) for route in routes])
    if table["requests"].sum() > _MOST_REQUESTS:
        raise UsageError(f"That makes more than {_MOST_REQUESTS:,} requests. Lower --total, or raise --sizes.")
    if destination.folders:
        run_jobs([_job(device, fabric, [route.exchange for route in routes])], destination)
    summary = {
        **simulated_summary(device, destination),
        "link": routes[0].legs[0].link.kind,
        "qps": qps if link == "roce" else None,
        "exchange_bytes": _exchange_bytes(device, qps) if link == "roce" and device.is_ascend else None,
        "peak_gb_per_s": float(table["gb_per_s"].max()),
    }
    tables = {
        "sizes": table,
        "tasks": pd.DataFrame([run for route in routes for run in _task_runs(route)]),
        "requests": requests if link == "roce" else requests.iloc[:0],
        "figures": figures_table(device),
    }
    return Report("simulate transport", summary, tables, inputs=[chip_path(chip)], view=transport_view)


def _exchange_bytes(chip: Chip, qps: int) -> int:
    return HostTransport(qps, user_memory=True, family=chip.family, single_op=True).exchange_bytes


def _work_requests(queue_pairs: QueuePairs, size: int) -> pd.DataFrame:
    """What the transport posts for one block."""
    qp_infos = queue_pairs.per_connection + 1
    transport = DeviceTransport(queue_pairs, qp_infos, local_ranges=_LOCAL, remote_ranges=_REMOTE)
    result = transport.init() or transport.batch([Entry("write", _REMOTE.output.address, _LOCAL.input.address, size)])
    if result != HcclResult.SUCCESS:
        raise UsageError(
            f"HCCL would return {result:d} (HCCL_E_{result.name}): --qps must be from 1 to {MOST_QUEUE_PAIRS}."
        )
    rows = [(size, request.operation, request.qp, request.length) for request in transport.posted]
    return pd.DataFrame(rows, columns=["block_bytes", "operation", "qp", "size_bytes"])


def _transfer(route: Route) -> dict[str, float]:
    size, blocks = route.exchange.size_bytes, route.exchange.entries
    return {
        "block_bytes": size,
        "blocks": blocks,
        "requests": blocks * len(route.legs[0].link.requests(size)),
        "duration_ns": route.duration_ns,
        "gb_per_s": size * blocks / route.duration_ns,
    }


def _task_runs(route: Route) -> list[dict[str, object]]:
    """The sender's tasks. Neighbours that are alike make one row."""
    rows: list[dict[str, object]] = []
    for (name, rdma_type), alike in groupby(route.tasks(0), lambda task: (task.name, task.rdma_type)):
        tasks = list(alike)
        rows.append(
            {
                "block_bytes": route.exchange.size_bytes,
                "task": name,
                "rdma_type": rdma_type,
                "count": len(tasks),
                "size_bytes": sum(task.size_bytes for task in tasks),
                "start_ns": tasks[0].start_ns,
                "duration_ns": tasks[-1].end_ns - tasks[0].start_ns,
            }
        )
    return rows


def _job(chip: Chip, fabric: Fabric, sends: Sequence[Exchange]) -> Job:
    receives = [send._replace(op="recv", group="previous") for send in sends]
    return Job(fabric, [benchmark(chip, list(map(communicate, calls))) for calls in (sends, receives)], Layout(pp=2))
