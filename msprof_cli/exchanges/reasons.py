"""Why a captured rank is late, and why stages are uneven. Only the few ranks concerned are read again for this."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

from msprof_cli.catalogue import cause_name
from msprof_cli.errors import InputError
from msprof_cli.executor import Workers
from msprof_cli.profile.load import Digests, Loading, load_profiles
from msprof_cli.profile.mean_step import MeanStep
from msprof_cli.profile.model import Profile, Selection
from msprof_cli.profile.stages import imbalance
from msprof_cli.profile.tables import unique_labels
from msprof_cli.trace.host import HOST_CAUSES, Cause
from msprof_cli.trace.model import Need
from msprof_cli.trace.tree import FIRST_MODULE_ID
from msprof_cli.words import duration

_MORE_WORK = 1.1
# These do not say what the host was doing, which its ops and Python calls may.
_VAGUE = (Cause.HOST_WORK.label, Cause.LAUNCH_BOUND.label)


class Rereader:
    def __init__(self, path: Path, steps: frozenset[int] | None, workers: Workers) -> None:
        self._path, self._steps, self._loading = path, steps, Loading(workers, skip_bad_ranks=True)

    def _summary(self, ranks: Iterable[int]) -> Profile | None:
        """None where those ranks have calls but no kernels."""
        options = Selection(ranks=frozenset(ranks), steps=self._steps)
        try:
            return load_profiles([(self._path, options)], self._loading, Digests(Need.WORK | Need.FRAMES))[0]
        except InputError:
            return None

    def imbalance(self, stages: pd.DataFrame) -> str | None:
        timed = stages.dropna(subset="compute_ns").sort_values("compute_ns")
        if len(timed) < 2:
            return None
        chosen = {ranks[0]: stage for stage, ranks in timed[["stage", "ranks"]].iloc[[0, -1]].itertuples(index=False)}
        if (summary := self._summary(chosen)) is None:
            return None
        summary.ranks["stage"] = summary.ranks["rank"].map(chosen)
        return imbalance(summary)

    def why_late(self, rank: int, like: int, delay_ns: float) -> str | None:
        """Set against a rank that waited for it. None unless one cause holds half of the delay."""
        summary = self._summary([rank, like])
        if summary is None or len(summary.ranks) < 2:
            return None
        whole = MeanStep.of(summary, None)
        ours, theirs = (MeanStep(summary, whole.weights, pd.Series({own: 1.0}), None) for own in (rank, like))
        labels = unique_labels(summary.tree.names, summary.tree.parents)
        idle = ours.idle.sub(theirs.idle, fill_value=0).reindex(HOST_CAUSES).drop(list(_VAGUE)).fillna(0)
        compute = ours.wall["compute_ns"] - theirs.wall["compute_ns"]
        if max(idle.max(), compute) < delay_ns / 2:
            return None
        if compute >= idle.max():
            text = f"Its kernels take {duration(compute)} a step longer than those of rank {like}."
            return f"{text} {_which_kernels(ours, theirs, labels)}"
        cause = str(idle.idxmax())
        where = ours.idle_places(cause).nlargest(1, "cost_ns")["what"].iloc[0]
        text = f"Its device waits {duration(idle.max())} a step longer for its host than that of rank {like}"
        text += f": {cause_name(cause)}"
        return f"{text} ({where})." if where else f"{text}."


def _which_kernels(ours: MeanStep, theirs: MeanStep, labels: list[str]) -> str:
    mine, other = (
        own.details[own.details["kind"] == "compute"].groupby("module")[["total_ns", "calls", "traffic_bytes"]].sum()
        for own in (ours, theirs)
    )
    mine, other = mine.align(other, fill_value=0)
    extra = mine["total_ns"] - other["total_ns"]
    module = int(extra.nlargest(1).index[0])
    before, after = other.loc[module], mine.loc[module]
    where = f"in {labels[module]}" if module >= FIRST_MODULE_ID else "in no module"
    text = f"The most, {duration(extra.max())}, is {where}"
    for figure, what in (("traffic_bytes", "data"), ("calls", "kernels")):
        if after[figure] > _MORE_WORK * before[figure] > 0:
            return f"{text}, which has more work: {after[figure] / before[figure]:.2f}x the {what}."
    if any(word in ours.profile.tree.paths[module].lower() for word in ("expert", "moe")):
        return f"{text}. Its experts may be given more tokens: look at the router's balance."
    if before["traffic_bytes"]:
        return f"{text}, on the same shapes: look at this device's clock, heat and memory."
    return f"{text}. With no shapes, more work and a slower device look alike."
