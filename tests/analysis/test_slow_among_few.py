"""Slow ranks in jobs that communicate for long, where the slow ranks are as many as the rest."""

import json
from pathlib import Path

import pytest
from support import npudbg

HEADER = "Step,Type,Index,Computing,Communication(Not Overlapped),Overlapped,Communication,Free\n"


@pytest.mark.parametrize(
    ("compute_ms", "slow_ranks"),
    [([50, 70], [1]), ([50, 51, 70, 69], [2, 3]), ([50, 53], []), ([50, 52, 54, 51], [])],
)
def test_ranks_that_compute_much_longer_are_slow(compute_ms, slow_ranks):
    rows = (f"1,rank,{rank},{ms}000,{95 - ms}000,0,{95 - ms}000,5000\n" for rank, ms in enumerate(compute_ms))
    Path("cluster_step_trace_time.csv").write_text(HEADER + "".join(rows))
    report = json.loads(npudbg("report", "cluster_step_trace_time.csv", "--json").stdout)
    assert report["slow_ranks"] == slow_ranks
