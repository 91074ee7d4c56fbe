import csv
import json
from pathlib import Path

import pytest
from corpus import imported, rows
from formats import samples
from screens import app_for, drive
from support import batch, npudbg, refused

from npudbg.analysis import dumps
from npudbg.analysis.memory.report import report
from npudbg.trace.reader import Trace


def as_json(*arguments, **options):
    return json.loads(npudbg(*arguments, "--json", **options).stdout)


def test_commands_take_the_files_directly_and_convert_them_once(tmp_path):
    Path("odd.name").write_text(samples.SUMMARY)
    assert as_json("query", "odd.name", "SELECT count(*) AS n FROM tasks") == [{"n": 3}]
    (cached,) = (tmp_path.parent / f"{tmp_path.name}-cache").glob("npudbg/imports/*")
    inode = cached.stat().st_ino
    assert batch("odd.name", "step")[0]["task_id"] == 1
    assert cached.stat().st_ino == inode
    assert "needs a recorded run" in refused("replay", "odd.name")
    assert [path.name for path in tmp_path.iterdir()] == ["odd.name"]
    npudbg("import", "odd.name", "-o", "out.db")
    assert "exists" in refused("import", "odd.name", "-o", "out.db")


def test_a_log_on_stdin_merges_ranks_and_puts_the_first_cause_first():
    waited = "[rank0]: RuntimeError: NPU function error: call failed, error code is 507046\n"
    (first, second) = as_json("dump", "-", input=waited + samples.LOG * 2)["dumps"]
    assert [first[key] for key in ("code", "device", "stream", "task", "kernel")] == [507035, 1, 2, 6, "Gather/a-b"]
    assert (second["code"], second["role"], second["ranks"]) == (507046, "consequence", [0])
    assert "global address that is out of range" in " ".join(first["explanations"])


@pytest.mark.parametrize(
    ("allocated", "reserved", "verdict"), [(40, 58, "fragmentation"), (57, 58, "capacity"), (10, 11, "external")]
)
def test_an_out_of_memory_message_gets_a_verdict(allocated, reserved, verdict):
    Path("log").write_text(
        f"NPU out of memory. Tried to allocate 3.00 GiB (NPU 0; 61.00 GiB total capacity; {allocated}.00 GiB already "
        f"allocated; {allocated}.00 GiB current active; 512.00 MiB free; {reserved}.00 GiB reserved in total"
    )
    assert [oom["verdict"] for oom in report(imported("log"))["ooms"]] == [verdict]


def test_a_dump_joins_its_log_and_opens_in_the_inspector():
    Path("plog.log").write_text(samples.LOG)
    Path("exception_info.2.6.1736408883704643").write_bytes(samples.dump())
    trace = imported(".")
    (dump,) = dumps.dumps(trace, 5)
    assert (dump["code"], dump["task_id"], dump["operands"][0]["first_values"]) == (507035, 1, [1, 200, 3, 4])
    assert batch(trace.path, "goto 1", "print in0")[1]["values"] == [[1, 200], [3, 4]]

    async def script(ui):
        assert "Gather/a-b failed" in ui.text
        await ui.press("x")
        assert "float16" in ui.text
        assert "0.5" in ui.text

    drive(app_for(trace.path), script)


def test_a_snapshot_that_starts_mid_run_gets_its_verdict_and_its_screen():
    Path("snapshot").write_bytes(samples.snapshot())
    trace = imported("snapshot")
    (oom,) = report(trace)["ooms"]
    (pool,) = report(trace)["pools"]
    assert (oom["verdict"], oom["device"], oom["largest_free_bytes"]) == ("fragmentation", 1, 9 << 20)
    assert (pool["reserved_bytes"], pool["allocated_bytes"], pool["free_bytes"]) == (20 << 20, 0, 18 << 20)
    assert "fragmentation" in dumps.dumps(trace, 1)[0]["message"]

    async def script(ui):
        assert "Memory at event 4" in ui.text
        await ui.press("P")
        assert "Memory at event 1" in ui.text
        assert "11 MiB" in ui.text

    drive(app_for(trace.path), script)


@pytest.mark.parametrize("kind", ["chrome", "op-summary"])
@pytest.mark.parametrize("source", ["simulated", "summary", "timeline"])
def test_exports_come_back_the_same(demo, kind, source):
    Path("summary").write_text(samples.SUMMARY)
    Path("timeline").write_bytes(samples.timeline())
    original = imported(source).path if source != "simulated" else demo("serve")
    npudbg("export", original, "--format", kind, "-o", "out")
    kinds = "" if kind == "chrome" else "WHERE kind IN ('kernel', 'collective')"
    line = ", line" if kind == "chrome" else ""
    statements = [
        f"""SELECT t.name, kind, op_type, stream, hardware_id, start_ns - min(start_ns) OVER (), dur_ns
            {line} FROM tasks t {kinds} ORDER BY start_ns, t.name""",
        "SELECT t.name, o.name, dtype, shape FROM operands o JOIN tasks t ON id = task_id WHERE op_type NOT NULL",
        "SELECT name, metric, value FROM pmc_samples JOIN tasks ON id = task_id",
        "SELECT value FROM meta WHERE key = 'source'",
    ]
    if kind == "chrome":
        statements.append("SELECT name, series, value FROM counters WHERE series != 'allocated'")
    with imported("out") as again, Trace(original) as first:
        for sql in statements:
            assert sorted(rows(again, sql), key=str) == sorted(rows(first, sql), key=str), sql
    if kind == "chrome":
        times = [event["ts"] for event in json.loads(Path("out").read_text())["traceEvents"] if "ts" in event]
        assert 0 <= min(times) <= max(times) < 10**7
    else:
        with Path("out").open() as file:
            assert not any(cell.startswith("=") for row in csv.reader(file) for cell in row)
