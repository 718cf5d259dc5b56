"""Activation checkpointing in real PyTorch, traced on the CPU."""

import re

import pytest

from support import report
from support.torch_traces import KERNEL_NS, with_kernels

torch = pytest.importorskip("torch")
nn = torch.nn
LAYERS = 3


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.output = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, values):
        heads = self.qkv(values).view(2, 8, 3, 2, 8).permute(2, 0, 3, 1, 4)
        return self.output(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).reshape(2, 8, 16))


class Block(nn.Module):
    def __init__(self, run_mlp):
        super().__init__()
        self.norm, self.attention, self.second_norm = nn.LayerNorm(16), Attention(), nn.LayerNorm(16)
        self.mlp, self.run_mlp = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)), run_mlp

    def forward(self, values):
        values = values + self.attention(self.norm(values))
        return values + self.run_mlp(self.mlp, self.second_norm(values))


class Model(nn.Module):
    def __init__(self, run_block, run_mlp):
        super().__init__()
        self.blocks, self.run_block = nn.ModuleList(Block(run_mlp) for _ in range(LAYERS)), run_block
        self.embedding, self.norm, self.head = nn.Embedding(9, 16), nn.LayerNorm(16), nn.Linear(16, 9)

    def forward(self, tokens):
        values = self.embedding(tokens)
        for block in self.blocks:
            values = self.run_block(block, values)
        return nn.functional.cross_entropy(self.head(self.norm(values)).view(-1, 9), tokens.view(-1))


def trace_of(path, checkpointed, reentrant):
    from torch.utils.checkpoint import checkpoint

    def runner(part):
        if part == checkpointed:
            return lambda module, values: checkpoint(module, values, use_reentrant=reentrant)
        return lambda module, values: module(values)

    model = Model(runner("block"), runner("mlp"))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], with_stack=True) as profiler:
        for _ in range(2):
            model(torch.randint(9, (2, 8))).backward()
    return with_kernels(profiler, path)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("checkpointed", ["nothing", "block", "mlp"])
def test_recomputed_work_is_its_own_modules_forward_work_again(tmp_path, checkpointed, reentrant):
    path = trace_of(tmp_path / "trace.json", checkpointed, reentrant)
    for options in (["marks"], ["inferred"], ["marks", "--instances"], ["inferred", "--instances"]):
        rows = report("modules", path, "--structure", *options)["tables"]["modules"]
        rows = [row for row in rows if row["self_ns"]]
        forward = {row["path"]: row["self_ns"] for row in rows if row["phase"] == "forward"}
        assert {row["path"] for row in rows} - {"(no module)"} == set(forward)
        pattern = {"nothing": "^$", "block": "(Block|Layer)(#.)?/", "mlp": "MLP|Sequential"}[checkpointed]
        expected = {path: ns for path, ns in forward.items() if re.search(pattern, path)}
        assert sum(expected.values()) == 2 * LAYERS * KERNEL_NS * {"nothing": 0, "block": 8, "mlp": 3}[checkpointed]
        # A layer's own time is in its residual adds, and PyTorch need not repeat the last of those.
        in_parts = [row for row in rows if not re.fullmatch("Block|Layer", row["name"].partition("#")[0])]
        assert {row["path"]: row["recomputed_ns"] for row in in_parts if row["recomputed_ns"]} == expected
