"""The facts that `dump` takes from the less common wordings of frameworks and launchers."""

import pytest
from formats.test_logs import faults, picked

TIME = "2025-03-01-10:00:00.111.222"
CASES = {
    "torchrun's summary gives the global rank": (
        "E0301 10:00:00.1 1 api.py:869] failed (exitcode: -9) local_rank: 2 (pid: 5) of binary: python\n"
        "  rank      : 10 (local_rank: 2)\n  exitcode  : -9 (pid: 5)\n",
        {"message": "Rank 10 was killed by SIGKILL", "ranks": [10]},
    ),
    "a spawned process is killed": (
        "torch.multiprocessing.spawn.ProcessExitedException: process 3 terminated with signal SIGKILL\n",
        {"message": "Local rank 3 was killed by SIGKILL"},
    ),
    "a lone plog keeps its rank": (
        f"[INFO] HCCL(5,python):{TIME} [a.cc:1] [5]Entry-HcclCommInitRootInfo:ranks[16], rank[9], rootinfo\n"
        f"[ERROR] HCCL(5,python):{TIME} [a.cc:2] [5]Task run failed, taskType[Notify Wait], remote rank:[8].\n",
        {"ranks": [9], "suspect_ranks": [8]},
    ),
    "the peer is called a peer": (
        f"[rank3]: [PID: 5] {TIME} Communication_Error_Timeout(EI0002): A wait timed out. Waiting peer rank: 6;\n",
        {"suspect_ranks": [6]},
    ),
    "the guilty card is a server and a device": (
        "EI0002: The wait execution of the Notify register times out.\n"
        "\tserverId[10.0.0.2], deviceId[6], Heartbeat Lost Occurred, Possible Reason: 1. Process has exited\n",
        {"guilty_card": "10.0.0.2/6", "guilt": "Heartbeat Lost Occurred"},
    ),
    "one member of a subgroup accuses nobody": (
        "[rank5]:[E301 10:30:00.1 a.cpp:1] [Rank 1] Watchdog caught collective operation timeout: WorkHCCL(SeqNum=9, "
        "OpType=ALLREDUCE, Timeout(ms)=1800000) ran for 1800100 milliseconds before timing out.\n",
        {"ranks": [5], "suspect_ranks": []},
    ),
    "a mismatch names its collective": (
        "EI0005: The arguments for collective communication are inconsistent between ranks, operator HcclAllGather, "
        "parameter dataType, local rank float16, remote rank float32.\n",
        {"operator": "AllGather", "local_value": "float16", "remote_value": "float32"},
    ),
    "MindSpore's failed task": (
        f"[ERROR] DEVICE(5,ffff,python):{TIME} [a.cc:10] TaskExceptionCallback] Run Task failed, task_id: 12, "
        "stream_id: 3, tid: 77, device_id: 4, retcode: 507011 (Model execute failed)\n",
        {"code": 507011, "device": 4, "stream": 3, "task": 12},
    ),
    "MindSpore's device": (
        f"[ERROR] DEVICE(5,ffff,python):{TIME} [a.cc:10] Init] Call aclrtSetDevice failed, ret[507033]. Got device "
        "count[8] and device id[3]\n",
        {"kind": "device-unavailable", "device": 3},
    ),
    "Paddle's operator": (
        "OSError: (External)  ACL error, the error code is : 100000.  (at a.cc:223)\n  [operator < conv2d > error]\n",
        {"code": 100000, "operator": "conv2d"},
    ),
    "Paddle's call": (
        "Call aclrtMalloc(&data, size, ACL_MEM_MALLOC_HUGE_FIRST) failed : 207001 at file a.cc line 430\n",
        {"kind": "out-of-memory", "operator": "aclrtMalloc"},
    ),
    "llama.cpp's allocation": (
        "alloc_buffer: allocating 30000.00 MiB on device 2: aclrtMalloc failed: EL0004: Failed to allocate memory.\n",
        {"kind": "out-of-memory", "device": 2},
    ),
    "an AI CPU's operator is not the wait that met it": (
        "E39999: Aicpu kernel execute failed, device_id=0, stream_id=2, task_id=9, fault op_name=Index[FUNC:Get]\n"
        "        rtStreamSynchronize execute failed, reason=[aicpu exception]\n",
        {"operator": "Index"},
    ),
    "torch_npu's trailer is no cause": (
        "RuntimeError: The Inner error is reported as above, and the current working operator name is Rope.\n"
        "[ERROR] 2025-03-01-10:00:00 (PID:100, Device:0, RankID:0) ERR00100 PTA call acl api failed\n",
        {"message": "Rope failed"},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_wording_gives_one_fault_with_its_facts(name):
    log, expected = CASES[name]
    (fault,) = faults(log)
    assert picked(fault, expected) == expected


def test_ranks_that_wait_in_a_ring_are_told_to_check_their_order():
    line = "[rank{}]: EI0002: The Notify register has not received the Notify record from remote rank: [{}].\n"
    (fault,) = faults("".join(line.format(rank, (rank + 1) % 3) for rank in range(3)))
    assert fault["message"].endswith("waited for each other")
    assert "same order" in fault["advice"]
