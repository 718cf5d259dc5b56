"""Chrome trace events as text, many at once."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from msprof_cli.simulator.workload.program import Span
from msprof_cli.simulator.workload.timeline import Stretch
from msprof_cli.simulator.writers.names import process_id, thread_ids
from msprof_cli.simulator.writers.text import concatenated, joined, microseconds
from msprof_cli.trace.model import Ints

Parts = tuple[Any, ...]
"""The pieces of a text, as `joined` takes them."""


def opening(**fields: Any) -> str:
    """The start of a JSON object, to which more members are added."""
    return json.dumps(fields, separators=(",", ":"))[:-1]


def track_names(processes: dict[int, str], threads: dict[tuple[int, int], str]) -> str:
    """The last events of a file, with no comma after them."""
    names = [("process_name", pid, 0, name) for pid, name in processes.items()]
    names += [("thread_name", pid, tid, name) for (pid, tid), name in threads.items()]
    return ",\n".join(
        json.dumps({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}})
        for what, pid, tid, name in names
    )


def append(path: Path, batches: Iterable[pa.Array], *, before: str, after: str) -> None:
    with path.open("ab") as file:
        file.write(before.encode())
        for events in batches:
            file.write(concatenated(events))
        file.write(after.encode())


@dataclass(frozen=True)
class Events:
    """With `epoch_ns`, times count from 1970 and are strings, since a double would lose their decimals."""

    stretch: Stretch
    epoch_ns: int = 0

    def _time(self, time: Ints) -> Parts:
        quote = '"' if self.epoch_ns else ""
        return f',"ts":{quote}', microseconds(self.epoch_ns + time), quote

    def spans(self, head: str, name: Parts, tids: Ints | int, start: Ints, end: Ints, *arguments: Any) -> pa.Array:
        times = *self._time(start), ',"dur":', microseconds(end - start)
        place = head, ',"ph":"X","name":"', *name, '","tid":', tids
        return joined(start.shape, *place, *times, ',"args":{', *arguments, "}},\n")

    def flow(self, category: str, name: str, phase: str, ids: Ints, time: Ints, pid: int, tids: Ints | int) -> pa.Array:
        head = opening(ph=phase, cat=category, name=name, pid=pid, **({"bp": "e"} if phase == "f" else {}))
        return joined(time.shape, head, ',"tid":', tids, ',"id":', ids, *self._time(time), "},\n")

    def framework(self, step_category: str) -> Iterator[pa.Array]:
        """PyTorch's own events, which are the same on either vendor: steps, modules, ops and autograd's links."""
        stretch = self.stretch
        program, pid = stretch.stage.program, process_id(stretch.rank)
        spans, kind = program.spans, program.spans["kind"]

        def events(rows: pd.DataFrame, category: str, name: Parts, *arguments: Any) -> pa.Array:
            tids = thread_ids(stretch.rank, rows["thread"].to_numpy())
            start, end = stretch.host_times(rows["start"]), stretch.host_times(rows["end"])
            return self.spans(opening(cat=category, pid=pid), name, tids, start, end, *arguments)

        yield events(spans[kind == Span.STEP], step_category, ("ProfilerStep#", stretch.steps))
        modules = spans[kind == Span.MODULE]
        name = "nn.Module: ", modules["name"].tolist(), "_", modules["instance"].to_numpy()
        yield events(modules, "python_function", name)
        plain = spans[kind.isin([Span.OP, Span.NODE]) & (spans["sequence"] < 0)]
        yield events(plain, "cpu_op", (plain["name"].tolist(),))
        for phase, side in (("s", Span.OP), ("f", Span.NODE)):
            ops = spans[(kind == side) & (spans["sequence"] >= 0)]
            numbers = stretch.numbered(ops["sequence"], program.sequences)
            arguments = '"Sequence number":', numbers, f',"Fwd thread id":{int(side == Span.NODE)}'
            yield events(ops, "cpu_op", (ops["name"].tolist(),), *arguments)
            tids = thread_ids(stretch.rank, ops["thread"].to_numpy())
            yield self.flow("fwdbwd", "fwdbwd", phase, numbers + 1, stretch.host_times(ops["start"]), pid, tids)
