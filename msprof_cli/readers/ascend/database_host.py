"""The host side of an Ascend database: ops, marks, runtime calls, and the links from those to device work."""

import numpy as np
import pandas as pd

from msprof_cli.readers.ascend.common import WAITING_CALL, through_queue
from msprof_cli.readers.legacy.arrays import filled, find, group, names, renamed, rows_where, subset, take, where_text
from msprof_cli.readers.legacy.model import (
    LINK_COLUMNS,
    RANGE_COLUMNS,
    STALL_COLUMNS,
    Ints,
    columns_of,
    constant_text,
    stall_table,
    table,
)
from msprof_cli.readers.legacy.stacking import concat
from msprof_cli.readers.shapes import operand_shapes
from msprof_cli.readers.sqlite import Columns, Database, Keep, integer, key, time
from msprof_cli.readers.strings import Strings, Threads
from msprof_cli.trace.host import GARBAGE_COLLECTION, is_stall
from msprof_cli.trace.model import NO_TIME, Need, Origin

_API = "PYTORCH_API"
_OP, _QUEUE, _PYTHON_CALL = 50001, 50002, 50003
_NODE_LAUNCH = 10000
_SLOW_CALLS = ("aclrtSync*", "aclrtMemcpy", "aclopCompile*", "acl*Malloc*", "aclrtFree*", "aclrt*apMem")
_MSTX_RANGE_TYPES = "1, 2"
# Before release 7.0, torch_npu wrote the shapes under the name of the types.
_SHAPE_SOURCES = ("inputShapes", "inputDtypes")


