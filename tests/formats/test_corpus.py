"""Every value in the corpus's expected.json."""

import json

import numpy as np
import pytest
from corpus import file_of, imported, needs_corpus, of_kind, profile_folder, rows

from npudbg.analysis import dump_text, dumps
from npudbg.analysis.memory.history import history_of
from npudbg.analysis.memory.report import report
from npudbg.formats.files import Source
from npudbg.formats.run_info import read_info
from npudbg.formats.runs import Run
from npudbg.formats.tables import Table
from npudbg.text import parse_size
from npudbg.trace.rows import MemoryAction


def top(trace, column, where):
    found = rows(
        trace, f"SELECT {column} c, sum(dur_ns) FROM tasks WHERE {where} AND c NOT NULL GROUP BY 1 ORDER BY 2 DESC"
    )
    return list(found[0]) if found else None


def notes(trace, level):
    return dict(rows(trace, f"SELECT text, count FROM import_notes WHERE level = '{level}'"))


def peaks(trace):
    sql = """SELECT name, max(iif(series = 'allocated_bytes', value, NULL)),
             max(iif(series = 'reserved_bytes', value, NULL))
             FROM counters GROUP BY name"""
    return {name: list(pair) for name, *pair in trace.rows(sql)}


@of_kind("op_summary", "kernel_details", "task_time", "msprof_json", "trace_view", "profiler_db", "kineto")
def test_profiles(path, expected):
    trace = imported(path)
    expected = dict(expected)
    where = "kind = 'kernel'" if "task_table_rows" in expected or "slices_by_category" in expected else "1"
    sql = f"""SELECT count(*), count(DISTINCT stream), sum(dur_ns), min(start_ns), max(end_ns) - min(start_ns)
              FROM tasks WHERE {where}"""
    got = dict(zip(("tasks", "streams", "total_ns", "first_start_ns", "span_ns"), rows(trace, sql)[0], strict=True))
    got |= {"top_name": top(trace, "name", where), "top_type": top(trace, "op_type", where)}
    got["streams"] = got["streams"] or None
    got["events"] = notes(trace, "read").get("events")
    launches = [trace.launch(number) for number in trace.all(int, "SELECT DISTINCT launch_id FROM _task")]
    inputs = {
        (one.plan.op_type, *((o.dtype, o.shape) for o in one.operands if not o.is_output))
        for one in launches
        if any(o.shape for o in one.operands if not o.is_output)
    }
    got["distinct_op_shapes"] = len(inputs)
    sql = """SELECT attrs, count(*) FROM _task t JOIN _launch l ON l.id = launch_id JOIN _plan p ON p.id = plan_id
             GROUP BY 1"""
    got["by_core"] = {}
    for attrs, count in trace.rows(sql):
        core = json.loads(attrs).get("task type", "N/A")
        got["by_core"][core] = got["by_core"].get(core, 0) + count
    got["task_table_rows"], got["task_table_streams"] = rows(
        trace, "SELECT count(*), count(DISTINCT stream) FROM tasks"
    )[0]
    got |= {"npu_name": trace.meta["chip"], "schema": trace.meta.get("profiler_schema")}
    got["peak_allocated_reserved_bytes"] = peaks(trace)
    if "columns" in expected:
        got["columns"] = len(Table(Source(path, "")).titles)
    for table, count in expected.pop("table_rows", {}).items():
        assert notes(trace, "read").get(f"rows of {table}", 0) == count
    if slices := expected.pop("slices_by_process", None) or expected.pop("slices_by_category", None):
        kept = sum(trace.value(f"SELECT count(*) FROM {view}") for view in ("tasks", "api_calls", "spans"))
        unread = [*notes(trace, "left out").items(), *notes(trace, "repeated").items()]
        left_out = sum(count for text, count in unread if text.startswith("slices"))
        assert kept + left_out == sum(slices.values())
        assert trace.value("SELECT count(*) FROM api_calls") == slices.get(
            "CANN", slices.get("cuda_runtime", 0) + slices.get("cuda_driver", 0)
        )
        if "kernel" in slices:
            assert got["task_table_rows"] == sum(slices.get(name, 0) for name in ("kernel", "gpu_memcpy", "gpu_memset"))
    if expected.get("top_name", 0) is None:  # A task with no name goes by its type.
        assert got.pop("top_name")[0].startswith(("PLACE_HOLDER", "PROFILING"))
        assert not expected.pop("top_name")
    assert {key: got[key] for key in expected} == expected
    assert trace.meta["source"] == "measured"


