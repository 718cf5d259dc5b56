"""Boiling one rank down to the small tables of a profile. This runs in a worker, on plain arrays."""

import zlib
from functools import cached_property
from typing import Any

import numpy as np

from msprof_cli.arrays import Arrays, Ints, Mask, aggregated, counts, factorize, group, rows_where, sums, take
from msprof_cli.notices import Notice, counted_notices, notice
from msprof_cli.profile.details import describe_launches, detail_rows
from msprof_cli.profile.gaps import awaited_modules, gap_places, gap_steps
from msprof_cli.profile.model import KIND_TIMES, MODULE_FIGURES, NO_STEP, TIMELINE_PARTS, RankSums, phase_names
from msprof_cli.trace.calls import P2P_OPS, StagePattern
from msprof_cli.trace.kernels.flaws import Flaws, find_flaws, throttled_ns
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.model import Kind
from msprof_cli.trace.module_calls import program_sites
from msprof_cli.trace.modules import Modules
from msprof_cli.trace.pipeline import is_message, stage_pattern
from msprof_cli.trace.rank import Rank
from msprof_cli.trace.steps import overlaps
from msprof_cli.trace.tree import FIRST_MODULE_ID

# Lost or overlapping kernels are worth a warning from this share of the time on.
_NOTABLE_SHARE = 0.02
_MISLEADING_SHARE = 0.05  # A wall time that is too long by this much could turn a gate with the usual limit.
_BEYOND_CACHES = 2**29  # Five times a 910B4's L2, so at least four fifths of it come from memory.


