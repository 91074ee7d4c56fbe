import contextlib
import os
import pty
import signal
import subprocess
import sys
import time

import pytest
from support import NPUDBG, ROOT, batch, is_running, line_of, npudbg, record, refused, sql, write_program

INFERENCE = ROOT / "tests/programs/inference.py"
FIVE_TASKS = """
x = upload(np.ones(4, np.float32))
for _ in range(4):
    launch("Add", [x, x], x, s1)
"""


def everything(trace):
    views = [name for (name,) in sql(trace, "SELECT name FROM sqlite_master WHERE type = 'view'")]
    return {view: sql(trace, f"SELECT * FROM {view}") for view in views}


def test_a_threaded_inference_script_matches_numpy_repeats_and_can_be_stepped():
    assert [npudbg("run", INFERENCE).stdout for _ in range(2)] == ["matches NumPy\n"] * 2
    assert everything("inference.db") == everything("inference-2.db")
    assert sorted(os.listdir()) == ["inference-2.db", "inference.db"]
    order = [task_id for (task_id,) in sql("inference.db", "SELECT id FROM tasks ORDER BY end_ns, id")]
    replies = batch("inference.db", *["step"] * len(order), *["reverse-step"] * len(order))
    assert [reply["task_id"] for reply in replies] == [*order, *order[-2::-1], None]
    assert sql("inference.db", "SELECT DISTINCT line FROM tasks WHERE kind = 'kernel'") == [
        (line_of(INFERENCE, "execute_v2"),)
    ]
    assert sql("inference.db", "SELECT count(DISTINCT task_id) FROM pmc_samples WHERE metric = 'aic_mac_ratio'") == [
        (6,)
    ]


def test_the_same_script_without_its_sync_reads_stale_data():
    assert npudbg("run", INFERENCE, "--no-sync").stdout == "stale\n"


def test_the_program_runs_as_under_python(tmp_path):
    (tmp_path / "src").mkdir()
    source = """
        import os, sys, beside
        print(__name__, __file__, sys.argv, sys.path[0], os.getcwd(), input(), end="\\r\\0")
        raise KeyError("没有")
    """
    write_program(tmp_path / "src", "", "beside.py", "")
    write_program(tmp_path / "src", source, prelude="")
    arguments = ["src/prog.py", "--chip", "-o", "a b"]
    plain = subprocess.run([sys.executable, *arguments], input="in", capture_output=True, text=True)
    ours = npudbg("run", *arguments, input="in", status=1)
    assert ours.stdout == plain.stdout and ours.stderr.startswith(plain.stderr)


def test_acl_is_not_importable_outside_a_run():
    assert b"ModuleNotFoundError" in subprocess.run([sys.executable, "-c", "import acl"], capture_output=True).stderr


@pytest.mark.parametrize(
    ("ending", "status"), [("", 0), ("sys.exit(7)", 7), ("1 / 0", 1), ("raise KeyboardInterrupt", 130)]
)
def test_no_ending_loses_a_task(tmp_path, ending, status):
    trace, _ = record(tmp_path, FIVE_TASKS + ending, status=status)
    assert sql(trace, "SELECT status, count(*) FROM tasks") == [("ok", 5)]
    assert sql(trace, "SELECT value FROM meta WHERE key = 'status'") == [
        ("interrupted" if status == 130 else "complete",)
    ]


def test_finalisers_exit_handlers_and_other_threads_are_recorded(tmp_path):
    source = """
        import atexit
        class Resource:
            def __del__(self):
                print("del", acl.rt.reset_device(0))
        resource = Resource()
        atexit.register(lambda: print("atexit", acl.rt.destroy_stream(s1)))
        threading.Thread(target=lambda: (time.sleep(0.001), print("late", acl.get_soc_name()))).start()
        threading.Thread(target=list, args=(iter(acl.rt.get_run_mode, None),), daemon=True).start()
    """
    trace, done = record(tmp_path, source)
    assert done.stdout == "late Ascend910B3\natexit 0\ndel 0\n"
    assert sql(trace, "SELECT name FROM api_calls WHERE thread = 0 ORDER BY id DESC LIMIT 1") == [
        ("acl.rt.reset_device",)
    ]


