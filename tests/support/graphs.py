"""Small PyTorch traces of a graph being captured, and replayed."""

import json

LAYERS = [("Linear", "aten::mm", "nvjet_tst_64"), ("Norm", "aten::rms_norm", "rms_norm_kernel")]


def event(cat, name, ts, dur, **args):
    return {
        "ph": "X",
        "cat": cat,
        "name": name,
        "pid": 1,
        "tid": 7 if cat == "kernel" else 1,
        "ts": ts,
        "dur": dur,
        "args": args,
    }


def capture(now, size):
    """CUDA's launches do not name their kernels."""
    events = [
        event("user_annotation", f"capture_{size}_FULL", now, 90),
        event("cuda_runtime", "cudaStreamBeginCapture", now + 1, 1, correlation=now),
        event("python_function", "nn.Module: Model_0", now + 5, 70),
        event("cuda_runtime", "cudaStreamEndCapture", now + 80, 1, correlation=now + 1),
    ]
    for n, (module, op, _) in enumerate(LAYERS):
        start = now + 10 + 20 * n
        events += [
            event("python_function", f"nn.Module: {module}_0", start, 15),
            event("cpu_op", op, start + 1, 10, **{"Input Dims": [[size, 64]]}),
            event("cuda_runtime", "cudaLaunchKernel", start + 2, 2, correlation=start),
        ]
    return events


def replay(now, label, kernels=tuple(kernel for _, _, kernel in LAYERS)):
    events = [
        event("user_annotation", label, now, 50),
        event("cuda_runtime", "cudaGraphLaunch", now + 5, 5, correlation=now),
    ]
    return events + [event("kernel", name, now + 20 + 10 * n, 8, correlation=now) for n, name in enumerate(kernels)]


def written(path, events):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"traceEvents": events}))
    return path
