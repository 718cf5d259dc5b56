"""msprobe dumps: `step<S>/rank<R>/` holds dump.json, construct.json (modules) and stack.json (call sites)."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from msprof_cli.errors import InputError
from msprof_cli.notices import left_out, notice
from msprof_cli.readers.files import read_text
from msprof_cli.readers.formats import Format, ReadOptions, Source
from msprof_cli.readers.msprobe import values
from msprof_cli.readers.msprobe.arguments import BATCH, Record, RecordReader, api_of
from msprof_cli.readers.msprobe.folders import MSPROBE, is_dump, step_of
from msprof_cli.readers.values import as_count, as_dict, as_list, as_text, parse_json, read_json
from msprof_cli.trace.calls import Call, Dump, Onset, call_table, frame_text, site_text
from msprof_cli.trace.model import Trace

_FAMILIES = ("Distributed.", "MintDistributed.")
_FRAME = re.compile(r"File (.*?), line (\d{1,9}), in ([^,]*)")
_MODULE = re.compile(r"(?:Module|Cell)\.(.+)\.(?:forward|backward)\.\d+")
_FLAWS = ("NaN", "Infinity", '"nan"', 'inf"')


@dataclass
class _DumpedStep:
    number: int
    records: dict[str, Record]
    may_overflow: bool
    parents: dict[str, Any] = field(default_factory=dict)
    stacks: list[list[str]] = field(default_factory=list)
    """The names that share each stack, in the order in which the stacks were first met."""
    sites: dict[str, str | None] = field(default_factory=dict)
    calls: dict[str, list[Call]] = field(default_factory=dict)

    def module(self, name: str) -> str | None:
        parent = self.parents.get(name)
        return _module_name(as_text(parent[0] if type(parent) is list and parent else parent))

    def onset(self, name: str, first_call: int, *, arose_here: bool, detail: str) -> Onset:
        names = list(self.records)
        earlier = sum(len(self.calls.get(other, ())) for other in names[: names.index(name)])
        next_call = first_call + earlier
        return Onset(self.number, name, self.module(name), self.sites.get(name), next_call, arose_here, detail)


def _read(source: Source, options: ReadOptions) -> list[Trace]:
    """One rank, from its dump.json of each step. A step that cannot be read is a notice if another can."""
    files = {step: path for step, path in _by_step(source).items() if options.steps is None or step in options.steps}
    if not files:
        return []
    references = _by_step(options.reference) if options.reference else {}
    dump, reader = Dump(), RecordReader(source.rank or 0)
    calls: list[Call] = []
    errors, order_before = [], list[str]()
    for number, path in sorted(files.items()):
        try:
            step = _read_step(number, path, dump)
        except InputError as error:
            errors.append(error)
            continue
        _restore_order(step, order_before)
        _read_calls(step, reader)
        if step.may_overflow and not dump.overflow:
            _note_overflow(step, dump, len(calls))
        if number in references:
            _compare(step, references[number], reader.rank, options.tolerance, dump, len(calls))
        calls += [call for record in step.calls.values() for call in record]
        dump.records[number], order_before = len(step.records), list(step.calls)
    if len(errors) == len(files):
        raise errors[0]
    dump.notices += map(left_out, errors)
    dump.calls, dump.members = call_table(calls), reader.members
    return [Trace(source.path, source.format.name, source.rank, dump=dump)]


def _by_step(source: Source) -> dict[int, Path]:
    return {step_of(path): path for path in (source.path, *source.parts)}


def _read_records(path: Path, dump: Dump) -> tuple[dict[str, Record], bool]:
    text = read_text(path)
    content = as_dict(parse_json(path, text))
    data = content.get("data")
    if type(data) is not dict:
        raise InputError(path, 'it has no "data" object', "Pass the dump.json that msprobe wrote.")
    if "task" in content and list(content).index("data") < list(content).index("task"):
        dump.notices.append(notice("keys_reordered", path=str(path)))
    records = {name: record for name, record in data.items() if type(record) is dict and "." in name}
    if lost := [name for name in data if name not in records]:
        dump.notices.append(notice("unreadable_named_records", path=str(path), count=len(lost), first=lost[0]))
    return records, any(flaw in text for flaw in _FLAWS)


def _read_step(number: int, path: Path, dump: Dump) -> _DumpedStep:
    step = _DumpedStep(number, *_read_records(path, dump))
    step.parents = _read_companion(path.with_name("construct.json"), dump)
    for key, value in _read_companion(path.with_name("stack.json"), dump).items():
        entry = as_list(value)
        shared = len(entry) == 2 and type(entry[0]) is list
        names, frames = (entry[0], as_list(entry[1])) if shared else ([key], entry)
        step.stacks.append([name for name in names if type(name) is str])
        site = site_text(_frame(frame) for frame in frames if type(frame) is str)
        step.sites.update(dict.fromkeys(step.stacks[-1], site))
    return step


def _read_companion(path: Path, dump: Dump) -> dict[str, Any]:
    if not path.is_file():
        return {}
    try:
        return as_dict(read_json(path))
    except InputError as error:
        dump.notices.append(left_out(error))
        return {}


@lru_cache(maxsize=1 << 14)
def _frame(text: str) -> str | None:
    match = _FRAME.match(text)
    return frame_text(match[1], int(match[2]), match[3]) if match else None


@lru_cache(maxsize=1 << 14)
def _module_name(name: str | None) -> str | None:
    match = _MODULE.fullmatch(name or "")
    return match[1] if match else name


def _is_call(name: str, record: Record) -> bool:
    # An inner `isend` or `irecv` can leave an output under the name of a call that this step never made.
    made = "input_args" in record or "input_kwargs" in record or "output" not in record
    return made and name.startswith(_FAMILIES) and not name.endswith(".backward")


def _read_calls(step: _DumpedStep, reader: RecordReader) -> None:
    names = [name for name, record in step.records.items() if _is_call(name, record)]
    has_inner_receives = any(".recv." in name or BATCH in name for name in names)
    for name in names:
        step.calls[name] = reader.calls(name, step.records[name], has_inner_receives=has_inner_receives)
        for call in step.calls[name]:
            call.step, call.module, call.site = step.number, step.module(name), step.sites.get(name)


def _restore_order(step: _DumpedStep, order_before: Sequence[str]) -> None:
    """Put back the one `isend` and the one `irecv` that msprobe can file too early.

    `send`, `recv` and batches use those two inside, and the inner call writes its output under the name of the last
    direct one, which at the start of a step is the last of the step before. So a record of that name can stand just
    after the first such carrier instead of where it was made. Its output then comes before its inputs.
    """
    for api, carrier in (("isend", "send"), ("irecv", "recv")):
        records = ((name, record) for name, record in step.records.items() if f"Distributed.{api}." in name)
        stale = next((name for name, record in records if next(iter(record), None) == "output"), None)
        if stale is None:
            continue
        names = list(step.records)
        calls = [name for name in names[: names.index(stale)] if name.startswith(_FAMILIES)]
        if not {carrier, BATCH} & {api_of(name) for name in calls[-2:]}:
            continue
        places = {name: place for place, name in enumerate(names)}
        after = [places[name] for name in _made_before(stale, step, order_before) if name in places]
        if after and max(after) > places[stale]:
            names.insert(max(after), names.pop(places[stale]))
            step.records = {name: step.records[name] for name in names}


def _made_before(name: str, step: _DumpedStep, order_before: Sequence[str]) -> list[str]:
    stem, _, count = name.removesuffix(".forward").rpartition(".")
    same_api = [f"{stem}.{as_count(count) - 1}.forward"]
    for position, stack in enumerate(step.stacks):
        if stack[:1] == [name]:
            return same_api + [other[0] for other in step.stacks[:position] if other and other[0] in step.records]
    # It was made in a loop, or there are no stacks: only the step before can tell more.
    return same_api + list(order_before[: order_before.index(name)] if name in order_before else ())


def _note_overflow(step: _DumpedStep, dump: Dump, first_call: int) -> None:
    if origin := values.overflow_origin(step.records, step.calls):
        dump.overflow = step.onset(origin.name, first_call, arose_here=origin.arose_here, detail=origin.flaw)


def _compare(step: _DumpedStep, baseline_file: Path, rank: int, tolerance: float, dump: Dump, first_call: int) -> None:
    """Give each call its precision index, and note the first record of any kind that is beyond the tolerance."""
    try:
        baseline = _DumpedStep(step.number, *_read_records(baseline_file, dump))
    except InputError as error:
        dump.notices.append(left_out(error, "baseline_file_left_out"))
        return
    _read_calls(baseline, RecordReader(rank))
    for name, record in step.records.items():
        calls, baseline_calls = step.calls.get(name, []), baseline.calls.get(name, [])
        if name not in baseline.records or (not calls and (dump.divergence or name.startswith(_FAMILIES))):
            continue
        dump.compared = True
        if calls and calls[0].api == BATCH:
            for call, other in zip(calls, baseline_calls, strict=False):
                distance = values.summary_distance(call.sent, other.sent)
                call.precision_index = distance if call.shape == other.shape else 1
            inputs = outputs = values.worst([call.precision_index for call in calls])
        else:
            inputs, outputs = values.record_distances(name, record, baseline.records[name], calls)
            if calls and baseline_calls and calls[0].api == "irecv":  # Either run's output may have been overwritten.
                outputs = values.summary_distance(calls[0].received, baseline_calls[0].received)
            for call in calls:
                call.precision_index = values.worst([inputs, outputs])
        index = values.worst([inputs, outputs])
        if not dump.divergence and index > tolerance:
            at_input = inputs > tolerance
            detail = f"{'input' if at_input else 'output'} (precision index {index:.3g})"
            dump.divergence = step.onset(name, first_call, arose_here=at_input or not calls, detail=detail)


DUMP = Format("msprobe", MSPROBE, is_dump, _read, has_work=False)
