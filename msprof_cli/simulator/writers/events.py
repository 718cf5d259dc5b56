"""Chrome trace events as text, many at once."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from msprof_cli.arrays import Ints
from msprof_cli.simulator.workload.program import SpanKind
from msprof_cli.simulator.workload.timeline import Stretch, Times
from msprof_cli.simulator.writers.names import process_id, thread_ids
from msprof_cli.simulator.writers.text import concatenated, joined, microseconds

Parts = tuple[Any, ...]
"""The pieces of a text, as `joined` takes them."""


def json_members(**fields: Any) -> str:
    """A JSON object without its braces, so that more members can follow."""
    return json.dumps(fields, separators=(",", ":"))[1:-1]


def track_names(processes: dict[int, str], threads: dict[tuple[int, int], str]) -> str:
    """The last events of a file, with no comma after them."""
    names = [("process_name", pid, 0, name) for pid, name in processes.items()]
    names += [("thread_name", pid, tid, name) for (pid, tid), name in threads.items()]
    return ",\n".join(
        json.dumps({"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}})
        for what, pid, tid, name in names
    )


class ChromeWriter:
    """Adds one stretch to its rank's trace. This is the part that both vendors' layouts share."""

    epoch_ns = 0
    """If set, times count from 1970 and are strings, since a double would lose their decimals."""

    def __init__(self, stretch: Stretch) -> None:
        self.stretch, self.stage, self.program = stretch, stretch.stage, stretch.program
        self.pid = process_id(stretch.rank)

    def append(self, path: Path, header: str, batches: Iterable[pa.Array], footer: str) -> None:
        with path.open("ab") as file:
            if self.stretch.is_first:
                file.write(header.encode())
            file.writelines(map(concatenated, batches))
            if self.stretch.is_last:
                file.write(footer.encode())

    def _timestamp(self, time: Ints) -> Parts:
        quote = '"' if self.epoch_ns else ""
        return f',"ts":{quote}', microseconds(self.epoch_ns + time), quote

    def spans(self, name: Parts, tids: Ints | int, times: Times, *arguments: Any, **fields: Any) -> pa.Array:
        """Complete events. `arguments` are the pieces of their `args`, and `fields` are the same for all."""
        start, end = times
        head = "{", json_members(**fields), ',"ph":"X","name":"', *name, '","tid":', tids
        timing = *self._timestamp(start), ',"dur":', microseconds(end - start)
        return joined(start.shape, *head, *timing, ',"args":{', *arguments, "}},\n")

    def flow(self, category: str, name: str, phase: str, ids: Ints, time: Ints, pid: int, tids: Ints | int) -> pa.Array:
        """One end of some arrows: their start if `phase` is "s", and their finish if it is "f"."""
        binding = {"bp": "e"} if phase == "f" else {}
        head = json_members(ph=phase, cat=category, name=name, pid=pid, **binding)
        return joined(time.shape, "{", head, ',"tid":', tids, ',"id":', ids, *self._timestamp(time), "},\n")

    def host_spans(self, rows: pd.DataFrame, category: str, name: Parts, *arguments: Any) -> pa.Array:
        tids = thread_ids(self.stretch.rank, rows["thread"])
        return self.spans(name, tids, self.stretch.span_times(rows), *arguments, cat=category, pid=self.pid)

    def framework(self, step_category: str, dims: Mapping[int, object] | None = None) -> Iterator[pa.Array]:
        """PyTorch's own events: steps, modules, ops and autograd's links."""
        stretch, spans_of = self.stretch, self.stretch.host.spans_of
        if not stretch.is_capture:
            yield self.host_spans(spans_of(SpanKind.STEP), step_category, ("ProfilerStep#", stretch.steps))
        modules = spans_of(SpanKind.MODULE)
        name = "nn.Module: ", modules["name"].tolist(), "_", modules["instance"].to_numpy()
        yield self.host_spans(modules, "python_function", name)
        ops = spans_of(SpanKind.OP, SpanKind.NODE)

        def described(spans: pd.DataFrame, before: str) -> list[str]:
            return [f'{before}"Input Dims":{dims[span]}' if dims and span in dims else "" for span in spans.index]

        unlinked = ops[ops["sequence"] < 0]
        yield self.host_spans(unlinked, "cpu_op", (unlinked["name"].tolist(),), described(unlinked, ""))
        for phase, kind in (("s", SpanKind.OP), ("f", SpanKind.NODE)):
            linked = ops[(ops["kind"] == kind) & (ops["sequence"] >= 0)]
            numbers = stretch.numbered(linked["sequence"], self.program.sequences)
            arguments = '"Sequence number":', numbers, f',"Fwd thread id":{int(kind == SpanKind.NODE)}'
            yield self.host_spans(linked, "cpu_op", (linked["name"].tolist(),), *arguments, described(linked, ","))
            tids = thread_ids(stretch.rank, linked["thread"])
            yield self.flow("fwdbwd", "fwdbwd", phase, numbers + 1, stretch.host_times(linked["start"]), self.pid, tids)
