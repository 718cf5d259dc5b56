"""Rewriting a text, letter for letter, so that an unusual layer reads as a plain one.

A LoRA adapter's "matmul, matmul, scale, add" becomes four helpers of the projection before it. A mixer's convolution,
scan and all between them become one core. What projects the scale and shift of an adaptive norm becomes arithmetic.
"""

import re

from msprof_cli.trace.kernels.letters import (
    COLLECTIVES,
    CONVOLUTIONS,
    MATMULS,
    MIXERS,
    Letter,
    any_of,
    none_of,
    up_to,
    within,
)

_MAX_INNER_PROJECTIONS = 2  # Between its convolution and its scan, Mamba projects the state's inputs and the time step.
# The rest count kernels, and also keep a search from taking quadratic time.
_MAX_HELPERS = 4  # Casts, dropout and split-K sums part an adapter's matmuls.
_MAX_BEFORE_CONVOLUTION = 16  # A mixer only splits and pads between its projection and its convolution.
_MAX_INSIDE_MIXER = 64  # Gates and norms in simple ops part a mixer's own kernels.
_MAX_GATE_TO_OUTPUT = 48  # A gated norm in simple ops takes a dozen kernels, and its backward three times as many.
_MAX_OUTPUT_TO_NORM = 10  # A collective, the residual add, and the casts and scalings that open a norm in simple ops.

_HELPERS = up_to(_MAX_HELPERS, any_of(Letter.CAST, Letter.DROPOUT, Letter.SPLIT_K_SUM, Letter.ELEMENTWISE))
_CASTS = f"{Letter.CAST}?"
_ADAPTER = re.compile(
    f"{Letter.MATMUL}({_HELPERS}(?:{Letter.MATMUL}{_HELPERS}){{2}}{Letter.MULTIPLY}{Letter.ADD}{_CASTS})"
)
# Two gradients for each of its matmuls, or one fewer in the first layer, and then one for the frozen projection.
_ADAPTER_BACKWARD = re.compile(
    f"({_CASTS}{_CASTS}{Letter.MULTIPLY}(?:{Letter.MATMUL}{_HELPERS}){{4}}{Letter.ADD}?){Letter.MATMUL}"
)

# After a scaled residual or another modulation, an activation is that of the time step's embedding.
_MODULATION = re.compile(
    f"{Letter.MULTIPLY}{_CASTS}{Letter.ADD}{any_of(Letter.CAST, Letter.LAYOUT)}?"
    f"({Letter.ACTIVATION}{_CASTS}{Letter.MATMUL})(?={_CASTS}{Letter.NORM})"
)
_MODULATION_BACKWARD = re.compile(
    f"{Letter.NORM_BACKWARD}{Letter.ADD}?{Letter.LAYOUT}({Letter.MATMUL}{{2}}{Letter.REDUCTION}?{Letter.ACTIVATION})"
)

_IN_MIXER = none_of(MATMULS, CONVOLUTIONS, MIXERS)
_GAP = up_to(_MAX_INSIDE_MIXER, _IN_MIXER) + "+"
_FUSED_MIXER = re.compile(
    f"((?:{Letter.CONVOLUTION}+{_GAP}(?:{Letter.MATMUL}{_GAP}){{0,{_MAX_INNER_PROJECTIONS}}})?"
    f"{any_of(MIXERS)}(?:{_GAP}{any_of(MIXERS)})*+"
    f"(?:{_GAP}(?:{Letter.MATMUL}{_GAP}){{0,{2 * _MAX_INNER_PROJECTIONS}}}{Letter.CONVOLUTION_BACKWARD}+)?)"
)

