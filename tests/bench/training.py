"""The figures of a long PyTorch training."""

import sqlite3
import subprocess
import sys
from contextlib import closing
from itertools import pairwise
from pathlib import Path

from measuring import timed, usage_of

PROGRAM = Path(__file__).with_name("torch_training.py")
NPUDBG = [sys.executable, "-m", "npudbg"]


def _recorded(path, steps):
    return usage_of([*NPUDBG, "run", "--force", "-o", path, PROGRAM, "npu", str(steps)])


def _seconds_to_print(path, step):
    """Time the whole command that prints an operand of a step's loss."""
    with closing(sqlite3.connect(path)) as db:
        sql = "SELECT id FROM tasks WHERE op_type = 'aten::_log_softmax' LIMIT 1 OFFSET ?"
        (task_id,) = db.execute(sql, (step,)).fetchone()
    command = [*NPUDBG, "open", "--batch", "-ex", f"goto {task_id}", "-ex", "print in0", path]
    outputs = []
    seconds = timed(lambda: outputs.append(subprocess.check_output(command, text=True)))
    assert "not recorded" not in outputs[0]
    return seconds


def _longest_without_checkpoint(path):
    """Return the step that lies furthest behind its checkpoint."""
    with closing(sqlite3.connect(path)) as db:
        ids = [0, *(task_id for (task_id,) in db.execute("SELECT task_id FROM _checkpoint ORDER BY 1"))]
        _, end = max((after - before, after) for before, after in pairwise(ids))
        sql = "SELECT count(*) - 1 FROM tasks WHERE op_type = 'aten::_log_softmax' AND id < ?"
        return db.execute(sql, (end,)).fetchone()[0]


def training(folder):
    """What 100 more steps take leaves the start out, and counts the process that writes the trace."""
    path = folder / "training.db"
    _recorded(path, 1)  # The first run on a machine builds the device's extension.
    plain = [usage_of([sys.executable, PROGRAM, "cpu", str(steps)])[0] for steps in (20, 120)]
    own = [_recorded(path, steps)[0] for steps in (20, 120)]
    plain_ms, own_ms = ((long - short) * 10 for short, long in (plain, own))
    print(f"a step: {own_ms:.0f} ms on the npu, {plain_ms:.0f} ms on the CPU: {own_ms / plain_ms:.2f}x")
    for steps in (100, 1000):
        _, megabytes = _recorded(path, steps)
        print(f"{steps} steps: {path.stat().st_size / 1e6:.0f} MB of trace, {megabytes} MB of memory")
    print(f"print in the last step: {_seconds_to_print(path, 999):.2f} s")
    print(f"print furthest from a checkpoint: {_seconds_to_print(path, _longest_without_checkpoint(path)):.1f} s")
