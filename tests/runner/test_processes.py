"""The processes that a program starts use its engine, and a client can do all that a lone program can."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from jobs import as_client, as_json, errors_of
from support import NPUDBG, PRELUDE, is_running, line_of, npudbg, sql, write_program

from npudbg.demos import DEMOS

PROGRAM = """
import multiprocessing, os, subprocess, sys
import acl
import numpy as np
from npudbg.demos.pyacl_kit import Tensor, check, download, launch, upload

def work(op):
    check(acl.init()); check(acl.rt.set_device(0))
    x = upload(np.full(4, 3, np.float32))
    launch(op, [x, x], x, 0)
    if op != "Sub":
        check(acl.rt.synchronize_stream(0))
    print(op, download(x)[0], flush=True)
    return x

if __name__ == "__main__" and sys.argv[1] == "Mul":
    work("Mul")
elif __name__ == "__main__":
    mine = work("Add")
    if sys.argv[1] == "subprocess":
        subprocess.run([sys.executable, __file__, "Mul"], check=True)
    else:
        for target, arguments in ((os.getpid, ()), (work, ("Mul",)), (work, ("Sub",))):
            process = multiprocessing.get_context(sys.argv[1]).Process(target=target, args=arguments)
            process.start(); process.join()
    print("kept", download(mine)[0])
"""
ROWS = (
    "SELECT id, device, stream, kind, name, submit_ns, start_ns, end_ns, status, line FROM tasks",
    "SELECT name, thread, start_ns, end_ns, result, line FROM api_calls WHERE name NOT GLOB '([ep]*'",
    "SELECT kind, severity, line FROM findings ORDER BY 1, 2, 3",
    "SELECT digest FROM _task",
)


@pytest.mark.parametrize("how", ["fork", "spawn", "subprocess"])
def test_the_processes_that_use_a_device_share_one_trace(tmp_path, how):
    program = write_program(tmp_path, PROGRAM, prelude="")
    done = npudbg("check", "--json", "-o", "run.db", program, how, status=int(how != "subprocess"))
    ops = ["Add", "Mul", "Sub"][: 2 if how == "subprocess" else 3]
    assert "Add 6.0\nMul 9.0\n" in done.stderr
    assert "kept 6.0\n" in done.stderr
    assert sql("run.db", "SELECT process, op_type FROM tasks WHERE kind = 'kernel'") == list(enumerate(ops, 1))
    assert sql("run.db", "SELECT exit_code FROM processes") == [(0,)] * len(ops)
    assert [found["process"] for found in errors_of(as_json("check", "run.db", status=None))] == [3] * ("Sub" in ops)
    assert sorted(os.listdir()) == ["prog.py", "run.db"]
    assert as_json("replay", "run.db")["identical"]


def test_a_worker_that_is_killed_is_on_record(tmp_path):
    source = "import os, signal\nif os.fork() == 0:\n    print(os.getpid(), flush=True); acl.rt.set_device(0)\n"
    program = write_program(tmp_path, source + "    os.kill(os.getpid(), signal.SIGKILL)\nos.wait()")
    done = npudbg("run", "-o", "run.db", program)
    assert not is_running(int(done.stdout))
    assert "Process 2 was killed by signal 9 (SIGKILL)." in done.stderr
    assert sql("run.db", "SELECT exit_code FROM processes") == [(0,), (137,)]


@pytest.mark.parametrize("name", ["refill", "poisoned-request"])
def test_a_demo_has_the_same_rows_as_a_client(demo, name):
    described = DEMOS[name]
    options = ["--chip", described.chip, "--devices", described.devices]
    npudbg("run", "-o", "client.db", *options, as_client("."), described.path, *described.arguments, status=None)
    for statement in ROWS:
        assert sql("client.db", statement) == sql(demo(name), statement)


HOST_SIDE = """
import ctypes, os, queue, warnings
warnings.simplefilter("ignore")
values = np.arange(1 << 18, dtype=np.float32)
x = upload(values)
raw = (ctypes.c_float * 4)()
check(acl.rt.memcpy(ctypes.addressof(raw), 16, x.ptr + 16, 16, 2))
print("raw", list(raw))
rows = np.full((2, 4), -1, np.float32)
check(acl.rt.memcpy2d(acl.util.numpy_to_ptr(rows), 16, x.ptr, 8, 8, 2, 2))
print("pitched", rows.tolist())
print("refused", acl.rt.memcpy(8, 16, x.ptr, 16, 2), acl.rt.memcpy(ctypes.addressof(raw), 64, x.ptr, 64, 2))
print("whole", np.array_equal(download(x), values))
pinned = check(acl.rt.malloc_host(16))
check(acl.rt.memcpy(pinned, 16, x.ptr, 16, 2))
print("pinned", acl.util.ptr_to_numpy(pinned, (4,), 11).tolist(), ctypes.string_at(pinned + 4, 4).hex())

os.mkdir("elsewhere"); os.chdir("elsewhere")
open("acl.json", "w").write("{}")
print("relative", acl.finalize(), acl.init("acl.json"))
os.remove("acl.json"); os.rmdir("../elsewhere")

heard, inbox, context = [], queue.Queue(), check(acl.rt.get_context())
def report():
    check(acl.rt.set_context(context))
    check(acl.rt.process_report(-1))
    launch("Add", [x, x], inbox.get(), s2)
    check(acl.rt.synchronize_stream(s2))
