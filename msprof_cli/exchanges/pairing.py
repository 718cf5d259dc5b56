"""Linking each call to its partners.

The k-th call on a group meets the k-th of every other member, and the k-th send meets the k-th receive with the same
sender, receiver, group and tag. Both are one sort, so the cost goes with the number of calls.
"""

from collections import Counter, defaultdict, deque
from itertools import islice

import numpy as np

from msprof_cli.arrays import Array, places_in_groups
from msprof_cli.exchanges.alignment import align, count_by_sequence
from msprof_cli.exchanges.job import Job, first_rows, number_rows, same_summaries
from msprof_cli.notices import counted_notices
from msprof_cli.readers.flight.dump import FLIGHT_RECORDER
from msprof_cli.readers.flight.entries import HCCL_BATCH
from msprof_cli.readers.msprobe.folders import MSPROBE
from msprof_cli.trace.calls import ANY_SOURCE, DEFAULT_GROUP, NONE, State

EXACT, INFERRED, AMBIGUOUS = range(3)
CERTAINTIES = ("exact", "inferred", "ambiguous")
# Only so many senders are tried for one receive, or a thousand equal messages would cost their square.
_MOST_SENDERS = 16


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
        self.is_exact: Array = self.reduce(np.maximum, certainty) == EXACT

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
        return np.less(self.reduce(np.minimum, known), self.reduce(np.maximum, codes))

    def lacking(self, exchange: int) -> list[int]:
        """The ranks that belong in the exchange and have no call in it."""
        if not self.incomplete[exchange]:
            return []
        job, row = self.job, self.first_row[exchange]
        if job["peer"][row] >= 0:
            return [int(job["peer"][row])]
        return list(np.setdiff1d(job.group_of(row).members, job["rank"][self.rows(exchange)]).tolist())


def pair(job: Job) -> Exchanges:
    certainty = np.where(_settle_any_sources(job), AMBIGUOUS, EXACT).astype(np.int8)
    in_twos = job.by_group((len(group.members) == 2 for group in job.groups), False)
    if job.family != MSPROBE:
        _assume_peers(job, in_twos)
    job["blind"] = np.zeros(len(job), bool)
    if job.is_hccl:
        _allow_for_hccl_batches(job, in_twos)
    sends = job.is_op("send")
    addressed = job.is_op("send", "recv") & (job["peer"] >= 0) & (job["group"] >= 0)
    # A batch of unknown items can still be paired as a whole, if it can have only one peer.
    whole_batches = job.is_op("send_recv") & (in_twos | (job["peer"] >= 0)) & ~job["blind"]
    collectives = ~job["p2p"] & (job["group"] >= 0)
    rows = np.flatnonzero(addressed | whole_batches | collectives)

    # A whole batch goes both ways, so its lower rank stands for the sender.
    is_sender = np.where(whole_batches, job["rank"] < job["peer"], sends)
    has_peer = addressed | (whole_batches & ~in_twos)
    senders = np.where(has_peer, np.where(is_sender, job["rank"], job["peer"]), NONE)[rows]
    receivers = np.where(has_peer, np.where(is_sender, job["peer"], job["rank"]), NONE)[rows]
    queues = number_rows(job.scope[rows], job["group"][rows], senders, receivers, whole_batches[rows])
    streams = number_rows(queues, _honoured_tags(job, rows, queues, sends[rows]))
    sides = np.where(addressed, sends, job["rank"])[rows]
    counts, inferred = _places_in_streams(job, rows, streams, sides)
    certainty[rows[inferred | whole_batches[rows]]] = INFERRED

    stream, keys = np.full(len(job), NONE), _lone_keys(job)
    stream[rows], keys[rows] = streams, number_rows(streams, counts)
    exchanges = Exchanges(job, keys, stream, certainty)
    if job.family == FLIGHT_RECORDER:
        _undo_aborts(job, exchanges.of_row)
    return _without_unlike(exchanges) if job.family.timed else exchanges


def _lone_keys(job: Job) -> Array:
    """Keys that put each call in an exchange by itself. They are negative, so that they meet no others."""
    return -1 - np.arange(len(job))


