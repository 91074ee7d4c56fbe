"""What other viewers demand of an exported trace."""

import io
import json
import random
from decimal import Decimal
from itertools import combinations
from pathlib import Path

from corpus import imported, rows

from npudbg.formats.write_chrome import write_chrome


def crossing_timeline(seed):
    """Return events of one thread whose slices overlap at random. Each operator launches one kernel."""
    rng = random.Random(seed)
    events = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": "Python"}}]
    for number, start in enumerate(rng.sample(range(200), 40)):
        host = {"pid": 1, "tid": 7, "ts": start}
        device = {"pid": 2, "tid": 3, "ts": 1000 + number * 5}
        events += [
            {"ph": "X", "name": f"op{number}", "cat": "cpu_op", "dur": rng.randrange(1, 60)} | host,
            {"ph": "X", "name": f"call{number}", "cat": "cuda_runtime", "dur": rng.randrange(60)} | host | {"tid": 8},
            {"ph": "X", "name": f"kernel{number}", "cat": "kernel", "dur": rng.randrange(12)} | device,
            {"ph": "s", "cat": "async_npu", "id": number} | host,
            {"ph": "f", "cat": "async_npu", "id": number} | device,
        ]
    return events


def cross(one, other):
    first, second = sorted([one, other], key=lambda event: event["ts"])
    return first["ts"] < second["ts"] < first["ts"] + first["dur"] < second["ts"] + second["dur"]


def test_the_slices_of_one_exported_thread_nest_and_keep_their_flows():
    Path("in.json").write_text(json.dumps(crossing_timeline(0)))
    original = imported("in.json")
    output = io.StringIO()
    write_chrome(original, output)
    events = json.loads(output.getvalue(), parse_float=Decimal)["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    named = {(event["pid"], event["tid"]) for event in events if event["name"] == "thread_name"}
    assert len(slices) == 120
    assert {(event["pid"], event["tid"]) for event in slices} <= named
    for one, other in combinations(slices, 2):
        if (one["pid"], one["tid"]) == (other["pid"], other["tid"]):
            assert not cross(one, other)

    Path("out.json").write_text(output.getvalue())
    launches = "SELECT t.name, s.name FROM tasks t JOIN spans s ON s.id = span_id"
    assert sorted(rows(imported("out.json"), launches)) == sorted((f"kernel{n}", f"op{n}") for n in range(40))
