"""`simulate model`: a transformer job on a chip."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from msprof_cli.errors import UsageError
from msprof_cli.notices import Notice, notice
from msprof_cli.report.model import Report
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.chip_file import load_chip
from msprof_cli.simulator.comm.fabric import Fabric, SlowLink
from msprof_cli.simulator.profile import Destination, Truth, run_jobs
from msprof_cli.simulator.workload.architecture import config_path, load_architecture
from msprof_cli.simulator.workload.faults import Faults, LateRank, SlowModule, Stall, UnevenRouting, plant
from msprof_cli.simulator.workload.job import SimulatedJob
from msprof_cli.simulator.workload.layout import Layout
from msprof_cli.simulator.workload.program import graph_replay
from msprof_cli.simulator.workload.settings import Workload
from msprof_cli.simulator.workload.shares import Footprint, footprint
from msprof_cli.simulator.workload.timeline import step_range
from msprof_cli.simulator.workload.transformer import record_stages

from .basis import figures_table, simulated_summary
from .view import model_view

_DEFAULT_LAYOUT = Layout(tp=2)  # The smallest job that communicates.
_FAULT_TYPES: dict[str, Any] = {"slow_module": SlowModule, "late_rank": LateRank, "slow_link": SlowLink, "stall": Stall}


def simulate_model(
    *,
    chip: str | Path,
    destination: Destination,
    baseline: str | Path | None = None,
    model: str | Path = "qwen3-8b",
    layers: int | None = None,
    dtype: str | None = None,
    steps: int = 3,
    noise: float = 0.01,
    seed: int = 0,
    **options: Any,
) -> Report:
    """Simulate a job. With `baseline`, the same job also runs on that chip, without the faults.

    The other options are the fields of `Layout`, `Faults` and `Workload`.
    """
    chips = [load_chip(name) for name in (baseline, chip) if name]
    architecture, notices = load_architecture(model, quantized="quant" in options)
    architecture = architecture._replace(layers=layers or architecture.layers)
    if dtype is None:
        dtype = "bf16" if all("hardware.matrix_tflops_bf16" in device.figures for device in chips) else "fp16"
    layout = Layout(*(options.pop(name, default) for name, default in _DEFAULT_LAYOUT._asdict().items()))
    planted = {name: kind(*options.pop(name)) for name, kind in _FAULT_TYPES.items() if name in options}
    faults = Faults(ai_cpu=options.pop("ai_cpu", None), **planted)
    workload = Workload(architecture, layout, dtype=dtype, **options)
    if workload.routing_skew > 1:
        busy_ranks = range(layout.ep - 1, layout.ranks, layout.ep)
        faults = faults._replace(uneven_routing=UnevenRouting(busy_ranks, workload.routing_skew))
    _check_faults(faults, chips[-1], layout)

    plans = [(chips[-1], workload, faults)]
    if baseline:
        plans.insert(0, (chips[0], replace(workload, routing_skew=1), Faults()))
    jobs = [replace(_job(*plan), steps=steps, noise=noise, seed=seed) for plan in plans]
    memories = [_memory(device, footprint(work), notices) for device, work, _ in plans]
    truths = run_jobs(jobs, destination)
    job, ranks = jobs[-1], truths[-1].ranks()
    times = [_step_times(*run) for run in zip(jobs, truths, strict=True)]
    of_baseline = {"chip": chips[0].name, "fits": memories[0]["fits"], **times[0]}
    tokens = layout.dp * workload.microbatches * workload.tokens
    summary = {
        **simulated_summary(job.chip, destination),
        **memories[-1],
        "model": str(model),
        "mode": workload.mode,
        "dtype": dtype,
        "quant": workload.quant,
        "graph": workload.graph,
        "schedule": workload.schedule if workload.training else None,
        "recompute": workload.recompute,
        "layers": architecture.layers,
        "ranks": layout.ranks,
        **layout._asdict(),
        "microbatches": workload.microbatches,
        "steps": steps,
        "kernels": int(ranks["kernels"].sum()),
        **times[-1],
        "tokens_per_s": tokens * 1e9 / times[-1]["step_ns"],
        **{f"baseline_{key}": value if baseline else None for key, value in of_baseline.items()},
        "faults": [fault["kind"] for fault in faults.describe(job.programs)],
    }
    tables = {"modules": _modules(truths[-1], job), "ranks": ranks, "figures": figures_table(*chips)}
    inputs = [path for path in (config_path(model), *(device.path for device in chips)) if path]
    return Report("simulate model", summary, tables, notices=notices, inputs=inputs, view=model_view)


def _check_faults(faults: Faults, chip: Chip, layout: Layout) -> None:
    named = list(faults.slow_link.ranks) if faults.slow_link else []
    if faults.late_rank:
        named.append(faults.late_rank.rank)
    if beyond := [rank for rank in named if rank >= layout.ranks]:
        raise UsageError(f"There is no rank {beyond[0]}: tp x dp x pp gives ranks 0 to {layout.ranks - 1}.")
    if faults.ai_cpu and not chip.is_ascend:
        raise UsageError(f"--ai-cpu needs an Ascend chip; {chip.name} has no AI CPU.")


def _memory(chip: Chip, needs: Footprint, notices: list[Notice]) -> dict[str, object]:
    """The summary's fields on memory, and a notice if the job does not fit."""
    capacity = round(chip["hardware.memory_gib"] * 2**30) if "hardware.memory_gib" in chip.figures else None
    fits = None if capacity is None else sum(needs) <= capacity
    if fits is False:
        notices.append(notice("out_of_memory", chip=chip.name, has_bytes=capacity, needs_bytes=sum(needs)))
    return {"fits": fits, "capacity_bytes": capacity, "memory_bytes": sum(needs), **needs._asdict()}


def _step_times(job: SimulatedJob, truth: Truth) -> dict[str, int]:
    step_ns = truth.ranks()["host_ns"].max() / job.steps
    low, high = step_range(job)
    return {"step_ns": round(step_ns), "step_low_ns": round(low * step_ns), "step_high_ns": round(high * step_ns)}


def _job(chip: Chip, workload: Workload, faults: Faults) -> SimulatedJob:
    # A replay skips the model's host code, so a stall goes into the step around it.
    in_model = faults._replace(stall=None) if workload.graph else faults
    programs = plant(record_stages(chip, workload), in_model, chip)
    busy = plant(record_stages(chip, workload, busy=True), in_model, chip) if faults.uneven_routing else []
    replay = plant([graph_replay(chip)], Faults(stall=faults.stall), chip)[0] if workload.graph else None
    fabric = Fabric(chip, slow_link=faults.slow_link)
    return SimulatedJob(
        fabric,
        programs,
        workload.layout,
        faults=faults,
        busy_programs=busy,
        replay=replay,
        records_capture=workload.graph and not workload.no_marks,
    )


def _modules(truth: Truth, job: SimulatedJob) -> pd.DataFrame:
    """Self time for one step, as the mean over ranks."""
    by_rank = pd.DataFrame([truth.self_ns(rank) for rank in range(job.layout.ranks)])
    totals = by_rank.sum().sort_values(ascending=False)
    phases, paths = zip(*(str(owner).split(":", 1) for owner in totals.index), strict=True)
    self_ns = (totals.to_numpy() / (job.steps * job.layout.ranks)).round().astype("int64")
    return pd.DataFrame({"phase": phases, "path": paths, "self_ns": self_ns, "self_share": self_ns / self_ns.sum()})
