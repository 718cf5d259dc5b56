"""One or two profiles on one timeline, as a Chrome trace."""

import gzip
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple, Unpack

import msgspec

from msprof_cli.atomic import replacing
from msprof_cli.compare.kinds import with_shared_names
from msprof_cli.errors import InputError, UsageError
from msprof_cli.notices import notice
from msprof_cli.profile.coverage import notices_about
from msprof_cli.profile.graphs import path_spans, replay_of
from msprof_cli.profile.load import Digests, load_profiles
from msprof_cli.profile.model import Profile
from msprof_cli.profile.request import AnyPath, ProfileOptions, baseline_selection, request_from
from msprof_cli.profile.spans import RankSpans, Spans, align, spans_of, typical_pairs
from msprof_cli.profile.stored import refuse_stored
from msprof_cli.report.blocks import Block, Table, Text, declared_columns
from msprof_cli.report.model import Report
from msprof_cli.report.output import check_not_input
from msprof_cli.schema import SIDE_NAMES, declared

from .events import Event, rank_events

# More ranks than this do not fit on a viewer's screen.
_MOST_RANKS = 8


class _TimelineSide(NamedTuple):
    name: str
    profile: Profile
    ranks: RankSpans

    @property
    def kinds(self) -> dict[int, str]:
        return dict(zip(self.profile.timeline["step"], self.profile.timeline["kind"], strict=True))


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
    selection, loading = request_from(options)
    output = Path(output)
    if not output.name.lower().endswith((".json", ".json.gz")):
        raise UsageError(f"A timeline is a .json or .json.gz file, not {output.name}.")
    of_baseline = baseline_selection(selection, ranks=baseline_ranks, steps=baseline_steps)
    wanted = [] if baseline is None else [(Path(baseline), of_baseline)]
    wanted.append((Path(profile), selection))
    for path, _ in wanted:
        refuse_stored(path)

    chose_steps = options.get("steps") is not None or baseline_steps is not None
    most_ranks = _MOST_RANKS if options.get("ranks") is None else None
    digests = Digests(steps="all" if chose_steps else "typical", first_ranks=most_ranks, replays="kept")
    profiles = load_profiles(wanted, loading, digests)
    for side in profiles:
        if side.is_summary:
            raise InputError(side.inputs[0], "it is a summary, with no single kernels", "Pass the capture itself.")
    inputs = [path for side in profiles for path in side.inputs]
    check_not_input(output, inputs)
    if len(profiles) > 1 and all(side.timeline["kind"].nunique() > 1 for side in profiles):
        profiles = with_shared_names(profiles)

    if chose_steps:
        pairs = list(zip_longest(*(sorted(set(side.timeline["step"])) for side in profiles)))
    else:
        pairs = typical_pairs(profiles)
    shown, notices = [], []
    for place, (side, (_, chosen)) in enumerate(zip(profiles, wanted, strict=True)):
        ranks = list(side.kept_steps)
        if most_ranks and chosen.ranks is None and len(side.ranks) > most_ranks:
            ranks = ranks[:most_ranks]
            notices.append(notice("first_ranks", shown=len(ranks), count=len(side.ranks)))
        spans = {rank: spans_of(side, rank, [pair[place] for pair in pairs]) for rank in ranks}
        shown.append(dict(_with_critical_paths(side, spans)))
        notices += notices_about(side, chosen.steps)
    shown, adrift = align(shown, pairs)
    if adrift:
        notices.append(notice("clocks_apart", ranks=sorted(adrift)))

    sides = list(map(_TimelineSide, SIDE_NAMES if baseline else ["profile"], profiles, shown))
    _write(output, _events(sides))
    rows = declared("timeline", "steps").frame(row for side in sides for row in _step_rows(side))
    summary = {"written": str(output), "structure": profiles[0].structure, "kernels": int(rows["kernels"].sum())}
    return Report("timeline", summary, {"steps": rows}, inputs=inputs, view=_view, notices=notices)


def _with_critical_paths(profile: Profile, ranks: RankSpans) -> Iterator[tuple[int, Spans]]:
    replayed = replay_of(profile)
    assert replayed
    for rank, spans in ranks.items():
        path = path_spans(replayed.critical_path(rank, spans.steps["step"].tolist()), profile.tree)
        steps, epoch_ns = spans.steps.set_index("step").loc[path["step"]], profile.graphs[rank].epoch_ns
        for edge in ("start", "end"):
            path[edge] = (path[edge] + epoch_ns).to_numpy().clip(steps["start"].to_numpy(), steps["end"].to_numpy())
        yield rank, replace(spans, path=path[path["end"] > path["start"]])


def _events(sides: Sequence[_TimelineSide]) -> Iterator[Event]:
    shown = [(side, rank) for side in sides for rank in side.ranks]
    for process, (side, rank) in enumerate(shown, 1):
        ranks = side.profile.ranks.set_index("rank")
        device = ranks["device"].fillna(ranks["format"].iloc[0])[rank]
        if side.profile.is_simulated:
            device += ", simulated"
        title = f"{side.name.title()} rank {rank} ({device})"
        yield from rank_events(process, rank, title, side.ranks[rank], side.kinds, side.profile.structure)


def _write(output: Path, events: Iterable[Event]) -> None:
    text = msgspec.json.encode({"displayTimeUnit": "ms", "traceEvents": list(events)})
    with replacing(output) as scratch:
        scratch.write_bytes(gzip.compress(text, 6, mtime=0) if output.suffix.lower() == ".gz" else text)


def _step_rows(side: _TimelineSide) -> Iterator[dict[str, object]]:
    kinds = side.kinds
    for rank, spans in side.ranks.items():
        for step, start, end in spans.steps[["step", "start", "end"]].to_numpy().tolist():
            kernels = spans.work[(spans.work["step"] == step) & (spans.work["kind"] != "copy")]
            row = {"side": side.name, "rank": rank, "step": step, "kind": kinds[step], "kernels": len(kernels)}
            kernel_ns = int((kernels["end"] - kernels["start"]).sum())
            yield row | {"start_ns": start, "wall_ns": end - start, "kernel_ns": kernel_ns}


def _view(report: Report) -> list[Block]:
    columns = declared_columns("timeline", "steps", "side", "rank", "step", "kind", "wall_ns", "kernels")
    is_packed = report.summary["written"].lower().endswith(".gz")
    viewers = "Perfetto. MindStudio Insight opens only a plain .json" if is_packed else "Perfetto or MindStudio Insight"
    written = f"Wrote {report.summary['written']}. Open it in {viewers}."
    return [Table("Steps in the timeline", report.tables["steps"], columns), Text(written)]
