"""What `dump` makes of the logs of failed jobs."""

import json
import textwrap
from pathlib import Path

import pytest
from corpus import imported, rows
from formats.job_logs import (
    failed_sync,
    notify_timeout,
    out_of_memory,
    plog,
    prefixed,
    recorder_dump,
    trailer,
    watchdog,
)
from support import npudbg

from npudbg.analysis import dump_text, dumps
from npudbg.formats import files


def faults(content):
    """Return the dumps of one log, or of a folder with these files."""
    for name, data in ({"console.log": content} if isinstance(content, str) else content).items():
        path = Path("job", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    with imported("job") as trace:
        found = dumps.dumps(trace, 50)
    for dump in found:
        text = dump_text.as_text(dump)
        assert "no cause given" not in text
        assert "unknown error" not in text
        assert "None" not in text
    return found


def picked(dump, expected):
    return {key: dump[key] for key in expected}


CORE_ERROR = (
    "EZ9999: 2024-05-06-07:08:09.100.200 The error from device(chipId:7, dieId:1), serial number is 6, there is an "
    "aivec error exception, core id is 21, error code = 0x800000, dump info: pc start: 0x10, current: 0x20,\n"
)
ONE_FAULT = {
    "aclnn before 2025": (
        "RuntimeError: call aclnnCat failed, detail:EZ1001: 2024-03-01-10:00:00.100.200 dim 3 is out of range.\n"
        + trailer(1),
        {"kind": "bad-argument", "operator": "aclnnCat", "cause": "dim 3 is out of range", "device": 1},
    ),
    "tiling": (
        "RuntimeError: call aclnnFlashAttentionScore failed, error code is 561002\n"
        "EZ9999: Inner Error!\nEZ9999[PID: 9] 2026-01-01-01:01:01.100.200 (EZ9999):  headDim must be at most 512"
        "[FUNC:Check][FILE:t.cpp][LINE:3]\n        Tiling failed\n",
        {"code": 561002, "operator": "aclnnFlashAttentionScore", "cause": "headDim must be at most 512"},
    ),
    "no kernel": (
        "RuntimeError: The Inner error is reported as above. The current working operator name is Conv3D.\n"
        "EZ3002: Optype [Conv3D] of Ops kernel [AIcoreEngine] is unsupported. Reason: data type DT_DOUBLE.\n",
        {"kind": "no-kernel", "operator": "Conv3D"},
    ),
    "AI CPU": (
        "E39999: Inner Error!\nE39999  Aicpu kernel execute failed, device_id=3, stream_id=4, task_id=51, "
        "fault op_name=Unique[FUNC:GetError]\n        synchronize stream failed, runtime result = 507018\n",
        {"code": 507018, "device": 3, "stream": 4, "task": 51, "kernel": "Unique"},
    ),
    "copy": (
        failed_sync(2, 507013)
        + "EI9999: [PID: 7102] 2026-02-03-11:20:00.100.200 The error from device(chipId:2, dieId:0), serial number is "
        "3. there is a sdma error, sdma channel is 0, cqeStatus=0x40.[FUNC:P]\n"
        "        Memory async copy failed, device_id=2, stream_id=3, task_id=77, copy_type=2, length=4096\n",
        {"kind": "copy-fault", "code": 507013, "stream": 3, "task": 77, "copy_bytes": 4096},
    ),
    "device full at opening": (
        "RuntimeError: Initialize:a.cpp:217 NPU function error: c10_npu::SetDevice(device_id_), error code is 507033\n"
        "EL0004: [PID: 4] 2025-01-01-01:01:01.100.200 Failed to allocate memory.\n"
        "        Possible Cause: Available memory is insufficient.\n"
        "        open device 5 failed, runtime result = 507033.[FUNC:ReportCallError]\n"
        "EE1001: [PID: 4] 2025-01-01-01:01:01.200.200 The argument is invalid.Reason: context pointer null\n"
        "        ctx is NULL, runtime result = 107002\n",
        {"kind": "device-unavailable", "codes": [507033], "device": 5},
    ),
    "llama.cpp": (
        "CANN error: " + CORE_ERROR + "  current device: 1, in function ggml_backend_cann_synchronize at g.cpp:1591\n"
        "  aclrtSynchronizeStream(cann_ctx->stream())\n",
        {"kind": "kernel-fault", "device": 1, "chip_id": 7, "die_id": 1, "operator": "aclrtSynchronizeStream"},
    ),
    "Paddle": ("OSError: (External)  ACL error, the error code is : 507015.  (at a.cc:6)\n", {"code": 507015}),
    "pyACL": ("Exception: acl.rt.set_device failed ret=107001\n", {"code": 107001, "operator": "acl.rt.set_device"}),
    "MindSpore's log": (
        "[ERROR] DEVICE(77,ffff8a,python):2024-01-01-01:01:01.100.200 [a.cc:2] Sync] Call rtStreamSynchronize "
        "failed, ret: 507011\nRuntimeError: Sync stream failed\n",
        {"code": 507011, "pids": [77]},
    ),
    "a graph that waits for a peer": (
        plog("Notify wait execute failed, device_id=1, stream_id=9, task_id=4, flip_num=0, notify_id=3", "RUNTIME")
        + plog("rtModelExecute:ErrCode=507011, desc=[the model stream execute failed]", "RUNTIME"),
        {"kind": "collective-timeout", "code": 507011, "stream": 9},
    ),
    "2023's timeout": (
        "EI0002: The wait execution of the Notify register times out. Reason: The Notify register has not received the "
        "Notify record from remote rank [5].base information: [streamID:[4], taskID[8], taskType[Notify Wait], "
        "tag[HcomAllGather_6629421139219749105_0].]\n",
        {"kind": "collective-timeout", "suspect_ranks": [5], "operator": "AllGather", "task": 8},
    ),
    "a peer that is unknown": (
        notify_timeout(0, 4294967295, size=8)
        + "\tCluster Exception Location[IP/ID]:[10.0.0.2/3], Arrival Time:[Mon], ExceptionType:[Heartbeat Lost]\n",
        {"suspect_ranks": [], "guilty_card": "10.0.0.2/3", "guilt": "Heartbeat Lost"},
    ),
    "links": (
        "RuntimeError: [ERROR] HCCL error in: a.cpp:64\nEI0006: 2024-01-01-01:01:01.100.200 Getting socket times out.\n"
        + plog("   |  192.168.2.9(3)   |  16666  |   192.168.1.9(1)   |  0  |  client  | time out |"),
        {"kind": "link-timeout", "suspect_ranks": [3], "ranks": [1]},
    ),
    "the store": (
        "[rank2]: torch.distributed.DistBackendError: [2] is setting up HCCL communicator and retrieving hcclUniqueId "
        "from [0] via c10d key-value store by key '0', but store->get('0') got error: Socket Timeout\n",
        {"kind": "link-timeout", "suspect_ranks": [0]},
    ),
    "mismatch": (
        "EI0005: [PID: 3] 2025-01-01-01:01:01.100.200 The arguments for collective communication are inconsistent "
        "between ranks: tag [HcomAllReduce_g1], parameter [count], local [1024], remote [2048]\n",
        {"kind": "collective-mismatch", "parameter": "count", "local_value": "1024", "remote_value": "2048"},
    ),
    "a newer port": (
        "[PID: 3] 2026-01-01-01:01:01.100.200 Communication_Error_Bind_IP_Port(EI0020): Failed to enable listening. "
        "Reason: The IP address 192.1.1.9 and port 16666 have already been bound.\n",
        {"kind": "port-in-use", "port": 16666, "ip": "192.1.1.9"},
    ),
    "the master's port": (
        "RuntimeError: The server socket has failed to listen on any local network address. The server socket has "
        "failed to bind to [::]:29500 (errno: 98 - Address already in use).\n",
        {"kind": "port-in-use", "port": 29500},
    ),
    "HCCL's own number": (
        "RuntimeError: op:a.cpp:1 OPS function error: HcclAllreduce, error code is 6\n" + trailer(0),
        {"code": None, "hccl_result": 6, "operator": "HcclAllreduce"},
    ),
    "only error lines": (
        plog("fine", "GE", level="INFO")
        + plog("ret=207000", "RUNTIME", level="WARNING")
        + plog("the kernel store is damaged", "GE")
        + plog("giving up", "GE"),
        {"kind": "error", "cause": "the kernel store is damaged", "line": 3},
    ),
}


@pytest.mark.parametrize(("log", "expected"), ONE_FAULT.values(), ids=ONE_FAULT)
def test_a_fault_and_its_echoes_are_one_fault(log, expected):
    (dump,) = faults(log)
    assert picked(dump, expected) == expected


@pytest.mark.parametrize(
    "header",
    [
        "EQ4242: ",
        "EQ4242 : ",
        "Warning: EQ4242: 2024-01-01-01:01:01.100.200 ",
        "RecentErrMsg: EQ4242: [PID: 7] 2025-01-01-01:01:01.100.200 ",
        "EQ4242[PID: 7] 2025-12-01-01:01:01.100.200 (EQ4242):  ",
        "[PID: 7] 2025-12-01-01:01:01.100.200 Moon_Phase_Error(EQ4242): ",
    ],
)
def test_an_unknown_e_code_gives_its_own_text(header):
    (dump,) = faults(f"{header}The moon is full.\n        Solution: Wait a week.\n")
    assert dump["e_codes"] == ["EQ4242"]
    assert dump["message"].endswith("The moon is full")
    assert "Wait a week" in dump["advice"]


RANKS_TEXTS = {0: notify_timeout(0, 3), 1: notify_timeout(1, 0), 3: notify_timeout(3, 2)}
WRAPPINGS = {
    "none": lambda rank, text: text,
    "PyTorch": lambda rank, text: prefixed(f"[rank{rank}]: ", text),
    "torchrun": lambda rank, text: prefixed(f"[default{rank}]:", text),
    "Ray": lambda rank, text: prefixed(f"\x1b[36m(Worker pid={7100 + rank}, ip=10.0.0.1)\x1b[0m ", text),
    "vLLM": lambda rank, text: prefixed(f"(Worker_TP{rank} pid={7100 + rank}) ERROR 02-03 11:20:00 [e.py:5] ", text),
    "vLLM's engines": lambda rank, text: prefixed(f"(Worker_DP{rank // 2}_TP{rank % 2}_EP{rank} pid=71{rank}) ", text),
    "kubectl": lambda rank, text: prefixed(f"[pod/w-{rank}/main] 2026-02-03T11:20:00.123456789Z ", text),
    "srun": lambda rank, text: prefixed(f"{rank}: ", text),
    "docker": lambda rank, text: "".join(
        json.dumps({"log": row}, separators=",:") + "\n" for row in text.splitlines(True)
    ),
    "repr": lambda rank, text: f"{text!r}\n",
    "a terminal": lambda rank, text: "".join(
        f"{row[at : at + 132]}\n" for row in text.splitlines() for at in range(0, len(row), 132)
    ),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_waits_lead_to_the_silent_rank_behind_any_prefix(wrapping):
    texts = [WRAPPINGS[wrapping](rank, text) for rank, text in RANKS_TEXTS.items()]
    if wrapping in ("PyTorch", "torchrun", "Ray", "vLLM", "kubectl", "srun"):
        texts = ["".join(rows) for rows in zip(*(text.splitlines(True) for text in texts), strict=True)]
    (dump,) = faults("".join(texts))
    assert {wait["rank"]: wait["waits_for"] for wait in dump["waits"]} == {0: [3], 1: [0], 3: [2]}
    assert dump["suspect_ranks"] == [2]
    assert (dump["code"], dump["group"], dump["group_size"]) == (507048, "group_name_4", 4)


SUSPECTS = {
    "a strided group": (notify_timeout(1, 2, 0) + notify_timeout(9, 2, 1) + notify_timeout(25, 2, 3), [17]),
    "one member of a group": (notify_timeout(101, 24, 5, 32), [120]),
    "a member that cannot be placed": (notify_timeout(101, 24, 6, 32), []),
    "across groups": (
        notify_timeout(0, 1, 0, 2, "a") + notify_timeout(1, 1, 0, 3, "b") + notify_timeout(5, 1, 2, 3, "b"),
        [3],
    ),
    "a ring": (notify_timeout(0, 1, size=2) + notify_timeout(1, 0, size=2), [0, 1]),
    "ranks that do not know theirs": (
        "".join(notify_timeout(rank, 2, shown_rank=-1) for rank in (0, 1, 3)),
        [2],
    ),
    "equal process ids": (notify_timeout(0, 2, pid=5) + notify_timeout(1, 0, pid=5) + notify_timeout(3, 1, pid=5), [2]),
    "the watchdog": ("".join(map(watchdog, (0, 1, 3))), [2]),
    "the last rank": ("args: world_size=4\n" + "".join(map(watchdog, (0, 1, 2))), [3]),
    "the watchdog of a group": (watchdog(8, member=0) + watchdog(9, member=1) + watchdog(11, member=3), [10]),
    "one rank's log of many": (watchdog(5), []),
    "a rank that lags": (watchdog(0) + watchdog(1, seq=481) + watchdog(2), [1]),
    "another count": (watchdog(0) + watchdog(1) + watchdog(2, count=8), [2]),
    "another operation": (watchdog(0, op="BROADCAST") + watchdog(1) + watchdog(2), [0]),
}


@pytest.mark.parametrize(("log", "suspects"), SUSPECTS.values(), ids=SUSPECTS)
def test_suspects_are_global_ranks(log, suspects):
    (dump,) = faults(log)
    assert dump["suspect_ranks"] == suspects


KILLED = """\
E0203 10:50:00.100000 55 api.py:874] failed (exitcode: -9) local_rank: 2 (pid: 7102) of binary: python
torch.distributed.elastic.multiprocessing.errors.ChildFailedError:
Root Cause (first observed failure):
[0]:
  rank      : 2 (local_rank: 2)
  exitcode  : -9 (pid: 7102)
"""
EXCEPTION = 'Traceback (most recent call last):\n  File "/srv/t.py", line 9, in load\n    x()\nKeyError: "label"\n'
FIRST_CAUSES = {
    "out-of-memory": out_of_memory(2),
    "kernel-fault": failed_sync(2, 507035, "10:49:00") + CORE_ERROR.replace("2024-05-06-07", "2026-02-03-10"),
    "hardware": failed_sync(2, 507054, "10:49:00"),
    "exception": prefixed("[rank2]: ", EXCEPTION),
    "killed": KILLED,
}


@pytest.mark.parametrize("kind", FIRST_CAUSES)
def test_timeouts_follow_from_the_failure_of_the_rank_that_they_wait_for(kind):
    noise = "ERROR 02-03 09:00:00 [a.py:1] Failed to import triton\n"
    first, second = faults(noise + notify_timeout(0, 2) + watchdog(1) + FIRST_CAUSES[kind] + failed_sync(3, 507048))
    assert picked(first, ("kind", "role", "ranks")) == {"kind": kind, "role": "first cause", "ranks": [2]}
    assert (second["role"], second["caused_by"], sorted(second["ranks"])) == ("consequence", 1, [0, 1, 3])
    assert first["suspect_ranks"] == second["suspect_ranks"] == [2]


@pytest.mark.parametrize("worker", ["Worker_TP3", "Worker_DP1_TP1_EP3", "Worker_DP3_EP3"])
def test_a_vllm_workers_name_gives_its_rank(worker):
    (dump,) = faults(f"({worker} pid=7) RuntimeError: call aclnnAdd failed, detail:EZ1001: The type is wrong.\n")
    assert dump["ranks"] == [3]


def test_a_fault_long_after_a_timeout_is_not_its_cause():
    first, second = faults(notify_timeout(0, 2) + out_of_memory(1, "15:00:00"))
    assert (first["kind"], second["role"]) == ("collective-timeout", "separate cause")


def test_a_traceback_tells_where_the_error_surfaced():
    (dump,) = faults(EXCEPTION)
    assert dump["message"] == 'The program raised KeyError: "label"'
    assert dump["report_stack"] == [{"file": "/srv/t.py", "line": 9, "function": "load"}]


def test_advice_fits_the_cause():
    listening = plog("[Listen] socket type[1], listen on ip[10.9.8.7] and specific port[17777] fail.")
    waiting = plog("wait socket establish timeout, role[1] rank[6] timeout[120]", time="02:02:01")
    port, card, timeout = faults(listening + waiting + failed_sync(5, 507053))
    assert "port 17777" in port["advice"]
    assert "check the card" in card["advice"]
    assert "npudbg check" not in dump_text.as_text(card)
    assert (timeout["role"], timeout["ranks"], timeout["timeout_s"]) == ("consequence", [6], 120)


def test_plog_folders_of_nodes_with_equal_process_ids():
    logs = {}
    for rank in range(4):
        node, pid = f"node{rank // 2}", 50 + rank % 2
        joining = plog(f"Entry-HcclCommInitRootInfo:ranks[4], rank[{rank}], rootinfo", pid=pid, level="INFO")
        logs[f"{node}/run/plog/plog-{pid}_1.log"] = joining
        if rank != 3:
            logs[f"{node}/debug/plog/plog-{pid}_2.log"] = (
                plog("Task run failed, base information is streamID:[4], taskID[8], taskType[Notify Wait]", pid=pid)
                + plog(f"Task run failed, para information is notify id:[0x8], remote rank:[{rank + 1}].", pid=pid)
                + plog("rtStreamSynchronize:ErrCode=507048, desc=[fftsplus timeout]", "RUNTIME", pid)
            )
    logs["node1/debug/plog/plog-51_2.log"] = plog("the queue is corrupt", "DRV", 51, "01:30:00")
    cause, timeout = faults(logs)
    assert (cause["cause"], cause["ranks"]) == ("the queue is corrupt", [3])
    assert [(wait["rank"], wait["waits_for"]) for wait in timeout["waits"]] == [(0, [1]), (1, [2]), (2, [3])]


def test_a_log_reads_the_same_in_any_pieces_and_a_flood_hides_no_fault(monkeypatch):
    monkeypatch.setattr(files.Source.text_pieces, "__defaults__", (97,))
    flood = "".join(plog("retrying", "DRV", time=f"01:{number // 60:02}:{number % 60:02}") for number in range(1000))
    (dump,) = faults(flood + "\n".join(textwrap.wrap(out_of_memory(1), 70)))
    assert (dump["line"], dump["out_of_memory"]["reserved_bytes"]) == (1001, 59 << 30)
    assert rows(imported("job"), "SELECT count FROM import_notes WHERE level = 'repeated'") == [(800,)]


def test_standard_input():
    (dump,) = json.loads(npudbg("dump", "--json", "-", input="".join(RANKS_TEXTS.values())).stdout)["dumps"]
    assert (dump["suspect_ranks"], dump["operator"]) == ([2], "AllReduce")


DONE = ("world", "hccl:all_reduce", (8,), True)
STUCK = ("world", "hccl:all_reduce", (8,), False)
GROUPS = {"world": [0, 1, 2], "pair": [1, 2]}
RECORDED = {
    "never called": ([[DONE, STUCK], [DONE], [DONE, STUCK]], "collective-mismatch", [1]),
    "another shape": (
        [[DONE, STUCK], [DONE, STUCK], [DONE, ("world", STUCK[1], (9,), False)]],
        "collective-mismatch",
        [2],
    ),
    "no names": ([[("world", "", (size,), False)] for size in (4, 8, 8)], "collective-mismatch", [0]),
    "stuck in another group": ([[STUCK], [("pair", "", (1,), False)], []], "collective-mismatch", [2]),
    "no dump": ([[STUCK], None, [STUCK]], "collective-timeout", [1]),
    "a damaged dump": ([[STUCK], "damaged", [STUCK]], "collective-timeout", [1]),
    "all alike": ([[STUCK]] * 3, "collective-timeout", []),
}


def recorder_files(ranks):
    return {
        f"hccl_trace_rank_{rank}": recorder_dump([STUCK], GROUPS)[:-9]
        if calls == "damaged"
        else recorder_dump(calls, GROUPS)
        for rank, calls in enumerate(ranks)
        if calls is not None
    }


@pytest.mark.parametrize(("ranks", "kind", "suspects"), RECORDED.values(), ids=RECORDED)
def test_flight_recorders_name_the_rank_that_lacks_or_differs_in_the_first_unfinished_call(ranks, kind, suspects):
    (dump,) = faults(recorder_files(ranks))
    assert (dump["kind"], dump["suspect_ranks"]) == (kind, suspects)
    assert dump["launch_stack"][0]["file"] == "/srv/train.py"


def test_flight_recorders_of_a_sound_job_tell_of_no_fault():
    assert faults(recorder_files([[DONE]] * 3)) == []


def test_a_rank_that_never_called_because_it_ran_out_of_memory():
    first, second = faults(recorder_files(RECORDED["never called"][0]) | {"console.log": out_of_memory(1)})
    assert (first["kind"], first["suspect_ranks"]) == ("out-of-memory", [1])
    assert (second["role"], second["seq"]) == ("consequence", 2)
