"""Tensors and events that torch.multiprocessing sends to another process."""

import json

from rank_programs import RANKS, findings_of, lines_of
from support import line_of, npudbg

PROGRAM = RANKS / "shared_tensor.py"


def test_both_processes_have_the_same_bytes_until_the_receiver_lets_go():
    printed = npudbg("run", "-o", "shared.db", PROGRAM, "fixed").stdout.splitlines()
    assert printed == ["first sum 384.0", "second sum 768.0", "column [2.0, 7.0, 7.0, 7.0]", "lent 2560", "collected 0"]
    assert findings_of("shared.db") == []
    assert json.loads(npudbg("replay", "--json", "shared.db").stdout)["identical"]


def test_a_receiver_that_does_not_wait_for_the_event_races():
    npudbg("run", "-o", "shared.db", PROGRAM, "buggy")
    finding = findings_of("shared.db")[0]
    assert finding["kind"] == "stream-race"
    assert {line_of(PROGRAM, "# read in the receiver"), line_of(PROGRAM, "# written in the sender")} <= lines_of(
        finding
    )
    assert "Event(interprocess=True)" in json.dumps(finding)
