"""One device's kernels as a text, and the cores in it.

A core is a mixer, a fused attention kernel with its helpers, or attention written out: a matmul, a softmax, a matmul.
So "norm, matmul, attention, helper, matmul" is cut into "norm, matmul", the core "attention, helper", and "matmul".
"""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from msprof_cli.arrays import Ints, Mask, group, rows_where
from msprof_cli.trace.inference.plain_text import as_plain_layers
from msprof_cli.trace.kernels.letters import (
    ARITHMETIC,
    COLLECTIVES,
    CONVOLUTIONS,
    MATMULS,
    MIXERS,
    SIGNS_OF_FORWARD_NORM,
    Letter,
    any_of,
    has_any,
    none_of,
    up_to,
    within,
)
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.model import NEVER, NO_TIME, Kind, Work

# Each limit counts kernels. Those in patterns also keep a search from taking quadratic time.
_MAX_BESIDE_COLLECTIVE = 2  # One that the layer waits for can overlap a weight gradient's matmul, but little more.
_MAX_INSIDE_FUSED_CORE = 24  # Copies and casts part the attention kernels of a mixed batch.
_MAX_BEFORE_LOOKUP = 64  # A server prepares its inputs with a few dozen small kernels.
_MAX_LOOKUP_TO_NORM = 24  # Only positions and masks come between the embedding and the first norm.
_MAX_BEFORE_SOFTMAX = 48  # Scores are scaled and masked, and a model may build its mask right there.
_MAX_AROUND_SOFTMAX = 64  # With more between them, two matmuls are the logits and the start of the next pass.
_MAX_BEFORE_SOFTMAX_BACKWARD = 24  # Only the backward of casts and dropout comes first.
_MAX_AROUND_SOFTMAX_BACKWARD = 48  # With more between them, two pairs of gradients belong to different ops.
_MAX_BETWEEN_BACKWARD_SIGNS = 8  # The backward of one division divides, negates and sums in quick succession.
_MAX_INSIDE_GRADIENT_PAIR = 4  # Only transposes and a scaling part the two gradients of one matmul.
_MAX_BETWEEN_WRITTEN_OUT = 8  # Only slices and copies part the chunks of one attention.

_FUSED_KERNELS = Letter.ATTENTION + Letter.ATTENTION_BACKWARD
_NO_MATMUL, _NO_PLAIN_MATMUL = none_of(MATMULS), none_of(Letter.MATMUL)
# What attention can do to its scores.
_ON_SCORES = ARITHMETIC + Letter.SOFTMAX + Letter.EXP + Letter.NEGATE + Letter.REDUCTION + Letter.TRITON_REDUCTION
_ON_SCORES += Letter.LAYOUT + Letter.FILL + Letter.DROPOUT + Letter.LOOKUP + Letter.QUANTIZE
_ON_SCORES += Letter.ACTIVATION + Letter.UNKNOWN
_WHOLE_MATMUL = f"{Letter.MATMUL}{Letter.SPLIT_K_SUM}*"
_INSIDE_GRADIENT_PAIR = any_of(Letter.SPLIT_K_SUM, Letter.LAYOUT, Letter.MULTIPLY)
_GRADIENT_PAIR = Letter.MATMUL + up_to(_MAX_INSIDE_GRADIENT_PAIR, _INSIDE_GRADIENT_PAIR) + _WHOLE_MATMUL
# A stream that runs nothing else only moves weights or gradients about, as FSDP's do.
_MOVING = Letter.LAYOUT + Letter.CAST + Letter.FILL + Letter.UNKNOWN + COLLECTIVES + Letter.SEND_OR_RECEIVE + ARITHMETIC


