import json
import shutil
import sqlite3
import threading
from contextlib import closing

import pytest
from random_programs import random_program
from support import ROOT, batch, npudbg, ok, record, refused, sql

from npudbg.demos import DEMOS
from npudbg.replay.replaying import replay
from npudbg.runtime import Buffer, Stream
from npudbg.trace.reader import Trace


def replayed(*arguments, status=0):
    return json.loads(npudbg("replay", "--json", *arguments, status=status).stdout)


def tampered(trace, *statements):
    shutil.copy(trace, "tampered.db")
    with closing(sqlite3.connect("tampered.db")) as db, db:
        for statement in statements:
            db.execute(statement)
    return "tampered.db"


SLOW_DEMOS = ("rank-hang", "rank-hang-fixed", "paged-serving-fixed", "record-stream-fixed")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_DEMOS)) for name in DEMOS]
)
def test_every_demo_replays_identically(demo, name):
    result = replayed(demo(name), "-o", "again.db")
    assert (result["identical"], result["first_difference"]) == (True, None)
    assert result["codes"] == [code for (code,) in sql(demo(name), "SELECT code FROM errors")]
    # Its ranks are ended inside a call, so the trace does not say what that call had freed before it waited.
    views = (
        ("tasks", "api_calls", "errors") if name == "rank-hang" else ("tasks", "api_calls", "memory_events", "errors")
    )
    for view in views:
        columns = [row[1] for row in sql("again.db", f"PRAGMA table_info({view})") if not row[1].endswith("stack_id")]
        statement = f"SELECT {','.join(columns)} FROM {view}" + " WHERE result NOT NULL" * (view == "api_calls")
        assert sql("again.db", statement) == sql(demo(name), statement)
    statement = "SELECT kind, severity, line FROM findings WHERE kind != 'device-fault' ORDER BY 1, 3"
    assert sql("again.db", statement) == sql(demo(name), statement)


@pytest.mark.parametrize("seed", range(6))
def test_random_racy_programs_replay_identically(boot, seed):
    card = boot(seed=seed % 3)
    random_program(card, seed, 200)
    with Trace(card.finish()) as trace:
        assert replay(trace)["first_difference"] is None


THREADED = """
context, running = check(acl.rt.get_context()), True
def serve(_):
    acl.rt.set_context(context)
    while running:
        acl.rt.process_report(50)
thread = check(acl.util.start_thread(serve, 0))
x, y, event = upload(np.ones(4, np.float32)), upload(np.ones(4, np.float32)), check(acl.rt.create_event())
for stream in (s1, s2):
    check(acl.rt.subscribe_report(thread, stream))
for _ in range(3):
    for stream, tensor in ((s1, x), (s2, y)):
        launch("Add", [tensor, tensor], tensor, stream)
        check(acl.rt.launch_callback(download, tensor, 1, stream))
    time.sleep(0.001)
check(acl.rt.record_event(event, s1))
while acl.rt.query_event_status(event)[0] == 0 or acl.rt.stream_query(s2)[0]:
    pass
print(download(x)[0] + download(y)[0])
running = False
check(acl.util.stop_thread(thread))
"""


@pytest.mark.parametrize("options", [(), ("--seed", "1"), ("--seed", "5"), ("--chip", "310B4")])
def test_correct_threaded_programs_agree_under_any_schedule_and_chip(tmp_path, options):
    npudbg("run", "-o", "inference.db", ROOT / "tests/programs/inference.py")
    for trace in ("inference.db", record(tmp_path, THREADED)[0]):
        result = replayed(trace, *options, "-o", "again.db", "--force")
        assert result["identical"] and ("times" in result["compared"]) == (not options)
        assert (sql("again.db", "SELECT end_ns FROM tasks") == sql(trace, "SELECT end_ns FROM tasks")) == (not options)
        assert replayed("again.db")["identical"]


