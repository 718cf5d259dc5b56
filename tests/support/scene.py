"""Small made-up runs, whose right answers are known from how they are built. `scene_files` writes them as profiles.

Durations are given in microseconds and kept in nanoseconds.
"""

from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass

US = 1000
MAIN, AUTOGRAD, LOADER = 1, 2, 3


@dataclass
class Range:
    kind: str
    """module, step, op or node."""
    label: str
    thread: int
    start: int
    end: int | None = None
    sequence: int = -1
    domain: str | None = None
    dims: list | None = None
    """An op's input shapes, in bf16."""


@dataclass
class Work:
    kind: str
    """compute, comm or copy."""
    name: str
    start: int
    end: int
    thread: int
    launch: int | None
    correlation: int
    op: Range | None
    core: str = "AI_CORE"
    dtype: str = "DT_BF16"
    graph: bool = False
    blocks: int = 0


class Scene:
    def __init__(self):
        self.now = self.device_free = 1000 * US
        self.thread = MAIN
        self.ranges, self.work, self.syncs = [], [], []
        self.calls = []
        """Other runtime calls: start, end, thread and name."""
        self.allocations = []
        """Time, thread, address and change in bytes. Only Kineto files have them."""
        self.allocated_before = 0
        self.truth = Counter()
        """Self time by phase and path."""
        self._path, self._phase, self._op, self._nodes = [], "forward", None, []

    def wait(self, us):
        self.now += round(us * US)

    @contextmanager
    def range(self, kind, label, **more):
        self.wait(1)
        self.ranges.append(span := Range(kind, label, self.thread, self.now, **more))
        self.wait(1)
        yield span
        self.wait(1)
        span.end = self.now

    def step(self, number):
        return self.range("step", f"ProfilerStep#{number}")

    @contextmanager
    def module(self, name, label=None, **more):
        self._path.append(name)
        with self.range("module", label or name, **more) as span:
            yield span
        self._path.pop()

    def leaf(self, name, us, kernel="gemm", op="aten::linear", **more):
        with self.module(name):
            self.op(op, kernel, us, **more)

    def op(self, name, kernel, us, *, times=1, backward=None, dims=None, **more):
        """With `backward`, `run_backward` later runs a kernel that long for this op."""
        sequence = len(self.ranges) if backward else -1
        with self.range("op", name, sequence=sequence, dims=dims) as self._op:
            for _ in range(times):
                self.launch(kernel, us, **more)
        self._op = None
        if backward:
            self._nodes.append((sequence, list(self._path), kernel, backward))

    def launch(self, name, us, *, kind="compute", at=None, linked=True, **more):
        """Work starts when the device is free, or `at` a time."""
        self.wait(1)
        start = max(self.now + 2 * US, self.device_free) if at is None else at
        launch = self.now if linked else None
        work = Work(
            kind, name, start, start + round(us * US), self.thread, launch, len(self.work) + 1, self._op, **more
        )
        self.work.append(work)
        self.device_free = max(self.device_free, work.end)
        self.truth[self._phase, "/".join(self._path if linked else ()) or "(no module)"] += work.end - work.start
        self.wait(1)
        return work

    def synchronise(self):
        self.syncs.append((self.now, end := max(self.now + US, self.device_free), self.thread))
        self.now = end

    def pause(self, label, us):
        """A range of the framework's that launches nothing."""
        with self.range("op", label) as span:
            self.wait(us - 2)
        return span

    def call(self, name, us):
        start = self.now
        self.wait(us)
        self.calls.append((start, self.now, self.thread, name))

    def allocate(self, address, size):
        """A negative size frees."""
        self.wait(1)
        self.allocations.append((self.now, self.thread, address, size))

    @contextmanager
    def on(self, thread, path=(), phase="forward"):
        before = self.thread, self._path, self._phase
        self.thread, self._path, self._phase = thread, list(path), phase
        yield
        self.thread, self._path, self._phase = before

    def run_backward(self):
        while self._nodes:
            sequence, path, kernel, us = self._nodes.pop()
            with self.on(AUTOGRAD, path, "backward"), self.range("node", "MmBackward0", sequence=sequence):
                self.op("aten::mm", kernel, us)


def repeated(forward, steps=3):
    """A scene that runs `forward(scene)` in each step, and waits for the device at the end of it."""
    scene = Scene()
    for number in range(steps):
        with scene.step(number):
            forward(scene)
            scene.run_backward()
            scene.synchronise()
    return scene


def flat(steps=3, **modules):
    """A model whose children take the given times."""

    def forward(scene):
        with scene.module("Model"):
            for name, us in modules.items():
                scene.leaf(name, us() if callable(us) else us)

    return repeated(forward, steps)
