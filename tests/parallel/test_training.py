"""Each kind of parallelism trains to the CPU's weights, with no error finding."""

import json

import pytest
from rank_programs import RANKS, findings_of, torchrun
from support import npudbg, sql


def errors_of(trace):
    return [finding["message"] for finding in findings_of(trace) if finding["severity"] == "error"]


@pytest.mark.parametrize(
    ("ranks", "kinds"),
    [
        (2, "ddp zero fsdp1 fsdp2"),
        (2, "tensor pipeline experts checkpoint"),
        (4, "hybrid pipeline experts"),
    ],
)
def test_the_weights_are_those_of_one_process_on_the_cpu(ranks, kinds):
    done = npudbg("run", "-o", "job.db", f"--devices={ranks}", RANKS / "training.py", ranks, *kinds.split())
    assert done.stdout.split() == kinds.split()
    assert errors_of("job.db") == []


def test_another_schedule_gives_the_same_weights():
    npudbg(
        "run", "-o", "job.db", "--seed=5", "--devices=2", RANKS / "training.py", 2, "ddp", "fsdp1", "fsdp2", "pipeline"
    )
    assert errors_of("job.db") == []


def test_a_job_under_torchrun_gives_the_same_rows_twice_and_replays():
    rows = "SELECT rank, stream, name, start_ns, end_ns FROM tasks ORDER BY id"
    for trace in ("one.db", "other.db"):
        npudbg("run", "-o", trace, *torchrun(2), RANKS / "training.py", 2, "ddp", "fsdp2")
    assert sql("one.db", rows) == sql("other.db", rows)
    assert json.loads(npudbg("replay", "--json", "one.db").stdout)["identical"]


def test_every_call_on_three_ranks():
    npudbg("run", "-o", "job.db", "--devices=3", RANKS / "calls.py", 3)
    assert findings_of("job.db") == []


def test_real_ranks_run_without_values():
    npudbg("run", "-o", "job.db", "--timing-only", "--devices=2", RANKS / "bugs.py", "fixed", "steps", "objects")
    assert findings_of("job.db") == []