class Host:
    def __init__(self, database: Database, strings: Strings) -> None:
        self._database, self._strings, self._threads = database, strings, Threads()
        self._queue_links: Columns = {}

    def _span(self, table_name: str, *more: str) -> dict[str, tuple[str, Keep]]:
        self._database.require(table_name, "startNs", "endNs", "globalTid", *more)
        return {"start": time("startNs"), "end": time("endNs"), "thread": (integer("globalTid"), self._threads.number)}

    def read_ops(self, needs: Need) -> pd.DataFrame:
        """Ops and module calls. `list` is not a connection id: it names a list of those in CONNECTION_IDS."""
        forward_thread = self._database.optional(_API, "fwdThreadId", 0)
        described = {name: key(self._database.optional(_API, name)) for name in _SHAPE_SOURCES if Need.SHAPES in needs}
        rows = self._database.scan(
            _API,
            self._span(_API, "name", "type", "connectionId")
            | described
            | {
                "label": key("name"),
                "list": key("connectionId"),
                "sequence": (self._database.optional(_API, "sequenceNumber"), np.int32),
                "flags": (f"(type = {_PYTHON_CALL}) + 2 * ({forward_thread} > 0)", np.int8),
            },
            f"type = {_OP} OR (type = {_PYTHON_CALL} AND name IN {self._strings.ids_like('nn.Module: *')})",
        )
        flags, label = rows.pop("flags"), self._strings.names(rows.pop("label"))
        origin = np.where(flags & 1, np.int8(Origin.MODULE_CALL), np.int8(Origin.OP))
        shapes = [renamed(self._strings.names(rows.pop(name)), operand_shapes) for name in described]
        input_shapes = filled(*shapes) if shapes else None
        return table(
            RANGE_COLUMNS, **rows, label=label, origin=origin, backward=flags & 2 > 0, input_shapes=input_shapes
        )

    def read_connections(self) -> Columns:
        self._database.require("CONNECTION_IDS", "id", "connectionId")
        return self._database.scan("CONNECTION_IDS", {"list": key("id"), "connection": key("connectionId")})

    def read_calls(self) -> pd.DataFrame:
        """The runtime calls that launch kernels, wait for the device or stall the host."""
        return self._calls(f"type = {_NODE_LAUNCH} OR name IN {self._strings.ids_like(*_SLOW_CALLS)}")

    def read_frames(self, needs: Need) -> pd.DataFrame:
        if Need.FRAMES not in needs:
            return table(RANGE_COLUMNS)
        rows = self._database.scan(_API, self._span(_API) | {"label": key("name")}, f"type = {_PYTHON_CALL}")
        return table(RANGE_COLUMNS, **rows | {"label": self._strings.names(rows["label"])})

    def stalls(self, calls: pd.DataFrame) -> pd.DataFrame:
        stalls = stall_table(subset(calls, where_text(calls["name"], is_stall)))
        if not {"startNs", "endNs"} <= self._database.columns("GC_RECORD"):
            return stalls
        rows = self._database.scan("GC_RECORD", {"start": time("startNs"), "end": time("endNs")})
        return concat([stalls, table(STALL_COLUMNS, **rows, name=constant_text(GARBAGE_COLLECTION, len(rows["end"])))])

    def with_calls_for(self, calls: pd.DataFrame, connection: Ints) -> pd.DataFrame:
        """Add the calls behind other work. A copy or a collective points at whichever ACL call made it."""
        missing = pd.unique(connection[(find(calls["connection"].to_numpy(), connection) < 0) & (connection >= 0)])
        if not len(missing):
            return calls
        return concat([calls, self._calls(f"connectionId IN (SELECT value FROM json_each('{missing.tolist()}'))")])

    def _calls(self, where: str) -> pd.DataFrame:
        columns = self._span("CANN_API", "connectionId", "name", "type")
        rows = self._database.scan(
            "CANN_API", columns | {"connection": key("connectionId"), "name": key("name")}, where
        )
        return pd.DataFrame(rows | {"name": self._strings.names(rows["name"])}, copy=False)

    def read_marks(self) -> pd.DataFrame:
        name = "MSTX_EVENTS"
        rows = self._database.scan(
            name,
            self._span(name, "message", "eventType")
            | {"label": key("message"), "domain": key(self._database.optional(name, "domainId"))},
            f"eventType IN ({_MSTX_RANGE_TYPES})",
        )
        return pd.DataFrame(rows | {name: self._strings.names(rows[name]) for name in ("label", "domain")}, copy=False)

    def read_steps(self, ops: pd.DataFrame) -> pd.DataFrame:
        """STEP_TIME repeats the ProfilerStep ops, so it is needed only where those are missing."""
        if where_text(ops["label"], lambda label: label.startswith("ProfilerStep#")).any():
            return table(RANGE_COLUMNS)
        self._database.require("STEP_TIME", "id", "startNs", "endNs")
        rows = self._database.scan("STEP_TIME", {"id": key("id"), "start": time("startNs"), "end": time("endNs")})
        label = names([f"ProfilerStep#{number}" for number in rows.pop("id").tolist()])
        return table(RANGE_COLUMNS, **rows, thread=len(self._threads.numbers), label=label)

    @staticmethod
    def syncs(calls: pd.DataFrame) -> pd.DataFrame:
        waits = calls[where_text(calls["name"], WAITING_CALL.fullmatch)]
        return table(STALL_COLUMNS, **columns_of(waits, "start", "end", "thread", "name"))

    def follow_connections(
        self, ops: pd.DataFrame, op_list: Ints, connections: Columns, wanted: Ints
    ) -> tuple[Ints, pd.DataFrame]:
        """The op that owns each wanted connection id, and the links from forward ops to autograd nodes."""
        op = find(op_list, connections["list"])
        self._queue_links = {name: column[op < 0] for name, column in connections.items()}
        connection, op = connections["connection"][op >= 0], op[op >= 0]
        start, thread = ops["start"].to_numpy(), ops["thread"].to_numpy()
        is_node = (ops["backward"].to_numpy() | where_text(ops["label"], lambda label: "Backward" in label))[op]
        is_node &= (ops["sequence"].to_numpy()[op] >= 0) | ~where_text(ops["label"], _is_backend_op)[op]

        # An id that a node shares with an earlier op is a forward-backward pair. Old releases number those from 0, as
        # they do launches, so among several ops with one id the pair is told by its sequence number.
        nodes = rows_where(is_node)
        others = rows_where(~is_node & (find(connection[nodes], connection) >= 0))
        both = np.concatenate([others, nodes])
        pair = group(connection[both], ops["sequence"].to_numpy()[op[both]])[0]
        forward = take(others, find(pair[: len(others)], pair[len(others) :]))
        paired = (forward >= 0) & (start[op[forward]] < start[op[nodes]])
        forward, nodes = forward[paired], nodes[paired]
        links = table(
            LINK_COLUMNS,
            forward_thread=thread[op[forward]],
            forward_start=start[op[forward]],
            thread=thread[op[nodes]],
            start=start[op[nodes]],
        )
        connection[forward], connection[nodes] = -1, -1
        return take(op, find(connection, wanted)), links

    def launch_sites(self, ops: pd.DataFrame, owner: Ints, call_thread: Ints, call_start: Ints) -> tuple[Ints, Ints]:
        """The thread and time at which the framework launched each piece of work.

        The owning op's start serves, unless there is none (copies) or the op is a wide scope such as a step, as it is
        for a kernel launched outside any operator. Those take the long way round, through the task queue.
        """
        launch = take(ops["start"].to_numpy(), owner, NO_TIME)
        # Where ids clash, an op that began after the launch cannot be its owner.
        too_late = (call_thread >= 0) & (launch > call_start)
        owner, launch[too_late] = np.where(too_late, -1, owner), NO_TIME
        thread = take(ops["thread"].to_numpy(), owner)
        is_leaf = take(where_text(ops["label"], _is_operator), owner, False)
        unsure = rows_where(~is_leaf & (call_thread >= 0))
        if len(unsure):
            found_thread, found_time = through_queue(self._read_queue(), call_thread[unsure], call_start[unsure])
            agrees = (owner[unsure] < 0) | (found_thread == thread[unsure])
            thread[unsure[agrees]], launch[unsure[agrees]] = found_thread[agrees], found_time[agrees]
        return thread, launch

    def _read_queue(self) -> pd.DataFrame:
        is_dequeue = f"ifnull(name IN {self._strings.ids_like('Dequeue*')}, 0)"
        rows = self._database.scan(
            _API,
            self._span(_API) | {"list": key("connectionId"), "is_dequeue": (is_dequeue, np.bool_)},
            f"type = {_QUEUE}",
        )
        link = take(self._queue_links["connection"], find(self._queue_links["list"], rows.pop("list")))
        return pd.DataFrame(rows | {"link": link}, copy=False)


def _is_backend_op(label: str) -> bool:
    return label.startswith(("aclnn", "Hccl"))


def _is_operator(label: str) -> bool:
    return _is_backend_op(label) or label.startswith(("aten::", "npu::", "c10d::"))
