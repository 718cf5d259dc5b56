"""Building many strings at once."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def joined(shape: tuple[int, ...], *parts: Any) -> pa.Array:
    """A string for each cell of `shape`, with the parts end to end.

    A part is one text, a list with a text for each column, numbers that broadcast, or what this function returned.
    """
    columns = []
    for part in parts:
        if isinstance(part, list):
            part = pa.array(part, pa.string()).take(np.tile(np.arange(shape[1]), shape[0]))
        elif not isinstance(part, str | pa.Array):
            part = pa.array(np.broadcast_to(part, shape).ravel()).cast(pa.string())
        columns.append(part)
    return pc.binary_join_element_wise(*columns, "")


def microseconds(nanoseconds: Any) -> pa.Array:
    """Exact decimals, which floats would not give."""
    whole, rest = np.divmod(nanoseconds, 1000)
    return joined(whole.shape, whole, ".", pc.utf8_lpad(joined(rest.shape, rest), 3, "0"))


def concatenated(strings: pa.Array) -> Any:
    """Their bytes, end to end."""
    whole = pc.binary_join(pa.ListArray.from_arrays([0, len(strings)], strings), "")
    return whole[0].as_buffer()
