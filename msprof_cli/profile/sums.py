"""Boiling one rank's trace down to a summary."""

import zlib
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.arrays import Arrays, Ints, Mask, aggregated, blocks, find, group, rows_where, sums, take
from msprof_cli.errors import InputError
from msprof_cli.notices import Notice, counted_notices, notice
from msprof_cli.profile.details import detail_rows
from msprof_cli.profile.gaps import gap_rows, place_rows
from msprof_cli.profile.model import KIND_TIMES, MODULE_FIGURES, NO_STEP, PHASES, ByStructure, Profile, Selection
from msprof_cli.profile.structures import AUTO, wants_inferring
from msprof_cli.trace.attribution import INFERRED, MARKS, Attribution, attribute
from msprof_cli.trace.calls import P2P_OPS
from msprof_cli.trace.host import HostRecord
from msprof_cli.trace.idle import Idle, idle_causes
from msprof_cli.trace.kernels.flaws import Flaws, find_flaws, throttled_ns
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.model import Kind, Ranges, Trace
from msprof_cli.trace.module_calls import program_sites
from msprof_cli.trace.pipeline import is_message, stage_sign
from msprof_cli.trace.steps import overlaps
from msprof_cli.trace.timeline import Timeline, split_steps
from msprof_cli.trace.tree import FIRST_MODULE_ID, NO_MODULE_ID, OUTSIDE_ID
from msprof_cli.words import spans

_NOTABLE_SHARE = 0.02


def summarise(trace: Trace, options: Selection) -> ByStructure:
    """Under `auto`, by the marks, and by inferred modules too where the marks leave most of the time unexplained."""
    found = attribute(trace, options.marks, instances=options.instances)
    host = HostRecord(trace, found.marks)
    # The ranges are the largest table, and this frees them unless the caller still holds the trace.
    trace = replace(trace, ranges=Ranges())
    summariser = RankSummariser(trace, found, host, options)
    summaries: ByStructure = {}
    if options.structure != INFERRED or options.both_structures:
        summaries[MARKS] = summariser.summary(found)
    is_wanted = options.structure == INFERRED or options.both_structures
    if is_wanted or (options.structure == AUTO and wants_inferring(found.tree, summaries[MARKS].details)):
        summaries[INFERRED] = summariser.summary(found.inferred(instances=options.instances))
    return summaries


def chosen_steps(trace: Trace, found: Attribution, options: Selection) -> Mask:
    """The steps that count. There must be one."""
    has_work, numbers = found.steps_with_work(), found.steps.numbers
    if not has_work.any():
        remedy = "Capture again with the model running inside the steps, or name other markers with --step-pattern."
        raise InputError(trace.path, "none of its device work was launched within a step", remedy)
    chosen = has_work if options.steps is None else has_work & np.isin(numbers, list(options.steps))
    if not chosen.any():
        cause = f"it has no step {spans(options.steps or ())} with device work"
        raise InputError(trace.path, cause, f"Choose among its steps: {spans(numbers[has_work])}.")
    if options.kind and options.kind not in found.kinds[chosen]:
        raise no_such_kind(trace.path, options.kind, found.kinds[chosen])
    return chosen & (found.kinds == options.kind) if options.kind else chosen


def whole_steps(found: Attribution, chosen: Mask, options: Selection) -> Mask:
    """Without the incomplete steps, where whole ones of their kind can stand for them."""
    is_whole = chosen & ~found.completeness.is_incomplete
    kept: Mask = chosen & (is_whole | ~np.isin(found.kinds, found.kinds[is_whole]))
    return kept


def no_such_kind(path: Path, kind: str, kinds: Iterable[str]) -> InputError:
    remedy = f"Choose among its kinds: {', '.join(sorted(set(kinds)))}. `--table timeline` lists each step's."
    return InputError(path, f"it has no step of the kind {kind!r}", remedy)


