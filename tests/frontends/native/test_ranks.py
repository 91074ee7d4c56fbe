"""HCCL from C++, with a thread or a process for each rank."""

import json

import pytest
from native_programs import PROGRAMS, assert_clean, findings
from support import npudbg


@pytest.fixture(scope="module")
def ranks(toolkit):
    return toolkit.compile(PROGRAMS / "ranks.cpp", "-g", "-lhccl")


@pytest.mark.parametrize("kind", ["threads", "processes"])
def test_every_collective_gives_the_right_values_and_replays(ranks, kind):
    assert assert_clean("--devices", 3, "-o", "ranks.db", ranks, kind).count(" is done") == 3
    assert json.loads(npudbg("replay", "--json", "ranks.db").stdout)["identical"]


def test_a_rank_that_skips_a_collective_is_a_mismatch(ranks):
    found = findings("--devices", 3, ranks, "skip", status=1)[0]
    assert found["kind"] == "collective-mismatch"
    assert {site["stack"][0]["function"] for site in found["sites"]} == {"run"}
