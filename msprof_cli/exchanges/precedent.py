"""What a rank should have done, judged by its own earlier steps and by the ranks that play the same part.

A vote cannot choose in a group of two, or between the ranks of a cycle. But training repeats itself, so the rank at
fault is the one whose recent calls occur nowhere else.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from msprof_cli.arrays import Array
from msprof_cli.exchanges.job import Job, number_rows
from msprof_cli.trace.calls import NONE

# So many calls before a call are its context: enough to tell one place in a step from another, and cheap to compare.
_CONTEXT = 24
# The score of a call whose whole context occurs elsewhere.
_FULL_SCORE = _CONTEXT + 1
# Each period that is tried costs a pass over the rank's log.
_MOST_PERIODS = 96


class _Likeness(NamedTuple):
    """One way to tell which calls are alike."""

    tokens: Array
    """Equal for calls that are alike."""
    on_same_rank: bool
    """Precedents are sought in the rank's own past. If unset, they are sought on the other ranks."""


def site_codes(job: Job, depth: int | None) -> Array:
    """Call sites, told apart by their innermost `depth` frames only."""
    return job.names("site").renamed(lambda site: "\n".join(site.split("\n")[:depth])).codes.astype(np.int64)


class Precedents:
    def __init__(self, job: Job) -> None:
        self.job = job

    @cached_property
    def _position(self) -> Array:
        """Each call's position among those of its rank and scope."""
        scopes = number_rows(self.job["rank"], self.job.scope)
        return np.arange(len(scopes)) - np.searchsorted(scopes, scopes)

    @cached_property
    def _likenesses(self) -> list[_Likeness]:
        """The strictest first. Groups and roots are put in terms that are the same on ranks that play the same part."""
        job = self.job
        layouts = [(len(group.members), *np.diff(group.members[:2]).tolist()) for group in job.groups]
        first_member = job.by_group((group.members[0] for group in job.groups), 0)
        root = np.where(job["root"] >= 0, job["root"] - first_member, NONE)
        # What a call receives is not recorded if it hangs.
        known = ~job.is_op("recv", "scatter")
        shape, dtype = np.where(known, job["shape"], NONE), np.where(known, job["dtype"], NONE)
        calls = number_rows(job["op"], job.by_group(map(hash, layouts), 0), shape, dtype, job["reduce_op"], job["tag"])
        likenesses = []
        for depth in (None, 1):
            tokens = number_rows(calls, site_codes(job, depth), root)
            likenesses.append(_Likeness(number_rows(tokens, job["group"], job["peer"]), on_same_rank=True))
            likenesses.append(_Likeness(tokens, on_same_rank=False))
        return likenesses

    def _find_alike(self, likeness: _Likeness, row: int, ignored: Array | None) -> tuple[Array, Array]:
        """The other calls like this one, and a score for each: for how many calls back the likeness goes on."""
        tokens, ranks, position = likeness.tokens, self.job["rank"], self._position
        found = np.flatnonzero(tokens == tokens[row])
        on_same_rank = ranks[found] == ranks[row]
        found = found[on_same_rank & (found < row)] if likeness.on_same_rank else found[~on_same_rank]
        if ignored is not None:
            found = found[~ignored[found]]
        length, still_alike = np.ones(len(found), np.int64), np.arange(len(found))
        for back in range(1, min(position[row], _CONTEXT) + 1):
            still_alike = still_alike[position[found[still_alike]] >= back]
            still_alike = still_alike[tokens[found[still_alike] - back] == tokens[row - back]]
            length[still_alike] += 1
        # Where the other call's log begins, nothing before it can tell against it. A ring buffer's edge is no start.
        from_its_start = (length > position[found]) & self.job.whole_logs
        same_start = from_its_start & (position[found] == position[row])
        in_a_loop = from_its_start & likeness.on_same_rank & (length > 1) & (self.job["step"][row] == NONE)
        return found, np.where(same_start | in_a_loop, _FULL_SCORE, length)

    def _score(self, likeness: _Likeness, row: int, ignored: Array | None = None) -> int:
        return int(self._find_alike(likeness, row, ignored)[1].max(initial=0))

    def strays(self, rows: Sequence[int], ignored: Array | None = None) -> list[int]:
        """Those of the calls that have no precedent, if some of the others have one."""
        choices = [[row for row in rows if self._score(way, row, ignored) < _FULL_SCORE] for way in self._likenesses]
        return min((strays for strays in choices if 0 < len(strays) < len(rows)), key=len, default=[])

    def is_usual(self, row: int) -> bool:
        return any(self._score(likeness, row) == _FULL_SCORE for likeness in self._likenesses)

    def is_unheard_of(self, row: int) -> bool:
        """Whether no other rank makes a call like this one anywhere."""
        return self._score(self._likenesses[-1], row) == 0

    def usual_next(self, row: int) -> list[int]:
        """The calls that followed the best precedent of this one, up to the end of that scope."""
        for likeness in self._likenesses:
            found, scores = self._find_alike(likeness, row, None)
            if len(found) and scores.max() == _FULL_SCORE:
                best = int(found[scores.argmax()])
                end = row + 1 if likeness.on_same_rank else len(self.job)
                later = range(best + 1, min(best + 1 + _CONTEXT, end))
                return [other for other in later if self._position[other] - self._position[best] == other - best]
        return []

    def ended_here_before(self, row: int) -> bool:
        """Whether a step that went like this one had no more calls."""
        return self.is_usual(row) and not self.usual_next(row)

    def same_call(self, row: int, other: int) -> bool:
        tokens = self._likenesses[-1].tokens
        return bool(tokens[row] == tokens[other])

    def is_cut_short(self, rank: int) -> bool:
        """Whether the rank's log repeats itself, and stops part of the way through a repeat."""
        rows = self.job.rows_of(rank)
        backwards = self._likenesses[-1].tokens[rows.start : rows.stop][::-1]
        best_run, best_period = 0, 0
        for period in np.flatnonzero(backwards == backwards[:1])[1 : 1 + _MOST_PERIODS].tolist():
            run = int(np.append(backwards[period:] == backwards[:-period], False).argmin())
            if run >= max(best_run, 1):
                best_run, best_period = run, period
        return best_period > 0 and best_run % best_period != 0 and best_run + best_period >= len(rows) - _CONTEXT
