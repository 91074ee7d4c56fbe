"""The debugger inside the demo's Ascend C kernel, from the trace alone."""

import pytest
from support import line_of

from npudbg.debugger.commands import execute
from npudbg.debugger.language import Debugger
from npudbg.demos import DEMOS
from npudbg.trace.reader import Trace

SOURCE = DEMOS["ascend-c"].path
ADD = line_of(SOURCE, "Add(zLocal")
TILE = 4096


@pytest.fixture
def session(demo):
    def opened(name):
        debugger = Debugger(Trace(demo(name)))
        execute(debugger, f"break add.asc:{ADD}")
        return lambda line: execute(debugger, line).data

    return opened


def test_a_breakpoint_stops_in_the_kernel_and_its_tensors_have_their_names(session):
    do = session("ascend-c-fixed")
    first = do("continue")
    assert (first["line"], first["pipe"], first["function"]) == (ADD, "vector", "Compute")
    do("continue")
    assert do("print src0[:2]")["values"] == [0, 0]
    assert do("print dst[:2]")["values"] == [TILE, TILE + 1]
    assert do("print xLocal[:2]")["values"] == [TILE, TILE + 1]
    assert {one["queue"]: one["state"] for one in do("info buffers")["buffers"]}["outZ"] == "filling"
    assert do("reverse-continue") == first
    assert do("block 3")["block"] == 3
    pipes = do("info pipes")
    assert pipes["bound_by"] == "vector"
    assert pipes["double_buffered_cycles"] < pipes["cycles"]


def test_origin_leads_from_a_wrong_element_to_the_load_that_came_too_early(session):
    do = session("ascend-c")
    do("continue")
    do("finish")
    assert do("print out0[5]")["values"] == TILE + 5
    made = do("origin out0[5]")
    assert (made["line"], made["element"]) == (ADD, 5)
    loaded = do("origin src1[5]")
    assert loaded["line"] == line_of(SOURCE, "DataCopy(xLocal")
    assert loaded["instruction"] > made["instruction"]
