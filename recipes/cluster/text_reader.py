"""One rank's summaries in text form. Calls stay as the JSON that they were, and only their totals are worked out."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Raw, Struct, field

from msprof_cli.errors import InputError
from msprof_cli.readers.files import COPY_AGAIN

from .groups import COLLECTIVE, P2P
from .links import RankLinks, ratio
from .metadata import decoded, read_json, read_metadata
from .rank_folders import CALL_FILE, LINK_FILE, STEP_FILE, RankFolder
from .selection import RankDigest, Wanted
from .step_file import read_step_file

EntryT = TypeVar("EntryT")
SIZE, TIME, BANDWIDTH = "Transit Size(MB)", "Transit Time(ms)", "Bandwidth(GB/s)"
_TIMES, _TRANSPORTS, _PACKETS = "Communication Time Info", "Communication Bandwidth Info", "Size Distribution"
_RATIOS = {"Wait Time Ratio": "Wait Time(ms)", "Synchronization Time Ratio": "Synchronization Time(ms)"}
_NOT_SUMMED = {"Start Timestamp(us)", *_RATIOS}
_LINK = re.compile(r"(\d{1,10})-(\d{1,10})")


class _TransportUse(Struct, gc=False):
    size: float = field(default=0, name=SIZE)
    time: float = field(default=0, name=TIME)
    packets: dict[str, tuple[int, float]] = field(default={}, name=_PACKETS)


class CallFigures(Struct, gc=False):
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
    steps = read_step_file(files[STEP_FILE]) if STEP_FILE in files else []
    calls = _read_calls(files[CALL_FILE], wanted) if wanted.calls and CALL_FILE in files else []
    links = _read_links(files[LINK_FILE], wanted) if wanted.links and LINK_FILE in files else []
    uses = [(bundle.kind, bundle.group) for bundle in calls] + [key[1:3] for key, _ in links]
    chosen = [row for row in steps if wanted.has_step(row.step)]
    return TextDigest(read_metadata(folder), chosen, list(dict.fromkeys(uses)), links, calls)


def total_of(calls: Sequence[CallFigures]) -> dict[str, Any]:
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
    return {_TIMES: times, _TRANSPORTS: {name: _transport_total(own) for name, own in uses.items()}}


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
        CallBundle(*place, texts, total_of(decoded(path, b"[%b]" % b",".join(texts.values()), list[CallFigures])))
        for place, texts in bundles.items()
    ]


def _read_links(path: Path, wanted: Wanted) -> RankLinks:
    links = []
    for place, name, text in _entries(read_json(path, dict[str, dict[str, dict[str, Raw]]]), wanted):
        statistic = name.rpartition("@")[0]
        for label, link in decoded(path, bytes(text), dict[str, _LinkFigures]).items():
            if not (ends := _LINK.fullmatch(label)):
                raise InputError(path, f"{label[:40]!r} is not a link between two ranks", COPY_AGAIN)
            traffic = link.transport, link.call, link.size, link.time
            links.append(((*place, statistic, int(ends[1]), int(ends[2])), traffic))
    return links
