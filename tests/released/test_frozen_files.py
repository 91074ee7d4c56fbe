"""The files in traces/ that are named after a format never change. Every later release must read them."""

import json

import numpy as np
from support import ROOT, batch, npudbg, sql

from npudbg.runtime import Model

TRACE, MODEL = ROOT / "traces/format-1.db", ROOT / "traces/format-1.om"


def test_a_trace_of_format_1_opens_whole_and_replays():
    kinds = dict(sql(TRACE, "SELECT kind, count(*) FROM tasks GROUP BY 1"))
    assert kinds == {"collective": 2, "copy": 6, "kernel": 6, "record": 3, "wait": 3}
    for (view,) in sql(TRACE, "SELECT name FROM sqlite_master WHERE type = 'view'"):
        sql(TRACE, f"SELECT * FROM {view}")
    _, fault, index = batch(TRACE, "break error", "continue", "print in1")
    *_, total = batch(TRACE, "break op AllReduce", "continue", "print out0")
    assert (fault["task_id"], index["values"], total["values"]) == (20, [1, 9], [3.0] * 8)
    replayed = json.loads(npudbg("replay", "--json", TRACE).stdout)
    assert replayed["codes"] == [507035] and (
        replayed["identical"] or replayed["first_difference"]["kind"] == "rounding"
    )


def test_a_pytorch_trace_of_format_1_shows_its_values_and_replays_without_pytorch():
    path = ROOT / "traces/format-1-pytorch.db"
    *_, product = batch(path, "break op mm", "continue", "print out0")
    assert product["values"] == [[3, 5, 7]] * 2
    assert json.loads(npudbg("replay", "--json", path).stdout)["identical"]


def test_a_model_of_format_1_runs(card):
    x = np.arange(8, dtype=np.float32).reshape(2, 4) - 3
    with Model(MODEL) as model:
        np.testing.assert_array_equal(model.run(x)[0], np.maximum(x @ np.tri(4), 0) + np.abs(x))
