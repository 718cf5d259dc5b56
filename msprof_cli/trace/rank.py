"""One rank: its trace, and what the passes make of it. Each is worked out when it is first asked for."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from msprof_cli.arrays import Ints, Mask, Texts, counts, factorize, sums, take
from msprof_cli.errors import InputError
from msprof_cli.trace.attribution import (
    Attribution,
    attribute,
    inferred_modules,
    marked_modules,
    model_collectives,
    with_opaque_modules_opened,
)
from msprof_cli.trace.host import Cause, HostRecord
from msprof_cli.trace.idle import Idle, held_at_start_ns, idle_causes
from msprof_cli.trace.marks import MarkOptions
from msprof_cli.trace.model import NO_TIME, Intervals, Ranges, Trace
from msprof_cli.trace.modules import MARKS, Modules, Structure
from msprof_cli.trace.serving import Batches
from msprof_cli.trace.step_kinds import step_kinds
from msprof_cli.trace.steps import Completeness, Steps, check_steps, steps_from_calls
from msprof_cli.trace.timeline import Timeline, split_steps, work_extents
from msprof_cli.trace.tree import NO_MODULE_ID, OUTSIDE_ID
from msprof_cli.trace.warm_up import find_steady, find_warm_up, with_tuning_steps_alike
from msprof_cli.words import spans


@dataclass(frozen=True)
class RankOptions:
    marks: MarkOptions = field(default_factory=MarkOptions)
    instances: bool = False
    steps: frozenset[int] | None = None
    """The capture's own numbers of the steps to count."""
    kind: str | None = None
    opens_modules: bool = False
    """Whether a marked module that hides whole layers gets the inferred ones under it."""

    @property
    def chooses_steps(self) -> bool:
        return self.steps is not None or self.kind is not None


