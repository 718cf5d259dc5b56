"""Memory that lies on another device, or with another allocator."""

from support import public, report

MIB = 2**20


def test_the_gate_holds_the_fullest_device_of_a_process():
    folder = public("cases/memory_second_device")
    result = report("memory", folder / "trace.json", "--budget", folder / "budget.toml", status=1)
    assert result["summary"]["peak_allocated_bytes"] == 70 * 1024 * MIB


def test_workspaces_of_their_own_allocator_are_in_the_peak():
    result = report("memory", public("cases/second_allocator_holders/npu"))
    held = {row["op"]: row["size_bytes"] / MIB for row in result["tables"]["at_peak"] if row["size_bytes"]}
    assert held == {"aten::empty": 1000, "aten::convolution": 600, "aten::add": 400}
    assert result["summary"]["peak_allocated_bytes"] == 2000 * MIB
