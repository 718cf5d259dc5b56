"""The host side of an Ascend database: ops, marks, runtime calls, and the links from those to device work."""

import numpy as np

from msprof_cli.arrays import Ints, find, group, rows_where, take
from msprof_cli.columns import Columns, Names, id_column
from msprof_cli.readers.ascend.work import through_queue
from msprof_cli.readers.launches import LinkedCalls
from msprof_cli.readers.sqlite import Database, Selected, SmallIds, Strings, key, time, typed
from msprof_cli.readers.values import operand_shapes
from msprof_cli.trace.host import GARBAGE_COLLECTION, is_stall
from msprof_cli.trace.model import NO_TIME, AutogradLinks, HostCalls, Need, Origin, Ranges

_API = "PYTORCH_API"
_OP, _QUEUE, _PYTHON_CALL = 50001, 50002, 50003
_NODE_LAUNCH = 10000
_SLOW_CALLS = ("aclrtSync*", "aclrtMemcpy", "aclopCompile*", "acl*Malloc*", "aclrtFree*", "aclrt*apMem")
_MSTX_RANGE_TYPES = "1, 2"
_IS_MODULE, _IS_BACKWARD = 1, 2  # These bits share a column, since each column of a scan takes time.


class ConnectionLists(Columns):
    """What PYTORCH_API calls a `connectionId` is the id of a list of those. Here is a row for each item of a list."""

    list_id: Ints = id_column()
    connection: Ints = id_column()


