"""One step of one pipeline stage, as the host runs it: nested ranges, and the device work that they launch."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import pandas as pd

from msprof_cli.simulator.chip import Chip
from msprof_cli.simulator.comm.fabric import Exchange
from msprof_cli.simulator.data import load
from msprof_cli.simulator.kernel import Kernel
from msprof_cli.trace.tree import NO_MODULE

Work = Kernel | Exchange
COLLECTIVE_NAMES = load("collectives")
MAIN_THREAD, AUTOGRAD_THREAD, QUEUE_THREAD = range(3)
# Ranges never share an instant with their neighbours, since exporters test containment strictly.
_EDGE_NS = 400
_MODULE_NS, _WAKE_NS = 2000, 1000  # Assumed times to enter a module, and to hand a launch to another thread.
_SPAN_COLUMNS = ["kind", "name", "start", "end", "thread", "sequence", "instance"]
_LAUNCH_COLUMNS = ["work", "span", "phase", "path", "start", "end", "dispatch", "issued"]
_END = _SPAN_COLUMNS.index("end")


class SpanKind(IntEnum):
    STEP = 0
    MODULE = 1
    OP = 2
    NODE = 3
    """An autograd node. It has the sequence number of its forward op."""
    SYNC = 4


class FrameworkCall(NamedTuple):
    """A framework op, the backend call inside it, and what that launches."""

    op: str
    leaf: str
    work: Sequence[Work]


class Gradient(NamedTuple):
    """The autograd node that an op leaves behind."""

    node: str
    calls: Sequence[FrameworkCall]


def communicate(exchange: Exchange) -> FrameworkCall:
    names = COLLECTIVE_NAMES[exchange.op]
    return FrameworkCall(names["op"], names["hccl_leaf"], [exchange])


@dataclass(frozen=True)
class Program:
    """Times are nanoseconds from the start of the step, were the host never to wait."""

    spans: pd.DataFrame
    """A row for each range on the host, with `_SPAN_COLUMNS`. Only a module has an instance number."""
    launches: pd.DataFrame
    """`work` and `span` are positions. The call runs from `start` to `end`, the driver from `dispatch` to `issued`."""
    works: list[Work]
    sync_ns: int
    """Where the host waits for the device, at the end of the step."""
    sequences: int
    """How many forward ops have a sequence number, which links them to their autograd nodes."""

    def spans_of(self, *kinds: SpanKind) -> pd.DataFrame:
        return self.spans[self.spans["kind"].isin(kinds)]

    @property
    def length_ns(self) -> int:
        return int(self.spans["end"].iloc[0])

    @cached_property
    def launched(self) -> list[Work]:
        return [self.works[at] for at in self.launches["work"]]

    @cached_property
    def leaves(self) -> list[str]:
        """The innermost op around each launch."""
        return self.spans["name"].iloc[self.launches["span"]].tolist()

    @cached_property
    def api_calls(self) -> pd.DataFrame:
        """The start, end and thread of each launch, and then of the synchronisation."""
        return pd.concat([self.launches, self.spans_of(SpanKind.SYNC)], join="inner")


class _Taped(NamedTuple):
    gradient: Gradient
    sequence: int
    path: str
    recompute: Callable[[], None] | None = None


class Recorder:
    """Builds a `Program` from code that reads like the model's own."""

    def __init__(self, chip: Chip, *, training: bool = False, marks: bool = True) -> None:
        self._ascend, self._training, self._marks = chip.is_ascend, training, marks
        self._op_ns, self._launch_ns = chip.ns("host.op_us"), chip.ns("host.launch_us")
        self._clock = self._issued = self._sequences = 0
        self._thread, self._phase = MAIN_THREAD, "forward"
        self._modules: list[str] = []
        self._instances: Counter[str] = Counter()
        self._spans: list[list[object]] = [[SpanKind.STEP, "ProfilerStep#", 0, 0, MAIN_THREAD, -1, -1]]
        self._launches: list[tuple[object, ...]] = []
        self._works: dict[Work, int] = {}
        self._tape: list[_Taped] = []

    @contextmanager
    def span(self, name: str, kind: SpanKind = SpanKind.OP, sequence: int = -1, instance: int = -1) -> Iterator[int]:
        self._clock += _EDGE_NS
        row: list[object] = [kind, name, self._clock, 0, self._thread, sequence, instance]
        self._spans.append(row)
        yield len(self._spans) - 1
        self._clock += _EDGE_NS
        row[_END] = self._clock

    @contextmanager
    def module(self, name: str) -> Iterator[None]:
        if not self._modules:
            self._instances.clear()
        self._modules.append(name)
        self._instances[name] += 1
        self._clock += _MODULE_NS
        with self.span(name, SpanKind.MODULE, instance=self._instances[name] - 1) if self._marks else nullcontext():
            yield
        self._modules.pop()

    def run(self, call: FrameworkCall, gradient: Gradient | None = None) -> None:
        path, sequence = "/".join(self._modules) or NO_MODULE, -1
        if gradient and self._training:
            sequence, self._sequences = self._sequences, self._sequences + 1
            self._tape.append(_Taped(gradient, sequence, path))
        self._call(call, path, sequence)

    def after_backward(self, call: FrameworkCall) -> None:
        """Run `call` from a gradient hook, once the backward pass has come back to this point."""
        self._tape.append(_Taped(Gradient("torch::autograd::AccumulateGrad", [call]), -1, NO_MODULE))

    def checkpoint(self, forward: Callable[[], None]) -> None:
        """As Megatron's checkpoint: `forward` leaves a single node, which runs it again and then goes back over it."""
        modules, instances = list(self._modules), self._instances.copy()

        def recompute() -> None:
            self._modules, self._instances = modules, instances
            forward()
            self._modules = []
            self._run_nodes(self.take_tape())

        sequence, self._sequences, self._training = self._sequences, self._sequences + 1, False
        with self.span("CheckpointFunction", sequence=sequence):
            forward()
        self._training = True
        self._tape.append(_Taped(Gradient("CheckpointFunctionBackward", []), sequence, NO_MODULE, recompute))

    def take_tape(self) -> list[_Taped]:
        tape, self._tape = self._tape, []
        return tape

    def backward(self, tape: Sequence[_Taped]) -> None:
        self._thread, self._phase = AUTOGRAD_THREAD, "backward"
        self._run_nodes(tape)
        self._thread, self._phase = MAIN_THREAD, "forward"

    def _run_nodes(self, tape: Sequence[_Taped]) -> None:
        for (node, calls), sequence, path, recompute in reversed(tape):
            with self.span(f"autograd::engine::evaluate_function: {node}"), self.span(node, SpanKind.NODE, sequence):
                if recompute:
                    recompute()
                for call in calls:
                    self._call(call, path)

    def _call(self, call: FrameworkCall, path: str, sequence: int = -1) -> None:
        leaf = call.leaf if self._ascend else ""
        if not self._ascend and call.work and isinstance(call.work[0], Exchange):
            leaf = COLLECTIVE_NAMES[call.work[0].op]["nccl_leaf"]
        with self.span(call.op, sequence=sequence) as outer:
            self._clock += self._op_ns
            with self.span(leaf) if leaf else nullcontext(outer) as owner:
                for work in call.work:
                    self._launch(work, owner, path)

    def _launch(self, work: Work, span: int, path: str) -> None:
        start = self._clock + _EDGE_NS
        if self._ascend:
            # The calling thread only queues the launch; the task queue's own thread makes it.
            self._clock = start + _WAKE_NS
            dispatch = max(self._clock + _WAKE_NS, self._issued + _EDGE_NS)
        else:
            self._clock, dispatch = start + self._launch_ns, start
        self._issued = dispatch + self._launch_ns
        position = self._works.setdefault(work, len(self._works))
        self._launches.append((position, span, self._phase, path, start, self._clock, dispatch, self._issued))

    def launch_graph(self) -> None:
        """Both vendors launch a graph from the calling thread. It has no work of its own."""
        start = self._clock + self._op_ns
        self._clock = start + self._launch_ns
        self._launches.append((-1, 0, self._phase, NO_MODULE, start, self._clock, start, self._clock))

    def finish(self) -> Program:
        with self.span("synchronize", SpanKind.SYNC):
            sync_ns = self._clock
        self._spans[0][_END] = self._clock + _EDGE_NS
        spans = pd.DataFrame(self._spans, columns=_SPAN_COLUMNS)
        launches = pd.DataFrame(self._launches, columns=_LAUNCH_COLUMNS)
        launches["thread"] = spans["thread"].to_numpy()[launches["span"].to_numpy(int)]
        return Program(spans, launches, list(self._works), sync_ns, self._sequences)


def graph_replay(chip: Chip) -> Program:
    """A step that launches one graph and waits for it."""
    host = Recorder(chip)
    host.launch_graph()
    return host.finish()


def benchmark(chip: Chip, calls: Sequence[FrameworkCall]) -> Program:
    """A step that makes some calls, one after another, in a module of their own."""
    host = Recorder(chip)
    with host.module("Benchmark"):
        for call in calls:
            host.run(call)
    return host.finish()
