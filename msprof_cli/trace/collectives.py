"""What each collective is, and what it is for. NCCL runs several through one kernel, so only the op tells."""

import re

import numpy as np

from msprof_cli.arrays import Ints, Mask, maxima, rows_where, take
from msprof_cli.columns import Names
from msprof_cli.trace.calls import op_of
from msprof_cli.trace.kernels.lookup import look_up
from msprof_cli.trace.model import NO_TIME, Kind, Ranges, Work
from msprof_cli.trace.nesting import Nest

_LAUNCHER = re.compile(r"(?:[nrx]ccl:|_?c10d\w*::)(.+)|nccl([A-Z]\w+)")
# Hooks in these nodes reduce the weights' gradients. A collective in any other node is the model's own.
_OF_WEIGHTS = re.compile(r"AccumulateGrad|P(ost|re)Backward")


def named_by_their_ops(work: Work, ranges: Ranges) -> Work:
    """With the collective of each communication kernel for which the file states none. Ascend's names say it."""
    rows = rows_where((work.kind == Kind.COMM) & work.collective.is_null() & (work.thread >= 0))
    rows = rows[~work.name[rows].where(lambda name: name.startswith("hcom"))]
    if not len(rows):
        return work
    called = ranges.label.renamed(_collective_of)
    nest = Nest(ranges, ~called.is_null())
    launcher = np.full(len(work), -1, np.int32)
    launcher[rows] = take(nest.rows, nest.innermost(work.thread[rows], work.launch[rows]))
    return work.replace(collective=work.collective.filled(called.take(launcher)))


def _collective_of(label: str) -> str | None:
    match = _LAUNCHER.match(label)
    api = (match[1] or match[2]).partition(",")[0] if match else ""
    return op_of(api) if look_up(op_of(api)).collective else None


def collective_names(work: Work) -> Names:
    """Null for work that is no collective, or one of no known kind."""
    rows = rows_where(work.kind == Kind.COMM)
    stated, kernels = (
        names[rows].renamed(lambda text: look_up(text).collective) for names in (work.collective, work.name)
    )
    place = np.full(len(work), -1, np.int32)
    place[rows] = np.arange(len(rows))
    return stated.filled(kernels).take(place)


def serves_the_model(work: Work, step: Ints, backward: Mask, nodes: Names, is_model_matmul: Mask) -> Mask:
    """For each collective, whether the model computes on its result, as under tensor parallelism.

    `nodes` has the autograd node that launched each, if any. Outside backward, the model is not done while a matmul of
    its step is still to be launched.
    """
    rows = rows_where(work.kind == Kind.COMM)
    matmuls = rows_where(is_model_matmul & (step >= 0))
    last_matmul = maxima(step[matmuls], work.launch[matmuls], int(step.max(initial=0)) + 1, NO_TIME)
    launch = work.launch[rows]
    is_before_matmul = (launch != NO_TIME) & (launch < take(last_matmul, step[rows], NO_TIME))
    in_model_node = ~nodes.is_null() & ~nodes.where(_OF_WEIGHTS.search)
    return np.where(backward[rows], in_model_node, is_before_matmul)