class RankSummer:
    """What the steps alone decide is worked out once, however many structures are summed."""

    def __init__(self, rank: Rank) -> None:
        self.rank, self.work, self.step = rank, rank.work, rank.step
        self.numbers = rank.steps.numbers
        flaws = Flaws.none(len(self.work)) if rank.trace.is_summary else find_flaws(rank.trace, self.work.duration)
        self.launches = describe_launches(rank, flaws)
        self._in_steps = self.step >= 0
        self._step_ns = int(self.work.duration.sum(where=self._in_steps)) or 1

    def sums(self, modules: Modules) -> RankSums:
        rank, structure = self.rank, modules.structure
        collective_rows, collectives = self._collectives
        collectives = collectives | {
            "module": modules.module[collective_rows],
            "phase": phase_names(modules.backward[collective_rows]),
        }
        tables = {
            "module_steps": self._module_steps(modules),
            "category_steps": self._category_steps,
            "timeline": self._timeline,
            "details": detail_rows(rank, modules, self.launches, self.step)[0],
            "syncs": self._syncs(modules),
            "gaps": self._gaps,
            "gap_places": gap_places(rank, modules),
            "collectives": collectives,
        }
        module_share = self._share(modules.module >= FIRST_MODULE_ID)
        facts = self._facts | {"structure": structure, "module_share": module_share, "opened": modules.opened}
        return RankSums(modules.tree, facts, tables, self._notices, self._stage_pattern)

    def _share(self, chosen: Mask) -> float:
        """Of the device time in steps."""
        return round(int(self.work.duration.sum(where=chosen & self._in_steps)) / self._step_ns, 6)

    def _by_step(self, step: Ints, values: Ints, counted: Mask | None = None) -> Ints:
        return sums(step, values, len(self.numbers) + 1, counted)[:-1]

    @cached_property
    def _facts(self) -> dict[str, Any]:
        """The rank's row of `ranks`."""
        rank, trace, work, attribution = self.rank, self.rank.trace, self.work, self.rank.attribution
        program_thread, _ = program_sites(work)
        cube_cores, cube_mhz = trace.cube or (None, None)
        lost_to_throttling_ns, lowest_mhz = throttled_ns(trace, work.duration, self.step)
        return {
            "steps": int(rank.has_work.sum()),
            "kernels": int((work.kind != Kind.COPY).sum()),
            **dict(zip(KIND_TIMES, sums(work.kind, work.duration, len(Kind)).tolist(), strict=True)),
            "outside_ns": int(work.duration.sum(where=~self._in_steps)),
            "early_ns": int(work.duration.sum(where=work.early)),
            "step_source": rank.steps.source,
            "steps_used": self.numbers[rank.is_counted].tolist(),
            "steps_not_chosen": self.numbers[rank.has_work & ~rank.is_chosen].tolist(),
            "steps_incomplete": self.numbers[rank.is_chosen & ~rank.is_counted].tolist(),
            "steps_empty": self.numbers[~rank.has_work].tolist(),
            "launch_share": self._share(program_thread >= 0),
            "op_share": self._share(attribution.ops.inner >= 0),
            "graph_share": self._share(work.graph),
            "captured_share": self._share(work.capture_thread >= 0),
            "borrowed_share": self._share(attribution.owners.borrowed),
            "blocked_share": self._share(work.issued >= work.end),
            "markers": attribution.markers(),
            "other_domains": attribution.marks.other_domains,
            "format": trace.format,
            "version": trace.version,
            "device": trace.device_name,
            "devices": sorted(factorize(work.device)[1].tolist()),
            "cube_cores": cube_cores,
            "cube_mhz": cube_mhz,
            "memory_gb_per_s": self._memory_rate,
            "throttled_ns": lost_to_throttling_ns,
            "lowest_mhz": lowest_mhz,
            "waited_ns": int(work.waited.sum()),
            "settings": list(trace.settings),
            "stage": trace.stage,
            "process": trace.process,
            "simulated": trace.simulated,
            "world_size": trace.world_size or 0,
        }

    @property
    def _memory_rate(self) -> float | None:
        """The most that any kind of kernel reached on more bytes than a cache holds."""
        described, launches = self.launches.described, self.launches.group
        is_large = (described["traffic_bytes"] >= _BEYOND_CACHES) & (described["category"] == "elementwise")
        if not is_large.any():
            return None
        count = len(is_large)
        mean_ns = sums(launches, self.work.duration, count) / counts(launches, count).clip(1)
        return round(float((described["traffic_bytes"] / mean_ns.clip(1))[is_large].max()), 1)

    @cached_property
    def _stage_pattern(self) -> StagePattern | None:
        return stage_pattern(self.rank, self.step)

    @cached_property
    def _overlap_ns(self) -> Ints:
        rows, shared_ns = overlaps(self.work)
        return self._by_step(self.step[rows], shared_ns)

    @cached_property
    def _notices(self) -> list[Notice]:
        rank, completeness = self.rank, self.rank.completeness
        notices = rank.trace.notices + rank.attribution.marks.notices
        notices += counted_notices(crossing_ranges=rank.attribution.calls.nest.count_crossing())
        left_out = (rank.is_chosen & ~rank.is_counted) | (completeness.is_incomplete & ~rank.has_work)
        if left_out.any():
            lost_count = int(completeness.lost[left_out].sum())
            notices.append(notice("incomplete_steps", steps=self.numbers[left_out].tolist(), count=lost_count))
        lost_share = round(int(completeness.lost_ns[rank.is_counted].sum()) / self._step_ns, 3)
        if lost_share >= _NOTABLE_SHARE and not rank.trace.unlisted_ns:
            lost_count = int(completeness.lost[rank.is_counted].sum())
            notices.append(notice("lost_kernels", count=lost_count, share=lost_share))
        overlap_share = round(int(self._overlap_ns[rank.is_counted].sum()) / self._step_ns, 3)
        if overlap_share >= _NOTABLE_SHARE:
            notices.append(notice("overlapping_kernels", share=overlap_share))
        return notices + self._held_at_start()

    def _held_at_start(self) -> list[Notice]:
        """It is told where it stays in the means, since the first step has no like."""
        rank, steps = self.rank, self.rank.timeline.steps
        first, is_steady = steps.place[0], rank.is_steady
        if (
            not is_steady[first]
            or rank.held_at_start_ns <= _MISLEADING_SHARE * steps.wall_ns[is_steady[steps.place]].sum()
        ):
            return []
        mean_ns = rank.held_at_start_ns / int(is_steady.sum())
        return [notice("held_at_start", ns=rank.held_at_start_ns, mean_ns=mean_ns, kind=rank.kinds[first])]

    @cached_property
    def _host_bound_ns(self) -> Ints:
        """For each gap. It is the host's doing if the work that ends it had not been issued when it began."""
        timeline = self.rank.timeline
        return self.rank.idle.without_held(timeline.gap_ns) * (timeline.gap_issued > timeline.gap_start)

    def _module_steps(self, modules: Modules) -> Arrays:
        work, timeline = self.work, self.rank.timeline
        cell, count, of_work = self._cells(self.step, modules.module, modules.backward)
        of_work["kernels"] = sums(cell, work.kind != Kind.COPY, count)
        for kind, name in zip(Kind, KIND_TIMES, strict=True):
            of_work[name] = sums(cell, work.duration, count, work.kind == kind)
        of_work["recomputed_ns"] = sums(cell, work.duration, count, modules.recomputed)

        cell, count, of_gaps = self._cells(timeline.gap_step, *awaited_modules(self.rank, modules))
        of_gaps["idle_ns"] = sums(cell, timeline.gap_ns, count)
        of_gaps["host_bound_ns"] = sums(cell, self._host_bound_ns, count)

        in_steps = modules.call_step >= 0
        is_backward = np.zeros(in_steps.sum(), np.bool_)
        cell, count, of_calls = self._cells(modules.call_step[in_steps], modules.called[in_steps], is_backward)
        of_calls["calls"] = counts(cell, count)

        rows = _outer_join([of_work, of_gaps, of_calls], ["module", "backward", "step"], MODULE_FIGURES)
        rows["phase"] = phase_names(rows.pop("backward"))
        return rows

    def _cells(self, step: Ints, module: Ints, backward: Mask) -> tuple[Ints, int, Arrays]:
        """Groups by step, module and phase: each row's group, how many there are, and their keys."""
        cell, first = group(step, module, backward)
        keys = {"step": take(self.numbers, step[first], NO_STEP), "module": module[first], "backward": backward[first]}
        return cell, len(first), keys

    @cached_property
    def _category_steps(self) -> Arrays:
        codes, categories = factorize(self.launches.described["category"])
        category = codes.astype(np.int8)[self.launches.group]
        cell, first = group(self.step, category)
        in_steps = self.step[first] >= 0
        return {
            "step": self.numbers[self.step[first[in_steps]]],
            "category": categories[category[first[in_steps]]],
            "total_ns": sums(cell, self.work.duration, len(first))[in_steps],
        }

    @cached_property
    def _sync_step(self) -> Ints:
        start, steps = self.rank.trace.syncs.start, self.rank.steps
        # The profiler itself waits for the device once the last step is over.
        is_over = start >= max(steps.marked_end, self.work.launch.max())
        return np.where(is_over, -1, self.rank.if_counted(steps.at(start)))

    def _syncs(self, modules: Modules) -> Arrays:
        syncs = self.rank.trace.syncs[self._sync_step >= 0]
        rows = {
            "module": self.rank.module_at(modules, syncs.thread, syncs.start),
            "name": syncs.name.values(""),
            "steady": self.rank.is_steady[self._sync_step[self._sync_step >= 0]],
            "total_ns": syncs.end - syncs.start,
            "calls": np.ones(len(syncs), np.int64),
        }
        return _outer_join([rows], ["module", "name", "steady"], ["total_ns", "calls"])

    @cached_property
    def _gaps(self) -> Arrays:
        return gap_steps(self.rank)

    @cached_property
    def _timeline(self) -> Arrays:
        rank, work, syncs, timeline = self.rank, self.work, self.rank.trace.syncs, self.rank.timeline
        steps, place = timeline.steps, timeline.steps.place
        is_comm = work.kind == Kind.COMM
        exposed_message_ns = self._by_step(self.step[is_comm], timeline.exposed_comm_ns, is_message(rank))[place]
        follows_whole = ~rank.follows_incomplete[place]
        # Waiting for peers shows only once the ranks are set against one another.
        not_yet_known = np.zeros(len(place), np.int64)
        return {
            "step": self.numbers[place],
            "kind": rank.kinds[place],
            **self.launches.batches[place].columns("requests", "tokens"),
            "batch": self.launches.batches.sizes(rank.kinds)[place],
            "graph_ns": self._by_step(self.step, work.duration, work.graph)[place],
            "wall_ns": steps.wall_ns,
            **steps.columns(*TIMELINE_PARTS),
            "has_lead": steps.has_lead & follows_whole,
            "is_marked": follows_whole & (rank.step_marks is not None),
            "span_ns": steps.span_ns,
            "warm_up": rank.is_warm_up[place],
            "steady": rank.is_steady[place],
            "host_bound_ns": self._by_step(timeline.gap_step, self._host_bound_ns)[place],
            "host_wait_ns": self._by_step(self._sync_step, syncs.end - syncs.start)[place],
            "comm_ns": self._by_step(self.step, work.duration, is_comm)[place],
            "peer_wait_ns": not_yet_known,
            "bubble_ns": np.minimum(exposed_message_ns, steps.exposed_comm_ns),
            "stage_wait_ns": not_yet_known,
            "lost_ns": rank.completeness.lost_ns[place],
            "overlap_ns": self._overlap_ns[place],
        }

    @cached_property
    def _collectives(self) -> tuple[Ints, Arrays]:
        """The rows of the collectives that ranks can be compared by, in order of their starts, and what each is."""
        work = self.work
        rows = rows_where(work.kind == Kind.COMM)
        stated = work.collective[rows].renamed(lambda text: text if look_up(text).collective else None)
        called, communicator = stated.filled(work.name[rows]), work.group[rows]
        series, first = group(called.codes, communicator.codes)
        keys = list(map(_series_key, called[first].values(), communicator[first].values("")))
        calls: Arrays = {
            "series": np.array(keys, np.int64)[series],
            "step": take(self.numbers, self.step[rows]).astype(np.int32),
            "kernel": work.name[rows].values(),
            "steady": take(self.rank.is_steady, self.step[rows], True),
            "duration_ns": work.duration[rows],
            "waited_ns": work.waited[rows],
            "exposed_ns": self.rank.timeline.exposed_comm_ns,
        }
        order = np.argsort(work.start[rows], kind="stable")
        order = order[(calls["series"][order] >= 0) & (calls["step"][order] >= 0)]
        return rows[order], {name: column[order] for name, column in calls.items()}


def _series_key(kernel: str, communicator: str) -> int:
    """A number that means the same in every worker. Sends and receives, which no two ranks share alike, get -1."""
    collective = look_up(kernel).collective
    if collective in P2P_OPS:
        return -1
    return zlib.crc32(repr((collective, communicator)).encode(errors="replace"))


def _outer_join(parts: list[Arrays], keys: list[str], figures: list[str]) -> Arrays:
    """Sorted by its keys, with zeros for what no part gives."""
    zeros = [np.zeros(len(part[keys[0]]), np.int64) for part in parts]
    stacked = {
        name: np.concatenate([part.get(name, absent) for part, absent in zip(parts, zeros, strict=True)])
        for name in (*keys, *figures)
    }
    joined, _ = aggregated(stacked, keys, dict.fromkeys(figures, "sum"))
    order = np.lexsort([joined[key] for key in reversed(keys)])
    return {name: column[order] for name, column in joined.items()}
