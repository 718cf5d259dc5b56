"""One or two profiles on one timeline, as a Chrome trace."""

import gzip
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

import msgspec

from msprof_cli.arguments import ALL, checked
from msprof_cli.atomic import replacing
from msprof_cli.compare.kinds import with_shared_names
from msprof_cli.errors import InputError, UsageError
from msprof_cli.notices import Notice, notice
from msprof_cli.profile.coverage import notices_about
from msprof_cli.profile.load import load_profiles
from msprof_cli.profile.model import Profile
from msprof_cli.profile.request import AnyPath, ProfileOptions, request_from
from msprof_cli.profile.stored import is_stored
from msprof_cli.profile.typical import RankSpans, aligned, paired_steps, read_spans
from msprof_cli.report.blocks import Block, Table, Text, declared_columns
from msprof_cli.report.model import Report
from msprof_cli.report.output import check_not_input
from msprof_cli.schema import SIDE_NAMES, declared

from .events import Event, rank_events

_MOST_RANKS = 8


def timeline(
    profile: AnyPath,
    output: AnyPath,
    *,
    baseline: AnyPath | None = None,
    baseline_ranks: Iterable[int] | str | None = None,
    baseline_steps: Iterable[int] | str | None = None,
    **options: Unpack[ProfileOptions],
) -> Report:
    """Write one typical step of each kind, or the chosen steps, to `output`. The report lists what it holds."""
    wanted, loading = request_from(options)
    output = Path(output)
    if not output.name.lower().endswith((".json", ".json.gz")):
        raise UsageError(f"A timeline is a .json or .json.gz file, not {output.name}.")
    own = {"ranks": checked("baseline_ranks", baseline_ranks), "steps": checked("baseline_steps", baseline_steps)}
    of_baseline = replace(wanted, **{name: None if value == ALL else value for name, value in own.items() if value})  # type: ignore[arg-type]
    sides = [] if baseline is None else [(Path(baseline), of_baseline)]
    sides.append((Path(profile), wanted))
    for path, _ in sides:
        if is_stored(path):
            raise InputError(path, "it is a stored report, which keeps no single kernels", "Pass the capture itself.")
    summaries = load_profiles(sides, loading)
    inputs = [path for summary in summaries for path in summary.inputs]
    check_not_input(output, inputs)
    if len(summaries) > 1 and all(summary.timeline["kind"].nunique() > 1 for summary in summaries):
        summaries = list(with_shared_names(summaries))

    were_chosen = options.get("steps") is not None or baseline_steps is not None
    pairs = paired_steps(summaries, were_chosen=were_chosen)
    read, notices = [], list[Notice]()
    for side, ((path, own_options), summary) in enumerate(zip(sides, summaries, strict=True)):
        ranks = summary.ranks["rank"].tolist()
        if options.get("ranks") is None and own_options.ranks is None and len(ranks) > _MOST_RANKS:
            notices.append(notice("first_ranks", shown=_MOST_RANKS, count=len(ranks)))
            ranks = ranks[:_MOST_RANKS]
        steps = frozenset(step for pair in pairs if (step := pair[side]) is not None)
        read.append(read_spans(path, summary, replace(own_options, ranks=frozenset(ranks), steps=steps), loading))
        notices += notices_about(summary, own_options.steps)
    spans, adrift = aligned(read, pairs)
    notices += [notice("clocks_apart", ranks=sorted(adrift))] * bool(adrift)

    names = SIDE_NAMES[-len(sides) :] if baseline else ("profile",)
    _write(output, _events(names, summaries, spans))
    rows = declared("timeline", "steps").frame(_step_rows(names, summaries, spans))
    facts = {"written": str(output), "structure": summaries[0].structure, "kernels": int(rows["kernels"].sum())}
    return Report("timeline", facts, {"steps": rows}, inputs=inputs, view=_view, notices=notices)


def _kinds(summary: Profile) -> dict[int, str]:
    return dict(zip(summary.timeline["step"], summary.timeline["kind"], strict=True))


def _events(names: Sequence[str], summaries: Sequence[Profile], sides: Sequence[RankSpans]) -> Iterator[Event]:
    process = 0
    for name, summary, side in zip(names, summaries, sides, strict=True):
        devices = summary.ranks.set_index("rank")["device"].fillna(summary.ranks["format"].iloc[0])
        simulated = ", simulated" * bool(summary.ranks["simulated"].any())
        for rank, spans in side.items():
            title = f"{name.title()} rank {rank} ({devices[rank]}{simulated})"
            yield from rank_events(process := process + 1, title, spans, _kinds(summary), summary.structure)


def _write(output: Path, events: Iterable[Event]) -> None:
    text = msgspec.json.encode({"displayTimeUnit": "ms", "traceEvents": list(events)})
    with replacing(output) as scratch:
        scratch.write_bytes(gzip.compress(text, 6, mtime=0) if output.suffix.lower() == ".gz" else text)


def _step_rows(
    names: Sequence[str], summaries: Sequence[Profile], sides: Sequence[RankSpans]
) -> Iterator[dict[str, object]]:
    for name, summary, side in zip(names, summaries, sides, strict=True):
        for rank, spans in side.items():
            for step, start, end in spans.steps[["step", "start", "end"]].to_numpy().tolist():
                kernels = spans.work[(spans.work["step"] == step) & (spans.work["kind"] != "copy")]
                times = {
                    "start_ns": start,
                    "wall_ns": end - start,
                    "kernel_ns": int((kernels["end"] - kernels["start"]).sum()),
                }
                yield {
                    "side": name,
                    "rank": rank,
                    "step": step,
                    "kind": _kinds(summary)[step],
                    "kernels": len(kernels),
                } | times


def _view(report: Report) -> list[Block]:
    columns = declared_columns("timeline", "steps", "side", "rank", "step", "kind", "wall_ns", "kernels")
    written = f"Wrote {report.summary['written']}. Open it in Perfetto or MindStudio Insight."
    return [Table("Steps in the timeline", report.tables["steps"], columns), Text(written)]
