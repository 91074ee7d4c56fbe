"""Runs that are killed or lose their disk."""

import os
import random
import resource
import shutil
import signal
import subprocess
import time

import pytest
from support import DEPTH, NPUDBG, batch, npudbg, sql, write_program

ENDLESS = """
import os
x = upload(np.ones(4, np.float32))
for count in range(2, 10**9):
    launch("Add", [x, x], x, s1)
    if count % 20 == 0:
        print(os.getpid(), count, time.time(), flush=True)
        time.sleep(0.002)
"""


def status_of(trace):
    assert sql(trace, "PRAGMA integrity_check") == [("ok",)]
    return sql(trace, "SELECT value FROM meta WHERE key = 'status'")[0][0]


@pytest.mark.parametrize("seed", range(DEPTH))
@pytest.mark.parametrize("victim", ["program", "npudbg", "both", "segfault"])
def test_a_kill_at_any_moment_leaves_all_but_the_last_second(tmp_path, victim, seed):
    with open("printed", "w") as printed:
        command = [NPUDBG, "run", write_program(tmp_path, ENDLESS)]
        process = subprocess.Popen(command, stdout=printed, stderr=subprocess.DEVNULL, start_new_session=True)
    while not (tmp_path / "printed").read_text().count("\n"):
        time.sleep(0.02)
    time.sleep(1 + random.Random(f"{victim}{seed}").random() / 2)
    child = int((tmp_path / "printed").read_text().split()[0])
    killed_at = time.time()
    os.kill(
        {"npudbg": process.pid, "both": -process.pid}.get(victim, child), 11 if victim == "segfault" else signal.SIGKILL
    )
    process.wait(60)
    rows = [row.split() for row in (tmp_path / "printed").read_text().split("\n")[:-1]]
    due = max(int(count) for _, count, at in rows if float(at) < killed_at - 1)
    assert status_of("prog.db") == "interrupted" and sql("prog.db", "SELECT count(*) FROM tasks")[0][0] >= due
    assert batch("prog.db", f"goto {due // 2}")[0]["task_id"] == due // 2


def test_a_full_disk_stops_the_recording_and_keeps_what_was_written(tmp_path):
    source = """
        for step in range(40):
            upload(np.random.default_rng(step).random(1 << 18, np.float32))
            time.sleep(0.5 * (step == 2))
        print("went on")
    """

    def limit():  # The record buffer is a file too, of 16 MiB.
        resource.setrlimit(resource.RLIMIT_FSIZE, (17 << 20, 17 << 20))

    done = npudbg("run", write_program(tmp_path, source), preexec_fn=limit, status=2)
    assert done.stdout == "went on\n" and "stopped" in done.stderr and "Free some space" in done.stderr
    assert status_of("prog.db") == "interrupted" and 3 <= sql("prog.db", "SELECT count(*) FROM tasks")[0][0] < 40


def test_a_finished_trace_is_one_file_that_opens_from_a_read_only_folder(demo, tmp_path):
    folder = tmp_path / "shelf"
    folder.mkdir()
    trace = shutil.copy(demo("bad-index"), folder)
    before = os.stat(trace).st_mtime_ns, os.stat(folder).st_mtime_ns
    os.chmod(trace, 0o444)
    folder.chmod(0o555)
    try:
        assert batch(trace, "break error", "continue")[1]["task_id"] == 9 and npudbg("replay", trace).stdout
    finally:
        folder.chmod(0o755)
    assert (os.stat(trace).st_mtime_ns, os.stat(folder).st_mtime_ns) == before  # Root could have written there.


def test_sigterm_does_not_wait_for_all_queued_work(tmp_path):
    source = """
        import os, signal
        x = upload(np.zeros((4096, 4096), np.float32))
        y = upload(np.zeros((4096, 4096), np.float32))
        for _ in range(1000):
            launch("MatMul", [x, x], y, s1)
        os.kill(os.getpid(), signal.SIGTERM)
    """
    npudbg("run", "-o", "t.db", write_program(tmp_path, source), status=128 + signal.SIGTERM)
    assert status_of("t.db") == "interrupted"
    assert sql("t.db", "SELECT count(*) > 500 FROM tasks WHERE status = 'pending'") == [(1,)]
