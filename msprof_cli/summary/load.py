"""From paths to summaries: discover, read each file in a worker, number the ranks and merge them."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import pandas as pd

from msprof_cli.errors import InputError, OutputError
from msprof_cli.executor import Task, Workers, run_tasks
from msprof_cli.readers.discover import discover
from msprof_cli.readers.options import ReadOptions
from msprof_cli.readers.sources import Source, read_source
from msprof_cli.report.formatting import spans
from msprof_cli.summary.cache import cached
from msprof_cli.summary.model import Summary, SummaryOptions, merged
from msprof_cli.summary.numbering import number_ranks, with_ranks_from_names
from msprof_cli.summary.peers import with_peer_waits
from msprof_cli.summary.rank import summarise
from msprof_cli.summary.stored import is_stored, read_stored

_COUNTED_WARNING = re.compile(r"(.*): ([\d,]+)\.")


@dataclass(frozen=True)
class Loading:
    """How the reading is done. None of it changes a figure."""

    workers: Workers = field(default_factory=Workers)
    skip_bad_ranks: bool = False
    cache: Path | None = None


def load_profiles(wanted: Sequence[tuple[Path, SummaryOptions]], loading: Loading) -> list[Summary]:
    """Each path is a capture or a stored baseline. The files of all of them are read side by side."""
    plans = {n: _Plan(path, options) for n, (path, options) in enumerate(wanted) if not is_stored(path)}
    stored = {n: read_stored(path, options) for n, (path, options) in enumerate(wanted) if n not in plans}
    tasks = [task for plan in plans.values() for task in plan.tasks(loading.cache)]
    results = iter(run_tasks(tasks, loading.workers, keep_going=loading.skip_bad_ranks))
    return [stored.get(n) or plans[n].merge([next(results) for _ in plans[n].sources]) for n in range(len(wanted))]


def summarise_source(source: Source, options: SummaryOptions, cache: Path | None) -> list[Summary]:
    """A worker's job. `options.ranks` here picks among the processes of one file."""
    if cache:
        return cached(cache, source, options, partial(summarise_source, source, options, None))
    return list(map(partial(summarise, options=options), read_source(source, ReadOptions(processes=options.ranks))))


class _Plan:
    def __init__(self, path: Path, options: SummaryOptions) -> None:
        self.path, self.options = path, options
        found = discover(path)
        self.lacking = [rank for rank in found.lacking if self._wants(rank)]
        self.beside = found.beside
        self.all_sources = with_ranks_from_names(found.sources, path)
        self.sources = self.all_sources
        # Ranks that are not stated are numbered from those that are, so then every file must be read.
        if all(source.rank is not None for source in self.sources):
            self.sources = [source for source in self.sources if self._wants(source.rank)]
        self.is_lone = len(self.all_sources) == 1

    def _wants(self, rank: int | None) -> bool:
        return self.options.ranks is None or rank in self.options.ranks

    def tasks(self, cache: Path | None) -> list[Task[list[Summary]]]:
        options = replace(self.options, ranks=self.options.ranks if self.is_lone else None)
        return [
            Task(source.path, partial(summarise_source, source.absolute(), options, cache and cache.absolute()))
            for source in self.sources
        ]

    def merge(self, results: Sequence[list[Summary] | InputError]) -> Summary:
        errors = [result for result in results if isinstance(result, InputError)]
        if fatal := [error for error in errors if isinstance(error, OutputError) or len(errors) == len(results)]:
            raise fatal[0]
        captures = [
            (source, part, self._stated_rank(source, part, result))
            for source, result in zip(self.sources, results, strict=True)
            for part in ([result] if isinstance(result, InputError) else result)
        ]
        numbers = number_ranks([(source.path, rank) for source, _, rank in captures], self.path)
        chosen = {n: capture for n, capture in sorted(zip(numbers, captures, strict=True)) if self._wants(n)}
        parts = {rank: part for rank, (_, part, _) in chosen.items() if isinstance(part, Summary)}
        if not parts:
            has = [*numbers, *(source.rank for source in self.all_sources if source.rank is not None)]
            remedy = f"Choose among its ranks: {spans(has)}." if has else "Leave out --ranks to see its ranks."
            raise InputError(self.path, f"it has no readable rank {spans(self.options.ranks or ())}", remedy)

        summary = with_peer_waits(merged(list(parts.values()), list(parts)))
        summary.ranks = summary.ranks.drop(columns="place").assign(file=[chosen[rank][0].path.name for rank in parts])
        summary.inputs = [path for source in self.all_sources for path in (source.path, *source.companions)]
        summary.inputs += self.beside
        summary.missing_ranks = sorted({*self.lacking, *chosen} - {*parts})
        summary.warnings = _folded_warnings(parts)
        summary.warnings += [
            f"Rank {rank} was skipped. {part.source}: {part.cause}."
            for rank, (_, part, _) in chosen.items()
            if isinstance(part, InputError)
        ]
        if lacking := set(self.lacking) - {*parts}:
            summary.warnings.append(f"The folders of ranks {spans(lacking)} hold no kernel data, so they are left out.")
        if absent := set(self.options.ranks or ()) - {*chosen, *lacking}:
            summary.warnings.append(f"--ranks asks for {spans(absent)}, which the profile does not have.")
        if not self.is_lone and any(stated is None for _, _, stated in captures):
            summary.warnings.append("Some files state no rank, so they were numbered in the order of their names.")
        return summary

    def _stated_rank(self, source: Source, part: Summary | InputError, whole: list[Summary] | InputError) -> int | None:
        if isinstance(part, InputError) or isinstance(whole, InputError):
            return source.rank
        stated, place = part.ranks["rank"].iloc[0], int(part.ranks["place"].iloc[0])
        if pd.notna(stated) and len(whole) == 1:
            return int(stated)
        return place if self.is_lone else None


def _folded_warnings(parts: dict[int, Summary]) -> list[str]:
    """One line for each kind of warning, however many ranks gave it."""
    ranks: dict[str, list[int]] = defaultdict(list)
    counts: Counter[str] = Counter()
    for rank, part in parts.items():
        for warning in part.warnings:
            counted = _COUNTED_WARNING.fullmatch(warning)
            ranks[text := counted[1] if counted else warning].append(rank)
            counts[text] += int(counted[2].replace(",", "")) if counted else 0
    return [
        (f"{text}: {counts[text]:,}." if counts[text] else text) + (f" (rank {spans(where)})" if len(parts) > 1 else "")
        for text, where in ranks.items()
    ]