class RankSummariser:
    """What the steps alone decide is worked out once, however many structures are summarised."""

    def __init__(self, trace: Trace, found: Attribution, host: HostRecord, options: Selection) -> None:
        self.trace, self.work, self.host = trace, trace.work, host
        self.asked_for = chosen_steps(trace, found, options)
        self.chosen = chosen = whole_steps(found, self.asked_for, options)
        self.has_work, self.numbers = found.steps_with_work(), found.steps.numbers
        self.found = found.within(chosen)
        self.step = self.found.step
        self.duration: Ints = self.work.end - self.work.start
        self.kind: Ints = self.work.kind

    @cached_property
    def timeline(self) -> Timeline:
        return split_steps(self.work, self.step, len(self.numbers))

    @cached_property
    def idle(self) -> Idle:
        return idle_causes(self.trace, self.timeline, self.host.stalls)

    @cached_property
    def flaws(self) -> Flaws:
        return find_flaws(self.trace, self.duration)

    @cached_property
    def overlap_ns(self) -> Ints:
        rows, shared = overlaps(self.work)
        return sums(self.step[rows], shared, len(self.numbers) + 1)[:-1]

    @cached_property
    def stage_sign(self) -> str | None:
        return stage_sign(self.work, self.found)

    def _doubts(self) -> list[Notice]:
        found, total = self.found.completeness, int(self.duration.sum(where=self.step >= 0)) or 1
        left_out = (self.asked_for & ~self.chosen) | (found.is_incomplete & ~self.has_work)
        notices = []
        if left_out.any():
            steps = self.numbers[left_out].tolist()
            notices.append(notice("incomplete_steps", steps=steps, count=int(found.lost[left_out].sum())))
        lost, overlap = (round(int(ns[self.chosen].sum()) / total, 3) for ns in (found.lost_ns, self.overlap_ns))
        if lost >= _NOTABLE_SHARE and not self.trace.unlisted_ns:
            notices.append(notice("lost_kernels", count=int(found.lost[self.chosen].sum()), share=lost))
        return notices + [notice("overlapping_kernels", share=overlap)] * (overlap >= _NOTABLE_SHARE)

    def _chosen_step_at(self, time: Ints) -> Ints:
        step = self.found.steps.at(time)
        return np.where(take(self.chosen, step, False), step, -1)

    def summary(self, found: Attribution) -> Profile:
        self.found = found = found.within(self.chosen)
        self.module, self.backward = found.module, found.backward
        details, detail = detail_rows(self.work, found, self.duration, self.flaws)
        category_steps = self._category_steps(details, detail)
        del detail
        module_steps = self._module_steps(self.timeline)
        syncs = self._syncs()
        rows, collectives = self.collectives
        crossing = counted_notices(crossing_ranges=found.calls.nest.count_crossing())
        return Profile(
            found.tree,
            pd.DataFrame([self._facts()]),
            pd.DataFrame(module_steps, copy=False),
            category_steps,
            self._timeline(self.timeline, module_steps, syncs),
            details,
            pd.DataFrame({"rank": 0} | _outer_join([syncs], ["module", "name"], ["total_ns", "calls"])),
            gap_rows(self.idle, self.timeline, self.numbers),
            place_rows(self.idle, self.timeline, found, self.host, self.trace.frames),
            pd.DataFrame({"rank": 0, "module": self.module[rows], "backward": self.backward[rows]} | collectives),
            self.trace.notices + found.marks.notices + crossing + self._doubts(),
        )

    def _facts(self) -> dict[str, Any]:
        trace, found = self.trace, self.found
        in_steps = self.step >= 0
        total = int(self.duration.sum(where=in_steps)) or 1

        def share(mask: Mask) -> float:
            return round(int(self.duration.sum(where=mask & in_steps)) / total, 6)

        return {
            "rank": 0,
            "steps": int(self.has_work.sum()),
            "kernels": int((self.kind != Kind.COPY).sum()),
            **dict(zip(KIND_TIMES, sums(self.kind, self.duration, len(Kind)).tolist(), strict=True)),
            "outside_ns": int(self.duration.sum(where=~in_steps)),
            "early_ns": int(self.duration.sum(where=self.work.early)),
            "step_source": found.steps.source,
            "steps_used": self.numbers[self.chosen].tolist(),
            "steps_not_chosen": self.numbers[self.has_work & ~self.asked_for].tolist(),
            "steps_incomplete": self.numbers[self.asked_for & ~self.chosen].tolist(),
            "steps_empty": self.numbers[~self.has_work].tolist(),
            "structure": found.structure,
            "launch_share": share(program_sites(self.work)[0] >= 0),
            "op_share": share(found.ops.inner >= 0),
            "module_share": share(self.module >= FIRST_MODULE_ID),
            "graph_share": share(self.work.graph),
            "captured_share": share(self.work.capture_thread >= 0),
            "borrowed_share": share(found.borrowed),
            "markers": found.marks.markers(),
            "other_domains": found.marks.other_domains,
            "format": trace.format,
            "version": trace.version,
            "device": trace.device_name,
            "devices": sorted(pd.unique(self.work.device).tolist()),
            **dict(zip(("cube_cores", "cube_mhz"), trace.cube or (None, None), strict=True)),
            **dict(zip(("throttled_ns", "lowest_mhz"), throttled_ns(trace, self.duration, self.step), strict=True)),
            "waited_ns": int(self.work.waited.sum()),
            "blocked_share": share(self.work.issued >= self.work.end),
            "settings": list(trace.settings),
            "stage": trace.stage,
            "stage_sign": self.stage_sign,
            "process": trace.process,
            "simulated": trace.simulated,
            "world_size": trace.world_size or 0,
            "first_s": (int(self.work.start.min()) + trace.epoch_ns) / 1e9,
            "last_s": (int(self.work.end.max()) + trace.epoch_ns) / 1e9,
        }

    def _cells(self, step: Ints, module: Ints, backward: Mask, **figures: tuple[Any, Any]) -> Arrays:
        """Sums by step, module and phase. Each figure is given as its values and the rows that count, or None."""
        cell, first = group(step, module, backward)
        totals = {name: sums(cell, values, len(first), counted) for name, (values, counted) in figures.items()}
        keys = {"step": take(self.numbers, step[first], NO_STEP), "module": module[first], "backward": backward[first]}
        return keys | totals

    def _module_steps(self, timeline: Timeline) -> Arrays:
        times = {name: (self.duration, self.kind == kind) for kind, name in zip(Kind, KIND_TIMES, strict=True)}
        work = self._cells(self.step, self.module, self.backward, kernels=(self.kind != Kind.COPY, None), **times)

        # A gap is the host's doing if the work that ends it had not been issued when the device fell idle.
        after = timeline.gap_work
        issued, start = self.work.issued, self.work.start
        late = np.empty(len(after), np.bool_)
        for block in blocks(len(after)):
            late[block] = issued[after[block]] > start[after[block]] - timeline.gap_ns[block]
        host_bound = self.idle.without_held(timeline.gap_ns)
        module = self.module[after]
        module[module == OUTSIDE_ID] = NO_MODULE_ID
        idle = {"idle_ns": (timeline.gap_ns, None), "host_bound_ns": (host_bound, late)}
        gaps = self._cells(timeline.gap_step, module, self.backward[after], **idle)

        step = self.found.call_step
        calls = self._cells(step, self.found.called, np.zeros(len(step), np.bool_), calls=(step >= 0, None))
        calls = {name: column[calls["calls"] > 0] for name, column in calls.items()}

        cells = _outer_join([work, gaps, calls], ["module", "backward", "step"], MODULE_FIGURES)
        phase = PHASES[cells.pop("backward").astype(np.int8)]
        return cells | {"rank": np.zeros(len(phase), np.int64), "phase": phase}

    def _category_steps(self, details: pd.DataFrame, detail: Ints) -> pd.DataFrame:
        codes, categories = pd.factorize(details["category"].to_numpy(object))
        category = codes.astype(np.int8)[detail]
        cell, first = group(self.step, category)
        kept = self.step[first] >= 0
        columns = {
            "step": self.numbers[self.step[first[kept]]],
            "category": categories[category[first[kept]]],
            "total_ns": sums(cell, self.duration, len(first))[kept],
        }
        return pd.DataFrame({"rank": 0} | columns)

    def _syncs(self) -> Arrays:
        syncs = self.trace.syncs
        start, end, thread = syncs.start, syncs.end, syncs.thread
        # The profiler itself waits for the device once the last step is over.
        is_over = start >= max(self.found.steps.marked_end, self.work.launch.max())
        step = np.where(is_over, -1, self._chosen_step_at(start))
        columns = {
            "step": take(self.numbers, step),
            "module": self.found.module_at(thread, start),
            "name": syncs.name.values(""),
            "total_ns": end - start,
            "calls": np.ones(len(step), np.int64),
        }
        return {name: column[step >= 0] for name, column in columns.items()}

    def _timeline(self, timeline: Timeline, module_steps: Arrays, syncs: Arrays) -> pd.DataFrame:
        places, found = timeline.steps.place, self.found.completeness
        step = self.numbers[places]

        def by_step(rows: Arrays, column: str) -> Ints:
            return sums(find(step, rows["step"]), rows[column], len(step) + 1)[:-1]

        return pd.DataFrame(
            {"rank": 0, "step": step, "kind": self.found.kinds[timeline.steps.place]}
            | {
                name: getattr(timeline.steps, name)
                for name in ("wall_ns", "compute_ns", "exposed_comm_ns", "exposed_copy_ns", "idle_ns", "has_lead")
            }
            | {
                "host_bound_ns": by_step(module_steps, "host_bound_ns"),
                "host_wait_ns": by_step(syncs, "total_ns"),
                "comm_ns": by_step(module_steps, "comm_ns"),
                "peer_wait_ns": 0,
                "bubble_ns": self.exposed_messages,
                "stage_wait_ns": 0,
                # What the step before lost would pass for this one's idle time.
                "has_lead": timeline.steps.has_lead & ~take(found.is_incomplete, places - 1, False),
                "lost_ns": found.lost_ns[places],
                "overlap_ns": self.overlap_ns[places],
            }
        )

    @cached_property
    def exposed_messages(self) -> Ints:
        timeline = self.timeline
        step, exposed = self.step[self.kind == Kind.COMM], timeline.exposed_comm_ns
        by_step = sums(step, exposed, len(self.numbers) + 1, is_message(self.work, self.found))
        return np.minimum(by_step[timeline.steps.place], timeline.steps.exposed_comm_ns)

    @cached_property
    def collectives(self) -> tuple[Ints, Arrays]:
        """The rows of those that ranks can be compared by, in order of their starts, and what each is."""
        rows = rows_where(self.kind == Kind.COMM)
        stated = self.work.collective.renamed(lambda text: look_up(text).collective and text)
        called = stated[rows].filled(self.work.name[rows])
        name, communicator = called.codes, self.work.group.codes[rows]
        series, first = group(name, communicator)
        kernels, groups = called.texts, [*self.work.group.texts, ""]
        kinds = [(look_up(kernels[name[row]]).collective, groups[communicator[row]]) for row in first]
        # The key must mean the same in every worker. Sends and receives have no common instance to compare.
        keys = [-1 if kind[0] in P2P_OPS else zlib.crc32(repr(kind).encode(errors="replace")) for kind in kinds]
        calls: Arrays = {
            "series": np.array(keys, np.int64)[series],
            "step": take(self.numbers, self.step[rows]).astype(np.int32),
            "kernel": self.work.name[rows].values(),
            "duration_ns": self.duration[rows],
            "waited_ns": self.work.waited[rows],
            "exposed_ns": self.timeline.exposed_comm_ns,
        }
        order = np.argsort(self.work.start[rows], kind="stable")
        order = order[(calls["series"][order] >= 0) & (calls["step"][order] >= 0)]
        return rows[order], {name: column[order] for name, column in calls.items()}


def _outer_join(parts: list[Arrays], keys: list[str], figures: list[str]) -> Arrays:
    """Sorted by its keys, with zeros for what no part gives."""

    def stacked(name: str) -> Ints:
        return np.concatenate([part.get(name, np.zeros(len(part[keys[0]]), np.int64)) for part in parts])

    joined = aggregated({name: stacked(name) for name in (*keys, *figures)}, keys, dict.fromkeys(figures, "sum"))[0]
    order = np.lexsort([joined[key] for key in reversed(keys)])
    return {name: column[order] for name, column in joined.items()}
