"""One device's kernels as a text, and the attention cores in it. letters.toml has the legend."""

import re
from dataclasses import dataclass

import numpy as np

from msprof_cli.arrays import Ints, group, rows_where, take
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.model import NO_TIME, Kind, Work

# A collective that the layer waits for can overlap the weight gradient's matmul, but little more.
_MOST_KERNELS_BESIDE = 2

# A kernel that is followed by a lookup and a norm only prepares a pass, whatever its name.
_FUSED = r"[AB](?:[^MGF]{0,24}?[AB])*+a*+(?![^MGF]{0,64}?i[^MGF]{0,24}?[NTq])"
_BETWEEN_SCORES = "Sx+*/~ertyzdiQT_X"
_UNFUSED = rf"M(?=[^M]{{0,48}}?(?:S|x[ty]?r))[k{_BETWEEN_SCORES}]{{1,64}}+Mk*"
_PAIR = r"M[ky]{0,4}Mk*"
_SOFTMAX_BACKWARD = rf"(?=[^M]{{0,24}}?s)[s{_BETWEEN_SCORES}]{{1,48}}+"
_WRITTEN_OUT_BACKWARD = rf"(?=[^M]{{0,8}}?/[^M]{{0,8}}?~[^M]{{0,8}}?r)[I{_BETWEEN_SCORES}]{{1,48}}+"


@dataclass(frozen=True)
class KernelText:
    rows: Ints
    """All the device's work, in the order in which the program asked for it."""
    spelled: Ints
    """The places in `rows` that have a letter. Copies have none, nor do collectives that run beside the model."""
    text: str


def kernel_text(work: Work, rows: Ints) -> KernelText:
    start, end, kind = work.start, work.end, work.kind
    rows = rows[np.argsort(start[rows], kind="stable")]
    rows = _in_launch_order(work.launch[rows], rows)
    letters = _letters(work)[rows]
    is_spelled = kind[rows] != Kind.COPY
    collectives = rows_where(letters == ord("c"))
    computes = rows_where(kind[rows] == Kind.COMPUTE)
    later = np.append(start[rows[computes]], np.full(_MOST_KERNELS_BESIDE + 1, -NO_TIME))
    goes_on = later[np.searchsorted(computes, collectives) + _MOST_KERNELS_BESIDE]
    is_spelled[collectives[goes_on < end[rows[collectives]]]] = False
    spelled = rows_where(is_spelled)
    return KernelText(rows, spelled, letters[spelled].tobytes().decode())


def _in_launch_order(launch: Ints, rows: Ints) -> Ints:
    """This untangles side streams. Work with no launch record stays behind the work that ran before it."""
    unknown = launch == NO_TIME
    if unknown.any():
        launch = launch[np.maximum.accumulate(np.where(unknown, 0, np.arange(len(rows), dtype=np.int32)))]
    return rows[np.argsort(launch, kind="stable")]


def _letters(work: Work) -> Ints:
    stated = work.op_type.filled(work.collective) if work.collective.texts else work.op_type
    name, op_type, kind = work.name.codes, stated.codes, work.kind
    same, first = group(name, op_type, kind)
    kernels = np.array(work.name.texts, object)[name[first]]
    op_types = take(np.array(stated.texts, object), op_type[first], None)
    distinct = "".join(meaning.role for meaning in map(look_up, kernels, kind[first].tolist(), op_types))
    return np.frombuffer(distinct.replace("u", "+").replace("m", "*").encode(), np.int8)[same]


def split_at_cores(text: str) -> tuple[list[str], list[str]]:
    """The stretches before, between and after the cores, and the cores."""
    forms = [_FUSED] if "A" in text or "B" in text else []
    if re.search(_UNFUSED, text):
        # A softmax that is written out in simple ops has no backward kernel of its own to go by.
        backward = _PAIR + (_SOFTMAX_BACKWARD if "s" in text else _WRITTEN_OUT_BACKWARD) + _PAIR
        forms += [f"{_UNFUSED}(?:[^MGF]{{0,8}}{_UNFUSED})*(?:[^MGF]{{0,8}}{backward})?", backward]
    pieces = re.split(f"({'|'.join(forms)})", text) if forms else [text]
    return pieces[::2], pieces[1::2]


def is_backward_core(core: str) -> bool:
    """A core that is recomputed just before its backward counts with that."""
    return "B" in core or bool(re.search(f"{_PAIR}[^M]+{_PAIR}$", core))
