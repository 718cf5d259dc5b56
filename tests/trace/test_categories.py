import csv

import pytest

from msprof_cli.trace.kernels.categories import ascend_op_type, category_of, collective_of, is_communication
from support import public


def pairs(kind):
    with public("names.tsv").open() as file:
        rows = [row for row in csv.DictReader(file, delimiter="\t") if row["kind"] == kind]
    return [(row["gpu_name"], row["npu_name"], row["same"] == "1") for row in rows]


@pytest.mark.parametrize(("gpu", "npu", "same"), pairs("kernel"))
def test_kernels_that_do_the_same_share_a_category(gpu, npu, same):
    categories = {category_of(gpu), category_of(npu, op_type=ascend_op_type(npu))}
    assert "other" not in categories and (len(categories) == 1) == same


@pytest.mark.parametrize(("gpu", "npu", "same"), pairs("collective"))
def test_collectives_are_told_apart(gpu, npu, same):
    assert is_communication(gpu)
    assert (is_communication(npu) and collective_of(gpu) == collective_of(npu)) == same


@pytest.mark.parametrize("fused", ["aclnnMatmulAllReduce", "aclnnAllGatherMatmul"])
def test_a_matmul_with_a_fused_collective_is_compute(fused):
    assert not is_communication(fused)
    assert category_of(fused, op_type=ascend_op_type(fused)) == "matmul"


def test_on_ascend_the_op_type_decides():
    assert category_of("aclnnMatmul_MatMulCommon_MatMulV2", op_type="TransData") == "layout"
