import json
import os

import pytest
from support import is_running, npudbg, sql, write_program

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

if __name__ == "__main__" and sys.argv[1] == "Mul":
    work("Mul")
elif __name__ == "__main__":
    work("Add")
    if sys.argv[1] == "subprocess":
        subprocess.run([sys.executable, __file__, "Mul"], check=True)
    else:
        for target, arguments in ((os.getpid, ()), (work, ("Mul",)), (work, ("Sub",))):
            process = multiprocessing.get_context(sys.argv[1]).Process(target=target, args=arguments)
            process.start(); process.join()
"""


@pytest.mark.parametrize("how", ["fork", "spawn", "subprocess"])
def test_each_process_that_uses_the_runtime_gets_a_whole_trace(tmp_path, how):
    program = write_program(tmp_path, PROGRAM, prelude="")
    done = npudbg("check", "--json", "-o", "run.db", program, how, status=None)
    ops = ["Add", "Mul", "Sub"][: 2 if how == "subprocess" else 3]
    assert "Add 6.0\nMul 9.0\n" in done.stderr
    traces = [tmp_path / "run.db", *sorted(tmp_path.glob("run-process*"))]
    for trace, op in zip(traces, ops, strict=True):
        assert sql(trace, "SELECT op_type, value FROM tasks, meta WHERE kind = 'kernel' AND key = 'status'") == [
            (op, "complete")
        ]
    races = [one["process"] for one in json.loads(done.stdout)["findings"] if one["severity"] == "error"]
    assert races == [2] * ("Sub" in ops) and done.returncode == len(races)
    assert json.loads(npudbg("replay", "--json", traces[1]).stdout)["identical"]


def test_a_killed_worker_leaves_an_interrupted_trace(tmp_path):
    source = "import os, signal\nif os.fork() == 0:\n    print(os.getpid(), flush=True); acl.rt.set_device(0)\n"
    program = write_program(tmp_path, source + "    os.kill(os.getpid(), signal.SIGKILL)\nos.wait()")
    assert not is_running(int(npudbg("run", "-o", "run.db", program).stdout))
    assert sql("run-process1.db", "SELECT name, value FROM api_calls, meta WHERE key = 'status'") == [
        ("acl.rt.set_device", "interrupted")
    ]
    assert sorted(os.listdir()) == ["prog.py", "run-process1.db", "run.db"]
