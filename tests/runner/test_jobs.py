"""Ranks in processes of their own, with a communicator between them."""

import os
import re

import pytest
from jobs import TRAINING, as_json, job
from support import batch, line_of, npudbg, refused, sql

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


WAKES_WITHOUT_WAITING = """
pipe = open(f"{sys.argv[1]}/1", "r+b", buffering=0)
all_reduce()
stream.synchronize()
if rank == 0:
    for _ in range(5):
        stream.launch("Add", x, x, out=x)
    pipe.write(b"!")
    for _ in range(5):
        stream.launch("Mul", x, x, out=x)
else:
    pipe.read(1)
    sum(range(5_000_000))
    stream.launch("Mul", x, x, out=x)
stream.synchronize()
"""


def test_a_rank_that_a_write_wakes_goes_on_from_the_time_of_that_write(tmp_path):
    npudbg("run", "-o", "woken.db", *job(tmp_path, WAKES_WITHOUT_WAITING))
    first_ns = dict(sql("woken.db", "SELECT rank, min(submit_ns) FROM tasks WHERE op_type = 'Mul' GROUP BY rank"))
    assert first_ns[1] == first_ns[0]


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


def test_a_live_job_stops_at_a_ranks_task_and_at_its_plain_line(tmp_path):
    words = job(tmp_path, TRAINING)
    line = line_of("rank.py", "step {step}")
    commands = ["break op AllReduce if rank = 1", "continue", "reverse-step", "delete", f"break rank.py:{line}"]
    options = [part for text in (*commands, "continue", "continue") for part in ("-ex", text)]
    text = npudbg("debug", "--batch", "-o", "job.db", *options, *words).stdout
    assert "AllReduce on rank 1 stream 1" in text
    assert re.findall(rf"(rank \d) .*rank.py:{line}\b", text, re.IGNORECASE) == ["Rank 0", "Rank 1"]
