import sqlite3
from contextlib import closing

import numpy as np
import pytest

from msprof_cli.simulator.comm.ibverbs import BatchEntry, DeviceTransport, HcclResult, HostTransport, IoRanges, Region
from msprof_cli.simulator.comm.link import QueuePairs
from support import report, run
from support.simulator import PUBLISHED_BANDWIDTHS

SUCCESS, PTR, INTERNAL, NOT_SUPPORT = 0, 2, 4, 5
GIB = 1 << 30
LOCAL, REMOTE = Region(0x20000, 4096, 11, 0xC20000), Region(0x10000, 4096, 22, 0xC10000)


def started(**fields):
    transport = DeviceTransport(**fields)
    assert transport.init() == SUCCESS
    return transport


def with_regions(*remote):
    return started(local_regions=[LOCAL], remote_regions=remote or [REMOTE])


def with_ranges(qps=1):
    local = IoRanges(Region(0x900000, 0x1000, 303), Region(0xA00000, 0x800, 404))
    remote = IoRanges(Region(0x700000, 0, 101), Region(0x800000, 0, 202))
    return started(queue_pairs=QueuePairs(qps), qp_infos=qps + 1, local_ranges=local, remote_ranges=remote)


def payloads(transport, *lengths):
    assert transport.batch([BatchEntry("write", 0x700000, 0x900000, length) for length in lengths]) == SUCCESS
    return [request for request in transport.posted if request.operation == "write"]


def test_result_codes_have_hccls_numbers():
    names = "PARA", "PTR", "INTERNAL", "NOT_SUPPORT", "TIMEOUT", "ROCE_TRANSFER", "DRV", "AGAIN", "OOM"
    assert [HcclResult[name] for name in names] == [1, 2, 4, 5, 9, 14, 16, 20, 24]


@pytest.mark.parametrize(
    ("qps", "infos", "result"),
    [
        *((*counts, SUCCESS) for counts in [(1, 1), (1, 2), (4, 5), (32, 33)]),
        *((*counts, INTERNAL) for counts in [(1, 3), (1, 0), (0, 0), (2, 1), (4, 4), (33, 34)]),
    ],
)
def test_device_init_checks_the_queue_pairs(qps, infos, result):
    assert DeviceTransport(QueuePairs(qps), infos).init() == result


def test_device_init_checks_the_device_and_overlaps():
    assert DeviceTransport(device_id=-1).init() == INTERNAL
    assert DeviceTransport(remote_regions=[REMOTE, Region(0x10FFF, 2, 23)]).init() == INTERNAL


def test_empty_regions_are_skipped_and_a_duplicate_keeps_the_first_key():
    transport = with_regions(REMOTE, REMOTE._replace(key=99), Region(0x10010, 0, 98))
    assert transport.resolve(0x10010, 0x20000, 1)[1].remote_key == 22


@pytest.mark.parametrize(
    ("fields", "result"),
    [
        ({"user_memory": True}, SUCCESS),
        ({"has_input": False}, SUCCESS),
        *(({"user_memory": True, part: False}, PTR) for part in ("has_input", "has_output", "has_notify_pool")),
        ({"drain": True, "has_notify_pool": False}, PTR),
        ({"has_dispatcher": False, "device_id": -1}, PTR),
        ({"device_id": -1}, INTERNAL),
        ({"has_socket": False}, INTERNAL),
    ],
)
def test_host_init(fields, result):
    assert HostTransport(**fields).init() == result


def test_regions_give_keys_and_translate_addresses():
    transport = with_regions()
    result, request = transport.resolve(0x10000, 0x20000, 4096)
    assert transport.region_mode
    assert (result, *request[:5]) == (SUCCESS, 4096, 0xC10000, 0xC20000, 22, 11)


@pytest.mark.parametrize(
    ("address", "length", "wire"),
    [(0xDEADBEEF, 1, None), (0x10FFF, 1, 0xC10FFF), (0x10FFF, 2, None), (0x11000, 0, 0xC11000), (0x11000, 1, None)],
)
def test_a_span_must_lie_in_a_region(address, length, wire):
    result, request = with_regions().resolve(address, 0x20000, length)
    assert (result, request and request.remote_address) == (SUCCESS if wire else INTERNAL, wire)


def test_a_span_may_not_cross_touching_regions():
    transport = with_regions(REMOTE, Region(0x11000, 4096, 23, 0xC11000))
    assert transport.resolve(0x10FFF, 0x20000, 2)[0] == INTERNAL
    assert transport.resolve(0x11000, 0x20000, 2)[1].remote_key == 23


