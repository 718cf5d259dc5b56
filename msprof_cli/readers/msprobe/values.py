"""The values in msprobe records of any kind: where NaN or Inf began, and how far they are from a baseline's."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import inf, isfinite, isinf, isnan, nan
from typing import Any, NamedTuple

from msprof_cli.readers.msprobe.arguments import Record, summary_of
from msprof_cli.readers.values import shape_text
from msprof_cli.trace.calls import Call, Summary

# These read or return memory that was never written.
_UNWRITTEN = re.compile(r"\.\w*(empty\w*|_like|copy_|fill_|zero_|normal_|uniform_|resize_|new_\w+)\.")
_INPUTS = ("input_args", "input_kwargs", "input")
_DEEPEST = 6  # Tensors lie no deeper in an op's arguments, and a damaged record may nest without end.
_LAST_PART_OF_STEP = 0.9  # A NaN that is still made after this share of a step's records has lasted.
# A figure this much smaller than the tensor's largest value is mostly rounding: the mean of a centred tensor, say.
_NEGLIGIBLE = 1e-3


class FlawOrigin(NamedTuple):
    name: str
    arose_here: bool
    flaw: str


def _tensors(value: Any, depth: int = 0) -> Iterator[Record]:
    if type(value) is dict and "Max" in value:
        yield value
    elif depth < _DEEPEST and type(value) in (dict, list):
        for item in value.values() if type(value) is dict else value:
            yield from _tensors(item, depth + 1)


def _inputs(record: Record) -> list[Record]:
    return list(_tensors([record.get(key) for key in _INPUTS]))


def _outputs(record: Record) -> list[Record]:
    return list(_tensors([value for key, value in record.items() if key not in _INPUTS]))


def _flaw(tensor: Record) -> str | None:
    """Mean and Norm are not looked at: in half precision they overflow on sound tensors."""
    high, low, _, _ = summary_of(tensor)
    if not (isinf(high) or isinf(low)):
        return None
    if "nan" in f"{tensor['Max']}{tensor.get('Min')}".lower():
        return "NaN"
    return "Inf" if high == inf else "-Inf"


def _flawed(tensors: Sequence[Record]) -> list[tuple[str, str | None]]:
    """Each flawed tensor's flaw and shape, which is all that there is to follow it by. The worst come first."""
    flawed = []
    for tensor in tensors:
        if flaw := _flaw(tensor):
            flawed.append((flaw, shape_text(tensor.get("shape"))))
    return sorted(flawed, key=lambda item: item[0], reverse=True)


def overflow_origin(records: Mapping[str, Record], calls: Mapping[str, Sequence[Call]]) -> FlawOrigin | None:
    """Where the NaN or Inf began that this step sent to another rank, or was left with at its end.

    Sound jobs hold both for a while, in attention masks and unwritten buffers, so their presence alone is no fault.
    """
    origins: dict[tuple[str, str | None], FlawOrigin] = {}
    latest: FlawOrigin | None = None
    lasting: FlawOrigin | None = None
    for position, (name, record) in enumerate(records.items()):
        inputs, outputs = _flawed(_inputs(record)), _flawed(_outputs(record))
        if not (inputs or outputs) or _UNWRITTEN.search(name):
            continue
        inherited = None
        if inputs:
            flaw = inputs[0][0]
            inherited = origins.get(inputs[0]) or (latest if flaw == "NaN" else None) or FlawOrigin(name, False, flaw)
        if name in calls:
            # -Inf is a sound start for a running maximum, as Inf is for a minimum.
            sends = [call for call in calls[name] if isinf(call.sent[0]) or isinf(call.sent[1])]
            if inherited and any(call.reduce_op not in ("MAX", "MIN") or inputs[0][0] == "NaN" for call in sends):
                return inherited
            if any(isinf(call.received[0]) for call in calls[name]) and outputs and not sends:
                return FlawOrigin(name, False, outputs[0][0])
            continue
        for output in outputs:
            if name.startswith(("Module.", "Cell.")) and output in origins:
                origin = origins[output]  # An op inside the module made it.
            elif inherited and (inputs[0][0] != "-Inf" or output[0] == "-Inf"):
                origin = inherited
            else:
                origin = FlawOrigin(name, True, output[0])
            origins[output] = origin
            if output[0] == "NaN":
                latest = origin
                if position >= _LAST_PART_OF_STEP * (len(records) - 1) - 1:
                    lasting = origin
    return lasting


def summary_distance(summary: Summary, baseline: Summary) -> float:
    """From 0 to 1; NaN if the two have no figure in common."""
    floor = _NEGLIGIBLE * max((abs(number) for number in (*summary[:2], *baseline[:2]) if isfinite(number)), default=0)
    return worst(_figure_distance(figure, other, floor) for figure, other in zip(summary, baseline, strict=True))


def _figure_distance(figure: float, other: float, floor: float) -> float:
    if figure == other:
        return 0.0
    if isnan(figure) or isnan(other):
        return nan
    if isinf(figure) or isinf(other):
        return 1.0
    return min(1.0, abs(figure - other) / max(abs(figure), abs(other), floor))


def worst(distances: Iterable[float]) -> float:
    return max((distance for distance in distances if not isnan(distance)), default=nan)


def _distance(tensors: Sequence[Record], baseline: Sequence[Record]) -> float:
    return worst(
        summary_distance(summary_of(a), summary_of(b)) if a.get("shape") == b.get("shape") else 1.0
        for a, b in zip(tensors, baseline, strict=False)
    )


def record_distances(name: str, record: Record, baseline: Record, calls: Sequence[Call]) -> tuple[float, float]:
    """How far a record's inputs, and its outputs, are from the baseline's. Unwritten buffers are left out."""
    if _UNWRITTEN.search(name):
        return nan, nan
    reads = not calls or not isnan(calls[0].sent[0])
    writes = not calls or not isnan(calls[0].received[0])
    return (
        _distance(_inputs(record), _inputs(baseline)) if reads else nan,
        _distance(_outputs(record), _outputs(baseline)) if writes else nan,
    )
