"""Ranks' summaries in text form: reading each, and writing the job's files.

A call stays as the JSON that it was, and only the totals are worked out.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct, field

from msprof_cli.errors import InputError
from msprof_cli.readers.files import COPY_AGAIN
from msprof_cli.readers.tables import QUOTED_LETTERS, USE_ORIGINAL, Cells, TableLayout

from . import export
from .job import (
    CALL_FILE,
    COLLECTIVE,
    FIGURES,
    LINK_FILE,
    P2P,
    STEP_FILE,
    TOTAL,
    ClusterJob,
    GroupUse,
    LinkKey,
    RankDigest,
    RankFolder,
    RankLinks,
    StepTime,
    Traffic,
    Wanted,
    add_traffic,
    decode_json,
    is_sample,
    ratio,
    read_json,
    read_metadata,
)

EntryT = TypeVar("EntryT")
SIZE, TIME, BANDWIDTH = "Transit Size(MB)", "Transit Time(ms)", "Bandwidth(GB/s)"
_TIMES, _TRANSPORTS, _PACKETS = "Communication Time Info", "Communication Bandwidth Info", "Size Distribution"
_RATIOS = {"Wait Time Ratio": "Wait Time(ms)", "Synchronization Time Ratio": "Synchronization Time(ms)"}
_NOT_SUMMED = {"Start Timestamp(us)", *_RATIOS}
_LINK = re.compile(r"(\d{1,10})-(\d{1,10})")
_HEADINGS = {"step": "Step", **FIGURES}
_LAYOUT = TableLayout(
    {name: (re.sub(r"[^a-z]", "", heading.lower()),) for name, heading in _HEADINGS.items()},
    {name: _HEADINGS[name] for name in ("step", "computing", "communication", "free")},
    STEP_FILE,
)
_Nested = dict[str, dict[str, dict[str, dict[Any, Any]]]]
"""By a group's captured ranks, step, name, and then rank or link."""


class _TransportUse(Struct, gc=False):
    size: float = field(default=0, name=SIZE)
    time: float = field(default=0, name=TIME)
    packets: dict[str, tuple[int, float]] = field(default={}, name=_PACKETS)


class _CallFigures(Struct, gc=False):
    times: dict[str, float] = field(default={}, name=_TIMES)
    transports: dict[str, _TransportUse] = field(default={}, name=_TRANSPORTS)


class _LinkFigures(Struct, gc=False):
    transport: str | None = field(default=None, name="Transport Type")
    call: str | None = field(default="", name="Op Name")
    size: float = field(default=0, name=SIZE)
    time: float = field(default=0, name=TIME)


@dataclass
class CallBundle:
    """A rank's calls of one kind, in one step and group."""

    step: str
    kind: str
    group: str
    texts: dict[str, bytes]
    total: dict[str, Any]


@dataclass
class TextDigest(RankDigest):
    calls: list[CallBundle]


def read_text_form(folder: RankFolder, wanted: Wanted) -> TextDigest:
    files = folder.files
    steps = _read_steps(files[STEP_FILE]) if STEP_FILE in files else []
    calls = _read_calls(files[CALL_FILE], wanted) if wanted.calls and CALL_FILE in files else []
    links = _read_links(files[LINK_FILE], wanted) if wanted.links and LINK_FILE in files else []
    uses = [(bundle.kind, bundle.group) for bundle in calls] + [key[1:3] for key, _ in links]
    chosen = [(step, times) for step, times in steps if wanted.has_step(step)]
    return TextDigest(read_metadata(folder), chosen, list(dict.fromkeys(uses)), links, calls)


def _total(calls: Sequence[_CallFigures]) -> dict[str, Any]:
    """It has the shape of one call, so totals can be added up in turn."""
    sums: dict[str, float] = defaultdict(float)
    uses = defaultdict(list)
    for call in calls:
        for name, time in call.times.items():
            sums[name] += time
        for name, use in call.transports.items():
            uses[name].append(use)
    times = {name: time for name, time in sums.items() if name not in _NOT_SUMMED}
    times |= {name: ratio(sums[part], sums[part] + sums[TIME]) for name, part in _RATIOS.items()}
    return {_TIMES: times, _TRANSPORTS: {name: _transport_total(alike) for name, alike in uses.items()}}


def _transport_total(uses: Sequence[_TransportUse]) -> dict[str, Any]:
    size = time = 0.0
    packets: dict[str, tuple[int, float]] = {}
    for use in uses:
        size, time = size + use.size, time + use.time
        for packet, (count, duration) in use.packets.items():
            earlier = packets.get(packet, (0, 0))
            packets[packet] = earlier[0] + count, earlier[1] + duration
    return {TIME: time, SIZE: size, _PACKETS: packets, BANDWIDTH: ratio(size, time)}


def _entries(
    steps: dict[str, dict[str, dict[str, EntryT]]], wanted: Wanted
) -> Iterator[tuple[tuple[str, str, str], str, EntryT]]:
    """Each with its step, kind and group, and its name. The rank's own totals mix groups, and are left out."""
    for step in filter(wanted.has_step, steps):
        for kind in (P2P, COLLECTIVE):
            for name, entry in steps[step].get(kind, {}).items():
                if not name.startswith("Total"):
                    yield (step, kind, name.rpartition("@")[2]), name, entry


