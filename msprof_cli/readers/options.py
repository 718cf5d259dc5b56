"""What a caller may ask of a reader."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReadOptions:
    shapes: bool = False
    """Add the model's `SHAPE_COLUMNS` to the work, where the format has them."""
    processes: frozenset[int] | None = None
    """Of a file with several processes, only those at these places in rank order."""
