"""Which files to read for the chosen ranks of a run, and giving each process its rank."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Generic, TypeVar

from msprof_cli.errors import InputError, OutputError
from msprof_cli.executor import Workers
from msprof_cli.executor.batch import Task
from msprof_cli.notices import Notice, notice
from msprof_cli.readers.formats import ReadOptions, Run, Source, two_captures
from msprof_cli.words import spans

ResultT = TypeVar("ResultT")
OtherT = TypeVar("OtherT")


@dataclass(frozen=True)
class Process(Generic[ResultT]):
    """What a worker made of one process in its source."""

    stated_rank: int | None
    place: int
    result: ResultT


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
        return notices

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
        for error in errors:
            if isinstance(error, OutputError) or len(errors) == len(outcomes):
                raise error
        read = self.numbered(outcomes)
        if not read.results:
            remedy = f"Choose among its ranks: {spans(read.known)}." if read.known else "Leave out --ranks to see them."
            raise InputError(self.root, f"it has no readable rank {spans(self.ranks or ())}", remedy)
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
