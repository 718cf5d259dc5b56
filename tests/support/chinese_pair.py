"""A comparison with Chinese and very long names, whose times are known. 注意力 triples, and 前馈网络 halves."""

from support.scene import repeated
from support.scene_files import nsys

# They differ only in the middle.
LONG_KERNELS = [f"fused_{'attention_' * 6}tile{tile}_{'epilogue_' * 6}kernel" for tile in (64, 128)]


def _run(attention_us, mlp_us, *, pause_us=0, extra=False):
    def forward(scene):
        with scene.module("Model"):
            for _ in range(2):
                with scene.module("Layer"):
                    with scene.module("注意力"):
                        for kernel in LONG_KERNELS:
                            scene.op("aten::attention", kernel, attention_us / 2)
                    scene.leaf("前馈网络", mlp_us)
            if extra:
                scene.leaf("Cast", 100, kernel="cast")
            scene.synchronise()
            scene.wait(pause_us)
            scene.launch("ncclDevKernel_AllReduce", 1500 - pause_us, kind="comm")

    return repeated(forward)


def arguments(folder):
    """For `run`. The candidate has a module of its own, and its rank 1 comes 1 ms late to the all-reduce."""
    baseline = nsys(folder / "baseline", _run(1000, 2000), _run(1000, 2000))
    candidate = nsys(folder / "candidate", *(_run(3000, 1000, pause_us=us, extra=True) for us in (0, 1000)))
    return "calibrate", "--baseline", baseline, candidate, "--jobs", 1
