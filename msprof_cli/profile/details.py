"""A rank's work, summed for each module, op and kernel, with its FLOPs and bytes."""

from dataclasses import dataclass

import numpy as np

from msprof_cli.arrays import (
    Arrays,
    Ints,
    Mask,
    Texts,
    aggregated,
    code_type,
    counts,
    factorize,
    group,
    maxima,
    minima,
    sums,
    take,
)
from msprof_cli.columns import Names
from msprof_cli.profile.model import DETAIL_FIGURES, DETAIL_KEYS, phase_names
from msprof_cli.trace.collectives import collective_names
from msprof_cli.trace.kernels.flaws import Flaws
from msprof_cli.trace.kernels.formulas import STREAMING, OpWork
from msprof_cli.trace.kernels.lookup import Trait, look_up
from msprof_cli.trace.kernels.work import GROUPED_MATMUL, recorded_work
from msprof_cli.trace.marks import LABELLED_KINDS
from msprof_cli.trace.model import NEVER, Kind
from msprof_cli.trace.module_calls import op_calls
from msprof_cli.trace.modules import Modules
from msprof_cli.trace.ops import op_names
from msprof_cli.trace.rank import Rank
from msprof_cli.trace.serving import SERVING_ATTENTION, Batches, with_tokens_from_shapes
from msprof_cli.trace.tree import NO_MODULE_ID

THE_REST = "the rest"
"""The purpose of work in no module that has no other."""

_KIND_NAMES = np.array([kind.name.lower() for kind in Kind], object)


@dataclass(frozen=True)
class Launches:
    """A rank's work, grouped by all that describes it: kernel, op, shapes and types.

    Millions of pieces of work fall into a few thousand groups, so names are looked up once for each group. No module
    is part of it, so it serves both structures.
    """

    group: Ints
    """For each piece of work, its row of `described`."""
    described: Arrays
    saving_ns: Ints
    counted_with: dict[str, Mask]
    """For each count of calls, the pieces of work that it counts."""
    batches: Batches
    """For each step."""


def describe_launches(rank: Rank, flaws: Flaws) -> Launches:
    work, marks, ops = rank.work, rank.attribution.marks, rank.attribution.ops
    names: dict[str, Names] = {
        "op": op_names(marks, ops.outer),
        "inner_op": op_names(marks, ops.inner),
        "kernel": work.name,
        "collective": collective_names(work),
        "flaw": flaws.flaw,
        "op_dtypes": ops.input_dtypes,
        "op_shapes": ops.input_shapes,
        "op_scalars": ops.scalars,
        **work.columns("op_type", "core", "pipe", "input_dtypes", "input_shapes", "output_dtypes", "output_shapes"),
    }
    roles = {"in_optimizer": ops.in_optimizer, "serves_model": rank.is_model_collective}
    launch_group, first = group(work.kind, *roles.values(), *(column.codes for column in names.values()))
    texts = {name: column[first].values() for name, column in names.items()}
    rows = [dict(zip(texts, values, strict=True)) for values in zip(*texts.values(), strict=True)]
    for row, kind in zip(rows, work.kind[first].tolist(), strict=True):
        meaning = look_up(row["kernel"], kind, row["op_type"])
        row["category"] = meaning.category_under(row["inner_op"])
        row["dtype"] = meaning.dtype_given(row["input_dtypes"] or row["op_dtypes"])
        row["work"] = recorded_work(row, row["category"], row["dtype"]) if kind == Kind.COMPUTE else None
    if any(look_up(row["op_type"] or "").has(Trait.EXPERT_EXCHANGE) for row in rows):
        # The experts' rows are then those of a buffer, which the tokens that arrive seldom fill.
        rows = [row | {"work": None} if row["op_type"] == GROUPED_MATMUL else row for row in rows]
    works: list[OpWork | None] = [row["work"] for row in rows]
    described = texts | {
        "kind": _KIND_NAMES[work.kind[first]],
        "category": np.array([row["category"] for row in rows], object),
        "dtype": np.array([row["dtype"] for row in rows], object),
        "shape": np.array([work.shape if work else None for work in works], object),
        "flops": np.array([work.flops if work else 0.0 for work in works]),
        "traffic_bytes": np.array([work.traffic_bytes if work else 0.0 for work in works]),
        **{name: column[first] for name, column in roles.items()},
    }

    # An op's FLOPs and bytes count once for each call, with its main kernel. Its helpers have its shape, and no work.
    inner_call = op_calls(work, ops.inner)
    is_main = np.array([_is_main(row["work"], row["category"]) for row in rows], np.bool_)[launch_group]
    has_its_shapes = ~work.output_shapes.is_null()
    counted_with = {
        "op_calls": _opens_call(op_calls(work, ops.outer)),
        "inner_op_calls": _opens_call(inner_call),
        "work_calls": is_main & _opens_call(np.where(is_main & ~has_its_shapes, inner_call, -1)),
    }
    return Launches(launch_group, described, flaws.saving_ns, counted_with, _batches(rank, described, launch_group))


