"""The parts of a layer, among the letters that lie between two attention cores.

After a core comes its layer's *tail*: the output projection, a norm, and the MLP or the experts. Before the next core
comes that layer's *lead*: a norm and the projections in. Backward reads the same from right to left, with about twice
the matmuls, so one set of rules serves both.
"""

import re
from itertools import pairwise

from msprof_cli.trace.inference.parts import Part

_MATMUL = re.compile(r"[MGF]")
_NORM = re.compile(r"[NnT]+|t?[p*]?r[^NnT]{0,4}?q[*/+te]{0,6}")
_WRITTEN_OUT_NORM_BACKWARD = re.compile(r"[*/t~y]{0,8}p[*/+tpre~y]{0,24}rt?[*/][*/t]{0,5}")
# What a projection needs before it, and in backward the bias gradients and accumulations that follow it.
_BEFORE_MATMUL = {False: "Qc", True: "Qck+ryt"}
# A send next to a residual add is the pipeline's.
_ALL_TO_ALL = re.compile(r"(?<![+eP])P++(?=[^MGF+Nn]{0,16}[RG])|(?<=[RG])P++(?!\+)")
_MOE_PARTS = (Part.ROUTER, Part.EXPERTS)
_MOST_OUTPUT_MATMULS = 3
_MOST_LETTERS_AFTER_NORM = 8


