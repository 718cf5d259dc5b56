"""Waiting and transfer, and the rank that is late again and again.

The members of an exchange end at about the same moment, so the one with the shortest call came last, and its time is
the transfer. Only durations are compared: clocks differ between hosts.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pandas as pd

from msprof_cli.exchanges.activity import Activity, read_activity
from msprof_cli.exchanges.findings import NOTES, finding_at
from msprof_cli.exchanges.job import Array, number_rows
from msprof_cli.exchanges.pairing import Exchanges
from msprof_cli.exchanges.wording import call_text, ranks_text
from msprof_cli.findings import Finding
from msprof_cli.profile.peers import transfer_ns
from msprof_cli.trace.calls import NONE
from msprof_cli.words import counted, duration, percent

# A delay counts if it is this many times the usual scatter between ranks, which is taken to be at least a few
# microseconds on devices, and a time slice where the calls run on host threads.
_ABOVE_NOISE = 3
_LEAST_NOISE_NS, _LEAST_HOST_NOISE_NS = 5_000, 3_000_000
# The share of a step that a rank must lose: a large one in a few steps, or a small one in nearly all of many.
_LARGE_SHARE, _SMALL_SHARE, _MANY = 0.1, 0.02, 5
_MOST_NAMED = 4

WhyLate = Callable[[int, int, float], str | None]
"""From a late rank, one that waited for it, and its delay in a step."""


class Timing:
    """Nanoseconds for each row. A lane is one rank's calls in one stream."""

    def __init__(self, exchanges: Exchanges) -> None:
        self.exchanges, job = exchanges, exchanges.job
        self.duration: Array = job["end"] - job["start"]
        # A receive only waits, even while its data comes, so there the sender's call tells the transfer.
        waited = pd.Series(np.where(job["p2p"] & exchanges.matched, 0, job["waited"]))
        self.transfer: Array = transfer_ns(pd.Series(self.duration), waited, exchanges.of_row).to_numpy()
        self.wait: Array = self.duration - self.transfer
        self.lanes = number_rows(exchanges.stream, job["rank"])
        self._by_duration = np.lexsort((self.duration, exchanges.of_row))

    def _nth_shortest(self, place: Array) -> Array:
        """A row for each exchange."""
        rows: Array = self._by_duration[self.exchanges.starts + np.clip(place, 0, self.exchanges.size - 1)]
        return rows

    @cached_property
    def _elsewhere(self) -> Array:
        """The time that the rank spent in other calls since it last left a call together with these partners."""
        ranks = self.exchanges.job["rank"]
        together = pd.Series(np.where(self.exchanges.job["rooted"], 0, np.arange(1, len(ranks) + 1)))
        after_last = together.groupby(self.lanes).cummax().groupby(self.lanes).shift(fill_value=0).to_numpy()
        spent = np.append(0, np.cumsum(self.duration))
        times: Array = spent[:-1] - spent[np.maximum(after_last, np.searchsorted(ranks, ranks))]
        return times

    @cached_property
    def lateness(self) -> Array:
        """How long after the typical member each call began, less what the rank lost in other groups' calls.

        Messages are left out, since a pipeline's stages wait for each other by design.
        """
        typical = self._nth_shortest(self.exchanges.size // 2)[self.exchanges.of_row]
        inherited = np.maximum(self._elsewhere - self._elsewhere[typical], 0)
        return np.where(self.exchanges.job["p2p"], 0, np.maximum(self.duration[typical] - self.duration - inherited, 0))

    @cached_property
    def noise(self) -> float:
        """The usual scatter of the members' ends, less their clocks' offsets, or of all but the last one's starts."""
        exchanges, job = self.exchanges, self.exchanges.job
        joint = (exchanges.size > 1) & ~(job["p2p"] | job["rooted"])[exchanges.first_row]
        skew = pd.Series(job["end"] - job["end"][exchanges.first_row][exchanges.of_row])
        skew -= skew.groupby(self.lanes).transform("median")
        ends = exchanges.reduce(np.maximum, skew.to_numpy()) - exchanges.reduce(np.minimum, skew.to_numpy())
        starts = self.duration[self._nth_shortest(exchanges.size - 1)]
        starts = starts - self.duration[self._nth_shortest(exchanges.size // 2)]
        on_host = any(dump.backend == "gloo" for dump in job.dumps.values())
        least = _LEAST_HOST_NOISE_NS if on_host else _LEAST_NOISE_NS
        return max(least, *(float(np.median(scatter[joint])) for scatter in (ends, starts))) if joint.any() else least


def late_ranks(timing: Timing, why_late: WhyLate) -> list[Finding]:
    """A rank that is late only because it waited for another is not named."""
    job = timing.exchanges.job
    if not len(job):
        return []
    late = np.where(timing.lateness > _ABOVE_NOISE * timing.noise, timing.lateness, 0)
    has_steps = len(np.unique(job["step"][job["step"] != NONE])) > 1
    calls = pd.DataFrame({name: job[name] for name in ("rank", "start", "end")})
    # With no steps to repeat, each stretch that ends in a joint call stands for one.
    joint = timing.exchanges.matched & ~job["p2p"]
    calls["period"] = job["step"] if has_steps else np.cumsum(joint) - joint
    # With jitter, a rank waits for its partners about as long as they wait for it.
    in_turn = (np.bincount(timing.lanes, late) > 0)[timing.lanes] & (timing.wait > _ABOVE_NOISE * timing.noise)
    calls["late"], calls["wait"] = late, np.where(in_turn, timing.wait, 0)
    periods = calls[calls["period"] != NONE].groupby(["rank", "period"], as_index=False)
    table = periods.agg(start=("start", "min"), end=("end", "max"), late=("late", "sum"), wait=("wait", "sum"))
    _mark_own_delays(table, has_steps=has_steps)
    suspects = table["rank"][table["own"]].unique().tolist()
    found = [finding for rank in suspects if (finding := _judge(timing, rank, table, late, has_steps=has_steps))]
    totals = np.bincount(job["rank"], late)
    found.sort(key=lambda finding: -totals[finding.ranks[0]])
    for finding in found[:_MOST_NAMED]:
        finding.evidence += _reasons(timing, finding, late, why_late)
    if len(found) > _MOST_NAMED:
        rest = ranks_text(finding.ranks[0] for finding in found[_MOST_NAMED:])
        found[_MOST_NAMED - 1].evidence.append(f"Late by less: {rest}.")
    return found[:_MOST_NAMED]


def _mark_own_delays(table: pd.DataFrame, *, has_steps: bool) -> None:
    """Add each period's `length`, and `own`: whether the rank was late in it by much more than it waited itself."""
    since_last = table.groupby("rank")["end"].diff()
    usual = since_last.groupby(table["rank"]).transform("median")
    table["length"] = since_last.fillna(usual).fillna(table["end"] - table["start"]).clip(lower=table["late"])
    table["own"] = (table["late"] > 2 * table["wait"]) & (table["late"] >= _SMALL_SHARE * table["length"])
    if not has_steps:
        totals = table.groupby("rank")[["late", "wait"]].transform("sum")
        table["own"] &= totals["late"] > 2 * totals["wait"]


def _judge(timing: Timing, rank: int, table: pd.DataFrame, late: Array, *, has_steps: bool) -> Finding | None:
    own = table[table["rank"] == rank]
    times = own[own["own"]]
    large = int((times["late"] >= _LARGE_SHARE * times["length"]).sum())
    share = times["late"].sum() / max(own["length"].sum(), 1)
    if has_steps:
        by_others = table[(table["rank"] != rank) & table["own"] & (table["late"] >= times["late"].median() / 2)]
        rivalry = by_others.groupby("rank").size().to_numpy().max(initial=0)
        stands_out = large >= 3 * max(rivalry, 1) or (len(times) == len(own) >= 3 and not rivalry)
        repeats = (large >= 2 and 2 * large > len(own)) or stands_out or len(times) >= max(_MANY, 0.8 * len(own))
    else:
        # One long wait at the start, as ranks enter the capture, is not a habit.
        rest = (times["late"].sum() - times["late"].max()) / max(own["length"].sum(), 1)
        repeats = len(times) >= 3 and rest >= _LARGE_SHARE / 2 and share >= _LARGE_SHARE
    if not repeats:
        return None
    job = timing.exchanges.job
    rows = np.flatnonzero((job["rank"] == rank) & (late > 0))
    row = rows[late[rows] >= np.median(late[rows])][0]
    periods = counted(len(own), "step" if has_steps else "call")
    delays = pd.Series(late[rows]).groupby(job["step"][rows] if has_steps else rows).max()
    delay = duration(float(np.median(delays)))
    finding = finding_at(job, row, "late_rank", [rank], times=len(times), periods=periods, delay=delay)
    finding.cost_ns = float(times["late"].sum() / (len(own) if has_steps else 1))
    peers = np.isin(timing.exchanges.of_row, timing.exchanges.of_row[rows]) & (job["rank"] != rank)
    waiting, total = timing.wait[peers].sum(), timing.duration[peers].sum()
    finding.consequences.append(
        f"Its partners ({ranks_text(job['rank'][peers])}) wait for it in {call_text(job, row)}: "
        f"{percent(waiting / max(total, 1))} of their time in those calls is waiting, and the rest is transfer."
    )
    return finding


def _activity_before(timing: Timing, rows: Array) -> Activity:
    """Between each of one rank's calls and the end of the call before it."""
    job = timing.exchanges.job
    rows = np.sort(rows)
    ends = np.maximum.accumulate(job["start"][rows])
    starts = np.clip(job["end"][rows - 1], np.append(job["end"][rows[0] - 1], ends[:-1]), ends)
    rank = job["rank"][rows[0]]
    return read_activity(job.sources[rank], job.places[rank], starts, ends)


def _reasons(timing: Timing, finding: Finding, late: Array, why_late: WhyLate) -> list[str]:
    job, (rank,), (row,) = timing.exchanges.job, finding.ranks, finding.rows
    partners = timing.exchanges.with_row(row)
    waiter = int(job["rank"][partners[timing.wait[partners].argmax()]])
    reason = why_late(rank, waiter, finding.cost_ns or 0) if job.dumps[rank].steps else None
    return [reason] if reason else _meanwhile(timing, rank, late)


def _meanwhile(timing: Timing, rank: int, late: Array) -> list[str]:
    """What the rank spent more time on, before the calls that it was late for, than a rank that waited."""
    exchanges, job = timing.exchanges, timing.exchanges.job
    follows = np.append(False, job["rank"][1:] == job["rank"][:-1])
    rows = np.flatnonzero((job["rank"] == rank) & (late > 0) & follows)
    peers = np.flatnonzero(np.isin(exchanges.of_row, exchanges.of_row[rows]) & (job["rank"] != rank) & follows)
    if not len(peers):
        return []
    peers = peers[job["rank"][peers] == np.bincount(job["rank"][peers], timing.wait[peers]).argmax()]
    rows = rows[np.isin(exchanges.of_row[rows], exchanges.of_row[peers])]
    if not len(rows) or not all(job.sources[own].format.has_work for own in (rank, job["rank"][peers[0]])):
        return []
    ours, theirs = _activity_before(timing, rows), _activity_before(timing, peers)
    lost = late[rows].sum() / 2
    device = {name: time - theirs.device.get(name, 0) for name, time in ours.device.items()}
    if sum(ours.device.values()) - sum(theirs.device.values()) >= lost:
        names = sorted(device, key=device.__getitem__, reverse=True)[:3]
        return [f"Meanwhile its device was computing for longer than others', most of all in {', '.join(names)}."]
    longer = [name for name, time in ours.host.items() if time - theirs.host.get(name, 0) >= lost]
    if innermost := sorted(longer, key=ours.host.__getitem__)[:3]:
        return [f"Meanwhile its host was in {', within '.join(innermost)}."]
    return [NOTES["nothing_recorded"]]
