"""The order in which a pipeline stage takes its microbatches forward and backward."""

from itertools import accumulate
from typing import NamedTuple

from msprof_cli.simulator.workload.settings import Workload


class Pass(NamedTuple):
    microbatch: int
    forward: bool


def passes(workload: Workload, stage: int) -> list[Pass]:
    count = workload.microbatches
    forwards, backwards = ([Pass(at, forward) for at in range(count)] for forward in (True, False))
    if not workload.training:
        return forwards
    if workload.schedule == "gpipe":
        return forwards + backwards[::-1]
    # 1F1B: a stage runs ahead by one microbatch for each later stage, and then alternates.
    ahead = min(workload.layout.pp - 1 - stage, count)
    steady = [each for pair in zip(forwards[ahead:], backwards, strict=False) for each in pair]
    return forwards[:ahead] + steady + backwards[count - ahead :]


def most_in_flight(order: list[Pass]) -> int:
    """The most microbatches that have gone forward and not yet backward."""
    return max(accumulate(1 if each.forward else -1 for each in order))
