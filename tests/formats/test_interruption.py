"""Ctrl-C reaches an import wherever it is, and leaves nothing behind."""

import gc
import pickle
import signal
import traceback
from pathlib import Path

import pytest
from corpus import imported
from formats import samples

from npudbg._core import pickles
from npudbg.trace.importing.builder import TraceBuilder


@pytest.fixture
def interrupt_soon():
    """Give a function after whose call a signal raises KeyboardInterrupt, once 2 ms of CPU time have passed."""
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    gc.disable()  # A collection can run Python code, which would then receive the signal.
    yield lambda: signal.setitimer(signal.ITIMER_VIRTUAL, 0.002)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)
    gc.enable()


def test_the_pickle_reader_stops_in_the_middle(interrupt_soon):
    data = pickle.dumps(list(range(3_000_000)))
    with pytest.raises(KeyboardInterrupt) as raised:
        interrupt_soon()
        pickles.loads(data)
    assert traceback.extract_tb(raised.tb)[-1].filename.endswith("pickles.pyx")


def test_a_long_statement_stops_and_leaves_no_file(interrupt_soon, monkeypatch):
    def count_for_ever(builder):
        interrupt_soon()
        builder._value("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n")

    monkeypatch.setattr(TraceBuilder, "finish", count_for_ever)
    Path("table").write_text(samples.SUMMARY)
    with pytest.raises(KeyboardInterrupt):
        imported("table")
    assert [path.name for path in Path().iterdir()] == ["table"]
