"""Real CPU torch and torch.profiler. NVTX and MSTX are recorded by stand-ins, since they need a device."""

import copy
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from support import report

torch = pytest.importorskip("torch", reason="torch is not installed")

from torch import nn  # noqa: E402
from torch.profiler import profile, schedule  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from msprof_cli.capture import annotate  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.ReLU())

    def forward(self, x):
        return self.body(x)


MODULES = ["Net", "Sequential", "Linear", "ReLU"]


def train(model):
    model(torch.ones(2, 4)).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()


def named(profiler, prefix):
    return [event for event in profiler.events() if event.trace_name.startswith(prefix)]


def inside(inner, outer):
    return outer.time_range.start <= inner.time_range.start and inner.time_range.end <= outer.time_range.end


def has_hooks(model):
    return any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


@pytest.fixture
def nvtx(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    for name in ("range_push", "range_pop", "range_start", "range_end"):
        monkeypatch.setattr(torch.cuda.nvtx, name, lambda *given, name=name: calls.append((name, *given)) or len(calls))
    return calls


def test_a_step_holds_its_modules_backward_and_the_optimizer():
    model = Net()
    with profile() as profiler, annotate(model):
        train(model)
        train(model)
    steps = named(profiler, "ProfilerStep#")
    assert [step.trace_name for step in steps] == ["ProfilerStep#0", "ProfilerStep#1"]
    assert [event.name for event in named(profiler, "Module: ")] == [f"Module: {name}" for name in MODULES] * 2
    for prefix in ("Module: Net", "AddmmBackward0", "Optimizer.step"):
        assert all(inside(event, step) for event, step in zip(named(profiler, prefix), steps, strict=True))
    assert not has_hooks(model)


def test_steps_by_hand_hold_several_calls():
    model = Net()
    with profile() as profiler, annotate(model) as marks:
        with marks.step():
            train(model)
            train(model)
        train(model)
    (step,) = named(profiler, "ProfilerStep#")
    assert [inside(call, step) for call in named(profiler, "Module: Net")] == [True, True, False]


@pytest.mark.parametrize("wait", [0, 1])
def test_a_scheduled_profilers_steps_are_not_doubled(wait):
    model = Net()
    with annotate(model):
        train(model)
        with profile(schedule=schedule(wait=wait, warmup=wait, active=2, repeat=1)) as profiler:
            for _ in range(2 * wait + 2):
                train(model)
                profiler.step()
    assert [step.trace_name for step in named(profiler, "ProfilerStep#")] == [
        f"ProfilerStep#{2 * wait + n}" for n in (0, 1)
    ]
    assert len(named(profiler, "Module: Net")) == 2


def test_a_step_ends_with_its_profiler():
    """One that was still open under the next profiler would crash the job."""
    stop = torch.autograd.profiler.profile.__exit__
    with annotate(model := Net()):
        for number in range(20):
            with profile() as profiler:
                train(model)
            assert [step.trace_name for step in named(profiler, "ProfilerStep#")] == [f"ProfilerStep#{number}"]
    assert torch.autograd.profiler.profile.__exit__ is stop


def test_recomputing_the_model_in_backward_is_no_new_step():
    model = Net()
    with profile() as profiler, annotate(model):
        checkpoint(model, torch.ones(2, 4), use_reentrant=False).sum().backward()
    assert (len(named(profiler, "Module: Net")), len(named(profiler, "ProfilerStep#"))) == (2, 1)


def test_nvtx_has_plain_class_names(nvtx):
    with annotate(model := Net()):
        model(torch.ones(4))
    net, sequential, linear, relu = [("range_push", name) for name in MODULES]
    pop = ("range_pop",)
    assert nvtx == [
        ("range_start", "ProfilerStep#0"),
        net,
        sequential,
        linear,
        pop,
        relu,
        pop,
        pop,
        pop,
        ("range_end", 1),
    ]


def test_mstx_has_the_module_domain_and_no_stream(monkeypatch):
    started, ended = [], []

    def range_start(message, stream=None, domain="default"):
        started.append((message, stream, domain))
        return len(started)

    mstx = SimpleNamespace(range_start=range_start, range_end=lambda n, domain="default": ended.append((n, domain)))
    monkeypatch.setattr(torch, "npu", SimpleNamespace(mstx=mstx), raising=False)
    with annotate(model := Net()):
        model(torch.ones(4))
    assert started == [("ProfilerStep#0", None, "default"), *((name, None, "Module") for name in MODULES)]
    assert ended == [(4, "Module"), (5, "Module"), (3, "Module"), (2, "Module"), (1, "default")]


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_every_range_is_closed_when_forward_raises(nvtx, error):
    def fail(_x):
        raise error

    model = Net()
    model.body[1].forward = fail
    with pytest.raises(error), annotate(model):
        model(torch.ones(4))
    assert [call[0] for call in nvtx].count("range_pop") == len(MODULES)
    assert nvtx[-1] == ("range_end", 1)
    assert not has_hooks(model)


def test_a_copy_of_the_model_marks_nothing_after_the_block(nvtx):
    with annotate(model := Net()):
        twin = copy.deepcopy(model)
    twin(torch.ones(4))
    assert nvtx == []


def test_compiling_is_left_alone(nvtx):
    with annotate(model := Net()):
        result = torch.compile(model, backend="eager", fullgraph=True)(torch.ones(4))
    assert nvtx == []
    assert torch.equal(result, model(torch.ones(4)))


@pytest.mark.parametrize(("backend", "error"), [("nvxt", ValueError), ("mstx", RuntimeError)])
def test_a_backend_that_is_not_there(backend, error):
    with pytest.raises(error, match="backend"), annotate(Net(), backend=backend):
        pass


def test_it_needs_none_of_our_dependencies():
    script = "import sys; sys.modules['torch'] = sys; import msprof_cli.capture; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"click", "numpy", "pandas", "rich"} & set(loaded)


def test_modules_reads_the_marks(tmp_path):
    """A CPU trace has no device work, so each matrix product is given a launch and a kernel of 5 us."""
    model, path = Net(), tmp_path / "trace.json"
    with profile() as profiler, annotate(model):
        for _ in range(3):
            train(model)
    profiler.export_chrome_trace(str(path))
    trace = json.loads(path.read_text())
    products = [event for event in trace["traceEvents"] if event.get("name") in ("aten::addmm", "aten::mm")]
    for number, op in enumerate(products, 1):
        launch = op | {"ts": op["ts"] + op["dur"] / 2, "dur": 0.001, "args": {"correlation": number}}
        kernel = launch | {"pid": 0, "tid": 7, "dur": 5, "args": {"correlation": number, "device": 0, "stream": 7}}
        trace["traceEvents"] += [
            launch | {"cat": "cuda_runtime", "name": "cudaLaunchKernel"},
            kernel | {"cat": "kernel", "name": "sgemm"},
        ]
    path.write_text(json.dumps(trace))
    tables = report("modules", path)["tables"]
    assert tables["ranks"][0]["steps"] == 3
    assert {(row["path"], row["phase"]): row["self_ns"] for row in tables["modules"] if row["self_ns"]} == {
        ("Net/Sequential/Linear", "forward"): 15_000,
        ("Net/Sequential/Linear", "backward"): 15_000,
    }
