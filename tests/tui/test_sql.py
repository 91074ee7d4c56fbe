import csv
import json
from pathlib import Path

import pytest
from screens import app_for, drive
from support import sql

from npudbg.tui.sql_words import completions

NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n{}) SELECT {} FROM n"


async def run(ui, statement, wait=True):
    ui.view.editor.text = statement
    ui.app.screen.set_focus(ui.view.editor)
    await (ui.press("enter") if wait else ui.pilot.press("enter"))


def test_it_opens_on_a_result_with_the_schema_beside_it(demo):
    async def script(ui):
        await ui.press("6")
        ui.shows("GROUP BY op_type", "Results · 4 rows", "MatMul", "▾ tasks", "dur_ns")
        await ui.press("v")
        ui.shows("Chart · total_ns by op_type", "█")
        await ui.press("right")
        ui.shows("Chart · runs by op_type")

    drive(app_for(demo("serve")), script)


def test_it_pages_cancels_and_leads_to_tasks(demo):
    async def script(ui):
        await ui.press("6")
        await run(ui, "SELECT id, name FROM tasks WHERE op_type = 'Relu'")
        await ui.press("j", "enter")
        assert ui.task_id == 11
        await ui.press("escape")
        await run(ui, NUMBERS.format(" WHERE i < 50000", "i"))
        ui.shows("512+ rows")
        await ui.press("G")
        ui.shows("50,000 rows", "50000")
        await run(ui, NUMBERS.format("", "count(*)"), wait=False)
        await ui.until("Running…")
        await ui.press("escape")
        ui.shows("Cancelled.")
        await run(ui, "SELECT nope")
        ui.shows("no such column")
        ui.app.screen.set_focus(ui.view.library)
        await ui.press("right", "j", "j", "enter")
        ui.shows("507035")
        ui.app.screen.set_focus(ui.view.library)
        await ui.press("right")
        ui.shows("SELECT nope")

    drive(app_for(demo("bad-index")), script)


def test_tab_completes_while_typing_in_a_burst(demo):
    async def script(ui):
        await ui.press_quickly("6", "a", *"SEL", "tab", *" size_b", "tab", *" FROM memory_e", "tab")
        assert ui.view.editor.text == "SELECT size_bytes FROM memory_events"

    drive(app_for(demo("bad-index")), script)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("SELECT * FROM pm|", ["pmc_samples"]),
        ("SELECT e.ke| FROM errors e", ["kernel"]),
        ("SELECT sev| FROM findings", ["severity"]),
        ("SELECT sev| FROM tasks", []),
        ("select 1 from tasks gro|", ["group by"]),
        ("SELECT * FROM tasks WHERE kind = 'k|", []),
    ],
)
def test_completion_knows_the_views_in_the_statement(text, expected):
    assert completions(text.replace("|", ""), text.index("|"))[1] == expected


def test_the_whole_result_is_exported_and_no_file_is_replaced(demo):
    trace = demo("serve")
    statement = "SELECT i, '=1+' || i AS text FROM (" + NUMBERS.format(" WHERE i < 2000", "i") + ")"

    async def export(ui, name):
        await ui.press_quickly("e", "ctrl+u", *name, "enter")

    async def script(ui):
        await ui.press("6")
        await run(ui, statement)
        await export(ui, "out.json")
        await export(ui, "out.csv")
        await export(ui, "out.csv")
        ui.shows("Cannot write out.csv: File exists")
        await export(ui, "out.txt")
        ui.shows("End its name with .csv or .json")

    drive(app_for(trace), script)
    expected = sql(trace, statement)
    assert json.loads(Path("out.json").read_text()) == [{"i": i, "text": text} for i, text in expected]
    assert list(csv.reader(Path("out.csv").read_text().splitlines()))[1:] == [
        [str(i), f"'{text}"] for i, text in expected
    ]
