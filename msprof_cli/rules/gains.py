"""What mending each finding would win, by replaying the step with its cure; and the findings in that order."""

from collections.abc import Sequence
from functools import cached_property, reduce
from operator import or_

import numpy as np
import pandas as pd

from msprof_cli.arrays import Floats, Mask
from msprof_cli.catalogue import phrase
from msprof_cli.findings import SMALLEST_SHARE, Cure, Finding
from msprof_cli.profile.graphs import ProfileReplay
from msprof_cli.profile.weights import MeanStep
from msprof_cli.replay.graph import Link
from msprof_cli.replay.job import Change
from msprof_cli.replay.rank_graph import CAUSE_NAMES, Spent
from msprof_cli.trace.host import HOST_CAUSES

TOGETHER = 3
"""Gains overlap, so that of this many findings is also replayed as one."""
# A finding that gains under this share of its cost is told what hides it.
_MOSTLY_HIDDEN = 0.25


def is_no_gain(gain_ns: float | None, wall_ns: float) -> bool:
    """Nothing that two runs would show."""
    return gain_ns is not None and gain_ns < SMALLEST_SHARE * wall_ns / 2


def by_gain(findings: Sequence[Finding], wall_ns: float) -> list[Finding]:
    """Those that cannot be replayed come after those that gain, and before those that gain nothing."""

    def order(finding: Finding) -> tuple[bool, bool, float, float]:
        is_unknown = finding.gain_ns is None
        return is_no_gain(finding.gain_ns, wall_ns), is_unknown, -(finding.gain_ns or 0), -(finding.cost_ns or 0)

    return sorted(findings, key=order)


class Gains:
    """Its figures are for the mean step, of which the replayed steps may be a sample."""

    def __init__(self, replayed: ProfileReplay, step: MeanStep) -> None:
        self._replayed, self._replay, self._step = replayed, replayed.replay, step
        self._changes: dict[int, Change] = {}
        self.scale = step.wall["wall_ns"] / (self._replay.wall_ns or 1)

    def of(self, change: Change) -> float:
        return self.scale * self._replay.gain_ns(change)

    def fill_in(self, finding: Finding, change: Change | None = None) -> None:
        """By its own cure, unless a change is given."""
        change = change or (self._change(finding.cure) if finding.cure else None)
        # The replayed steps may hold nothing of a stall that came only once.
        if change is None or not (change.saving_ns.any() or change.without):
            return
        self._changes[id(finding)] = change
        most_ns = finding.cure.most_ns if finding.cure else None
        finding.gain_ns = min(max(self.of(change), 0), np.inf if most_ns is None else most_ns)
        if finding.gain_ns < _MOSTLY_HIDDEN * (finding.cost_ns or 0):
            finding.evidence.append(phrase(f"hidden.{self._hider(change, finding.cost_ns or 0)}"))

    def together(self, findings: Sequence[Finding]) -> float | None:
        """Of the first few that have a gain."""
        replayed = [finding for finding in findings if finding.gain_ns is not None][:TOGETHER]
        if len(replayed) < 2:
            return replayed[0].gain_ns if replayed else None
        gain_ns = self.of(reduce(or_, (self._changes[id(finding)] for finding in replayed)))
        # A cure that is replayed whole, though only its growth is meant, wins too much here as it did alone.
        if any(finding.cure and finding.cure.most_ns is not None for finding in replayed):
            gain_ns = min(gain_ns, sum(max(finding.gain_ns or 0, finding.cost_ns or 0) for finding in replayed))
        return max(gain_ns, replayed[0].gain_ns or 0)

    @cached_property
    def _without_host(self) -> tuple[Change, float]:
        change = self._replay.without_time(*map(CAUSE_NAMES.index, HOST_CAUSES))
        return change, self.of(change)

    def _hider(self, change: Change, cost_ns: float) -> str:
        """What must go as well, for the change to pay."""
        without_host, host_gain_ns = self._without_host
        if self.of(change | without_host) - host_gain_ns >= _MOSTLY_HIDDEN * cost_ns:
            return "host"
        alone = Change(self._replay.without_time(Spent.PEER_WAIT).saving_ns, (Link.PEER,))
        if self._replay.is_joined and self.of(change | alone) - self.of(alone) >= _MOSTLY_HIDDEN * cost_ns:
            return "peers"
        is_on_host = not change.saving_ns[without_host.saving_ns == 0].any()
        return "other_host_work" if is_on_host and host_gain_ns >= _MOSTLY_HIDDEN * cost_ns else "device"

    def _change(self, cure: Cure) -> Change:
        saving_ns = self._replay.without_time(*map(CAUSE_NAMES.index, cure.causes)).saving_ns
        if cure.work is not None:
            saving_ns *= self._shares(cure.work)[self._replayed.description]
        if cure.steps is not None:
            saving_ns *= self._in_steps(cure.steps)
        if cure.other_steps is not None:
            saving_ns *= ~self._in_steps(cure.other_steps)
        without = [Link.BLOCKING] if cure.stops_blocking else []
        if "peer_wait" in cure.causes and self._replay.is_joined:
            without.append(Link.PEER)
        return Change(saving_ns, tuple(without))

    def _in_steps(self, steps: pd.DataFrame) -> Mask:
        pieces = self._replay.pieces
        return pd.MultiIndex.from_arrays([pieces["rank"], pieces["step"]]).isin(pd.MultiIndex.from_frame(steps))

    def _shares(self, work: pd.DataFrame) -> Floats:
        """For each description of work, the share of its time that goes."""
        keys = [name for name in work.columns if name != "cost_ns"]

        def keyed(rows: pd.DataFrame) -> pd.DataFrame:
            texts = [name for name in keys if name not in ("module", "rank")]
            return rows.assign(**{name: rows[name].astype(object).fillna("") for name in texts})

        if "cost_ns" in work:
            details = self._step.details
            own_ns = keyed(details).assign(ns=details["total_ns"] - details["peer_wait_ns"]).groupby(keys)["ns"].sum()
            share = (keyed(work).groupby(keys)["cost_ns"].sum() / own_ns).clip(0, 1)
        else:
            share = keyed(work).groupby(keys).size().clip(upper=1)
        shares = keyed(self._replayed.descriptions[keys]).join(share.rename("share"), on=keys)["share"]
        return shares.fillna(0).to_numpy(float)
