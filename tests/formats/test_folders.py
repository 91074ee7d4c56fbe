"""Which files of a folder are read, what is said about the others, and the cache."""

import json
import os
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from corpus import imported, rows
from formats import samples

from npudbg.cli.inputs import open_trace, trace_path
from npudbg.errors import NpudbgError
from npudbg.formats.inputs import find_sources
from npudbg.loading.opening import notices

LATER_SUMMARY = samples.SUMMARY.replace("17364088", "17364099")
LATER_TIMELINE = samples.timeline().replace(b"17364088", b"17364099")
TASKS_BY_PROCESS = "SELECT process, device, count(*) FROM tasks GROUP BY 1, 2"


def folder_with(files, folder="folder"):
    for name, data in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return Path(folder)


@pytest.mark.parametrize(
    "names",
    [
        ("op_summary_20260101000000.csv", "op_summary_20260102000000.csv"),
        ("kernel_details.csv", "op_summary_20260102000000.csv"),
        ("before.csv", "after.csv"),
        ("a/out/kernel_details.csv", "b/out/kernel_details.csv"),
    ],
)
def test_two_profiles_in_one_folder_are_both_read(names):
    trace = imported(folder_with(dict(zip(names, [samples.SUMMARY, LATER_SUMMARY], strict=True))))
    assert sorted(row[1:] for row in rows(trace, TASKS_BY_PROCESS)) == [(0, 3), (1, 3)]
    assert rows(trace, "SELECT id, rank FROM processes") == [(1, None), (2, None)]
    (notice,) = notices(trace)
    assert "further profile, whose device 0 is shown as device 1" in notice


def test_the_files_of_two_exports_are_paired_by_the_times_in_their_names():
    files = {
        "msprof_20260101235959.json": samples.timeline(),
        "op_summary_20260102000001.csv": samples.SUMMARY,
        "msprof_20260102100000.json": LATER_TIMELINE,
        "op_summary_20260102100002.csv": LATER_SUMMARY,
    }
    trace = imported(folder_with(files))
    sql = "SELECT process, count(*), max(start_ns) - min(start_ns) < 1e9 FROM tasks GROUP BY 1"
    assert rows(trace, sql) == [(1, 5, True), (2, 5, True)]


def test_a_repeated_export_counts_once_and_is_named():
    files = {"op_summary_20260101000000.csv": samples.SUMMARY, "op_summary_20260102000000.csv": samples.SUMMARY}
    trace = imported(folder_with(files))
    assert trace.extent[0] == 3
    assert notices(trace) == ["op_summary_20260101000000.csv: left out: other files of the same run were read instead."]


def test_the_slices_of_one_export_are_one_profile():
    files = {
        "op_summary_slice_0_20260101000000.csv": samples.SUMMARY,
        "op_summary_slice_1_20260101000001.csv": LATER_SUMMARY,
    }
    trace = imported(folder_with(files))
    assert rows(trace, TASKS_BY_PROCESS) == [(1, 0, 6)]
    assert notices(trace) == []


def test_a_different_older_export_in_a_profilers_folder_is_named():
    files = {"op_summary_20260101000000.csv": samples.SUMMARY, "op_summary_20260102000000.csv": LATER_SUMMARY}
    trace = imported(folder_with(files, "PROF_1/mindstudio_profiler_output"))
    assert trace.extent[0] == 3
    assert notices(trace)[0].startswith("op_summary_20260101000000.csv: skipped: it differs from op_summary_20260102")


def test_a_copy_in_a_profilers_folder_counts_once():
    files = {"kernel_details.csv": samples.SUMMARY, "kernel_details (1).csv": samples.SUMMARY}
    trace = imported(folder_with(files, "x_ascend_pt/ASCEND_PROFILER_OUTPUT"))
    assert trace.extent[0] == 3
    assert notices(trace)[0].startswith("kernel_details (1).csv: left out")


def test_each_rank_is_a_process_with_its_own_tasks_and_threads():
    for name, rank in (("a", 9), ("b", 8)):
        files = {
            "profiler_info.json": f'{{"config": {{"experimental_config": {{}}}}, "rank_id": {rank}}}',
            "ASCEND_PROFILER_OUTPUT/trace_view.json": samples.timeline(rank),
        }
        folder_with(files, f"job/{name}_ascend_pt")
    folder_with({"console.log": samples.LOG}, "job")
    trace = imported("job")
    assert rows(trace, "SELECT id, rank FROM processes") == [(1, 8), (2, 9)]
    assert rows(trace, "SELECT process, rank, count(*) FROM tasks GROUP BY 1") == [(1, 8, 8), (2, 9, 9)]
    assert sorted(rows(trace, "SELECT process, name FROM threads")) == [(1, "d8 thread 9"), (2, "d9 thread 9")]


