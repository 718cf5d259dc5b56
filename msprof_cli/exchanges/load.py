"""Finding the dumps under a path, and reading each kind of them into a `Job`, a rank to a worker."""

import gc
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from msprof_cli.errors import InputError
from msprof_cli.exchanges.digest import RankCalls, digest_calls
from msprof_cli.exchanges.job import Job, resolve_groups
from msprof_cli.executor import Workers, run_tasks
from msprof_cli.notices import folded, notice
from msprof_cli.profile.load import Loading, digest_rank, digest_source, read_ranks
from msprof_cli.profile.model import RankSums, Selection
from msprof_cli.readers.ascend.folders import ASCEND
from msprof_cli.readers.chrome_formats import KINETO
from msprof_cli.readers.discover import find_runs
from msprof_cli.readers.flight.dump import FLIGHT_RECORDER
from msprof_cli.readers.flight.plain_pickle import UnsafePickleError
from msprof_cli.readers.formats import Family, ReadOptions, Run, Source
from msprof_cli.readers.msprobe.folders import MSPROBE
from msprof_cli.readers.ranks import Process, RankPlan, ReadRanks
from msprof_cli.readers.snapshot import ONLY_FOR_MEMORY, SNAPSHOTS
from msprof_cli.trace.calls import P2P_OPS, ROOTED_OPS, State
from msprof_cli.trace.model import Need
from msprof_cli.trace.modules import STRUCTURES
from msprof_cli.trace.rank import RankOptions

# These tell the most about a fault, so they are looked at first.
_MOST_TELLING = (MSPROBE, FLIGHT_RECORDER, KINETO, ASCEND)


def find_dumps(path: Path) -> dict[Family, Run]:
    runs = find_runs(path)
    if runs.pop(SNAPSHOTS, None) and not runs:
        raise InputError(path, "it holds memory snapshots, with no communication", ONLY_FOR_MEMORY)
    if not runs:
        kinds = "msprobe dumps, Flight Recorder dumps, Kineto traces, Ascend profiles or nsys exports"
        raise InputError(path, "no record of communication was found there", f"Pass a folder of {kinds}.")
    return {family: runs[family] for family in (*_MOST_TELLING, *runs) if family in runs}


def find_references(baseline: Path, path: Path, runs: Mapping[Family, Run]) -> dict[int | None, Source]:
    """The baseline's dumps by rank."""
    baseline_runs = find_runs(baseline)
    if MSPROBE not in baseline_runs:
        raise InputError(baseline, "no msprobe dump was found there", "Pass the folder that holds step<N>/rank<N>/.")
    if MSPROBE not in runs:
        raise InputError(path, "it has no msprobe dump to compare with the baseline", "Leave out --baseline.")
    return {source.rank: source for source in baseline_runs[MSPROBE].sources}


def load_jobs(
    plans: list[RankPlan], options: ReadOptions, references: Mapping[int | None, Source], workers: Workers
) -> tuple[list[Job], list[InputError]]:
    """A job for each plan of which any rank could be read, and the files that could not."""

    def options_for(source: Source) -> ReadOptions:
        reference = references.get(source.rank)
        return replace(options, reference=reference.absolute() if reference and workers.is_remote else reference)

    jobs, errors = [], list[InputError]()
    for plan in plans:
        read_dumps = partial(_read_dumps, rank_count=len(plan.sources))
        outcomes = run_tasks(plan.tasks(read_dumps, options_for, workers), workers, keep_going=True)
        for outcome in outcomes:
            if isinstance(outcome, UnsafePickleError):
                raise outcome
            if isinstance(outcome, InputError):
                errors.append(outcome)
        errors += plan.run.unplaced
        read = plan.numbered(outcomes, _join_rounds)
        if read.results:
            jobs.append(_assemble(read, options.steps, workers))
    return jobs, errors


def _read_dumps(source: Source, options: ReadOptions, rank_count: int) -> list[Process[RankCalls]]:
    # A dump decodes into millions of containers and no cycle. Searching them for one takes a third of the time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return digest_source(
            source, options, RankOptions(steps=options.steps), partial(digest_calls, rank_count=rank_count)
        )
    finally:
        if collecting:
            gc.enable()


def _join_rounds(first: RankCalls, second: RankCalls) -> RankCalls | None:
    """A profiler that repeats writes one trace for each round of steps. None if the two are no such rounds."""
    first_steps, second_steps = set(first.dump.calls["step"].to_pylist()), set(second.dump.calls["step"].to_pylist())
    if first_steps == second_steps or any(step >= 0 for step in first_steps & second_steps):
        return None
    calls = pa.concat_tables([first.dump.calls, second.dump.calls]).sort_by("step")
    # The first round's sums would not speak for all the steps.
    return RankCalls(replace(first.dump, calls=calls), activity=first.activity)


def _sums_of(
    read: ReadRanks[RankCalls], steps: frozenset[int] | None, workers: Workers, rank: int
) -> dict[str, RankSums]:
    """Ascend's communication.json has no kernels. The table beside it is read only for a rank that needs explaining."""
    if read.sources[rank].format.has_work:
        return read.results[rank].sums
    selection, loading = Selection(ranks=frozenset([rank]), steps=steps), Loading(workers)
    try:
        tables = read_ranks(read.plan.root, selection, loading, Need.WORK, partial(digest_rank, structures=STRUCTURES))
    except InputError:
        return {}
    return tables.results[rank].sums


def _assemble(read: ReadRanks[RankCalls], steps: frozenset[int] | None, workers: Workers) -> Job:
    dumps = {rank: digest.dump for rank, digest in read.results.items()}
    family = next(iter(read.sources.values())).format.family
    calls = pa.concat_tables([dump.calls for dump in dumps.values()]).unify_dictionaries().to_pandas()
    calls["rank"] = np.repeat(np.array(list(dumps), np.int32), [len(dump.calls) for dump in dumps.values()])
    for dump in dumps.values():
        dump.calls = dump.calls.schema.empty_table()  # One copy is enough.
    if steps is not None and family != FLIGHT_RECORDER:
        calls = calls[calls["step"].isin(steps)].reset_index(drop=True)
    left_out = frozenset(rank for rank in read.known if not read.plan.wants(rank))
    unreadable = frozenset(rank for rank, source, _ in read.errors if source.rank is not None) - dumps.keys()
    activities = {rank: digest.activity for rank, digest in read.results.items()}
    job = Job(family, dumps, activities, cache(partial(_sums_of, read, steps, workers)), calls, left_out, unreadable)
    job.graphs = {rank: digest.graph for rank, digest in read.results.items() if digest.graph}
    job["p2p"] = job.is_op(*P2P_OPS)
    job["rooted"] = job.is_op(*ROOTED_OPS)
    job["unfinished"] = job["state"] == State.UNFINISHED

    job.notices += folded({rank: dump.losses for rank, dump in dumps.items()})
    for dump in dumps.values():
        job.notices += dump.notices
    if read.unstated and len(read.known) > 1:
        job.notices.append(notice("ranks_numbered_as_found", count=read.unstated))
    resolve_groups(job)
    return job
