"""Traces that were altered or killed, or that lie in difficult places."""

import errno
import fcntl
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import tempfile
import time
from contextlib import closing
from pathlib import Path

import pytest
from support import NPUDBG, ROOT, npudbg, record, sql

import npudbg as package
from npudbg.errors import NpudbgError
from npudbg.trace import opening, writer
from npudbg.trace.reader import Trace

COUNT = "SELECT count(*) FROM tasks"
ENDLESS = "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r)"


@pytest.fixture
def finished(card):
    for _ in range(3):
        card.slow(0, 64)
    return card.finish()


@pytest.fixture
def killed(card, tmp_path):
    """The files of a trace with three tasks, as a recorder that is killed leaves them."""
    for _ in range(3):
        card.slow(0, 64)
    path = card.finish()
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.executescript("""
            CREATE TEMP TABLE later AS SELECT * FROM _task; DELETE FROM _task; DELETE FROM _checksum;
            DELETE FROM _meta WHERE key IN ('drained', 'exit_code');
            REPLACE INTO _meta VALUES ('status', 'interrupted');
            PRAGMA journal_mode = WAL; INSERT INTO _task SELECT * FROM later""")
        folder = tmp_path / "killed"
        folder.mkdir()
        for suffix in ("", "-wal", "-shm"):
            shutil.copy(f"{path}{suffix}", folder / f"t.db{suffix}")
    (folder / "t.db-lock").touch()
    return folder / "t.db"


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize(
    ("script", "named"),
    [
        (f"DROP VIEW meta; CREATE VIEW meta AS {ENDLESS} SELECT n AS key, n AS value FROM r", "view meta"),
        ("DROP VIEW findings; CREATE VIEW findings AS SELECT 1 AS id WHERE 0", "view findings"),
        (
            f"DROP TABLE _checksum; CREATE VIEW _checksum AS {ENDLESS} SELECT max(n) changes, 1 digest FROM r",
            "_checksum",
        ),
        ("DROP VIEW errors", "view errors is missing"),
        ("ALTER TABLE _task ADD COLUMN extra", "table _task"),
    ],
)
def test_a_replaced_view_or_table_is_refused(finished, script, named, is_old):
    path = Path(shutil.copy(ROOT / "traces/format-1.db", "old.db")) if is_old else finished
    with closing(sqlite3.connect(path)) as db:
        db.executescript(script)
    with pytest.raises(NpudbgError, match=f"damaged trace.*{named}"):
        Trace(path)


def test_a_users_own_views_tables_and_indexes_are_welcome(finished):
    with closing(sqlite3.connect(finished)) as db:
        db.executescript("""CREATE VIEW mine AS SELECT count(*) FROM tasks; CREATE TABLE notes (text);
                            CREATE INDEX by_start ON _task (start_ns); ANALYZE; VACUUM""")
    assert sql(finished, "SELECT * FROM mine") == [(3,)]


def test_the_next_opening_folds_a_killed_recorders_log_in(killed):
    assert opening.prepare(killed, str) == []
    assert os.listdir(killed.parent) == ["t.db"]
    assert sql(shutil.copy(killed, "sent.db"), COUNT) == [(3,)]


def test_a_copy_without_its_log_says_so_every_time_and_is_whole_once_the_log_follows(killed):
    shutil.copy(killed, "sent.db")
    for command in (["dump", "sent.db"], ["query", "sent.db", COUNT]):
        assert "write-ahead log sent.db-wal is missing" in npudbg(*command, status=None).stderr
    shutil.copy(f"{killed}-wal", "sent.db-wal")
    assert sql("sent.db", COUNT) == [(3,)]


def test_a_closed_trace_that_a_reader_kept_from_being_sealed_gives_no_warning(finished):
    with closing(sqlite3.connect(finished)) as db:
        db.execute("PRAGMA journal_mode = WAL")
    assert opening.prepare(finished, str) == []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("suffixes", "tasks"), [(("", "-wal", "-shm"), 3), (("", "-wal"), 3), (("",), 0)])
