import csv

import pytest

from msprof_cli.spelling import ascend_op_type
from msprof_cli.trace.kernels.lookup import look_up
from support import public


def pairs(kind):
    with public("names.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["kind"] == kind]
    return [(row["gpu_name"], row["npu_name"], row["same"] == "1") for row in rows]


@pytest.mark.parametrize(("gpu", "npu", "same"), pairs("kernel"))
def test_kernels_that_do_the_same_share_a_category(gpu, npu, same):
    categories = {look_up(gpu).category, look_up(npu, op_type=ascend_op_type(npu)).category}
    assert "other" not in categories and (len(categories) == 1) == same


@pytest.mark.parametrize(("gpu", "npu", "same"), pairs("collective"))
def test_collectives_are_told_apart(gpu, npu, same):
    assert look_up(gpu).is_communication
    assert (look_up(npu).is_communication and look_up(gpu).collective == look_up(npu).collective) == same


@pytest.mark.parametrize("fused", ["aclnnMatmulAllReduce", "aclnnAllGatherMatmul"])
def test_a_matmul_with_a_fused_collective_is_compute(fused):
    assert not look_up(fused).is_communication
    assert look_up(fused, op_type=ascend_op_type(fused)).category == "matmul"


def test_on_ascend_the_op_type_decides():
    assert look_up("aclnnMatmul_MatMulCommon_MatMulV2", op_type="TransData").category == "layout"
