"""A server's steps: how many requests and tokens each has, and which of its work is a draft model's."""

import re
from dataclasses import replace

import numpy as np

from msprof_cli.arrays import Ints, Mask, Texts, counts, group, maxima, rows_where, take
from msprof_cli.columns import Columns, number_column
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.marks import DECODE, LABELLED_KINDS, RangeRoles, Role, StepLabel, step_label
from msprof_cli.trace.model import NO_TIME, Trace
from msprof_cli.trace.modules import Modules
from msprof_cli.trace.steps import Steps
from msprof_cli.trace.tree import FIRST_MODULE_ID, NO_MODULE_ID, ROOT, Tree

DRAFT = "Draft"
SERVING_ATTENTION = re.compile("paged|infer_?attention|incre_?flash|prompt_?flash|decode", re.IGNORECASE)


class Batches(Columns):
    """A row for each step. What is not known is 0."""

    requests: Ints = number_column(np.int64, 0)
    tokens: Ints = number_column(np.int64, 0)
    prompts: Ints = number_column(np.int64, 0)

    def sizes(self, kinds: Texts) -> Ints:
        """What each step's time goes with, and so what steps pair by."""
        of_decode = np.where(self.requests > 0, self.requests, self.tokens)
        return np.where(kinds == DECODE, of_decode, np.where(self.tokens > 0, self.tokens, self.prompts))


def labelled_batches(trace: Trace, marks: RangeRoles, steps: Steps) -> Batches:
    """A step can have the labels of two tools, or several of one. The largest figure stands."""
    rows = rows_where(marks.role == Role.STEP_LABEL)
    rows = rows[~in_drafts(trace, marks, trace.ranges.start[rows])]
    labels = [step_label((text or "").strip()) or StepLabel("") for text in trace.ranges.label[rows].values()]
    step = steps.at(trace.ranges.start[rows])

    def largest(name: str) -> Ints:
        stated = np.array([getattr(label, name) or 0 for label in labels], np.int64)
        return maxima(step, stated, len(steps) + 1, 0)[:-1]

    return Batches(requests=largest("requests"), tokens=largest("tokens"), prompts=largest("prompts"))


def with_tokens_from_shapes(batches: Batches, kinds: Texts, step: Ints, matmul_rows: Ints, serves: bool) -> Batches:
    """Most of a pass's matmuls have a row for each token. `matmul_rows` has that for each piece of work, or 0."""
    is_open = (batches.tokens == 0) & (np.isin(kinds, LABELLED_KINDS) | serves)
    # Of a speculative round, the matmuls show the tokens that were tried, not those that were kept.
    is_open &= (kinds != DECODE) | (batches.requests == 0)
    rows = rows_where(take(is_open, step, False) & (matmul_rows > 0))
    if not len(rows):
        return batches
    cell, first = group(step[rows], matmul_rows[rows])
    rarest_first = rows[first[np.argsort(counts(cell, len(first)), kind="stable")]]
    tokens = batches.tokens.copy()
    tokens[step[rarest_first]] = matmul_rows[rarest_first]
    return batches.replace(tokens=tokens, requests=np.where(is_open & (kinds == DECODE), tokens, batches.requests))


def in_drafts(trace: Trace, marks: RangeRoles, time: Ints) -> Mask:
    ranges = trace.ranges[marks.role == Role.DRAFT]
    if not len(ranges):
        return np.zeros(len(time), np.bool_)
    order = np.argsort(ranges.start, kind="stable")
    latest = np.searchsorted(ranges.start[order], time, "right") - 1
    return take(np.maximum.accumulate(ranges.end[order]), latest, NO_TIME) > time


def with_draft_apart(modules: Modules, call_work: Ints, is_draft: Mask) -> Modules:
    """The inferred paths of the draft model's work, moved under `Draft`."""
    if not is_draft.any():
        return modules
    old, tree = modules.tree, Tree()
    plain = tree.absorb(old)
    moved = np.full(len(old), tree.add(ROOT, DRAFT))
    used = set(np.unique(modules.module[is_draft]).tolist())
    for module in range(len(old) - 1, FIRST_MODULE_ID - 1, -1):
        if module in used:
            used.add(old.parents[module])
    for module in sorted(module for module in used if module >= FIRST_MODULE_ID):
        parent = old.parents[module]
        moved[module] = tree.add(int(moved[NO_MODULE_ID if parent == ROOT else parent]), old.names[module])
    of_work = np.where(is_draft, moved[modules.module], plain[modules.module]).astype(modules.module.dtype)
    called = np.where(is_draft[call_work], moved[modules.called], plain[modules.called])
    # Each pass of the draft model, which ends in its head, is a call of `Draft`.
    ends_pass = is_draft[call_work] & (modules.called == old.ids.get(Part.HEAD.label, -1))
    called = np.append(called, np.full(ends_pass.sum(), moved[NO_MODULE_ID]))
    call_step = np.append(modules.call_step, modules.call_step[ends_pass])
    return replace(modules, tree=tree, module=of_work, called=called, call_step=call_step)
