"""The parts of a layer, among the letters that lie between two cores.

Norms divide the matmuls of a stretch into *blocks*. In "matmul, norm, matmul, activation, matmul, norm, matmul" the
first block is the output projection and the second is the MLP, which together are a layer's tail. The third is the
next layer's lead. The matmuls get their parts first, and the *gaps* between them then follow their neighbours.

Backward reads the same from right to left, with two matmuls for each projection, so one set of rules serves both.
"""

import re
from itertools import accumulate, pairwise

from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.kernels.letters import (
    ARITHMETIC,
    COLLECTIVES,
    LOSSES,
    MATMULS,
    NORMS,
    ROUTING,
    SCALING,
    Letter,
    any_of,
    has_any,
    none_of,
    past_last,
    up_to,
    within,
)

GRADIENTS_PER_MATMUL = 2  # One for the input and one for the weight.
_MAX_OUTPUT_PROJECTIONS = 3  # One with an adapter of two. A longer block has run on past a norm that we missed.
_MAX_MLP_PROJECTIONS = 3  # Gate, up and down.
_MIN_PARALLEL_GRADIENTS = 6  # Where attention and the MLP share a norm, a block has those of output, up and down.
_STREAMS = 2  # A diffusion transformer's layer can have one for the image and one for the text.
# The rest count kernels.
_MAX_MEAN_TO_ROOT = 4  # A norm in simple ops only adds its epsilon and casts in between.
_MAX_AFTER_ROOT = 6  # It then scales, casts and adds a bias. Later arithmetic is not the norm's.
_MAX_BEFORE_POWER = 8  # Read from the right, its backward has a few scalings before the power.
_MAX_POWER_TO_SUM = 24  # The chain rule takes about twenty kernels to get to the weight's gradient.
_MAX_AFTER_SUM = 5  # Only the scaling by the weight and its casts remain.
_MAX_BEFORE_ROUTING = 16  # Further from the experts, a reduction or a send has nothing to do with them.
_MAX_NORM_TO_LEAD = 8  # A norm that is further from the first projection is the embedding's.

_MATMUL = re.compile(any_of(MATMULS))
_MOE_PARTS = (Part.ROUTER, Part.EXPERTS)
_BACKWARD_ROUTING = ROUTING + Letter.SOFTMAX_BACKWARD + Letter.SCATTER  # The backward of a choice is only a scatter.
_ENDS_A_BLOCK = LOSSES + Letter.COLLECTIVE_WITH_NORM + Letter.SEND_OR_RECEIVE + Letter.OPTIMIZER
_ON_QUERIES_AND_KEYS = Letter.NORM + Letter.NORM_BACKWARD + Letter.ROOT + Letter.ROTARY_OR_CACHE
_ON_QUERIES_AND_KEYS += Letter.MULTIPLY + Letter.LAYOUT
_AFTER_PROJECTION = COLLECTIVES + Letter.SPLIT_K_SUM
_AFTER_EXPERTS = _AFTER_PROJECTION + Letter.MOVE_TOKENS + Letter.REDUCTION + Letter.SCATTER
_BEFORE_PROJECTION = Letter.QUANTIZE + Letter.COLLECTIVE
# Bias gradients and accumulations follow a projection's backward, so from the right they come before it.
_BEFORE_GRADIENTS = _BEFORE_PROJECTION + Letter.SPLIT_K_SUM + Letter.ADD + Letter.REDUCTION
_BEFORE_GRADIENTS += Letter.LAYOUT + Letter.CAST
_UP_TO_RESIDUAL = _AFTER_PROJECTION + Letter.ADD + Letter.MULTIPLY + Letter.CAST + Letter.LAYOUT
_UP_TO_RESIDUAL += Letter.DROPOUT + Letter.ELEMENTWISE + Letter.QUANTIZE