def test_a_killed_trace_opens_in_a_read_only_folder(killed, suffixes, tasks):
    """The reader is a child process, since root would have to give up its rights."""
    with tempfile.TemporaryDirectory() as folder:
        for suffix in suffixes:
            os.chmod(shutil.copy(f"{killed}{suffix}", folder), 0o444)
        os.chmod(folder, 0o555)
        if (child := os.fork()) == 0:
            counted = 99
            try:
                if os.getuid() == 0:
                    os.setuid(65534)
                [(counted,)] = sql(Path(folder, "t.db"), COUNT)
            finally:
                os._exit(counted)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == tasks
        assert len(os.listdir(folder)) == len(suffixes)


def test_a_run_is_recorded_and_read_where_flock_fails(boot, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    card = boot()
    card.slow(0, 64)
    assert sql("sim.db", "SELECT value FROM meta WHERE key = 'status'") == [("interrupted",)]
    assert sql(card.finish(), COUNT) == [(1,)]


def test_rows_are_inserted_within_an_old_sqlites_limit_on_variables():
    db = sqlite3.connect(":memory:")
    db.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
    columns = tuple(f"c{number}" for number in range(17))
    db.execute(f"CREATE TABLE t ({', '.join(columns)})")
    writer.insert_flat(db, "t", columns, list(range(17 * 250)))
    assert db.execute("SELECT c0 FROM t").fetchall() == [(17 * row,) for row in range(250)]


def test_no_sql_uses_iif_which_came_with_sqlite_3_32():
    sources = [*ROOT.glob("npudbg/**/*.py"), *ROOT.glob("npudbg/**/*.sql")]
    assert [path.name for path in sources if re.search(r"\biif\([^)]", path.read_text())] == []


def test_a_too_old_sqlite_is_named(finished, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 7, 17))
    with pytest.raises(NpudbgError, match=r"traces need 3\.22"):
        Trace(finished)


@pytest.mark.parametrize("first_slow_task", [1, 3])
def test_ctrl_c_ends_an_endless_breakpoint_condition(finished, first_slow_task):
    """A condition is tried on task 1 when it is set, and on the others by `continue`."""
    condition = f"CASE WHEN id >= {first_slow_task} THEN ({ENDLESS} SELECT count(*) FROM r) END"
    lines = ["step", f"break stream 0 if {condition}", "continue", "info pools"]
    commands = [word for line in lines for word in ("-ex", line)]
    arguments = [NPUDBG, "open", "--batch", "--json", *commands, finished]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline().startswith('{"command": "step"')
            time.sleep(0.3)
            process.send_signal(signal.SIGINT)
            printed, complaint = process.communicate(timeout=20)
            assert "continue" not in printed
            assert complaint == "npudbg: Interrupted.\n"
            assert process.returncode == 130
        finally:
            process.kill()


def test_short_rows_get_the_defaults_of_their_last_columns():
    db = sqlite3.connect(":memory:")
    writer.create_tables(db)
    writer.replace_rows(db, "_thread", [(0, "main", 5), (1, "other", 6, 2), (0, "renamed", 5)])
    assert db.execute("SELECT * FROM _thread").fetchall() == [(0, "renamed", 5, 1), (1, "other", 6, 2)]


def test_a_recorded_run_has_its_command_and_exit_code():
    trace, _ = record(".", "sys.exit(3)", arguments=("--name", "a b"), status=3)
    assert sql(trace, "SELECT * FROM processes") == [
        (1, None, "prog.py --name 'a b'", 3, None, None, "failed with status 3")
    ]


def test_open_trace_gives_a_read_only_database_of_an_old_trace():
    db = package.open_trace(str(ROOT / "traces/format-1.db"))
    assert "processes" in db.view_names()
    assert [row["op_type"] for row in db["tasks"].rows_where("status = ?", ["failed"])] == ["Gather"]
    with pytest.raises(sqlite3.OperationalError, match="readonly"):
        db["notes"].insert({"text": "mine"})


def test_open_trace_imports_what_is_no_trace():
    Path("kernel_details.csv").write_text("Name,Type,Start Time(us),Duration(us)\nadd,Add,10.0,2.5\n")
    assert list(package.open_trace("kernel_details.csv").query("SELECT dur_ns FROM tasks")) == [{"dur_ns": 2500}]
    with pytest.raises(NpudbgError, match="does not exist"):
        package.open_trace("absent.db")


def test_open_trace_warns_of_a_missing_log(killed):
    with pytest.warns(UserWarning, match="log sent.db-wal is missing"):
        package.open_trace(shutil.copy(killed, "sent.db"))
