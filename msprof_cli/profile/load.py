"""From paths to summaries: discover, read each file in a worker, number the ranks and merge them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

import pandas as pd

from msprof_cli.errors import EmptyCaptureError, InputError, OutputError, readable
from msprof_cli.executor import Workers, run_tasks
from msprof_cli.executor.batch import Task
from msprof_cli.notices import Notice, folded, notice
from msprof_cli.profile.model import ByStructure, Profile, Selection, merged
from msprof_cli.profile.peers import with_peer_waits
from msprof_cli.profile.stored import is_stored, read_stored
from msprof_cli.profile.stored_options import shared_options, with_option_notices
from msprof_cli.profile.structures import AUTO, may_have_layers, tells_more, wants_inferring
from msprof_cli.profile.sums import summarise
from msprof_cli.readers.cache import cached, entry_for, trim
from msprof_cli.readers.discover import find_profile
from msprof_cli.readers.formats import ReadOptions, Source, two_runs
from msprof_cli.readers.ranks import Process, RankPlan, ReadRanks, digested
from msprof_cli.trace.attribution import INFERRED, MARKS
from msprof_cli.trace.model import Need, Trace
from msprof_cli.trace.tree import ROOT
from msprof_cli.words import spans

ResultT = TypeVar("ResultT")
_MOST_CLOCK_SKEW_S = 10


@dataclass(frozen=True)
class Loading:
    """How the reading is done. None of it changes a figure."""

    workers: Workers = field(default_factory=Workers)
    skip_bad_ranks: bool = False
    cache: Path | None = None

    def tasks(self, plan: RankPlan, job: Callable[[Source, ReadOptions], ResultT], needs: Need) -> list[Task[ResultT]]:
        reading = ReadOptions(needs, cache=self.cache and self.cache.absolute())
        return plan.tasks(job, lambda _: reading, self.workers)

    def run(self, tasks: Sequence[Task[ResultT]]) -> list[ResultT | InputError]:
        outcomes = run_tasks(tasks, self.workers, keep_going=self.skip_bad_ranks) if tasks else []
        if self.cache and tasks:
            trim(self.cache)
        return outcomes

    def read(
        self, plan: RankPlan, needs: Need, digest: Callable[[Trace, Selection], ResultT], wanted: Selection
    ) -> ReadRanks[ResultT]:
        return readable_ranks(plan, self.run(self.tasks(plan, partial(digested, digest=digest, wanted=wanted), needs)))


class Profiles:
    """Each path is a capture or a stored baseline. The files of all of them are read side by side.

    A capture is read again only if another profile turns out to need a structure that this one did not.
    """

    def __init__(self, wanted: Sequence[tuple[Path, Selection]], loading: Loading) -> None:
        self._paths, self._loading = [path for path, _ in wanted], loading
        stored = {n: read_stored(path, options) for n, (path, options) in enumerate(wanted) if is_stored(path)}
        self._options = [shared_options(own, [one[MARKS] for one in stored.values()]) for _, own in wanted]
        self._structured = {
            n: {name: with_option_notices(one, wanted[n][1], len(wanted)) for name, one in summaries.items()}
            for n, summaries in stored.items()
        }
        self._plans = {
            n: RankPlan(path, find_profile(path), own.ranks) for n, (path, own) in enumerate(wanted) if n not in stored
        }
        self._read({n: self._options[n] for n in self._plans})

    @property
    def may_infer(self) -> bool:
        return self._options[0].structure == AUTO

    def chosen(self) -> list[Profile]:
        """With one structure for all: the one that was asked for, or under `auto` the marks unless any needs more."""
        if not self.may_infer:
            return self.having(self._options[0].structure)
        needy = [n for n, own in self._structured.items() if wants_inferring(own[MARKS].tree, own[MARKS].details)]
        inferred = self.inferred() if needy else None
        return inferred if inferred and any(self._gains_by_inferring(n) for n in needy) else self.having(MARKS)

    def _gains_by_inferring(self, n: int) -> bool:
        marked, inferred = (self._structured[n][structure] for structure in (MARKS, INFERRED))
        return tells_more((inferred.tree, inferred.details), (marked.tree, marked.details))

    def inferred(self) -> list[Profile] | None:
        """None unless all of them have layers."""
        for n, own in self._structured.items():
            if INFERRED not in own and not (n in self._plans and may_have_layers(own[MARKS].details)):
                return None
        summaries = self.having(INFERRED)
        return summaries if all(summary.tree.children[ROOT] for summary in summaries) else None

    def having(self, structure: str) -> list[Profile]:
        lacking = [n for n, own in self._structured.items() if structure not in own]
        if stored := [n for n in lacking if n not in self._plans]:
            remedy = "Store it again from its capture, or leave out --structure."
            raise InputError(self._paths[stored[0]], "a baseline of version 1 has no inferred modules", remedy)
        self._read({n: replace(self._options[n], structure=structure) for n in lacking})
        return [self._structured[n][structure].folded(own.depth) for n, own in enumerate(self._options)]

    def _read(self, wanted: Mapping[int, Selection]) -> None:
        tasks = []
        for n, options in wanted.items():
            tasks += self._loading.tasks(self._plans[n], partial(_summarise_source, wanted=options), options.needs)
        outcomes = iter(self._loading.run(tasks))
        for n, options in wanted.items():
            plan = self._plans[n]
            read = readable_ranks(plan, [next(outcomes) for _ in plan.sources])
            own = self._structured.setdefault(n, {})
            for structure in (MARKS, INFERRED):
                if all(structure in summaries for summaries in read.results.values()):
                    own[structure] = replace(merged_ranks(plan, read, structure), marks=options.marks)


def load_profiles(wanted: Sequence[tuple[Path, Selection]], loading: Loading) -> list[Profile]:
    return Profiles(wanted, loading).chosen()


def _summarise_source(
    source: Source, reading: ReadOptions, wanted: Selection
) -> list[Process[ByStructure]] | InputError:
    compute = partial(digested, source, reading, summarise, wanted)
    try:
        if reading.cache is None:
            return compute()
        chosen = [numbers and sorted(numbers) for numbers in (reading.processes, wanted.steps)]
        entry = entry_for(reading.cache, "summary", source, chosen, replace(wanted, ranks=None, steps=None, depth=None))
        return cached(entry, list[Process[ByStructure]], compute)
    except EmptyCaptureError as error:  # An empty rank is reported as missing, and does not stop the others.
        return error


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
    notices = plan.run.notices + [
        notice("rank_skipped", ranks=[rank], path=error.source, cause=error.cause) for rank, _, error in read.errors
    ]
    if lacking := _lacking(plan, read):
        notices.append(notice("ranks_without_kernels", ranks=lacking))
    if absent := set(plan.ranks or ()) - read.known - {*lacking}:
        notices.append(notice("ranks_absent", ranks=sorted(absent)))
    if read.by_order:
        notices.append(notice("ranks_numbered_by_name"))
    return notices


def missing_ranks(plan: RankPlan, read: ReadRanks[ResultT]) -> list[int]:
    return sorted({*_lacking(plan, read), *(rank for rank, _, _ in read.errors)})


def _lacking(plan: RankPlan, read: ReadRanks[ResultT]) -> list[int]:
    return sorted({rank for rank in plan.run.lacking if plan.wants(rank)} - read.results.keys())


def merged_ranks(plan: RankPlan, read: ReadRanks[ByStructure], structure: str) -> Profile:
    parts = {rank: summaries[structure] for rank, summaries in read.results.items()}
    summary = with_peer_waits(merged(parts))
    _refuse_two_runs(plan, read, summary.ranks.set_index("rank"))
    notices = folded({rank: part.notices for rank, part in parts.items()}) + rank_notices(plan, read)
    world = int(summary.ranks["world_size"].max())
    # People often capture only a few ranks of many, but hardly all except a few.
    absent = sorted(rank for rank in set(range(world)) - read.known if plan.wants(rank))
    if absent and len(read.known) > 1 and 2 * len(read.known) >= world:
        notices.append(notice("ranks_missing_from_world", world=world, ranks=absent))
    return replace(
        summary,
        ranks=summary.ranks.assign(file=[readable(source.path.name) for source in read.sources.values()]),
        inputs=plan.run.files(),
        missing_ranks=missing_ranks(plan, read),
        notices=notices,
    )


def _refuse_two_runs(plan: RankPlan, read: ReadRanks[ByStructure], ranks: pd.DataFrame) -> None:
    """Files that state no rank are ranks only if they ran at the same time."""
    ranks = ranks.loc[[rank for rank, source in read.sources.items() if source.rank is None]]
    if plan.is_lone or not read.by_order or ranks.empty:
        return
    first, last = (
        read.sources[ranks.index[int(n)]].path for n in (ranks["last_s"].argmin(), ranks["first_s"].argmax())
    )
    if (apart := ranks["first_s"].max() - ranks["last_s"].min()) > _MOST_CLOCK_SKEW_S and first != last:
        raise two_runs(plan.root, first, last, apart)
