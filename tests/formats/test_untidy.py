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


TABLES = {
    "bom and crlf": "\ufeff" + samples.SUMMARY.replace("\n", "\r\n"),
    "gbk": samples.SUMMARY.encode("gbk"),
    "utf-16": rewritten(list, "\t").encode("utf-16"),
    "utf-16 without a mark": samples.SUMMARY.encode("utf-16-le"),
    "gzip": gzip.compress(samples.SUMMARY.encode()),
    "semicolons and decimal commas": rewritten(german, ";"),
    "quoted decimal commas": rewritten(german),
    "thousands": rewritten(lambda row: [cell.replace("1053.", "1,053.") for cell in row]),
    "upper case": rewritten(lambda row: [cell.upper() for cell in row] if "Task ID" in row else row),
    "title and empty rows": "Profile of Monday\n\n" + samples.SUMMARY.replace("\n0,8", "\n,,,\n\n0,8"),
    "extra and reordered columns": rewritten(lambda row: ["note", *reversed(row)]).replace("\nnote", "\nx"),
}


@pytest.mark.parametrize("name", TABLES)
def test_an_untidy_table_reads_like_the_clean_one(name):
    clean, untidy = read(samples.SUMMARY), read(TABLES[name])
    assert rows(untidy, EVERYTHING) == rows(clean, EVERYTHING) and untidy.import_notes() == []
    assert rows(clean, "SELECT name, kind, start_ns, dur_ns FROM tasks")[:2] == [
        ("矩阵乘", "kernel", samples.START_NS, 1053741), ("=cmd|x", "kernel", 1736408883705801156, 6540),
    ]  # fmt: skip


def test_rounded_times_and_cut_rows_are_told():
    rounded = rewritten(lambda row: [f"{float(cell):.14E}" if cell.startswith("17364") else cell for cell in row])
    assert "rounded" in read(rounded).import_notes()[0]
    cut = read(samples.SUMMARY[:-45])
    assert cut.extent[0] == 2 and "skipped: 1 rows" in cut.import_notes()[0]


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
        assert trace.extent[0] == sum(end <= length for end in task_ends) and "truncated" in trace.import_notes()[0]
    packed = gzip.compress(samples.timeline(400))
    assert 100 < read(packed[: len(packed) // 2]).extent[0] < 400


class Evil:
    def __reduce__(self):
        return open, ("ran", "w")


BAD = {
    "is empty": b"",
    "nor any file": b"hello, world\n1,2\n",
    "has no column 'taskduration'": samples.SUMMARY.replace("Task Duration", "Took"),
    "not valid JSON at byte": samples.timeline().replace(b'"dur": 2.5', b'"dur" 2.5'),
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
    sample, rng, opened = getattr(samples, kind), random.Random(kind), 0
    for _ in range(150):
        data = bytearray(sample.encode() if kind.isupper() else sample())
        for _ in range(rng.choice((1, 2, 8))):
            at, other = rng.randrange(len(data)), rng.randrange(len(data))
            data[at : at + rng.choice((0, 1, 1, 9))] = rng.choice([rng.randbytes(1), b"9" * 25, b"-", data[other:][:9]])
        try:
            with read(bytes(data)) as trace:
                dumps.dumps(trace, 9), report(trace)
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