def _read_calls(path: Path, wanted: Wanted) -> list[CallBundle]:
    bundles: dict[tuple[str, str, str], dict[str, bytes]] = defaultdict(dict)
    for place, name, text in _entries(read_json(path, dict[str, dict[str, dict[str, Raw]]]), wanted):
        bundles[place][name] = bytes(text)
    return [
        CallBundle(*place, texts, _total(decode_json(path, b"[%b]" % b",".join(texts.values()), list[_CallFigures])))
        for place, texts in bundles.items()
    ]


def _read_links(path: Path, wanted: Wanted) -> RankLinks:
    links = []
    for place, name, text in _entries(read_json(path, dict[str, dict[str, dict[str, Raw]]]), wanted):
        statistic = name.rpartition("@")[0]
        for label, link in decode_json(path, bytes(text), dict[str, _LinkFigures]).items():
            ends = _LINK.fullmatch(label)
            if not ends:
                raise InputError(path, f"{label[:QUOTED_LETTERS]!r} is not a link between two ranks", COPY_AGAIN)
            traffic = link.transport, link.call, link.size, link.time
            links.append(((*place, statistic, int(ends[1]), int(ends[2])), traffic))
    return links


def _read_steps(path: Path) -> list[StepTime]:
    cells = _LAYOUT.read(path)
    steps = [re.sub(r"[.,]0*$", "", step) for step in cells.texts("step")]
    figures = zip(*(_figures(cells, name) for name in FIGURES), strict=True)
    rows = zip(steps, figures, strict=True)
    # A line with no figure, such as a note under the table, is no step.
    return [(step, times) for step, times in rows if any(time is not None for time in times)]


def _figures(cells: Cells, column: str) -> list[float | None]:
    texts, values = cells.texts(column), cells.numbers(column).tolist()
    for text, value in zip(texts, values, strict=True):
        if not math.isfinite(value) and text.upper() not in ("", "N/A"):
            raise InputError(
                cells.path, f"{FIGURES[column]} holds {text[:QUOTED_LETTERS]!r}, which is no time", USE_ORIGINAL
            )
    return [value if math.isfinite(value) else None for value in values]


def write_text_form(folder: Path, ranks: Mapping[int, TextDigest], job: ClusterJob, wanted: Wanted) -> list[Path]:
    headings = ["Step", "Type", "Index", *FIGURES.values()]
    if job.indexes:
        headings += ["DP Index", "PP Index", "TP Index"]
    groups = {kind: [callers for use, callers in job.callers.items() if use[0] == kind] for kind in (COLLECTIVE, P2P)}
    described = [row._asdict() for row in job.groups()]
    contents = {
        "cluster_step_trace_time.csv": export.csv_bytes(headings, job.step_rows()),
        "communication_group.json": _json({**groups, "comm_group_parallel_info": described}),
    }
    labels = {use: str(tuple(callers)) for use, callers in job.callers.items()}
    if wanted.calls:
        contents["cluster_communication.json"] = _json(_calls(ranks, labels))
    if wanted.links:
        contents["cluster_communication_matrix.json"] = _json(_matrix(ranks, job.links(), labels))
    return export.write_files(folder, contents)


def _json(content: Mapping[str, Any]) -> bytes | None:
    return msgspec.json.encode(content) if content else None


def _nested() -> _Nested:
    return defaultdict(lambda: defaultdict(lambda: defaultdict(dict)))


def _calls(ranks: Mapping[int, TextDigest], labels: dict[GroupUse, str]) -> _Nested:
    result = _nested()
    totals = defaultdict(list)
    for rank, digest in ranks.items():
        for bundle in digest.calls:
            label = labels[bundle.kind, bundle.group]
            calls = result[label][bundle.step]
            for name, text in bundle.texts.items():
                calls[name][rank] = msgspec.Raw(text)
            totals[label, bundle.step, bundle.group, rank].append(bundle.total)
    for (label, step, group, rank), of_kinds in totals.items():
        total = of_kinds[0] if len(of_kinds) == 1 else _total(msgspec.convert(of_kinds, list[_CallFigures]))
        result[label][step][f"{TOTAL}@{group}"][rank] = total
    return result


def _matrix(ranks: Mapping[int, TextDigest], links: dict[LinkKey, Traffic], labels: dict[GroupUse, str]) -> _Nested:
    result = _nested()
    # A statistic is listed even if none of its links can be placed.
    for step, kind, group, statistic in dict.fromkeys(key[:4] for rank in ranks.values() for key, _ in rank.links):
        result[labels[kind, group]][step][f"{statistic}@{group}"] = {}
    totals: dict[LinkKey, Traffic] = {}
    for (step, kind, group, statistic, source, target), traffic in links.items():
        label = labels[kind, group]
        result[label][step][f"{statistic}@{group}"][f"{source}-{target}"] = _link(*traffic)
        if not is_sample(statistic):
            add_traffic(totals, (step, label, group, TOTAL, source, target), traffic)
    for (step, label, group, _, source, target), traffic in totals.items():
        result[label][step][f"{TOTAL}@{group}"][f"{source}-{target}"] = _link(*traffic)
    return result


def _link(transport: str | None, call: str | None, size: float, time: float) -> dict[str, Any]:
    return {"Transport Type": transport, TIME: time, SIZE: size, "Op Name": call, BANDWIDTH: ratio(size, time)}
