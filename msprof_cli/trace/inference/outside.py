"""What lies between the last layer of one pass and the first of the next: head, optimizer and embedding.

In "norm, matmul, sample, fill, lookup" the first three are the head, the fill is in no part, and the lookup is the
next pass's embedding. Each function returns a part for every letter.
"""

import re
from typing import NamedTuple

from msprof_cli.trace.inference.layer import GRADIENTS_PER_MATMUL, written_out_norm
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.kernels.letters import (
    ARITHMETIC,
    CONVOLUTIONS,
    EMBEDDING_BACKWARD,
    LOSSES,
    NORMS,
    ONLY_IN_BACKWARD,
    SCALING,
    Letter,
    any_of,
    first_of,
    has_any,
    none_of,
    past_last,
    past_leading,
    up_to,
)

_MAX_HEAD_MLPS = 1  # BERT's head has one. More MLPs with no attention among them are layers of another kind.
_MAX_EMBEDDING_PROJECTIONS = 4  # An embedding may project patches or positions. More are a model of their own.
_MAX_HEAD_PROJECTIONS = 8  # With the next embedding's. Logits that come in more chunks have a loss after each.
_MAX_CONVOLUTIONS = 2  # Whisper's embedding has two. More are layers of another kind.
_MIN_ROOTS_IN_OPTIMIZER = 8  # Adam in simple ops takes a root for each weight, while clipping takes one or two.
# The rest count kernels.
_MAX_BESIDE_ACTIVATION = 16  # Further from it, a matmul is not of the same MLP.
_MAX_BEFORE_SINE = 2  # A transpose and a concatenation.
_MAX_EMBEDDING_BACKWARD = 48  # It sorts and sums in a few dozen kernels. A later scatter is the next batch's.

SIGNS_OF_AN_END = LOSSES + CONVOLUTIONS + Letter.LOOKUP + Letter.SCATTER + Letter.SAMPLE + Letter.SINE
SIGNS_OF_AN_END += Letter.OPTIMIZER + Letter.SEND_OR_RECEIVE

_CONVOLUTION = re.compile(f"{any_of(CONVOLUTIONS)}{none_of(NORMS, Letter.ACTIVATION, Letter.ADD)}*")
_INSIDE_MLP = up_to(_MAX_BESIDE_ACTIVATION, none_of(Letter.MATMUL, Letter.NORM, Letter.NORM_BACKWARD, Letter.ROOT))
_FEED_FORWARD = re.compile(
    f"{Letter.MATMUL}{_INSIDE_MLP}{Letter.ACTIVATION}{_INSIDE_MLP}{Letter.MATMUL}|{Letter.EXPERT_MATMUL}+"
)
# Hugging Face models make their rotary table with one small matmul, which is no projection.
_ROTARY_TABLE = re.compile(
    f"{Letter.MATMUL}(?={up_to(_MAX_BEFORE_SINE, any_of(Letter.LAYOUT, Letter.CAST))}{Letter.SINE})"
)
_FINAL_NORM = re.compile(f".?(?:{any_of(NORMS)}|{written_out_norm('.')})")
_ON_LOGITS = LOSSES + Letter.SOFTMAX + Letter.SOFTMAX_BACKWARD + Letter.SAMPLE + Letter.CHOOSE_EXPERTS
# An embedding can also be a convolution of patches, a projection, or one last fused kernel with its collective.
_EMBEDS_OTHERWISE = f"{Letter.LAYOUT}*{Letter.CONVOLUTION}|{Letter.MATMUL}|{Letter.ELEMENTWISE}{Letter.COLLECTIVE}?$"


class PhaseChange(NamedTuple):
    parts: list[Part]
    place: int
    """The first letter of the new phase."""


def is_foreign(text: str, max_mlps: int = _MAX_HEAD_MLPS, *, per_projection: int = 1) -> bool:
    """Whether it holds more than a head and an embedding can: layers of another kind, or a backward pass."""
    projections = max(piece.count(Letter.MATMUL) for piece in re.split(any_of(LOSSES, Letter.SAMPLE), text))
    if projections > _MAX_HEAD_PROJECTIONS * per_projection:
        return True
    return len(_FEED_FORWARD.findall(text)) > max_mlps or len(_CONVOLUTION.findall(text)) > _MAX_CONVOLUTIONS


def between_passes(text: str, *, backward: bool = False) -> list[Part]:
    """The head of one pass and the embedding of the next. Either may be absent, as on a pipeline stage."""
    if is_foreign(text, per_projection=GRADIENTS_PER_MATMUL if backward else 1):
        return [Part.NONE] * len(text)
    text = _ROTARY_TABLE.sub(Letter.ELEMENTWISE, text)
    head_end = _head_end(text)
    embedding_start = head_end + _embedding_start(text[head_end:], backward=backward)
    if head_end:
        # The head goes on with the arithmetic on its logits or its loss.
        finishing = SCALING + Letter.ADD + Letter.COLLECTIVE + Letter.CAST + Letter.REDUCTION
        if Letter.LOSS in text[:head_end]:
            finishing += ARITHMETIC
        head_end += past_leading(text[head_end:embedding_start], finishing)
    unplaced = embedding_start - head_end
    return [Part.HEAD] * head_end + [Part.NONE] * unplaced + [Part.EMBEDDING] * (len(text) - embedding_start)


def around_foreign_layers(text: str) -> list[Part]:
    """A head that ends with its sampling, and an embedding after that, may lie on the two sides of an empty pass."""
    head_end, embedding_start = first_of(text, Letter.SAMPLE) + 1, text.rfind(Letter.LOOKUP)
    parts = [Part.NONE] * len(text)
    if head_end <= embedding_start and empty_passes(text):
        parts[:head_end] = between_passes(text[:head_end])
        parts[embedding_start:] = between_passes(text[embedding_start:])
    return parts


