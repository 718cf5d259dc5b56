"""What a kernel's name means, by the rules in rules.toml.

`look_up("nvjet_tst_128x256")` has the category "matmul", the role `Letter.MATMUL` and the type "bf16".
"""

import re
import tomllib
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cache, cached_property, lru_cache
from importlib.resources import files
from typing import Any

from msprof_cli.spelling import MAX_NAME_CHARS, MAX_SIGNATURE_CHARS, function_name, gist
from msprof_cli.trace.kernels.letters import Letter
from msprof_cli.trace.model import Kind

COMMUNICATION = "communication"
COPY = "copy"
OTHER = "other"
CACHED_NAMES = 1 << 16  # Above the 50,000 distinct names of a large compiled model, so that none is read twice.
_MAX_ROLE_CHARS = 1500  # Patterns of roles take quadratic time, and the word that decides comes early.


class Trait(StrEnum):
    """A yes or no about a kernel. Each has a pattern in rules.toml, which says what it means."""

    UPLOAD = auto()
    HOST_LINK = auto()
    ROCM_COPY = auto()
    HCCL_SUFFIX = auto()
    EXPERT_EXCHANGE = auto()
    MAY_FUSE_COLLECTIVE = auto()
    FUSED_COLLECTIVE_TWIN = auto()


@dataclass(frozen=True)
class KernelMeaning:
    """Each answer is worked out when it is first asked for. On Ascend the op type decides, and not the name."""

    name: str
    kind: int
    op_type: str | None

    @cached_property
    def category(self) -> str:
        if self.kind != Kind.COMPUTE:
            return COMMUNICATION if self.kind == Kind.COMM else COPY
        if self.op_type:
            category = _category_of_word(self.op_type)
        else:
            category = _category_of_word(self._function) or _first_fit("categories", self._signature)
            if category == "layout" and _fits("triton_fusion", self._function):
                category = _category_of_fusion(self._function)
            if category == "elementwise":
                category = _first_fit("inside_elementwise", self._signature) or category
        if category == "optimizer" and _fits("foreach_copy", self.op_type or self._signature):
            return "layout"
        return category or OTHER

    def category_under(self, op: str | None) -> str:
        """The category, given the op that launched the kernel. The op is the last resort."""
        if op and self.category == "optimizer" and _fits("foreach_copy", op):
            return "layout"
        op_category = _category_of_word(op) if op and "::" in op else None
        if self.category == "matmul" and op_category == "convolution":
            return op_category  # cuDNN and MIOpen run many convolutions as plain GEMMs.
        return op_category if op_category and self.category == OTHER else self.category

    @cached_property
    def role(self) -> Letter:
        """Its letter in the text from which a model's layers are inferred."""
        word = (self.op_type or gist(self.name))[:MAX_NAME_CHARS]
        role = None
        if self.kind == Kind.COMPUTE:
            role = _first_fit("triton_role" if _fits("triton_fusion", word) else "role_by_name", word)
        # An attention kernel's template arguments name its options and epilogue, and would pass for a helper's name.
        if not self.op_type and self.category != "attention":
            word += f" {self.name[:_MAX_ROLE_CHARS]}"
        role = role or _first_fit(f"role_in_{self.category}", word)
        return Letter[role or _rules()["usual_role"].get(self.category, "UNKNOWN")]

    @cached_property
    def simple_op(self) -> Letter:
        """Its letter in the text in which unfused runs are looked for."""
        letter = _rules()["simple_op_by_category"].get(self.category)
        if self.category in _rules()["small_categories"]:
            letter = _first_fit("simple_op", (self.op_type or self.name)[:MAX_SIGNATURE_CHARS])
        return Letter[letter or "UNKNOWN"]

    @cached_property
    def dtype(self) -> str | None:
        """The type of its operands, where the name gives it."""
        return _first_fit("dtypes", self.name[:MAX_NAME_CHARS])

    def dtype_given(self, recorded: str | None) -> str | None:
        """The type of its first operand. What the capture recorded outranks the name."""
        return recorded_dtype(recorded) if recorded else self.dtype

    @cached_property
    def collective(self) -> str | None:
        """The collective that a communication kernel's name states, such as all_reduce."""
        return _first_fit("collectives", self._function)

    @property
    def is_communication(self) -> bool:
        return _fits("communication", self._function) and not _fits("fused_communication", self._function)

    @property
    def carries_collective(self) -> bool:
        """Whether it is a kernel through which HCCL runs a collective, though Ascend lists it as compute."""
        if self.name.endswith("AivKernel"):
            return True
        may_carry = self.name.endswith("AicpuKernel") or self.name.startswith("aiv_")
        return may_carry and (self.collective is not None or self.name.lower().startswith(("hccl", "hcom")))

    @property
    def is_for_decode(self) -> bool:
        return _fits("decode", self.op_type or self._function)

    def has(self, trait: Trait) -> bool:
        return bool(_patterns("traits")[trait].search(self.name))

    @cached_property
    def _function(self) -> str:
        return function_name(self.name)

    @property
    def _signature(self) -> str:
        return self.name[:MAX_SIGNATURE_CHARS]


_cached_meaning = lru_cache(maxsize=CACHED_NAMES)(KernelMeaning)


def look_up(name: str, kind: int = Kind.COMPUTE, op_type: str | None = None) -> KernelMeaning:
    return _cached_meaning(name, kind, op_type)


def category_names() -> list[str]:
    return [*_rules()["categories"], COMMUNICATION, COPY, OTHER]


@lru_cache(maxsize=CACHED_NAMES)
def recorded_dtype(dtypes: str) -> str | None:
    """Our name for the first type in a recorded list, such as "bf16" for `DT_BF16;FLOAT`."""
    first = dtypes.split(";")[0].strip().lower().removeprefix("dt_").removeprefix("c10::")
    if "float8" in first:
        return "fp8"
    return next((dtype for dtype, spellings in _rules()["dtype_spellings"].items() if first in spellings), None)


@lru_cache(maxsize=CACHED_NAMES)
def _category_of_word(word: str) -> str | None:
    """Many kernels share one function, op type or op."""
    return _first_fit("categories", word[:MAX_NAME_CHARS])


def _category_of_fusion(name: str) -> str:
    if _fits("triton_layout", name):
        return "layout"
    fitting = (key for key, pattern in _patterns("categories").items() if pattern.search(name.lower()))
    return next(key for key in fitting if key not in ("layout", "cast"))


@cache
def _rules() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("rules.toml").read_text("utf-8"))


@cache
def _patterns(section: str) -> dict[str, re.Pattern[str]]:
    return {key: re.compile(pattern.replace("\n", "")) for key, pattern in _rules().get(section, {}).items()}


def _fits(test: str, text: str) -> bool:
    return bool(_patterns("tests")[test].search(text.lower()))


def _first_fit(section: str, text: str) -> str | None:
    lowered = text.lower()
    return next((key for key, pattern in _patterns(section).items() if pattern.search(lowered)), None)
