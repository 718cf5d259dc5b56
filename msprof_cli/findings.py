"""What a recipe has found, and the registry of the rules that find it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from msprof_cli.catalogue import Phrase

if TYPE_CHECKING:
    import pandas as pd

EvidenceT = TypeVar("EvidenceT")
CheckStatus = Literal["pass", "fail", "error"]

# Less of a step than this is within the noise between two runs, so it is not worth a word.
SMALLEST_SHARE = 0.01


@dataclass(frozen=True)
class Cure:
    """What mending a finding would change, in terms that a replay can follow."""

    causes: Sequence[str]
    """The time that goes: causes of idle time, `compute`, `copy`, `transfer` or `peer_wait`."""
    work: "pd.DataFrame | None" = None
    """Only that of the work which has one of these rows' values. With a column `cost_ns`, only so much of it."""
    most_ns: float | None = None
    """No more than this can be won, as where only the growth since a baseline is to be mended."""
    stops_blocking: bool = False
    steps: "pd.DataFrame | None" = None
    """Only in these steps, given by rank and step."""
    other_steps: "pd.DataFrame | None" = None
    """Not in these."""


@dataclass
class Finding:
    kind: str
    ranks: list[int] = field(default_factory=list)
    _: KW_ONLY
    figures: dict[str, Any] = field(default_factory=dict)
    """What its message states."""
    case: str = "says"
    """Which of its kind's sentences in the catalogue is its message."""
    cost_ns: float | None = None
    """The time that it takes of each step. A hang or a wrong value has none."""
    cure: Cure | None = None
    gain_ns: float | None = None
    """How much shorter a step is when it is replayed with the cure. None where that cannot be done."""
    is_bound: bool = False
    """The gain, or without one the cost, is only the most that can be won."""
    places: "pd.DataFrame | None" = None
    """How the cost is spread over the modules."""
    path: str | None = None
    """The path of the module in which it shows."""
    step: int | None = None
    call: str | None = None
    site: str | None = None
    """The line of the user's code that made the call."""
    rows: Sequence[int] = ()
    """The rows of the recipe's own table at which it shows."""
    evidence: list[Phrase] = field(default_factory=list)
    advice: str | None = None
    certain: bool = True
    """Unset where the evidence cannot choose between the ranks named."""
    doubt: Phrase | None = None
    """Why it is not certain, to be said after the message."""
    consequences: list[Phrase] = field(default_factory=list)

    @property
    def statement(self) -> Phrase:
        """Its message as data, for another finding to quote."""
        return Phrase(f"{self.kind}.{self.case}", {"ranks": self.ranks} | self.figures)

    @property
    def message(self) -> str:
        return str(self.statement)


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


@dataclass(frozen=True)
class Check:
    """One verdict of a gate. `error` means that it could not be judged, which is never a pass."""

    name: str
    status: CheckStatus
    message: str
    gates: bool = True
    """Unset for a verdict that is only reported, and leaves the exit status alone."""
