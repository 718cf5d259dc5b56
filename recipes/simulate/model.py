"""`simulate model`: a transformer job on a chip."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from msprof_cli.errors import UsageError
from msprof_cli.notices import Notice, notice
from msprof_cli.report.model import Report
from msprof_cli.schema import SIDE_NAMES
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.chip_file import load_chip
from msprof_cli.simulator.comm.fabric import Fabric, SlowLink
from msprof_cli.simulator.profile import Destination, run_jobs
from msprof_cli.simulator.workload.architecture import config_path, load_architecture
from msprof_cli.simulator.workload.faults import (
    Faults,
    LateRank,
    SlowModule,
    Stall,
    fall_back_to_ai_cpu,
    paths_inside,
    with_stall,
)
from msprof_cli.simulator.workload.job import SimulatedJob
from msprof_cli.simulator.workload.layout import Layout
from msprof_cli.simulator.workload.transformer import Workload, record_stages
from msprof_cli.simulator.workload.truth import Truth

from .basis import figures_table, simulated_summary
from .view import model_view


def simulate_model(
    *,
    chip: str | Path,
    model: str | Path = "qwen3-8b",
    mode: str = "inference",
    layers: int | None = None,
    batch: int = 1,
    sequence: int = 2048,
    microbatches: int = 1,
    steps: int = 3,
    tp: int = 2,
    dp: int = 1,
    pp: int = 1,
    dtype: str | None = None,
    noise: float = 0.01,
    seed: int = 0,
    slow_module: tuple[str, float] | None = None,
    late_rank: tuple[int, int] | None = None,
    slow_link: tuple[tuple[int, int], float] | None = None,
    ai_cpu: str | None = None,
    stall: tuple[str, int] | None = None,
    baseline: str | Path | None = None,
    sides: tuple[str, str] = SIDE_NAMES,
    folder: Path | None = None,
    chrome: Path | None = None,
    overwrite: bool = False,
) -> Report:
    """Simulate a job. With `baseline`, the same job also runs on that chip, without the faults."""
    if sides != SIDE_NAMES and not baseline:
        raise UsageError("--sides names the folders of a pair, so it needs --baseline CHIP.")
    destination = Destination(folder, chrome, overwrite, sides)
    chips = [load_chip(name) for name in (baseline, chip) if name]
    architecture, notices = load_architecture(model)
    architecture = architecture._replace(layers=layers or architecture.layers)
    dtype = dtype or ("bf16" if all("hardware.matrix_tflops_bf16" in each.figures for each in chips) else "fp16")
    workload = Workload(architecture, Layout(tp, dp, pp), mode, batch, sequence, microbatches, dtype)
    faults = Faults(
        SlowModule(*slow_module) if slow_module else None,
        LateRank(*late_rank) if late_rank else None,
        SlowLink(*slow_link) if slow_link else None,
        ai_cpu,
        Stall(*stall) if stall else None,
    )
    _check_faults(faults, chips[-1], workload.layout)
    planted = [Faults(), faults] if baseline else [faults]
    jobs = [_job(each, workload, its_faults, notices) for each, its_faults in zip(chips, planted, strict=True)]
    jobs = [replace(job, steps=steps, noise=noise, seed=seed) for job in jobs]
    truths = run_jobs(jobs, destination)
    job, ranks = jobs[-1], truths[-1].ranks()
    step_ns = [round(truth.ranks()["host_ns"].max() / steps) for truth in truths]
    summary = {
        **simulated_summary(job.chip, destination),
        "model": str(model),
        "mode": mode,
        "dtype": dtype,
        "layers": architecture.layers,
        "ranks": job.layout.ranks,
        "tp": tp,
        "dp": dp,
        "pp": pp,
        "steps": steps,
        "kernels": int(ranks["kernels"].sum()),
        "step_ns": step_ns[-1],
        "tokens_per_s": dp * batch * microbatches * workload.new_tokens * 1e9 / step_ns[-1],
        "baseline_chip": chips[0].name if baseline else None,
        "baseline_step_ns": step_ns[0] if baseline else None,
        "faults": [fault["kind"] for fault in faults.described(job.programs)],
    }
    tables = {"modules": _modules(truths[-1], job), "ranks": ranks, "figures": figures_table(*chips)}
    inputs = [path for path in (config_path(model), *(each.path for each in chips)) if path]
    return Report("simulate model", summary, tables, notices=notices, inputs=inputs, view=model_view)


def _check_faults(faults: Faults, chip: Chip, layout: Layout) -> None:
    named = list(faults.slow_link.ranks) if faults.slow_link else []
    named += [faults.late_rank.rank] if faults.late_rank else []
    if beyond := [rank for rank in named if rank >= layout.ranks]:
        raise UsageError(f"There is no rank {beyond[0]}: tp x dp x pp gives ranks 0 to {layout.ranks - 1}.")
    if faults.ai_cpu and not chip.is_ascend:
        raise UsageError(f"--ai-cpu needs an Ascend chip; {chip.name} has no AI CPU.")


def _job(chip: Chip, workload: Workload, faults: Faults, notices: list[Notice]) -> SimulatedJob:
    programs, state_bytes = record_stages(chip, workload)
    if "hardware.memory_gib" in chip.figures and state_bytes > (capacity := chip["hardware.memory_gib"] * 2**30):
        notices.append(notice("out_of_memory", chip=chip.name, has_bytes=capacity, needs_bytes=float(state_bytes)))
    if faults.slow_module:
        paths_inside(faults.slow_module.name, programs)  # Refuses a module that the model lacks.
    if faults.ai_cpu:
        programs = fall_back_to_ai_cpu(faults.ai_cpu, programs)
    if faults.stall:
        programs = [with_stall(faults.stall, program, is_ascend=chip.is_ascend) for program in programs]
    return SimulatedJob(Fabric(chip, slow_link=faults.slow_link), programs, workload.layout, faults=faults)


def _modules(truth: Truth, job: SimulatedJob) -> pd.DataFrame:
    """Self time for one step, as the mean over ranks."""
    by_rank = pd.DataFrame([truth.self_ns(rank) for rank in range(job.layout.ranks)])
    totals = by_rank.sum().sort_values(ascending=False)
    phases, paths = zip(*(str(owner).split(":", 1) for owner in totals.index), strict=True)
    self_ns = (totals.to_numpy() / (job.steps * job.layout.ranks)).round().astype("int64")
    return pd.DataFrame({"phase": phases, "path": paths, "self_ns": self_ns, "self_share": self_ns / self_ns.sum()})
