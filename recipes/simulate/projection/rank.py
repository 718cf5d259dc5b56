"""One rank, as it was measured and as it would run on the target. This is a worker's job."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from msprof_cli.arrays import Ints, Mask, rows_where
from msprof_cli.profile.details import detail_rows
from msprof_cli.profile.model import ByStructure, Selection
from msprof_cli.profile.roofline import Floats, roofline_of
from msprof_cli.profile.sums import RankSummariser
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.chip_file import load_chip
from msprof_cli.trace.attribution import INFERRED, MARKS, attribute
from msprof_cli.trace.host import HostRecord
from msprof_cli.trace.kernels.flaws import Flaws
from msprof_cli.trace.model import NO_TIME, HostCalls, Kind, Trace
from msprof_cli.trace.waits import nearest_calls

from .factors import HIGH, LIKELY, LOW, collective_times, kernel_factors
from .schedule import Schedule

VARIANTS = {"low": LOW, "projected": LIKELY, "high": HIGH}


@dataclass(frozen=True)
class ProjectedRank:
    summaries: dict[str, ByStructure]
    """`measured`, and each of `VARIANTS`."""
    unmodelled: pd.DataFrame
    """Time in steps with no model, by category."""
    source: str | None
    used: set[str]
    """The target's figures that it rests on."""


def project_rank(trace: Trace, options: Selection, chip: Path, from_chip: Path | None) -> ProjectedRank:
    found = attribute(trace, options.marks, instances=options.instances)
    structures = {MARKS: found, INFERRED: found.inferred(instances=options.instances)}

    def summarised(own: Trace) -> ByStructure:
        summariser = RankSummariser(own, found, HostRecord(own, found.marks), options)
        return {name: summariser.summary(structure) for name, structure in structures.items()}

    summaries = {"measured": summarised(trace)}
    roofline, target = roofline_of(summaries["measured"][MARKS].ranks, from_chip), load_chip(chip)
    source = roofline.chip if roofline else None
    duration = trace.work.duration
    details, detail = detail_rows(trace.work, found, duration, Flaws.none(len(duration)))
    times, is_modelled = _durations(trace, details, detail, source, target)

    schedule = Schedule(trace, target["host.op_us"] / source["host.op_us"] if source else 1)
    nothing = HostCalls()
    facts = replace(
        trace, syncs=nothing, stalls=nothing, simulated=True, device_name=target.name, cube=None, settings=()
    )
    for name, variant in VARIANTS.items():
        start, end, issued = schedule.times(times[:, variant])
        issued = np.where(trace.work.launch == NO_TIME, NO_TIME, issued)
        summaries[name] = summarised(
            replace(facts, work=trace.work.replace(start=start, end=end, issued=issued, waited=0))
        )
    in_steps = RankSummariser(trace, found, HostRecord(trace, found.marks), options).step >= 0
    rest = pd.DataFrame({"category": details["category"].to_numpy()[detail], "total_ns": duration})[
        in_steps & ~is_modelled
    ]
    return ProjectedRank(
        summaries, rest.groupby("category", as_index=False).sum(), roofline.name if roofline else None, target.used
    )


def _durations(
    trace: Trace, details: pd.DataFrame, detail: Ints, source: Chip | None, target: Chip
) -> tuple[Floats, Mask]:
    start, end = trace.work.start, trace.work.end
    factors, has_model = kernel_factors(details, source, target)
    times, is_modelled = (end - start)[:, None] * factors[detail], has_model[detail]
    rows = rows_where(trace.work.kind == Kind.COMM)
    calls = (trace.dump.calls[edge].to_numpy() if trace.dump else start[:0] for edge in ("start", "end"))
    call = nearest_calls(next(calls), next(calls), start[rows], end[rows])
    transfer = (end - start - trace.work.waited)[rows]
    times[rows], is_modelled[rows] = collective_times(trace.dump, call, transfer, source, target)
    return times, is_modelled
