"""HCCL from C++, and what processes share."""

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


def test_processes_share_memory_events_and_notifies(toolkit):
    assert "done" in assert_clean("-o", "shared.db", toolkit.compile(PROGRAMS / "sharing.cpp", "-g"))
    assert json.loads(npudbg("replay", "--json", "shared.db").stdout)["identical"]


def test_waiting_for_a_process_that_has_yet_to_import_is_no_deadlock(toolkit):
    program = toolkit.compile(PROGRAMS / "notified.c", "-g")
    assert "notified" in assert_clean("sh", "-c", f"{program} waiter & sleep 1; {program}; wait")


def test_processes_that_take_turns_through_files_are_clean(toolkit):
    program = toolkit.compile(PROGRAMS / "by_files.c", "-g")
    assert "done" in assert_clean("sh", "-c", f"{program} owner & {program}; wait")
