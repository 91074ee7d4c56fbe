"""Each script of commands must give the same answers on a recording and on a live run."""

import os
import signal
import subprocess
import time

import pytest
from support import NPUDBG, batch, is_running, line_of, npudbg, record, refused, sql, write_program

PROGRAM = """
a, b = upload(np.full(8, 200, np.float16)), upload(np.arange(8, dtype=np.float16))  # tasks 1 and 2
ids, moved, out = upload(np.array([0, 9], np.int32)), Tensor((2,), np.int32), Tensor((2,), np.float16)  # 3
for _ in range(2):
    launch("Add", [b, b], b, s1)  # 4 and 6
    launch("Mul", [a, a], a, s2)  # 5 and 7, which overflows
check(acl.rt.synchronize_device())
acl.rt.malloc(1 << 40, 0)
launch("Relu", [a], a, s2)  # 8, which only inherits the Inf
check(acl.rt.memcpy_async(moved.ptr, 8, ids.ptr, 8, 3, s1))  # 9
launch("Gather", [b, moved], out, s1)  # 10, which fails
check(acl.rt.memset_async(b.ptr + 4, 2, 0, 2, s1))  # 11
print("sync", acl.rt.synchronize_stream(s1))
"""
B = 0x12C0_0000_0040


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    return record(tmp_path_factory.mktemp("commands"), PROGRAM)[0]


@pytest.mark.parametrize("command", ["open", "debug"])
@pytest.mark.parametrize(
    ("script", "stops"),
    [
        ("step 4; next; next; reverse-next; reverse-step; step; step", [4, 6, 9, 6, 5, 6, 7]),
        ("goto 7; goto 2; reverse-step; reverse-step; reverse-step; step", [7, 2, 1, None, None, 1]),
        ("break op mul; c; c; rc; rc", [5, 7, 5, None]),
        ("break stream 1 if id > 4 AND kind = 'kernel'; c; c; rc", [6, 10, 6]),
        ("break prog.py:10; break op Relu; c; c; c; delete 2; rc", [4, 6, 8, 6]),
        ("break error if code = 507035; c; step; rc", [10, 11, 10]),
        ("break nonfinite; c; goto 9; rc; rc", [7, 9, 7, None]),
        ("break oom if size_bytes > 1000; c; step; rc; rc", [7, 8, 7, None]),
        (f"goto 10; watch {B + 4} 2; c", [10, 11]),
        ("goto 10; watch in0[3]; rc; rc; rc; rc", [10, 6, 4, 2, None]),
        (f"watch {B}; c; c; c; rc", [2, 4, 6, 4]),
        ("goto 10; origin in1[1]; origin; origin", [10, 9, 3, 3]),
        ("goto 6; origin in0[3]; origin out0", [6, 4, 4]),
        ("filter stream 2 mul; step; step; filter; step", [5, 7, 8]),
    ],
)
def test_where_the_cursor_stops(trace, command, script, stops):
    lines = script.split("; ")
    replies = batch(trace.with_suffix(".py") if command == "debug" else trace, *lines, command=command)
    assert [reply["task_id"] for reply in replies if "task_id" in reply] == stops


def test_what_the_cursor_can_be_asked(trace):
    replies = batch(
        trace, "goto 9", "bt", "info streams", "info pools", "goto 10", "why", "origin", "b op Add", "info breakpoints"
    )
    assert [frame["line"] for frame in replies[1]["stack"]] == [line_of(trace.with_suffix(".py"), "memcpy_async")]
    states = {row["stream"]: (row["state"], row["done"], row["unfinished"]) for row in replies[2]["streams"]}
    assert states == {0: ("idle", 0, 0), 1: ("running", 3, 2), 2: ("idle", 3, 0)}
    assert sum(pool["allocations"] for pool in replies[3]["pools"]) == 5
    assert replies[5]["waits"][0]["task_id"] == 9
    assert replies[6]["chain"] == [9, 3]
    assert replies[6]["host_stack"][-1]["line"] == 8
    assert replies[8]["breakpoints"] == [{"breakpoint": 1, "kind": "op", "text": "op Add"}]


