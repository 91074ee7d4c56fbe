"""A job whose processes are killed at any moment, or that sends nonsense."""

import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
from jobs import as_client, job
from support import DEPTH, NPUDBG, is_running, npudbg, sql, write_program

ENDLESS = """
print(rank, os.getpid(), os.getppid(), os.environ["NPUDBG_RUN"], flush=True)
while True:
    stream.launch("Add", x, x, out=x)
    all_reduce()
    stream.synchronize()
"""


def children_of(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def soon(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


@pytest.mark.parametrize("seed", range(DEPTH))
@pytest.mark.parametrize("victim", ["rank", "launcher", "engine", "npudbg"])
def test_a_kill_at_any_moment_leaves_a_trace_and_nothing_else(tmp_path, victim, seed):
    command = [NPUDBG, "run", "-o", "job.db", *map(str, job(tmp_path, ENDLESS))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        ranks = sorted(process.stdout.readline().split() for _ in range(2))
        _, rank_pid, launcher_pid, folder = ranks[1]
        everyone = [int(ranks[0][1]), int(rank_pid), *children_of(process.pid)]
        [engine] = [pid for pid in everyone if b"runner.service" in Path(f"/proc/{pid}/cmdline").read_bytes()]
        assert os.stat(folder).st_mode & 0o777 == 0o700
        time.sleep(0.3 + random.Random(f"{victim}{seed}").random() / 4)
        os.kill(int({"rank": rank_pid, "launcher": launcher_pid, "engine": engine, "npudbg": process.pid}[victim]), 9)
        assert process.wait(30) != 0
    assert soon(lambda: not any(map(is_running, everyone)))
    assert soon(lambda: not os.path.exists(folder))
    assert sql("job.db", "PRAGMA integrity_check") == [("ok",)]
    text = npudbg("check", "job.db", status=1).stdout
    if victim == "npudbg":
        assert "The recording was killed" in text
    elif victim == "engine":
        assert "Rank 1 was still running when the run ended" in text
    else:
        assert sql("job.db", "SELECT exit_code FROM processes WHERE rank = 1") == [(128 + signal.SIGKILL,)]
    if victim == "rank":
        assert "rank 1 has died" in text
    if victim == "launcher":
        assert sql("job.db", "SELECT ending FROM processes WHERE id = 1") == [("was killed by signal 9 (SIGKILL)",)]


NONSENSE = """
import os, pickle, random, socket
from npudbg._core.calls import active_link
from npudbg.runtime.ops import streams

rng = random.Random(7)
for packet in (b"hello", b"{}", b'{"type": "Exits", "status": 1}', b"[" * 9999, rng.randbytes(300)):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        os.chdir(os.environ["NPUDBG_RUN"])
        connection.connect("socket")
        connection.send(packet)
        assert b"is no message of npudbg" in connection.recv(1000)

link = active_link()
channel = link.caller().channel
valid = pickle.dumps(((0, (1, ())), None, None))
messages = [b"", b"=", b"?", b"?" + pickle.dumps(5), b"?" + pickle.dumps(((10**9, ()), None, None))]
messages += [b"?" + pickle.dumps(((0, ("no stack", 7)), None, None))]
messages += [b"?" + pickle.dumps(((os.getpid, ()), None, None))]
messages += [b"?" + valid[:cut] for cut in range(len(valid))] + [b"?" + rng.randbytes(40) for _ in range(50)]
for message in messages:
    channel.send(message)
    assert channel.receive()[:1] == b"!", message
for arguments in ((), (None,), (link.current(), "no stream", [])):
    try:
        link.call(streams.synchronize, *arguments)
    except Exception as error:
        print(type(error).__name__)
print(download(upload(np.full(1, 7, np.int32)))[0], flush=True)
if os.fork() == 0:
    check(acl.rt.set_device(0))
    os.write(active_link().caller().channel._socket.fileno(), b"this is no frame at all")
    signal.pause()
print(os.waitstatus_to_exitcode(os.wait()[1]), download(upload(np.full(1, 8, np.int32)))[0])
"""


def test_a_client_that_sends_nonsense_gets_an_error_and_the_run_goes_on(tmp_path):
    done = npudbg("run", "-o", "run.db", as_client(tmp_path), write_program(tmp_path, "import signal" + NONSENSE))
    assert done.stdout.split()[3:] == ["7", "-9", "8"]
    assert "Process 3 has sent something that is no message of npudbg, so it is put out of the run." in done.stderr
    assert sql("run.db", "SELECT value FROM meta WHERE key = 'status'") == [("complete",)]
