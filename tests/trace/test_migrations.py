"""Traces of an older format, which are read through a migrated copy."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from support import ROOT, npudbg, refused, sql

from npudbg.errors import NpudbgError
from npudbg.folders import cache_folder
from npudbg.trace import checksum, definitions, migrated_copies, opening
from npudbg.trace.reader import Trace, TraceOutline
from npudbg.trace.side_files import RecorderLock

TASKS = [(20,)]
COUNT = "SELECT count(*) FROM tasks"


@pytest.fixture
def old():
    return Path(shutil.copy(ROOT / "traces/format-1.db", "old.db"))


def copies():
    return sorted(cache_folder("migrations").iterdir())


def edit(path, script):
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def test_an_old_trace_gains_its_process_and_is_not_changed(old):
    edit(old, "REPLACE INTO _meta VALUES ('program', 'my job.py'), ('arguments', '[\"-n\", \"2\"]'), ('exit_code', 3)")
    before = old.read_bytes()
    assert sql(old, "SELECT id, rank, command, exit_code FROM processes") == [(1, None, "'my job.py' -n 2", 3)]
    assert sql(old, "SELECT DISTINCT process, rank FROM tasks") == [(1, None)]
    assert sql(old, "SELECT value FROM meta WHERE key = 'format_version'") == [("2",)]
    assert old.read_bytes() == before
    assert os.listdir() == ["old.db"]


def test_an_old_import_keeps_its_clock_and_its_rank(old):
    [(start_ns,)] = sql(old, "SELECT start_ns FROM tasks WHERE id = 1")
    facts = "('imported', 'op_summary'), ('origin_ns', '1700000000000000000'), ('rank', '5')"
    edit(old, f"REPLACE INTO _meta VALUES {facts}; UPDATE _stream SET device = 0")
    assert sql(old, "SELECT start_ns, rank FROM tasks WHERE id = 1") == [(start_ns + 17 * 10**17, 5)]


def test_the_copy_is_made_once_with_progress(old):
    shown = []
    opening.prepare(old, shown.append)
    assert shown[-1].startswith("100% of ")
    opening.prepare(old, pytest.fail)
    assert len(copies()) == 1


def test_a_changed_original_or_schema_replaces_the_copy(old, monkeypatch):
    sql(old, COUNT)
    edit(old, "DELETE FROM _task WHERE id > 5")
    assert sql(old, COUNT) == [(5,)]
    [copy] = copies()
    monkeypatch.setattr(definitions, "fingerprints_of", lambda version: {"tasks": "other"})
    assert next(migrated_copies.places_for(old)) != copy


@pytest.mark.parametrize("has_checksum", [True, False])
@pytest.mark.parametrize("damage", ["cut", "emptied", "flipped", "edited"])
def test_a_damaged_copy_is_made_again(old, damage, has_checksum, monkeypatch):
    if not has_checksum:
        monkeypatch.setattr(checksum, "LARGEST_BYTES", 0)
    sql(old, COUNT)
    [copy] = copies()
    if damage == "edited":
        edit(copy, "DELETE FROM _task")
    else:
        whole = copy.read_bytes()
        copy.write_bytes({"cut": whole[:5000], "emptied": b"", "flipped": whole.replace(b"Gather", b"Father")}[damage])
    assert sql(old, COUNT) == TASKS
    assert sql(old, "SELECT op_type FROM tasks WHERE id = 20") == [("Gather",)]
    opening.prepare(old, pytest.fail)


def test_an_old_trace_opens_with_no_writable_cache(old, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("file").absolute()))
    monkeypatch.setenv("TMPDIR", os.getcwd())
    assert npudbg("query", "--csv", old, COUNT).stdout.split() == ["count(*)", "20"]
    assert sorted(os.listdir()) == ["file", "old.db"]


def test_no_room_for_the_copy_gets_one_message(old, monkeypatch):
    monkeypatch.setattr(migrated_copies, "places_for", lambda original: [Path("gone/copy.db")])
    with pytest.raises(NpudbgError, match=r"old\.db uses trace format 1.*XDG_CACHE_HOME"):
        Trace(old)


def test_messages_name_the_original(old):
    edit(old, "DELETE FROM _plan")
    assert refused("dump", old).startswith("npudbg: old.db is a damaged trace")
    with Trace(old) as trace:
        assert trace.name_shown == "old.db"


def test_listing_an_old_trace_makes_no_copy(old):
    with TraceOutline(old) as outline:
        assert outline.extent[0] == 20
        assert outline.error_count() == 1
    assert copies() == []


def test_rows_in_an_old_traces_log_are_read_while_it_is_written_and_after_a_kill(old):
    with closing(sqlite3.connect(old, isolation_level=None)) as recorder:
        lock = RecorderLock(old)
        recorder.executescript("PRAGMA journal_mode = WAL; DELETE FROM _task WHERE id > 7")
        assert "still being written" in opening.prepare(old, str)[0]
        assert sql(old, COUNT) == [(7,)]
        recorder.execute("DELETE FROM _task WHERE id > 3")
        assert sql(old, COUNT) == [(3,)]
        lock.release()
        killed = [Path(shutil.copy(f"old.db{suffix}", f"killed.db{suffix}")) for suffix in ("", "-wal")]
    before = [path.read_bytes() for path in killed]
    assert sql("killed.db", COUNT) == [(3,)]
    assert [path.read_bytes() for path in killed] == before


def test_what_a_user_added_to_an_old_trace_stays_unless_its_name_is_needed(old):
    edit(
        old,
        """CREATE VIEW mine AS SELECT max(id) FROM tasks; CREATE TABLE Processes (x);
           CREATE TRIGGER "an odd one" AFTER INSERT ON _meta BEGIN DELETE FROM _task; END""",
    )
    assert sql(old, "SELECT * FROM mine") == TASKS
    assert sql(old, "SELECT id FROM processes") == [(1,)]