def start(tmp_path, ending):
    program = write_program(tmp_path, FIVE_TASKS + f"import os; print(os.getpid(), flush=True)\n{ending}")
    process = subprocess.Popen(
        [NPUDBG, "run", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE, start_new_session=True
    )
    return process, int(process.stdout.readline())


@pytest.mark.parametrize("ending", ["time.sleep(60)", "while True: acl.rt.get_device()"])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_loses_nothing(tmp_path, number, send, ending):
    process, _ = start(tmp_path, ending)
    send(process.pid, number)
    assert process.wait(60) == 128 + number
    assert sql("prog.db", "SELECT count(*) FROM tasks") == [(5,)]
    assert sql("prog.db", "SELECT value FROM meta WHERE key = 'status'") == [("interrupted",)]


def test_a_segfault_keeps_what_was_submitted(tmp_path):
    trace, done = record(tmp_path, FIVE_TASKS + "import ctypes; ctypes.string_at(8)", status=128 + signal.SIGSEGV)
    assert sql(trace, "SELECT status FROM tasks WHERE kind = 'kernel'") == [("pending",)] * 4
    assert "signal 11" in done.stderr


def test_a_growing_trace_can_be_read_but_not_shared_and_the_child_dies_with_npudbg(tmp_path):
    process, child = start(tmp_path, "time.sleep(60)")
    while sql("prog.db", "SELECT count(*) FROM tasks") != [(5,)]:
        time.sleep(0.05)
    assert "Another run is writing" in refused("run", "-o", "prog.db", "--force", "prog.py")
    process.kill()
    process.communicate(timeout=60)
    assert not is_running(child) or time.sleep(1) or not is_running(child)
    assert sql("prog.db", "SELECT value FROM meta WHERE key = 'status'") == [("interrupted",)]
    assert sql("prog.db", "PRAGMA integrity_check") == [("ok",)]


def test_a_deadlock_ends_the_run_with_its_chain(tmp_path):
    source = """
        acl.rt.stream_wait_event(s1, check(acl.rt.create_event_with_flag(1)))
        acl.rt.synchronize_stream(s1)
    """
    trace, done = record(tmp_path, source, status=1)
    assert "waits at prog.py:8 for stream 1" in done.stderr
    assert sql(trace, "SELECT status, end_ns FROM tasks") == [("pending", None)]
    assert sql(trace, "SELECT end_ns, result FROM api_calls WHERE name LIKE '%synchronize%'") == [(None, None)]


def test_a_huge_card_costs_only_what_is_touched(tmp_path):
    source = """
        import resource
        big = check(acl.rt.malloc(60 << 30, 0))
        check(acl.rt.memset(big + (59 << 30), 8, 1, 8))
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (1024 if sys.platform == "darwin" else 1))
    """
    assert int(record(tmp_path, source)[1].stdout) < 1 << 20


def test_progress_shows_on_a_terminal_and_leaves_stdout_alone(tmp_path):
    leader, follower = pty.openpty()
    program = write_program(tmp_path, FIVE_TASKS + "time.sleep(1); print('mine')")
    done = subprocess.run(
        [NPUDBG, "run", program], stdout=subprocess.PIPE, stderr=follower, env=os.environ | {"TERM": "xterm"}
    )
    os.close(follower)
    shown = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(leader, 4096):
            shown += chunk
    assert done.stdout == b"mine\n" and b"recording prog.db: " in shown and b"\x1b[r" in shown


def test_bad_usage_gets_one_message_and_touches_nothing(tmp_path):
    program = write_program(tmp_path, "")
    (tmp_path / "old.db").write_text("precious")
    assert "does not exist" in refused("run", "none.py")
    assert "Did you mean Ascend910B3?" in refused("run", "--chip", "Ascend910b33", program)
    assert "--force" in refused("run", "-o", "old.db", program)
    assert "program itself" in refused("run", "-o", program, "--force", program)
    assert "Cannot write" in refused("run", "-o", "no/such.db", program)
    assert "not a size" in refused("run", "--hbm", "big", program)
    assert "0 devices" in refused("run", "--devices", "0", program)
    assert "no kind of fault" in refused("run", "--inject", "eec@task=1", program)
    assert "--help" in refused("run", "--nope", program)
    assert sorted(os.listdir()) == ["old.db", "prog.py"] and (tmp_path / "old.db").read_text() == "precious"


def test_torch_npu_without_pytorch_says_what_to_install(tmp_path):
    _, done = record(tmp_path, "sys.modules['torch'] = None\nimport torch_npu", status=1)
    assert "pip install 'torch==2.13.*'" in done.stderr
