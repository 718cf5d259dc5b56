"""A table of measured times, with a row for each run of a matmul, an attention or an MLP of experts."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from msprof_cli.errors import InputError
from msprof_cli.readers.files import decode, read_head
from msprof_cli.readers.tables import Cells, TableLayout
from msprof_cli.simulator.cost.demand import AttentionShape, Demand, attention_demand, matmul_demand, moe_demand
from msprof_cli.simulator.cost.estimates import LONGEST_KERNEL_NS
from msprof_cli.simulator.kernel import DTYPES, dtype_named
from msprof_cli.trace.kernels.formulas import FORWARD_PRODUCTS, attention_flops

_SIZES = {
    "matmul": ("m", "n", "k"),
    "attention": ("batch", "query_length", "kv_length", "heads", "kv_heads", "head_size"),
    "moe": ("m", "n", "k", "experts", "top_k"),
}
_SIZE_COLUMNS = list(dict.fromkeys(column for columns in _SIZES.values() for column in columns))
_REQUIRED = "op", "dtype", "time_us"
_LAYOUT = TableLayout(
    {column: (column.replace("_", ""),) for column in (*_REQUIRED, *_SIZE_COLUMNS)},
    {column: column for column in _REQUIRED},
    "a table of times",
)
_DTYPES = "bf16", "fp16", "fp32", "fp8", "int8"
_LARGEST_SIZE = 10**9  # No real kernel has such a side, so it is a slip.
_QUOTED_LETTERS = 40  # Enough of a bad cell to find it in the file.
_REMEDY = "Correct or remove that row; docs/simulate.md describes the table."


class TimedOp(NamedTuple):
    op: str
    sizes: str
    demand: Demand
    ns: int


def is_timings(path: Path) -> bool:
    """The profiler's own tables have no two of these headings."""
    return path.is_file() and _LAYOUT.find_header(decode(read_head(path)).partition("\0")[0]) is not None


def read_timings(path: Path) -> list[TimedOp]:
    cells = _LAYOUT.read(path)
    if not len(cells.lines):
        raise InputError(path, "it has no row of times", "Add a row for each measurement, under the header.")
    cells = _without_thousands_marks(cells)
    numbers = {column: cells.numbers(column).tolist() for column in (*_SIZE_COLUMNS, "time_us")}
    timings = []
    texts = {column: cells.texts(column) for column in cells.columns}
    for at, line in enumerate(cells.lines):
        row_texts = {column: values[at] for column, values in texts.items()}
        try:
            timings.append(_timing(row_texts, {column: values[at] for column, values in numbers.items()}))
        except ValueError as error:
            raise InputError(path, f"in line {line}, {error}", _REMEDY) from error
    return timings


def _without_thousands_marks(cells: Cells) -> Cells:
    """Sizes are whole, so 4,096 or 4.096 shows that the mark groups thousands. 128.000 shows nothing."""
    sizes = {column: cells.texts(column) for column in _SIZE_COLUMNS}
    grouped = {text for texts in sizes.values() for text in texts if re.fullmatch(r"[1-9]\d{0,2}([,.]\d{3})+", text)}
    if all(text.endswith("000") for text in grouped):
        return cells
    plain = {text: re.sub("[,.]", "", text) for text in grouped}
    columns = {column: pa.array([plain.get(text, text) for text in texts]) for column, texts in sizes.items()}
    return replace(cells, columns=cells.columns | columns)


def _timing(texts: Mapping[str, str], numbers: Mapping[str, float]) -> TimedOp:
    def fault(column: str, wanted: str) -> ValueError:
        given = repr(texts[column][:_QUOTED_LETTERS]) if texts[column] else "empty"
        return ValueError(f"{column} must be {wanted}, but is {given}")

    op, dtype = texts["op"].lower(), dtype_named(texts["dtype"])
    if op not in _SIZES:
        raise fault("op", f"one of {', '.join(_SIZES)}")
    if dtype not in _DTYPES:
        raise fault("dtype", f"one of {', '.join(_DTYPES)}")
    if not 1 <= numbers["time_us"] * 1000 <= LONGEST_KERNEL_NS:
        raise fault("time_us", "a number of microseconds, from 0.001 to a day")
    # A matmul may have a batch too.
    columns = ("batch", *_SIZES[op]) if op == "matmul" and texts["batch"] else _SIZES[op]
    for column in columns:
        if not 1 <= numbers[column] <= _LARGEST_SIZE or numbers[column] % 1:
            raise fault(column, f"a whole number from 1 to {_LARGEST_SIZE:,}")
    sizes = {column: int(numbers[column]) for column in columns}
    for part, whole in (("top_k", "experts"), ("kv_heads", "heads")):
        if sizes.get(part, 0) > sizes.get(whole, math.inf):
            raise fault(part, f"at most {whole}")
    demand = _DEMANDS[op](dtype, **sizes)
    spelled = " ".join(f"{column}={size}" for column, size in sizes.items())
    return TimedOp(op, spelled, demand, round(numbers["time_us"] * 1000))


def _matmul(dtype: str, m: int, n: int, k: int, batch: int = 1) -> Demand:
    """The result of 8-bit operands has 16 bits."""
    width = DTYPES[dtype].width
    return matmul_demand(dtype, (batch, m, n, k), batch * (width * (m + n) * k + max(2, width) * m * n))


def _attention(
    dtype: str, batch: int, query_length: int, kv_length: int, heads: int, kv_heads: int, head_size: int
) -> Demand:
    """A prefill, whose lengths are equal, is taken to be causal."""
    causal = query_length == kv_length > 1
    shape = AttentionShape(batch, heads, kv_heads, query_length, kv_length, head_size, causal)
    query, key = batch * heads * query_length * head_size, batch * kv_heads * kv_length * head_size
    flops = attention_flops(FORWARD_PRODUCTS, query, kv_length, causal=causal)
    return attention_demand(dtype, shape, flops, 2 * (query + key) * DTYPES[dtype].width, training=False)


_DEMANDS: dict[str, Callable[..., Demand]] = {"matmul": _matmul, "attention": _attention, "moe": moe_demand}