def test_why_and_info_events_name_the_record_that_a_stream_waits_for(demo):
    trace = demo("serve")
    ((wait, record_id, stream),) = sql(trace, "SELECT id, waited_for_task_id, stream FROM tasks WHERE name = 'wait e2'")
    _, why, events = batch(trace, f"goto {record_id - 1}", f"why stream {stream}", "info events")
    assert "blocked" in why["waits"][0]["text"]
    assert why["waits"][0]["task_id"] == record_id
    event = next(row for row in events["events"] if row["name"] == "e2")
    assert event["state"] == "record queued"
    assert event["waiting"] == [wait]


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("stpe", "Did you mean step?"),
        ("goto 99", "1 to 11"),
        ("goto x", "no task id"),
        ("break", "Usage: break"),
        ("break op Add if nope > 1", "no such column"),
        ("break op Add if 1); DROP TABLE _task; --", "SQL error"),
        ("delete 4", "no breakpoint 4"),
        ("x 0 float99 1", "no element type"),
        ("hold 1", "needs a live run"),
        ("finish", "not inside a kernel"),
    ],
)
def test_bad_commands(trace, command, complaint):
    assert complaint in refused("open", "--batch", "-ex", command, trace)


def test_a_live_run_stops_at_its_first_fault_and_records_what_a_plain_run_does(trace):
    program = trace.with_suffix(".py")
    lines = "step", "break op Add if id = 0", "continue", "print in1", "restart", "next", "continue", "continue"
    replies = batch(program, *lines, command="debug")
    assert [(r.get("task_id"), r.get("reason")) for r in replies[-3:]] == [(1, "step"), (10, "fault"), (11, "end")]
    assert replies[3]["values"] == [0, 9]
    for view in ("tasks", "api_calls", "errors", "memory_events"):
        assert sql("prog.db", f"SELECT * FROM {view}") == sql(trace, f"SELECT * FROM {view}")
    assert os.listdir() == ["prog.db"]


RACE = """
x = upload(np.full(1, 3, np.float32))
launch("Add", [x, x], x, s1)
launch("Mul", [x, x], x, s2)
check(acl.rt.synchronize_device())
print("result", download(x)[0])
"""


def test_holding_a_stream_provokes_another_order_that_replays(tmp_path):
    assert record(tmp_path, RACE)[1].stdout == "result 36.0\n"
    done = npudbg(
        "debug",
        "--batch",
        "-o",
        "held.db",
        *(f"-ex={c}" for c in ("hold 1", "c", "info streams", "release", "c")),
        "prog.py",
    )
    assert "Only held streams can go on" in done.stdout
    assert "result 18.0" in done.stderr
    assert "stream 1: held at task 2 (Add); 0 done, 1 unfinished" in done.stdout
    assert "Identical" in npudbg("replay", "held.db").stdout


@pytest.mark.parametrize("killed", [False, True])
def test_leaving_a_live_run_leaves_no_process_and_keeps_the_trace(tmp_path, killed):
    source = "import os; print(os.getpid())\nx = upload(np.ones(1, np.float32))\nwhile True: time.sleep(1)"
    steps = ["-ex", "step", "-ex", "step"] if killed else ["-ex", "step"]  # The second step never ends.
    command = [NPUDBG, "debug", "--batch", *steps, write_program(tmp_path, source)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    child = int(process.stderr.readline())
    assert process.stdout.readline().startswith(b"Task 1: H2D")
    if killed:
        process.send_signal(signal.SIGKILL)
    process.communicate(timeout=60)
    if is_running(child):
        time.sleep(1)
    assert not is_running(child)
    assert sql("prog.db", "SELECT name FROM tasks") == [("H2D",)]