class Rank:
    """A step is known by its place in `steps`, and -1 stands for none. A mask of steps has an item for each place."""

    def __init__(self, trace: Trace, options: RankOptions | None = None) -> None:
        self.trace, self.work = trace, trace.work
        self.options = options or RankOptions()

    @cached_property
    def attribution(self) -> Attribution:
        return attribute(self.trace, self.options.marks)

    @cached_property
    def host(self) -> HostRecord:
        return HostRecord(self.trace, self.attribution.marks)

    def release_ranges(self) -> None:
        """Keep what is needed of the host's ranges, and free the rest. They are the largest table of a trace."""
        _ = self.host
        self.trace = replace(self.trace, ranges=Ranges())

    @property
    def steps(self) -> Steps:
        return self.attribution.steps

    @cached_property
    def launch_step(self) -> Ints:
        """For each piece of work, the step that launched it, whether or not that step counts."""
        return self.steps.of_work(self.work)

    @cached_property
    def has_work(self) -> Mask:
        return counts(self.launch_step, len(self.steps)) > 0

    @cached_property
    def completeness(self) -> Completeness:
        labelled, _ = factorize(self.attribution.labelled_kinds)
        return check_steps(self.trace, self.steps, self.launch_step, labelled)

    @cached_property
    def kinds(self) -> Texts:
        return step_kinds(self.work, self.launch_step, self.attribution.labelled_kinds, self.completeness)

    @cached_property
    def is_chosen(self) -> Mask:
        """The steps that have work and that the options ask for. There must be one."""
        path, numbers, wanted = self.trace.path, self.steps.numbers, self.options
        if not self.has_work.any():
            remedy = "Capture again with the model running inside the steps, or name other markers with --step-pattern."
            raise InputError(path, "none of its device work was launched within a step", remedy)
        is_chosen = self.has_work
        if wanted.steps is not None:
            is_chosen = is_chosen & np.isin(numbers, list(wanted.steps))
            if not is_chosen.any():
                cause = f"it has no step {spans(wanted.steps)} with device work"
                raise InputError(path, cause, f"Choose among its steps: {spans(numbers[self.has_work])}.")
        if wanted.kind:
            if wanted.kind not in self.kinds[is_chosen]:
                raise no_such_kind(path, wanted.kind, self.kinds[is_chosen])
            is_chosen = is_chosen & (self.kinds == wanted.kind)
        return is_chosen

    @cached_property
    def is_counted(self) -> Mask:
        """The chosen steps, without the incomplete ones where whole ones of their kind can stand for them."""
        is_whole = self.is_chosen & ~self.completeness.is_incomplete
        has_whole_like = np.isin(self.kinds, list(set(self.kinds[is_whole])))
        return is_whole | (self.is_chosen & ~has_whole_like)

    def if_counted(self, step: Ints) -> Ints:
        """These steps, with -1 for each that does not count."""
        if self.is_counted.all():
            return step
        return np.where(take(self.is_counted, step, False), step, -1)

    @cached_property
    def step(self) -> Ints:
        """For each piece of work, its step if that counts. The rest is outside steps."""
        return self.if_counted(self.launch_step)

    @property
    def shown_step_numbers(self) -> Ints:
        """A capture that is not divided into steps has no step number to show."""
        return self.steps.numbers[:0] if self.steps.source == "capture" else self.steps.numbers

    def all_modules(self, structure: Structure, *, instances: bool) -> Modules:
        """Those of all the work, in steps or not."""
        inference, step = self.attribution.inference, self.launch_step
        if structure != MARKS and not self.trace.is_summary:
            return inferred_modules(self.attribution, step, instances=instances)
        marked = marked_modules(self.trace, self.attribution, step, instances=instances)
        if self.trace.is_summary:
            return replace(marked, structure=structure)
        if not self.options.opens_modules:
            return marked
        return with_opaque_modules_opened(marked, inference, step, instances=instances)

    def modules(self, structure: Structure, *, instances: bool) -> Modules:
        """With the work outside steps under the path that is reserved for it."""
        modules = self.all_modules(structure, instances=instances)
        modules = replace(modules, call_step=self.if_counted(modules.call_step))
        in_steps = self.step >= 0
        if in_steps.all():
            return modules
        module = np.where(in_steps, modules.module, OUTSIDE_ID)
        return replace(
            modules, module=module, backward=modules.backward & in_steps, recomputed=modules.recomputed & in_steps
        )

    @cached_property
    def is_model_collective(self) -> Mask:
        return model_collectives(self.trace, self.attribution, self.launch_step)

    def module_at(self, modules: Modules, thread: Ints, time: Ints, *, ahead: bool = False) -> Ints:
        """Where the host was. An inferred module is that of the work that it launched last, or with `ahead`, next."""
        if not len(time):
            return np.zeros(0, np.int32)
        if modules.calls:
            return modules.calls.owners(thread, time).module
        launch = self.work.launch
        order = np.argsort(launch, kind="stable")
        place = np.searchsorted(launch[order], time, side="right") - (0 if ahead else 1)
        nearest = take(order, place.clip(max=len(order) - 1))
        nearest[take(launch, nearest, NO_TIME) == NO_TIME] = -1
        module = take(modules.module, nearest, NO_MODULE_ID)
        return np.where(module == OUTSIDE_ID, NO_MODULE_ID, module)

    @cached_property
    def step_marks(self) -> Intervals | None:
        return self.steps.marks

    @cached_property
    def timeline(self) -> Timeline:
        return split_steps(self.work, self.step, len(self.steps), self.step_marks)

    @cached_property
    def idle(self) -> Idle:
        return idle_causes(self.trace, self.timeline, self.host.stalls)

    @cached_property
    def follows_incomplete(self) -> Mask:
        """What the step before lost would pass for this one's idle time, if that step is left out."""
        is_left_out = self.completeness.is_incomplete & ~self.is_counted
        return np.append(False, is_left_out[:-1])

    @cached_property
    def is_warm_up(self) -> Mask:
        """Steps that are asked for by number are never that."""
        is_warm_up = np.zeros(len(self.steps), np.bool_)
        steps, count = self.timeline.steps, len(self.steps)
        if self.options.steps is not None or len(steps) < 2:
            return is_warm_up
        compile_ns = np.zeros(count, np.int64)
        for piece in self.idle.pieces:
            if piece.cause == Cause.COMPILATION:
                compile_ns += sums(self.timeline.gap_step[piece.gap], piece.ns, count)
        like = with_tuning_steps_alike(self.work, self.step, self.kinds, steps.place)
        busy_ns = steps.wall_ns - steps.idle_ns
        is_warm_up[steps.place] = find_warm_up(steps.wall_ns, busy_ns, like, compile_ns[steps.place])
        return is_warm_up

    @cached_property
    def held_at_start_ns(self) -> int:
        return held_at_start_ns(self.work, self.timeline)

    @cached_property
    def is_steady(self) -> Mask:
        """The steps that make the means."""
        steps, is_steady = self.timeline.steps, np.zeros(len(self.steps), np.bool_)
        has_start = (steps.has_lead | (self.step_marks is not None)) & ~self.follows_incomplete[steps.place]
        has_start[:1] &= not self.held_at_start_ns
        is_steady[steps.place] = find_steady(self.kinds[steps.place], self.is_warm_up[steps.place], has_start)
        return is_steady

    def retimed(self, trace: Trace) -> "Rank":
        """For a trace of the same work at other times. The steps, ops and modules stay those of this rank."""
        other = Rank(trace, self.options)
        other.attribution = self.attribution
        other.launch_step, other.completeness, other.kinds = self.launch_step, self.completeness, self.kinds
        other.is_warm_up = self.is_warm_up
        if marks := self.step_marks:
            # Each mark keeps its distance from its step's work.
            old, new = (work_extents(rank.work, self.launch_step, len(marks)) for rank in (self, other))
            start = np.where(self.has_work, marks.start + (new.start - old.start), NO_TIME)
            outlasts_work = self.has_work & (marks.end > old.end)
            end = np.where(outlasts_work, marks.end + (new.end - old.end), NO_TIME)
            other.step_marks = Intervals(start=start, end=end)
        return other

    def undivided(self) -> "Rank":
        """The whole capture as one step."""
        other = Rank(self.trace, replace(self.options, steps=None, kind=None))
        whole = steps_from_calls(np.zeros(0, np.int64))
        other.attribution = replace(self.attribution, steps=whole, labelled_kinds=np.array([""], object))
        other.attribution = replace(other.attribution, batches=Batches(requests=np.zeros(1, np.int64)))
        other.host = self.host
        return other


def no_such_kind(path: Path, kind: str, kinds: Iterable[str]) -> InputError:
    remedy = f"Choose among its kinds: {', '.join(sorted(set(kinds)))}. `--table timeline` lists each step's."
    return InputError(path, f"it has no step of the kind {kind!r}", remedy)
