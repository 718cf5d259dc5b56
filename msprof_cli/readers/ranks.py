"""Which files to read for the chosen ranks of a run, and giving each process its rank."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from msprof_cli.errors import InputError
from msprof_cli.executor import Workers
from msprof_cli.executor.batch import Task
from msprof_cli.notices import Notice, notice
from msprof_cli.readers.formats import ReadOptions, Run, Source, two_captures, two_runs
from msprof_cli.words import spans

ResultT = TypeVar("ResultT")
OtherT = TypeVar("OtherT")

# Files that state no rank and ran further apart than this are two runs, not one with badly set clocks.
_MOST_SKEW_OF_UNRANKED_S = 10
# Files that state their ranks get more benefit of the doubt, but a job hardly starts again in less than this.
_MOST_SKEW_S = 60
# A time before 2001 is no date: it counts from the start of a file or of a host.
_EARLIEST_DATE_S = 1e9


class Period(NamedTuple):
    """When a process's device work began and ended, by its host's clock."""

    first_s: float
    last_s: float


@dataclass(frozen=True)
class Process(Generic[ResultT]):
    """What a worker made of one process in its source."""

    stated_rank: int | None
    place: int
    result: ResultT
    period: Period | None = None
    cache_fault: str | None = None
    """Why the cache could not be written."""


@dataclass
class ReadRanks(Generic[ResultT]):
    """The chosen ranks, in order."""

    plan: "RankPlan"
    results: dict[int, ResultT] = field(default_factory=dict)
    sources: dict[int, Source] = field(default_factory=dict)
    errors: list[tuple[int, Source, InputError]] = field(default_factory=list)
    known: set[int] = field(default_factory=set)
    """Every rank that the run was seen to have, chosen or not."""
    unstated: int = 0
    """How many processes state no rank."""
    by_order: bool = False
    """Whether any file was numbered by its place among the others."""
    periods: dict[int, Period] = field(default_factory=dict)
    cache_fault: str | None = None

    def missing(self) -> list[int]:
        """The chosen ranks that the run should have, but that could not be read."""
        return sorted({*self._without_kernels(), *(rank for rank, _, _ in self.errors)})

    def notices(self) -> list[Notice]:
        notices = list(self.plan.run.notices)
        for rank, _, error in self.errors:
            notices.append(notice("rank_skipped", ranks=[rank], path=error.source, cause=error.cause))
        without_kernels = self._without_kernels()
        if without_kernels:
            notices.append(notice("ranks_without_kernels", ranks=sorted(without_kernels)))
        if absent := set(self.plan.ranks or ()) - self.known - without_kernels:
            notices.append(notice("ranks_absent", ranks=sorted(absent)))
        if self.by_order:
            notices.append(notice("ranks_numbered_by_name"))
        if self.cache_fault:
            notices.append(notice("cache_not_written", cause=self.cache_fault))
        return notices + self._other_runs()

    def _other_runs(self) -> list[Notice]:
        """The ranks of one run work at the same time. Only clocks that count from the same instant can show that."""
        dated, undated = {}, {}
        for rank, period in self.periods.items():
            if period.first_s >= _EARLIEST_DATE_S:
                dated[rank] = period
            elif self.sources[rank].format.family.has_common_clock:
                undated[rank] = period
        for periods in (dated, undated):
            first_end_s = min((period.last_s for period in periods.values()), default=0)
            later = {rank for rank, period in periods.items() if period.first_s > first_end_s + _MOST_SKEW_S}
            if later and not self.plan.is_lone:
                fewer, more = sorted([later, periods.keys() - later], key=len)
                apart_s = round(min(periods[rank].first_s for rank in later) - first_end_s)
                return [notice("ranks_of_other_runs", ranks=sorted(fewer), others=sorted(more), apart_s=apart_s)]
        return []

    def refuse_two_runs(self) -> None:
        """Files that state no rank are ranks only if they ran at the same time."""
        unstated = {rank: period for rank, period in self.periods.items() if self.sources[rank].rank is None}
        if not self.by_order or not unstated:
            return
        first_to_end = min(unstated, key=lambda rank: unstated[rank].last_s)
        last_to_start = max(unstated, key=lambda rank: unstated[rank].first_s)
        apart_s = unstated[last_to_start].first_s - unstated[first_to_end].last_s
        first, last = self.sources[first_to_end].path, self.sources[last_to_start].path
        if apart_s > _MOST_SKEW_OF_UNRANKED_S and first != last:
            raise two_runs(self.plan.root, first, last, apart_s)

    def _without_kernels(self) -> set[int]:
        return set(filter(self.plan.wants, self.plan.run.lacking)) - self.results.keys()

    def with_results(self, results: dict[int, OtherT]) -> "ReadRanks[OtherT]":
        fields: dict[str, Any] = vars(self) | {"results": results}
        return ReadRanks(**fields)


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
            processes = self.ranks if self.is_lone and source.rank is None else None
            reading = replace(options(source), processes=processes)
            sent = source.absolute() if workers.is_remote else source
            tasks.append(Task(sent.path, partial(job, sent, reading)))
        return tasks

    def readable(self, outcomes: Sequence[list[Process[ResultT]] | InputError]) -> ReadRanks[ResultT]:
        """As `numbered`, but there must be at least one rank."""
        errors = [outcome for outcome in outcomes if isinstance(outcome, InputError)]
        if errors and len(errors) == len(outcomes):
            raise errors[0]
        read = self.numbered(outcomes)
        if not read.results:
            remedy = f"Choose among its ranks: {spans(read.known)}." if read.known else "Leave out --ranks to see them."
            raise InputError(self.root, f"it has no readable rank {spans(self.ranks or ())}", remedy)
        read.refuse_two_runs()
        return read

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
        read: ReadRanks[ResultT] = ReadRanks(self, known={s.rank for s in self.run.sources if s.rank is not None})
        read.unstated = sum(
            not isinstance(process, InputError) and process.stated_rank is None for _, _, process in found
        )
        read.by_order = None in stated
        owners: dict[int, Path] = {}
        numbered = [(next(free) if rank is None else rank, source, process) for rank, source, process in found]
        for rank, source, process in sorted(numbered, key=lambda item: item[0]):
            first = owners.setdefault(rank, source.path)
            if first != source.path and not (join and first.parent == source.path.parent):
                raise two_captures(self.root, rank, first, source.path)
            if not self.wants(rank):
                continue
            if isinstance(process, InputError):
                read.errors.append((rank, source, process))
            elif rank not in read.results:
                read.results[rank], read.sources[rank] = process.result, source
                read.cache_fault = read.cache_fault or process.cache_fault
                if process.period:
                    read.periods[rank] = process.period
            elif join and (joined := join(read.results[rank], process.result)) is not None:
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
                yield from ((process.place if self.is_lone else None, source, process) for process in outcome)
