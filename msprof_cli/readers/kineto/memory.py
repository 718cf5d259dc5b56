"""The `[memory]` events of a Kineto trace."""

import numpy as np
import pandas as pd

from msprof_cli.readers.legacy.memory import NEVER_FREED, Memory
from msprof_cli.readers.legacy.model import constant_text

_HOST = 0


def kineto_memory(events: pd.DataFrame, work: pd.DataFrame) -> Memory | None:
    """Of the device that has the most work."""
    events = events[(events["device_type"] != _HOST) & (events["size"] != 0)]
    if events.empty:
        return None
    known = events["device"].unique()
    device = next((own for own in work["device"].value_counts().index if own in known), known[0])
    events = events[events["device"] == device].sort_values("start", kind="stable")
    is_relative = bool((events["allocated"] < 0).all())
    allocated = events["size"].cumsum() if is_relative else events["allocated"]
    curve = pd.DataFrame({"time": events["start"], "allocated": allocated, "reserved": events["reserved"]})

    # Addresses are reused, so a block lasts until the next event at its address.
    end = events.groupby("address")["start"].shift(-1, fill_value=NEVER_FREED)
    blocks = events[["start", "size", "thread"]].assign(end=end)[(events["size"] > 0) & (events["address"] >= 0)]
    blocks = blocks.assign(name=constant_text(None, len(blocks)))
    start = int(np.maximum(allocated.iloc[0] - events["size"].iloc[0], 0))
    return Memory(curve.reset_index(drop=True), blocks.reset_index(drop=True), start, is_relative)