# With no kernel named as a scan, a mixer shows by a convolution straight after a projection.
_AFTER_PROJECTION = Letter.MATMUL + up_to(
    _MAX_BEFORE_CONVOLUTION, none_of(MATMULS, CONVOLUTIONS, Letter.NORM, Letter.NORM_BACKWARD, Letter.ADD)
)
_NEVER_IN_SCAN = Letter.ATTENTION + Letter.ATTENTION_BACKWARD + Letter.LOSS + Letter.OPTIMIZER + Letter.SINE
_ANY_SCAN = none_of(CONVOLUTIONS, _NEVER_IN_SCAN) + "*?"
_GATES = Letter.ACTIVATION + Letter.NORM + Letter.NORM_BACKWARD
_GATE_TO_OUTPUT = (
    any_of(_GATES) + up_to(_MAX_GATE_TO_OUTPUT, none_of(MATMULS, CONVOLUTIONS, _GATES)) + "+" + Letter.MATMUL
)
_RESIDUAL = up_to(
    _MAX_OUTPUT_TO_NORM, any_of(COLLECTIVES, Letter.SPLIT_K_SUM, Letter.CAST, Letter.ADD, Letter.MULTIPLY)
)
_NEXT_NORM = any_of(Letter.NORM, Letter.NORM_BACKWARD, Letter.POWER, Letter.TRITON_REDUCTION)
_DECAY = within(_MAX_INSIDE_MIXER, none_of(CONVOLUTIONS), Letter.EXP)
_WRITTEN_OUT_MIXER = re.compile(
    f"{_AFTER_PROJECTION}({Letter.CONVOLUTION}+(?={_DECAY}){_ANY_SCAN})(?={_GATE_TO_OUTPUT}{_RESIDUAL}{_NEXT_NORM})"
)
# Read from right to left, it has two gradients for its output's projection.
_WRITTEN_OUT_MIXER_BACKWARD = re.compile(
    f"{_AFTER_PROJECTION}({Letter.CONVOLUTION_BACKWARD}+{_ANY_SCAN})"
    f"(?={_GATE_TO_OUTPUT}{Letter.MATMUL}?{_RESIDUAL}{_NEXT_NORM})"
)
# A short convolution may also be all that mixes, between two gates.
_GATED_CONVOLUTION = re.compile(
    f"{Letter.MATMUL}{Letter.MULTIPLY}({Letter.CONVOLUTION})(?={Letter.MULTIPLY}{Letter.LAYOUT}?{Letter.MATMUL})"
)
_GATED_CONVOLUTION_BACKWARD = re.compile(
    f"{Letter.MULTIPLY}{{2}}{Letter.LAYOUT}?({Letter.CONVOLUTION_BACKWARD}+)(?={Letter.MULTIPLY}{{2}})"
)


def as_plain_layers(text: str) -> str:
    """Backward's patterns are weaker signs, so each is tried only where its forward twin was found."""
    for forward, backward, letter in (
        (_ADAPTER, _ADAPTER_BACKWARD, Letter.ADAPTER),
        (_MODULATION, _MODULATION_BACKWARD, Letter.ELEMENTWISE),
    ):
        if (plain := _rewrite(forward, letter, text)) != text:
            text = _rewrite(backward, letter, plain)
    return _with_mixers_as_cores(text)


def _with_mixers_as_cores(text: str) -> str:
    if Letter.MIXER in text or Letter.MIXER_BACKWARD in text:
        return _FUSED_MIXER.sub(_as_one_core, text)
    if Letter.CONVOLUTION not in text:
        return text
    if (plain := _rewrite(_GATED_CONVOLUTION, Letter.MIXER, text)) != text:
        return _rewrite(_GATED_CONVOLUTION_BACKWARD, Letter.MIXER_BACKWARD, plain)
    if (plain := _rewrite(_WRITTEN_OUT_MIXER, Letter.MIXER, text)) != text:
        return _rewrite(_WRITTEN_OUT_MIXER_BACKWARD, Letter.MIXER_BACKWARD, plain[::-1])[::-1]
    return text


def _as_one_core(mixer: re.Match[str]) -> str:
    """A mixer's backward runs some of its forward kernels again."""
    letter = Letter.MIXER_BACKWARD if Letter.MIXER_BACKWARD in mixer[0] else Letter.MIXER
    return letter * len(mixer[0])


def _rewrite(pattern: re.Pattern[str], letter: Letter, text: str) -> str:
    """Each letter in the pattern's one group becomes that letter."""

    def rewritten(match: re.Match[str]) -> str:
        before, after = text[match.start() : match.start(1)], text[match.end(1) : match.end()]
        return before + letter * len(match[1]) + after

    return pattern.sub(rewritten, text)
