"""Ranks in processes of their own, with a communicator between them."""

import os
import re
from pathlib import Path

import pytest
from jobs import as_json, endings, errors_of, job
from support import batch, line_of, npudbg, refused, sql

TRAINING = """
for step in range(5):
    stream.launch("Add", x, x, out=x)
    all_reduce()
    stream.synchronize()
    print(f"rank {rank} step {step}")
print("result", x.numpy()[0])
context.close()
"""
VIEWS = ("tasks", "api_calls", "memory_events", "processes", "threads", "streams", "findings", "output", "collectives")


@pytest.fixture(scope="module")
def training_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    words = job(folder, TRAINING, ranks=3)
    npudbg("run", "-o", folder / "job.db", *words)
    return folder / "job.db", words


def test_ranks_reduce_across_processes(training_job):
    trace, _ = training_job
    assert npudbg("logs", "--rank", 2, trace).stdout.splitlines()[-1] == f"result {12.0 * 6**4}"
    assert npudbg("check", trace).stdout == "Found nothing.\n"


def test_ids_follow_the_ranks_although_the_last_rank_starts_first(training_job):
    trace, _ = training_job
    assert sql(trace, "SELECT id, rank, exit_code FROM processes") == [(1, None, 0), (2, 0, 0), (3, 1, 0), (4, 2, 0)]
    assert sql(trace, "SELECT DISTINCT rank, device FROM tasks ORDER BY 1") == [(0, 0), (1, 1), (2, 2)]


def test_the_rows_do_not_depend_on_when_the_ranks_start(training_job):
    trace, words = training_job
    npudbg("run", "-o", "again.db", *words, env=os.environ | {"JITTER": "0.7"})
    for view in VIEWS:
        assert sql("again.db", f"SELECT * FROM {view}") == sql(trace, f"SELECT * FROM {view}"), view


def test_each_ranks_output_can_be_read_apart(training_job):
    trace, _ = training_job
    assert npudbg("logs", "--rank", 1, trace).stdout.splitlines()[:5] == [f"rank 1 step {step}" for step in range(5)]
    assert [one["rank"] for one in as_json("logs", trace)["processes"]] == [0, 1, 2]
    assert "It has the output of ranks 0–2" in refused("logs", "--rank", 3, trace)


def test_a_job_replays_from_its_one_file(training_job):
    trace, _ = training_job
    assert as_json("replay", "-o", "replayed.db", trace)["identical"]
    assert sql("replayed.db", "SELECT id, rank FROM tasks") == sql(trace, "SELECT id, rank FROM tasks")
    assert as_json("replay", "--seed", 3, trace)["identical"]


def test_one_cursor_steps_all_ranks_both_ways(training_job):
    trace, _ = training_job
    order = [task_id for (task_id,) in sql(trace, "SELECT id FROM tasks ORDER BY end_ns, id LIMIT 6")]
    moves = batch(trace, *["step"] * 6, "reverse-step")
    assert [move["task_id"] for move in moves] == [*order, order[-2]]


LEAVING = """
all_reduce()
stream.synchronize()
if rank == 1:
    {ending}  # ends
all_reduce()  # waits
stream.synchronize()
"""


@pytest.mark.parametrize(
    ("ending", "kind", "said"),
    [
        ("stream.is_idle(); sys.exit(0)", "collective-mismatch", "no call: it exits with status 0"),
        ("raise KeyError('batch')", "collective-mismatch", "failed with status 1: it died of KeyError: 'batch'"),
        ("stream.is_idle(); os.kill(os.getpid(), 11)", "collective-mismatch", "was killed by signal 11 (SIGSEGV)"),
        ("Tensor.empty((1 << 38,))", "out-of-memory", "That ended rank 1, while the others wait for it"),
    ],
)
def test_a_rank_that_ends_while_others_wait_is_one_finding(tmp_path, ending, kind, said):
    words = job(tmp_path, LEAVING.format(ending=ending))
    [found] = errors_of(as_json("check", "-o", "job.db", *words, status=1))
    assert found["kind"] == kind
    assert said in found["message"]
    lines = {frame["line"] for site in found["sites"] for frame in site["stack"]}
    assert lines >= {line_of("rank.py", "# ends"), line_of("rank.py", "# waits")}
    assert "it died of npudbg.errors.NpuError" in endings("job.db")[0]
    assert as_json("replay", "job.db")["identical"]


