"""Traces that were cut, flipped or edited."""

import random
import shutil
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pytest
from support import DEPTH, ROOT

from npudbg import cli
from npudbg.trace import columns
from npudbg.trace.reader import Trace

FROZEN = ROOT / "traces/format-1.db"
EDITED = [ROOT / f"traces/format-2-{name}.db" for name in ("cpp", "cpp-processes", "import", "vision")]
STEPS = ["break error", "continue", "print in1", "origin", "why", "reverse-step", "into", "step", "info streams"]
COMMANDS = [
    *([name] for name in ("report", "dump", "memory", "check", "replay", "predict")),
    ["export", "--format=chrome", "-o", "-"],
    ["open", "--batch", *(word for step in STEPS for word in ("-ex", step))],
]


@pytest.fixture
def run(monkeypatch, capfd):
    """The exit status and the messages of a command in this process, where any other exception fails the test."""

    def command(*words):
        monkeypatch.setattr(sys, "argv", ["npudbg", *map(str, words)])
        with pytest.raises(SystemExit) as ending:
            cli.main()
        return ending.value.code, *capfd.readouterr()

    return command


def test_a_cut_or_flipped_trace_gets_one_message(run, tmp_path):
    whole = FROZEN.read_bytes()
    rng = random.Random(0)
    refusals = 0
    truth = [run(*command, FROZEN)[:2] for command in COMMANDS]
    for round_ in range(120 * DEPTH):
        data = bytearray(whole)
        path = tmp_path / str(round_) / FROZEN.name
        if round_ % 4:
            data[rng.randrange(rng.choice([100, 8192, len(data)]))] ^= 1 << rng.randrange(8)
        else:
            del data[rng.randrange(len(data)) :]
        path.parent.mkdir()
        path.write_bytes(data)
        which = rng.randrange(len(COMMANDS))
        status, out, err = run(*COMMANDS[which], path)
        if status == 2:
            assert err.startswith("npudbg: ")
            assert err.count("\n") == 1
            refusals += 1
        else:  # The bit was one that means nothing.
            assert (status, out) == truth[which]
    assert refusals > 100 * DEPTH


@pytest.mark.parametrize("seed", range(2 * DEPTH))
def test_a_trace_with_edited_values_gives_an_answer_or_a_message(run, seed):
    rng = random.Random(seed)
    statuses = set()
    values = [None, -1, 0, 7, 1 << 62, -(1 << 63), 0.5, "", "[[", "[1,-9]", '"x"', "os.system", b"\xff"]
    for round_ in range(40):
        path = shutil.copy(rng.choice(EDITED) if seed % 2 else FROZEN, f"{round_}.db")
        with closing(sqlite3.connect(path)) as db, db:
            names = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
            table = rng.choice([name for name in names if db.execute(f"SELECT 1 FROM {name}").fetchone()])
            column = rng.choice(db.execute(f"PRAGMA table_info({table})").fetchall())
            if not column[5]:
                db.execute(f'UPDATE OR IGNORE {table} SET "{column[1]}" = ?', (rng.choice(values),))
        statuses |= {run(*command, path)[0] for command in rng.sample(COMMANDS, 3)}
    assert statuses == {0, 1, 2}


def test_pages_read_as_a_cursor_does_and_damage_in_them_is_survived(boot, tmp_path):
    card = boot(timing_only=True)
    rng = random.Random(0)
    names = ("id", "start_ns", "cause_id", "status", "digest")
    for _ in range(1000):
        card.slow(0, 1 << rng.randrange(16))
    path = card.finish()
    with closing(sqlite3.connect(path)) as db, db:
        for bits in range(64):
            db.execute("UPDATE _task SET digest = ? WHERE id % 64 = ?", ((-1) ** bits * ((1 << bits) - 1), bits))
        pages = [page for (page,) in db.execute("SELECT rootpage FROM sqlite_master WHERE name = '_task'")]

    def from_pages(trace, ids=range(1, 1001)):
        return columns.from_pages(trace, "_task", names, ids)

    with Trace(path) as trace:
        for ids in (range(1, 1001), range(333, 334), range(400, 900)):
            np.testing.assert_array_equal(from_pages(trace, ids), columns.columns_of(trace, "_task", names, ids))
        whole = path.read_bytes()
        outcomes = set()
        pages += [page + 1 for page in range(2, len(whole) // 8192) if whole[page * 8192] == 13]
        for _ in range(300 * DEPTH):
            with path.open("r+b") as file:  # Behind SQLite's back, which has the pages that it needs cached.
                at = (rng.choice(pages) - 1) * 8192 + rng.randrange(rng.choice([16, 8192]))
                file.seek(at)
                file.write(rng.randbytes(4))
                file.flush()
                outcomes.add(from_pages(trace) is None)
                file.seek(at)
                file.write(whole[at : at + 4])
    assert outcomes == {True, False}


def test_a_trace_that_sqlite_copied_and_changed_still_opens(run):
    with closing(sqlite3.connect(shutil.copy(FROZEN, "a.db"))) as source, closing(sqlite3.connect("b.db")) as db:
        source.backup(db)
        for count in range(12):
            with db:
                db.execute("INSERT OR REPLACE INTO _meta VALUES ('note', ?)", (count,))
            assert run("query", "b.db", "SELECT 1")[0] == 0
