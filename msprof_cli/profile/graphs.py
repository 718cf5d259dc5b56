"""The digest from which a profile is replayed: a few steps of each rank as a graph, and what their work is."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pandas as pd

from msprof_cli.arrays import Arrays, Ints, Mask, counts, find, group, rows_where, take
from msprof_cli.profile.details import Launches
from msprof_cli.profile.model import KeptGraph, Profile, phase_names, stack_ranks
from msprof_cli.replay.critical_path import critical_path
from msprof_cli.replay.job import Replay, stack_graphs
from msprof_cli.replay.partners import describe_calls, exchanges_of
from msprof_cli.replay.rank_graph import CAUSE_NAMES, Window, build_graph
from msprof_cli.trace.model import NO_TIME
from msprof_cli.trace.modules import Modules
from msprof_cli.trace.rank import Rank
from msprof_cli.trace.tree import NO_MODULE_ID, Tree, paths_of

# How many pieces of work all the ranks keep. A replay takes a second for each million, and a command makes a dozen.
_USUAL_WORK, _MOST_WORK = 100_000, 2_000_000
_FEW_STEPS = 4  # So many can show that a rank is late by habit, and so are kept even beyond the usual.
_MOST_STEPS = 256  # More would change no mean, and each may cost a window of its own.
_BRIEF_PAUSE_NS = 5_000
_DESCRIBED = ("kernel", "kind", "category", "op", "shape", "flaw")


def replayed_steps(rank: Rank, rank_count: int) -> Ints:
    """The first steady steps, as many as fit. So ranks that keep different numbers of steps still share some."""
    steady = rows_where(rank.is_steady)
    return steady[: fitting_steps(counts(rank.step, len(rank.steps))[steady] * rank_count)]


def fitting_steps(sizes: Ints) -> int:
    """How many of the steps with so much work on all the ranks to keep."""
    usual, most = np.searchsorted(np.cumsum(sizes[:_MOST_STEPS]), [_USUAL_WORK, _MOST_WORK], "right")
    return int(max(usual, min(most, _FEW_STEPS), 1))


def _windows_of(rank: Rank, places: Ints) -> list[Window]:
    """For some steps that count."""
    steps = rank.timeline.steps
    steps = steps[np.isin(steps.place, places)]
    rows = rows_where(take(np.isin(np.arange(len(rank.steps)), places), rank.step, False))
    step = find(steps.place, rank.step[rows])
    mark_end = rank.step_marks.end[steps.place] if rank.step_marks else np.full(len(steps), NO_TIME)
    edges = [0, *(rows_where(steps.start[1:] != steps.end[:-1]) + 1), len(steps)]
    windows = []
    for first, past in pairwise(edges):
        is_inside, run = (step >= first) & (step < past), slice(first, past)
        numbers = rank.steps.numbers[steps.place[run]]
        times = int(steps.start[first]), steps.end[run], mark_end[run]
        windows.append(Window(rows[is_inside], step[is_inside] - first, numbers, *times))
    return windows


class GraphKeeper:
    """In a worker. It is shown the modules of each structure in turn, and keeps only what the graph's work needs."""

    def __init__(self, rank: Rank, launches: Launches, steps: Ints) -> None:
        self._rank, self._launches = rank, launches
        self._windows = _windows_of(rank, steps)
        self._rows = np.concatenate([window.rows for window in self._windows])
        self._places: dict[str, tuple[Tree, Ints, Mask]] = {}

    def add(self, modules: Modules) -> None:
        self._places[modules.structure] = modules.tree, modules.module[self._rows], modules.backward[self._rows]

    def finished(self) -> KeptGraph:
        rank, rows, launches = self._rank, self._rows, self._launches
        graph = build_graph(
            rank.work, self._windows, rank.trace.syncs, rank.host.stalls, has_task_queue=rank.trace.has_task_queue
        )
        places = [2 * module + backward for _, module, backward in self._places.values()]
        description, first = group(launches.group[rows], *places)
        descriptions = {name: launches.described[name][launches.group[rows[first]]] for name in _DESCRIBED}
        for structure, (tree, module, backward) in self._places.items():
            descriptions[f"{structure}_path"] = paths_of(tree, module[first])
            descriptions[f"{structure}_phase"] = phase_names(backward[first])
        calls = describe_calls(rank.work[rows[graph.calls["work"]]], rank.trace.dump, rank.trace.path)
        return KeptGraph(graph, calls, description, descriptions, rank.trace.epoch_ns)


