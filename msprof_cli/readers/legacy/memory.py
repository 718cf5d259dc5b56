"""What a capture tells of one device's memory. Sizes are bytes, and times are the host's."""

from dataclasses import dataclass, field

import pandas as pd

NEVER_FREED = 2**62


@dataclass(frozen=True)
class Memory:
    curve: pd.DataFrame
    """PyTorch's allocator after each event, in order: time, allocated and reserved (-1 if unknown)."""
    blocks: pd.DataFrame
    """Each allocation that was recorded: start, end, size, thread (-1 if unknown) and the op's name, if stated."""
    start_bytes: int
    is_relative: bool = False
    """The file has no totals, so the curve starts at 0."""
    process_bytes: int | None = None
    components: dict[str, int] = field(default_factory=dict)
    """The most that each library reserved outside the allocator."""
