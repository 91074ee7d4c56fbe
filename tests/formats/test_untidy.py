"""Untidy files read as clean ones do, and broken ones get a message."""

import csv
import gzip
import io
import json
import pickle
import random
import re
from decimal import ROUND_HALF_EVEN, Decimal
from pathlib import Path

import pytest
from corpus import imported, rows
from formats import samples
from hypothesis import given
from hypothesis import strategies as st
from mutations import damaged

from npudbg._core import pickles
from npudbg._core.events import scaled
from npudbg.analysis import dumps
from npudbg.analysis.memory.report import report
from npudbg.errors import NpudbgError
from npudbg.formats import files, staging

EVERYTHING = "SELECT * FROM tasks LEFT JOIN operands o ON o.task_id = id LEFT JOIN pmc_samples p ON p.task_id = id"


def read(data, name="file"):
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return imported(name)


def rewritten(change, delimiter=","):
    output = io.StringIO()
    csv.writer(output, delimiter=delimiter).writerows(map(change, csv.reader(io.StringIO(samples.SUMMARY))))
    return output.getvalue()


def german(row):
    return [cell.replace(".", ",").replace("1053,", "1.053,") if cell[0].isdigit() else cell for cell in row]


def with_header(change):
    return rewritten(lambda row: [change(cell) for cell in row] if "Task ID" in row else row)


def with_starts(change):
    return rewritten(lambda row: [change(cell) if cell.startswith("17364") else cell for cell in row])


def as_pandas_floats(row):
    return [f"{cell}.0" if cell.isdigit() else cell.replace("N/A", "") for cell in row]


HEADER, *BODY = samples.SUMMARY.splitlines(keepends=True)
TABLES = {
    "bom and crlf": "\ufeff" + samples.SUMMARY.replace("\n", "\r\n"),
    "gbk": samples.SUMMARY.encode("gbk"),
    "utf-16": rewritten(list, "\t").encode("utf-16"),
    "utf-16 without a mark": samples.SUMMARY.encode("utf-16-le"),
    "gzip": gzip.compress(samples.SUMMARY.encode()),
    "semicolons": rewritten(list, ";"),
    "semicolons and decimal commas": rewritten(german, ";"),
    "quoted decimal commas": rewritten(german),
    "decimal commas beside timestamps that stayed text": rewritten(
        lambda row: [old if "\t" in old else new for old, new in zip(row, german(row), strict=True)], ";"
    ),
    "thousands": rewritten(lambda row: [cell.replace("1053.", "1,053.") for cell in row]),
    "thousands with no-break spaces": samples.SUMMARY.replace("1053.", "1\u00a0053."),
    "whole numbers as floats": rewritten(as_pandas_floats),
    "an index column": "," + HEADER + "".join(f"{index},{line}" for index, line in enumerate(BODY)),
    "percentages": samples.SUMMARY.replace("0.25", "25%"),
    "full-width digits": samples.SUMMARY.replace("90.5", "９０．５"),
    "units in cells": samples.SUMMARY.replace("90.5", "0.0905 ms").replace("6.5405", "6.5405 µs"),
    "upper case": with_header(str.upper),
    "titles as words": with_header(lambda title: title.replace("_", " ").title()),
    "full-width brackets": with_header(lambda title: title.replace("(us)", "（μs）")),
    "title and empty rows": "Profile of Monday\n\n" + samples.SUMMARY.replace("\n0,8", "\n,,,\n\n0,8"),
    "a row of totals": samples.SUMMARY + "Total,15,4,,,,5209226651116444,1150.78,28,,,,0.25\n",
    "two files joined": "".join([HEADER, BODY[0], "\ufeff", HEADER, *BODY[1:]]),
    "a code fence": f"```csv\n{samples.SUMMARY}```\n",
    "extra and reordered columns": rewritten(lambda row: ["note", *reversed(row)]).replace("\nnote", "\nx"),
}


def test_the_clean_table_reads_exactly():
    assert rows(read(samples.SUMMARY), "SELECT name, kind, start_ns, dur_ns, units FROM tasks")[:2] == [
        ("矩阵乘", "kernel", samples.START_NS, 1053741, 20),
        ("=cmd|x", "kernel", 1736408883705801156, 6540, 8),
    ]


@pytest.mark.parametrize("name", TABLES)
def test_an_untidy_table_reads_like_the_clean_one(name):
    untidy = read(TABLES[name])
    assert rows(untidy, EVERYTHING) == rows(read(samples.SUMMARY), EVERYTHING)
    assert untidy.import_notes() == []


