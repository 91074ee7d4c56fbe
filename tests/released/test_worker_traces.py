"""The first release gave each further process a trace of its own. `traces/with-workers` has such a run, frozen."""

import shutil

from jobs import as_json
from support import ROOT, npudbg, refused

RUN = ROOT / "traces/with-workers/run.db"


def test_a_workers_fault_shows_in_the_dump_the_check_and_the_replay():
    (dump,) = as_json("dump", RUN)["dumps"]
    assert (dump["code"], dump["process"]) == (507035, 2)
    checked = as_json("check", RUN, status=1)
    assert [found["process"] for found in checked["findings"] if found["severity"] == "error"] == [2]
    assert checked["caveats"] == []
    assert "process 2, which fails with 507035" in npudbg("replay", RUN).stdout
    assert "run-process2.db" in refused("replay", "--minimize", "-o", "small.db", RUN)


def test_a_missing_trace_of_a_worker_is_named():
    for name in ("run.db", "run-process1.db"):
        shutil.copy(RUN.with_name(name), name)
    for status, *command in ((0, "dump"), (1, "check"), (0, "replay"), (1, "diff", RUN)):
        text = npudbg(*command, "run.db", status=status).stdout
        assert "process 2, run-process2.db, is missing" in text, command
        assert "No device fault happened" not in text
