"""Each bug between ranks is one finding, with the line of every rank. All their twins are clean."""

import os
import pickle
from pathlib import Path

import pytest
from rank_programs import RANKS, findings_of, lines_of
from support import line_of, npudbg

BUGS = RANKS / "bugs.py"
WATCHDOG = "Watchdog caught collective operation timeout: WorkHCCL(SeqNum="
CASES = {
    "skipped": ("collective-mismatch", "out of step since collective 2", ["# only logged", "# each step"]),
    "skipped_first": ("collective-mismatch", "rank 1 never calls", ["# the first of all"]),
    "size": ("collective-mismatch", "differ in count", ["# of two sizes"]),
    "dtype": ("collective-mismatch", "differ in dtype", ["# of two types"]),
    "barrier_meets_sum": ("collective-mismatch", "operation", ["# taken for a sum", "# taken for a barrier"]),
    "crossed": ("collective-mismatch", "differ in order", ["# in two orders"]),
    "unreceived": ("collective-mismatch", "rank 1 never calls", ["# to nobody", "# after the send"]),
    "out_of_memory": ("out-of-memory", "the others wait", ["# too large", "# after the allocation"]),
    "drift_by_no_sync": ("replica-drift", "after optimizer step 3", ["# the update"]),
    "drift_by_clipping": ("replica-drift", "aten::clamp_", ["# on one rank"]),
    "drift_from_the_start": ("replica-drift", "never been seen to agree", []),
}


def run(*arguments, options=(), status=None, **variables):
    command = "run", "-o", "job.db", "--devices=2", *options, BUGS, *arguments
    return npudbg(*command, status=status, env=os.environ | variables)


@pytest.mark.parametrize("case", CASES)
def test_a_bug_is_one_finding(case):
    kind, words, marks = CASES[case]
    run("buggy", case)
    [finding] = findings_of("job.db")
    assert finding["kind"] == kind
    assert words in finding["message"]
    assert {line_of(BUGS, mark) for mark in marks} <= lines_of(finding)


def test_the_twins_are_clean():
    others = "early_read", "early_free", "drift_by_rate", "late", "slow_host", "objects"
    run("fixed", *CASES, *others, status=0)
    assert findings_of("job.db") == []


def test_a_rank_that_comes_after_the_timeout_meets_the_watchdog():
    done = run("buggy", "late", status=1)
    assert f"{WATCHDOG}2, OpType=ALLREDUCE, NumelIn=4, NumelOut=4, Timeout(ms)=5000) ran for 1000" in done.stderr
    [finding] = findings_of("job.db")
    assert "rank 0 waited 10" in finding["message"]


@pytest.mark.parametrize("fault", ["kill@rank=1,op=AllReduce,nth=2", "delay@rank=1,op=AllReduce,nth=2,ms=4000000"])
def test_an_injected_fault_brings_the_watchdog_and_its_dump(fault):
    recorder = {"TORCH_HCCL_TRACE_BUFFER_SIZE": "20", "TORCH_HCCL_DUMP_ON_TIMEOUT": "1"}
    done = run(
        "fixed", "steps", options=["--inject", fault], status=1, TORCH_HCCL_DEBUG_INFO_TEMP_FILE="rank", **recorder
    )
    assert f"[Rank 0] {WATCHDOG}" in done.stderr
    states = [entry["state"] for entry in pickle.loads(Path("rank0").read_bytes())["entries"]]
    assert states[0] == "completed"
    assert states[-1] == "scheduled"


def test_a_blocking_wait_raises_the_timeout():
    done = run("buggy", "caught_timeout", status=0, TORCH_HCCL_BLOCKING_WAIT="1")
    assert done.stdout.count(WATCHDOG) == 2
    assert [finding["kind"] for finding in findings_of("job.db")] == ["collective-mismatch"]
