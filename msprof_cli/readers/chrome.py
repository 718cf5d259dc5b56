"""Chrome trace files, decoded a piece at a time so that the text is never all in memory."""

import codecs
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from msprof_cli.arrays import Ints
from msprof_cli.errors import InputError
from msprof_cli.readers.files import decode, read_chunks, reading
from msprof_cli.readers.values import parse_microseconds

_BETWEEN_OBJECTS = re.compile(rb"\}\s*(,)\s*\{")
_ARRAY = re.compile(rb"\s*\[")
_CUT_WITHIN_BYTES = 1 << 14  # Nearly every event is shorter, so one ends this close to the end of a chunk.
# Python's json module writes these, though JSON has no such words.
_NOT_A_NUMBER = re.compile(rb"(?<=[:,\[\s])(NaN|-?Infinity)(?=\s*[,\]}])")
_MEND = "Export it again, or mend the text at that offset. Stack capture can leave bare quotes in names."

EventT = TypeVar("EventT")


class _Document(msgspec.Struct, Generic[EventT], rename="camel"):
    trace_events: list[EventT] | None = None
    distributed_info: Any = None
    device_properties: Any = None
    base_time_nanoseconds: Any = None
    simulated: Any = None


class ChromeTrace:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.unreadable_events = 0
        self.header: _Document[Any] = _Document()
        """The few top-level values that readers use. They are known once the batches have been read."""

    def batches(self, event_type: type[EventT]) -> Iterator[list[EventT]]:
        """The events as a msgspec struct. Those that do not fit it are counted and left out.

        The text is cut at a comma between two objects, and closed with brackets. That parses only if the comma lay
        between events; if not, the piece grows and is tried again.
        """
        pending, opening, offset, tried = bytearray(), b"", 0, 0
        for chunk in read_chunks(self.path):
            if not pending and not offset and chunk.startswith(codecs.BOM_UTF8):
                chunk = chunk.replace(codecs.BOM_UTF8, b"   ", 1)  # Blanks keep the offsets in errors true.
            pending += chunk
            cut = _BETWEEN_OBJECTS.search(pending, max(len(pending) - _CUT_WITHIN_BYTES, 0))
            if not cut or len(pending) <= 2 * tried:  # A piece must double between tries, to keep their cost linear.
                continue
            comma, is_array = cut.start(1), _ARRAY.match(opening or pending)
            closing = b"]" if is_array else b"]}"
            events = self._events(opening + pending[:comma], closing, offset - len(opening), event_type)
            if events is None:
                tried = len(pending)
                continue
            opening = b"[" if is_array else b'{"traceEvents":['
            pending, offset, tried = pending[comma + 1 :], offset + comma + 1, 0
            yield events
        events = self._events(opening + pending, b"", offset - len(opening), event_type)
        if events is None:
            remedy = "Pass the trace that the profiler exported."
            raise InputError(self.path, "it is JSON, but has no traceEvents", remedy)
        yield events

    def _events(self, text: bytes, closing: bytes, offset: int, event_type: type[EventT]) -> list[EventT] | None:
        """None if the text holds no events, or if only the added `closing` is at fault."""
        try:
            return self._parse(text + closing, event_type)
        except msgspec.DecodeError as error:
            reason, _, place = str(error).removesuffix(")").partition(" (byte ")
            at = int(place) if place.isdecimal() else len(text)
            if closing and at >= len(text):
                return None
            raise InputError(self.path, f"it is not valid JSON: {reason} (byte {offset + at})", _MEND) from error

    def _parse(self, piece: bytes, event_type: Any) -> list[Any] | None:
        with reading(self.path):
            try:
                parsed = msgspec.json.decode(decode(piece), type=_Document[event_type] | list[event_type])
            except msgspec.DecodeError:
                mended = decode(_NOT_A_NUMBER.sub(lambda word: b'""'.ljust(len(word[0])), piece))
                parsed = msgspec.json.decode(mended, type=_Document[msgspec.Raw] | list[msgspec.Raw])
                raws = parsed if isinstance(parsed, list) else parsed.trace_events
                if raws:
                    raws[:] = self._that_fit(raws, msgspec.json.Decoder(event_type))
        file: _Document[Any] = _Document(parsed) if isinstance(parsed, list) else parsed
        for name in file.__struct_fields__[1:]:
            setattr(self.header, name, getattr(self.header, name) or getattr(file, name))
        return file.trace_events

    def _that_fit(self, raws: list[msgspec.Raw], decoder: "msgspec.json.Decoder[Any]") -> list[Any]:
        events = []
        for raw in raws:
            try:
                events.append(decoder.decode(raw))
            except msgspec.DecodeError:
                self.unreadable_events += 1
        return events


def timestamps(raws: Sequence[msgspec.Raw]) -> Ints:
    """`ts` values, strings or numbers, in exact nanoseconds. A double cannot hold an epoch time with decimals."""
    # JSON has no bare NUL, so that can part them.
    texts = pc.split_pattern(pa.array([b"\0".join(raws)]), b"\0").flatten().view(pa.string())
    return parse_microseconds(pc.ascii_trim(texts, '" '))[: len(raws)]