@dataclass(frozen=True)
class ProfileReplay:
    replay: Replay
    descriptions: pd.DataFrame
    """Each distinct piece of work of each rank: `_DESCRIBED`, with its module in the profile's tree and its phase."""
    description_of_work: Ints

    @cached_property
    def description(self) -> Ints:
        """For each piece of the replay, the row of the work that it is, or that it leads to."""
        described: Ints = self.description_of_work[self.replay.pieces["work"]]
        return described

    @cached_property
    def kernel(self) -> Ints:
        """For each piece, a number that the same kernel on the same shapes has on every rank."""
        alike = self.descriptions.groupby(["kernel", "op", "shape", "phase"], dropna=False).ngroup()
        return np.asarray(alike, np.int32)[self.description]

    def critical_path(self, rank: int, steps: Collection[int] | None = None) -> pd.DataFrame:
        """With each stretch's cause in words, and the module, phase and category of its work."""
        rows = critical_path(self.replay, rank, steps)
        work = self.descriptions[["module", "phase", "category"]].iloc[self.description_of_work[rows["work"]]]
        causes = np.array(CAUSE_NAMES, object)[rows["cause"]]
        return rows.drop(columns="work").assign(cause=causes).join(work.set_axis(rows.index))


def path_spans(stretches: pd.DataFrame, tree: Tree) -> pd.DataFrame:
    """A critical path for drawing, with each run of one rank, module and cause as one span."""
    rows = stretches.assign(ns=stretches["end"] - stretches["start"])
    keys = rows[["step", "rank", "module", "phase", "cause"]]
    # The pauses between queued kernels would cut every run into single kernels.
    is_brief = (rows["cause"] == "between_kernels") & (rows["ns"] < _BRIEF_PAUSE_NS)
    keys = keys.assign(cause=keys["cause"].mask(is_brief).bfill().fillna(keys["cause"]))
    run = keys.ne(keys.shift()).any(axis=1).cumsum()
    spans = keys.groupby(run).first().join(rows.groupby(run).agg({"start": "min", "end": "max"}))
    return spans.assign(path=paths_of(tree, spans["module"])).reset_index(drop=True)


def replay_of(profile: Profile) -> ProfileReplay | None:
    """None for a stored baseline, which keeps no single kernels."""
    kept = {rank: profile.graphs[rank] for rank in profile.ranks["rank"] if rank in profile.graphs}
    return replay_graphs(kept, profile.structure, profile.tree) if kept else None


def replay_graphs(kept: Mapping[int, KeptGraph], structure: str, tree: Tree) -> ProfileReplay:
    graphs = {rank: part.graph for rank, part in kept.items()}
    calls = stack_graphs(graphs, "calls") | _joined([part.calls for part in kept.values()])
    replay = Replay(graphs, exchanges_of(calls) if len(kept) > 1 and len(calls["node"]) else None)
    return ProfileReplay(replay, *_describe_work(kept, structure, tree))


def _describe_work(kept: Mapping[int, KeptGraph], structure: str, tree: Tree) -> tuple[pd.DataFrame, Ints]:
    """The descriptions of all the ranks, and each piece of work's row of them."""
    rows = stack_ranks({rank: part.descriptions for rank, part in kept.items()})
    paths = rows[f"{structure}_path"]
    module = paths.map({path: _module_around(tree, path) for path in paths.unique()})
    rows = rows[["rank", *_DESCRIBED]].assign(module=module, phase=rows[f"{structure}_phase"])
    sizes = [len(part.descriptions["kernel"]) for part in kept.values()]
    offsets = np.cumsum(sizes) - sizes
    return rows, np.concatenate(
        [part.description + offset for part, offset in zip(kept.values(), offsets, strict=True)]
    )


def _joined(tables: list[Arrays]) -> Arrays:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def _module_around(tree: Tree, path: str) -> int:
    """The profile may have been folded since."""
    while path and path not in tree.ids:
        path = path.rpartition("/")[0]
    return tree.ids.get(path, NO_MODULE_ID)
