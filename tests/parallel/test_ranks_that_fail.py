"""Ranks that leave, die, disagree or are slow, by themselves or by --inject."""

from pathlib import Path

import pytest
from jobs import TRAINING, as_json, endings, errors_of, job
from support import line_of, npudbg, sql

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