thread = threading.Thread(target=report)
thread.start()
check(acl.rt.subscribe_report(thread.ident, s1))
check(acl.rt.launch_callback(lambda given: given.append("called"), heard, 1, s1))
launch("Add", [x, x], x, s1)
check(acl.rt.synchronize_stream(s1))
time.sleep(0.001)
inbox.put(x)
thread.join()
print("threads", heard, download(x)[1])
"""


def test_a_client_reaches_its_own_memory_files_and_threads_as_a_lone_program_does(tmp_path):
    program = write_program(tmp_path, HOST_SIDE)
    alone = npudbg("run", "-o", "alone.db", program).stdout
    assert "raw [4.0, 5.0, 6.0, 7.0]\npitched [[0.0, 1.0, -1.0, -1.0], [2.0, 3.0, -1.0, -1.0]]\n" in alone
    assert "threads ['called'] 4.0" in alone
    assert npudbg("run", "-o", "client.db", as_client("."), program).stdout == alone
    for statement in ROWS:
        assert sql("client.db", statement) == sql("alone.db", statement)
    assert npudbg("logs", "--process", 2, "client.db").stdout == alone


def test_a_cycle_of_a_clients_locks_is_a_deadlock(tmp_path):
    source = """
        one, two = threading.Lock(), threading.Lock()
        def other():
            with two:
                time.sleep(0.001)
                one.acquire()
        with one:
            threading.Thread(target=other, name="other").start()
            time.sleep(0.0005)
            two.acquire()  # here
    """
    program = write_program(tmp_path, source)
    [found] = errors_of(as_json("check", as_client("."), program, status=1))
    assert found["kind"] == "deadlock"
    assert f"prog.py:{line_of(program, '# here')} for a lock that the thread 'other' holds" in found["message"]


def test_a_signal_reaches_a_client_that_waits_in_the_runtime(tmp_path):
    source = """
        import os
        try:
            print(os.getpid(), flush=True)
            time.sleep(100)
        except KeyboardInterrupt:
            print(download(upload(np.full(1, 7, np.int32)))[0])
    """
    command = [NPUDBG, "run", as_client("."), write_program(tmp_path, source)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        pid = int(process.stdout.readline())
        time.sleep(0.1)
        os.kill(pid, signal.SIGINT)
        assert process.communicate(timeout=30)[0] == "7\n"


STARVING = """
import multiprocessing
def hold(held, done):
    check(acl.rt.set_device(0)); check(acl.rt.malloc(40 << 20, 0))
    held.set(); done.wait()
held, done = multiprocessing.Event(), multiprocessing.Event()
other = multiprocessing.Process(target=hold, args=(held, done))
other.start(); held.wait()
print(acl.rt.malloc(40 << 20, 0)[1])
done.set(); other.join()
print(acl.rt.malloc(40 << 20, 0)[1])
"""


def test_a_process_can_starve_another_until_it_ends(tmp_path):
    done = npudbg("run", "-o", "run.db", "--hbm", "64MiB", write_program(tmp_path, STARVING))
    assert done.stdout == "207001\n0\n"
    assert [one["verdict"] for one in as_json("memory", "run.db")["ooms"]] == ["external"]
    assert as_json("replay", "run.db")["identical"]


def test_a_worker_in_a_deadlock_is_ended_while_its_parent_waits_for_it(tmp_path):
    source = """
        import multiprocessing
        def hang():
            check(acl.rt.set_device(0))
            check(acl.rt.stream_wait_event(0, check(acl.rt.create_event_with_flag(1))))
            acl.rt.synchronize_stream(0)
        worker = multiprocessing.Process(target=hang)
        worker.start(); worker.join()
        print(worker.exitcode, download(upload(np.ones(1, np.int32)))[0])
    """
    done = npudbg("run", "-o", "run.db", write_program(tmp_path, source))
    assert done.stdout == "1 1\n"
    assert "The thread 'MainThread' of process 2 waits at prog.py" in done.stderr
    assert as_json("replay", "run.db")["deadlock"]


def test_a_process_that_outlives_the_program_is_waited_for(tmp_path):
    source = """
        import os
        reader, writer = os.pipe()
        if os.fork() == 0:
            check(acl.rt.set_device(0)); os.write(writer, b"!")
            time.sleep(0.2)
            print(download(upload(np.ones(1, np.int32)))[0], flush=True)
            os._exit(0)
        os.read(reader, 1)
    """
    assert npudbg("run", "-o", "run.db", write_program(tmp_path, source)).stdout == "1\n"
    assert sql("run.db", "SELECT exit_code FROM processes") == [(0,), (0,)]


def test_a_program_that_replaces_itself_before_its_first_call_is_recorded(tmp_path):
    write_program(tmp_path, "upload(np.ones(1, np.int32))", "second.py")
    first = write_program(
        tmp_path, "import os, sys\nos.execv(sys.executable, [sys.executable, 'second.py'])", prelude=""
    )
    npudbg("run", "-o", "run.db", first)
    assert sql("run.db", "SELECT name FROM tasks") == [("H2D",)]


@pytest.mark.parametrize("words", [("-m", "package.main"), ("tool",), ("start.sh",), ("./bare",)])
def test_any_command_runs_with_its_own_options(monkeypatch, words):
    Path("package").mkdir()
    Path("package/main.py").write_text(PRELUDE + "upload(np.ones(1, 'i')); print(__name__, sys.argv[1:]); sys.exit(3)")
    start = f'exec "{Path(NPUDBG).with_name("python")}" -m package.main "$@"\n'
    Path("start.sh").write_text(start)
    for path in (Path("bare"), Path("package/tool")):
        path.write_text(f"#!/bin/sh\n{start}")
    Path("package/tool").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('package').absolute()}:{os.environ['PATH']}")
    done = npudbg("check", "-o", "run.db", *words, "--force", "-m", status=1)
    assert "__main__ ['--force', '-m']\n" in done.stdout
    assert sql("run.db", "SELECT process, exit_code FROM tasks, processes") == [(1, 3)]