@pytest.mark.parametrize(
    ("remote", "local", "length", "keys"),
    [
        (0x700100, 0x900010, 64, (101, 303)),
        (0x800800, 0xA00800, 1, (202, 404)),
        (0x701000, 0x900000, 1, None),
        (0x800801, 0x900000, 1, None),
        (0x700FFF, 0x900000, 1 << 20, (101, 303)),
    ],
)
def test_io_ranges_test_only_the_start(remote, local, length, keys):
    result, request = with_ranges().resolve(remote, local, length)
    assert (result, request and request[:5]) == (
        (SUCCESS, (length, remote, local, *keys)) if keys else (INTERNAL, None)
    )


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ({}, 5),
        ({"user_memory": True}, 245),
        ({"notifies": 2}, 101),
        ({"notifies": 2, "user_memory": True}, 341),
        ({"notifies": 2, "drain": True}, 197),
        ({"qps": 3, "notifies": 1, "aicpu": True}, 153),
        ({"qps": 3, "notifies": 1, "aicpu": True, "user_memory": True}, 537),
        ({"independent_op": True, "user_buffers": 2, "custom_bytes": 7}, 5 + 8 + 96 + 7),
        ({"custom_bytes": 7, "hybrid": True}, 5),
    ],
)
def test_exchange_size(fields, size):
    assert HostTransport(**fields).exchange_bytes == size


GOOD = BatchEntry("write", 0x10000, 0x20000, 1024)


@pytest.mark.parametrize(
    ("entries", "result"),
    [
        (None, PTR),
        ([GOOD, GOOD._replace(destination=None)], PTR),
        ([GOOD, BatchEntry("reduce", None, None, 1)], NOT_SUPPORT),
        ([GOOD, GOOD._replace(operation="read")], INTERNAL),
        ([GOOD._replace(destination=0xDEAD0000, length=0)], INTERNAL),
        ([GOOD._replace(length=0)], SUCCESS),
        ([], SUCCESS),
    ],
)
def test_these_batches_post_nothing(entries, result):
    transport = with_regions()
    assert (transport.batch(entries), transport.posted, transport.doorbells) == (result, [], [])


def test_a_read_has_a_remote_source_and_region_mode_writes_no_notify():
    transport = with_regions()
    assert transport.batch([BatchEntry("read", 0x20008, 0x10010, 8)]) == SUCCESS
    assert (transport.posted, transport.doorbells) == ([(8, 0xC10010, 0xC20008, 22, 11, "read", 0)], [0])


@pytest.mark.parametrize(
    ("qps", "length", "parts"),
    [
        (4, 524288, [(0, 524288)]),
        (4, 524289, [(1, 262144), (2, 262145)]),
        (4, 1500000, [(1, 499968), (2, 499968), (3, 500064)]),
        (4, 2097152, [(qp, 524288) for qp in (1, 2, 3, 4)]),
        (1, 5 * GIB, [(0, 2 * GIB), (0, 2 * GIB), (0, GIB)]),
    ],
)
def test_a_transfer_is_cut_and_split(qps, length, parts):
    transport, used = with_ranges(qps), sorted({qp for qp, _ in parts})
    assert [(request.qp, request.length) for request in payloads(transport, length)] == parts
    assert [(request.qp, request.length) for request in transport.posted[len(parts) :]] == [(qp, 4) for qp in used]
    assert transport.doorbells == used


def test_the_longest_request_decides_the_split_of_all():
    assert [request.length for request in payloads(with_ranges(2), 1 << 20, 1000)] == [524288, 524288, 384, 616]


def test_the_parts_of_any_transfer_tile_it():
    random = np.random.default_rng(0)
    for _ in range(200):
        length, at = int(2 ** random.uniform(0, 34)), 0
        for request in payloads(with_ranges(int(random.integers(1, 33))), length):
            assert (request.remote_address, request.local_address) == (0x700000 + at, 0x900000 + at)
            assert 0 < request.length <= 2 * GIB
            at += request.length
        assert at == length


def test_the_documented_error_against_the_vendors_bandwidths():
    errors = []
    for (chip, link), published in PUBLISHED_BANDWIDTHS.items():
        sizes = report("simulate", "transport", "--chip", chip, "--link", link)["tables"]["sizes"]
        errors += [abs(row["gb_per_s"] / rate - 1) for row, rate in zip(sizes, published, strict=True)]
    assert (np.mean(errors), max(errors)) == pytest.approx((0.013, 0.188), abs=0.001)


def test_the_wires_time_shows_in_the_wait_after_the_sends(tmp_path):
    run("simulate", "transport", "--chip", "910B2", "--sizes", "5G", "-o", tmp_path)
    with closing(sqlite3.connect(next(tmp_path.rglob("*_0.db")))) as database:
        tasks = database.execute(
            "SELECT value, size, endNs - startNs FROM COMMUNICATION_TASK_INFO info JOIN TASK USING (globalTaskId) "
            "JOIN STRING_IDS ON id = info.taskType ORDER BY globalTaskId"
        ).fetchall()
    sends = [("RDMASend", size) for size in (2 * GIB, 2 * GIB, GIB, 4)]
    assert [task[:2] for task in tasks] == [("Notify_Wait", 0), *sends, ("Notify_Wait", 0)]
    assert max(task[2] for task in tasks[1:-1]) < 10_000
    assert 5 * GIB / tasks[-1][2] == pytest.approx(23.7, rel=0.02)


def test_too_many_queue_pairs_give_hccls_code():
    assert "HCCL_E_INTERNAL" in run("simulate", "transport", "--chip", "910B2", "--qps", "33", status=2).stderr