class MatmulRun:
    """A stretch in forward order. Gap `j` is the text before matmul `j`, and the last gap follows the last matmul."""

    def __init__(self, text: str, *, backward: bool = False) -> None:
        # Among the routing of experts, a reduction is no norm and a send is half of an all-to-all.
        text = re.sub(r"T(?=[^MGF+N]{0,16}[KRG])", "r", text)
        text = _ALL_TO_ALL.sub(lambda found: "c" * len(found[0]), text)
        self.text, self.backward = text, backward
        self.matmuls = [found.start() for found in _MATMUL.finditer(text)]
        self.gaps = _MATMUL.split(text)
        # The backward of a choice of experts is only a scatter.
        self._routing = re.compile("[KRsI]" if backward else "[KR]")
        self.per_projection = 2 if backward else 1
        inner = range(1, len(self.matmuls))
        self._splits = [j for j in inner if self.norms(self.gaps[j]) or re.search("[CPOLl]", self.gaps[j])]
        if not (backward or self._splits or self.norms(self.gaps[0]) or self.norms(self.gaps[-1])):
            # No norm is known by its name, so the residual adds and the unknown kernels must do.
            self._splits = [j for j in inner if re.fullmatch("[^X]*[+_][^X]*", self.gaps[j])]

    def norms(self, gap: str) -> list[tuple[int, int]]:
        found = [norm.span() for norm in _NORM.finditer(gap)]
        if self.backward and not found:
            found = [norm.span() for norm in _WRITTEN_OUT_NORM_BACKWARD.finditer(gap)]
        return found

    def blocks(self, first: int = 0) -> tuple[int, ...]:
        """How many matmuls lie between one norm and the next, from matmul `first` on."""
        edges = [first, *(j for j in self._splits if j > first), len(self.matmuls)]
        return tuple(past - start for start, past in pairwise(edges) if past > start)

    def tail(self, *, has_lead: bool) -> list[Part]:
        """The parts of the first matmuls. With `has_lead`, the last matmul is known to be the next layer's."""
        blocks, spare = self.blocks(), len(self.matmuls) - has_lead
        if not blocks or spare < 1:
            return []
        output = self.per_projection if blocks[0] >= 6 else 1
        if parallel := self._feed_forward(output, min(blocks[0], spare)):
            return [Part.OUTPUT] * output + parallel
        if blocks[0] > min(_MOST_OUTPUT_MATMULS * self.per_projection, spare):
            return [Part.OUTPUT] * output
        first, past = blocks[0], sum(blocks[:2])
        parts = self._feed_forward(first, min(past, spare))
        if not parts and past <= spare:
            parts = self._without_activation(past - first)
        return [Part.OUTPUT] * first + parts

    def _feed_forward(self, first: int, past: int) -> list[Part]:
        if first >= past:
            return []
        letters = self.text[self.matmuls[first] : self.matmuls[past - 1] + 1]
        if "G" in letters or self._routing.search(letters):
            return self._experts(first, past)
        if letters == "F":
            return [Part.MLP]
        activations = [j for j in range(first + 1, past) if "X" in self.gaps[j]]
        if not activations:
            return []
        up, rest = activations[0] - first, [*activations, past][1] - activations[0]
        # Gate, activation, up, product, down.
        if rest == 2 * up and re.search("[*e_]", self.gaps[first + rest]):
            return [Part.UP] * rest + [Part.DOWN] * up
        return [Part.UP] * up + [Part.DOWN] * min(up, rest)

    def _without_activation(self, count: int) -> list[Part]:
        """The activation can be a matmul's epilogue, or have a name that says nothing."""
        down = self.per_projection if count > 3 else 1
        return [Part.UP] * (count - down) + [Part.DOWN] * down if 2 <= count <= 3 * self.per_projection else []

    def _experts(self, first: int, past: int) -> list[Part]:
        parts = [Part.EXPERTS] * (past - first)
        routed = (j for j in range(first + 1, past) if self._routing.search(self.gaps[j]) or self._is_grouped(j))
        chosen = first if self._is_grouped(first) else next(routed, first)
        # The router comes just before the choice, unless that matmul ends a shared expert.
        router = max(chosen - self.per_projection, first)
        router = first if "X" in self.gaps[router] else router
        for j in range(router, min(router + self.per_projection, chosen)):
            parts[j - first] = Part.ROUTER
        return parts

    def _is_grouped(self, matmul: int) -> bool:
        return self.text[self.matmuls[matmul]] == "G"

    def painted(self, matmuls: list[Part], first: int = 0) -> list[Part]:
        """The part of each letter from matmul `first` to the last of `matmuls`."""
        places = range(first, first + len(matmuls))
        after_routing = (j for j in places if self._routing.search(self.gaps[j]))
        first_expert = next(filter(self._is_grouped, places), None) or next(after_routing, first)
        parts = matmuls[:1]
        for j, (before, after) in enumerate(pairwise(matmuls), first + 1):
            if before in _MOE_PARTS and after in _MOE_PARTS:
                parts += _among_experts(self.gaps[j], before, is_routed=j > first_expert)
            else:
                parts += self._between(self.gaps[j], before, after)
            parts.append(after)
        return parts

    def _between(self, gap: str, before: Part, after: Part) -> list[Part]:
        if before == Part.UP and (after == Part.DOWN or "X" in gap):
            return self.filled(gap, before, Part.ACTIVATION, after)
        if before == after:
            is_attentions = before == Part.QKV and re.search("[Nnqo]", gap)
            return self.filled(gap, before, Part.ATTENTION if is_attentions else before, after)
        return self.across(gap, before, after)

    def filled(self, gap: str, before: Part, own: Part, after: Part) -> list[Part]:
        """A gap that is all one part's `own`, but for the helpers of the matmuls at its ends."""
        rest = gap.lstrip("k")
        middle = rest if after == Part.CORE else rest.rstrip(_BEFORE_MATMUL[self.backward])
        return [before] * (len(gap) - len(rest)) + [own] * len(middle) + [after] * (len(rest) - len(middle))

    def across(self, gap: str, before: Part, after: Part) -> list[Part]:
        """A gap between two blocks: the collective of the one before, the residual add, and the norm."""
        parts, norms = [Part.LAYER] * len(gap), self.norms(gap)
        for start, end in norms:
            parts[start:end] = [Part.NORM] * (end - start)
        first_norm, past_norms = (norms[0][0], norms[-1][1]) if norms else (len(gap), 0)
        is_moe = before in _MOE_PARTS
        closing = len(re.match("(.*[kcCRrI])?" if is_moe else "(.*[kcC])?", gap[:first_norm])[0])  # type: ignore[index]
        parts[:closing] = [Part.COMBINE if is_moe else before] * closing
        opening = max(len(gap.rstrip(_BEFORE_MATMUL[self.backward])), past_norms, closing)
        parts[opening:] = [after] * (len(gap) - opening)
        return parts

    def painted_tail(self, matmuls: list[Part]) -> list[Part]:
        if not matmuls:
            return []
        return self.filled(self.gaps[0], Part.CORE, Part.ATTENTION, Part.OUTPUT) + self.painted(matmuls)

    def painted_lead(self, count: int) -> list[Part]:
        if not count:
            return []
        projections = self.painted([Part.QKV] * count, len(self.matmuls) - count)
        return projections + self.filled(self.gaps[-1], Part.QKV, Part.ATTENTION, Part.CORE)

    def last_tail(self, matmuls: list[Part], *, post_norm: bool) -> list[Part]:
        """The tail of a pass's last layer, up to its residual add."""
        if not matmuls:
            return []
        gap = self.gaps[len(matmuls)]
        norm_start, norm_end = (self.norms(gap) or [(len(gap), len(gap))])[0]
        letters = "kcC+*tydeQ" + ("RKriI" if matmuls[-1] in _MOE_PARTS else "")
        closing = re.match(f"[{letters}]*[kRcC+]", gap[:norm_start])
        length = closing.end() if closing else 0
        length = norm_end if post_norm and norm_start == length else length
        return self.painted_tail(matmuls) + self.across(gap[:length], matmuls[-1], Part.LAYER)

    def first_lead(self, count: int, *, post_norm: bool) -> list[Part]:
        """The lead of a pass's first layer, from its norm on."""
        if not count:
            return []
        gap = self.gaps[-count - 1]
        norm_start, norm_end = (self.norms(gap) or [(len(gap), len(gap))])[-1]
        is_own = not post_norm and len(gap) - norm_end <= _MOST_LETTERS_AFTER_NORM
        if not is_own or re.search("[iPO]", gap[norm_end:]):
            norm_start = len(gap.rstrip(_BEFORE_MATMUL[self.backward]))
        return self.across(gap[norm_start:], Part.LAYER, Part.QKV) + self.painted_lead(count)


def _among_experts(gap: str, before: Part, *, is_routed: bool) -> list[Part]:
    if is_routed:
        return [Part.COMBINE if re.search("[Rc]", gap) and "X" not in gap else Part.EXPERTS] * len(gap)
    if not re.search("[KRcsI]", gap):
        return [before] * len(gap)
    choosing = max(map(gap.rfind, "kKSs")) + 1
    return [Part.ROUTER] * choosing + [Part.DISPATCH] * (len(gap) - choosing)
