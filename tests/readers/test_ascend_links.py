"""Following Ascend's connection ids from device work back to the host, where the file makes that hard."""

import pytest

from support import report
from support.scene import AUTOGRAD, US, flat, repeated
from support.scene_files import altered, ascend, self_times


def test_collectives_in_a_replayed_graph_stay_in_the_steps_that_replay_them(tmp_path):
    def forward(scene):
        scene.op("aten::mm", "MatMulV2", 10)
        scene.op("c10d::allreduce_", "hcom_allReduce_", 20, kind="comm")

    # Every replay repeats the ids of the first step's launches. Only the kernels state their graph.
    script = """
        ALTER TABLE TASK ADD modelId;
        UPDATE TASK SET connectionId = 2 - connectionId % 2, modelId = iif(connectionId % 2, 7, 4294967295);
        UPDATE COMMUNICATION_OP SET connectionId = 2;
    """
    timeline = report("modules", altered(ascend(tmp_path, repeated(forward)), script))["tables"]["timeline"]
    assert [(row["compute_ns"], row["comm_ns"]) for row in timeline] == [(10 * US, 20 * US)] * 3


def test_marks_on_the_queue_thread_survive_a_launch_whose_enqueue_is_lost(tmp_path):
    scene = flat(Linear=5)
    scene.launch("Memcpy", 1, kind="copy")
    script = """
        UPDATE MSTX_EVENTS SET globalTid = 9;
        DELETE FROM PYTORCH_API WHERE rowid = (SELECT max(rowid) FROM PYTORCH_API WHERE globalTid = 1 AND type = 50002)
    """
    found = report("modules", altered(ascend(tmp_path, scene), script))
    assert self_times(found) == {("forward", "Model/Linear"): 15 * US, ("forward", "(no module)"): US}


def two_layers(scene):
    """Four launches a step: Linear, Norm, and their backward kernels."""
    scene.leaf("Linear", 5, backward=7)
    scene.leaf("Norm", 2, backward=3)


def also_holding(connection, ops):
    """SQL that gives those ops one more id. Old releases count pairs from 0, as they do launches, so ids clash."""
    return f"""
        UPDATE PYTORCH_API SET connectionId = rowid - 1 WHERE {ops};
        INSERT INTO CONNECTION_IDS SELECT connectionId, {connection} FROM PYTORCH_API WHERE {ops};
    """


@pytest.mark.parametrize("order", ["forward, owner, node", "owner, forward, node"])
def test_a_pair_may_have_the_id_of_a_later_launch(tmp_path, order):
    scene = repeated(two_layers)
    first_linear, last_norm = scene.work[0], scene.work[-3]
    ops = {
        "forward": f"sequenceNumber = {first_linear.op.sequence} AND fwdThreadId = 0",
        "node": f"sequenceNumber = {first_linear.op.sequence} AND fwdThreadId = 1",
        "owner": f"sequenceNumber = {last_norm.op.sequence} AND fwdThreadId = 0",
    }
    script = f"DELETE FROM CONNECTION_IDS WHERE connectionId = {last_norm.correlation};"
    script += "".join(also_holding(last_norm.correlation, ops[name]) for name in order.split(", "))
    assert self_times(report("modules", altered(ascend(tmp_path, scene), script))) == scene.truth


def test_a_forward_op_without_its_node_may_have_the_id_of_an_earlier_launch(tmp_path):
    scene = repeated(two_layers)
    first_linear, last_norm = scene.work[0], scene.work[-3]
    script = also_holding(first_linear.correlation, f"sequenceNumber = {last_norm.op.sequence} AND fwdThreadId = 0")
    assert self_times(report("modules", altered(ascend(tmp_path, scene), script))) == scene.truth


def test_a_node_without_its_forward_op_may_have_the_id_of_a_later_launch(tmp_path):
    def forward(scene):
        with scene.on(AUTOGRAD, phase="backward"), scene.range("node", "MmBackward0"):
            scene.op("aten::mm", "gemm", 7)
        scene.leaf("Linear", 5)

    scene = repeated(forward, steps=1)
    linear = scene.work[-1]
    script = f"DELETE FROM CONNECTION_IDS WHERE connectionId = {linear.correlation};"
    script += also_holding(linear.correlation, "fwdThreadId = 1")
    script += also_holding(linear.correlation, f"startNs = '{linear.op.start}'")
    assert self_times(report("modules", altered(ascend(tmp_path, scene), script))) == scene.truth


def test_fills_are_not_named_as_copies(tmp_path):
    script = "UPDATE STRING_IDS SET value = 'MEMSET' WHERE value = 'MEMCPY_ASYNC'"
    scene = repeated(lambda scene: scene.launch("Memset", 4, kind="copy"))
    kernels = report("modules", altered(ascend(tmp_path, scene), script))["tables"]["kernels"]
    assert [(row["name"], row["total_ns"]) for row in kernels] == [("MEMSET", 12 * US)]
