"""`simulate op`: one operator's checks, kernels and time."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from msprof_cli.errors import UsageError
from msprof_cli.report.model import Report
from msprof_cli.simulator.chip_file import load_chip
from msprof_cli.simulator.comm.fabric import Fabric
from msprof_cli.simulator.cost.estimates import kernel_estimate
from msprof_cli.simulator.kernel import DTYPES, Kernel, dtype_named, shapes_text
from msprof_cli.simulator.ops.interface import OpRequest
from msprof_cli.simulator.ops.registry import find_op
from msprof_cli.simulator.profile import Destination, run_jobs
from msprof_cli.simulator.workload.job import SimulatedJob
from msprof_cli.simulator.workload.program import benchmark

from .basis import figures_table, simulated_summary, table_of
from .view import op_view

_TIMES = "duration_ns", "low_ns", "high_ns"


def simulate_op(
    name: str,
    *,
    chip: str | Path,
    shapes: Sequence[tuple[int, ...]] = (),
    dtype: str | None = None,
    settings: Sequence[tuple[str, str]] = (),
    folder: Path | None = None,
    chrome: Path | None = None,
    overwrite: bool = False,
) -> Report:
    """A call that the real op would refuse is a `UsageError`, which quotes the real error."""
    destination, device = Destination(folder, chrome, overwrite), load_chip(chip)
    name, op = find_op(name)
    if not (own_dtype := dtype_named(dtype or op.DTYPE)):
        raise UsageError(f"There is no type {dtype!r}. Give one of {', '.join(DTYPES)}.")
    request = OpRequest(device, shapes or op.SHAPES, own_dtype, _settings(name, op.SETTINGS, settings))
    outcome = op.simulate(request)
    launched = [work for work in outcome.call.work if isinstance(work, Kernel)]
    costs = {kernel: kernel_estimate(device, kernel).rounded() for kernel in set(launched)}
    rows = [
        (k.op_type, len(k.inputs), shapes_text(k.outputs), k.outputs[0].dtype, k.cores, *costs[k]) for k in launched
    ]
    kernels = table_of("simulate op", "kernels", rows).astype({"cores": "Int64", **dict.fromkeys(_TIMES, "int64")})
    if destination.folders:
        if not launched:
            raise UsageError("This call launches no kernel, so there is no profile to write.")
        run_jobs([SimulatedJob(Fabric(device), [benchmark(device, [outcome.call])])], destination)
    summary = {
        **simulated_summary(device, destination),
        "op": name,
        "dtype": own_dtype,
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
