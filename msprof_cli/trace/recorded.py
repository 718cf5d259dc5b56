"""What a capture recorded of each piece of work. Inference is checked against it, and never overwrites it."""

from dataclasses import dataclass

import numpy as np

from msprof_cli.arrays import Floats, Ints, Mask, group, take
from msprof_cli.columns import Names
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.kernels.work import recorded_work
from msprof_cli.trace.marks import RangeRoles, Role
from msprof_cli.trace.model import Kind, Trace, Work
from msprof_cli.trace.module_calls import Owners, program_sites
from msprof_cli.trace.ops import Ops, op_names
from msprof_cli.trace.scopes import Scopes


@dataclass(frozen=True)
class Recorded:
    work: Work
    has_phase: Mask
    backward: Mask
    recomputed: Mask
    """Forward work that activation checkpointing runs again in backward."""
    in_optimizer: Mask
    ops: tuple[RangeRoles, Ops] | None = None

    @classmethod
    def nothing(cls, work: Work) -> "Recorded":
        nowhere = np.broadcast_to(False, len(work))
        return cls(work, nowhere, nowhere, nowhere, nowhere)

    def flops(self, rows: Ints) -> Floats:
        """For some kernels, by their shapes or their ops'. It is 0 where those do not tell."""
        work = self.work
        names = {name: column[rows] for name, column in work.columns(*_OF_A_KERNEL).items()}
        names["kernel"] = work.name[rows]
        if self.ops:
            marks, ops = self.ops
            names["inner_op"] = op_names(marks, ops.inner[rows])
            names |= {"op_dtypes": ops.input_dtypes[rows], "op_shapes": ops.input_shapes[rows]}
        return _flops_of(names)


_OF_A_KERNEL = "op_type", "input_dtypes", "input_shapes", "output_dtypes", "output_shapes"


def _flops_of(names: dict[str, Names]) -> Floats:
    alike, first = group(*(column.codes for column in names.values()))
    flops = []
    for values in zip(*(column[first].values() for column in names.values()), strict=True):
        row = dict.fromkeys(("inner_op", "op_dtypes", "op_shapes", "op_scalars")) | dict(
            zip(names, values, strict=True)
        )
        meaning = look_up(row["kernel"] or "", Kind.COMPUTE, row["op_type"])
        work = recorded_work(row, meaning.category, meaning.dtype_given(row["input_dtypes"] or row["op_dtypes"]))
        flops.append(work.flops if work else 0.0)
    return np.array(flops, float)[alike]


def read_recorded(trace: Trace, marks: RangeRoles, owners: Owners, ops: Ops, scopes: Scopes | None) -> Recorded:
    work, backward = trace.work, owners.backward
    if scopes:
        backward = backward | scopes.backward
        return Recorded(work, backward | scopes.is_known, backward, scopes.recomputed, ops.in_optimizer, (marks, ops))
    if not (backward & (work.kind == Kind.COMPUTE)).any():
        return Recorded(work, backward, backward, np.broadcast_to(False, len(work)), ops.in_optimizer, (marks, ops))
    # A graph that is launched outside autograd may still hold a backward pass.
    thread, _ = program_sites(work)
    is_forward = (thread >= 0) & ~work.early & (~work.graph | (work.capture_thread >= 0))
    # Autograd numbers an op only while it records one, which in backward means that forward is being run again.
    is_numbered = (take(trace.ranges.sequence, ops.outer) >= 0) & (take(marks.role, ops.outer) < Role.NODE)
    recomputed = backward & (owners.recomputed | is_numbered)
    return Recorded(work, backward | is_forward, backward, recomputed, ops.in_optimizer, (marks, ops))
