"""Small jobs on the backend hccl. tests/parallel has the slower ones: every kind of parallelism, and every bug."""

import json
from pathlib import Path

import pytest
from rank_programs import RANKS, findings_of, lines_of
from support import line_of, npudbg, refused, sql, write_program

BUGS = RANKS / "bugs.py"
WITHOUT_A_HANG = ("early_read", "early_free", "drift_by_rate")


def test_every_call_gives_its_values_and_the_job_replays():
    done = npudbg("run", "-o", "job.db", "--devices=2", RANKS / "calls.py", 2)
    assert sorted(done.stdout.splitlines()) == ["rank 0 is done", "rank 1 is done"]
    assert findings_of("job.db") == []
    assert json.loads(npudbg("replay", "--json", "job.db").stdout)["identical"]
    latest = "SELECT dur_ns FROM (SELECT dur_ns, max(start_ns) FROM collectives GROUP BY device)"
    imported = json.loads(
        npudbg("query", "--json", "profiles", "SELECT dur_ns FROM collectives ORDER BY device").stdout
    )
    assert [(row["dur_ns"],) for row in imported] == sql("job.db", latest)


@pytest.mark.slow
def test_bugs_around_wait_and_drift_are_one_finding_each():
    npudbg("run", "-o", "job.db", "--devices=2", BUGS, "buggy", *WITHOUT_A_HANG)
    race, reuse, drift = findings_of("job.db")
    assert race["kind"] == "stream-race"
    assert {line_of(BUGS, "# read too early"), line_of(BUGS, "# the early read")} <= lines_of(race)
    assert "wait()" in race["advice"]
    assert reuse["kind"] == "use-after-free"
    assert "wait()" in reuse["advice"]
    assert drift["kind"] == "replica-drift"
    assert "after optimizer step 2" in drift["message"]
    assert line_of(BUGS, "# the update") in lines_of(drift)


def test_one_rank_stands_for_a_job_and_says_so():
    source = """
        print(dist.get_default_backend_for_device("npu"), end=" ")
        dist.init_process_group("cpu:gloo,npu:hccl")
        dist.all_gather_object(names := [None] * 16, "same")
        dist.all_reduce(torch.ones(1))
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4096, 4096, bias=False, device="npu"))
        for _ in range(2):
            model(torch.ones(4096, device="npu")).sum().backward()
        print(dist.get_world_size(), set(names))
        try:
            dist.send(torch.ones(1).npu(), 1)
        except RuntimeError as error:
            print("as in a pipeline" in str(error))
    """
    program = write_program(".", source, prelude="import torch, torch.distributed as dist\n")
    done = npudbg("run", "-o", "job.db", "--timing-only", "--ranks=16", program)
    assert done.stdout == "hccl 16 {'same'}\nTrue\n"
    assert "peers are modelled" in done.stderr
    assert "peers are modelled" in npudbg("report", "job.db").stdout
    [(duration_ns,)] = sql("job.db", "SELECT max(dur_ns) FROM tasks WHERE op_type = 'AllReduce'")
    eighth_bytes = (64 << 20) / 8
    over_hccs_ns = 2 * eighth_bytes / 28
    over_roce_ns = 2 * (eighth_bytes / 2) / 25
    assert over_hccs_ns + over_roce_ns < duration_ns < 2 * (over_hccs_ns + over_roce_ns)


def test_modelled_ranks_need_timing_only():
    assert "Add --timing-only" in refused("run", "--ranks=2", Path(__file__))