class HostTables:
    def __init__(self, database: Database, strings: Strings) -> None:
        self._database, self._strings, self._threads = database, strings, SmallIds()
        self._queue_lists = ConnectionLists()

    def _span(self, table: str, *also_required: str) -> dict[str, Selected]:
        self._database.require(table, "startNs", "endNs", "globalTid", *also_required)
        return {"start": time("startNs"), "end": time("endNs"), "thread": self._threads.of("globalTid")}

    def read_ops(self, needs: Need) -> tuple[Ranges, Ints]:
        """Ops and module calls, and the id of each one's list of connections."""
        database, strings = self._database, self._strings
        columns = self._span(_API, "name", "type", "connectionId")
        if Need.SHAPES in needs:
            # Before release 7.0, torch_npu wrote the shapes under the name of the types.
            columns |= database.keys(_API, shapes="inputShapes", old_shapes="inputDtypes")
        is_backward = f"{database.optional(_API, 'fwdThreadId', 0)} > 0"
        rows = database.scan(
            _API,
            f"type = {_OP} OR (type = {_PYTHON_CALL} AND name IN {strings.ids_like('nn.Module: *')})",
            **columns,
            label=key("name"),
            list_id=key("connectionId"),
            sequence=typed(database.optional(_API, "sequenceNumber"), np.int32),
            flags=typed(f"{_IS_MODULE} * (type = {_PYTHON_CALL}) + {_IS_BACKWARD} * ({is_backward})", np.int8),
        )
        flags, list_id, label = rows.pop("flags"), rows.pop("list_id"), strings.names(rows.pop("label"))
        shapes = None
        if Need.SHAPES in needs:
            old_shapes = strings.names(rows.pop("old_shapes")).renamed(operand_shapes)
            shapes = strings.names(rows.pop("shapes")).renamed(operand_shapes).filled(old_shapes)
        origin = np.where(flags & _IS_MODULE, np.int8(Origin.MODULE_CALL), np.int8(Origin.OP))
        return Ranges(**rows, label=label, origin=origin, backward=flags & _IS_BACKWARD, input_shapes=shapes), list_id

    def read_connections(self) -> ConnectionLists:
        table = "CONNECTION_IDS"
        self._database.require(table, "id", "connectionId")
        return ConnectionLists(**self._database.scan(table, list_id=key("id"), connection=key("connectionId")))

    def read_calls(self) -> LinkedCalls:
        """The runtime calls that launch kernels, wait for the device or stall the host."""
        return self._calls(f"type = {_NODE_LAUNCH} OR name IN {self._strings.ids_like(*_SLOW_CALLS)}")

    def with_calls_for(self, calls: LinkedCalls, connection: Ints) -> LinkedCalls:
        """Add the calls behind other work. A copy or a collective points at whichever ACL call made it."""
        missing = np.unique(connection[(find(calls.link, connection) < 0) & (connection >= 0)]).tolist()
        if not missing:
            return calls
        return LinkedCalls.concat([calls, self._calls(f"connectionId IN (SELECT value FROM json_each('{missing}'))")])

    def _calls(self, where: str) -> LinkedCalls:
        span = self._span("CANN_API", "connectionId", "name", "type")
        rows = self._database.scan("CANN_API", where, **span, link=key("connectionId"), name=key("name"))
        return LinkedCalls(**self._strings.with_names(rows, "name"))

    def read_frames(self) -> Ranges:
        rows = self._database.scan(_API, f"type = {_PYTHON_CALL}", **self._span(_API), label=key("name"))
        return Ranges(**self._strings.with_names(rows, "label"))

    def read_stalls(self, calls: LinkedCalls) -> HostCalls:
        stalls: list[HostCalls] = [calls[calls.name.where(is_stall)]]
        if self._database.has("GC_RECORD", "startNs", "endNs"):
            collections = self._database.scan("GC_RECORD", start=time("startNs"), end=time("endNs"))
            stalls.append(HostCalls(**collections, name=GARBAGE_COLLECTION))
        return HostCalls.concat(stalls)

    def read_marks(self) -> Ranges:
        table = "MSTX_EVENTS"
        columns = self._span(table, "message", "eventType") | self._database.keys(table, domain="domainId")
        rows = self._database.scan(table, f"eventType IN ({_MSTX_RANGE_TYPES})", **columns, label=key("message"))
        return Ranges(**self._strings.with_names(rows, "label", "domain"))

    def read_steps(self, ops: Ranges) -> Ranges:
        """STEP_TIME repeats the ProfilerStep ops, so it is needed only where those are missing."""
        if any(label.startswith("ProfilerStep#") for label in ops.label.texts):
            return Ranges()
        self._database.require("STEP_TIME", "id", "startNs", "endNs")
        rows = self._database.scan("STEP_TIME", id=key("id"), start=time("startNs"), end=time("endNs"))
        label = Names.of(f"ProfilerStep#{number}" for number in rows.pop("id").tolist())
        return Ranges(**rows, thread=len(self._threads.numbers), label=label)

    def follow_connections(
        self, ops: Ranges, list_id: Ints, lists: ConnectionLists, wanted: Ints
    ) -> tuple[Ints, AutogradLinks]:
        """The op that owns each wanted connection id, and the links from forward ops to autograd nodes."""
        op = find(list_id, lists.list_id)
        self._queue_lists = lists[op < 0]
        connection, op = lists.connection[op >= 0], op[op >= 0]
        is_node = (ops.backward | ops.label.where(lambda label: "Backward" in label))[op]
        is_node &= (ops.sequence[op] >= 0) | ~ops.label.where(_is_backend_op)[op]

        # An id that a node shares with an earlier op is a forward-backward pair. Old releases number those from 0, as
        # they do launches, so among several ops with one id the pair is told by its sequence number.
        nodes = rows_where(is_node)
        others = rows_where(~is_node & (find(connection[nodes], connection) >= 0))
        both = np.concatenate([others, nodes])
        pair, _ = group(connection[both], ops.sequence[op[both]])
        forward = take(others, find(pair[: len(others)], pair[len(others) :]))
        is_paired = (forward >= 0) & (ops.start[op[forward]] < ops.start[op[nodes]])
        forward, nodes = forward[is_paired], nodes[is_paired]
        links = AutogradLinks(
            forward_thread=ops.thread[op[forward]],
            forward_start=ops.start[op[forward]],
            thread=ops.thread[op[nodes]],
            start=ops.start[op[nodes]],
        )
        connection[forward], connection[nodes] = -1, -1
        return take(op, find(connection, wanted)), links

    def launch_sites(self, ops: Ranges, owner: Ints, call_thread: Ints, call_start: Ints) -> tuple[Ints, Ints]:
        """The thread and time at which the framework launched each piece of work.

        The owning op's start serves, unless there is none (copies) or the op is a wide scope such as a step, as it is
        for a kernel launched outside any operator. Those take the long way round, through the task queue.
        """
        # Where ids clash, an op that began after the launch cannot be its owner.
        owner = np.where((call_thread >= 0) & (take(ops.start, owner, NO_TIME) > call_start), -1, owner)
        thread, launch = take(ops.thread, owner), take(ops.start, owner, NO_TIME)
        has_operator = take(ops.label.where(_is_operator), owner, False)
        unsure = rows_where(~has_operator & (call_thread >= 0))
        if len(unsure):
            queued_thread, queued_time = self._through_queue(call_thread[unsure], call_start[unsure])
            agrees = (owner[unsure] < 0) | (queued_thread == thread[unsure])
            thread[unsure[agrees]], launch[unsure[agrees]] = queued_thread[agrees], queued_time[agrees]
        return thread, launch

    def _through_queue(self, call_thread: Ints, call_start: Ints) -> tuple[Ints, Ints]:
        dequeues = typed(f"ifnull(name IN {self._strings.ids_like('Dequeue*')}, 0)", np.bool_)
        columns = self._span(_API) | {"list_id": key("connectionId"), "is_dequeue": dequeues}
        rows = self._database.scan(_API, f"type = {_QUEUE}", **columns)
        link = take(self._queue_lists.connection, find(self._queue_lists.list_id, rows.pop("list_id")))
        is_dequeue = rows.pop("is_dequeue")
        return through_queue(LinkedCalls(**rows, link=link), is_dequeue, call_thread, call_start)


def _is_backend_op(label: str) -> bool:
    return label.startswith(("aclnn", "Hccl"))


def _is_operator(label: str) -> bool:
    return _is_backend_op(label) or label.startswith(("aten::", "npu::", "c10d::"))
