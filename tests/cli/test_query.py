import csv
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from support import npudbg, refused, sql

from npudbg import __version__
from npudbg.demos import DEMOS
from npudbg.trace.query import views
from npudbg.trace.recipes import RECIPES

CONTRACT = {
    "meta": "key value",
    "tasks": "id device stream kind name op_type submit_ns start_ns end_ns dur_ns status file line",
    "api_calls": "id thread name start_ns end_ns result file line",
    "pmc_samples": "task_id metric value",
    "memory_events": "id time_ns device pool action address size_bytes allocation_id file line",
    "errors": "id code device stream task_id kernel message",
    "findings": "id kind severity message file line",
}


def test_every_column_of_every_view_is_documented_and_the_contract_holds(demo):
    with closing(sqlite3.connect(demo("bad-index"))) as db:
        names = [name for (name,) in db.execute("SELECT name FROM sqlite_master WHERE type = 'view'")]
        actual = {name: [column[0] for column in db.execute(f"SELECT * FROM {name}").description] for name in names}
    assert {view.name: list(view.columns) for view in views()} == actual
    assert all(set(columns.split()) <= set(actual[name]) for name, columns in CONTRACT.items())


def test_the_ready_queries_run(demo):
    answers = {title: sql(demo("fatal-fault"), statement) for title, statement in RECIPES.items()}
    assert [title for title, rows in answers.items() if not rows] == ["Never freed"]


def test_the_three_outputs(demo):
    trace = demo("bad-index")
    statement = "SELECT code, kernel, NULL AS 空, x'ff' AS code FROM errors"
    assert json.loads(npudbg("query", trace, statement, "--json").stdout) == [
        {"code": 507035, "kernel": "Gather_float32", "空": None, "code_2": "ff"}
    ]
    assert npudbg("query", trace, statement, "--csv").stdout == "code,kernel,空,code_2\n507035,Gather_float32,,ff\n"
    assert npudbg("query", trace, statement).stdout.split("\n")[2].split() == ["507035", "Gather_float32", "NULL", "ff"]
    assert json.loads(npudbg("query", trace, "SELECT 1 WHERE 0", "--json").stdout) == []


def test_text_stays_text(demo):
    statement = "SELECT '=1+1', '-cmd', '-1.5', -2, '[red]' || char(27) || '[2J'"
    row = list(csv.reader(npudbg("query", demo("nan"), statement, "--csv").stdout.splitlines()))[1]
    assert row == ["'=1+1", "'-cmd", "-1.5", "-2", r"[red]\x1b[2J"]
    assert r"[red]\x1b[2J" in npudbg("query", demo("nan"), statement).stdout


@pytest.mark.parametrize(
    ("statement", "complaint"),
    [
        ("SELEC 1", "syntax error"),
        ("SELECT * FROM task", "Did you mean tasks?"),
        ("SELECT dur FROM tasks", "no such column"),
        ("DELETE FROM _task", "read-only"),
        ("ATTACH 'new.db' AS other", "read-only"),
        ("VACUUM INTO 'new.db'", "read-only"),
        ("PRAGMA journal_mode = WAL", "read-only"),
        ("SELECT load_extension('x')", "read-only"),
        ("SELECT 1; SELECT 2", "one by one"),
        ("-- nothing", "no SQL statement"),
    ],
)
def test_bad_sql(demo, tmp_path, statement, complaint):
    assert complaint in refused("query", demo("nan"), statement)
    assert not (tmp_path / "new.db").exists()


@pytest.mark.parametrize(
    "command",
    [
        ("query", "{}", "SELECT 1"),
        ("open", "{}"),
        ("dump", "{}"),
        ("memory", "{}"),
        ("replay", "{}"),
        ("diff", "{}", "{}"),
    ],
)
def test_files_that_are_no_trace(demo, tmp_path, command):
    (tmp_path / "text.db").write_text("hello " * 100)
    (tmp_path / "empty.db").touch()
    (tmp_path / "folder").mkdir()
    (tmp_path / "cut.db").write_bytes(demo("nan").read_bytes()[:20000])
    shutil.copy(demo("nan"), "newer.db")
    for name, statement in (("other.db", "CREATE TABLE t (x)"), ("newer.db", "PRAGMA user_version = 99")):
        with closing(sqlite3.connect(name)) as db:
            db.execute(statement)
    cases = {
        "none.db": "does not exist",
        "text.db": "not an npudbg trace",
        "empty.db": "empty",
        "other.db": "SQLite database",
    }
    for name, complaint in (
        cases | {"folder": "holds no profile", "cut.db": "damaged", "newer.db": "format 99; this npudbg reads up to 2"}
    ).items():
        message = refused(*(part.format(name) for part in command))
        assert complaint in message
        assert name in message


@pytest.mark.parametrize("arguments", [["--help"], ["query", "{}", "SELECT 1"]])
def test_quick_commands_import_nothing_heavy(demo, arguments):
    command = [sys.executable, "-X", "importtime", "-m", "npudbg", *(part.format(demo("nan")) for part in arguments)]
    imported = {
        row.rpartition("|")[2].strip()
        for row in subprocess.run(command, capture_output=True, text=True).stderr.split("\n")
    }
    assert "click" in imported
    assert not imported & {"numpy", "textual", "torch"}


def test_without_a_terminal(demo):
    assert "Commands:" in npudbg().stdout
    assert "needs a terminal" in refused("open", demo("nan"))
    assert [row.split()[0] for row in npudbg("demo", "--list").stdout.splitlines() if row[0] != " "] == list(DEMOS)
    assert "Did you mean nan?" in refused("demo", "nans")
    assert "Ascend310P3" in npudbg("chips").stdout


@pytest.mark.parametrize(
    ("name", "symptom", "twin"),
    [
        ("stale-read", "p = 0.000", "serve"),
        ("bad-index", "returned 507035", "bad-index-fixed"),
        ("nan", "add up to nan", "nan-fixed"),
        ("fatal-fault", "attempt 2: ACL error", "fatal-fault-fixed"),
        ("fragmentation", "the cause is fragmentation", "fragmentation-fixed"),
        ("leak", "the cause is leak", "leak-fixed"),
        ("missing-flag", "24,575 of", "missing-flag-fixed"),
    ],
)
def test_each_demo_shows_its_bug_and_its_twin_does_not(demo, name, symptom, twin):
    buggy, fixed = (demo(which).with_suffix(".txt").read_text() for which in (name, twin))
    assert symptom in buggy
    assert symptom not in fixed
    assert "simulated" in fixed


def test_the_version_and_completion():
    assert npudbg("--version").stdout.split()[-1] == __version__
    assert "_NPUDBG_COMPLETE" in npudbg("completion", "bash").stdout
    for words, offered in (
        ("demo refi", "plain,refill"),
        ("run --chip Ascend310P", "plain,Ascend310P3"),
        ("open a", "file,a"),
    ):
        typed = {
            "_NPUDBG_COMPLETE": "bash_complete",
            "COMP_WORDS": f"npudbg {words}",
            "COMP_CWORD": str(len(words.split())),
        }
        assert npudbg(env=os.environ | typed).stdout.splitlines()[0] == offered


def test_a_query_starts_without_the_libraries_that_it_does_not_use(demo):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    timings = npudbg("query", demo("race"), "SELECT 1", env=environment).stderr
    imported = {line.rpartition("|")[2].strip() for line in timings.splitlines()}
    assert "sqlite3" in imported
    assert not imported & {"msgspec", "numpy", "sqlite_utils", "charset_normalizer"}