def test_another_seed_exposes_a_race(tmp_path):
    source = """
        table, out = upload(np.ones((2, 2), np.float32)), Tensor((1, 2), np.float32)
        ids = upload(np.full(1, 9, np.int32))
        check(acl.rt.memset_async(ids.ptr, 4, 0, 4, s1))
        launch("Gather", [table, ids], out, s2)
    """
    with Trace(record(tmp_path, source)[0]) as trace:
        results = [replay(trace, seed) for seed in range(12)]
    assert results[0]["identical"] and {tuple(result["codes"]) for result in results} == {(), (507035,)}
    assert all(result["first_difference"]["task_id"] == 4 for result in results if result["codes"])


@pytest.mark.parametrize(
    ("statement", "kind", "task_id"),
    [
        ("UPDATE _task SET end_ns = end_ns + 1 WHERE id = 5", "time", 5),
        ("UPDATE _task SET digest = digest - 1 WHERE id = 6", "output", 6),
        (
            "UPDATE _blob SET data = zeroblob(32) WHERE id = (SELECT blob_id FROM _task_data WHERE task_id = 3)",
            "output",
            3,
        ),
        ("UPDATE _plan SET op_type = 'Tanh' WHERE op_type = 'Relu'", "output", 6),
        ("UPDATE _error SET code = 507015", "code", 9),
        ("DELETE FROM _task WHERE id = 17", "task", 17),
        ("UPDATE _call SET result = 0 WHERE result = 507035", "code", None),
    ],
)
def test_a_tampered_trace_is_reported_as_different(demo, statement, kind, task_id):
    result = replayed(tampered(demo("bad-index"), statement), status=1)
    assert (result["identical"], result["first_difference"]["kind"], result["first_difference"]["task_id"]) == (
        False,
        kind,
        task_id,
    )


def test_last_bits_from_another_machine_are_reported_as_such(demo):
    elsewhere = "UPDATE _meta SET value = 'other' WHERE key = 'arithmetic'"
    path = tampered(
        demo("bad-index"), elsewhere, "UPDATE _task SET digest = 1, magnitude = magnitude + 1000 WHERE id = 5"
    )
    assert replayed(path, status=1)["first_difference"]["kind"] == "rounding"
    assert "last bits" in batch(path, "goto 5", "print out0")[1]["note"]
    path = tampered(demo("bad-index"), elsewhere, "UPDATE _task SET digest = 1, magnitude = magnitude / 2 WHERE id = 5")
    assert replayed(path, status=1)["first_difference"]["kind"] == "output"


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE _operation SET name = 'os.system', arguments = '[\"touch ran\"]' WHERE id = 3",
        "UPDATE _operation SET arguments = '[{}, \"x\"]' WHERE id = 3",
        "UPDATE _plan SET op_type = '__import__(\"os\").system(\"touch ran\")' WHERE op_type = 'Relu'",
        "UPDATE _operand SET shape = '[-5]'",
        "UPDATE _meta SET value = '{' WHERE key = 'options'",
    ],
)
def test_nothing_in_a_trace_runs_as_code(demo, tmp_path, statement):
    assert "damaged trace" in refused("replay", tampered(demo("bad-index"), statement))
    assert not (tmp_path / "ran").exists()


def test_a_replay_needs_no_program_and_keeps_the_stored_costs(tmp_path):
    trace, _ = record(tmp_path, "x = upload(np.ones(4, np.float32)); launch('Add', [x, x], x, s1)")
    (tmp_path / "prog.py").unlink()
    path = tampered(
        trace,
        "UPDATE _plan SET base_ns = base_ns + 7 WHERE op_type = 'Add'",
        "UPDATE _task SET end_ns = end_ns + 7 WHERE id = 2",
    )
    assert replayed(path, "-o", "again.db")["identical"]
    assert "launch('Add'" in npudbg("open", "--batch", "-ex", "goto 2", "-ex", "bt", "again.db").stdout


def test_missing_data_is_left_out_of_the_comparison_and_of_the_new_trace(tmp_path):
    trace, _ = record(tmp_path, "x = upload(np.ones(4, np.float32)); launch('Add', [x, x], x, s1)", "--max-data", "0")
    assert replayed(trace, "-o", "again.db")["outputs_not_compared"] == 2
    assert batch("again.db", "goto 2", "print out0")[1]["values"] is None


