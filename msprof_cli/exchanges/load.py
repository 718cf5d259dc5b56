"""Reading one family of dumps, a rank to a worker."""

import gc
from collections.abc import Callable
from dataclasses import replace

import pyarrow as pa

from msprof_cli.errors import InputError
from msprof_cli.exchanges.job import Job, assemble, resolve_groups
from msprof_cli.exchanges.threads import name_thread_groups
from msprof_cli.executor import Workers, run_tasks
from msprof_cli.notices import folded, notice
from msprof_cli.readers.flight.plain_pickle import UnsafePickleError
from msprof_cli.readers.formats import ReadOptions, Source
from msprof_cli.readers.ranks import Process, RankPlan, digested
from msprof_cli.trace.calls import Dump
from msprof_cli.trace.placing import placed_calls


def load(
    plan: RankPlan, options: Callable[[Source], ReadOptions], steps: frozenset[int] | None, workers: Workers
) -> tuple[Job | None, list[InputError]]:
    """The job, if any rank could be read, and the files that could not."""
    outcomes = run_tasks(plan.tasks(_read_dumps, options, workers), workers, keep_going=True)
    errors = [outcome for outcome in outcomes if isinstance(outcome, InputError)]
    for error in errors:
        if isinstance(error, UnsafePickleError):
            raise error
    errors += plan.run.unplaced
    read = plan.numbered(outcomes, _joined_cycles)
    if not read.results:
        return None, errors
    job = assemble(read, steps, frozenset(rank for rank in read.known if not plan.wants(rank)))
    job.notices += folded({rank: dump.losses for rank, dump in job.dumps.items()})
    job.notices += [one for dump in job.dumps.values() for one in dump.notices]
    if read.unstated and len(read.known) > 1:
        job.notices.append(notice("ranks_numbered_as_found", count=read.unstated))
    name_thread_groups(job)
    resolve_groups(job)
    return job, errors


def _read_dumps(source: Source, options: ReadOptions) -> list[Process[Dump]]:
    # A dump decodes into millions of containers and no cycle. Searching them for one takes a third of the time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return digested(source, options, lambda trace, _: placed_calls(trace), None)
    finally:
        if collecting:
            gc.enable()


def _joined_cycles(first: Dump, second: Dump) -> Dump | None:
    """A profiler that repeats writes one trace for each round of steps."""
    ours, theirs = (set(dump.calls["step"].to_pylist()) for dump in (first, second))
    if ours == theirs or any(step >= 0 for step in ours & theirs):
        return None
    return replace(first, calls=pa.concat_tables([first.calls, second.calls]).sort_by("step"))
