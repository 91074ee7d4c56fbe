import json

import numpy as np
import pytest
from support import line_of, npudbg, sql

from npudbg.debugger.commands import execute
from npudbg.debugger.language import Debugger
from npudbg.demos import DEMOS
from npudbg.errors import NpudbgError
from npudbg.trace.reader import Trace

FLAG = DEMOS["missing-flag"].path


def session(path):
    debugger = Debugger(Trace(path))
    return lambda line: execute(debugger, line).data


def test_steps_and_breakpoints_go_both_ways_and_show_the_buffers(demo):
    do, line = session(demo("missing-flag-fixed")), line_of(FLAG, "tile.mul(")
    do(f"break missing_flag.py:{line}")
    first, second = do("continue"), do("continue")
    assert (first["task_id"], first["line"], first["pipe"], second["block"]) == (2, line, "vector", 0)
    assert do("print doubled[:2]")["values"] == [2 * 2048, 2 * 2049]
    assert do("reverse-continue") == first and do("print src0[:2]")["values"] == [0, 1]
    waited = do("reverse-next")
    assert (
        waited["op"] == "wait_flag" and waited["stall_cycles"] > 0 and do("step")["instruction"] == first["instruction"]
    )
    assert do("block 3")["core"] == 3 and do("bt")["stack"][0]["function"] == "double"
    assert {row["line"]: row["cycles"] for row in do("info lines")["lines"]}[line] == 12 * 2048 * 4 // 256
    assert do("finish")["task_id"] == 2 and do("step")["task_id"] == 3
    for command, words in (("into", "no instructions"), ("finish", "not inside"), ("print dst", "no operand")):
        with pytest.raises(NpudbgError, match=words):
            do(command)


def test_the_stale_read_shows_inside_and_in_the_output(demo):
    do = session(demo("missing-flag"))
    do("goto 2"), do("into 3")
    assert do("print src0[:3]")["values"] == [0, 0, 0] and do("print out0[:3]")["values"] == [0, 0, 0]
    assert json.loads(npudbg("replay", demo("missing-flag"), "--json").stdout)["identical"]
    assert not json.loads(npudbg("replay", demo("missing-flag"), "--json", "--chip", "910B4", status=None).stdout)[
        "codes"
    ]


def test_double_buffering_is_faster(demo):
    single, double = (ns for (ns,) in sql(demo("double-buffer"), "SELECT dur_ns FROM tasks WHERE kind = 'kernel'"))
    assert double < 0.75 * single


def test_a_fast_built_in_expands_on_demand_at_its_fault(demo):
    do = session(demo("bad-index"))
    do("break error"), do("continue")
    inside = do("into")
    assert (inside["reason"], inside["pipe"], inside["file"]) == (
        "fault",
        "mte2",
        "npudbg/kernels/tile/builtin/gather.py",
    )
    assert set(do("print ids")["values"]) <= {0, *np.ravel(do("print in1")["values"])} and max(
        do("print ids")["values"]
    ) == np.max(do("print in1")["values"])


def test_a_dump_gives_the_instruction_and_the_buffers():
    npudbg("run", "--fidelity", "pipeline", "-o", "t.db", DEMOS["bad-index"].path, status=None)
    dump = json.loads(npudbg("dump", "t.db", "--json").stdout)["dumps"][0]
    found = dump["instruction"]
    assert "table[index]" in found["code"] and dump["core"]["block"] == found["block"]
    assert found["buffers"][0]["name"] == "ids" and "On-chip buffers" in npudbg("dump", "t.db").stdout
    assert json.loads(npudbg("replay", "t.db", "--json").stdout)["identical"]
