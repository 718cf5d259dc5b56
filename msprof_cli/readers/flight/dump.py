"""PyTorch Flight Recorder dumps, as a pickle or as JSON. Peers are given as indexes into the group."""

import pickle
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from msprof_cli.errors import InputError
from msprof_cli.notices import notice
from msprof_cli.readers.files import decode, read_head
from msprof_cli.readers.flight.entries import HCCL_GROUP_PREFIX, Entry, calls_of, read_entries
from msprof_cli.readers.flight.plain_pickle import load_plain
from msprof_cli.readers.formats import Family, Format, Listing, Probe, ReadOptions, Run, Source, two_captures
from msprof_cli.readers.values import as_count, as_dict, as_rank, as_ranks, read_json
from msprof_cli.trace.calls import NONE, Call, Dump, call_table
from msprof_cli.trace.model import Trace

WORLDS = ("0", f"{HCCL_GROUP_PREFIX}0")
# A log may quote a dump, so only files with names like these are looked into.
_LIKELY_NAME = re.compile(r"(\d\)?|\.(json|pkl|pickle|bin|dump|trace))(\.gz)?$", re.IGNORECASE)
_LABELLED_NUMBER = re.compile(r"rank[ _-]?(\d+)", re.IGNORECASE)
_NUMBER = re.compile(r"\d+")


def _read(source: Source, _options: ReadOptions) -> list[Trace]:
    path = source.path
    head = read_head(path)
    if not head:
        raise InputError(path, "it is empty", "The rank may have been killed before it could write its dump.")
    is_json = decode(head).lstrip().startswith(("{", "[")) or (".json" in path.suffixes and head[:1] != pickle.PROTO)
    content = as_dict(read_json(path) if is_json else load_plain(path))
    listed = content.get("entries", [] if "pg_config" in content else None)
    if type(listed) is not list:
        raise InputError(path, "it has no list of Flight Recorder entries", "Pass the files that PyTorch dumped.")
    entries = read_entries(listed)
    calls, backends = calls_of(entries), {entry.backend for entry in entries}
    members = {name: as_ranks(as_dict(group).get("ranks")) for name, group in as_dict(content.get("pg_config")).items()}
    # gloo writes one group in `pg_config`, with no name. It lists all ranks only while no other group exists.
    nameless = members.pop("", None)
    dump = Dump(
        call_table(calls),
        members={name: ranks for name, ranks in members.items() if ranks and type(name) is str},
        backend="gloo" if backends == {"gloo"} or (nameless is not None and not entries) else None,
        from_start=not entries or entries[0].record_id == 0,
    )
    world = next((members[name] for name in WORLDS if name in members), None)
    if world:
        dump.world_size = len(world)
    elif nameless and nameless[-1] == len(nameless) - 1:
        dump.world_size = len(nameless)
    if dump.backend != "gloo":  # gloo's counters take in calls that it does not log.
        dump.progress = _progress(as_dict(content.get("pg_status")), entries, list(dump.members))
        dump.from_start &= bool(entries) or not dump.progress
    if "hccl" in backends or any(name.startswith(HCCL_GROUP_PREFIX) for name in dump.members):
        dump.backend, dump.progress = "hccl", _borne_out(dump.progress, calls)
    if len(entries) < len(listed):
        dump.notices.append(notice("unreadable_records", path=str(path), count=len(listed) - len(entries)))
    return [Trace(path, source.format.name, None, dump=dump)]


def _progress(status: dict[Any, Any], entries: list[Entry], groups: list[str]) -> dict[str, tuple[int, int]]:
    """`pg_status` goes by the rank's own numbers for its groups, which only entries tie to names.

    Both count up as groups are made, so where the two lists are as long as each other they can be laid side by side.
    """
    by_id = {as_count(key): as_dict(value) for key, value in status.items()}
    names = {entry.pg_id: entry.group for entry in entries}
    numbers = {name: as_count(name.removeprefix(HCCL_GROUP_PREFIX)) for name in groups}
    if len(by_id) == len(groups) and NONE not in numbers.values():
        in_order = dict(zip(sorted(by_id), sorted(groups, key=numbers.__getitem__), strict=True))
        if names.items() <= in_order.items():
            names = in_order
    return {
        names[key]: (as_count(value.get("last_enqueued_collective")), as_count(value.get("last_completed_collective")))
        for key, value in by_id.items()
        if key in names
    }


def _borne_out(progress: dict[str, tuple[int, int]], calls: list[Call]) -> dict[str, tuple[int, int]]:
    """HCCL's counters also take in batches, and calls that it does not log. Keep those that agree with the log."""
    last = {call.group: NONE for call in calls}
    last |= {call.group: call.sequence for call in calls if call.sequence != NONE}
    return {name: counts for name, counts in progress.items() if last.get(name, counts[0]) == counts[0]}


def _is_dump(probe: Probe) -> bool:
    if not (probe.asked_for or _LIKELY_NAME.search(probe.path.name)):
        return False
    if probe.head.startswith(pickle.PROTO):
        return probe.asked_for or any(key in probe.head for key in (b"pg_config", b"profiling_name", b"entries"))
    is_trace = '"traceEvents"' in probe.text or '"distributedInfo"' in probe.text
    return not is_trace and ("pg_config" in probe.text or "profiling_name" in probe.text)


def _arrange(sources: list[Source], listing: Listing) -> Run:
    """Where a rank has both, the pickle is read: it alone has the call sites."""
    chosen: dict[int, Source] = {}
    texts = [source for source in sources if ".json" in source.path.suffixes]
    for alike in (texts, [source for source in sources if ".json" not in source.path.suffixes]):
        numbered: dict[int, Source] = {}
        for source, rank in zip(alike, _ranks_of([source.path for source in alike]), strict=True):
            if as_rank(rank) == NONE:
                raise InputError(source.path, "its name does not end in its rank", "Name the files <prefix><rank>.")
            if rank in numbered:
                raise two_captures(listing.root, rank, numbered[rank].path, source.path)
            numbered[rank] = replace(source, rank=rank)
        chosen |= numbered
    return Run([chosen[rank] for rank in sorted(chosen)])


def _ranks_of(files: Sequence[Path]) -> Sequence[int]:
    """The number that tells the files apart, as in `trace_3`, `rank3_pid4711.pkl` or `3/trace.pkl`.

    Where none does, the ranks returned repeat or are out of range.
    """
    names, folders = [file.name for file in files], [file.absolute().parent.name for file in files]
    labelled = _numbers(_LABELLED_NUMBER, names)
    bare = _numbers(_NUMBER, names) or _numbers(_NUMBER, folders)
    smallest_first = sorted(bare, key=max) if len(files) > 1 else bare
    choices = labelled or _numbers(_LABELLED_NUMBER, folders) + smallest_first
    fitting = (ranks for ranks in choices if len(set(ranks)) == len(files) and as_rank(max(ranks)) != NONE)
    return next(fitting, (labelled or bare or [(0,) * len(files)])[0])


def _numbers(pattern: re.Pattern[str], names: Sequence[str]) -> list[tuple[int, ...]]:
    """The last number of every name, then the one before it, for as far as all names have one."""
    return list(zip(*(map(int, reversed(pattern.findall(name))) for name in names), strict=False))


FLIGHT_RECORDER = Family("flight_recorder", "Flight Recorder dumps", _arrange, timed=False)
DUMP = Format("flight-recorder", FLIGHT_RECORDER, _is_dump, _read, r".*(trace|dump)_(rank_)?\d+", has_work=False)