@of_kind("op_statistic", "step_trace_time", "communication", "memory_record", "operator_memory")
def test_tables(path, expected):
    trace = imported(path)
    got = {}
    queries = {
        "op_statistic": {
            "rows calls total_ns": "SELECT count(*), sum(runs), sum(total_ns) FROM op_statistics",
            "top_type": "SELECT op_type, sum(total_ns) FROM op_statistics GROUP BY 1 ORDER BY 2 DESC",
        },
        "step_trace_time": {
            "rows computing_ns comm_not_overlapped_ns free_ns stage_ns": """SELECT count(*),
                            sum(compute_ns), sum(exposed_communication_ns), sum(free_ns), sum(stage_ns) FROM steps"""
        },
        "communication": {
            "total_ns tasks": "SELECT sum(dur_ns), count(*) FROM tasks WHERE kind = 'collective'",
            "top_name": "SELECT name || '@' || group_id, dur_ns FROM collectives ORDER BY 2 DESC",
            "steps": "SELECT DISTINCT step FROM collectives",
        },
        "operator_memory": {
            "rows no_release_time no_allocation_time": """SELECT count(*), count(*) - count(free_ns),
                            count(*) - count(alloc_ns) FROM allocations""",
            "largest": "SELECT name, size_bytes FROM allocations ORDER BY 2 DESC, id",
        },
        "memory_record": {},
    }
    for keys, sql in queries[path.parent.parent.name].items():
        first = rows(trace, sql)[0]
        got |= dict(zip(keys.split(), first, strict=True)) if " " in keys else {keys: list(first)}
    got = (
        {"rows": notes(trace, "read").get("rows"), "peak_allocated_reserved_bytes": peaks(trace)} | report(trace) | got
    )
    got["ops"] = dict(rows(trace, "SELECT kind, count(*) FROM collectives GROUP BY 1"))
    assert {key: got[key] for key in expected} == expected


@of_kind("run_info")
def test_run_info(path, expected):
    facts = read_info(Run(), Source(path, ""))
    facts |= {"level": facts.get("profiler_level"), "rank_id": facts.get("rank")}
    assert {key: str(facts.get(key)) for key in expected} == {key: str(value) for key, value in expected.items()}


@of_kind("memory_snapshot")
def test_snapshots(path, expected):
    trace = imported(path)
    (pool,) = report(trace)["pools"]
    history = history_of(trace)
    layout = history.layout(history.pools[0], len(history.events))
    first = history.pools_at(history.count_at(0))[0]
    action = history.events["action"]
    changes = np.select([action == MemoryAction.ALLOC, action == MemoryAction.FREE], [history.size, -history.size])
    actions = {text.split()[0]: count for text, count in notes(trace, "read").items() if text.endswith(" events")}
    assert expected["device0"] == {
        "segments": len(layout.reserved[0]),
        "blocks": len(layout.blocks) + len(layout.holes[0]),
        "reserved": pool["reserved_bytes"],
        "allocated": pool["allocated_bytes"],
        "requested": pool["requested_bytes"],
        "largest_free": pool["largest_free_bytes"],
        "events": sum(actions.values()),
        "actions": actions,
        "peak_requested": np.cumsum(changes).max(),
        "peak_reserved": pool["peak_reserved_bytes"],
        "initial_requested": first["requested_bytes"],
        "initial_reserved": first["reserved_bytes"],
    }
    assert (trace.value("SELECT count(time_ns) FROM memory_events") > 0) == ("forward" in path.name)


@needs_corpus
def test_what_if_on_real_snapshots_comes_near_the_other_allocators_peak():
    plain, emptied, expandable = (
        imported(file_of("memory_snapshot", f"npu-{n}")) for n in ("plain", "empty-cache", "expandable")
    )
    assert report(plain)["peak_allocated_bytes"] == 494000128
    assert report(plain, "caching")["peak_reserved_bytes"] == 551550976
    assert report(emptied, "expandable")["peak_reserved_bytes"] == pytest.approx(643825664, rel=0.1)
    assert report(expandable, "caching")["peak_reserved_bytes"] == pytest.approx(662700032, rel=0.1)


