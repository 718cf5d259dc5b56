"""Memory snapshots: a real one, and small ones whose answers are worked out by hand."""

import os
import pickle

import pytest

from support import public, report, run

MIB = 2**20
FORWARD = [{"filename": "/app/net.py", "line": 7, "name": "forward"}]


def block(address, mib, state="active_allocated"):
    return {"address": address * MIB, "size": mib * MIB, "requested_size": mib * MIB, "state": state, "frames": []}


def event(action, address, mib, **more):
    return {"action": action, "addr": address * MIB, "size": mib * MIB, "frames": FORWARD, **more}


def snapshot(path, blocks, events=()):
    segment = {"device": 0, "address": 0, "total_size": 100 * MIB, "blocks": blocks}
    path.write_bytes(pickle.dumps({"segments": [segment], "device_traces": [list(events)]}))
    return path


def test_the_real_snapshot_holds_what_its_parameters_say(tmp_path):
    result = report("memory", public("models/snapshot_npu.pickle"), "-o", tmp_path / "page.html")
    assert (result["summary"]["peak_allocated_bytes"], result["summary"]["peak_reserved_bytes"]) == (
        471_498_368,
        551_550_976,
    )
    for table in ("at_peak", "purposes"):
        assert sum(row["size_bytes"] for row in result["tables"][table]) == 471_498_368
    sizes = {row["purpose"]: row["size_bytes"] for row in result["tables"]["purposes"]}
    # A ResNet-50 without its wide head has 23.5 million parameters, here in fp32. Adam keeps two of each.
    assert [sizes[name] for name in ("weights", "gradients", "optimizer")] == pytest.approx(
        [94e6, 94e6, 188e6], rel=0.05
    )


def test_a_history_that_begins_late_is_counted_backwards(tmp_path):
    events = [event("alloc", 50, 30), event("free_requested", 20, 10), event("free_requested", 50, 30)]
    result = report("memory", snapshot(tmp_path / "late.pickle", [block(0, 20)], events))
    assert [result["summary"][name] / MIB for name in ("start_bytes", "peak_allocated_bytes")] == [30, 60]
    held = {(row["path"], row["op"]): row["size_bytes"] / MIB for row in result["tables"]["at_peak"]}
    assert held == {("net", "net.py:7 in forward"): 30, ("(before the capture)", None): 30}


@pytest.mark.parametrize(("asked", "cause"), [(50, "fragmentation"), (90, "live memory")])
def test_why_it_ran_out(tmp_path, asked, cause):
    # The block in the middle is freed as the error unwinds the stack, before the snapshot is taken.
    events = [event("alloc", 40, 20), event("oom", 0, asked, device_free=MIB), event("free_requested", 40, 20)]
    result = report("memory", snapshot(tmp_path / "oom.pickle", [block(0, 10)], events))
    (row,) = result["tables"]["failures"]
    assert [row[f"{name}_bytes"] / MIB for name in ("live", "free", "largest_free")] == [30, 70, 40]
    assert (row["cause"], result["summary"]["failed_bytes"]) == (cause, asked * MIB)
    assert run("memory", tmp_path / "oom.pickle").stdout.startswith("It ran out of memory")


@pytest.mark.parametrize("mib", [-5, 2**42])
def test_a_block_of_an_impossible_size_is_damage(tmp_path, mib):
    assert "damaged" in run("memory", snapshot(tmp_path / "odd.pickle", [block(0, mib)]), status=3).stderr


@pytest.mark.parametrize("device_free", [-1, 2**63 - 1])
def test_impossible_room_on_the_device_is_damage(tmp_path, device_free):
    events = [event("oom", 0, 200, device_free=device_free)]
    assert "damaged" in run("memory", snapshot(tmp_path / "odd.pickle", [block(0, 10)], events), status=3).stderr


def test_a_folder_of_ranks_is_stored_and_gated(tmp_path):
    (tmp_path / "job").mkdir()
    for rank in range(2):
        snapshot(tmp_path / f"job/rank{rank}.pickle", [block(0, 20 + 20 * rank)])
    assert report("memory", tmp_path / "job", "-o", tmp_path / "stored.json")["summary"]["rank"] == 1
    larger = snapshot(tmp_path / "job/rank1.pickle", [block(0, 60)]).parent
    result = report("memory", "--baseline", tmp_path / "stored.json", larger, "--max-ratio", 1.1, status=1)
    assert [(row["purpose"], row["diff_bytes"]) for row in result["tables"]["purpose_pairs"]] == [("unknown", 20 * MIB)]


def test_files_are_refused_for_their_true_reasons(tmp_path):
    good = snapshot(tmp_path / "good.pickle", [block(0, 20)])
    for command in ("modules", "match"):
        assert "memory snapshots" in run(command, good, status=3).stderr
    assert "limit of 50 bytes" in run("memory", good, "--limit", "pickle-bytes=50", status=3).stderr
    assert "damaged" in run("memory", snapshot(tmp_path / "odd.pickle", [{"size": "big"}]), status=3).stderr
    (tmp_path / "code.pickle").write_bytes(pickle.dumps({"segments": os.getcwd}))
    assert "would run code" in run("memory", tmp_path / "code.pickle", status=3).stderr
    (tmp_path / "host.xplane.pb").write_bytes(b"\x0a\x05plane")
    assert "xplane" in run("modules", tmp_path / "host.xplane.pb", status=3).stderr.partition(".pb")[2]


def test_a_failure_with_room_on_the_device_is_a_limit(tmp_path):
    events = [event("oom", 0, 200, device_free=4000 * MIB)]
    result = report("memory", snapshot(tmp_path / "capped.pickle", [block(0, 10)], events))
    assert result["tables"]["failures"][0]["cause"] == "limit"


@pytest.mark.parametrize(("updates_allocate", "steps", "growth"), [(range(4), 4, 2 * MIB), ([0], 0, None)])
def test_steps_end_with_the_optimizer_if_it_shows_in_each(tmp_path, updates_allocate, steps, growth):
    adam = [{"filename": "/lib/torch/optim/adam.py", "line": 1, "name": "step"}]
    events = []
    for step in range(4):
        events.append(event("alloc", 2 * step, 2))
        if step in updates_allocate:
            events += [event("alloc", 50, 5, frames=adam), event("free_requested", 50, 5)]
    result = report("memory", snapshot(tmp_path / "leak.pickle", [block(2 * n, 2) for n in range(4)], events))
    assert (len(result["tables"]["steps"]), result["summary"]["growth_bytes"]) == (steps, growth)


def test_a_trace_of_mtia_is_named(tmp_path):
    path = tmp_path / "trace.json"
    path.write_text('{"traceEvents": [{"ph": "X", "cat": "mtia_ccp_events", "name": "pe", "ts": 1, "dur": 1}]}')
    assert "MTIA" in run("modules", path, status=3).stderr
