"""How commands print: tables, JSON, and standard streams that fail."""

import json
import subprocess

import click
import pytest
from rich.cells import cell_len
from support import NPUDBG, npudbg, record

from npudbg.cli import COMMANDS, root
from npudbg.cli.tables import print_rows, print_table, shortened

LONG_NAME = "Default/network-TrainOneStepCell/注意力层/" * 3 + "MatMul-op12"
HEADER = ["operator", "runs", "total time", "share of the time", "mean time", "largest time", "note"]
ROWS = [
    [LONG_NAME, "1,024", "12.34 ms", "45%", "12.1 µs", "99.9 µs", "矩阵乘法" * 12],
    ["Add", "7", "1.00 ms", "4%", "142.9 µs", "200.0 µs", ""],
]
IS_NUMBER = [False, True, True, True, True, True, False]


def widest_line(text):
    return max(map(cell_len, text.splitlines()))


@pytest.mark.parametrize("columns", [40, 60, 80, 120])
def test_a_summary_fits_the_screen_and_keeps_every_number(columns, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", str(columns))
    print_table(HEADER, ROWS, IS_NUMBER)
    printed = capsys.readouterr().out
    assert widest_line(printed) <= max(columns, 42)
    for cell in [*HEADER, *ROWS[0][1:-1], *ROWS[1]]:
        assert cell in printed
    assert "op12" in printed


@pytest.mark.parametrize("columns", [30, 60, 80, 140])
def test_a_query_result_fits_the_screen_and_loses_no_character(columns, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", str(columns))
    print_rows(HEADER, ROWS, iter(ROWS), IS_NUMBER)
    printed = capsys.readouterr().out
    assert widest_line(printed) <= columns
    assert printed.count("矩") == 24
    assert printed.count("注") == 6
    assert "…" not in printed


def test_a_text_is_shortened_in_the_middle():
    assert shortened("abcdefghijklmnop", 9) == "abcdef…op"
    assert shortened("一二三四五六七八", 9) == "一二三…八"
    assert shortened("short", 9) == "short"


def test_output_to_a_pipe_is_not_narrowed(demo, monkeypatch):
    monkeypatch.delenv("COLUMNS", raising=False)
    assert "x" * 300 in npudbg("query", demo("nan"), f"SELECT '{'x' * 300}' AS text").stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_strict_json_is_offered_wherever_json_is(name):
    options = [option for parameter in root.get_command(click.Context(root), name).params for option in parameter.opts]
    assert ("--strict-json" in options) == ("--json" in options)


def test_strict_json_writes_non_finite_numbers_as_strings(tmp_path):
    source = """
        launch("Relu", [upload(np.array([np.nan, np.inf, -np.inf, 1], "f"))], upload(np.zeros(4, "f")), s1)
        acl.rt.synchronize_stream(s1)
    """
    trace, _ = record(tmp_path, source)
    commands = ["-ex", "break op Relu", "-ex", "continue", "-ex", "print in0"]
    strict = npudbg("open", trace, "--batch", "--strict-json", *commands).stdout.splitlines()[-1]
    assert json.loads(strict)["values"] == ["NaN", "Infinity", "-Infinity", 1.0]
    assert "[NaN, Infinity, -Infinity, 1.0]" in npudbg("open", trace, "--batch", "--json", *commands).stdout
    assert json.loads(npudbg("query", trace, "SELECT 1e999 AS x", "--strict-json").stdout) == [{"x": "Infinity"}]


def in_shell(arguments, redirection):
    command = ["bash", "-o", "pipefail", "-c", f'"$@" {redirection}', "bash", NPUDBG, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(("redirection", "cause"), [(">/dev/full", "No space left"), (">&-", "Bad file descriptor")])
@pytest.mark.parametrize("words", ["--help", "chips", "report {}", "export {} --format chrome -o -"])
def test_a_full_or_closed_stdout_gives_one_message(demo, words, redirection, cause):
    done = in_shell([word.format(demo("nan")) for word in words.split()], redirection)
    assert done.returncode == 2
    assert done.stderr.startswith(f"npudbg: Cannot write to the standard output: {cause}")
    assert done.stderr.count("\n") == 1


def test_a_reader_that_leaves_ends_the_command_quietly(demo):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"
    done = in_shell(["query", demo("nan"), endless, "--csv"], "| head -2")
    assert done.stdout == "i\n1\n"
    assert done.stderr == ""
    assert done.returncode == 141


@pytest.mark.parametrize("redirection", ["2>/dev/full", "2>&-", "<&- >&- 2>&-"])
def test_diagnostics_that_cannot_be_written_do_not_fail_a_command(demo, tmp_path, redirection):
    assert in_shell(["export", demo("nan"), "--format", "chrome", "-o", "out.json"], redirection).returncode == 0
    assert json.loads((tmp_path / "out.json").read_text())["traceEvents"]
