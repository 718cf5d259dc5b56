"""Faults that can be planted in a job."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from msprof_cli.arrays import Mask
from msprof_cli.errors import UsageError
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.comm.fabric import SlowLink
from msprof_cli.simulator.cost.demand import is_vector
from msprof_cli.simulator.kernel import Kernel
from msprof_cli.simulator.workload.program import MAIN_THREAD, Program, SpanKind
from msprof_cli.trace.tree import NO_MODULE

# The range that stands for each stall: on a GPU, and on Ascend.
_STALL_NAMES = {
    "data_loader": ("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__",) * 2,
    "garbage_collection": ("Python GC",) * 2,
    "compilation": ("_compile.compile_inner (dynamo_timed)", "aclopCompileAndExecute"),
    "allocation": ("cudaMalloc", "aclrtMalloc"),
}


class SlowModule(NamedTuple):
    name: str
    factor: float


class LateRank(NamedTuple):
    """Its host starts every step late, as if its data loader stalled."""

    rank: int
    delay_ns: int


class Stall(NamedTuple):
    """Every host begins every step with this."""

    cause: str
    delay_ns: int


class UnevenRouting(NamedTuple):
    """The experts of these ranks get `factor` times the mean number of tokens."""

    ranks: range
    factor: float


class Faults(NamedTuple):
    """A module is named by its class or by the end of its path. A fault in it is on every rank, and in its children."""

    slow_module: SlowModule | None = None
    late_rank: LateRank | None = None
    slow_link: SlowLink | None = None
    ai_cpu: str | None = None
    stall: Stall | None = None
    uneven_routing: UnevenRouting | None = None

    def describe(self, programs: list[Program]) -> list[dict[str, Any]]:
        planted: list[dict[str, Any]] = []
        if slow := self.slow_module:
            planted.append({"kind": "slow_module", "paths": _paths_inside(slow.name, programs), "factor": slow.factor})
        if late := self.late_rank:
            planted.append({"kind": "late_rank", "ranks": [late.rank], "delay_ns": late.delay_ns})
        if link := self.slow_link:
            planted.append({"kind": "slow_link", "ranks": sorted(link.ranks), "factor": link.factor})
        if self.ai_cpu:
            planted.append({"kind": "ai_cpu", "paths": _paths_on_ai_cpu(programs)})
        if stall := self.stall:
            planted.append({"kind": "stall", "cause": stall.cause, "delay_ns": stall.delay_ns})
        if uneven := self.uneven_routing:
            planted.append({"kind": "uneven_routing", "ranks": list(uneven.ranks), "factor": uneven.factor})
        return planted


def plant(programs: list[Program], faults: Faults, chip: Chip) -> list[Program]:
    """The programs with the faults that change what the host does. The others change only costs."""
    if faults.slow_module:
        _paths_inside(faults.slow_module.name, programs)  # Refuses a module that the model lacks.
    if faults.ai_cpu:
        programs = _fall_back_to_ai_cpu(faults.ai_cpu, programs)
    if faults.stall:
        programs = [_with_stall(faults.stall, program, is_ascend=chip.is_ascend) for program in programs]
    return programs


def _with_stall(stall: Stall, program: Program, *, is_ascend: bool) -> Program:
    """Put the stall's range at the start of the step, and all else that much later."""
    spans, launches = program.spans.copy(), program.launches.copy()
    spans.loc[spans["kind"] != SpanKind.STEP, "start"] += stall.delay_ns
    spans["end"] += stall.delay_ns
    launches[["start", "end", "dispatch", "issued"]] += stall.delay_ns
    on_gpu, on_ascend = _STALL_NAMES[stall.cause]
    # It starts at 1, since only the step's own range may start at 0.
    row = SpanKind.OP, on_ascend if is_ascend else on_gpu, 1, 1 + stall.delay_ns, MAIN_THREAD, -1, -1
    spans = pd.concat([spans, pd.DataFrame([row], columns=spans.columns)], ignore_index=True)
    return replace(program, spans=spans, launches=launches, sync_ns=program.sync_ns + stall.delay_ns)


def _paths_on_ai_cpu(programs: list[Program]) -> list[str]:
    launches = (pair for program in programs for pair in zip(program.launched, program.launches["path"], strict=True))
    return sorted({path for work, path in launches if isinstance(work, Kernel) and work.on_ai_cpu})


def _holds(name: str, path: str) -> bool:
    return f"/{name.strip('/ ').lower()}/" in f"/{path.lower()}/"


def _paths_inside(name: str, programs: list[Program]) -> list[str]:
    paths = sorted({path for program in programs for path in program.launches["path"].unique()} - {NO_MODULE})
    inside = [path for path in paths if _holds(name, path)]
    if not inside:
        known = sorted({module for path in paths for module in path.split("/")})
        raise UsageError(f"The model has no module {name!r}. It has: {', '.join(known)}.")
    return inside


def launches_inside(name: str, program: Program) -> Mask:
    paths = program.launches["path"]
    return paths.isin([path for path in paths.unique() if _holds(name, path)]).to_numpy()


def _fall_back_to_ai_cpu(name: str, programs: list[Program]) -> list[Program]:
    """Move the module's vector kernels to the AI CPU."""
    _paths_inside(name, programs)  # Refuses a module that the model lacks.
    changed = []
    for program in programs:
        works = list(program.works)
        positions = program.launches["work"].to_numpy(copy=True)
        inside = launches_inside(name, program)
        for position in np.unique(positions[inside]):
            work = works[position]
            if isinstance(work, Kernel) and is_vector(work):
                positions[inside & (positions == position)] = len(works)
                works.append(work._replace(on_ai_cpu=True))
        changed.append(replace(program, works=works, launches=program.launches.assign(work=positions)))
    if not _paths_on_ai_cpu(changed):
        raise UsageError(f"{name} has no vector kernel to move to the AI CPU. Try RMSNorm or RotaryEmbedding.")
    return changed
