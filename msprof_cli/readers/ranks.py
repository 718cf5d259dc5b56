"""Reading the chosen ranks of a run in workers, and giving each process its rank."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Generic, TypeVar

from msprof_cli.errors import InputError
from msprof_cli.executor import Workers
from msprof_cli.executor.batch import Task
from msprof_cli.readers.cache import cached, entry_for
from msprof_cli.readers.formats import ReadOptions, Run, Source, two_captures
from msprof_cli.readers.registry import read_source
from msprof_cli.trace.model import Need, Trace

ResultT = TypeVar("ResultT")
WantedT = TypeVar("WantedT")
# With these too, one entry of the cache serves `modules`, `calibrate`, `advise` and `timeline`.
_CACHED_NEEDS = Need.COUNTERS | Need.FRAMES


@dataclass(frozen=True)
class Process(Generic[ResultT]):
    """What a worker made of one process in its source."""

    stated_rank: int | None
    place: int
    result: ResultT


def digested(
    source: Source, options: ReadOptions, digest: Callable[[Trace, WantedT], ResultT], wanted: WantedT
) -> list[Process[ResultT]]:
    """A worker's job."""
    traces, processes = _traces(source, options), []
    while traces:
        rank, place = traces[0].rank, traces[0].place
        # Nothing here holds the trace, as a partial's arguments would, so `digest` can let its largest tables go.
        processes.append(Process(rank, place, digest(traces.pop(0), wanted)))
    return processes


def _traces(source: Source, options: ReadOptions) -> list[Trace]:
    if options.cache is None or Need.CALLS in options.needs:
        return read_source(source, options)
    wider = replace(options, needs=options.needs | _CACHED_NEEDS if Need.WORK in options.needs else options.needs)
    entry = entry_for(options.cache, "columns", source, wider.needs, options.processes and sorted(options.processes))
    traces = cached(entry, list[Trace], partial(read_source, source, wider))
    return [replace(trace.narrowed(options.needs), path=source.path) for trace in traces]


@dataclass
class ReadRanks(Generic[ResultT]):
    """The chosen ranks, in order."""

    results: dict[int, ResultT] = field(default_factory=dict)
    sources: dict[int, Source] = field(default_factory=dict)
    places: dict[int, int] = field(default_factory=dict)
    errors: list[tuple[int, Source, InputError]] = field(default_factory=list)
    known: set[int] = field(default_factory=set)
    """Every rank that the run was seen to have, chosen or not."""
    unstated: int = 0
    """How many processes state no rank."""
    by_order: bool = False
    """Whether any file was numbered by its place among the others."""


class RankPlan:
    """The sources to read for the chosen ranks of a run."""

    def __init__(self, root: Path, run: Run, ranks: frozenset[int] | None) -> None:
        self.root, self.run, self.ranks = root, run, ranks
        self.is_lone = len(run.sources) == 1
        self.sources = run.sources
        # Ranks that are not stated are numbered from those that are, so then every file must be read.
        if all(source.rank is not None for source in run.sources):
            self.sources = [source for source in run.sources if self.wants(source.rank)]

    def wants(self, rank: int | None) -> bool:
        return self.ranks is None or rank in self.ranks

    def tasks(
        self, job: Callable[[Source, ReadOptions], ResultT], options: Callable[[Source], ReadOptions], workers: Workers
    ) -> list[Task[ResultT]]:
        tasks = []
        for source in self.sources:
            own = replace(options(source), processes=self.ranks if self.is_lone and source.rank is None else None)
            sent = source.absolute() if workers.is_remote else source
            tasks.append(Task(sent.path, partial(job, sent, own)))
        return tasks

    def numbered(
        self,
        outcomes: Sequence[list[Process[ResultT]] | InputError],
        join: Callable[[ResultT, ResultT], ResultT | None] | None = None,
    ) -> ReadRanks[ResultT]:
        """Stated ranks stand, and the rest take the free numbers in order.

        Two captures of one rank are refused, unless they lie in one folder and `join` can make one of them.
        """
        found = list(self._processes(outcomes))
        stated = {rank for rank, _, _ in found}
        free = (number for number in count() if number not in stated)
        read: ReadRanks[ResultT] = ReadRanks(known={s.rank for s in self.run.sources if s.rank is not None})
        read.unstated = sum(not isinstance(one, InputError) and one.stated_rank is None for _, _, one in found)
        read.by_order = None in stated
        owners: dict[int, Path] = {}
        numbered = [(next(free) if rank is None else rank, source, one) for rank, source, one in found]
        for rank, source, one in sorted(numbered, key=lambda item: item[0]):
            first = owners.setdefault(rank, source.path)
            if first != source.path and not (join and first.parent == source.path.parent):
                raise two_captures(self.root, rank, first, source.path)
            if not self.wants(rank):
                continue
            if isinstance(one, InputError):
                read.errors.append((rank, source, one))
            elif rank not in read.results:
                read.results[rank], read.sources[rank], read.places[rank] = one.result, source, one.place
            elif join and (joined := join(read.results[rank], one.result)) is not None:
                read.results[rank] = joined
            else:
                raise two_captures(self.root, rank, first, source.path)
        read.known |= owners.keys()
        return read

    def _processes(
        self, outcomes: Sequence[list[Process[ResultT]] | InputError]
    ) -> Iterator[tuple[int | None, Source, Process[ResultT] | InputError]]:
        """Each with its rank, if that is settled. A rank in a file's name is not that of several processes in it."""
        for source, outcome in zip(self.sources, outcomes, strict=True):
            if isinstance(outcome, InputError):
                yield source.rank, source, outcome
            elif len(outcome) == 1 and outcome[0].stated_rank is not None:
                yield outcome[0].stated_rank, source, outcome[0]
            else:
                yield from ((one.place if self.is_lone else None, source, one) for one in outcome)
