"""What a capture lacks, and the capture option that would supply it."""

import shlex
from typing import NamedTuple

from msprof_cli.report.formatting import duration, percent, spans
from msprof_cli.summary.model import KIND_TIMES, Summary

_HELPER = "`with msprof_cli.capture.annotate(model):`"
_ASCEND_MODULES = f"Pass with_modules=True to the profiler, or set mstx=True and run the model in {_HELPER}."
_WHOLE_FOLDER = "Pass the whole *_ascend_pt folder from torch_npu.profiler, not its kernel table alone."
_TORCH_NPU = "Capture through torch_npu.profiler with activities=[ProfilerActivity.CPU, ProfilerActivity.NPU]."
_REMEDIES = {
    "modules": {
        "nsys": f"Run the model in {_HELPER}, or pass --pytorch=functions-trace to nsys.",
        "kineto": f"Pass with_stack=True to torch.profiler.profile, or run the model in {_HELPER}.",
        "ascend-csv": f"{_WHOLE_FOLDER} Capture it with with_modules=True.",
        "ascend": _ASCEND_MODULES,
    },
    "ops": {
        "nsys": "Pass --pytorch=autograd-nvtx to nsys, or run the model under torch.autograd.profiler.emit_nvtx().",
        "kineto": "Include ProfilerActivity.CPU in activities.",
        "ascend-csv": _WHOLE_FOLDER,
        "ascend": _TORCH_NPU,
    },
    "launches": {
        "nsys": "Pass --trace=cuda,nvtx to nsys, and synchronise the device before recording starts.",
        "kineto": "Include ProfilerActivity.CPU in activities, and synchronise the device before recording starts.",
        "ascend-csv": _WHOLE_FOLDER,
        "ascend": _TORCH_NPU,
    },
    "steps": {
        "nsys": f"Run the model in {_HELPER}, or name your own ranges with --step-pattern.",
        "kineto": "Give the profiler a schedule and call prof.step() after each step, or use --step-pattern.",
        "ascend": "Give torch_npu.profiler.profile a schedule, and call prof.step() after each step.",
    },
    "graph": {
        "nsys": "Capture once in eager mode (vLLM: --enforce-eager); --cuda-graph-trace=node lists the kernels.",
        "kineto": "Capture once in eager mode (vLLM: --enforce-eager).",
        "ascend": "Capture once in eager mode (vLLM-Ascend: --enforce-eager).",
    },
    "details": {"ascend": "Set profiler_level=ProfilerLevel.Level1 in the experimental config."},
}
# Holes in less than this share of the device time are not worth a message.
_NOTABLE = 0.05
SIMULATED = "This profile is simulated: its times come from a model, not from hardware."


class Hole(NamedTuple):
    what: str
    problem: str
    remedy: str
    is_warning: bool = True
    """Whether it changes how the figures should be read, so that every report repeats it."""


def mean_share(summary: Summary, column: str) -> float:
    """Over all ranks, by their device time."""
    weight = summary.ranks[KIND_TIMES].sum(axis=1) - summary.ranks["outside_ns"]
    return float((summary.ranks[column] * weight).sum() / (weight.sum() or 1))


def holes(summary: Summary) -> list[Hole]:
    ranks = summary.ranks
    form = ranks["format"].iloc[0]
    launch, op, module, graph, borrowed = (
        mean_share(summary, f"{name}_share") for name in ("launch", "op", "module", "graph", "borrowed")
    )
    found: list[Hole] = []

    def add(what: str, problem: str, *, remedy_of: str | None = None, is_warning: bool = True) -> None:
        remedies = _REMEDIES[remedy_of or what]
        found.append(Hole(what, problem, remedies.get(form) or remedies.get("ascend", ""), is_warning))

    domains = sorted({domain for names in ranks["other_domains"] for domain in names})
    if not summary.tree.children[-1] and domains:
        problem = f"There are no module marks, but there are ranges in the domain {', '.join(domains[:5])}."
        found.append(Hole("modules", problem, f"Add --domain {shlex.quote(domains[0])} to use those as modules."))
    elif not summary.tree.children[-1]:
        add("modules", "There are no module marks, so all work is under (no module).")
    if graph >= _NOTABLE:
        add("graph", f"Graph replays take {percent(graph)} of the device time; {percent(module)} of it has a module.")
    if launch < 1 - _NOTABLE:
        problem = f"{percent(1 - launch)} of the device time has no launch record, so it has no op or module."
        add("launches", problem, is_warning=launch > 0)
    if borrowed:
        problem = (
            f"{percent(borrowed)} of the device time is backward work with no link to a forward op. It is charged to "
            "the range that was open on the main thread."
        )
        add("backward", problem, remedy_of="ops", is_warning=borrowed >= _NOTABLE / 5)
    if launch > 0 and op < launch / 2:
        add("ops", f"Only {percent(op)} of the device time has an op.", is_warning=False)
    if (ranks["step_source"] != "markers").any():
        add("steps", "There are no step markers.", is_warning=False)
    if form.startswith("ascend") and summary.details["dtype"].isna().all():
        add("details", "Kernels have no types, cores or shapes, as at Level0.", is_warning=False)
    return found


def warnings_about(summary: Summary, asked_steps: frozenset[int] | None) -> list[str]:
    ranks = summary.ranks
    warnings = [SIMULATED] if ranks["simulated"].any() else []
    warnings += summary.warnings
    warnings += [f"{hole.problem} {hole.remedy}" for hole in holes(summary) if hole.is_warning]
    if (early := ranks["early_ns"].sum()) > _NOTABLE * ranks[KIND_TIMES].to_numpy().sum():
        warnings.append(
            f"{duration(early)} of device work was launched before recording began. It is under (outside steps), and "
            "is left out of figures per step."
        )
    if absent := set(asked_steps or ()) - {step for used in ranks["steps_used"] for step in used}:
        warnings.append(f"--steps asks for {spans(absent)}, which the profile does not have or which hold no work.")
    if (several := ranks["devices"].map(len) > 1).any():
        warnings.append(f"Rank {spans(ranks['rank'][several])} drives several devices, whose work is added together.")
    return warnings