def empty_passes(text: str) -> list[int]:
    """Where each pass with no core begins. An idle data-parallel rank runs such ones, to serve its peers' experts."""
    pieces = re.finditer(f"{Letter.LOOKUP}{none_of(Letter.LOOKUP)}*", text)
    return [piece.start() for piece in pieces if Letter.EXPERT_MATMUL in piece[0] and is_foreign(piece[0])]


def _head_end(text: str) -> int:
    text = text[: first_of(text, Letter.SEND_OR_RECEIVE, Letter.CONVOLUTION)]
    logits_end = past_last(text, Letter.MATMUL)
    if not logits_end:
        final_norm = _FINAL_NORM.match(text)
        if not final_norm:
            return 0
        logits_end = final_norm.end()
    return max(logits_end, past_last(text, _ON_LOGITS))


def _embedding_start(text: str, *, backward: bool = False) -> int:
    """At the first lookup. What comes before that prepares the inputs, and is not the model's."""
    earliest = past_last(text, Letter.SEND_OR_RECEIVE, Letter.OPTIMIZER)
    lookups = any_of(Letter.LOOKUP, EMBEDDING_BACKWARD) if backward else Letter.LOOKUP
    lookup = re.search(f"{lookups}|{_EMBEDS_OTHERWISE}", text[earliest:])
    start = earliest + lookup.start() if lookup else len(text)
    projections = sum(map(text[start:].count, (Letter.MATMUL, Letter.EXPERT_MATMUL, Letter.CONVOLUTION)))
    per_projection = GRADIENTS_PER_MATMUL if backward else 1
    return start if projections <= _MAX_EMBEDDING_PROJECTIONS * per_projection else len(text)


def forward_to_backward(text: str) -> PhaseChange:
    """The head, first forward and then backward."""
    if not has_any(text, Letter.MATMUL, LOSSES, CONVOLUTIONS):
        return PhaseChange([Part.NONE] * len(text), max(text.find(Letter.SEND_OR_RECEIVE), 0))
    # Backward begins at the earliest of three signs. One is a kernel that is named as a backward.
    start = first_of(text, ONLY_IN_BACKWARD)
    # Autograd first fills the loss's gradient with ones.
    loss_end = past_last(text[:start], Letter.LOSS, Letter.SOFTMAX)
    if loss_end:
        start = loss_end + first_of(text[loss_end:start], Letter.FILL)
    if is_foreign(text, 2 * _MAX_HEAD_MLPS, per_projection=1 + GRADIENTS_PER_MATMUL):
        return PhaseChange([Part.NONE] * len(text), start)
    # Where no loss tells, two in three of the head's matmuls are gradients.
    matmuls = [place for place, letter in enumerate(text) if letter == Letter.MATMUL]
    forward_matmuls = len(matmuls) // (1 + GRADIENTS_PER_MATMUL)
    if forward_matmuls and not loss_end:
        start = min(start, matmuls[forward_matmuls])
    return PhaseChange([Part.NONE if letter == Letter.SEND_OR_RECEIVE else Part.HEAD for letter in text], start)


def after_backward(text: str, *, then_forward: bool) -> PhaseChange:
    """The embedding's backward, the optimizer and, with `then_forward`, the next pass's embedding."""
    parts = [Part.NONE] * len(text)
    before_update = text[: first_of(text, Letter.OPTIMIZER, Letter.SEND_OR_RECEIVE)]
    backward_end = past_last(before_update, Letter.SCATTER, ONLY_IN_BACKWARD)
    is_small = backward_end <= _MAX_EMBEDDING_BACKWARD and len(_CONVOLUTION.findall(before_update)) <= _MAX_CONVOLUTIONS
    if has_any(before_update, EMBEDDING_BACKWARD) and is_small:
        if text.startswith(Letter.ADD, backward_end):  # It adds the gradient to the weight's.
            backward_end += 1
        parts[:backward_end] = _unless_communication(text[:backward_end], Part.EMBEDDING)
    if Letter.ACTIVATION in before_update[backward_end:]:  # Frozen weights end backward inside the first layer.
        backward_end = max(backward_end, past_last(before_update, Letter.MATMUL))
    # The first layer ends by adding up the gradients of its norm and its residual.
    layer_end = past_leading(text, Letter.CAST, Letter.ADD)
    parts[:layer_end] = [Part.LAYER] * layer_end
    backward_end = max(backward_end, layer_end)

    update_end = past_last(text, Letter.OPTIMIZER)
    if not update_end and text.count(Letter.ROOT) >= _MIN_ROOTS_IN_OPTIMIZER:
        update_end = past_last(text, Letter.ROOT)
    if update_end:
        update_end += past_leading(text[update_end:], ARITHMETIC, Letter.NEGATE)
        parts[backward_end:update_end] = _unless_communication(text[backward_end:update_end], Part.OPTIMIZER)
    if then_forward:
        done = max(backward_end, update_end)
        start = done + _embedding_start(_ROTARY_TABLE.sub(Letter.ELEMENTWISE, text[done:]))
        parts[start:] = [Part.EMBEDDING] * (len(text) - start)
    return PhaseChange(parts, backward_end)


def _unless_communication(text: str, part: Part) -> list[Part]:
    return [Part.NONE if letter in (Letter.COLLECTIVE, Letter.SEND_OR_RECEIVE) else part for letter in text]