def written_out_norm(skipped: str) -> str:
    """The pattern of a norm in simple ops: square, mean, root and scale."""
    mean = f"{Letter.CAST}?{any_of(Letter.POWER, Letter.MULTIPLY)}?{Letter.REDUCTION}"
    # An add just before another norm is the residual's.
    scale = f"(?:(?!{Letter.ADD}{Letter.CAST}?{Letter.POWER}){any_of(ARITHMETIC)})"
    return mean + within(_MAX_MEAN_TO_ROOT, skipped, Letter.ROOT) + up_to(_MAX_AFTER_ROOT, scale)


_NORM = re.compile(f"{any_of(NORMS)}+|{written_out_norm(none_of(NORMS))}")
_WRITTEN_OUT_NORM_BACKWARD = re.compile(
    up_to(_MAX_BEFORE_POWER, any_of(SCALING, Letter.CAST, Letter.NEGATE, Letter.LAYOUT))
    + Letter.POWER
    + up_to(_MAX_POWER_TO_SUM, any_of(ARITHMETIC, Letter.POWER, Letter.REDUCTION, Letter.NEGATE, Letter.LAYOUT))
    + f"{Letter.REDUCTION}{Letter.CAST}?{any_of(SCALING)}"
    + up_to(_MAX_AFTER_SUM, any_of(SCALING, Letter.CAST))
)
# A norm between an activation and its matmul is inside the MLP, and ends no block.
_BESIDE_ACTIVATION = any_of(Letter.SPLIT_K_SUM, Letter.CAST, Letter.DROPOUT)
_UP_TO_INNER_NORM = re.compile(f"{_BESIDE_ACTIVATION}*{Letter.ACTIVATION}{_BESIDE_ACTIVATION}*")
_SEND, _AT_EXPERTS = Letter.SEND_OR_RECEIVE, any_of(Letter.MOVE_TOKENS, Letter.EXPERT_MATMUL)
_ROUTING_REDUCTION = re.compile(
    f"{Letter.TRITON_REDUCTION}(?={up_to(_MAX_BEFORE_ROUTING, none_of(MATMULS, Letter.ADD, Letter.NORM))}"
    f"{any_of(ROUTING, Letter.EXPERT_MATMUL)})"
)
# Sends that lead to the experts, or come from them. One next to a residual add is the pipeline's.
_ALL_TO_ALL = re.compile(
    f"(?<!{any_of(Letter.ADD, Letter.ELEMENTWISE, _SEND)}){_SEND}++"
    f"(?={up_to(_MAX_BEFORE_ROUTING, none_of(MATMULS, Letter.ADD, Letter.NORM, Letter.NORM_BACKWARD))}{_AT_EXPERTS})"
    f"|(?<={_AT_EXPERTS}){_SEND}++(?!{Letter.ADD})"
)