def _settle_any_sources(job: Job) -> Array:
    """Give each receive from any source its peer. Returns the rows where more than one sender would fit."""
    ambiguous = np.zeros(len(job), bool)
    if not (job["peer"] == ANY_SOURCE).any():
        return ambiguous
    rows = np.flatnonzero(job.is_op("send", "recv"))
    sends = job.is_op("send")[rows]
    receivers = np.where(sends, job["peer"][rows], job["rank"][rows])
    mailboxes = number_rows(job.scope[rows], job["group"][rows], job["tag"][rows], receivers)
    mail: dict[tuple[int, bool], list[int]] = defaultdict(list)
    for row, mailbox, is_send in zip(rows.tolist(), mailboxes.tolist(), sends.tolist(), strict=True):
        mail[mailbox, is_send].append(row)
    peers = job["peer"].copy()
    for mailbox in np.unique(mailboxes[job["peer"][rows] == ANY_SOURCE]).tolist():
        for row, senders in _deliver(job, sends=mail[mailbox, True], receives=mail[mailbox, False]).items():
            peers[row], ambiguous[row] = senders[0], len(senders) > 1
    job["peer"] = peers
    return ambiguous


def _deliver(job: Job, sends: list[int], receives: list[int]) -> dict[int, list[int]]:
    """Replay one rank's receives, and give those from any source their possible senders, the likeliest first."""
    queues: dict[int, deque[int]] = defaultdict(deque)  # Only the oldest message of each sender can be the next.
    by_maximum: dict[float, dict[int, None]] = defaultdict(dict)
    for row in sends:
        queues[job["rank"][row]].append(row)
        by_maximum[job["sent_max"][row]][job["rank"][row]] = None
    # Senders that have more messages than there are receives which name them.
    spare = Counter(job["rank"][sends].tolist()) - Counter(job["peer"][receives].tolist())
    possible = {}
    for row in receives:
        sender = job["peer"][row]
        if sender == ANY_SOURCE:
            likely = (rank for rank in by_maximum.get(job["received_max"][row], ()) if queues[rank])
            fitting = list(islice((rank for rank in likely if _fits(job, queues[rank][0], row)), _MOST_SENDERS))
            # Where none fits, two spare senders are enough to show that the choice is ambiguous.
            senders = [rank for rank in fitting if rank in spare] or fitting or list(islice(spare, 2))
            if not senders:
                continue
            possible[row], sender = senders, senders[0]
            spare[sender] -= 1
            if spare[sender] <= 0:
                del spare[sender]
        if queues[sender]:
            queues[sender].popleft()
    return possible


def _fits(job: Job, send: int, receive: int) -> bool:
    alike = all(job[column][send] == job[column][receive] for column in ("shape", "dtype"))
    return alike and bool(same_summaries(job.summaries("sent", [send]), job.summaries("received", [receive]))[0])


def _assume_peers(job: Job, in_twos: Array) -> None:
    """In a stated group of two, a send or receive can only be with the other member."""
    totals = job.by_group((group.members.sum() if group.stated else NONE for group in job.groups), NONE)
    unsaid = job.is_op("send", "recv") & (job["peer"] == NONE) & in_twos & (totals >= 0)
    job["peer"] = np.where(unsaid, totals - job["rank"], job["peer"])


def _allow_for_hccl_batches(job: Job, in_twos: Array) -> None:
    """HCCL logs no peer, hides how many messages a batch holds, and counts a batch among its group's collectives."""
    if not job.whole_logs:  # Once logs have dropped some batches, the numbers of the collectives cannot be mended.
        batches = job.names("api").where(HCCL_BATCH.__eq__)
        job["sequence"] = np.where(np.isin(job["group"], job["group"][batches]), NONE, job["sequence"])
    in_stated_twos = in_twos & job.by_group((group.stated for group in job.groups), False)
    beside_batches = np.isin(job["group"], job["group"][job.is_op("send_recv")])
    job["blind"] = job["p2p"] & (beside_batches | ((job["peer"] == NONE) & ~in_stated_twos))
    job["peer"] = np.where(job["blind"], NONE, job["peer"])


