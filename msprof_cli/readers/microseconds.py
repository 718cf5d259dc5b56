"""Decimal text in microseconds as exact nanoseconds."""

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from msprof_cli.trace.model import NO_TIME

_PLAIN = r"^-?(\d{1,15}|[0-3]\d{15})(\.\d*)?$"
_SCIENTIFIC = r"^-?\d(\.\d+)?[eE](-\d+|\+?0*(\d|1[0-5]))$"


def parse_microseconds(texts: pa.Array) -> npt.NDArray[np.int64]:
    """`NO_TIME` where the text is not a time."""
    result = np.full(len(texts), NO_TIME)
    plain = _matches(texts, _PLAIN)
    if plain.any():
        chosen = texts.filter(plain)
        parts = pc.split_pattern(
            pc.binary_join_element_wise(chosen, pa.scalar("", chosen.type), pa.scalar(".", chosen.type)), "."
        )
        whole = pc.list_element(parts, 0).cast(pa.int64()).to_numpy()
        digits = pc.ascii_rpad(pc.utf8_slice_codeunits(pc.list_element(parts, 1), 0, 4), 4, "0")
        fraction = (digits.cast(pa.int64()).to_numpy() + 5) // 10
        negative = pc.starts_with(chosen, "-").to_numpy(zero_copy_only=False)
        result[plain] = whole * 1000 + np.where(negative, -fraction, fraction)
    if not plain.all():
        scientific = _matches(texts, _SCIENTIFIC)
        values = texts.filter(scientific).cast(pa.float64()).to_numpy() * 1000
        result[scientific] = np.where(
            np.abs(values) < 4e18, np.rint(values.clip(-4e18, 4e18)).astype(np.int64), NO_TIME
        )
    return result


def _matches(texts: pa.Array, pattern: str) -> npt.NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(texts, pattern).fill_null(False).to_numpy(zero_copy_only=False))
