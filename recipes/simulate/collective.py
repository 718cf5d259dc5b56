"""`simulate collective`: time and bandwidth over a range of sizes, as nccl-tests reports them."""

from collections.abc import Sequence
from pathlib import Path

from msprof_cli.errors import UsageError
from msprof_cli.notices import notice
from msprof_cli.report.model import Report
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.chip_file import load_chip
from msprof_cli.simulator.comm.algorithms import COLLECTIVES, bus_factor
from msprof_cli.simulator.comm.fabric import Exchange, Fabric, Route
from msprof_cli.simulator.cost.estimates import route_estimate
from msprof_cli.simulator.kernel import DTYPES
from msprof_cli.simulator.profile import Destination, run_jobs
from msprof_cli.simulator.workload.job import SimulatedJob
from msprof_cli.simulator.workload.layout import MOST_RANKS, Layout
from msprof_cli.simulator.workload.program import benchmark, communicate

from .basis import figures_table, simulated_summary, table_of
from .view import collective_view

DEFAULT_SIZES = tuple(4096 << doublings for doublings in range(18))


def simulate_collective(
    op: str = "all_reduce",
    *,
    chip: str | Path,
    ranks: int = 8,
    sizes: Sequence[int] = DEFAULT_SIZES,
    algorithm: str | None = None,
    devices_per_server: int | None = None,
    dtype: str = "bf16",
    folder: Path | None = None,
    chrome: Path | None = None,
    overwrite: bool = False,
) -> Report:
    """A size is that of the whole buffer: the output of an all_gather, and the input of a reduce_scatter."""
    destination, device = Destination(folder, chrome, overwrite), load_chip(chip)
    op = _collective_named(op)
    if devices_per_server and devices_per_server > device["server.devices"]:
        raise UsageError(f"A server of {device.name} has at most {device['server.devices']:.0f} devices.")
    fabric, members = Fabric(device, devices_per_server, algorithm), tuple(range(ranks))
    # As in nccl-tests, a size is rounded down to whole elements, and to an equal share where the ranks hold parts.
    unit = 1 if op in ("all_reduce", "broadcast") else ranks
    counts = sorted({max(1, size // DTYPES[dtype].width // unit) * unit for size in sizes})
    routes = [fabric.route(Exchange(op, "tp", count, dtype), members) for count in counts]
    table = table_of("simulate collective", "sizes", [_size_row(device, route) for route in routes])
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


def _size_row(chip: Chip, route: Route) -> tuple[float, ...]:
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
