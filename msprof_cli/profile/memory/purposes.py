"""What the memory of a profile is for, by the phase that allocated each block and by how long it lives."""

import re
from collections import Counter

import numpy as np

from msprof_cli.arrays import Arrays, Ints, Mask, Texts, rows_where, take
from msprof_cli.profile.memory.tables import UNKNOWN, by_purpose
from msprof_cli.trace.model import NEVER, Allocations
from msprof_cli.trace.ops import find_ops, op_names
from msprof_cli.trace.rank import Rank

_UPDATE = "Optimizer.step#"
# These keep two numbers for each weight, in the weight's type.
_ADAM = re.compile(r"#(Adam|AdamW|NAdam|RAdam)\.step")
_COLLECTIVE = re.compile(r"c10d|record_param_comms|[nh]ccl", re.IGNORECASE)


def purposes_at_peak(rank: Rank, blocks: Allocations, held: Ints, peak: int) -> Arrays:
    """`blocks` are all those of the capture, and `held` the rows that are live at the peak."""
    ranges = rank.trace.ranges
    updates = ranges[ranges.label.where(lambda label: label.startswith(_UPDATE))]
    purposes = _by_phase(rank, blocks, np.sort(updates.start))
    gradients = _gradients_of_one_update(blocks, purposes == "gradients", updates.start)
    _mark_weights(blocks, purposes, gradients)

    # What is older than the capture has no record. But a gradient is as large as its weight, and so is each of
    # Adam's two moments. Either is claimed only if it fits.
    older = peak - int(blocks.size[held].sum())
    found = Counter({name: int(blocks.size[purposes == name].sum()) for name in ("weights", "optimizer")})
    implied = {"weights": int(gradients.sum()) - found["weights"]}
    if len(updates) and updates.label.where(_ADAM.search).all() and found["optimizer"] < gradients.sum():
        implied["optimizer"] = 2 * int(gradients.sum())
    names, sizes = purposes[held].tolist(), blocks.size[held].tolist()
    for name, size in implied.items():
        if size > older:
            break
        older -= size
        names.append(name)
        sizes.append(size)
    return by_purpose(names, sizes, peak)


def _by_phase(rank: Rank, blocks: Allocations, update_starts: Ints) -> Texts:
    """A block of forward that is never freed may be a weight, a cache or a leak."""
    marks, calls = rank.attribution.marks, rank.attribution.calls
    owners = calls.owners(blocks.thread, blocks.start)
    ops = find_ops(rank.trace, marks, calls.nest, owners.call, (blocks.thread, blocks.start))
    is_lasting = blocks.end == NEVER

    # A gradient lives on into the update. Where none is marked, it at least outlasts its backward pass.
    uses = update_starts if len(update_starts) else np.sort(rank.work.launch[~rank.attribution.recorded.backward])
    next_use = take(np.append(uses, NEVER), np.searchsorted(uses, blocks.start))
    masks = {
        "optimizer": ops.in_optimizer & is_lasting,
        "workspace": ops.in_optimizer,
        "communication": op_names(marks, ops.inner).filled(blocks.name).where(_COLLECTIVE.search),
        "gradients": owners.backward & (is_lasting | (blocks.end > next_use)),
        "activations": owners.backward | ((ops.outer >= 0) & ~is_lasting),
    }
    return np.select([*masks.values()], [*masks], UNKNOWN).astype(object)


def _gradients_of_one_update(blocks: Allocations, is_gradient: Mask, update_starts: Ints) -> Ints:
    """Their sizes. The first update is taken, since blocks that leak would add to the later ones."""
    first = update_starts[update_starts > blocks.start[is_gradient].min(initial=NEVER)].min(initial=NEVER)
    return blocks[is_gradient & (blocks.start < first) & (blocks.end > first)].size


def _mark_weights(blocks: Allocations, purposes: Texts, gradients: Ints) -> None:
    """Where the capture saw the model made, each gradient has an earlier, lasting block of its own size."""
    wanted = Counter(gradients.tolist())
    first_gradient = blocks.start[purposes == "gradients"].min(initial=NEVER)
    candidates = rows_where((purposes == UNKNOWN) & (blocks.end == NEVER) & (blocks.start < first_gradient))
    if wanted - Counter(blocks.size[candidates].tolist()):
        return
    for row, size in zip(candidates.tolist(), blocks.size[candidates].tolist(), strict=True):
        if wanted[size]:
            wanted[size] -= 1
            purposes[row] = "weights"
