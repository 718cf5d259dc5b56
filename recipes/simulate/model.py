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
    UnevenRouting,
    fall_back_to_ai_cpu,
    paths_inside,
    with_stall,
)
from msprof_cli.simulator.workload.footprint import Footprint, footprint
from msprof_cli.simulator.workload.job import SimulatedJob
from msprof_cli.simulator.workload.layout import Layout
from msprof_cli.simulator.workload.program import Program, graph_replay
from msprof_cli.simulator.workload.settings import Workload
from msprof_cli.simulator.workload.timeline import step_range
from msprof_cli.simulator.workload.transformer import record_stages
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
    ep: int = 1,
    routing_skew: float = 1,
    schedule: str = "gpipe",
    recompute: bool = False,
    graph: bool = False,
    no_marks: bool = False,
    dtype: str | None = None,
    quant: str | None = None,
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
    architecture, notices = load_architecture(model, quantized=bool(quant))
    architecture = architecture._replace(layers=layers or architecture.layers)
    dtype = dtype or ("bf16" if all("hardware.matrix_tflops_bf16" in each.figures for each in chips) else "fp16")
    layout = Layout(tp, dp, pp, ep)
    workload = Workload(
        architecture,
        layout,
        mode,
        batch,
        sequence,
        microbatches,
        dtype,
        quantized=bool(quant),
        schedule=schedule,
        recompute=recompute,
        routing_skew=routing_skew,
        graph=graph,
        marks=not no_marks,
    )
    faults = Faults(
        SlowModule(*slow_module) if slow_module else None,
        LateRank(*late_rank) if late_rank else None,
        SlowLink(*slow_link) if slow_link else None,
        ai_cpu,
        Stall(*stall) if stall else None,
        UnevenRouting(range(ep - 1, layout.ranks, ep), routing_skew) if routing_skew > 1 else None,
    )
    _check_faults(faults, chips[-1], workload.layout)
    sound = [(replace(workload, routing_skew=1), Faults())] if baseline else []
    plans = [*sound, (workload, faults)]
    jobs = [_job(each, *plan) for each, plan in zip(chips, plans, strict=True)]
    memories = [_memory(each, footprint(plan[0]), notices) for each, plan in zip(chips, plans, strict=True)]
    jobs = [replace(job, steps=steps, noise=noise, seed=seed) for job in jobs]
    truths = run_jobs(jobs, destination)
    job, ranks = jobs[-1], truths[-1].ranks()
    times = [_step_times(*run) for run in zip(jobs, truths, strict=True)]
    of_baseline = {"chip": chips[0].name, "fits": memories[0]["fits"], **times[0]}
    summary = {
        **simulated_summary(job.chip, destination),
        **memories[-1],
        "model": str(model),
        "mode": mode,
        "dtype": dtype,
        "quant": quant,
        "graph": graph,
        "schedule": schedule if workload.training else None,
        "recompute": recompute,
        "layers": architecture.layers,
        "ranks": job.layout.ranks,
        "tp": tp,
        "dp": dp,
        "pp": pp,
        "ep": ep,
        "microbatches": microbatches,
        "steps": steps,
        "kernels": int(ranks["kernels"].sum()),
        **times[-1],
        "tokens_per_s": dp * batch * microbatches * workload.new_tokens * 1e9 / times[-1]["step_ns"],
        **{f"baseline_{key}": value if baseline else None for key, value in of_baseline.items()},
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
    in_model = replace(faults, stall=None) if workload.graph else faults
    programs = _with_faults(record_stages(chip, workload), in_model, chip)
    busy = _with_faults(record_stages(chip, workload, busy=True), in_model, chip) if faults.uneven_routing else []
    replay = _with_faults([graph_replay(chip)], Faults(stall=faults.stall), chip)[0] if workload.graph else None
    fabric = Fabric(chip, slow_link=faults.slow_link)
    return SimulatedJob(
        fabric,
        programs,
        workload.layout,
        faults=faults,
        busy_programs=busy,
        replay=replay,
        records_capture=workload.graph and workload.marks,
    )


def _with_faults(programs: list[Program], faults: Faults, chip: Chip) -> list[Program]:
    if faults.slow_module:
        paths_inside(faults.slow_module.name, programs)  # Refuses a module that the model lacks.
    if faults.ai_cpu:
        programs = fall_back_to_ai_cpu(faults.ai_cpu, programs)
    if faults.stall:
        programs = [with_stall(faults.stall, program, is_ascend=chip.is_ascend) for program in programs]
    return programs


def _modules(truth: Truth, job: SimulatedJob) -> pd.DataFrame:
    """Self time for one step, as the mean over ranks."""
    by_rank = pd.DataFrame([truth.self_ns(rank) for rank in range(job.layout.ranks)])
    totals = by_rank.sum().sort_values(ascending=False)
    phases, paths = zip(*(str(owner).split(":", 1) for owner in totals.index), strict=True)
    self_ns = (totals.to_numpy() / (job.steps * job.layout.ranks)).round().astype("int64")
    return pd.DataFrame({"phase": phases, "path": paths, "self_ns": self_ns, "self_share": self_ns / self_ns.sum()})