def test_what_was_skipped_is_said_each_time_also_from_the_cache_and_from_a_kept_import(capsys):
    files = {
        "op_summary.csv": samples.SUMMARY.replace("90.5", "#VALUE!"),
        "task_time.csv": "kernel_name,task_time(us),a,b\nAdd,1,2,3\n",
        "api_statistic.csv": "Level,API Name\n",
        "profiler_info.json": '{"config": {"experimental_config": {}},}',
    }
    folder = folder_with(files)
    kept = imported(folder).path
    for path in (folder, folder, kept):
        trace_path(path)
        said = capsys.readouterr().err
        assert "op_summary.csv: skipped: 1 rows" in said
        assert "'#VALUE!' in line 4, column 'Task Duration(us)'" in said
        assert "task_time.csv: skipped: the file looks like a table of the kind task_time, but has no column" in said
        assert "profiler_info.json: skipped: the file is damaged" in said
        assert "api_statistic.csv: left out: of no kind that npudbg reads" in said


@pytest.mark.parametrize(
    ("start", "size_bytes", "limit"),
    [
        (b"\x80\x04}", (4 << 30) + 1, "4 GiB"),
        (samples.dump(), (8 << 30) + 1, "8 GiB"),
        (b'{"step1": {"p2p": {}', (1 << 30) + 1, "1 GiB"),
    ],
)
def test_a_file_past_its_limit_is_refused_before_it_is_read(start, size_bytes, limit):
    folder = folder_with({"huge": start})
    os.truncate(folder / "huge", size_bytes)
    for path in (folder, folder / "huge"):
        with pytest.raises(NpudbgError, match=f"huge.* is larger than {limit}"):
            find_sources([path])


def test_a_cached_import_shows_the_name_that_was_asked_for():
    for name in ("before", "after", "before"):
        with open_trace(folder_with({"op_summary.csv": samples.SUMMARY}, name)) as trace:
            assert trace.name_shown == name


def test_an_import_opens_where_there_can_be_no_cache(monkeypatch):
    folder = folder_with({"op_summary.csv": samples.SUMMARY})
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder.absolute() / "op_summary.csv"))
    with open_trace(folder) as trace:
        assert trace.extent[0] == 3


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"MatMulV2")] ^= 1
    path.write_bytes(data)


def delete_the_tasks(path):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("DELETE FROM _task")


@pytest.mark.parametrize(
    "damage", [lambda path: os.truncate(path, 5000), lambda path: os.truncate(path, 0), flip_a_bit, delete_the_tasks]
)
def test_a_damaged_cache_entry_is_rebuilt(damage):
    folder = folder_with({"op_summary.csv": samples.SUMMARY})
    damage(trace_path(folder))
    with open_trace(folder) as trace:
        assert rows(trace, "SELECT op_type FROM tasks LIMIT 1") == [("MatMulV2",)]


def test_what_only_repeats_is_in_the_notes_but_not_on_the_screen():
    overlap = [
        {"ph": "M", "name": "process_name", "pid": 99, "args": {"name": "Overlap Analysis"}},
        {"ph": "X", "name": "Computing", "pid": 99, "tid": 0, "ts": samples.START_NS // 1000, "dur": 5},
    ]
    files = {
        "ASCEND_PROFILER_OUTPUT/trace_view.json": json.dumps(samples.events() + overlap),
        "ASCEND_PROFILER_OUTPUT/task_time.csv": "Device_id,kernel_name,kernel_type,stream_id,task_id,task_time(us),"
        "task_start(us),task_stop(us)\n0,Add,AI_CORE,2,1,5,1736408883704643,1736408883704648\n",
    }
    trace = imported(folder_with(files))
    assert notices(trace) == []
    repeated = rows(trace, "SELECT file FROM import_notes WHERE level = 'repeated' ORDER BY file")
    assert repeated == [("task_time.csv",), ("trace_view.json",)]
