"""A few steps of one rank as spans on the device's clock: its work, the modules over that, and the gaps."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from msprof_cli.arrays import Ints, rows_where, take
from msprof_cli.profile.details import detail_rows
from msprof_cli.profile.model import PHASES, Selection
from msprof_cli.profile.tables import paths_of
from msprof_cli.trace.attribution import INFERRED, Attribution, attribute
from msprof_cli.trace.host import CAUSES, HostRecord
from msprof_cli.trace.idle import idle_causes
from msprof_cli.trace.kernels.flaws import Flaws
from msprof_cli.trace.model import Trace
from msprof_cli.trace.timeline import Timeline, split_steps
from msprof_cli.trace.tree import FIRST_MODULE_ID, ROOT


@dataclass(frozen=True)
class Spans:
    """Every table has step, start and end, in nanoseconds on a clock that all ranks share."""

    steps: pd.DataFrame
    work: pd.DataFrame
    """Also name, kind, category, op, shape, path, phase, device and stream."""
    modules: pd.DataFrame
    """Also name, path, phase and depth. Those of one depth do not overlap, and lie inside their parents."""
    gaps: pd.DataFrame
    """Also cause. A gap with several causes is cut into a span for each, in no particular order."""


def spans_of(trace: Trace, options: Selection) -> Spans:
    """For `options.steps`, by `options.structure`. Siblings are always kept apart, or layers would run together."""
    found = attribute(trace, options.marks, instances=True)
    host = HostRecord(trace, found.marks)
    found = found.inferred(instances=True) if options.structure == INFERRED else found
    found = found.within(np.isin(found.steps.numbers, list(options.steps or ())))
    timeline = split_steps(trace.work, found.step, len(found.steps))

    start, end = trace.work.start, trace.work.end
    rows = rows_where(found.step >= 0)
    rows = rows[np.argsort(start[rows], kind="stable")]
    details, detail = detail_rows(trace.work, found, end - start, Flaws.none(len(start)))
    described = details.iloc[detail[rows]].reset_index(drop=True)
    work = described[["kind", "category", "op", "shape", "phase"]].assign(
        name=described["kernel"],
        path=paths_of(found.tree, found.module[rows]),
        step=found.steps.numbers[found.step[rows]],
        **{name: getattr(trace.work, name)[rows] for name in ("start", "end", "device", "stream")},
    )
    closing = work.groupby("step")["end"].max().cummax()
    wall = pd.Series(timeline.steps.wall_ns, found.steps.numbers[timeline.steps.place])
    steps = pd.DataFrame({"start": closing - wall, "end": closing}).rename_axis("step").reset_index()
    tables = (
        steps,
        work,
        _module_spans(found, rows, start[rows], end[rows], options.depth),
        _gaps(trace, found, timeline, host),
    )
    return Spans(*(own.assign(start=own["start"] + trace.epoch_ns, end=own["end"] + trace.epoch_ns) for own in tables))


def _module_spans(found: Attribution, rows: Ints, start: Ints, end: Ints, levels: int | None) -> pd.DataFrame:
    """A span is a run of work in one module. Work on another stream ends the run that it overlaps."""
    tree, module, step, backward = found.tree, found.module[rows], found.step[rows], found.backward[rows]
    end = np.minimum(end, np.append(start[1:], end[-1:]))
    depths, parents = np.array(tree.depths), np.array(tree.parents)
    module = np.where(module >= FIRST_MODULE_ID, module, ROOT)
    parts = []
    for depth in range(int(depths.max()), -1, -1):
        is_here = take(depths, module) == depth
        keys = np.stack([np.where(is_here, module, ROOT), step, backward])
        first = np.flatnonzero(np.diff(keys, prepend=-2).any(axis=0))
        last = np.append(first[1:], len(rows))[: len(first)] - 1
        first, last = first[is_here[first]], last[is_here[first]]
        columns = {
            "module": module[first],
            "step": found.steps.numbers[step[first]],
            "start": start[first],
            "end": end[last],
        }
        parts.append(pd.DataFrame(columns | {"depth": depth, "phase": PHASES[backward[first].astype(np.int8)]}))
        module = np.where(is_here, take(parents, module), module)
    spans = pd.concat(parts[::-1][:levels], ignore_index=True)
    return spans.assign(name=np.array(tree.names, object)[spans["module"]], path=paths_of(tree, spans.pop("module")))


def _gaps(trace: Trace, found: Attribution, timeline: Timeline, host: HostRecord) -> pd.DataFrame:
    idle, count = idle_causes(trace, timeline, host.stalls), len(timeline.gap_ns)
    pieces = [pd.DataFrame({"gap": one.gap, "cause": int(one.cause), "ns": one.ns}) for one in idle.pieces]
    rows = pd.concat([*pieces, pd.DataFrame({"gap": np.arange(count), "cause": idle.cause, "ns": idle.ns})])
    rows = rows[rows["ns"] > 0].groupby(["gap", "cause"], as_index=False).sum()
    gap = rows["gap"].to_numpy(np.int64)
    opened = trace.work.start[timeline.gap_work[gap]] - timeline.gap_ns[gap]
    end = opened + rows.groupby("gap")["ns"].cumsum().to_numpy(np.int64)
    causes = np.array(CAUSES, object)[rows["cause"].to_numpy(np.int64)]
    step = found.steps.numbers[timeline.gap_step[gap]]
    return pd.DataFrame({"step": step, "start": end - rows["ns"].to_numpy(np.int64), "end": end, "cause": causes})


def shifted(spans: Spans, by_step: "pd.Series[int]") -> Spans:
    """With each step's spans moved by its own amount."""

    def moved(rows: pd.DataFrame) -> pd.DataFrame:
        shift = by_step.loc[rows["step"]].to_numpy(np.int64)
        return rows.assign(start=rows["start"] + shift, end=rows["end"] + shift)

    return replace(spans, **{name: moved(rows) for name, rows in vars(spans).items()})
