"""What two module names say about each other, token by token. The vocabulary is in names.toml."""

import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import groupby

import numpy as np
import numpy.typing as npt
from rapidfuzz.distance import Indel
from rapidfuzz.process import cdist

_WORDS = tomllib.loads(files(__package__).joinpath("names.toml").read_text("utf-8"))
_AFFIXES, _SUFFIXES, _NOUNS = (frozenset(_WORDS[key]) for key in ("affixes", "suffixes", "nouns"))
_ROLES = _NOUNS | frozenset(_WORDS["roles"])
_TOKEN = re.compile(
    rf"(?:{'|'.join(_WORDS['compounds'])})(?![a-z])\d*|\d+[A-Za-z]?(?![a-z])"
    r"|(?:[A-Z]?[a-z]+|[A-Z]+?(?=MoE|[A-Z][a-z])|[A-Z]+)(?:\d+(?![\dDd]|P\b|B\b))?|[^\W\d_]+|\d+"
)
_NUMBERED = re.compile(r"(.*?)(\d+[a-z]?)")
_LONGEST_NAME = 200
# Extra tokens alone cost little: the score then runs from here up to 1.
_INSERTION_BASE = 0.6


@dataclass(frozen=True)
class Name:
    text: str
    tokens: tuple[str, ...]
    """Without affixes and the number at the end. The last is the head noun."""
    number: str
    """As in Conv2d and fc1."""
    ordinal: str
    """As --instances adds it."""
    is_attribute: bool

    @property
    def signature(self) -> tuple[str, frozenset[str], str]:
        """Names that differ in this are never the same module."""
        return self.tokens[-1], _ROLES.intersection(self.tokens[:-1]), self.ordinal

    @property
    def kind(self) -> str:
        return str(_WORDS["kinds"].get(self.tokens[-1], self.tokens[-1]))

    @property
    def is_wrapper(self) -> bool:
        return self.text.partition("#")[0] in _WORDS["wrappers"]


@cache
def parse(text: str) -> Name:
    base, ordinal = re.fullmatch(r"(.*?)(?:#(\d+))?", text, re.DOTALL).groups("")  # type: ignore[union-attr]
    words = [part for word in _TOKEN.findall(base[-_LONGEST_NAME:]) for part in _split_capitals(word)] or [base]
    words = words[: next((n for n, word in enumerate(words) if n and word in _WORDS["cut_at"]), None)]
    number = ""
    while True:
        numbered = _NUMBERED.fullmatch(words[-1])
        if len(words) > 1 and (words[-1] in _SUFFIXES or words[-1] in _AFFIXES):
            words.pop()
        elif numbered and (numbered[1] or len(words) > 1):
            number = numbered[2] * (numbered[2] not in _SUFFIXES) + number
            words[-1:] = [numbered[1]] if numbered[1] not in ("", "v") or len(words) == 1 else []
        else:
            break
    spelled = [token for word in words for token in _WORDS["spellings"].get(word, word).split(" ")]
    tokens = tuple(token for token, _ in groupby(spelled) if token not in _AFFIXES) or tuple(spelled)
    return Name(text, tokens, number, ordinal, base.rpartition(".")[2].islower())


def _split_capitals(word: str) -> list[str]:
    lowered = word.lower()
    for cut in (2, 3, 4) if word.isupper() else ():
        if lowered[:cut] in _AFFIXES and lowered[cut:] in _WORDS["acronyms"]:
            return [lowered[:cut], lowered[cut:]]
    return [lowered]


def similarities(left: Sequence[Name], right: Sequence[Name]) -> npt.NDArray[np.float64]:
    """From 0 to 1, for each pair of names that share one signature."""
    lengths = [np.array([len(name.tokens) for name in names]) for names in (left, right)]
    edits = cdist([name.tokens for name in left], [name.tokens for name in right], scorer=Indel.distance)
    alike = 1 - edits / np.add.outer(*lengths)
    only_extra_tokens = edits == np.abs(np.subtract.outer(*lengths))
    scores = np.where(only_extra_tokens, _INSERTION_BASE + (1 - _INSERTION_BASE) * alike, alike)

    numbers = [np.array([name.number for name in names]) for names in (left, right)]
    numbered = [number != "" for number in numbers]
    scores[np.logical_xor.outer(*numbered)] *= 0.99
    scores[np.logical_and.outer(*numbered) & (numbers[0][:, None] != numbers[1])] = 0
    of_model = [np.array([_names_a_model(name) for name in names]) for names in (left, right)]
    scores[np.outer(lengths[0] == 1, of_model[1]) | np.outer(of_model[0], lengths[1] == 1)] = 0
    return np.asarray(scores, np.float64)


def _names_a_model(name: Name) -> bool:
    return any(token.rstrip("0123456789") in _WORDS["families"] for token in name.tokens[:-1])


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
    roles = (left.signature[1] ^ right.signature[1]) - {*_WORDS["often_unsaid"]}
    return bool(roles) or len(numbers) > 1 or len(heads & _NOUNS) > 1


def without_vendor(text: str) -> str:
    """Equal for names that match by `rule`."""
    name = parse(text)
    return " ".join((*name.tokens, name.number, name.ordinal))
