"""A rank's work, summed for each module, op and kernel."""

from typing import Any

import numpy as np
import pandas as pd

from msprof_cli.arrays import Ints, aggregated, counts, group, maxima, minima, sums, take
from msprof_cli.profile.model import DETAIL_FIGURES, DETAIL_KEYS, PHASES
from msprof_cli.profile.unplaced import purposes
from msprof_cli.profile.work import work_columns
from msprof_cli.trace.attribution import Attribution
from msprof_cli.trace.kernels.flaws import Flaws
from msprof_cli.trace.kernels.lookup import KernelMeaning, look_up
from msprof_cli.trace.model import Kind, Work
from msprof_cli.trace.module_calls import op_calls
from msprof_cli.trace.ops import op_names

_KIND_NAMES = np.array([kind.name.lower() for kind in Kind], object)


def detail_rows(work: Work, found: Attribution, duration: Ints, flaws: Flaws) -> tuple[pd.DataFrame, Ints]:
    """The profile's `details`, and the row of it that each piece of work went to."""
    module, backward, ops = found.module, found.backward, found.ops
    kind = work.kind
    texts: dict[str, Any] = {
        "op": op_names(found.marks, ops.outer),
        "inner_op": op_names(found.marks, ops.inner),
        "kernel": work.name,
        "op_type": work.op_type,
        "core": work.core,
        "flaw": flaws.flaw,
        "own_dtypes": work.input_dtypes,
        "op_dtypes": ops.input_dtypes,
        "op_shapes": ops.input_shapes,
        "op_scalars": ops.scalars,
        **work.columns("input_shapes", "output_shapes", "output_dtypes", "pipe"),
    }
    kind_names, step_kind = np.unique(found.kinds, return_inverse=True)
    step_kind = take(step_kind.astype(np.int8), found.step)
    detail, first = group(module, backward, kind, step_kind, ops.in_optimizer, *(text.codes for text in texts.values()))
    count = len(first)
    row = {name: take(np.array(text.texts, object), text.codes[first], None) for name, text in texts.items()}
    meanings = list(map(look_up, row["kernel"], kind[first].tolist(), row["op_type"]))
    dtypes = zip(meanings, row["own_dtypes"], row.pop("op_dtypes"), strict=True)
    inner_calls = op_calls(work, ops.inner)
    row |= {
        "module": module[first],
        "phase": PHASES[backward[first].astype(np.int8)],
        "step_kind": take(kind_names, step_kind[first], None),
        "kind": _KIND_NAMES[kind[first]],
        "category": np.array(list(map(KernelMeaning.category_under, meanings, row["inner_op"])), object),
        "dtype": np.array([meaning.dtype_given(own or of_op) for meaning, own, of_op in dtypes], object),
        "calls": counts(detail, count),
        "total_ns": sums(detail, duration, count),
        "saving_ns": sums(detail, flaws.saving_ns, count),
        "min_ns": minima(detail, duration, count, np.iinfo(np.int64).max),
        "max_ns": maxima(detail, duration, count, 0),
        "op_calls": _op_calls(op_calls(work, ops.outer), detail, count),
        "inner_op_calls": _op_calls(inner_calls, detail, count),
        **dict.fromkeys(("rank", "peer_wait_ns"), np.zeros(count, np.int64)),
    }
    row |= work_columns(row, detail, inner_calls)
    row["purpose"] = purposes(row, ops.in_optimizer[first])
    # Rows can differ only in the types of later operands, which the profile does not keep.
    merged, same = aggregated(row, DETAIL_KEYS, DETAIL_FIGURES)
    return pd.DataFrame(merged), same[detail]


def _op_calls(op: Ints, detail: Ints, count: int) -> Ints:
    """Each call of an op counts once, with its first piece of work. Work with no op counts as a call of its own."""
    first_detail = np.full(int(op.max(initial=-1)) + 2, -1, np.int32)
    first_detail[op[::-1]] = detail[::-1]
    return counts(first_detail[:-1], count) + counts(detail[op < 0], count)