@pytest.mark.parametrize("name", ["Daë Dôlâ-Baçnänä", "Заду", "7 ℃", "矩阵乘"])
def test_utf_8_is_never_taken_for_another_encoding(name):
    assert read(samples.SUMMARY.replace("矩阵乘", name)).value("SELECT name FROM tasks") == name


def test_a_row_of_units_below_the_header_counts():
    trace = read("OP Type,Count,Total Time\n,,ms\nAdd,2,1.5\nTotal,2,1.5\n")
    assert rows(trace, "SELECT op_type, runs, total_ns FROM op_statistics") == [("Add", 2, 1_500_000)]


@pytest.mark.parametrize(
    ("body", "total_ns"),
    [
        ('Add,2,"1,234","0,5"', 1234),
        ('Add,2,"1,234",0.5', 1_234_000),
        ('Add,2,1.234,"0,5"', 1_234_000),
        ("Add,2,1.234,1", 1234),
    ],
)
def test_other_cells_tell_what_a_comma_or_a_point_means(body, total_ns):
    trace = read(f"OP Type,Count,Total Time(us),Min Time(us)\n{body}\n")
    assert trace.value("SELECT total_ns FROM op_statistics") == total_ns


def test_a_comma_that_nothing_explains_is_refused():
    with pytest.raises(NpudbgError, match=r"has 1,234 in line 2, column 'Total Time\(us\)'"):
        read('OP Type,Count,Total Time(us)\nAdd,2,"1,234"\n')


def test_a_cell_that_holds_no_number_is_told():
    (note,) = read(samples.SUMMARY.replace(",20,", ",about 20,")).import_notes()
    assert "'about 20' in line 2, column 'Block Dim'" in note


def test_rounded_times_and_cut_rows_are_told():
    assert "rounded" in read(with_starts(lambda cell: f"{float(cell):.14E}")).import_notes()[0]
    cut = read(samples.SUMMARY[:-45])
    assert cut.extent[0] == 2
    assert "skipped: 1 rows" in cut.import_notes()[0]


@pytest.mark.parametrize("start", ["1.73641E+15", "1.7E+15", "1736410000000000"])
def test_starts_that_lost_their_digits_are_rebuilt_from_the_wait_times(start):
    body = f"A,{start},10,0\nB,{start},5.5,2\nC,{start},1,0.25\n"
    trace = read(f"Name,Start Time(us),Duration(us),Wait Time(us)\n{body}")
    assert rows(trace, "SELECT start_ns - min(start_ns) OVER () FROM tasks") == [(0,), (12_000,), (17_750,)]
    assert f"numbers like {start}" in trace.import_notes()[0]


def test_starts_that_lost_their_digits_are_refused_where_nothing_can_replace_them():
    with pytest.raises(NpudbgError, match=r"rounded, as by a spreadsheet, to numbers like 1\.73641E\+15"):
        read(with_starts(lambda cell: f"{float(cell):.5E}"))


def test_a_timeline_gives_the_times_that_its_table_lost():
    name = samples.events()[3]["name"].replace('"', '""')
    Path("table").write_text("Name,Type,Start Time(us),Duration(us)\n" + f'"{name}",MatMul,1.7E+15,1\n' * 3)
    clean = read(samples.timeline(), "timeline")
    joined = imported("timeline", "table")
    assert rows(joined, "SELECT start_ns, op_type FROM tasks") == rows(clean, "SELECT start_ns, 'MatMul' FROM tasks")
    assert joined.origin_ns == clean.origin_ns


def test_round_times_that_a_profiler_wrote_are_believed():
    trace = read("Name,Start Time(us),Duration(us)\nA,1770000000000000.000\t,1\nB,1770000000002000.000\t,1\n")
    assert trace.value("SELECT max(start_ns) - min(start_ns) FROM tasks") == 2_000_000
    assert trace.import_notes() == []


def test_a_tables_step_ids_become_spans():
    trace = read("Step Id,Name,Start Time(us),Duration(us)\n3.0,A,10,5\n3.0,B,20,5\n4.0,A,40,1\n")
    assert rows(trace, "SELECT kind, name, start_ns, end_ns FROM spans") == [
        ("step", "step 3", 10_000, 25_000),
        ("step", "step 4", 40_000, 41_000),
    ]


