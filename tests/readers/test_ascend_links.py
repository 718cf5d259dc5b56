"""Following Ascend's connection ids from device work back to the host, where the file makes that hard."""

from support import report
from support.scene import US, flat, repeated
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
    assert self_times(found) == {("forward", "Model/Linear"): 15 * US, ("forward", "(outside steps)"): US}


def test_forward_and_backward_pair_ids_may_clash_with_those_of_launches(tmp_path):
    def forward(scene):
        scene.leaf("Linear", 5, backward=7)
        scene.leaf("Norm", 2, backward=3)

    # Old releases number the pairs apart from the launches. Here the first pairs get the ids of the last launches.
    script = """
        CREATE TABLE pairs AS SELECT sequenceNumber, 11 - row_number() OVER (ORDER BY sequenceNumber) AS link
            FROM PYTORCH_API WHERE sequenceNumber >= 0 GROUP BY 1;
        UPDATE PYTORCH_API SET connectionId = rowid - 1 WHERE sequenceNumber >= 0;
        INSERT INTO CONNECTION_IDS SELECT connectionId, link FROM PYTORCH_API JOIN pairs USING (sequenceNumber);
    """
    scene = repeated(forward)
    assert self_times(report("modules", altered(ascend(tmp_path, scene), script))) == scene.truth


def test_fills_are_not_named_as_copies(tmp_path):
    script = "UPDATE STRING_IDS SET value = 'MEMSET' WHERE value = 'MEMCPY_ASYNC'"
    scene = repeated(lambda scene: scene.launch("Memset", 4, kind="copy"))
    kernels = report("modules", altered(ascend(tmp_path, scene), script))["tables"]["kernels"]
    assert [(row["name"], row["total_ns"]) for row in kernels] == [("MEMSET", 12 * US)]