def _honoured_tags(job: Job, rows: Array, queues: Array, sends: Array) -> Array:
    """NCCL and HCCL ignore tags. So drop them in a queue whose calls all finished although their tags do not pair."""
    tags = job["tag"][rows]
    if not tags.any():
        return tags
    by_tag, balance = number_rows(queues, tags), np.where(sends, 1, -1)
    unpaired = np.bincount(queues, np.bincount(by_tag, balance)[by_tag] != 0) > 0
    settled = (np.bincount(queues, balance) == 0) & (np.bincount(queues, job["state"][rows] != State.FINISHED) == 0)
    return np.where((unpaired & settled)[queues], 0, tags)


def _places_in_streams(job: Job, rows: Array, streams: Array, sides: Array) -> tuple[Array, Array]:
    """Each call's place in its stream, and whether that place is only inferred. A lane is one side of a stream."""
    lanes = number_rows(streams, sides)
    counts, inferred = places_in_groups(lanes).astype(np.int64), np.zeros(len(rows), bool)
    if job.family.timed:
        unnamed = np.array([group.name == DEFAULT_GROUP for group in job.groups], bool)
        guessed = np.isin(job["rank"][rows], [rank for rank, dump in job.dumps.items() if dump.possible_groups])
        kinds = number_rows(np.where(job["p2p"], NONE, job["op"]), np.where(job["p2p"], NONE, job["shape"]))
        counts = align(job, rows, streams, sides, kinds[rows], count_by_sequence(job, rows, lanes, counts))
        return counts, guessed | unnamed[job["group"][rows]]
    if job.family == FLIGHT_RECORDER:
        sequence = job["sequence"][rows]
        if not job.whole_logs:
            # Messages have no number that both ends share: count from the first that had not finished.
            inferred = sequence == NONE
            counts = counts - np.bincount(lanes, ~job["unfinished"][rows]).astype(np.int64)[lanes]
        # The calls of a coalesced batch share one number. Calls without a number are kept below 0, clear of these.
        numbered = number_rows(sequence, places_in_groups(number_rows(lanes, sequence)))
        counts = np.where(sequence == NONE, counts - 2 * len(rows), numbered)
    return counts, inferred


def _in_program_order(job: Job, numbers: Array) -> Array:
    """Renumber exchanges by step, then by how far into their calls the ranks were."""
    position = np.zeros(numbers.max(initial=-1) + 1, np.int32)
    np.maximum.at(position, numbers, places_in_groups(number_rows(job["rank"], job["step"])))
    order = np.lexsort((position, job["step"][first_rows(numbers)]))
    return np.argsort(order).take(numbers)


def _undo_aborts(job: Job, exchange_of_row: Array) -> None:
    """A rank that is aborted before its own timeout reads `completed` too.

    That shows where another member never finished the call, and a third never got as far as it.
    """
    finished = ~job["p2p"] & ~job["rooted"] & (job["sequence"] >= 0) & (job["state"] == State.FINISHED)
    disputed = np.flatnonzero(finished & np.isin(exchange_of_row, exchange_of_row[job["unfinished"]]))
    state = job["state"].copy()
    for code in np.unique(job["group"][disputed]):
        in_group = job["group"] == code
        reached = np.full(job.world_size, NONE)
        np.maximum.at(reached, job["rank"][in_group], job["sequence"][in_group])
        for rank in job.dumps.keys() & job.groups[code].members.tolist():
            enqueued, _ = job.dumps[rank].progress.get(job.groups[code].name, (NONE, NONE))
            reached[rank] = max(reached[rank], enqueued, 0 if job.dumps[rank].from_start else NONE)
        everyone_reached = reached[reached != NONE].min()
        state[disputed[in_group[disputed] & (job["sequence"][disputed] > everyone_reached)]] = State.UNFINISHED
    job["state"], job["unfinished"] = state, state == State.UNFINISHED


def _without_unlike(exchanges: Exchanges) -> Exchanges:
    """Every call in a timed trace finished, so partners that made different calls are not partners."""
    job = exchanges.job
    unlike = exchanges.varies(np.where(job["p2p"], NONE, job["op"]))[exchanges.of_row]
    if not unlike.any():
        return exchanges
    job.notices += counted_notices(calls_not_lined_up=unlike.sum())
    keys = np.where(unlike, _lone_keys(job), exchanges.of_row)
    certainty = np.where(np.isin(exchanges.stream, exchanges.stream[unlike]), INFERRED, exchanges.certainty)
    return Exchanges(job, keys, exchanges.stream, certainty)