NOISE = """
noise = upload(np.random.default_rng(0).standard_normal(1 << 18, np.float32))
table, ids, out = upload(np.ones((4, 2), np.float32)), upload(np.array([1], np.int32)), Tensor((1, 2), np.float32)
for _ in range(50):
    acl.rt.create_event()
    launch("Tanh", [noise], noise, s2)
"""


@pytest.mark.parametrize(
    ("ending", "options", "kept"),
    [
        ("launch('Add', [ids, ids], ids, s1); launch('Mul', [ids, ids], ids, s1)", (), 5),
        (
            "launch('Add', [ids, ids], ids, s2); launch('Mul', [ids, ids], ids, s2); acl.rt.synchronize_stream(s2)",
            (),
            5,
        ),
        (
            "e = check(acl.rt.create_event()); [launch(op, [ids, ids], ids, s2) for op in ('Add', 'Mul')]\n"
            "acl.rt.record_event(e, s2); acl.rt.stream_wait_event(s1, e)",
            (),
            7,
        ),
        ("pass", ("--inject", "ecc@op=Gather"), 3),
    ],
)
def test_minimize_keeps_only_what_the_failure_needs(tmp_path, ending, options, kept):
    source = f"{NOISE}{ending}\nlaunch('Gather', [table, ids], out, s1)\nacl.rt.synchronize_stream(s1)"
    trace, _ = record(tmp_path, source, *options)
    result = replayed(trace, "--minimize", "-o", "small.db")
    assert result["still_fails"] and result["tasks"] <= kept
    assert (tmp_path / "small.db").stat().st_size < trace.stat().st_size / 3
    assert replayed("small.db")["codes"] == [507054 if options else 507035]
    assert sql("small.db", "SELECT line FROM errors") == sql(trace, "SELECT line FROM errors")


def test_replay_refuses_what_would_lose_a_file(demo):
    assert "no device fault" in refused("replay", demo("nan"), "--minimize", "-o", "small.db")
    assert "needs -o" in refused("replay", demo("bad-index"), "--minimize")
    assert "is the trace that is replayed" in refused("replay", demo("nan"), "-o", demo("nan"), "--force")


def test_runs_that_were_cut_off_or_lack_data_are_not_called_different(tmp_path):
    cut_off = "x = upload(np.ones(4, np.float32)); launch('Add', [x, x], x, s1); import os; os._exit(0)"
    assert replayed(record(tmp_path, cut_off)[0])["identical"]
    bad = "x = upload(np.array([9], np.int32)); launch('Gather', [x, x], x, s1)"
    without_data = replayed(record(tmp_path, bad, "--max-data", "0")[0])
    assert without_data["codes"] == [507035]  # A fault's operands are kept whatever the budget.
    assert without_data["outputs_not_compared"] == 1


def test_a_memset_of_managed_memory_keeps_its_own_time(card):
    with Buffer(256, managed=True) as buffer, Stream() as stream:
        stream.memset(buffer, 2)
    with Trace(card.finish()) as trace:
        assert replay(trace)["identical"]


def test_short_threads_are_replayed_one_after_the_other(card):
    context = ok(card.rt.get_context())
    stream = card.stream()

    def work():
        ok(card.rt.set_context(context))
        card.slow(stream, 1 << 16)
        ok(card.rt.synchronize_stream(stream))

    for _ in range(400):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    before = threading.active_count()
    alive = []
    with Trace(card.finish()) as trace:
        assert replay(trace, progress=lambda *_: alive.append(threading.active_count() - before))["identical"]
    assert max(alive) < 20


@pytest.mark.parametrize("name", ["serve", "data-parallel", "poisoned-request", "bad-index", "hang"])
def test_a_replay_that_reads_little_ahead_and_forgets_early_is_the_same(demo, monkeypatch, name):
    monkeypatch.setattr("npudbg.replay.order.CALLS_AHEAD", 4)
    monkeypatch.setattr("npudbg.replay.rows_of_calls._FEWEST_CALLS_FORGOTTEN", 1)
    with Trace(demo(name)) as trace:
        assert replay(trace)["first_difference"] is None
        assert replay(trace, seed=3)["tasks"] > 0