class MatmulRun:
    """A stretch in forward order. Gap `j` is the text before matmul `j`, and the last gap follows the last matmul."""

    def __init__(self, text: str, *, backward: bool = False) -> None:
        # Among the routing of experts, a reduction is no norm and a send is half of an all-to-all.
        text = _ROUTING_REDUCTION.sub(Letter.REDUCTION, text)
        self.text = _ALL_TO_ALL.sub(lambda sends: Letter.COLLECTIVE * len(sends[0]), text)
        self.backward = backward
        self.matmuls = [matmul.start() for matmul in _MATMUL.finditer(self.text)]
        self.gaps = _MATMUL.split(self.text)
        self.per_projection = GRADIENTS_PER_MATMUL if backward else 1
        self._routing = _BACKWARD_ROUTING if backward else ROUTING
        self._before_matmul = _BEFORE_GRADIENTS if backward else _BEFORE_PROJECTION
        self._block_starts = self._find_block_starts()

    def _find_block_starts(self) -> list[int]:
        inner_gaps = list(enumerate(self.gaps))[1:-1]
        starts = [j for j, gap in inner_gaps if self._has_outer_norm(gap) or has_any(gap, _ENDS_A_BLOCK)]
        if starts or self.backward or self.norms(self.gaps[0]) or self.norms(self.gaps[-1]):
            return starts
        # No norm is known by its name, so the residual adds and the unknown kernels must do.
        return [j for j, gap in inner_gaps if has_any(gap, Letter.ADD, Letter.UNKNOWN) and Letter.ACTIVATION not in gap]

    def _has_outer_norm(self, gap: str) -> bool:
        norms = self.norms(gap)
        return len(norms) > 1 or any(not _UP_TO_INNER_NORM.fullmatch(gap, 0, start) for start, _ in norms)

    def norms(self, gap: str) -> list[tuple[int, int]]:
        """Where each norm in a gap starts and ends."""
        spans = [norm.span() for norm in _NORM.finditer(gap)]
        if self.backward and not spans:
            spans = [norm.span() for norm in _WRITTEN_OUT_NORM_BACKWARD.finditer(gap)]
        return spans

    def norms_or_end(self, gap: str) -> list[tuple[int, int]]:
        return self.norms(gap) or [(len(gap), len(gap))]

    def blocks(self, first: int = 0) -> tuple[int, ...]:
        """How many matmuls lie between one norm and the next, from matmul `first` on."""
        edges = [first, *(j for j in self._block_starts if j > first), len(self.matmuls)]
        return tuple(past - start for start, past in pairwise(edges) if past > start)

    def tail(self, *, has_lead: bool) -> list[Part]:
        """The parts of the first matmuls. With `has_lead`, the last matmul is known to be the next layer's."""
        blocks = self.blocks()
        available = len(self.matmuls) - 1 if has_lead else len(self.matmuls)
        if available < 1:
            return []
        outputs = self.per_projection if blocks[0] >= _MIN_PARALLEL_GRADIENTS else 1
        # Where attention and the MLP share a norm, the first block is the whole tail.
        parallel = self._feed_forward(outputs, min(blocks[0], available))
        if parallel or blocks[0] > min(_MAX_OUTPUT_PROJECTIONS * self.per_projection, available):
            return [Part.OUTPUT] * outputs + parallel
        outputs, past = blocks[0], sum(blocks[:2])
        feed_forward = self._feed_forward(outputs, min(past, available))
        if not feed_forward and past <= available:
            feed_forward = self._mlp_without_activation(past - outputs)
        return [Part.OUTPUT] * outputs + feed_forward

    def wide_tail(self) -> list[Part]:
        """The tail of a layer with two streams, each with its output and its MLP. A head can look just like that."""
        edges = list(accumulate(self.blocks(), initial=0))
        feed_forwards = [self._feed_forward(first, past) for first, past in pairwise(edges)]
        first = next((block for block in range(1, len(feed_forwards)) if feed_forwards[block]), 0)
        if not first or edges[first] > _STREAMS * self.per_projection:
            return []
        parts = [Part.OUTPUT] * edges[first]
        for block in range(first, min(first + _STREAMS, len(feed_forwards))):
            if len(parts) == edges[block]:
                parts += feed_forwards[block]
        return parts

    def _feed_forward(self, first: int, past: int) -> list[Part]:
        """The parts of these matmuls if they begin with an MLP or are experts, and else none."""
        if first >= past:
            return []
        letters = self.text[self.matmuls[first] : self.matmuls[past - 1] + 1]
        if has_any(letters, Letter.EXPERT_MATMUL, self._routing):
            return self._experts(first, past)
        if letters == Letter.FUSED_MLP:
            return [Part.MLP]
        activations = [j for j in range(first + 1, past) if Letter.ACTIVATION in self.gaps[j]]
        if not activations:
            return []
        activation, next_activation = [*activations, past][:2]
        before, after = activation - first, next_activation - activation
        # Three projections with no adapter's add are the queries, keys and values of linear attention.
        if before >= _MAX_MLP_PROJECTIONS * self.per_projection and Letter.ADD not in "".join(
            self.gaps[first + 1 : activation + 1]
        ):
            return []
        # Hugging Face's order is gate, activation, up, product, down.
        products = Letter.MULTIPLY + Letter.ELEMENTWISE + Letter.UNKNOWN
        if after == 2 * before and has_any(gap := self.gaps[first + after], products) and not self._adds_residual(gap):
            return [Part.UP] * after + [Part.DOWN] * before
        downs = min(before, after)
        # With no residual add after it, that matmul is the next core's, and one projection serves the MLP and the core.
        if activation + downs < past and not self.backward and not self.gaps[activation + downs]:
            downs = 0
        return [Part.UP] * before + [Part.DOWN] * downs

    def _adds_residual(self, gap: str) -> bool:
        """An add before the product is only a bias, and backward also adds up gradients."""
        return not self.backward and Letter.ADD in gap.partition(Letter.MULTIPLY)[2]

    def _mlp_without_activation(self, count: int) -> list[Part]:
        """The activation can be a matmul's epilogue, or have a name that says nothing."""
        if not 1 < count <= _MAX_MLP_PROJECTIONS * self.per_projection:
            return []
        down = self.per_projection if count > _MAX_MLP_PROJECTIONS else 1
        return [Part.UP] * (count - down) + [Part.DOWN] * down

    def _experts(self, first: int, past: int) -> list[Part]:
        routed = (j for j in range(first + 1, past) if self._follows_routing(j) or self._is_grouped(j))
        first_routed = first if self._is_grouped(first) else next(routed, first)
        # The router comes just before the choice, unless that matmul ends a shared expert.
        router = max(first_routed - self.per_projection, first)
        if Letter.ACTIVATION in self.gaps[router]:
            router = first
        routers = range(router, min(router + self.per_projection, first_routed))
        return [Part.ROUTER if j in routers else Part.EXPERTS for j in range(first, past)]

    def _is_grouped(self, matmul: int) -> bool:
        return self.text[self.matmuls[matmul]] == Letter.EXPERT_MATMUL

    def _follows_routing(self, matmul: int) -> bool:
        return has_any(self.gaps[matmul], self._routing)

    # Each method from here on returns a part for every letter, given the parts of the matmuls.

    def label_tail(self, tail: list[Part]) -> list[Part]:
        """From the core to the tail's last matmul."""
        if not tail:
            return []
        return self._label_inside(self.gaps[0], Part.CORE, Part.ATTENTION, Part.OUTPUT) + self._label_matmuls(tail, 0)

    def label_feed_forward(self) -> list[Part]:
        """A text that is one MLP or one set of experts. PyTorch may stop recomputing it before its last matmul."""
        whole = self._feed_forward(0, len(self.matmuls))
        if not whole and has_any(self.gaps[-1], Letter.ACTIVATION):
            return MatmulRun(self.text + Letter.MATMUL).label_feed_forward()[:-1]
        if len(whole) < len(self.matmuls):
            return [Part.NONE] * len(self.text)
        before = self.label_junction(self.gaps[0], Part.LAYER, whole[0])
        return before + self._label_matmuls(whole, 0) + self.label_junction(self.gaps[-1], whole[-1], Part.LAYER)

    def label_lead(self, count: int) -> list[Part]:
        """From the first of the last `count` matmuls to the core."""
        if not count:
            return []
        projections = self._label_matmuls([Part.QKV] * count, len(self.matmuls) - count)
        return projections + self._label_inside(self.gaps[-1], Part.QKV, Part.ATTENTION, Part.CORE)

    def label_last_tail(self, tail: list[Part], *, post_norm: bool) -> list[Part]:
        """The tail of a pass's last layer, up to its residual add, or with `post_norm` to the norm after that."""
        if not tail:
            return []
        gap, allowed = self.gaps[len(tail)], _UP_TO_RESIDUAL
        if tail[-1] in _MOE_PARTS:
            allowed += ROUTING + Letter.REDUCTION + Letter.LOOKUP + Letter.SCATTER + Letter.FILL
        norm_start, norm_end = self.norms_or_end(gap)[0]
        last = any_of(_AFTER_PROJECTION, Letter.MOVE_TOKENS, Letter.ADD)
        closing = re.match(f"{any_of(allowed)}*{last}", gap[:norm_start])
        length = closing.end() if closing else 0
        if post_norm and length == norm_start:
            length = norm_end
        return self.label_tail(tail) + self.label_junction(gap[:length], tail[-1], Part.LAYER)

    def label_first_lead(self, count: int, *, post_norm: bool) -> list[Part]:
        """The lead of a pass's first layer, from its norm on."""
        if not count:
            return []
        gap = self.gaps[-count - 1]
        start, norm_end = self.norms_or_end(gap)[-1]
        is_far = len(gap) - norm_end > _MAX_NORM_TO_LEAD
        if post_norm or is_far or has_any(gap[norm_end:], Letter.LOOKUP, Letter.SEND_OR_RECEIVE, Letter.OPTIMIZER):
            start = len(gap.rstrip(self._before_matmul))  # That norm is not this layer's.
        return self.label_junction(gap[start:], Part.LAYER, Part.QKV) + self.label_lead(count)

    def label_junction(self, gap: str, before: Part, after: Part) -> list[Part]:
        """A gap between two blocks: the collective of the one before, the residual add, and the norm."""
        parts, norms = [Part.LAYER] * len(gap), self.norms(gap)
        for start, end in norms:
            parts[start:end] = [Part.NORM] * (end - start)
        first_norm, past_norms = (norms[0][0], norms[-1][1]) if norms else (len(gap), 0)
        closers, part = (_AFTER_EXPERTS, Part.COMBINE) if before in _MOE_PARTS else (_AFTER_PROJECTION, before)
        closing = past_last(gap[:first_norm], closers)
        parts[:closing] = [part] * closing
        opening = max(len(gap.rstrip(self._before_matmul)), past_norms, closing)
        parts[opening:] = [after] * (len(gap) - opening)
        return parts

    def _label_matmuls(self, matmul_parts: list[Part], first: int) -> list[Part]:
        """From matmul `first` on, with the gaps between the matmuls."""
        places = range(first, first + len(matmul_parts))
        first_expert = next(filter(self._is_grouped, places), 0) or next(filter(self._follows_routing, places), first)
        parts = matmul_parts[:1]
        for j, (before, after) in enumerate(pairwise(matmul_parts), first + 1):
            gap = self.gaps[j]
            if before in _MOE_PARTS and after in _MOE_PARTS:
                parts += _label_among_experts(
                    gap, before, is_routed=j > first_expert, after_all=self._is_grouped(j - 1)
                )
            elif before == Part.UP and (after == Part.DOWN or Letter.ACTIVATION in gap):
                parts += self._label_inside(gap, before, Part.ACTIVATION, after)
            elif before != after:
                parts += self.label_junction(gap, before, after)
            elif before == Part.QKV and has_any(gap, _ON_QUERIES_AND_KEYS):
                parts += self._label_inside(gap, before, Part.ATTENTION, after)
            else:
                parts += [before] * len(gap)
            parts.append(after)
        return parts

    def _label_inside(self, gap: str, before: Part, inside: Part, after: Part) -> list[Part]:
        """A gap that all belongs to one part, but for the helpers of the matmuls at its ends."""
        rest = gap.lstrip(Letter.SPLIT_K_SUM)
        middle = rest if after == Part.CORE else rest.rstrip(self._before_matmul)
        return [before] * (len(gap) - len(rest)) + [inside] * len(middle) + [after] * (len(rest) - len(middle))


def _label_among_experts(gap: str, before: Part, *, is_routed: bool, after_all: bool) -> list[Part]:
    """`is_routed` says that the tokens have reached the experts, and `after_all` that one matmul just ran them all."""
    if is_routed:
        moves = Letter.MOVE_TOKENS + Letter.COLLECTIVE + (Letter.LOOKUP + _AFTER_EXPERTS if after_all else "")
        moves_back = has_any(gap, moves) and Letter.ACTIVATION not in gap
        return [Part.COMBINE if moves_back else Part.EXPERTS] * len(gap)
    if not has_any(gap, _BACKWARD_ROUTING, Letter.COLLECTIVE):
        return [before] * len(gap)
    choosing = past_last(gap, Letter.SPLIT_K_SUM, Letter.CHOOSE_EXPERTS, Letter.SOFTMAX, Letter.SOFTMAX_BACKWARD)
    return [Part.ROUTER] * choosing + [Part.DISPATCH] * (len(gap) - choosing)
