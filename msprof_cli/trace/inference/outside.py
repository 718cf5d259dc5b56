"""What lies between the last layer of one pass and the first of the next: head, optimizer and embedding."""

import re

from msprof_cli.trace.inference.parts import Part

_FEED_FORWARD = re.compile(r"M[^MNnq]{0,16}X[^MNnq]{0,16}M|G+")
_CONVOLUTION_BETWEEN_MATMULS = re.compile(r"M[^M]{0,16}v[^M]{0,64}M")
# Hugging Face models make their rotary table with one small matmul.
_ROTARY_TABLE = re.compile(r"M(?=[yt]{0,2}w)")
_MOST_EMBEDDING_PROJECTIONS = 4
_MOST_EMBEDDING_BACKWARD_LETTERS = 48
_FEWEST_ROOTS_IN_OPTIMIZER = 8

Painted = tuple[list[Part], int]
"""The part of each letter, and the place where the phase changes."""


def is_foreign(text: str, *, most_mlps: int = 1) -> bool:
    """Whether it holds layers of another kind, such as Mamba's or a U-Net's, of which we know nothing."""
    return len(_FEED_FORWARD.findall(text)) > most_mlps or bool(_CONVOLUTION_BETWEEN_MATMULS.search(text))


def between_passes(text: str, *, backward: bool = False, head: Part = Part.HEAD) -> list[Part]:
    """The head of one pass and the embedding of the next. Either may be absent, as on a pipeline stage."""
    if is_foreign(text):
        return [Part.NONE] * len(text)
    text = _ROTARY_TABLE.sub("e", text)
    head_end = _head_end(text)
    rest = embedding(text[head_end:], backward=backward)
    unplaced = text[head_end : len(text) - rest.count(Part.EMBEDDING)]
    finishing = "ctr/*+e" if "L" in text[:head_end] else "ctr/*"
    after_logits = len(unplaced) - len(unplaced.lstrip(finishing)) if head_end else 0
    return [head] * (head_end + after_logits) + rest[after_logits:]


def _head_end(text: str) -> int:
    text = re.split("[Pv]", text, maxsplit=1)[0]
    final_norm = re.match(r".?(?:[NnT]|t?[p*]?r.{0,4}?q[*/+te]{0,6})", text)
    logits = text.rfind("M") + 1 or (final_norm.end() if final_norm else 0)
    return max(logits, *(text.rfind(letter) + 1 for letter in "SsLlgK")) if logits else 0


def embedding(text: str, *, backward: bool = False) -> list[Part]:
    """From the first lookup on. What comes before that prepares the inputs, and is not the model's."""
    after = max(map(text.rfind, "PO")) + 1
    lookup = re.search(("[iI]" if backward else "i") + "|y*v|M|ec?$", text[after:])
    start = after + lookup.start() if lookup else len(text)
    if len(re.findall("[MGv]", text[start:])) > _MOST_EMBEDDING_PROJECTIONS * (2 if backward else 1):
        start = len(text)
    return [Part.NONE] * start + [Part.EMBEDDING] * (len(text) - start)


def turn(text: str) -> Painted:
    """From the end of forward to the start of backward."""
    if not re.search("[MLl]", text) or is_foreign(text, most_mlps=2):
        return [Part.NONE] * len(text), max(text.find("P"), 0)
    parts = [Part.NONE if letter == "P" else Part.HEAD for letter in text]
    named = re.search("[lsn]", text)
    forward = text[: named.start()] if named else text
    # Autograd begins by filling the loss's gradient with ones, and each projection has two matmuls in backward.
    seed = forward.find("z", max(map(forward.rfind, "LS")) + 1) if re.search("[LS]", forward) else -1
    matmuls = [found.start() for found in re.finditer("M", text)]
    first_gradient = matmuls[len(matmuls) // 3] if len(matmuls) > 2 else -1
    return parts, min(place for place in (len(forward), seed, first_gradient) if place >= 0)


def after_backward(text: str, *, then_forward: bool) -> Painted:
    """The embedding's backward, the optimizer and, with `then_forward`, the next pass's embedding."""
    parts = [Part.NONE] * len(text)
    before_update = re.split("[OP]", text, maxsplit=1)[0]
    backward_end = max(map(before_update.rfind, "Ins")) + 1
    if 0 < backward_end <= _MOST_EMBEDDING_BACKWARD_LETTERS and "I" in before_update:
        backward_end += text[backward_end : backward_end + 1] == "+"
        parts[:backward_end] = [Part.NONE if letter == "c" else Part.EMBEDDING for letter in text[:backward_end]]
    # The first layer ends by adding up the gradients of its norm and its residual.
    adding = len(text) - len(text.lstrip("t+"))
    parts[:adding], backward_end = [Part.LAYER] * adding, max(backward_end, adding)

    update_end = text.rfind("O") + 1
    if not update_end and text.count("q") >= _FEWEST_ROOTS_IN_OPTIMIZER:  # Adam, written out in simple ops.
        update_end = text.rfind("q") + 1
    if update_end:
        update_end = len(text) - len(text[update_end:].lstrip("t*/+e~"))
        update = text[backward_end:update_end]
        parts[backward_end:update_end] = [Part.NONE if letter in "cP" else Part.OPTIMIZER for letter in update]
    if then_forward:
        done = max(backward_end, update_end)
        parts[done:] = embedding(_ROTARY_TABLE.sub("e", text[done:]))
    return parts, backward_end
