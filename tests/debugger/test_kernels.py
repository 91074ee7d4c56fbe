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
    """Return a function that runs one command on the trace, and gives its reply's data."""
    debugger = Debugger(Trace(path))
    return lambda line: execute(debugger, line).data


def replayed(trace, *options):
    return json.loads(npudbg("replay", trace, "--json", *options, status=None).stdout)


def test_steps_and_breakpoints_go_both_ways_and_show_the_buffers(demo):
    do = session(demo("missing-flag-fixed"))
    line = line_of(FLAG, "tile.mul(")
    do(f"break missing_flag.py:{line}")
    first = do("continue")
    assert (first["task_id"], first["line"], first["pipe"]) == (2, line, "vector")
    assert do("continue")["block"] == 0
    assert do("print doubled[:2]")["values"] == [2 * 2048, 2 * 2049]
    assert do("reverse-continue") == first
    assert do("print src0[:2]")["values"] == [0, 1]
    waited = do("reverse-next")
    assert waited["op"] == "wait_flag"
    assert waited["stall_cycles"] > 0
    assert do("step")["instruction"] == first["instruction"]
    assert do("block 3")["core"] == 3
    assert do("bt")["stack"][0]["function"] == "double"
    assert {row["line"]: row["cycles"] for row in do("info lines")["lines"]}[line] == 12 * 2048 * 4 // 256
    assert do("finish")["task_id"] == 2
    assert do("step")["task_id"] == 3
    for command, words in (("into", "no instructions"), ("finish", "not inside"), ("print dst", "no operand")):
        with pytest.raises(NpudbgError, match=words):
            do(command)


def test_the_stale_read_shows_inside_and_in_the_output(demo):
    do = session(demo("missing-flag"))
    do("goto 2")
    do("into 3")
    assert do("print src0[:3]")["values"] == [0, 0, 0]
    assert do("print out0[:3]")["values"] == [0, 0, 0]
    assert replayed(demo("missing-flag"))["identical"]
    assert replayed(demo("missing-flag"), "--chip", "910B4")["codes"] == []


def test_double_buffering_is_faster(demo):
    single, double = (ns for (ns,) in sql(demo("double-buffer"), "SELECT dur_ns FROM tasks WHERE kind = 'kernel'"))
    assert double < 0.75 * single


def test_a_fast_built_in_expands_on_demand_at_its_fault(demo):
    do = session(demo("bad-index"))
    do("break error")
    do("continue")
    inside = do("into")
    assert inside["reason"] == "fault"
    assert inside["pipe"] == "mte2"
    assert inside["file"] == "npudbg/kernels/tile/builtin/gather.py"
    on_chip = do("print ids")["values"]
    given = np.ravel(do("print in1")["values"])
    assert set(on_chip) <= {0, *given}
    assert max(on_chip) == given.max()


def test_a_dump_gives_the_instruction_and_the_buffers():
    npudbg("run", "--fidelity", "pipeline", "-o", "t.db", DEMOS["bad-index"].path, status=None)
    dump = json.loads(npudbg("dump", "t.db", "--json").stdout)["dumps"][0]
    instruction = dump["instruction"]
    assert "table[index]" in instruction["code"]
    assert dump["core"]["block"] == instruction["block"]
    assert instruction["buffers"][0]["name"] == "ids"
    assert "On-chip buffers" in npudbg("dump", "t.db").stdout
    assert replayed("t.db")["identical"]
