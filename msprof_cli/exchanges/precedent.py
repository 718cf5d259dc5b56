"""What a rank should have done, judged by its own earlier steps and by the ranks that play the same part.

A vote cannot choose in a group of two, or between the ranks of a cycle. But training repeats itself, so the rank at
fault is the one whose recent calls occur nowhere else.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from msprof_cli.exchanges.job import Array, Job, number_rows
from msprof_cli.readers.legacy.arrays import codes_of, renamed
from msprof_cli.trace.calls import NONE

_CONTEXT = 24
WHOLE = _CONTEXT + 1
"""The score of a call whose whole context occurs elsewhere."""


def site_codes(job: Job, depth: int | None) -> Array:
    """Call sites, told apart by their innermost `depth` frames only."""
    cut = renamed(job.calls["site"], lambda site: "\n".join(site.split("\n")[:depth]))
    return codes_of(cut).astype(np.int64)


class Precedents:
    def __init__(self, job: Job) -> None:
        self.job = job

    @cached_property
    def _position(self) -> Array:
        """Within the rank's scope."""
        scopes = number_rows(self.job["rank"], self.job.scope)
        position: Array = np.arange(len(scopes)) - np.searchsorted(scopes, scopes)
        return position

    @cached_property
    def _parts(self) -> Array:
        """Calls, in terms that are the same on ranks that play the same part in different groups."""
        job = self.job
        layouts = [(len(group.members), *np.diff(group.members[:2]).tolist()) for group in job.groups]
        layout = job.by_group(map(hash, layouts), 0)
        # What a call receives is not recorded if it hangs.
        known = ~job.is_op("recv", "scatter")
        shape, dtype = (np.where(known, job[column], NONE) for column in ("shape", "dtype"))
        return number_rows(job["op"], layout, shape, dtype, job["reduce_op"], job["tag"])

    @cached_property
    def _views(self) -> list[tuple[Array, bool]]:
        """Ways to tell calls apart, the strictest first, and whether only the rank's own past may be looked at."""
        job = self.job
        lowest = job.by_group((group.members[0] for group in job.groups), 0)
        root = np.where(job["root"] >= 0, job["root"] - lowest, NONE)
        views = []
        for depth in (None, 1):
            anywhere = number_rows(self._parts, site_codes(job, depth), root)
            views += [(number_rows(anywhere, job["group"], job["peer"]), True), (anywhere, False)]
        return views

    def _alike(self, tokens: Array, row: int, own_past: bool, ignored: Array | None) -> tuple[Array, Array]:
        """The other calls like this one, and for how many calls before them the likeness goes on."""
        ranks, position = self.job["rank"], self._position
        found = np.flatnonzero(tokens == tokens[row])
        earlier = (ranks[found] == ranks[row]) & (found < row)
        found = found[earlier if own_past else ranks[found] != ranks[row]]
        if ignored is not None:
            found = found[~ignored[found]]
        length, alive = np.ones(len(found), np.int64), np.arange(len(found))
        for back in range(1, min(position[row], _CONTEXT) + 1):
            alive = alive[position[found[alive]] >= back]
            alive = alive[tokens[found[alive] - back] == tokens[row - back]]
            length[alive] += 1
        # Where the other call's log begins, nothing before it can tell against it. A ring buffer's edge is no start.
        from_its_start = (length > position[found]) & self.job.whole_logs
        same_start = from_its_start & (position[found] == position[row])
        in_a_loop = from_its_start & own_past & (length > 1) & (self.job["step"][row] == NONE)
        return found, np.where(same_start | in_a_loop, WHOLE, length)

    def scores(self, rows: Sequence[int], ignored: Array | None = None) -> list[list[int]]:
        """For each view, how well each call follows a precedent: from 0 to `WHOLE`."""
        return [
            [int(self._alike(tokens, row, own_past, ignored)[1].max(initial=0)) for row in rows]
            for tokens, own_past in self._views
        ]

    def strays(self, rows: Sequence[int], ignored: Array | None = None) -> list[int] | None:
        """Those of the calls that have no precedent, if the others all have one."""
        every = self.scores(rows, ignored)
        choices = [[row for row, score in zip(rows, scores, strict=True) if score < WHOLE] for scores in every]
        return min((odd for odd in choices if 0 < len(odd) < len(rows)), key=len, default=None)

    def is_usual(self, row: int) -> bool:
        return any(scores[0] == WHOLE for scores in self.scores([row]))

    def usual_next(self, row: int) -> list[int]:
        """The calls that followed the best precedent of this one, up to the end of that scope."""
        for tokens, own_past in self._views:
            found, scores = self._alike(tokens, row, own_past, None)
            if len(found) and scores.max() == WHOLE:
                like = int(found[scores.argmax()])
                later = range(like + 1, min(like + 1 + _CONTEXT, row + 1 if own_past else len(tokens)))
                return [other for other in later if self._position[other] - self._position[like] == other - like]
        return []

    def ended_here_before(self, row: int) -> bool:
        """Whether a step that went like this one had no more calls."""
        return self.is_usual(row) and not self.usual_next(row)

    def same_call(self, row: int, other: int) -> bool:
        tokens = self._views[-1][0]
        return bool(tokens[row] == tokens[other])

    def cut_short(self, rank: int) -> bool:
        """Whether the rank's log repeats itself, and stops part of the way through a repeat."""
        rows = self.job.rows_of(rank)
        tokens = self._views[-1][0][rows.start : rows.stop][::-1]
        best_run, best_period = 0, 0
        for period in np.flatnonzero(tokens == tokens[:1])[1 : 1 + 4 * _CONTEXT].tolist():
            run = int(np.append(tokens[period:] == tokens[:-period], False).argmin())
            if run >= max(best_run, 1):
                best_run, best_period = run, period
        return best_period > 0 and best_run % best_period != 0 and best_run + best_period >= len(tokens) - _CONTEXT
