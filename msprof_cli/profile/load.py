"""From paths to profiles, in one pass over each file.

A command names the digests that it wants. A worker reads a file and returns them all, and the driver merges the ranks.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

from msprof_cli.arrays import rows_where
from msprof_cli.errors import EmptyCaptureError, InputError, readable
from msprof_cli.executor import Workers, run_tasks
from msprof_cli.executor.batch import Task
from msprof_cli.notices import notice
from msprof_cli.profile.baselines import StoredBaseline, adopt_options, meet_version_1
from msprof_cli.profile.cache import cached, cached_traces, entry_for, trim
from msprof_cli.profile.graphs import GraphKeeper, replayed_steps
from msprof_cli.profile.model import AUTO, KeptGraph, KeptSteps, Profile, RankSums, Selection
from msprof_cli.profile.peers import merge_ranks
from msprof_cli.profile.spans import host_of_kept_work, keep_steps, likely_typical
from msprof_cli.profile.stored import is_stored, refuse_stored
from msprof_cli.profile.structures import choose_structure
from msprof_cli.profile.sums import RankSummer
from msprof_cli.readers.discover import find_profile
from msprof_cli.readers.formats import ReadOptions, Source
from msprof_cli.readers.ranks import Period, Process, RankPlan, ReadRanks
from msprof_cli.trace.calls import MOST_RANKS
from msprof_cli.trace.marks import MarkOptions
from msprof_cli.trace.model import Need, Trace
from msprof_cli.trace.modules import MARKS, STRUCTURES, Structure
from msprof_cli.trace.rank import Rank, RankOptions

ResultT = TypeVar("ResultT")

# How many pieces of work all the ranks, and one rank, may keep for a typical step. Each takes 50 bytes.
_MOST_KEPT_WORK, _MOST_KEPT_OF_A_RANK = 2_000_000, 250_000
_UNDIVIDED = "undivided"


@dataclass(frozen=True)
class Loading:
    """How the reading is done. None of it changes a figure."""

    workers: Workers = field(default_factory=Workers)
    skip_bad_ranks: bool = False
    cache: Path | None = None

    def tasks(self, plan: RankPlan, needs: Need, job: Callable[[Source, ReadOptions], ResultT]) -> list[Task[ResultT]]:
        reading = ReadOptions(needs, cache=self.cache.absolute() if self.cache else None)
        return plan.tasks(job, lambda _: reading, self.workers)

    def run(self, tasks: Sequence[Task[ResultT]]) -> list[ResultT | InputError]:
        if not tasks:
            return []
        outcomes = run_tasks(tasks, self.workers, keep_going=self.skip_bad_ranks)
        if self.cache:
            trim(self.cache)
        return outcomes


@dataclass(frozen=True)
class Digests:
    """What a command wants of each rank, beyond its sums."""

    needs: Need = Need.WORK
    both_structures: bool = False
    """Even where the user chose one. A baseline must serve whichever a later comparison needs."""
    steps: Literal["none", "typical", "all"] = "none"
    """The steps to keep kernel by kernel."""
    first_ranks: int | None = None
    """Unless ranks were chosen, only so many need keep them."""
    replays: Literal["none", "steady", "kept"] = "none"
    """The steps to keep as a graph: the last side's steady ones, or those that each side keeps kernel by kernel."""


@dataclass(frozen=True)
class RankDigests:
    sums: dict[str, RankSums]
    """By structure."""
    steps: KeptSteps | None = None
    graph: KeptGraph | None = None


def digest_rank(
    rank: Rank,
    structures: Sequence[Structure],
    *,
    most_kept_work: float = 0,
    also_undivided: bool = False,
    replayed_ranks: int = 0,
    replays_kept: bool = False,
) -> RankDigests:
    """`replayed_ranks` is how many ranks keep a graph of their steady steps, if this one does."""
    host = host_of_kept_work(rank, most_kept_work) if replays_kept and most_kept_work else {}
    rank.release_ranges()
    summer, instances = RankSummer(rank), rank.options.instances
    keeper = None
    if replayed_ranks:
        keeper = GraphKeeper(rank, summer.launches, replayed_steps(rank, replayed_ranks))
    elif replays_kept and most_kept_work:
        keeper = GraphKeeper(rank, summer.launches, rows_where(likely_typical(rank, most_kept_work)))
    sums: dict[str, RankSums] = {}
    for structure in structures:
        modules = rank.modules(structure, instances=instances)
        sums[structure] = summer.sums(modules)
        if keeper:
            keeper.add(modules)
        del modules
    if also_undivided:
        whole = rank.undivided()
        sums[_UNDIVIDED] = RankSummer(whole).sums(whole.modules(MARKS, instances=instances))
    steps = keep_steps(rank, summer.launches, structures, most_kept_work, host) if most_kept_work else None
    return RankDigests(sums, steps, keeper.finished() if keeper else None)


