"""Checking the layers that were read, and giving up those that do not fit.

A *visit* is one layer in one pass. It fits if the pass's layers are alike, its backward mirrors a forward layer, and it
agrees with the phases and shapes that the capture recorded. Time is only compared among like layers, since a part that
is far too slow is just what the user is looking for.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from msprof_cli.arrays import Floats, Ints, Mask, counts, group, rows_where, sums
from msprof_cli.trace.inference.parts import IS_IN_LAYER, Part
from msprof_cli.trace.inference.passes import Passes
from msprof_cli.trace.inference.sequence import is_any_of
from msprof_cli.trace.inference.stretches import Crossing, Direction
from msprof_cli.trace.kernels.letters import LOSSES, MATMULS, MIXERS, ONLY_IN_BACKWARD, Letter

_MIN_ALIKE_SHARE = 0.5  # A model's first and last layers may differ from the rest, but not most of them.
_MAX_TIME_RATIO = 4  # A sliding window or an idle expert changes a layer's time by less.
_MAX_SHORT_PASS = 2  # So few layers need not be alike, so only what lies around them shows that they are a pass.
_MAX_BACKWARD_PER_FORWARD = 3  # A matmul has two gradients, and may be recomputed first.
_FLOPS_TOLERANCE = 0.15  # Padding, and a small projection beside the MLP, add less.
_UP_PER_DOWN = np.array([1, 2])  # In FLOPs, without a gate and with one.
_MAX_UNFIT_SHARE = 0.25  # With more visits given up, the passes are too doubtful to cut steps by.

_CORES = Letter.ATTENTION + Letter.ATTENTION_BACKWARD + MIXERS
_BETWEEN_TRAINING_PASSES = LOSSES + Letter.OPTIMIZER + Letter.SEND_OR_RECEIVE
# Each expert may have matmuls of its own, and a core may be done in any number of pieces.
_OF_ANY_COUNT = [Part.EXPERTS, Part.CORE, Part.MIXER_CORE]


def checked(
    passes: Passes, letters: Ints, duration: Ints, contradicted: Mask, flops: Callable[[Ints], Floats]
) -> Passes:
    """Without the parts that do not fit. A kernel that is named as a core stays one.

    `contradicted` marks the letters whose recorded phase is not the inferred one. `flops` gives those of some letters,
    with 0 for unknown.
    """
    visits = _Visits(passes, letters, duration)
    contradicted = contradicted | np.append(visits.between_loss_and_update(), False)[passes.visit]
    is_unfit = visits.in_unsound_pass() | visits.unmirrored() | visits.having(contradicted) | visits.unbalanced(flops)
    if not is_unfit.any():
        return passes
    in_unfit_visit = np.append(is_unfit, False)[passes.visit]
    is_given_up = in_unfit_visit & (passes.part != Part.OPTIMIZER) & ~(is_any_of(letters, _CORES) & ~contradicted)
    backward = np.where(in_unfit_visit, is_any_of(letters, ONLY_IN_BACKWARD), passes.backward)
    part = np.where(is_given_up, Part.NONE, passes.part).astype(np.int8)
    has_foreign_layers = passes.has_foreign_layers or bool(is_unfit.mean() > _MAX_UNFIT_SHARE)
    return replace(passes, part=part, backward=backward, has_foreign_layers=has_foreign_layers)


class _Visits:
    """Only the matmuls and cores of each count here."""

    def __init__(self, passes: Passes, letters: Ints, duration: Ints) -> None:
        self._passes, self._letters = passes, letters
        first_core = rows_where(passes.opens_layer)
        self._count = len(first_core)
        self._direction = passes.direction[first_core]
        self._pass = np.cumsum(passes.crossing[:-1] == Crossing.PASS)[first_core]
        self._places = rows_where(is_any_of(letters, MATMULS, _CORES) & IS_IN_LAYER[passes.part] & (passes.visit >= 0))
        self._visit, self._part = passes.visit[self._places], passes.part[self._places]
        self._time = sums(self._visit, duration[self._places], self._count)
        cells = self._visit.astype(np.int64) * len(Part) + self._part
        self._kernels = np.bincount(cells, minlength=self._count * len(Part)).reshape(self._count, len(Part))
        self._kernels[:, _OF_ANY_COUNT] = self._kernels[:, _OF_ANY_COUNT] > 0

    def having(self, chosen: Mask) -> Mask:
        return counts(self._visit[chosen[self._places]], self._count) > 0

    def in_unsound_pass(self) -> Mask:
        size = np.bincount(self._pass)
        is_alike = np.bincount(self._pass, self._has_twin()) >= _MIN_ALIKE_SHARE * size
        is_sound = np.where(size > _MAX_SHORT_PASS, is_alike, True)
        if (self._direction == Direction.BACKWARD).any():
            # Where microbatches are interleaved, the direction turns after a layer or two, with nothing between.
            opens, closes = self._ends_with(_BETWEEN_TRAINING_PASSES)
            is_sound &= (size > _MAX_SHORT_PASS) | opens | closes | (np.count_nonzero(size) <= _MAX_SHORT_PASS)
        is_unsound: Mask = ~is_sound[self._pass]
        return is_unsound

    def between_loss_and_update(self) -> Mask:
        """Such a pass is backward, though its cores are named as forward's."""
        if (self._direction == Direction.BACKWARD).any():
            return np.zeros(self._count, np.bool_)
        after_loss, before_loss = self._ends_with(Letter.LOSS)
        _, before_update = self._ends_with(Letter.OPTIMIZER)
        is_between: Mask = (after_loss & before_update & ~before_loss)[self._pass]
        return is_between

    def _has_twin(self) -> Mask:
        """Whether another visit of its pass has the same kernels, in about the same time."""
        used_parts = self._kernels[:, self._kernels.any(axis=0)]
        like, first = group(self._pass, self._direction, *used_parts.T)
        sizes = counts(like, len(first))
        median = self._time[np.lexsort((self._time, like))][np.cumsum(sizes) - (sizes + 1) // 2][like]
        is_near = (self._time <= _MAX_TIME_RATIO * median) & (median <= _MAX_TIME_RATIO * self._time)
        has_twin: Mask = is_near & (counts(like[is_near], len(first))[like] > 1)
        has_twin[[0, -1]] = True  # The capture may have cut them.
        return has_twin

    def _ends_with(self, signs: str) -> tuple[Mask, Mask]:
        """For each pass, whether such a kernel lies just before it, and whether one lies just after it."""
        passes = self._passes
        places = rows_where(is_any_of(self._letters, signs) & ~IS_IN_LAYER[passes.part])
        next_core = np.searchsorted(passes.core_start, places)
        pass_of_core = np.cumsum(passes.crossing[:-1] == Crossing.PASS)
        before, after = np.zeros((2, self._pass[-1] + 1), np.bool_)
        before[pass_of_core[next_core[next_core < len(pass_of_core)]]] = True
        after[pass_of_core[next_core[next_core > 0] - 1]] = True
        return before, after

    def unmirrored(self) -> Mask:
        """Backward visits with a part that forward lacks, or with far more matmuls in one."""
        is_forward = self._direction == Direction.FORWARD
        if is_forward.sum() <= 1:  # One may be cut off.
            return np.zeros(self._count, np.bool_)
        most = _MAX_BACKWARD_PER_FORWARD * self._kernels[is_forward].max(axis=0)
        is_unmirrored: Mask = (self._kernels > most).any(axis=1)
        # Recomputation goes straight into a backward core. Without one, backward's cores only look like forward's.
        if not (self._direction == Direction.BACKWARD).any():
            is_unmirrored |= self._direction == Direction.RECOMPUTED
        return is_unmirrored

    def unbalanced(self, flops: Callable[[Ints], Floats]) -> Mask:
        """Forward visits whose recorded shapes show that the MLP does not come down as far as it went up."""
        in_mlp = ((self._part == Part.UP) | (self._part == Part.DOWN)) & ~self._passes.backward[self._places]
        visit, is_up, work = self._visit[in_mlp], self._part[in_mlp] == Part.UP, flops(self._places[in_mlp])
        up, down = (np.bincount(visit, work * chosen, self._count) for chosen in (is_up, ~is_up))
        is_known = (counts(visit[work == 0], self._count) == 0) & (up > 0) & (down > 0)
        expected = down[:, None] * _UP_PER_DOWN
        is_unbalanced: Mask = is_known & (np.abs(up[:, None] - expected) > _FLOPS_TOLERANCE * expected).all(axis=1)
        return is_unbalanced