@of_kind("logs")
def test_logs(path, expected):
    found = dumps.dumps(imported(path), 50)
    assert len(found) == (0 if "no-fault" in str(path) else 1)
    first = found[0] if found else {"codes": [], "e_codes": [], "kernel": None, "out_of_memory": None, "devices": []}
    got = first | {"acl_codes": first["codes"], "distinct_faults": int(bool(first["kernel"]))}
    got |= {"torch_device": next(iter(first["devices"]), None), "e_codes": first["e_codes"]}
    expected = dict(expected)
    if "core_error" in expected:
        assert first["error_bits"] & (1 << 64) - 1 == int(expected.pop("core_error"), 0)
    if sizes := expected.pop("oom", None):
        oom = first["out_of_memory"] | {"request_bytes": first["out_of_memory"]["requested_bytes"]}
        oom["free_bytes"] = oom["device_free_bytes"]
        assert all(oom[f"{key}_bytes"] == parse_size(text) for key, text in sizes.items() if key != "device")
        assert (oom["verdict"], first["device"]) == ("fragmentation", sizes["device"])
    assert {key: got[key] for key in expected} == expected
    assert all("What to do" in dump_text.as_text(dump) for dump in found)


@of_kind("exception_dump")
def test_dump(path, expected):
    trace = imported(path)
    (dump,) = dumps.dumps(trace, 5)
    sizes = [[o["size_bytes"] for o in dump["operands"] if o["name"].startswith(side)] for side in ("in", "out")]
    assert [dump["stream"], dump["task"], *sizes] == [
        expected[key] for key in ("stream", "task", "input_sizes", "output_sizes")
    ]
    assert trace.value("SELECT end_ns FROM tasks") == expected["dump_time_us"] * 1000
    assert trace.plan_of(trace.task(1)).attrs["version"] == expected["version"]
    assert (
        path.stat().st_size
        == 8 + expected["header_bytes"] + sum(sizes[0])
        == 8 + expected["header_bytes"] + expected["payload_bytes"]
    )


@needs_corpus
def test_a_folder_counts_nothing_twice_and_joins_shapes_counters_and_stacks():
    trace = imported(profile_folder("mlp_ascend_pt", "mlp"))
    assert rows(trace, "SELECT count(*), sum(dur_ns), count(op_type) FROM tasks") == [(36, 174340, 35)]
    assert rows(trace, "SELECT shape FROM operands WHERE task_id = 1 AND name = 'in1'") == [("[1024, 1024]",)]
    assert trace.value("SELECT value FROM pmc_samples WHERE task_id = 1 AND metric = 'aic_mac_ratio'") == 0.279
    sql = (
        "SELECT DISTINCT s.name, c.name FROM tasks t JOIN spans s ON s.id = span_id JOIN api_calls c ON c.id = call_id"
    )
    assert sorted(rows(trace, sql)) == [("aclnnAddmm", "Node@launch"), ("aclnnGelu", "Node@launch")]
    assert trace.value("SELECT count(line) FROM tasks") == 35
    assert trace.value("SELECT count(*) FROM op_statistics") == 2


@needs_corpus
def test_a_folder_of_ranks_is_one_trace_of_two_devices():
    profile_folder("job/b_ascend_pt", "cnn-level1")
    profile_folder("job/a_ascend_pt", "cnn-level1-rank1")
    trace = imported("job")
    sql = "SELECT device, count(*), sum(kind = 'kernel'), count(op_type), sum(dur_ns) FROM tasks GROUP BY 1"
    assert rows(trace, sql) == [(0, 535, 187, 187, 241788248), (1, 535, 187, 187, 220354634)]
    assert rows(trace, "SELECT device, count(wait_ns), sum(dur_ns) FROM collectives GROUP BY 1") == [
        (0, 4, 105991876),
        (1, 4, 100375284),
    ]
    assert rows(trace, "SELECT process, rank, count(*) FROM tasks GROUP BY 1") == [(1, 0, 535), (2, 1, 535)]
    assert trace.import_notes() == []


@needs_corpus
@pytest.mark.parametrize(
    ("kind", "run"), [("trace_view", "cnn-level1"), ("profiler_db", "cnn-db-level1"), ("kineto", "alexnet")]
)
def test_each_kernel_leads_to_what_launched_it(kind, run):
    trace = imported(file_of(kind, run))
    sql = """SELECT count(*), count(call_id), count(span_id), count(line) FROM tasks
             WHERE kind = 'kernel' AND submit_ns <= start_ns"""
    count = 79 if kind == "kineto" else 187
    assert rows(trace, sql) == [(count, count, count, 0 if kind == "kineto" else 161)]
    first = trace.first_from(trace.task(1).moment_before, True, "t.stack_id NOT NULL AND t.span_id NOT NULL")
    assert kind == "kineto" or trace.site(first.stack_id).startswith("main.py:")
