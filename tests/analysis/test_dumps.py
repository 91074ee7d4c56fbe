import json
import re

import pytest
from support import batch, line_of, npudbg, record, sql

from npudbg.demos import DEMOS


def dumps(trace):
    return json.loads(npudbg("dump", trace, "--json").stdout)["dumps"]


def test_a_bad_index_is_traced_to_its_lines(demo):
    (dump,) = dumps(demo("bad-index"))
    program = DEMOS["bad-index"].path
    assert dump["code"] == 507035
    assert dump["device"] == 0
    assert dump["stream"] == 1
    assert dump["task"] == 4
    assert dump["kernel"] == "Gather_float32"
    assert dump["bad_index"] == {"operand": "in1", "element": [5], "value": 211, "valid": [0, 210]}
    assert dump["launch_stack"][1] == {
        "file": str(program),
        "line": line_of(program, '"Gather"'),
        "function": "<module>",
    }
    assert [frame["line"] for frame in dump["report_stack"]] == [line_of(program, "ret = acl")]
    assert dump["written_by"][0]["stack"][-1]["line"] == line_of(program, "ids = upload")
    assert dump["operands"][1]["first_values"] == [5, 23, 61, 2, 180, 211, 9, 1]
    assert dump["tasks_before"][-1]["name"] == "Softmax"
    assert sum(p["allocations"] for p in dump["pools"]) == 8
    assert npudbg("dump", demo("bad-index")).stdout.startswith(
        "Gather failed: index in1[5] = 211 is outside the valid range 0..210.\n"
    )
    assert npudbg("dump", demo("bad-index"), "--markdown").stdout.startswith(r"### Gather failed: index in1\[5\]")


def test_a_dump_gives_no_core_block_or_cycles_for_a_kernel_that_ran_as_a_whole(demo):
    (dump,) = dumps(demo("bad-index"))
    assert dump["core"] == {"kind": "vector", "id": None, "block": None, "blocks": None, "pipe": None, "cycles": None}
    assert not re.search(r"core \d|block \d|\d cycles", npudbg("dump", demo("bad-index")).stdout)


@pytest.mark.parametrize("fidelity", ["fast", "pipeline"])
def test_stale_bytes_are_not_shown_as_the_output_of_a_failed_task(tmp_path, fidelity):
    source = """
        table, bad = upload(np.ones((2, 8), np.float32)), upload(np.array([2], np.int32))
        out = upload(np.full((1, 8), 77, np.float32))
        launch("Gather", [table, bad], out, s1)
    """
    trace, _ = record(tmp_path, source, "--fidelity", fidelity)
    (dump,) = dumps(trace)
    output = dump["operands"][-1]
    assert output["first_values"] is None
    assert output["statistics"] is None
    assert (dump["core"]["block"] is None) == (fidelity == "fast")
    _, printed, memory = batch(trace, f"goto {dump['task_id']}", "print out0", f"x {output['address']} float32 2")
    assert printed["values"] is None
    assert printed["note"].startswith("not written: the task failed")
    assert memory["values"] == [77, 77]


def test_a_bad_address_is_set_against_its_nearest_allocation(tmp_path):
    source = """
        small, out = Tensor((256,), np.float32), Tensor((1,), np.float32)
        small.desc = acl.create_tensor_desc(0, [1 << 20], 2)
        launch("ReduceSum", [small], out, s1)
    """
    trace, done = record(tmp_path, source)
    (dump,) = dumps(trace)
    assert dump["error_bits"] == 0x800000
    assert dump["report_stack"] is None
    assert dump["bad_address"] == dump["nearest_allocation"]["address"] + (2 << 20)
    assert "past the 1 KiB buffer" in dump["message"]
    assert "No call returned it" in done.stderr


def test_consequences_are_told_from_causes(tmp_path):
    source = """
        table, good, bad = (upload(np.array(v, np.int32)) for v in ([0, 1], [1], [2]))
        stale, out = upload(np.array([77], np.int32)), Tensor((1,), np.int32)
        launch("Gather", [table, bad], stale, s1)
        launch("Relu", [stale], good, s1)
        launch("Gather", [table, good], out, s1)
        launch("Gather", [table, bad], out, s1)
    """
    found = dumps(record(tmp_path, source)[0])
    assert [(d["role"], d["caused_by"]) for d in found] == [
        ("first cause", None),
        ("consequence", 1),
        ("separate cause", None),
    ]


def test_a_fatal_fault_stops_and_dumps_the_whole_device(demo):
    (dump,) = dumps(demo("fatal-fault"))
    dropped = sql(demo("fatal-fault"), "SELECT count(*), count(DISTINCT stream) FROM tasks WHERE status = 'dropped'")
    assert dump["code"] == 507054
    assert dump["fatal"] is True
    assert [(dump["dropped_tasks"], 2)] == dropped
    assert sum(stream["unfinished"] for stream in dump["streams"]) == dump["dropped_tasks"] + 1
    assert dumps(demo("nan")) == []


INJECTED = """
x, codes = upload(np.ones((16, 16), np.float32)), []
for stream in (s1, s2):
    for op in ("Add", "MatMul"):
        launch(op, [x, x], x, stream)
    codes.append(acl.rt.synchronize_stream_with_timeout(stream, 2_000_000))
    if codes[-1] in (507054, 507010):
        break
else:
    codes += [acl.rt.malloc(64, 0)[1], bool(np.isfinite(download(x)).all())]
print(codes)
"""


@pytest.mark.parametrize(
    ("spec", "printed"),
    [
        ("ecc@task=4", [0, 507054]),
        ("heartbeat@stream=1", [507010]),
        ("fault@op=Add,nth=2", [0, 507035, 0, True]),
        ("timeout@op=MatMul", [507014, 0, 0, True]),
        ("hang@stream=2", [0, 507046, 0, True]),
        ("oom@alloc=2", [0, 0, 207001, True]),
        ("nan@op=Add", [0, 0, 0, False]),
        ("inf@op=Conv2D", [0, 0, 0, True]),
    ],
)
def test_injected_faults_reach_the_program_and_replay(tmp_path, spec, printed):
    trace, done = record(tmp_path, INJECTED, "--inject", spec)
    assert done.stdout == f"{printed}\n"
    assert ("matched nothing" in done.stderr) == ("Conv2D" in spec)
    assert json.loads(npudbg("replay", trace, "--json").stdout)["identical"]


def test_a_fault_is_reported_by_whichever_call_returned_its_code(tmp_path):
    source = """
        table, bad = upload(np.zeros(2, np.int32)), upload(np.array([2], np.int32))
        for stream in (s1, s1, s2):
            launch("Gather", [table, bad], bad, stream)
        acl.rt.synchronize_device()
        launch("Relu", [bad], bad, s1); time.sleep(0.001)
        acl.rt.memset_async(bad.ptr, 4, 0, 4, s2)
    """
    found = dumps(record(tmp_path, source, "--inject", "ecc@op=Relu")[0])
    assert [dump["report_call"] for dump in found] == ["acl.rt.synchronize_device"] * 3 + ["acl.rt.memset_async"]


def test_a_servers_retry_of_a_bad_sample_is_no_new_cause(demo):
    assert [dump["role"] for dump in dumps(demo("poisoned-request"))] == ["first cause", "consequence"]