def test_ranks_that_disagree_are_ended_although_their_launcher_waits(tmp_path):
    source = 'hccl.all_reduce(x, x, 256 - rank, np.float32, "sum", comm, stream)\nstream.synchronize()'
    done = npudbg("run", "-o", "job.db", *job(tmp_path, source), status=1)
    assert "the ranks differ in count" in done.stderr
    assert endings("job.db") == {0: "was ended in its deadlock", 1: "was ended in its deadlock"}
    assert as_json("replay", "job.db")["deadlock"]


def test_a_rank_that_is_slow_on_the_host_is_no_deadlock(tmp_path):
    source = """
        import ctypes, subprocess
        for wait in (lambda: ctypes.CDLL(None).usleep(400_000), lambda: subprocess.run(["sleep", "0.2"])):
            if rank == 1:
                wait()
            all_reduce()
            stream.synchronize()
        context.close()
    """
    assert npudbg("check", *job(tmp_path, source)).stdout == "Found nothing.\n"


def test_one_rank_can_be_killed(tmp_path):
    result = as_json(
        "check", "-o", "job.db", "--inject", "kill@rank=1,op=Add,nth=3", *job(tmp_path, TRAINING), status=1
    )
    assert "rank 1 has died" in errors_of(result)[0]["message"]
    assert endings("job.db")[1] == "was killed by signal 9 (SIGKILL) (injected by kill@rank=1,op=Add,nth=3)"
    assert npudbg("logs", "--rank", 1, "job.db").stdout == "rank 1 step 0\nrank 1 step 1\n"
    assert as_json("replay", "job.db")["identical"]


def test_one_rank_can_be_delayed_and_another_faulted(tmp_path):
    specs = "--inject", "delay@rank=1,op=Add,ms=5000", "--inject", "fault@rank=0,op=Add,nth=2"
    npudbg("run", "-o", "job.db", *specs, *job(tmp_path, TRAINING), status=1)
    waits = sql("job.db", "SELECT rank, dur_ns > 4.9e9 FROM tasks WHERE kind = 'collective' ORDER BY id LIMIT 2")
    assert waits == [(0, 1), (1, 0)]
    first = as_json("dump", "job.db")["dumps"][0]
    assert (first["rank"], first["code"]) == (0, 507035)
    assert as_json("replay", "job.db")["identical"]


def test_a_ranks_fault_is_minimised_with_the_collective_that_it_needs(tmp_path):
    source = """
        for _ in range(3):
            stream.launch("Mul", Tensor.from_numpy(np.ones(4, "f")), Tensor.from_numpy(np.ones(4, "f")))
        index = Tensor.from_numpy(np.array([2], np.int32))
        hccl.all_reduce(index, index, 1, np.int32, "sum", comm, stream)
        if rank == 1:
            stream.launch("Gather", Tensor.from_numpy(np.eye(4, dtype="f")), index)
        stream.synchronize()
    """
    npudbg("run", "-o", "job.db", *job(tmp_path, source), status=1)
    Path("rank.py").unlink()
    assert as_json("replay", "--minimize", "-o", "small.db", "job.db")["still_fails"]
    kept = sql("small.db", "SELECT rank, op_type FROM tasks WHERE op_type NOT NULL ORDER BY 1, 2")
    assert kept == [(0, "AllReduce"), (1, "AllReduce"), (1, "Gather")]


def test_a_live_job_stops_at_a_ranks_task_and_at_its_plain_line(tmp_path):
    words = job(tmp_path, TRAINING)
    line = line_of("rank.py", "step {step}")
    commands = ["break op AllReduce if rank = 1", "continue", "reverse-step", "delete", f"break rank.py:{line}"]
    options = [part for text in (*commands, "continue", "continue") for part in ("-ex", text)]
    text = npudbg("debug", "--batch", "-o", "job.db", *options, *words).stdout
    assert "AllReduce on rank 1 stream 1" in text
    assert re.findall(rf"(rank \d) .*rank.py:{line}\b", text, re.IGNORECASE) == ["Rank 0", "Rank 1"]
