"""`simulate serve`: a server's run, written as a Kineto trace."""

from collections.abc import Collection
from pathlib import Path

import msgspec

from msprof_cli.atomic import replacing
from msprof_cli.errors import UsageError
from msprof_cli.report.blocks import Block, Table, Verdict, declared_columns
from msprof_cli.report.model import Report
from msprof_cli.report.output import check_not_input
from msprof_cli.schema import declared
from msprof_cli.simulator.chip_file import load_chip
from msprof_cli.simulator.serving import Server, ServingRun
from msprof_cli.simulator.workload.architecture import config_path, load_architecture
from msprof_cli.simulator.workload.layout import Layout
from msprof_cli.simulator.workload.settings import Workload
from msprof_cli.words import counted

_LARGEST_BATCH = 1 << 14
_MOST_LAYER_CALLS = 50_000  # The trace is held in memory, and this many make about half a million kernels.
_NOISE = 0.01


def simulate_serve(
    trace: Path,
    *,
    chip: str | Path,
    model: str | Path = "qwen3-0.6b",
    layers: int | None = None,
    batches: Collection[int] = (1, 8, 32),
    steps: int = 6,
    prompt: int = 1024,
    graph_up_to: int = _LARGEST_BATCH,
    draft_layers: int = 0,
    seed: int = 0,
    overwrite: bool = False,
) -> Report:
    device = load_chip(chip)
    architecture, notices = load_architecture(model, quantized=False)
    architecture = architecture._replace(layers=layers or architecture.layers)
    inputs = [path for path in (config_path(model), device.path) if path]
    check_not_input(trace, inputs)
    if device.is_ascend:
        raise UsageError(f"A serving run is written as a Kineto trace, so it needs a GPU, not {device.name}.")
    if trace.suffix.lower() != ".json" or (trace.exists() and not overwrite):
        raise UsageError(f"{trace} must be a new .json file. To replace one, add --overwrite.")
    if not 0 < min(batches) <= max(batches) <= _LARGEST_BATCH:
        raise UsageError(f"A batch has 1 to {_LARGEST_BATCH:,} requests.")
    if (architecture.layers + 3 * draft_layers) * steps * len(batches) > _MOST_LAYER_CALLS:
        raise UsageError(f"The run is too long: layers x steps x batches may be up to {_MOST_LAYER_CALLS:,}.")

    dtype = "bf16" if "hardware.matrix_tflops_bf16" in device.figures else "fp16"
    workload = Workload(architecture, Layout(tp=1), sequence=prompt, dtype=dtype, no_marks=True)
    run = ServingRun(Server(device, workload, sorted(batches), steps, graph_up_to, draft_layers, _NOISE, seed))
    with replacing(trace) as scratch:
        scratch.write_bytes(msgspec.json.encode(run.trace()))
    table = declared("simulate serve", "steps").frame(step._asdict() for step in run.steps)
    summary = {"simulated": True, "chip": device.name, "model": str(model), "written": [str(trace)]}
    return Report("simulate serve", summary, {"steps": table}, notices=notices, inputs=inputs, view=_view)


def _view(report: Report) -> list[Block]:
    steps, summary = report.tables["steps"], report.summary
    rows = steps.groupby(["kind", "requests", "graph"], as_index=False)[["wall_ns", "device_ns"]].mean()
    text = f"Simulated {counted(len(steps), 'step')} of a server on {summary['chip']}, in {summary['written'][0]}."
    return [Verdict(text), Table("Time of a step", rows, declared_columns("simulate serve", "steps", *rows.columns))]
