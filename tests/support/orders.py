"""Kernels in a given order, written as words: "matmul cast*3 softmax" is five kernels."""

import numpy as np

from msprof_cli.columns import Names
from msprof_cli.trace.kernels.letters import Letter
from msprof_cli.trace.model import Work

# The Ascend op type of each word that is not an op type itself.
OP_TYPES = {
    "lookup": "GatherV2",
    "norm": "RmsNorm",
    "norm_backward": "RmsNormGrad",
    "attention": "FlashAttentionScore",
    "attention_backward": "FlashAttentionScoreGrad",
    "activation": "Gelu",
    "loss": "CrossEntropyLoss",
    "sample": "ArgMaxV2",
    "optimizer": "ApplyAdamW",
}


def words_of(order):
    counted = (word.partition("*") for word in order.split())
    return [word for word, _, count in counted for _ in range(int(count or 1))]


def letters_of(order):
    return "".join(Letter[word.upper()] for word in words_of(order))


def work_of(order, duration=10, **columns):
    """The kernels run one after another, from time 0."""
    names = Names.of(OP_TYPES.get(word, word) for word in words_of(order))
    duration = np.broadcast_to(duration, len(names))
    end = np.cumsum(duration)
    return Work(name=names, op_type=names, start=end - duration, end=end).replace(**columns)