@dataclass(frozen=True)
class KernelText:
    rows: Ints
    """All the device's work, in the order in which the program asked for it."""
    is_aside: Mask
    """For each of those, whether it ran on a stream that only moves data."""
    recomputed_mlps: list[Ints]
    """The places in `rows` of each MLP that backward runs again by itself. They have no letters."""
    lettered: Ints
    """The places in `rows` that have a letter. Copies have none, nor does work that runs beside the model."""
    text: str

    @cached_property
    def letters(self) -> Ints:
        return np.frombuffer(self.text.encode(), np.int8)

    @cached_property
    def lettered_rows(self) -> Ints:
        return self.rows[self.lettered]


def kernel_text(work: Work, all_roles: Ints, rows: Ints, recomputed: Mask | None = None) -> KernelText:
    rows = _in_launch_order(work, rows)
    letters = all_roles[rows]
    is_aside = _on_side_streams(work, rows, letters)
    has_letter = (work.kind[rows] != Kind.COPY) & ~is_aside
    # A collective runs beside the model if the model goes on before it ends.
    collectives = rows_where(letters == ord(Letter.COLLECTIVE))
    computes = rows_where(work.kind[rows] == Kind.COMPUTE)
    compute_start = np.append(work.start[rows[computes]], np.full(_MAX_BESIDE_COLLECTIVE + 1, NEVER))
    model_goes_on = compute_start[np.searchsorted(computes, collectives) + _MAX_BESIDE_COLLECTIVE]
    has_letter[collectives[model_goes_on < work.end[rows[collectives]]]] = False
    recomputed_mlps = [] if recomputed is None else _recomputed_mlps(letters, rows_where(has_letter), recomputed[rows])
    for places in recomputed_mlps:
        has_letter[places] = False
    text = as_plain_layers(letters[has_letter].tobytes().decode())
    return KernelText(rows, is_aside, recomputed_mlps, rows_where(has_letter), text)


def _recomputed_mlps(letters: Ints, lettered: Ints, recomputed: Mask) -> list[Ints]:
    """Each run of recomputed kernels that has matmuls but no core. In backward's text, it would pass for a head."""
    edges = rows_where(np.diff(recomputed[lettered], prepend=False, append=False))
    if not len(edges):
        return []

    def has(*wanted: str) -> Mask:
        places = rows_where(is_any_of(letters[lettered], *wanted))
        return np.diff(np.searchsorted(places, edges))[::2] > 0

    is_mlp = has(MATMULS) & has(Letter.ACTIVATION) & ~has(Letter.ATTENTION, Letter.SOFTMAX, MIXERS, CONVOLUTIONS)
    return [lettered[first:past] for first, past in zip(edges[::2][is_mlp], edges[1::2][is_mlp], strict=True)]


def is_any_of(letters: Ints, *wanted: str) -> Mask:
    """For letters as bytes."""
    is_wanted = np.zeros(128, np.bool_)
    is_wanted[list("".join(wanted).encode())] = True
    found: Mask = is_wanted[letters]
    return found


def _on_side_streams(work: Work, rows: Ints, letters: Ints) -> Mask:
    """Collectives are left to their own test, and a graph's nodes run on streams that mean nothing."""
    stream = work.stream[rows]
    model_streams = np.unique(stream[~is_any_of(letters, _MOVING)])
    if not len(model_streams) or model_streams[0] < 0:
        return np.zeros(len(rows), np.bool_)
    is_aside: Mask = (stream >= 0) & ~np.isin(stream, model_streams) & ~work.graph[rows]
    is_aside &= work.kind[rows] != Kind.COMM
    return is_aside


def _in_launch_order(work: Work, rows: Ints) -> Ints:
    """This untangles side streams. Work with no launch record stays behind the work that ran before it."""
    rows = rows[np.argsort(work.start[rows], kind="stable")]
    launch = work.launch[rows]
    is_unknown = launch == NO_TIME
    if is_unknown.any():
        last_known = np.maximum.accumulate(np.where(is_unknown, 0, np.arange(len(rows), dtype=np.int32)))
        launch = launch[last_known]
    return rows[np.argsort(launch, kind="stable")]


