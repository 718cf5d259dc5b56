"""One rank, as it was measured and as it would run on the target. This is a worker's job."""

from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from msprof_cli.arrays import Arrays, Floats, Ints, Mask, aggregated, rows_where
from msprof_cli.profile.details import describe_launches, detail_rows
from msprof_cli.profile.load import RankDigests, digest_rank
from msprof_cli.profile.roofline import roofline_of
from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.chip_file import load_chip
from msprof_cli.trace.calls import Dump
from msprof_cli.trace.kernels.flaws import Flaws
from msprof_cli.trace.model import HostCalls, Kind
from msprof_cli.trace.modules import MARKS, STRUCTURES
from msprof_cli.trace.pipeline import is_message
from msprof_cli.trace.rank import Rank
from msprof_cli.trace.waits import nearest_calls

from .factors import HIGH, LIKELY, LOW, collective_times, host_factors, kernel_factors
from .retiming import Retiming

VARIANTS = {"low": LOW, "projected": LIKELY, "high": HIGH}


@dataclass(frozen=True)
class ProjectedRank:
    digests: dict[str, RankDigests]
    """For `measured`, and each of `VARIANTS`."""
    unmodelled: Arrays
    """Time in steps with no model, by category."""
    source: str | None
    used: set[str]
    """The target's figures that it rests on."""


def project_rank(rank: Rank, chip: Path, from_chip: Path | None) -> ProjectedRank:
    trace, work = rank.trace, rank.work
    digests = {"measured": digest_rank(rank, STRUCTURES)}
    roofline = roofline_of(pd.DataFrame([digests["measured"].sums[MARKS].facts]), from_chip)
    source, target = roofline.chip if roofline else None, load_chip(chip)

    modules = rank.all_modules(MARKS, instances=rank.options.instances)
    details, detail = detail_rows(rank, modules, describe_launches(rank, Flaws.none(len(work))), rank.launch_step)
    times, is_modelled = _durations(rank, details, detail, source, target)
    retiming, host = Retiming(rank), host_factors(source, target)
    on_target = replace(
        trace, syncs=HostCalls(), stalls=HostCalls(), simulated=True, device_name=target.name, cube=None, settings=()
    )
    for name, variant in VARIANTS.items():
        retimed = replace(on_target, work=retiming.work(times[:, variant], host[variant]))
        digests[name] = digest_rank(rank.retimed(retimed), STRUCTURES)

    rest = rows_where((rank.step >= 0) & ~is_modelled)
    unmodelled = {"category": details["category"][detail[rest]], "total_ns": work.duration[rest]}
    unmodelled, _ = aggregated(unmodelled, ["category"], {"total_ns": "sum"})
    return ProjectedRank(digests, unmodelled, roofline.name if roofline else None, target.used)


def _durations(rank: Rank, details: Arrays, detail: Ints, source: Chip | None, target: Chip) -> tuple[Floats, Mask]:
    """For each piece of work: its time in each variant, less its known waiting, and whether a model gave that."""
    trace, work = rank.trace, rank.work
    factors, has_model = kernel_factors(pd.DataFrame(details), source, target)
    times, is_modelled = work.duration[:, None] * factors[detail], has_model[detail]
    rows = rows_where(work.kind == Kind.COMM)
    calls = (trace.dump or Dump()).calls
    call = nearest_calls(calls["start"].to_numpy(), calls["end"].to_numpy(), work.start[rows], work.end[rows])
    transfer = (work.duration - work.waited)[rows]
    times[rows], is_modelled[rows] = collective_times(trace.dump, call, transfer, source, target)
    # A pipeline's message takes as long as the other stage computes, which is taken to change as this one does.
    is_compute, messages = work.kind == Kind.COMPUTE, is_message(rank)
    pace = times[is_compute].sum(axis=0) / max(work.duration[is_compute].sum(), 1)
    times[rows[messages]] = transfer[messages, None] * pace
    return times, is_modelled
