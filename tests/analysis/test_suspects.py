"""The suspect ranks of a simulated job."""

from jobs import as_json, job
from support import npudbg


def test_the_rank_that_was_killed_is_the_suspect(tmp_path):
    source = """
    all_reduce()
    stream.synchronize()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    all_reduce()
    stream.synchronize()
    """
    npudbg("run", "-o", "job.db", *job(tmp_path, source), status=1)
    assert as_json("dump", "job.db")["dumps"][0]["suspect_ranks"] == [1]


def test_dump_of_a_job_that_hung_shows_who_never_called(tmp_path):
    source = """
    if rank == 1:
        hccl.recv(x, 256, np.float32, 0, comm, stream)
    else:
        all_reduce()
    stream.synchronize()
    """
    npudbg("run", "-o", "job.db", *job(tmp_path, source), status=1)
    assert "rank 1 never calls" in npudbg("dump", "job.db").stdout
    (hang,) = as_json("dump", "job.db")["hangs"]
    assert hang["kind"] == "collective-mismatch"


def test_a_rank_that_sleeps_after_a_synchronisation_has_a_slow_host(tmp_path):
    source = """
    for step in range(4):
        stream.launch("Add", x, x, out=x)
        stream.synchronize()
        if rank == 1:
            time.sleep(0.01)
        all_reduce()
    stream.synchronize()
    """
    npudbg("run", "-o", "job.db", *job(tmp_path, source))
    result = as_json("report", "job.db")
    assert [(one["rank"], one["cause"]) for one in result["stragglers"]] == [(1, "host")]
    assert result["idle_by_cause"]["host"] >= 40_000_000
