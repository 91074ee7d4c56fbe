"""The files in traces/ that are named after a format never change. Every later release must read them."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, batch, npudbg, sql

from npudbg.runtime import Model

TRACES = ROOT / "traces"
OPERATIONS_OF_FORMAT_1 = 88
# What the release that wrote each trace said of it: its tasks by kind, and the codes of its replay.
FROZEN = {
    "format-1.db": ({"collective": 2, "copy": 6, "kernel": 6, "record": 3, "wait": 3}, [507035]),
    "format-1-pyacl.db": (
        {"callback": 1, "control": 3, "copy": 3, "kernel": 2, "memset": 1, "record": 3, "wait": 2},
        [],
    ),
    "format-1-pytorch.db": ({"copy": 4, "kernel": 5, "record": 1, "wait": 1}, []),
    "format-1-pytorch-loader.db": ({"copy": 5, "kernel": 8, "record": 1, "wait": 1}, []),
    "format-1-services.db": ({"collective": 2, "copy": 8, "kernel": 7, "memset": 1, "record": 3, "wait": 2}, [207001]),
}


def stored_rows(name, statement):
    """Rows of the file as it was written, with no migration."""
    with closing(sqlite3.connect(f"{(TRACES / name).as_uri()}?immutable=1", uri=True)) as db:
        return db.execute(statement).fetchall()


def test_every_frozen_trace_is_tested():
    assert sorted(path.name for path in TRACES.glob("format-*.db")) == sorted(FROZEN)


def test_every_operation_of_format_1_is_in_a_frozen_trace():
    """Operations that came later get their traces when their format is frozen."""
    lines = Path(__file__).with_name("operations.txt").read_text().splitlines()
    pinned = {line.split()[0] for line in lines if not line.startswith("#")}
    used = {operation for name in FROZEN for (operation,) in stored_rows(name, "SELECT name FROM _operation")}
    assert len(pinned & used) == OPERATIONS_OF_FORMAT_1


@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_trace_opens_with_all_its_tasks_and_stays_unchanged(name):
    before = (TRACES / name).read_bytes()
    assert dict(sql(TRACES / name, "SELECT kind, count(*) FROM tasks GROUP BY 1")) == FROZEN[name][0]
    assert (TRACES / name).read_bytes() == before


@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_trace_has_every_current_view(name, card):
    columns = """
        SELECT v.name, c.name FROM sqlite_master v, pragma_table_info(v.name) c WHERE v.type = 'view' ORDER BY 1, 2
    """
    assert sql(TRACES / name, columns) == sql(card.finish(), columns)


@pytest.mark.parametrize("name", FROZEN)
def test_the_views_of_a_frozen_trace_give_the_rows_that_they_gave_when_it_was_written(name):
    views = stored_rows(name, "SELECT name FROM sqlite_master WHERE type = 'view' AND name != 'meta'")
    assert ("tasks",) in views
    for (view,) in views:
        columns = [f'"{column}"' for (column,) in stored_rows(name, f"SELECT name FROM pragma_table_info('{view}')")]
        statement = f"SELECT {', '.join(columns)} FROM {view}"
        now = sorted(map(tuple, sql(TRACES / name, statement)), key=repr)
        assert now == sorted(stored_rows(name, statement), key=repr), view


@pytest.mark.parametrize("name", FROZEN)
def test_a_frozen_trace_replays_identically(name):
    """Only the last bits of a value may differ, where this machine's arithmetic is not that of the recording."""
    replayed = json.loads(npudbg("replay", "--json", TRACES / name, status=None).stdout)
    assert replayed["codes"] == FROZEN[name][1]
    assert replayed["tasks"] == sum(FROZEN[name][0].values())
    assert replayed["identical"] or replayed["first_difference"]["kind"] == "rounding", replayed["first_difference"]


def test_a_trace_of_format_1_shows_its_values():
    _, fault, index = batch(TRACES / "format-1.db", "break error", "continue", "print in1")
    *_, total = batch(TRACES / "format-1.db", "break op AllReduce", "continue", "print out0")
    assert fault["task_id"] == 20
    assert index["values"] == [1, 9]
    assert total["values"] == [3.0] * 8


def test_pytorch_traces_of_format_1_show_their_values():
    *_, product = batch(TRACES / "format-1-pytorch.db", "break op mm", "continue", "print out0")
    *_, rows = batch(TRACES / "format-1-pytorch-loader.db", "break op index", "continue", "print out0")
    assert product["values"] == [[3, 5, 7]] * 2
    assert rows["values"] == [[8, 9, 10, 11], [0, 1, 2, 3]]


def test_a_model_of_format_1_runs(card):
    x = np.arange(8, dtype=np.float32).reshape(2, 4) - 3
    with Model(TRACES / "format-1.om") as model:
        np.testing.assert_array_equal(model.run(x)[0], np.maximum(x @ np.tri(4), 0) + np.abs(x))
