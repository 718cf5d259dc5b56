"""What two module names say about each other, token by token. The vocabulary is in names.toml."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import groupby

import numpy as np
from rapidfuzz.distance import Indel
from rapidfuzz.process import cdist

from msprof_cli.arrays import Floats

_WORDS = tomllib.loads(files(__package__).joinpath("names.toml").read_text("utf-8"))
_AFFIXES, _SUFFIXES, _NOUNS = (frozenset(_WORDS[key]) for key in ("affixes", "suffixes", "nouns"))
_ROLES = _NOUNS | frozenset(_WORDS["roles"])
_TOKEN = re.compile(
    rf"(?:{'|'.join(_WORDS['compounds'])})(?![a-z])\d*|\d+[A-Za-z]?(?![a-z])"
    r"|(?:[A-Z]?[a-z]+|[A-Z]+?(?=MoE|[A-Z][a-z])|[A-Z]+)(?:\d+(?![\dDd]|P\b|B\b))?|[^\W\d_]+|\d+"
)
_NUMBERED = re.compile(r"(.*?)(\d+[a-z]?)")
# No real name is longer, and the patterns would be slow on one that is.
_LONGEST_NAME = 200
# The lengths of the affixes that are written in capitals, such as TE, NPU and CUDA.
_CAPITAL_AFFIX_LENGTHS = (2, 3, 4)
# Extra tokens alone cost little: the score then runs from here up to 1.
_INSERTION_BASE = 0.6
# A number on one side only costs just enough for a name with the same number to win.
_LONE_NUMBER_FACTOR = 0.99


@dataclass(frozen=True)
class Name:
    text: str
    tokens: tuple[str, ...]
    """Its words, without affixes and the number at the end. The last is the head noun."""
    number: str
    """The number at its end, as in Conv2d and fc1."""
    ordinal: str
    """The number that --instances adds."""
    is_attribute: bool

    @property
    def roles(self) -> frozenset[str]:
        return _ROLES.intersection(self.tokens[:-1])

    @property
    def signature(self) -> tuple[str, frozenset[str], str]:
        """Names that differ in this are never the same module."""
        return self.tokens[-1], self.roles, self.ordinal

    @property
    def kind(self) -> str:
        return str(_WORDS["kinds"].get(self.tokens[-1], self.tokens[-1]))

    @property
    def is_wrapper(self) -> bool:
        return self.text.partition("#")[0] in _WORDS["wrappers"]

    @property
    def names_a_model(self) -> bool:
        return any(token.rstrip("0123456789") in _WORDS["families"] for token in self.tokens[:-1])


@cache
def parse(text: str) -> Name:
    base, ordinal = re.fullmatch(r"(.*?)(?:#(\d+))?", text, re.DOTALL).groups("")  # type: ignore[union-attr]
    words = [part for word in _TOKEN.findall(base[-_LONGEST_NAME:]) for part in _split_capitals(word)] or [base]
    cut = next((place for place, word in enumerate(words) if place and word in _WORDS["cut_at"]), None)
    words, number = _strip_ending(words[:cut])
    spelled = [token for word in words for token in _WORDS["spellings"].get(word, word).split(" ")]
    tokens = tuple(token for token, _ in groupby(spelled) if token not in _AFFIXES) or tuple(spelled)
    return Name(text, tokens, number, ordinal, base.rpartition(".")[2].islower())


def _split_capitals(word: str) -> list[str]:
    lowered = word.lower()
    if word.isupper():
        for cut in _CAPITAL_AFFIX_LENGTHS:
            if lowered[:cut] in _AFFIXES and lowered[cut:] in _WORDS["acronyms"]:
                return [lowered[:cut], lowered[cut:]]
    return [lowered]


def _strip_ending(words: list[str]) -> tuple[list[str], str]:
    """Take suffixes and numbers off the end, leaving at least one word. Returns the words and the number."""
    number = ""
    while True:
        *front, last = words
        numbered = _NUMBERED.fullmatch(last)
        if front and (last in _SUFFIXES or last in _AFFIXES):
            words = front
        elif numbered and (front or numbered[1]):
            stem, digits = numbered.groups()
            if digits not in _SUFFIXES:
                number = digits + number
            words = front if front and stem in ("", "v") else [*front, stem]
        else:
            return words, number


def similarities(left: Sequence[Name], right: Sequence[Name]) -> Floats:
    """A score from 0 to 1 for each pair of names. They must all share one signature."""
    lengths = [np.array([len(name.tokens) for name in names]) for names in (left, right)]
    edits = cdist([name.tokens for name in left], [name.tokens for name in right], scorer=Indel.distance)
    alike = 1 - edits / np.add.outer(*lengths)
    only_extra_tokens = edits == np.abs(np.subtract.outer(*lengths))
    scores = np.where(only_extra_tokens, _INSERTION_BASE + (1 - _INSERTION_BASE) * alike, alike)

    numbers = [np.array([name.number for name in names]) for names in (left, right)]
    numbered = [number != "" for number in numbers]
    scores[np.logical_xor.outer(*numbered)] *= _LONE_NUMBER_FACTOR
    scores[np.logical_and.outer(*numbered) & (numbers[0][:, None] != numbers[1])] = 0
    # Qwen2Attention is not an Attention, but holds one.
    of_model = [np.array([name.names_a_model for name in names]) for names in (left, right)]
    scores[np.outer(lengths[0] == 1, of_model[1]) | np.outer(of_model[0], lengths[1] == 1)] = 0
    return np.asarray(scores, np.float64)


def rule_out(left: Name, right: Name) -> bool:
    """Whether two names that did not match say so much that their place must not match them either."""
    if left.is_attribute != right.is_attribute:
        return False
    shorter, longer = sorted((left.tokens, right.tokens), key=len)
    if shorter == longer[-1:] and shorter[0] in _WORDS["general"] and left.signature != right.signature:
        return shorter[0] != "norm" and "norm" in longer  # LayerNormLinear is two modules fused.
    # Names that differ only by extra tokens are for the threshold to decide.
    if shorter != longer and Indel.distance(shorter, longer) == len(longer) - len(shorter):
        return True
    if left.kind != right.kind:
        return {left.kind, right.kind} <= _NOUNS
    heads, numbers = {left.tokens[-1], right.tokens[-1]}, {left.number, right.number} - {""}
    roles = (left.roles ^ right.roles) - {*_WORDS["often_unsaid"]}
    return bool(roles) or len(numbers) > 1 or len(heads & _NOUNS) > 1
