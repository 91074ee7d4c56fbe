"""Memory, events and notifies that C and C++ processes share."""

import json

from native_programs import PROGRAMS, assert_clean
from support import npudbg


def test_processes_share_memory_events_and_notifies(toolkit):
    assert "done" in assert_clean("-o", "shared.db", toolkit.compile(PROGRAMS / "sharing.cpp", "-g"))
    assert json.loads(npudbg("replay", "--json", "shared.db").stdout)["identical"]


def test_waiting_for_a_process_that_has_yet_to_import_is_no_deadlock(toolkit):
    program = toolkit.compile(PROGRAMS / "notified.c", "-g")
    assert "notified" in assert_clean("sh", "-c", f"{program} waiter & sleep 1; {program}; wait")


def test_processes_that_take_turns_through_files_are_clean(toolkit):
    program = toolkit.compile(PROGRAMS / "by_files.c", "-g")
    assert "done" in assert_clean("sh", "-c", f"{program} owner & {program}; wait")
