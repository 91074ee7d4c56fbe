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
