"""A column of numbers that is built from batches."""

from typing import Any

import numpy as np
import numpy.typing as npt


class GrowingColumn:
    """It grows in place, widens to hold what it is given, and takes no memory while all its values are equal."""

    def __init__(self) -> None:
        self._first: npt.NDArray[Any] = np.empty(0, np.bool_)
        self._bytes = bytearray()
        self._length = 0

    def append(self, values: npt.NDArray[Any]) -> None:
        stored, kind = self._first.dtype, np.promote_types(self._first.dtype, values.dtype)
        self._first = (self._first if self._length else values[:1]).astype(kind)
        if self._bytes and kind != stored:
            self._bytes = bytearray(np.frombuffer(self._bytes, stored).astype(kind).data)
        if not self._bytes and (values != self._first).any():
            self._bytes = bytearray(self._first.data) * self._length
        elif not self._bytes:
            self._length += len(values)
            return
        self._bytes += np.ascontiguousarray(values, kind).data
        self._length += len(values)

    def finished(self) -> npt.NDArray[Any]:
        if self._bytes:
            return np.frombuffer(self._bytes, self._first.dtype)
        return np.broadcast_to(self._first, self._length)