def digest_source(
    source: Source, reading: ReadOptions, options: RankOptions, digest: Callable[[Rank], ResultT]
) -> list[Process[ResultT]]:
    """A worker's job."""
    cache_faults: list[str] = []
    return _with_cache_fault(_read_and_digest(source, reading, options, digest, cache_faults), cache_faults)


def _read_and_digest(
    source: Source,
    reading: ReadOptions,
    options: RankOptions,
    digest: Callable[[Rank], ResultT],
    cache_faults: list[str],
) -> list[Process[ResultT]]:
    """The one place where a file is read."""
    traces = cached_traces(source, reading, cache_faults)
    processes = []
    while traces:
        # Only the rank holds its trace, so that it can let the largest tables go.
        rank = Rank(traces.pop(0), options)
        period = _period_of(rank.trace)
        processes.append(Process(rank.trace.rank, rank.trace.place, digest(rank), period))
    return processes


def _period_of(trace: Trace) -> Period | None:
    if not len(trace.work):
        return None
    first_ns, last_ns = int(trace.work.start.min()), int(trace.work.end.max())
    return Period((first_ns + trace.epoch_ns) / 1e9, (last_ns + trace.epoch_ns) / 1e9)


def _with_cache_fault(processes: list[Process[ResultT]], cache_faults: list[str]) -> list[Process[ResultT]]:
    """Workers print nothing, so that the driver can warn once for them all."""
    if not cache_faults:
        return processes
    return [replace(process, cache_fault=cache_faults[0]) for process in processes]


def read_ranks(
    path: Path, selection: Selection, loading: Loading, needs: Need, digest: Callable[[Rank], ResultT]
) -> ReadRanks[ResultT]:
    """For a command with a digest of its own. The digest must pickle."""
    refuse_stored(path)
    plan = RankPlan(path, find_profile(path), selection.ranks)
    tasks = loading.tasks(plan, needs, partial(digest_source, options=selection, digest=digest))
    return plan.readable(loading.run(tasks))


class Capture:
    """The digests of a capture's ranks. They are merged under a structure when that is first asked for."""

    def __init__(self, read: ReadRanks[RankDigests], marks: MarkOptions) -> None:
        self._read, self._marks = read, marks
        self._profiles: dict[str, Profile] = {}

    def profile(self, structure: str) -> Profile:
        if structure not in self._profiles:
            self._profiles[structure] = self._merge(structure)
        return self._profiles[structure]

    def _merge(self, structure: str) -> Profile:
        read = self._read
        profile = merge_ranks({rank: digests.sums[structure] for rank, digests in read.results.items()})
        notices = profile.notices + read.notices()
        world = int(profile.ranks["world_size"].max())
        absent = sorted(filter(read.plan.wants, set(range(world)) - read.known))
        # People often capture only a few ranks of many, but hardly all except a few.
        if absent and len(read.known) > 1 and 2 * len(read.known) >= world:
            notices.append(notice("ranks_missing_from_world", world=world, ranks=absent))
        return replace(
            profile,
            ranks=profile.ranks.assign(file=[readable(source.path.name) for source in read.sources.values()]),
            inputs=read.plan.run.files(),
            missing_ranks=read.missing(),
            notices=notices,
            marks=self._marks,
            kept_steps={rank: digests.steps for rank, digests in read.results.items() if digests.steps},
            graphs={rank: digests.graph for rank, digests in read.results.items() if digests.graph},
        )