def _batches(rank: Rank, described: Arrays, launch_group: Ints) -> Batches:
    """Where no label gives a server's tokens, its matmuls do."""
    batches, category = rank.attribution.batches, described["category"]
    serves = any(map(SERVING_ATTENTION.search, described["kernel"][category == "attention"]))
    # An attention's shape is batch, heads, queries, keys and width. One query a request is decoding.
    serves |= any(shape.split(",")[2:3] == ["1"] for shape in described["shape"][category == "attention"] if shape)
    serves &= "attention backward" not in category
    if not serves and not np.isin(rank.kinds, LABELLED_KINDS).any():
        return batches
    shapes = (shape.split(",") if shape else () for shape in np.where(category == "matmul", described["shape"], ""))
    rows = np.array([int(sides[1]) if sides and sides[0] == "1" else 0 for sides in shapes], np.int64)
    return with_tokens_from_shapes(batches, rank.kinds, rank.launch_step, rows[launch_group], serves)


def _is_main(work: OpWork | None, category: str) -> bool:
    return work is not None and (work.family == STREAMING or category.startswith(work.family))


def _opens_call(call: Ints) -> Mask:
    """The first piece of work of each call. Work of no call is a call of its own."""
    first_work = np.full(int(call.max(initial=-1)) + 2, -1, np.int32)
    first_work[call[::-1]] = np.arange(len(call) - 1, -1, -1, dtype=np.int32)
    opens = call < 0
    opens[first_work[first_work >= 0]] = True
    return opens


def detail_rows(rank: Rank, modules: Modules, launches: Launches, step: Ints) -> tuple[Arrays, Ints]:
    """The rank's `details`, and the row of them that each piece of work went to."""
    duration = rank.work.duration
    kind_of_step, kind_names = factorize(rank.kinds)
    step_kind = take(kind_of_step.astype(np.int8), step)
    is_steady = take(rank.is_steady, step, True)
    size_of_step, sizes = factorize(launches.batches.sizes(rank.kinds))
    size = take(size_of_step.astype(code_type(len(sizes))), step)
    detail, first = group(modules.module, modules.backward, step_kind, size, is_steady, launches.group)
    count = len(first)
    rows = {name: column[launches.group[first]] for name, column in launches.described.items()}
    rows |= {name: sums(detail, is_counted, count) for name, is_counted in launches.counted_with.items()}
    rows |= {
        "module": modules.module[first],
        "phase": phase_names(modules.backward[first]),
        "step_kind": take(kind_names, step_kind[first], None),
        "batch": take(sizes, size[first], 0),
        "steady": is_steady[first],
        "calls": counts(detail, count),
        "total_ns": sums(detail, duration, count),
        "saving_ns": sums(detail, launches.saving_ns, count),
        "min_ns": minima(detail, duration, count, NEVER),
        "max_ns": maxima(detail, duration, count, 0),
        "peer_wait_ns": np.zeros(count, np.int64),
        "flops": rows["flops"] * rows["work_calls"],
        "traffic_bytes": rows["traffic_bytes"] * rows["work_calls"],
    }
    rows["purpose"] = _purposes(rows)
    # Rows can differ only in the types of later operands, which a profile does not keep.
    merged, merged_row = aggregated(rows, [key for key in DETAIL_KEYS if key != "rank"], DETAIL_FIGURES)
    return merged, merged_row[detail]


def _purposes(details: Arrays) -> Texts:
    """What the work in no module is for. Null where it has a module."""
    is_update = details["in_optimizer"] | (details["category"] == "optimizer")
    is_backward = (details["phase"] == "backward") | (details["category"] == "attention backward")
    is_training = bool((is_update | is_backward).any())
    purposes = np.full(len(is_update), None, object)
    for row in np.flatnonzero(details["module"] == NO_MODULE_ID).tolist():
        kind, kernel = details["kind"][row], details["kernel"][row]
        # Ascend does not say which way a copy goes, so there the op must.
        is_upload = look_up(kernel).has(Trait.UPLOAD) or (kernel == "MEMCPY_ASYNC" and details["op"][row] == "aten::to")
        reduces = details["collective"][row] in ("all_reduce", "reduce_scatter")
        if reduces and is_training and not details["serves_model"][row]:
            purposes[row] = "gradient communication"
        elif kind == "comm":
            purposes[row] = "other communication"
        elif is_update[row]:
            purposes[row] = "optimizer"
        elif kind == "copy" and is_upload:
            purposes[row] = "input copies"
        else:
            purposes[row] = THE_REST
    return purposes
