"""From paths to summaries: discover, read each file in a worker, number the ranks and merge them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from msprof_cli.errors import InputError, OutputError
from msprof_cli.executor import Workers, run_tasks
from msprof_cli.notices import Notice, folded, notice
from msprof_cli.readers.discover import find_profile
from msprof_cli.readers.formats import ReadOptions, Source
from msprof_cli.readers.ranks import Process, RankPlan, ReadRanks, digested
from msprof_cli.summary.cache import cached
from msprof_cli.summary.model import Summary, SummaryOptions, merged
from msprof_cli.summary.peers import with_peer_waits
from msprof_cli.summary.rank import summarise
from msprof_cli.summary.stored import is_stored, read_stored
from msprof_cli.summary.stored_options import shared_options, with_option_notices
from msprof_cli.words import spans

ResultT = TypeVar("ResultT")


@dataclass(frozen=True)
class Loading:
    """How the reading is done. None of it changes a figure."""

    workers: Workers = field(default_factory=Workers)
    skip_bad_ranks: bool = False
    cache: Path | None = None


def load_profiles(wanted: Sequence[tuple[Path, SummaryOptions]], loading: Loading) -> list[Summary]:
    """Each path is a capture or a stored baseline. The files of all of them are read side by side."""
    summaries = {n: read_stored(path, options) for n, (path, options) in enumerate(wanted) if is_stored(path)}
    options = [shared_options(own, list(summaries.values())) for _, own in wanted]
    summaries = {n: with_option_notices(one, wanted[n][1], len(wanted)) for n, one in summaries.items()}

    plans = {
        n: RankPlan(path, find_profile(path), own.ranks) for n, (path, own) in enumerate(wanted) if n not in summaries
    }
    tasks = []
    for n, plan in plans.items():
        job = partial(_summarise_source, wanted=options[n], cache=loading.cache and loading.cache.absolute())
        tasks += plan.tasks(job, lambda _: ReadOptions(), loading.workers)
    outcomes = iter(run_tasks(tasks, loading.workers, keep_going=loading.skip_bad_ranks))
    for n, plan in plans.items():
        read = readable_ranks(plan, [next(outcomes) for _ in plan.sources])
        summaries[n] = replace(_merged(plan, read), marks=options[n].marks)
    return [summaries[n].folded(own.depth) for n, own in enumerate(options)]


def _summarise_source(
    source: Source, reading: ReadOptions, wanted: SummaryOptions, cache: Path | None
) -> list[Process[Summary]]:
    compute = partial(digested, source, reading, partial(summarise, options=wanted))
    return cached(cache, source, reading, wanted, compute) if cache else compute()


def readable_ranks(plan: RankPlan, outcomes: Sequence[list[Process[ResultT]] | InputError]) -> ReadRanks[ResultT]:
    """There must be at least one."""
    errors = [outcome for outcome in outcomes if isinstance(outcome, InputError)]
    if fatal := [error for error in errors if isinstance(error, OutputError) or len(errors) == len(outcomes)]:
        raise fatal[0]
    read = plan.numbered(outcomes)
    if not read.results:
        remedy = f"Choose among its ranks: {spans(read.known)}." if read.known else "Leave out --ranks to see them."
        raise InputError(plan.root, f"it has no readable rank {spans(plan.ranks or ())}", remedy)
    return read


def rank_notices(plan: RankPlan, read: ReadRanks[ResultT]) -> list[Notice]:
    notices = [
        notice("rank_skipped", ranks=[rank], path=error.source, cause=error.cause) for rank, _, error in read.errors
    ]
    if lacking := _lacking(plan, read):
        notices.append(notice("ranks_without_kernels", ranks=lacking))
    if absent := set(plan.ranks or ()) - read.known - {*lacking}:
        notices.append(notice("ranks_absent", ranks=sorted(absent)))
    if read.by_order:
        notices.append(notice("ranks_numbered_by_name"))
    return notices


def _lacking(plan: RankPlan, read: ReadRanks[ResultT]) -> list[int]:
    return sorted({rank for rank in plan.run.lacking if plan.wants(rank)} - read.results.keys())


def _merged(plan: RankPlan, read: ReadRanks[Summary]) -> Summary:
    summary = with_peer_waits(merged(read.results))
    return replace(
        summary,
        ranks=summary.ranks.assign(file=[source.path.name for source in read.sources.values()]),
        inputs=plan.run.files(),
        missing_ranks=sorted({*_lacking(plan, read), *(rank for rank, _, _ in read.errors)}),
        notices=folded({rank: part.notices for rank, part in read.results.items()}) + rank_notices(plan, read),
    )
