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
OPERATIONS_OF_FORMAT = {1: 88, 2: 140}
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
    "format-2-ascend-c.db": ({"copy": 2, "kernel": 1, "memset": 1}, []),
    "format-2-cpp.db": (
        {"callback": 1, "control": 25, "copy": 29, "kernel": 17, "memset": 5, "record": 2, "wait": 7},
        [],
    ),
    "format-2-cpp-processes.db": ({"copy": 2, "memset": 1, "record": 2, "wait": 2}, []),
    "format-2-import.db": ({}, None),
    "format-2-job.db": ({"collective": 10, "control": 4, "copy": 24, "kernel": 20, "record": 20, "wait": 16}, []),
    "format-2-pytorch.db": ({"control": 10, "copy": 25, "kernel": 79, "record": 5, "wait": 10}, [507011]),
    "format-2-vision.db": ({"copy": 1, "kernel": 2}, []),
}
RECORDED = [name for name, (_, codes) in FROZEN.items() if codes is not None]


def stored_rows(name, statement):
    """Rows of the file as it was written, with no migration."""
    with closing(sqlite3.connect(f"{(TRACES / name).as_uri()}?immutable=1", uri=True)) as db:
        return db.execute(statement).fetchall()


def test_every_frozen_trace_is_tested():
    assert sorted(path.name for path in TRACES.glob("format-*.db")) == sorted(FROZEN)


@pytest.mark.parametrize("version", OPERATIONS_OF_FORMAT)
def test_the_frozen_traces_up_to_a_format_use_its_operations(version):
    """Operations that come later get their traces when their format is frozen."""
    lines = Path(__file__).with_name("operations.txt").read_text().splitlines()
    pinned = {line.split()[0] for line in lines if not line.startswith("#")}
    names = [name for name in FROZEN if name < f"format-{version + 1}"]
    used = {operation for name in names for (operation,) in stored_rows(name, "SELECT name FROM _operation")}
    assert len(pinned & used) == OPERATIONS_OF_FORMAT[version]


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


@pytest.mark.parametrize("name", RECORDED)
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


def test_a_job_of_format_2_shows_the_mean_of_its_ranks_gradients():
    trace = TRACES / "format-2-job.db"
    [(last_id,)] = sql(trace, "SELECT max(id) FROM tasks WHERE op_type = 'AllReduce' AND rank = 1")
    _, total = batch(trace, f"goto {last_id}", "print out0")
    assert sorted(total["values"]) == [3.0] * 2 + [4.5] * 8
    assert "[[4.5, 4.5, 4.5, 4.5]" in npudbg("logs", "--rank", 1, trace).stdout


def test_a_kernel_of_format_2_opens_on_its_own_lines():
    *_, inside = batch(TRACES / "format-2-ascend-c.db", "break op add_custom", "continue", "into")
    assert inside["file"] == "add.asc"


def test_an_import_of_format_2_names_its_slow_rank_and_its_suspect():
    trace = TRACES / "format-2-import.db"
    assert json.loads(npudbg("report", "--json", trace).stdout)["slow_ranks"] == [3]
    assert json.loads(npudbg("dump", "--json", trace).stdout)["dumps"][0]["suspect_ranks"] == [3]


def test_a_model_of_format_2_runs_with_its_aipp(card):
    pixels = np.arange(12, dtype=np.uint8).reshape(1, 2, 2, 3)
    with Model(TRACES / "format-2.om") as model:
        expected = np.maximum((pixels - np.float32([4, 0, 0])) / 2, 0).transpose(0, 3, 1, 2)
        np.testing.assert_array_equal(model.run(pixels)[0], expected)
