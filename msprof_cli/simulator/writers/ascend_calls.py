"""A rank's communication calls as HCCL names and counts them, for the database and the Chrome trace alike."""

import numpy as np
import pyarrow as pa

from msprof_cli.simulator.comm.fabric import Exchange, Route
from msprof_cli.simulator.comm.link import SubTask
from msprof_cli.simulator.workload.timeline import Stretch, Times
from msprof_cli.simulator.writers.names import ascend_name, group_digits
from msprof_cli.simulator.writers.text import joined


def hccl_type(exchange: Exchange) -> str:
    return "BFP16" if exchange.dtype == "bf16" else exchange.dtype.upper()


def element_count(route: Route) -> int:
    """HCCL counts one rank's share where the ranks hold different parts."""
    exchange = route.exchange
    if exchange.op in ("all_gather", "reduce_scatter", "all_to_all"):
        return exchange.elements // len(route.members)
    return exchange.elements * exchange.entries


class HcclCalls:
    def __init__(self, stretch: Stretch) -> None:
        self._stretch, stage = stretch, stretch.stage
        self.routes = {work: stage.route(work, stretch.rank) for work in stage.exchanges}
        # For each call of one step: its position among the launches, the program's works and the stage's groups.
        self.launches = np.flatnonzero(stage.is_exchange)
        self.works: list[int] = stage.work[self.launches].tolist()
        self.group = np.array([stage.groups.index(stage.exchanges[work].group) for work in self.works], np.int64)
        # The sub-tasks of one step, and the position of each one's call.
        tasks = {work: _with_greetings(route, stretch.rank) for work, route in self.routes.items()}
        self.tasks = [task for work in self.works for task in tasks[work]]
        self.owners = np.array([call for call, work in enumerate(self.works) for _ in tasks[work]], np.int64)

    def names(self) -> pa.Array:
        """Such as hcom_allReduce__503_7_1, for call 7 of the group whose digits are 503."""
        prefixes = [ascend_name(self.routes[work].exchange) for work in self.works]
        digits = np.array([group_digits(each) for each in self._stretch.communicators])[self.group]
        numbers = self._stretch.steps * np.bincount(self.group)[self.group]
        for group in np.unique(self.group):
            numbers[:, self.group == group] += np.arange((self.group == group).sum())
        return joined(numbers.shape, prefixes, "_", digits.tolist(), "_", numbers, "_1")

    def task_times(self) -> Times:
        stretch, at = self._stretch, self.launches[self.owners]
        from_arrival, *offsets = np.array([(task.from_arrival, task.start_ns, task.end_ns) for task in self.tasks]).T
        start, end = (stretch.ready[:, at] + (offset * stretch.pace).astype(np.int64) for offset in offsets)
        start = np.where(from_arrival, stretch.start[:, at], start)
        # A greeting ends when its own peer has come, and the wait for other servers begins once all of those have.
        greetings = np.flatnonzero([task.from_arrival and task.plane > 0 for task in self.tasks])
        if len(greetings):
            peers = [self.routes[self.works[self.owners[n]]].members[self.tasks[n].peer or 0] for n in greetings]
            answered = stretch.begin + stretch.stage_starts[:, np.array(peers) - stretch.stage.ranks[0], at[greetings]]
            end[:, greetings] = np.maximum(start[:, greetings], answered)
            calls, first = np.unique(self.owners[greetings], return_index=True)
            start[:, np.searchsorted(self.owners, calls)] = np.maximum.reduceat(end[:, greetings], first, axis=1)
        return start, end


def _with_greetings(route: Route, rank: int) -> list[SubTask]:
    """As in real captures, a mesh begins by waiting for each of its peers at once."""
    waiting, *tasks = route.tasks(rank)
    if route.legs[0].algorithm != "mesh":
        return [waiting, *tasks]
    index = route.members.index(rank)
    greetings = [waiting._replace(peer=peer, plane=plane) for plane, peer in enumerate(route.legs[0].peers(index), 1)]
    return [waiting._replace(peer=route.legs[-1].peers(index)[0]), *greetings, *tasks]
