"""The tables of an Ascend PyTorch profiler database, with the columns of schema 1.0.0."""

import sqlalchemy as sa

from msprof_cli.simulator.writers.database import define

UNKNOWN = 4294967295
# Where the ids of the framework's strings, and of its queue and autograd links, begin.
FRAMEWORK_STRINGS, FRAMEWORK_LINKS = 2**28, 5 * 2**28
FIRST_MSTX_ID = 4_000_000_001
NPU_NAMES = {"A2": "Ascend910B", "A3": "Ascend910B", "310P": "Ascend310P", "950": "Ascend950"}

STRING_IDS = define("STRING_IDS", "id:KEY value:TEXT")
META_DATA = define("META_DATA", "name:TEXT value:TEXT")
SESSION_TIME_INFO = define("SESSION_TIME_INFO", "startTimeNs endTimeNs")
NPU_INFO = define("NPU_INFO", "id name:TEXT")
HOST_INFO = define("HOST_INFO", "hostUid:TEXT hostName:TEXT")
RANK_DEVICE_MAP = define("RANK_DEVICE_MAP", "rankId deviceId")
STEP_TIME = define("STEP_TIME", "id startNs endNs")
PYTORCH_API = define(
    "PYTORCH_API",
    "startNs:TEXT endNs:TEXT globalTid connectionId name sequenceNumber fwdThreadId inputDtypes inputShapes "
    "callchainId type",
)
CONNECTION_IDS = define("CONNECTION_IDS", "id connectionId")
CANN_API = define("CANN_API", "startNs endNs type globalTid connectionId:KEY name")
MSTX_EVENTS = define(
    "MSTX_EVENTS", "startNs endNs eventType rangeId category message globalTid endGlobalTid domainId connectionId"
)
TASK = define(
    "TASK", "startNs endNs deviceId connectionId globalTaskId globalPid taskType contextId streamId taskId modelId"
)
COMPUTE_TASK_INFO = define(
    "COMPUTE_TASK_INFO",
    "name globalTaskId:KEY blockDim mixBlockDim taskType opType inputFormats inputDataTypes inputShapes "
    "outputFormats outputDataTypes outputShapes attrInfo",
)
COMMUNICATION_OP = define(
    "COMMUNICATION_OP",
    "opName startNs endNs connectionId groupName opId:KEY relay retry dataType algType count:NUMERIC opType",
)
COMMUNICATION_TASK_INFO = define(
    "COMMUNICATION_TASK_INFO",
    "name globalTaskId taskType planeId groupName notifyId rdmaType srcRank dstRank transportType size dataType "
    "linkType opId",
)
sa.Index("TaskIndex", TASK.c.startNs, TASK.c.globalTaskId)
sa.Index("CommunicationTaskIndex", COMMUNICATION_TASK_INFO.c.globalTaskId)


def _hccl(names: str) -> dict[str, int]:
    return {name: at for at, name in enumerate(names.split())} | {"N/A": 65534, "INVALID_TYPE": 65535}


API_TYPES = {"runtime": 5000, "hccl": 5500, "node": 10000, "model": 15000, "acl": 20000}
API_TYPES |= {"op": 50001, "queue": 50002, "trace": 50003, "mstx": 50004}
MSTX_TYPES = {"marker": 0, "push/pop": 1, "start/end": 2, "marker_ex": 3}
DATA_TYPES = _hccl("INT8 INT16 INT32 FP16 FP32 INT64 UINT64 UINT8 UINT16 UINT32 FP64 BFP16 INT128")
# UB is from a later schema; readers take the names from each file's own table.
LINK_TYPES = _hccl("ON_CHIP HCCS PCIE ROCE SIO HCCS_SW STANDARD_ROCE RESERVED UB")
TRANSPORT_TYPES = _hccl("SDMA RDMA LOCAL")
RDMA_TYPES = _hccl(
    "RDMA_SEND_NOTIFY RDMA_SEND_PAYLOAD RDMA_PAYLOAD_PREPARE RDMA_PAYLOAD_CHECK RDMA_PAYLOAD_ACK RDMA_SEND_OP"
)
ENUMS = {
    define(f"ENUM_{name}", "id:KEY name:TEXT"): values
    for name, values in {
        "API_TYPE": API_TYPES,
        "MSTX_EVENT_TYPE": MSTX_TYPES,
        "HCCL_DATA_TYPE": DATA_TYPES,
        "HCCL_LINK_TYPE": LINK_TYPES,
        "HCCL_TRANSPORT_TYPE": TRANSPORT_TYPES,
        "HCCL_RDMA_TYPE": RDMA_TYPES,
    }.items()
}
