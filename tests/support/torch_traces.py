"""Real traces of torch.profiler on a CPU, with a made-up kernel of 10 us for each op that computes."""

import json

KERNEL_NS = 10_000
KERNELS = {
    "aten::index_select": "indexSelectLargeIndex",
    "aten::embedding_dense_backward": "embedding_backward_feature_kernel",
    "aten::nll_loss_forward": "nll_loss_forward_reduce_cuda_kernel_2d",
    "aten::nll_loss_backward": "nll_loss_backward_reduce_cuda_kernel_2d",
    "aten::add": "vectorized_elementwise_kernel<4, CUDAFunctor_add<float>>",
    "aten::add_": "vectorized_elementwise_kernel<4, CUDAFunctor_add<float>>",
    "aten::addmm": "nvjet_tst_64",
    "aten::mm": "nvjet_tst_64",
    "aten::native_layer_norm": "layer_norm_kernel",
    "aten::native_layer_norm_backward": "layer_norm_grad_input_kernel",
    "aten::gelu": "gelu_kernel",
    "aten::gelu_backward": "gelu_backward_kernel",
    "aten::_scaled_dot_product_flash_attention_for_cpu": "flash_fwd_kernel",
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward": "flash_bwd_kernel",
}


def with_kernels(profiler, path):
    profiler.export_chrome_trace(str(path))
    trace = json.loads(path.read_text())
    ops = [event for event in trace["traceEvents"] if event.get("cat") == "cpu_op" and event["name"] in KERNELS]
    free = 0
    for number, op in enumerate(sorted(ops, key=lambda event: event["ts"]), 1):
        launch = op["ts"] + op["dur"] - 0.05
        start = max(launch + 1, free)
        free = start + KERNEL_NS / 1000 + 1
        linked = {"ph": "X", "args": {"correlation": number}}
        on_host = {"pid": op["pid"], "tid": op["tid"], "ts": launch, "dur": 0.01}
        on_device = {"pid": 0, "tid": 7, "ts": start, "dur": KERNEL_NS / 1000}
        trace["traceEvents"].append({"cat": "cuda_runtime", "name": "cudaLaunchKernel", **on_host, **linked})
        trace["traceEvents"].append({"cat": "kernel", "name": KERNELS[op["name"]], **on_device, **linked})
    path.write_text(json.dumps(trace))
    return path
