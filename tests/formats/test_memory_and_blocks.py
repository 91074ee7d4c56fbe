"""The holders of a profile's memory, msmemscope's files, and the folders of `msprof op`."""

import csv
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from corpus import imported, rows
from formats.job_profiles import write_op_folder
from support import npudbg

from npudbg.analysis.memory.report import report

MIB = 1 << 20


def held(holders):
    return [(holder["name"], holder["size_bytes"] // MIB) for holder in holders]


def test_the_holders_of_a_profile_add_up_to_its_peak():
    Path("operator_memory.csv").write_text(
        "Name,Size(KB),Allocation Time(us),Release Time(us),Device Type\n"
        ",51200,,900,NPU:0\naten::matmul,614400,100,800,NPU:0\naten::add,1024,150,160,NPU:0\naten::cat,102400,200,,NPU:0\n"
    )
    Path("memory_record.csv").write_text(
        "Component,Timestamp(us),Total Allocated(MB),Total Reserved(MB),Device Type\n"
        "PTA,100,1600,3000,NPU:0\nPTA,200,1700,3000,NPU:0\nPTA,900,1050,3000,NPU:0\nAICPU,300,,0,NPU:0\n"
    )
    result = report(imported("."))
    assert held(result["holders"]) == [("(before the profile began)", 1000), ("aten::matmul", 600), ("aten::cat", 100)]
    assert held(result["holders_at_end"]) == [("(before the profile began)", 950), ("aten::cat", 100)]
    assert [pool["name"] for pool in result["pools"]] == ["PTA"]


COLUMNS = ("Event", "Event Type", "Name", "Timestamp(ns)", "Device Id", "Ptr", "Attr", "Call Stack(Python)")
EVENTS = [
    ("MALLOC", "HAL", "N/A", 10, "1", "0x1000000", {"size": str(20 * MIB)}, "/srv/a.py(1): f\n"),
    ("MALLOC", "PTA", "N/A", 20, "1", "0x1000000", {"size": str(4 * MIB), "total": str(20 * MIB)}, "/srv/a.py(2): f\n"),
    ("SYSTEM", "ACL_INIT", "N/A", 25, "N/A", "N/A", {}, ""),
    ("MALLOC", "PTA", "N/A", 30, "1", "0x1400000", {"size": str(2 * MIB), "total": str(20 * MIB)}, "/srv/a.py(3): f\n"),
    ("MALLOC", "HOST_PINNED", "N/A", 35, "cpu", "0x2000", {"size": str(MIB)}, "/srv/a.py(4): f\n"),
    ("FREE", "PTA", "N/A", 40, "1", "0x1000000", {"size": str(4 * MIB), "total": str(20 * MIB)}, "/srv/a.py(5): f\n"),
]


@pytest.mark.parametrize("name", ["memscope_dump_1.db", "memscope_dump_1.csv"])
def test_memscope_counts_no_byte_twice(name):
    events = [(*event[:6], json.dumps(event[6]), event[7]) for event in EVENTS]
    if name.endswith(".db"):
        with closing(sqlite3.connect(name)) as db, db:
            db.execute(f"CREATE TABLE memscope_dump ({', '.join(map(json.dumps, COLUMNS))})")
            db.executemany("INSERT INTO memscope_dump VALUES (?, ?, ?, ?, ?, ?, ?, ?)", events)
    else:
        with open(name, "w", newline="") as file:
            csv.writer(file).writerows([COLUMNS, *events])
    result = report(imported(name))
    assert held(result["holders"]) == [("a.py:2", 4), ("a.py:3", 2)]
    assert held(result["holders_at_end"]) == [("a.py:3", 2)]
    peaks = {(pool["device"], pool["name"]): pool["peak_allocated_bytes"] // MIB for pool in result["pools"]}
    assert peaks == {(1, "HAL"): 20, (1, "PTA"): 6, (None, "pinned"): 1}


def test_msprof_op_gives_the_bound_and_the_imbalance_of_blocks_on_one_kind_of_core():
    result = json.loads(npudbg("report", "--json", write_op_folder("OPPROF_1")).stdout)
    (kernel,) = result["kernels"]
    assert (kernel["kernel"], kernel["duration_ns"], kernel["block_imbalance"]) == ("scale", 120_500, 3.0)
    assert (result["devices"][0]["device"], result["top_ops"][0]["bound"]) == (1, "scalar")
    assert [(one["kind"], one["saves_ns"]) for one in result["advice"]] == [("block-imbalance", 40_000)]


def test_each_launch_in_a_folder_of_msprof_op_keeps_its_own_blocks():
    for launch in (0, 1):
        write_op_folder(f"OPPROF_1/scale/{launch}")
    statement = "SELECT task_id, count(*) FROM block_samples GROUP BY 1"
    assert rows(imported("OPPROF_1"), statement) == [(1, 9), (2, 9)]