def roles(work: Work) -> Ints:
    """The letter of each row, as a byte."""
    op_type = work.op_type.filled(work.collective) if work.collective.texts else work.op_type
    kernel, first = group(work.name.codes, op_type.codes, work.kind)
    meanings = map(look_up, work.name[first].values(), work.kind[first].tolist(), op_type[first].values())
    return np.frombuffer("".join(meaning.role for meaning in meanings).encode(), np.int8)[kernel]


def split_at_cores(text: str) -> tuple[list[str], list[str]]:
    """The stretches before, between and after the cores, and the cores."""
    forms = [_fused_core()] if has_any(text, _FUSED_KERNELS) else []
    if has_any(text, MIXERS):
        forms.append(f"{any_of(MIXERS)}+")
    forward = _written_out_core()
    if re.search(forward, text):
        backward = _written_out_backward_core(has_softmax_kernel=Letter.SOFTMAX_BACKWARD in text)
        pause = up_to(_MAX_BETWEEN_WRITTEN_OUT, _NO_MATMUL)
        # One core may be done in chunks, or be recomputed just before its backward.
        forms += [f"{forward}(?:{pause}{forward})*(?:{pause}{backward})?", backward]
    pieces = re.split(f"({'|'.join(forms)})", text) if forms else [text]
    return pieces[::2], pieces[1::2]


def is_backward_core(core: str) -> bool:
    """A core that is recomputed just before its backward counts with that."""
    ends_with_gradients = re.search(f"{_GRADIENT_PAIR}{_NO_PLAIN_MATMUL}+{_GRADIENT_PAIR}$", core)
    return has_any(core, Letter.ATTENTION_BACKWARD, Letter.MIXER_BACKWARD) or bool(ends_with_gradients)


def _fused_core() -> str:
    kernel = any_of(_FUSED_KERNELS)
    next_kernel = within(_MAX_INSIDE_FUSED_CORE, _NO_MATMUL, kernel)
    # A kernel that is followed by a lookup and a norm only prepares a pass, whatever its name.
    lookup = within(_MAX_BEFORE_LOOKUP, _NO_MATMUL, Letter.LOOKUP)
    norm = within(_MAX_LOOKUP_TO_NORM, _NO_MATMUL, any_of(SIGNS_OF_FORWARD_NORM))
    return f"{kernel}(?:{next_kernel})*+{Letter.ATTENTION_HELPER}*+(?!{lookup}{norm})"


def _written_out_core() -> str:
    softmax = f"(?:{Letter.SOFTMAX}|{Letter.EXP}{any_of(Letter.CAST, Letter.LAYOUT)}?{Letter.REDUCTION})"
    softmax_ahead = within(_MAX_BEFORE_SOFTMAX, _NO_PLAIN_MATMUL, softmax)
    on_scores = up_to(_MAX_AROUND_SOFTMAX, any_of(_ON_SCORES, Letter.SPLIT_K_SUM))
    return f"{Letter.MATMUL}(?={softmax_ahead}){on_scores}{_WHOLE_MATMUL}"


def _written_out_backward_core(*, has_softmax_kernel: bool) -> str:
    if has_softmax_kernel:
        # A scatter before the softmax's backward is that of a router's choice.
        softmax_ahead = within(_MAX_BEFORE_SOFTMAX_BACKWARD, any_of(_ON_SCORES), Letter.SOFTMAX_BACKWARD)
        on_scores = any_of(_ON_SCORES, Letter.SOFTMAX_BACKWARD, Letter.SCATTER)
    else:
        # A softmax in simple ops shows by the backward of its division.
        signs = Letter.DIVIDE, Letter.NEGATE, Letter.REDUCTION
        softmax_ahead = "".join(within(_MAX_BETWEEN_BACKWARD_SIGNS, _NO_PLAIN_MATMUL, sign) for sign in signs)
        on_scores = any_of(_ON_SCORES, Letter.SCATTER)
    return f"{_GRADIENT_PAIR}(?={softmax_ahead}){up_to(_MAX_AROUND_SOFTMAX_BACKWARD, on_scores)}{_GRADIENT_PAIR}"
