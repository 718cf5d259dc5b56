"""Linking each call to its partners.

The k-th call on a group meets the k-th of every other member, and the k-th send meets the k-th receive with the same
sender, receiver, group and tag. Both are one sort, so the cost goes with the number of calls.
"""

import numpy as np

from msprof_cli.exchanges.alignment import align, numbered_counts
from msprof_cli.exchanges.any_source import settle_any_sources
from msprof_cli.exchanges.job import Array, Job, count_within, first_rows, number_rows
from msprof_cli.exchanges.recorders import blind_messages, drop_shifted_numbers, undo_aborts
from msprof_cli.notices import counted_notices
from msprof_cli.readers.flight.dump import FLIGHT_RECORDER
from msprof_cli.readers.msprobe.folders import MSPROBE
from msprof_cli.trace.calls import DEFAULT_GROUP, NONE, State

EXACT, INFERRED, AMBIGUOUS = range(3)
CERTAINTIES = ("exact", "inferred", "ambiguous")


class Exchanges:
    """Every call is in one exchange, if only by itself. A stream is a group's collectives, or one queue of messages.

    `stream` and `certainty` go by row. The stream of a call that cannot have a partner is `NONE`.
    """

    def __init__(self, job: Job, keys: Array, stream: Array, certainty: Array) -> None:
        """Rows with equal `keys` are one exchange."""
        self.job, self.stream, self.certainty = job, stream, certainty
        self.of_row = _in_program_order(job, number_rows(keys))
        self.size: Array = np.bincount(self.of_row)
        self.order = np.argsort(self.of_row, kind="stable")  # All rows, by exchange and then by rank.
        self.starts: Array = np.cumsum(self.size) - self.size
        self.first_row: Array = self.order[self.starts]
        self.matched: Array = (self.size > 1)[self.of_row]
        """By row: whether the call has a partner."""
        members = job.by_group((len(group.members) for group in job.groups), 1)
        wanted = np.where(stream == NONE, 1, np.where(job["peer"] >= 0, 2, members))
        self.wanted: Array = wanted[self.first_row]
        """How many calls each would have, were every rank there."""
        self.incomplete: Array = self.size < self.wanted

    def rows(self, exchange: int) -> Array:
        return self.order[self.starts[exchange] : self.starts[exchange] + self.size[exchange]]

    def with_row(self, row: int) -> Array:
        return self.rows(self.of_row[row])

    def reduce(self, function: np.ufunc, values: Array) -> Array:
        """One value for each exchange, from a value for each row."""
        return function.reduceat(values[self.order], self.starts) if len(values) else values

    def highest(self, values: Array) -> Array:
        """For each row, the highest of the values in its exchange."""
        return self.reduce(np.maximum, values)[self.of_row]

    def varies(self, codes: Array) -> Array:
        """Whether each exchange's calls differ in these codes. Negative ones are unknown."""
        known = np.where(codes >= 0, codes.astype(np.int64), np.iinfo(np.int64).max)
        differs: Array = self.reduce(np.minimum, known) < self.reduce(np.maximum, codes)
        return differs

    def lacking(self, exchange: int) -> list[int]:
        """The ranks that belong in the exchange and have no call in it."""
        if not self.incomplete[exchange]:
            return []
        job, row = self.job, self.first_row[exchange]
        if job["peer"][row] >= 0:
            return [int(job["peer"][row])]
        ranks: list[int] = np.setdiff1d(job.group_of(row).members, job["rank"][self.rows(exchange)]).tolist()
        return ranks


def pair(job: Job) -> Exchanges:
    certainty = np.where(settle_any_sources(job), AMBIGUOUS, EXACT).astype(np.int8)
    _assume_peers(job)
    drop_shifted_numbers(job)
    job["blind"] = blind_messages(job)
    job["peer"] = np.where(job["blind"], NONE, job["peer"])
    sends = job.is_op("send")
    addressed = job.is_op("send", "recv") & (job["peer"] >= 0) & (job["group"] >= 0)
    # A batch of unknown items can still be paired as a whole, if it can have only one peer.
    in_pairs = job.is_op("send_recv") & (_in_group_of_two(job) | (job["peer"] >= 0)) & ~job["blind"]
    rows = np.flatnonzero(addressed | in_pairs | (~job["p2p"] & (job["group"] >= 0)))

    leads = np.where(in_pairs, job["rank"] < job["peer"], sends)
    has_peer = addressed | (in_pairs & ~_in_group_of_two(job))
    sender = np.where(has_peer, np.where(leads, job["rank"], job["peer"]), NONE)[rows]
    receiver = np.where(has_peer, np.where(leads, job["peer"], job["rank"]), NONE)[rows]
    streams = number_rows(job.scope[rows], job["group"][rows], sender, receiver, in_pairs[rows])
    sides = np.where(addressed, sends, job["rank"])[rows]
    streams = number_rows(streams, _honoured_tags(job, rows, streams, sends[rows]))
    counts, inferred = _counts(job, rows, streams, sides)
    certainty[rows[inferred | in_pairs[rows]]] = INFERRED

    stream, keys = np.full(len(job), NONE), -1 - np.arange(len(job))
    stream[rows], keys[rows] = streams, number_rows(streams, counts)
    exchanges = Exchanges(job, keys, stream, certainty)
    undo_aborts(job, exchanges.of_row)
    return _without_unlike(exchanges) if job.family.timed else exchanges


