"""The alphabet in which a run of kernels is a text, so that rules about their order can be regular expressions.

A norm, a matmul, attention and another matmul are the text "NMAM". No rule spells a letter out: "up to 24 kernels
that are no matmul" is `up_to(24, none_of(MATMULS))`. Several letters joined by `+` are a set, such as `MATMULS`.
"""

from enum import StrEnum


class Letter(StrEnum):
    """No value may have a meaning of its own in a regular expression."""

    MATMUL = "M"
    EXPERT_MATMUL = "G"
    FUSED_MLP = "F"
    SPLIT_K_SUM = "k"  # The second half of a split-K matmul.
    ADAPTER = "k"  # It too belongs to the matmul before it, so the two share a letter.
    ATTENTION = "A"
    ATTENTION_BACKWARD = "B"
    ATTENTION_HELPER = "a"
    MIXER = "Z"  # A scan or a delta rule, which stands in attention's place.
    MIXER_BACKWARD = "Y"
    ROTARY_OR_CACHE = "o"
    NORM = "N"
    NORM_BACKWARD = "n"
    TRITON_REDUCTION = "T"  # Its name says no more, but it is often a norm.
    ACTIVATION = "X"
    SOFTMAX = "S"
    SOFTMAX_BACKWARD = "s"
    LOSS = "L"
    LOSS_BACKWARD = "l"
    CHOOSE_EXPERTS = "K"
    MOVE_TOKENS = "R"  # To the experts, or back.
    SAMPLE = "g"
    OPTIMIZER = "O"
    LOOKUP = "i"
    SCATTER = "I"  # Also the backward of a lookup.
    CONVOLUTION = "v"
    CONVOLUTION_BACKWARD = "V"
    COLLECTIVE = "c"
    COLLECTIVE_WITH_NORM = "C"
    SEND_OR_RECEIVE = "P"
    ADD = "u"
    MULTIPLY = "m"
    DIVIDE = "/"
    NEGATE = "~"
    POWER = "p"
    ROOT = "q"
    EXP = "x"
    SINE = "w"  # Or cosine.
    REDUCTION = "r"
    CAST = "t"
    LAYOUT = "y"
    FILL = "z"
    QUANTIZE = "Q"
    DROPOUT = "d"
    ELEMENTWISE = "e"  # Any that has no letter of its own.
    UNKNOWN = "_"
    # Only unfused runs need these told apart from the broader letters above.
    MEAN = "E"
    MAXIMUM = "H"
    SUBTRACT = "U"  # On GPUs this is an addition.
    TANH = "h"
    CONCAT = "j"
    MASK = "f"


MATMULS = Letter.MATMUL + Letter.EXPERT_MATMUL + Letter.FUSED_MLP
NORMS = Letter.NORM + Letter.NORM_BACKWARD + Letter.TRITON_REDUCTION
# A norm that is written out in simple ops has exactly one root.
SIGNS_OF_FORWARD_NORM = Letter.NORM + Letter.TRITON_REDUCTION + Letter.ROOT
LOSSES = Letter.LOSS + Letter.LOSS_BACKWARD
MIXERS = Letter.MIXER + Letter.MIXER_BACKWARD
CONVOLUTIONS = Letter.CONVOLUTION + Letter.CONVOLUTION_BACKWARD
EMBEDDING_BACKWARD = Letter.SCATTER + Letter.CONVOLUTION_BACKWARD
ONLY_IN_BACKWARD = Letter.ATTENTION_BACKWARD + Letter.MIXER_BACKWARD + Letter.CONVOLUTION_BACKWARD
ONLY_IN_BACKWARD += Letter.LOSS_BACKWARD + Letter.NORM_BACKWARD + Letter.SOFTMAX_BACKWARD
ROUTING = Letter.CHOOSE_EXPERTS + Letter.MOVE_TOKENS
COLLECTIVES = Letter.COLLECTIVE + Letter.COLLECTIVE_WITH_NORM
SCALING = Letter.MULTIPLY + Letter.DIVIDE
ARITHMETIC = SCALING + Letter.ADD + Letter.CAST + Letter.ELEMENTWISE


def any_of(*letters: str) -> str:
    """The pattern of one kernel that has one of these letters."""
    return f"[{''.join(letters)}]"


def none_of(*letters: str) -> str:
    """The pattern of one kernel that has none of these letters."""
    return f"[^{''.join(letters)}]"


def up_to(count: int, kernel: str) -> str:
    """The pattern of at most `count` such kernels, as many as there are."""
    return f"{kernel}{{0,{count}}}"


def within(count: int, skipped: str, wanted: str) -> str:
    """The pattern of the nearest `wanted`, with at most `count` kernels like `skipped` before it."""
    return f"{up_to(count, skipped)}?{wanted}"


def has_any(text: str, *letters: str) -> bool:
    return any(letter in text for letter in "".join(letters))


def past_last(text: str, *letters: str) -> int:
    """The place after the last kernel that has one of these letters, or 0 if there is none."""
    return max(map(text.rfind, "".join(letters))) + 1


def past_leading(text: str, *letters: str) -> int:
    """How many kernels at the start of the text have one of these letters."""
    return len(text) - len(text.lstrip("".join(letters)))


def first_of(text: str, *letters: str) -> int:
    """The place of the first kernel that has one of these letters, or the end of the text if there is none."""
    return min((text.index(letter) for letter in "".join(letters) if letter in text), default=len(text))
