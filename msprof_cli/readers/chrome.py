"""Chrome trace files, decoded a piece at a time so that the text is never all in memory."""

import codecs
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from msprof_cli.arrays import Ints
from msprof_cli.errors import InputError
from msprof_cli.executor.helpers import attempt_each
from msprof_cli.readers.files import decode, read_chunks, reading
from msprof_cli.readers.values import parse_microseconds

_BETWEEN_OBJECTS = re.compile(rb"\}\s*(,)\s*\{")
_ARRAY = re.compile(rb"\s*\[")
_CUT_WITHIN_BYTES = 1 << 14  # Nearly every event is shorter, so one ends this close to the end of a chunk.
# Python's json module writes these, though JSON has no such words.
_NOT_A_NUMBER = re.compile(rb"(?<=[:,\[\s])(NaN|-?Infinity)(?=\s*[,\]}])")
_MEND = "Export it again, or mend the text at that offset. Stack capture can leave bare quotes in names."

EventT = TypeVar("EventT")
BatchT = TypeVar("BatchT")


class _Document(msgspec.Struct, Generic[EventT], rename="camel"):
    trace_events: list[EventT] | None = None
    distributed_info: Any = None
    device_properties: Any = None
    base_time_nanoseconds: Any = None
    simulated: Any = None


@dataclass
class _TextPiece:
    """The text between two commas that seem to lie between events. With its brackets, it parses only if they do."""

    opening: bytes
    text: bytearray
    closing: bytes
    offset: int


class _Decoded(NamedTuple):
    header: _Document[Any]
    unreadable_events: int
    batch: Any


class ChromeTrace:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.unreadable_events = 0
        self.header: _Document[Any] = _Document()
        """The few top-level values that readers use. They are known once the batches have been read."""

    def batches(self, event_type: type[EventT], convert: Callable[[list[EventT]], BatchT]) -> Iterator[BatchT]:
        """What `convert` makes of the events, which it gets as msgspec structs, maybe in another process.

        Events that do not fit the struct are counted and left out. A piece that was cut inside an event is joined to
        the next, and tried again.
        """
        decode_piece = partial(self._decode, event_type, convert)
        unparsed, tried = None, 0
        for piece, by_helper in attempt_each(partial(_unless_invalid, decode_piece), self._pieces()):
            if unparsed:
                unparsed.text += b"," + piece.text
                unparsed.closing = piece.closing
                # A piece must double between tries, to keep their cost linear.
                if unparsed.closing and len(unparsed.text) <= 2 * tried:
                    continue
            whole = unparsed or piece
            decoded = by_helper if by_helper and not unparsed else decode_piece(whole)
            unparsed, tried = (None, 0) if decoded else (whole, len(whole.text))
            if decoded:
                self._note(decoded)
                yield decoded.batch
        if unparsed:
            remedy = "Pass the trace that the profiler exported."
            raise InputError(self.path, "it is JSON, but has no traceEvents", remedy)

    def _note(self, decoded: _Decoded) -> None:
        self.unreadable_events += decoded.unreadable_events
        for name in _Document.__struct_fields__:
            setattr(self.header, name, getattr(self.header, name) or getattr(decoded.header, name))

    def _pieces(self) -> Iterator[_TextPiece]:
        pending, opening, offset = bytearray(), b"", 0
        for chunk in read_chunks(self.path):
            if not pending and not offset and chunk.startswith(codecs.BOM_UTF8):
                chunk = chunk.replace(codecs.BOM_UTF8, b"   ", 1)  # Blanks keep the offsets in errors true.
            pending += chunk
            cut = _BETWEEN_OBJECTS.search(pending, max(len(pending) - _CUT_WITHIN_BYTES, 0))
            if not cut:
                continue
            comma, is_array = cut.start(1), _ARRAY.match(opening or pending)
            text, pending = pending, pending[comma + 1 :]
            del text[comma:]
            yield _TextPiece(opening, text, b"]" if is_array else b"]}", offset)
            opening = b"[" if is_array else b'{"traceEvents":['
            offset += comma + 1
        yield _TextPiece(opening, pending, b"", offset)

    def _decode(self, event_type: Any, convert: Callable[[list[Any]], Any], piece: _TextPiece) -> _Decoded | None:
        """None if the text holds no events, or if only the added `closing` is at fault."""
        length = len(piece.opening) + len(piece.text)
        try:
            with reading(self.path):
                document, unreadable = _parse(b"".join([piece.opening, piece.text, piece.closing]), event_type)
        except msgspec.DecodeError as error:
            reason, _, place = str(error).removesuffix(")").partition(" (byte ")
            at = int(place) if place.isdecimal() else length
            if piece.closing and at >= length:
                return None
            offset = piece.offset - len(piece.opening) + at
            raise InputError(self.path, f"it is not valid JSON: {reason} (byte {offset})", _MEND) from error
        events, document.trace_events = document.trace_events, None
        return None if events is None else _Decoded(document, unreadable, convert(events))


def _unless_invalid(decode_piece: Callable[[_TextPiece], _Decoded | None], piece: _TextPiece) -> _Decoded | None:
    """A helper cannot tell a damaged piece from one that begins inside an event."""
    with suppress(InputError):
        return decode_piece(piece)
    return None


def _parse(text: bytes, event_type: Any) -> tuple[_Document[Any], int]:
    """The document, and how many events do not fit their type."""
    with suppress(msgspec.DecodeError):
        return _as_document(msgspec.json.decode(decode(text), type=_Document[event_type] | list[event_type])), 0
    mended = decode(_NOT_A_NUMBER.sub(lambda word: b'""'.ljust(len(word[0])), text))
    document = _as_document(msgspec.json.decode(mended, type=_Document[msgspec.Raw] | list[msgspec.Raw]))
    raws, fitting = document.trace_events or [], []
    decoder = msgspec.json.Decoder(event_type)
    for raw in raws:
        with suppress(msgspec.DecodeError):
            fitting.append(decoder.decode(raw))
    if raws:
        document.trace_events = fitting
    return document, len(raws) - len(fitting)


def _as_document(parsed: Any) -> _Document[Any]:
    return _Document(parsed) if isinstance(parsed, list) else parsed


def timestamps(raws: Sequence[msgspec.Raw]) -> Ints:
    """`ts` values, strings or numbers, in exact nanoseconds. A double cannot hold an epoch time with decimals."""
    # JSON has no bare NUL, so that can part them.
    texts = pc.split_pattern(pa.array([b"\0".join(raws)]), b"\0").flatten().view(pa.string())
    return parse_microseconds(pc.ascii_trim(texts, '" '))[: len(raws)]
