"""What memory is for, on a real training loop that is profiled on the CPU."""

import json

import pytest

from support import report
from support.torch_traces import with_kernels

torch = pytest.importorskip("torch")


def train(model, optimizer, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(4, 256)).sum().backward()
        optimizer.step()


def made(kind):
    layers = [part for _ in range(4) for part in (torch.nn.Linear(256, 256), torch.nn.GELU())]
    model = torch.nn.Sequential(*layers)
    return model, kind(model.parameters(), lr=1e-3)


def as_device_memory(path, older_bytes):
    """The CPU's totals count only what the profiler saw allocated, while a device's count everything."""
    trace = json.loads(path.read_text())
    records = sorted((event for event in trace["traceEvents"] if event["name"] == "[memory]"), key=lambda e: e["ts"])
    total = older_bytes
    for event in records:
        total += event["args"]["Bytes"]
        event["args"] |= {"Device Type": 1, "Device Id": 0, "Total Allocated": total, "Total Reserved": total}
    path.write_text(json.dumps(trace))
    return path


@pytest.mark.parametrize("sees_the_start", [True, False])
@pytest.mark.parametrize(("kind", "moments"), [(torch.optim.AdamW, 2), (torch.optim.SGD, 0)])
def test_weights_gradients_and_state_are_as_the_parameters_say(tmp_path, sees_the_start, kind, moments):
    weight_bytes = 4 * 4 * (256 * 256 + 256)
    if not sees_the_start:
        model, optimizer = made(kind)
        train(model, optimizer, 1)
        optimizer.zero_grad()
    with torch.profiler.profile(profile_memory=True) as profiler:
        if sees_the_start:
            model, optimizer = made(kind)
        train(model, optimizer, 3)
    older = 0 if sees_the_start else (1 + moments) * weight_bytes
    result = report("memory", as_device_memory(with_kernels(profiler, tmp_path / "trace.json"), older))

    sizes = {row["purpose"]: row["size_bytes"] for row in result["tables"]["purposes"]}
    found = [sizes.get(name, 0) / weight_bytes for name in ("weights", "gradients", "optimizer")]
    assert found == pytest.approx([1, 1, moments], rel=0.05)
    assert sum(sizes.values()) == result["summary"]["peak_allocated_bytes"]