class LoadedSides:
    """The one or two profiles of a command, each a capture or a stored baseline. All their files are read together."""

    def __init__(
        self, wanted: Sequence[tuple[Path, Selection]], loading: Loading, digests: Digests | None = None
    ) -> None:
        baselines = {
            place: StoredBaseline(path, selection, is_compared=len(wanted) > 1)
            for place, (path, selection) in enumerate(wanted)
            if is_stored(path)
        }
        self._selections = [adopt_options(selection, baselines.values()) for _, selection in wanted]
        self._has_version_1 = any(baseline.version == 1 for baseline in baselines.values())
        plans = {
            place: RankPlan(path, find_profile(path), selection.ranks)
            for place, (path, selection) in enumerate(wanted)
            if place not in baselines
        }
        self._captures = self._read(plans, loading, digests or Digests())
        sides: dict[int, StoredBaseline | Capture] = {**baselines, **self._captures}
        self._sides = [sides[place] for place in range(len(wanted))]

    def _read(self, plans: dict[int, RankPlan], loading: Loading, digests: Digests) -> dict[int, Capture]:
        tasks = []
        for place, plan in plans.items():
            selection = self._selections[place]
            structures = tuple(
                name for name in STRUCTURES if digests.both_structures or selection.structure in (name, AUTO)
            )
            most_kept_work, last_keeper = _kept_work(plan, digests)
            is_replayed = digests.replays == "steady" and place == len(self._selections) - 1
            replayed_ranks, replays_kept = len(plan.sources) * is_replayed, digests.replays == "kept"
            keeping = most_kept_work, last_keeper, self._has_version_1, replayed_ranks, replays_kept
            # Only the calls' arguments say whom a message is for.
            pairs_calls = (is_replayed or replays_kept) and len(plan.sources) > 1
            needs = digests.needs | Need.CALLS if pairs_calls else digests.needs
            tasks += loading.tasks(plan, needs, _SourceJob(selection, structures, *keeping))
        outcomes = iter(loading.run(tasks))
        return {
            place: Capture(plan.readable([next(outcomes) for _ in plan.sources]), self._selections[place].marks)
            for place, plan in plans.items()
        }

    def under(self, structure: Structure) -> list[Profile]:
        """Each side's profile, at its full depth."""
        profiles = [side.profile(structure) for side in self._sides]
        if not all(profile.opened_paths for profile in profiles):  # Inferred layers would find no match.
            profiles = [profile.closed() for profile in profiles]
        if not self._has_version_1 or len(profiles) < 2:
            return profiles
        undivided = [capture.profile(_UNDIVIDED) for capture in self._captures.values()]
        return meet_version_1(profiles, *undivided)

    def folded(self, profiles: list[Profile]) -> list[Profile]:
        return [profile.folded(chosen.depth) for profile, chosen in zip(profiles, self._selections, strict=True)]

    def chosen(self, **tests: Callable[[list[Profile]], Any]) -> list[Profile]:
        """Under one structure for all, and folded to the chosen depth. The tests are `choose_structure`'s."""

        def on_folded(test: Callable[[list[Profile]], Any]) -> Callable[[list[Profile]], Any]:
            return lambda profiles: test(self.folded(profiles))

        folded_tests = {name: on_folded(test) for name, test in tests.items()}
        return self.folded(self.under(choose_structure(self._selections[0].structure, self.under, **folded_tests)))


def load_profiles(
    wanted: Sequence[tuple[Path, Selection]], loading: Loading, digests: Digests | None = None
) -> list[Profile]:
    return LoadedSides(wanted, loading, digests).chosen()


def _kept_work(plan: RankPlan, digests: Digests) -> tuple[float, int]:
    """How many pieces of work a rank may keep, and the highest rank that keeps any."""
    stated = sorted(source.rank for source in plan.sources if source.rank is not None)
    keepers, last_keeper = len(plan.sources), MOST_RANKS
    if digests.first_ranks and plan.ranks is None and len(stated) == len(plan.sources) > digests.first_ranks:
        keepers, last_keeper = digests.first_ranks, stated[digests.first_ranks - 1]
    typical_work = min(_MOST_KEPT_WORK / max(keepers, 1), _MOST_KEPT_OF_A_RANK)
    return {"none": 0, "typical": typical_work, "all": math.inf}[digests.steps], last_keeper


@dataclass(frozen=True)
class _SourceJob:
    """Makes the digests of one source in a worker, or takes them from the cache."""

    selection: Selection
    structures: tuple[Structure, ...]
    most_kept_work: float
    last_keeper: int
    also_undivided: bool
    replayed_ranks: int
    replays_kept: bool

    def __call__(self, source: Source, reading: ReadOptions) -> list[Process[RankDigests]] | InputError:
        most_kept_work = self.most_kept_work if (source.rank or 0) <= self.last_keeper else 0
        digest = partial(
            digest_rank,
            structures=self.structures,
            most_kept_work=most_kept_work,
            also_undivided=self.also_undivided,
            replayed_ranks=self.replayed_ranks,
            replays_kept=self.replays_kept,
        )
        cache_faults: list[str] = []
        compute = partial(_read_and_digest, source, reading, self.selection, digest, cache_faults)
        try:
            if reading.cache is None:
                return compute()
            # The driver applies the depth, and chooses the ranks and the structure.
            options = replace(self.selection, ranks=None, depth=None, structure=AUTO)
            entry = entry_for(
                reading.cache, "summary", source, reading.needs, reading.processes, options, digest.keywords
            )
            processes = cached(entry, list[Process[RankDigests]], compute, cache_faults)
            return _with_cache_fault(processes, cache_faults)
        except EmptyCaptureError as error:  # An empty rank is reported as missing, and does not stop the others.
            return error