def _in_group_of_two(job: Job) -> Array:
    return job.by_group((len(group.members) == 2 for group in job.groups), False)


def _assume_peers(job: Job) -> None:
    """In a stated group of two, a send or receive can only be with the other member."""
    totals = job.by_group((group.members.sum() if group.stated else NONE for group in job.groups), NONE)
    unsaid = job.is_op("send", "recv") & (job["peer"] == NONE) & _in_group_of_two(job) & (totals >= 0)
    if job.family != MSPROBE:
        job["peer"] = np.where(unsaid, totals - job["rank"], job["peer"])


def _honoured_tags(job: Job, rows: Array, queues: Array, sends: Array) -> Array:
    """NCCL and HCCL ignore tags. So drop them in a queue whose calls all finished although their tags do not pair."""
    tags = job["tag"][rows]
    if not tags.any():
        return tags
    by_tag, balance = number_rows(queues, tags), np.where(sends, 1, -1)
    unpaired = np.bincount(queues, np.bincount(by_tag, balance)[by_tag] != 0) > 0
    settled = (np.bincount(queues, balance) == 0) & (np.bincount(queues, job["state"][rows] != State.FINISHED) == 0)
    return np.where((unpaired & settled)[queues], 0, tags)


def _counts(job: Job, rows: Array, streams: Array, sides: Array) -> tuple[Array, Array]:
    """Each call's place in its stream, and whether that place is only inferred."""
    lanes = number_rows(streams, sides)
    counts, inferred = count_within(lanes), np.zeros(len(rows), bool)
    if job.family.timed:
        unnamed = np.array([group.name == DEFAULT_GROUP for group in job.groups], bool)
        guessed = np.isin(job["rank"][rows], [rank for rank, dump in job.dumps.items() if dump.possible_groups])
        kinds = number_rows(np.where(job["p2p"], NONE, job["op"]), np.where(job["p2p"], NONE, job["shape"]))
        counts = align(job, rows, streams, sides, kinds[rows], numbered_counts(job, rows, lanes, counts))
        return counts, guessed | unnamed[job["group"][rows]]
    if job.family == FLIGHT_RECORDER:
        sequence = job["sequence"][rows]
        if not job.whole_logs:
            # Messages have no number that both ends share: count from the first that had not finished.
            inferred = sequence == NONE
            counts = counts - np.bincount(lanes, ~job["unfinished"][rows]).astype(np.int64)[lanes]
        # The calls of a coalesced batch share one number.
        numbered = number_rows(sequence, count_within(number_rows(lanes, sequence)))
        counts = np.where(sequence == NONE, counts - 2 * len(rows), numbered)
    return counts, inferred


def _in_program_order(job: Job, numbers: Array) -> Array:
    """Renumber exchanges by step, then by how far into their calls the ranks were."""
    position = np.zeros(numbers.max(initial=-1) + 1, np.int64)
    np.maximum.at(position, numbers, count_within(number_rows(job["rank"], job["step"])))
    order = np.lexsort((position, job["step"][first_rows(numbers)]))
    renumbered: Array = np.argsort(order)[numbers]
    return renumbered


def _without_unlike(exchanges: Exchanges) -> Exchanges:
    """Every call in a timed trace finished, so partners that made different calls are not partners."""
    job = exchanges.job
    unlike = exchanges.varies(np.where(job["p2p"], NONE, job["op"]))[exchanges.of_row]
    if not unlike.any():
        return exchanges
    job.notices += counted_notices(calls_not_lined_up=unlike.sum())
    keys = np.where(unlike, -1 - np.arange(len(job)), exchanges.of_row)
    certainty = np.where(np.isin(exchanges.stream, exchanges.stream[unlike]), INFERRED, exchanges.certainty)
    return Exchanges(job, keys, exchanges.stream, certainty)
