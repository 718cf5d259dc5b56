"""Reading one kind of dump, a rank to a worker."""

from collections.abc import Sequence
from itertools import count

import pyarrow as pa

from msprof_cli.errors import InputError
from msprof_cli.executor import Task, Workers, run_tasks
from msprof_cli.readers.calls.discover import KINETO, NSYS, Found, Source, one_run_only
from msprof_cli.readers.calls.plain_pickle import UnsafePickleError
from msprof_cli.report.formatting import counted
from msprof_cli.trace.calls import Dump

from .job import Job, assemble, resolve_groups
from .threads import name_thread_groups


def load(
    source: Source, found: Sequence[Found], ranks: frozenset[int] | None, steps: frozenset[int] | None, workers: Workers
) -> tuple[Job | None, list[InputError]]:
    """The job, if any rank could be read, and the files that could not."""
    chosen = [item for item in found if ranks is None or item.rank is None or item.rank in ranks]
    results = run_tasks([Task(item.path, item.read) for item in chosen], workers, keep_going=True)
    errors = [result for result in results if isinstance(result, InputError)]
    for error in errors:
        if isinstance(error, UnsafePickleError):
            raise error
    read = [dump for result in results if not isinstance(result, InputError) for dump in result]
    unnamed = sum(dump.rank is None for dump in read)
    dumps = _by_rank(source, read)
    every_rank = {item.rank for item in found if item.rank is not None} | dumps.keys()
    dumps = {rank: dump for rank, dump in dumps.items() if ranks is None or rank in ranks}
    if not dumps:
        return None, errors
    job = assemble(source, dumps, steps, frozenset(() if ranks is None else every_rank - ranks))
    job.unreadable = frozenset(item.rank for item in chosen if item.rank is not None) - dumps.keys()
    job.warnings += [warning for dump in dumps.values() for warning in dump.warnings]
    if unnamed and len(read) > 1:
        job.warnings.append(
            f"No rank is stated in {counted(unnamed, 'capture')}; they are numbered in the order found."
        )
    name_thread_groups(job)
    resolve_groups(job)
    return job, errors


def _by_rank(source: Source, read: Sequence[Dump]) -> dict[int, Dump]:
    stated = {dump.rank for dump in read}
    spare = (rank for rank in count() if rank not in stated)
    dumps: dict[int, Dump] = {}
    for dump in read:
        rank = next(spare) if dump.rank is None else dump.rank
        if rank not in dumps:
            dumps[rank] = dump
        elif source == NSYS:  # Each host's export counts its own processes.
            dumps[max([*dumps, *filter(None, stated)]) + 1] = dump
        elif source == KINETO and _is_another_cycle(dumps[rank], dump):
            dumps[rank].calls = pa.concat_tables([dumps[rank].calls, dump.calls]).sort_by("step")
            dumps[rank].files += dump.files
        else:
            raise one_run_only(dumps[rank].files[0], dump.files[0], rank)
    return dumps


def _is_another_cycle(first: Dump, second: Dump) -> bool:
    """A profiler that repeats writes one trace for each round of steps."""
    ours, theirs = (set(dump.calls["step"].to_pylist()) for dump in (first, second))
    return (
        first.files[0].parent == second.files[0].parent and all(step < 0 for step in ours & theirs) and ours != theirs
    )
