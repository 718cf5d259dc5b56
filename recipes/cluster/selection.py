"""What to take from each rank, and what a worker returns for it."""

from dataclasses import dataclass
from typing import NamedTuple

from .groups import GroupUse
from .links import RankLinks
from .metadata import JobMetadata
from .step_times import StepTime


class Wanted(NamedTuple):
    calls: bool
    links: bool
    step: int | None

    def has_step(self, label: str | None) -> bool:
        """A step is `13` among the step times, and `step13` elsewhere."""
        return self.step is None or label in (str(self.step), f"step{self.step}")


@dataclass
class RankDigest:
    metadata: JobMetadata
    steps: list[StepTime]
    uses: list[GroupUse]
    links: RankLinks
