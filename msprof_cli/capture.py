"""Mark a model's modules and steps for the profiler, in the same way on NVIDIA, AMD and Ascend.

    with annotate(model):
        for batch in loader:
            train(batch)

This file needs only torch (2.3 or later), so it may also be copied into a job on its own.
"""

import gc
import inspect
import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, get_args

import torch

__all__ = ["Marks", "annotate"]

Backend = Literal["auto", "nvtx", "mstx", "record_function"]
_Close = Callable[[], object]

_STEP = "ProfilerStep#"
_MODULE_DOMAIN = "Module"


@contextmanager
def annotate(model: Any, *, backend: Backend = "auto") -> Iterator["Marks"]:
    """Mark each call of `model` and of the modules in it, and each step, until the block ends.

    A step runs from one call of `model` to the next, so it holds backward and the optimizer; `Marks.step` marks steps
    by hand instead. A scheduled torch profiler's own steps are left alone.

    `auto` uses `record_function` under `torch.profiler`, else MSTX on Ascend and NVTX on NVIDIA. The Ascend
    profiler records MSTX only with `mstx=True` in its `_ExperimentalConfig`, or `msprof_tx=True` in torch_npu 7.1.
    """
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be one of {', '.join(get_args(Backend))}, not {backend!r}")
    if backend == "mstx" and not _has_mstx():
        raise RuntimeError("MSTX marks need `import torch_npu`, release 7.1 or later; try backend='record_function'")
    marks = Marks(model, backend)

    # Plain functions: a deep copy of the model shares them, where it would copy the object of a bound method.
    def before(module: Any, _inputs: Any) -> None:
        if not torch.compiler.is_compiling():
            marks._enter(module)

    def after(module: Any, _inputs: Any, _output: Any) -> None:
        if not torch.compiler.is_compiling():
            marks._leave(module)

    with ExitStack() as cleanup:
        cleanup.callback(marks._finish)
        cleanup.enter_context(_before_profilers_stop(marks._profiler_stops))
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # Those take no hooks.
                cleanup.enter_context(module.register_forward_pre_hook(before, prepend=True))
                cleanup.enter_context(module.register_forward_hook(after, always_call=True))
        yield marks


class _OpenModules(threading.local):
    def __init__(self) -> None:
        self.stack: list[tuple[Any, _Close]] = []


class Marks:
    """What `annotate` yields."""

    def __init__(self, model: Any, backend: Backend) -> None:
        self._model, self._asked = model, backend
        self._backend = _choose(backend)
        self._modules = _OpenModules()
        self._numbers = itertools.count()
        self._close_step: _Close | None = None
        self._by_hand = self._finished = self._profiler_marks_steps = False
        self._profiling: bool | None = None

    @contextmanager
    def step(self) -> Iterator[None]:
        """Mark this block as one step. From its first use on, a call of the model no longer starts a step."""
        self._by_hand = True
        self._next_step()
        try:
            yield
        finally:
            self._end_step()

    def _enter(self, module: Any) -> None:
        if self._finished:
            return  # A copy of the model has kept the hooks.
        stack = self._modules.stack
        # Activation checkpointing calls the model again during backward, which is no new step.
        if not stack and torch._C._current_graph_task_id() < 0:
            self._backend = _choose(self._asked)
            if module is self._model and not self._by_hand:
                self._next_step()
        stack.append((module, _open_module(self._backend, type(module).__name__)))

    def _leave(self, module: Any) -> None:
        stack = self._modules.stack
        # After an error, this hook may run though the opening one did not.
        if stack and stack[-1][0] is module:
            stack.pop()[1]()

    def _next_step(self) -> None:
        self._end_step()
        profiling = torch.autograd._profiler_enabled()
        # The search takes some milliseconds, so it is made only when a profiler may have come or gone.
        if profiling != self._profiling and not (profiling and self._profiler_marks_steps):
            self._profiler_marks_steps = _has_open_profiler_step()
        self._profiling = profiling
        if not self._profiler_marks_steps:
            self._close_step = _open_step(_choose(self._asked), f"{_STEP}{next(self._numbers)}")

    def _end_step(self) -> None:
        close, self._close_step = self._close_step, None
        if close:
            close()

    def _profiler_stops(self) -> None:
        # Torch corrupts its memory if a scope that began under one profiler ends under the next.
        self._end_step()
        self._profiling, self._profiler_marks_steps = None, False

    def _finish(self) -> None:
        self._finished = True
        while self._modules.stack:  # Ctrl-C skips the closing hooks.
            self._modules.stack.pop()[1]()
        self._end_step()


@contextmanager
def _before_profilers_stop(callback: _Close) -> Iterator[None]:
    """Torch has no hook for this, so the method that stops its profiler is wrapped until the block ends."""
    profiler = torch.autograd.profiler.profile
    stop = profiler.__exit__

    def call_and_stop(*arguments: Any) -> Any:
        callback()
        return stop(*arguments)

    profiler.__exit__ = call_and_stop
    try:
        yield
    finally:
        profiler.__exit__ = stop


def _choose(backend: Backend) -> Backend:
    if backend != "auto":
        return backend
    if torch._C._autograd._profiler_type() == torch._C._profiler.ActiveProfilerType.KINETO:
        return "record_function"
    if _has_mstx():
        return "mstx"
    return "nvtx" if torch.version.cuda else "record_function"


def _has_mstx() -> bool:
    """Whether torch_npu is loaded, in a release whose ranges have domains."""
    mstx = getattr(getattr(torch, "npu", None), "mstx", None)
    return mstx is not None and "domain" in inspect.signature(mstx.range_start).parameters


def _has_open_profiler_step() -> bool:
    """A scheduled profiler of either vendor holds its step's range. Torch has no list of profilers to ask."""
    scope = torch.profiler.record_function
    return any(type(held) is scope and held.name.startswith(_STEP) for held in gc.get_referrers(scope))


def _open_module(backend: Backend, name: str) -> _Close:
    if backend == "nvtx":
        torch.cuda.nvtx.range_push(name)
        return partial(torch.cuda.nvtx.range_pop)
    return _open_mstx(name, _MODULE_DOMAIN) if backend == "mstx" else _open_scope(f"Module: {name}")


def _open_step(backend: Backend, label: str) -> _Close:
    if backend == "nvtx":
        # Not pushed: a step outlives the user's own ranges that are open when it starts.
        return partial(torch.cuda.nvtx.range_end, torch.cuda.nvtx.range_start(label))
    return _open_mstx(label, "default") if backend == "mstx" else _open_scope(label)


def _open_mstx(label: str, domain: str) -> _Close:
    # With a stream, the range would be recorded on the task queue's thread, away from the ops in it.
    mstx = torch.npu.mstx
    return partial(mstx.range_end, mstx.range_start(label, None, domain=domain), domain=domain)


def _open_scope(label: str) -> _Close:
    scope = torch.profiler.record_function(label)
    scope.__enter__()
    return partial(scope.__exit__, None, None, None)
