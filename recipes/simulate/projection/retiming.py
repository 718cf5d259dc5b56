"""When a capture's work would run with other durations and another host: the whole of it, replayed as one step."""

import numpy as np

from msprof_cli.arrays import Floats, take
from msprof_cli.replay.job import Change, Replay
from msprof_cli.replay.rank_graph import Spent, Window, build_graph
from msprof_cli.trace.host import Cause
from msprof_cli.trace.model import NEVER, NO_TIME, Work
from msprof_cli.trace.rank import Rank


class Retiming:
    def __init__(self, rank: Rank) -> None:
        self._work = work = rank.work
        opening = min(work.start.min(), work.launch.min(where=work.launch != NO_TIME, initial=NEVER))
        one_step = np.zeros(len(work), np.int32)
        times = int(opening), work.end.max(keepdims=True), np.full(1, NO_TIME)
        window = Window(np.arange(len(work)), one_step, one_step[:1], *times)
        self._graph = build_graph(work, [window], rank.trace.syncs, rank.host.stalls)
        self._replay = Replay({0: self._graph})

    def work(self, duration: Floats, host_factor: float) -> Work:
        """A collective's `duration` leaves out its known waiting. That stays, like the program's own long pauses."""
        work, pieces, nodes = self._work, self._replay.pieces, self._graph.work
        factor = duration / (work.duration - work.waited).clip(1)
        is_device = np.isin(pieces["cause"], [Spent.COMPUTE, Spent.COPY, Spent.TRANSFER])
        is_launching = np.isin(pieces["cause"], [Cause.LAUNCH_BOUND, Cause.TASK_QUEUE])
        factors = np.select([is_device, is_launching], [factor[pieces["work"]], host_factor], 1)
        times = self._replay.times(Change(pieces["ns"] * (1 - factors)))
        end = times[nodes["end"]]
        start = end - work.waited - duration.round().astype(np.int64)
        issued = np.where(work.launch == NO_TIME, NO_TIME, take(times, nodes["issue"], NO_TIME))
        return work.replace(start=start, end=end, issued=issued)