@pytest.mark.parametrize(
    "change",
    [
        lambda log: log.replace(" ", "\u00a0"),
        lambda log: log.replace("\n", "\r"),
        lambda log: "\0" * 5000 + log.replace("Print:", "Print:\0"),
        lambda log: log.encode("utf-16"),
        lambda log: log.replace("Print", "打印").encode("gbk"),
    ],
)
def test_an_untidy_log_reads_like_the_clean_one(change):
    assert rows(read(change(samples.LOG)), "SELECT * FROM errors") == rows(read(samples.LOG), "SELECT * FROM errors")


def test_a_timeline_reads_the_same_in_any_pieces_order_and_encoding(monkeypatch):
    sql = "SELECT name, start_ns, dur_ns, submit_ns, stream, hardware_id, line FROM tasks"
    clean = rows(read(samples.timeline(200)), sql)
    assert clean[1] == ('mm "矩阵" ]}', samples.START_NS + 10_000, 1000, samples.START_NS + 5000, 2, 1, 4)
    monkeypatch.setattr(staging, "BATCH_ROWS", 97)
    monkeypatch.setattr(files.Source.text_pieces, "__defaults__", (38,))
    shuffled = samples.events(200)
    random.Random(0).shuffle(shuffled)
    for data in (json.dumps({"traceEvents": shuffled}, indent=1), samples.timeline(200).decode().encode("utf-16")):
        assert rows(read(data), sql) == clean


def test_a_truncated_timeline_keeps_every_whole_event():
    whole = samples.timeline()
    task_ends = [found.start() + 1 for found in re.finditer(rb'}, {"ph": "C"', whole)]
    for length in (*range(task_ends[0], len(whole), 97), task_ends[1] - 1, len(whole) - 1):
        trace = read(whole[:length])
        assert trace.extent[0] == len([end for end in task_ends if end <= length])
        assert "truncated" in trace.import_notes()[0]
    packed = gzip.compress(samples.timeline(400))
    assert 100 < read(packed[: len(packed) // 2]).extent[0] < 400


class Evil:
    def __reduce__(self):
        return open, ("ran", "w")


BAD = {
    "is empty": b"",
    "nor any file": b"hello, world\n1,2\n",
    "has no column 'Task Duration'": samples.SUMMARY.replace("Task Duration", "Took"),
    "not valid JSON at byte": samples.timeline().replace(b'"dur": 2.5', b'"dur" 2.5'),
    "has the text '```json' before its JSON": b"```json\n" + samples.timeline(),
    "nested more than 100": b'[{"ph": "X", "args": ' + b"[" * 100_000,
    "more than 16 MiB": b'[{"ph": "X", "name": "' + b"a" * (18 << 20),
    "unpacks to more than": lambda: (
        gzip.compress(samples.timeline()[:-1] + b" " * (1 << 20)) + gzip.compress(b" " * (1 << 20)) * 300
    ),
    "damaged gzip": b"\x1f\x8b" + b"x" * 99,
    "never loads": pickle.dumps({"segments": [Evil()]}),
    "no memory snapshot": pickle.dumps({"weights": 1}),
    "damaged dump": samples.dump()[:-1],
    "damaged database": b"SQLite format 3\0" + b"x" * 999,
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_refused_by_name_and_leaves_nothing(cause):
    with pytest.raises(NpudbgError, match=f"^input .*{cause}"):
        read(BAD[cause]() if callable(BAD[cause]) else BAD[cause], "input")
    assert [path.name for path in Path().iterdir()] == ["input"]


@pytest.mark.parametrize("kind", ["SUMMARY", "LOG", "timeline", "snapshot", "dump"])
def test_damaged_files_give_a_trace_or_a_message(kind):
    sample = getattr(samples, kind)
    rng = random.Random(kind)
    opened = 0
    for _ in range(150):
        data = damaged(sample.encode() if kind.isupper() else sample(), rng)
        try:
            with read(data) as trace:
                dumps.dumps(trace, 9)
                report(trace)
                opened += 1
        except NpudbgError:
            pass
    assert opened > 5


@given(st.decimals(-(10**15), 10**15, allow_nan=False, places=6), st.booleans())
def test_decimals_round_half_to_even(value, with_exponent):
    text = f"{value:e}" if with_exponent else f"{value:f}"
    assert scaled(text, 3) == (value * 1000).quantize(Decimal(1), ROUND_HALF_EVEN)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner)), st.integers(2, 5))
def test_plain_pickles_load_as_pickle_loads_them(value, protocol):
    assert pickles.loads(pickle.dumps([value, value], protocol)) == [value, value]
