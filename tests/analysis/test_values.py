import sqlite3
from contextlib import closing

import numpy as np
import pytest
from random_programs import ARENA, random_program
from support import batch, npudbg, ok, record, refused, sql

from npudbg.analysis import values
from npudbg.kernels.effects import Operand
from npudbg.kernels.tensors import Spec
from npudbg.runtime.device import checkpoints
from npudbg.trace.reader import Trace


@pytest.mark.parametrize(("seed", "budget"), [(0, 1 << 30), (1, 1 << 30), (2, 1 << 30), (3, 400_000), (4, 0)])
def test_memory_rebuilt_at_every_task_is_what_was_seen_going_forwards(boot, monkeypatch, seed, budget):
    monkeypatch.setattr(checkpoints, "_FEWEST_TASKS", 8)
    monkeypatch.setattr(checkpoints, "_MOST_TASKS", 30)
    card = boot(max_data_bytes=budget)
    seen = {}
    arena = random_program(card, seed, 250, seen.__setitem__)
    with Trace(card.finish()) as trace:
        whole = Operand(Spec("uint8", (ARENA,)), "device", arena)
        unknown = 0
        assert len(seen) == trace.extent[0] > 150
        for task_id, truth in seen.items():
            task = trace.task(task_id)
            rebuilt = values.read(trace, whole, task.moment)
            known = np.ones(ARENA, bool) if rebuilt.known is None else rebuilt.known
            assert (rebuilt.array == truth)[known].all(), task_id
            unknown += not known.all()
            for row in trace.launch(task.launch_id).operands:
                if row.is_output and row.space == "device" and not row.pitch and budget == 1 << 30:
                    part = truth[row.address - arena :][: row.size_bytes]
                    assert values.operand_values(trace, task, row).array.tobytes() == part.tobytes()
        assert (unknown > 0) == (budget < 1 << 30)
        assert trace.value("SELECT count(*) FROM _checkpoint") > 3 or budget < 1 << 30
        stored = "SELECT coalesce(sum(length(data)), 0) FROM _blob WHERE id NOT IN (SELECT blob_id FROM _source)"
        assert trace.value(stored) <= budget


def test_a_trace_holds_no_copy_per_task_and_repeats_once(card):
    x = np.random.default_rng(0).standard_normal(1 << 16, np.float32)
    pointers = [card.upload(x) for _ in range(8)]
    operand = card.describe(pointers[0], x)
    for _ in range(600):
        ok(card.execute("Tanh", [operand], [operand]))
    assert sql(card.finish(), "SELECT sum(length(data)) FROM _blob")[0][0] < 5 * x.nbytes


PROGRAM = """
x = upload(np.arange(12, dtype=np.float32).reshape(3, 4))
launch("Add", [x, x], x, s1)
check(acl.rt.synchronize_stream(s1))
download(x)
"""


def test_print_x_and_save(tmp_path):
    trace, _ = record(tmp_path, PROGRAM)
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    ((address,),) = sql(trace, "SELECT address FROM allocations")
    commands = (
        "print in0",
        "print out0[1:, ::2]",
        "print out0[-1, 1]",
        f"x {address + 4:#x} float32 2",
        "save out0[0] to row",
    )
    _, whole, part, one, raw, _ = batch(trace, "goto 2", *commands)
    assert whole["dtype"] == "float32"
    assert whole["shape"] == [3, 4]
    assert whole["values"] == x.tolist()
    assert part["values"] == (2 * x)[1:, ::2].tolist()
    assert one["shape"] == []
    assert one["values"] == 18
    assert raw["values"] == [2, 4]
    assert np.load("row.npy").tolist() == [0, 2, 4, 6]
    replies = batch(trace, "step", f"x {address} f32 3x4", "goto 3", "print out0[:2] as float32")
    assert replies[1]["values"] == x.tolist()
    assert replies[3]["values"] == [0, 2]
    assert batch(trace, "goto 3", "origin out0[5]")[1]["task_id"] == 2
    for command, complaint in {
        "print in7": "It has in0, in1, out0",
        "print in0[9]": "does not fit",
        "save in0 to row": "exists",
    }.items():
        assert complaint in npudbg("open", "--batch", "-ex", "goto 2", "-ex", command, trace, status=2).stderr
    assert "no index" in npudbg("open", "--batch", "-ex", "step", "-ex", "print in0[exit()]", trace, status=2).stderr
    assert "before the first task" in refused("open", "--batch", "-ex", "print in0", trace)


@pytest.mark.parametrize(
    ("option", "why"), [(("--max-data", "0"), "--max-data"), (("--timing-only",), "--timing-only")]
)
def test_what_was_not_recorded_is_never_guessed(tmp_path, option, why):
    trace, _ = record(tmp_path, PROGRAM, *option)
    reply = batch(trace, "goto 2", "print out0")[1]
    assert reply["values"] is None
    assert reply["note"].startswith("not recorded")
    assert why in reply["note"]


def test_a_result_that_differs_from_the_runs_hash_is_not_shown(tmp_path):
    trace, _ = record(tmp_path, PROGRAM)
    with closing(sqlite3.connect(trace)) as db, db:
        db.execute("UPDATE _plan SET op_type = 'Mul' WHERE op_type = 'Add'")
    assert batch(trace, "goto 2", "print out0")[1]["values"] is None
