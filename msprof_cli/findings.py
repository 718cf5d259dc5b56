"""What a recipe has found, and the registry of the rules that find it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    import pandas as pd

EvidenceT = TypeVar("EvidenceT")


@dataclass
class Finding:
    kind: str
    ranks: list[int]
    message: str
    _: KW_ONLY
    cost_ns: float | None = None
    """For each step. A hang or a wrong value has none."""
    is_bound: bool = False
    """The cost is only the most that can be won."""
    places: "pd.DataFrame | None" = None
    """How the cost is spread over the modules."""
    path: str | None = None
    """The module. It is the finding's place, with the step, the call and its line in the user's code."""
    step: int | None = None
    call: str | None = None
    site: str | None = None
    rows: Sequence[int] = ()
    """The rows of the recipe's own table at which it shows."""
    evidence: list[str] = field(default_factory=list)
    advice: str | None = None
    certain: bool = True
    """Unset where the evidence cannot choose between the ranks named."""
    doubt: str = ""
    """Why it is not certain, to be said after the message."""
    consequences: list[str] = field(default_factory=list)


Rule = Callable[[EvidenceT], Iterable[Finding]]


class Rules(Generic[EvidenceT]):
    """Small functions that each look at the same evidence. Use an instance as their decorator."""

    def __init__(self) -> None:
        self._rules: list[Rule[EvidenceT]] = []

    def __call__(self, rule: Rule[EvidenceT]) -> Rule[EvidenceT]:
        self._rules.append(rule)
        return rule

    def apply(self, evidence: EvidenceT) -> list[Finding]:
        return [finding for rule in self._rules for finding in rule(evidence)]
