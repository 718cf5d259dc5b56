"""A stage's communication calls as HCCL names and counts them, for the database and the Chrome trace alike."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from msprof_cli.simulator.comm.fabric import Exchange, Route
from msprof_cli.simulator.comm.link import Moment, SubTask
from msprof_cli.simulator.workload.job import Job, Stage
from msprof_cli.simulator.workload.timeline import Stretch
from msprof_cli.simulator.writers.names import ascend_name, group_digits
from msprof_cli.simulator.writers.text import joined
from msprof_cli.trace.model import Ints


def hccl_type(exchange: Exchange) -> str:
    return "BFP16" if exchange.dtype == "bf16" else exchange.dtype.upper()


def element_count(route: Route) -> int:
    """HCCL counts one rank's share where the ranks hold different parts."""
    exchange = route.exchange
    if exchange.op in ("all_gather", "reduce_scatter", "all_to_all"):
        return exchange.elements // len(route.members)
    return exchange.elements * exchange.entries


class Calls:
    """Arrays have an entry for each call of one step."""

    def __init__(self, job: Job, stage: Stage) -> None:
        self._layout, self._stage = job.layout, stage
        self.launches = np.flatnonzero(stage.is_exchange)
        self.works: list[int] = stage.work[self.launches].tolist()
        self.group = np.array([stage.groups.index(stage.exchanges[at].group) for at in self.works], np.int64)
        self._prefixes = [ascend_name(stage.exchanges[at], "") for at in self.works]
        # A call's number in its name counts the calls of its group.
        self._calls_a_step = np.bincount(self.group)[self.group]
        self._numbers = np.zeros(len(self.works), np.int64)
        for group in range(len(stage.groups)):
            self._numbers[self.group == group] = np.arange((self.group == group).sum())

    def names(self, stretch: Stretch) -> pa.Array:
        digits = [group_digits(self._layout.communicator(group, stretch.rank)) for group in self._stage.groups]
        numbers = stretch.steps * self._calls_a_step + self._numbers
        return joined(numbers.shape, self._prefixes, "_", [digits[at] for at in self.group], "_", numbers, "_1")

    def sub_tasks(self, rank: int) -> tuple[Ints, list[SubTask]]:
        """The sub-tasks of one step, and the position of each one's call."""
        tasks = {at: self._stage.route(at, rank).tasks(rank) for at in self._stage.exchanges}
        owners = np.repeat(np.arange(len(self.works)), np.array([len(tasks[at]) for at in self.works], np.int64))
        return owners, [task for at in self.works for task in tasks[at]]

    def sub_task_times(self, stretch: Stretch, owners: Ints, tasks: Sequence[SubTask]) -> tuple[Ints, Ints]:
        at = self.launches[owners]
        since, *offsets = np.array([(task.since, task.start_ns, task.end_ns) for task in tasks], np.int64).T
        start, end = (stretch.ready[:, at] + (offset * stretch.pace).astype(np.int64) for offset in offsets)
        return np.where(since == Moment.START, stretch.start[:, at], start), end
