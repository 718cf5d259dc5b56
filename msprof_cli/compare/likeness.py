"""Where FLOPs are not known, what else shows that two sides run one model.

Fusing and porting change the calls of some kinds of kernel, but leave something alike. Unrelated models share nothing.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from msprof_cli.catalogue import Phrase, phrase
from msprof_cli.compare.sides import Side
from msprof_cli.profile.coverage import mean_share
from msprof_cli.trace.inference.parts import Part
from msprof_cli.trace.modules import INFERRED
from msprof_cli.trace.tree import NO_MODULE_ID

# Padding a vocabulary or a sequence, or a call more or less at a capture's edge, changes the work by less.
SAME_WORK = 1.1
# With less of the time covered, what a side shows is only a lower bound.
NEARLY_ALL = 0.9
# A category with less of the time and fewer calls, like a CNN's one matmul, does not grow with the model.
NOTABLE_SHARE, NOTABLE_CALLS = 0.02, 8
# One count alone shows something only if it is nearly exact. Unrelated models often come within a tenth.
_SAME_CALLS = 1.03
# With nothing else to go by, neither fusing nor another chip explains a larger factor in calls or in time.
_MOST_PLAUSIBLE = 10
LAYER_CATEGORIES = ["attention", "convolution", "matmul", "norm", "softmax"]
COUNTED_CATEGORIES = [*LAYER_CATEGORIES, "activation", "pooling"]
"""Their calls follow the model. Those of casts, copies and elementwise kernels follow the framework."""
DOUBTS = "other_work.nothing_alike", "other_work.far_apart"
"""These do not show that the work differs, but only that nothing shows it to be the same."""


def shared_categories(before: pd.DataFrame, after: pd.DataFrame, among: list[str]) -> list[str]:
    """The notable ones that both sides run."""
    old, new = before.loc[among], after.loc[among]
    is_notable = (np.maximum(old["share"], new["share"]) >= NOTABLE_SHARE) | (
        np.maximum(old["calls"], new["calls"]) >= NOTABLE_CALLS
    )
    return old.index[is_notable & (old["calls"] > 0) & (new["calls"] > 0)].tolist()


def counts_of(before: pd.DataFrame, after: pd.DataFrame) -> list[Phrase]:
    return [
        phrase("other_work.count", before=before.loc[name, "calls"], after=after.loc[name, "calls"], category=name)
        for name in before.index
    ]


def as_one_category(side: pd.DataFrame) -> pd.DataFrame:
    return side.sum().to_frame("compute").T


def inferred_layers(side: Side) -> float:
    """How many a step runs forward, or 0 where they are not known."""
    profile = side.profile
    if profile.structure != INFERRED or mean_share(profile, "module_share") < NEARLY_ALL:
        return 0
    is_layer = profile.module_steps["module"] == profile.tree.ids.get(Part.LAYER.label, -1)
    return float(side.weights.per_step(profile.module_steps[is_layer], ["calls"])["calls"].sum() / len(profile.ranks))


def share_most_time(compute: Sequence[pd.DataFrame], key: str, *ignored: int) -> bool:
    """Whether each side spends most of its time under values of `key` that the other has too."""
    before, after = (set(rows[key].dropna()) for rows in compute)
    shared = (before & after) - set(ignored)
    return all(rows["total_ns"][rows[key].isin(shared)].sum() > rows["total_ns"].sum() / 2 for rows in compute)


def nothing_alike(
    sides: Sequence[Side],
    compute: Sequence[pd.DataFrame],
    before: pd.DataFrame,
    after: pd.DataFrame,
    more_devices: float,
) -> Iterator[Phrase]:
    """`before` and `after` have the sums of each category."""

    def agree(old: float, new: float, within: float) -> bool:
        return old > 0 and any(_is_within(new * factor / old, within) for factor in (1, more_devices))

    is_marked = sides[0].profile.structure != INFERRED
    if is_marked and share_most_time(compute, "node", NO_MODULE_ID):
        return
    if agree(inferred_layers(sides[0]), inferred_layers(sides[1]), SAME_WORK):
        return
    categories = shared_categories(before, after, COUNTED_CATEGORIES)
    calls = [(before["calls"][name], after["calls"][name]) for name in categories]
    if any(agree(old, new, _SAME_CALLS) for old, new in calls):
        return
    # Some libraries split each attention, and join its parts in a second kernel.
    old, new = before["calls"]["attention"], after["calls"]["attention"]
    if agree(2 * old, new, _SAME_CALLS) or agree(old, 2 * new, _SAME_CALLS):
        return
    if calls and all(agree(old, new, SAME_WORK) for old, new in calls):
        return
    if len(categories) > 1:
        yield phrase("other_work.nothing_alike", counts=counts_of(before.loc[categories], after.loc[categories]))
    elif not share_most_time(compute, "kernel") and not share_most_time(compute, "op"):
        yield from _implausible(compute, before, after)


def _implausible(compute: Sequence[pd.DataFrame], before: pd.DataFrame, after: pd.DataFrame) -> Iterator[Phrase]:
    """One kind of kernel can be any amount slower, as on AI CPU, so time counts only between different kinds."""
    old, new = as_one_category(before), as_one_category(after)
    growth = (new / old).iloc[0]
    hides_calls = any(side["calls"]["graph replay"] for side in (before, after))
    if not hides_calls and not _is_within(growth["calls"], _MOST_PLAUSIBLE):
        yield phrase("other_work.nothing_alike", counts=counts_of(old, new))
    elif not _is_within(growth["total_ns"], _MOST_PLAUSIBLE) and not share_most_time(compute, "category"):
        yield phrase("other_work.far_apart", before=old["total_ns"].sum(), after=new["total_ns"].sum())


def _is_within(ratio: float, factor: float) -> bool:
    return bool(1 / factor <= ratio <= factor)
