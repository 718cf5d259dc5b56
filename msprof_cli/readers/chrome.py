"""Chrome trace files, decoded a batch of events at a time so that memory stays near the size of the text."""

import codecs
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from msprof_cli.errors import InputError
from msprof_cli.readers.files import decode, read_bytes, reading
from msprof_cli.readers.microseconds import parse_microseconds

_BATCH_EVENTS = 20_000

EventT = TypeVar("EventT")


class _Header(msgspec.Struct, rename="camel"):
    trace_events: list[msgspec.Raw] | None = None
    distributed_info: Any = None
    device_properties: Any = None
    base_time_nanoseconds: Any = None
    simulated: Any = None


class ChromeTrace:
    """The events of one file, and the few top-level values that readers use."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.unreadable_events = 0
        data = read_bytes(path)
        if data.startswith(codecs.BOM_UTF8):
            data[:3] = b"   "  # Blanked rather than cut, so that offsets in errors stay true.
        try:
            with reading(path):
                parsed = msgspec.json.decode(data, type=_Header | list[msgspec.Raw])
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            reason = str(error) if re.search(r"byte \d|position", str(error)) else f"{error} (byte {len(data)})"
            remedy = "Export it again, or mend the text at that offset. Stack capture can leave bare quotes in names."
            raise InputError(path, f"it is not valid JSON: {reason}", remedy) from error
        self.header: _Header = _Header(parsed) if isinstance(parsed, list) else parsed
        if self.header.trace_events is None:
            raise InputError(path, "it is JSON, but has no traceEvents", "Pass the trace that the profiler exported.")

    def batches(self, event_type: type[EventT]) -> Iterator[list[EventT]]:
        """The events as a msgspec struct; once only. Those that do not fit it are counted and left out."""
        events, self.header.trace_events = self.header.trace_events or [], []
        many, one = msgspec.json.Decoder(list[event_type]), msgspec.json.Decoder(event_type)  # type: ignore[valid-type]
        for first in range(0, len(events), _BATCH_EVENTS):
            raws = events[first : first + _BATCH_EVENTS]
            with reading(self.path):
                try:
                    batch = many.decode(decode(b"[" + b",".join(raws) + b"]"))
                except msgspec.DecodeError:
                    batch = [event for raw in raws if (event := self._decode_one(one, raw)) is not None]
            yield batch

    def _decode_one(self, decoder: "msgspec.json.Decoder[EventT]", raw: msgspec.Raw) -> EventT | None:
        try:
            return decoder.decode(decode(bytes(raw)))
        except msgspec.DecodeError:
            self.unreadable_events += 1
            return None


def timestamps(raws: Sequence[msgspec.Raw]) -> npt.NDArray[np.int64]:
    """`ts` values, strings or numbers, in exact nanoseconds. A double cannot hold an epoch time with decimals."""
    texts = pa.array([bytes(raw) for raw in raws], pa.binary()).cast(pa.string())
    return parse_microseconds(pc.ascii_trim(texts, '" '))
